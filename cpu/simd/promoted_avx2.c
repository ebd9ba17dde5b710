/* The instructions of the promoted sums in AVX2, for 32 rows at a time. */
#include "cpu/sums.h"

#ifdef __x86_64__
#include <immintrin.h>

#define VECTOR_BYTES 32
#define VECTOR_TARGET MOE4_AVX2
#include "cpu/simd/promoted.h"

VECTOR_INLINE words widen(const uint8_t *values) {
    return (words)_mm256_cvtepu8_epi32(_mm_loadu_si64((const void *)values));
}

VECTOR_INLINE bytes repeat_word(uint32_t value) {
    return (bytes)_mm256_set1_epi32((int)value);
}

VECTOR_INLINE floats repeat_float(float value) {
    return _mm256_set1_ps(value);
}

VECTOR_INLINE bytes add_saturating(bytes a, bytes b) {
    return (bytes)_mm256_adds_epu8((__m256i)a, (__m256i)b);
}

VECTOR_INLINE bytes max_bytes(bytes a, bytes b) {
    return (bytes)_mm256_max_epu8((__m256i)a, (__m256i)b);
}

VECTOR_INLINE words max_words(words a, words b) {
    return (words)_mm256_max_epu32((__m256i)a, (__m256i)b);
}

VECTOR_INLINE floats min_floats(floats a, floats b) {
    return _mm256_min_ps(a, b);
}

VECTOR_INLINE floats multiply_add(floats a, floats b, floats c) {
    return _mm256_fmadd_ps(a, b, c);
}

void moe4_promoted_avx2(const moe4_step_row *step, const moe4_row_block *block,
                        const moe4_inputs *inputs, float (*sums)[MOE4_BLOCK_ROWS]) {
    sum_promoted(step, block, inputs, sums);
}
#endif
