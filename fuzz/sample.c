#include "fuzz/sample.h"

/* Each is run in every format. The checks add the other schedules and the runs without taps. */
static const struct {
    int32_t experts, hidden, intermediate, tokens, top_k;
    moe4_route_kind routes;
} layers[] = {
    {3, 80, 48, 3, 2, MOE4_ROUTES_SKIPPED},      /* no bucketing; tails of K and of rows */
    {2, 1104, 144, 2, 1, MOE4_ROUTES_UNIFORM},   /* rings that wrap, several blocks of rows */
    {2, 48, 16, 12, 2, MOE4_ROUTES_UNIFORM},     /* decode's middle group */
    {40, 16, 16, 40, 4, MOE4_ROUTES_UNIFORM},    /* one block of bucketing, few routes an expert */
    {12, 16, 32, 70, 2, MOE4_ROUTES_UNIFORM},    /* the same with a dozen */
    {4, 32, 16, 170, 2, MOE4_ROUTES_ONE_EXPERT}, /* several chunks an expert, and empty experts */
    {140, 16, 16, 300, 32, MOE4_ROUTES_SKIPPED}, /* several blocks of bucketing; many tiles */
};

enum { LAYER_COUNT = sizeof layers / sizeof *layers };

static moe4_case_spec layer_spec(moe4_op op, int index) {
    int layer = index % LAYER_COUNT;
    moe4_format format = (moe4_format)(index / LAYER_COUNT % MOE4_FORMAT_COUNT);
    return (moe4_case_spec){
        .op = op,
        .variant = &moe4_variants[index / (LAYER_COUNT * MOE4_FORMAT_COUNT)],
        .gate_up_format = format,
        .down_format = layer == 2 ? (moe4_format)((format + 1) % MOE4_FORMAT_COUNT) : format,
        .activation = (moe4_activation)(index % MOE4_ACTIVATION_COUNT),
        .bias = index % 3 == 0,
        .experts = layers[layer].experts,
        .hidden = layers[layer].hidden,
        .intermediate = layers[layer].intermediate,
        .tokens = layers[layer].tokens,
        .top_k = layers[layer].top_k,
        .routes = layers[layer].routes,
    };
}

bool moe4_fuzz_sample(int index, moe4_trial *trial) {
    int forwards = moe4_variant_count * MOE4_FORMAT_COUNT * LAYER_COUNT;
    int other_op = MOE4_OP_FORWARD + 1 + index - forwards;
    if (other_op >= MOE4_OP_COUNT)
        return false;
    *trial = (moe4_trial){.spec = index < forwards ? layer_spec(MOE4_OP_FORWARD, index)
                                                   : layer_spec((moe4_op)other_op, 0)};
    trial->spec.seed = (uint64_t)index;
    return true;
}
