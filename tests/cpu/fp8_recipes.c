/* What w8a8 and w4a8 have beyond the other variants, which variants.c covers with them. */
#include "common/numeric/mxfp4_fold.h"
#include "tests/cpu/naive.h"

#include <math.h>

static const char *const recipes[] = {"w8a8", "w4a8"};

/* A test has a row for each recipe and input scaling. */
enum { SETUPS = 2 * MOE4_SCALING_COUNT };

static const char *setup_name(int row) {
    return test_format("%s_%s", recipes[row % 2], moe4_input_scaling_names[row / 2]);
}

/* Two segments and one segment, each with a part of another. */
static const moe4_case_spec ragged = {.experts = 2,
                                      .hidden = 272,
                                      .intermediate = 144,
                                      .tokens = 2,
                                      .top_k = 2,
                                      .routes = MOE4_ROUTES_SKIPPED};

static moe4_bank *bank_of(const moe4_case *c, moe4_projection projection) {
    const moe4_bank *banks[] = {c->desc.gate, c->desc.up, c->desc.down};
    return (moe4_bank *)banks[projection];
}

static moe4_case *case_of(moe4_case_spec spec, int setup) {
    moe4_case *c = cpu_variant_case(spec, recipes[setup % 2]);
    for (moe4_projection p = 0; p < MOE4_PROJECTION_COUNT; p++)
        bank_of(c, p)->input_scaling = (moe4_input_scaling)(setup / 2);
    return c;
}

static moe4_status create(const moe4_case *c) {
    moe4_layer *layer = NULL;
    moe4_status status = moe4_layer_create(test_cpu(), &c->desc, &layer);
    moe4_layer_destroy(layer);
    return status;
}

TEST_ROWS(fp8_recipes, follow_the_manual, SETUPS, setup_name) {
    for (int i = 0; i < MOE4_VALUE_KIND_COUNT; i++) {
        moe4_case_spec spec = ragged;
        spec.values = (moe4_value_kind)i;
        spec.bias = i % 2;
        spec.seed = (uint64_t)i + (uint64_t)row;
        moe4_case *c = case_of(spec, row);
        bank_of(c, MOE4_DOWN)->input_scaling =
            (moe4_input_scaling)((row / 2 + i) % MOE4_SCALING_COUNT);
        c->desc.weights_scale_input = i % 3 == 2;
        c->desc.gate = i % 4 == 3 ? NULL : c->desc.gate;
        moe4_profile profile = (moe4_profile)(i % MOE4_PROFILE_COUNT);
        check_against_naive(cpu_open(profile, i % 2 ? MOE4_CPU_AUTO : MOE4_CPU_PLAIN, 1), c);
    }
}

TEST(fp8_recipes, take_fp8_with_a_scale_a_row_and_with_none) {
    moe4_case *c = case_of(ragged, 0);
    bank_of(c, MOE4_GATE)->group_size = 0;
    bank_of(c, MOE4_UP)->group_size = bank_of(c, MOE4_UP)->group_rows = 0;
    bank_of(c, MOE4_UP)->scales = NULL;
    check_against_naive(test_cpu(), c);
}

/* Three roundings to E4M3 add about 0.025 each, in squares, and the activation may double one. */
TEST_ROWS(fp8_recipes, are_close_to_float64, SETUPS, setup_name) {
    moe4_case_spec spec = ragged;
    spec.tokens = 16;
    moe4_case *c = case_of(spec, row);
    moe4_forward_args args = cpu_forward(test_cpu(), c);
    size_t count = cpu_elements(c, MOE4_LAYER_Y);
    double *exact = test_alloc(count * sizeof *exact), *again = test_alloc(count * sizeof *exact);
    CHECK_OK(moe4_reference_forward(cpu_layer(test_cpu(), c), &args, NULL, exact));
    double error = cpu_relative_error(args.y, exact, count);
    CHECK_THAT(error > 0.02 && error < 0.07, "the error is %g", error);

    c->desc.variant = NULL;
    CHECK_OK(moe4_reference_forward(cpu_layer(test_cpu(), c), &args, NULL, again));
    CHECK_BYTES(again, exact, count * sizeof *exact);
}

/* Token 0 has an Inf in its second segment, and token 1 is all zeros. */
TEST_ROWS(fp8_recipes, an_inf_spoils_what_shares_its_scale, SETUPS, setup_name) {
    moe4_case_spec spec = ragged;
    spec.routes = MOE4_ROUTES_UNIFORM;
    spec.top_k = 1;
    moe4_case *c = case_of(spec, row);
    int64_t hidden = c->dims[MOE4_DIM_HIDDEN];
    uint16_t *x = c->inputs[MOE4_LAYER_X];
    x[200] = MOE4_BF16_INF;
    memset(x + hidden, 0, (size_t)hidden * sizeof *x);
    moe4_forward_args args = cpu_forward(test_cpu(), c);
    const uint16_t *input = args.taps[MOE4_STAGE_UP_INPUT], *y = args.y;
    for (int64_t k = 0; k < hidden; k++) {
        CHECK_EQUAL(input[k] == MOE4_BF16_NAN, row / 2 == MOE4_SCALING_TOKEN || k / 128 == 1);
        CHECK_EQUAL(y[k], MOE4_BF16_NAN);
        CHECK(input[hidden + k] == 0 && y[hidden + k] == 0);
    }
}

TEST_ROWS(fp8_recipes, need_input_scales_only_if_static, SETUPS, setup_name) {
    moe4_case *c = case_of(ragged, row);
    moe4_forward_args expected = cpu_forward(test_cpu(), c);
    bank_of(c, MOE4_GATE)->input_scales = NULL;
    if (row / 2 == MOE4_SCALING_STATIC) {
        CHECK_FAILS(create(c), MOE4_ERROR_ARGUMENT, "gate: input_scales is NULL");
        return;
    }
    bank_of(c, MOE4_DOWN)->input_scales = (const float[]){NAN, 0};
    moe4_forward_args actual = cpu_forward(test_cpu(), c);
    cpu_check_outputs(c, &actual, &expected);
}

TEST(fp8_recipes, name_what_they_cannot_compute) {
    moe4_case *c = case_of(ragged, 0);
    bank_of(c, MOE4_DOWN)->input_scaling = (moe4_input_scaling)MOE4_SCALING_COUNT;
    CHECK_FAILS(create(c), MOE4_ERROR_ARGUMENT, "down: input_scaling is 4");
    bank_of(c, MOE4_DOWN)->input_scaling = MOE4_SCALING_TOKEN;
    bank_of(c, MOE4_DOWN)->group_size = 64;
    bank_of(c, MOE4_DOWN)->scales = bank_of(c, MOE4_UP)->scales;
    bank_of(c, MOE4_DOWN)->scale_dtype = bank_of(c, MOE4_UP)->scale_dtype;
    bank_of(c, MOE4_DOWN)->scale_stride = 0;
    bank_of(c, MOE4_DOWN)->group_rows = 512;
    CHECK_FAILS(create(c), MOE4_ERROR_UNSUPPORTED,
                "down: group_size is 64, but variant w8a8 needs scales that span 128 columns");
    bank_of(c, MOE4_GATE)->input_scaling = MOE4_SCALING_TOKEN;
    CHECK_FAILS(create(c), MOE4_ERROR_ARGUMENT, "gate: input_scaling is token and up's is group");
    c->desc.variant = "w4a8";
    CHECK_FAILS(create(c), MOE4_ERROR_UNSUPPORTED,
                "gate: format is fp8, but variant w4a8 takes only mxfp4");
    c->desc.variant = "w4a16";
    CHECK_OK(create(c));
}

TEST(fp8_recipes, a_replacement_keeps_the_input_scaling) {
    moe4_case *c = case_of(ragged, 2 * MOE4_SCALING_STATIC);
    moe4_layer *layer = (moe4_layer *)cpu_layer(test_cpu(), c);
    bank_of(c, MOE4_DOWN)->input_scales = (const float[]){0.5f, 3};
    CHECK_OK(moe4_layer_replace(layer, &c->desc));
    moe4_forward_args expected = cpu_forward(test_cpu(), c), actual = cpu_forward_args(c);
    CHECK_OK(moe4_layer_forward(layer, &actual));
    cpu_check_outputs(c, &actual, &expected);
    bank_of(c, MOE4_DOWN)->input_scaling = MOE4_SCALING_GROUP;
    CHECK_FAILS(moe4_layer_replace(layer, &c->desc), MOE4_ERROR_ARGUMENT,
                "down: input_scaling is not as in the layer");
    c->desc.variant = "w4a16"; /* which does not read it */
    layer = (moe4_layer *)cpu_layer(test_cpu(), c);
    bank_of(c, MOE4_DOWN)->input_scaling = MOE4_SCALING_TOKEN;
    CHECK_OK(moe4_layer_replace(layer, &c->desc));
    bank_of(c, MOE4_DOWN)->reserved = 1;
    CHECK_FAILS(moe4_layer_replace(layer, &c->desc), MOE4_ERROR_ARGUMENT, "down: reserved");
    c->desc.reserved = 2;
    CHECK_FAILS(moe4_layer_replace(layer, &c->desc), MOE4_ERROR_ARGUMENT, "reserved is 2");
}

/* Row 5 of expert 1's up, which has three blocks: their scales, and one code in each. */
static void set_row(const moe4_case *c, const int *scales, const uint8_t *codes) {
    const moe4_bank *bank = c->desc.up;
    uint8_t *weights = (uint8_t *)bank->weights[1] + 5 * bank->weight_stride;
    memset(weights, 0, 3 * MOE4_MXFP4_BLOCK / 2);
    for (int block = 0; block < 3; block++) {
        ((uint8_t *)bank->scales[1])[5 * bank->scale_stride + block] = (uint8_t)scales[block];
        weights[block * MOE4_MXFP4_BLOCK / 2 + 3] = (uint8_t)(codes[block] << 4);
    }
}

static const moe4_case_spec three_blocks = {
    .experts = 2, .hidden = 96, .intermediate = 32, .tokens = 1, .top_k = 2};

/* The manual's table. The last block is all zeros, so its scale counts for nothing. */
TEST(fp8_recipes, refuse_exactly_the_weights_that_e4m3_cannot_hold) {
    static const int deepest_drops[8] = {254, 14, 15, 14, 16, 15, 17, 16};
    moe4_case *c = case_of(three_blocks, 1);
    for (int drop = 0; drop <= 20; drop++)
        for (uint8_t code = 0; code < 16; code++) {
            set_row(c, (int[]){130, 130 - drop, 254}, (uint8_t[]){1, code, MOE4_E2M1_SIGN});
            if (drop <= deepest_drops[code % 8]) {
                CHECK_OK(create(c));
                continue;
            }
            CHECK_FAILS(create(c), MOE4_ERROR_UNSUPPORTED,
                        "up: expert 1: the weight at [5, 39] cannot be held in E4M3");
            CHECK_CONTAINS(moe4_last_error(), "w4a16 runs");
        }
    c->desc.variant = "w4a16";
    CHECK_OK(create(c));
}

TEST(fp8_recipes, fold_rows_at_the_ends_of_the_range) {
    static const int scales[][3] = {{130, 113, 254}, {17, 0, 0}, {0, 0, 0}, {254, 240, 0}};
    moe4_case *c = case_of(three_blocks, 1);
    for (size_t i = 0; i < MOE4_COUNT_OF(scales); i++) {
        set_row(c, scales[i], (uint8_t[]){7, 6, 0});
        check_against_naive(test_cpu(), c);
    }
    set_row(c, scales[0], (uint8_t[]){0, 0, 0});
    check_against_naive(test_cpu(), c);
}
