#include "common/core/bank.h"

#include "common/core/check.h"
#include "common/core/layer.h"
#include "common/core/sized.h"
#include "common/numeric/e4m3.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* So that no row's offset overflows. */
#define LARGEST_STRIDE (INT64_MAX / MOE4_MAX_WIDTH)

static moe4_status resolve_stride(const char *name, int64_t row_bytes, int64_t *stride) {
    if (*stride == 0)
        *stride = row_bytes;
    return moe4_check_range(name, *stride, row_bytes, LARGEST_STRIDE);
}

moe4_status moe4_bank_read(const moe4_bank *callers, moe4_bank *bank) {
    MOE4_TRY(MOE4_READ_SIZED(moe4_bank, biases, callers, bank));
    MOE4_TRY(moe4_check_range("format", bank->format, 0, MOE4_FORMAT_COUNT - 1));
    MOE4_TRY(moe4_check_range("experts", bank->experts, 1, MOE4_MAX_EXPERTS));
    MOE4_TRY(moe4_check_width("rows", bank->rows));
    MOE4_TRY(moe4_check_width("columns", bank->columns));

    const moe4_format_row *format = &moe4_formats[bank->format];
    MOE4_TRY(moe4_check_pointer("weights", bank->weights));
    MOE4_TRY(resolve_stride("weight_stride", bank->columns * format->weight_bits / 8,
                            &bank->weight_stride));
    if (!format->scale_columns) {
        bank->scales = NULL;
        bank->scale_stride = 0;
        return MOE4_OK;
    }
    MOE4_TRY(moe4_check_pointer("scales", bank->scales));
    return resolve_stride("scale_stride", bank->columns / format->scale_columns,
                          &bank->scale_stride);
}

static moe4_status check_entries(const moe4_bank *bank, int32_t expert) {
    MOE4_TRY(moe4_check_pointer("its entry of weights", bank->weights[expert]));
    if (bank->scales)
        MOE4_TRY(moe4_check_pointer("its entry of scales", bank->scales[expert]));
    if (!bank->biases)
        return MOE4_OK;
    MOE4_TRY(moe4_check_pointer("its entry of biases", bank->biases[expert]));
    return moe4_check_alignment("its entry of biases", bank->biases[expert], sizeof(float));
}

static moe4_status check_global_scale(const moe4_bank *bank, int32_t expert) {
    float scale = bank->global_scales[expert];
    if (!isfinite(scale))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "the global scale is not finite (%g)", (double)scale);
    if (!isfinite(moe4_bank_alpha(bank, expert)))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "the global scale %g is too large: alpha, %g times it, overflows f32",
                         (double)scale, (double)moe4_formats[bank->format].alpha_factor);
    return MOE4_OK;
}

static moe4_status check_block_scales(const moe4_bank *bank, int32_t expert) {
    size_t blocks = (size_t)(bank->columns / moe4_formats[bank->format].scale_columns);
    for (int64_t row = 0; row < bank->rows; row++) {
        const uint8_t *scales = moe4_bank_scale_row(bank, expert, row);
        const uint8_t *found = memchr(scales, MOE4_E4M3_NAN, blocks);
        if (!found)
            found = memchr(scales, MOE4_E4M3_NAN | MOE4_E4M3_SIGN, blocks);
        if (found)
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                             "the block scale at [%" PRId64 ", %td] is not finite (NaN, 0x%02x)",
                             row, found - scales, *found);
    }
    return MOE4_OK;
}

static moe4_status check_expert(const moe4_bank *bank, int32_t expert) {
    MOE4_TRY(check_entries(bank, expert));
    if (bank->global_scales)
        MOE4_TRY(check_global_scale(bank, expert));
    return bank->scales ? check_block_scales(bank, expert) : MOE4_OK;
}

moe4_status moe4_bank_check_experts(const moe4_bank *bank) {
    for (int32_t expert = 0; expert < bank->experts; expert++) {
        moe4_status status = check_expert(bank, expert);
        if (status != MOE4_OK)
            return MOE4_FAIL(status, "expert %" PRId32 ": %s", expert, moe4_last_error());
    }
    return MOE4_OK;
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
    copy->global_scales = global_scales;
    if (!global_scales || !copy->weights || !copy->scales != !bank->scales ||
        !copy->biases != !bank->biases)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for a bank of %zu experts", experts);
    for (size_t expert = 0; expert < experts; expert++)
        global_scales[expert] = bank->global_scales ? bank->global_scales[expert] : 1.0f;
    return MOE4_OK;
}

void moe4_bank_release(moe4_bank *copy) {
    free((void *)copy->weights);
    free((void *)copy->scales);
    free((void *)copy->biases);
    free((void *)copy->global_scales);
}
