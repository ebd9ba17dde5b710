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
