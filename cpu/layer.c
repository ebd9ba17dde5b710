/* The oracle of a layer: it interprets the recipe, and leaves only the sums to the device's path.
 * Each rule is a switch with no default, so the compiler points at all that a new one needs. */
#include "common/numeric/activation.h"
#include "common/numeric/bf16.h"
#include "cpu/batch.h"
#include "cpu/combine.h"
#include "cpu/device.h"
#include "cpu/parallel.h"

typedef float block_values[MOE4_BLOCK_INPUTS][MOE4_BLOCK_ROWS];

typedef struct oracle {
    const moe4_cpu_device *cpu;
    const moe4_recipe *recipe;
    const moe4_batch *batch;
    const uint16_t *x; /* the batch's own */
} oracle;

/* Route r reads row r / routes_per_row of `source`. */
static moe4_inputs gather(moe4_input_rule rule, const moe4_group *group, const uint16_t *source,
                          int64_t width, int64_t routes_per_row) {
    moe4_inputs inputs = {.count = group->count};
    switch (rule) {
    default:
    case MOE4_INPUT_BF16:
        for (int i = 0; i < group->count; i++)
            inputs.rows[i] = source + group->routes[i] / routes_per_row * width;
        break;
    }
    return inputs;
}

static void scale(moe4_scale_rule rule, const moe4_row_block *block, float *sums) {
    const moe4_bank *bank = block->bank;
    const float *bias = bank->biases ? bank->biases[block->expert] + block->first_row : NULL;
    float alpha = moe4_bank_alpha(bank, block->expert);
    switch (rule) {
    default:
    case MOE4_SCALE_AFTER_SUM:
        for (int row = 0; row < block->rows; row++)
            sums[row] = bias ? fmaf(sums[row], alpha, bias[row]) : sums[row] * alpha;
        break;
    }
}

static void round_values(moe4_round_rule rule, int count, float *values) {
    switch (rule) {
    default:
    case MOE4_ROUND_BF16:
        for (int i = 0; i < count; i++)
            values[i] = moe4_bf16_to_f32(moe4_f32_to_bf16(values[i]));
        break;
    }
}

static void project(const oracle *job, const moe4_projection_recipe *recipe,
                    const moe4_row_block *block, const moe4_inputs *inputs, block_values values) {
    job->cpu->path->sums[recipe->sum](&moe4_profiles[job->cpu->device.profile], block, inputs,
                                      values);
    for (int i = 0; i < inputs->count; i++) {
        scale(recipe->scale, block, values[i]);
        round_values(recipe->round, block->rows, values[i]);
    }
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

static void gate_up_task(const void *context, int64_t task) {
    const oracle *job = context;
    const moe4_batch *batch = job->batch;
    const moe4_projection_recipe *recipe = &job->recipe->gate_up;
    moe4_row_block gate;
    moe4_row_block up;
    const moe4_group *group = moe4_batch_task(batch, MOE4_GATE, task, &gate);
    moe4_batch_task(batch, MOE4_UP, task, &up);
    moe4_inputs x = gather(recipe->input, group, job->x, batch->layer->hidden, batch->top_k);

    block_values g;
    block_values u;
    block_values h;
    project(job, recipe, &gate, &x, g);
    project(job, recipe, &up, &x, u);
    for (int i = 0; i < group->count; i++)
        for (int row = 0; row < gate.rows; row++)
            h[i][row] = moe4_activate(batch->layer->activation, g[i][row]) * u[i][row];
    store(batch->stages[MOE4_STAGE_G], group, &gate, g);
    store(batch->stages[MOE4_STAGE_U], group, &gate, u);
    store(batch->stages[MOE4_STAGE_H], group, &gate, h);
}

static void down_task(const void *context, int64_t task) {
    const oracle *job = context;
    const moe4_batch *batch = job->batch;
    const moe4_projection_recipe *recipe = &job->recipe->down;
    moe4_row_block down;
    const moe4_group *group = moe4_batch_task(batch, MOE4_DOWN, task, &down);
    moe4_inputs h =
        gather(recipe->input, group, batch->stages[MOE4_STAGE_H], batch->layer->intermediate, 1);

    block_values d;
    project(job, recipe, &down, &h, d);
    store(batch->stages[MOE4_STAGE_D], group, &down, d);
}

static void combine_batch(const moe4_batch *batch, const moe4_call *call, int threads) {
    const moe4_layer *layer = batch->layer;
    const float *weights = call->tensors[MOE4_LAYER_WEIGHTS];
    uint16_t *y = call->tensors[MOE4_LAYER_Y];
    moe4_combination combination = {
        .d = batch->stages[MOE4_STAGE_D],
        .ids = batch->ids,
        .weights = weights + batch->first_token * batch->top_k,
        .shared = moe4_shared_term_from(call->shared, batch->first_token, layer->hidden),
        .y = y + batch->first_token * layer->hidden,
        .tokens = batch->tokens,
        .top_k = batch->top_k,
        .hidden = layer->hidden,
        .first_expert = layer->first_expert,
        .experts = layer->experts};
    moe4_combine_ref(&combination, threads);
}

static void run_batch(const moe4_batch *batch, const void *context) {
    const moe4_call *call = context;
    const moe4_layer *layer = batch->layer;
    const moe4_cpu_device *cpu = moe4_as_cpu(layer->device);
    const uint16_t *x = call->tensors[MOE4_LAYER_X];
    oracle job = {cpu, layer->variant->recipe, batch, x + batch->first_token * layer->hidden};
    int64_t work =
        batch->held_routes * layer->hidden * layer->intermediate * cpu->path->product_cost;
    moe4_parallel_for(cpu->threads, moe4_batch_task_count(batch, MOE4_GATE), 2 * work, gate_up_task,
                      &job);
    moe4_parallel_for(cpu->threads, moe4_batch_task_count(batch, MOE4_DOWN), work, down_task, &job);
    if (call->op == MOE4_OP_FORWARD)
        combine_batch(batch, call, cpu->threads);
}

moe4_status moe4_cpu_layer(moe4_device *device, const moe4_call *call) {
    (void)device;
    return moe4_for_each_batch(call, &call->tensors[MOE4_LAYER_G], sizeof(uint16_t), run_batch,
                               call);
}
