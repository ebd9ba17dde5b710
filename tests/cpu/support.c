#include "tests/cpu/support.h"

#include "common/core/bank.h"
#include "common/numeric/nvfp4.h"

static void close_device(void *device) {
    moe4_device_close(device);
}

static void free_case(void *c) {
    moe4_case_free(c);
}

static void destroy_layer(void *layer) {
    moe4_layer_destroy(layer);
}

moe4_device *cpu_open(moe4_profile profile, moe4_cpu_path path, int threads) {
    moe4_cpu_options options = {sizeof options, profile, path, threads};
    moe4_device *device = NULL;
    moe4_status status = moe4_cpu_open(&options, &device);
    if (status == MOE4_ERROR_UNSUPPORTED)
        test_skip("%s", moe4_last_error());
    CHECK_OK(status);
    test_defer(close_device, device);
    return device;
}

const moe4_case *cpu_case(moe4_case_spec spec) {
    moe4_case *c = test_alloc(sizeof *c);
    test_defer(free_case, c);
    CHECK_OK(moe4_case_generate(&spec, c));
    return c;
}

const moe4_layer *cpu_layer(moe4_device *device, const moe4_case *c) {
    moe4_layer *layer = NULL;
    CHECK_OK(moe4_layer_create(device, &c->desc, &layer));
    test_defer(destroy_layer, layer);
    return layer;
}

size_t cpu_elements(const moe4_case *c, int operand) {
    return moe4_operand_elements(&moe4_operators[c->op]->operands[operand], c->dims);
}

static void *poisoned(const moe4_case *c, int operand) {
    size_t bytes = cpu_elements(c, operand) * sizeof(uint16_t);
    return memset(test_alloc(bytes), 0xff, bytes);
}

moe4_forward_args cpu_forward_args(const moe4_case *c) {
    moe4_forward_args args = {.size = sizeof args,
                              .tokens = c->dims[MOE4_DIM_TOKENS],
                              .top_k = (int32_t)c->dims[MOE4_DIM_TOP_K],
                              .x = c->inputs[MOE4_LAYER_X],
                              .ids = c->inputs[MOE4_LAYER_IDS],
                              .weights = c->inputs[MOE4_LAYER_WEIGHTS],
                              .y = poisoned(c, MOE4_LAYER_Y)};
    for (int stage = 0; stage < MOE4_COMMON_STAGE_COUNT; stage++)
        args.taps[stage] = poisoned(c, MOE4_LAYER_G + stage);
    return args;
}

moe4_forward_args cpu_forward(moe4_device *device, const moe4_case *c) {
    moe4_forward_args args = cpu_forward_args(c);
    CHECK_OK(moe4_layer_forward(cpu_layer(device, c), &args));
    return args;
}

void cpu_check_outputs(const moe4_case *c, const moe4_forward_args *actual,
                       const moe4_forward_args *expected) {
    for (int stage = 0; stage < MOE4_COMMON_STAGE_COUNT; stage++)
        if (actual->taps[stage])
            CHECK_BYTES(actual->taps[stage], expected->taps[stage],
                        cpu_elements(c, MOE4_LAYER_G + stage) * sizeof(uint16_t));
    CHECK_BYTES(actual->y, expected->y, cpu_elements(c, MOE4_LAYER_Y) * sizeof(uint16_t));
}

double cpu_weight(const moe4_bank *bank, int32_t expert, int64_t row, int64_t column) {
    const uint8_t *bytes = moe4_bank_weight_row(bank, expert, row);
    if (bank->format == MOE4_FORMAT_BF16)
        return (double)moe4_bf16_to_f32((uint16_t)(bytes[2 * column] | bytes[2 * column + 1] << 8));
    uint8_t code = column % 2 ? bytes[column / 2] >> 4 : bytes[column / 2] & 0xf;
    uint8_t scale = moe4_bank_scale_row(bank, expert, row)[column / 16];
    return (double)moe4_e2m1_to_f32(code) * (double)moe4_e4m3_to_f32(scale);
}

const char *cpu_profile_name(int row) {
    return moe4_profiles[row].name;
}
