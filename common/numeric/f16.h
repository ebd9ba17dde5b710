/* IEEE binary16, held in a uint16_t. */
#ifndef MOE4_NUMERIC_F16_H
#define MOE4_NUMERIC_F16_H

#include "common/numeric/minifloat.h"

enum { MOE4_F16_INF = 0x7c00, MOE4_F16_NAN = 0x7fff, MOE4_F16_SIGN = 0x8000 };

/* Exact. Every NaN becomes MOE4_F32_NAN. */
MOE4_INLINE float moe4_f16_to_f32(uint16_t value) {
    uint32_t magnitude = value & (MOE4_F16_SIGN - 1u);
    uint32_t negative = value >= MOE4_F16_SIGN;
    if (magnitude > MOE4_F16_INF)
        return moe4_f32_from_bits(MOE4_F32_NAN);
    if (magnitude == MOE4_F16_INF)
        return moe4_f32_from_bits(negative ? MOE4_F32_SIGN | MOE4_F32_INF : MOE4_F32_INF);
    return moe4_minifloat_to_f32(magnitude, negative, 10, 15);
}

/* To nearest, ties to even, overflowing to Inf. Every NaN becomes MOE4_F16_NAN. */
MOE4_INLINE uint16_t moe4_f32_to_f16(float value) {
    if (moe4_f32_is_nan(value))
        return MOE4_F16_NAN;
    return (uint16_t)(moe4_f32_sign(value) * MOE4_F16_SIGN |
                      moe4_f32_to_minifloat(value, 10, 15, MOE4_F16_INF));
}

#endif
