/* The definition of a chain and of each format's operands. It is never tuned. */
#include "common/core/bank.h"
#include "common/numeric/nvfp4.h"
#include "cpu/step.h"
#include "cpu/sums.h"

void moe4_decode_ref(const moe4_row_block *block, int row, int64_t column, uint16_t *operands) {
    const moe4_bank *bank = block->bank;
    const uint8_t *weights = moe4_bank_weight_row(bank, block->expert, block->first_row + row);
    switch (bank->format) {
    default:
    case MOE4_FORMAT_NVFP4: {
        const uint8_t *scales = moe4_bank_scale_row(bank, block->expert, block->first_row + row);
        moe4_nvfp4_block_operands(weights + column / 2, scales[column / MOE4_NVFP4_BLOCK],
                                  operands);
        break;
    }
    case MOE4_FORMAT_BF16:
        memcpy(operands, weights + column * 2, MOE4_STEP_DEPTH * sizeof *operands);
        break;
    }
}

void moe4_chains_ref(const moe4_profile_row *profile, const moe4_row_block *block,
                     const moe4_inputs *inputs, float (*sums)[MOE4_BLOCK_ROWS]) {
    for (int row = 0; row < block->rows; row++) {
        uint32_t chains[MOE4_BLOCK_INPUTS] = {0};
        for (int64_t k = 0; k < block->bank->columns; k += MOE4_STEP_DEPTH) {
            uint16_t weights[MOE4_STEP_DEPTH];
            moe4_decode_ref(block, row, k, weights);
            for (int i = 0; i < inputs->count; i++)
                chains[i] =
                    moe4_instruction(profile, MOE4_BF16, weights, inputs->rows[i] + k, chains[i]);
        }
        for (int i = 0; i < inputs->count; i++)
            sums[i][row] = moe4_f32_from_bits(chains[i]);
    }
}
