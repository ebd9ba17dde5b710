/* An operand of Blackwell's FP4 unit, which needs the codes and their scale apart. */
#ifndef MOE4_CPU_FP4_BLOCK_H
#define MOE4_CPU_FP4_BLOCK_H

#include "common/numeric/nvfp4_quantize.h"

typedef struct moe4_fp4_block {
    uint8_t codes[MOE4_NVFP4_BLOCK / 2];
    uint8_t scale;
} moe4_fp4_block;

static inline void moe4_quantize_fp4_blocks(const uint16_t *input, int64_t columns,
                                            float input_scale, moe4_fp4_block *blocks) {
    for (int64_t k = 0; k < columns; k += MOE4_NVFP4_BLOCK, blocks++)
        blocks->scale = moe4_nvfp4_quantize_block(input + k, input_scale, blocks->codes);
}

#endif
