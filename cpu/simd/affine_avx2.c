/* The operands of affine weights of any width, a row at a time. */
#include "common/numeric/affine.h"

#include "common/base/parallel.h"
#include "common/core/bank.h"

#ifdef __x86_64__
#include "cpu/simd/decode_avx2.h"

enum { WINDOW = sizeof(__m128i) };

/* Where eight consecutive q lie in a window of bytes. */
typedef struct code_places {
    __m256i bytes; /* a shuffle that gives each lane the two that hold its q */
    __m256i shifts;
    __m256i mask;
} code_places;

typedef struct group_values {
    __m256 scale;
    __m256 offset;
    __m256i tie_break; /* the offset's sign, 1, 0 or -1, if the sum is rounded only once; else 0 */
} group_values;

MOE4_AVX2_INLINE code_places place_codes(int first_byte, int bits) {
    __m256i bit =
        _mm256_mullo_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), _mm256_set1_epi32(bits));
    __m256i byte = _mm256_add_epi32(_mm256_srli_epi32(bit, 3), _mm256_set1_epi32(first_byte));
    __m256i next = _mm256_add_epi32(byte, _mm256_set1_epi32(1));
    return (code_places){_mm256_or_si256(byte, _mm256_slli_epi32(next, 8)),
                         _mm256_and_si256(bit, _mm256_set1_epi32(7)),
                         _mm256_set1_epi32((1 << bits) - 1)};
}

MOE4_AVX2_INLINE group_values load_group(const uint8_t *scales, const uint8_t *offsets,
                                         moe4_dtype dtype, int64_t group, bool is_repacked) {
    float scale = moe4_float_at(scales, dtype, group);
    float offset = moe4_float_at(offsets, dtype, group);
    if (is_repacked && dtype != MOE4_BF16)
        moe4_round_integer_scale(&scale, &offset);
    return (group_values){_mm256_set1_ps(scale), _mm256_set1_ps(offset),
                          _mm256_set1_epi32(dtype == MOE4_BF16 ? (offset > 0) - (offset < 0) : 0)};
}

/* The f32 that rounds to moe4_affine_operand, in each lane. A sum that equals its product has 16
 * bits, so moving it by one unit of f32 changes its rounding only on a tie. No sum is NaN. */
MOE4_AVX2_INLINE __m256i eight_sums(__m256i window, const code_places *places,
                                    const group_values *group) {
    __m256i pairs = _mm256_shuffle_epi8(window, places->bytes);
    __m256 q = _mm256_cvtepi32_ps(
        _mm256_and_si256(_mm256_srlv_epi32(pairs, places->shifts), places->mask));
    __m256 sum = _mm256_fmadd_ps(q, group->scale, group->offset);
    __m256 lost_offset = _mm256_cmp_ps(sum, _mm256_mul_ps(q, group->scale), _CMP_EQ_OQ);
    __m256i bits = _mm256_castps_si256(sum);
    return _mm256_add_epi32(bits, _mm256_and_si256(_mm256_castps_si256(lost_offset),
                                                   _mm256_sign_epi32(group->tie_break, bits)));
}

/* For rows of at least a window. `dtype` is a constant, so that the loop has no branch. */
MOE4_AVX2_INLINE void decode_rows(const moe4_row_block *block, moe4_dtype dtype, int64_t row,
                                  int64_t column, uint16_t (*rows)[MOE4_STEP_DEPTH]) {
    const moe4_bank *bank = block->bank;
    int32_t expert = block->expert;
    int bits = moe4_formats[bank->format].weight_bits;
    int64_t byte = column * bits / 8;
    int64_t start = moe4_min(byte, moe4_bank_weight_row_bytes(bank) - WINDOW); /* inside the row */
    int64_t group = column >> __builtin_ctz((unsigned)bank->group_size);
    code_places low = place_codes((int)(byte - start), bits);
    code_places high = place_codes((int)(byte - start) + bits, bits);
    const uint8_t *codes = moe4_bank_weight_row(bank, expert, row) + start;
    const uint8_t *scales = moe4_bank_scale_row(bank, expert, row);
    const uint8_t *offsets = moe4_bank_offset_row(bank, expert, row);
    for (int i = 0; i < MOE4_AVX2_ROWS; i++) {
        int64_t at = i * bank->scale_stride;
        group_values values = load_group(scales + at, offsets + at, dtype, group, block->strand);
        __m256i window = _mm256_broadcastsi128_si256(
            _mm_loadu_si128((const void *)(codes + i * bank->weight_stride)));
        moe4_store_rounded(eight_sums(window, &low, &values), eight_sums(window, &high, &values),
                           rows[i]);
    }
}

MOE4_AVX2 void moe4_decode_affine_avx2(const moe4_row_block *block, int row, int64_t column,
                                       uint16_t (*rows)[MOE4_STEP_DEPTH]) {
    const moe4_bank *bank = block->bank;
    if (moe4_bank_weight_row_bytes(bank) < WINDOW)
        for (int i = 0; i < MOE4_AVX2_ROWS; i++)
            moe4_decode_ref(block, row + i, column, rows[i]);
    else if (bank->scale_dtype == MOE4_BF16)
        decode_rows(block, MOE4_BF16, block->first_row + row, column, rows);
    else if (bank->scale_dtype == MOE4_F16)
        decode_rows(block, MOE4_F16, block->first_row + row, column, rows);
    else
        decode_rows(block, MOE4_F32, block->first_row + row, column, rows);
}
#endif
