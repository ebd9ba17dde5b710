/* The experts that the benchmark's tokens choose. */
#ifndef MOE4_BENCH_ROUTES_H
#define MOE4_BENCH_ROUTES_H

#include "golden/spec.h"

typedef enum moe4_bench_routes {
    MOE4_BENCH_UNIFORM,
    MOE4_BENCH_SKEWED,
    MOE4_BENCH_ROUTES_COUNT
} moe4_bench_routes;

extern const char *const moe4_bench_routes_names[MOE4_BENCH_ROUTES_COUNT];

/* Sets the bit of each kind in a list with commas. */
moe4_status moe4_choose_routes(const char *names, uint64_t *kinds);

/* Each token takes top_k distinct experts of the model. `key` seeds the draws, but not which
 * experts are popular. */
void moe4_draw_bench_routes(const moe4_case_spec *spec, moe4_bench_routes kind, uint64_t key,
                            int64_t tokens, int32_t *ids, float *weights);

/* The mean over calls, of what the layer holds. */
typedef struct moe4_load {
    double experts, routes;
} moe4_load;

moe4_load moe4_mean_load(const moe4_case_spec *spec, const int32_t *ids, int64_t calls,
                         int64_t tokens);

#endif
