/* Every tensor of the result and its shard, settled before a weight is read. */
#ifndef MOE4_QUANTIZE_PLAN_H
#define MOE4_QUANTIZE_PLAN_H

#include "common/checkpoint/listing.h"
#include "common/quantize/quantize.h"
#include "common/quantize/reader.h"

/* Copies one tensor, or quantizes one layer. */
typedef struct moe4_step {
    const moe4_tensor *copied; /* NULL for a layer */
    bool adds_one;             /* to each value that it copies */
    int32_t layer;
    size_t first_tensor;
    size_t bytes; /* that it writes */
    size_t shard;
} moe4_step;

typedef struct moe4_plan {
    moe4_step *steps; /* and one more, which only marks the end of the tensors */
    size_t step_count;
    moe4_tensor *tensors; /* which own their names, and have no data */
    size_t tensor_count;
    moe4_quantize_summary summary;
    moe4_buffer step_memory, tensor_memory;
} moe4_plan;

/* Free the plan after a failure too. */
moe4_status moe4_plan_make(const moe4_quantize_request *request, moe4_checkpoint *checkpoint,
                           moe4_plan *plan);
void moe4_plan_free(moe4_plan *plan);

typedef struct moe4_shard_name {
    char text[64];
} moe4_shard_name;

moe4_shard_name moe4_plan_shard_name(const moe4_plan *plan, size_t shard);

#endif
