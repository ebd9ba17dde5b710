/* A matrix of floats as a checkpoint stores it, read in tiles of f32. */
#ifndef MOE4_QUANTIZE_MATRIX_H
#define MOE4_QUANTIZE_MATRIX_H

#include "common/moe4.h"

typedef struct moe4_float_matrix {
    const void *data; /* may be unaligned */
    moe4_dtype dtype; /* bf16, f16 or f32 */
    int64_t rows;     /* at most twice MOE4_MAX_WIDTH, for gate and up as one */
    int64_t columns;  /* a multiple of 16 */
    int64_t row_step; /* in elements, so that a matrix may be transposed or interleaved */
    int64_t column_step;
} moe4_float_matrix;

/* A band of rows is one thread's task. Its tiles hold whole groups of every size. */
enum {
    MOE4_BAND_ROWS = 32,
    MOE4_MAX_BANDS = 2 * MOE4_MAX_WIDTH / MOE4_BAND_ROWS,
    MOE4_TILE_COLUMNS = 128
};

typedef struct moe4_float_tile {
    int rows, columns;
    float values[MOE4_BAND_ROWS][MOE4_TILE_COLUMNS];
} moe4_float_tile;

static inline int64_t moe4_band_count(const moe4_float_matrix *matrix) {
    return (matrix->rows + MOE4_BAND_ROWS - 1) / MOE4_BAND_ROWS;
}

void moe4_float_tile_load(const moe4_float_matrix *matrix, int64_t band, int64_t first_column,
                          moe4_float_tile *tile);

/* The largest magnitude. Fails, saying where, if a value is not finite. */
moe4_status moe4_float_matrix_largest(const moe4_float_matrix *matrix, float *largest);

#endif
