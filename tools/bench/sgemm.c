#include "tools/bench/sgemm.h"

#include "cpu/parallel.h"

#include <cblas.h>
#include <stdlib.h>

/* No value is subnormal, so none changes the time. */
static float *ordinary_values(int64_t count) {
    float *values = malloc((size_t)count * sizeof *values);
    for (int64_t i = 0; values && i < count; i++)
        values[i] = (float)(i & 31) - 15.5f;
    return values;
}

static int64_t row_floats(const moe4_sgemm_layer *layer) {
    return layer->hidden + 2 * layer->intermediate;
}

moe4_status moe4_sgemm_open(moe4_sgemm_layer *layer, const moe4_case *call) {
    const int32_t *ids = call->inputs[MOE4_LAYER_IDS];
    layer->experts = call->desc.down->experts;
    layer->hidden = call->desc.down->rows;
    layer->intermediate = call->desc.down->columns;
    layer->routes = call->dims[MOE4_DIM_TOKENS] * call->dims[MOE4_DIM_TOP_K];
    for (int64_t route = 0; route < layer->routes; route++)
        layer->starts[ids[route] + 1]++;
    for (int64_t expert = 0; expert < layer->experts; expert++)
        layer->starts[expert + 1] += layer->starts[expert];
    layer->weights = ordinary_values(MOE4_PROJECTION_COUNT * layer->experts * layer->hidden *
                                     layer->intermediate);
    layer->inputs = ordinary_values(layer->routes * row_floats(layer));
    layer->outputs = ordinary_values(layer->routes * row_floats(layer));
    if (!layer->weights || !layer->inputs || !layer->outputs)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for sgemm's weights and rows in f32");
    return MOE4_OK;
}

void moe4_sgemm_close(moe4_sgemm_layer *layer) {
    free(layer->weights);
    free(layer->inputs);
    free(layer->outputs);
}

typedef struct products {
    const moe4_sgemm_layer *layer;
    bool weights_first;
} products;

/* One projection of one expert. */
static void multiply(const void *context, int64_t task) {
    const products *job = context;
    const moe4_sgemm_layer *layer = job->layer;
    int64_t expert = task / MOE4_PROJECTION_COUNT, projection = task % MOE4_PROJECTION_COUNT;
    int64_t first = layer->starts[expert] * row_floats(layer);
    int count = (int)(layer->starts[expert + 1] - layer->starts[expert]);
    int rows = (int)(projection == MOE4_DOWN ? layer->hidden : layer->intermediate);
    int depth = (int)(projection == MOE4_DOWN ? layer->intermediate : layer->hidden);
    const float *w = layer->weights + task * rows * depth, *x = layer->inputs + first;
    float *y = layer->outputs + first + projection * count * layer->intermediate;
    if (count == 0)
        return;
    if (job->weights_first)
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, rows, count, depth, 1, w, depth, x,
                    depth, 0, y, count);
    else
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, count, rows, depth, 1, x, depth, w,
                    depth, 0, y, rows);
}

/* The oracle's threads take whole products, which OpenBLAS's own would have to split. */
void moe4_sgemm_run(const moe4_sgemm_layer *layer, bool weights_first, int threads) {
    products job = {layer, weights_first};
    int own_threads = openblas_get_num_threads();
    openblas_set_num_threads(1);
    moe4_parallel_for(threads, MOE4_PROJECTION_COUNT * layer->experts, INT64_MAX, multiply, &job);
    openblas_set_num_threads(own_threads);
}

const char *moe4_sgemm_kernels(void) {
    return openblas_get_corename();
}
