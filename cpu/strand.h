/* What one of Marlin's warps chains: some of a row's columns, with the weights as vLLM repacks
 * them. */
#ifndef MOE4_CPU_STRAND_H
#define MOE4_CPU_STRAND_H

#include "common/numeric/bf16.h"
#include "common/tables/formats.h"

enum { MOE4_STRAND_RUN = 2 * MOE4_RUN_COLUMNS };

/* An FP4 block whose scale is under `least_scale` becomes zeros, and integers' scales are rounded
 * to bf16. */
typedef struct moe4_repacking {
    float least_scale;
    int drop; /* operands are then divided by 2^drop, and stay normal; 0, or from 33 to 126 */
} moe4_repacking;

/* Runs of MOE4_STRAND_RUN columns, which begin at `first` and then every `stride` columns. */
typedef struct moe4_strand {
    int64_t first, stride, end;
    moe4_repacking repacking;
} moe4_strand;

static inline moe4_strand moe4_strand_or_all(const moe4_strand *strand, int64_t columns) {
    return strand ? *strand : (moe4_strand){.stride = MOE4_STRAND_RUN, .end = columns};
}

/* The first of the 16 columns that follow those from `column`. */
static inline int64_t moe4_next_in_strand(const moe4_strand *strand, int64_t column) {
    column += MOE4_RUN_COLUMNS;
    return column % MOE4_STRAND_RUN ? column : column - MOE4_STRAND_RUN + strand->stride;
}

/* The zero point is 8. */
static inline void moe4_round_integer_scale(float *scale, float *offset) {
    *scale = moe4_bf16_to_f32(moe4_f32_to_bf16(*scale));
    *offset = -8 * *scale;
}

/* All but the drop. */
static inline void moe4_repack_run(const moe4_repacking *repacking, moe4_stored_run *run) {
    if (run->format->is_affine)
        moe4_round_integer_scale(&run->scale, &run->offset);
    else if (run->scale < repacking->least_scale)
        run->scale = 0;
}

static inline uint16_t moe4_drop_operand(uint16_t operand, int drop) {
    return (uint16_t)(operand & MOE4_BF16_MAGNITUDE ? operand - (drop << 7) : operand);
}

#endif
