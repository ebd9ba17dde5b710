#include "common/numeric/routing.h"
#include "tests/support/test.h"

#include <float.h>

TEST(routing_order, keys_rise_with_their_values) {
    const float values[] = {-INFINITY,    -FLT_MAX, -1,      -FLT_TRUE_MIN, 0,
                            FLT_TRUE_MIN, 1,        FLT_MAX, INFINITY};
    uint32_t last = MOE4_KEY_NONE;
    for (size_t i = 0; i < MOE4_COUNT_OF(values); i++) {
        uint32_t key = moe4_key_of(values[i]);
        CHECK(key > last && key < MOE4_KEY_NAN);
        CHECK_EQUAL(moe4_f32_bits(moe4_key_value(key)), moe4_f32_bits(values[i]));
        last = key;
    }
    CHECK_EQUAL(moe4_key_of(-0.0f), moe4_key_of(0.0f));
    CHECK_EQUAL(moe4_key_of(moe4_f32_from_bits(0xffc00001u)), MOE4_KEY_NAN);
    CHECK(isnan(moe4_key_value(MOE4_KEY_NAN)));
}

TEST(routing_exp, is_within_its_bound) {
    double worst = 0;
    for (uint32_t bits = moe4_f32_bits(0x1p-30f); bits <= moe4_f32_bits(87); bits += 101) {
        float x = -moe4_f32_from_bits(bits);
        double error = fabs((double)moe4_exp(x) / exp((double)x) - 1);
        worst = error <= worst ? worst : error;
    }
    CHECK_THAT(worst <= 0x1p-23, "the relative error reaches %a", worst);
}

TEST(routing_exp, has_exact_ends) {
    CHECK(moe4_exp(0) == 1 && moe4_exp(-0.0f) == 1);
    CHECK(moe4_exp(-87) >= FLT_MIN && moe4_exp(-87.5f) == 0 && moe4_exp(-INFINITY) == 0);
    CHECK(isnan(moe4_exp(NAN)));
}

TEST(routing_scores, are_within_their_bounds) {
    for (uint32_t bits = moe4_f32_bits(0x1p-30f); bits <= moe4_f32_bits(0x1p30f); bits += 2003) {
        float x = moe4_f32_from_bits(bits % 2 ? bits | MOE4_F32_SIGN : bits);
        double softplus = x > 40 ? (double)x : log1p(exp((double)x));
        double root = moe4_sqrt_softplus(x), capped = moe4_cap_logit(x, 30);
        CHECK_THAT(x < -87 ? root == 0 : fabs(root / sqrt(softplus) - 1) <= 0x1p-22,
                   "the square root of softplus(%a) is not %a", (double)x, root);
        CHECK_THAT(fabs(capped / (30 * tanh((double)x / 30)) - 1) <= 0x1p-21,
                   "%a is not capped to %a", (double)x, capped);
    }
}

TEST(routing_scores, have_exact_ends) {
    CHECK(moe4_sqrt_softplus(-INFINITY) == 0 && moe4_sqrt_softplus(INFINITY) == INFINITY);
    CHECK(moe4_cap_logit(-INFINITY, 3) == -3 && moe4_cap_logit(INFINITY, 3) == 3);
    CHECK(moe4_cap_logit(0, 3) == 0);
    CHECK(isnan(moe4_sqrt_softplus(NAN)) && isnan(moe4_cap_logit(NAN, 3)));
}
