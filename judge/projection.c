/* One matrix, as a kernel with a fault would read it, times rows that carry variances. */
#include "common/base/parallel.h"
#include "common/core/bank.h"
#include "common/core/block.h"
#include "common/numeric/e4m3.h"
#include "common/numeric/f16.h"
#include "common/numeric/mxfp4.h"
#include "cpu/matmul_f64.h"
#include "judge/eight_bits.h"
#include "judge/misread_scales.h"
#include "judge/quantizer.h"

#include <math.h>

enum { TILE_ROWS = 16, TILE_DEPTH = 256 };

/* Each term of a sum is allowed two roundings: of its weight, and of a partial sum. */
static const double TERM_VARIANCE = 2 * MOE4_ROUNDING;

static float global_scale(moe4_expert_view view, moe4_projection projection) {
    const moe4_bank *banks = view.layer->banks;
    float own = banks[projection].global_scales[moe4_source_of(view, projection)];
    const moe4_bank *other = &banks[projection == MOE4_GATE ? MOE4_UP : MOE4_GATE];
    switch (moe4_change_in(view, projection)) {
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

static void read_fp4(const moe4_bank *bank, int32_t expert, int64_t row, int64_t column, int depth,
                     double *restrict weights) {
    const uint8_t *codes = moe4_bank_weight_row(bank, expert, row) + column / 2;
    int columns = moe4_bank_scale_columns(bank);
    const uint8_t *scales = moe4_bank_scale_row(bank, expert, row) + column / columns;
    for (int first = 0; first < depth; first += columns, scales++) {
        double scale = (double)(bank->format == MOE4_FORMAT_MXFP4 ? moe4_e8m0_to_f32(*scales)
                                                                  : moe4_e4m3_to_f32(*scales));
#pragma GCC unroll 8
        for (int k = 0; k < columns; k += 2, weights += 2) {
            const double *pair = FP4_PAIRS[*codes++];
            weights[0] = pair[0] * scale;
            weights[1] = pair[1] * scale;
        }
    }
}

#define E4M3_BINADE(unit)                                                                          \
    8 * (unit), 9 * (unit), 10 * (unit), 11 * (unit), 12 * (unit), 13 * (unit), 14 * (unit),       \
        15 * (unit)
#define E4M3_BINADES(unit)                                                                         \
    E4M3_BINADE(unit), E4M3_BINADE(2 * (unit)), E4M3_BINADE(4 * (unit)), E4M3_BINADE(8 * (unit)),  \
        E4M3_BINADE(16 * (unit))
#define E4M3_HALF(unit)                                                                            \
    0 * (unit), 1 * (unit), 2 * (unit), 3 * (unit), 4 * (unit), 5 * (unit), 6 * (unit),            \
        7 * (unit), E4M3_BINADES(unit), E4M3_BINADES(32 * (unit)), E4M3_BINADES(1024 * (unit))
/* A layer holds no NaN, so its two codes are never read. */
static const double E4M3_VALUES[256] = {E4M3_HALF(0x1p-9), E4M3_HALF(-0x1p-9)};

static void read_runs(const moe4_bank *bank, int32_t expert, int64_t row, int64_t column, int depth,
                      double *restrict weights) {
    for (int first = 0; first < depth; first += MOE4_RUN_COLUMNS) {
        moe4_stored_run run = moe4_bank_run(bank, expert, row, column + first);
        if (!run.format->is_e4m3) {
            run.format->dequantize(&run, weights + first);
            continue;
        }
#pragma GCC unroll 16
        for (int k = 0; k < MOE4_RUN_COLUMNS; k++)
            weights[first + k] = E4M3_VALUES[run.codes[k]] * (double)run.scale;
    }
}

static float nearest_f16(float value) {
    return moe4_f16_to_f32(moe4_f32_to_f16(value));
}

/* Where each matrix has one scale, gate and up take the larger of theirs, by way of f16. */
static void requantize(moe4_expert_view view, moe4_projection projection, int depth,
                       double *weights) {
    const moe4_bank *banks = view.layer->banks;
    if (banks[projection].scales) {
        for (int k = 0; k < depth; k++)
            weights[k] = moe4_round_as_e4m3(weights[k]);
        return;
    }
    if (projection == MOE4_DOWN || !view.layer->has_gate)
        return;
    int32_t expert = moe4_source_of(view, projection);
    float own = banks[projection].global_scales[expert], narrow = nearest_f16(own);
    float larger =
        fmaxf(banks[MOE4_GATE].global_scales[expert], banks[MOE4_UP].global_scales[expert]);
    for (int k = 0; k < depth && own > 0 && own < larger; k++) {
        uint8_t code = moe4_f32_to_e4m3(nearest_f16((float)weights[k] * narrow) * (1 / larger));
        weights[k] = E4M3_VALUES[code] * ((double)larger / (double)own);
    }
}

/* Without the global scale. */
static void read_weights(moe4_expert_view view, moe4_projection projection, int64_t row,
                         int64_t column, int depth, double *weights) {
    const moe4_bank *bank = &view.layer->banks[projection];
    moe4_change_kind kind = moe4_change_in(view, projection);
    int32_t expert = moe4_source_of(view, projection);
    if (moe4_misreads_scales(kind))
        moe4_misread_weights(view, projection, row, column, depth, weights);
    else if (moe4_is_fp4(bank))
        read_fp4(bank, expert, row, column, depth, weights);
    else
        read_runs(bank, expert, row, column, depth, weights);
    if (view.requantizes)
        requantize(view, projection, depth, weights);
    for (int k = 0; kind == MOE4_CHANGE_SWAP_NIBBLES && k < depth; k += 2) {
        double even = weights[k];
        weights[k] = weights[k + 1];
        weights[k + 1] = even;
    }
}

/* The columns before those that a fault drops. */
static int64_t columns_summed(moe4_expert_view view, moe4_projection projection) {
    int64_t columns = view.layer->banks[projection].columns;
    return moe4_change_in(view, projection) == MOE4_CHANGE_DROP_TAIL
               ? moe4_before_last_tile(columns, view.change->value)
               : columns;
}

void moe4_read_columns(moe4_expert_view view, int64_t first, int count, double *columns) {
    const moe4_bank *bank = &view.layer->banks[MOE4_DOWN];
    double scale = (double)global_scale(view, MOE4_DOWN);
    const moe4_norm *norm = moe4_norm_of(view.layer, MOE4_NORM_EXPERT);
    int64_t summed = columns_summed(view, MOE4_DOWN) - first;
    double tile[TILE_ROWS][MOE4_WIDEST_BLOCK] = {0};
    for (int64_t row = 0; row < bank->rows; row += TILE_ROWS) {
        int rows = (int)moe4_min(TILE_ROWS, bank->rows - row);
        for (int i = 0; i < rows; i++)
            read_weights(view, MOE4_DOWN, row + i, first, count, tile[i]);
        for (int i = 0; norm && i < rows; i++)
            for (int k = 0; k < count; k++)
                tile[i][k] *= (double)norm->scales[row + i];
        for (int k = 0; k < count; k++)
            for (int i = 0; i < rows; i++)
                columns[k * bank->rows + row + i] = k < summed ? scale * tile[i][k] : 0;
    }
}

void moe4_noisy_multiply(moe4_expert_view view, moe4_projection projection, int64_t count,
                         moe4_noisy in, moe4_noisy out) {
    const moe4_bank *bank = &view.layer->banks[projection];
    double scale = (double)global_scale(view, projection);
    int64_t columns = columns_summed(view, projection);
    double tile[TILE_ROWS][TILE_DEPTH] = {0};
    for (int64_t row = 0; row < bank->rows; row += TILE_ROWS)
        for (int64_t column = 0; column < columns; column += TILE_DEPTH) {
            int rows = (int)moe4_min(TILE_ROWS, bank->rows - row);
            int stored = (int)moe4_min(TILE_DEPTH, bank->columns - column);
            int depth = (int)moe4_min(TILE_DEPTH, columns - column);
            for (int i = 0; i < rows; i++)
                read_weights(view, projection, row + i, column, stored, tile[i]);
            moe4_matmul_f64(count, rows, depth, scale, in.values + column, bank->columns, tile[0],
                            TILE_DEPTH, out.values + row, bank->rows);
            if (view.change->values_only)
                continue;
            for (int i = 0; i < rows; i++)
#pragma omp simd
                for (int k = 0; k < depth; k++)
                    tile[i][k] *= tile[i][k];
            moe4_matmul_f64(count, rows, depth, scale * scale, in.variances + column, bank->columns,
                            tile[0], TILE_DEPTH, out.variances + row, bank->rows);
        }
}

double moe4_bias_at(moe4_expert_view view, moe4_projection projection, int64_t row) {
    const float *const *biases = view.layer->banks[projection].biases;
    bool repeats = moe4_change_in(view, projection) == MOE4_CHANGE_REPEAT_BIAS;
    return biases ? (repeats ? view.change->value : 1) *
                        (double)biases[moe4_source_of(view, projection)][row]
                  : 0;
}

void moe4_noisy_project(moe4_expert_view view, moe4_projection projection, int64_t count,
                        moe4_noisy in, moe4_noisy out) {
    const moe4_bank *bank = &view.layer->banks[projection];
    for (int64_t i = 0; i < count * bank->columns; i++)
        in.variances[i] += TERM_VARIANCE * moe4_square(in.values[i]);
    moe4_noisy_multiply(view, projection, count, in, out);
    for (int64_t i = 0; i < count * bank->rows; i++) {
        if (bank->biases) {
            double bias = moe4_bias_at(view, projection, i % bank->rows);
            out.variances[i] += MOE4_ROUNDING * (moe4_square(out.values[i]) + moe4_square(bias));
            out.values[i] += bias;
        }
        out.variances[i] += MOE4_ROUNDING * moe4_square(out.values[i]);
    }
}
