/* What a server does to a layer for days: replays of one graph, streams side by side, and running
 * out of memory. */
#ifdef MOE4_WITH_CUDA

#include "golden/cases/random.h"
#include "gpu/gpu.h"
#include "tests/layer/harness.h"

#include <pthread.h>
#include <stdlib.h>

enum {
    HIDDEN = 128,
    TOP_K = 4,
    BATCHES = 200,    /* with routes and values of their own, from which each call draws one */
    ROUND = 1000,     /* calls between two waits: each costs a turn on a shared GPU */
    FEW_TOKENS = 4,   /* decode takes these without buckets */
    MANY_TOKENS = 40, /* and these with them */
    STREAMS = 4
};

#define CHECK_CUDA(call) CHECK_OK(moe4_cuda_status(call, #call))

/* ---- Batches, and what the oracle makes of them ---- */

typedef struct traffic {
    const moe4_layer *layer;
    int64_t tokens;
    size_t row_bytes, id_bytes, batch_bytes; /* a batch is its x, ids and weights */
    const uint8_t *batches;                  /* on the GPU */
    const uint8_t *expected;
} traffic;

static traffic make_traffic_of(target on, int64_t tokens, int kind) {
    const moe4_case *all = generate(of_kind((moe4_case_spec){.experts = 16,
                                                             .hidden = HIDDEN,
                                                             .intermediate = 64,
                                                             .tokens = BATCHES * tokens,
                                                             .top_k = TOP_K,
                                                             .routes = MOE4_ROUTES_SKIPPED},
                                            kind));
    size_t rows = (size_t)tokens * HIDDEN * sizeof(uint16_t);
    size_t ids = (size_t)tokens * TOP_K * sizeof(int32_t), bytes = rows + 2 * ids;
    uint8_t *batches = test_alloc(BATCHES * bytes);
    for (size_t i = 0; i < BATCHES; i++) {
        uint8_t *to = batches + i * bytes;
        memcpy(to, (const uint8_t *)all->inputs[MOE4_LAYER_X] + i * rows, rows);
        memcpy(to + rows, (const uint8_t *)all->inputs[MOE4_LAYER_IDS] + i * ids, ids);
        memcpy(to + rows + ids, (const uint8_t *)all->inputs[MOE4_LAYER_WEIGHTS] + i * ids, ids);
    }
    return (traffic){.layer = build_layer(on.device, &all->desc),
                     .tokens = tokens,
                     .row_bytes = rows,
                     .id_bytes = ids,
                     .batch_bytes = bytes,
                     .batches = to_device(on.device, batches, BATCHES * bytes),
                     .expected = predict(on, all)->outputs[MOE4_LAYER_Y]};
}

static traffic make_traffic(target on, int64_t tokens) {
    return make_traffic_of(on, tokens, 0);
}

/* ---- A server: one stream, and the buffers of one call ---- */

typedef struct server {
    traffic in;
    moe4_forward_args args;
    cudaGraphExec_t graph; /* NULL: it calls the layer */
    uint8_t *batch, *answers, *answers_on_host;
    uint64_t key, served, calls;
    char failure[256];
} server;

static void stop_server(void *object) {
    server *s = object;
    (void)cudaStreamSynchronize(s->args.stream);
    if (s->graph)
        (void)cudaGraphExecDestroy(s->graph);
    (void)cudaStreamDestroy(s->args.stream);
}

static void capture(server *s) {
    cudaGraph_t graph = NULL;
    CHECK_CUDA(cudaStreamBeginCapture(s->args.stream, cudaStreamCaptureModeThreadLocal));
    moe4_status status = moe4_layer_forward(s->in.layer, &s->args);
    cudaError_t error = cudaStreamEndCapture(s->args.stream, &graph);
    if (error == cudaSuccess) {
        error = cudaGraphInstantiate(&s->graph, graph, 0);
        (void)cudaGraphDestroy(graph);
    }
    CHECK_OK(status);
    CHECK_CUDA(error);
}

static server *start_server(traffic in, moe4_schedule schedule, bool replays, uint64_t key) {
    moe4_device *gpu = in.layer->device;
    server *s = test_alloc(sizeof *s);
    *s = (server){.in = in, .key = key};
    s->args = prepare_call((target){gpu, schedule}, in.layer,
                           (batch){.tokens = in.tokens, .top_k = TOP_K});
    s->batch = to_device(gpu, NULL, in.batch_bytes);
    s->answers = to_device(gpu, NULL, ROUND * in.row_bytes);
    s->answers_on_host = test_alloc(ROUND * in.row_bytes);
    s->args.x = s->batch;
    s->args.ids = (const int32_t *)(s->batch + in.row_bytes);
    s->args.weights = (const float *)(s->batch + in.row_bytes + in.id_bytes);
    cudaStream_t stream = NULL;
    CHECK_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    s->args.stream = stream;
    test_defer(stop_server, s);
    if (replays)
        capture(s);
    return s;
}

static size_t batch_of_call(const server *s, uint64_t call) {
    return moe4_random_at(s->key, call) % BATCHES;
}

static moe4_status copy(const server *s, void *to, const void *from, size_t bytes) {
    return moe4_cuda_status(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, s->args.stream),
                            "copying");
}

static moe4_status serve_round(server *s) {
    const traffic *in = &s->in;
    for (size_t i = 0; i < ROUND; i++) {
        MOE4_TRY(copy(s, s->batch, in->batches + batch_of_call(s, s->served + i) * in->batch_bytes,
                      in->batch_bytes));
        MOE4_TRY(s->graph ? moe4_cuda_status(cudaGraphLaunch(s->graph, s->args.stream), "replaying")
                          : moe4_layer_forward(in->layer, &s->args));
        MOE4_TRY(copy(s, s->answers + i * in->row_bytes, s->args.y, in->row_bytes));
    }
    MOE4_TRY(moe4_device_synchronize(in->layer->device, s->args.stream));
    MOE4_TRY(moe4_device_download(in->layer->device, s->answers_on_host, s->answers,
                                  ROUND * in->row_bytes));
    for (size_t i = 0; i < ROUND; i++, s->served++)
        if (memcmp(s->answers_on_host + i * in->row_bytes,
                   in->expected + batch_of_call(s, s->served) * in->row_bytes, in->row_bytes) != 0)
            return MOE4_FAIL(MOE4_ERROR_GPU, "y is not the oracle's");
    return MOE4_OK;
}

static void *serve(void *object) {
    server *s = object;
    while (s->served < s->calls && !s->failure[0])
        if (serve_round(s) != MOE4_OK)
            snprintf(s->failure, sizeof s->failure, "call %llu: %s", (unsigned long long)s->served,
                     moe4_last_error());
    return NULL;
}

/* Each server takes `calls` more, on a thread of its own. */
static void check_serving(server *const *servers, int count, uint64_t calls) {
    pthread_t threads[STREAMS];
    int started = 0;
    for (; started < count; started++) {
        servers[started]->calls += calls;
        if (pthread_create(&threads[started], NULL, serve, servers[started]) != 0)
            break;
    }
    for (int i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < count; i++)
        CHECK_THAT(servers[i]->served == servers[i]->calls, "stream %d, %s", i,
                   servers[i]->failure);
}

/* Two replay graphs and two call the layer, each pair in both schedules. */
static void start_servers(traffic in, server **servers) {
    for (int i = 0; i < STREAMS; i++)
        servers[i] = start_server(in, i % 2 ? MOE4_SCHEDULE_PREFILL : MOE4_SCHEDULE_DECODE, i < 2,
                                  (uint64_t)i);
}

TEST_ON_GPU(serving, a_graph_replays_100000_times_with_changing_routes) {
    traffic in = make_traffic(on, on.schedule == MOE4_SCHEDULE_AUTO ? FEW_TOKENS : MANY_TOKENS);
    server *one = start_server(in, on.schedule, true, 0);
    check_serving(&one, 1, 100000);
}

static void check_four_streams(moe4_device *gpu) {
    server *servers[STREAMS];
    start_servers(make_traffic((target){.device = gpu}, MANY_TOKENS), servers);
    check_serving(servers, STREAMS, 5000);
}

TEST(gpu_serving, four_streams_share_one_layer) {
    check_four_streams(test_gpu());
}

TEST(gpu_serving, four_streams_share_one_layer_with_portable_kernels) {
    check_four_streams(test_portable_gpu());
}

/* Of so few routes, the decode schedule streams the weights. */
TEST(gpu_serving, four_streams_share_one_layer_with_e4m3_inputs) {
    require_kind(test_gpu(), first_e4m3_kind());
    for (int kind = first_e4m3_kind(); kind < first_e4m3_kind() + 2; kind++) {
        server *servers[STREAMS];
        start_servers(make_traffic_of((target){.device = test_gpu()}, 8, kind), servers);
        check_serving(servers, STREAMS, 2000);
    }
}

/* ---- Running out of memory, at each allocation in turn ---- */

static struct {
    const moe4_device_table *real;
    moe4_device_table table;
    int granted, live;
} budget;

/* The refusal is CUDA's own, with whatever state that leaves. */
static moe4_status alloc_within_budget(moe4_device *gpu, size_t bytes, void **memory) {
    moe4_status status =
        budget.real->alloc(gpu, budget.granted-- > 0 ? bytes : (size_t)1 << 50, memory);
    budget.live += status == MOE4_OK;
    return status;
}

static void free_within_budget(moe4_device *gpu, void *memory) {
    budget.live--;
    budget.real->free(gpu, memory);
}

TEST(gpu_serving, a_block_that_does_not_fit_leaks_nothing) {
    moe4_gpu *gpu = test_alloc(sizeof *gpu);
    *gpu = *moe4_as_gpu(test_gpu());
    budget.real = gpu->device.table;
    budget.table = *budget.real;
    budget.table.alloc = alloc_within_budget;
    budget.table.free = free_within_budget;
    gpu->device.table = &budget.table;

    moe4_case_spec spec = {
        .op = MOE4_OP_BLOCK,
        .experts = 4,
        .hidden = 64,
        .intermediate = 32,
        .tokens = 3,
        .top_k = 2,
        .block = {MOE4_ROUTER_RMS_SOFTMAX, MOE4_SHARED_GATED, MOE4_FORMAT_BF16, .latent = true}};
    moe4_spec_fit(&spec);
    const moe4_case *block = generate(spec);
    int allocations = 0;
    for (;; allocations++) {
        moe4_layer *layer = NULL;
        budget.granted = allocations;
        moe4_status status = moe4_layer_create(&gpu->device, &block->desc, &layer);
        moe4_layer_destroy(layer);
        CHECK_EQUAL(budget.live, 0);
        if (status == MOE4_OK)
            break;
        CHECK_FAILS(status, MOE4_ERROR_MEMORY, "out of memory");
        CHECK(layer == NULL);
        check_case((target){.device = test_gpu()}, "after a refusal", block, MOE4_MEMORY_GUARDED);
    }
    CHECK(allocations >= 6); /* the experts, the router, the shared expert, its gate, two latents */
}

/* ---- With the GPU to itself: CUDA counts free memory for all processes together ---- */

static target the_idle_gpu(void) {
    moe4_device *gpu = test_gpu();
    const char *alone = getenv("MOE4_GPU_ALONE");
    if (!alone || strcmp(alone, "1") != 0)
        test_skip("set MOE4_GPU_ALONE=1 if nothing else uses the GPU");
    return (target){.device = gpu};
}

static size_t free_bytes(void) {
    size_t available = 0, total = 0;
    CHECK_CUDA(cudaDeviceSynchronize());
    CHECK_CUDA(cudaMemGetInfo(&available, &total));
    return available;
}

static void check_free_bytes(size_t before) {
    size_t now = free_bytes();
    CHECK_THAT(now >= before, "%zu bytes of device memory have gone", before - now);
}

/* The driver's own pools grow at first, and then no more. A leak would show in every pass. */
TEST(gpu_alone, memory_does_not_grow_over_100000_replays_or_on_four_streams) {
    enum { MOST_PASSES = 4 };
    server *servers[STREAMS];
    start_servers(make_traffic(the_idle_gpu(), MANY_TOKENS), servers);
    check_serving(servers, STREAMS, 5000);
    size_t before = 0;
    for (int pass = 0; pass < MOST_PASSES && free_bytes() != before; pass++) {
        before = free_bytes();
        check_serving(servers + 1, 1, 100000);
        check_serving(servers, STREAMS, 5000);
    }
    check_free_bytes(before);
}

typedef struct hoard {
    moe4_device *gpu;
    void *blocks[256];
    int count;
} hoard;

static void release_hoard(void *object) {
    hoard *h = object;
    while (h->count)
        moe4_device_free(h->gpu, h->blocks[--h->count]);
}

static hoard *take_all_memory(moe4_device *gpu) {
    hoard *h = test_alloc(sizeof *h);
    h->gpu = gpu;
    test_defer(release_hoard, h);
    for (size_t bytes = (size_t)1 << 40; bytes >= 2 << 20; bytes /= 2)
        while (h->count < (int)(sizeof h->blocks / sizeof *h->blocks) &&
               moe4_device_alloc(gpu, bytes, &h->blocks[h->count]) == MOE4_OK)
            h->count++;
    return h;
}

TEST(gpu_alone, a_full_device_refuses_a_layer_and_keeps_serving) {
    target on = the_idle_gpu();
    server *one = start_server(make_traffic(on, MANY_TOKENS), MOE4_SCHEDULE_AUTO, false, 0);
    const moe4_case *large = generate((moe4_case_spec){
        .experts = 16, .hidden = 1024, .intermediate = 1024, .tokens = 2, .top_k = 2});
    check_serving(&one, 1, ROUND);
    size_t before = free_bytes();

    hoard *all = take_all_memory(on.device);
    moe4_layer *layer = NULL;
    CHECK_FAILS(moe4_layer_create(on.device, &large->desc, &layer), MOE4_ERROR_MEMORY,
                "out of memory");
    one->calls += ROUND;
    serve(one);
    CHECK_THAT(one->served == one->calls, "%s", one->failure);
    release_hoard(all);
    check_free_bytes(before);
    check_case(on, "after the refusal", large, MOE4_MEMORY_GUARDED);
}

#else
typedef int without_cuda_nothing_is_served;
#endif
