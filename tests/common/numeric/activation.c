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

static const struct {
    void (*factor)(mpfr_t factor, double x);
    uint64_t digest; /* of released bits: it must never change */
} expected[MOE4_ACTIVATION_COUNT] = {
    [MOE4_ACTIVATION_SILU] = {silu_factor, 0x81de3622e42d1ad9},
    [MOE4_ACTIVATION_GELU_TANH] = {gelu_tanh_factor, 0xdecf40bfa6504979},
};

TEST_ROWS(activation, is_close_to_mpfr_on_every_bf16, MOE4_ACTIVATION_COUNT, activation_name) {
    MPFR_DECL_INIT(factor, PRECISION);
    for (int bits = 0; bits < INPUTS; bits++) {
        float x = moe4_bf16_to_f32((uint16_t)bits);
        if (!isfinite(x))
            continue;
        expected[row].factor(factor, (double)x);
        double exact = (double)x * mpfr_get_d(factor, MPFR_RNDN);
        double actual = (double)moe4_activate((moe4_activation)row, x);
        CHECK_THAT(fabs(actual - exact) <= 0x1p-16 * fmax(fabs(exact), 0x1p-40),
                   "at %a: %a, not %a", (double)x, actual, exact);
    }
    mpfr_free_cache();
}

TEST_ROWS(activation, passes_on_what_is_not_finite, MOE4_ACTIVATION_COUNT, activation_name) {
    CHECK(moe4_activate((moe4_activation)row, INFINITY) == INFINITY);
    CHECK(isnan(moe4_activate((moe4_activation)row, -INFINITY)));
    CHECK(isnan(moe4_activate((moe4_activation)row, NAN)));
}

TEST_ROWS(activation, keeps_its_bits, MOE4_ACTIVATION_COUNT, activation_name) {
    uint32_t *results = test_alloc(INPUTS * sizeof *results);
    for (int bits = 0; bits < INPUTS; bits++) {
        float result = moe4_activate((moe4_activation)row, moe4_bf16_to_f32((uint16_t)bits));
        results[bits] = isnan(result) ? MOE4_F32_NAN : moe4_f32_bits(result);
    }
    CHECK_EQUAL(XXH3_64bits(results, INPUTS * sizeof *results), expected[row].digest);
}
