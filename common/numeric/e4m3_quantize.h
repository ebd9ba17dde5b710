/* Activations in E4M3, for the FP8 tensor cores. A row is cut into segments, each with an f32
 * scale. A segment is also how far a chain runs before it is promoted: added into an f32 sum. */
#ifndef MOE4_NUMERIC_E4M3_QUANTIZE_H
#define MOE4_NUMERIC_E4M3_QUANTIZE_H

#include "common/moe4.h"
#include "common/numeric/bf16.h"
#include "common/numeric/e4m3.h"

enum { MOE4_SEGMENT_COLUMNS = 128 };

/* A segment's scale. `largest` is the largest of its bf16 inputs without their signs, as integers;
 * under MOE4_SCALING_TOKEN, of the whole row's. The floor keeps 1 / scale finite. */
MOE4_INLINE float moe4_segment_scale(moe4_input_scaling scaling, uint32_t largest,
                                     float static_scale) {
    const uint32_t floor = 0x0d80; /* 2^-100 */
    if (largest >= MOE4_F32_INF >> 16)
        return moe4_f32_from_bits(MOE4_F32_NAN);
    if (scaling == MOE4_SCALING_STATIC)
        return static_scale;
    float scale = moe4_f32_from_bits((largest > floor ? largest : floor) << 16) / 448.0f;
    if (scaling != MOE4_SCALING_POWER_OF_TWO)
        return scale;
    return moe4_f32_from_bits((moe4_f32_bits(scale) + 0x7fffffu) & MOE4_F32_INF);
}

MOE4_INLINE uint8_t moe4_segment_code(uint16_t input, float scale) {
    return moe4_f32_to_e4m3(moe4_bf16_to_f32(input) * (1.0f / scale));
}

/* What the stage of a quantized input shows of a code. */
MOE4_INLINE uint16_t moe4_segment_value(uint8_t code, float scale) {
    return moe4_f32_to_bf16(moe4_e4m3_to_f32(code) * scale);
}

#endif
