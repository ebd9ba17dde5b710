#include "tests/common/core/fixture.h"

static moe4_status record_call(moe4_device *device, const moe4_call *call) {
    core_fixture *fixture = (core_fixture *)device;
    fixture->calls++;
    fixture->last_call = *call;
    return MOE4_OK;
}

static size_t workspace_size(const moe4_call *call) {
    return call->layer ? WORKSPACE_BYTES : 0;
}

static moe4_status prepare_layer(moe4_layer *layer) {
    core_fixture *fixture = (core_fixture *)layer->device;
    fixture->prepared++;
    layer->device_bytes = 576;
    return fixture->prepare_status ? MOE4_FAIL(fixture->prepare_status, "no room") : MOE4_OK;
}

static void release_layer(moe4_layer *layer) {
    ((core_fixture *)layer->device)->released++;
}

static const moe4_device_table table = {
    .operators = {[MOE4_OP_FORWARD] = record_call,
                  [MOE4_OP_EXPERTS] = record_call,
                  [MOE4_OP_COMBINE] = record_call},
    .workspace_size = workspace_size,
    .prepare_layer = prepare_layer,
    .release_layer = release_layer,
};

static void fill_bank(core_fixture *fixture, int projection) {
    bank_arrays *arrays = &fixture->arrays[projection];
    for (int expert = 0; expert < EXPERTS; expert++) {
        arrays->weights[expert] = fixture->zeros;
        arrays->scales[expert] = arrays->scale_bytes[expert];
        arrays->biases[expert] = fixture->zeros;
        arrays->global_scales[expert] = 0.5f;
    }
    bool is_down = projection == MOE4_DOWN;
    fixture->banks[projection] = (moe4_bank){.size = sizeof(moe4_bank),
                                             .experts = EXPERTS,
                                             .rows = is_down ? HIDDEN : INTERMEDIATE,
                                             .columns = is_down ? INTERMEDIATE : HIDDEN,
                                             .weights = arrays->weights,
                                             .scales = arrays->scales,
                                             .global_scales = arrays->global_scales,
                                             .biases = arrays->biases};
}

static void destroy_layer(void *object) {
    moe4_layer_destroy(((core_fixture *)object)->layer);
}

/* Large enough for any of the call's tensors. */
static void *new_buffer(void) {
    char *start = test_alloc(1024);
    return start + (16 - (uintptr_t)start % 16);
}

core_fixture *core_fixture_new(void) {
    core_fixture *fixture = test_alloc(sizeof *fixture);
    test_defer(destroy_layer, fixture);
    fixture->device = (moe4_device){.table = &table, .name = "recorder", .alignment = 16};
    for (int projection = 0; projection < MOE4_PROJECTION_COUNT; projection++)
        fill_bank(fixture, projection);
    fixture->desc = (moe4_layer_desc){.size = sizeof(moe4_layer_desc),
                                      .gate = &fixture->banks[MOE4_GATE],
                                      .up = &fixture->banks[MOE4_UP],
                                      .down = &fixture->banks[MOE4_DOWN]};
    fixture->args = (moe4_forward_args){.size = sizeof(moe4_forward_args),
                                        .tokens = TOKENS,
                                        .top_k = TOP_K,
                                        .x = new_buffer(),
                                        .ids = new_buffer(),
                                        .weights = new_buffer(),
                                        .y = new_buffer(),
                                        .workspace = new_buffer(),
                                        .workspace_bytes = WORKSPACE_BYTES};
    for (int stage = 0; stage < MOE4_COMMON_STAGE_COUNT; stage++)
        fixture->args.taps[stage] = new_buffer();
    return fixture;
}

moe4_status core_fixture_build(core_fixture *fixture) {
    moe4_layer_destroy(fixture->layer);
    return moe4_layer_create(&fixture->device, &fixture->desc, &fixture->layer);
}
