/* Faults reported against other quantized MoE implementations, each reduced to a small input.
 * More are in checkpoint_faults.c and variants.c. The overflow of 32-bit offsets is in limits.c. */
#include "tests/layer/plain_layer.h"

#include <math.h>

enum { W = BASE_WIDTH };

TEST_ON_DEVICES(field_faults, base_case) {
    const moe4_layer *layer = build_layer(on.device, &base_layer()->desc);
    moe4_forward_args args =
        prepare_call(on, layer, (batch){1, 1, repeated(1, W), (int32_t[]){0}, (float[]){1}});
    const float stages[MOE4_COMMON_STAGE_COUNT] = {32, 32, 1024, 1};
    size_t bytes = 0;
    for (int stage = 0; stage < MOE4_COMMON_STAGE_COUNT; stage++)
        bytes = add_tap(layer, &args, (moe4_stage)stage);
    check_rows(forward(layer, &args), 1, W, (float[]){1});
    for (int stage = 0; stage < MOE4_COMMON_STAGE_COUNT; stage++)
        check_rows(from_device(on.device, args.taps[stage], bytes), 1, W, &stages[stage]);
}

TEST_ON_DEVICES(field_faults, gate_and_up_keep_their_own_global_scales) {
    plain_layer *plain = base_layer();
    plain->up.globals[0] = 0.125F;
    plain->up.globals[1] = 2;
    check_ones(on, &plain->desc, 2, (int32_t[]){0, 1}, (float[]){0.25F, 4});
}

TEST_ON_DEVICES(field_faults, padding_does_not_shift_later_experts) {
    plain_layer *plain = make_plain_layer(2, 80, W);
    fill_expert(&plain->down, 1, 0x22, 0x40);
    uint16_t *x = repeated(1, 80);
    memset(x + 64, 0, 16 * sizeof *x);
    const moe4_layer *layer = build_layer(on.device, &plain->desc);
    moe4_forward_args args =
        prepare_call(on, layer, (batch){1, 1, x, (int32_t[]){1}, (float[]){1}});
    check_rows(forward(layer, &args), 1, 80, (float[]){2});
}

static void skip_weights(plain_bank *bank, int64_t weights) {
    for (int expert = 0; expert < bank->bank.experts; expert++) {
        bank->codes[expert] += weights / 2;
        bank->scales[expert] += weights / 16;
    }
}

/* As a tensor-parallel rank sees it: half the rows of gate and up, half the columns of down. */
static const moe4_layer_desc *half_of(int64_t intermediate, int64_t rank) {
    plain_layer *plain = make_plain_layer(2, W, intermediate);
    int64_t half = intermediate / 2;
    plain->gate.bank.rows = plain->up.bank.rows = plain->down.bank.columns = half;
    plain->down.bank.weight_stride = intermediate / 2;
    plain->down.bank.scale_stride = intermediate / 16;
    skip_weights(&plain->gate, rank * half * W);
    skip_weights(&plain->up, rank * half * W);
    skip_weights(&plain->down, rank * half);
    return &plain->desc;
}

TEST_ON_DEVICES(field_faults, odd_width_after_a_tensor_parallel_split) {
    check_one_token(on, &make_plain_layer(2, W, 96)->desc, 0, 1.5F);
    check_one_token(on, &make_plain_layer(2, W, 704)->desc, 0, 11);
    for (int rank = 0; rank < 2; rank++) {
        check_one_token(on, half_of(96, rank), 0, 0.75F);
        check_one_token(on, half_of(704, rank), 0, 5.5F);
    }
}

TEST_ON_DEVICES(field_faults, invalid_ids_add_nothing) {
    const int32_t ids[] = {0, -1, 2, 1, -1, INT32_MAX};
    const float weights[] = {0.5F, 0.5F, 0.5F, 0.5F, 0.5F, 0.5F};
    const moe4_layer *layer = build_layer(on.device, &base_layer()->desc);
    moe4_forward_args args =
        prepare_call(on, layer, (batch){3, 2, repeated(1, 3 * W), ids, weights});
    check_rows(forward(layer, &args), 3, W, (float[]){0.5F, 0.5F, 0});
}

TEST_ON_DEVICES(field_faults, nan_and_inf_stay_in_their_token) {
    const moe4_layer *layer = build_layer(on.device, &base_layer()->desc);
    const float specials[] = {NAN, INFINITY};
    for (size_t i = 0; i < MOE4_COUNT_OF(specials); i++)
        for (int32_t id = -1; id <= 0; id++) {
            uint16_t *x = repeated(1, 3 * W);
            memcpy(x + W, repeated(specials[i], W), W * sizeof *x);
            batch in = {3, 1, x, (int32_t[]){0, id, 0}, (float[]){1, 1, 1}};
            moe4_forward_args args = prepare_call(on, layer, in);
            check_rows(forward(layer, &args), 3, W, (float[]){1, id < 0 ? 0 : specials[i], 1});
        }
}

TEST_ON_DEVICES(field_faults, a_sum_past_the_range_of_f16) {
    plain_layer *plain = base_layer();
    fill_expert(&plain->gate, 0, 0x77, 0x78);
    fill_expert(&plain->up, 0, 0x77, 0x78);
    plain->gate.globals[0] = plain->up.globals[0] = 0x1p-11F;
    check_one_token(on, &plain->desc, 0, 2.25F);
}

/* Only in slot order is the 1 lost. */
static batch order_sensitive_batch(int64_t tokens) {
    int32_t *ids = test_alloc((size_t)tokens * 3 * sizeof *ids);
    float *weights = test_alloc((size_t)tokens * 3 * sizeof *weights);
    for (int64_t route = 0; route < tokens * 3; route++) {
        ids[route] = (int32_t)(route % 3);
        weights[route] = (const float[]){0x1p25F, 1, -0x1p25F}[route % 3];
    }
    return (batch){tokens, 3, repeated(1, tokens * W), ids, weights};
}

static void check_runs_give_zero(target on, int64_t tokens, int64_t runs) {
    const moe4_layer *layer = build_layer(on.device, &make_plain_layer(3, W, W)->desc);
    moe4_forward_args args = prepare_call(on, layer, order_sensitive_batch(tokens));
    size_t bytes = (size_t)(runs * tokens * W) * sizeof(uint16_t);
    uint16_t *outputs = to_device(on.device, NULL, bytes);
    for (int64_t run = 0; run < runs; run++) {
        args.y = outputs + run * tokens * W;
        CHECK_OK(moe4_layer_forward(layer, &args));
    }
    CHECK_BYTES(from_device(on.device, outputs, bytes), test_alloc(bytes), bytes);
}

TEST_ON_DEVICES(field_faults, every_run_sums_in_slot_order) {
    check_runs_give_zero(on, 1, 1000);
    check_runs_give_zero(on, 257, on.device->is_gpu ? 1000 : 4);
}

TEST_ON_DEVICES(field_faults, an_empty_batch_does_nothing) {
    const moe4_layer *layer = build_layer(on.device, &base_layer()->desc);
    moe4_forward_args empty = {.size = sizeof empty, .top_k = 1, .schedule = on.schedule};
    CHECK_OK(moe4_layer_forward(layer, &empty));
    CHECK_OK(moe4_layer_experts(layer, &empty));

    moe4_forward_args args =
        prepare_call(on, layer, (batch){1, 1, repeated(1, W), (int32_t[]){0}, (float[]){1}});
    args.tokens = 0;
    CHECK_OK(moe4_layer_forward(layer, &args));
    uint8_t untouched[W * sizeof(uint16_t)];
    memset(untouched, POISON, sizeof untouched);
    CHECK_BYTES(from_device(on.device, args.y, sizeof untouched), untouched, sizeof untouched);

    args.tokens = 1;
    check_rows(forward(layer, &args), 1, W, (float[]){1});
}

/* g = 1 and u = 32, so h = bf16(32 silu(1)) = 23.375. Swapped, they would give y = 1. */
TEST_ON_DEVICES(field_faults, gate_and_up_are_not_swapped) {
    plain_layer *plain = base_layer();
    plain->gate.globals[0] = 0x1p-6F;
    plain->down.globals[0] = 0x1p-11F;
    check_one_token(on, &plain->desc, 0, 0.73046875F);
}

typedef struct {
    const moe4_layer *layer;
    moe4_forward_args args;
} captured_call;

static moe4_status enqueue(void *context, void *stream) {
    captured_call call = *(const captured_call *)context;
    call.args.stream = stream;
    return moe4_layer_forward(call.layer, &call.args);
}

static void destroy_graph(void *graph) {
    moe4_graph_destroy(graph);
}

TEST_ON_GPU(field_faults, a_graph_replays_on_the_buffers_as_they_are_now) {
    const size_t bytes = sizeof(uint16_t) * 2 * W;
    captured_call call = {.layer = build_layer(on.device, &base_layer()->desc)};
    batch zeros = {2, 1, repeated(0, 2 * W), (int32_t[]){0, 0}, (float[]){1, 1}};
    call.args = prepare_call(on, call.layer, zeros);
    moe4_graph *graph = NULL;
    CHECK_OK(moe4_graph_capture(on.device, enqueue, &call, &graph));
    test_defer(destroy_graph, graph);
    CHECK_OK(moe4_graph_replay(graph, NULL));
    check_rows(from_device(on.device, call.args.y, bytes), 2, W, (float[]){0, 0});

    const int32_t ids[] = {1, -1};
    CHECK_OK(moe4_device_upload(on.device, (void *)call.args.x, repeated(1, 2 * W), bytes));
    CHECK_OK(moe4_device_upload(on.device, (void *)call.args.ids, ids, sizeof ids));
    for (int replay = 0; replay < 2; replay++) {
        CHECK_OK(moe4_graph_replay(graph, NULL));
        check_rows(from_device(on.device, call.args.y, bytes), 2, W, (float[]){1, 0});
        CHECK_OK(moe4_device_fill(on.device, call.args.y, POISON, bytes));
        CHECK_OK(moe4_device_fill(on.device, call.args.workspace, 0xff, call.args.workspace_bytes));
    }
    check_rows(forward(call.layer, &call.args), 2, W, (float[]){1, 0});
}
