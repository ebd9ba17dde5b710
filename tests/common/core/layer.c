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
    NOT_BUILT(f->desc.activation_limit, -1, "activation_limit is -1");
    NOT_BUILT(f->desc.activation_limit, NAN, "activation_limit is nan");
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
    NOT_BUILT(bank->size, offsetof(moe4_bank, input_scale_names), "moe4_bank.size");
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
    moe4_bank *gate = &f->banks[MOE4_GATE];
    moe4_bank *down = &f->banks[MOE4_DOWN];
    NOT_BUILT(gate->experts, 1, "gate.experts is 1, but up.experts is 2");
    NOT_BUILT(gate->rows, 48, "gate.rows is 48, but up.rows is 16");
    NOT_BUILT(gate->columns, 48, "gate.columns is 48, but up.columns is 32");
    NOT_BUILT(down->experts, 3, "down.experts is 3, but up.experts is 2");
    NOT_BUILT(down->rows, 16, "down.rows is 16, but up.columns is 32");
    NOT_BUILT(down->columns, 32, "down.columns is 32, but up.rows is 16");
}

TEST(layer_create, takes_no_gate_unless_the_activation_needs_one) {
    core_fixture *f = core_fixture_new();
    f->desc.gate = NULL;
    NOT_BUILT(f->desc.activation, MOE4_ACTIVATION_CLAMPED_SWIGLU, "gate is NULL, but activation");
    CHECK_OK(core_fixture_build(f));
    CHECK(!f->layer->has_gate && !moe4_layer_has(f->layer, MOE4_GATE));
    CHECK(f->layer->gating.limit == 7);
}

TEST(layer_create, refuses_wrong_constants_of_an_activation) {
    core_fixture *f = core_fixture_new();
    NOT_BUILT(f->desc.activation_up_limit, 3,
              "activation_up_limit is 3, but activation silu has no");
    NOT_BUILT(f->desc.activation_alpha, 2, "activation_alpha is 2, but activation silu has no");
    f->desc.activation = MOE4_ACTIVATION_SOFT_CAPPED_SILU;
    NOT_BUILT(f->desc.gate, NULL, "gate is NULL, but activation soft_capped_silu");
    NOT_BUILT(f->desc.activation_offset, 2, "activation_offset is 2, but activation soft_capped");
    NOT_BUILT(f->desc.activation_limit, 1e-40f,
              "activation_limit is 9.99995e-41, but must be from");
    NOT_BUILT(f->desc.activation_up_limit, -1, "activation_up_limit is -1, but must be from");
    NOT_BUILT(f->desc.activation_alpha, NAN, "activation_alpha is nan, but must be from");
    f->desc.activation = MOE4_ACTIVATION_CLAMPED_SWIGLU;
    NOT_BUILT(f->desc.activation_offset, INFINITY, "activation_offset is inf, but must be from");
}

TEST(layer_create, refuses_a_wrong_mxfp4_bank) {
    core_fixture *f = core_fixture_new();
    uint8_t *scales = f->arrays[MOE4_UP].scale_bytes[1];
    NOT_BUILT(f->banks[MOE4_DOWN].format, MOE4_FORMAT_MXFP4,
              "down: columns is 16, but must be a multiple of the 32");
    f->banks[MOE4_UP].format = MOE4_FORMAT_MXFP4;
    NOT_BUILT(scales[15], 0xff, "up: expert 1: the block scale at [15, 0] is not finite");
    scales[15] = 0x7f; /* 1, and not E4M3's NaN */
    CHECK_OK(core_fixture_build(f));
}

TEST(layer_create, refuses_a_wrong_fp8_bank) {
    core_fixture *f = core_fixture_new();
    moe4_bank *up = &f->banks[MOE4_UP];
    uint8_t codes[INTERMEDIATE][32] = {{0}};
    float scales[2] = {1, 1};
    f->arrays[MOE4_UP].weights[0] = f->arrays[MOE4_UP].weights[1] = codes;
    f->arrays[MOE4_UP].scales[0] = f->arrays[MOE4_UP].scales[1] = scales;
    up->format = MOE4_FORMAT_FP8;
    up->group_size = 128;
    up->group_rows = 8;
    up->scale_dtype = MOE4_F32;
    NOT_BUILT(up->group_size, 16, "up: group_size is 16, but must be 0 or a power of two from 32");
    NOT_BUILT(up->group_size, 96, "group_size is 96");
    NOT_BUILT(up->group_size, 2 * MOE4_MAX_WIDTH, "group_size is 131072");
    NOT_BUILT(up->group_rows, -8, "group_rows is -8, but must be 0 or a power of two from 1");
    NOT_BUILT(up->scale_dtype, MOE4_F8_E4M3, "must be BF16, F16, F32 or F8_E8M0");
    NOT_BUILT(up->scales, NULL, "up: scales is NULL");
    NOT_BUILT(scales[1], INFINITY, "up: expert 0: the scale at [1, 0] is not finite");
    NOT_BUILT(codes[15][31], 0x7f, "up: expert 0: the weight at [15, 31] is not finite");
    NOT_BUILT(codes[0][0], 0xff, "the weight at [0, 0] is not finite");
    codes[15][31] = 0x7e;
    CHECK_OK(core_fixture_build(f));
}

static const char *dtype_name(int row) {
    return moe4_dtypes[row].name;
}

TEST_ROWS(layer_create, refuses_a_wrong_affine_bank, MOE4_F32 + 1, dtype_name) {
    core_fixture *f = core_fixture_new();
    moe4_bank *up = &f->banks[MOE4_UP];
    uint16_t scales[2 * INTERMEDIATE] = {0};
    uint16_t offsets[2 * INTERMEDIATE] = {0};
    const void *offset_entries[EXPERTS] = {f->zeros, offsets};
    f->arrays[MOE4_UP].scales[0] = f->arrays[MOE4_UP].scales[1] = scales;
    up->format = MOE4_FORMAT_AFFINE3;
    up->group_size = 32;
    up->scale_dtype = (moe4_dtype)row;
    up->offsets = offset_entries;
    NOT_BUILT(up->group_size, 0, "up: group_size is 0, but must be 32, 64 or 128");
    NOT_BUILT(up->group_size, 128, "columns is 32, but must be a multiple of the 128");
    NOT_BUILT(up->scale_dtype, MOE4_U8, "scale_dtype is U8, but must be BF16, F16 or F32");
    NOT_BUILT(up->scale_dtype, (moe4_dtype)MOE4_DTYPE_COUNT, "scale_dtype is");
    NOT_BUILT(up->scale_stride, 1, "scale_stride is 1");
    NOT_BUILT(up->weight_stride, 11, "weight_stride is 11, but must be from 12");
    NOT_BUILT(up->offsets, NULL, "offsets is NULL");
    NOT_BUILT(offset_entries[1], NULL, "expert 1: its entry of offsets is NULL");

    int last = (row == MOE4_F32 ? 2 : 1) * INTERMEDIATE - 1;
    uint16_t infinity = row == MOE4_F16 ? 0x7c00 : 0x7f80;
    NOT_BUILT(scales[last], infinity, "expert 0: the scale at [15, 0] is not finite");
    NOT_BUILT(offsets[last], 0xffff, "expert 1: the offset at [15, 0] is not finite");
    scales[last] = offsets[last] = infinity - 1;
    CHECK_OK(core_fixture_build(f));
}

static const char *variant_name(int row) {
    return moe4_variants[row].name;
}

static void calibrate(core_fixture *f, float (*input_scales)[EXPERTS]) {
    for (int p = 0; p < MOE4_PROJECTION_COUNT; p++) {
        input_scales[p][0] = input_scales[p][1] = 4;
        f->banks[p].input_scales = input_scales[p];
    }
}

TEST_ROWS(layer_create, checks_input_scales_only_where_used, moe4_variant_count, variant_name) {
    core_fixture *f = core_fixture_new();
    const float wrong[] = {0, -1, NAN, INFINITY};
    float scales[MOE4_PROJECTION_COUNT][EXPERTS];
    const char *name = f->desc.variant = variant_name(row);
    bool is_w4a16 = !strcmp(name, "w4a16") || !strcmp(name, "reference");
    calibrate(f, scales);
    for (int p = 0; p < MOE4_PROJECTION_COUNT; p++) {
        moe4_bank *bank = &f->banks[p];
        while (!moe4_variant_takes_format(&moe4_variants[row], bank->format))
            bank->format++;
        bank->rows = bank->columns = HIDDEN; /* a whole block of MXFP4 */
        bank->input_scaling = MOE4_SCALING_STATIC;
        bank->scales = bank->weights; /* zeros, and enough of them */
    }
    for (size_t i = 0; i < MOE4_PROJECTION_COUNT * MOE4_COUNT_OF(wrong); i++) {
        size_t p = i % MOE4_PROJECTION_COUNT;
        scales[p][1] = wrong[i / MOE4_PROJECTION_COUNT];
        if (is_w4a16)
            CHECK_OK(core_fixture_build(f));
        else
            REFUSED(core_fixture_build(f),
                    test_format("%s: expert 1: the input scale is not", moe4_projection_names[p]));
        scales[p][1] = 4;
    }
    f->banks[MOE4_UP].input_scales = NULL;
    CHECK_EQUAL(core_fixture_build(f), is_w4a16 ? MOE4_OK : MOE4_ERROR_ARGUMENT);
}

TEST(layer_create, names_what_a_variant_cannot_use) {
    core_fixture *f = core_fixture_new();
    float scales[MOE4_PROJECTION_COUNT][EXPERTS];
    f->desc.variant = "w4a4";
    REFUSED(core_fixture_build(f), "gate: input_scales is NULL, but variant w4a4 needs them");
    calibrate(f, scales);
    f->banks[MOE4_DOWN].input_scale_names = (const char *[]){"0.input_scale", "1.input_scale"};
    NOT_BUILT(scales[MOE4_DOWN][1], 0, "down: expert 1: tensor '1.input_scale' is missing");
    NOT_BUILT(scales[MOE4_UP][0], 0x1p122f, "up: expert 0: the global scale times the input scale");
    CHECK_OK(core_fixture_build(f));
    memset(scales, 0, sizeof scales);
    CHECK(moe4_layer_alpha(f->layer, MOE4_DOWN, 1) == 256);

    f->desc.variant = "selected";
    f->banks[MOE4_DOWN].format = MOE4_FORMAT_BF16;
    CHECK_FAILS(core_fixture_build(f), MOE4_ERROR_UNSUPPORTED,
                "down: format is bf16, but variant reference takes only nvfp4");
}

TEST(linear_create, takes_one_matrix_of_any_rows) {
    core_fixture *f = core_fixture_new();
    moe4_bank *bank = &f->banks[MOE4_UP];
#define CREATE moe4_linear_create(&f->device, bank, &f->layer)
    REFUSED(CREATE, "experts is 2, but this bank must hold one matrix");
    bank->experts = 1;
    bank->rows = 3;
    REFUSED_WITH(bank->rows, 0, CREATE, "rows is 0");
    REFUSED_WITH(bank->columns, 24, CREATE, "columns is 24");
    REFUSED_WITH(f->arrays[MOE4_UP].scale_bytes[0][5], 0x7f, CREATE, "block scale at [2, 1]");
    CHECK_OK(CREATE);
    CHECK(f->layer->is_linear && f->layer->hidden == 3 && f->layer->intermediate == HIDDEN);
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
    CHECK(moe4_layer_alpha(f->layer, MOE4_GATE, 1) == 64);
    CHECK(moe4_layer_alpha(f->layer, MOE4_DOWN, 1) == 1);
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
