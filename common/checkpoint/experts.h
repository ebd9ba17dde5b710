/* The experts of one layer of a checkpoint, as banks that point into its mapped files. */
#ifndef MOE4_CHECKPOINT_EXPERTS_H
#define MOE4_CHECKPOINT_EXPERTS_H

#include "common/checkpoint/config.h"
#include "common/checkpoint/shards.h"

typedef struct moe4_loaded_experts {
    moe4_bank banks[MOE4_PROJECTION_COUNT]; /* they own their arrays */
} moe4_loaded_experts;

/* `prefix` is how the tensors' names begin: "model.layers.3.mlp.experts.". Any tensor under it
 * that is not read is refused. After a failure `experts` is zeroed. */
moe4_status moe4_experts_load(moe4_shards *shards, const moe4_model_config *config,
                              const char *prefix, moe4_loaded_experts *experts);

void moe4_experts_free(moe4_loaded_experts *experts);

#endif
