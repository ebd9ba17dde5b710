/* What the numeric headers share. C and CUDA both compile them, to the same bits. */
#ifndef MOE4_NUMERIC_BITS_H
#define MOE4_NUMERIC_BITS_H

#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define MOE4_INLINE static __host__ __device__ __forceinline__
/* For long code that few calls reach, and that would spread a kernel over more cache lines. */
#define MOE4_OUT_OF_LINE static inline __host__ __device__ __noinline__
#else
#define MOE4_INLINE static inline
#define MOE4_OUT_OF_LINE static inline
#endif

#define MOE4_F32_SIGN 0x80000000u
#define MOE4_F32_INF 0x7f800000u
#define MOE4_F32_NAN 0x7fffffffu /* the one that GPUs produce */

MOE4_INLINE uint32_t moe4_f32_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

MOE4_INLINE float moe4_f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* 1 if the sign bit is set, else 0. */
MOE4_INLINE uint32_t moe4_f32_sign(float value) {
    return moe4_f32_bits(value) >> 31;
}

MOE4_INLINE int moe4_f32_is_nan(float value) {
    return (moe4_f32_bits(value) & ~MOE4_F32_SIGN) > MOE4_F32_INF;
}

#endif
