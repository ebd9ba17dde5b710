#include "cpu/batch.h"

#include "common/core/error.h"
#include "cpu/parallel.h"

#include <stdlib.h>
#include <string.h>

/* Of h and d together. A batch has at least one token, whatever that takes. */
enum { BATCH_BYTES = 32 << 20 };

typedef struct scratch {
    int32_t *order;  /* the held routes, by expert */
    int32_t *starts; /* where each expert's begin, and one more */
    moe4_group *groups;
    char *stages[MOE4_STAGE_COUNT]; /* h and d, unless they are tapped */
} scratch;

static size_t stage_width(const moe4_layer *layer, int stage) {
    return (size_t)(stage == MOE4_STAGE_D ? layer->hidden : layer->intermediate);
}

static bool allocate(scratch *memory, const moe4_layer *layer, size_t routes, void *const *taps,
                     size_t element_bytes) {
    size_t experts = (size_t)layer->experts;
    memory->order = malloc(routes * sizeof *memory->order);
    memory->starts = malloc((experts + 1) * sizeof *memory->starts);
    memory->groups = malloc((routes / MOE4_BLOCK_INPUTS + experts) * sizeof *memory->groups);
    for (int stage = MOE4_STAGE_H; stage <= MOE4_STAGE_D; stage++) {
        if (taps[stage])
            continue;
        memory->stages[stage] = malloc(routes * stage_width(layer, stage) * element_bytes);
        if (!memory->stages[stage])
            return false;
    }
    return memory->order && memory->starts && memory->groups;
}

static void release(scratch *memory) {
    free(memory->order);
    free(memory->starts);
    free(memory->groups);
    for (int stage = 0; stage < MOE4_STAGE_COUNT; stage++)
        free(memory->stages[stage]);
}

static bool is_held(const moe4_batch *batch, int64_t route) {
    return moe4_holds_id(batch->layer->first_expert, batch->layer->experts, batch->ids[route]);
}

/* A counting sort, which is stable since it fills each expert's range from its end. */
static void sort_routes(const moe4_batch *batch, int32_t *order, int32_t *starts) {
    const moe4_layer *layer = batch->layer;
    int32_t routes = (int32_t)(batch->tokens * batch->top_k);
    memset(starts, 0, ((size_t)layer->experts + 1) * sizeof *starts);
    for (int32_t route = 0; route < routes; route++)
        if (is_held(batch, route))
            starts[batch->ids[route] - layer->first_expert]++;
    for (int32_t expert = 0; expert < layer->experts; expert++)
        starts[expert + 1] += starts[expert];
    for (int32_t route = routes - 1; route >= 0; route--)
        if (is_held(batch, route))
            order[--starts[batch->ids[route] - layer->first_expert]] = route;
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

moe4_status moe4_for_each_batch(const moe4_call *call, void *const *taps, size_t element_bytes,
                                moe4_batch_fn *run, const void *context) {
    const moe4_layer *layer = call->layer;
    const int32_t *ids = call->tensors[MOE4_LAYER_IDS];
    int64_t tokens = call->dims[MOE4_DIM_TOKENS];
    int64_t top_k = call->dims[MOE4_DIM_TOP_K];
    int64_t token_bytes = top_k * (layer->hidden + layer->intermediate) * (int64_t)element_bytes;
    int64_t stride = moe4_min(tokens, (BATCH_BYTES + token_bytes - 1) / token_bytes);

    scratch memory = {0};
    bool allocated = allocate(&memory, layer, (size_t)(stride * top_k), taps, element_bytes);
    for (int64_t first = 0; allocated && first < tokens; first += stride) {
        moe4_batch batch = {.layer = layer,
                            .top_k = top_k,
                            .first_token = first,
                            .tokens = moe4_min(stride, tokens - first),
                            .ids = ids + first * top_k};
        group_routes(&batch, &memory);
        for (int stage = 0; stage < MOE4_STAGE_COUNT; stage++)
            batch.stages[stage] = taps[stage] ? open_tap(&batch, taps[stage],
                                                         stage_width(layer, stage) * element_bytes)
                                              : memory.stages[stage];
        run(&batch, context);
    }
    release(&memory);
    return allocated ? MOE4_OK : MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for h and d");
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
                              (int)moe4_min(MOE4_BLOCK_ROWS, bank->rows - first_row)};
    return group;
}
