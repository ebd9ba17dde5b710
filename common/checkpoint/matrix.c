#include "common/checkpoint/matrix.h"

#include "common/core/error.h"
#include "common/numeric/bf16.h"
#include "common/numeric/e4m3.h"
#include "common/numeric/f16.h"
#include "common/numeric/mxfp4.h"
#include "common/tables/variants.h"

#include <inttypes.h>
#include <string.h>

const char *const moe4_role_names[MOE4_ROLE_COUNT] = {
    "gate",        "up",           "down",   "shared_gate", "shared_up",
    "shared_down", "shared_logit", "router", "latent_in",   "latent_out"};

/* Suffixes are in the order of moe4_piece. */
const moe4_layout_row moe4_layout_rows[MOE4_LAYOUT_COUNT] = {
    [MOE4_LAYOUT_MODELOPT] = {"modelopt",
                              {"weight", "weight_scale", NULL, "weight_scale_2", "input_scale",
                               "bias"},
                              MOE4_FORMAT_NVFP4,
                              MOE4_U8,
                              MOE4_F8_E4M3,
                              .scale_columns = 16},
    [MOE4_LAYOUT_COMPRESSED_TENSORS] = {"compressed-tensors",
                                        {"weight_packed", "weight_scale", NULL,
                                         "weight_global_scale", "input_global_scale", "bias"},
                                        MOE4_FORMAT_NVFP4,
                                        MOE4_U8,
                                        MOE4_F8_E4M3,
                                        .scale_columns = 16,
                                        .reciprocal = true},
    [MOE4_LAYOUT_MLX_AFFINE] = {"mlx-affine",
                                {"weight", "scales", "biases", NULL, NULL, "bias"},
                                MOE4_FORMAT_AFFINE4,
                                MOE4_U32,
                                .scale_dtype = MOE4_BF16},
    [MOE4_LAYOUT_MLX_NVFP4] = {"mlx-nvfp4",
                               {"weight", "scales", NULL, "global_scale", NULL, "bias"},
                               MOE4_FORMAT_NVFP4,
                               MOE4_U32,
                               MOE4_F8_E4M3,
                               .scale_columns = 16,
                               .amax = true},
    [MOE4_LAYOUT_MLX_MXFP4] = {"mlx-mxfp4",
                               {"weight", "scales", NULL, NULL, NULL, "bias"},
                               MOE4_FORMAT_MXFP4,
                               MOE4_U32,
                               MOE4_F8_E8M0,
                               .scale_columns = 32},
    [MOE4_LAYOUT_GPT_OSS] = {"gpt-oss",
                             {"blocks", "scales", NULL, NULL, NULL, "bias"},
                             MOE4_FORMAT_MXFP4,
                             MOE4_U8,
                             MOE4_F8_E8M0,
                             .scale_columns = 32,
                             .blocked = true},
    [MOE4_LAYOUT_PLAIN] = {"plain",
                           {"weight", NULL, NULL, NULL, NULL, "bias"},
                           MOE4_FORMAT_BF16,
                           .weight_dtype = MOE4_BF16},
    [MOE4_LAYOUT_MODELOPT_FP8] = {"modelopt-fp8",
                                  {"weight", NULL, NULL, "weight_scale", "input_scale", "bias"},
                                  MOE4_FORMAT_BF16,
                                  .weight_dtype = MOE4_F8_E4M3},
};

enum { BLOCK_BYTES = 16 };

static bool is_scale_byte(moe4_dtype dtype) {
    return dtype == MOE4_F8_E4M3 || dtype == MOE4_F8_E8M0;
}

bool moe4_dtype_serves(moe4_dtype actual, moe4_dtype wanted) {
    return actual == wanted || (wanted == MOE4_BF16 && (actual == MOE4_F16 || actual == MOE4_F32));
}

static int64_t bytes_of(moe4_dtype dtype) {
    return moe4_dtypes[dtype].bits / 8;
}

static moe4_status check_dtype(const moe4_tensor *tensor, moe4_dtype wanted) {
    if (moe4_dtype_serves(tensor->dtype, wanted))
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' has dtype %s, expected %s%s", tensor->file,
                     tensor->name, moe4_dtypes[tensor->dtype].name, moe4_dtypes[wanted].name,
                     wanted == MOE4_BF16 ? ", F16 or F32" : "");
}

static moe4_status refuse_missing(const char *folder, const moe4_tensor_name *name) {
    if (name->shard)
        return MOE4_FAIL(MOE4_ERROR_FILE,
                         "%s: %s: tensor '%s' is missing, though the index has it there", folder,
                         name->shard, name->text);
    return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' is missing", folder, name->text);
}

/* The matrix's rows in a tensor that has `columns` elements for each. A bias has no such
 * dimension, and blocked weights have two. */
static moe4_status view_rows(const moe4_matrix *matrix, moe4_piece piece, int64_t columns,
                             moe4_view *view) {
    const moe4_tensor *tensor = matrix->tensors[piece];
    const moe4_placement *at = &matrix->placement;
    bool transposed = at->transposed && piece != MOE4_PIECE_BIAS;
    int64_t all_rows = matrix->rows * at->parts, shape[4] = {at->stack};
    int rank = at->stack != 0;
    shape[rank++] = transposed ? columns : all_rows;
    if (piece == MOE4_PIECE_WEIGHTS && moe4_layout_rows[matrix->layout].blocked) {
        shape[rank++] = columns / BLOCK_BYTES;
        shape[rank++] = BLOCK_BYTES;
    } else if (piece != MOE4_PIECE_BIAS) {
        shape[rank++] = transposed ? all_rows : columns;
    }
    MOE4_TRY(moe4_tensor_expect(tensor, tensor->dtype, rank, shape));

    int64_t element = bytes_of(tensor->dtype), row = transposed ? element : columns * element;
    int64_t slab = at->stack ? matrix->expert * all_rows * columns * element : 0;
    int64_t first_row = at->interleaved ? at->part : at->part * matrix->rows;
    *view = (moe4_view){.data = (const uint8_t *)tensor->data + slab + first_row * row,
                        .dtype = tensor->dtype,
                        .rows = matrix->rows,
                        .columns = columns,
                        .row_stride = at->interleaved ? row * at->parts : row,
                        .column_stride = transposed ? all_rows * element : element};
    return MOE4_OK;
}

static moe4_status check_whole_groups(const moe4_matrix *matrix, const moe4_tensor *tensor) {
    if (!matrix->scale_columns || matrix->columns % matrix->scale_columns == 0)
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_FILE,
                     "%s: tensor '%s' contradicts config.json, whose %" PRId64
                     " columns are no whole number of groups of %d",
                     tensor->file, tensor->name, matrix->columns, matrix->scale_columns);
}

static moe4_status view_weights(const moe4_matrix *matrix, moe4_view *view) {
    const moe4_tensor *tensor = matrix->tensors[MOE4_PIECE_WEIGHTS];
    const moe4_layout_row *layout = &moe4_layout_rows[matrix->layout];
    moe4_status status = check_dtype(tensor, layout->weight_dtype);
    if (status != MOE4_OK && matrix->layout == MOE4_LAYOUT_PLAIN)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "%s, or the codes of a known layout: %s",
                         moe4_last_error(), "unsupported quantization");
    MOE4_TRY(status);
    MOE4_TRY(check_whole_groups(matrix, tensor));
    int64_t columns = matrix->columns;
    if (matrix->format != MOE4_FORMAT_BF16)
        columns =
            columns * moe4_formats[matrix->format].weight_bits / moe4_dtypes[tensor->dtype].bits;
    return view_rows(matrix, MOE4_PIECE_WEIGHTS, columns, view);
}

static moe4_status view_scales(const moe4_matrix *matrix, moe4_piece piece, moe4_view *view) {
    const moe4_tensor *tensor = matrix->tensors[piece];
    moe4_dtype wanted = moe4_layout_rows[matrix->layout].scale_dtype;
    bool as_bytes = tensor->dtype == MOE4_U8 && is_scale_byte(wanted);
    if (!as_bytes)
        MOE4_TRY(check_dtype(tensor, wanted));
    MOE4_TRY(check_whole_groups(matrix, tensor));
    MOE4_TRY(view_rows(matrix, piece, matrix->columns / matrix->scale_columns, view));
    if (as_bytes)
        view->dtype = wanted;
    return MOE4_OK;
}

/* A stack has one for all its experts, one for each, or one for each part of each. */
static moe4_status view_scalar(const moe4_matrix *matrix, moe4_piece piece, moe4_view *view) {
    const moe4_tensor *tensor = matrix->tensors[piece];
    const moe4_placement *at = &matrix->placement;
    MOE4_TRY(check_dtype(tensor, MOE4_BF16));
    int64_t element = bytes_of(tensor->dtype), count = (int64_t)tensor->bytes / element, index = 0;
    bool by_expert = at->stack && tensor->rank > 0 && tensor->shape[0] == at->stack;
    if (by_expert && count == at->stack)
        index = matrix->expert;
    else if (by_expert && count == (int64_t)at->stack * at->parts)
        index = (int64_t)matrix->expert * at->parts + at->part;
    else
        MOE4_TRY(moe4_tensor_expect(tensor, tensor->dtype, 0, NULL));
    *view = (moe4_view){
        (const uint8_t *)tensor->data + index * element, tensor->dtype, 1, 1, element, element};
    return MOE4_OK;
}

moe4_status moe4_matrix_view(const moe4_matrix *matrix, moe4_piece piece, moe4_view *view) {
    *view = (moe4_view){0};
    const moe4_tensor *tensor = matrix->tensors[piece];
    bool optional = !matrix->names[piece].text[0] || piece == MOE4_PIECE_INPUT_SCALE ||
                    (piece == MOE4_PIECE_BIAS && !matrix->needs_bias) ||
                    (piece == MOE4_PIECE_GLOBAL_SCALE && moe4_layout_rows[matrix->layout].amax);
    if (!tensor)
        return optional ? MOE4_OK : refuse_missing(matrix->folder, &matrix->names[piece]);
    switch (piece) {
    case MOE4_PIECE_WEIGHTS:
        return view_weights(matrix, view);
    case MOE4_PIECE_SCALES:
    case MOE4_PIECE_OFFSETS:
        return view_scales(matrix, piece, view);
    case MOE4_PIECE_BIAS:
        MOE4_TRY(check_dtype(tensor, MOE4_BF16));
        return view_rows(matrix, piece, 1, view);
    default:
        return view_scalar(matrix, piece, view);
    }
}

moe4_status moe4_vector_view(const moe4_vector *vector, moe4_view *view) {
    *view = (moe4_view){0};
    const moe4_tensor *tensor = vector->tensor;
    if (!tensor)
        return vector->name.text[0] ? refuse_missing(vector->folder, &vector->name) : MOE4_OK;
    MOE4_TRY(check_dtype(tensor, MOE4_BF16));
    MOE4_TRY(moe4_tensor_expect(tensor, tensor->dtype, 1, &vector->length));
    int64_t element = bytes_of(tensor->dtype);
    *view = (moe4_view){tensor->data, tensor->dtype, vector->length, 1, element, element};
    return MOE4_OK;
}

float moe4_view_float(const moe4_view *view, int64_t row, int64_t column) {
    const uint8_t *element = view->data + row * view->row_stride + column * view->column_stride;
    if (view->dtype == MOE4_F8_E4M3)
        return moe4_e4m3_to_f32(*element);
    if (view->dtype == MOE4_F8_E8M0)
        return moe4_e8m0_to_f32(*element);
    if (view->dtype == MOE4_F32) {
        float value;
        memcpy(&value, element, sizeof value);
        return value;
    }
    uint16_t half;
    memcpy(&half, element, sizeof half);
    return view->dtype == MOE4_F16 ? moe4_f16_to_f32(half) : moe4_bf16_to_f32(half);
}
