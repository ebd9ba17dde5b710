#include "cpu/weights.h"

#include "common/core/bank.h"
#include "cpu/sums.h"

void moe4_decode_ref(const moe4_row_block *block, int row, int64_t column, uint16_t *operands) {
    moe4_stored_run run = moe4_bank_run(block->bank, block->expert, block->first_row + row, column);
    if (block->strand)
        moe4_repack_run(&block->strand->repacking, &run);
    run.format->to_operands(&run, operands);
}

void moe4_bank_dequantize(const moe4_bank *bank, int32_t expert, int64_t row, int64_t column,
                          int64_t count, double *weights) {
    for (int64_t k = 0; k < count; k += MOE4_RUN_COLUMNS) {
        moe4_stored_run run = moe4_bank_run(bank, expert, row, column + k);
        run.format->dequantize(&run, weights + k);
    }
    for (int64_t k = 0; bank->global_scales && k < count; k++)
        weights[k] *= (double)bank->global_scales[expert];
}
