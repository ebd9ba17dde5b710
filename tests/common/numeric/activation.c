#include "common/numeric/activation.h"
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

static const struct {
    void (*factor)(mpfr_t factor, double x);
    uint64_t digest; /* of released bits: it must never change */
} expected[MOE4_ACTIVATION_COUNT] = {
    [MOE4_ACTIVATION_SILU] = {silu_factor, 0x81de3622e42d1ad9},
    [MOE4_ACTIVATION_GELU_TANH] = {gelu_tanh_factor, 0xdecf40bfa6504979},
    [MOE4_ACTIVATION_RELU2] = {relu2_factor, 0x242ef42b4852e4a8},
    [MOE4_ACTIVATION_CLAMPED_SWIGLU] = {swiglu_factor, 0xe98bddabad898b03},
};

/* The function of g alone: with no limit, and a u that makes its factor 1. */
static float activate(int row, float g) {
    moe4_activation activation = (moe4_activation)row;
    return moe4_gated(activation, INFINITY, g, moe4_activation_needs_gate(activation) ? 0 : 1);
}

TEST_ROWS(activation, is_close_to_mpfr_on_every_bf16, MOE4_ACTIVATION_COUNT, activation_name) {
    MPFR_DECL_INIT(factor, PRECISION);
    for (int bits = 0; bits < INPUTS; bits++) {
        float x = moe4_bf16_to_f32((uint16_t)bits);
        if (!isfinite(x))
            continue;
        expected[row].factor(factor, (double)x);
        double exact = (double)x * mpfr_get_d(factor, MPFR_RNDN);
        double actual = (double)activate(row, x);
        CHECK_THAT(exact >= 0x1p128 ? actual == INFINITY
                                    : fabs(actual - exact) <= 0x1p-16 * fmax(fabs(exact), 0x1p-40),
                   "at %a: %a, not %a", (double)x, actual, exact);
    }
    mpfr_free_cache();
}

TEST_ROWS(activation, passes_on_what_is_not_finite, MOE4_ACTIVATION_COUNT, activation_name) {
    CHECK(activate(row, INFINITY) == INFINITY);
    CHECK(row == MOE4_ACTIVATION_RELU2 ? activate(row, -INFINITY) == 0
                                       : isnan(activate(row, -INFINITY)));
    CHECK(isnan(activate(row, NAN)));
    CHECK(isnan(moe4_gated((moe4_activation)row, 7, NAN, 1)));
    CHECK(isnan(moe4_gated((moe4_activation)row, 7, 1, NAN)));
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
    for (int bits = 0; bits < INPUTS; bits++) {
        float x = moe4_bf16_to_f32((uint16_t)bits);
        if (isnan(x) || x == -INFINITY)
            continue;
        CHECK(moe4_clamped_swiglu(x, 0, limit) ==
              activate(MOE4_ACTIVATION_CLAMPED_SWIGLU, fminf(x, limit)));
        CHECK(moe4_clamped_swiglu(1, x, limit) ==
              (fmaxf(fminf(x, limit), -limit) + 1) * activate(MOE4_ACTIVATION_CLAMPED_SWIGLU, 1));
    }
}
