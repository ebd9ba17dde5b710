#include "checkpoint/quantize/targets.h"

#include "common/base/error.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* mlx-lm's arrangement of the family's experts, or NULL. */
static const moe4_arrangement *mlx_arrangement(const moe4_family *family) {
    for (int i = 0; i < MOE4_MAX_CHOICES && family->arrangements[i]; i++)
        if (family->arrangements[i]->of_mlx)
            return family->arrangements[i];
    return NULL;
}

moe4_status moe4_check_tool_has_family(moe4_tool tool, const moe4_model_config *config) {
    const moe4_family *family = config->family;
    bool is_refused = moe4_matches(moe4_tool_names[tool], family->no_layout.tool) &&
                      moe4_matches(config->model_type, family->no_layout.model_types);
    if (!is_refused && (tool != MOE4_TOOL_MLX || family->matches_mlx))
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "no %s layout for model_type '%s': %s",
                     moe4_tool_names[tool], config->model_type,
                     is_refused ? family->no_layout.reason
                                : "moe4 does not convert the rest of this model as mlx-lm would");
}

/* `block` is how the layer's names begin: "model.layers.3.mlp.". */
static void name_module(const moe4_matrix *matrix, moe4_tool tool, const moe4_family *family,
                        const char *block, moe4_target *target) {
    static const char *const PROJECTIONS[] = {"gate_proj", "up_proj", "down_proj"};
    const moe4_arrangement *mlx = mlx_arrangement(family);
    char *name = target->module.text;
    target->module = matrix->module;
    if (tool == MOE4_TOOL_MLX)
        (void)snprintf(name, sizeof target->module, "%.128s%s%s", block, mlx->container,
                       mlx->sources[matrix->role]);
    else if (matrix->placement.stack && !target->transposed)
        (void)snprintf(name, sizeof target->module, "%.128sexperts.%d.%s", block, matrix->expert,
                       PROJECTIONS[matrix->role]);
}

static moe4_status check_source(const moe4_matrix *matrix, const moe4_quantizer *quantizer) {
    const char *folder = matrix->shards->folder, *name = matrix->names[MOE4_PIECE_WEIGHTS].text;
    if (matrix->layout->method)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "%s: tensor '%s' is quantized already (%s); give the bf16 checkpoint",
                         folder, name, matrix->layout->name);
    if (matrix->columns % quantizer->group_size != 0)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "%s: tensor '%s' has %" PRId64 " inputs, which groups of %d do not divide",
                         folder, name, matrix->columns, quantizer->group_size);
    if (quantizer->tool != MOE4_TOOL_MLX && strstr(name, ".switch_"))
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "%s: tensor '%s' is from mlx-lm, which converts other tensors too; %s "
                         "needs the checkpoint of transformers",
                         folder, name, moe4_tool_names[quantizer->tool]);
    return MOE4_OK;
}

static moe4_status make_target(const moe4_matrix *matrix, const moe4_quantizer *quantizer,
                               const moe4_model_config *config, const char *block,
                               moe4_target *target) {
    MOE4_TRY(check_source(matrix, quantizer));
    bool transposed = quantizer->tool == MOE4_TOOL_MODELOPT && matrix->placement.transposed &&
                      matrix->placement.bare && !config->family->may_be_transposed;
    bool stacked = transposed || quantizer->tool == MOE4_TOOL_MLX;
    *target = (moe4_target){.role = matrix->role,
                            .expert = matrix->expert,
                            .stack = stacked ? (int32_t)config->experts : 0,
                            .transposed = transposed};
    name_module(matrix, quantizer->tool, config->family, block, target);
    MOE4_TRY(moe4_matrix_view(matrix, MOE4_PIECE_WEIGHTS, &target->weights));
    if (!transposed)
        return moe4_matrix_view(matrix, MOE4_PIECE_BIAS, &target->bias);
    target->weights.rows *= matrix->placement.parts;
    target->weights.row_stride = moe4_element_bytes(target->weights.dtype);
    return MOE4_OK;
}

/* Targets that share a global scale become neighbours. */
static int compare_targets(const void *left, const void *right) {
    const moe4_target *a = left, *b = right;
    int downs = (a->role == MOE4_ROLE_DOWN) - (b->role == MOE4_ROLE_DOWN);
    if (downs != 0)
        return downs;
    return a->expert != b->expert ? a->expert - b->expert : (int)a->role - (int)b->role;
}

static moe4_status check_same_dtype(const moe4_tensor *tensor, const moe4_tensor *other) {
    if (tensor && other && tensor->dtype != other->dtype)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "%s: tensor '%s' has dtype %s, unlike '%s'",
                         tensor->file, tensor->name, moe4_dtypes[tensor->dtype].name, other->name);
    return MOE4_OK;
}

static moe4_status share_scales(moe4_tool tool, moe4_targets *list) {
    qsort(list->targets, list->count, sizeof *list->targets, compare_targets);
    for (size_t i = 1; i < list->count; i++) {
        moe4_target *target = &list->targets[i];
        const moe4_target *before = target - 1;
        if (target->role == MOE4_ROLE_DOWN && before->role != MOE4_ROLE_DOWN)
            continue;
        MOE4_TRY(check_same_dtype(target->weights.tensor, before->weights.tensor));
        MOE4_TRY(check_same_dtype(target->bias.tensor, before->bias.tensor));
        target->shares =
            tool != MOE4_TOOL_MLX && (target->transposed || target->expert == before->expert);
    }
    return MOE4_OK;
}

static moe4_status make_targets(const moe4_model_config *config, const char *block,
                                const moe4_listing *listing, const moe4_quantizer *quantizer,
                                moe4_targets *list) {
    list->targets = calloc(listing->count, sizeof *list->targets);
    if (!list->targets)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory");
    for (size_t i = 0; i < listing->count && listing->matrices[i].role <= MOE4_ROLE_DOWN; i++) {
        const moe4_matrix *matrix = &listing->matrices[i];
        moe4_target *target = &list->targets[list->count];
        MOE4_TRY(make_target(matrix, quantizer, config, block, target));
        list->count += !target->transposed || matrix->placement.part == 0;
    }
    if (listing->unread_count > 0)
        return moe4_refuse_unread(config, listing->unread[0]);
    return share_scales(quantizer->tool, list);
}

moe4_status moe4_targets_list(moe4_checkpoint *checkpoint, int32_t layer,
                              const moe4_quantizer *quantizer, moe4_targets *targets) {
    *targets = (moe4_targets){0};
    moe4_listing listing;
    moe4_status status = moe4_checkpoint_list(checkpoint, layer, &listing);
    if (status == MOE4_OK)
        status = make_targets(&listing.config, moe4_checkpoint_block_name(checkpoint, layer).text,
                              &listing, quantizer, targets);
    moe4_listing_free(&listing);
    return status;
}

/* The dtype and shape of one expert's share of the piece. */
static moe4_tensor shape_piece(const moe4_target *target, const moe4_quantizer *quantizer,
                               moe4_piece piece) {
    const moe4_view *weights = &target->weights;
    bool affine = quantizer->tool == MOE4_TOOL_MLX;
    if (piece == MOE4_PIECE_BIAS)
        return (moe4_tensor){.dtype = target->bias.dtype, .rank = 1, .shape = {weights->rows}};
    if (piece == MOE4_PIECE_GLOBAL_SCALE)
        return (moe4_tensor){
            .dtype = MOE4_F32, .rank = quantizer->tool != MOE4_TOOL_MODELOPT, .shape = {1}};
    moe4_tensor matrix = {.dtype = affine ? weights->dtype : MOE4_F8_E4M3, .rank = 2};
    int64_t columns = weights->columns / quantizer->group_size;
    if (piece == MOE4_PIECE_WEIGHTS) {
        matrix.dtype = affine ? MOE4_U32 : MOE4_U8;
        columns = weights->columns * quantizer->bits / moe4_dtypes[matrix.dtype].bits;
    }
    matrix.shape[target->transposed] = weights->rows;
    matrix.shape[!target->transposed] = columns;
    return matrix;
}

bool moe4_target_piece_of(const moe4_target *target, const moe4_quantizer *quantizer,
                          moe4_piece piece, moe4_target_piece *result) {
    const char *suffix = moe4_find_layout(moe4_tool_names[quantizer->tool], NULL)->suffixes[piece];
    bool is_global = piece == MOE4_PIECE_GLOBAL_SCALE;
    if (!suffix || piece == MOE4_PIECE_INPUT_SCALE ||
        (piece == MOE4_PIECE_BIAS && !target->bias.tensor) ||
        (is_global && target->stack && target->expert > 0))
        return false;
    bool bare = target->transposed && piece == MOE4_PIECE_WEIGHTS;
    (void)snprintf(result->name, sizeof result->name, bare ? "%s" : "%s%c%s", target->module.text,
                   target->transposed ? '_' : '.', suffix);
    moe4_tensor *tensor = &result->tensor;
    *tensor = shape_piece(target, quantizer, piece);
    (void)moe4_tensor_size(tensor, &result->bytes);
    result->offset = target->stack ? (size_t)target->expert * result->bytes : 0;
    if (target->stack && !is_global) {
        memmove(tensor->shape + 1, tensor->shape, (size_t)tensor->rank++ * sizeof *tensor->shape);
        tensor->shape[0] = target->stack;
    }
    return true;
}
