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

/* A buffer has a row for each route. They are the stages, d once more for when it stays f32, the
 * FP4 blocks of each projection's input, and the segments of x and of h. */
enum {
    MOE4_BUFFER_D_F32 = MOE4_STAGE_COUNT,
    MOE4_BUFFER_FP4_BLOCKS,
    MOE4_BUFFER_X_SEGMENTS = MOE4_BUFFER_FP4_BLOCKS + MOE4_PROJECTION_COUNT,
    MOE4_BUFFER_H_SEGMENTS,
    MOE4_BUFFER_COUNT
};

typedef struct moe4_route_buffer {
    void *whole; /* the caller's, for all tokens; may be NULL */
    size_t element_bytes;
    bool is_needed; /* even if the caller has none */
} moe4_route_buffer;

typedef struct moe4_batching {
    const moe4_layer *layer;
    int64_t tokens;
    int64_t top_k;
    const int32_t *ids; /* NULL: every route goes to the layer's first expert */
    bool is_one_batch;  /* whatever memory that takes */
    moe4_route_buffer buffers[MOE4_BUFFER_COUNT];
} moe4_batching;

typedef struct moe4_batch {
    const moe4_layer *layer;
    int64_t top_k;
    int64_t first_token;
    int64_t tokens;
    const int32_t *ids; /* the batch's own, or NULL */
    int64_t held_routes;
    int64_t group_count;
    moe4_group *groups;
    void *stages[MOE4_BUFFER_COUNT]; /* the batch's own; NULL if neither given nor needed */
} moe4_batch;

typedef void moe4_batch_fn(const moe4_batch *batch, const void *context);

/* Runs `run` on each batch of at least one token. The rows of skipped routes in the caller's
 * buffers are zeroed here. */
moe4_status moe4_for_each_batch(const moe4_batching *all, moe4_batch_fn *run, const void *context);

/* Which of the layer's experts a route goes to, or -1 if it is skipped. */
int32_t moe4_batch_expert(const moe4_batch *batch, int64_t route);

/* A projection has one task for each group and block of rows. */
int64_t moe4_batch_task_count(const moe4_batch *batch, moe4_projection projection);
const moe4_group *moe4_batch_task(const moe4_batch *batch, moe4_projection projection, int64_t task,
                                  moe4_row_block *block);

static inline bool moe4_holds_id(int32_t first_expert, int64_t experts, int32_t id) {
    return id >= first_expert && (int64_t)id - first_expert < experts;
}

#endif
