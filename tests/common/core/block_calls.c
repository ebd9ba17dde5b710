/* The ways to call a block, which must all give the same bits. */
#include "common/numeric/activation.h"
#include "common/numeric/bf16.h"
#include "tests/common/core/block_support.h"

enum { ROW_BYTES = WIDTH * sizeof(uint16_t), Y_BYTES = BATCH * ROW_BYTES };

static const void *result(const moe4_layer *layer, const void *memory, size_t bytes) {
    CHECK_OK(moe4_device_synchronize(layer->device, NULL));
    return from_device(layer->device, memory, bytes);
}

static const uint16_t *run_block(const moe4_layer *layer, const moe4_forward_args *args) {
    CHECK_OK(moe4_layer_block(layer, args));
    return result(layer, args->y, (size_t)args->tokens * ROW_BYTES);
}

/* The oracle's call, with every tap. */
static moe4_forward_args traced(const test_block *block) {
    const moe4_layer *layer = build_layer(test_cpu(), &block->desc);
    moe4_forward_args args = test_block_call(block, layer, 0, BATCH);
    test_block_tap(MOE4_OP_BLOCK, layer, &args);
    CHECK_OK(moe4_layer_block(layer, &args));
    return args;
}

static void check_taps(const moe4_layer *layer, const moe4_forward_args *args,
                       const moe4_signature *signature, const moe4_forward_args *expected) {
    for (moe4_stage stage = 0; (int)stage < MOE4_BLOCK_STAGE_COUNT; stage++) {
        const moe4_resolved_operand *tap = &signature->operands[moe4_block_operand_of(stage)];
        if (args->taps[stage])
            test_check_bytes(__FILE__, __LINE__, tap->name,
                             result(layer, args->taps[stage], tap->bytes), expected->taps[stage],
                             tap->bytes);
    }
}

TEST_ON_DEVICES(block, taps_and_batches_change_no_bit) {
    for (block_kind kind = 0; kind < BLOCK_KINDS; kind++) {
        const test_block *block = test_block_new(kind);
        moe4_forward_args expected = traced(block);
        const moe4_layer *layer = build_layer(on.device, &block->desc);
        moe4_forward_args args = test_block_call(block, layer, 0, BATCH);
        args.schedule = on.schedule;
        CHECK_BYTES(run_block(layer, &args), expected.y, Y_BYTES);
        moe4_signature signature = test_block_tap(MOE4_OP_BLOCK, layer, &args);
        args.y = to_device(on.device, NULL, Y_BYTES);
        const uint16_t *y = run_block(layer, &args);
        check_taps(layer, &args, &signature, &expected);
        CHECK_BYTES(y, expected.y, Y_BYTES);

        args = test_block_call(block, layer, 7, 1);
        args.schedule = on.schedule;
        CHECK_BYTES(run_block(layer, &args), (char *)expected.y + (size_t)7 * ROW_BYTES, ROW_BYTES);
    }
}

TEST_ON_BOTH(block, is_its_router_and_then_the_rest) {
    for (block_kind kind = 0; kind < BLOCK_KINDS; kind++) {
        test_block *block = test_block_new(kind);
        moe4_forward_args expected = traced(block);
        const moe4_layer *layer = build_layer(device_at(row), &block->desc);
        moe4_forward_args routing = test_block_call(block, layer, 0, BATCH);
        moe4_signature signature = test_block_tap(MOE4_OP_ROUTE, layer, &routing);
        CHECK_OK(moe4_layer_route(layer, &routing));
        check_taps(layer, &routing, &signature, &expected);

        block->desc.router = NULL;
        layer = build_layer(device_at(row), &block->desc);
        moe4_forward_args args = test_block_call(block, layer, 0, BATCH);
        args.top_k = block->router.top_k;
        args.ids = routing.taps[MOE4_STAGE_IDS];
        args.weights = routing.taps[MOE4_STAGE_WEIGHTS];
        CHECK_BYTES(run_block(layer, &args), expected.y, Y_BYTES);
    }
}

TEST_ON_BOTH(block, forward_runs_the_routed_experts_at_their_own_width) {
    const test_block *block = test_block_new(BLOCK_LATENT);
    moe4_forward_args whole = traced(block);
    const moe4_layer *layer = build_layer(device_at(row), &block->desc);
    moe4_forward_args args =
        prepare_call((target){device_at(row), MOE4_SCHEDULE_AUTO}, layer,
                     (batch){BATCH, block->router.top_k, whole.taps[MOE4_STAGE_LATENT_X],
                             whole.taps[MOE4_STAGE_IDS], whole.taps[MOE4_STAGE_WEIGHTS]});
    CHECK_BYTES(forward(layer, &args), whole.taps[MOE4_STAGE_LATENT_Y],
                sizeof(uint16_t[BATCH][LATENT]));
    moe4_layer_info info = {.size = sizeof info};
    CHECK_OK(moe4_layer_describe(layer, &info));
    CHECK(info.hidden == LATENT && info.block_hidden == WIDTH);
    CHECK(info.router_experts == ROUTED && info.top_k == 3);
    CHECK(row ? info.device_bytes > layer->device_bytes : info.device_bytes == 0);
}

TEST(block, the_shared_expert_is_the_last_term_before_the_rounding) {
    moe4_forward_args args = traced(test_block_new(BLOCK_GATED));
    const uint16_t *d = args.taps[MOE4_STAGE_D];
    const uint16_t *shared_d = args.taps[MOE4_STAGE_SHARED_D];
    const float *weights = args.taps[MOE4_STAGE_WEIGHTS];
    const float *logits = args.taps[MOE4_STAGE_SHARED_LOGIT];
    for (int at = 0; at < BATCH * WIDTH; at++) {
        int token = at / WIDTH;
        float sum = 0;
        for (int route = 3 * token; route < 3 * token + 3; route++)
            sum = fmaf(weights[route], moe4_bf16_to_f32(d[route * WIDTH + at % WIDTH]), sum);
        sum = fmaf(moe4_sigmoid(logits[token]), moe4_bf16_to_f32(shared_d[at]), sum);
        CHECK_EQUAL(((uint16_t *)args.y)[at], moe4_f32_to_bf16(sum));
    }
}

TEST_ON_BOTH(block, a_range_of_the_experts_still_routes_over_all) {
    enum { FIRST = 5, HELD = 4, ROUTES = 3 * BATCH };
    test_block *block = test_block_new(BLOCK_SOFTMAX);
    moe4_forward_args whole = traced(block);
    const moe4_bank *banks[] = {block->desc.gate, block->desc.up, block->desc.down};
    for (size_t i = 0; i < MOE4_COUNT_OF(banks); i++) {
        ((moe4_bank *)banks[i])->weights += FIRST;
        ((moe4_bank *)banks[i])->experts = HELD;
    }
    block->desc.first_expert = FIRST;
    const moe4_layer *layer = build_layer(device_at(row), &block->desc);
    moe4_forward_args args = test_block_call(block, layer, 0, BATCH);
    test_block_tap(MOE4_OP_BLOCK, layer, &args);
    run_block(layer, &args);
    const int32_t *ids = result(layer, args.taps[MOE4_STAGE_IDS], sizeof(int32_t[ROUTES]));
    const char *d = result(layer, args.taps[MOE4_STAGE_D], sizeof(char[ROUTES][ROW_BYTES]));
    CHECK_BYTES(ids, whole.taps[MOE4_STAGE_IDS], sizeof(int32_t[ROUTES]));
    const char *zeros = test_alloc(ROW_BYTES);
    for (size_t route = 0; route < ROUTES; route++) {
        bool is_held = ids[route] >= FIRST && ids[route] < FIRST + HELD;
        CHECK_BYTES(d + route * ROW_BYTES,
                    is_held ? (char *)whole.taps[MOE4_STAGE_D] + route * ROW_BYTES : zeros,
                    ROW_BYTES);
    }
}

TEST_ON_BOTH(block, a_nan_reaches_only_its_token) {
    for (block_kind kind = 0; kind < BLOCK_KINDS; kind++) {
        const test_block *block = test_block_new(kind);
        moe4_forward_args clean = traced(block);
        uint16_t *expected = clean.y;
        ((uint16_t *)(block->router_x ? block->router_x : block->x))[WIDTH] = 0xffc1;
        for (int i = WIDTH; i < 2 * WIDTH; i++)
            expected[i] = MOE4_BF16_NAN;
        const moe4_layer *layer = build_layer(device_at(row), &block->desc);
        moe4_forward_args args = test_block_call(block, layer, 0, BATCH);
        CHECK_BYTES(run_block(layer, &args), expected, Y_BYTES);
    }
}

typedef struct captured {
    const moe4_layer *layer;
    moe4_forward_args args;
} captured;

static moe4_status enqueue(void *context, void *stream) {
    captured *call = context;
    call->args.stream = stream;
    return moe4_layer_block(call->layer, &call->args);
}

static void destroy_graph(void *graph) {
    moe4_graph_destroy(graph);
}

/* Each replay finds the routes of the one before in the workspace. */
TEST_ROWS(gpu_block, a_graph_routes_each_new_token, BLOCK_KINDS, block_kind_name) {
    moe4_device *gpu = test_gpu();
    const test_block *block = test_block_new((block_kind)row);
    const uint16_t *expected = traced(block).y;
    captured call = {.layer = build_layer(gpu, &block->desc)};
    call.args = test_block_call(block, call.layer, 0, 1);
    moe4_graph *graph;
    CHECK_OK(moe4_graph_capture(gpu, enqueue, &call, &graph));
    test_defer(destroy_graph, graph);
    for (int at = 0; at < BATCH * WIDTH; at += WIDTH) {
        CHECK_OK(moe4_device_upload(gpu, (void *)call.args.x, block->x + at, ROW_BYTES));
        if (block->router_x)
            CHECK_OK(moe4_device_upload(gpu, (void *)call.args.router_x, block->router_x + at,
                                        ROW_BYTES));
        if (call.args.token_ids)
            CHECK_OK(moe4_device_upload(gpu, (void *)call.args.token_ids,
                                        block->token_ids + at / WIDTH, sizeof(int32_t)));
        CHECK_OK(moe4_graph_replay(graph, NULL));
        CHECK_BYTES(from_device(gpu, call.args.y, ROW_BYTES), expected + at, ROW_BYTES);
    }
}

TEST_ON_BOTH(block, an_id_outside_the_vocabulary_spoils_only_its_token) {
    test_block *block = test_block_new(BLOCK_TABLE);
    const uint16_t *sound = traced(block).y;
    const moe4_layer *layer = build_layer(device_at(row), &block->desc);
    memcpy(block->token_ids, (int32_t[]){-1, VOCABULARY, INT32_MIN}, 3 * sizeof(int32_t));
    for (int64_t tokens = 4; tokens <= BATCH; tokens += BATCH - 4) { /* by both router kernels */
        moe4_forward_args args = test_block_call(block, layer, 0, tokens);
        test_block_tap(MOE4_OP_BLOCK, layer, &args);
        const uint16_t *y = run_block(layer, &args);
        const int32_t *ids = result(layer, args.taps[MOE4_STAGE_IDS], 9 * sizeof *ids);
        for (int i = 0; i < 9; i++)
            CHECK_EQUAL(ids[i], i % 3);
        for (int i = 0; i < tokens * WIDTH; i++)
            CHECK_EQUAL(y[i], i < 3 * WIDTH ? 0x7fff : sound[i]);
        args.token_ids = NULL;
        CHECK_FAILS(moe4_layer_block(layer, &args), MOE4_ERROR_ARGUMENT, "token_ids is missing");
    }
}

/* With no epsilon, the norm of a skipped route's zeros is NaN. */
TEST_ON_BOTH(block, skips_the_norms_of_routes_outside_its_range) {
    test_block *block = test_block_new(BLOCK_NORMED_ROUTES);
    block->norms[MOE4_NORM_EXPERT].epsilon = 0;
    block->desc.router = NULL;
    const uint16_t *y[2];
    for (int32_t first = 0; first < 2; first++) {
        const int32_t ids[] = {first - 1, first + ROUTED - 1, first + ROUTED};
        block->desc.first_expert = first;
        const moe4_layer *layer = build_layer(device_at(row), &block->desc);
        moe4_forward_args args = test_block_call(block, layer, 0, 1);
        args.top_k = 3;
        args.ids = to_device(layer->device, ids, sizeof ids);
        args.weights = to_device(layer->device, (float[]){1, 0.5f, 1}, sizeof(float[3]));
        y[first] = run_block(layer, &args);
        CHECK(isfinite(moe4_bf16_to_f32(y[first][0])));
    }
    CHECK_BYTES(y[1], y[0], ROW_BYTES);
}

TEST_ON_BOTH(block, takes_a_new_table_and_new_scales_but_no_new_constants) {
    test_block *block = test_block_new(BLOCK_TABLE);
    moe4_norm norm = {.size = sizeof norm};
    block->desc.output_norm = &norm;
    block->desc.activation = MOE4_ACTIVATION_CLAMPED_SILU;
    moe4_layer *layer = (moe4_layer *)build_layer(device_at(row), &block->desc);
    norm.scales = draw_floats(&block->stream, WIDTH, 0, 3);
    block->router.token_experts = (int32_t[VOCABULARY * 3]){1, 2, 3};
    CHECK_OK(moe4_layer_replace(layer, &block->desc));
    moe4_forward_args args = test_block_call(block, layer, 0, BATCH);
    CHECK_BYTES(run_block(layer, &args), traced(block).y, Y_BYTES);

    block->router.vocabulary--;
    CHECK_FAILS(moe4_layer_replace(layer, &block->desc), MOE4_ERROR_ARGUMENT,
                "router: the size of token_experts is not");
    norm.scales_first = 1;
    CHECK_FAILS(moe4_layer_replace(layer, &block->desc), MOE4_ERROR_ARGUMENT, "output_norm is not");
    block->desc.activation_alpha = 2;
    CHECK_FAILS(moe4_layer_replace(layer, &block->desc), MOE4_ERROR_ARGUMENT,
                "activation_alpha is not");
}
