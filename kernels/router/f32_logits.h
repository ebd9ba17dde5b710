/* The kernels of a router in f32 as the host sees them, and the packing of its weights. */
#ifndef MOE4_KERNELS_ROUTER_F32_LOGITS_H
#define MOE4_KERNELS_ROUTER_F32_LOGITS_H

#include "common/numeric/split.h"
#include "kernels/formats/packing.h"
#include "kernels/kernels.h"

/* Weights are padded with zeros, to this multiple of rows and to whole segments of columns. */
enum { MOE4_F32_LOGITS_ROW_MULTIPLE = 32, MOE4_SPLIT_TILE_ROWS = 8 };

/* 8 rows by one segment, as B fragments: [term][pair of steps][lane][half of a step][column]. */
typedef struct moe4_split_tile {
    uint16_t terms[MOE4_SPLIT_TERMS][MOE4_SPLIT_SEGMENT / (2 * MOE4_TILE_DEPTH)][32][4][2];
} moe4_split_tile;

MOE4_INLINE int32_t moe4_split_segments(int32_t columns) {
    return (columns + MOE4_SPLIT_SEGMENT - 1) / MOE4_SPLIT_SEGMENT;
}

/* A row's four lanes hold the pairs 0, 2, 1 and 3 of each half of a step, as they do of x. */
MOE4_INLINE void moe4_pack_split_weight(moe4_split_tile *tile, int row, int column, float weight) {
    int pair = column / 2 % 4, lane = 4 * row + pair % 2 * 2 + pair / 2;
    for (int term = 0; term < MOE4_SPLIT_TERMS; term++)
        tile->terms[term][column / 32][lane][column / 8 % 4][column % 2] =
            moe4_split_term(weight, term);
}

/* The grid has a CTA for each `chunk_routes` tokens and `cta_rows` rows. */
typedef struct moe4_f32_logits_params {
    const moe4_split_tile *weights; /* [rows / 8][segments] */
    const float *biases;            /* one for each row, and then alpha */
    const uint16_t *x;
    float *logits;
    int32_t tokens, rows, columns;
} moe4_f32_logits_params;

MOE4_EXTERN const moe4_kernel moe4_f32_logits_16_kernel, moe4_f32_logits_64_kernel;

#endif
