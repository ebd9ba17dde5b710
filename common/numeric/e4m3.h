/* FP8 E4M3, NVFP4's block scale: from 2^-9 to 448, with no Inf and one NaN of each sign. */
#ifndef MOE4_NUMERIC_E4M3_H
#define MOE4_NUMERIC_E4M3_H

#include "common/numeric/minifloat.h"

enum { MOE4_E4M3_MAX = 0x7e, MOE4_E4M3_NAN = 0x7f, MOE4_E4M3_SIGN = 0x80 };

/* Exact. Both NaNs become MOE4_F32_NAN. */
MOE4_INLINE float moe4_e4m3_to_f32(uint8_t value) {
    uint32_t magnitude = value & (MOE4_E4M3_SIGN - 1u);
    if (magnitude == MOE4_E4M3_NAN)
        return moe4_f32_from_bits(MOE4_F32_NAN);
    return moe4_minifloat_to_f32(magnitude, value >= MOE4_E4M3_SIGN, 3, 7);
}

/* To nearest, ties to even, saturating at 448. Every NaN becomes MOE4_E4M3_NAN. */
MOE4_INLINE uint8_t moe4_f32_to_e4m3(float value) {
    if (moe4_f32_is_nan(value))
        return MOE4_E4M3_NAN;
    return (uint8_t)(moe4_f32_sign(value) * MOE4_E4M3_SIGN |
                     moe4_f32_to_minifloat(value, 3, 7, MOE4_E4M3_MAX));
}

#endif
