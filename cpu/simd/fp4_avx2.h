/* Reads FP4 codes and their scales, with a row in each 32 bits of a vector. */
#ifndef MOE4_CPU_SIMD_FP4_AVX2_H
#define MOE4_CPU_SIMD_FP4_AVX2_H

#include "cpu/simd/decode_avx2.h"

/* Eight bytes from each of two rows. */
MOE4_AVX2_INLINE __m128i load_pair(const uint8_t *first, int64_t stride) {
    return _mm_unpacklo_epi64(_mm_loadu_si64(first), _mm_loadu_si64(first + stride));
}

/* Lane i of words[0] gets the first four bytes of row i, and of words[1] the next four. */
MOE4_AVX2_INLINE void load_codes(const uint8_t *first, int64_t stride, __m256i *words) {
    __m256 a = _mm256_castsi256_ps(
        _mm256_set_m128i(load_pair(first + 4 * stride, stride), load_pair(first, stride)));
    __m256 b = _mm256_castsi256_ps(_mm256_set_m128i(load_pair(first + 6 * stride, stride),
                                                    load_pair(first + 2 * stride, stride)));
    words[0] = _mm256_castps_si256(_mm256_shuffle_ps(a, b, _MM_SHUFFLE(2, 0, 2, 0)));
    words[1] = _mm256_castps_si256(_mm256_shuffle_ps(a, b, _MM_SHUFFLE(3, 1, 3, 1)));
}

MOE4_AVX2_INLINE __m256i load_bytes(const uint8_t *first, int64_t stride) {
    return _mm256_setr_epi32(first[0], first[stride], first[2 * stride], first[3 * stride],
                             first[4 * stride], first[5 * stride], first[6 * stride],
                             first[7 * stride]);
}

/* Finite E4M3 values, times `factor`. */
MOE4_AVX2_INLINE __m256 scaled_e4m3(__m256i bytes, float factor) {
    __m256i magnitude = _mm256_and_si256(bytes, _mm256_set1_epi32(MOE4_E4M3_SIGN - 1));
    __m256i sign = _mm256_slli_epi32(_mm256_xor_si256(bytes, magnitude), 24);
    __m256i normal =
        _mm256_add_epi32(_mm256_slli_epi32(magnitude, 20), _mm256_set1_epi32((127 - 7) << 23));
    __m256 subnormal = _mm256_mul_ps(_mm256_cvtepi32_ps(magnitude), _mm256_set1_ps(0x1p-9f));
    __m256i is_normal = _mm256_cmpgt_epi32(magnitude, _mm256_set1_epi32(7));
    __m256 value =
        _mm256_blendv_ps(subnormal, _mm256_castsi256_ps(normal), _mm256_castsi256_ps(is_normal));
    return _mm256_mul_ps(_mm256_or_ps(value, _mm256_castsi256_ps(sign)), _mm256_set1_ps(factor));
}

/* Twice the value of each code, as signed bytes: of the low nibbles, or of the high ones. */
MOE4_AVX2_INLINE __m256i doubled_values(__m256i words, int nibble) {
    __m256i table = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12));
    __m256i codes = _mm256_and_si256(_mm256_srli_epi32(words, 4 * nibble), _mm256_set1_epi8(0xf));
    return _mm256_shuffle_epi8(table, codes);
}

#endif
