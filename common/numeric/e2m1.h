/* FP4 E2M1, in the low four bits of a byte: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and a sign. */
#ifndef MOE4_NUMERIC_E2M1_H
#define MOE4_NUMERIC_E2M1_H

#include "common/numeric/minifloat.h"

enum { MOE4_E2M1_MAX = 0x7, MOE4_E2M1_SIGN = 0x8 };

MOE4_INLINE float moe4_e2m1_to_f32(uint8_t code) {
    return moe4_minifloat_to_f32(code & (MOE4_E2M1_SIGN - 1u), (code & MOE4_E2M1_SIGN) != 0, 1, 1);
}

/* To nearest, ties to even, saturating at 6. The format has no NaN: one becomes +6, as in CUDA. */
MOE4_INLINE uint8_t moe4_f32_to_e2m1(float value) {
    if (moe4_f32_is_nan(value))
        return MOE4_E2M1_MAX;
    return (uint8_t)(moe4_f32_sign(value) * MOE4_E2M1_SIGN |
                     moe4_f32_to_minifloat(value, 1, 1, MOE4_E2M1_MAX));
}

#endif
