/* Vectors of the width of the including path, whose file defines VECTOR_BYTES and VECTOR_TARGET. */
#ifndef MOE4_CPU_SIMD_VECTORS_H
#define MOE4_CPU_SIMD_VECTORS_H

#include <stdint.h>

#define VECTOR_INLINE static inline VECTOR_TARGET __attribute__((always_inline))
#define VECTOR_APART static VECTOR_TARGET __attribute__((noinline))

/* Integers are unsigned so that sums wrap, but the instructions may take them as signed. */
typedef uint8_t bytes __attribute__((vector_size(VECTOR_BYTES), aligned(VECTOR_BYTES)));
typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES), aligned(VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES), aligned(VECTOR_BYTES)));
typedef float floats __attribute__((vector_size(VECTOR_BYTES), aligned(VECTOR_BYTES)));

enum { LANES = VECTOR_BYTES / 4 };

#endif
