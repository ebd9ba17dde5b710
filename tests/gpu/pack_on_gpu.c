/* Banks in the GPU's memory give the bytes that the host packs. */
#include "common/core/bank.h"
#include "common/core/block.h"
#include "tests/layer/harness.h"

/* A copy of each entry, of its exact size, and one byte off alignment if the bank is `strided`. */
static const void *const *moved(moe4_device *gpu, const moe4_bank *bank, const void *const *entries,
                                int64_t rows, int64_t stride, int64_t row_bytes) {
    if (!entries)
        return NULL;
    const void **copies = test_alloc((size_t)bank->experts * sizeof *copies);
    size_t bytes = (size_t)((rows - 1) * stride + row_bytes), shift = stride != row_bytes;
    for (int32_t expert = 0; expert < bank->experts; expert++) {
        uint8_t *copy = (uint8_t *)to_device(gpu, NULL, shift + bytes) + shift;
        CHECK_OK(moe4_device_upload(gpu, copy, entries[expert], bytes));
        copies[expert] = copy;
    }
    return copies;
}

static moe4_bank *bank_on(moe4_device *gpu, const moe4_bank *host) {
    if (!host)
        return NULL;
    moe4_bank *bank = test_alloc(sizeof *bank);
    CHECK_OK(moe4_bank_read_matrix(host, true, bank) == MOE4_OK ? MOE4_OK
                                                                : moe4_bank_read(host, bank));
    int64_t scale_bytes = moe4_bank_scale_row_bytes(bank);
    bank->weights = moved(gpu, bank, bank->weights, bank->rows, bank->weight_stride,
                          moe4_bank_weight_row_bytes(bank));
    bank->scales =
        moved(gpu, bank, bank->scales, moe4_bank_scale_rows(bank), bank->scale_stride, scale_bytes);
    bank->offsets = moved(gpu, bank, bank->offsets, bank->rows, bank->scale_stride, scale_bytes);
    bank->in_gpu_memory = 1;
    return bank;
}

static moe4_layer_desc desc_on(moe4_device *gpu, moe4_layer_desc desc) {
    desc.gate = bank_on(gpu, desc.gate);
    desc.up = bank_on(gpu, desc.up);
    desc.down = bank_on(gpu, desc.down);
    return desc;
}

static void check_same_bytes(const moe4_layer *ours, const moe4_layer *hosts) {
    CHECK_EQUAL(ours->device_bytes, hosts->device_bytes);
    CHECK_BYTES(from_device(ours->device, ours->memory, ours->device_bytes),
                from_device(ours->device, hosts->memory, ours->device_bytes), ours->device_bytes);
}

static void check_packing(moe4_device *gpu, moe4_case_spec spec) {
    moe4_spec_fit(&spec);
    const moe4_case *c = generate(spec);
    moe4_layer_desc desc = desc_on(gpu, c->desc);
    CHECK_OK(moe4_layer_memory_size(gpu, &desc, &desc.memory_bytes));
    desc.memory = to_device(gpu, NULL, desc.memory_bytes);
    const moe4_layer *layer = build_layer(gpu, &desc);
    CHECK(layer->memory == desc.memory);
    check_same_bytes(layer, build_layer(gpu, &c->desc));
}

static const moe4_case_spec ragged = {
    .experts = 2, .hidden = 336, .intermediate = 80, .top_k = 1, .group_size = 32};

TEST_ROWS(gpu_packing, gives_the_hosts_bytes, kind_count(), kind_name) {
    static const moe4_value_kind values[] = {MOE4_VALUES_ORDINARY, MOE4_VALUES_SCALES,
                                             MOE4_VALUES_ANY_BITS};
    require_kind(test_gpu(), row);
    for (int turn = 0; turn < 6; turn++) {
        moe4_case_spec spec = of_kind(ragged, row);
        spec.values = values[turn / 2];
        spec.strided = turn % 2;
        bool has_e4m3_inputs = moe4_spec_has_e4m3_inputs(&spec);
        spec.mixes_fp8_scales = has_e4m3_inputs && turn % 3 == 0;
        check_packing(turn % 3 || has_e4m3_inputs ? test_gpu() : test_portable_gpu(), spec);
    }
}

TEST(gpu_sample, the_packing_kernel) {
    static const moe4_format formats[] = {MOE4_FORMAT_NVFP4,   MOE4_FORMAT_BF16, MOE4_FORMAT_MXFP4,
                                          MOE4_FORMAT_AFFINE3, MOE4_FORMAT_FP8,  MOE4_FORMAT_MXFP8};
    for (size_t i = 0; i < MOE4_COUNT_OF(formats); i++) {
        moe4_case_spec spec = ragged;
        spec.gate_up_format = formats[i];
        spec.down_format = i == 3 ? MOE4_FORMAT_AFFINE8 : formats[i];
        check_packing(i % 2 ? test_gpu() : test_portable_gpu(), spec);
    }
}

static moe4_case_spec ragged_in(const char *variant) {
    moe4_case_spec spec = ragged;
    require_kind(test_gpu(), first_e4m3_kind());
    CHECK_OK(moe4_find_variant(variant, &spec.variant));
    moe4_spec_set_variant(&spec, spec.variant);
    moe4_spec_fit(&spec);
    return spec;
}

TEST(gpu_sample, the_packing_kernel_for_e4m3_inputs) {
    check_packing(test_gpu(), ragged_in("w8a8"));
    check_packing(test_gpu(), ragged_in("w4a8"));
}

TEST(gpu_packing, takes_an_f32_router) {
    moe4_device *gpu = test_gpu();
    moe4_case_spec spec = ragged;
    spec.op = MOE4_OP_ROUTE;
    spec.block.format = MOE4_FORMAT_F32;
    const moe4_case *c = generate(spec);
    moe4_layer_desc desc = c->desc;
    moe4_router router = *desc.router;
    router.logits = bank_on(gpu, router.logits);
    desc.router = &router;
    check_same_bytes(moe4_part_of(build_layer(gpu, &desc), MOE4_PART_ROUTER),
                     moe4_part_of(build_layer(gpu, &c->desc), MOE4_PART_ROUTER));
}

TEST(gpu_packing, refuses_what_the_host_would_and_memory_that_is_not_the_gpus) {
    moe4_device *gpu = test_gpu();
    const moe4_case *c = generate(ragged);
    moe4_layer_desc desc = desc_on(gpu, c->desc);
    moe4_layer *layer;
    CHECK_FAILS(moe4_layer_create(test_cpu(), &desc, &layer), MOE4_ERROR_ARGUMENT,
                "gate: its weights are in a GPU's memory");

    CHECK_OK(moe4_layer_memory_size(gpu, &desc, &desc.memory_bytes));
    desc.memory = (void *)(((uintptr_t)test_alloc(128) + 127) / 128 * 128);
    CHECK_FAILS(moe4_layer_create(gpu, &desc, &layer), MOE4_ERROR_ARGUMENT,
                "memory is not in this GPU's memory");
    desc.memory_bytes--;
    CHECK_FAILS(moe4_layer_create(gpu, &desc, &layer), MOE4_ERROR_ARGUMENT, "memory_bytes is");
    desc.memory = NULL;

    moe4_bank on_host = *c->desc.down;
    const moe4_bank *down = desc.down;
    on_host.in_gpu_memory = 1;
    desc.down = &on_host;
    CHECK_FAILS(moe4_layer_create(gpu, &desc, &layer), MOE4_ERROR_ARGUMENT,
                "down: expert 0: its entry of weights is not in this GPU's memory");
    desc.down = down;

    uint8_t *scale = (uint8_t *)desc.up->scales[1] + 79 * desc.up->scale_stride + 20;
    CHECK_OK(moe4_device_fill(gpu, scale, 0x7f, 1));
    CHECK_FAILS(moe4_layer_create(gpu, &desc, &layer), MOE4_ERROR_ARGUMENT,
                "up: expert 1: the block scale at [79, 20] is not finite");
}

TEST(gpu_packing, refuses_a_nan_among_fp8_codes_or_scales) {
    moe4_device *gpu = test_gpu();
    moe4_case_spec spec = ragged;
    spec.gate_up_format = spec.down_format = MOE4_FORMAT_FP8;
    moe4_layer_desc desc = desc_on(gpu, generate(spec)->desc);
    moe4_layer *layer;
    uint8_t *code = (uint8_t *)desc.down->weights[1] + 335 * desc.down->weight_stride + 77;
    CHECK_OK(moe4_device_fill(gpu, code, 0xff, 1));
    CHECK_FAILS(moe4_layer_create(gpu, &desc, &layer), MOE4_ERROR_ARGUMENT,
                "down: expert 1: the weight at [335, 77] is not finite");
    uint8_t *scale =
        (uint8_t *)desc.up->scales[0] + 2 * desc.up->scale_stride + 10 * sizeof(uint16_t);
    CHECK_OK(moe4_device_fill(gpu, scale, 0xff, sizeof(uint16_t)));
    CHECK_FAILS(moe4_layer_create(gpu, &desc, &layer), MOE4_ERROR_ARGUMENT,
                "up: expert 0: the scale at [2, 10] is not finite");
}

TEST(gpu_packing, refuses_a_nan_in_the_second_half_of_a_segment) {
    moe4_device *gpu = test_gpu();
    moe4_layer_desc desc = desc_on(gpu, generate(ragged_in("w8a8"))->desc);
    moe4_layer *layer;
    uint8_t *code = (uint8_t *)desc.up->weights[1] + 79 * desc.up->weight_stride + 255;
    CHECK_OK(moe4_device_fill(gpu, code, 0xff, 1));
    CHECK_FAILS(moe4_layer_create(gpu, &desc, &layer), MOE4_ERROR_ARGUMENT,
                "up: expert 1: the weight at [79, 255] is not finite");
}

/* The row's blocks are all 6 under one scale, but for one, which has a single 0.5. That is 2^-9 in
 * E4M3 where its scale is 14 binades lower, and nothing holds half of it. */
TEST(gpu_packing, refuses_an_mxfp4_weight_that_does_not_fold) {
    enum { ROW = 77, BLOCK = 7, BLOCK_BYTES = 16, TOP = 130 };
    moe4_device *gpu = test_gpu();
    const moe4_case *c = generate(ragged_in("w4a8"));
    size_t blocks = (size_t)c->desc.up->columns / 32;
    uint8_t *codes = (uint8_t *)c->desc.up->weights[1] + ROW * blocks * BLOCK_BYTES;
    uint8_t *scales = (uint8_t *)c->desc.up->scales[1] + ROW * blocks;
    memset(codes, 0x77, blocks * BLOCK_BYTES);
    memset(codes + BLOCK * BLOCK_BYTES, 0, BLOCK_BYTES);
    memset(scales, TOP, blocks);
    codes[BLOCK * BLOCK_BYTES + 10] = 0x10;
    scales[BLOCK] = TOP - 14;
    moe4_layer_desc desc = desc_on(gpu, c->desc);
    moe4_layer *layer = build_layer(gpu, &desc), *refused;
    check_same_bytes(layer, build_layer(gpu, &c->desc));

    const char *message = "up: expert 1: the weight at [77, 245] cannot be held in E4M3";
    scales[BLOCK]--;
    desc = desc_on(gpu, c->desc);
    CHECK_FAILS(moe4_layer_create(gpu, &c->desc, &refused), MOE4_ERROR_UNSUPPORTED, message);
    CHECK_FAILS(moe4_layer_create(gpu, &desc, &refused), MOE4_ERROR_UNSUPPORTED, message);
    CHECK_FAILS(moe4_layer_replace(layer, &desc), MOE4_ERROR_UNSUPPORTED, message);
    desc.variant = "w4a16";
    build_layer(gpu, &desc);
}
