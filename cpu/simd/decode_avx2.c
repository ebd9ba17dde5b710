#include "common/core/bank.h"
#include "common/numeric/mxfp4.h"
#include "common/numeric/nvfp4.h"

#ifdef __x86_64__
#include "cpu/simd/fp4_avx2.h"

enum { CACHE_LINE = 64 };

/* A block reads more rows at once than the processor's own prefetcher follows. */
static void prefetch_rows(const uint8_t *first, int64_t stride, int64_t offset, int64_t row_bytes) {
    if (offset % CACHE_LINE == 0 && offset + CACHE_LINE < row_bytes)
        for (int row = 0; row < MOE4_AVX2_ROWS; row++)
            __builtin_prefetch(first + row * stride + offset + CACHE_LINE);
}

/* Finite E8M0 scales, halved. */
MOE4_AVX2_INLINE __m256 halved_e8m0(__m256i bytes) {
    __m256i bits = _mm256_max_epi32(_mm256_slli_epi32(bytes, 23), _mm256_set1_epi32(1 << 22));
    return _mm256_mul_ps(_mm256_castsi256_ps(bits), _mm256_set1_ps(0.5f));
}

/* The f32 bits of byte * scale, for one of the four signed bytes of each lane. */
MOE4_AVX2_INLINE __m256i scale_byte(__m256i values, int byte, __m256 scales) {
    __m256i value = _mm256_srai_epi32(_mm256_slli_epi32(values, 24 - 8 * byte), 24);
    return _mm256_castps_si256(_mm256_mul_ps(_mm256_cvtepi32_ps(value), scales));
}

/* The even and the odd rows are decoded apart, to f32 whose low halves are zero, and then merged.
 */
MOE4_AVX2_INLINE void decode_fp4(const moe4_bank *bank, int32_t expert, int64_t row, int64_t column,
                                 bool is_mxfp4, const moe4_strand *strand, __m256i *columns) {
    const uint8_t *codes = moe4_bank_weight_row(bank, expert, row);
    const uint8_t *scale_bytes = moe4_bank_scale_row(bank, expert, row) +
                                 (is_mxfp4 ? column / MOE4_MXFP4_BLOCK : column / MOE4_NVFP4_BLOCK);
    __m256i words[2][2];
    __m256 scales[2];
    prefetch_rows(codes, bank->weight_stride, column / 2, bank->columns / 2);
#pragma GCC unroll 2
    for (int odd = 0; odd < 2; odd++) {
        load_codes(codes + odd * bank->weight_stride + column / 2, 2 * bank->weight_stride,
                   words[odd]);
        __m256i bytes = load_bytes(scale_bytes + odd * bank->scale_stride, 2 * bank->scale_stride);
        scales[odd] =
            is_mxfp4 ? halved_e8m0(bytes) : scaled_e4m3(bytes, 0.5f / MOE4_NVFP4_ALPHA_FACTOR);
        if (strand) {
            float least =
                strand->repacking.least_scale / (is_mxfp4 ? 2 : 2 * MOE4_NVFP4_ALPHA_FACTOR);
            scales[odd] = _mm256_and_ps(
                scales[odd], _mm256_cmp_ps(scales[odd], _mm256_set1_ps(least), _CMP_GE_OQ));
        }
    }
#pragma GCC unroll 16
    for (int k = 0; k < MOE4_STEP_DEPTH; k++) {
        __m256i even = scale_byte(doubled_values(words[0][k / 8], k % 2), k % 8 / 2, scales[0]);
        __m256i odd = scale_byte(doubled_values(words[1][k / 8], k % 2), k % 8 / 2, scales[1]);
        columns[k] = _mm256_or_si256(_mm256_srli_epi32(even, 16), odd);
    }
}

/* rows[i] gets the operands of row `row + i`. */
MOE4_AVX2_INLINE void decode_e4m3(const moe4_bank *bank, int32_t expert, int64_t row,
                                  int64_t column, uint16_t (*rows)[MOE4_STEP_DEPTH]) {
    prefetch_rows(moe4_bank_weight_row(bank, expert, row), bank->weight_stride, column,
                  bank->columns);
    for (int i = 0; i < MOE4_AVX2_ROWS; i++) {
        moe4_stored_run run = moe4_bank_run(bank, expert, row + i, column);
        __m256 eights[2];
        for (int half = 0; half < 2; half++)
            eights[half] =
                scaled_e4m3(_mm256_cvtepu8_epi32(_mm_loadu_si64(run.codes + 8L * half)), run.scale);
        moe4_store_rounded(_mm256_castps_si256(eights[0]), _mm256_castps_si256(eights[1]), rows[i]);
    }
}

/* Three perfect shuffles transpose the 8 x 8 matrix of 16-bit values in each half. */
MOE4_AVX2_INLINE void transpose_halves(__m256i *rows) {
#pragma GCC unroll 3
    for (int round = 0; round < 3; round++) {
        __m256i before[8];
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++)
            before[i] = rows[i];
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++)
            rows[i] = i % 2 ? _mm256_unpackhi_epi16(before[i / 2], before[i / 2 + 4])
                            : _mm256_unpacklo_epi16(before[i / 2], before[i / 2 + 4]);
    }
}

/* Transposes 16 rows of 16 bf16 values. */
static MOE4_AVX2 void transpose(const uint8_t *first, int64_t stride, __m256i *columns) {
    for (int k = 0; k < MOE4_STEP_DEPTH; k += 8) {
        const uint8_t *at = first + (size_t)k * sizeof(uint16_t);
        __m256i rows[8];
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++)
            rows[i] = _mm256_loadu2_m128i((const void *)(at + (i + 8) * stride),
                                          (const void *)(at + i * stride));
        transpose_halves(rows);
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++)
            columns[k + i] = rows[i];
    }
}

MOE4_AVX2 void moe4_decode_avx2(const moe4_row_block *block, int row, int64_t column,
                                __m256i *columns) {
    const moe4_bank *bank = block->bank;
    const uint8_t *first = moe4_bank_weight_row(bank, block->expert, block->first_row + row);
    uint16_t rows[MOE4_AVX2_ROWS][MOE4_STEP_DEPTH];
    switch (bank->format) {
    case MOE4_FORMAT_NVFP4:
        decode_fp4(bank, block->expert, block->first_row + row, column, false, block->strand,
                   columns);
        return;
    case MOE4_FORMAT_MXFP4:
        decode_fp4(bank, block->expert, block->first_row + row, column, true, block->strand,
                   columns);
        return;
    case MOE4_FORMAT_BF16:
        prefetch_rows(first, bank->weight_stride, column * 2, bank->columns * 2);
        transpose(first + column * 2, bank->weight_stride, columns);
        return;
    case MOE4_FORMAT_AFFINE2:
    case MOE4_FORMAT_AFFINE3:
    case MOE4_FORMAT_AFFINE4:
    case MOE4_FORMAT_AFFINE5:
    case MOE4_FORMAT_AFFINE6:
    case MOE4_FORMAT_AFFINE8:
        moe4_decode_affine_avx2(block, row, column, rows);
        break;
    case MOE4_FORMAT_FP8:
    case MOE4_FORMAT_MXFP8:
        decode_e4m3(bank, block->expert, block->first_row + row, column, rows);
        break;
    case MOE4_FORMAT_F32: /* A format listed here takes its definition, which is only slower. */
        for (int i = 0; i < MOE4_AVX2_ROWS; i++)
            moe4_decode_ref(block, row + i, column, rows[i]);
        break;
    }
    transpose((const uint8_t *)rows, sizeof rows[0], columns);
}
#endif
