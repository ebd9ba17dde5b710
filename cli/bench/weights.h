/* The weights that the benchmark times: generated ones, and their way to the GPU. */
#ifndef MOE4_CLI_BENCH_WEIGHTS_H
#define MOE4_CLI_BENCH_WEIGHTS_H

#include "golden/cases/case.h"

/* What a generated block has beside its routed experts. */
typedef struct moe4_bench_block {
    moe4_block_spec parts;
    bool has_shared_format; /* or else the shared expert has the routed ones' */
    moe4_format shared_format;
    int64_t shared_intermediate; /* 0: the routed experts' */
} moe4_bench_block;

/* It starts zeroed, stays in its place, and may be freed after a failure. */
typedef struct moe4_bench_weights {
    moe4_layer_desc desc;
    moe4_case routed, shared;
    moe4_router router;
} moe4_bench_weights;

/* The layer that is the shared expert beside the experts of `routed`. */
moe4_case_spec moe4_shared_spec(const moe4_case_spec *routed, const moe4_bench_block *block);

/* Without a `block`, the routed experts alone. */
moe4_status moe4_bench_weights_generate(moe4_bench_weights *weights, const moe4_case_spec *spec,
                                        const moe4_bench_block *block);
void moe4_bench_weights_free(moe4_bench_weights *weights);

/* A layer whose routed experts lie in a device's memory as they are stored. A GPU packs each copy
 * from there, far faster than the host can. It starts zeroed, stays in its place, and may be freed
 * after a failure. */
typedef struct moe4_staged_weights {
    moe4_device *device;
    moe4_layer_desc desc;
    moe4_bank banks[MOE4_PROJECTION_COUNT];
    void *memory[MOE4_PROJECTION_COUNT][3]; /* weights, scales and offsets */
    moe4_arena entries;
} moe4_staged_weights;

moe4_status moe4_stage_weights(moe4_staged_weights *staged, moe4_device *device,
                               const moe4_layer_desc *desc);
void moe4_staged_weights_free(moe4_staged_weights *staged);

#endif
