/* Policy: which kernels run a call of a layer, and where its workspace's parts lie. */
#ifndef MOE4_GPU_PLAN_H
#define MOE4_GPU_PLAN_H

#include "common/internal.h"
#include "kernels/kernels.h"

typedef struct moe4_plan {
    moe4_schedule schedule; /* never auto */
    bool bucketed;
    const moe4_kernel *kernels[MOE4_PRODUCT_COUNT];
    int32_t chunk_routes, chunk_granule; /* what both kernels take */
    bool weights_read_once;
} moe4_plan;

moe4_plan moe4_plan_call(const moe4_call *call);

/* Offsets from the first multiple of MOE4_WORKSPACE_ALIGNMENT in the workspace. */
typedef struct moe4_workspace_layout {
    size_t h, d, order, chunks, counters, histograms;
    size_t bytes; /* with room to align */
} moe4_workspace_layout;

enum { MOE4_WORKSPACE_ALIGNMENT = 128 };

moe4_workspace_layout moe4_lay_out_workspace(const int64_t *dims);

/* The most chunks that any ids can give. */
int32_t moe4_max_chunks(const int64_t *dims, int32_t chunk_routes);

int32_t moe4_bucket_blocks(const int64_t *dims);

#endif
