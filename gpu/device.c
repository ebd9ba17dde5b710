/* The GPU device: opening it, and its memory. */
#include "common/core/block.h"
#include "gpu/gpu.h"
#include "gpu/plan.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HOPPER = 90 };

static moe4_status gpu_alloc(moe4_device *device, size_t bytes, void **memory) {
    CUcontext previous = NULL;
    MOE4_TRY(moe4_gpu_enter(device, &previous));
    moe4_status status = moe4_cuda_status(cudaMalloc(memory, bytes), "cudaMalloc");
    if (status != MOE4_OK)
        moe4_set_error("%s (%zu bytes)", moe4_last_error(), bytes);
    return moe4_gpu_leave(device, previous, status);
}

static void gpu_free(moe4_device *device, void *memory) {
    CUcontext previous = NULL;
    if (moe4_gpu_enter(device, &previous) != MOE4_OK)
        return;
    (void)cudaFree(memory);
    (void)moe4_gpu_leave(device, previous, MOE4_OK);
}

static moe4_status finish(cudaError_t error, cudaStream_t stream, const char *action) {
    return moe4_cuda_status(error == cudaSuccess ? cudaStreamSynchronize(stream) : error, action);
}

static moe4_status copy(moe4_device *device, void *to, const void *from, size_t bytes,
                        enum cudaMemcpyKind kind, const char *action) {
    CUcontext previous = NULL;
    MOE4_TRY(moe4_gpu_enter(device, &previous));
    cudaStream_t stream = moe4_copy_stream(device);
    cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, stream);
    return moe4_gpu_leave(device, previous, finish(error, stream, action));
}

static moe4_status gpu_upload(moe4_device *device, void *to, const void *from, size_t bytes) {
    return copy(device, to, from, bytes, cudaMemcpyHostToDevice, "uploading");
}

static moe4_status gpu_download(moe4_device *device, void *to, const void *from, size_t bytes) {
    return copy(device, to, from, bytes, cudaMemcpyDeviceToHost, "downloading");
}

static moe4_status gpu_copy(moe4_device *device, void *to, const void *from, size_t bytes) {
    return copy(device, to, from, bytes, cudaMemcpyDeviceToDevice, "copying");
}

static moe4_status gpu_fill(moe4_device *device, void *to, uint8_t byte, size_t bytes) {
    CUcontext previous = NULL;
    MOE4_TRY(moe4_gpu_enter(device, &previous));
    cudaStream_t stream = moe4_copy_stream(device);
    cudaError_t error = cudaMemsetAsync(to, byte, bytes, stream);
    return moe4_gpu_leave(device, previous, finish(error, stream, "filling memory"));
}

static moe4_status gpu_synchronize(moe4_device *device, void *stream) {
    CUcontext previous = NULL;
    MOE4_TRY(moe4_gpu_enter(device, &previous));
    return moe4_gpu_leave(
        device, previous,
        moe4_cuda_status(cudaStreamSynchronize(stream), "waiting for the stream"));
}

static moe4_status run_as_current(moe4_operator_fn *run, moe4_device *device,
                                  const moe4_call *call) {
    CUcontext previous = NULL;
    MOE4_TRY(moe4_gpu_enter(device, &previous));
    return moe4_gpu_leave(device, previous, run(device, call));
}

static size_t gpu_workspace_size(const moe4_call *call) {
    moe4_call widened = moe4_with_shared_route(call);
    return call->layer ? moe4_lay_out_workspace(&widened).bytes : 0;
}

static void gpu_close(moe4_device *device) {
    free(device);
}

static const moe4_device_table gpu_table = {
    .operators = {[MOE4_OP_FORWARD] = moe4_gpu_layer,
                  [MOE4_OP_EXPERTS] = moe4_gpu_layer,
                  [MOE4_OP_LINEAR] = moe4_gpu_layer,
                  [MOE4_OP_LINEAR_F32] = moe4_gpu_linear_f32,
                  [MOE4_OP_MLP] = moe4_gpu_layer,
                  [MOE4_OP_COMBINE] = moe4_gpu_combine,
                  [MOE4_OP_TOP_K] = moe4_gpu_top_k,
                  [MOE4_OP_ROUTER_NORM] = moe4_gpu_router_norm,
                  [MOE4_OP_ROUTE] = moe4_block_run,
                  [MOE4_OP_BLOCK] = moe4_block_run,
                  [MOE4_OP_BLOCK_WITH_ROUTES] = moe4_block_run,
                  [MOE4_OP_PREPARE_BUCKETS] = moe4_gpu_prepare_buckets,
                  [MOE4_OP_PERMUTE] = moe4_gpu_permute,
                  [MOE4_OP_WEIGHTED_REDUCE] = moe4_gpu_weighted_reduce,
                  [MOE4_OP_BUCKETED_REDUCE] = moe4_gpu_weighted_reduce,
                  [MOE4_OP_UNPERMUTE] = moe4_gpu_unpermute,
                  [MOE4_OP_GROUPED_GEMM] = moe4_gpu_grouped_gemm,
                  [MOE4_OP_NVFP4_DEQUANTIZE] = moe4_gpu_nvfp4_dequantize,
                  [MOE4_OP_NVFP4_PREPARE_WEIGHT] = moe4_gpu_nvfp4_weight,
                  [MOE4_OP_NVFP4_RESTORE_WEIGHT] = moe4_gpu_nvfp4_weight,
                  [MOE4_OP_NVFP4_QUANTIZE] = moe4_gpu_nvfp4_quantize,
                  [MOE4_OP_NVFP4_GATED_QUANTIZE] = moe4_gpu_nvfp4_quantize,
                  [MOE4_OP_NVFP4_NORM_QUANTIZE] = moe4_gpu_nvfp4_quantize,
                  [MOE4_OP_GATED_ACTIVATION] = moe4_gpu_gated_activation,
                  [MOE4_OP_AFFINE_PACK] = moe4_gpu_affine_pack,
                  [MOE4_OP_AFFINE_UNPACK] = moe4_gpu_affine_pack,
                  [MOE4_OP_AFFINE_DEQUANTIZE] = moe4_gpu_affine_dequantize,
                  [MOE4_OP_AFFINE_PAIR] = moe4_gpu_affine_pair,
                  [MOE4_OP_STEP_BF16] = moe4_gpu_step,
                  [MOE4_OP_STEP_F16] = moe4_gpu_step,
                  [MOE4_OP_STEP_E4M3] = moe4_gpu_step},
    .run_as_current = run_as_current,
    .own_workspace_sizes = {[MOE4_OP_ROUTE] = moe4_block_workspace,
                            [MOE4_OP_BLOCK] = moe4_block_workspace,
                            [MOE4_OP_BLOCK_WITH_ROUTES] = moe4_block_workspace,
                            [MOE4_OP_PREPARE_BUCKETS] = moe4_gpu_permute_workspace,
                            [MOE4_OP_PERMUTE] = moe4_gpu_permute_workspace,
                            [MOE4_OP_UNPERMUTE] = moe4_gpu_permute_workspace},
    .workspace_size = gpu_workspace_size,
    .run_together = moe4_gpu_run_together,
    .runs_as_route = moe4_gpu_runs_as_route,
    .measure_layer = moe4_gpu_measure_layer,
    .prepare_layer = moe4_gpu_prepare_layer,
    .release_layer = moe4_gpu_release_layer,
    .alloc = gpu_alloc,
    .free = gpu_free,
    .upload = gpu_upload,
    .download = gpu_download,
    .copy = gpu_copy,
    .fill = gpu_fill,
    .synchronize = gpu_synchronize,
    .close = gpu_close,
};

static moe4_status find_gpu(int32_t index, struct cudaDeviceProp *properties) {
    int driver = 0, count = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        return MOE4_FAIL(MOE4_ERROR_NO_GPU, "no usable GPU: no NVIDIA driver is installed");
    /* A runtime needs a driver of its major release, and context.c the functions of 12.5. */
    int least = CUDART_VERSION < 13000 ? 12050 : CUDART_VERSION / 1000 * 1000;
    if (driver < least)
        return MOE4_FAIL(
            MOE4_ERROR_NO_GPU,
            "no usable GPU: the driver is for CUDA %d.%d, and this build of moe4 needs "
            "one for CUDA %d.%d or later",
            driver / 1000, driver % 1000 / 10, least / 1000, least % 1000 / 10);
    cudaError_t error = cudaGetDeviceCount(&count);
    if (error == cudaSuccess && index >= count)
        return MOE4_FAIL(MOE4_ERROR_NO_GPU, "no usable GPU: index is %d, and CUDA sees %d devices",
                         index, count);
    if (error == cudaSuccess)
        error = cudaGetDeviceProperties(properties, index);
    if (error != cudaSuccess)
        return MOE4_FAIL(MOE4_ERROR_NO_GPU, "no usable GPU: %s", cudaGetErrorString(error));
    if (properties->major < 8)
        return MOE4_FAIL(MOE4_ERROR_NO_GPU,
                         "no usable GPU: %s is sm_%d%d, and moe4 needs sm_80 or later",
                         properties->name, properties->major, properties->minor);
    return MOE4_OK;
}

static moe4_gpu describe_gpu(const struct cudaDeviceProp *properties, bool portable) {
    int architecture = 10 * properties->major + properties->minor;
    moe4_gpu gpu = {
        .device = {.table = &gpu_table,
                   .is_gpu = true,
                   .profile = architecture < HOPPER    ? MOE4_PROFILE_SM80
                              : architecture == HOPPER ? MOE4_PROFILE_SM90
                                                       : MOE4_PROFILE_SM100,
                   .alignment = 16},
        .architecture = architecture,
        .portable = portable || architecture != HOPPER,
        .sm_count = properties->multiProcessorCount,
        .l2_bytes = (size_t)properties->l2CacheSize,
    };
    (void)snprintf(gpu.device.name, sizeof gpu.device.name, "%.200s%s", properties->name,
                   portable && architecture == HOPPER ? " (portable kernels)" : "");
    (void)snprintf(gpu.device.toolkit, sizeof gpu.device.toolkit, "CUDA %d.%d",
                   CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    return gpu;
}

/* Only Hopper's profile is known from running there. Any other GPU is asked for its own. */
static moe4_status start(moe4_gpu *opened) {
    moe4_device *gpu = &opened->device;
    CUcontext previous = NULL;
    MOE4_TRY(moe4_gpu_enter(gpu, &previous));
    moe4_status status = moe4_load_kernels(gpu);
    if (status == MOE4_OK && !opened->portable)
        opened->router_cluster_ctas = moe4_find_router_cluster_ctas();
    MOE4_TRY(moe4_gpu_leave(gpu, previous, status));
    if (!moe4_is_portable(gpu))
        return MOE4_OK;
    moe4_probe probe;
    MOE4_TRY(moe4_probe_profile(gpu, &probe));
    gpu->profile = probe.nearest;
    return MOE4_OK;
}

static moe4_status open_gpu(int32_t index, bool portable, moe4_device **device) {
    if (!device)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "device is NULL");
    *device = NULL;
    if (index < 0)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "index is %d, below 0", index);
    struct cudaDeviceProp properties;
    MOE4_TRY(find_gpu(index, &properties));
    moe4_gpu opened = describe_gpu(&properties, portable);
    MOE4_TRY(moe4_find_contexts(index, &opened.contexts));
    MOE4_TRY(start(&opened));

    moe4_gpu *gpu = malloc(sizeof *gpu);
    if (!gpu)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of host memory for the device");
    *gpu = opened;
    *device = &gpu->device;
    return MOE4_OK;
}

moe4_status moe4_gpu_open(int32_t index, moe4_device **device) {
    const char *portable = getenv("MOE4_PORTABLE");
    return open_gpu(index, portable && portable[0] && strcmp(portable, "0") != 0, device);
}

moe4_status moe4_gpu_open_portable(int32_t index, moe4_device **device) {
    return open_gpu(index, true, device);
}
