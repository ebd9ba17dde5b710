#include "judge/misread_scales.h"

#include "common/core/bank.h"
#include "common/numeric/scale_tiles.h"

/* In a matrix of scales. */
typedef struct place {
    int64_t row, column;
} place;

int64_t moe4_scales_across(const moe4_bank *bank) {
    int columns = moe4_bank_scale_columns(bank);
    return columns ? (bank->columns - 1) / columns + 1 : 0;
}

static place in_rows(int64_t offset, int64_t across) {
    return (place){offset / across, offset % across};
}

/* Undoes moe4_tiled_scale_offset. */
static place in_tiles(int64_t offset, int64_t across) {
    int64_t tile = offset / MOE4_SCALE_TILE_BYTES, within = offset % MOE4_SCALE_TILE_BYTES;
    int64_t tiles = moe4_scale_tiles_across(across);
    return (place){tile / tiles * MOE4_SCALE_TILE_ROWS + within / 16 + within % 16 / 4 * 32,
                   tile % tiles * MOE4_SCALE_TILE_BLOCKS + within % 4};
}

static place found_for(const moe4_change *change, place wanted, int64_t rows, int64_t across) {
    int64_t offset = wanted.row * across + wanted.column;
    if (change->kind == MOE4_CHANGE_READ_TILED)
        return in_rows(moe4_tiled_scale_offset(wanted.row, wanted.column, across), across);
    if (change->kind == MOE4_CHANGE_READ_UNTILED)
        return in_tiles(offset, across);
    return change->value & MOE4_STORED_BY_COLUMN
               ? (place){offset % rows, offset / rows}
               : in_rows(wanted.column * rows + wanted.row, across);
}

/* A tile's padding, and what lies past the matrix, reads as zero. */
void moe4_misread_weights(moe4_expert_view view, moe4_projection projection, int64_t row,
                          int64_t column, int count, double *weights) {
    const moe4_bank *bank = &view.layer->banks[projection];
    int64_t rows = moe4_bank_scale_rows(bank), across = moe4_scales_across(bank);
    int log2_rows = moe4_bank_log2_group_rows(bank), columns = moe4_bank_scale_columns(bank);
    if (columns == 0 || across == 0)
        __builtin_unreachable(); /* only a bank with scales is misread */
    bool is_fused = projection != MOE4_DOWN && view.change->value & MOE4_GATE_ABOVE_UP;
    place wanted = {(row >> log2_rows) + (is_fused && projection == MOE4_UP ? rows : 0), 0};
    for (int k = 0; k < count; k += MOE4_RUN_COLUMNS) {
        wanted.column = (column + k) / columns;
        place found = found_for(view.change, wanted, is_fused ? 2 * rows : rows, across);
        const moe4_bank *owner = bank;
        if (is_fused) {
            owner = &view.layer->banks[found.row < rows ? MOE4_GATE : MOE4_UP];
            found.row %= rows;
        }
        moe4_stored_run run = moe4_bank_run(bank, view.expert, row, column + k), other = {0};
        if (found.row < rows && found.column < across)
            other =
                moe4_bank_run(owner, view.expert, found.row << log2_rows, found.column * columns);
        run.scale = other.scale;
        run.offset = other.offset;
        run.format->dequantize(&run, weights + k);
    }
}
