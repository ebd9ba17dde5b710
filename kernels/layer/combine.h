/* The combine as the host sees it: a warp for each MOE4_COMBINE_WARP_COLUMNS of a row of y. */
#ifndef MOE4_KERNELS_LAYER_COMBINE_H
#define MOE4_KERNELS_LAYER_COMBINE_H

#include "common/core/shared_term.h"
#include "kernels/kernels.h"

enum { MOE4_COMBINE_WARP_COLUMNS = 256, MOE4_COMBINE_LINE_COLUMNS = 64 };

typedef struct moe4_combine_params {
    const void *d;        /* bf16 or f32, aligned to 16 bytes */
    const int32_t *ids;   /* NULL: no route is skipped */
    const float *weights; /* NULL: all are 1 */
    moe4_shared_term shared;
    uint16_t *y;
    int32_t tokens, top_k, hidden;
    bool shared_is_route;          /* a token's rows of d end in the shared term's, in bf16 */
    int32_t first_expert, experts; /* at least one, even without ids */
    bool d_is_f32;
    bool discards_d;    /* d is bf16 scratch whose rows are whole cache lines */
    bool follows_gemms; /* so the ids and weights are final before the PDL wait */
} moe4_combine_params;

MOE4_EXTERN const moe4_kernel moe4_combine_kernel;

#endif
