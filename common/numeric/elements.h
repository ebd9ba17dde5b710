/* Elements of a tensor whose dtype is bf16, f16 or f32. */
#ifndef MOE4_NUMERIC_ELEMENTS_H
#define MOE4_NUMERIC_ELEMENTS_H

#include "common/moe4.h"
#include "common/numeric/bf16.h"
#include "common/numeric/f16.h"

static inline float moe4_load_element(moe4_dtype dtype, const void *tensor, int64_t index) {
    if (dtype == MOE4_F32)
        return ((const float *)tensor)[index];
    uint16_t bits = ((const uint16_t *)tensor)[index];
    return dtype == MOE4_BF16 ? moe4_bf16_to_f32(bits) : moe4_f16_to_f32(bits);
}

/* To nearest, ties to even. A NaN is stored as the canonical one. */
static inline void moe4_store_element(moe4_dtype dtype, void *tensor, int64_t index, float value) {
    if (dtype == MOE4_F32)
        ((float *)tensor)[index] =
            moe4_f32_is_nan(value) ? moe4_f32_from_bits(MOE4_F32_NAN) : value;
    else
        ((uint16_t *)tensor)[index] =
            dtype == MOE4_BF16 ? moe4_f32_to_bf16(value) : moe4_f32_to_f16(value);
}

#endif
