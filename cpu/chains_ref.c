/* The definitions of the chains, of bf16 and of f16 operands. They are never tuned. */
#include "common/numeric/bits.h"
#include "cpu/step.h"
#include "cpu/sums.h"

void moe4_chains_ref(const moe4_step_row *step, const moe4_row_block *block,
                     const moe4_inputs *inputs, float (*sums)[MOE4_BLOCK_ROWS]) {
    moe4_strand strand = moe4_strand_or_all(block->strand, block->bank->columns);
    for (int row = 0; row < block->rows; row++) {
        uint32_t chains[MOE4_BLOCK_INPUTS] = {0};
        for (int64_t k = strand.first; k < strand.end; k = moe4_next_in_strand(&strand, k)) {
            uint16_t weights[MOE4_STEP_DEPTH];
            moe4_decode_ref(block, row, k, weights);
            for (int at = 0; strand.repacking.drop && at < MOE4_STEP_DEPTH; at++)
                weights[at] = moe4_drop_operand(weights[at], strand.repacking.drop);
            for (int at = 0; at < MOE4_STEP_DEPTH; at += step->products)
                for (int i = 0; i < inputs->count; i++) {
                    chains[i] = moe4_step(step, MOE4_BF16, weights + at, inputs->rows[i] + k + at,
                                          chains[i]);
                    moe4_observe(inputs, k + at, step->products, MOE4_NO_LANE, MOE4_NO_LANE,
                                 moe4_f32_from_bits(chains[i]));
                }
        }
        for (int i = 0; i < inputs->count; i++)
            sums[i][row] = moe4_f32_from_bits(chains[i]);
    }
}

float moe4_f16_chain(const moe4_step_row *step, const moe4_f16_tile *tile, int row, int column) {
    uint32_t chain = 0;
    for (int64_t first = 0; first < tile->depth; first += MOE4_STEP_DEPTH) {
        uint16_t x[MOE4_STEP_DEPTH] = {0}, w[MOE4_STEP_DEPTH] = {0};
        for (int64_t k = first; k < first + MOE4_STEP_DEPTH && k < tile->depth; k++) {
            x[k - first] = tile->x[row * tile->depth + k];
            w[k - first] = tile->w[k * tile->w_stride + column];
        }
        chain = moe4_instruction(step, MOE4_F16, x, w, chain);
    }
    return moe4_f32_from_bits(chain);
}

void moe4_f16_chains_ref(const moe4_step_row *step, const moe4_f16_tile *tile,
                         float (*sums)[MOE4_BLOCK_ROWS]) {
    for (int row = 0; row < tile->rows; row++)
        for (int column = 0; column < tile->columns; column++)
            sums[row][column] = moe4_f16_chain(step, tile, row, column);
}
