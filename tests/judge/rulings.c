/* What is exact, what is rounding, the check of the routes, and bad arguments. */
#include "common/numeric/bf16.h"
#include "common/numeric/f16.h"
#include "tests/golden/support.h"
#include "tests/judge/rig.h"
#include "tests/layer/harness.h"

#include <math.h>

/* So that no recipe gives its bits. */
static rig *nudged(rig *r) {
    r->y[RIG_VALUES - 1] = nextafterf(r->y[RIG_VALUES - 1], 0);
    return r;
}

/* Those that take the rig's format. NULL after the last. */
static const moe4_variant *nvfp4_variant(int index) {
    for (int row = 0; row < moe4_variant_count; row++)
        if (moe4_variant_takes_format(&moe4_variants[row], MOE4_FORMAT_NVFP4) && index-- == 0)
            return &moe4_variants[row];
    return NULL;
}

static int nvfp4_variant_count(void) {
    int count = 0;
    while (nvfp4_variant(count))
        count++;
    return count;
}

static const char *nvfp4_variant_name(int row) {
    return nvfp4_variant(row)->name;
}

TEST_ROWS(judge, names_the_recipe_and_else_sees_rounding, nvfp4_variant_count(),
          nvfp4_variant_name) {
    const moe4_variant *variant = nvfp4_variant(row);
    rig *r = rig_new();
    r->desc.variant = variant->name;
    moe4_judgement_info info = test_judge(rig_args(rig_new(), rig_run(r)));
    CHECK_RULING(info, MOE4_RULING_EXACT, NULL);
    CHECK_CONTAINS(info.json, test_format("\"%s\"", variant->recipe->name));
    CHECK_CONTAINS(info.text, test_format("exact: the bits of recipe %s", info.recipe));

    info = test_judge(rig_args_with_routes(rig_new(), nudged(r)));
    CHECK_RULING(info, MOE4_RULING_ROUNDING, NULL);
    CHECK(!info.recipe);
    CHECK_EQUAL(info.activation_bits, moe4_variant_quantizes_inputs(variant) ? 4 : 16);
    CHECK_CONTAINS(info.text, "% against float64");
    CHECK_CONTAINS(info.text, "Would see   an error of ");
}

TEST_ROWS(judge, passes_every_kind_of_layer, kind_count(), kind_name) {
    const moe4_case *c = generate(of_kind(test_small_spec(MOE4_OP_FORWARD), row));
    double *y;
    moe4_judge_args args = case_args(c, &y);
    size_t values = (size_t)(args.tokens * c->desc.up->columns);
    for (size_t i = 0; i < values; i++)
        y[i] = nextafter(y[i], 0);
    CHECK_RULING(test_judge(args), MOE4_RULING_ROUNDING, NULL);
    for (size_t i = 0; i < values; i++)
        y[i] *= -1;
    args.tokens = 2;
    CHECK_EQUAL(test_judge(args).ruling, MOE4_RULING_WRONG);
}

TEST(judge, takes_unknown_input_scales_only_on_request) {
    rig *largest = rig_new(), *other = rig_new(), *uncalibrated = rig_new();
    for (moe4_projection p = 0; p < MOE4_PROJECTION_COUNT; p++) {
        uncalibrated->routed[p].bank.input_scales = NULL;
        for (int e = 0; e < RIG_EXPERTS; e++) {
            largest->routed[p].input_scales[e] = largest->routed[p].input_scales[RIG_EXPERTS - 1];
            other->routed[p].input_scales[e] = 0.0437f;
        }
    }
    largest->desc.variant = other->desc.variant = "w4a4";
    moe4_judgement_info info = test_judge(rig_args(rig_new(), rig_run(largest)));
    CHECK_RULING(info, MOE4_RULING_ROUNDING, NULL);
    CHECK_CONTAINS(info.json, "\"input_scales\": \"largest\"");
    moe4_judge_args ways[] = {rig_args(rig_new(), rig_run(other)), rig_args(uncalibrated, other)};
    for (size_t i = 0; i < MOE4_COUNT_OF(ways); i++) {
        CHECK_RULING(test_judge(ways[i]), MOE4_RULING_WRONG, NULL);
        ways[i].any_quantizer = 1;
        info = test_judge(ways[i]);
        CHECK_RULING(info, MOE4_RULING_ROUNDING, NULL);
        CHECK_CONTAINS(info.json, "\"input_scales\": \"other\"");
    }
}

TEST(judge, holds_a_kernel_to_its_stated_bits) {
    rig *r = rig_new();
    r->desc.variant = "w4a4";
    moe4_judge_args args = rig_args(rig_new(), rig_run(r));
    args.activation_bits = 16;
    CHECK_RULING(test_judge(args), MOE4_RULING_WRONG, NULL);
    args.activation_bits = 8;
    CHECK_RULING(test_judge(args), MOE4_RULING_WRONG, NULL);
    args.activation_bits = 4;
    CHECK_RULING(test_judge(args), MOE4_RULING_EXACT, NULL);
}

/* Noise of the size of a 4-bit kernel's, but unlike it. */
TEST(judge, does_not_take_any_noise_for_four_bits) {
    rig *r = rig_run(rig_new());
    for (int i = 0; i < RIG_VALUES; i++)
        r->y[i] *= i * i % 7 < 2 ? 0.9f : 1.08f;
    moe4_judge_args args = rig_args(r, r);
    for (; args.any_quantizer < 2; args.any_quantizer++)
        CHECK_RULING(test_judge(args), MOE4_RULING_WRONG, NULL);
}

TEST(judge, reads_f16) {
    rig *r = rig_run(rig_new());
    uint16_t *y = test_alloc(RIG_VALUES * sizeof *y);
    for (int i = 0; i < RIG_VALUES; i++)
        y[i] = moe4_f32_to_f16(r->y[i] * 1.001f);
    moe4_judge_args args = rig_args(r, r);
    args.y = y;
    args.y_dtype = MOE4_F16;
    moe4_judgement_info info = test_judge(args);
    CHECK_RULING(info, MOE4_RULING_ROUNDING, NULL);
    CHECK(info.error > 0.001 && info.error < 0.01);
}

TEST(judge, a_nan_in_y_is_wrong) {
    rig *r = rig_run(rig_new());
    r->y[5 * RIG_HIDDEN + 3] = NAN;
    r->y[6 * RIG_HIDDEN] = INFINITY;
    moe4_judgement_info info = test_judge(rig_args(r, r));
    CHECK_RULING(info, MOE4_RULING_WRONG, "not_finite");
    CHECK_CONTAINS(info.text, "2 values, from y[5, 3] = NaN");
    CHECK_CONTAINS(info.text, "2 of 24 off: 5-6");
    for (int i = 0; i < RIG_VALUES; i++)
        r->y[i] = INFINITY;
    info = test_judge(rig_args(r, r));
    CHECK_RULING(info, MOE4_RULING_WRONG, "not_finite");
    CHECK_CONTAINS(info.text, "24 of 24 off");
    CHECK(!strstr(info.text, "0%"));
}

TEST(judge, passes_over_a_token_with_a_nan_in_x) {
    rig *r = rig_new();
    r->x[2 * RIG_HIDDEN] = moe4_f32_to_bf16(NAN);
    CHECK_RULING(test_judge(rig_args(r, rig_run(r))), MOE4_RULING_EXACT, NULL);
    moe4_judgement_info info = test_judge(rig_args_with_routes(r, nudged(r)));
    CHECK_RULING(info, MOE4_RULING_ROUNDING, NULL);
    CHECK_CONTAINS(info.text, "Not judged  1 of 24 tokens, whose right y is not finite: 2\n");

    moe4_judge_args args = rig_args(r, r);
    args.tokens = 1;
    args.x = r->x + 2 * RIG_HIDDEN;
    moe4_judgement *none;
    CHECK_FAILS(moe4_judge(test_cpu(), &args, &none), MOE4_ERROR_ARGUMENT,
                "no token can be judged");
}

/* Padding repeats a token, and with it that token's rounding errors. */
TEST(judge, repeated_tokens_are_no_evidence) {
    rig *r = rig_new();
    for (int i = RIG_HIDDEN; i < RIG_VALUES; i++)
        r->x[i] = r->x[i - RIG_HIDDEN];
    rig_run(r);
    for (int i = 0; i < RIG_VALUES; i++)
        r->y[i] *= 1.012f;
    CHECK_RULING(test_judge(rig_args(r, r)), MOE4_RULING_ROUNDING, NULL);
}

/* ---- Routes ---- */

/* Experts 0 and 1 all but tie for every token. */
static rig *with_twin_experts(void) {
    rig *r = rig_new();
    memcpy(r->router_weights[1], r->router_weights[0], sizeof r->router_weights[0]);
    r->router_weights[1][0]++;
    return r;
}

TEST(judge_routes, a_near_tie_may_fall_either_way) {
    rig *r = with_twin_experts();
    rig_route(r);
    for (int i = 0; i < RIG_ROUTES; i++)
        r->ids[i] ^= r->ids[i] < 2;
    rig_run_on_routes(r);
    moe4_judge_args ids_alone = rig_args_with_routes(r, r);
    ids_alone.weights = NULL;
    const moe4_judge_args ways[] = {rig_args(r, r), ids_alone, rig_args_with_routes(r, r)};
    for (size_t i = 0; i < MOE4_COUNT_OF(ways); i++) {
        moe4_judgement_info info = test_judge(ways[i]);
        CHECK_RULING(info, ways[i].weights ? MOE4_RULING_EXACT : MOE4_RULING_ROUNDING, NULL);
        CHECK_CONTAINS(info.text, "near ties fell the other way");
    }
}

static void check_routes(rig *r, const char *fault, const char *text) {
    rig_run_on_routes(r);
    moe4_judge_args args = rig_args_with_routes(rig_new(), r);
    moe4_judgement_info info = test_judge(args);
    CHECK_RULING(info, MOE4_RULING_WRONG, fault);
    CHECK_CONTAINS(info.text, text);
    CHECK(!info.recipe);
    args.trust_routes = 1;
    CHECK_RULING(test_judge(args), MOE4_RULING_EXACT, NULL);
}

TEST(judge_routes, are_held_to_the_routers) {
    rig *r = rig_new();
    int32_t *ids = r->ids + 7 * RIG_TOP_K;
    rig_route(r);
    ids[0] = ids[1];
    check_routes(r, "wrong_experts", "1 token in ids, 0 in weights, from token 7");
    ids[0] = -1;
    check_routes(r, "dropped_route", "the ids lack routes");
    rig_route(r);
    r->weights[3 * RIG_TOP_K] *= 1.2f;
    check_routes(r, "route_weights", "0 tokens in ids, 1 in weights, from token 3");
    r->router.normalize = 0;
    rig_route(r);
    check_routes(r, "weights_not_renormalized", "24 in weights");
    CHECK_RULING(test_judge(rig_args(r, rig_run(rig_new()))), MOE4_RULING_WRONG,
                 "weights_renormalized");
}

TEST(judge_routes, follow_groups_and_the_selection_bias) {
    static const float bias[RIG_EXPERTS] = {0.2f, 0, -0.1f, 0, 0.1f, -0.2f};
    rig *truth = rig_new(), *r = rig_new();
    r->router.scoring = truth->router.scoring = MOE4_SCORING_SIGMOID;
    truth->router.selection_bias = bias;
    truth->router.groups = r->router.groups = 2;
    truth->router.top_groups = r->router.top_groups = 1;
    CHECK_RULING(test_judge(rig_args_with_routes(truth, rig_run(r))), MOE4_RULING_WRONG,
                 "wrong_experts");
    r->router.selection_bias = bias;
    CHECK_RULING(test_judge(rig_args_with_routes(truth, rig_run(r))), MOE4_RULING_EXACT, NULL);
    r->router.groups = r->router.top_groups = 0;
    CHECK_RULING(test_judge(rig_args_with_routes(truth, rig_run(r))), MOE4_RULING_WRONG,
                 "wrong_experts");
}

/* ---- Arguments ---- */

#define CHECK_REFUSED(change, part)                                                                \
    do {                                                                                           \
        moe4_judge_args args = rig_args_with_routes(r, r);                                         \
        change;                                                                                    \
        CHECK_FAILS(moe4_judge(test_cpu(), &args, &judgement), MOE4_ERROR_ARGUMENT, part);         \
        CHECK(!judgement);                                                                         \
    } while (0)

TEST(judge, refuses_bad_arguments) {
    rig *r = rig_run(rig_new());
    moe4_judgement *judgement;
    CHECK_REFUSED(args.size = 8, "size");
    CHECK_REFUSED(args.desc = NULL, "NULL");
    CHECK_REFUSED(args.tokens = 0, "tokens");
    CHECK_REFUSED(args.x = NULL, "x is NULL");
    CHECK_REFUSED(args.y = NULL, "y is NULL");
    CHECK_REFUSED(args.x_dtype = MOE4_I32, "x_dtype");
    CHECK_REFUSED(args.y_dtype = MOE4_F8_E4M3, "y_dtype");
    CHECK_REFUSED(args.activation_bits = 6, "activation_bits is 6");
    CHECK_REFUSED(args.top_k = 0, "top_k");
    CHECK_REFUSED(args.ids = NULL, "weights are given without ids");
    CHECK_REFUSED(args.ids = (const void *)((const char *)r->ids + 1), "ids");
    CHECK_REFUSED(args.weights = (const void *)((const char *)r->weights + 1), "weights");
    r->desc.router = NULL;
    CHECK_REFUSED(args.weights = NULL, "the layer has no router");
    r->desc.up = NULL;
    CHECK_REFUSED((void)0, "up");

    moe4_judge_args args = rig_args(r, r);
    moe4_judgement_info info = {.size = sizeof info};
    CHECK_FAILS(moe4_judge(NULL, &args, &judgement), MOE4_ERROR_ARGUMENT, "cpu is NULL");
    CHECK_FAILS(moe4_judge(test_device_with_fault(test_no_fault, 0), &args, &judgement),
                MOE4_ERROR_ARGUMENT, "needs a CPU device");
    CHECK_FAILS(moe4_judge(test_cpu(), &args, NULL), MOE4_ERROR_ARGUMENT, "judgement is NULL");
    CHECK_FAILS(moe4_judgement_describe(NULL, &info), MOE4_ERROR_ARGUMENT, "judgement is NULL");
}
