#include "cli/bench/workload.h"

#include <stdlib.h>

/* Short calls need many to a graph, or its launch would show in their time. They always have a
 * token for each witness. */
static int64_t calls_in_graph(int64_t tokens) {
    int64_t turns = tokens <= 4 ? 16 : tokens <= 64 ? 4 : tokens <= 1024 ? 2 : 1;
    return turns * MOE4_BENCH_COPIES;
}

/* With latent projections, the block's x and y are wider than the experts'. */
static int64_t width_of(const moe4_workload *work, moe4_timed_call kind) {
    const moe4_layer *layer = work->timed->copies[0];
    return kind == MOE4_TIMED_EXPERTS ? layer->hidden : moe4_block_hidden(layer);
}

static const moe4_witnesses *witnesses_of(const moe4_workload *work, moe4_timed_call kind) {
    return kind == MOE4_TIMED_EXPERTS ? &work->timed->of_experts : &work->timed->of_block;
}

static size_t all_tokens(const moe4_workload *work) {
    return (size_t)(work->calls * work->tokens);
}

static size_t row_bytes(const moe4_workload *work, moe4_timed_call kind) {
    return (size_t)width_of(work, kind) * sizeof *work->x;
}

static size_t all_routes(const moe4_workload *work) {
    return all_tokens(work) * (size_t)work->timed->spec.top_k;
}

static moe4_status allocate(moe4_workload *work) {
    moe4_device *gpu = work->timed->gpu;
    size_t experts = row_bytes(work, MOE4_TIMED_EXPERTS), block = row_bytes(work, MOE4_TIMED_BLOCK);
    size_t bytes = all_tokens(work) * (experts > block ? experts : block);
    MOE4_TRY(moe4_device_alloc(gpu, bytes, (void **)&work->x));
    MOE4_TRY(moe4_device_alloc(gpu, bytes, (void **)&work->y));
    MOE4_TRY(moe4_device_alloc(gpu, all_routes(work) * sizeof *work->ids, (void **)&work->ids));
    MOE4_TRY(
        moe4_device_alloc(gpu, all_routes(work) * sizeof *work->weights, (void **)&work->weights));
    MOE4_TRY(moe4_layer_workspace_size(work->timed->copies[0], work->tokens,
                                       work->timed->spec.top_k, &work->workspace_bytes));
    return moe4_device_alloc(gpu, work->workspace_bytes, &work->workspace);
}

static moe4_status upload_repeated(moe4_device *gpu, uint8_t *to, size_t bytes, const void *pattern,
                                   size_t period) {
    MOE4_TRY(moe4_device_upload(gpu, to, pattern, bytes < period ? bytes : period));
    for (size_t at = period; at < bytes; at *= 2)
        MOE4_TRY(gpu->table->copy(gpu, to + at, to, bytes - at < at ? bytes - at : at));
    return MOE4_OK;
}

/* Gives a witness its own part of an input, and the other tokens the noise. That is one value short
 * of whole rows, so that it gives other tokens each time round. */
static moe4_status upload_input(const moe4_workload *work, const moe4_case *witnesses, int input,
                                void *to) {
    const moe4_timed_layer *timed = work->timed;
    const moe4_resolved_operand *noise = &timed->noise.operands[input];
    size_t bytes = witnesses->operands[input].token_bytes;
    MOE4_TRY(upload_repeated(timed->gpu, to, all_tokens(work) * bytes, timed->noise.inputs[input],
                             noise->bytes - noise->bytes / noise->elements));
    for (size_t i = 0; i < MOE4_BENCH_WITNESSES; i++)
        MOE4_TRY(moe4_device_upload(timed->gpu,
                                    (uint8_t *)to + (size_t)work->witness_places[i] * bytes,
                                    (const uint8_t *)witnesses->inputs[input] + i * bytes, bytes));
    return MOE4_OK;
}

static moe4_status upload_x(const moe4_workload *work, moe4_timed_call kind) {
    _Static_assert((int)MOE4_LAYER_X == (int)MOE4_BLOCK_X, "one noise serves both");
    return upload_input(work, &witnesses_of(work, kind)->inputs, MOE4_LAYER_X, work->x);
}

static moe4_forward_args call_args(const moe4_workload *work, moe4_timed_call kind, int64_t call) {
    const moe4_case_spec *spec = &work->timed->spec;
    int64_t first = call * work->tokens;
    moe4_forward_args args = {
        .size = sizeof(moe4_forward_args),
        .tokens = work->tokens,
        .top_k = spec->top_k,
        .x = work->x + first * width_of(work, kind),
        .ids = work->ids + first * spec->top_k,
        .weights = work->weights + first * spec->top_k,
        .y = work->y + first * width_of(work, kind),
        .workspace = work->workspace,
        .workspace_bytes = work->workspace_bytes,
    };
    if (kind == MOE4_TIMED_BLOCK) {
        args.ids = NULL;
        args.weights = NULL;
        args.router_x = work->timed->desc.router->needs_router_x ? args.x : NULL;
        args.token_ids = work->token_ids ? work->token_ids + first : NULL;
    }
    return args;
}

static moe4_status run_router(moe4_workload *work, int32_t *ids) {
    const moe4_timed_layer *timed = work->timed;
    MOE4_TRY(upload_x(work, MOE4_TIMED_BLOCK));
    if (moe4_vocabulary(timed->copies[0])) {
        MOE4_TRY(moe4_device_alloc(timed->gpu, all_tokens(work) * sizeof *work->token_ids,
                                   (void **)&work->token_ids));
        MOE4_TRY(
            upload_input(work, &timed->of_block.inputs, MOE4_BLOCK_TOKEN_IDS, work->token_ids));
    }
    for (int64_t call = 0; call < work->calls; call++) {
        moe4_forward_args args = call_args(work, MOE4_TIMED_BLOCK, call);
        int64_t first_route = call * work->tokens * args.top_k;
        args.taps[MOE4_STAGE_IDS] = work->ids + first_route;
        args.taps[MOE4_STAGE_WEIGHTS] = work->weights + first_route;
        MOE4_TRY(moe4_layer_route(timed->copies[0], &args));
    }
    return moe4_device_download(timed->gpu, ids, work->ids, all_routes(work) * sizeof *ids);
}

static moe4_status upload_drawn_routes(const moe4_workload *work, int32_t *ids, float *weights) {
    const moe4_timed_layer *timed = work->timed;
    const int32_t *witness_ids = timed->of_experts.inputs.inputs[MOE4_LAYER_IDS];
    const float *witness_weights = timed->of_experts.inputs.inputs[MOE4_LAYER_WEIGHTS];
    int64_t top_k = timed->spec.top_k;
    moe4_draw_bench_routes(&timed->spec, timed->routes, 1, work->calls * work->tokens, ids,
                           weights);
    for (int i = 0; i < MOE4_BENCH_WITNESSES; i++) {
        int64_t at = work->witness_places[i] * top_k;
        memcpy(ids + at, witness_ids + i * top_k, (size_t)top_k * sizeof *ids);
        memcpy(weights + at, witness_weights + i * top_k, (size_t)top_k * sizeof *weights);
    }
    MOE4_TRY(moe4_device_upload(timed->gpu, work->ids, ids, all_routes(work) * sizeof *ids));
    return moe4_device_upload(timed->gpu, work->weights, weights,
                              all_routes(work) * sizeof *weights);
}

static moe4_status prepare_routes(moe4_workload *work) {
    int32_t *ids = calloc(all_routes(work), sizeof *ids);
    float *weights = calloc(all_routes(work), sizeof *weights);
    moe4_status status = MOE4_OK;
    if (!ids || !weights)
        status = MOE4_FAIL(MOE4_ERROR_MEMORY, "out of host memory for a benchmark's routes");
    else if (work->timed->desc.router)
        status = run_router(work, ids);
    else
        status = upload_drawn_routes(work, ids, weights);
    if (status == MOE4_OK)
        work->load = moe4_mean_load(&work->timed->spec, ids, work->calls, work->tokens);
    free(ids);
    free(weights);
    return status;
}

moe4_status moe4_workload_open(moe4_workload *work, const moe4_timed_layer *timed, int64_t tokens) {
    work->timed = timed;
    work->tokens = tokens;
    work->calls = calls_in_graph(tokens);
    (void)moe4_sample_tokens(work->calls * tokens, MOE4_BENCH_WITNESSES, work->witness_places);
    MOE4_TRY(allocate(work));
    return prepare_routes(work);
}

void moe4_workload_close(moe4_workload *work) {
    if (!work->timed)
        return;
    void *buffers[] = {work->x,         work->y,       work->ids,
                       work->token_ids, work->weights, work->workspace};
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++)
        moe4_device_free(work->timed->gpu, buffers[i]);
}

typedef struct graph_calls {
    const moe4_workload *work;
    moe4_schedule schedule;
    moe4_timed_call kind;
} graph_calls;

static moe4_status enqueue_calls(void *context, void *stream) {
    const graph_calls *calls = context;
    const moe4_timed_layer *timed = calls->work->timed;
    for (int64_t call = 0; call < calls->work->calls; call++) {
        const moe4_layer *layer = timed->copies[call % timed->copy_count];
        moe4_forward_args args = call_args(calls->work, calls->kind, call);
        args.schedule = calls->schedule;
        args.stream = stream;
        MOE4_TRY((calls->kind == MOE4_TIMED_EXPERTS ? moe4_layer_forward
                                                    : moe4_layer_block)(layer, &args));
    }
    return MOE4_OK;
}

static moe4_status check_witnesses(const moe4_workload *work, moe4_timed_call kind,
                                   moe4_timing *timing) {
    const moe4_timed_layer *timed = work->timed;
    int64_t hidden = width_of(work, kind);
    int y = kind == MOE4_TIMED_EXPERTS ? (int)MOE4_LAYER_Y : (int)MOE4_BLOCK_Y;
    const uint16_t *expected = witnesses_of(work, kind)->expected.outputs[y];
    for (int i = 0; i < MOE4_BENCH_WITNESSES; i++)
        MOE4_TRY(moe4_check_timed_values(timed->gpu, work->y + work->witness_places[i] * hidden,
                                         expected + i * hidden, (size_t)hidden, sizeof *expected,
                                         timing));
    return MOE4_OK;
}

moe4_status moe4_workload_time(const moe4_workload *work, moe4_schedule schedule,
                               moe4_timed_call call, moe4_timing *timing) {
    const uint8_t poison = 0xff;
    moe4_device *gpu = work->timed->gpu;
    graph_calls calls = {work, schedule, call};
    *timing = (moe4_timing){0};
    MOE4_TRY(upload_x(work, call));
    MOE4_TRY(moe4_device_fill(gpu, work->y, poison, all_tokens(work) * row_bytes(work, call)));
    MOE4_TRY(moe4_device_fill(gpu, work->workspace, poison, work->workspace_bytes));
    MOE4_TRY(moe4_time_calls(gpu, enqueue_calls, &calls, work->calls, work->burst, timing));
    return check_witnesses(work, call, timing);
}
