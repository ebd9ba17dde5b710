/* What the benchmark times: calls of a seeded layer in a CUDA graph. The calls differ in their
 * tokens and routes and take turns among copies of the weights, so that L2 serves none of them. */
#ifndef MOE4_BENCH_WORKLOAD_H
#define MOE4_BENCH_WORKLOAD_H

#include "golden/runner.h"
#include "tools/bench/timing.h"

enum { MOE4_BENCH_COPIES = 4, MOE4_BENCH_CHECKED_TOKENS = 64 };

/* These two start zeroed, and may be closed after a failure. */
typedef struct moe4_bench_layers {
    moe4_device *gpu;
    moe4_case_spec spec;
    moe4_case weights;
    moe4_runner oracle;
    moe4_layer *copies[MOE4_BENCH_COPIES];
} moe4_bench_layers;

typedef struct moe4_workload {
    const moe4_bench_layers *layers;
    int64_t tokens; /* of each call */
    int64_t calls;
    double touched_bytes; /* of the experts that a call uses, as a checkpoint stores them */
    void *tensors[MOE4_MAX_OPERANDS]; /* on the GPU: all the calls' tokens, one after another */
    size_t token_bytes[MOE4_MAX_OPERANDS];
    void *workspace;
    size_t workspace_bytes;
    int64_t checked[MOE4_BENCH_CHECKED_TOKENS], checked_count;
    moe4_result expected; /* the oracle's, for those tokens */
} moe4_workload;

moe4_status moe4_bench_layers_open(moe4_bench_layers *layers, moe4_device *gpu,
                                   const moe4_case_spec *spec);
void moe4_bench_layers_close(moe4_bench_layers *layers);

/* One expert's weights and scales, as a checkpoint stores them. */
size_t moe4_stored_expert_bytes(const moe4_bench_layers *layers);

/* The relative L2 error of y against float64, on a few tokens. It is the oracle's, whose bits are
 * the GPU's and do not depend on the batch. */
moe4_status moe4_bench_error(moe4_bench_layers *layers, double *error);

moe4_status moe4_workload_open(moe4_workload *work, moe4_bench_layers *layers, int64_t tokens);
moe4_status moe4_workload_time(const moe4_workload *work, moe4_schedule schedule,
                               moe4_timing *timing);
void moe4_workload_close(moe4_workload *work);

#endif
