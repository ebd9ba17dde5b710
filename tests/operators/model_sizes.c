/* The NVFP4 and affine operators at the sizes of a model, which seeded cases do not reach. */
#include "common/numeric/bf16.h"
#include "tests/operators/buffers.h"

enum {
    FIRST_OP = MOE4_OP_NVFP4_DEQUANTIZE,
    OPS = MOE4_OP_AFFINE_PAIR + 1 - FIRST_OP,
    HIDDEN = 2816
};

static const char *op_name(int row) {
    return moe4_operators[FIRST_OP + row]->name;
}

typedef void *input_fn(const moe4_resolved_operand *operand, uint64_t seed);

static void *fixture_input(const moe4_resolved_operand *operand, uint64_t seed) {
    if (operand->meaning == MOE4_MEANS_IDS) {
        int32_t *ids = test_alloc(operand->bytes);
        for (size_t i = 0; i < operand->elements; i++)
            ids[i] = (int32_t)i;
        return ids;
    }
    if (operand->dtype != MOE4_BF16)
        return random_bytes(seed, operand->bytes);
    uint16_t *values = random_bf16(seed, operand->elements);
    for (size_t i = 0; operand->meaning == MOE4_MEANS_VALUES && i < operand->elements; i++)
        values[i] = moe4_f32_to_bf16((float)(i % 31) / 16 - 0.9375f);
    return values;
}

/* Ordinary values, and then every bf16 in ascending order, so that each block has a scale to fit.
 */
static void *batch_input(const moe4_resolved_operand *operand, uint64_t seed) {
    if (operand->dtype != MOE4_BF16)
        return random_bytes(seed, operand->bytes);
    uint16_t *values = random_bf16(seed, operand->elements);
    for (size_t i = operand->elements / 2; operand->rank > 1 && i < operand->elements; i++)
        values[i] = (uint16_t)(i + i / 65536);
    return values;
}

static void check_on_gpu(moe4_call call, input_fn *make_input) {
    moe4_device *gpu = test_gpu();
    moe4_call on_gpu = call;
    moe4_signature signature;
    CHECK_OK(moe4_resolve(&call, &signature));
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const moe4_resolved_operand *operand = &signature.operands[i];
        if (!operand->bytes)
            continue;
        bool is_input = operand->role == MOE4_ROLE_INPUT;
        call.tensors[i] = is_input ? make_input(operand, (uint64_t)i) : test_alloc(operand->bytes);
        on_gpu.tensors[i] = to_device(gpu, is_input ? call.tensors[i] : NULL, operand->bytes);
    }
    CHECK_OK(moe4_dispatch(gpu, &on_gpu));
    CHECK_OK(moe4_dispatch(test_cpu(), &call));
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        if (call.tensors[i])
            CHECK_ON_DEVICE(gpu, on_gpu.tensors[i], call.tensors[i], signature.operands[i].bytes);
}

/* Eight experts of Gemma 4, all of them chosen. */
static moe4_call call_of(int row, int64_t tokens) {
    moe4_call call = {.op = (moe4_op)(FIRST_OP + row), .dims = {tokens, 8, 8, HIDDEN, 704}};
    for (int setting = 0; setting < MOE4_SETTING_COUNT; setting++)
        call.settings[setting] = moe4_operators[call.op]->settings[setting].values[0];
    call.settings[MOE4_SETTING_ACTIVATION] = MOE4_ACTIVATION_GELU_TANH;
    return call;
}

TEST_ROWS(gpu_buffers, equal_the_oracle_on_the_fixture, OPS, op_name) {
    moe4_call call = call_of(row, 1);
    const moe4_setting_rule *widths = &moe4_operators[call.op]->settings[MOE4_SETTING_BITS];
    for (int i = 0; i == 0 || i < widths->count; i++) {
        call.settings[MOE4_SETTING_BITS] = widths->values[i];
        call.settings[MOE4_SETTING_GROUP_SIZE] = 32 << i % 3;
        check_on_gpu(call, fixture_input);
    }
}

TEST_ROWS(gpu_buffers, equal_the_oracle_on_8192_rows, OPS - 1, op_name) {
    check_on_gpu(call_of(row, 8192), batch_input);
}

TEST(gpu_buffers, a_pair_may_have_more_outputs_than_its_grid_has_warps) {
    moe4_call call = call_of(OPS - 1, 30);
    call.dims[MOE4_DIM_HIDDEN] = 96;
    call.dims[MOE4_DIM_EXPERTS] = 200;
    check_on_gpu(call, fixture_input);
}
