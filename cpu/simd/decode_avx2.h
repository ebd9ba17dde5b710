/* Each format's decoder for AVX2. A vector's lanes are 16 rows, so that no chain crosses lanes. */
#ifndef MOE4_CPU_SIMD_DECODE_AVX2_H
#define MOE4_CPU_SIMD_DECODE_AVX2_H

#include "common/tables/operators.h"
#include "cpu/sums.h"

#include <immintrin.h>

#define MOE4_AVX2 __attribute__((target("avx2,fma")))
#define MOE4_AVX512 __attribute__((target("avx2,fma,avx512f,avx512bw")))
#define MOE4_AVX2_INLINE static inline __attribute__((target("avx2,fma"), always_inline))

enum { MOE4_AVX2_ROWS = 16 };

/* Eight f32, none of them NaN, as bf16 in the low half of each lane. */
MOE4_AVX2_INLINE __m256i moe4_round_eight(__m256i bits) {
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    return _mm256_srli_epi32(
        _mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7fff)), 16);
}

/* Stores sixteen such f32 as bf16. */
MOE4_AVX2_INLINE void moe4_store_rounded(__m256i first, __m256i last, uint16_t *to) {
    __m256i packed = _mm256_packus_epi32(moe4_round_eight(first), moe4_round_eight(last));
    _mm256_storeu_si256((void *)to, _mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0)));
}

/* columns[k] gets the bf16 operands at `column + k` of the block's 16 rows from `row`: the values
 * of moe4_decode_ref, but for the sign of a zero, which no step can see. */
MOE4_AVX2 void moe4_decode_avx2(const moe4_row_block *block, int row, int64_t column,
                                __m256i *columns);

/* rows[i] gets the operands of moe4_decode_ref for row `row + i` of an affine bank. */
MOE4_AVX2 void moe4_decode_affine_avx2(const moe4_row_block *block, int row, int64_t column,
                                       uint16_t (*rows)[MOE4_STEP_DEPTH]);

#endif
