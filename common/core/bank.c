#include "common/core/bank.h"

#include "common/base/check.h"
#include "common/base/sized.h"
#include "common/core/layer.h"
#include "common/numeric/mxfp4_fold.h"
#include "common/numeric/nvfp4.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Up to this stride, no row's offset overflows. */
#define LARGEST_STRIDE (INT64_MAX / MOE4_MAX_WIDTH)

const char *const moe4_projection_names[MOE4_PROJECTION_COUNT] = {"gate", "up", "down"};

static moe4_status resolve_stride(const char *name, int64_t row_bytes, int64_t *stride) {
    if (*stride == 0)
        *stride = row_bytes;
    return moe4_check_range(name, *stride, row_bytes, LARGEST_STRIDE);
}

static moe4_status check_affine_fields(const moe4_bank *bank) {
    if (bank->group_size != 32 && bank->group_size != 64 && bank->group_size != 128)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "group_size is %" PRId32 ", but must be 32, 64 or 128", bank->group_size);
    moe4_dtype dtype = bank->scale_dtype;
    MOE4_TRY(moe4_check_range("scale_dtype", dtype, 0, MOE4_DTYPE_COUNT - 1));
    if (dtype != MOE4_BF16 && dtype != MOE4_F16 && dtype != MOE4_F32)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "scale_dtype is %s, but must be BF16, F16 or F32",
                         moe4_dtypes[dtype].name);
    return moe4_check_pointer("offsets", bank->offsets);
}

static moe4_status check_block_side(const char *name, int32_t side, int32_t least) {
    if (side == 0 || (side >= least && side <= MOE4_MAX_WIDTH && (side & (side - 1)) == 0))
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                     "%s is %" PRId32 ", but must be 0 or a power of two from %" PRId32 " to %d",
                     name, side, least, MOE4_MAX_WIDTH);
}

static moe4_status check_block_fields(const moe4_bank *bank) {
    MOE4_TRY(check_block_side("group_size", bank->group_size, 32));
    MOE4_TRY(check_block_side("group_rows", bank->group_rows, 1));
    moe4_dtype dtype = bank->scale_dtype;
    MOE4_TRY(moe4_check_range("scale_dtype", dtype, 0, MOE4_DTYPE_COUNT - 1));
    if (dtype > MOE4_F32 && dtype != MOE4_F8_E8M0)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "scale_dtype is %s, but must be BF16, F16, F32 or F8_E8M0",
                         moe4_dtypes[dtype].name);
    return MOE4_OK;
}

static moe4_status resolve_scales(moe4_bank *bank) {
    const moe4_format_row *format = &moe4_formats[bank->format];
    /* With a block's size and no scales, they are forgotten rather than absent. */
    bool has_blocks = format->chooses_scales && !format->is_affine &&
                      (bank->scales || bank->group_size || bank->group_rows);
    if (has_blocks) {
        MOE4_TRY(check_block_fields(bank));
        MOE4_TRY(moe4_check_pointer("scales", bank->scales));
    } else if (format->is_affine) {
        MOE4_TRY(check_affine_fields(bank));
    } else {
        bank->group_size = 0;
        bank->scale_dtype = MOE4_BF16;
    }
    bank->offsets = format->is_affine ? bank->offsets : NULL;
    bank->group_rows = has_blocks && bank->group_rows > 1 ? bank->group_rows : 0;
    int scale_columns = moe4_bank_scale_columns(bank);
    if (!scale_columns) {
        bank->scales = NULL;
        bank->scale_stride = 0;
        return MOE4_OK;
    }
    if (!has_blocks && bank->columns % scale_columns != 0)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "columns is %" PRId64 ", but must be a multiple of the %d that share a "
                         "scale in this %s bank",
                         bank->columns, scale_columns, format->name);
    MOE4_TRY(moe4_check_pointer("scales", bank->scales));
    return resolve_stride("scale_stride", moe4_bank_scale_row_bytes(bank), &bank->scale_stride);
}

static moe4_status check_format(moe4_format format, bool is_router) {
    if (format != MOE4_FORMAT_F32)
        return moe4_check_range("format", format, 0, MOE4_FORMAT_COUNT - 1);
    return is_router ? MOE4_OK
                     : MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                                 "format is f32, which only a router's logits may have");
}

static moe4_status read_all_but_rows(const moe4_bank *callers, bool is_router, moe4_bank *bank) {
    MOE4_TRY(MOE4_READ_SIZED(moe4_bank, input_scale_names, callers, bank));
    MOE4_TRY(moe4_check_range("reserved", bank->reserved, 0, 0));
    MOE4_TRY(check_format(bank->format, is_router));
    MOE4_TRY(moe4_check_range("experts", bank->experts, 1, MOE4_MAX_EXPERTS));
    MOE4_TRY(moe4_check_width("columns", bank->columns));
    MOE4_TRY(moe4_check_range("input_scaling", bank->input_scaling, 0, MOE4_SCALING_COUNT - 1));
    MOE4_TRY(moe4_check_pointer("weights", bank->weights));
    MOE4_TRY(
        resolve_stride("weight_stride", moe4_bank_weight_row_bytes(bank), &bank->weight_stride));
    return resolve_scales(bank);
}

moe4_status moe4_bank_read(const moe4_bank *callers, moe4_bank *bank) {
    MOE4_TRY(read_all_but_rows(callers, false, bank));
    return moe4_check_width("rows", bank->rows);
}

moe4_status moe4_bank_read_matrix(const moe4_bank *callers, bool is_router, moe4_bank *bank) {
    MOE4_TRY(read_all_but_rows(callers, is_router, bank));
    if (bank->experts != 1)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "experts is %" PRId32 ", but this bank must hold one matrix",
                         bank->experts);
    return moe4_check_range("rows", bank->rows, 1, MOE4_MAX_WIDTH);
}

static moe4_status check_entries(const moe4_bank *bank, int32_t expert) {
    MOE4_TRY(moe4_check_pointer("its entry of weights", bank->weights[expert]));
    if (bank->scales)
        MOE4_TRY(moe4_check_pointer("its entry of scales", bank->scales[expert]));
    if (bank->offsets)
        MOE4_TRY(moe4_check_pointer("its entry of offsets", bank->offsets[expert]));
    if (!bank->biases)
        return MOE4_OK;
    MOE4_TRY(moe4_check_pointer("its entry of biases", bank->biases[expert]));
    return moe4_check_alignment("its entry of biases", bank->biases[expert], sizeof(float));
}

/* A model has billions of scales, so this looks at many at a time, and only at their top byte. */
static bool may_not_be_finite(const uint8_t *values, int64_t count, const moe4_dtype_row *dtype) {
    int64_t bytes = dtype->bits / 8;
    uint8_t mask = (uint8_t)(dtype->not_finite >> (dtype->bits - 8)), found = 0;
    if (bytes > 1)
        for (int64_t i = 1; i <= count; i++)
            found |= (values[i * bytes - 1] & mask) == mask;
    else
#pragma omp simd reduction(| : found)
        for (int64_t i = 0; i < count; i++)
            found |= (values[i] & mask) == mask;
    return found;
}

moe4_status moe4_refuse_value(const moe4_bank *bank, moe4_stored_part part, int64_t row,
                              int64_t column) {
    if (part == MOE4_STORED_FOLDED)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "the weight at [%" PRId64 ", %" PRId64 "] cannot be held in E4M3: its "
                         "block's scale is over 2^%d times smaller than the largest of its row. "
                         "Variant w4a16 runs this layer",
                         row, column, MOE4_FOLD_ANY_CODE);
    const char *kind = part == MOE4_STORED_CODES                   ? "weight"
                       : part == MOE4_STORED_OFFSETS               ? "offset"
                       : moe4_formats[bank->format].chooses_scales ? "scale"
                                                                   : "block scale";
    return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "the %s at [%" PRId64 ", %" PRId64 "] is not finite",
                     kind, row, column);
}

typedef struct stored_array {
    moe4_stored_part part;
    moe4_dtype dtype;
    int64_t rows, row_bytes, stride;
} stored_array;

static moe4_status check_finite(const moe4_bank *bank, stored_array array, const uint8_t *values) {
    int64_t columns = array.row_bytes * 8 / moe4_dtypes[array.dtype].bits;
    for (int64_t row = 0; row < array.rows; row++, values += array.stride)
        if (may_not_be_finite(values, columns, &moe4_dtypes[array.dtype]))
            for (int64_t column = 0; column < columns; column++)
                if (!isfinite(moe4_float_at(values, array.dtype, column)))
                    return moe4_refuse_value(bank, array.part, row, column);
    return MOE4_OK;
}

static moe4_status check_expert(const moe4_bank *bank, int32_t expert) {
    MOE4_TRY(check_entries(bank, expert));
    if (bank->global_scales && !isfinite(bank->global_scales[expert]))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "the global scale is not finite (%g)",
                         (double)bank->global_scales[expert]);
    if (bank->in_gpu_memory) /* the packing kernel checks the rest */
        return MOE4_OK;
    stored_array array = {MOE4_STORED_SCALES, moe4_bank_scale_block(bank).dtype,
                          moe4_bank_scale_rows(bank), moe4_bank_scale_row_bytes(bank),
                          bank->scale_stride};
    if (bank->scales)
        MOE4_TRY(check_finite(bank, array, bank->scales[expert]));
    array.part = MOE4_STORED_OFFSETS;
    if (bank->offsets)
        MOE4_TRY(check_finite(bank, array, bank->offsets[expert]));
    array = (stored_array){MOE4_STORED_CODES, MOE4_F8_E4M3, bank->rows, bank->columns,
                           bank->weight_stride};
    return moe4_formats[bank->format].is_e4m3 ? check_finite(bank, array, bank->weights[expert])
                                              : MOE4_OK;
}

/* Only the blocks far below a row's top scale need a look at their codes, and they are rare. */
static moe4_status check_row_folds(const moe4_bank *bank, int32_t expert, int64_t row) {
    const uint8_t *codes = moe4_bank_weight_row(bank, expert, row);
    const uint8_t *scales = moe4_bank_scale_row(bank, expert, row);
    int64_t blocks = bank->columns / MOE4_MXFP4_BLOCK;
    uint8_t least = UINT8_MAX, most = 0;
#pragma omp simd reduction(min : least) reduction(max : most)
    for (int64_t block = 0; block < blocks; block++) {
        least = scales[block] < least ? scales[block] : least;
        most = scales[block] > most ? scales[block] : most;
    }
    if (most - least <= MOE4_FOLD_ANY_CODE)
        return MOE4_OK;
    uint8_t top = moe4_mxfp4_top_scale(codes, scales, bank->columns);
    for (int64_t block = 0; block < blocks; block++, codes += MOE4_MXFP4_BLOCK / 2) {
        int drop = moe4_fold_drop(top, scales[block]);
        if (drop <= MOE4_FOLD_ANY_CODE || moe4_mxfp4_block_is_zero(codes))
            continue;
        for (int k = 0; k < MOE4_MXFP4_BLOCK; k++)
            if (!moe4_code_folds_exactly(moe4_nvfp4_code(codes, k), drop))
                return moe4_refuse_value(bank, MOE4_STORED_FOLDED, row,
                                         block * MOE4_MXFP4_BLOCK + k);
    }
    return MOE4_OK;
}

static moe4_status check_expert_folds(const moe4_bank *bank, int32_t expert) {
    for (int64_t row = 0; row < bank->rows; row++)
        MOE4_TRY(check_row_folds(bank, expert, row));
    return MOE4_OK;
}

static moe4_status check_each(const moe4_bank *bank,
                              moe4_status (*check)(const moe4_bank *bank, int32_t expert)) {
    for (int32_t expert = 0; expert < bank->experts; expert++) {
        moe4_status status = check(bank, expert);
        if (status != MOE4_OK)
            return MOE4_FAIL(status, "expert %" PRId32 ": %s", expert, moe4_last_error());
    }
    return MOE4_OK;
}

moe4_status moe4_bank_check_experts(const moe4_bank *bank) {
    return check_each(bank, check_expert);
}

moe4_status moe4_bank_check_input_scales(const moe4_bank *bank, const char *variant) {
    if (!bank->input_scales)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "input_scales is NULL, but variant %s needs them",
                         variant);
    for (int32_t expert = 0; expert < bank->experts; expert++) {
        float scale = bank->input_scales[expert];
        if (isfinite(scale) && scale > 0)
            continue;
        const char *name = bank->input_scale_names ? bank->input_scale_names[expert] : NULL;
        if (name)
            moe4_set_error("tensor '%s' is missing, not positive or not finite", name);
        else
            moe4_set_error("the input scale is not positive and finite");
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "expert %" PRId32 ": %s (%g): variant %s needs calibrated experts", expert,
                         moe4_last_error(), (double)scale, variant);
    }
    return MOE4_OK;
}

moe4_status moe4_bank_check_folding(const moe4_bank *bank) {
    /* In the GPU's memory, the packing kernel checks them. */
    return bank->in_gpu_memory ? MOE4_OK : check_each(bank, check_expert_folds);
}

/* NULL if `entries` is, or if memory is short. */
static void *copy_entries(const void *entries, size_t bytes) {
    void *copy = entries ? malloc(bytes) : NULL;
    return copy ? memcpy(copy, entries, bytes) : NULL;
}

moe4_status moe4_bank_copy(const moe4_bank *bank, moe4_bank *copy) {
    size_t experts = (size_t)bank->experts;
    float *global_scales = malloc(experts * sizeof *global_scales);
    *copy = *bank;
    copy->weights = copy_entries(bank->weights, experts * sizeof(void *));
    copy->scales = copy_entries(bank->scales, experts * sizeof(void *));
    copy->biases = copy_entries(bank->biases, experts * sizeof(float *));
    copy->offsets = copy_entries(bank->offsets, experts * sizeof(void *));
    copy->input_scales = copy_entries(bank->input_scales, experts * sizeof(float));
    copy->input_scale_names = NULL;
    copy->global_scales = global_scales;
    if (!global_scales || !copy->weights || !copy->scales != !bank->scales ||
        !copy->biases != !bank->biases || !copy->offsets != !bank->offsets ||
        !copy->input_scales != !bank->input_scales)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for a bank of %zu experts", experts);
    for (size_t expert = 0; expert < experts; expert++)
        global_scales[expert] = bank->global_scales ? bank->global_scales[expert] : 1.0f;
    return MOE4_OK;
}

void moe4_bank_release(moe4_bank *copy) {
    free((void *)copy->weights);
    free((void *)copy->scales);
    free((void *)copy->biases);
    free((void *)copy->offsets);
    free((void *)copy->input_scales);
    free((void *)copy->global_scales);
}
