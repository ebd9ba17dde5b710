/* The operators on the GPU: from a checked call to launches on its stream. */
#include "gpu/gpu.h"
#include "gpu/plan.h"

/* A call of a layer, with every buffer found. */
typedef struct layer_run {
    const moe4_call *call;
    moe4_plan plan;
    moe4_routes routes;
    int32_t *histograms;
    moe4_product products[MOE4_PRODUCT_COUNT];
} layer_run;

static void *tap_or(const moe4_call *call, int tensor, void *scratch) {
    return call->tensors[tensor] ? call->tensors[tensor] : scratch;
}

/* h and d are kept in route order, so a tap of either simply takes the workspace's place. */
static layer_run describe_run(const moe4_call *call) {
    const moe4_layer *layer = call->layer;
    const moe4_gpu_weights *weights = layer->packed;
    moe4_workspace_layout layout = moe4_lay_out_workspace(call->dims);
    uint8_t *workspace =
        (uint8_t *)call->workspace + -(uintptr_t)call->workspace % MOE4_WORKSPACE_ALIGNMENT;
    int32_t top_k = (int32_t)call->dims[MOE4_DIM_TOP_K];

    layer_run run = {.call = call, .plan = moe4_plan_call(call)};
    run.routes = (moe4_routes){
        .ids = call->tensors[MOE4_LAYER_IDS],
        .count = (int32_t)call->dims[MOE4_DIM_TOKENS] * top_k,
        .first_expert = layer->first_expert,
        .experts = layer->experts,
    };
    if (run.plan.bucketed) {
        run.routes.order = (int32_t *)(workspace + layout.order);
        run.routes.chunks = (moe4_chunk *)(workspace + layout.chunks);
        run.routes.counters = (moe4_counters *)(workspace + layout.counters);
        run.routes.max_chunks = moe4_max_chunks(call->dims, run.plan.chunk_routes);
        run.histograms = (int32_t *)(workspace + layout.histograms);
    }
    run.products[MOE4_PRODUCT_GATE_UP] = (moe4_product){
        .packed = weights->products[MOE4_PRODUCT_GATE_UP],
        .in = call->tensors[MOE4_LAYER_X],
        .routes_per_input = top_k,
        .out = tap_or(call, MOE4_LAYER_H, workspace + layout.h),
        .gated = true,
        .activation = layer->activation,
        .g = call->tensors[MOE4_LAYER_G],
        .u = call->tensors[MOE4_LAYER_U],
    };
    run.products[MOE4_PRODUCT_DOWN] = (moe4_product){
        .packed = weights->products[MOE4_PRODUCT_DOWN],
        .in = run.products[MOE4_PRODUCT_GATE_UP].out,
        .routes_per_input = 1,
        .out = tap_or(call, MOE4_LAYER_D, workspace + layout.d),
    };
    return run;
}

/* No kernel writes a skipped route's row, and the caller is promised zeros there. */
static moe4_status clear_taps(const moe4_call *call) {
    for (int tap = MOE4_LAYER_G; tap <= MOE4_LAYER_D; tap++) {
        if (!call->tensors[tap])
            continue;
        size_t bytes = moe4_operand_bytes(&moe4_operators[call->op]->operands[tap], call->dims);
        MOE4_TRY(moe4_cuda_status(cudaMemsetAsync(call->tensors[tap], 0, bytes, call->stream),
                                  "clearing a tap"));
    }
    return MOE4_OK;
}

static moe4_status bucket(const layer_run *run) {
    int32_t blocks = moe4_bucket_blocks(run->call->dims);
    moe4_bucket_params params = {
        .routes = run->routes,
        .chunk_routes = run->plan.chunk_routes,
        .chunk_granule = run->plan.chunk_granule,
        .block_routes = (int32_t)moe4_divide_up(run->routes.count, blocks),
        .histograms = blocks > 1 ? run->histograms : NULL,
    };
    if (params.histograms)
        MOE4_TRY(moe4_launch(&moe4_histogram_kernel, blocks, &params, run->call->stream));
    return moe4_launch(&moe4_bucket_kernel, blocks, &params, run->call->stream);
}

static int64_t job_count(const layer_run *run, int product) {
    int64_t chunks = run->plan.bucketed ? run->routes.max_chunks : run->routes.count;
    return chunks * moe4_divide_up(run->products[product].packed.rows,
                                   run->plan.kernels[product]->block_rows);
}

static moe4_status decode(const layer_run *run) {
    for (int product = 0; product < MOE4_PRODUCT_COUNT; product++) {
        moe4_decode_params params = {run->routes, run->products[product], product > 0};
        MOE4_TRY(moe4_launch(run->plan.kernels[product], job_count(run, product), &params,
                             run->call->stream));
    }
    return MOE4_OK;
}

/* One launch does both products, unless their formats differ. */
static moe4_status prefill(const layer_run *run) {
    const moe4_kernel *const *kernels = run->plan.kernels;
    int64_t multiprocessors = moe4_as_gpu(run->call->layer->device)->multiprocessors;
    moe4_prefill_params params = {
        .routes = run->routes,
        .products = {run->products[0], run->products[1]},
        .chunk_routes = run->plan.chunk_routes,
        .weights_read_once = run->plan.weights_read_once,
    };
    for (; params.begin < MOE4_PRODUCT_COUNT; params.begin = params.end) {
        int64_t jobs = 0;
        params.tickets = &run->routes.counters->tickets[params.begin];
        while (params.end < MOE4_PRODUCT_COUNT && kernels[params.end] == kernels[params.begin])
            jobs += job_count(run, params.end++);
        MOE4_TRY(moe4_launch(kernels[params.begin], jobs < multiprocessors ? jobs : multiprocessors,
                             &params, run->call->stream));
    }
    return MOE4_OK;
}

/* The call supplies the sizes and the stream. */
static moe4_status combine(const moe4_call *call, moe4_combine_params params) {
    params.tokens = (int32_t)call->dims[MOE4_DIM_TOKENS];
    params.top_k = (int32_t)call->dims[MOE4_DIM_TOP_K];
    params.hidden = (int32_t)call->dims[MOE4_DIM_HIDDEN];
    params.experts = (int32_t)call->dims[MOE4_DIM_EXPERTS];
    params.shared = call->shared;
    int64_t threads = (int64_t)params.tokens * (params.hidden / MOE4_COMBINE_COLUMNS);
    return moe4_launch(&moe4_combine_kernel, moe4_divide_up(threads, moe4_combine_kernel.threads),
                       &params, call->stream);
}

static moe4_status enqueue_layer(const moe4_call *call) {
    layer_run run = describe_run(call);
    MOE4_TRY(clear_taps(call));
    if (run.plan.bucketed)
        MOE4_TRY(bucket(&run));
    MOE4_TRY(run.plan.schedule == MOE4_SCHEDULE_PREFILL ? prefill(&run) : decode(&run));
    if (call->op == MOE4_OP_EXPERTS)
        return MOE4_OK;
    moe4_combine_params params = {
        .d = run.products[MOE4_PRODUCT_DOWN].out,
        .ids = run.routes.ids,
        .weights = call->tensors[MOE4_LAYER_WEIGHTS],
        .y = call->tensors[MOE4_LAYER_Y],
        .first_expert = run.routes.first_expert,
        .follows_products = true,
    };
    return combine(call, params);
}

moe4_status moe4_gpu_layer(moe4_device *device, const moe4_call *call) {
    int previous = 0;
    MOE4_TRY(moe4_gpu_enter(device, &previous));
    return moe4_gpu_leave(device, previous, enqueue_layer(call));
}

moe4_status moe4_gpu_combine(moe4_device *device, const moe4_call *call) {
    moe4_combine_params params = {
        .d = call->tensors[MOE4_COMBINE_D],
        .ids = call->tensors[MOE4_COMBINE_IDS],
        .weights = call->tensors[MOE4_COMBINE_WEIGHTS],
        .y = call->tensors[MOE4_COMBINE_Y],
    };
    int previous = 0;
    MOE4_TRY(moe4_gpu_enter(device, &previous));
    return moe4_gpu_leave(device, previous, combine(call, params));
}

moe4_status moe4_gpu_step(moe4_device *device, const moe4_call *call) {
    moe4_step_params params = {
        .a = call->tensors[MOE4_STEP_A],
        .b = call->tensors[MOE4_STEP_B],
        .c = call->tensors[MOE4_STEP_C],
        .d = call->tensors[MOE4_STEP_D],
        .f16 = call->op == MOE4_OP_STEP_F16,
    };
    const moe4_kernel *kernel =
        call->schedule == MOE4_SCHEDULE_PREFILL ? &moe4_step_wgmma_kernel : &moe4_step_mma_kernel;
    int previous = 0;
    MOE4_TRY(moe4_gpu_enter(device, &previous));
    return moe4_gpu_leave(device, previous,
                          moe4_launch(kernel, call->dims[MOE4_DIM_TOKENS], &params, call->stream));
}
