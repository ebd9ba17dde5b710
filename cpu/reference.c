/* The layer in float64, with libm's activations and no rounding to bf16. */
#include "cpu/reference.h"

#include "common/base/check.h"
#include "common/core/block.h"
#include "common/internal.h"
#include "common/numeric/bf16.h"
#include "cpu/batch.h"
#include "cpu/device.h"
#include "cpu/matmul_f64.h"
#include "cpu/weights.h"

#include <math.h>

/* The columns dequantized at a time. */
enum { DEPTH = 64 };

typedef double block_values[MOE4_BLOCK_INPUTS][MOE4_BLOCK_ROWS];

typedef struct reference {
    moe4_forward_args args;
    bool x_is_f64;
    double *y;                    /* NULL: there is no combine */
    const moe4_norm *expert_norm; /* in a block, of each d before the combine */
    const moe4_batch *batch;
} reference;

void moe4_reference_norm(const moe4_norm *norm, int64_t rows, int64_t columns, double *values) {
    for (double *row = values; norm && row < values + rows * columns; row += columns) {
        double squares = 0;
        for (int64_t i = 0; i < columns; i++) {
            double value = norm->scales_first ? row[i] * (double)norm->scales[i] : row[i];
            squares += value * value;
        }
        double rms = sqrt(squares / (double)columns + (double)norm->epsilon);
        for (int64_t i = 0; i < columns; i++)
            row[i] *= (double)norm->scales[i] / rms;
    }
}

/* A route's weight if it belongs on this side of the experts, else 1. */
static double weight_of(const reference *job, int64_t route, bool of_input) {
    const moe4_batch *batch = job->batch;
    if (!job->args.weights || batch->layer->weights_scale_input != of_input)
        return 1;
    return (double)job->args.weights[batch->first_token * batch->top_k + route];
}

/* A route's x, or its h for the down projection. */
static void load_input(const reference *job, moe4_projection projection, int64_t route,
                       int64_t column, int depth, double *input) {
    const moe4_batch *batch = job->batch;
    int64_t columns = batch->layer->banks[projection].columns;
    if (projection == MOE4_DOWN && !batch->layer->is_linear) {
        const double *h = batch->stages[MOE4_STAGE_H];
        memcpy(input, h + route * columns + column, (size_t)depth * sizeof *h);
        return;
    }
    int64_t first = (batch->first_token + route / batch->top_k) * columns + column;
    double weight = weight_of(job, route, true);
    const double *wide = job->args.x;
    const uint16_t *narrow = job->args.x;
    for (int64_t k = first; k < first + depth; k++)
        input[k - first] = weight * (job->x_is_f64 ? wide[k] : (double)moe4_bf16_to_f32(narrow[k]));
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
        for (int row = 0; row < block->rows; row++)
            moe4_bank_dequantize(bank, block->expert, block->first_row + row, column, depth,
                                 weights[row]);
        for (int i = 0; i < group->count; i++)
            load_input(job, projection, group->routes[i], column, depth, inputs[i]);
        moe4_matmul_f64(group->count, block->rows, depth, 1, inputs[0], DEPTH, weights[0], DEPTH,
                        values[0], MOE4_BLOCK_ROWS);
    }
    return group;
}

static void gate_up_task(const void *context, int64_t task) {
    const reference *job = context;
    moe4_row_block block;
    block_values g, u;
    if (job->batch->layer->has_gate)
        project(job, MOE4_GATE, task, &block, g);
    else
        memset(g, 0, sizeof g);
    const moe4_group *group = project(job, MOE4_UP, task, &block, u);
    store(job->batch->stages[MOE4_STAGE_G], group, &block, g);
    store(job->batch->stages[MOE4_STAGE_U], group, &block, u);
    for (int i = 0; i < group->count; i++)
        for (int row = 0; row < block.rows; row++)
            u[i][row] = moe4_reference_activation(job->batch->layer, g[i][row], u[i][row]);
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
    double *d = batch->stages[MOE4_STAGE_D];
    double *y = job->y + (batch->first_token + token) * layer->hidden;
    memset(y, 0, (size_t)layer->hidden * sizeof *y);
    for (int64_t route = token * batch->top_k; route < (token + 1) * batch->top_k; route++) {
        if (moe4_batch_expert(batch, route) < 0)
            continue;
        moe4_reference_norm(job->expert_norm, 1, layer->hidden, d + route * layer->hidden);
        for (int64_t column = 0; column < layer->hidden; column++)
            y[column] += weight_of(job, route, false) * d[route * layer->hidden + column];
    }
}

static void run_batch(const moe4_batch *batch, const void *context) {
    const moe4_layer *layer = batch->layer;
    reference job = *(const reference *)context;
    job.batch = batch;
    int threads = moe4_as_cpu(layer->device)->threads;
    int64_t d_work = batch->held_routes * layer->hidden * MOE4_SCALAR_COST;
    int64_t work = d_work * layer->intermediate;
    moe4_parallel_for(threads, moe4_batch_task_count(batch, MOE4_UP), work, gate_up_task, &job);
    moe4_parallel_for(threads, moe4_batch_task_count(batch, MOE4_DOWN), work, down_task, &job);
    if (job.y)
        moe4_parallel_for(threads, batch->tokens, d_work, combine_task, &job);
}

static moe4_status check_sizes(moe4_op op, const moe4_layer *layer, const moe4_forward_args *args) {
    if (layer->device->table->operators[MOE4_OP_FORWARD] != moe4_cpu_layer)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "the float64 reference needs a layer on the CPU");
    moe4_call call = {.op = op,
                      .layer = layer,
                      .dims = {[MOE4_DIM_TOKENS] = args->tokens, [MOE4_DIM_TOP_K] = args->top_k}};
    moe4_signature signature;
    return moe4_resolve(&call, &signature);
}

static moe4_status run(const moe4_layer *layer, const reference *job, double *const *stages) {
    moe4_batching all = {
        .layer = layer, .tokens = job->args.tokens, .top_k = job->args.top_k, .ids = job->args.ids};
    MOE4_TRY(moe4_check_pointer("x", job->args.x));
    for (int stage = 0; stage < MOE4_COMMON_STAGE_COUNT; stage++)
        all.buffers[stage] = (moe4_route_buffer){stages ? stages[stage] : NULL, sizeof(double),
                                                 stage >= MOE4_STAGE_H};
    return moe4_for_each_batch(&all, run_batch, job);
}

static moe4_status run_routed(const moe4_layer *layer, reference job, double *const *stages,
                              double *y) {
    MOE4_TRY(check_sizes(MOE4_OP_FORWARD, layer, &job.args));
    if (job.args.tokens == 0)
        return MOE4_OK;
    MOE4_TRY(moe4_check_pointer("ids", job.args.ids));
    MOE4_TRY(moe4_check_pointer("weights", job.args.weights));
    MOE4_TRY(moe4_check_pointer("y", y));
    job.y = y;
    return run(layer, &job, stages);
}

static moe4_status run_dense(const moe4_layer *layer, int64_t tokens, const void *x, bool x_is_f64,
                             double *y) {
    reference job = {.args = {.tokens = tokens, .top_k = 1, .x = x}, .x_is_f64 = x_is_f64};
    MOE4_TRY(check_sizes(layer->is_linear ? MOE4_OP_LINEAR_F32 : MOE4_OP_MLP, layer, &job.args));
    if (tokens == 0)
        return MOE4_OK;
    MOE4_TRY(moe4_check_pointer("y", y));
    return run(layer, &job, (double *[MOE4_COMMON_STAGE_COUNT]){[MOE4_STAGE_D] = y});
}

moe4_status moe4_reference_forward(const moe4_layer *layer, const moe4_forward_args *args,
                                   double *const *stages, double *y) {
    MOE4_TRY(moe4_check_pointer("layer", layer));
    MOE4_TRY(moe4_check_pointer("args", args));
    return run_routed(layer, (reference){.args = *args}, stages, y);
}

moe4_status moe4_reference_dense(const moe4_layer *layer, int64_t tokens, const void *x,
                                 double *y) {
    MOE4_TRY(moe4_check_pointer("layer", layer));
    return run_dense(layer, tokens, x, false, y);
}

moe4_status moe4_reference_wide(const moe4_layer *layer, const moe4_forward_args *args,
                                const double *x, double *y) {
    MOE4_TRY(moe4_check_pointer("layer", layer));
    MOE4_TRY(moe4_check_pointer("args", args));
    if (layer->is_linear)
        return run_dense(layer, args->tokens, x, true, y);
    reference job = {.args = *args, .x_is_f64 = true};
    job.args.x = x;
    return run_routed(layer, job, NULL, y);
}

moe4_status moe4_reference_routed(const moe4_layer *layer, const moe4_forward_args *args,
                                  const double *x, double *y) {
    reference job = {
        .args = *args, .x_is_f64 = x != NULL, .expert_norm = moe4_norm_of(layer, MOE4_NORM_EXPERT)};
    job.args.x = x ? x : args->x;
    return run_routed(layer, job, NULL, y);
}
