/* A quantized linear layer outside the MoE blocks, whose sizes only its tensors tell. */
#include "checkpoint/choose_layout.h"
#include "checkpoint/codes.h"
#include "checkpoint/listing.h"
#include "common/base/check.h"
#include "common/base/float_mode.h"
#include "common/base/mapped_file.h"

#include <string.h>

enum { LONGEST_MODULE = 160 };

static bool has_piece_named(const moe4_matrix *matrix, const char *name) {
    for (int piece = 0; piece < MOE4_PIECE_COUNT; piece++)
        if (piece != MOE4_PIECE_BIAS && matrix->tensors[piece] &&
            strcmp(matrix->names[piece].text, name) == 0)
            return true;
    return false;
}

static moe4_status refuse_shape(const moe4_tensor *tensor) {
    return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' does not give a matrix's size", tensor->file,
                     tensor->name);
}

static moe4_status require(const moe4_matrix *matrix, moe4_piece piece, int rank,
                           const moe4_tensor **tensor) {
    *tensor = matrix->tensors[piece];
    if (!*tensor)
        return moe4_shards_refuse_missing(matrix->shards, matrix->names[piece].text);
    return (*tensor)->rank == rank && (*tensor)->bytes > 0 ? MOE4_OK : refuse_shape(*tensor);
}

/* Where the width varies, GPTQ's zero points or compressed-tensors' weight_shape tell it. */
static moe4_status read_sizes(moe4_matrix *matrix) {
    const moe4_layout_row *layout = matrix->layout;
    const moe4_tensor *weights, *witness;
    MOE4_TRY(require(matrix, MOE4_PIECE_WEIGHTS, 2, &weights));
    int64_t bits = moe4_formats[matrix->format].weight_bits;
    int64_t element = moe4_dtypes[weights->dtype].bits;
    matrix->rows = weights->shape[layout->like_gptq];
    matrix->columns = weights->shape[!layout->like_gptq];
    witness = weights;
    if (layout->packing != MOE4_PACKED_ALONG) {
        matrix->rows *= element / bits;
    } else if (layout->like_gptq) {
        MOE4_TRY(require(matrix, MOE4_PIECE_ZERO_POINTS, 2, &witness));
        bits = witness->shape[1] * element / matrix->rows;
        matrix->columns = bits ? matrix->columns * element / bits : 0;
    } else if (moe4_has_integers(layout)) {
        MOE4_TRY(require(matrix, MOE4_PIECE_UNUSED, 1, &witness));
        size_t width = witness->bytes / 2;
        matrix->columns =
            width <= 8 ? (int64_t)moe4_little_endian((const uint8_t *)witness->data + width, width)
                       : 0;
    } else {
        matrix->columns *= element / bits;
    }
    return matrix->columns > 0 && matrix->columns < MOE4_WHOLE ? MOE4_OK : refuse_shape(witness);
}

static moe4_status dequantize(const moe4_matrix *matrix, void *weights) {
    float factor;
    MOE4_TRY(moe4_read_global_scale(matrix, &factor));
    if (matrix->format == MOE4_FORMAT_NVFP4 && factor < 0x1p-126f)
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' gives the global scale %g",
                         matrix->shards->folder, matrix->names[MOE4_PIECE_GLOBAL_SCALE].text,
                         (double)factor);
    MOE4_TRY(moe4_dequantize_matrix(matrix, factor, MOE4_BF16, weights));
    const moe4_tensor *codes = matrix->tensors[MOE4_PIECE_WEIGHTS];
    moe4_drop_pages(codes->data, codes->bytes);
    return MOE4_OK;
}

static moe4_status read_linear(moe4_matrix *matrix, const moe4_quantization *quantization,
                               const char *tensor, int64_t *shape, void *weights) {
    MOE4_TRY(moe4_choose_layout(quantization, matrix));
    const moe4_quant_method *method = matrix->layout->method;
    const moe4_tensor *codes = matrix->tensors[MOE4_PIECE_WEIGHTS];
    /* mlx-lm converts a model's other tensors too, so its linears are of no use alone. */
    if (!method || method == &moe4_mlx_method || !codes || codes->rank != 2 ||
        !has_piece_named(matrix, tensor))
        return MOE4_OK;
    if (quantization->unapplied[0])
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "%s: tensor '%s' may be under the config's %s, which moe4 does not apply",
                         matrix->shards->folder, codes->name, quantization->unapplied);
    MOE4_TRY(read_sizes(matrix));
    MOE4_TRY(moe4_fit_layout(quantization, &quantization->model, matrix));
    MOE4_TRY(moe4_find_pieces(matrix));
    MOE4_TRY(moe4_matrix_view(matrix, MOE4_PIECE_WEIGHTS, &(moe4_view){0}));
    if (weights)
        MOE4_TRY(dequantize(matrix, weights));
    shape[0] = matrix->rows;
    shape[1] = matrix->columns;
    return moe4_check_listing_files(&(moe4_listing){.matrices = matrix, .count = 1});
}

moe4_status moe4_checkpoint_dequantize(moe4_checkpoint *checkpoint, const char *tensor,
                                       int64_t *shape, void *weights) {
    MOE4_TRY(moe4_check_pointer("checkpoint", checkpoint));
    MOE4_TRY(moe4_check_pointer("tensor", tensor));
    MOE4_TRY(moe4_check_pointer("shape", shape));
    MOE4_TRY(moe4_check_alignment("weights", weights, sizeof(uint16_t)));
    shape[0] = shape[1] = 0;
    const char *dot = strrchr(tensor, '.');
    if (!dot || dot - tensor > LONGEST_MODULE)
        return MOE4_OK;
    moe4_matrix matrix = {.role = MOE4_ROLE_COUNT,
                          .is_dequantized = true,
                          .placement.parts = 1,
                          .shards = moe4_checkpoint_shards(checkpoint)};
    memcpy(matrix.module.text, tensor, (size_t)(dot - tensor));
    moe4_float_mode mode = moe4_float_mode_enter();
    moe4_status status = read_linear(&matrix, &moe4_checkpoint_config(checkpoint)->quantization,
                                     tensor, shape, weights);
    moe4_float_mode_leave(mode);
    return status;
}
