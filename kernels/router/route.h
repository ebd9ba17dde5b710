/* The router's kernels as the host sees them. */
#ifndef MOE4_KERNELS_ROUTER_ROUTE_H
#define MOE4_KERNELS_ROUTER_ROUTE_H

#include "common/core/routing.h"
#include "common/numeric/split.h"
#include "kernels/formats/packing.h"
#include "kernels/kernels.h"

enum { MOE4_TOP_K_WARPS = 4 };

/* A warp takes a token, and a CTA has room for the keys of MOE4_MAX_EXPERTS experts. */
MOE4_INLINE int moe4_top_k_cta_tokens(int experts) {
    if (experts <= MOE4_MAX_EXPERTS / MOE4_TOP_K_WARPS)
        return MOE4_TOP_K_WARPS;
    return experts <= MOE4_MAX_EXPERTS / 2 ? 2 : 1;
}

MOE4_EXTERN const moe4_kernel moe4_top_k_kernel; /* takes a moe4_routing */

enum {
    MOE4_LOGITS_TOKENS = 8,
    MOE4_LOGITS_ROUTED_EXPERTS = 128 /* a tile for each CTA of a cluster */
};

/* The grid has a CTA for each tile of a GEMM with bf16 weights and the f32 epilogue. To route as
 * well, the CTAs must be one cluster, of two or more. */
typedef struct moe4_logits_params {
    moe4_gemm gemm;
    int32_t tokens;
    moe4_routing routing; /* of these logits; without ids, it does not route */
} moe4_logits_params;

/* Shared memory holds all of K: a tile's weights, each input with 16 bytes more, and room to read a
 * unit too far. */
MOE4_INLINE int64_t moe4_logits_smem_bytes(int64_t units, int64_t tokens) {
    int64_t row_bytes = units * MOE4_UNIT_COLUMNS * (int64_t)sizeof(uint16_t);
    return MOE4_TILE_ROWS * row_bytes + tokens * (row_bytes + 16) + (int64_t)sizeof(moe4_bf16_unit);
}

MOE4_EXTERN const moe4_kernel moe4_logits_kernel;

/* Weights are padded with zeros, to this multiple of rows and to whole segments of columns. */
enum { MOE4_F32_LOGITS_ROW_MULTIPLE = 64 };

MOE4_INLINE int32_t moe4_f32_logits_padded_columns(int32_t columns) {
    return (columns + MOE4_SPLIT_SEGMENT - 1) / MOE4_SPLIT_SEGMENT * MOE4_SPLIT_SEGMENT;
}

/* The grid has a CTA for each `chunk_routes` tokens and `cta_rows` rows. */
typedef struct moe4_f32_logits_params {
    const float *weights;
    const float *biases; /* one for each row, and then alpha */
    const uint16_t *x;
    float *logits;
    int32_t tokens, rows, columns;
} moe4_f32_logits_params;

MOE4_EXTERN const moe4_kernel moe4_f32_logits_kernel, moe4_f32_logits_split_k_kernel;

/* The grid has a CTA for each token. */
typedef struct moe4_router_norm_params {
    const uint16_t *x;
    const float *weights;
    uint16_t *y;
    int32_t hidden;
    float epsilon;
    bool scales_first;
} moe4_router_norm_params;

MOE4_EXTERN const moe4_kernel moe4_router_norm_kernel;

#endif
