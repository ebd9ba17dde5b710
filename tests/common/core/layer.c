#include "tests/common/core/fixture.h"

#include <math.h>

#define NOT_BUILT(field, value, part) REFUSED_WITH(field, value, core_fixture_build(f), part)

static const char *projection_name(int row) {
    return moe4_projection_names[row];
}

TEST(layer_create, refuses_a_wrong_desc) {
    core_fixture *f = core_fixture_new();
    REFUSED(moe4_layer_create(NULL, &f->desc, &f->layer), "device is NULL");
    REFUSED(moe4_layer_create(&f->device, NULL, &f->layer), "moe4_layer_desc is NULL");
    REFUSED(moe4_layer_create(&f->device, &f->desc, NULL), "layer is NULL");
    NOT_BUILT(f->desc.size, 0, "moe4_layer_desc.size is 0");
    NOT_BUILT(f->desc.gate, NULL, "gate: moe4_bank is NULL");
    NOT_BUILT(f->desc.up, NULL, "up: moe4_bank is NULL");
    NOT_BUILT(f->desc.down, NULL, "down: moe4_bank is NULL");
    NOT_BUILT(f->desc.variant, "w4a17", "unknown variant 'w4a17'");
    NOT_BUILT(f->desc.activation, (moe4_activation)MOE4_ACTIVATION_COUNT, "activation is");
    NOT_BUILT(f->desc.first_expert, -1, "first_expert is -1");
    NOT_BUILT(f->desc.first_expert, INT32_MAX, "first_expert is 2147483647");
    CHECK(!f->layer && f->prepared == 0);
}

TEST_ROWS(layer_create, refuses_a_wrong_bank, MOE4_PROJECTION_COUNT, projection_name) {
    core_fixture *f = core_fixture_new();
    moe4_bank *bank = &f->banks[row];
    NOT_BUILT(bank->size, sizeof *bank - 1, "moe4_bank.size");
    NOT_BUILT(bank->format, (moe4_format)MOE4_FORMAT_COUNT, "format is");
    NOT_BUILT(bank->experts, 0, "experts is 0");
    NOT_BUILT(bank->experts, MOE4_MAX_EXPERTS + 1, "experts is 4097, but must be from 1 to 4096");
    NOT_BUILT(bank->rows, 0, "rows is 0");
    NOT_BUILT(bank->rows, 24, "rows is 24, but must be a multiple of 16");
    NOT_BUILT(bank->columns, MOE4_MAX_WIDTH + 16, "columns is 65552, but must be from 16 to 65536");
    NOT_BUILT(bank->weights, NULL, "weights is NULL");
    NOT_BUILT(bank->scales, NULL, "scales is NULL");
    NOT_BUILT(bank->weight_stride, bank->columns / 2 - 1, "weight_stride is");
    NOT_BUILT(bank->weight_stride, INT64_MAX, "weight_stride is");
    NOT_BUILT(bank->scale_stride, -1, "scale_stride is -1");
    CHECK_CONTAINS(moe4_last_error(), test_format("%s: ", projection_name(row)));
    CHECK_EQUAL(f->prepared, 0);
}

TEST_ROWS(layer_create, names_a_wrong_expert, MOE4_PROJECTION_COUNT, projection_name) {
    core_fixture *f = core_fixture_new();
    bank_arrays *arrays = &f->arrays[row];
    uint8_t *last_scale = &arrays->scale_bytes[1][sizeof arrays->scale_bytes[1] - 1];
    NOT_BUILT(arrays->weights[1], NULL, "expert 1: its entry of weights is NULL");
    NOT_BUILT(arrays->scales[0], NULL, "expert 0: its entry of scales is NULL");
    NOT_BUILT(arrays->biases[1], NULL, "expert 1: its entry of biases is NULL");
    NOT_BUILT(arrays->biases[1], (const void *)((const char *)f->zeros + 2), "not aligned to 4");
    NOT_BUILT(arrays->global_scales[0], NAN, "expert 0: the global scale is not finite");
    NOT_BUILT(arrays->global_scales[1], -INFINITY, "expert 1: the global scale is not finite");
    NOT_BUILT(arrays->global_scales[1], -0x1p121f, "overflows");
    NOT_BUILT(arrays->scale_bytes[0][0], 0x7f, "expert 0: the block scale at [0, 0] is not finite");
    NOT_BUILT(*last_scale, 0xff, row == MOE4_DOWN ? "[31, 0]" : "[15, 1]");
    CHECK_CONTAINS(moe4_last_error(), test_format("%s: expert 1", projection_name(row)));
    arrays->global_scales[1] = 0x1.fffffep120f;
    CHECK_OK(core_fixture_build(f));
}

TEST(layer_create, refuses_banks_that_contradict_each_other) {
    core_fixture *f = core_fixture_new();
    moe4_bank *up = &f->banks[MOE4_UP];
    moe4_bank *down = &f->banks[MOE4_DOWN];
    NOT_BUILT(up->format, MOE4_FORMAT_BF16, "up.format is bf16, but gate.format is nvfp4");
    NOT_BUILT(up->experts, 1, "up.experts is 1, but gate.experts is 2");
    NOT_BUILT(up->rows, 48, "up.rows is 48, but gate.rows is 16");
    NOT_BUILT(up->columns, 48, "up.columns is 48, but gate.columns is 32");
    NOT_BUILT(down->experts, 3, "down.experts is 3, but gate.experts is 2");
    NOT_BUILT(down->rows, 16, "down.rows is 16, but gate.columns is 32");
    NOT_BUILT(down->columns, 32, "down.columns is 32, but gate.rows is 16");
}

TEST(layer_create, does_not_read_the_gaps_between_rows_of_scales) {
    core_fixture *f = core_fixture_new();
    uint8_t *scales = test_alloc(2 * HIDDEN);
    for (int i = 1; i < 2 * HIDDEN; i += 2)
        scales[i] = 0x7f;
    f->arrays[MOE4_DOWN].scales[0] = f->arrays[MOE4_DOWN].scales[1] = scales;
    f->banks[MOE4_DOWN].scale_stride = 2;
    CHECK_OK(core_fixture_build(f));
}

TEST(layer_create, copies_the_arrays_and_fills_in_defaults) {
    core_fixture *f = core_fixture_new();
    f->banks[MOE4_DOWN].format = MOE4_FORMAT_BF16;
    f->banks[MOE4_DOWN].global_scales = NULL;
    f->banks[MOE4_DOWN].biases = NULL;
    CHECK_OK(core_fixture_build(f));
    memset(f->arrays, 0, sizeof f->arrays);
    const moe4_bank *gate = &f->layer->banks[MOE4_GATE];
    const moe4_bank *down = &f->layer->banks[MOE4_DOWN];
    CHECK(gate->weights[1] == f->zeros && gate->biases[1] == f->zeros && gate->scales[1]);
    CHECK(gate->weight_stride == HIDDEN / 2 && gate->scale_stride == HIDDEN / 16);
    CHECK(down->weight_stride == INTERMEDIATE * 2 && !down->scales && !down->biases);
    CHECK(moe4_bank_alpha(gate, 1) == 64 && moe4_bank_alpha(down, 1) == 1);
}

TEST(layer_create, releases_what_the_device_failed_to_prepare) {
    core_fixture *f = core_fixture_new();
    f->prepare_status = MOE4_ERROR_MEMORY;
    CHECK_FAILS(core_fixture_build(f), MOE4_ERROR_MEMORY, "no room");
    CHECK(!f->layer && f->prepared == 1 && f->released == 1);
}

TEST(layer_describe, gives_the_sizes) {
    core_fixture *f = core_fixture_new();
    moe4_layer_info info = {.size = sizeof info};
    f->desc.first_expert = INT32_MAX - 1;
    CHECK_OK(core_fixture_build(f));
    REFUSED(moe4_layer_describe(NULL, &info), "layer is NULL");
    REFUSED(moe4_layer_describe(f->layer, NULL), "moe4_layer_info is NULL");
    CHECK_OK(moe4_layer_describe(f->layer, &info));
    CHECK(info.experts == EXPERTS && info.first_expert == INT32_MAX - 1);
    CHECK(info.hidden == HIDDEN && info.intermediate == INTERMEDIATE && info.device_bytes == 576);
    CHECK_TEXT(info.variant, "w4a16");
}
