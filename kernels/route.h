/* The router's kernels as the host sees them. */
#ifndef MOE4_KERNELS_ROUTE_H
#define MOE4_KERNELS_ROUTE_H

#include "common/block/routing.h"
#include "kernels/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { MOE4_TOP_K_WARPS = 4 };

/* A warp takes a token, and a block has room for the keys of MOE4_MAX_EXPERTS experts. */
MOE4_INLINE int moe4_top_k_block_tokens(int experts) {
    if (experts <= MOE4_MAX_EXPERTS / MOE4_TOP_K_WARPS)
        return MOE4_TOP_K_WARPS;
    return experts <= MOE4_MAX_EXPERTS / 2 ? 2 : 1;
}

extern const moe4_kernel moe4_top_k_kernel; /* takes a moe4_routing */

/* A block for each token. */
typedef struct moe4_router_norm_params {
    const uint16_t *x;
    const float *weights;
    uint16_t *y;
    int32_t hidden;
    float epsilon;
} moe4_router_norm_params;

extern const moe4_kernel moe4_router_norm_kernel;

#ifdef __cplusplus
}
#endif

#endif
