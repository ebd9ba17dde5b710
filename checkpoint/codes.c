#include "checkpoint/codes.h"

#include "common/numeric/nvfp4.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static const float LARGEST_NVFP4 = 6 * 448;

moe4_status moe4_view_codes(const moe4_matrix *matrix, moe4_codes *codes) {
    codes->matrix = matrix;
    MOE4_TRY(moe4_matrix_view(matrix, MOE4_PIECE_WEIGHTS, &codes->weights));
    return moe4_matrix_view(matrix, MOE4_PIECE_ZERO_POINTS, &codes->zero_points);
}

static int bits_of(const moe4_matrix *matrix) {
    return moe4_formats[matrix->format].weight_bits;
}

/* A byte of a stream of bits whose elements, of 1 or 4 bytes, are `stride` apart. */
static inline const uint8_t *stream_byte(const moe4_view *view, const uint8_t *start,
                                         int64_t stride, int64_t at) {
    return moe4_dtypes[view->dtype].bits == 8 ? start + at * stride
                                              : start + (at >> 2) * stride + (at & 3);
}

static inline int stream_code(const moe4_view *view, const uint8_t *start, int64_t stride, int bits,
                              int64_t index) {
    int64_t at = index * bits >> 3;
    int shift = (int)(index * bits & 7), window = *stream_byte(view, start, stride, at);
    if (shift + bits > 8)
        window |= *stream_byte(view, start, stride, at + 1) << 8;
    return window >> shift & ((1 << bits) - 1);
}

/* A row's place in a stream that runs across the rows. */
static inline int64_t index_across(const moe4_matrix *matrix, int64_t row) {
    row = moe4_stored_row(matrix, row);
    if (matrix->layout->packing != MOE4_PACKED_SHUFFLED)
        return row;
    return (row & ~7) | (row & 1) << 2 | (row & 7) >> 1;
}

moe4_bit_place moe4_place_across(const moe4_matrix *matrix, const moe4_view *view, int64_t row) {
    int64_t index = index_across(matrix, row);
    return (moe4_bit_place){stream_byte(view, view->data, view->row_stride, index / 2),
                            (int)(index % 2 * 4)};
}

static inline int code_across(const moe4_matrix *matrix, const moe4_view *view, int64_t row,
                              int64_t column) {
    return stream_code(view, view->data + column * view->column_stride, view->row_stride,
                       bits_of(matrix), index_across(matrix, row));
}

int moe4_zero_point(const moe4_codes *codes, int64_t row, int64_t group) {
    const moe4_matrix *matrix = codes->matrix;
    if (!codes->zero_points.data)
        return moe4_has_integers(matrix->layout) << (bits_of(matrix) - 1);
    return code_across(matrix, &codes->zero_points, row, group) + matrix->layout->less_one;
}

static inline float value_of(const moe4_codes *codes, int64_t row, int64_t column, int zero) {
    const moe4_matrix *matrix = codes->matrix;
    const moe4_view *view = &codes->weights;
    moe4_packing packing = matrix->layout->packing;
    if (packing != MOE4_PACKED_ALONG)
        return (float)((code_across(matrix, view, row, column) ^
                        (packing == MOE4_PACKED_ACROSS ? 8 : 0)) -
                       zero);
    if (view->dtype == MOE4_F8_E4M3)
        return moe4_view_float(view, row, column);
    int code = stream_code(view, view->data + row * view->row_stride, view->column_stride,
                           bits_of(matrix), column);
    return moe4_formats[matrix->format].is_affine ? (float)(code - zero)
                                                  : moe4_e2m1_to_f32((uint8_t)code);
}

float moe4_code_value(const moe4_codes *codes, int64_t row, int64_t column) {
    return value_of(codes, row, column,
                    moe4_zero_point(codes, row, column / codes->matrix->scale_columns));
}

static moe4_status check_order(const moe4_matrix *matrix, const moe4_view *view) {
    for (int64_t column = 0; column < view->rows; column++) {
        int32_t group;
        memcpy(&group, view->data + column * view->row_stride, sizeof group);
        if (group != column / matrix->scale_columns)
            return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                             "%s: tensor '%s' puts column %" PRId64 " in group %" PRId32
                             ", and moe4 needs groups of consecutive columns; quantize without "
                             "desc_act or actorder, or with static groups",
                             view->tensor->file, view->tensor->name, column, group);
    }
    return MOE4_OK;
}

/* Why a stored zero point cannot be trusted, or NULL. In the first GPTQ format, readers take the
 * largest z - 1 for 0 or for 2^bits, and writers differ in how they take 1 from codes of 3 bits. */
static const char *doubt_about(const moe4_matrix *matrix, int stored) {
    int bits = bits_of(matrix), less_one = matrix->layout->less_one;
    if (matrix->is_symmetric)
        return stored + less_one == 1 << (bits - 1)
                   ? NULL
                   : "which is not that of the symmetric weights that the config states";
    if (less_one && (stored == (1 << bits) - 1 || bits == 3))
        return "which GPTQ's tools take for different zero points; save the model as gptq_v2";
    return NULL;
}

static moe4_status check_zero_points(const moe4_matrix *matrix, const moe4_view *view) {
    bool has_doubts = view->data && (matrix->is_symmetric || matrix->layout->less_one);
    for (int64_t group = 0; has_doubts && group < view->columns; group++)
        for (int64_t row = 0; row < matrix->rows; row++) {
            int stored = code_across(matrix, view, row, group);
            const char *doubt = doubt_about(matrix, stored);
            if (doubt)
                return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                                 "%s: tensor '%s' has %d in row %" PRId64 ", group %" PRId64 ", %s",
                                 view->tensor->file, view->tensor->name, stored, row, group, doubt);
        }
    return MOE4_OK;
}

moe4_status moe4_check_groups(const moe4_matrix *matrix, moe4_piece piece) {
    moe4_view view;
    MOE4_TRY(moe4_matrix_view(matrix, piece, &view));
    return piece == MOE4_PIECE_ORDER ? check_order(matrix, &view)
                                     : check_zero_points(matrix, &view);
}

float moe4_as_factor(const moe4_matrix *matrix, const moe4_view *view) {
    float stored = moe4_view_float(view, 0, 0);
    if (matrix->layout->amax)
        return stored / LARGEST_NVFP4;
    return matrix->layout->reciprocal ? 1 / stored : stored;
}

moe4_status moe4_read_global_scale(const moe4_matrix *matrix, float *scale) {
    const moe4_tensor *tensor = matrix->tensors[MOE4_PIECE_GLOBAL_SCALE];
    moe4_view view;
    MOE4_TRY(moe4_matrix_view(matrix, MOE4_PIECE_GLOBAL_SCALE, &view));
    *scale = view.data ? moe4_as_factor(matrix, &view) : 1;
    float stored = view.data ? moe4_view_float(&view, 0, 0) : 1;
    if (!isfinite(stored))
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' is not finite: %g", tensor->file,
                         tensor->name, (double)stored);
    if (!isfinite(*scale))
        return MOE4_FAIL(MOE4_ERROR_FILE,
                         "%s: tensor '%s' is a divisor of %g, so the scale is not finite",
                         tensor->file, tensor->name, (double)stored);
    return MOE4_OK;
}

moe4_status moe4_dequantize_matrix(const moe4_matrix *matrix, float factor, moe4_dtype dtype,
                                   void *weights) {
    moe4_codes codes;
    moe4_view scales, offsets;
    MOE4_TRY(moe4_view_codes(matrix, &codes));
    MOE4_TRY(moe4_matrix_view(matrix, MOE4_PIECE_SCALES, &scales));
    MOE4_TRY(moe4_matrix_view(matrix, MOE4_PIECE_OFFSETS, &offsets));
    MOE4_TRY(moe4_check_groups(matrix, MOE4_PIECE_ORDER));
    MOE4_TRY(moe4_check_groups(matrix, MOE4_PIECE_ZERO_POINTS));
    if (moe4_formats[matrix->format].is_e4m3)
        MOE4_TRY(moe4_check_view_finite(&codes.weights));
    MOE4_TRY(moe4_check_view_finite(&scales));
    MOE4_TRY(moe4_check_view_finite(&offsets));
    int64_t columns = matrix->columns, width = scales.data ? matrix->scale_columns : columns;
    for (int64_t row = 0, at = 0; row < matrix->rows; row++) {
        for (int64_t group = 0, column = 0; column < columns; group++) {
            float scale =
                factor *
                (scales.data ? moe4_view_float(&scales, moe4_scale_row(matrix, row), group) : 1);
            float offset = offsets.data ? moe4_view_float(&offsets, row, group) : 0;
            int zero = moe4_zero_point(&codes, row, group);
            for (; column < columns && column < (group + 1) * width; column++, at++) {
                float value = value_of(&codes, row, column, zero);
                value = offsets.data ? fmaf(value, scale, offset) : value * scale;
                if (dtype == MOE4_F32)
                    ((float *)weights)[at] = value;
                else
                    ((uint16_t *)weights)[at] = moe4_f32_to_bf16(value);
            }
        }
    }
    return MOE4_OK;
}

moe4_status moe4_load_dequantized(const moe4_matrix *matrices, moe4_format format,
                                  moe4_arena *arena, moe4_bank *bank) {
    moe4_dtype dtype = format == MOE4_FORMAT_F32 ? MOE4_F32 : MOE4_BF16;
    int64_t row_bytes = bank->columns * moe4_element_bytes(dtype);
    const void **entries = moe4_arena_alloc(arena, bank->experts, sizeof *entries);
    for (int32_t expert = 0; expert < bank->experts; expert++) {
        /* The tensor must bear out the config's sizes before they are allocated. */
        MOE4_TRY(moe4_matrix_view(&matrices[expert], MOE4_PIECE_WEIGHTS, &(moe4_view){0}));
        void *weights = moe4_arena_alloc(arena, bank->rows, (size_t)row_bytes);
        if (!entries || !weights)
            return MOE4_ERROR_MEMORY;
        MOE4_TRY(moe4_dequantize_matrix(&matrices[expert], 1, dtype, weights));
        entries[expert] = weights;
    }
    bank->format = format;
    bank->weights = entries;
    bank->weight_stride = row_bytes;
    return MOE4_OK;
}
