/* Experts whose weights lie past 32-bit offsets in the GPU's memory. Only the last one has weights
 * of its own, so an offset that wraps round finds others. */
#include "common/operators/dense.h"
#include "tests/dense/support.h"
#include "tests/layer/harness.h"

enum { FP4_EXPERTS = 920, FP8_EXPERTS = 516, HIDDEN = 4096, INTERMEDIATE = 1024 };

_Static_assert((FP4_EXPERTS - 2LL) * 2 * INTERMEDIATE * HIDDEN * 9 / 16 > 1LL << 32 &&
                   (FP8_EXPERTS - 2LL) * 2 * INTERMEDIATE * HIDDEN > 1LL << 32,
               "the packed gate and up of the last two experts begin past 2^32 bytes");

/* From the entries of two experts: the first for all but the last. */
static const void *spread(size_t experts, const void *two, size_t entry_bytes) {
    if (!two)
        return NULL;
    uint8_t *entries = test_alloc(experts * entry_bytes);
    for (size_t expert = 0; expert < experts; expert++)
        memcpy(entries + expert * entry_bytes,
               (const uint8_t *)two + (expert == experts - 1 ? entry_bytes : 0), entry_bytes);
    return entries;
}

static const moe4_bank *spread_bank(const moe4_bank *two, int32_t experts) {
    moe4_bank *bank = test_alloc(sizeof *bank);
    *bank = *two;
    bank->experts = experts;
    bank->weights =
        (const void *const *)spread((size_t)experts, (const void *)two->weights, sizeof(void *));
    bank->scales =
        (const void *const *)spread((size_t)experts, (const void *)two->scales, sizeof(void *));
    bank->global_scales = spread((size_t)experts, two->global_scales, sizeof(float));
    bank->input_scales = spread((size_t)experts, two->input_scales, sizeof(float));
    return bank;
}

static void check_far_experts(moe4_device *device, const char *variant, int32_t experts) {
    moe4_case_spec spec = {.experts = 2,
                           .first_expert = experts - 2,
                           .hidden = HIDDEN,
                           .intermediate = INTERMEDIATE,
                           .tokens = 2,
                           .top_k = 2};
    CHECK_OK(moe4_find_variant(variant, &spec.variant));
    moe4_spec_set_variant(&spec, spec.variant);
    const moe4_case *near = generate(spec);
    moe4_case far = *near;
    far.dims[MOE4_DIM_EXPERTS] = experts;
    far.desc.first_expert = 0;
    far.desc.gate = spread_bank(near->desc.gate, experts);
    far.desc.up = spread_bank(near->desc.up, experts);
    far.desc.down = spread_bank(near->desc.down, experts);

    const moe4_result *expected = predict((target){.device = device}, near);
    moe4_runner *runner = load_runner(device, &far);
    for (moe4_schedule schedule = MOE4_SCHEDULE_DECODE; schedule <= MOE4_SCHEDULE_PREFILL;
         schedule++)
        check_same(moe4_schedule_names[schedule], expected,
                   run_case(runner, &far, (moe4_run_options){schedule, .taps = true}), NULL);
}

TEST(gpu_far_experts, on_the_tensor_cores) {
    check_far_experts(test_gpu(), "w4a16", FP4_EXPERTS);
}

TEST(gpu_far_experts, summed_by_lanes) {
    check_far_experts(test_gpu(), "direct", FP4_EXPERTS);
}

TEST(gpu_far_experts, on_the_fp8_tensor_cores) {
    require_kind(test_gpu(), first_e4m3_kind());
    check_far_experts(test_gpu(), "w8a8", FP8_EXPERTS);
}

static void check_far_matrix(moe4_device *gpu) {
    enum { MATRICES = 520, ROWS = 5, SIDE = 2048 }; /* the last begins past 2^31 values */
    const size_t matrix_bytes = (size_t)SIDE * SIDE * sizeof(uint16_t);
    const size_t row_bytes = (size_t)ROWS * SIDE * sizeof(uint16_t);
    int32_t offsets[MATRICES + 1] = {[MATRICES] = ROWS};
    moe4_call near = {.op = MOE4_OP_GROUPED_GEMM,
                      .dims = {ROWS, 0, 1, SIDE, SIDE},
                      .settings = {[MOE4_SETTING_DTYPE] = MOE4_BF16},
                      .tensors = {[MOE4_GEMM_X] = dense_random(MOE4_BF16, (int64_t)ROWS * SIDE, 1),
                                  [MOE4_GEMM_W] = dense_random(MOE4_BF16, (int64_t)SIDE * SIDE, 2),
                                  [MOE4_GEMM_OFFSETS] = &offsets[MATRICES - 1]}};
    moe4_device *oracle = test_open_cpu(gpu->profile);
    const void *expected = dense_run(oracle, near).tensors[MOE4_GEMM_Y];

    moe4_call far = near;
    uint8_t *w = to_device(gpu, NULL, MATRICES * matrix_bytes);
    CHECK_OK(moe4_device_upload(gpu, w + (MATRICES - 1) * matrix_bytes, near.tensors[MOE4_GEMM_W],
                                matrix_bytes));
    far.dims[MOE4_DIM_EXPERTS] = MATRICES;
    far.tensors[MOE4_GEMM_W] = w;
    far.tensors[MOE4_GEMM_X] = to_device(gpu, near.tensors[MOE4_GEMM_X], row_bytes);
    far.tensors[MOE4_GEMM_OFFSETS] = to_device(gpu, offsets, sizeof offsets);
    for (far.schedule = MOE4_SCHEDULE_DECODE; far.schedule <= MOE4_SCHEDULE_PREFILL;
         far.schedule++) {
        far.tensors[MOE4_GEMM_Y] = to_device(gpu, NULL, row_bytes);
        CHECK_OK(moe4_dispatch(gpu, &far));
        CHECK_BYTES(from_device(gpu, far.tensors[MOE4_GEMM_Y], row_bytes), expected, row_bytes);
    }
}

TEST(gpu_far_experts, in_a_grouped_gemm) {
    check_far_matrix(test_gpu());
}
