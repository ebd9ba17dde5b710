/* Marlin's sums, made of a path's chains. A CTA's warps take a segment's runs in turn, and each
 * chains its own. The warps and then the segments are added in f32, from the last to the first. */
#include "common/base/parallel.h"
#include "cpu/marlin/product.h"

typedef float block_sums[MOE4_BLOCK_INPUTS][MOE4_BLOCK_ROWS];

typedef struct summing {
    const moe4_marlin_product *product;
    moe4_sums_fn *chains;
    const moe4_step_row *step;
} summing;

typedef struct warp_observer {
    const moe4_observer *outer;
    int warp;
} warp_observer;

static void see_in_warp(void *context, moe4_rounding step) {
    const warp_observer *observer = context;
    step.lane = MOE4_MARLIN_WARP;
    step.term = observer->warp;
    observer->outer->see(observer->outer->context, step);
}

static void add(int count, int rows, block_sums terms, block_sums sums) {
    for (int i = 0; i < count; i++)
        for (int row = 0; row < rows; row++)
            sums[i][row] += terms[i][row];
}

static void sum_segment(const summing *task, moe4_row_block block, const moe4_inputs *inputs,
                        int64_t first, int64_t end, block_sums sums) {
    const moe4_marlin_product *product = task->product;
    moe4_strand strand = {0, product->tile.columns, moe4_min(end, block.bank->columns),
                          product->repacking};
    warp_observer seen = {inputs->observer, product->tile.columns / MOE4_STRAND_RUN};
    moe4_observer observer = {see_in_warp, &seen};
    moe4_inputs of_warp = *inputs;
    of_warp.observer = inputs->observer ? &observer : NULL;
    block.strand = &strand;
    memset(sums, 0, (size_t)inputs->count * sizeof sums[0]);
    while (seen.warp-- > 0) {
        block_sums chains;
        strand.first = first + (int64_t)seen.warp * MOE4_STRAND_RUN;
        task->chains(task->step, &block, &of_warp, chains);
        add(inputs->count, block.rows, chains, sums);
        moe4_observe(inputs, 0, 0, MOE4_MARLIN_SEGMENT, MOE4_MARLIN_WARP, sums[0][0]);
    }
}

static void sum_segments(const summing *task, moe4_row_block block, const moe4_inputs *inputs,
                         int64_t cut, block_sums sums) {
    int64_t stripe = task->product->stripe, end = cut;
    while (end < task->product->columns)
        end += stripe;
    memset(sums, 0, (size_t)inputs->count * sizeof sums[0]);
    for (; end >= cut; end -= stripe) {
        block_sums segment;
        sum_segment(task, block, inputs, end == cut ? 0 : end - stripe, end, segment);
        add(inputs->count, block.rows, segment, sums);
        moe4_observe(inputs, 0, 0, MOE4_MARLIN_TOTAL, MOE4_MARLIN_SEGMENT, sums[0][0]);
    }
}

/* The block lies in one tile, and its sums go to the rows from `offset`. Inputs whose row blocks
 * cut that tile alike are summed together. */
static void sum_tile(const summing *task, moe4_row_block block, int64_t tile,
                     const moe4_inputs *inputs, int offset, block_sums sums) {
    int64_t cuts[MOE4_BLOCK_INPUTS];
    for (int i = 0; i < inputs->count; i++)
        cuts[i] = moe4_marlin_first_cut(
            task->product, inputs->marlin->plan->batch.blocks[inputs->marlin->routes[i]], tile);
    for (int first = 0; first < inputs->count; first++) {
        int64_t cut = cuts[first];
        if (!cut)
            continue;
        moe4_inputs alike = {.observer = inputs->observer};
        int places[MOE4_BLOCK_INPUTS] = {0};
        for (int i = first; i < inputs->count; i++)
            if (cuts[i] == cut) {
                places[alike.count] = i;
                alike.rows[alike.count++] = inputs->rows[i];
                cuts[i] = 0;
            }
        block_sums totals;
        sum_segments(task, block, &alike, cut, totals);
        for (int i = 0; i < alike.count; i++)
            memcpy(sums[places[i]] + offset, totals[i], (size_t)block.rows * sizeof(float));
    }
}

void moe4_marlin_sums(moe4_sums_fn *chains, const moe4_step_row *step, const moe4_row_block *block,
                      const moe4_inputs *inputs, float (*sums)[MOE4_BLOCK_ROWS]) {
    const moe4_marlin_product *product =
        moe4_marlin_product_of(inputs->marlin->plan, inputs->marlin->projection);
    summing task = {product, chains, step};
    int64_t origin = inputs->marlin->projection == MOE4_UP ? product->up_row : 0;
    moe4_row_block part = *block;
    for (int done = 0; done < block->rows; done += part.rows) {
        part.first_row = block->first_row + done;
        int64_t row = origin + part.first_row * product->row_spacing,
                tile = row / product->tile.rows;
        int64_t left = ((tile + 1) * product->tile.rows - row - 1) / product->row_spacing + 1;
        part.rows = (int)moe4_min(block->rows - done, left);
        sum_tile(&task, part, tile, inputs, done, sums);
    }
}
