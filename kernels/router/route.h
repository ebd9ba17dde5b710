/* The router's kernels as the host sees them. */
#ifndef MOE4_KERNELS_ROUTER_ROUTE_H
#define MOE4_KERNELS_ROUTER_ROUTE_H

#include "common/core/routing.h"
#include "kernels/kernels.h"

enum { MOE4_TOP_K_WARPS = 4 };

/* A warp takes a token, and a CTA has room for the keys of MOE4_MAX_EXPERTS experts. */
MOE4_INLINE int moe4_top_k_cta_tokens(int experts) {
    if (experts <= MOE4_MAX_EXPERTS / MOE4_TOP_K_WARPS)
        return MOE4_TOP_K_WARPS;
    return experts <= MOE4_MAX_EXPERTS / 2 ? 2 : 1;
}

MOE4_EXTERN const moe4_kernel moe4_top_k_kernel; /* takes a moe4_routing */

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
