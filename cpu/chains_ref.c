/* The definition of a chain. It is never tuned. */
#include "common/numeric/bits.h"
#include "cpu/step.h"
#include "cpu/sums.h"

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
