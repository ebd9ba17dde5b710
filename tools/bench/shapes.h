/* The layers that the benchmark knows: those that have goldens, and larger ones that have none. */
#ifndef MOE4_BENCH_SHAPES_H
#define MOE4_BENCH_SHAPES_H

#include "golden/spec.h"

enum { MOE4_MAX_BENCH_SHAPES = 8 };

typedef struct moe4_shape_list {
    int count;
    moe4_shape shapes[MOE4_MAX_BENCH_SHAPES];
} moe4_shape_list;

/* `names` is a list with commas, or "all", which is every model's. */
moe4_status moe4_choose_shapes(const char *names, moe4_shape_list *chosen);

/* What a token chooses from. A layer that holds a part of them holds the last ones. */
static inline int32_t moe4_model_experts(const moe4_case_spec *spec) {
    return spec->first_expert + spec->experts;
}

#endif
