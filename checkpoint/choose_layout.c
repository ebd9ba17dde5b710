#include "checkpoint/choose_layout.h"

#include "common/base/check.h"

#include <stdio.h>
#include <string.h>

static bool exists(const moe4_shards *shards, const moe4_tensor_name *name) {
    return name->text[0] && json_object_get(shards->weight_map, name->text);
}

/* With the first spelling of the suffix that is there, or else with the first of all. */
static moe4_tensor_name name_of(const moe4_shards *shards, const moe4_tensor_name *module,
                                bool bare, const char *suffixes) {
    if (!suffixes)
        return (moe4_tensor_name){0};
    if (bare && strcmp(suffixes, "weight") == 0)
        return *module;
    int length = (int)strcspn(suffixes, " ");
    moe4_tensor_name name;
    (void)snprintf(name.text, sizeof name.text, "%.160s%c%.*s", module->text, bare ? '_' : '.',
                   length, suffixes);
    if (!suffixes[length] || exists(shards, &name))
        return name;
    moe4_tensor_name other = name_of(shards, module, bare, suffixes + length + 1);
    return exists(shards, &other) ? other : name;
}

static int pieces_present(const moe4_shards *shards, const moe4_tensor_name *module, bool bare,
                          const moe4_layout_row *layout) {
    int count = 0;
    for (int piece = 0; piece < MOE4_PIECE_COUNT; piece++) {
        moe4_tensor_name name = name_of(shards, module, bare, layout->suffixes[piece]);
        count += exists(shards, &name);
    }
    return count;
}

bool moe4_has_tensors(const moe4_shards *shards, moe4_tensor_name module, bool bare) {
    const moe4_layout_row *layout = moe4_layouts;
    while (layout->method && !pieces_present(shards, &module, bare, layout))
        layout++;
    return pieces_present(shards, &module, bare, layout);
}

static moe4_status find_piece(const moe4_matrix *matrix, const moe4_layout_row *layout,
                              moe4_piece piece, const moe4_tensor **tensor) {
    moe4_tensor_name name =
        name_of(matrix->shards, &matrix->module, matrix->placement.bare, layout->suffixes[piece]);
    *tensor = NULL;
    return name.text[0] ? moe4_shards_find(matrix->shards, name.text, tensor) : MOE4_OK;
}

moe4_status moe4_find_pieces(moe4_matrix *matrix) {
    for (int piece = 0; piece < MOE4_PIECE_COUNT; piece++) {
        bool is_unwanted = (piece == MOE4_PIECE_BIAS && !matrix->needs_bias) ||
                           (piece == MOE4_PIECE_ZERO_POINTS && !matrix->needs_zero_points);
        const char *suffix = is_unwanted ? NULL : matrix->layout->suffixes[piece];
        if (matrix->by_tensor && piece == MOE4_PIECE_SCALES)
            suffix = NULL;
        if (matrix->by_tensor && piece == MOE4_PIECE_GLOBAL_SCALE)
            suffix = matrix->layout->suffixes[MOE4_PIECE_SCALES];
        moe4_tensor_name *name = &matrix->names[piece];
        *name = name_of(matrix->shards, &matrix->module, matrix->placement.bare, suffix);
        matrix->tensors[piece] = NULL;
        if (name->text[0])
            MOE4_TRY(moe4_shards_find(matrix->shards, name->text, &matrix->tensors[piece]));
    }
    return MOE4_OK;
}

/* How well a layout explains a module's tensors. Weights count for more than all else together.
 * The plain layout takes those of any dtype, so that it is the one to say what is wrong. */
static moe4_status rate_layout(const moe4_matrix *matrix, const moe4_layout_row *layout,
                               int *rating) {
    const moe4_tensor *weights, *scales;
    MOE4_TRY(find_piece(matrix, layout, MOE4_PIECE_WEIGHTS, &weights));
    MOE4_TRY(find_piece(matrix, layout, MOE4_PIECE_SCALES, &scales));
    *rating = pieces_present(matrix->shards, &matrix->module, matrix->placement.bare, layout);
    *rating += scales && moe4_dtype_serves(scales->dtype == MOE4_U8 ? MOE4_F8_E8M0 : scales->dtype,
                                           moe4_formats[layout->format].scales.dtype);
    if (weights && moe4_dtype_serves(weights->dtype, layout->weight_dtype))
        *rating += 2 * MOE4_PIECE_COUNT;
    else if (weights)
        *rating = layout->method ? 0 : MOE4_PIECE_COUNT;
    return MOE4_OK;
}

/* A scheme that moe4 does not know is harmless to plain floats, and where MLX's is overridden. */
static moe4_status refuse_unknown(const moe4_quantization *quantization,
                                  const moe4_matrix *matrix) {
    const moe4_tensor *weights = matrix->tensors[MOE4_PIECE_WEIGHTS];
    bool is_plain = weights ? moe4_dtype_serves(weights->dtype, MOE4_BF16)
                            : !matrix->layout->method && matrix->role > MOE4_ROLE_DOWN;
    if (!quantization->unknown[0] || is_plain ||
        json_is_object(json_object_get(quantization->mlx, matrix->module.text)))
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "%s: %s", matrix->shards->folder,
                     quantization->unknown);
}

/* Of equally rated layouts the plain one wins, then one that the config names, then the first. If
 * it names both NVFP4 and W4A8, the latter wins, since the input scales may be for FP8. */
moe4_status moe4_choose_layout(const moe4_quantization *quantization, moe4_matrix *matrix) {
    const moe4_layout_row *layout = moe4_layouts, *chosen = layout;
    int best = 0, best_preference = -1;
    do {
        uint64_t bit = moe4_layout_bit(layout);
        int if_named = quantization->named & bit ? 1 + layout->needs_method : 0;
        int rating = -1, preference = layout->method ? if_named : 3;
        if (!layout->needs_method || quantization->of_methods & bit)
            MOE4_TRY(rate_layout(matrix, layout, &rating));
        if (rating > best || (rating == best && preference > best_preference)) {
            best = rating;
            best_preference = preference;
            chosen = layout;
        }
    } while (layout++->method);
    moe4_set_layout(matrix, chosen);
    matrix->placement.transposed =
        (matrix->placement.transposed && !chosen->blocked && chosen->method != &moe4_mlx_method) ||
        chosen->like_gptq;
    const moe4_tensor *bias, *zero_points;
    MOE4_TRY(find_piece(matrix, chosen, MOE4_PIECE_BIAS, &bias));
    MOE4_TRY(find_piece(matrix, chosen, MOE4_PIECE_ZERO_POINTS, &zero_points));
    matrix->needs_bias |= chosen->like_gptq && bias; /* AutoGPTQ gives every module one of zeros */
    matrix->needs_zero_points = chosen->like_gptq || zero_points;
    MOE4_TRY(moe4_find_pieces(matrix));
    return refuse_unknown(quantization, matrix);
}

#define REFUSE(matrix, piece, format, ...)                                                         \
    MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "%s: tensor '%s' " format, (matrix)->shards->folder,         \
              (matrix)->names[piece].text, __VA_ARGS__)

/* If no stated width fits, the matrix is left with one, and its view then tells the shape. */
static moe4_status fit_width(const moe4_stated *stated, moe4_matrix *matrix) {
    bool is_set = false;
    for (int bits = 8; bits > 0; bits--) {
        if (!(stated->widths >> bits & 1) || !moe4_set_affine_width(matrix, bits))
            continue;
        is_set = true;
        if (moe4_matrix_view(matrix, MOE4_PIECE_WEIGHTS, &(moe4_view){0}) == MOE4_OK)
            break;
    }
    return is_set ? MOE4_OK
                  : REFUSE(matrix, MOE4_PIECE_WEIGHTS,
                           "holds integers, but the config states no width of %s bits",
                           "2, 3, 4, 5, 6 or 8");
}

/* Gives the part of the block that the tensor can fill. */
static moe4_stated_block set_block(moe4_matrix *matrix, moe4_stated_block block) {
    int64_t rows = matrix->rows * matrix->placement.parts;
    matrix->scale_rows = block.rows;
    matrix->scale_columns =
        block.columns < matrix->columns ? block.columns : (int32_t)matrix->columns;
    return (moe4_stated_block){block.rows < rows ? block.rows : (int32_t)rows,
                               matrix->scale_columns};
}

/* If the config has several for such weights, the first counts, until stored input scales tell
 * that it is the static one. */
static void fit_scaling(unsigned stated, moe4_matrix *matrix) {
    matrix->may_be_static = stated >> MOE4_SCALING_STATIC & 1;
    if (stated)
        matrix->input_scaling = (moe4_input_scaling)__builtin_ctz(stated);
}

/* Shapes alone do not tell: 192 columns have two groups of 96, and also two of 128. */
static moe4_status fit_groups(const moe4_stated *stated, moe4_matrix *matrix) {
    const moe4_stated_block *chosen = NULL;
    moe4_stated_block fitting = {0};
    bool is_fp8 = matrix->format == MOE4_FORMAT_FP8;
    for (const moe4_stated_block *block = stated->blocks; block < stated->blocks + stated->count;
         block++) {
        if (block->rows != 1 && !is_fp8)
            continue;
        moe4_stated_block filled = set_block(matrix, *block);
        chosen = chosen ? chosen : block;
        if (!moe4_scales_fit(matrix))
            continue;
        if (fitting.rows && (fitting.rows != filled.rows || fitting.columns != filled.columns))
            return REFUSE(matrix, MOE4_PIECE_SCALES,
                          "may scale blocks of %d x %d or of %d x %d, since the config states both",
                          fitting.rows, fitting.columns, filled.rows, filled.columns);
        fitting = filled;
        chosen = block;
    }
    matrix->by_tensor =
        is_fp8 && stated->by_tensor && !fitting.rows && (!chosen || moe4_scales_are_global(matrix));
    if (!chosen && !matrix->by_tensor)
        return REFUSE(matrix, MOE4_PIECE_SCALES, "has scales, but the config states no %s",
                      is_fp8 ? "strategy or block size for them" : "group_size");
    set_block(matrix, matrix->by_tensor ? (moe4_stated_block){1, 0} : *chosen);
    moe4_weight_kind kind = matrix->by_tensor               ? MOE4_WEIGHTS_BY_TENSOR
                            : chosen->columns == MOE4_WHOLE ? MOE4_WEIGHTS_BY_ROW
                                                            : MOE4_WEIGHTS_BY_BLOCK;
    if (is_fp8)
        fit_scaling(stated->scalings[kind], matrix);
    return MOE4_OK;
}

moe4_status moe4_fit_layout(const moe4_quantization *quantization, const moe4_stated *stated,
                            moe4_matrix *matrix) {
    const moe4_layout_row *layout = matrix->layout;
    const moe4_tensor *weights = matrix->tensors[MOE4_PIECE_WEIGHTS];
    if (layout->method == &moe4_mlx_method && (quantization->mlx || weights))
        return moe4_in_context(matrix->shards->folder,
                               moe4_quantization_of_mlx(quantization, weights,
                                                        matrix->tensors[MOE4_PIECE_SCALES],
                                                        matrix));
    if (matrix->format == MOE4_FORMAT_MXFP4)
        fit_scaling(stated->scalings[MOE4_WEIGHTS_MXFP4], matrix);
    if (moe4_has_stated_groups(layout))
        MOE4_TRY(fit_groups(stated, matrix));
    if (!moe4_has_integers(layout))
        return MOE4_OK;
    if (layout->packing == MOE4_PACKED_ALONG)
        MOE4_TRY(fit_width(stated, matrix));
    int bits = moe4_formats[matrix->format].weight_bits;
    matrix->is_symmetric = stated->of_width[bits].symmetric == MOE4_ALL;
    matrix->needs_zero_points |= stated->of_width[bits].asymmetric == MOE4_ALL;
    matrix->needs_order = stated->of_width[bits].reordered == MOE4_ALL;
    return MOE4_OK;
}
