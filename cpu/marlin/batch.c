#include "cpu/marlin/batch.h"

#include "common/base/error.h"
#include "cpu/batch.h"

#include <stdlib.h>

/* Below these, vLLM's sort gives each thread every n-th route, and counts without atomics. */
enum { FEW_ROUTES = 1023, FEW_EXPERTS = 64, LEAST_THREADS = 32 };

static int choose_size(int64_t routes, int32_t experts) {
    int size = 8;
    while (size < 64 && (double)routes / experts / size >= 0.9)
        size += size < 16 ? 8 : 16;
    return size;
}

static void deal(const moe4_layer *layer, const int32_t *ids, int32_t *counts,
                 moe4_marlin_batch *batch) {
    int size = batch->block_size;
    for (int64_t route = 0; route < batch->routes; route++)
        if (moe4_holds_id(layer->first_expert, layer->experts, ids[route]))
            counts[ids[route] - layer->first_expert]++;
    for (int32_t expert = 0; expert < layer->experts; expert++) {
        batch->starts[expert + 1] = batch->starts[expert] + (counts[expert] + size - 1) / size;
        counts[expert] = 0;
    }
    int threads = batch->uses_atomics              ? 1
                  : layer->experts > LEAST_THREADS ? layer->experts
                                                   : LEAST_THREADS;
    for (int thread = 0; thread < threads; thread++)
        for (int64_t route = thread; route < batch->routes; route += threads) {
            if (!moe4_holds_id(layer->first_expert, layer->experts, ids[route]))
                continue;
            int32_t expert = ids[route] - layer->first_expert;
            batch->blocks[route] = batch->starts[expert] + counts[expert]++ / size;
        }
}

moe4_status moe4_marlin_batch_create(const moe4_layer *layer, const int32_t *ids, int64_t routes,
                                     moe4_marlin_batch *batch) {
    *batch =
        (moe4_marlin_batch){.routes = routes,
                            .block_size = choose_size(routes, layer->experts),
                            .uses_atomics = routes > FEW_ROUTES || layer->experts > FEW_EXPERTS,
                            .starts = calloc((size_t)layer->experts + 1, sizeof *batch->starts),
                            .blocks = calloc((size_t)routes + 1, sizeof *batch->blocks)};
    int32_t *counts = calloc((size_t)layer->experts, sizeof *counts);
    bool allocated = batch->starts && batch->blocks && counts;
    if (allocated)
        deal(layer, ids, counts, batch);
    free(counts);
    return allocated ? MOE4_OK
                     : MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for Marlin's row blocks");
}

void moe4_marlin_batch_free(moe4_marlin_batch *batch) {
    free(batch->starts);
    free(batch->blocks);
    *batch = (moe4_marlin_batch){0};
}
