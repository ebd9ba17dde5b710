/* A bank's weights as the numbers that they stand for, with the global scale and with no rounding
 * to an operand. The bank has been through moe4_bank_read, or has its strides filled in. */
#ifndef MOE4_CPU_WEIGHTS_H
#define MOE4_CPU_WEIGHTS_H

#include "common/moe4.h"

/* `count` weights of a row from `column`, both multiples of 16. */
void moe4_bank_dequantize(const moe4_bank *bank, int32_t expert, int64_t row, int64_t column,
                          int64_t count, double *weights);

static inline void moe4_bank_dequantize_row(const moe4_bank *bank, int32_t expert, int64_t row,
                                            double *weights) {
    moe4_bank_dequantize(bank, expert, row, 0, bank->columns, weights);
}

#endif
