/* Faults in which one token or expert takes another's place. y itself shows which. */
#ifndef MOE4_JUDGE_MIXUPS_H
#define MOE4_JUDGE_MIXUPS_H

#include "judge/assess.h"
#include "judge/faults.h"

/* If the tokens that are off hold one another's outputs, sets `y` to the candidate with those put
 * back, and names the fault. Else `fault` is left alone. */
moe4_status moe4_find_swapped_tokens(const moe4_subject *subject, const moe4_assessment *symptoms,
                                     moe4_pool *pool, const double **y, moe4_fault *fault);

/* Looks for the expert whose weights, in these projections, give what a token holds in
 * place of one of its routes. Lists the faults that would explain that, and sets how many. */
moe4_status moe4_list_mixed_experts(const moe4_subject *subject, const moe4_assessment *symptoms,
                                    moe4_place place, moe4_pool *pool,
                                    moe4_fault faults[MOE4_MOST_FAULTS], int *count);

#endif
