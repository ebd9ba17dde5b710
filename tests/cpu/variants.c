#include "common/numeric/bf16.h"
#include "tests/cpu/naive.h"

static const moe4_case_spec small = {.experts = 3,
                                     .hidden = 80,
                                     .intermediate = 48,
                                     .tokens = 7,
                                     .top_k = 2,
                                     .routes = MOE4_ROUTES_SKIPPED};

TEST_ROWS(variants, follow_their_recipes, moe4_variant_count, cpu_variant_name) {
    for (int i = 0; i < MOE4_VALUE_KIND_COUNT; i++) {
        moe4_case_spec spec = small;
        spec.tokens = 3;
        spec.values = (moe4_value_kind)i;
        spec.activation = (moe4_activation)(i % MOE4_ACTIVATION_COUNT);
        spec.bias = spec.strided = i % 3 == 1;
        spec.first_expert = i;
        spec.seed = (uint64_t)row + (uint64_t)i;
        const moe4_case *c = cpu_variant_case(spec, cpu_variant_name(row));
        moe4_profile profile = (moe4_profile)(i % MOE4_PROFILE_COUNT);
        check_against_naive(cpu_open(profile, i % 2 ? MOE4_CPU_PLAIN : MOE4_CPU_AUTO, 1), c);
    }
}

/* Past 512 columns, every lane of either kind takes more than one run. */
TEST_ROWS(variants, follow_them_on_long_rows, moe4_variant_count, cpu_variant_name) {
    for (int i = 0; i < 2; i++) {
        moe4_case_spec spec = {.experts = 1,
                               .hidden = i ? 16 : 1104,
                               .intermediate = i ? 1104 : 16,
                               .tokens = 2,
                               .top_k = 1};
        check_against_naive(test_cpu(), cpu_variant_case(spec, cpu_variant_name(row)));
    }
}

TEST_ROWS(variants, take_no_gate_and_weighted_inputs, moe4_variant_count, cpu_variant_name) {
    for (int options = 1; options < 4; options++) {
        moe4_case *c = cpu_variant_case(small, cpu_variant_name(row));
        c->desc.activation = (moe4_activation)(options - 1);
        c->desc.gate = options & 1 ? NULL : c->desc.gate;
        c->desc.weights_scale_input = options & 2;
        check_against_naive(test_cpu(), c);

        moe4_forward_args whole = cpu_forward(test_cpu(), c);
        moe4_forward_args half = cpu_forward_args(c);
        CHECK_OK(moe4_layer_experts(cpu_layer(test_cpu(), c), &half));
        half.y = whole.y;
        cpu_check_outputs(c, &half, &whole);
    }
}

TEST(variants, four_are_one_recipe) {
    const char *const schedules[] = {"grouped", "fused", "bucketed"};
    const moe4_case *c = cpu_with_variant(cpu_case(small), "w4a4");
    moe4_forward_args expected = cpu_forward(test_cpu(), c);
    for (size_t i = 0; i < MOE4_COUNT_OF(schedules); i++) {
        moe4_forward_args actual = cpu_forward(test_cpu(), cpu_with_variant(c, schedules[i]));
        cpu_check_outputs(c, &actual, &expected);
    }
}

/* The call passes one batch of the oracle's. Most routes are skipped, to keep it quick. */
TEST_ROWS(variants, are_batch_invariant, moe4_variant_count, cpu_variant_name) {
    enum { TOKENS = 6000, TOP_K = MOE4_MAX_TOP_K, WIDTH = 32, EVERY = 37 };
    moe4_case_spec spec = {.experts = 2, .hidden = WIDTH, .intermediate = 32, .top_k = TOP_K};
    spec.tokens = TOKENS;
    moe4_case *c = cpu_variant_case(spec, cpu_variant_name(row));
    c->desc.weights_scale_input = row % 2;
    int32_t *ids = c->inputs[MOE4_LAYER_IDS];
    for (int route = 0; route < TOKENS * TOP_K; route++)
        ids[route] = route / TOP_K % EVERY == 0 && route % 16 == 0 ? ids[route] : -1;
    const moe4_layer *layer = cpu_layer(test_cpu(), c);
    uint16_t *y = test_alloc(TOKENS * WIDTH * sizeof *y);
    const uint16_t *x = c->inputs[MOE4_LAYER_X];
    const float *weights = c->inputs[MOE4_LAYER_WEIGHTS];
    moe4_forward_args args = {.size = sizeof args,
                              .tokens = TOKENS,
                              .top_k = TOP_K,
                              .x = x,
                              .ids = ids,
                              .weights = weights,
                              .y = y};
    CHECK_OK(moe4_layer_forward(layer, &args));
    for (int token = 0; token < TOKENS; token += EVERY) {
        uint16_t alone[WIDTH];
        moe4_forward_args one = {.size = sizeof one,
                                 .tokens = 1,
                                 .top_k = TOP_K,
                                 .x = x + token * WIDTH,
                                 .ids = ids + token * TOP_K,
                                 .weights = weights + token * TOP_K,
                                 .y = alone};
        CHECK_OK(moe4_layer_forward(layer, &one));
        CHECK_BYTES(alone, y + token * WIDTH, sizeof alone);
    }
}

static const double *exact_y(const moe4_case *c) {
    moe4_forward_args args = cpu_forward_args(c);
    double *y = test_alloc(cpu_elements(c, MOE4_LAYER_Y) * sizeof *y);
    CHECK_OK(moe4_reference_forward(cpu_layer(test_cpu(), c), &args, NULL, y));
    return y;
}

/* A rounding to bf16 adds a relative error of about 2^-9, and one to NVFP4 of about 0.1. Errors add
 * in squares, and the activation may double that of g: there are five roundings to bf16, eight with
 * affine operands, and three to NVFP4. */
static const double bf16_bound = 0x1p-7, nvfp4_bound = 0.25;

/* Gemma 4's sizes, with one token that visits eight experts equally. */
TEST(variants, are_close_to_float64_at_full_size) {
    enum { HIDDEN = 2816, EXPERTS = 8 };
    const moe4_case *base = cpu_case((moe4_case_spec){.activation = MOE4_ACTIVATION_GELU_TANH,
                                                      .experts = EXPERTS,
                                                      .hidden = HIDDEN,
                                                      .intermediate = 704,
                                                      .tokens = 1,
                                                      .top_k = EXPERTS});
    for (int i = 0; i < HIDDEN; i++)
        ((uint16_t *)base->inputs[MOE4_LAYER_X])[i] =
            moe4_f32_to_bf16((float)(i % 31) / 16 - 0.9375f);
    for (int slot = 0; slot < EXPERTS; slot++) {
        ((int32_t *)base->inputs[MOE4_LAYER_IDS])[slot] = slot;
        ((float *)base->inputs[MOE4_LAYER_WEIGHTS])[slot] = 0.125f;
    }
    const double *exact = exact_y(base);
    for (const moe4_variant *v = moe4_variants; v < moe4_variants + moe4_variant_count; v++) {
        if (!moe4_variant_takes_format(v, MOE4_FORMAT_NVFP4))
            continue; /* fp8_recipes.c has those */
        moe4_forward_args args = cpu_forward(test_cpu(), cpu_with_variant(base, v->name));
        double error = cpu_relative_error(args.y, exact, HIDDEN);
        bool quantizes = moe4_variant_quantizes_inputs(v);
        CHECK_THAT(quantizes ? error > bf16_bound && error < nvfp4_bound : error < bf16_bound,
                   "%s has an error of %g", v->name, error);
    }
}

TEST_ROWS(variants, the_default_is_close_to_float64_in, MOE4_FORMAT_COUNT, cpu_format_name) {
    const moe4_format formats[] = {(moe4_format)row, (moe4_format)row, (moe4_format)row};
    for (int i = 0; i < MOE4_ACTIVATION_COUNT; i++) {
        moe4_case_spec spec = {.experts = 2, .hidden = 256, .intermediate = 128, .top_k = 2};
        spec.tokens = 8;
        spec.activation = (moe4_activation)i;
        spec.seed = (uint64_t)i;
        const moe4_case *c = cpu_case_in(spec, formats);
        double error = cpu_relative_error(cpu_forward(test_cpu(), c).y, exact_y(c),
                                          cpu_elements(c, MOE4_LAYER_Y));
        CHECK_THAT(error < bf16_bound, "%s has an error of %g", moe4_activation_names[i], error);
    }
}
