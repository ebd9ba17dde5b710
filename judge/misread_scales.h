/* The block scales that a kernel finds if it mistakes their order in memory. */
#ifndef MOE4_JUDGE_MISREAD_SCALES_H
#define MOE4_JUDGE_MISREAD_SCALES_H

#include "judge/model.h"

/* The bits of a transposition's value. */
enum {
    MOE4_STORED_BY_COLUMN = 1, /* and read by row, in place of the reverse */
    MOE4_GATE_ABOVE_UP = 2     /* the scales of the two are one matrix */
};

static inline bool moe4_misreads_scales(moe4_change_kind kind) {
    return kind == MOE4_CHANGE_READ_TILED || kind == MOE4_CHANGE_READ_UNTILED ||
           kind == MOE4_CHANGE_TRANSPOSE_SCALES;
}

/* The scales in a row of them; 0 if the bank has none. */
int64_t moe4_scales_across(const moe4_bank *bank);

/* Writes `count` weights of a row under such a change, without the global scale. */
void moe4_misread_weights(moe4_expert_view view, moe4_projection projection, int64_t row,
                          int64_t column, int count, double *weights);

#endif
