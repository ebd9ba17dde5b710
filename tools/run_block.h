/* One call of a block, from an IN file's tensors to its outputs in host memory. */
#ifndef MOE4_TOOLS_RUN_BLOCK_H
#define MOE4_TOOLS_RUN_BLOCK_H

#include "common/internal.h"
#include "tools/input.h"

/* One that is zeroed, or that a failure left, may be freed. */
typedef struct moe4_block_outputs {
    moe4_signature signature;
    void *tensors[MOE4_MAX_OPERANDS]; /* indexed like the operands; NULL if not computed */
} moe4_block_outputs;

/* The input's routes, if it has any, take the router's place. With `trace`, the outputs are every
 * stage that the layer has, as well as y. */
moe4_status moe4_run_block(const moe4_layer *layer, const moe4_input *input, moe4_schedule schedule,
                           bool trace, moe4_block_outputs *outputs);

void moe4_block_outputs_free(moe4_block_outputs *outputs);

#endif
