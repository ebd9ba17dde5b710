/* Loads and launches kernels, and counts the launches so that a check can tell what never ran. */
#include "gpu/gpu.h"
#include "kernels/linear/linear.h"
#include "kernels/operators/dense.h"
#include "kernels/operators/matrix.h"
#include "kernels/router/f32_logits.h"
#include "kernels/router/route.h"

#include <inttypes.h>
#include <stdatomic.h>

/* The kernels that have a portable twin. */
#define TWINNED(X)                                                                                 \
    X(moe4_top_k_kernel)                                                                           \
    X(moe4_router_norm_kernel)                                                                     \
    X(moe4_f32_logits_16_kernel)                                                                   \
    X(moe4_f32_logits_64_kernel)                                                                   \
    X(moe4_lanes2_kernel)                                                                          \
    X(moe4_lanes16_kernel)                                                                         \
    X(moe4_pack_kernel)                                                                            \
    X(moe4_prepare_kernel)                                                                         \
    X(moe4_histogram_kernel)                                                                       \
    X(moe4_bucket_kernel)                                                                          \
    X(moe4_combine_kernel)                                                                         \
    X(moe4_nvfp4_dequantize_kernel)                                                                \
    X(moe4_nvfp4_retile_kernel)                                                                    \
    X(moe4_nvfp4_quantize_kernel)                                                                  \
    X(moe4_nvfp4_gated_quantize_kernel)                                                            \
    X(moe4_nvfp4_norm_quantize_kernel)                                                             \
    X(moe4_inverse_rms_kernel)                                                                     \
    X(moe4_gated_activation_kernel)                                                                \
    X(moe4_affine_pack_kernel)                                                                     \
    X(moe4_affine_dequantize_kernel)                                                               \
    X(moe4_affine_pair_kernel)                                                                     \
    X(moe4_step_mma_kernel)                                                                        \
    X(moe4_read_kernel)                                                                            \
    X(moe4_bucket_lists_kernel)                                                                    \
    X(moe4_scatter_kernel)                                                                         \
    X(moe4_reduce_kernel)                                                                          \
    X(moe4_invert_kernel)                                                                          \
    X(moe4_gemm_f32_kernel)                                                                        \
    X(moe4_gemm_mma_bf16_kernel)                                                                   \
    X(moe4_gemm_mma_f16_kernel)

#define DECLARE_TWIN(kernel) extern const moe4_kernel kernel##_portable;
#define ENUMERATOR(kernel) kernel##_index,
#define ADDRESS(kernel) &(kernel),
#define ADDRESS_OF_TWIN(kernel) &kernel##_portable,
#define ADDRESSES_OF_GEMMS(codec, name, decoder, packer)                                           \
    &moe4_##name##_kernels[MOE4_STREAM_FIRST], &moe4_##name##_kernels[MOE4_STREAM_SECOND],         \
        &moe4_##name##_kernels[MOE4_PREFILL],
#define ADDRESSES_OF_DECODE_GEMMS(codec, name, decoder, packer)                                    \
    &moe4_##name##_kernels[MOE4_DECODE_8], &moe4_##name##_kernels[MOE4_DECODE_32],                 \
        &moe4_##name##_kernels[MOE4_TOKEN_DOWN],
#define ADDRESSES_OF_PORTABLE_GEMMS(codec, name, decoder, packer)                                  \
    &moe4_portable_gemms[MOE4_CODEC_##codec][MOE4_PORTABLE_8],                                     \
        &moe4_portable_gemms[MOE4_CODEC_##codec][MOE4_PORTABLE_32],
#define GEMMS_OF_CODEC(codec, name, decoder, packer) moe4_##name##_kernels,

TWINNED(DECLARE_TWIN)
enum { TWINNED(ENUMERATOR) TWINS };

/* Hopper's kernels and then the portable ones. Both parts begin with the twinned, in one order. */
/* clang-format off */
static const moe4_kernel *const kernels[] = {
    TWINNED(ADDRESS) &moe4_linear_kernels[0], &moe4_linear_kernels[1], &moe4_linear_kernels[2],
    &moe4_linear_kernels[3], &moe4_step_wgmma_kernel, &moe4_gemm_wgmma_bf16_kernel,
    &moe4_gemm_wgmma_f16_kernel, &moe4_step_e4m3_kernel, &moe4_quantize_e4m3_kernel,
    MOE4_CODECS(ADDRESSES_OF_GEMMS) MOE4_BF16_CODECS(ADDRESSES_OF_DECODE_GEMMS)
    TWINNED(ADDRESS_OF_TWIN) MOE4_BF16_CODECS(ADDRESSES_OF_PORTABLE_GEMMS)};
/* clang-format on */

enum {
    KERNELS = sizeof kernels / sizeof kernels[0],
    FIRST_PORTABLE = KERNELS - TWINS - MOE4_BF16_CODEC_COUNT * MOE4_PORTABLE_KINDS
};

_Static_assert(MOE4_GEMM_KINDS == 6 && MOE4_PORTABLE_KINDS == 2 && MOE4_LINEAR_KERNELS == 4,
               "list each kind of GEMM above");

static atomic_uint_least64_t launches[KERNELS];

const moe4_kernel *moe4_gemm_kernel_of(moe4_codec codec, moe4_gemm_kind kind) {
    static const moe4_kernel *const of_codec[] = {MOE4_CODECS(GEMMS_OF_CODEC)};
    return &of_codec[codec][kind];
}

moe4_status moe4_check_has_fp8_kernels(const moe4_device *gpu, const char *kind, const char *name) {
    if (!moe4_is_portable(gpu))
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                     "%s %s needs Hopper's FP8 kernels, but %s runs the portable ones", kind, name,
                     gpu->name);
}

/* The kernel's index, or on a portable device its twin's. KERNELS if it is not listed. */
static int index_on(const moe4_device *gpu, const moe4_kernel *kernel) {
    int index = 0;
    while (index < KERNELS && kernels[index] != kernel)
        index++;
    return index < TWINS && moe4_is_portable(gpu) ? FIRST_PORTABLE + index : index;
}

int moe4_kernel_count(void) {
    return KERNELS;
}

const char *moe4_kernel_name(int kernel) {
    return kernels[kernel]->name;
}

bool moe4_kernel_is_portable(int kernel) {
    return kernel >= FIRST_PORTABLE;
}

uint64_t moe4_kernel_launches(int kernel) {
    return atomic_load_explicit(&launches[kernel], memory_order_relaxed);
}

static bool streams_through_l1(int index) {
    bool is_twin = index >= FIRST_PORTABLE && index < FIRST_PORTABLE + TWINS;
    const moe4_kernel *kernel = kernels[is_twin ? index - FIRST_PORTABLE : index];
    return kernel == &moe4_read_kernel || kernel == &moe4_pack_kernel ||
           kernel == &moe4_nvfp4_quantize_kernel || kernel == &moe4_nvfp4_dequantize_kernel;
}

/* Under PDL, two kernels can share an SM only if they have the same shared-memory carveout. */
static cudaError_t load_kernel(int index) {
    const moe4_kernel *kernel = kernels[index];
    cudaError_t error = cudaFuncSetAttribute(
        kernel->function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel->smem_bytes);
    if (error != cudaSuccess || streams_through_l1(index))
        return error;
    return cudaFuncSetAttribute(kernel->function, cudaFuncAttributePreferredSharedMemoryCarveout,
                                cudaSharedmemCarveoutMaxShared);
}

moe4_status moe4_load_kernels(const moe4_device *gpu) {
    bool portable = moe4_is_portable(gpu);
    for (int index = portable ? FIRST_PORTABLE : 0; index < (portable ? KERNELS : FIRST_PORTABLE);
         index++) {
        cudaError_t error = load_kernel(index);
        moe4_status status = moe4_cuda_status(error, moe4_kernel_name(index));
        if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction)
            return MOE4_FAIL(MOE4_ERROR_NO_GPU,
                             "no usable GPU: this build has no kernels for %s; build with "
                             "CUDA_ARCHS=%d",
                             gpu->name, moe4_as_gpu(gpu)->architecture);
        MOE4_TRY(status);
    }
    return MOE4_OK;
}

moe4_status moe4_launch(const moe4_device *gpu, const moe4_kernel *kernel, int64_t ctas,
                        void *params, void *stream) {
    return moe4_launch_grid(gpu, kernel, (moe4_grid){ctas, 0}, params, stream);
}

moe4_status moe4_launch_grid(const moe4_device *gpu, const moe4_kernel *kernel, moe4_grid grid,
                             void *params, void *stream) {
    int index = index_on(gpu, kernel);
    if (index == KERNELS)
        return MOE4_FAIL(MOE4_ERROR_GPU, "GPU: %s is not in the list of kernels", kernel->name);
    kernel = kernels[index];
    if (grid.ctas > INT32_MAX)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "tokens: the call needs %" PRId64 " blocks of %s, more than a grid holds",
                         grid.ctas, kernel->name);
    cudaLaunchAttribute attributes[] = {
        {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
         .val.programmaticStreamSerializationAllowed = 1},
        {.id = cudaLaunchAttributeClusterDimension,
         .val.clusterDim = {(unsigned)grid.cluster_ctas, 1, 1}},
    };
    cudaLaunchConfig_t config = {
        .gridDim = {(unsigned)grid.ctas, 1, 1},
        .blockDim = {(unsigned)kernel->threads, 1, 1},
        .dynamicSmemBytes = (size_t)kernel->smem_bytes,
        .stream = stream,
        .attrs = attributes,
        .numAttrs = moe4_is_portable(gpu) ? 0
                    : grid.cluster_ctas   ? 2
                                          : 1,
    };
    MOE4_TRY(
        moe4_cuda_status(cudaLaunchKernelExC(&config, kernel->function, &params), kernel->name));
    atomic_fetch_add_explicit(&launches[index], 1, memory_order_relaxed);
    return MOE4_OK;
}

moe4_status moe4_launch_threads(const moe4_device *gpu, const moe4_kernel *kernel, int64_t threads,
                                void *params, void *stream) {
    int64_t ctas = moe4_divide_up(threads, kernel->threads);
    return ctas ? moe4_launch(gpu, kernel, ctas, params, stream) : MOE4_OK;
}
