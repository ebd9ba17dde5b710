/* Checking, copying and addressing banks. */
#ifndef MOE4_CORE_BANK_H
#define MOE4_CORE_BANK_H

#include "common/moe4.h"

/* Reads the caller's struct, checks its format and sizes, and fills in its strides. The arrays are
 * still the caller's, and nothing that they hold has been looked at. */
moe4_status moe4_bank_read(const moe4_bank *callers, moe4_bank *bank);

/* Checks the entries of a bank that has been read, and every scale. */
moe4_status moe4_bank_check_experts(const moe4_bank *bank);

/* Gives `copy` arrays of its own, global_scales among them. Release it even after a failure. */
moe4_status moe4_bank_copy(const moe4_bank *bank, moe4_bank *copy);
void moe4_bank_release(moe4_bank *copy);

static inline const uint8_t *moe4_bank_weight_row(const moe4_bank *bank, int32_t expert,
                                                  int64_t row) {
    return (const uint8_t *)bank->weights[expert] + row * bank->weight_stride;
}

static inline const uint8_t *moe4_bank_scale_row(const moe4_bank *bank, int32_t expert,
                                                 int64_t row) {
    return (const uint8_t *)bank->scales[expert] + row * bank->scale_stride;
}

#endif
