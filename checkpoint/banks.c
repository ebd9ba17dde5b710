/* Banks and vectors from a checkpoint's tensors. */
#include "checkpoint/codes.h"
#include "checkpoint/copies.h"
#include "checkpoint/loaded_layer.h"

#include <math.h>

static moe4_status to_floats(const moe4_view *view, moe4_arena *arena, const float **values) {
    float *copy = moe4_arena_alloc(arena, view->rows, sizeof *copy);
    if (!copy)
        return MOE4_ERROR_MEMORY;
    for (int64_t row = 0; row < view->rows; row++)
        copy[row] = moe4_view_float(view, row, 0);
    *values = copy;
    return MOE4_OK;
}

static bool bf16_holds(const moe4_view *view) {
    for (int64_t row = 0; row < view->rows; row++)
        for (int64_t column = 0; column < view->columns; column++)
            if ((uint16_t)moe4_f32_bits(moe4_view_float(view, row, column)))
                return false;
    return true;
}

/* Rounding a router would change which experts it chooses, so it keeps all its bits. */
static moe4_status choose_format(const moe4_matrix *matrix, moe4_format *format) {
    *format = matrix->format;
    if (matrix->role != MOE4_ROLE_ROUTER || matrix->format != MOE4_FORMAT_BF16)
        return MOE4_OK;
    moe4_view view;
    MOE4_TRY(moe4_matrix_view(matrix, MOE4_PIECE_WEIGHTS, &view));
    if (view.dtype != MOE4_BF16 && !bf16_holds(&view))
        *format = MOE4_FORMAT_F32;
    return MOE4_OK;
}

/* Whether the operands would be rounded weights. MLX dequantizes to the dtype of the scales, so
 * with bf16 ones its own router is rounded too. */
static bool rounds_router(const moe4_matrix *matrix) {
    const moe4_tensor *offsets = matrix->tensors[MOE4_PIECE_OFFSETS];
    return matrix->role == MOE4_ROLE_ROUTER &&
           ((moe4_has_stated_groups(matrix->layout) && !matrix->by_tensor) ||
            (offsets && offsets->dtype != MOE4_BF16));
}

/* Loads one piece of every expert. They have one stride: a stack is one tensor, and all else is
 * contiguous. `last` is the last expert's view. */
static moe4_status load_rows(const moe4_matrix *matrices, const moe4_bank *bank, moe4_piece piece,
                             moe4_arena *arena, const void *const **entries, moe4_view *last) {
    const void **filled = moe4_arena_alloc(arena, bank->experts, sizeof *filled);
    if (!filled)
        return MOE4_ERROR_MEMORY;
    *entries = filled;
    for (int32_t expert = 0; expert < bank->experts; expert++) {
        MOE4_TRY(moe4_matrix_view(&matrices[expert], piece, last));
        /* Only formats of plain floats are converted. Codes and scales stay as they are stored. */
        moe4_dtype dtype = bank->format == MOE4_FORMAT_BF16  ? MOE4_BF16
                           : bank->format == MOE4_FORMAT_F32 ? MOE4_F32
                                                             : last->dtype;
        MOE4_TRY(moe4_make_row_major(last, dtype, arena));
        filled[expert] = last->data;
        if (piece != MOE4_PIECE_WEIGHTS || moe4_formats[bank->format].is_e4m3)
            MOE4_TRY(moe4_check_view_finite(last));
    }
    return MOE4_OK;
}

/* An input scale that cannot be read is NaN, which only the recipes that use it refuse, by name. */
static moe4_status load_floats(const moe4_matrix *matrices, moe4_arena *arena, moe4_bank *bank) {
    float *global_scales = moe4_arena_alloc(arena, bank->experts, sizeof *global_scales);
    float *input_scales = moe4_arena_alloc(arena, bank->experts, sizeof *input_scales);
    const char **names = moe4_arena_alloc(arena, bank->experts, sizeof *names);
    const float **biases = moe4_arena_alloc(arena, bank->experts, sizeof *biases);
    if (arena->failed)
        return MOE4_ERROR_MEMORY;
    bool calibrated = false;
    for (int32_t expert = 0; expert < bank->experts; expert++) {
        const moe4_matrix *matrix = &matrices[expert];
        moe4_view view;
        calibrated |= matrix->tensors[MOE4_PIECE_INPUT_SCALE] != NULL;
        MOE4_TRY(moe4_read_global_scale(matrix, &global_scales[expert]));
        bool readable = moe4_matrix_view(matrix, MOE4_PIECE_INPUT_SCALE, &view) == MOE4_OK;
        input_scales[expert] = readable && view.data ? moe4_as_factor(matrix, &view) : NAN;
        names[expert] = matrix->names[MOE4_PIECE_INPUT_SCALE].text;
        MOE4_TRY(moe4_matrix_view(matrix, MOE4_PIECE_BIAS, &view));
        if (view.data)
            MOE4_TRY(to_floats(&view, arena, &biases[expert]));
    }
    /* A recipe names the input scale that it lacks. Plain floats have no such recipe. */
    bank->input_scaling = bank->format == matrices->format ? matrices->input_scaling : 0;
    calibrated |= names[0][0] &&
                  (bank->format == MOE4_FORMAT_NVFP4 || bank->input_scaling == MOE4_SCALING_STATIC);
    calibrated &= bank->format != MOE4_FORMAT_BF16 && bank->format != MOE4_FORMAT_F32;
    bank->global_scales = global_scales;
    bank->input_scales = calibrated ? input_scales : NULL;
    bank->input_scale_names = calibrated ? names : NULL;
    bank->biases = matrices->needs_bias ? biases : NULL;
    return MOE4_OK;
}

/* A bank's blocks have powers of two for sides, and begin at its first row. Others are repeated
 * for each row. */
static moe4_status load_blocks(const moe4_matrix *matrices, moe4_arena *arena, moe4_bank *bank) {
    int32_t rows = matrices->scale_rows, columns = matrices->scale_columns;
    int32_t group = columns == bank->columns ? columns : columns & -columns;
    bool in_place = rows > 1 && rows <= MOE4_MAX_WIDTH && (rows & (rows - 1)) == 0 &&
                    group == columns && !matrices->placement.interleaved &&
                    moe4_stored_row(matrices, 0) % rows == 0;
    const void **scales = moe4_arena_alloc(arena, bank->experts, sizeof *scales);
    if (!scales)
        return MOE4_ERROR_MEMORY;
    moe4_view view = {0};
    for (int32_t expert = 0; expert < bank->experts; expert++) {
        const moe4_matrix *matrix = &matrices[expert];
        MOE4_TRY(moe4_matrix_view(matrix, MOE4_PIECE_SCALES, &view));
        MOE4_TRY(moe4_check_view_finite(&view));
        MOE4_TRY(in_place ? moe4_make_row_major(&view, view.dtype, arena)
                          : moe4_repeat_scales(matrix, &view, group, view.dtype, arena));
        scales[expert] = view.data + (in_place ? moe4_scale_row(matrix, 0) * view.row_stride : 0);
    }
    bank->scales = scales;
    bank->scale_stride = view.row_stride;
    bank->scale_dtype = view.dtype;
    bank->group_rows = in_place ? rows : 0;
    bank->group_size = group == bank->columns ? 0 : group;
    return MOE4_OK;
}

static moe4_status load_as_stored(const moe4_matrix *matrices, moe4_arena *arena, moe4_bank *bank) {
    moe4_view view = {0};
    MOE4_TRY(choose_format(matrices, &bank->format));
    MOE4_TRY(load_rows(matrices, bank, MOE4_PIECE_WEIGHTS, arena, &bank->weights, &view));
    bank->weight_stride = view.row_stride;
    if (matrices->scale_columns && bank->format == MOE4_FORMAT_FP8)
        return load_blocks(matrices, arena, bank);
    if (matrices->scale_columns) {
        MOE4_TRY(load_rows(matrices, bank, MOE4_PIECE_SCALES, arena, &bank->scales, &view));
        bank->scale_stride = view.row_stride;
    }
    if (moe4_formats[bank->format].is_affine) {
        MOE4_TRY(load_rows(matrices, bank, MOE4_PIECE_OFFSETS, arena, &bank->offsets, &view));
        bank->group_size = matrices->scale_columns;
        bank->scale_dtype = view.dtype;
    }
    return MOE4_OK;
}

moe4_status moe4_load_bank(const moe4_matrix *matrices, int32_t count, moe4_arena *arena,
                           moe4_bank *bank) {
    *bank = (moe4_bank){.size = sizeof *bank,
                        .experts = count,
                        .rows = matrices->rows,
                        .columns = matrices->columns};
    if (rounds_router(matrices))
        MOE4_TRY(moe4_load_dequantized(matrices, MOE4_FORMAT_F32, arena, bank));
    else if (moe4_has_integers(matrices->layout))
        MOE4_TRY(moe4_load_integers(matrices, arena, bank));
    else
        MOE4_TRY(load_as_stored(matrices, arena, bank));
    return load_floats(matrices, arena, bank);
}

moe4_status moe4_load_vector(const moe4_vector *vector, moe4_arena *arena, const float **values) {
    moe4_view view;
    MOE4_TRY(moe4_vector_view(vector, &view));
    if (!view.data)
        return MOE4_OK;
    MOE4_TRY(moe4_check_view_finite(&view));
    return to_floats(&view, arena, values);
}

moe4_status moe4_load_table(const moe4_vector *table, moe4_arena *arena, moe4_router *router) {
    moe4_view view;
    MOE4_TRY(moe4_vector_view(table, &view));
    if (!view.data)
        return MOE4_OK;
    int32_t *ids = moe4_arena_alloc(arena, view.rows * view.columns, sizeof *ids);
    if (!ids)
        return MOE4_ERROR_MEMORY;
    router->token_experts = ids;
    router->vocabulary = view.rows;
    return moe4_read_table(table, &view, ids);
}
