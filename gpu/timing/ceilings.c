/* How fast this GPU can read, copy and multiply at all, for the benchmark's floor. */
#include "gpu/gpu.h"

#include "common/numeric/bf16.h"

#include <dlfcn.h>
#include <library_types.h>
#include <stdio.h>
#include <stdlib.h>

/* Fills GPU memory with bell-shaped values, since a GPU runs faster on zeros. */
static moe4_status allocate_noise(moe4_device *gpu, size_t bytes, void **memory) {
    enum { PATTERN_VALUES = (1 << 22) + 8 };
    const size_t pattern_bytes = PATTERN_VALUES * sizeof(uint16_t);
    MOE4_TRY(moe4_device_alloc(gpu, bytes, memory));
    uint16_t *pattern = malloc(pattern_bytes);
    if (!pattern)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of host memory for a benchmark's data");
    uint64_t state = 1;
    for (size_t i = 0; i < PATTERN_VALUES; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        int bell = (int)(state >> 52) + (int)(state >> 40 & 0xfff) + (int)(state >> 28 & 0xfff);
        pattern[i] = moe4_f32_to_bf16((float)(bell - 6142) / 2048);
    }
    moe4_status status =
        moe4_device_upload(gpu, *memory, pattern, bytes < pattern_bytes ? bytes : pattern_bytes);
    for (size_t at = pattern_bytes; at < bytes && status == MOE4_OK; at *= 2)
        status = gpu->table->copy(gpu, (uint8_t *)*memory + at, *memory,
                                  bytes - at < at ? bytes - at : at);
    free(pattern);
    return status;
}

/* ---- Reading ---- */

typedef struct read_job {
    const moe4_device *gpu;
    void *memory;
    size_t pieces;
    size_t regions;
    int ctas;
} read_job;

static moe4_status enqueue_reads(void *context, void *stream) {
    const read_job *job = context;
    for (size_t region = 0; region < job->regions; region++) {
        moe4_read_params params = {(uint8_t *)job->memory + region * job->pieces * 16, job->pieces,
                                   job->memory};
        MOE4_TRY(moe4_launch(job->gpu, &moe4_read_kernel, job->ctas, &params, stream));
    }
    return MOE4_OK;
}

moe4_status moe4_gpu_time_read(moe4_device *gpu, size_t bytes, double *microseconds) {
    enum { L2_MULTIPLE = 16, MIN_REGIONS = 4, MAX_REGIONS = 256, LINE_PIECES = 8 };
    if (!gpu || !gpu->is_gpu || bytes == 0)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "timing a read needs a GPU and at least one byte");
    read_job job = {.gpu = gpu,
                    .pieces = (size_t)moe4_divide_up((int64_t)bytes, 16 * (int64_t)LINE_PIECES) *
                              LINE_PIECES};
    job.regions = L2_MULTIPLE * moe4_as_gpu(gpu)->l2_bytes / bytes;
    job.regions = job.regions < MIN_REGIONS   ? MIN_REGIONS
                  : job.regions > MAX_REGIONS ? MAX_REGIONS
                                              : job.regions;
    moe4_status status = allocate_noise(gpu, job.regions * job.pieces * 16, &job.memory);
    for (int per_sm = 2; per_sm <= 8 && status == MOE4_OK; per_sm *= 2) {
        double all = 0;
        job.ctas = per_sm * moe4_as_gpu(gpu)->sm_count;
        status = moe4_graph_time(gpu, enqueue_reads, &job, false, &all);
        if (per_sm == 2 || all / (double)job.regions < *microseconds)
            *microseconds = all / (double)job.regions;
    }
    moe4_device_free(gpu, job.memory);
    return status;
}

/* ---- Copying ---- */

enum { COPY_BYTES = 512 << 20, COPY_CALLS = 4 };

static moe4_status enqueue_copies(void *memory, void *stream) {
    for (int call = 0; call < COPY_CALLS; call++)
        MOE4_TRY(moe4_cuda_status(cudaMemcpyAsync((uint8_t *)memory + COPY_BYTES, memory,
                                                  COPY_BYTES, cudaMemcpyDeviceToDevice, stream),
                                  "copying"));
    return MOE4_OK;
}

moe4_status moe4_gpu_time_copy(moe4_device *gpu, double *terabytes_a_second) {
    void *memory = NULL;
    double microseconds = 0;
    moe4_status status = allocate_noise(gpu, 2 * (size_t)COPY_BYTES, &memory);
    if (status == MOE4_OK)
        status = moe4_graph_time(gpu, enqueue_copies, memory, false, &microseconds);
    if (status == MOE4_OK)
        *terabytes_a_second = 2.0 * COPY_BYTES * COPY_CALLS / microseconds / 1e6;
    moe4_device_free(gpu, memory);
    return status;
}

/* ---- A dense GEMM. cuBLAS is loaded only here, so that nothing else depends on it. ---- */

enum { DENSE_SIZE = 8192, DENSE_CALLS = 1 };

typedef struct dense_job {
    int (*create)(void **handle);
    int (*destroy)(void *handle);
    int (*set_stream)(void *handle, void *stream);
    int (*gemm)(void *handle, int transpose_a, int transpose_b, int m, int n, int k,
                const void *alpha, const void *a, int a_type, int lda, const void *b, int b_type,
                int ldb, const void *beta, void *c, int c_type, int ldc, int compute_type,
                int algorithm);
    void *handle;
    void *matrices;
} dense_job;

static moe4_status cublas_status(int status) {
    return status == 0 ? MOE4_OK
                       : MOE4_FAIL(MOE4_ERROR_GPU, "GPU: cuBLAS failed with status %d", status);
}

static moe4_status enqueue_dense(void *context, void *stream) {
    enum { OP_N = 0, OP_T = 1, COMPUTE_32F = 68, GEMM_DEFAULT = -1 }; /* of cublas_api.h */
    const dense_job *job = context;
    const float one = 1, zero = 0;
    const size_t values = (size_t)DENSE_SIZE * DENSE_SIZE;
    uint16_t *a = job->matrices;
    MOE4_TRY(cublas_status(job->set_stream(job->handle, stream)));
    for (int call = 0; call < DENSE_CALLS; call++)
        MOE4_TRY(cublas_status(job->gemm(job->handle, OP_T, OP_N, DENSE_SIZE, DENSE_SIZE,
                                         DENSE_SIZE, &one, a, CUDA_R_16BF, DENSE_SIZE, a + values,
                                         CUDA_R_16BF, DENSE_SIZE, &zero, a + 2 * values,
                                         CUDA_R_16BF, DENSE_SIZE, COMPUTE_32F, GEMM_DEFAULT)));
    return MOE4_OK;
}

/* The library stays loaded: it registers kernels with CUDA, which unloading would pull away. */
static moe4_status load_cublas(dense_job *job) {
    char name[32];
    (void)snprintf(name, sizeof name, "libcublas.so.%d", CUDART_VERSION / 1000);
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (library) {
        *(void **)&job->create = dlsym(library, "cublasCreate_v2");
        *(void **)&job->destroy = dlsym(library, "cublasDestroy_v2");
        *(void **)&job->set_stream = dlsym(library, "cublasSetStream_v2");
        *(void **)&job->gemm = dlsym(library, "cublasGemmEx");
    }
    if (!job->create || !job->destroy || !job->set_stream || !job->gemm)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "%s cannot be loaded; put its folder in LD_LIBRARY_PATH", name);
    return MOE4_OK;
}

moe4_status moe4_gpu_time_dense(moe4_device *gpu, bool burst, double *teraflops) {
    const double flop = 2.0 * DENSE_SIZE * DENSE_SIZE * DENSE_SIZE * DENSE_CALLS;
    dense_job job = {0};
    double microseconds = 0;
    CUcontext previous = NULL;
    MOE4_TRY(load_cublas(&job));
    MOE4_TRY(moe4_gpu_enter(gpu, &previous));
    moe4_status status =
        allocate_noise(gpu, 3 * sizeof(uint16_t) * DENSE_SIZE * DENSE_SIZE, &job.matrices);
    if (status == MOE4_OK)
        status = cublas_status(job.create(&job.handle));
    if (status == MOE4_OK) /* a first call sets up what a capture may not */
        status = enqueue_dense(&job, NULL);
    if (status == MOE4_OK)
        status = moe4_graph_time(gpu, enqueue_dense, &job, burst, &microseconds);
    if (status == MOE4_OK)
        *teraflops = flop / microseconds / 1e6;
    if (job.handle)
        (void)job.destroy(job.handle);
    moe4_device_free(gpu, job.matrices);
    return moe4_gpu_leave(gpu, previous, status);
}
