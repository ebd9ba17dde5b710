/* Calls that follow each other as a model's layers do, with no wait between. A kernel that starts
 * early must neither read the last y too soon, nor write a buffer that is still being read. */
#include "golden/cases/random.h"
#include "tests/layer/harness.h"

enum { EXPERTS = 8, TOP_K = 2 };

typedef struct chain {
    const moe4_layer *layer;
    moe4_forward_args args; /* x and y swap after each call; ids has each call's own */
    int calls;              /* an even number */
    const void *first_x;
    size_t bytes;
    moe4_graph *graph;
} chain;

/* Every pair of schedules meets, and every pair of a block and a forward call. */
static moe4_status enqueue(void *context, void *stream) {
    const chain *c = context;
    moe4_forward_args args = c->args;
    args.stream = stream;
    for (int call = 0; call < c->calls; call++) {
        bool is_block = call % 5 < 2;
        args.schedule = call / 2 % 2 ? MOE4_SCHEDULE_PREFILL : MOE4_SCHEDULE_DECODE;
        args.ids = is_block ? NULL : c->args.ids + call * args.tokens * TOP_K;
        args.weights = is_block ? NULL : c->args.weights;
        MOE4_TRY((is_block ? moe4_layer_block : moe4_layer_forward)(c->layer, &args));
        const void *y = args.y;
        args.y = (void *)args.x;
        args.x = y;
    }
    return MOE4_OK;
}

static void destroy_graph(void *c) {
    moe4_graph_destroy(((chain *)c)->graph);
}

static chain *make_chain(moe4_device *device, const moe4_case *block, int calls) {
    int64_t tokens = block->dims[MOE4_DIM_TOKENS];
    size_t routes = (size_t)tokens * TOP_K, id_count = (size_t)calls * routes;
    int32_t *ids = test_alloc(id_count * sizeof *ids);
    float *weights = test_alloc(routes * sizeof *weights);
    for (size_t i = 0; i < id_count; i++) {
        ids[i] = (int32_t)(moe4_random_at(1, i) % EXPERTS);
        weights[i % routes] = 1;
    }
    chain *c = test_alloc(sizeof *c);
    c->layer = build_layer(device, &block->desc);
    c->args = prepare_call((target){.device = device}, c->layer,
                           (batch){.tokens = tokens, .top_k = TOP_K, .weights = weights});
    c->args.ids = to_device(device, ids, id_count * sizeof *ids);
    c->calls = calls;
    c->first_x = block->inputs[MOE4_BLOCK_X];
    c->bytes = block->operands[MOE4_BLOCK_X].bytes;
    test_defer(destroy_graph, c);
    return c;
}

static const uint16_t *run_chain(chain *c) {
    moe4_device *device = c->layer->device;
    CHECK_OK(moe4_device_upload(device, (void *)c->args.x, c->first_x, c->bytes));
    CHECK_OK(c->graph ? moe4_graph_replay(c->graph, NULL) : enqueue(c, NULL));
    return from_device(device, c->args.x, c->bytes);
}

static void check_chain(moe4_device *device, moe4_case_spec spec, int calls, int64_t tokens,
                        int64_t hidden) {
    spec.op = MOE4_OP_BLOCK;
    spec.experts = EXPERTS;
    spec.hidden = hidden;
    spec.intermediate = 128;
    spec.tokens = tokens;
    spec.top_k = TOP_K;
    spec.block.router = MOE4_ROUTER_RMS_SOFTMAX;
    spec.block.shared = spec.block.shared ? spec.block.shared : MOE4_SHARED_GATED;
    spec.block.format = MOE4_FORMAT_BF16;
    const moe4_case *block = generate(spec);
    moe4_device *oracle = test_open_cpu(device->profile);
    const uint16_t *expected = run_chain(make_chain(oracle, block, calls));
    for (const uint16_t *y = expected; y < expected + tokens * hidden; y += hidden)
        CHECK(memcmp(y, y + 1, (size_t)(hidden - 1) * sizeof *y) != 0); /* not all 0 or NaN */

    chain *c = make_chain(device, block, calls);
    for (int run = 0; run < (device->is_gpu ? 20 : 1); run++) {
        if (run == 10)
            CHECK_OK(moe4_graph_capture(device, enqueue, c, &c->graph));
        CHECK_BYTES(run_chain(c), expected, c->bytes);
    }
}

static void check_chains(moe4_device *device, moe4_case_spec spec, int calls) {
    check_chain(device, spec, calls, 1, 256);
    check_chain(device, spec, calls, 12, 256);
    if (!device->is_gpu)
        return;
    check_chain(device, spec, calls, 150, 256);
    /* A product outlasts the start of several kernels after it. */
    check_chain(device, spec, calls, 1, 4096);
    check_chain(device, spec, calls, 40, 4096);
}

/* Without a gate a layer is nearly linear, so that 32 of them neither overflow nor vanish. */
static void check_long_chains(moe4_device *device) {
    check_chains(device, (moe4_case_spec){.gate = MOE4_GATE_NONE}, 32);
}

/* A kernel that quantizes comes before each product, and up's writes over gate's input. It would
 * turn a longer chain's small values into zeros. */
static void check_quantized_chains(moe4_device *device) {
    moe4_case_spec spec = {.gate = MOE4_GATE_NONE};
    CHECK_OK(moe4_find_variant("w4a4", &spec.variant));
    check_chains(device, spec, 6);
    spec.gate = MOE4_GATE_LIKE_UP;
    spec.input_scales = MOE4_INPUT_SCALES_DISTINCT;
    check_chains(device, spec, 2);
}

/* Kernels that quantize to E4M3 start while the last call's are still running. */
static void check_e4m3_chains(moe4_device *device) {
    require_kind(device, first_e4m3_kind());
    for (int kind = first_e4m3_kind(); kind < kind_count(); kind++) {
        moe4_case_spec spec = of_kind((moe4_case_spec){0}, kind);
        moe4_spec_set_activation(&spec, MOE4_ACTIVATION_SILU);
        spec.bias = true; /* or static scales would soon leave only zeros */
        spec.block.shared = kind % 2 ? MOE4_SHARED_GATED : MOE4_SHARED_ALIKE_GATED;
        check_chains(device, spec, 4);
    }
}

TEST(chained_calls, on_the_cpu) {
    check_e4m3_chains(test_cpu());
    check_long_chains(test_cpu());
    check_quantized_chains(test_cpu());
}

TEST(chained_calls, gpu_directly_and_as_one_graph) {
    check_long_chains(test_gpu());
    check_long_chains(test_portable_gpu());
}

TEST(chained_calls, gpu_with_a_shared_expert_as_a_route_or_beside_the_router) {
    moe4_case_spec spec = {.gate = MOE4_GATE_NONE, .block.shared = MOE4_SHARED_ALIKE_GATED};
    check_chains(test_gpu(), spec, 16);
    spec.block.shared = MOE4_SHARED_GATED;
    spec.gate_up_format = spec.down_format = MOE4_FORMAT_BF16;
    check_chains(test_gpu(), spec, 16);
}

TEST(chained_calls, gpu_with_quantized_inputs) {
    check_quantized_chains(test_gpu());
}

TEST(chained_calls, gpu_with_e4m3_inputs) {
    check_e4m3_chains(test_gpu());
}
