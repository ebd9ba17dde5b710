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
