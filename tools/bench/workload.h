/* What the benchmark times: calls of a seeded layer in a CUDA graph. The calls differ in their
 * tokens and routes and take turns among copies of the weights, so that L2 serves none of them. */
#ifndef MOE4_BENCH_WORKLOAD_H
#define MOE4_BENCH_WORKLOAD_H

#include "tools/bench/subject.h"
#include "tools/bench/timing.h"

/* It starts zeroed, and may be closed after a failure. */
typedef struct moe4_workload {
    const moe4_subject *subject;
    int64_t tokens; /* of each call */
    int64_t calls;
    moe4_load load;
    uint16_t *x, *y; /* on the GPU, like the next three: all the calls' tokens, one after another */
    int32_t *ids;
    float *weights;
    void *workspace;
    size_t workspace_bytes;
    int64_t witness_places[MOE4_BENCH_WITNESSES];
    bool burst; /* how it is timed */
} moe4_workload;

/* With a router, the routes are those that it chooses. */
moe4_status moe4_workload_open(moe4_workload *work, const moe4_subject *subject, int64_t tokens);

/* The layer on its given routes, or else the block that routes for itself. */
moe4_status moe4_workload_time(const moe4_workload *work, moe4_schedule schedule, bool whole_block,
                               moe4_timing *timing);
void moe4_workload_close(moe4_workload *work);

#endif
