/* Loads and launches kernels, and counts the launches so that a check can tell what never ran. */
#include "gpu/gpu.h"
#include "kernels/dense.h"
#include "kernels/matrix.h"
#include "kernels/route.h"

#include <inttypes.h>
#include <stdatomic.h>

static const moe4_kernel *const single_kernels[] = {
    &moe4_top_k_kernel,
    &moe4_router_norm_kernel,
    &moe4_lanes2_kernel,
    &moe4_lanes16_kernel,
    &moe4_prepare_kernel,
    &moe4_histogram_kernel,
    &moe4_bucket_kernel,
    &moe4_combine_kernel,
    &moe4_nvfp4_dequantize_kernel,
    &moe4_nvfp4_retile_kernel,
    &moe4_nvfp4_quantize_kernel,
    &moe4_nvfp4_gated_quantize_kernel,
    &moe4_nvfp4_norm_quantize_kernel,
    &moe4_inverse_rms_kernel,
    &moe4_gated_activation_kernel,
    &moe4_affine_pack_kernel,
    &moe4_affine_dequantize_kernel,
    &moe4_affine_pair_kernel,
    &moe4_step_mma_kernel,
    &moe4_step_wgmma_kernel,
    &moe4_read_kernel,
    &moe4_bucket_lists_kernel,
    &moe4_scatter_kernel,
    &moe4_reduce_kernel,
    &moe4_invert_kernel,
    &moe4_gemm_f32_kernel,
    &moe4_gemm_mma_bf16_kernel,
    &moe4_gemm_mma_f16_kernel,
    &moe4_gemm_wgmma_bf16_kernel,
    &moe4_gemm_wgmma_f16_kernel,
};

static const moe4_codec_kernels *const codec_kernels[MOE4_CODEC_COUNT] = {
    [MOE4_CODEC_NVFP4] = &moe4_nvfp4_kernels,
    [MOE4_CODEC_BF16] = &moe4_bf16_kernels,
    [MOE4_CODEC_MXFP4] = &moe4_mxfp4_kernels,
    [MOE4_CODEC_AFFINE4] = &moe4_affine4_kernels,
    [MOE4_CODEC_AFFINE8] = &moe4_affine8_kernels,
    [MOE4_CODEC_AFFINE4_F32] = &moe4_affine4_f32_kernels,
    [MOE4_CODEC_AFFINE8_F32] = &moe4_affine8_f32_kernels,
};

enum {
    PRODUCT_KERNELS = MOE4_CODEC_COUNT * MOE4_PRODUCT_KERNELS,
    KERNELS = PRODUCT_KERNELS + sizeof single_kernels / sizeof single_kernels[0]
};

static atomic_uint_least64_t launches[KERNELS];

const moe4_kernel *moe4_product_kernel_of(moe4_codec codec, moe4_product_kernel kind) {
    return &codec_kernels[codec]->products[kind];
}

static const moe4_kernel *kernel_at(int index) {
    if (index < PRODUCT_KERNELS)
        return &codec_kernels[index / MOE4_PRODUCT_KERNELS]->products[index % MOE4_PRODUCT_KERNELS];
    return single_kernels[index - PRODUCT_KERNELS];
}

int moe4_kernel_count(void) {
    return KERNELS;
}

const char *moe4_kernel_name(int kernel) {
    return kernel_at(kernel)->name;
}

uint64_t moe4_kernel_launches(int kernel) {
    return atomic_load_explicit(&launches[kernel], memory_order_relaxed);
}

static bool streams_through_l1(const moe4_kernel *kernel) {
    return kernel == &moe4_read_kernel || kernel == &moe4_nvfp4_quantize_kernel ||
           kernel == &moe4_nvfp4_dequantize_kernel;
}

/* Kernels can overlap on a multiprocessor only if they split L1 and shared memory alike. */
moe4_status moe4_load_kernel(const moe4_kernel *kernel) {
    cudaError_t error = cudaFuncSetAttribute(
        kernel->function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel->shared_bytes);
    if (error == cudaSuccess && !streams_through_l1(kernel))
        error =
            cudaFuncSetAttribute(kernel->function, cudaFuncAttributePreferredSharedMemoryCarveout,
                                 cudaSharedmemCarveoutMaxShared);
    return moe4_cuda_status(error, kernel->name);
}

moe4_status moe4_load_kernels(void) {
    for (int index = 0; index < KERNELS; index++)
        MOE4_TRY(moe4_load_kernel(kernel_at(index)));
    return MOE4_OK;
}

moe4_status moe4_launch(const moe4_kernel *kernel, int64_t blocks, void *params, void *stream) {
    if (blocks > INT32_MAX)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "tokens: the call needs %" PRId64 " blocks of %s, more than a grid holds",
                         blocks, kernel->name);
    cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                   .val.programmaticStreamSerializationAllowed = 1};
    cudaLaunchConfig_t config = {
        .gridDim = {(unsigned)blocks, 1, 1},
        .blockDim = {(unsigned)kernel->threads, 1, 1},
        .dynamicSmemBytes = (size_t)kernel->shared_bytes,
        .stream = stream,
        .attrs = &overlap,
        .numAttrs = 1,
    };
    MOE4_TRY(
        moe4_cuda_status(cudaLaunchKernelExC(&config, kernel->function, &params), kernel->name));
    for (int index = 0; index < KERNELS; index++)
        if (kernel_at(index) == kernel)
            atomic_fetch_add_explicit(&launches[index], 1, memory_order_relaxed);
    return MOE4_OK;
}
