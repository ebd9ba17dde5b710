/* A run of a call's tokens, short enough to bound memory, with its routes grouped by expert and
 * cut into tasks. */
#ifndef MOE4_CPU_BATCH_H
#define MOE4_CPU_BATCH_H

#include "common/core/layer.h"
#include "common/tables/operators.h"
#include "cpu/sums.h"

/* Up to MOE4_BLOCK_INPUTS routes of one expert, ascending, numbered from the batch's first. */
typedef struct moe4_group {
    int32_t expert;
    int count;
    const int32_t *routes;
} moe4_group;

typedef struct moe4_batch {
    const moe4_layer *layer;
    int64_t top_k;
    int64_t first_token;
    int64_t tokens;
    const int32_t *ids; /* the batch's own */
    int64_t held_routes;
    int64_t group_count;
    moe4_group *groups;
    void *stages[MOE4_STAGE_COUNT]; /* the batch's own; h and d are never NULL */
} moe4_batch;

typedef void moe4_batch_fn(const moe4_batch *batch, const void *context);

/* Runs `run` on each batch of a checked call of a layer. Each of `taps` holds a whole stage in
 * elements of `element_bytes`, or is NULL. The rows of skipped routes are zeroed here. */
moe4_status moe4_for_each_batch(const moe4_call *call, void *const *taps, size_t element_bytes,
                                moe4_batch_fn *run, const void *context);

/* A projection has one task for each group and block of rows. */
int64_t moe4_batch_task_count(const moe4_batch *batch, moe4_projection projection);
const moe4_group *moe4_batch_task(const moe4_batch *batch, moe4_projection projection, int64_t task,
                                  moe4_row_block *block);

static inline bool moe4_holds_id(int32_t first_expert, int64_t experts, int32_t id) {
    return id >= first_expert && (int64_t)id - first_expert < experts;
}

#endif
