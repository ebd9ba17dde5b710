/* How vLLM deals a call's routes into Marlin's row blocks. Each expert's routes fill blocks of
 * their own, and the blocks are numbered in the order of the experts. */
#ifndef MOE4_CPU_MARLIN_BATCH_H
#define MOE4_CPU_MARLIN_BATCH_H

#include "common/core/layer.h"

/* One that is zeroed, or that a failure left, may be freed. */
typedef struct moe4_marlin_batch {
    int64_t routes;
    int block_size;    /* the routes that a block holds */
    bool uses_atomics; /* so an expert's routes come in any order; `blocks` has them ascending */
    int32_t *starts;   /* each expert's first block, and then the number of blocks */
    int32_t *blocks;   /* of each route that is not skipped */
} moe4_marlin_batch;

moe4_status moe4_marlin_batch_create(const moe4_layer *layer, const int32_t *ids, int64_t routes,
                                     moe4_marlin_batch *batch);
void moe4_marlin_batch_free(moe4_marlin_batch *batch);

#endif
