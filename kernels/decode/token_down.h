/* One token's down and combine in one kernel, as the host sees it. */
#ifndef MOE4_KERNELS_DECODE_TOKEN_DOWN_H
#define MOE4_KERNELS_DECODE_TOKEN_DOWN_H

#include "kernels/formats/packing.h"
#include "kernels/layer/combine.h"

enum { MOE4_TOKEN_DOWN_ROUTES = 16, MOE4_TOKEN_DOWN_HEADER_BYTES = 384 };

/* The grid has a CTA for each `tiles`, which is a power of two within a panel. The routes and
 * everything that `combine` reads but d must be final before the PDL wait. */
typedef struct moe4_token_down_params {
    moe4_routes routes;
    moe4_gemm gemm;
    moe4_combine_params combine;
    int32_t tiles;
} moe4_token_down_params;

/* Shared memory has a header, d for the most routes, and then each route's h and weights. Gives
 * where those of `routes` routes end. */
MOE4_INLINE int32_t moe4_token_down_bytes(const moe4_packed *packed, int32_t tiles,
                                          int32_t routes) {
    return MOE4_TOKEN_DOWN_HEADER_BYTES + 2 * MOE4_TOKEN_DOWN_ROUTES * tiles * MOE4_TILE_ROWS +
           routes * packed->units * (2 * MOE4_UNIT_COLUMNS + tiles * packed->unit_bytes);
}

#endif
