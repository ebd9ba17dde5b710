/* What the numeric headers share. C and CUDA both compile them, to the same bits. */
#ifndef MOE4_NUMERIC_BITS_H
#define MOE4_NUMERIC_BITS_H

#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define MOE4_INLINE static __host__ __device__ __forceinline__
#else
#define MOE4_INLINE static inline
#endif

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

#endif
