/* The peers' activation functions, from the recorded units. */
#include "cpu/peers/peer.h"
#include "cpu/peers/units.h"

#include <math.h>

enum { DIGIT_VALUES = 16 };

/* An estimate that is 0 or not finite is right as it is. */
static float with_last_digit(float estimate, char digit) {
    if (estimate == 0 || !isfinite(estimate))
        return estimate;
    uint32_t bits = moe4_f32_bits(estimate);
    uint32_t wanted = (uint32_t)(digit <= '9' ? digit - '0' : digit - 'a' + 10);
    uint32_t ahead = (wanted - bits + DIGIT_VALUES / 2) % DIGIT_VALUES;
    return moe4_f32_from_bits(bits + ahead - DIGIT_VALUES / 2);
}

static float recorded(moe4_unit unit, uint16_t g, double estimate) {
    int field = (g & MOE4_BF16_MAGNITUDE) / MOE4_UNIT_FRACTIONS - MOE4_UNIT_FIRST_FIELD;
    if (field < 0 || field >= MOE4_UNIT_FIELDS)
        return (float)estimate;
    const char *digits = moe4_unit_digits[unit][field + (g >> 15) * MOE4_UNIT_FIELDS];
    return with_last_digit((float)estimate, digits[g % MOE4_UNIT_FRACTIONS]);
}

float moe4_approximate_inverse(float scale, float largest) {
    uint32_t bits = moe4_f32_bits(largest);
    if (bits & UINT16_MAX) /* the quantizer's floor, at which none was recorded */
        return 1 / scale;
    return with_last_digit(1 / scale, moe4_inverse_digits[(bits >> 16) % MOE4_UNIT_FRACTIONS]);
}

float moe4_power_of_two_above(float scale) {
    return exp2f(ceilf((float)log2((double)scale)));
}

static float exponent_of(bool is_steep, uint16_t g) {
    return -moe4_bf16_to_f32(g) * (is_steep ? 1.702f : 1);
}

static float divisor(bool is_steep, uint16_t g) {
    return 1 + recorded(is_steep ? MOE4_UNIT_EXP_1702 : MOE4_UNIT_EXP, g,
                        exp((double)exponent_of(is_steep, g)));
}

static float fast_divisor(bool is_steep, uint16_t g) {
    return 1 + (float)exp2((double)(exponent_of(is_steep, g) * 0x1.715476p+0f));
}

static float fast_sigmoid(bool is_steep, uint16_t g) {
    return recorded(is_steep ? MOE4_UNIT_FAST_SIGMOID_1702 : MOE4_UNIT_FAST_SIGMOID, g,
                    1 / (double)fast_divisor(is_steep, g));
}

static float gelu_tanh(moe4_unit unit, uint16_t g, float cubic) {
    float t = recorded(unit, g, tanh((double)(cubic * 0.7978845608028654f)));
    return 0.5f * moe4_bf16_to_f32(g) * (1 + t);
}

float moe4_curve_at(moe4_curve curve, bool is_steep, uint16_t g) {
    const float kappa = 0.044715f;
    float x = moe4_bf16_to_f32(g);
    switch (curve) {
    case MOE4_CURVE_NONE:
        break;
    case MOE4_CURVE_SILU:
        return x / divisor(is_steep, g);
    case MOE4_CURVE_SILU_BY_SIGMOID:
        return x * (1 / divisor(is_steep, g));
    case MOE4_CURVE_DIVISOR:
        return divisor(is_steep, g);
    case MOE4_CURVE_TRITON_SILU:
    case MOE4_CURVE_TRITON_SILU_BY_SIGMOID:
        return x * fast_sigmoid(is_steep, g);
    case MOE4_CURVE_HUMMING_SILU:
        return x * (fast_divisor(is_steep, g) > 0x1p126f ? 0 : fast_sigmoid(is_steep, g));
    case MOE4_CURVE_TORCH_SWIGLU:
        return x *
               moe4_bf16_rounded(1 / divisor(false, moe4_f32_to_bf16(-exponent_of(is_steep, g))));
    case MOE4_CURVE_GELU:
        return x * 0.5f * (1 + recorded(MOE4_UNIT_ERF, g, erf((double)(x * 0.7071067811865476f))));
    case MOE4_CURVE_GELU_TANH:
        return gelu_tanh(MOE4_UNIT_TANH, g, fmaf(kappa, x * x * x, x));
    case MOE4_CURVE_HUMMING_GELU_TANH:
        return gelu_tanh(MOE4_UNIT_TANH_HUMMING, g, fmaf(kappa * x * x, x, x));
    case MOE4_CURVE_RELU2:
        return moe4_relu2(x);
    }
    return x;
}
