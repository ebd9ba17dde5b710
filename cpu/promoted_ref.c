/* The definition of the promoted sums. It is never tuned. */
#include "common/base/parallel.h"
#include "cpu/step.h"
#include "cpu/sums.h"

#include <math.h>

enum { DEPTH = MOE4_STEP_E4M3_DEPTH };

static uint32_t widened_steps(const moe4_step_row *step, const uint8_t *w, const uint8_t *x,
                              uint32_t chain) {
    uint8_t a[DEPTH], b[DEPTH];
    for (int place = 0; place < DEPTH; place++) {
        a[place] = w[moe4_widened_column(place)];
        b[place] = x[moe4_widened_column(place)];
    }
    return moe4_instruction(step, MOE4_F8_E4M3, a, b, chain);
}

static float promote(moe4_promotion_order order, float chain, float sx, float sw, float total) {
    switch (order) {
    case MOE4_PROMOTE_BY_PRODUCT:
        break;
    case MOE4_PROMOTE_INPUT_FIRST:
        return fmaf(chain * sx, sw, total);
    case MOE4_PROMOTE_WEIGHT_FIRST:
        return fmaf(chain * sw, sx, total);
    case MOE4_PROMOTE_NEVER:
        return chain;
    }
    return fmaf(chain, sx * sw, total);
}

typedef struct promoted_sum {
    uint32_t chain;
    float total;
} promoted_sum;

/* The steps in a segment's padding are left out, since they change no chain. */
static void add_segment(const moe4_step_row *step, const moe4_inputs *inputs, int64_t columns,
                        int64_t first, const moe4_segment *w, const moe4_segment *x,
                        promoted_sum *sum) {
    int64_t length = moe4_chain_columns(inputs->promotion);
    bool widens = inputs->promotion.widens;
    int depth = widens ? DEPTH : step->products;
    for (int at = 0; at < moe4_segment_width(columns, first); at += depth) {
        int64_t column = first + at, end = moe4_min(column + depth, columns);
        sum->chain = widens
                         ? widened_steps(step, w->codes + at, x->codes + at, sum->chain)
                         : moe4_step(step, MOE4_F8_E4M3, w->codes + at, x->codes + at, sum->chain);
        float chain = moe4_f32_from_bits(sum->chain);
        moe4_observe(inputs, column, (int)(end - column), 1, MOE4_NO_LANE, chain);
        if (end % length && end < columns)
            continue;
        *sum = (promoted_sum){
            0, promote(inputs->promotion.order, chain, x->scale, w->scale, sum->total)};
        if (inputs->promotion.order != MOE4_PROMOTE_NEVER)
            moe4_observe(inputs, column - column % length, 0, 0, 1, sum->total);
    }
}

void moe4_promoted_ref(const moe4_step_row *step, const moe4_row_block *block,
                       const moe4_inputs *inputs, float (*sums)[MOE4_BLOCK_ROWS]) {
    int64_t columns = block->bank->columns;
    for (int row = 0; row < block->rows; row++) {
        moe4_weight_row weights =
            moe4_open_weight_row(block->bank, block->expert, block->first_row + row);
        promoted_sum each[MOE4_BLOCK_INPUTS] = {{0}};
        for (int64_t first = 0; first < columns; first += MOE4_SEGMENT_COLUMNS) {
            moe4_segment w;
            moe4_weight_segment(&weights, first, &w);
            for (int i = 0; i < inputs->count; i++)
                add_segment(step, inputs, columns, first, &w,
                            &inputs->segments[i][first / MOE4_SEGMENT_COLUMNS], &each[i]);
        }
        for (int i = 0; i < inputs->count; i++)
            sums[i][row] = each[i].total * weights.scale;
    }
}
