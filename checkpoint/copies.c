#include "checkpoint/copies.h"

#include <string.h>

/* The side of the squares in which a transposed matrix is copied, so that both stay in cache. */
enum { TILE = 64 };

static inline void copy_element(const moe4_view *from, int64_t row, int64_t column,
                                moe4_dtype dtype, uint8_t *to) {
    const uint8_t *element = from->data + row * from->row_stride + column * from->column_stride;
    if (dtype != from->dtype && dtype == MOE4_F32) {
        float value = moe4_view_float(from, row, column);
        memcpy(to, &value, sizeof value);
    } else if (dtype != from->dtype) {
        uint16_t rounded = moe4_f32_to_bf16(moe4_view_float(from, row, column));
        memcpy(to, &rounded, sizeof rounded);
    } else if (moe4_dtypes[dtype].bits == 32) {
        memcpy(to, element, sizeof(uint32_t));
    } else if (moe4_dtypes[dtype].bits == 16) {
        memcpy(to, element, sizeof(uint16_t));
    } else {
        *to = *element;
    }
}

moe4_status moe4_make_row_major(moe4_view *view, moe4_dtype dtype, moe4_arena *arena) {
    int64_t size = moe4_element_bytes(dtype), rows = view->rows, columns = view->columns;
    if (dtype == view->dtype && view->column_stride == size)
        return MOE4_OK;
    uint8_t *copy = moe4_arena_alloc(arena, rows * columns, (size_t)size);
    if (!copy)
        return MOE4_ERROR_MEMORY;
    for (int64_t top = 0; top < rows; top += TILE)
        for (int64_t left = 0; left < columns; left += TILE)
            for (int64_t row = top; row < rows && row < top + TILE; row++)
                for (int64_t column = left; column < columns && column < left + TILE; column++)
                    copy_element(view, row, column, dtype, copy + (row * columns + column) * size);
    *view = (moe4_view){copy, dtype, rows, columns, columns * size, size, view->tensor};
    return MOE4_OK;
}

moe4_status moe4_repeat_scales(const moe4_matrix *matrix, moe4_view *view, int64_t group,
                               moe4_dtype dtype, moe4_arena *arena) {
    if (group == matrix->scale_columns && matrix->scale_rows == 1)
        return moe4_make_row_major(view, dtype, arena);
    int64_t size = moe4_element_bytes(dtype), rows = matrix->rows;
    int64_t columns = (matrix->columns + group - 1) / group;
    uint8_t *copy = moe4_arena_alloc(arena, rows * columns, (size_t)size);
    if (!copy)
        return MOE4_ERROR_MEMORY;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            copy_element(view, moe4_scale_row(matrix, row), column * group / matrix->scale_columns,
                         dtype, copy + (row * columns + column) * size);
    *view = (moe4_view){copy, dtype, rows, columns, columns * size, size, view->tensor};
    return MOE4_OK;
}
