/* The unit of a projection's work: a block of one expert's rows, summed against a few inputs. */
#ifndef MOE4_CPU_SUMS_H
#define MOE4_CPU_SUMS_H

#include "common/tables/peers.h"
#include "cpu/fp4_block.h"
#include "cpu/segments.h"
#include "cpu/strand.h"

#include <stdbool.h>

/* A weight is decoded once for all of a block's inputs, and an input once for all its rows. These
 * make both a small share, and keep the block's chains in L1. */
enum { MOE4_BLOCK_ROWS = 64, MOE4_BLOCK_INPUTS = 64 };

typedef struct moe4_row_block {
    const moe4_bank *bank;
    int32_t expert;
    int64_t first_row;
    int rows;
    const moe4_strand *strand; /* only in chains; NULL: every column, as it is stored */
} moe4_row_block;

enum { MOE4_NO_LANE = -1 };

/* One rounding of a sum: a tensor core's step, a lane's next term, or the addition of two lanes. */
typedef struct moe4_rounding {
    int64_t first_column, columns;
    int lane, added_lane; /* sums by segments have the total in lane 0, and a chain in 1 */
    int term;             /* of the weights, in split chains */
    float value;
} moe4_rounding;

typedef struct moe4_observer {
    void (*see)(void *context, moe4_rounding rounding);
    void *context;
} moe4_observer;

typedef struct moe4_inputs {
    int count;
    const uint16_t *rows[MOE4_BLOCK_INPUTS];         /* bf16 [the bank's columns] */
    const moe4_segment *segments[MOE4_BLOCK_INPUTS]; /* in their place, for promoted sums */
    const moe4_observer *observer; /* may be NULL; only for the plain path, on one row and input */
    const moe4_fp4_block *blocks[MOE4_BLOCK_INPUTS]; /* for the FP4 unit */
    const struct moe4_marlin_task *marlin;           /* for sums by warps */
    moe4_promotion promotion;
} moe4_inputs;

static inline void moe4_observe(const moe4_inputs *inputs, int64_t first_column, int columns,
                                int lane, int added_lane, float value) {
    if (inputs->observer)
        inputs->observer->see(inputs->observer->context,
                              (moe4_rounding){first_column, columns, lane, added_lane, 0, value});
}

/* The columns of each chain of a promoted sum, of which the last may have fewer. */
static inline int64_t moe4_chain_columns(moe4_promotion promotion) {
    return promotion.order == MOE4_PROMOTE_NEVER ? MOE4_MAX_WIDTH
                                                 : MOE4_SEGMENT_COLUMNS >> promotion.halvings;
}

/* Of 32 E4M3 columns that are widened to f16, the first 16 places take the first two of each four.
 * The f16 exponents of subnormals differ, but no bit is cut where one of them is the largest. */
static inline int moe4_widened_column(int place) {
    return place % 16 / 2 * 4 + place / 16 * 2 + place % 2;
}

/* Sets sums[input][row]. Only the sums by lanes of 2 hold alpha, and sums by lanes take only rows
 * that are a multiple of 16. */
typedef void moe4_sums_fn(const moe4_step_row *step, const moe4_row_block *block,
                          const moe4_inputs *inputs, float (*sums)[MOE4_BLOCK_ROWS]);

moe4_sums_fn moe4_chains_ref;
moe4_sums_fn moe4_lanes2_ref;
moe4_sums_fn moe4_lanes16_ref;
moe4_sums_fn moe4_promoted_ref;
moe4_sums_fn moe4_fp4_chains_ref;

/* The sums of f32 weights, made of a path's `chains`. */
void moe4_split_chains(moe4_sums_fn *chains, const moe4_step_row *step, const moe4_row_block *block,
                       const moe4_inputs *inputs, float (*sums)[MOE4_BLOCK_ROWS]);

/* Only on x86-64, and only if moe4_has_avx2(). */
moe4_sums_fn moe4_chains_avx2;
moe4_sums_fn moe4_lanes2_avx2;
moe4_sums_fn moe4_lanes16_avx2;
moe4_sums_fn moe4_promoted_avx2;
moe4_sums_fn moe4_fp4_chains_avx2;

/* Their sums use FMA too, which came with AVX2. */
static inline bool moe4_has_avx2(void) {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
    return false;
#endif
}

/* Only on x86-64, and only if moe4_has_avx512(). */
moe4_sums_fn moe4_chains_avx512;
moe4_sums_fn moe4_promoted_avx512;

static inline bool moe4_has_avx512(void) {
#ifdef __x86_64__
    return moe4_has_avx2() && __builtin_cpu_supports("avx512f") &&
           __builtin_cpu_supports("avx512bw");
#else
    return false;
#endif
}

/* The bf16 operands of 16 columns of the block's `row`, from a `column` that is a multiple of 16.
 */
void moe4_decode_ref(const moe4_row_block *block, int row, int64_t column, uint16_t *operands);

/* ---- Chains of f16 operands, which only the grouped GEMM has ---- */

typedef struct moe4_f16_tile {
    const uint16_t *x; /* [rows, depth] */
    const uint16_t *w; /* [depth, columns] */
    int64_t depth, w_stride;
    int rows, columns; /* at most MOE4_BLOCK_INPUTS and MOE4_BLOCK_ROWS */
} moe4_f16_tile;

/* Sets sums[row][column]. The last step is padded with zeros. */
typedef void moe4_f16_chains_fn(const moe4_step_row *step, const moe4_f16_tile *tile,
                                float (*sums)[MOE4_BLOCK_ROWS]);

moe4_f16_chains_fn moe4_f16_chains_ref;
moe4_f16_chains_fn moe4_f16_chains_avx2; /* only if moe4_has_avx2() */

/* The definition of one of the tile's sums. */
float moe4_f16_chain(const moe4_step_row *step, const moe4_f16_tile *tile, int row, int column);

#endif
