#include "common/quantize/matrix.h"

#include "common/core/error.h"
#include "common/numeric/bf16.h"
#include "common/numeric/f16.h"
#include "common/tables/dtypes.h"
#include "cpu/parallel.h"

#include <inttypes.h>
#include <math.h>
#include <stdbool.h>

static uint16_t half_at(const uint8_t *data, int64_t index) {
    uint16_t value;
    memcpy(&value, data + index * 2, sizeof value);
    return value;
}

/* Widens `count` values that lie `step` apart, from the `first`. */
static void load_run(const moe4_float_matrix *matrix, int64_t first, int64_t step, int count,
                     float *values) {
    const uint8_t *data = matrix->data;
    if (matrix->dtype == MOE4_BF16 && step == 1) {
#pragma omp simd
        for (int i = 0; i < count; i++)
            values[i] = moe4_bf16_to_f32(half_at(data, first + i));
    } else if (matrix->dtype == MOE4_BF16) {
        for (int i = 0; i < count; i++)
            values[i] = moe4_bf16_to_f32(half_at(data, first + i * step));
    } else if (matrix->dtype == MOE4_F16) {
        for (int i = 0; i < count; i++)
            values[i] = moe4_f16_to_f32(half_at(data, first + i * step));
    } else {
        for (int i = 0; i < count; i++)
            memcpy(&values[i], data + (first + i * step) * 4, sizeof(float));
    }
}

static bool is_transposed(const moe4_float_matrix *matrix) {
    return matrix->column_step > matrix->row_step;
}

/* The columns of a transposed tile lie pages apart, where no processor looks ahead by itself. */
enum { PREFETCHED_COLUMNS = 8 };

static void prefetch_run(const moe4_float_matrix *matrix, int64_t first, int rows) {
    int64_t width = moe4_dtypes[matrix->dtype].bits / 8;
    const uint8_t *run = (const uint8_t *)matrix->data + first * width;
    __builtin_prefetch(run);
    __builtin_prefetch(run + (rows - 1) * matrix->row_step * width);
}

void moe4_float_tile_load(const moe4_float_matrix *matrix, int64_t band, int64_t first_column,
                          moe4_float_tile *tile) {
    int64_t first_row = band * MOE4_BAND_ROWS;
    int64_t first = first_row * matrix->row_step + first_column * matrix->column_step;
    tile->rows = (int)moe4_min(MOE4_BAND_ROWS, matrix->rows - first_row);
    tile->columns = (int)moe4_min(MOE4_TILE_COLUMNS, matrix->columns - first_column);
    if (!is_transposed(matrix)) {
        for (int row = 0; row < tile->rows; row++)
            load_run(matrix, first + row * matrix->row_step, matrix->column_step, tile->columns,
                     tile->values[row]);
        return;
    }
    for (int column = 0; column < tile->columns; column++) {
        if (column + PREFETCHED_COLUMNS < tile->columns)
            prefetch_run(matrix, first + (column + PREFETCHED_COLUMNS) * matrix->column_step,
                         tile->rows);
        float values[MOE4_BAND_ROWS];
        load_run(matrix, first + column * matrix->column_step, matrix->row_step, tile->rows,
                 values);
        for (int row = 0; row < tile->rows; row++)
            tile->values[row][column] = values[row];
    }
}

typedef struct search {
    const moe4_float_matrix *matrix;
    int32_t *largest; /* of each band, as bits: those order Inf and NaN above every number */
} search;

static void search_band(const void *context, int64_t band) {
    const search *s = context;
    moe4_float_tile tile;
    int32_t largest[MOE4_TILE_COLUMNS] = {0};
    for (int64_t first = 0; first < s->matrix->columns; first += MOE4_TILE_COLUMNS) {
        moe4_float_tile_load(s->matrix, band, first, &tile);
        for (int row = 0; row < tile.rows; row++) {
#pragma omp simd
            for (int i = 0; i < tile.columns; i++) {
                int32_t bits = (int32_t)(moe4_f32_bits(tile.values[row][i]) & ~MOE4_F32_SIGN);
                largest[i] = bits > largest[i] ? bits : largest[i];
            }
        }
    }
    for (int i = 1; i < MOE4_TILE_COLUMNS; i++)
        largest[0] = largest[i] > largest[0] ? largest[i] : largest[0];
    s->largest[band] = largest[0];
}

/* There is such a value. */
static moe4_status fail_not_finite(const moe4_float_matrix *matrix) {
    for (int64_t at = 0;; at++) {
        int64_t row = at / matrix->columns, column = at % matrix->columns;
        float value;
        load_run(matrix, row * matrix->row_step + column * matrix->column_step, 1, 1, &value);
        if (!isfinite(value))
            return MOE4_FAIL(MOE4_ERROR_FILE,
                             "a weight is not finite: %s in row %" PRId64 ", column %" PRId64,
                             isnan(value) ? "NaN" : "Inf", row, column);
    }
}

moe4_status moe4_float_matrix_largest(const moe4_float_matrix *matrix, float *largest) {
    int32_t bands[MOE4_MAX_BANDS], bits = 0;
    moe4_float_matrix stored = *matrix; /* the order does not matter, so take the quick one */
    if (is_transposed(matrix))
        stored = (moe4_float_matrix){matrix->data, matrix->dtype,       matrix->columns,
                                     matrix->rows, matrix->column_step, matrix->row_step};
    int64_t count = moe4_band_count(&stored);
    moe4_parallel_for(0, count, matrix->rows * matrix->columns * 4, search_band,
                      &(search){&stored, bands});
    for (int64_t band = 0; band < count; band++) {
        if (bands[band] >= (int32_t)MOE4_F32_INF)
            return fail_not_finite(matrix);
        bits = bands[band] > bits ? bands[band] : bits;
    }
    *largest = moe4_f32_from_bits((uint32_t)bits);
    return MOE4_OK;
}
