/* Calls that follow each other as a model's layers do, with no wait between. A kernel that starts
 * early must neither read the last y too soon, nor write a buffer that is still being read. */
#include "golden/random.h"
#include "tests/layer/harness.h"

enum { CALLS = 32, EXPERTS = 8, TOP_K = 2 };

typedef struct chain {
    const moe4_layer *layer;
    moe4_forward_args args; /* x and y swap after each call; ids has each call's own */
    const void *first_x;
    size_t bytes;
    moe4_graph *graph;
} chain;

/* Every pair of schedules meets, and every pair of a block and a forward call. */
static moe4_status enqueue(void *context, void *stream) {
    const chain *c = context;
    moe4_forward_args args = c->args;
    args.stream = stream;
    for (int call = 0; call < CALLS; call++) {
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

static chain *make_chain(moe4_device *device, const moe4_case *block) {
    int64_t tokens = block->dims[MOE4_DIM_TOKENS];
    size_t routes = (size_t)tokens * TOP_K;
    int32_t *ids = test_alloc(CALLS * routes * sizeof *ids);
    float *weights = test_alloc(routes * sizeof *weights);
    for (size_t i = 0; i < CALLS * routes; i++) {
        ids[i] = (int32_t)(moe4_random_at(1, i) % EXPERTS);
        weights[i % routes] = 1;
    }
    chain *c = test_alloc(sizeof *c);
    c->layer = build_layer(device, &block->desc);
    c->args = prepare_call((target){.device = device}, c->layer,
                           (batch){.tokens = tokens, .top_k = TOP_K, .weights = weights});
    c->args.ids = to_device(device, ids, CALLS * routes * sizeof *ids);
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

/* Without a gate a layer is nearly linear, so that 32 of them neither overflow nor vanish. */
static void check_chain(moe4_device *device, int64_t tokens, int64_t hidden) {
    const moe4_case *block = generate((moe4_case_spec){.op = MOE4_OP_BLOCK,
                                                       .gate = MOE4_GATE_NONE,
                                                       .experts = EXPERTS,
                                                       .hidden = hidden,
                                                       .intermediate = 128,
                                                       .tokens = tokens,
                                                       .top_k = TOP_K,
                                                       .block = {.router = MOE4_ROUTER_RMS_SOFTMAX,
                                                                 .shared = MOE4_SHARED_GATED,
                                                                 .format = MOE4_FORMAT_BF16}});
    moe4_device *oracle = test_open_cpu(device->profile);
    const uint16_t *expected = run_chain(make_chain(oracle, block));
    for (int64_t token = 0; token < tokens; token++)
        CHECK(expected[token * hidden] != expected[token * hidden + 1]);

    chain *c = make_chain(device, block);
    for (int run = 0; run < (device->is_gpu ? 20 : 1); run++) {
        if (run == 10)
            CHECK_OK(moe4_graph_capture(device, enqueue, c, &c->graph));
        CHECK_BYTES(run_chain(c), expected, c->bytes);
    }
}

static void check_chains(moe4_device *device) {
    check_chain(device, 1, 256);
    check_chain(device, 12, 256);
    if (!device->is_gpu)
        return;
    check_chain(device, 150, 256);
    check_chain(device, 1, 4096); /* a product outlasts the start of several kernels after it */
    check_chain(device, 40, 4096);
}

TEST(chained_calls, on_the_cpu) {
    check_chains(test_cpu());
}

TEST(chained_calls, gpu_directly_and_as_one_graph) {
    check_chains(test_gpu());
    check_chains(test_portable_gpu());
}
