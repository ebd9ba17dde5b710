/* bfloat16, held in a uint16_t. */
#ifndef MOE4_NUMERIC_BF16_H
#define MOE4_NUMERIC_BF16_H

#include "common/numeric/bits.h"

enum { MOE4_BF16_INF = 0x7f80, MOE4_BF16_NAN = 0x7fff, MOE4_BF16_MAGNITUDE = 0x7fff };

MOE4_INLINE float moe4_bf16_to_f32(uint16_t value) {
    return moe4_f32_from_bits((uint32_t)value << 16);
}

/* To nearest, ties to even. Every NaN becomes MOE4_BF16_NAN, as in the GPU's own conversion. */
MOE4_INLINE uint16_t moe4_f32_to_bf16(float value) {
    uint32_t bits = moe4_f32_bits(value);
    if (moe4_f32_is_nan(value))
        return MOE4_BF16_NAN;
    return (uint16_t)((bits + 0x7fffu + (bits >> 16 & 1u)) >> 16);
}

#endif
