/* Checking, copying and addressing banks. */
#ifndef MOE4_CORE_BANK_H
#define MOE4_CORE_BANK_H

#include "common/numeric/floats.h"
#include "common/tables/dtypes.h"
#include "common/tables/variants.h"

/* Reads the caller's struct, checks its format and sizes, and fills in its strides. The arrays are
 * still the caller's, and nothing that they hold has been looked at. Fields that the format does
 * not use become zero. */
moe4_status moe4_bank_read(const moe4_bank *callers, moe4_bank *bank);

/* Reads a bank of one matrix in the same way. It may have any number of rows. */
moe4_status moe4_bank_read_matrix(const moe4_bank *callers, bool is_router, moe4_bank *bank);

/* Checks the entries of a bank that has been read, and every scale, offset and E4M3 code. */
moe4_status moe4_bank_check_experts(const moe4_bank *bank);

/* Checks that each expert has an input scale, which `variant` needs. */
moe4_status moe4_bank_check_input_scales(const moe4_bank *bank, const char *variant);

/* Checks that every code of an MXFP4 bank folds into E4M3. Its entries have been checked. */
moe4_status moe4_bank_check_folding(const moe4_bank *bank);

/* Names the value that is not finite, or does not fold, by its place in its own array. */
moe4_status moe4_refuse_value(const moe4_bank *bank, moe4_stored_part part, int64_t row,
                              int64_t column);

/* Gives `copy` arrays of its own, global_scales among them. Release it even after a failure. */
moe4_status moe4_bank_copy(const moe4_bank *bank, moe4_bank *copy);
void moe4_bank_release(moe4_bank *copy);

static inline moe4_scale_block moe4_bank_scale_block(const moe4_bank *bank) {
    const moe4_format_row *format = &moe4_formats[bank->format];
    if (!format->chooses_scales)
        return format->scales;
    int whole_row = bank->scales ? MOE4_MAX_WIDTH : 0;
    return (moe4_scale_block){bank->group_size ? bank->group_size : whole_row, bank->scale_dtype};
}

static inline int moe4_bank_log2_group_rows(const moe4_bank *bank) {
    return bank->group_rows ? __builtin_ctz((unsigned)bank->group_rows) : 0;
}

/* The rows of a matrix's scales, and also of its offsets. */
static inline int64_t moe4_bank_scale_rows(const moe4_bank *bank) {
    return ((bank->rows - 1) >> moe4_bank_log2_group_rows(bank)) + 1;
}

/* The columns that share a scale; 0: the bank has none. */
static inline int moe4_bank_scale_columns(const moe4_bank *bank) {
    return moe4_bank_scale_block(bank).columns;
}

static inline int64_t moe4_bank_weight_row_bytes(const moe4_bank *bank) {
    return bank->columns * moe4_formats[bank->format].weight_bits / 8;
}

/* The bytes of a row's scales, and also of its offsets. */
static inline int64_t moe4_bank_scale_row_bytes(const moe4_bank *bank) {
    moe4_scale_block block = moe4_bank_scale_block(bank);
    int64_t groups = block.columns ? (bank->columns - 1) / block.columns + 1 : 0;
    return groups * moe4_dtypes[block.dtype].bits / 8;
}

static inline const uint8_t *moe4_bank_weight_row(const moe4_bank *bank, int32_t expert,
                                                  int64_t row) {
    return (const uint8_t *)bank->weights[expert] + row * bank->weight_stride;
}

static inline const uint8_t *moe4_bank_scale_row(const moe4_bank *bank, int32_t expert,
                                                 int64_t row) {
    return (const uint8_t *)bank->scales[expert] +
           (row >> moe4_bank_log2_group_rows(bank)) * bank->scale_stride;
}

static inline const uint8_t *moe4_bank_offset_row(const moe4_bank *bank, int32_t expert,
                                                  int64_t row) {
    return (const uint8_t *)bank->offsets[expert] + row * bank->scale_stride;
}

/* The run of weights from `column`, which is a multiple of MOE4_RUN_COLUMNS. */
static inline moe4_stored_run moe4_bank_run(const moe4_bank *bank, int32_t expert, int64_t row,
                                            int64_t column) {
    const moe4_format_row *format = &moe4_formats[bank->format];
    moe4_scale_block block = moe4_bank_scale_block(bank);
    moe4_stored_run run = {
        format, moe4_bank_weight_row(bank, expert, row) + column * format->weight_bits / 8,
        block.dtype, 1, 0};
    if (!block.columns)
        return run;
    int64_t group = column >> __builtin_ctz((unsigned)block.columns);
    run.scale = moe4_float_at(moe4_bank_scale_row(bank, expert, row), block.dtype, group);
    if (format->is_affine)
        run.offset = moe4_float_at(moe4_bank_offset_row(bank, expert, row), block.dtype, group);
    return run;
}

#endif
