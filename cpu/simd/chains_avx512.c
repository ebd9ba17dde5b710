/* The instructions of the vector chains in AVX-512, for 32 rows at a time. */
#include "cpu/sums.h"

#ifdef __x86_64__
#include <immintrin.h>

#define VECTOR_BYTES 64
#define VECTOR_TARGET MOE4_AVX512
typedef __mmask16 lane_mask;
#include "cpu/simd/chains.h"

VECTOR_INLINE halves column_of(const decoded_rows *parts, int k) {
    return (halves)_mm512_inserti64x4(_mm512_castsi256_si512(parts[0][k]), parts[1][k], 1);
}

VECTOR_INLINE words widen(const uint16_t *values) {
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)values));
}

VECTOR_INLINE words repeat_word(uint32_t value) {
    return (words)_mm512_set1_epi32((int)value);
}

VECTOR_INLINE floats repeat_float(float value) {
    return _mm512_set1_ps(value);
}

VECTOR_INLINE halves max_halves(halves a, halves b) {
    return (halves)_mm512_max_epi16((__m512i)a, (__m512i)b);
}

VECTOR_INLINE words max_words(words a, words b) {
    return (words)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

VECTOR_INLINE words magnitude_of(words values) {
    return (words)_mm512_abs_epi32((__m512i)values);
}

VECTOR_INLINE words truncate_to_int(floats values) {
    return (words)_mm512_cvttps_epi32(values);
}

VECTOR_INLINE floats truncate_to_f32(words values) {
    return _mm512_cvt_roundepi32_ps((__m512i)values, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
}

VECTOR_INLINE words where_nonzero(words magnitudes, words values) {
    return (words)_mm512_maskz_mov_epi32(above(magnitudes, repeat_word(0)), (__m512i)values);
}

VECTOR_INLINE lane_mask above(words a, words b) {
    return _mm512_cmpgt_epi32_mask((__m512i)a, (__m512i)b);
}

VECTOR_INLINE unsigned bit_for_each(lane_mask lanes) {
    return lanes;
}

VECTOR_INLINE words settled(words value) {
    __asm__("" : "+v"(value));
    return value;
}

void moe4_chains_avx512(const moe4_step_row *step, const moe4_row_block *block,
                        const moe4_inputs *inputs, float (*sums)[MOE4_BLOCK_ROWS]) {
    sum_chains(moe4_chains_avx2, step, block, inputs, sums);
}
#endif
