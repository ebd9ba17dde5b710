/* Clamps and caps, every kind of router, and the norms, on seeded blocks. */
#include "golden/cases/case.h"
#include "tests/cpu/support.h"
#include "tests/judge/rig.h"
#include "tests/layer/harness.h"

#include <math.h>

static moe4_case_spec block_spec(const char *variant) {
    moe4_case_spec spec = {.op = MOE4_OP_BLOCK,
                           .block = {.shared = MOE4_SHARED_PLAIN, .format = MOE4_FORMAT_BF16},
                           .experts = 8,
                           .hidden = 128,
                           .intermediate = 64,
                           .tokens = 12,
                           .top_k = 2,
                           .seed = 3};
    CHECK_OK(moe4_find_variant(variant, &spec.variant));
    moe4_spec_set_variant(&spec, spec.variant);
    return spec;
}

/* What `kernel` makes of the case's inputs, nudged so that no recipe gives its bits. */
static moe4_judge_args output_of(const moe4_case *truth, const moe4_layer_desc *kernel,
                                 bool with_routes) {
    moe4_case c = *truth;
    c.desc = *kernel;
    const moe4_result *result =
        run_case(load_runner(test_cpu(), &c), &c, (moe4_run_options){.taps = true});
    size_t values = result->operands[MOE4_BLOCK_Y].elements;
    double *y = cpu_widened(result->outputs[MOE4_BLOCK_Y], values);
    y[0] = nextafter(y[0], (double)INFINITY);
    return (moe4_judge_args){.size = sizeof(moe4_judge_args),
                             .desc = &truth->desc,
                             .tokens = c.dims[MOE4_DIM_TOKENS],
                             .x = c.inputs[MOE4_BLOCK_X],
                             .token_ids = c.inputs[MOE4_BLOCK_TOKEN_IDS],
                             .y = y,
                             .y_dtype = MOE4_F64,
                             .ids = with_routes ? result->outputs[MOE4_BLOCK_IDS] : NULL,
                             .weights = with_routes ? result->outputs[MOE4_BLOCK_WEIGHTS] : NULL,
                             .top_k = (int32_t)c.dims[MOE4_DIM_TOP_K]};
}

static moe4_judgement_info judged(const moe4_case *truth, const moe4_layer_desc *kernel) {
    return test_judge(output_of(truth, kernel, true));
}

static void check_passes_in_every_width(moe4_case_spec spec) {
    static const char *const variants[] = {"w4a16", "w4a4", "w8a8"};
    static const int bits[] = {16, 4, 8};
    for (size_t i = 0; i < MOE4_COUNT_OF(variants); i++) {
        moe4_spec_set_variant(&spec, block_spec(variants[i]).variant);
        const moe4_case *c = generate(spec);
        moe4_judgement_info info = judged(c, &c->desc);
        CHECK_RULING(info, MOE4_RULING_ROUNDING, NULL);
        CHECK_EQUAL(info.activation_bits, bits[i]);
    }
}

static const char *limited_name(int row) {
    return moe4_activation_names[MOE4_ACTIVATION_CLAMPED_SILU + row];
}

TEST_ROWS(judge, passes_a_limit_and_names_its_absence,
          MOE4_ACTIVATION_COUNT - MOE4_ACTIVATION_CLAMPED_SILU, limited_name) {
    moe4_case_spec spec = block_spec("w4a16");
    moe4_spec_set_activation(&spec, (moe4_activation)(MOE4_ACTIVATION_CLAMPED_SILU + row));
    check_passes_in_every_width(spec);

    const moe4_case *c = generate(spec);
    moe4_layer_desc kernel = c->desc;
    kernel.activation_limit = kernel.activation_up_limit = INFINITY;
    moe4_judgement_info info = judged(c, &kernel);
    CHECK_RULING(info, MOE4_RULING_WRONG, "dropped_clamp");
    CHECK_CONTAINS(info.text, "the activation lacks its limits");

    kernel = c->desc;
    kernel.activation = row ? MOE4_ACTIVATION_CLAMPED_SILU : MOE4_ACTIVATION_SILU_THEN_CLAMP;
    CHECK_RULING(judged(c, &kernel), MOE4_RULING_WRONG, "wrong_activation");
    kernel = c->desc;
    kernel.activation_up_limit *= 1.25f;
    CHECK_EQUAL(judged(c, &kernel).ruling, MOE4_RULING_WRONG);
}

static const char *router_name(int row) {
    return moe4_router_kind_names[MOE4_ROUTER_SQRT_SOFTPLUS + row];
}

/* Drops what sets the kind apart. */
static moe4_router mistaken(moe4_router router, moe4_router_kind kind) {
    if (kind == MOE4_ROUTER_SQRT_SOFTPLUS)
        router.scoring = MOE4_SCORING_SIGMOID;
    if (kind == MOE4_ROUTER_SOFTMAX_BIASED)
        router.selection_bias = NULL;
    if (kind == MOE4_ROUTER_SOFTMAX_CAPPED)
        router.logit_cap = 0;
    router.token_experts = NULL;
    router.vocabulary = router.groups_by_best = router.bias_on_logits = 0;
    return router;
}

TEST_ROWS(judge, holds_routes_to_a_later_router, MOE4_ROUTER_KIND_COUNT - MOE4_ROUTER_SQRT_SOFTPLUS,
          router_name) {
    moe4_case_spec spec = block_spec("w4a16");
    spec.block.router = (moe4_router_kind)(MOE4_ROUTER_SQRT_SOFTPLUS + row);
    spec.experts = 16;
    spec.top_k = 4;
    spec.hidden = spec.intermediate = 48;
    spec.tokens = 32;
    const moe4_case *c = generate(spec);
    moe4_layer_desc kernel = c->desc;
    moe4_router router = mistaken(*c->desc.router, spec.block.router);
    kernel.router = &router;
    for (int with_routes = 0; with_routes < 2; with_routes++) {
        CHECK_RULING(test_judge(output_of(c, &c->desc, with_routes)), MOE4_RULING_ROUNDING, NULL);
        CHECK_EQUAL(test_judge(output_of(c, &kernel, with_routes)).ruling, MOE4_RULING_WRONG);
    }
}

TEST(judge, needs_token_ids_that_the_table_has_or_trusted_routes) {
    moe4_case_spec spec = block_spec("w4a16");
    spec.block.router = MOE4_ROUTER_TOKEN_TABLE;
    const moe4_case *c = generate(spec);
    moe4_judge_args args = output_of(c, &c->desc, true);
    moe4_judgement *judgement;
    int32_t strays[12] = {[5] = (int32_t)c->desc.router->vocabulary};
    args.token_ids = strays;
    CHECK_FAILS(moe4_judge(test_cpu(), &args, &judgement), MOE4_ERROR_ARGUMENT, "token_ids[5] is");
    strays[5] = 0;
    CHECK_RULING(test_judge(args), MOE4_RULING_WRONG, "wrong_experts");
    args.token_ids = NULL;
    CHECK_FAILS(moe4_judge(test_cpu(), &args, &judgement), MOE4_ERROR_ARGUMENT,
                "token_ids is missing");
    args.trust_routes = 1;
    CHECK_RULING(test_judge(args), MOE4_RULING_ROUNDING, NULL);
}

static const char *norm_name(int row) {
    return row < MOE4_NORM_COUNT ? moe4_norm_names[row] : "all";
}

TEST_ROWS(judge, sees_through_a_norm, MOE4_NORM_COUNT + 1, norm_name) {
    moe4_case_spec spec = block_spec("w4a16");
    spec.block.latent = true;
    spec.block.router = MOE4_ROUTER_SIGMOID_BIASED;
    spec.block.norms = row < MOE4_NORM_COUNT ? 1u << row : MOE4_EVERY_NORM;
    const moe4_case *c = generate(spec);
    if (row < MOE4_NORM_COUNT)
        CHECK_RULING(judged(c, &c->desc), MOE4_RULING_ROUNDING, NULL);
    else
        check_passes_in_every_width(spec);

    moe4_layer_desc kernel = c->desc;
    kernel.gate = c->desc.up;
    kernel.up = c->desc.gate;
    CHECK_RULING(judged(c, &kernel), MOE4_RULING_WRONG, "gate_up_swapped");

    moe4_judge_args args = output_of(c, &c->desc, true);
    float *weights = (float *)args.weights;
    for (int route = 0; route < 2 * args.tokens; route++)
        weights[route] *= route % 2 ? 1.1f : 1;
    args.trust_routes = 1;
    moe4_judgement_info info = test_judge(args);
    CHECK_THAT(info.ruling == MOE4_RULING_WRONG, "%s", info.text);
}
