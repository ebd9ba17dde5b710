/* The layer in float64, with libm's activations and no rounding to bf16. */
#include "common/core/check.h"
#include "common/internal.h"
#include "common/numeric/bf16.h"
#include "cpu/batch.h"
#include "cpu/device.h"
#include "cpu/parallel.h"

#include <cblas.h>
#include <math.h>

/* The columns dequantized at a time. OpenBLAS runs so small a product on the calling thread, so
 * its threads do not compete with ours. */
enum { DEPTH = 64 };

/* OpenBLAS has buffers for only so many callers at once. */
enum { MOST_THREADS = 32 };

typedef double block_values[MOE4_BLOCK_INPUTS][MOE4_BLOCK_ROWS];

typedef struct reference {
    const moe4_forward_args *args;
    double *y;
    const moe4_batch *batch;
} reference;

static double activate(moe4_activation activation, double x) {
    const double sqrt_2_over_pi = 0.79788456080286535588;
    switch (activation) {
    default:
    case MOE4_ACTIVATION_SILU:
        return x / (1 + exp(-x));
    case MOE4_ACTIVATION_GELU_TANH: /* 1 + tanh(z) is 2 / (1 + e^-2z), which does not cancel */
        return x / (1 + exp(-2 * sqrt_2_over_pi * (x + 0.044715 * x * x * x)));
    }
    return (double)NAN;
}

static void dequantize(const moe4_row_block *block, int64_t column, int depth,
                       double (*weights)[DEPTH]) {
    double alpha = (double)moe4_bank_alpha(block->bank, block->expert);
    for (int row = 0; row < block->rows; row++)
        for (int k = 0; k < depth; k += MOE4_STEP_DEPTH) {
            uint16_t operands[MOE4_STEP_DEPTH];
            moe4_decode_ref(block, row, column + k, operands);
            for (int i = 0; i < MOE4_STEP_DEPTH; i++)
                weights[row][k + i] = (double)moe4_bf16_to_f32(operands[i]) * alpha;
        }
}

/* A route's x, or its h for the down projection. */
static void load_input(const reference *job, moe4_projection projection, int64_t route,
                       int64_t column, int depth, double *input) {
    const moe4_batch *batch = job->batch;
    if (projection == MOE4_DOWN) {
        const double *h = batch->stages[MOE4_STAGE_H];
        memcpy(input, h + route * batch->layer->intermediate + column, (size_t)depth * sizeof *h);
        return;
    }
    const uint16_t *x = job->args->x;
    x += (batch->first_token + route / batch->top_k) * batch->layer->hidden + column;
    for (int k = 0; k < depth; k++)
        input[k] = (double)moe4_bf16_to_f32(x[k]);
}

/* `stage` may be NULL. */
static void store(double *stage, const moe4_group *group, const moe4_row_block *block,
                  block_values values) {
    for (int i = 0; stage && i < group->count; i++)
        memcpy(stage + group->routes[i] * block->bank->rows + block->first_row, values[i],
               (size_t)block->rows * sizeof *stage);
}

static const moe4_group *project(const reference *job, moe4_projection projection, int64_t task,
                                 moe4_row_block *block, block_values values) {
    const moe4_group *group = moe4_batch_task(job->batch, projection, task, block);
    const moe4_bank *bank = block->bank;
    for (int i = 0; i < group->count; i++)
        for (int row = 0; row < block->rows; row++)
            values[i][row] =
                bank->biases ? (double)bank->biases[block->expert][block->first_row + row] : 0;
    for (int64_t column = 0; column < bank->columns; column += DEPTH) {
        double weights[MOE4_BLOCK_ROWS][DEPTH];
        double inputs[MOE4_BLOCK_INPUTS][DEPTH];
        int depth = (int)moe4_min(DEPTH, bank->columns - column);
        dequantize(block, column, depth, weights);
        for (int i = 0; i < group->count; i++)
            load_input(job, projection, group->routes[i], column, depth, inputs[i]);
        cblas_dgemm(CblasRowMajor, CblasNoTrans, CblasTrans, group->count, block->rows, depth, 1,
                    inputs[0], DEPTH, weights[0], DEPTH, 1, values[0], MOE4_BLOCK_ROWS);
    }
    return group;
}

static void gate_up_task(const void *context, int64_t task) {
    const reference *job = context;
    moe4_row_block block;
    block_values g;
    block_values u;
    const moe4_group *group = project(job, MOE4_GATE, task, &block, g);
    project(job, MOE4_UP, task, &block, u);
    store(job->batch->stages[MOE4_STAGE_G], group, &block, g);
    store(job->batch->stages[MOE4_STAGE_U], group, &block, u);
    for (int i = 0; i < group->count; i++)
        for (int row = 0; row < block.rows; row++)
            u[i][row] *= activate(job->batch->layer->activation, g[i][row]);
    store(job->batch->stages[MOE4_STAGE_H], group, &block, u);
}

static void down_task(const void *context, int64_t task) {
    const reference *job = context;
    moe4_row_block block;
    block_values d;
    const moe4_group *group = project(job, MOE4_DOWN, task, &block, d);
    store(job->batch->stages[MOE4_STAGE_D], group, &block, d);
}

static void combine_task(const void *context, int64_t token) {
    const reference *job = context;
    const moe4_batch *batch = job->batch;
    const moe4_layer *layer = batch->layer;
    const float *weights = job->args->weights + batch->first_token * batch->top_k;
    const double *d = batch->stages[MOE4_STAGE_D];
    double *y = job->y + (batch->first_token + token) * layer->hidden;
    memset(y, 0, (size_t)layer->hidden * sizeof *y);
    for (int64_t route = token * batch->top_k; route < (token + 1) * batch->top_k; route++)
        if (moe4_holds_id(layer->first_expert, layer->experts, batch->ids[route]))
            for (int64_t column = 0; column < layer->hidden; column++)
                y[column] += (double)weights[route] * d[route * layer->hidden + column];
}

static void run_batch(const moe4_batch *batch, const void *context) {
    const moe4_layer *layer = batch->layer;
    reference job = *(const reference *)context;
    job.batch = batch;
    int threads =
        (int)moe4_min(moe4_thread_count(moe4_as_cpu(layer->device)->threads), MOST_THREADS);
    int64_t d_work = batch->held_routes * layer->hidden * MOE4_SCALAR_COST;
    int64_t work = d_work * layer->intermediate;
    moe4_parallel_for(threads, moe4_batch_task_count(batch, MOE4_GATE), work, gate_up_task, &job);
    moe4_parallel_for(threads, moe4_batch_task_count(batch, MOE4_DOWN), work, down_task, &job);
    moe4_parallel_for(threads, batch->tokens, d_work, combine_task, &job);
}

moe4_status moe4_reference_forward(const moe4_layer *layer, const moe4_forward_args *args,
                                   double *const *stages, double *y) {
    MOE4_TRY(moe4_check_pointer("layer", layer));
    MOE4_TRY(moe4_check_pointer("args", args));
    if (layer->device->table->operators[MOE4_OP_FORWARD] != moe4_cpu_layer)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "the float64 reference needs a layer on the CPU");
    moe4_call call = {.layer = layer,
                      .dims = {[MOE4_DIM_TOKENS] = args->tokens, [MOE4_DIM_TOP_K] = args->top_k},
                      .tensors = {[MOE4_LAYER_IDS] = (void *)args->ids}};
    moe4_signature signature;
    MOE4_TRY(moe4_resolve(&call, &signature));
    if (args->tokens == 0)
        return MOE4_OK;
    MOE4_TRY(moe4_check_pointer("x", args->x));
    MOE4_TRY(moe4_check_pointer("ids", args->ids));
    MOE4_TRY(moe4_check_pointer("weights", args->weights));
    MOE4_TRY(moe4_check_pointer("y", y));

    void *taps[MOE4_STAGE_COUNT] = {0};
    for (int stage = 0; stages && stage < MOE4_STAGE_COUNT; stage++)
        taps[stage] = stages[stage];
    reference job = {.args = args};
    job.y = y;
    return moe4_for_each_batch(&call, taps, sizeof(double), run_batch, &job);
}
