#include "cpu/batch.h"

#include "common/base/error.h"
#include "common/base/parallel.h"

#include <stdlib.h>
#include <string.h>

/* The needed buffers of a batch take this much together. A batch has at least one token, whatever
 * that takes. */
enum { BATCH_BYTES = 32 << 20 };

typedef struct scratch {
    int32_t *order;  /* the held routes, by expert */
    int32_t *starts; /* where each expert's begin, and one more */
    moe4_group *groups;
    char *stages[MOE4_BUFFER_COUNT]; /* the needed ones that the caller lacks */
} scratch;

static size_t row_bytes_of(const moe4_batching *all, int buffer) {
    bool is_intermediate = buffer <= MOE4_STAGE_H || buffer == MOE4_STAGE_DOWN_INPUT ||
                           buffer == MOE4_BUFFER_H_SEGMENTS ||
                           buffer == MOE4_BUFFER_FP4_BLOCKS + MOE4_DOWN;
    int64_t columns = is_intermediate ? all->layer->intermediate : all->layer->hidden;
    int64_t elements = buffer >= MOE4_BUFFER_X_SEGMENTS   ? moe4_segment_count(columns)
                       : buffer >= MOE4_BUFFER_FP4_BLOCKS ? columns / MOE4_NVFP4_BLOCK
                                                          : columns;
    return (size_t)elements * all->buffers[buffer].element_bytes;
}

static bool allocate(scratch *memory, const moe4_batching *all, size_t routes) {
    size_t experts = (size_t)all->layer->experts;
    memory->order = malloc(routes * sizeof *memory->order);
    memory->starts = malloc((experts + 1) * sizeof *memory->starts);
    memory->groups = malloc((routes / MOE4_BLOCK_INPUTS + experts) * sizeof *memory->groups);
    for (int buffer = 0; buffer < MOE4_BUFFER_COUNT; buffer++) {
        if (all->buffers[buffer].whole || !all->buffers[buffer].is_needed)
            continue;
        memory->stages[buffer] = malloc(routes * row_bytes_of(all, buffer));
        if (!memory->stages[buffer])
            return false;
    }
    return memory->order && memory->starts && memory->groups;
}

static void release(scratch *memory) {
    free(memory->order);
    free(memory->starts);
    free(memory->groups);
    for (int buffer = 0; buffer < MOE4_BUFFER_COUNT; buffer++)
        free(memory->stages[buffer]);
}

int32_t moe4_batch_expert(const moe4_batch *batch, int64_t route) {
    const moe4_layer *layer = batch->layer;
    if (!batch->ids)
        return 0;
    int32_t id = batch->ids[route];
    return moe4_holds_id(layer->first_expert, layer->experts, id) ? id - layer->first_expert : -1;
}

static bool is_held(const moe4_batch *batch, int64_t route) {
    return moe4_batch_expert(batch, route) >= 0;
}

/* A counting sort, which is stable since it fills each expert's range from its end. */
static void sort_routes(const moe4_batch *batch, int32_t *order, int32_t *starts) {
    const moe4_layer *layer = batch->layer;
    int32_t routes = (int32_t)(batch->tokens * batch->top_k);
    memset(starts, 0, ((size_t)layer->experts + 1) * sizeof *starts);
    for (int32_t route = 0; route < routes; route++)
        if (is_held(batch, route))
            starts[moe4_batch_expert(batch, route)]++;
    for (int32_t expert = 0; expert < layer->experts; expert++)
        starts[expert + 1] += starts[expert];
    for (int32_t route = routes - 1; route >= 0; route--)
        if (is_held(batch, route))
            order[--starts[moe4_batch_expert(batch, route)]] = route;
}

static void group_routes(moe4_batch *batch, const scratch *memory) {
    const int32_t *starts = memory->starts;
    sort_routes(batch, memory->order, memory->starts);
    batch->held_routes = starts[batch->layer->experts];
    batch->groups = memory->groups;
    for (int32_t expert = 0; expert < batch->layer->experts; expert++)
        for (int32_t at = starts[expert]; at < starts[expert + 1]; at += MOE4_BLOCK_INPUTS) {
            int count = (int)moe4_min(MOE4_BLOCK_INPUTS, starts[expert + 1] - at);
            batch->groups[batch->group_count++] = (moe4_group){expert, count, memory->order + at};
        }
}

/* The batch's part of a tap, with the rows of skipped routes zeroed. */
static char *open_tap(const moe4_batch *batch, char *tap, size_t row_bytes) {
    char *rows = tap + (size_t)(batch->first_token * batch->top_k) * row_bytes;
    for (int64_t route = 0; route < batch->tokens * batch->top_k; route++)
        if (!is_held(batch, route))
            memset(rows + (size_t)route * row_bytes, 0, row_bytes);
    return rows;
}

static int64_t batch_tokens(const moe4_batching *all) {
    int64_t token_bytes = 0;
    for (int buffer = 0; buffer < MOE4_BUFFER_COUNT; buffer++)
        if (all->buffers[buffer].is_needed)
            token_bytes += all->top_k * (int64_t)row_bytes_of(all, buffer);
    int64_t most = (BATCH_BYTES + token_bytes) / (token_bytes + 1);
    if (all->tokens <= most || all->is_one_batch)
        return all->tokens;
    /* Batches have even sizes: a short last one would decode every expert again for a few tokens.
     */
    int64_t batches = (all->tokens - 1) / most + 1;
    return (all->tokens + batches - 1) / batches;
}

moe4_status moe4_for_each_batch(const moe4_batching *all, moe4_batch_fn *run, const void *context) {
    int64_t stride = batch_tokens(all);
    scratch memory = {0};
    bool allocated = allocate(&memory, all, (size_t)(stride * all->top_k));
    for (int64_t first = 0; allocated && first < all->tokens; first += stride) {
        moe4_batch batch = {.layer = all->layer,
                            .top_k = all->top_k,
                            .first_token = first,
                            .tokens = moe4_min(stride, all->tokens - first),
                            .ids = all->ids ? all->ids + first * all->top_k : NULL};
        group_routes(&batch, &memory);
        for (int buffer = 0; buffer < MOE4_BUFFER_COUNT; buffer++) {
            char *whole = all->buffers[buffer].whole;
            batch.stages[buffer] =
                whole ? open_tap(&batch, whole, row_bytes_of(all, buffer)) : memory.stages[buffer];
        }
        run(&batch, context);
    }
    release(&memory);
    return allocated ? MOE4_OK : MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for a layer's stages");
}

static int64_t row_blocks(const moe4_bank *bank) {
    return (bank->rows + MOE4_BLOCK_ROWS - 1) / MOE4_BLOCK_ROWS;
}

int64_t moe4_batch_task_count(const moe4_batch *batch, moe4_projection projection) {
    return batch->group_count * row_blocks(&batch->layer->banks[projection]);
}

const moe4_group *moe4_batch_task(const moe4_batch *batch, moe4_projection projection, int64_t task,
                                  moe4_row_block *block) {
    const moe4_bank *bank = &batch->layer->banks[projection];
    const moe4_group *group = &batch->groups[task / row_blocks(bank)];
    int64_t first_row = task % row_blocks(bank) * MOE4_BLOCK_ROWS;
    *block = (moe4_row_block){bank, group->expert, first_row,
                              (int)moe4_min(MOE4_BLOCK_ROWS, bank->rows - first_row), NULL};
    return group;
}
