/* Chains of the FP4 unit with AVX2, eight rows at a time.
 *
 * A term has 12 bits of codes' products and 8 of scales, so f32 holds it. In the step's units it is
 * under 2^47, so float64 adds the five terms exactly. A chain from +0 is a multiple of 2^-20 and
 * under 2^39, so nothing is ever subnormal or infinite. */
#include "common/base/parallel.h"
#include "cpu/step.h"
#include "cpu/sums.h"

#ifdef __x86_64__
#include "cpu/simd/fp4_avx2.h"

/* A block's doubled values are four words: the even and the odd columns of each half. */
enum { WIDTH = 8, WORDS = 4, BLOCKS = MOE4_FP4_STEP_BLOCKS };

/* A block of each of eight rows, or one of an input in every lane. */
typedef struct decoded_block {
    __m256i values[WORDS];
    __m256 scale; /* halved, since the values are doubled */
    __m256 power; /* of two, with the scale's exponent; 0 for a scale of 0 */
} decoded_block;

MOE4_AVX2_INLINE __m256 power_of(__m256 values) {
    return _mm256_and_ps(values, _mm256_castsi256_ps(_mm256_set1_epi32(MOE4_F32_INF)));
}

MOE4_AVX2_INLINE decoded_block decode(const __m256i *halves, __m256i scale_bytes) {
    __m256i magnitudes = _mm256_and_si256(scale_bytes, _mm256_set1_epi32(MOE4_E4M3_SIGN - 1));
    __m256 is_nan =
        _mm256_castsi256_ps(_mm256_cmpeq_epi32(magnitudes, _mm256_set1_epi32(MOE4_E4M3_NAN)));
    __m256 scale = scaled_e4m3(magnitudes, 1);
    __m256 power = _mm256_max_ps(power_of(scale), _mm256_set1_ps(0x1p-6f));
    return (decoded_block){
        {doubled_values(halves[0], 0), doubled_values(halves[0], 1), doubled_values(halves[1], 0),
         doubled_values(halves[1], 1)},
        _mm256_or_ps(_mm256_mul_ps(scale, _mm256_set1_ps(0.5f)), is_nan),
        _mm256_castsi256_ps(_mm256_sign_epi32(_mm256_castps_si256(power), magnitudes))};
}

MOE4_AVX2_INLINE decoded_block load_weights(const moe4_row_block *block, int row, int64_t index) {
    const moe4_bank *bank = block->bank;
    const uint8_t *codes = moe4_bank_weight_row(bank, block->expert, block->first_row + row);
    const uint8_t *scales = moe4_bank_scale_row(bank, block->expert, block->first_row + row);
    __m256i halves[2];
    load_codes(codes + index * MOE4_NVFP4_BLOCK / 2, bank->weight_stride, halves);
    return decode(halves, load_bytes(scales + index, bank->scale_stride));
}

MOE4_AVX2_INLINE decoded_block load_input(const moe4_fp4_block *block) {
    int32_t halves[2];
    memcpy(halves, block->codes, sizeof halves);
    return decode((__m256i[]){_mm256_set1_epi32(halves[0]), _mm256_set1_epi32(halves[1])},
                  _mm256_set1_epi32(block->scale));
}

/* Returns the term, and raises `largest` to its power of two unless every product is zero. */
MOE4_AVX2_INLINE __m256 multiply(const decoded_block *weights, const decoded_block *input,
                                 __m256 *largest) {
    __m256i pairs = _mm256_setzero_si256(), any = pairs;
#pragma GCC unroll 4
    for (int word = 0; word < WORDS; word++) {
        __m256i signed_input = _mm256_sign_epi8(input->values[word], weights->values[word]);
        pairs = _mm256_add_epi16(
            pairs, _mm256_maddubs_epi16(_mm256_abs_epi8(weights->values[word]), signed_input));
        any = _mm256_or_si256(any, signed_input);
    }
    __m256 is_zero = _mm256_castsi256_ps(_mm256_cmpeq_epi32(any, _mm256_setzero_si256()));
    *largest = _mm256_max_ps(
        *largest, _mm256_andnot_ps(is_zero, _mm256_mul_ps(weights->power, input->power)));
    __m256 sum = _mm256_cvtepi32_ps(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    return _mm256_mul_ps(sum, _mm256_mul_ps(weights->scale, input->scale));
}

MOE4_AVX2_INLINE __m128 truncate_to_f32(__m256d values) {
    return _mm256_cvtpd_ps(
        _mm256_and_pd(values, _mm256_castsi256_pd(_mm256_set1_epi64x(-(1LL << 29)))));
}

MOE4_AVX2_INLINE __m256 take_step(const decoded_block *weights, const decoded_block *input,
                                  __m256 c) {
    __m256 terms[BLOCKS + 1] = {[BLOCKS] = c};
    __m256 largest = _mm256_max_ps(power_of(c), _mm256_set1_ps(0x1p-20f));
#pragma GCC unroll 4
    for (int b = 0; b < BLOCKS; b++)
        terms[b] = multiply(&weights[b], &input[b], &largest);
    __m256i unit =
        _mm256_sub_epi32(_mm256_castps_si256(largest), _mm256_set1_epi32(MOE4_FP4_KEPT_BITS << 23));
    __m256 per_unit = _mm256_castsi256_ps(_mm256_sub_epi32(_mm256_set1_epi32(254 << 23), unit));
    __m256d low = _mm256_setzero_pd(), high = low;
#pragma GCC unroll 5
    for (int b = 0; b <= BLOCKS; b++) {
        __m256 units = _mm256_round_ps(_mm256_mul_ps(terms[b], per_unit),
                                       _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
        low = _mm256_add_pd(low, _mm256_cvtps_pd(_mm256_castps256_ps128(units)));
        high = _mm256_add_pd(high, _mm256_cvtps_pd(_mm256_extractf128_ps(units, 1)));
    }
    return _mm256_mul_ps(_mm256_set_m128(truncate_to_f32(high), truncate_to_f32(low)),
                         _mm256_castsi256_ps(unit));
}

MOE4_AVX2 void moe4_fp4_chains_avx2(const moe4_step_row *step, const moe4_row_block *block,
                                    const moe4_inputs *inputs, float (*sums)[MOE4_BLOCK_ROWS]) {
    (void)step;
    int64_t blocks = block->bank->columns / MOE4_NVFP4_BLOCK;
    for (int i = 0; i < inputs->count; i++)
        memset(sums[i], 0, (size_t)block->rows * sizeof(float));
    for (int64_t first = 0; first < blocks; first += BLOCKS) {
        decoded_block weights[MOE4_BLOCK_ROWS / WIDTH][BLOCKS], input[BLOCKS];
        int count = (int)moe4_min(BLOCKS, blocks - first);
        if (count < BLOCKS) {
            memset(weights, 0, sizeof weights);
            memset(input, 0, sizeof input);
        }
        for (int row = 0; row < block->rows; row += WIDTH)
            for (int b = 0; b < count; b++)
                weights[row / WIDTH][b] = load_weights(block, row, first + b);
        for (int i = 0; i < inputs->count; i++) {
            for (int b = 0; b < count; b++)
                input[b] = load_input(&inputs->blocks[i][first + b]);
            for (int row = 0; row < block->rows; row += WIDTH)
                _mm256_storeu_ps(&sums[i][row], take_step(weights[row / WIDTH], input,
                                                          _mm256_loadu_ps(&sums[i][row])));
        }
    }
    for (int i = 0; i < inputs->count; i++)
        for (int row = 0; row < block->rows; row++)
            sums[i][row] /= MOE4_NVFP4_ALPHA_FACTOR;
}
#endif
