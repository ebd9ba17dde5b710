/* What compute-sanitizer runs: small calls that launch every kernel, on buffers of exact size. */
#include "tests/layer/harness.h"

#ifdef MOE4_WITH_CUDA
#include "gpu/codecs.h"
#include "gpu/gpu.h"
#include "gpu/plan.h"
#endif

static void check_exactly(target on, moe4_case_spec spec) {
    char name[MOE4_SPEC_NAME_SIZE];
    moe4_spec_name(&spec, name);
    check_case(on, name, generate(spec), MOE4_MEMORY_EXACT);
}

static const moe4_case_spec ragged = {.experts = 3,
                                      .hidden = 80,
                                      .intermediate = 48,
                                      .tokens = 3,
                                      .top_k = 2,
                                      .routes = MOE4_ROUTES_SKIPPED};

TEST_ON_GPU(gpu_sample, every_operator) {
    moe4_case_spec spec = ragged;
    for (int op = 0; op < MOE4_OP_COUNT; op++) {
        spec.op = (moe4_op)op;
        if (moe4_operators[op]->has_schedules || on.schedule == MOE4_SCHEDULE_AUTO)
            check_exactly(on, spec);
    }
}

/* From one token to many routes an expert, since the sizes choose the kernels. */
static const struct {
    int32_t tokens, top_k, experts;
} batches[] = {{1, 2, 3}, {6, 4, 5}, {20, 2, 16}, {40, 2, 3}, {300, 2, 3}};

static moe4_case_spec batch_spec(size_t index, int format) {
    moe4_case_spec spec = ragged;
    spec.gate_up_format = spec.down_format = (moe4_format)format;
    spec.tokens = batches[index].tokens;
    spec.top_k = batches[index].top_k;
    spec.experts = batches[index].experts;
    return spec;
}

TEST_ON_GPU(gpu_sample, every_format_and_activation) {
    for (int format = 0; format < MOE4_FORMAT_COUNT; format++)
        for (int activation = 0; activation < MOE4_ACTIVATION_COUNT; activation++)
            for (size_t i = 0; i < MOE4_COUNT_OF(batches); i++) {
                moe4_case_spec spec = batch_spec(i, format);
                spec.activation = (moe4_activation)activation;
                spec.bias = (i + (size_t)activation) % 2;
                check_exactly(on, spec);
            }
}

/* Long enough for every ring of shared memory to wrap. */
TEST_ON_GPU(gpu_sample, a_long_chain) {
    moe4_case_spec spec = ragged;
    spec.hidden = 2064;
    spec.intermediate = 144;
    check_exactly(on, spec);
}

TEST_ON_GPU(gpu_sample, many_routes) {
    moe4_case_spec spec = ragged;
    spec.hidden = spec.intermediate = 16;
    spec.tokens = 2500;
    check_exactly(on, spec);
}

#ifdef MOE4_WITH_CUDA
static bool some_batch_launches(int format, const moe4_kernel *kernel) {
    for (size_t i = 0; i < MOE4_COUNT_OF(batches); i++) {
        const moe4_case *c = generate(batch_spec(i, format));
        moe4_call call = {.layer = build_layer(test_cpu(), &c->desc)};
        memcpy(call.dims, c->dims, sizeof call.dims);
        for (call.schedule = 0; (int)call.schedule < MOE4_SCHEDULE_COUNT; call.schedule++)
            if (moe4_plan_call(&call).kernels[MOE4_UP] == kernel)
                return true;
    }
    return false;
}

/* So that a change of the plan shows before a GPU is spent on it. */
TEST(sample, has_a_batch_for_every_product_kernel) {
    for (int format = 0; format < MOE4_FORMAT_COUNT; format++)
        for (moe4_product_kernel kind = 0; kind < MOE4_PRODUCT_KERNELS; kind++) {
            const moe4_kernel *kernel = moe4_product_kernel_of(
                moe4_bank_codec(&(moe4_bank){.format = (moe4_format)format}), kind);
            CHECK_THAT(some_batch_launches(format, kernel), "none launches %s", kernel->name);
        }
}

/* Directly, since the benchmark's own thousands of launches would take a sanitizer minutes. */
TEST(gpu_sample, the_read_kernel) {
    enum { PIECES = 5000, PIECE_BYTES = 16 };
    moe4_device *gpu = test_gpu();
    moe4_read_params params = {.pieces = PIECES};
    params.memory = to_device(gpu, NULL, PIECES * PIECE_BYTES);
    params.sink = to_device(gpu, NULL, sizeof *params.sink);
    CHECK_OK(moe4_launch(&moe4_read_kernel, 2, &params, NULL));
    CHECK_EQUAL(*(uint32_t *)from_device(gpu, params.sink, sizeof *params.sink), UINT32_MAX);
}
#endif
