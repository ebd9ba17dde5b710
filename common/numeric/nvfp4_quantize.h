/* Quantizing activations to NVFP4: the definition, with true divisions. */
#ifndef MOE4_NUMERIC_NVFP4_QUANTIZE_H
#define MOE4_NUMERIC_NVFP4_QUANTIZE_H

#include "common/numeric/nvfp4.h"

/* A block's scale before its rounding. `largest` is the largest of the block's bf16 bits without
 * their signs, so a NaN passes an Inf. */
MOE4_INLINE float moe4_nvfp4_ideal_scale(uint16_t largest, float input_scale) {
    if (largest >= MOE4_BF16_INF)
        return moe4_f32_from_bits(MOE4_F32_NAN);
    return largest == 0 ? 1.0f : moe4_bf16_to_f32(largest) / (6.0f * input_scale);
}

MOE4_INLINE uint8_t moe4_nvfp4_block_scale(uint16_t largest, float input_scale) {
    return moe4_f32_to_e4m3(moe4_nvfp4_ideal_scale(largest, input_scale));
}

/* Under the NaN scale every code is 7. Under a scale of 0 it is 15 for a negative, else 7. */
MOE4_INLINE uint8_t moe4_nvfp4_quantize_value(uint16_t x, uint8_t scale, float input_scale) {
    return moe4_f32_to_e2m1(moe4_bf16_to_f32(x) / (moe4_e4m3_to_f32(scale) * input_scale));
}

/* From 16 bf16 values to 8 bytes of codes. Returns the block's scale. */
MOE4_INLINE uint8_t moe4_nvfp4_quantize_block(const uint16_t *x, float input_scale,
                                              uint8_t *codes) {
    uint16_t largest = 0;
    for (int i = 0; i < MOE4_NVFP4_BLOCK; i++) {
        uint16_t magnitude = x[i] & MOE4_BF16_MAGNITUDE;
        largest = magnitude > largest ? magnitude : largest;
    }
    uint8_t scale = moe4_nvfp4_block_scale(largest, input_scale);
    for (int i = 0; i < MOE4_NVFP4_BLOCK; i += 2)
        codes[i / 2] = (uint8_t)(moe4_nvfp4_quantize_value(x[i], scale, input_scale) |
                                 moe4_nvfp4_quantize_value(x[i + 1], scale, input_scale) << 4);
    return scale;
}

/* bf16((code * scale) * global_scale). With a global scale of 1 it is exact. */
MOE4_INLINE uint16_t moe4_nvfp4_dequantize_value(uint8_t code, uint8_t scale, float global_scale) {
    return moe4_f32_to_bf16(moe4_e2m1_to_f32(code) * moe4_e4m3_to_f32(scale) * global_scale);
}

/* What a recipe that quantizes makes of 16 inputs: code * scale, in bf16. `rounded` may be `x`. */
MOE4_INLINE void moe4_nvfp4_round_block(const uint16_t *x, float input_scale, uint16_t *rounded) {
    uint8_t codes[MOE4_NVFP4_BLOCK / 2];
    uint8_t scale = moe4_nvfp4_quantize_block(x, input_scale, codes);
    for (int i = 0; i < MOE4_NVFP4_BLOCK; i++)
        rounded[i] = moe4_nvfp4_dequantize_value(moe4_nvfp4_code(codes, i), scale, 1.0f);
}

#endif
