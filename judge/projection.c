/* One matrix, as a kernel with a fault would read it, times rows that carry variances. */
#include "common/base/parallel.h"
#include "common/core/bank.h"
#include "common/core/block.h"
#include "common/numeric/e4m3.h"
#include "common/numeric/mxfp4.h"
#include "common/numeric/scale_tiles.h"
#include "cpu/matmul_f64.h"
#include "cpu/weights.h"
#include "judge/eight_bits.h"

#include <math.h>

enum { TILE_ROWS = 16, TILE_DEPTH = 256 };

/* Each term of a sum is allowed two roundings: of its weight, and of a partial sum. */
static const double TERM_VARIANCE = 2 * MOE4_ROUNDING;

static moe4_change_kind change_of(moe4_expert_view view, moe4_projection projection) {
    return view.change->projections >> projection & 1 ? view.change->kind : MOE4_CHANGE_NOTHING;
}

static float global_scale(moe4_expert_view view, moe4_projection projection) {
    const moe4_bank *banks = view.layer->banks;
    float own = banks[projection].global_scales[view.expert];
    const moe4_bank *other = &banks[projection == MOE4_GATE ? MOE4_UP : MOE4_GATE];
    switch (change_of(view, projection)) {
    case MOE4_CHANGE_INVERT_GLOBAL:
        return 1 / own;
    case MOE4_CHANGE_OMIT_GLOBAL:
        return 1;
    case MOE4_CHANGE_GLOBAL_OF_OTHER:
        return other->global_scales[view.expert];
    case MOE4_CHANGE_GLOBAL_OF_LARGER:
        return fmaxf(own, other->global_scales[view.expert]);
    case MOE4_CHANGE_GLOBAL_OF_FIRST:
        return banks[projection].global_scales[0];
    default:
        return own;
    }
}

/* The scale that a kernel finds for a row and a block if it mistakes their order. Padding, and what
 * lies past the matrix, reads as zero. */
static uint8_t misread_scale(const moe4_bank *bank, int32_t expert, bool as_tiled, int64_t row,
                             int64_t block) {
    int64_t blocks = bank->columns / moe4_formats[bank->format].scales.columns;
    if (as_tiled) {
        int64_t offset = moe4_tiled_scale_offset(row, block, blocks);
        row = offset / blocks;
        block = offset % blocks;
    } else {
        int64_t offset = row * blocks + block;
        int64_t tile = offset / MOE4_SCALE_TILE_BYTES;
        int64_t across = moe4_scale_tiles_across(blocks);
        int64_t within = offset % MOE4_SCALE_TILE_BYTES; /* undoes moe4_offset_in_scale_tile */
        row = tile / across * MOE4_SCALE_TILE_ROWS + within / 16 + within % 16 / 4 * 32;
        block = tile % across * MOE4_SCALE_TILE_BLOCKS + within % 4;
    }
    return row < bank->rows && block < blocks ? moe4_bank_scale_row(bank, expert, row)[block] : 0;
}

/* The two weights of each byte, so that one load and one product decode both. */
#define PAIRS_ENDING_IN(high)                                                                      \
    {0, high}, {.5, high}, {1, high}, {1.5, high}, {2, high}, {3, high}, {4, high}, {6, high},     \
        {-0., high}, {-.5, high}, {-1, high}, {-1.5, high}, {-2, high}, {-3, high}, {-4, high}, {  \
        -6, high                                                                                   \
    }
static const double FP4_PAIRS[256][2] = {
    PAIRS_ENDING_IN(0),   PAIRS_ENDING_IN(.5),  PAIRS_ENDING_IN(1),  PAIRS_ENDING_IN(1.5),
    PAIRS_ENDING_IN(2),   PAIRS_ENDING_IN(3),   PAIRS_ENDING_IN(4),  PAIRS_ENDING_IN(6),
    PAIRS_ENDING_IN(-0.), PAIRS_ENDING_IN(-.5), PAIRS_ENDING_IN(-1), PAIRS_ENDING_IN(-1.5),
    PAIRS_ENDING_IN(-2),  PAIRS_ENDING_IN(-3),  PAIRS_ENDING_IN(-4), PAIRS_ENDING_IN(-6),
};

static void read_fp4(const moe4_bank *bank, int32_t expert, moe4_change_kind kind, int64_t row,
                     int64_t column, int depth, double *restrict weights) {
    const uint8_t *codes = moe4_bank_weight_row(bank, expert, row) + column / 2;
    const uint8_t *scales = moe4_bank_scale_row(bank, expert, row);
    bool misreads = kind == MOE4_CHANGE_READ_TILED || kind == MOE4_CHANGE_READ_UNTILED;
    int columns = moe4_bank_scale_columns(bank);
    int64_t block = column / columns;
    for (int first = 0; first < depth; first += columns, block++) {
        uint8_t byte = misreads
                           ? misread_scale(bank, expert, kind == MOE4_CHANGE_READ_TILED, row, block)
                           : scales[block];
        double scale = (double)(bank->format == MOE4_FORMAT_MXFP4 ? moe4_e8m0_to_f32(byte)
                                                                  : moe4_e4m3_to_f32(byte));
#pragma GCC unroll 8
        for (int k = 0; k < columns; k += 2, weights += 2) {
            const double *pair = FP4_PAIRS[*codes++];
            weights[0] = pair[0] * scale;
            weights[1] = pair[1] * scale;
        }
    }
}

/* Without the global scale, which `bank` lacks. */
static void read_weights(moe4_expert_view view, const moe4_bank *bank, moe4_change_kind kind,
                         int64_t row, int64_t column, int depth, double *weights) {
    if (moe4_is_fp4(bank))
        read_fp4(bank, view.expert, kind, row, column, depth, weights);
    else
        moe4_bank_dequantize(bank, view.expert, row, column, depth, weights);
    for (int k = 0; view.requantizes && k < depth; k++)
        weights[k] = moe4_round_as_e4m3(weights[k]);
    for (int k = 0; kind == MOE4_CHANGE_SWAP_NIBBLES && k < depth; k += 2) {
        double even = weights[k];
        weights[k] = weights[k + 1];
        weights[k + 1] = even;
    }
}

/* The columns before those that a fault drops. */
static int64_t columns_summed(moe4_expert_view view, moe4_projection projection) {
    int64_t columns = view.layer->banks[projection].columns;
    return change_of(view, projection) == MOE4_CHANGE_DROP_TAIL
               ? moe4_before_last_tile(columns, view.change->value)
               : columns;
}

void moe4_read_columns(moe4_expert_view view, int64_t first, int count, double *columns) {
    moe4_bank bank = view.layer->banks[MOE4_DOWN];
    bank.global_scales = NULL;
    double scale = (double)global_scale(view, MOE4_DOWN);
    const moe4_norm *norm = moe4_norm_of(view.layer, MOE4_NORM_EXPERT);
    int64_t summed = columns_summed(view, MOE4_DOWN) - first;
    double tile[TILE_ROWS][TILE_DEPTH] = {0};
    for (int64_t row = 0; row < bank.rows; row += TILE_ROWS) {
        int rows = (int)moe4_min(TILE_ROWS, bank.rows - row);
        for (int i = 0; i < rows; i++)
            read_weights(view, &bank, change_of(view, MOE4_DOWN), row + i, first, count, tile[i]);
        for (int i = 0; norm && i < rows; i++)
            for (int k = 0; k < count; k++)
                tile[i][k] *= (double)norm->scales[row + i];
        for (int k = 0; k < count; k++)
            for (int i = 0; i < rows; i++)
                columns[k * bank.rows + row + i] = k < summed ? scale * tile[i][k] : 0;
    }
}

void moe4_noisy_multiply(moe4_expert_view view, moe4_projection projection, int64_t count,
                         moe4_noisy in, moe4_noisy out) {
    moe4_bank bank = view.layer->banks[projection];
    bank.global_scales = NULL;
    double scale = (double)global_scale(view, projection);
    moe4_change_kind kind = change_of(view, projection);
    int64_t columns = columns_summed(view, projection);
    double tile[TILE_ROWS][TILE_DEPTH] = {0};
    for (int64_t row = 0; row < bank.rows; row += TILE_ROWS)
        for (int64_t column = 0; column < columns; column += TILE_DEPTH) {
            int rows = (int)moe4_min(TILE_ROWS, bank.rows - row);
            int stored = (int)moe4_min(TILE_DEPTH, bank.columns - column);
            int depth = (int)moe4_min(TILE_DEPTH, columns - column);
            for (int i = 0; i < rows; i++)
                read_weights(view, &bank, kind, row + i, column, stored, tile[i]);
            moe4_matmul_f64(count, rows, depth, scale, in.values + column, bank.columns, tile[0],
                            TILE_DEPTH, out.values + row, bank.rows);
            if (view.change->values_only)
                continue;
            for (int i = 0; i < rows; i++)
#pragma omp simd
                for (int k = 0; k < depth; k++)
                    tile[i][k] *= tile[i][k];
            moe4_matmul_f64(count, rows, depth, scale * scale, in.variances + column, bank.columns,
                            tile[0], TILE_DEPTH, out.variances + row, bank.rows);
        }
}

void moe4_noisy_project(moe4_expert_view view, moe4_projection projection, int64_t count,
                        moe4_noisy in, moe4_noisy out) {
    const moe4_bank *bank = &view.layer->banks[projection];
    for (int64_t i = 0; i < count * bank->columns; i++)
        in.variances[i] += TERM_VARIANCE * moe4_square(in.values[i]);
    moe4_noisy_multiply(view, projection, count, in, out);
    for (int64_t i = 0; i < count * bank->rows; i++) {
        if (bank->biases) {
            double bias = (double)bank->biases[view.expert][i % bank->rows];
            out.variances[i] += MOE4_ROUNDING * (moe4_square(out.values[i]) + moe4_square(bias));
            out.values[i] += bias;
        }
        out.variances[i] += MOE4_ROUNDING * moe4_square(out.values[i]);
    }
}
