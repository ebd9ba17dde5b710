/* The GPU device: opening it, and its memory. */
#include "common/block/block.h"
#include "gpu/gpu.h"
#include "gpu/matrix.h"
#include "gpu/plan.h"

#include <stdio.h>
#include <stdlib.h>

moe4_status moe4_cuda_status(cudaError_t error, const char *action) {
    if (error == cudaSuccess)
        return MOE4_OK;
    (void)cudaGetLastError(); /* so that it is not blamed on the next call */
    return MOE4_FAIL(error == cudaErrorMemoryAllocation ? MOE4_ERROR_MEMORY : MOE4_ERROR_GPU,
                     "GPU: %s: %s", action, cudaGetErrorString(error));
}

moe4_status moe4_gpu_enter(const moe4_device *device, int *previous) {
    if (!device || !device->is_gpu)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "device: a GPU is needed");
    int index = moe4_as_gpu(device)->index;
    MOE4_TRY(moe4_cuda_status(cudaGetDevice(previous), "finding the current device"));
    return *previous == index ? MOE4_OK
                              : moe4_cuda_status(cudaSetDevice(index), "selecting the device");
}

static moe4_status gpu_alloc(moe4_device *device, size_t bytes, void **memory) {
    int previous = 0;
    MOE4_TRY(moe4_gpu_enter(device, &previous));
    moe4_status status = moe4_cuda_status(cudaMalloc(memory, bytes), "cudaMalloc");
    if (status != MOE4_OK)
        moe4_set_error("%s (%zu bytes)", moe4_last_error(), bytes);
    return moe4_gpu_leave(device, previous, status);
}

static void gpu_free(moe4_device *device, void *memory) {
    int previous = 0;
    if (moe4_gpu_enter(device, &previous) != MOE4_OK)
        return;
    (void)cudaFree(memory);
    (void)moe4_gpu_leave(device, previous, MOE4_OK);
}

/* Copies and fills go on the thread's own stream: they follow the default stream's work, but
 * threads do not wait for each other. */
static moe4_status finish(cudaError_t error, const char *action) {
    return moe4_cuda_status(
        error == cudaSuccess ? cudaStreamSynchronize(cudaStreamPerThread) : error, action);
}

static moe4_status copy(moe4_device *device, void *to, const void *from, size_t bytes,
                        enum cudaMemcpyKind kind) {
    int previous = 0;
    MOE4_TRY(moe4_gpu_enter(device, &previous));
    cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, cudaStreamPerThread);
    return moe4_gpu_leave(
        device, previous,
        finish(error, kind == cudaMemcpyHostToDevice ? "uploading" : "downloading"));
}

static moe4_status gpu_upload(moe4_device *device, void *to, const void *from, size_t bytes) {
    return copy(device, to, from, bytes, cudaMemcpyHostToDevice);
}

static moe4_status gpu_download(moe4_device *device, void *to, const void *from, size_t bytes) {
    return copy(device, to, from, bytes, cudaMemcpyDeviceToHost);
}

static moe4_status gpu_fill(moe4_device *device, void *to, uint8_t byte, size_t bytes) {
    int previous = 0;
    MOE4_TRY(moe4_gpu_enter(device, &previous));
    cudaError_t error = cudaMemsetAsync(to, byte, bytes, cudaStreamPerThread);
    return moe4_gpu_leave(device, previous, finish(error, "filling memory"));
}

static moe4_status gpu_synchronize(moe4_device *device, void *stream) {
    int previous = 0;
    MOE4_TRY(moe4_gpu_enter(device, &previous));
    return moe4_gpu_leave(
        device, previous,
        moe4_cuda_status(cudaStreamSynchronize(stream), "waiting for the stream"));
}

static size_t gpu_workspace_size(const moe4_call *call) {
    return call->layer ? moe4_lay_out_workspace(call->dims, moe4_scratch_of(call->layer)).bytes : 0;
}

static void gpu_close(moe4_device *device) {
    free(device);
}

static const moe4_device_table gpu_table = {
    .operators =
        {
            [MOE4_OP_FORWARD] = moe4_gpu_layer,
            [MOE4_OP_EXPERTS] = moe4_gpu_layer,
            [MOE4_OP_LINEAR] = moe4_gpu_layer,
            [MOE4_OP_LINEAR_F32] = moe4_gpu_layer,
            [MOE4_OP_MLP] = moe4_gpu_layer,
            [MOE4_OP_COMBINE] = moe4_gpu_combine,
            [MOE4_OP_TOP_K] = moe4_gpu_top_k,
            [MOE4_OP_ROUTER_NORM] = moe4_gpu_router_norm,
            [MOE4_OP_ROUTE] = moe4_block_run,
            [MOE4_OP_BLOCK] = moe4_block_run,
            [MOE4_OP_BLOCK_WITH_ROUTES] = moe4_block_run,
            [MOE4_OP_PREPARE_BUCKETS] = moe4_gpu_permute,
            [MOE4_OP_PERMUTE] = moe4_gpu_permute,
            [MOE4_OP_WEIGHTED_REDUCE] = moe4_gpu_permute,
            [MOE4_OP_BUCKETED_REDUCE] = moe4_gpu_permute,
            [MOE4_OP_UNPERMUTE] = moe4_gpu_permute,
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
        },
    .own_workspace_sizes =
        {
            [MOE4_OP_ROUTE] = moe4_block_workspace,
            [MOE4_OP_BLOCK] = moe4_block_workspace,
            [MOE4_OP_BLOCK_WITH_ROUTES] = moe4_block_workspace,
            [MOE4_OP_PREPARE_BUCKETS] = moe4_gpu_permute_workspace,
            [MOE4_OP_PERMUTE] = moe4_gpu_permute_workspace,
            [MOE4_OP_UNPERMUTE] = moe4_gpu_permute_workspace,
        },
    .workspace_size = gpu_workspace_size,
    .prepare_layer = moe4_gpu_prepare_layer,
    .release_layer = moe4_gpu_release_layer,
    .alloc = gpu_alloc,
    .free = gpu_free,
    .upload = gpu_upload,
    .download = gpu_download,
    .fill = gpu_fill,
    .synchronize = gpu_synchronize,
    .close = gpu_close,
};

static moe4_status find_gpu(int32_t index, struct cudaDeviceProp *properties) {
    int driver = 0, count = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        return MOE4_FAIL(MOE4_ERROR_NO_GPU, "no usable GPU: no NVIDIA driver is installed");
    cudaError_t error = cudaGetDeviceCount(&count);
    if (error == cudaSuccess && index >= count)
        return MOE4_FAIL(MOE4_ERROR_NO_GPU, "no usable GPU: index is %d, and CUDA sees %d devices",
                         index, count);
    if (error == cudaSuccess)
        error = cudaGetDeviceProperties(properties, index);
    if (error != cudaSuccess)
        return MOE4_FAIL(MOE4_ERROR_NO_GPU, "no usable GPU: %s", cudaGetErrorString(error));
    if (properties->major != 9 || properties->minor != 0)
        return MOE4_FAIL(MOE4_ERROR_NO_GPU,
                         "no usable GPU: %s is sm_%d%d, and the kernels are built for sm_90",
                         properties->name, properties->major, properties->minor);
    return MOE4_OK;
}

moe4_status moe4_gpu_open(int32_t index, moe4_device **device) {
    if (!device)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "device is NULL");
    *device = NULL;
    if (index < 0)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "index is %d, below 0", index);
    struct cudaDeviceProp properties;
    MOE4_TRY(find_gpu(index, &properties));

    moe4_gpu opened = {
        .device = {.table = &gpu_table,
                   .is_gpu = true,
                   .profile = MOE4_PROFILE_SM90,
                   .alignment = 16},
        .index = index,
        .multiprocessors = properties.multiProcessorCount,
        .l2_bytes = (size_t)properties.l2CacheSize,
    };
    (void)snprintf(opened.device.name, sizeof opened.device.name, "%s", properties.name);
    (void)snprintf(opened.device.toolkit, sizeof opened.device.toolkit, "CUDA %d.%d",
                   CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    int previous = 0;
    MOE4_TRY(moe4_gpu_enter(&opened.device, &previous));
    MOE4_TRY(moe4_gpu_leave(&opened.device, previous, moe4_load_kernels()));

    moe4_gpu *gpu = malloc(sizeof *gpu);
    if (!gpu)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of host memory for the device");
    *gpu = opened;
    *device = &gpu->device;
    return MOE4_OK;
}
