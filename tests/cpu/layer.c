#include "common/numeric/activation.h"
#include "common/numeric/bf16.h"
#include "cpu/step.h"
#include "tests/cpu/support.h"

/* ---- The recipe of the manual, one value at a time, with none of the oracle's blocking ---- */

static uint16_t define_output(const moe4_profile_row *profile, const moe4_bank *bank,
                              int32_t expert, int64_t row, const uint16_t *input) {
    float factor = bank->format == MOE4_FORMAT_NVFP4 ? 128 : 1;
    uint32_t bits = 0;
    for (int64_t column = 0; column < bank->columns; column += profile->products) {
        uint16_t operands[MOE4_STEP_DEPTH];
        for (int k = 0; k < profile->products; k++)
            operands[k] =
                moe4_f32_to_bf16((float)cpu_weight(bank, expert, row, column + k) / factor);
        bits = moe4_step(profile, MOE4_BF16, operands, input + column, bits);
    }
    float chain = moe4_f32_from_bits(bits);
    float alpha = bank->global_scales[expert] * factor;
    return moe4_f32_to_bf16(bank->biases ? fmaf(chain, alpha, bank->biases[expert][row])
                                         : chain * alpha);
}

static uint16_t *tap_row(const moe4_layer *layer, const moe4_forward_args *args, moe4_stage stage,
                         int64_t route) {
    int64_t width = stage == MOE4_STAGE_D ? layer->hidden : layer->intermediate;
    return (uint16_t *)args->taps[stage] + route * width;
}

static void define_route(const moe4_layer *layer, const moe4_forward_args *args, int64_t route,
                         float *sums) {
    const moe4_profile_row *profile = &moe4_profiles[layer->device->profile];
    const uint16_t *x = (const uint16_t *)args->x + route / args->top_k * layer->hidden;
    uint16_t *g = tap_row(layer, args, MOE4_STAGE_G, route);
    uint16_t *u = tap_row(layer, args, MOE4_STAGE_U, route);
    uint16_t *h = tap_row(layer, args, MOE4_STAGE_H, route);
    uint16_t *d = tap_row(layer, args, MOE4_STAGE_D, route);
    int32_t expert = args->ids[route] - layer->first_expert;
    for (int64_t i = 0; i < layer->intermediate; i++) {
        g[i] = define_output(profile, &layer->banks[MOE4_GATE], expert, i, x);
        u[i] = define_output(profile, &layer->banks[MOE4_UP], expert, i, x);
        h[i] = moe4_f32_to_bf16(moe4_activate(layer->activation, moe4_bf16_to_f32(g[i])) *
                                moe4_bf16_to_f32(u[i]));
    }
    for (int64_t i = 0; i < layer->hidden; i++) {
        d[i] = define_output(profile, &layer->banks[MOE4_DOWN], expert, i, h);
        sums[i] = fmaf(args->weights[route], moe4_bf16_to_f32(d[i]), sums[i]);
    }
}

static moe4_forward_args define_forward(const moe4_layer *layer, const moe4_case *c) {
    moe4_forward_args args = cpu_forward_args(c);
    float *sums = test_alloc(cpu_elements(c, MOE4_LAYER_Y) * sizeof *sums);
    for (int stage = 0; stage < MOE4_STAGE_COUNT; stage++)
        memset(args.taps[stage], 0, cpu_elements(c, MOE4_LAYER_G + stage) * sizeof(uint16_t));
    for (int64_t route = 0; route < args.tokens * args.top_k; route++) {
        int64_t expert = (int64_t)args.ids[route] - layer->first_expert;
        if (expert >= 0 && expert < layer->experts)
            define_route(layer, &args, route, sums + route / args.top_k * layer->hidden);
    }
    for (size_t i = 0; i < cpu_elements(c, MOE4_LAYER_Y); i++)
        ((uint16_t *)args.y)[i] = moe4_f32_to_bf16(sums[i]);
    return args;
}

/* ---- Tests ---- */

static void check_against_the_recipe(moe4_device *cpu, const moe4_case *c) {
    moe4_forward_args expected = define_forward(cpu_layer(cpu, c), c);
    moe4_forward_args tapped = cpu_forward(cpu, c);
    cpu_check_outputs(c, &tapped, &expected);

    moe4_forward_args untapped = cpu_forward_args(c);
    memset(untapped.taps, 0, sizeof untapped.taps);
    CHECK_OK(moe4_layer_forward(cpu_layer(cpu, c), &untapped));
    cpu_check_outputs(c, &untapped, &expected);
}

static const char *value_kind_name(int row) {
    return moe4_value_kind_names[row];
}

TEST_ROWS(oracle, follows_the_recipe, MOE4_VALUE_KIND_COUNT, value_kind_name) {
    for (int i = 0; i < MOE4_FORMAT_COUNT * MOE4_PROFILE_COUNT; i++) {
        const moe4_case *c = cpu_case(
            (moe4_case_spec){.gate_up_format = (moe4_format)(i % MOE4_FORMAT_COUNT),
                             .down_format = (moe4_format)((i + row) % MOE4_FORMAT_COUNT),
                             .activation = (moe4_activation)(i / 2 % MOE4_ACTIVATION_COUNT),
                             .bias = i % 3 == 1,
                             .strided = i >= 3,
                             .experts = 3,
                             .first_expert = i,
                             .hidden = 80,
                             .intermediate = 48,
                             .tokens = 4,
                             .top_k = 2,
                             .routes = (moe4_route_kind)((i + row) % MOE4_ROUTE_KIND_COUNT),
                             .values = (moe4_value_kind)row,
                             .seed = (uint64_t)i});
        moe4_profile profile = (moe4_profile)(i / MOE4_FORMAT_COUNT);
        check_against_the_recipe(cpu_open(profile, MOE4_CPU_PLAIN, 1), c);
        check_against_the_recipe(cpu_open(profile, MOE4_CPU_AUTO, 1), c);
    }
}

TEST(oracle, splits_a_crowded_expert_into_groups) {
    check_against_the_recipe(test_cpu(), cpu_case((moe4_case_spec){.experts = 3,
                                                                   .hidden = 32,
                                                                   .intermediate = 144,
                                                                   .tokens = 43,
                                                                   .top_k = 3,
                                                                   .routes = MOE4_ROUTES_SKEWED}));
}

/* h and d pass the 32 MiB of a batch. Nearly every route is skipped, to keep it quick. */
TEST(oracle, takes_a_large_call_in_batches) {
    const moe4_case *c = cpu_case((moe4_case_spec){
        .experts = 2, .hidden = 32, .intermediate = 16, .tokens = 5600, .top_k = MOE4_MAX_TOP_K});
    int32_t *ids = c->inputs[MOE4_LAYER_IDS];
    for (size_t route = 0; route < cpu_elements(c, MOE4_LAYER_IDS); route++)
        if (route % 211 != 0)
            ids[route] = INT32_MIN;
    check_against_the_recipe(test_cpu(), c);
}

TEST(oracle, holds_ids_up_to_the_largest) {
    moe4_case c = *cpu_case(
        (moe4_case_spec){.experts = 2, .hidden = 16, .intermediate = 16, .tokens = 1, .top_k = 5});
    const int32_t ids[] = {INT32_MAX, INT32_MIN, INT32_MAX - 1, INT32_MAX - 2, 0};
    memcpy(c.inputs[MOE4_LAYER_IDS], ids, sizeof ids);
    c.desc.first_expert = INT32_MAX - 1;
    check_against_the_recipe(test_cpu(), &c);
}

TEST(oracle, the_two_halves_equal_the_whole) {
    const moe4_case *c = cpu_case((moe4_case_spec){.experts = 4,
                                                   .hidden = 48,
                                                   .intermediate = 32,
                                                   .tokens = 9,
                                                   .top_k = 3,
                                                   .routes = MOE4_ROUTES_SKIPPED});
    moe4_forward_args whole = cpu_forward(test_cpu(), c);
    moe4_forward_args halves = cpu_forward_args(c);
    moe4_combine_args combine = {.size = sizeof combine,
                                 .tokens = halves.tokens,
                                 .hidden = c->dims[MOE4_DIM_HIDDEN],
                                 .top_k = halves.top_k,
                                 .experts = c->desc.gate->experts,
                                 .d = halves.taps[MOE4_STAGE_D],
                                 .ids = halves.ids,
                                 .weights = halves.weights,
                                 .y = halves.y};
    CHECK_OK(moe4_layer_experts(cpu_layer(test_cpu(), c), &halves));
    CHECK_OK(moe4_combine(test_cpu(), &combine));
    cpu_check_outputs(c, &halves, &whole);
}
