/* Which arithmetic the candidate's kernel has. */
#ifndef MOE4_JUDGE_KERNEL_H
#define MOE4_JUDGE_KERNEL_H

#include "judge/assess.h"

/* The assessment with an arithmetic that passes, or else with the one that fits best. `error` is
 * that with no activation quantized. The subject is left with the routes that go with it. */
moe4_status moe4_assess_kernel(moe4_subject *subject, const moe4_change *change, moe4_pool *pool,
                               moe4_assessment *assessment, double *error);

/* The same without a fault, where the latent projections and the shared expert may have eight bits
 * of their own. The subject is left with those too. */
moe4_status moe4_assess_block(moe4_subject *subject, moe4_pool *pool, moe4_assessment *assessment,
                              double *error);

/* The same for one arithmetic. */
moe4_status moe4_assess_as(moe4_subject *subject, const moe4_change *change,
                           moe4_arithmetic arithmetic, moe4_pool *pool,
                           moe4_assessment *assessment);

/* The noise of eight bits is known well, so a correct kernel has nearly all that it is allowed. */
static inline bool moe4_is_noisy(const moe4_assessment *assessment) {
    return !(assessment->misfit <=
             (moe4_bits_of(&assessment->arithmetic) == 8 || assessment->dense ? 1.1 : 0.6));
}

/* Whether the candidate has the assessment's arithmetic, whatever else is wrong with it. A small
 * misfit alone does not say so, since an h that saturates may look like a factor. */
static inline bool moe4_shows_arithmetic(const moe4_assessment *assessment) {
    return assessment->passes ||
           (!moe4_is_noisy(assessment) && 2 * assessment->tokens_off < assessment->tokens_judged);
}

enum { MOE4_MOST_SAMPLES = 4 };

/* As many as are worth running many ways, the worst first. Returns how many. */
int64_t moe4_pick_worst_tokens(const moe4_subject *subject, const moe4_assessment *assessment,
                               int64_t tokens[MOE4_MOST_SAMPLES + 1]);

#endif
