/* NVFP4 blocks: 16 E2M1 codes in 8 bytes, and one E4M3 scale. */
#ifndef MOE4_NUMERIC_NVFP4_H
#define MOE4_NUMERIC_NVFP4_H

#include "common/numeric/bf16.h"
#include "common/numeric/e2m1.h"
#include "common/numeric/e4m3.h"

enum { MOE4_NVFP4_BLOCK = 16 };

/* Operands are this much smaller than code * scale, and alpha that much larger. */
#define MOE4_NVFP4_ALPHA_FACTOR 0x1p7f

/* The even column is the low nibble. */
MOE4_INLINE uint8_t moe4_nvfp4_code(const uint8_t *codes, int64_t column) {
    return (uint8_t)(codes[column / 2] >> (column % 2 * 4) & 0xf);
}

/* What a chain multiplies: code * scale * 2^-7. With at most 6 significant bits, and a magnitude of
 * 0 or from 2^-17 to 21, it is exact in bf16. */
MOE4_INLINE uint16_t moe4_nvfp4_operand(uint8_t code, uint8_t scale) {
    return moe4_f32_to_bf16(moe4_e2m1_to_f32(code) *
                            (moe4_e4m3_to_f32(scale) * (1.0f / MOE4_NVFP4_ALPHA_FACTOR)));
}

MOE4_INLINE void moe4_nvfp4_block_operands(const uint8_t *codes, uint8_t scale,
                                           uint16_t *operands) {
    for (int i = 0; i < MOE4_NVFP4_BLOCK; i++)
        operands[i] = moe4_nvfp4_operand(moe4_nvfp4_code(codes, i), scale);
}

#endif
