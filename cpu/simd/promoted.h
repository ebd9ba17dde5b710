/* Promoted sums, with a row in each byte of a vector of any width.
 *
 * A step sums the magnitudes of its positive and of its negative terms apart, while the processor
 * rounds toward zero. Let L be its largest exponent and q = 2^(L - kept_bits) its unit. Either sum
 * is under 2^(kept_bits + 7) units.
 *
 * - Up to NARROW_BITS, that is under 2^23. A sum starts at 2^23 q, where an f32's last bit is q, so
 *   one fused multiply-add forms a product, truncates it and adds it.
 * - Up to 25 bits it fits 32, and each product is truncated to an integer by itself.
 *
 * Every term is a multiple of 2^-18 and under 2^25, so nothing nears the ends of f32's range, and
 * no operand needs the plain step.
 *
 * A path's file includes this as it does chains.h, and defines the instructions declared below. */
#ifndef MOE4_CPU_SIMD_PROMOTED_H
#define MOE4_CPU_SIMD_PROMOTED_H

#include "common/base/parallel.h"
#include "cpu/simd/e4m3_avx2.h"
#include "cpu/simd/vectors.h"

typedef int32_t integers __attribute__((vector_size(VECTOR_BYTES), aligned(VECTOR_BYTES)));

enum { DEPTH = MOE4_STEP_E4M3_DEPTH, ROWS = VECTOR_BYTES, PARTS = ROWS / LANES, NARROW_BITS = 16 };

VECTOR_INLINE words widen(const uint8_t *values);
VECTOR_INLINE bytes repeat_word(uint32_t value);
VECTOR_INLINE floats repeat_float(float value);
VECTOR_INLINE bytes add_saturating(bytes a, bytes b);
VECTOR_INLINE bytes max_bytes(bytes a, bytes b);
VECTOR_INLINE words max_words(words a, words b);
VECTOR_INLINE floats min_floats(floats a, floats b);
VECTOR_INLINE floats multiply_add(floats a, floats b, floats c);

/* ROWS rows by DEPTH columns, decoded once for all the inputs. */
typedef struct weight_tile {
    /* A weight's magnitude is on the side of its sign, and 0 is on the other. */
    floats sides[DEPTH][2][PARTS];
    bytes ranks[DEPTH];
} weight_tile;

/* A chain for each of ROWS rows. */
typedef floats row_chains[PARTS];

VECTOR_INLINE words negative_lanes(words bits) {
    return (words)((integers)bits >> 31);
}

VECTOR_INLINE bytes ranks_of(bytes codes) {
    bytes magnitudes = codes & (MOE4_E4M3_SIGN - 1);
    bytes fields = max_bytes(magnitudes >> 3, (bytes){0} + 1);
    return ((fields + MOE4_RANK_BIAS) & ~(bytes)(magnitudes == 0)) |
           (bytes)(magnitudes == MOE4_E4M3_NAN);
}

/* Read as a normal, a subnormal m gives (m + 2^-6) / 2, and only it is then under 2^-6. */
VECTOR_INLINE words magnitudes_of(words codes) {
    floats normal = (floats)((codes << 25 >> 5) + ((127 - 7) << 23));
    return (words)min_floats(normal, normal + normal - 0x1p-6f);
}

VECTOR_APART void load_weights(const moe4_weight_row *rows, int count, int64_t column, bool widens,
                               weight_tile *tile) {
    bytes codes[DEPTH];
    for (int row = 0; row < ROWS; row += MOE4_AVX2_ROWS)
        moe4_e4m3_columns_avx2(rows + row, count - row, column, (uint8_t *)codes + row, ROWS);
    for (int k = 0; k < DEPTH; k++) {
        const bytes *of_column = &codes[widens ? moe4_widened_column(k) : k];
        tile->ranks[k] = ranks_of(*of_column);
#pragma GCC unroll 4
        for (int part = 0; part < PARTS; part++) {
            words wide = widen((const uint8_t *)of_column + (ptrdiff_t)part * LANES);
            words magnitudes = magnitudes_of(wide), negative = negative_lanes(wide << 24);
            tile->sides[k][0][part] = (floats)(magnitudes & ~negative);
            tile->sides[k][1][part] = (floats)(magnitudes & negative);
        }
    }
}

/* One step of a tile's rows, for any input. */
typedef struct tile_step {
    const moe4_step_row *step;
    const moe4_e4m3_tables *tables;
    const weight_tile *tile;
    int first_column; /* of the tile */
} tile_step;

/* Here and below `x` is the input's codes from the step's first column. */
VECTOR_INLINE bytes largest_ranks(tile_step at, const uint8_t *x) {
    const bytes *ranks = at.tile->ranks + at.first_column;
    bytes largest = {0};
#pragma GCC unroll 8
    for (int k = 0; k < at.step->products; k++)
        largest = max_bytes(largest, add_saturating(ranks[k], repeat_word(at.tables->ranks[x[k]])));
    return largest;
}

/* The f32 exponent field of the largest term: over 254 if one is NaN. */
VECTOR_INLINE words largest_field(const bytes *ranks, int part, floats chain) {
    words of_products =
        widen((const uint8_t *)ranks + (ptrdiff_t)part * LANES) + (127 - 2 * (MOE4_RANK_BIAS + 7));
    return max_words(of_products, (words)chain << 1 >> 24);
}

/* `scale` is a wide step's 1 / q, and its sums are integers. */
VECTOR_INLINE floats add_term(bool is_wide, floats sum, floats w, floats x, floats scale) {
    if (!is_wide)
        return multiply_add(w, x, sum);
    return (floats)((words)sum + (words) __builtin_convertvector(w * x * scale, integers));
}

VECTOR_INLINE floats difference(bool is_wide, floats positive, floats negative, floats scale) {
    if (!is_wide)
        return positive - negative;
    words high = ((words)positive >> 16) - ((words)negative >> 16);
    words low = ((words)positive & 0xffff) - ((words)negative & 0xffff);
    floats units = __builtin_convertvector((integers)high, floats) * 0x1p16f +
                   __builtin_convertvector((integers)low, floats);
    return units * (floats)((254u << 23) - (words)scale);
}

/* `is_wide` is a constant. */
VECTOR_INLINE void take_step(tile_step at, bool is_wide, const uint8_t *x, const bytes *ranks,
                             floats *chains) {
    uint32_t kept_bits = (uint32_t)at.step->kept_bits;
    floats positive[PARTS], negative[PARTS], scales[PARTS], one = repeat_float(1);
    words fields[PARTS];
#pragma GCC unroll 4
    for (int part = 0; part < PARTS; part++) {
        words c = (words)chains[part] & INT32_MAX,
              is_negative = negative_lanes((words)chains[part]);
        fields[part] = largest_field(ranks, part, chains[part]);
        scales[part] = (floats)((254 + kept_bits - fields[part]) << 23);
        floats start = is_wide ? (floats){0} : (floats)((fields[part] + 23 - kept_bits) << 23);
        positive[part] = add_term(is_wide, start, (floats)(c & ~is_negative), one, scales[part]);
        negative[part] = add_term(is_wide, start, (floats)(c & is_negative), one, scales[part]);
    }
#pragma GCC unroll 4
    for (int k = 0; k < at.step->products; k++) {
        const row_chains *sides = at.tile->sides[at.first_column + k];
        const floats *same = sides[x[k] >> 7], *other = sides[(x[k] >> 7) ^ 1];
        floats magnitude = repeat_float(at.tables->magnitudes[x[k]]);
#pragma GCC unroll 4
        for (int part = 0; part < PARTS; part++) {
            positive[part] = add_term(is_wide, positive[part], same[part], magnitude, scales[part]);
            negative[part] =
                add_term(is_wide, negative[part], other[part], magnitude, scales[part]);
        }
    }
#pragma GCC unroll 4
    for (int part = 0; part < PARTS; part++) {
        words sum = (words)difference(is_wide, positive[part], negative[part], scales[part]);
        chains[part] = (floats)((sum & ~0u << (23 - at.step->result_bits)) |
                                negative_lanes(254 - fields[part]));
    }
}

/* All the ranks come first, or the products would wait for them. This is a function apart so that
 * no compiler moves its arithmetic out of the rounding mode. */
VECTOR_APART void take_steps(tile_step at, const moe4_inputs *inputs, int64_t column,
                             row_chains *chains) {
    int64_t segment = column / MOE4_SEGMENT_COLUMNS, first = column % MOE4_SEGMENT_COLUMNS;
    bytes ranks[MOE4_BLOCK_INPUTS];
    const uint8_t *codes[MOE4_BLOCK_INPUTS];
    uint8_t widened[MOE4_BLOCK_INPUTS][DEPTH];
    for (int i = 0; i < inputs->count; i++)
        codes[i] = inputs->segments[i][segment].codes + first;
    for (int i = 0; inputs->promotion.widens && i < inputs->count; i++) {
        for (int k = 0; k < at.step->products; k++)
            widened[i][k] = codes[i][moe4_widened_column(at.first_column + k) - at.first_column];
        codes[i] = widened[i];
    }
    for (int i = 0; i < inputs->count; i++)
        ranks[i] = largest_ranks(at, codes[i]);
    for (int i = 0; i < inputs->count; i++) {
        const uint8_t *x = codes[i];
        /* There are more inputs than the processor's own prefetcher follows. */
        __builtin_prefetch((const void *)((uintptr_t)x + 64));
        if (at.step->kept_bits > NARROW_BITS)
            take_step(at, true, x, &ranks[i], chains[i]);
        else
            take_step(at, false, x, &ranks[i], chains[i]);
    }
}

/* The steps in a segment's padding are left out, since they change no chain. */
VECTOR_APART void run_chains(const moe4_step_row *step, const moe4_weight_row *rows, int count,
                             const moe4_inputs *inputs, int64_t first, int64_t end,
                             row_chains *chains) {
    if (inputs->promotion.widens)
        end = (end + DEPTH - 1) / DEPTH * DEPTH;
    weight_tile tile;
    tile_step at = {step, moe4_get_e4m3_tables(), &tile, 0};
    unsigned mode = _mm_getcsr();
    memset(chains, 0, (size_t)inputs->count * sizeof *chains);
    _mm_setcsr(mode | _MM_ROUND_TOWARD_ZERO);
    for (int64_t column = first; column < end; column += step->products) {
        at.first_column = (int)(column % DEPTH);
        if (at.first_column == 0)
            load_weights(rows, count, column, inputs->promotion.widens, &tile);
        take_steps(at, inputs, column, chains);
    }
    _mm_setcsr(mode);
}

VECTOR_INLINE floats promote(moe4_promotion_order order, floats chain, float sx, floats sw,
                             floats total) {
    switch (order) {
    case MOE4_PROMOTE_BY_PRODUCT:
        break;
    case MOE4_PROMOTE_INPUT_FIRST:
        return multiply_add(chain * sx, sw, total);
    case MOE4_PROMOTE_WEIGHT_FIRST:
        return multiply_add(chain * sw, repeat_float(sx), total);
    case MOE4_PROMOTE_NEVER:
        return chain;
    }
    return multiply_add(chain, sx * sw, total);
}

/* Sums `count` rows, up to ROWS, into the block's from `first_row`. */
VECTOR_APART void sum_rows(const moe4_step_row *step, const moe4_weight_row *rows, int count,
                           const moe4_inputs *inputs, int first_row,
                           float (*sums)[MOE4_BLOCK_ROWS]) {
    row_chains chains[MOE4_BLOCK_INPUTS], totals[MOE4_BLOCK_INPUTS], scales = {{0}};
    memset(totals, 0, (size_t)inputs->count * sizeof *totals);
    int64_t columns = rows->bank->columns, length = moe4_chain_columns(inputs->promotion);
    moe4_promotion_order order = inputs->promotion.order;
    for (int64_t first = 0; first < columns; first += length) {
        for (int row = 0; row < count; row++)
            scales[row / LANES][row % LANES] = moe4_weight_scale(&rows[row], first);
        run_chains(step, rows, count, inputs, first, moe4_min(first + length, columns), chains);
        for (int i = 0; i < inputs->count; i++) {
            float scale = inputs->segments[i][first / MOE4_SEGMENT_COLUMNS].scale;
            for (int part = 0; part < PARTS; part++)
                totals[i][part] =
                    promote(order, chains[i][part], scale, scales[part], totals[i][part]);
        }
    }
    for (int i = 0; i < inputs->count; i++)
        for (int row = 0; row < count; row++)
            sums[i][first_row + row] = totals[i][row / LANES][row % LANES] * rows[row].scale;
    _mm256_zeroupper(); /* gcc omits it below -O2, which slows all later scalar code */
}

static void sum_promoted(const moe4_step_row *step, const moe4_row_block *block,
                         const moe4_inputs *inputs, float (*sums)[MOE4_BLOCK_ROWS]) {
    for (int first = 0; first < block->rows; first += ROWS) {
        moe4_weight_row rows[ROWS];
        int count = (int)moe4_min(ROWS, block->rows - first);
        for (int row = 0; row < count; row++)
            rows[row] =
                moe4_open_weight_row(block->bank, block->expert, block->first_row + first + row);
        sum_rows(step, rows, count, inputs, first, sums);
    }
}

#endif
