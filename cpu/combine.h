/* y = bf16(sum), where sum starts at +0 and takes sum = fmaf(weight, d, sum) in slot order, and
 * then once more for a shared expert. */
#ifndef MOE4_CPU_COMBINE_H
#define MOE4_CPU_COMBINE_H

#include "common/core/shared_term.h"

#include <stdbool.h>
#include <stddef.h>

typedef struct moe4_combination {
    const void *d;        /* bf16 or f32 [tokens, top_k, hidden] */
    const int32_t *ids;   /* NULL: no route is skipped */
    const float *weights; /* NULL: all are 1 */
    moe4_shared_term shared;
    uint16_t *y;
    int64_t tokens, top_k, hidden;
    int32_t first_expert, experts;
    bool d_is_f32;
} moe4_combination;

/* The same term for the tokens from `token` on. */
static inline moe4_shared_term moe4_shared_term_from(moe4_shared_term term, int64_t token,
                                                     int64_t hidden) {
    term.d = term.d ? term.d + token * hidden : NULL;
    term.logits = term.logits ? term.logits + token : NULL;
    term.weights = term.weights ? term.weights + token * term.stride : NULL;
    term.ids = term.ids ? term.ids + token * term.stride : NULL;
    return term;
}

/* Of the term's first token. */
float moe4_shared_weight(moe4_shared_term shared);

void moe4_combine_ref(const moe4_combination *combination, int threads);

#endif
