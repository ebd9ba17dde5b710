/* The definition of the promoted sums. It is never tuned. */
#include "common/base/parallel.h"
#include "cpu/step.h"
#include "cpu/sums.h"

#include <math.h>

static float chain_of(const moe4_step_row *step, const moe4_inputs *inputs, int64_t first,
                      int width, const moe4_segment *w, const moe4_segment *x) {
    uint32_t chain = 0;
    for (int at = 0; at < MOE4_SEGMENT_COLUMNS; at += step->products) {
        chain = moe4_step(step, MOE4_F8_E4M3, w->codes + at, x->codes + at, chain);
        if (at < width)
            moe4_observe(inputs, first + at, (int)moe4_min(step->products, width - at), 1,
                         MOE4_NO_LANE, moe4_f32_from_bits(chain));
    }
    return moe4_f32_from_bits(chain);
}

void moe4_promoted_ref(const moe4_step_row *step, const moe4_row_block *block,
                       const moe4_inputs *inputs, float (*sums)[MOE4_BLOCK_ROWS]) {
    for (int row = 0; row < block->rows; row++) {
        moe4_weight_row weights =
            moe4_open_weight_row(block->bank, block->expert, block->first_row + row);
        float totals[MOE4_BLOCK_INPUTS] = {0};
        for (int64_t first = 0; first < block->bank->columns; first += MOE4_SEGMENT_COLUMNS) {
            int width = moe4_segment_width(block->bank->columns, first);
            moe4_segment w;
            moe4_weight_segment(&weights, first, &w);
            for (int i = 0; i < inputs->count; i++) {
                const moe4_segment *x = &inputs->segments[i][first / MOE4_SEGMENT_COLUMNS];
                float chain = chain_of(step, inputs, first, width, &w, x);
                totals[i] = fmaf(chain, x->scale * w.scale, totals[i]);
                moe4_observe(inputs, first, 0, 0, 1, totals[i]);
            }
        }
        for (int i = 0; i < inputs->count; i++)
            sums[i][row] = totals[i] * weights.scale;
    }
}
