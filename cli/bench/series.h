/* The results of one contender on one shape, for each token count, and how they are shown. */
#ifndef MOE4_CLI_BENCH_SERIES_H
#define MOE4_CLI_BENCH_SERIES_H

#include "cli/bench/layers.h"

#include <math.h>

/* A figure that was not measured, or a ratio that has nothing to compare, is 0. */
typedef struct moe4_bench_result {
    int64_t tokens;
    double microseconds[MOE4_TIMED_CALL_COUNT];
    size_t compared, differing; /* in all those calls */
    moe4_load load;
    double read_us, multiply_us;
    double terabytes_a_second, teraflops;
    size_t workspace_bytes;
    double over_silu;
    double over_uniform; /* its ratio to the floor, over that on uniform routes */
    double over_larger[MOE4_TIMED_CALL_COUNT]; /* its time over the least of a larger batch */
} moe4_bench_result;

typedef struct moe4_series {
    const moe4_layer_bench *bench;
    const moe4_shape *shape;
    const moe4_contender *contender;
    moe4_text name; /* "nvfp4/w4a16", "affine4,g64/w4a16" */
    moe4_bench_weights generated;
    moe4_timed_layer timed;
    double error; /* 0: not measured */
    moe4_bench_result results[MOE4_BENCH_ROUTES_COUNT][MOE4_MAX_LIST];
} moe4_series;

static inline bool moe4_bench_has_one_layer(const moe4_layer_bench *bench) {
    return bench->contender_count == 1;
}

static inline double moe4_floor_us(const moe4_bench_result *r) {
    return fmax(r->read_us, r->multiply_us);
}

static inline double moe4_over_floor(const moe4_bench_result *r, moe4_timed_call call) {
    return moe4_floor_us(r) > 0 ? r->microseconds[call] / moe4_floor_us(r) : 0;
}

/* Sets over_larger and, unless `uniform` is NULL, over_uniform. */
void moe4_compare_results(moe4_bench_result *results, const moe4_bench_result *uniform, int count);

/* The worst of each of those ratios, and every batch in which one is over 1.1. */
void moe4_print_comparisons(const moe4_bench_result *results, int count, FILE *table);

void moe4_print_bench_shape(const moe4_layer_bench *bench, const moe4_shape *shape);

/* Adds the results on the timed layer's routes to the report and the table. */
void moe4_show_series(const moe4_series *s);

#endif
