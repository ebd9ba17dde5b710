#include "checkpoint/matrix.h"

#include "common/base/error.h"

#include <inttypes.h>
#include <math.h>

const char *const moe4_role_names[MOE4_ROLE_COUNT] = {
    "gate",        "up",           "down",   "shared_gate", "shared_up",
    "shared_down", "shared_logit", "router", "latent_in",   "latent_out"};

enum { BLOCK_BYTES = 16 };

bool moe4_dtype_serves(moe4_dtype actual, moe4_dtype wanted) {
    return actual == wanted || (wanted == MOE4_BF16 && (actual == MOE4_F16 || actual == MOE4_F32));
}

static moe4_status check_dtype(const moe4_tensor *tensor, moe4_dtype wanted) {
    if (moe4_dtype_serves(tensor->dtype, wanted))
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' has dtype %s, expected %s%s", tensor->file,
                     tensor->name, moe4_dtypes[tensor->dtype].name, moe4_dtypes[wanted].name,
                     wanted == MOE4_BF16 ? ", F16 or F32" : "");
}

static int64_t count_groups(int64_t size, int64_t group) {
    return (size + group - 1) / group;
}

/* The expert's share of a tensor that has `rows` by `columns` elements for it. A vector has no
 * second dimension, and blocked weights have two. */
static moe4_status view_slab(const moe4_matrix *matrix, moe4_piece piece, int64_t rows,
                             int64_t columns, moe4_view *view) {
    const moe4_tensor *tensor = matrix->tensors[piece];
    const moe4_placement *at = &matrix->placement;
    /* ModelOpt writes the scales of rows as [N], and those of blocks as [n, 1, k, 1]. */
    bool of_fp8 = piece == MOE4_PIECE_SCALES && matrix->format == MOE4_FORMAT_FP8;
    int own_rank = tensor->rank - (at->stack != 0);
    bool is_vector = piece == MOE4_PIECE_BIAS || piece == MOE4_PIECE_ORDER ||
                     (of_fp8 && own_rank == 1 && columns == 1 && matrix->scale_rows == 1);
    bool is_padded = of_fp8 && own_rank == 4;
    bool transposed = at->transposed && !is_vector;
    int64_t shape[5] = {at->stack, 1, 1, 1, 1};
    int rank = at->stack != 0;
    shape[rank++] = transposed ? columns : rows;
    rank += is_padded;
    if (piece == MOE4_PIECE_WEIGHTS && matrix->layout->blocked) {
        shape[rank++] = columns / BLOCK_BYTES;
        shape[rank++] = BLOCK_BYTES;
    } else if (!is_vector) {
        shape[rank++] = transposed ? rows : columns;
    }
    MOE4_TRY(moe4_tensor_expect(tensor, tensor->dtype, rank + is_padded, shape));

    int64_t element = moe4_element_bytes(tensor->dtype);
    int64_t slab = at->stack ? matrix->expert * rows * columns * element : 0;
    *view = (moe4_view){.tensor = tensor,
                        .data = (const uint8_t *)tensor->data + slab,
                        .dtype = tensor->dtype,
                        .rows = rows,
                        .columns = columns,
                        .row_stride = transposed ? element : columns * element,
                        .column_stride = transposed ? rows * element : element};
    return MOE4_OK;
}

/* The matrix's own rows, in a tensor that has `columns` elements for each. */
static moe4_status view_rows(const moe4_matrix *matrix, moe4_piece piece, int64_t columns,
                             moe4_view *view) {
    const moe4_placement *at = &matrix->placement;
    MOE4_TRY(view_slab(matrix, piece, matrix->rows * at->parts, columns, view));
    view->data += moe4_stored_row(matrix, 0) * view->row_stride;
    view->rows = matrix->rows;
    view->row_stride *= at->interleaved ? at->parts : 1;
    return MOE4_OK;
}

/* The elements that hold `count` codes. */
static int64_t count_elements(const moe4_matrix *matrix, moe4_piece piece, int64_t count) {
    return count_groups(count * moe4_formats[matrix->format].weight_bits,
                        moe4_dtypes[matrix->tensors[piece]->dtype].bits);
}

static moe4_status view_across(const moe4_matrix *matrix, moe4_piece piece, int64_t columns,
                               moe4_view *view) {
    int64_t rows = count_elements(matrix, piece, matrix->rows * matrix->placement.parts);
    return view_slab(matrix, piece, rows, columns, view);
}

static moe4_status check_whole_groups(const moe4_matrix *matrix, const moe4_tensor *tensor) {
    if (!matrix->scale_columns || matrix->columns % matrix->scale_columns == 0 ||
        moe4_has_stated_groups(matrix->layout))
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_FILE,
                     "%s: tensor '%s' contradicts config.json, whose %" PRId64
                     " columns are no whole number of groups of %d",
                     tensor->file, tensor->name, matrix->columns, matrix->scale_columns);
}

static moe4_status view_weights(const moe4_matrix *matrix, moe4_view *view) {
    const moe4_tensor *tensor = matrix->tensors[MOE4_PIECE_WEIGHTS];
    moe4_status status = check_dtype(tensor, matrix->layout->weight_dtype);
    if (status != MOE4_OK && !matrix->layout->method)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "%s, or the codes of a known layout: unsupported quantization",
                         moe4_last_error());
    MOE4_TRY(status);
    MOE4_TRY(check_whole_groups(matrix, tensor));
    int64_t columns = matrix->columns;
    if (matrix->layout->packing != MOE4_PACKED_ALONG)
        return view_across(matrix, MOE4_PIECE_WEIGHTS, columns, view);
    if (!moe4_dtypes[tensor->dtype].not_finite) /* no float, so it packs codes */
        columns = count_elements(matrix, MOE4_PIECE_WEIGHTS, columns);
    MOE4_TRY(view_rows(matrix, MOE4_PIECE_WEIGHTS, columns, view));
    if (moe4_formats[matrix->format].is_e4m3 && view->dtype == MOE4_U32) /* MLX's words */
        *view = (moe4_view){view->data, MOE4_F8_E4M3, view->rows, matrix->columns, view->row_stride,
                            1,          tensor};
    return MOE4_OK;
}

static moe4_status view_groups(const moe4_matrix *matrix, moe4_piece piece, moe4_view *view) {
    int64_t groups = count_groups(matrix->columns, matrix->scale_columns);
    int64_t blocks = count_groups(matrix->rows * matrix->placement.parts, matrix->scale_rows);
    return matrix->scale_rows > 1 ? view_slab(matrix, piece, blocks, groups, view)
                                  : view_rows(matrix, piece, groups, view);
}

bool moe4_scales_fit(const moe4_matrix *matrix) {
    return matrix->tensors[MOE4_PIECE_SCALES] &&
           view_groups(matrix, MOE4_PIECE_SCALES, &(moe4_view){0}) == MOE4_OK;
}

/* A bank repeats the scale of a group that is larger than its own, but cannot split one. */
static moe4_status check_group_size(const moe4_matrix *matrix, const moe4_tensor *tensor) {
    bool is_fp8 = matrix->format == MOE4_FORMAT_FP8;
    if (matrix->is_dequantized || !moe4_has_stated_groups(matrix->layout) ||
        (is_fp8 && matrix->scale_columns == matrix->columns) ||
        (matrix->scale_columns | (is_fp8 ? 0 : matrix->columns)) % 32 == 0)
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                     "%s: tensor '%s' scales groups of %d in %" PRId64
                     " columns, and moe4 needs %s of 32",
                     tensor->file, tensor->name, matrix->scale_columns, matrix->columns,
                     is_fp8 ? "a group to be a multiple" : "both to be multiples");
}

static moe4_status view_scales(const moe4_matrix *matrix, moe4_piece piece, moe4_view *view) {
    const moe4_tensor *tensor = matrix->tensors[piece];
    moe4_dtype wanted = moe4_formats[matrix->format].scales.dtype;
    if (matrix->format == MOE4_FORMAT_FP8 && moe4_element_bytes(tensor->dtype) == 1)
        wanted = MOE4_F8_E8M0;
    bool as_bytes = tensor->dtype == MOE4_U8 && moe4_element_bytes(wanted) == 1;
    if (!as_bytes)
        MOE4_TRY(check_dtype(tensor, wanted));
    MOE4_TRY(check_whole_groups(matrix, tensor));
    MOE4_TRY(view_groups(matrix, piece, view));
    MOE4_TRY(check_group_size(matrix, tensor));
    if (as_bytes)
        view->dtype = wanted;
    /* A bank has one dtype for the scales and offsets of all its experts. */
    const moe4_matrix *first = matrix - matrix->expert;
    const moe4_tensor *scales = first->tensors[MOE4_PIECE_SCALES];
    if (tensor == scales || !scales ||
        view_scales(first, MOE4_PIECE_SCALES, &(moe4_view){0}) != MOE4_OK)
        return MOE4_OK;
    return moe4_tensor_expect(tensor, scales->dtype, tensor->rank, tensor->shape);
}

/* A stack has one for all its experts, one for each, or one for each part of each. */
static moe4_status view_scalar(const moe4_matrix *matrix, moe4_piece piece, moe4_view *view) {
    const moe4_tensor *tensor = matrix->tensors[piece];
    const moe4_placement *at = &matrix->placement;
    MOE4_TRY(check_dtype(tensor, MOE4_BF16));
    int64_t element = moe4_element_bytes(tensor->dtype), count = (int64_t)tensor->bytes / element,
            index = 0;
    bool by_expert = at->stack && tensor->rank > 0 && tensor->shape[0] == at->stack;
    if (by_expert && count == at->stack)
        index = matrix->expert;
    else if (by_expert && count == (int64_t)at->stack * at->parts)
        index = (int64_t)matrix->expert * at->parts + at->part;
    else if (count != 1)
        return moe4_tensor_expect(tensor, tensor->dtype, 0, NULL);
    *view = (moe4_view){(const uint8_t *)tensor->data + index * element,
                        tensor->dtype,
                        1,
                        1,
                        element,
                        element,
                        tensor};
    return MOE4_OK;
}

bool moe4_scales_are_global(const moe4_matrix *matrix) {
    return matrix->tensors[MOE4_PIECE_SCALES] &&
           view_scalar(matrix, MOE4_PIECE_SCALES, &(moe4_view){0}) == MOE4_OK;
}

moe4_status moe4_matrix_view(const moe4_matrix *matrix, moe4_piece piece, moe4_view *view) {
    *view = (moe4_view){0};
    const moe4_tensor *tensor = matrix->tensors[piece];
    bool optional = !matrix->names[piece].text[0] || piece == MOE4_PIECE_INPUT_SCALE ||
                    piece == MOE4_PIECE_UNUSED ||
                    (piece == MOE4_PIECE_ORDER && !matrix->needs_order) ||
                    (piece == MOE4_PIECE_GLOBAL_SCALE && matrix->layout->amax);
    if (!tensor)
        return optional ? MOE4_OK
                        : moe4_shards_refuse_missing(matrix->shards, matrix->names[piece].text);
    switch (piece) {
    case MOE4_PIECE_WEIGHTS:
        return view_weights(matrix, view);
    case MOE4_PIECE_SCALES:
    case MOE4_PIECE_OFFSETS:
        return view_scales(matrix, piece, view);
    case MOE4_PIECE_BIAS:
        MOE4_TRY(check_dtype(tensor, MOE4_BF16));
        return view_rows(matrix, piece, 1, view);
    case MOE4_PIECE_ZERO_POINTS:
        MOE4_TRY(check_dtype(tensor, MOE4_I32));
        return view_across(matrix, piece, count_groups(matrix->columns, matrix->scale_columns),
                           view);
    case MOE4_PIECE_ORDER:
        MOE4_TRY(check_dtype(tensor, MOE4_I32));
        return view_slab(matrix, piece, matrix->columns, 1, view);
    case MOE4_PIECE_UNUSED:
        return MOE4_OK;
    default:
        return view_scalar(matrix, piece, view);
    }
}

static moe4_status view_table(const moe4_vector *table, moe4_view *view) {
    const moe4_tensor *tensor = table->tensor;
    int64_t shape[] = {tensor->rank > 0 && tensor->shape[0] > 0 ? tensor->shape[0] : 1,
                       table->length};
    MOE4_TRY(moe4_tensor_expect(tensor, tensor->dtype == MOE4_I32 ? MOE4_I32 : MOE4_I64, 2, shape));
    int64_t element = moe4_element_bytes(tensor->dtype);
    *view = (moe4_view){tensor->data,       tensor->dtype, shape[0], shape[1],
                        shape[1] * element, element,       tensor};
    return MOE4_OK;
}

moe4_status moe4_read_table(const moe4_vector *table, const moe4_view *view, int32_t *ids) {
    for (int64_t i = 0; i < view->rows * view->columns; i++) {
        uint64_t id =
            moe4_little_endian(view->data + i * view->column_stride, (size_t)view->column_stride);
        if (id >= (uint64_t)table->ids_below)
            return MOE4_FAIL(
                MOE4_ERROR_FILE,
                "%s: tensor '%s' gives token %" PRId64 " an expert outside 0 to %" PRId64,
                view->tensor->file, view->tensor->name, i / view->columns, table->ids_below - 1);
        if (ids)
            ids[i] = (int32_t)id;
    }
    return MOE4_OK;
}

moe4_status moe4_vector_view(const moe4_vector *vector, moe4_view *view) {
    *view = (moe4_view){0};
    const moe4_tensor *tensor = vector->tensor;
    if (!tensor)
        return vector->name.text[0] ? moe4_shards_refuse_missing(vector->shards, vector->name.text)
                                    : MOE4_OK;
    if (vector->ids_below)
        return view_table(vector, view);
    MOE4_TRY(check_dtype(tensor, MOE4_BF16));
    /* ERNIE's bias has a row for each modality. */
    const int64_t shape[] = {1, vector->length};
    bool is_row = tensor->rank == 2 && tensor->shape[0] == 1;
    MOE4_TRY(moe4_tensor_expect(tensor, tensor->dtype, 1 + is_row, shape + !is_row));
    int64_t element = moe4_element_bytes(tensor->dtype);
    *view = (moe4_view){tensor->data, tensor->dtype, vector->length, 1, element, element, tensor};
    return MOE4_OK;
}

moe4_view moe4_view_as_stored(moe4_view v) {
    moe4_view transposed = {v.data,          v.dtype,      v.columns, v.rows,
                            v.column_stride, v.row_stride, v.tensor};
    return v.column_stride > v.row_stride ? transposed : v;
}

/* It looks only at the top byte of each value, which has the exponent or most of it. */
bool moe4_row_is_suspect(const moe4_view *view, int64_t row, bool or_zero) {
    const moe4_dtype_row *dtype = &moe4_dtypes[view->dtype];
    const uint8_t *tops = view->data + row * view->row_stride + dtype->bits / 8 - 1;
    uint8_t mask = (uint8_t)(dtype->not_finite >> (dtype->bits - 8)), low = or_zero ? 0 : mask;
    uint8_t suspect = 0;
    if (view->column_stride > 1)
        for (int64_t i = 0; i < view->columns * view->column_stride; i += view->column_stride)
            suspect |= ((tops[i] & mask) == mask) | ((tops[i] & mask) == low);
    else
#pragma omp simd reduction(| : suspect)
        for (int64_t i = 0; i < view->columns; i++)
            suspect |= ((tops[i] & mask) == mask) | ((tops[i] & mask) == low);
    return suspect;
}

moe4_status moe4_check_view_finite(const moe4_view *view) {
    for (int64_t row = 0; row < view->rows; row++) {
        int64_t columns = moe4_row_is_suspect(view, row, false) ? view->columns : 0;
        for (int64_t column = 0; column < columns; column++) {
            float value = moe4_view_float(view, row, column);
            if (!isfinite(value))
                return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' is not finite: %s at %s",
                                 view->tensor->file, view->tensor->name,
                                 isnan(value) ? "NaN" : "Inf",
                                 moe4_format_shape(2, (int64_t[]){row, column}).text);
        }
    }
    return MOE4_OK;
}
