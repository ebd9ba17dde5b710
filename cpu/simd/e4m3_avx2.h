/* The operands of the vector paths' promoted sums. */
#ifndef MOE4_CPU_SIMD_E4M3_AVX2_H
#define MOE4_CPU_SIMD_E4M3_AVX2_H

#include "common/numeric/mxfp4_fold.h"
#include "cpu/simd/decode_avx2.h"

/* A code's rank is its exponent field, at least 1, plus this; 0 for a zero, and 255 for NaN. A
 * product's is the saturating sum of two, which with a zero is below that of every other term. */
enum { MOE4_RANK_BIAS = 32 };

typedef struct moe4_e4m3_tables {
    float magnitudes[256];
    uint32_t ranks[256];                         /* in every byte */
    uint8_t folded[MOE4_FOLD_ONLY_ZERO + 1][16]; /* by drop and E2M1 code */
} moe4_e4m3_tables;

const moe4_e4m3_tables *moe4_get_e4m3_tables(void);

/* to[k * stride + i] gets the operand at `column + k` of rows[i], for 32 columns and 16 rows. Rows
 * from `count` on, and columns that the bank lacks, give zeros. */
MOE4_AVX2 void moe4_e4m3_columns_avx2(const moe4_weight_row *rows, int count, int64_t column,
                                      uint8_t *to, int64_t stride);

#endif
