/* What f16, E4M3 and E2M1 share: their magnitudes, to and from f32. No floating-point mode changes
 * either direction. Signs, NaN and overflow differ, and are each format's own. */
#ifndef MOE4_NUMERIC_MINIFLOAT_H
#define MOE4_NUMERIC_MINIFLOAT_H

#include "common/numeric/bits.h"

/* `magnitude` is the exponent field above the fraction, and `sign` is 0 or 1. */
MOE4_INLINE float moe4_minifloat_to_f32(uint32_t magnitude, uint32_t sign, int fraction_bits,
                                        int bias) {
    uint32_t field = magnitude >> fraction_bits;
    uint32_t normal = field + (field == 0);
    uint32_t significand = magnitude - ((normal - 1u) << fraction_bits);
    uint32_t unit = (normal + (uint32_t)(127 - bias - fraction_bits)) << 23;
    return (float)significand * moe4_f32_from_bits(sign << 31 | unit);
}

/* The magnitude nearest to |value|, ties to even, but at most `largest`. Not for NaN. */
MOE4_INLINE uint32_t moe4_f32_to_minifloat(float value, int fraction_bits, int bias,
                                           uint32_t largest) {
    uint32_t bits = moe4_f32_bits(value) & ~MOE4_F32_SIGN;
    int field = (int)(bits >> 23) - 127 + bias;
    int normal = field > 1 ? field : 1;
    int dropped = 23 - fraction_bits + normal - field;
    if (dropped > 24)
        return 0; /* under half of the smallest subnormal */
    uint32_t significand = (bits & 0x7fffffu) | 0x800000u;
    uint32_t bias_to_even = (1u << (dropped - 1)) - 1u + (significand >> dropped & 1u);
    uint32_t magnitude =
        ((uint32_t)(normal - 1) << fraction_bits) + ((significand + bias_to_even) >> dropped);
    return magnitude < largest ? magnitude : largest;
}

#endif
