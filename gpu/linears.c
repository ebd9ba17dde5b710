/* A block's dense bf16 matrices on Hopper. The router, the shared expert's gate and the first GEMM
 * of a bf16 shared expert all read x, so one launch runs them. */
#include "gpu/gpu.h"
#include "gpu/plan.h"
#include "kernels/formats/packing.h"
#include "kernels/linear/linear.h"

enum {
    LARGEST_WAVES = 2,       /* of the largest CTAs, beyond which a shared expert takes prefill */
    MOST_CLUSTER_TOKENS = 16 /* with more clusters, a kernel for top-k is quicker */
};

typedef struct linear_launch {
    const moe4_call *first; /* gives the tokens, the schedule and the stream */
    moe4_linear_params params;
    int gemms;
} linear_launch;

static const moe4_gpu_weights *weights_of(const moe4_call *call) {
    return call->layer->packed;
}

static int64_t ctas_of(const moe4_kernel *kernel, int64_t tokens, int64_t rows) {
    return moe4_divide_up(tokens, kernel->chunk_routes) * moe4_divide_up(rows, kernel->cta_rows);
}

static bool is_bf16_linear(const moe4_call *call) {
    return call->op == MOE4_OP_LINEAR_F32 && !moe4_is_portable(call->layer->device) &&
           call->layer->banks[MOE4_DOWN].format == MOE4_FORMAT_BF16;
}

static bool is_small_bf16_mlp(const moe4_call *call) {
    if (call->op != MOE4_OP_MLP || moe4_is_portable(call->layer->device))
        return false;
    const moe4_gpu_weights *weights = weights_of(call);
    const moe4_packed *up = &weights->gemms[MOE4_UP];
    return weights->first == MOE4_UP && up->codec == MOE4_CODEC_BF16 &&
           weights->gemms[MOE4_DOWN].codec == MOE4_CODEC_BF16 &&
           ctas_of(&moe4_linear_kernels[MOE4_LINEAR_KERNELS - 1], call->dims[MOE4_DIM_TOKENS],
                   up->rows) <= (int64_t)LARGEST_WAVES * moe4_as_gpu(call->layer->device)->sm_count;
}

/* The smallest whose CTAs all run at once, but none larger than the tokens fill. Two of the first
 * share an SM at little cost, since each has a single chain. */
static const moe4_kernel *choose_kernel(const linear_launch *launch) {
    const moe4_kernel *kernel = moe4_linear_kernels, *largest = kernel + MOE4_LINEAR_KERNELS - 1;
    int64_t sm_count = moe4_as_gpu(launch->first->layer->device)->sm_count;
    if (launch->first->schedule != MOE4_SCHEDULE_AUTO)
        return launch->first->schedule == MOE4_SCHEDULE_PREFILL ? largest : kernel;
    for (; kernel < largest && launch->params.tokens > kernel->chunk_routes; kernel++) {
        int64_t ctas = 0;
        for (int i = 0; i < launch->gemms; i++)
            ctas += ctas_of(kernel, launch->params.tokens, launch->params.gemms[i].packed.rows);
        if (ctas <= (kernel == moe4_linear_kernels ? 3 * sm_count / 2 : sm_count))
            break;
    }
    return kernel;
}

int moe4_find_router_cluster_ctas(void) {
    const moe4_kernel *kernel = moe4_linear_kernels;
    cudaLaunchConfig_t config = {
        .gridDim = {MOE4_LINEAR_ROUTED_EXPERTS / MOE4_TILE_ROWS, 1, 1},
        .blockDim = {(unsigned)kernel->threads, 1, 1},
        .dynamicSmemBytes = (size_t)kernel->smem_bytes,
    };
    int ctas = 0;
    if (cudaFuncSetAttribute(kernel->function, cudaFuncAttributeNonPortableClusterSizeAllowed, 1) !=
            cudaSuccess ||
        cudaOccupancyMaxPotentialClusterSize(&ctas, kernel->function, &config) != cudaSuccess)
        (void)cudaGetLastError(); /* top-k is then a kernel of its own */
    return ctas;
}

/* The size of the clusters that route, or 0 if they cannot. A CTA cannot send to another in a
 * cluster of one, so a lone tile gets a second CTA, of padding. A green context's SMs may lie too
 * far apart for any cluster. */
static int32_t routing_cluster(const linear_launch *launch, const moe4_kernel *kernel) {
    const moe4_gpu *gpu = moe4_as_gpu(launch->first->layer->device);
    int32_t rows = launch->params.gemms[0].packed.rows;
    int32_t ctas = rows <= MOE4_TILE_ROWS ? 2 : (int32_t)moe4_divide_up(rows, MOE4_TILE_ROWS);
    CUgreenCtx green = NULL;
    bool can = kernel == moe4_linear_kernels && rows <= MOE4_LINEAR_ROUTED_EXPERTS &&
               ctas <= gpu->router_cluster_ctas && launch->params.tokens <= MOST_CLUSTER_TOKENS &&
               gpu->contexts.get_green_context(launch->first->stream, &green) == CUDA_SUCCESS &&
               !green;
    return can ? ctas : 0;
}

/* `top_k`, which may be NULL, is on the first GEMM's logits. */
static moe4_status launch_gemms(moe4_device *device, linear_launch *launch,
                                const moe4_call *top_k) {
    moe4_linear_params *params = &launch->params;
    params->tokens = (int32_t)launch->first->dims[MOE4_DIM_TOKENS];
    const moe4_kernel *kernel = choose_kernel(launch);
    int32_t cluster = top_k ? routing_cluster(launch, kernel) : 0;
    for (int i = 0; i < MOE4_LINEAR_GEMMS; i++) {
        params->chunk_ctas +=
            cluster && i == 0 ? cluster : (int32_t)ctas_of(kernel, 1, params->gemms[i].packed.rows);
        params->ends[i] = params->chunk_ctas;
    }
    if (cluster) {
        params->routing = moe4_routing_of(top_k);
        params->chunk_ctas = (int32_t)moe4_divide_up(params->chunk_ctas, cluster) * cluster;
    }
    moe4_grid grid = {moe4_divide_up(params->tokens, kernel->chunk_routes) * params->chunk_ctas,
                      cluster};
    MOE4_TRY(moe4_launch_grid(device, kernel, grid, params, launch->first->stream));
    return top_k && !cluster ? moe4_gpu_top_k(device, top_k) : MOE4_OK;
}

static void add_linear(linear_launch *launch, const moe4_call *call) {
    launch->params.gemms[launch->gemms++] = (moe4_gemm){
        .packed = weights_of(call)->gemms[MOE4_DOWN],
        .in = call->tensors[MOE4_LAYER_X],
        .epilogue = MOE4_EPILOGUE_F32,
        .out_f32 = call->tensors[MOE4_LAYER_Y],
    };
}

/* Adds the GEMM that makes h, and gives the launch of down. */
static linear_launch add_mlp(linear_launch *launch, const moe4_call *call) {
    const moe4_packed *gemms = weights_of(call)->gemms;
    uint16_t *h = (uint16_t *)(moe4_aligned_workspace(call) + moe4_lay_out_workspace(call).h);
    launch->params.gemms[launch->gemms++] = (moe4_gemm){
        .packed = gemms[MOE4_UP],
        .in = call->tensors[MOE4_LAYER_X],
        .epilogue = call->layer->has_gate ? MOE4_EPILOGUE_GATED : MOE4_EPILOGUE_ACTIVATED,
        .gating = call->layer->gating,
        .out = h,
    };
    moe4_gemm down = {.packed = gemms[MOE4_DOWN], .in = h, .out = call->tensors[MOE4_LAYER_D]};
    return (linear_launch){.first = call, .params.gemms = {down}, .gemms = 1};
}

moe4_status moe4_gpu_run_together(moe4_device *device, const moe4_call *steps, int count,
                                  int *taken) {
    linear_launch launch = {.first = steps}, down = {0};
    const moe4_call *top_k = NULL;
    for (*taken = 0; *taken < count && !down.gemms; ++*taken) {
        const moe4_call *step = &steps[*taken];
        if (step->op == MOE4_OP_TOP_K && *taken == 1)
            top_k = step;
        else if (is_bf16_linear(step))
            add_linear(&launch, step);
        else if (is_small_bf16_mlp(step))
            down = add_mlp(&launch, step);
        else
            break;
    }
    if (launch.gemms)
        MOE4_TRY(launch_gemms(device, &launch, top_k));
    return down.gemms ? launch_gemms(device, &down, NULL) : MOE4_OK;
}

moe4_status moe4_gpu_linear_f32(moe4_device *device, const moe4_call *call) {
    int taken = 0;
    if (is_bf16_linear(call))
        return moe4_gpu_run_together(device, call, 1, &taken);
    if (call->layer->variant == &moe4_f32_router_variant)
        return moe4_launch_f32_logits(call);
    return moe4_gpu_layer(device, call);
}
