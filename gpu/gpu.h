/* What the files of the GPU side share. */
#ifndef MOE4_GPU_GPU_H
#define MOE4_GPU_GPU_H

#include "common/internal.h"
#include "kernels/kernels.h"
#include "kernels/layer/combine.h"

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

typedef struct moe4_contexts {
    CUdevice device;
    CUcontext primary;
    PFN_cuCtxGetCurrent_v4000 get_current;
    PFN_cuCtxSetCurrent_v4000 set_current;
    PFN_cuCtxGetDevice_v2000 get_device;
    PFN_cuStreamGetGreenCtx_v12040 get_green_context;
} moe4_contexts;

typedef struct moe4_gpu {
    moe4_device device;
    moe4_contexts contexts;
    int architecture; /* 90 for sm_90 */
    bool portable;    /* it runs the portable kernels, and none of Hopper's */
    int sm_count;
    int router_cluster_ctas; /* the router's largest cluster; a MIG slice may allow few */
    size_t l2_bytes;
} moe4_gpu;

/* What a layer's `packed` points to: the weights of each GEMM from `first` to down. Up's may hold
 * gate's too. */
typedef struct moe4_gpu_weights {
    moe4_projection first;
    moe4_packed gemms[MOE4_PROJECTION_COUNT];
    float *input_scales[MOE4_PROJECTION_COUNT]; /* [experts], where the recipe uses them */
} moe4_gpu_weights;

static inline const moe4_gpu *moe4_as_gpu(const moe4_device *device) {
    return (const moe4_gpu *)device;
}

static inline bool moe4_is_portable(const moe4_device *device) {
    return device->is_gpu && moe4_as_gpu(device)->portable;
}

static inline int64_t moe4_divide_up(int64_t value, int64_t divisor) {
    return (value + divisor - 1) / divisor;
}

/* Takes `bytes` from the end of an allocation that is being laid out, and returns their offset. */
static inline size_t moe4_reserve(size_t *total, size_t bytes) {
    const size_t cache_line = 128;
    size_t start = *total;
    *total += (bytes + cache_line - 1) / cache_line * cache_line;
    return start;
}

/* context.c. The status functions fail with "GPU: `action`: CUDA's message". */
moe4_status moe4_cuda_status(cudaError_t error, const char *action);
moe4_status moe4_find_driver_function(const char *name, void **function);
moe4_status moe4_driver_status(CUresult result, const char *action);
moe4_status moe4_find_contexts(int index, moe4_contexts *contexts);

/* Between these two calls the thread has a context on the GPU, and afterwards the one that it had
 * before, or none. Leaving returns `status`. */
moe4_status moe4_gpu_enter(const moe4_device *device, CUcontext *previous);
moe4_status moe4_gpu_leave(const moe4_device *device, CUcontext previous, moe4_status status);

/* For copies, fills and packing, once the GPU is entered. The per-thread stream follows the default
 * stream's work without making threads wait for each other, but a green context has none. */
cudaStream_t moe4_copy_stream(const moe4_device *device);

/* launch.c. The GPU must be current to load or launch. */
const moe4_kernel *moe4_gemm_kernel_of(moe4_codec codec, moe4_gemm_kind kind);
/* Fails for a portable device, naming what needs them, as "recipe" and "w8a8". */
moe4_status moe4_check_has_fp8_kernels(const moe4_device *gpu, const char *kind, const char *name);
moe4_status moe4_load_kernels(const moe4_device *gpu);
/* Hopper's launches use PDL. A portable device launches the kernel's twin, if it has one. */
moe4_status moe4_launch(const moe4_device *gpu, const moe4_kernel *kernel, int64_t ctas,
                        void *params, void *stream);
/* Launches as many CTAs as hold `threads`, which may be none. */
moe4_status moe4_launch_threads(const moe4_device *gpu, const moe4_kernel *kernel, int64_t threads,
                                void *params, void *stream);

typedef struct moe4_grid {
    int64_t ctas;
    int32_t cluster_ctas; /* 0: no cluster */
} moe4_grid;

moe4_status moe4_launch_grid(const moe4_device *gpu, const moe4_kernel *kernel, moe4_grid grid,
                             void *params, void *stream);

/* The operators, which run with the GPU current. */
moe4_operator_fn moe4_gpu_layer; /* each that takes a layer, but the MoE block's and the router's */
moe4_operator_fn moe4_gpu_linear_f32, moe4_gpu_top_k, moe4_gpu_router_norm;
moe4_operator_fn moe4_gpu_combine, moe4_gpu_step, moe4_gpu_grouped_gemm;
moe4_operator_fn moe4_gpu_prepare_buckets, moe4_gpu_permute, moe4_gpu_unpermute;
moe4_operator_fn moe4_gpu_weighted_reduce; /* plain and bucketed */
moe4_operator_fn moe4_gpu_nvfp4_dequantize, moe4_gpu_gated_activation;
moe4_operator_fn moe4_gpu_nvfp4_weight;   /* preparing and restoring */
moe4_operator_fn moe4_gpu_nvfp4_quantize; /* plain, gated and normalized */
moe4_operator_fn moe4_gpu_affine_pack;    /* and unpacking */
moe4_operator_fn moe4_gpu_affine_dequantize, moe4_gpu_affine_pair;
moe4_workspace_fn moe4_gpu_permute_workspace;

/* weights.c */
moe4_status moe4_gpu_measure_layer(moe4_layer *layer);
moe4_status moe4_gpu_prepare_layer(moe4_layer *layer);
void moe4_gpu_release_layer(moe4_layer *layer);

/* linears.c */
int moe4_find_router_cluster_ctas(void); /* of the current GPU, once its kernels are loaded */
moe4_status moe4_gpu_run_together(moe4_device *device, const moe4_call *steps, int count,
                                  int *taken);

/* f32_router.c */
size_t moe4_f32_router_bytes(const moe4_layer *layer);
moe4_status moe4_upload_f32_router(const moe4_layer *layer);
moe4_status moe4_launch_f32_logits(const moe4_call *call);

/* operators.c. The call supplies the sizes and the shared term. */
moe4_combine_params moe4_combine_of(const moe4_call *call, moe4_combine_params params);
moe4_status moe4_launch_combine(const moe4_device *gpu, moe4_combine_params params, void *stream);

#endif
