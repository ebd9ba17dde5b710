/* Chains of any bf16 operands with AVX2, 16 rows at a time.
 *
 * Let L be a step's largest exponent and q = 2^(L - kept_bits) its unit. The vector step forms each
 * product in f32, divides by q, truncates to int32, adds, and truncates the sum to f32. For L from
 * LOWEST to HIGHEST and kept_bits up to 25, that is the definition:
 *
 * - A product has 16 significant bits and is under 2^(L + 2), so it is exact, or else it is at most
 *   2^-126, which is under q: it truncates to 0 however it was rounded.
 * - Each is under 4 * 2^25 units, so 16 of them fit an int32. If their sum is within SUM_LIMIT,
 *   adding c, which is under 2 * 2^25 units, and rounding to f32 also stay under 2^31.
 * - A result is 0, or from q >= 2^-125 to under 2^(L + 7): a normal f32.
 *
 * Every lane checks these conditions at every step, and takes the plain step if one fails. Inf and
 * NaN count as exponents above HIGHEST. A step whose terms are all zero needs no condition. */
#include "common/numeric/bits.h"
#include "cpu/step.h"
#include "cpu/sums.h"

#ifdef __x86_64__
#include "cpu/avx2/decode.h"

enum { LOWEST = -100, HIGHEST = 120, SUM_LIMIT = 61 << 25 };

/* An operand's rank is its exponent plus RANK_BIAS, 0 for a zero, and SPECIAL_RANK for Inf or NaN.
 * A term's rank is the sum of two, so zero, other finite and special terms fall in ranges apart. */
enum {
    RANK_BIAS = 1024,
    TERM_BIAS = 2 * RANK_BIAS,
    ZERO_TERM_LIMIT = RANK_BIAS + 127,
    SPECIAL_RANK = 0x3fff
};

enum { DEPTH = MOE4_STEP_DEPTH, LANES = 8, EVEN = 0, ODD = 1 };

/* 16 rows by 16 columns. */
typedef struct weight_tile {
    __m256i bits[DEPTH];
    __m256i ranks[DEPTH];
    __m256 values[2][DEPTH]; /* of the even and of the odd rows */
} weight_tile;

/* 16 columns of one input, ready to be broadcast. */
typedef struct input_run {
    _Alignas(sizeof(__m256)) float values[DEPTH]; /* gcc's _Alignof is less without -mavx */
    int32_t ranks[DEPTH];                         /* in both halves */
    const uint16_t *bits;
} input_run;

MOE4_AVX2_INLINE __m256i ranks_of(__m256i bits) {
    __m256i magnitude = _mm256_and_si256(bits, _mm256_set1_epi16(0x7fff));
    __m256i field = _mm256_max_epi16(_mm256_srli_epi16(magnitude, 7), _mm256_set1_epi16(1));
    __m256i rank = _mm256_add_epi16(field, _mm256_set1_epi16(RANK_BIAS - 127));
    __m256i is_special = _mm256_cmpgt_epi16(field, _mm256_set1_epi16(254));
    return _mm256_or_si256(_mm256_sign_epi16(rank, magnitude),
                           _mm256_and_si256(is_special, _mm256_set1_epi16(SPECIAL_RANK)));
}

MOE4_AVX2_INLINE void load_weights(const moe4_row_block *block, int row, int64_t column,
                                   weight_tile *tile) {
    moe4_decode_avx2(block, row, column, tile->bits);
#pragma GCC unroll 4
    for (int k = 0; k < DEPTH; k++) {
        __m256i bits = tile->bits[k];
        tile->ranks[k] = ranks_of(bits);
        tile->values[EVEN][k] = _mm256_castsi256_ps(_mm256_slli_epi32(bits, 16));
        tile->values[ODD][k] =
            _mm256_castsi256_ps(_mm256_and_si256(bits, _mm256_set1_epi32(-0x10000)));
    }
}

MOE4_AVX2_INLINE void load_input(const uint16_t *bits, input_run *run) {
    run->bits = bits;
    for (int k = 0; k < DEPTH; k += LANES) {
        __m256i narrow = _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(bits + k)));
        __m256i wide = _mm256_slli_epi32(narrow, 16);
        _mm256_store_ps(run->values + k, _mm256_castsi256_ps(wide));
        _mm256_store_si256((void *)(run->ranks + k), ranks_of(_mm256_or_si256(wide, narrow)));
    }
}

/* 2^exponent, for the exponent of a normal f32. */
MOE4_AVX2_INLINE __m256 power_of_two(__m256i exponent_plus_127) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(exponent_plus_127, 23));
}

/* A chain is never -0. A subnormal ranks one too low, which is below LOWEST either way. */
MOE4_AVX2_INLINE __m256i rank_of_chain(__m256 c) {
    __m256i magnitude = _mm256_and_si256(_mm256_castps_si256(c), _mm256_set1_epi32(INT32_MAX));
    __m256i field = _mm256_srli_epi32(magnitude, 23);
    return _mm256_sign_epi32(_mm256_add_epi32(field, _mm256_set1_epi32(TERM_BIAS - 127)),
                             magnitude);
}

MOE4_AVX2_INLINE __m256 truncate_to_f32(__m256i sum) {
    __m256 nearest = _mm256_cvtepi32_ps(sum);
    __m256i rounded_away =
        _mm256_cmpgt_epi32(_mm256_abs_epi32(_mm256_cvttps_epi32(nearest)), _mm256_abs_epi32(sum));
    return _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(nearest), rounded_away));
}

/* One step of eight rows, in progress. */
typedef struct half_step {
    __m256i product_rank; /* the largest */
    __m256i rank;         /* the largest term's */
    __m256i bounded_rank;
    __m256 per_unit;
    __m256i sum; /* of the products, in units */
} half_step;

MOE4_AVX2_INLINE half_step begin_step(__m256 c, __m256i product_rank, int kept_bits) {
    half_step step = {.product_rank = product_rank};
    step.rank = _mm256_max_epi32(product_rank, rank_of_chain(c));
    step.bounded_rank = _mm256_max_epi32(step.rank, _mm256_set1_epi32(TERM_BIAS + LOWEST));
    step.per_unit = power_of_two(
        _mm256_sub_epi32(_mm256_set1_epi32(TERM_BIAS + 127 + kept_bits), step.bounded_rank));
    return step;
}

MOE4_AVX2_INLINE __m256i in_units(const half_step *step, __m256 term) {
    return _mm256_cvttps_epi32(_mm256_mul_ps(term, step->per_unit));
}

MOE4_AVX2_INLINE __m256 end_step(const half_step *step, __m256 c, int kept_bits) {
    __m256 unit = power_of_two(
        _mm256_add_epi32(step->bounded_rank, _mm256_set1_epi32(127 - kept_bits - TERM_BIAS)));
    return _mm256_mul_ps(truncate_to_f32(_mm256_add_epi32(step->sum, in_units(step, c))), unit);
}

/* One bit for each lane that fails a condition. */
MOE4_AVX2_INLINE int extreme_lanes(const half_step *step) {
    __m256i too_low =
        _mm256_and_si256(_mm256_cmpgt_epi32(step->bounded_rank, step->rank),
                         _mm256_cmpgt_epi32(step->rank, _mm256_set1_epi32(ZERO_TERM_LIMIT)));
    __m256i too_high = _mm256_cmpgt_epi32(step->rank, _mm256_set1_epi32(TERM_BIAS + HIGHEST));
    __m256i too_wide =
        _mm256_cmpgt_epi32(_mm256_abs_epi32(step->sum), _mm256_set1_epi32(SUM_LIMIT));
    return _mm256_movemask_ps(
        _mm256_castsi256_ps(_mm256_or_si256(_mm256_or_si256(too_low, too_high), too_wide)));
}

/* Where a step's operands are. */
typedef struct step_operands {
    const moe4_profile_row *profile;
    const weight_tile *tile;
    const input_run *input;
    int first_column;
} step_operands;

/* Replaces the `lanes` of `after` with the plain step from `before`. */
static MOE4_AVX2 __attribute__((noinline)) __m256 redo_lanes(step_operands at, int parity,
                                                             int lanes, __m256i product_rank,
                                                             __m256 before, __m256 after) {
    int32_t product_ranks[LANES];
    memcpy(product_ranks, &product_rank, sizeof product_ranks);
    for (int lane = 0; lane < LANES; lane++) {
        if (!(lanes >> lane & 1))
            continue;
        /* Nothing changes a NaN, and no finite product an Inf: a bad token stays cheap. */
        uint32_t c = moe4_f32_bits(before[lane]);
        bool products_are_finite = product_ranks[lane] < SPECIAL_RANK;
        if (c != MOE4_F32_NAN && !((c & ~MOE4_F32_SIGN) == MOE4_F32_INF && products_are_finite)) {
            uint16_t weights[DEPTH];
            for (int k = 0; k < DEPTH; k++)
                memcpy(&weights[k], (const uint16_t *)&at.tile->bits[k] + (lane * 2 + parity), 2);
            c = moe4_step(at.profile, MOE4_BF16, weights + at.first_column,
                          at.input->bits + at.first_column, c);
        }
        after[lane] = moe4_f32_from_bits(c);
    }
    return after;
}

/* `products` is a constant, so that the loops unroll. `chains` are the even and the odd rows'. */
MOE4_AVX2_INLINE void run_step(step_operands at, int products, __m256 *chains) {
    int kept_bits = at.profile->kept_bits;
    __m256i ranks = _mm256_setzero_si256();
#pragma GCC unroll 16
    for (int k = at.first_column; k < at.first_column + products; k++)
        ranks = _mm256_max_epi16(
            ranks, _mm256_add_epi16(at.tile->ranks[k], _mm256_set1_epi32(at.input->ranks[k])));
    half_step steps[2] = {
        begin_step(chains[EVEN], _mm256_and_si256(ranks, _mm256_set1_epi32(0xffff)), kept_bits),
        begin_step(chains[ODD], _mm256_srli_epi32(ranks, 16), kept_bits)};
#pragma GCC unroll 16
    for (int k = at.first_column; k < at.first_column + products; k++) {
        __m256 x = _mm256_set1_ps(at.input->values[k]);
#pragma GCC unroll 2
        for (int parity = EVEN; parity <= ODD; parity++) {
            half_step *step = &steps[parity];
            __m256 product = _mm256_mul_ps(at.tile->values[parity][k], x);
            step->sum = _mm256_add_epi32(step->sum, in_units(step, product));
            __asm__("" : "+x"(step->sum)); /* or compilers reorder the sum, and spill its terms */
        }
    }
#pragma GCC unroll 2
    for (int parity = EVEN; parity <= ODD; parity++) {
        __m256 next = end_step(&steps[parity], chains[parity], kept_bits);
        int lanes = extreme_lanes(&steps[parity]);
        if (__builtin_expect(lanes, 0))
            next = redo_lanes(at, parity, lanes, steps[parity].product_rank, chains[parity], next);
        chains[parity] = next;
    }
}

static MOE4_AVX2 __attribute__((noinline)) void run_tile(const moe4_profile_row *profile,
                                                         const weight_tile *tile,
                                                         const input_run *runs, int count,
                                                         __m256 (*chains)[2]) {
    if (profile->products == DEPTH) {
        for (int i = 0; i < count; i++)
            run_step((step_operands){profile, tile, &runs[i], 0}, DEPTH, chains[i]);
        return;
    }
    for (int k = 0; k < DEPTH; k += DEPTH / 2)
        for (int i = 0; i < count; i++)
            run_step((step_operands){profile, tile, &runs[i], k}, DEPTH / 2, chains[i]);
}

/* Those that fill no vector, as a small router has. */
static void sum_last_rows(const moe4_profile_row *profile, const moe4_row_block *block,
                          const moe4_inputs *inputs, float (*sums)[MOE4_BLOCK_ROWS]) {
    float last_sums[MOE4_BLOCK_INPUTS][MOE4_BLOCK_ROWS];
    int rows = block->rows % MOE4_AVX2_ROWS;
    int first = block->rows - rows;
    moe4_row_block last = {block->bank, block->expert, block->first_row + first, rows};
    moe4_chains_ref(profile, &last, inputs, last_sums);
    for (int i = 0; i < inputs->count; i++)
        memcpy(sums[i] + first, last_sums[i], (size_t)rows * sizeof(float));
}

MOE4_AVX2 void moe4_chains_avx2(const moe4_profile_row *profile, const moe4_row_block *block,
                                const moe4_inputs *inputs, float (*sums)[MOE4_BLOCK_ROWS]) {
    __m256 chains[MOE4_BLOCK_ROWS / MOE4_AVX2_ROWS][MOE4_BLOCK_INPUTS][2];
    input_run runs[MOE4_BLOCK_INPUTS];
    weight_tile tile;
    int tiles = block->rows / MOE4_AVX2_ROWS;
    for (int t = 0; t < tiles; t++)
        memset(chains[t], 0, (size_t)inputs->count * sizeof chains[t][0]);

    for (int64_t column = 0; column < block->bank->columns; column += DEPTH) {
        for (int i = 0; i < inputs->count; i++)
            load_input(inputs->rows[i] + column, &runs[i]);
        for (int t = 0; t < tiles; t++) {
            load_weights(block, t * MOE4_AVX2_ROWS, column, &tile);
            run_tile(profile, &tile, runs, inputs->count, chains[t]);
        }
    }

    for (int t = 0; t < tiles; t++)
        for (int i = 0; i < inputs->count; i++)
            for (int row = 0; row < MOE4_AVX2_ROWS; row++)
                sums[i][t * MOE4_AVX2_ROWS + row] = chains[t][i][row % 2][row / 2];
    if (block->rows % MOE4_AVX2_ROWS)
        sum_last_rows(profile, block, inputs, sums);
}
#endif
