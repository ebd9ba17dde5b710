/* Chains of any bf16 operands, with a row in each 16 bits of a vector of any width.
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
 * NaN count as exponents above HIGHEST. A step whose terms are all zero needs no condition.
 *
 * Where a strand drops its weights to the bottom of f32, the step works on terms that are 2^drop
 * times too large, and so meets the conditions. It then applies the lowest exponent and f32's
 * subnormals itself, raised by as much.
 *
 * A path's file defines VECTOR_BYTES, VECTOR_TARGET and lane_mask, a type that takes & and |. It
 * includes this, and then defines the instructions that are declared below. */
#ifndef MOE4_CPU_SIMD_CHAINS_H
#define MOE4_CPU_SIMD_CHAINS_H

#include "common/numeric/bits.h"
#include "cpu/simd/decode_avx2.h"
#include "cpu/simd/vectors.h"
#include "cpu/step.h"

enum { DEPTH = MOE4_STEP_DEPTH, ROWS = 2 * LANES, EVEN = 0, ODD = 1 };

/* What the decoder gives for each 16 rows. */
typedef __m256i decoded_rows[DEPTH];

VECTOR_INLINE halves column_of(const decoded_rows *parts, int k);
VECTOR_INLINE words widen(const uint16_t *values);
VECTOR_INLINE words repeat_word(uint32_t value);
VECTOR_INLINE floats repeat_float(float value);
VECTOR_INLINE halves max_halves(halves a, halves b);
VECTOR_INLINE words max_words(words a, words b);
VECTOR_INLINE words magnitude_of(words values);
VECTOR_INLINE words truncate_to_int(floats values);
VECTOR_INLINE floats truncate_to_f32(words values);
/* `values`, but 0 where a magnitude is. */
VECTOR_INLINE words where_nonzero(words magnitudes, words values);
VECTOR_INLINE lane_mask above(words a, words b);
VECTOR_INLINE unsigned bit_for_each(lane_mask lanes);
/* Keeps the value in a register. Without it, compilers reorder a sum and spill its terms. */
VECTOR_INLINE words settled(words value);

enum { LOWEST = -100, HIGHEST = 120, SUM_LIMIT = 61 << 25 };

/* An operand's rank is its exponent plus RANK_BIAS, 0 for a zero, and SPECIAL_RANK for Inf or NaN.
 * A term's rank is the sum of two, so zero, other finite and special terms fall in ranges apart. */
enum {
    RANK_BIAS = 1024,
    TERM_BIAS = 2 * RANK_BIAS,
    ZERO_TERM_LIMIT = RANK_BIAS + 127,
    SPECIAL_RANK = 0x3fff
};

/* ROWS rows by 16 columns, decoded once for all the inputs. */
typedef struct weight_tile {
    halves ranks[DEPTH];
    floats values[2][DEPTH]; /* of the even and of the odd rows */
    decoded_rows bits[ROWS / MOE4_AVX2_ROWS];
} weight_tile;

/* 16 columns of one input, ready to be broadcast. */
typedef struct input_run {
    _Alignas(VECTOR_BYTES) float values[DEPTH];
    uint32_t ranks[DEPTH]; /* in both halves */
} input_run;

VECTOR_INLINE halves ranks_of(halves bits) {
    halves magnitude = bits & 0x7fff;
    halves field = max_halves(magnitude >> 7, (halves){0} + 1);
    return ((field + (RANK_BIAS - 127)) & ~(halves)(magnitude == 0)) |
           ((halves)(field == 255) & SPECIAL_RANK);
}

VECTOR_INLINE void load_weights(const moe4_row_block *block, int row, int64_t column,
                                weight_tile *tile) {
    for (int part = 0; part < ROWS / MOE4_AVX2_ROWS; part++)
        moe4_decode_avx2(block, row + part * MOE4_AVX2_ROWS, column, tile->bits[part]);
#pragma GCC unroll 4
    for (int k = 0; k < DEPTH; k++) {
        halves bits = column_of(tile->bits, k);
        tile->ranks[k] = ranks_of(bits);
        tile->values[EVEN][k] = (floats)((words)bits << 16);
        tile->values[ODD][k] = (floats)((words)bits & 0xffff0000);
    }
}

VECTOR_INLINE void load_input(const uint16_t *bits, input_run *run) {
    /* There are more inputs than the processor's own prefetcher follows. */
    __builtin_prefetch((const void *)((uintptr_t)bits + 64));
    for (int k = 0; k < DEPTH; k += LANES) {
        words narrow = widen(bits + k), wide = narrow << 16;
        halves ranks = ranks_of((halves)(wide | narrow));
        memcpy(run->values + k, &wide, sizeof wide);
        memcpy(run->ranks + k, &ranks, sizeof ranks);
    }
}

/* 2^exponent, for the exponent of a normal f32. */
VECTOR_INLINE floats power_of_two(words exponent_plus_127) {
    return (floats)(exponent_plus_127 << 23);
}

/* A chain is never -0. A subnormal ranks one too low, which is below LOWEST either way. */
VECTOR_INLINE words rank_of_chain(floats c) {
    words magnitude = (words)c & INT32_MAX;
    return where_nonzero(magnitude, (magnitude >> 23) + (TERM_BIAS - 127));
}

/* Where a step's operands are. */
typedef struct step_operands {
    const moe4_step_row *step;
    const weight_tile *tile;
    const input_run *input;
    int first_column;
    int drop; /* the tile's weights are 2^drop times the true ones */
} step_operands;

VECTOR_INLINE floats raised(step_operands at, floats values, int exponent) {
    return at.drop ? values * power_of_two(repeat_word((uint32_t)(127 + exponent))) : values;
}

/* Here and below `products` is a constant, so that the loops unroll. */
VECTOR_INLINE halves largest_product_ranks(step_operands at, int products) {
    halves largest = {0};
#pragma GCC unroll 16
    for (int k = at.first_column; k < at.first_column + products; k++)
        largest = max_halves(largest, at.tile->ranks[k] + (halves)repeat_word(at.input->ranks[k]));
    return largest;
}

/* Replaces the `lanes` of `after` with the plain step from `before`. */
VECTOR_APART floats redo_lanes(step_operands at, int parity, unsigned lanes, floats before,
                               floats after) {
    halves product_ranks = largest_product_ranks(at, at.step->products);
    for (int lane = 0; lane < LANES; lane++) {
        if (!(lanes >> lane & 1))
            continue;
        /* Nothing changes a NaN, and no finite product an Inf: a bad token stays cheap. */
        uint32_t c = moe4_f32_bits(before[lane]);
        bool products_are_finite = product_ranks[2 * lane + parity] < SPECIAL_RANK;
        if (c != MOE4_F32_NAN && !((c & ~MOE4_F32_SIGN) == MOE4_F32_INF && products_are_finite)) {
            uint16_t weights[DEPTH], inputs[DEPTH];
            for (int k = 0; k < DEPTH; k++) {
                weights[k] = (uint16_t)(moe4_f32_bits(at.tile->values[parity][k][lane]) >> 16);
                weights[k] = moe4_drop_operand(weights[k], at.drop);
                inputs[k] = (uint16_t)(moe4_f32_bits(at.input->values[k]) >> 16);
            }
            c = moe4_step(at.step, MOE4_BF16, weights + at.first_column, inputs + at.first_column,
                          c);
        }
        after[lane] = moe4_f32_from_bits(c);
    }
    return after;
}

/* What a step of the even or of the odd rows knows before it multiplies. */
typedef struct step_scale {
    words rank; /* the largest term's */
    floats per_unit;
} step_scale;

VECTOR_INLINE void begin_step(step_operands at, int products, uint32_t kept_bits,
                              const floats *chains, step_scale *scales) {
    words both = (words)largest_product_ranks(at, products);
#pragma GCC unroll 2
    for (int parity = EVEN; parity <= ODD; parity++) {
        words rank = rank_of_chain(raised(at, chains[parity], at.drop));
        if (at.drop) {
            words subnormal = repeat_word((uint32_t)(TERM_BIAS - 126 + at.drop));
            words lowest = repeat_word((uint32_t)(TERM_BIAS + at.step->lowest_exponent + at.drop));
            rank = max_words(max_words(rank, where_nonzero(rank, subnormal)), lowest);
        }
        rank = max_words(parity ? both >> 16 : both & 0xffff, rank);
        words bounded = max_words(rank, repeat_word(TERM_BIAS + LOWEST));
        scales[parity] = (step_scale){rank, power_of_two(TERM_BIAS + 127 + kept_bits - bounded)};
    }
}

VECTOR_INLINE words in_units(const step_scale *scale, floats term) {
    return truncate_to_int(term * scale->per_unit);
}

/* One bit for each lane that fails a condition. */
VECTOR_INLINE unsigned extreme_lanes(words rank, words sum) {
    lane_mask too_low =
        above(repeat_word(TERM_BIAS + LOWEST), rank) & above(rank, repeat_word(ZERO_TERM_LIMIT));
    lane_mask too_high = above(rank, repeat_word(TERM_BIAS + HIGHEST));
    lane_mask too_wide = above(magnitude_of(sum), repeat_word(SUM_LIMIT));
    return bit_for_each(too_low | too_high | too_wide);
}

/* Cuts a sum of a step that drops its weights toward zero, to a multiple of the true 2^-149. */
VECTOR_INLINE words cut_to_subnormals(step_operands at, words rank, words sum) {
    words bits =
        max_words((uint32_t)(TERM_BIAS - 149 + at.drop + at.step->kept_bits) - rank, (words){0});
    words lost = (repeat_word(1) << bits) - 1;
    return (sum + (lost & -(sum >> 31))) & ~lost;
}

VECTOR_INLINE void end_step(step_operands at, int products, const step_scale *scales,
                            floats *chains) {
    words sums[2] = {{0}, {0}}; /* of the products, in units */
#pragma GCC unroll 16
    for (int k = at.first_column; k < at.first_column + products; k++) {
        floats x = repeat_float(at.input->values[k]);
#pragma GCC unroll 2
        for (int parity = EVEN; parity <= ODD; parity++)
            sums[parity] =
                settled(sums[parity] + in_units(&scales[parity], at.tile->values[parity][k] * x));
    }
#pragma GCC unroll 2
    for (int parity = EVEN; parity <= ODD; parity++) {
        const step_scale *scale = &scales[parity];
        floats unit = (floats)((254u << 23) - (words)scale->per_unit);
        words sum = sums[parity] + in_units(scale, raised(at, chains[parity], at.drop));
        if (at.drop)
            sum = cut_to_subnormals(at, scale->rank, sum);
        floats next = raised(at, truncate_to_f32(sum) * unit, -at.drop);
        unsigned lanes = extreme_lanes(scale->rank, sums[parity]);
        if (__builtin_expect(lanes != 0, 0))
            next = redo_lanes(at, parity, lanes, chains[parity], next);
        chains[parity] = next;
    }
}

/* Steps begin some inputs ahead, or their products would wait for their scales. */
VECTOR_INLINE void run_steps(step_operands at, int products, int count, floats (*chains)[2]) {
    enum { AHEAD = 8 };
    const input_run *runs = at.input;
    uint32_t kept_bits = (uint32_t)at.step->kept_bits;
    for (int first = 0; first < count; first += AHEAD) {
        step_scale scales[AHEAD][2];
        int end = first + AHEAD < count ? first + AHEAD : count;
        for (int i = first; i < end; i++) {
            at.input = &runs[i];
            begin_step(at, products, kept_bits, chains[i], scales[i - first]);
        }
        for (int i = first; i < end; i++) {
            at.input = &runs[i];
            end_step(at, products, scales[i - first], chains[i]);
        }
    }
}

VECTOR_APART void run_tile(const moe4_step_row *step, const weight_tile *tile,
                           const input_run *runs, int count, int drop, floats (*chains)[2]) {
    if (step->products == DEPTH && !drop)
        run_steps((step_operands){step, tile, runs, 0, 0}, DEPTH, count, chains);
    else if (step->products == DEPTH)
        run_steps((step_operands){step, tile, runs, 0, drop}, DEPTH, count, chains);
    else
        for (int k = 0; k < DEPTH; k += DEPTH / 2)
            run_steps((step_operands){step, tile, runs, k, drop}, DEPTH / 2, count, chains);
}

/* Sums the block's rows that fill whole vectors. */
VECTOR_APART void sum_tiles(const moe4_step_row *step, const moe4_row_block *block,
                            const moe4_inputs *inputs, float (*sums)[MOE4_BLOCK_ROWS]) {
    floats chains[MOE4_BLOCK_ROWS / ROWS][MOE4_BLOCK_INPUTS][2];
    input_run runs[MOE4_BLOCK_INPUTS];
    weight_tile tile;
    int tiles = block->rows / ROWS;
    for (int t = 0; t < tiles; t++)
        memset(chains[t], 0, (size_t)inputs->count * sizeof chains[t][0]);

    moe4_strand strand = moe4_strand_or_all(block->strand, block->bank->columns);
    for (int64_t column = strand.first; column < strand.end;
         column = moe4_next_in_strand(&strand, column)) {
        for (int i = 0; i < inputs->count; i++)
            load_input(inputs->rows[i] + column, &runs[i]);
        for (int t = 0; t < tiles; t++) {
            load_weights(block, t * ROWS, column, &tile);
            run_tile(step, &tile, runs, inputs->count, strand.repacking.drop, chains[t]);
        }
    }

    for (int t = 0; t < tiles; t++)
        for (int i = 0; i < inputs->count; i++)
            for (int row = 0; row < ROWS; row++)
                sums[i][t * ROWS + row] = chains[t][i][row % 2][row / 2];
    _mm256_zeroupper(); /* gcc omits it below -O2, which slows all later scalar code */
}

/* The last rows, which fill no vector, go to a `narrower` path. They are summed first, and then
 * moved to their place. So do all the rows under a step that the argument above does not cover. */
static void sum_chains(moe4_sums_fn *narrower, const moe4_step_row *step,
                       const moe4_row_block *block, const moe4_inputs *inputs,
                       float (*sums)[MOE4_BLOCK_ROWS]) {
    bool takes_step = step->kept_bits <= 25 && step->result_bits == 23 &&
                      (step->products == DEPTH || step->products == DEPTH / 2);
    int rest = takes_step ? block->rows % ROWS : block->rows, whole = block->rows - rest;
    if (rest) {
        moe4_row_block last = {block->bank, block->expert, block->first_row + whole, rest,
                               block->strand};
        narrower(step, &last, inputs, sums);
        for (int i = 0; i < inputs->count; i++)
            memmove(sums[i] + whole, sums[i], (size_t)rest * sizeof(float));
    }
    if (whole)
        sum_tiles(step, block, inputs, sums);
}

#endif
