/* One expert on some rows, with the variances of a correct kernel's errors. */
#ifndef MOE4_JUDGE_EXPERT_H
#define MOE4_JUDGE_EXPERT_H

#include "judge/quantizer.h"

/* Where it is not NULL, an emulated visit keeps its h here. Each array has a value a column. */
typedef struct moe4_kept_h {
    moe4_noisy exact;
    double *quantized, *units;
} moe4_kept_h;

enum { MOE4_KEPT_ARRAYS = 4 };

static inline moe4_kept_h moe4_kept_h_at(double *kept, int64_t columns) {
    return (moe4_kept_h){{kept, kept + columns}, kept + 2 * columns, kept + 3 * columns};
}

typedef struct moe4_visit {
    moe4_expert_view view;
    const moe4_arithmetic *arithmetic;
    bool rounds_x;    /* to bf16, before it is quantized */
    bool has_loose_x; /* it comes from a projection in eight bits, so its codes are not sure */
    bool emulates_h;  /* as in the change, which the shared expert's view lacks */
    int64_t query;
    moe4_noisy x;
    double input_weight, output_weight;
    double route_weight;    /* for an arithmetic that weighs h */
    double weight_variance; /* of that, relative */
    bool is_free;           /* see the change's free_routes */
    int attempt, side;      /* as in the query */
    uint32_t flips;         /* see moe4_quantize_exact */
    moe4_noisy part;        /* it and the rest are the results */
    moe4_route_noise *noise;
    double
        column_weight; /* of a column of down in the part: the output weight over any norm's rms */
    double *kept;      /* see moe4_kept_h; may be NULL */
    moe4_quantizer of_h;
    int ties; /* of x */
} moe4_visit;

/* The visits, from 1, have the same view. False if memory runs out. */
bool moe4_visit_expert(moe4_visit *visits, int64_t count);

#endif
