#include "tests/common/core/fixture.h"

#define NOT_RUN(field, value, part)                                                                \
    REFUSED_WITH(f->args.field, value, moe4_layer_forward(f->layer, &f->args), part)

static core_fixture *with_layer(void) {
    core_fixture *f = core_fixture_new();
    CHECK_OK(core_fixture_build(f));
    return f;
}

static void *offset(const void *pointer, int bytes) {
    return (char *)pointer + bytes;
}

TEST(dispatch, refuses_sizes_past_the_limits) {
    core_fixture *f = with_layer();
    REFUSED(moe4_layer_forward(NULL, &f->args), "layer is NULL");
    REFUSED(moe4_layer_forward(f->layer, NULL), "moe4_forward_args is NULL");
    NOT_RUN(size, 8, "moe4_forward_args.size is 8");
    NOT_RUN(tokens, -1, "tokens is -1");
    NOT_RUN(tokens, MOE4_MAX_TOKENS + 1, "tokens is 1048577, but must be from 0 to 1048576");
    NOT_RUN(top_k, 0, "top_k is 0");
    NOT_RUN(top_k, MOE4_MAX_TOP_K + 1, "top_k is 65, but must be from 1 to 64");
    NOT_RUN(schedule, (moe4_schedule)MOE4_SCHEDULE_COUNT, "schedule is");
    CHECK_EQUAL(f->calls, 0);
}

TEST(dispatch, refuses_wrong_buffers) {
    core_fixture *f = with_layer();
    NOT_RUN(x, NULL, "x is NULL");
    NOT_RUN(ids, NULL, "ids is NULL");
    NOT_RUN(weights, NULL, "weights is NULL");
    NOT_RUN(y, NULL, "y is NULL");
    NOT_RUN(workspace, NULL, "workspace is NULL");
    NOT_RUN(workspace_bytes, WORKSPACE_BYTES - 1, "workspace_bytes is 63, but this call needs 64");
    NOT_RUN(x, offset(f->args.x, 8), "x is not aligned to 16 bytes");
    NOT_RUN(ids, offset(f->args.ids, 2), "ids is not aligned to 4 bytes");
    NOT_RUN(taps[MOE4_STAGE_U], offset(f->args.taps[MOE4_STAGE_U], 2), "u is not aligned to 16");
    NOT_RUN(workspace, offset(f->args.workspace, 4), "workspace is not aligned to 16 bytes");
    NOT_RUN(taps[MOE4_STAGE_COUNT], f->zeros, "no such stage");
    NOT_RUN(taps[MOE4_STAGE_UP_INPUT], f->zeros, "up_input is tapped, but this layer has no such");
    NOT_RUN(taps[MOE4_MAX_STAGES - 1], f->zeros, "taps[31]");
    CHECK_EQUAL(f->calls, 0);
}

TEST(dispatch, refuses_an_output_that_overlaps_another_buffer) {
    core_fixture *f = with_layer();
    const int x_bytes = TOKENS * HIDDEN * 2;
    NOT_RUN(y, offset(f->args.x, 0), "y overlaps x");
    NOT_RUN(y, offset(f->args.x, x_bytes - 16), "y overlaps x");
    NOT_RUN(x, offset(f->args.y, x_bytes - 16), "y overlaps x");
    NOT_RUN(taps[MOE4_STAGE_H], f->args.taps[MOE4_STAGE_G], "h overlaps g");
    NOT_RUN(workspace, f->args.y, "workspace overlaps y");
    f->args.y = offset(f->args.x, x_bytes);
    f->args.ids = offset(f->args.weights, 4);
    CHECK_OK(moe4_layer_forward(f->layer, &f->args));
}

TEST(dispatch, no_tokens_need_no_buffers) {
    core_fixture *f = with_layer();
    moe4_forward_args empty = {.size = sizeof empty, .top_k = 1};
    CHECK_OK(moe4_layer_forward(f->layer, &empty));
    CHECK_OK(moe4_layer_experts(f->layer, &empty));
    CHECK_EQUAL(f->calls, 0);
}

TEST(dispatch, hands_the_device_the_whole_call) {
    core_fixture *f = with_layer();
    const int64_t dims[MOE4_DIM_COUNT] = {TOKENS, TOP_K, EXPERTS, HIDDEN, INTERMEDIATE};
    const void *tensors[] = {f->args.x,       f->args.ids,     f->args.weights, f->args.taps[0],
                             f->args.taps[1], f->args.taps[2], f->args.taps[3]};
    f->args.stream = f;
    CHECK_OK(moe4_layer_forward(f->layer, &f->args));
    CHECK_BYTES(f->last_call.dims, dims, sizeof dims);
    CHECK_BYTES(f->last_call.tensors, tensors, sizeof tensors);
    CHECK(f->last_call.tensors[MOE4_LAYER_Y] == f->args.y);
    CHECK(f->last_call.stream == f && f->last_call.workspace == f->args.workspace);
}

TEST(dispatch, auto_is_the_schedule_of_the_variant) {
    moe4_variant variant = {.recipe = moe4_variants[0].recipe, .schedule = MOE4_SCHEDULE_PREFILL};
    core_fixture *f = with_layer();
    f->layer->variant = &variant;
    CHECK_OK(moe4_layer_forward(f->layer, &f->args));
    CHECK_EQUAL(f->last_call.schedule, MOE4_SCHEDULE_PREFILL);
    f->args.schedule = MOE4_SCHEDULE_DECODE;
    CHECK_OK(moe4_layer_forward(f->layer, &f->args));
    CHECK_EQUAL(f->last_call.schedule, MOE4_SCHEDULE_DECODE);
}

TEST(dispatch, experts_needs_d_and_ignores_weights_and_y) {
    core_fixture *f = with_layer();
    REFUSED_WITH(f->args.taps[MOE4_STAGE_D], NULL, moe4_layer_experts(f->layer, &f->args),
                 "d is NULL");
    f->args.weights = NULL;
    CHECK_OK(moe4_layer_experts(f->layer, &f->args));
    CHECK(f->last_call.op == MOE4_OP_EXPERTS && !f->last_call.tensors[MOE4_LAYER_Y]);
}

TEST(dispatch, checks_a_combine) {
    core_fixture *f = core_fixture_new();
    moe4_combine_args args = {sizeof args, TOKENS,      HIDDEN,          TOP_K,     EXPERTS,
                              f->args.x,   f->args.ids, f->args.weights, f->args.y, NULL};
    REFUSED(moe4_combine(NULL, &args), "device is NULL");
    REFUSED(moe4_combine(&f->device, NULL), "moe4_combine_args is NULL");
    REFUSED_WITH(args.hidden, 40, moe4_combine(&f->device, &args), "hidden is 40");
    REFUSED_WITH(args.experts, 0, moe4_combine(&f->device, &args), "experts is 0");
    REFUSED_WITH(args.top_k, 65, moe4_combine(&f->device, &args), "top_k is 65");
    REFUSED_WITH(args.d, NULL, moe4_combine(&f->device, &args), "d is NULL");
    CHECK_OK(moe4_combine(&f->device, &args));
    CHECK_EQUAL(f->calls, 1);
}

TEST(dispatch, refuses_a_call_that_the_device_cannot_take) {
    core_fixture *f = with_layer();
    REFUSED(moe4_dispatch(&f->device, NULL), "call is NULL");
    REFUSED(moe4_dispatch(&f->device, &(moe4_call){.op = MOE4_OP_COUNT}), "op is");
    REFUSED(moe4_dispatch(&f->device, &(moe4_call){.op = MOE4_OP_FORWARD}), "layer is NULL");
    REFUSED(moe4_dispatch(test_cpu(), &(moe4_call){.layer = f->layer}), "another device");
    CHECK_FAILS(moe4_dispatch(&f->device, &(moe4_call){.op = MOE4_OP_STEP_F16}),
                MOE4_ERROR_UNSUPPORTED, "recorder has no operator step_f16");
}

TEST(dispatch, sizes_a_workspace) {
    core_fixture *f = with_layer();
    size_t bytes = 0;
    REFUSED(moe4_layer_workspace_size(NULL, 1, 1, &bytes), "layer is NULL");
    REFUSED(moe4_layer_workspace_size(f->layer, 1, 1, NULL), "bytes is NULL");
    REFUSED(moe4_layer_workspace_size(f->layer, INT64_MAX, 1, &bytes), "tokens is");
    CHECK_OK(moe4_layer_workspace_size(f->layer, MOE4_MAX_TOKENS, MOE4_MAX_TOP_K, &bytes));
    CHECK_EQUAL(bytes, WORKSPACE_BYTES);
    CHECK_OK(moe4_layer_workspace_size(f->layer, 0, 1, &bytes));
    CHECK_EQUAL(bytes, 0);
}
