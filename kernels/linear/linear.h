/* The kernels for a block's dense bf16 matrices, as the host sees them: the router, the shared
 * expert and its gate. */
#ifndef MOE4_KERNELS_LINEAR_LINEAR_H
#define MOE4_KERNELS_LINEAR_LINEAR_H

#include "common/core/routing.h"
#include "kernels/kernels.h"

enum {
    MOE4_LINEAR_GEMMS = 3,
    MOE4_LINEAR_KERNELS = 4,
    MOE4_LINEAR_ROUTED_EXPERTS = 256 /* a tile for each CTA of the largest cluster */
};

/* Up to three GEMMs, none of which reads another's output. Each `chunk_routes` tokens have
 * `chunk_ctas` CTAs, of which GEMM i takes those from ends[i - 1] to ends[i], `cta_rows` each. */
typedef struct moe4_linear_params {
    moe4_gemm gemms[MOE4_LINEAR_GEMMS];
    int32_t ends[MOE4_LINEAR_GEMMS]; /* those of absent GEMMs repeat the last */
    int32_t chunk_ctas;
    int32_t tokens;
    /* Of the first GEMM's logits. Only the first kernel routes, and only if this has ids. That
     * GEMM's CTAs must then be one cluster, of two or more, and `chunk_ctas` whole clusters. */
    moe4_routing routing;
} moe4_linear_params;

/* Each takes more tokens and rows at a time than the one before. */
MOE4_EXTERN const moe4_kernel moe4_linear_kernels[MOE4_LINEAR_KERNELS];

#endif
