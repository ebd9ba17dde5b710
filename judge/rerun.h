/* The oracle on some of a candidate's tokens, under any recipe. */
#ifndef MOE4_JUDGE_RERUN_H
#define MOE4_JUDGE_RERUN_H

#include "judge/model.h"

/* Consecutive tokens. */
typedef struct moe4_span {
    int64_t first, count;
    int64_t cut; /* the further ones that the kernel had in that call, and x lacks */
} moe4_span;

typedef struct moe4_rerun {
    const moe4_subject *subject;
    const uint16_t *x, *router_x; /* [T, W] */
    moe4_span *calls;
    int64_t call_count;
} moe4_rerun;

/* Checks the arguments' call_tokens. The arrays live in `pool`. */
moe4_status moe4_rerun_open(const moe4_subject *subject, moe4_pool *pool, moe4_rerun *rerun);

/* Runs the tokens as one call, and writes their rows of `y`, which is [T, W]. */
moe4_status moe4_rerun_span(const moe4_rerun *rerun, const moe4_layer *layer, moe4_span span,
                            uint16_t *y);

/* All the tokens, in the kernel's own calls where that matters. Where atomics decide the bits, `y`
 * is the possible result that is nearest to the candidate. */
moe4_status moe4_rerun_all(const moe4_rerun *rerun, const moe4_layer *layer, uint16_t *y);

/* Whether atomics decide some of the variant's bits. */
bool moe4_has_atomics(const moe4_variant *variant);

/* Whether all the tokens of a call decide one scale. */
bool moe4_scales_by_call(const moe4_variant *variant);

/* Whether y is made by the routed experts and their combine alone. */
bool moe4_is_routed_only(const moe4_layer *layer);

#endif
