/* The oracle of a layer: it interprets the recipe, and leaves only the sums to the device's path.
 * No switch on a rule has a default, so the compiler points at what a new one needs. */
#include "common/numeric/activation.h"
#include "common/numeric/nvfp4_quantize.h"
#include "cpu/batch.h"
#include "cpu/combine.h"
#include "cpu/device.h"
#include "cpu/peers/peer.h"

typedef float block_values[MOE4_BLOCK_INPUTS][MOE4_BLOCK_ROWS];

typedef struct oracle {
    const moe4_cpu_device *cpu;
    const moe4_batch *batch;
    const uint16_t *x;    /* the batch's own */
    const float *weights; /* the batch's own; NULL: all are 1 */
} oracle;

/* The stage that holds a projection's input, where each route has one of its own. */
static const moe4_stage input_stages[MOE4_PROJECTION_COUNT] = {
    MOE4_STAGE_GATE_INPUT, MOE4_STAGE_UP_INPUT, MOE4_STAGE_DOWN_INPUT};

static bool weighs_input(const moe4_layer *layer, moe4_projection projection) {
    return projection != MOE4_DOWN && layer->weights_scale_input;
}

static bool has_own_inputs(const moe4_layer *layer, moe4_projection projection) {
    return moe4_layer_traits(layer, projection).quantizes_input || weighs_input(layer, projection);
}

/* A route's x, or its h for the down projection. */
static const uint16_t *source_of(const oracle *job, moe4_projection projection, int64_t route) {
    const moe4_batch *batch = job->batch;
    int64_t columns = batch->layer->banks[projection].columns;
    if (projection == MOE4_DOWN && !batch->layer->is_linear)
        return (const uint16_t *)batch->stages[MOE4_STAGE_H] + route * columns;
    return job->x + route / batch->top_k * columns;
}

static uint16_t *own_input_of(const moe4_batch *batch, moe4_projection projection, int64_t route) {
    int64_t columns = projection == MOE4_DOWN ? batch->layer->intermediate : batch->layer->hidden;
    return (uint16_t *)batch->stages[input_stages[projection]] + route * columns;
}

static int segment_buffer(moe4_projection projection) {
    return projection == MOE4_DOWN ? MOE4_BUFFER_H_SEGMENTS : MOE4_BUFFER_X_SEGMENTS;
}

static moe4_segment *segments_of(const moe4_batch *batch, moe4_projection projection,
                                 int64_t route) {
    return (moe4_segment *)batch->stages[segment_buffer(projection)] +
           route * moe4_segment_count(batch->layer->banks[projection].columns);
}

/* NULL unless the projection runs on the FP4 unit. */
static moe4_fp4_block *blocks_of(const moe4_batch *batch, moe4_projection projection,
                                 int64_t route) {
    moe4_fp4_block *blocks = batch->stages[MOE4_BUFFER_FP4_BLOCKS + projection];
    return blocks ? blocks + route * batch->layer->banks[projection].columns / MOE4_NVFP4_BLOCK
                  : NULL;
}

/* What a route's input rule starts from. */
static const uint16_t *weighted_source_of(const oracle *job, moe4_projection projection,
                                          int64_t route) {
    const uint16_t *source = source_of(job, projection, route);
    if (!weighs_input(job->batch->layer, projection))
        return source;
    uint16_t *input = own_input_of(job->batch, projection, route);
    for (int64_t k = 0; k < job->batch->layer->hidden; k++)
        input[k] = job->weights
                       ? moe4_f32_to_bf16(job->weights[route] * moe4_bf16_to_f32(source[k]))
                       : source[k];
    return input;
}

static void prepare_input(const oracle *job, moe4_projection projection, int64_t route) {
    const moe4_batch *batch = job->batch;
    const moe4_bank *bank = &batch->layer->banks[projection];
    int32_t expert = moe4_batch_expert(batch, route);
    if (expert < 0)
        return;
    const uint16_t *source = weighted_source_of(job, projection, route);
    float input_scale = moe4_layer_input_scale(batch->layer, projection, expert);
    switch (moe4_layer_recipe(batch->layer, projection)->input) {
    case MOE4_INPUT_BF16:
        break;
    case MOE4_INPUT_NVFP4:
        if (blocks_of(batch, projection, route))
            moe4_quantize_fp4_blocks(source, bank->columns, input_scale,
                                     blocks_of(batch, projection, route));
        for (int64_t k = 0; k < bank->columns; k += MOE4_NVFP4_BLOCK)
            moe4_nvfp4_round_block(source + k, input_scale,
                                   own_input_of(batch, projection, route) + k);
        break;
    case MOE4_INPUT_E4M3:
        if (projection != MOE4_GATE) /* which comes after up, and reads up's */
            moe4_quantize_segments(source, bank->columns, bank->input_scaling, input_scale,
                                   segments_of(batch, projection, route));
        if (batch->stages[input_stages[projection]])
            moe4_show_segments(segments_of(batch, projection, route), bank->columns,
                               own_input_of(batch, projection, route));
        break;
    }
}

static void prepare_x_task(const void *context, int64_t route) {
    const oracle *job = context;
    const moe4_batch *batch = job->batch;
    prepare_input(job, MOE4_UP, route);
    if (batch->layer->has_gate)
        prepare_input(job, MOE4_GATE, route);
    else if (batch->stages[MOE4_STAGE_GATE_INPUT])
        memset(own_input_of(batch, MOE4_GATE, route), 0,
               (size_t)batch->layer->hidden * sizeof(uint16_t));
}

static void prepare_h_task(const void *context, int64_t route) {
    prepare_input(context, MOE4_DOWN, route);
}

static float round_to_bf16(float value) {
    return moe4_bf16_to_f32(moe4_f32_to_bf16(value));
}

/* Applies alpha and the bias, which may be NULL. */
static float scale(moe4_scale_rule rule, float sum, float alpha, const float *bias) {
    switch (rule) {
    case MOE4_SCALE_AFTER_SUM:
        break;
    case MOE4_SCALE_AFTER_ROUNDING:
        sum = round_to_bf16(sum);
        break;
    case MOE4_SCALE_IN_WEIGHTS:
        alpha = 1.0f;
        break;
    }
    return bias ? fmaf(sum, alpha, *bias) : sum * alpha;
}

/* Sets `values` to one task's results, which no round rule has touched yet. */
static const moe4_group *project(const oracle *job, moe4_projection projection, int64_t task,
                                 moe4_row_block *block, block_values values) {
    const moe4_layer *layer = job->batch->layer;
    const moe4_projection_recipe *recipe = moe4_layer_recipe(layer, projection);
    const moe4_group *group = moe4_batch_task(job->batch, projection, task, block);
    moe4_inputs inputs = {.count = group->count};
    bool has_segments = moe4_layer_traits(layer, projection).has_segments;
    for (int i = 0; i < group->count; i++)
        if (has_segments)
            inputs.segments[i] = segments_of(job->batch, projection, group->routes[i]);
        else
            inputs.rows[i] = has_own_inputs(layer, projection)
                                 ? own_input_of(job->batch, projection, group->routes[i])
                                 : source_of(job, projection, group->routes[i]);
    for (int i = 0; i < group->count; i++)
        inputs.blocks[i] = blocks_of(job->batch, projection, group->routes[i]);
    moe4_cpu_sum(job->cpu->path, recipe->sum, &moe4_profiles[job->cpu->device.profile], block,
                 &inputs, values);

    const float *const *biases = block->bank->biases;
    const float *bias = biases ? biases[block->expert] + block->first_row : NULL;
    float alpha = moe4_layer_alpha(layer, projection, block->expert);
    for (int i = 0; i < group->count; i++)
        for (int row = 0; row < block->rows; row++)
            values[i][row] = scale(recipe->scale, values[i][row], alpha, bias ? bias + row : NULL);
    return group;
}

/* Rounds to bf16. `stage` may be NULL. */
static void store(uint16_t *stage, const moe4_group *group, const moe4_row_block *block,
                  block_values values) {
    for (int i = 0; stage && i < group->count; i++) {
        uint16_t *to = stage + group->routes[i] * block->bank->rows + block->first_row;
        for (int row = 0; row < block->rows; row++)
            to[row] = moe4_f32_to_bf16(values[i][row]);
    }
}

/* Stores unrounded values. `stage` may be NULL. */
static void store_f32(float *stage, const moe4_group *group, const moe4_row_block *block,
                      block_values values) {
    for (int i = 0; stage && i < group->count; i++) {
        float *to = stage + group->routes[i] * block->bank->rows + block->first_row;
        for (int row = 0; row < block->rows; row++)
            to[row] = isnan(values[i][row]) ? moe4_f32_from_bits(MOE4_F32_NAN) : values[i][row];
    }
}

static float activate(const moe4_layer *layer, float g, float u) {
    switch (layer->variant->recipe->gate_up.round) {
    case MOE4_ROUND_BF16:
        g = round_to_bf16(g);
        u = round_to_bf16(u);
        break;
    case MOE4_ROUND_NONE:
        break;
    }
    return layer->has_gate ? moe4_gated(&layer->gating, g, u) : moe4_activate(layer->activation, u);
}

static void gate_up_task(const void *context, int64_t task) {
    const oracle *job = context;
    const moe4_batch *batch = job->batch;
    moe4_row_block block;
    block_values g, u, h;
    if (batch->layer->has_gate)
        project(job, MOE4_GATE, task, &block, g);
    else
        memset(g, 0, sizeof g);
    const moe4_group *group = project(job, MOE4_UP, task, &block, u);
    for (int i = 0; i < group->count; i++)
        for (int row = 0; row < block.rows; row++)
            h[i][row] = activate(batch->layer, g[i][row], u[i][row]);
    store(batch->stages[MOE4_STAGE_G], group, &block, g);
    store(batch->stages[MOE4_STAGE_U], group, &block, u);
    store(batch->stages[MOE4_STAGE_H], group, &block, h);
}

static void down_task(const void *context, int64_t task) {
    const oracle *job = context;
    moe4_row_block block;
    block_values d;
    const moe4_group *group = project(job, MOE4_DOWN, task, &block, d);
    store(job->batch->stages[MOE4_STAGE_D], group, &block, d);
    store_f32(job->batch->stages[MOE4_BUFFER_D_F32], group, &block, d);
}

static bool keeps_d_in_f32(const moe4_layer *layer) {
    return !moe4_layer_traits(layer, MOE4_DOWN).rounds_result;
}

static void combine_batch(const oracle *job, const moe4_call *call) {
    const moe4_batch *batch = job->batch;
    const moe4_layer *layer = batch->layer;
    uint16_t *y = call->tensors[MOE4_LAYER_Y];
    moe4_combination combination = {
        .d = batch->stages[keeps_d_in_f32(layer) ? MOE4_BUFFER_D_F32 : MOE4_STAGE_D],
        .d_is_f32 = keeps_d_in_f32(layer),
        .ids = batch->ids,
        .weights = layer->weights_scale_input ? NULL : job->weights,
        .shared = moe4_shared_term_from(call->shared, batch->first_token, layer->hidden),
        .y = y + batch->first_token * layer->hidden,
        .tokens = batch->tokens,
        .top_k = batch->top_k,
        .hidden = layer->hidden,
        .first_expert = layer->first_expert,
        .experts = layer->experts};
    moe4_combine_ref(&combination, job->cpu->threads);
}

/* Prepares the inputs of `projection` if they are each route's own, and then runs its tasks. */
static void run_phase(const oracle *job, moe4_projection projection, moe4_task_fn *prepare,
                      moe4_task_fn *run) {
    const moe4_batch *batch = job->batch;
    const moe4_bank *bank = &batch->layer->banks[projection];
    bool is_pair = projection == MOE4_UP && batch->layer->has_gate;
    int64_t inputs = batch->held_routes * bank->columns * (is_pair ? 2 : 1);
    if (has_own_inputs(batch->layer, projection))
        moe4_parallel_for(job->cpu->threads, batch->tokens * batch->top_k,
                          inputs * MOE4_SCALAR_COST, prepare, job);
    moe4_parallel_for(job->cpu->threads, moe4_batch_task_count(batch, projection),
                      inputs * bank->rows * job->cpu->path->product_cost, run, job);
}

static void run_batch(const moe4_batch *batch, const void *context) {
    const moe4_call *call = context;
    const moe4_layer *layer = batch->layer;
    const uint16_t *x = call->tensors[MOE4_LAYER_X];
    const float *weights = call->tensors[MOE4_LAYER_WEIGHTS];
    int64_t width = layer->banks[layer->is_linear ? MOE4_DOWN : MOE4_UP].columns;
    oracle job = {moe4_as_cpu(layer->device), batch, x + batch->first_token * width,
                  weights ? weights + batch->first_token * batch->top_k : NULL};
    if (!layer->is_linear)
        run_phase(&job, MOE4_UP, prepare_x_task, gate_up_task);
    run_phase(&job, MOE4_DOWN, prepare_h_task, down_task);
    if (call->op == MOE4_OP_FORWARD)
        combine_batch(&job, call);
}

moe4_status moe4_cpu_layer(moe4_device *device, const moe4_call *call) {
    (void)device;
    const moe4_layer *layer = call->layer;
    if (moe4_peer_rules_of(layer->variant))
        return moe4_cpu_peer_layer(call);
    moe4_batching all = {.layer = layer,
                         .tokens = call->dims[MOE4_DIM_TOKENS],
                         .top_k = call->dims[MOE4_DIM_TOP_K],
                         .ids = call->tensors[MOE4_LAYER_IDS]};
    for (int stage = 0; stage < MOE4_STAGE_COUNT; stage++)
        all.buffers[stage] = (moe4_route_buffer){call->tensors[MOE4_LAYER_G + stage],
                                                 sizeof(uint16_t), stage == MOE4_STAGE_H};
    for (moe4_projection p = 0; p < MOE4_PROJECTION_COUNT; p++) {
        bool has_segments = moe4_layer_traits(layer, p).has_segments;
        all.buffers[segment_buffer(p)] =
            (moe4_route_buffer){NULL, sizeof(moe4_segment), has_segments};
        all.buffers[MOE4_BUFFER_FP4_BLOCKS + p] = (moe4_route_buffer){
            NULL, sizeof(moe4_fp4_block), moe4_layer_recipe(layer, p)->sum == MOE4_SUM_FP4_UNIT};
        all.buffers[input_stages[p]].is_needed =
            moe4_layer_has(layer, p) &&
            (has_segments ? weighs_input(layer, p) : has_own_inputs(layer, p));
    }
    all.buffers[MOE4_BUFFER_D_F32].element_bytes = sizeof(float);
    if (call->op == MOE4_OP_FORWARD)
        all.buffers[keeps_d_in_f32(layer) ? MOE4_BUFFER_D_F32 : MOE4_STAGE_D].is_needed = true;
    return moe4_for_each_batch(&all, run_batch, call);
}

moe4_status moe4_cpu_linear(moe4_device *device, const moe4_call *call) {
    (void)device;
    void *y = call->tensors[MOE4_LAYER_Y];
    moe4_batching all = {.layer = call->layer, .tokens = call->dims[MOE4_DIM_TOKENS], .top_k = 1};
    if (call->op == MOE4_OP_LINEAR_F32)
        all.buffers[MOE4_BUFFER_D_F32] = (moe4_route_buffer){y, sizeof(float), true};
    else
        all.buffers[MOE4_STAGE_D] = (moe4_route_buffer){y, sizeof(uint16_t), true};
    return moe4_for_each_batch(&all, run_batch, call);
}
