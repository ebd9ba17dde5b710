/* One expert on some rows, with the variances of a correct kernel's errors. */
#ifndef MOE4_JUDGE_EXPERT_H
#define MOE4_JUDGE_EXPERT_H

#include "cpu/judge/model.h"

typedef struct moe4_visit {
    moe4_arithmetic arithmetic;
    moe4_noisy x;
    double input_weight, output_weight;
    moe4_noisy part; /* these two are the results */
    moe4_route_noise *noise;
} moe4_visit;

/* False if memory runs out. */
bool moe4_visit_expert(moe4_expert_view view, const moe4_visit *visits, int64_t count);

#endif
