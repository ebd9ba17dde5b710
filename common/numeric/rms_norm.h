/* The RMS norm. Thread j of 256 sums the squares of columns j, j + 256... with fmaf. The lanes tree
 * adds each 32 threads, and then those eight sums, padded with zeros. Where `first` is not NULL,
 * the squares are those of x * first. */
#ifndef MOE4_NUMERIC_RMS_NORM_H
#define MOE4_NUMERIC_RMS_NORM_H

#include "common/numeric/bf16.h"
#include "common/numeric/lanes.h"

#include <math.h>

enum { MOE4_NORM_THREADS = 256, MOE4_NORM_WARPS = MOE4_NORM_THREADS / MOE4_LANES };

MOE4_INLINE float moe4_norm_thread_sum(const uint16_t *x, const float *first, int64_t columns,
                                       int thread) {
    float sum = 0.0f;
    for (int64_t column = thread; column < columns; column += MOE4_NORM_THREADS) {
#ifdef __CUDA_ARCH__ /* L1 may be stale in a kernel that PDL started early */
        uint16_t bits = __ldcg(x + column);
#else
        uint16_t bits = x[column];
#endif
        float value = moe4_bf16_to_f32(bits) * (first ? first[column] : 1.0f);
        sum = fmaf(value, value, sum);
    }
    return sum;
}

/* 1 / sqrt(mean + epsilon), each operation rounded. A NaN is canonical. */
MOE4_INLINE float moe4_inverse_rms_of(float squares, int64_t columns, float epsilon) {
    float inverse = 1.0f / sqrtf(squares / (float)columns + epsilon);
    return moe4_f32_is_nan(inverse) ? moe4_f32_from_bits(MOE4_F32_NAN) : inverse;
}

/* The inverse RMS of one bf16 row, computed by one thread. */
MOE4_INLINE float moe4_inverse_rms(const uint16_t *x, const float *first, int64_t columns,
                                   float epsilon) {
    float warps[MOE4_LANES] = {0};
    for (int warp = 0; warp < MOE4_NORM_WARPS; warp++) {
        float lanes[MOE4_LANES];
        for (int lane = 0; lane < MOE4_LANES; lane++)
            lanes[lane] = moe4_norm_thread_sum(x, first, columns, warp * MOE4_LANES + lane);
        warps[warp] = moe4_lanes_tree(lanes);
    }
    return moe4_inverse_rms_of(moe4_lanes_tree(warps), columns, epsilon);
}

/* A normalized value before its rounding. The factor is the weight, not 1 + weight. */
MOE4_INLINE float moe4_normalized(float x, float inverse_rms, float weight) {
    return x * inverse_rms * weight;
}

#ifdef __CUDACC__
/* Gives moe4_inverse_rms to every thread of a CTA of MOE4_NORM_THREADS. `warps` is MOE4_NORM_WARPS
 * floats of shared memory, which need a barrier before they are used again. */
static __device__ __forceinline__ float moe4_cta_inverse_rms(const uint16_t *x, const float *first,
                                                             int64_t columns, float epsilon,
                                                             float *warps) {
    unsigned lane = threadIdx.x % MOE4_LANES;
    float sum = moe4_warp_tree(moe4_norm_thread_sum(x, first, columns, threadIdx.x));
    if (lane == 0)
        warps[threadIdx.x / MOE4_LANES] = sum;
    __syncthreads();
    float squares = moe4_warp_tree(lane < MOE4_NORM_WARPS ? warps[lane] : 0.0f);
    return moe4_inverse_rms_of(squares, columns, epsilon);
}
#endif

#endif
