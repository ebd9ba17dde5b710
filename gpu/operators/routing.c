/* The router's own operators on the GPU. */
#include "gpu/gpu.h"
#include "gpu/plan.h"
#include "kernels/router/route.h"

static const moe4_packed *packed_of(const moe4_call *linear) {
    return &((const moe4_gpu_weights *)linear->layer->packed)->gemms[MOE4_DOWN];
}

int moe4_find_router_cluster_ctas(void) {
    cudaLaunchConfig_t config = {
        .gridDim = {MOE4_LOGITS_ROUTED_EXPERTS / MOE4_TILE_ROWS, 1, 1},
        .blockDim = {(unsigned)moe4_logits_kernel.threads, 1, 1},
        .dynamicSmemBytes = (size_t)moe4_logits_kernel.smem_bytes,
    };
    int ctas = 0;
    if (cudaOccupancyMaxPotentialClusterSize(&ctas, moe4_logits_kernel.function, &config) !=
        cudaSuccess)
        (void)cudaGetLastError(); /* top-k is then a kernel of its own */
    return ctas;
}

/* A CTA cannot send to another in a cluster of one, so a lone tile gets a second CTA, of
 * padding. */
static int32_t logits_ctas(const moe4_call *linear, bool routes) {
    int32_t tiles = (int32_t)moe4_divide_up(packed_of(linear)->rows, MOE4_TILE_ROWS);
    return routes && tiles == 1 ? 2 : tiles;
}

/* With a `top_k` call, which may be NULL, the kernel chooses the experts too. */
static moe4_status launch_logits(moe4_device *device, const moe4_call *linear,
                                 const moe4_call *top_k) {
    moe4_logits_params params = {
        .gemm = {.packed = *packed_of(linear),
                 .in = linear->tensors[MOE4_LAYER_X],
                 .out_f32 = linear->tensors[MOE4_LAYER_Y]},
        .tokens = (int32_t)linear->dims[MOE4_DIM_TOKENS],
    };
    if (top_k)
        params.routing = moe4_routing_of(top_k);
    int32_t ctas = logits_ctas(linear, top_k != NULL);
    moe4_grid grid = {
        .ctas = ctas,
        .smem_bytes = (int32_t)moe4_logits_smem_bytes(params.gemm.packed.units, params.tokens),
        .cluster_ctas = top_k ? ctas : 0,
    };
    return moe4_launch_grid(device, &moe4_logits_kernel, grid, &params, linear->stream);
}

moe4_status moe4_gpu_linear_f32(moe4_device *device, const moe4_call *call) {
    const moe4_kernel *kernel = moe4_plan_router(call);
    if (kernel == &moe4_logits_kernel)
        return launch_logits(device, call, NULL);
    return kernel ? moe4_launch_f32_logits(kernel, call) : moe4_gpu_layer(device, call);
}

/* A green context's SMs may lie too far apart for any cluster. */
static bool can_run_cluster(const moe4_device *device, int32_t ctas, void *stream) {
    const moe4_gpu *gpu = moe4_as_gpu(device);
    CUgreenCtx green = NULL;
    return ctas <= gpu->router_cluster_ctas &&
           gpu->contexts.get_green_context(stream, &green) == CUDA_SUCCESS && !green;
}

moe4_status moe4_gpu_logits_and_top_k(moe4_device *device, const moe4_call *logits,
                                      const moe4_call *top_k) {
    if (moe4_plan_router(logits) == &moe4_logits_kernel &&
        packed_of(logits)->rows <= MOE4_LOGITS_ROUTED_EXPERTS &&
        can_run_cluster(device, logits_ctas(logits, true), logits->stream))
        return launch_logits(device, logits, top_k);
    MOE4_TRY(moe4_gpu_linear_f32(device, logits));
    return moe4_gpu_top_k(device, top_k);
}

moe4_status moe4_gpu_top_k(moe4_device *device, const moe4_call *call) {
    moe4_routing routing = moe4_routing_of(call);
    int64_t ctas = moe4_divide_up(routing.tokens, moe4_top_k_cta_tokens(routing.rule.experts));
    return moe4_launch(device, &moe4_top_k_kernel, ctas, &routing, call->stream);
}

moe4_status moe4_gpu_router_norm(moe4_device *device, const moe4_call *call) {
    moe4_router_norm_params params = {
        .x = call->tensors[MOE4_ROUTER_NORM_X],
        .weights = call->tensors[MOE4_ROUTER_NORM_WEIGHTS],
        .y = call->tensors[MOE4_ROUTER_NORM_Y],
        .hidden = (int32_t)call->dims[MOE4_DIM_HIDDEN],
        .epsilon = (float)call->settings[MOE4_SETTING_EPSILON],
        .scales_first = call->settings[MOE4_SETTING_SCALES_FIRST] != 0,
    };
    return moe4_launch(device, &moe4_router_norm_kernel, call->dims[MOE4_DIM_TOKENS], &params,
                       call->stream);
}
