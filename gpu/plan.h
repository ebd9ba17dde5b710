/* Policy: which kernels run a call of a layer, and where its workspace's parts lie. */
#ifndef MOE4_GPU_PLAN_H
#define MOE4_GPU_PLAN_H

#include "common/internal.h"
#include "kernels/kernels.h"

typedef struct moe4_launch_plan {
    const moe4_kernel *kernels[MOE4_PROJECTION_COUNT]; /* NULL for what the layer lacks */
    bool prefill, streams;                             /* of the GEMMs on tensor cores */
    bool bucketed;
    int32_t chunk_routes, chunk_granule;       /* that suit all of those GEMMs */
    bool weights_read_once, most_experts_used; /* guesses, which only the speed depends on */
    int32_t combined_tiles; /* if down's kernel runs the combine too, each CTA's tiles; else 0 */
} moe4_launch_plan;

/* Fails, naming the rules, if no kernel computes the recipe. */
moe4_status moe4_check_gpu_computes(const moe4_recipe *recipe);

/* A recipe with one promoted sum has no other kind. */
static inline bool moe4_promotes(const moe4_layer *layer) {
    return moe4_layer_recipe(layer, MOE4_DOWN)->sum == MOE4_SUM_PROMOTED;
}

static inline bool moe4_takes_tensor_cores(const moe4_layer *layer, moe4_projection projection) {
    return moe4_promotes(layer) || moe4_layer_recipe(layer, projection)->sum == MOE4_SUM_CHAIN;
}

/* Whether x in E4M3 has a row for each route, or else for each token. */
static inline bool moe4_quantizes_x_by_route(const moe4_layer *layer) {
    return layer->weights_scale_input || moe4_layer_uses_input_scales(layer, MOE4_UP);
}

/* Fails if no schedule takes a call so large. */
moe4_status moe4_check_call_size(const moe4_call *call);

moe4_launch_plan moe4_plan_call(const moe4_call *call);

/* Whether one launch runs both GEMMs, where down reads what up writes. */
bool moe4_fuses_up_and_down(const moe4_layer *layer, const moe4_launch_plan *plan);

/* Whether a call can run `shared` as one more route of each token. */
bool moe4_gpu_runs_as_route(const moe4_layer *layer, const moe4_layer *shared);

/* Counts the call's shared expert, if it has one, among its experts and its top-k. The functions
 * here take calls in that form. */
moe4_call moe4_with_shared_route(const moe4_call *call);

/* The bytes that a route needs between kernels. */
typedef struct moe4_scratch {
    size_t g;                      /* only where gate and up are separate GEMMs */
    size_t h;                      /* it holds u before h, and quantized h after */
    size_t d;                      /* it holds x, weighted or quantized, before d */
    size_t x_segments, h_segments; /* of a row in E4M3, for promoted sums */
    bool x_by_route;               /* or else x has a row for each token */
} moe4_scratch;

/* The layer must be on the GPU. */
moe4_scratch moe4_scratch_of(const moe4_layer *layer);

/* Offsets from the first multiple of MOE4_WORKSPACE_ALIGNMENT in the workspace. */
typedef struct moe4_workspace_layout {
    size_t g, h, d, order, chunks, counters, histograms;
    size_t x_codes, x_scales, h_codes, h_scales;
    size_t bytes; /* with room to align */
} moe4_workspace_layout;

enum { MOE4_WORKSPACE_ALIGNMENT = 128 };

static inline uint8_t *moe4_aligned_workspace(const moe4_call *call) {
    return (uint8_t *)call->workspace + -(uintptr_t)call->workspace % MOE4_WORKSPACE_ALIGNMENT;
}

moe4_workspace_layout moe4_lay_out_scratch(const int64_t *dims, moe4_scratch scratch);
moe4_workspace_layout moe4_lay_out_workspace(const moe4_call *call);

/* The most chunks that any ids can give. */
int32_t moe4_max_chunks(const int64_t *dims, int32_t chunk_routes);

int32_t moe4_bucket_ctas(const int64_t *dims);

#endif
