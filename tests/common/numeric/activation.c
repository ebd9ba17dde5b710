#include "common/numeric/activation.h"
#include "common/core/gating.h"
#include "common/numeric/bf16.h"
#include "common/tables/variants.h"
#include "tests/support/test.h"

#include <mpfr.h>
#include <xxhash.h>

enum { INPUTS = 1 << 16, PRECISION = 160 };

static const char *activation_name(int row) {
    return moe4_activation_names[row];
}

/* 1 / (1 + e^-x) */
static void silu_factor(mpfr_t factor, double x) {
    mpfr_set_d(factor, -x, MPFR_RNDN);
    mpfr_exp(factor, factor, MPFR_RNDN);
    mpfr_add_d(factor, factor, 1, MPFR_RNDN);
    mpfr_d_div(factor, 1, factor, MPFR_RNDN);
}

/* (1 + tanh(sqrt(2/pi) * (x + 0.044715 x^3))) / 2, as published: PRECISION absorbs what cancels. */
static void gelu_tanh_factor(mpfr_t factor, double x) {
    mpfr_set_d(factor, sqrt(2 / M_PI) * (x + 0.044715 * x * x * x), MPFR_RNDN);
    mpfr_tanh(factor, factor, MPFR_RNDN);
    mpfr_add_d(factor, factor, 1, MPFR_RNDN);
    mpfr_div_d(factor, factor, 2, MPFR_RNDN);
}

static void relu2_factor(mpfr_t factor, double x) {
    mpfr_set_d(factor, fmax(x, 0), MPFR_RNDN);
}

static void swiglu_factor(mpfr_t factor, double x) {
    silu_factor(factor, 1.702 * x);
}

/* erfc(-x / sqrt(2)) / 2. MPFR is slow far out, where a double holds only 0 or 1 of it. */
static void gelu_factor(mpfr_t factor, double x) {
    MPFR_DECL_INIT(narrow, 53);
    mpfr_set_d(narrow, -fmin(fmax(x, -40), 9) * M_SQRT1_2, MPFR_RNDN);
    mpfr_erfc(narrow, narrow, MPFR_RNDN);
    mpfr_div_d(factor, narrow, 2, MPFR_RNDN);
}

static const struct {
    void (*factor)(mpfr_t factor, double x);
    uint64_t digest; /* of released bits: it must never change */
    int lost_bits;   /* of the usual 16 */
} expected[MOE4_ACTIVATION_COUNT] = {
    [MOE4_ACTIVATION_SILU] = {silu_factor, 0x81de3622e42d1ad9, 0},
    [MOE4_ACTIVATION_GELU_TANH] = {gelu_tanh_factor, 0xdecf40bfa6504979, 0},
    [MOE4_ACTIVATION_RELU2] = {relu2_factor, 0x242ef42b4852e4a8, 0},
    [MOE4_ACTIVATION_CLAMPED_SWIGLU] = {swiglu_factor, 0xe98bddabad898b03, 0},
    [MOE4_ACTIVATION_GELU] = {gelu_factor, 0xefd6bdb76ebe35f4, 1},
    [MOE4_ACTIVATION_CLAMPED_SILU] = {silu_factor, 0x81de3622e42d1ad9, 0},
    [MOE4_ACTIVATION_SILU_THEN_CLAMP] = {silu_factor, 0x81de3622e42d1ad9, 0},
    [MOE4_ACTIVATION_SOFT_CAPPED_SILU] = {silu_factor, 0xb58b7e3663a8fedb, 4},
};

/* The function of g alone: with no limit, and a u that makes its factor 1. */
static float activate(int row, float g) {
    moe4_gating gating = moe4_gating_of((moe4_activation)row, (moe4_constants){.limit = INFINITY});
    return moe4_gated(&gating, g, row == MOE4_ACTIVATION_CLAMPED_SWIGLU ? 0 : 1);
}

TEST_ROWS(activation, is_close_to_mpfr_on_every_bf16, MOE4_ACTIVATION_COUNT, activation_name) {
    MPFR_DECL_INIT(factor, PRECISION);
    double bound = ldexp(0x1p-16, expected[row].lost_bits);
    for (int bits = 0; bits < INPUTS; bits++) {
        float x = moe4_bf16_to_f32((uint16_t)bits);
        if (!isfinite(x))
            continue;
        expected[row].factor(factor, (double)x);
        double exact = (double)x * mpfr_get_d(factor, MPFR_RNDN);
        double actual = (double)activate(row, x);
        CHECK_THAT(exact >= 0x1p128 ? actual == INFINITY
                                    : fabs(actual - exact) <= bound * fmax(fabs(exact), 0x1p-40),
                   "at %a: %a, not %a", (double)x, actual, exact);
    }
    mpfr_free_cache();
}

TEST_ROWS(activation, passes_on_what_is_not_finite, MOE4_ACTIVATION_COUNT, activation_name) {
    moe4_gating limited = moe4_gating_of((moe4_activation)row, (moe4_constants){.limit = 7});
    CHECK(row == MOE4_ACTIVATION_SOFT_CAPPED_SILU ? isnan(activate(row, INFINITY))
                                                  : activate(row, INFINITY) == INFINITY);
    float lowest = activate(row, -INFINITY);
    CHECK(row == MOE4_ACTIVATION_RELU2              ? lowest == 0
          : row == MOE4_ACTIVATION_SOFT_CAPPED_SILU ? fabsf(lowest) < 0x1p-100f
                                                    : isnan(lowest));
    CHECK(isnan(activate(row, NAN)));
    CHECK(isnan(moe4_gated(&limited, NAN, 1)));
    CHECK(isnan(moe4_gated(&limited, 1, NAN)));
}

TEST_ROWS(activation, keeps_its_bits, MOE4_ACTIVATION_COUNT, activation_name) {
    uint32_t *results = test_alloc(INPUTS * sizeof *results);
    for (int bits = 0; bits < INPUTS; bits++) {
        float result = activate(row, moe4_bf16_to_f32((uint16_t)bits));
        results[bits] = isnan(result) ? MOE4_F32_NAN : moe4_f32_bits(result);
    }
    CHECK_EQUAL(XXH3_64bits(results, INPUTS * sizeof *results), expected[row].digest);
}

TEST(activation, clamps_g_from_above_and_u_from_both_sides) {
    const float limit = 7;
    moe4_gating gating = moe4_gating_of(MOE4_ACTIVATION_CLAMPED_SWIGLU, (moe4_constants){0});
    for (int bits = 0; bits < INPUTS; bits++) {
        float x = moe4_bf16_to_f32((uint16_t)bits);
        if (isnan(x) || x == -INFINITY)
            continue;
        CHECK(moe4_gated(&gating, x, 0) ==
              activate(MOE4_ACTIVATION_CLAMPED_SWIGLU, fminf(x, limit)));
        CHECK(moe4_gated(&gating, 1, x) ==
              (fmaxf(fminf(x, limit), -limit) + 1) * activate(MOE4_ACTIVATION_CLAMPED_SWIGLU, 1));
    }
}

/* ---- With limits and other constants ---- */

static const struct form {
    const char *name;
    moe4_activation activation;
    moe4_constants constants; /* each that the activation reads is given */
    uint64_t digest;          /* of released bits */
} forms[] = {
    {"clamped_before", MOE4_ACTIVATION_CLAMPED_SILU, {10, 10, 1, 0}, 0xb8002966fef360bf},
    {"clamped_before_with_alpha",
     MOE4_ACTIVATION_CLAMPED_SILU,
     {0.3f, 2.5f, 1.702f, 0},
     0xf5f99fe52768e1f5},
    {"clamped_after", MOE4_ACTIVATION_SILU_THEN_CLAMP, {1.5f, 7, 1, 0}, 0xbcd29937954af4ee},
    {"other_swiglu", MOE4_ACTIVATION_CLAMPED_SWIGLU, {5, 3, 1.3f, -0.75f}, 0xce837f681410b311},
    {"situ", MOE4_ACTIVATION_SOFT_CAPPED_SILU, {4, 25, 1, 0}, 0xca3a4fb1578d6bf4},
    {"small_caps", MOE4_ACTIVATION_SOFT_CAPPED_SILU, {0.3f, 1e-3f, 2.5f, 0}, 0x1c262b17dc4a656f},
};

static const char *form_name(int row) {
    return forms[row].name;
}

static double exact_h(const struct form *form, double g, double u) {
    double limit = form->constants.limit, up_limit = form->constants.up_limit;
    double alpha = form->constants.alpha, within = fmin(fmax(u, -up_limit), up_limit);
    if (form->activation == MOE4_ACTIVATION_SOFT_CAPPED_SILU)
        return limit * tanh(g / limit) / (1 + exp(-alpha * g)) * up_limit * tanh(u / up_limit);
    if (form->activation == MOE4_ACTIVATION_SILU_THEN_CLAMP)
        return fmin(g / (1 + exp(-alpha * g)), limit) * within;
    g = fmin(g, limit);
    return g / (1 + exp(-alpha * g)) * (within + (double)form->constants.offset);
}

/* h is a function of g times one of u, so each sweep stands for all the pairs. */
TEST_ROWS(activation, keeps_its_bound_and_bits_on_every_g_and_u, MOE4_COUNT_OF(forms), form_name) {
    const struct form *form = &forms[row];
    moe4_gating gating = moe4_gating_of(form->activation, form->constants);
    double bound = ldexp(0x1p-16, expected[form->activation].lost_bits);
    uint32_t *results = test_alloc(sizeof *results * 2 * INPUTS);
    for (int i = 0; i < 2 * INPUTS; i++) {
        float x = moe4_bf16_to_f32((uint16_t)i);
        float g = i < INPUTS ? x : 1.75f, u = i < INPUTS ? -1.25f : x;
        float actual = moe4_gated(&gating, g, u);
        results[i] = isnan(actual) ? MOE4_F32_NAN : moe4_f32_bits(actual);
        if (isnan(x) || (g == -INFINITY && form->activation != MOE4_ACTIVATION_SOFT_CAPPED_SILU)) {
            CHECK(isnan(actual));
            continue;
        }
        double exact = exact_h(form, g, u);
        CHECK_THAT(fabs((double)actual - exact) <= bound * fmax(fabs(exact), 0x1p-40),
                   "at %a and %a: %a, not %a", (double)g, (double)u, (double)actual, exact);
    }
    CHECK_EQUAL(XXH3_64bits(results, sizeof *results * 2 * INPUTS), form->digest);
}
