/* The definition of a chain on Blackwell's FP4 unit. It is never tuned. */
#include "common/base/parallel.h"
#include "cpu/step.h"
#include "cpu/sums.h"

/* The unit multiplies code * scale. A sum is divided as a chain's operands are, which is exact, so
 * that alpha is the same. */
void moe4_fp4_chains_ref(const moe4_step_row *step, const moe4_row_block *block,
                         const moe4_inputs *inputs, float (*sums)[MOE4_BLOCK_ROWS]) {
    (void)step;
    const moe4_bank *bank = block->bank;
    int64_t blocks = bank->columns / MOE4_NVFP4_BLOCK;
    for (int row = 0; row < block->rows; row++) {
        const uint8_t *codes = moe4_bank_weight_row(bank, block->expert, block->first_row + row);
        const uint8_t *scales = moe4_bank_scale_row(bank, block->expert, block->first_row + row);
        uint32_t chains[MOE4_BLOCK_INPUTS] = {0};
        for (int64_t first = 0; first < blocks; first += MOE4_FP4_STEP_BLOCKS) {
            moe4_fp4_block weights[MOE4_FP4_STEP_BLOCKS];
            int count = (int)moe4_min(MOE4_FP4_STEP_BLOCKS, blocks - first);
            for (int b = 0; b < count; b++) {
                memcpy(weights[b].codes, codes + (first + b) * MOE4_NVFP4_BLOCK / 2,
                       sizeof weights[b].codes);
                weights[b].scale = scales[first + b];
            }
            for (int i = 0; i < inputs->count; i++) {
                chains[i] = moe4_fp4_step(weights, inputs->blocks[i] + first, count, chains[i]);
                sums[i][row] = moe4_f32_from_bits(chains[i]) / MOE4_NVFP4_ALPHA_FACTOR;
                moe4_observe(inputs, first * MOE4_NVFP4_BLOCK, count * MOE4_NVFP4_BLOCK,
                             MOE4_NO_LANE, MOE4_NO_LANE, sums[i][row]);
            }
        }
    }
}
