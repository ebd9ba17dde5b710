/* The oracle of a layer under another project's kernel: the stages in turn, as its launches are. */
#include "common/base/error.h"
#include "cpu/batch.h"
#include "cpu/combine.h"
#include "cpu/peers/peer.h"

#include <stdatomic.h>

typedef struct oracle {
    moe4_peer_call peer;
    const moe4_call *call;
    const moe4_batch *batch;
    moe4_projection projection; /* the one that is running */
    atomic_bool *lacks_memory;
} oracle;

static const moe4_stage outputs[MOE4_PROJECTION_COUNT] = {MOE4_STAGE_G, MOE4_STAGE_U, MOE4_STAGE_D};

static bool quantizes(const moe4_layer *layer) {
    return moe4_layer_traits(layer, MOE4_UP).has_segments;
}

/* NULL if the batch lacks the stage. */
static uint16_t *row_of(const moe4_batch *batch, moe4_stage stage, int64_t route) {
    bool is_intermediate = stage <= MOE4_STAGE_H || stage == MOE4_STAGE_DOWN_INPUT;
    uint16_t *rows = batch->stages[stage];
    return rows ? rows +
                      route * (is_intermediate ? batch->layer->intermediate : batch->layer->hidden)
                : NULL;
}

static moe4_segment *segments_of(const moe4_batch *batch, moe4_projection projection,
                                 int64_t route) {
    int buffer = projection == MOE4_DOWN ? MOE4_BUFFER_H_SEGMENTS : MOE4_BUFFER_X_SEGMENTS;
    return (moe4_segment *)batch->stages[buffer] +
           route * moe4_segment_count(batch->layer->banks[projection].columns);
}

/* NULL if the call has none, and all are 1. */
static const float *weight_of(const oracle *job, int64_t route) {
    const float *weights = job->call->tensors[MOE4_LAYER_WEIGHTS];
    return weights ? weights + job->batch->first_token * job->batch->top_k + route : NULL;
}

static const uint16_t *x_of(const oracle *job, int64_t route) {
    const moe4_batch *batch = job->batch;
    return (const uint16_t *)job->call->tensors[MOE4_LAYER_X] +
           (batch->first_token + route / batch->top_k) * batch->layer->hidden;
}

static const uint16_t *source_of(const oracle *job, moe4_projection projection, int64_t route) {
    if (projection == MOE4_DOWN)
        return row_of(job->batch, MOE4_STAGE_H, route);
    return job->batch->layer->weights_scale_input ? row_of(job->batch, MOE4_STAGE_UP_INPUT, route)
                                                  : x_of(job, route);
}

/* ---- The tasks of a route ---- */

static void weigh_x_task(const void *context, int64_t route) {
    const oracle *job = context;
    const float *weight = weight_of(job, route);
    const uint16_t *x = x_of(job, route);
    uint16_t *weighted = row_of(job->batch, MOE4_STAGE_UP_INPUT, route);
    for (int64_t k = 0; k < job->batch->layer->hidden; k++)
        weighted[k] = moe4_peer_weigh_input(weight ? *weight : 1, x[k]);
}

static void activate_task(const void *context, int64_t route) {
    const oracle *job = context;
    const moe4_layer *layer = job->batch->layer;
    uint16_t *g = row_of(job->batch, MOE4_STAGE_G, route);
    const uint16_t *u = row_of(job->batch, MOE4_STAGE_U, route);
    uint16_t *h = row_of(job->batch, MOE4_STAGE_H, route);
    if (!layer->has_gate)
        memset(g, 0, (size_t)layer->intermediate * sizeof *g);
    for (int64_t k = 0; k < layer->intermediate; k++)
        h[k] = moe4_f32_to_bf16(moe4_peer_activate(&job->peer, g[k], u[k], NULL));
}

static void show_input(const oracle *job, moe4_projection projection, int64_t route) {
    const moe4_layer *layer = job->batch->layer;
    uint16_t *shown = row_of(job->batch, MOE4_STAGE_GATE_INPUT + projection, route);
    if (shown && moe4_layer_has(layer, projection))
        moe4_show_segments(segments_of(job->batch, projection, route),
                           layer->banks[projection].columns, shown);
    else if (shown)
        memset(shown, 0, (size_t)layer->hidden * sizeof *shown);
}

static void quantize_task(const void *context, int64_t route) {
    const oracle *job = context;
    moe4_peer_input input = {job->projection, source_of(job, job->projection, route),
                             row_of(job->batch, MOE4_STAGE_G, route),
                             row_of(job->batch, MOE4_STAGE_U, route)};
    moe4_peer_quantize(&job->peer, &input, segments_of(job->batch, job->projection, route));
    show_input(job, job->projection, route);
    if (job->projection == MOE4_UP)
        show_input(job, MOE4_GATE, route);
}

typedef struct route_tasks {
    const oracle *job;
    moe4_task_fn *run;
} route_tasks;

static void run_if_held(const void *context, int64_t route) {
    const route_tasks *tasks = context;
    if (moe4_batch_expert(tasks->job->batch, route) >= 0)
        tasks->run(tasks->job, route);
}

static void for_each_route(const oracle *job, moe4_task_fn *run) {
    const moe4_batch *batch = job->batch;
    int64_t values = batch->held_routes * batch->layer->banks[job->projection].columns;
    moe4_parallel_for(moe4_as_cpu(batch->layer->device)->threads, batch->tokens * batch->top_k,
                      values * MOE4_SCALAR_COST, run_if_held, &(route_tasks){job, run});
}

/* ---- Projections ---- */

static void finish_block(const oracle *job, const moe4_group *group, const moe4_row_block *stored,
                         const moe4_row_block *block, const moe4_inputs *inputs,
                         float (*sums)[MOE4_BLOCK_ROWS]) {
    bool weighs = moe4_peer_weighs(&job->peer, job->projection);
    for (int row = 0; row < block->rows; row++) {
        moe4_peer_factors factors = moe4_peer_factors_of(&job->peer, stored, block, row);
        for (int i = 0; i < group->count; i++) {
            int32_t route = group->routes[i];
            factors.input_scale = inputs->segments[i] ? inputs->segments[i]->scale : 1;
            factors.weight = weighs ? weight_of(job, route) : NULL;
            moe4_tracked v =
                moe4_peer_finish(&job->peer, &factors, (moe4_tracked){sums[i][row], 0}, NULL);
            row_of(job->batch, outputs[job->projection], route)[stored->first_row + row] =
                moe4_f32_to_bf16(v.value);
        }
    }
}

static void project_task(const void *context, int64_t task) {
    const oracle *job = context;
    const moe4_layer *layer = job->batch->layer;
    moe4_row_block stored;
    const moe4_group *group = moe4_batch_task(job->batch, job->projection, task, &stored);
    moe4_inputs inputs = {.count = group->count};
    for (int i = 0; i < group->count; i++)
        if (quantizes(layer))
            inputs.segments[i] = segments_of(job->batch, job->projection, group->routes[i]);
        else
            inputs.rows[i] = source_of(job, job->projection, group->routes[i]);
    float sums[MOE4_BLOCK_INPUTS][MOE4_BLOCK_ROWS];
    moe4_peer_weights weights;
    if (moe4_peer_weights_open(&job->peer, job->projection, &stored, &weights) &&
        moe4_peer_sum(&job->peer, moe4_as_cpu(layer->device)->path, job->projection, &weights.block,
                      &inputs, group->routes, sums))
        finish_block(job, group, &stored, &weights.block, &inputs, sums);
    else
        atomic_store(job->lacks_memory, true);
    moe4_peer_weights_close(&weights);
}

/* False if memory has run out, and the stage is not whole. */
static bool project(oracle *job, moe4_projection projection) {
    const moe4_batch *batch = job->batch;
    const moe4_cpu_device *cpu = moe4_as_cpu(batch->layer->device);
    const moe4_bank *bank = &batch->layer->banks[projection];
    job->projection = projection;
    moe4_parallel_for(cpu->threads, moe4_batch_task_count(batch, projection),
                      batch->held_routes * bank->columns * bank->rows * cpu->path->product_cost,
                      project_task, job);
    return !atomic_load(job->lacks_memory);
}

static float largest_h(const moe4_batch *batch) {
    float largest = 0;
    for (int64_t route = 0; route < batch->tokens * batch->top_k; route++)
        if (moe4_batch_expert(batch, route) >= 0)
            largest = fmaxf(largest, moe4_largest_magnitude(row_of(batch, MOE4_STAGE_H, route),
                                                            batch->layer->intermediate));
    return largest;
}

static void prepare_x(oracle *job) {
    job->projection = MOE4_UP;
    if (job->batch->layer->weights_scale_input)
        for_each_route(job, weigh_x_task);
    if (quantizes(job->batch->layer))
        for_each_route(job, quantize_task);
}

static void prepare_h(oracle *job) {
    job->projection = MOE4_DOWN;
    for_each_route(job, activate_task);
    if (job->peer.rules->quantizer.span == MOE4_SPAN_CALL)
        job->peer.of_h = largest_h(job->batch);
    if (quantizes(job->batch->layer))
        for_each_route(job, quantize_task);
}

/* ---- The combine ---- */

uint16_t moe4_peer_output(const moe4_peer_call *call, const moe4_peer_routes *routes,
                          const moe4_shared_term *shared, int64_t column) {
    float sum = moe4_peer_combine(call, routes, NULL).value;
    if (shared->d)
        sum = fmaf(moe4_shared_weight(*shared), moe4_bf16_to_f32(shared->d[column]),
                   moe4_bf16_rounded(sum));
    return moe4_f32_to_bf16(sum);
}

static void combine_task(const void *context, int64_t token) {
    const oracle *job = context;
    const moe4_batch *batch = job->batch;
    int64_t hidden = batch->layer->hidden, first = token * batch->top_k;
    uint16_t *y =
        (uint16_t *)job->call->tensors[MOE4_LAYER_Y] + (batch->first_token + token) * hidden;
    const uint16_t *d = row_of(batch, MOE4_STAGE_D, first);
    moe4_shared_term shared =
        moe4_shared_term_from(job->call->shared, batch->first_token + token, hidden);
    moe4_peer_routes routes = {.count = (int)batch->top_k};
    for (int slot = 0; slot < routes.count; slot++) {
        routes.is_held[slot] = moe4_batch_expert(batch, first + slot) >= 0;
        routes.weights[slot] = *weight_of(job, first + slot);
    }
    for (int64_t column = 0; column < hidden; column++) {
        for (int slot = 0; slot < routes.count; slot++)
            routes.d[slot] = routes.is_held[slot] ? moe4_bf16_to_f32(d[slot * hidden + column]) : 0;
        y[column] = moe4_peer_output(&job->peer, &routes, &shared, column);
    }
}

static void run_batch(const moe4_batch *batch, const void *context) {
    oracle job = *(const oracle *)context;
    const moe4_layer *layer = batch->layer;
    job.batch = batch;
    prepare_x(&job);
    if ((layer->has_gate && !project(&job, MOE4_GATE)) || !project(&job, MOE4_UP))
        return;
    prepare_h(&job);
    if (project(&job, MOE4_DOWN) && job.call->op == MOE4_OP_FORWARD)
        moe4_parallel_for(moe4_as_cpu(layer->device)->threads, batch->tokens,
                          batch->tokens * batch->top_k * layer->hidden * MOE4_SCALAR_COST,
                          combine_task, &job);
}

moe4_status moe4_run_peer(const moe4_call *call, const moe4_peer_call *peer) {
    const moe4_layer *layer = call->layer;
    moe4_batching all = {.layer = layer,
                         .tokens = call->dims[MOE4_DIM_TOKENS],
                         .top_k = call->dims[MOE4_DIM_TOP_K],
                         .ids = call->tensors[MOE4_LAYER_IDS],
                         .is_one_batch = moe4_peer_follows_batch(layer->variant->peer)};
    for (int stage = 0; stage < MOE4_STAGE_COUNT; stage++)
        all.buffers[stage] = (moe4_route_buffer){call->tensors[MOE4_LAYER_G + stage],
                                                 sizeof(uint16_t), stage <= MOE4_STAGE_D};
    all.buffers[MOE4_STAGE_UP_INPUT].is_needed = layer->weights_scale_input;
    all.buffers[MOE4_BUFFER_X_SEGMENTS] = all.buffers[MOE4_BUFFER_H_SEGMENTS] =
        (moe4_route_buffer){NULL, sizeof(moe4_segment), quantizes(layer)};
    atomic_bool lacks_memory = false;
    oracle job = {.peer = *peer, .call = call, .lacks_memory = &lacks_memory};
    MOE4_TRY(moe4_for_each_batch(&all, run_batch, &job));
    if (atomic_load(&lacks_memory))
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for a block of weights");
    return MOE4_OK;
}

moe4_status moe4_cpu_peer_layer(const moe4_call *call) {
    moe4_peer_call peer;
    moe4_status status = moe4_peer_call_of(call, &peer);
    if (status == MOE4_OK)
        status = moe4_run_peer(call, &peer);
    moe4_peer_call_close(&peer);
    return status;
}
