/* The choice of kernels, which needs no GPU to work out. */
#ifdef MOE4_WITH_CUDA

#include "gpu/plan.h"
#include "fuzz/sample.h"
#include "gpu/gpu.h"
#include "gpu/pack.h"
#include "tests/layer/harness.h"

static moe4_launch_plan plan_case(const moe4_case *c, moe4_schedule schedule, bool portable) {
    moe4_gpu gpu = {.device.is_gpu = true, .portable = portable, .sm_count = 132};
    moe4_layer layer = *build_layer(test_cpu(), &c->desc);
    layer.device = &gpu.device;
    moe4_call call = moe4_case_call(c, &layer);
    call.schedule = schedule;
    return moe4_plan_call(&call);
}

static int calls_that_launch(const moe4_kernel *kernel, bool portable) {
    int count = 0;
    for (int i = 0; moe4_fuzz_sample(i); i++) {
        const moe4_trial *trial = &moe4_fuzz_sample(i)->trial;
        if (trial->spec.op != MOE4_OP_FORWARD || (portable && moe4_spec_needs_fp8(&trial->spec)))
            continue;
        moe4_launch_plan plan = plan_case(generate(trial->spec), trial->schedule, portable);
        count += plan.kernels[MOE4_UP] == kernel || plan.kernels[MOE4_DOWN] == kernel;
    }
    return count;
}

static const char *variant_name(int row) {
    return moe4_variants[row].name;
}

TEST_ROWS(plan, has_kernels_for_the_variant, moe4_variant_count, variant_name) {
    CHECK_OK(moe4_check_gpu_computes(moe4_variants[row].recipe));
}

TEST(plan, refuses_rules_that_no_kernel_has) {
    moe4_recipe recipe = *moe4_variants[0].recipe;
    recipe.down.round = MOE4_ROUND_NONE;
    CHECK_FAILS(moe4_check_gpu_computes(&recipe), MOE4_ERROR_UNSUPPORTED,
                "no GPU kernel has input bf16, sum chain, scale after_sum and round none");
}

/* So that a change of the plan shows before a GPU is spent on it. */
TEST(sample, has_a_call_for_every_product_kernel) {
    for (moe4_codec codec = 0; codec < MOE4_CODEC_COUNT; codec++) {
        bool is_bf16 = (int)codec < MOE4_BF16_CODEC_COUNT;
        for (moe4_gemm_kind kind = 0; kind < (is_bf16 ? MOE4_GEMM_KINDS : MOE4_DECODE_8); kind++) {
            const moe4_kernel *kernel = moe4_gemm_kernel_of(codec, kind);
            CHECK_THAT(calls_that_launch(kernel, false) > 0, "none launches %s", kernel->name);
        }
        for (int kind = 0; is_bf16 && kind < MOE4_PORTABLE_KINDS; kind++) {
            const moe4_kernel *kernel = &moe4_portable_gemms[codec][kind];
            CHECK_THAT(calls_that_launch(kernel, true) > 0, "none launches %s", kernel->name);
        }
    }
}

/* Of a batch that is never allocated. */
static moe4_launch_plan plan_of(int64_t hidden, int64_t intermediate, int64_t tokens,
                                moe4_schedule schedule) {
    moe4_case c = *generate((moe4_case_spec){
        .experts = 1, .hidden = hidden, .intermediate = intermediate, .tokens = 1, .top_k = 1});
    c.dims[MOE4_DIM_TOKENS] = tokens;
    c.dims[MOE4_DIM_TOP_K] = MOE4_MAX_TOP_K;
    return plan_case(&c, schedule, false);
}

TEST(plan, leaves_tensors_of_over_128_gib_to_decode) {
    const int64_t wide = 4096, most = (INT64_C(128) << 30) / (2 * wide * MOE4_MAX_TOP_K);
    const moe4_schedule schedules[] = {MOE4_SCHEDULE_AUTO, MOE4_SCHEDULE_PREFILL};
    for (int i = 0; i < 2; i++) {
        CHECK(plan_of(wide, 16, most, schedules[i]).prefill);
        CHECK(plan_of(16, wide, most, schedules[i]).prefill);
        CHECK(!plan_of(wide, 16, most + 1, schedules[i]).prefill);
        CHECK(!plan_of(16, wide, most + 1, schedules[i]).prefill);
    }
}

TEST(plan, streams_e4m3_inputs_up_to_160_routes_unless_prefill_is_asked_for) {
    const moe4_case_spec spec = {
        .experts = 4, .hidden = 32, .intermediate = 32, .tokens = 1, .top_k = 1};
    for (int kind = first_e4m3_kind(); kind < kind_count(); kind++) {
        moe4_case c = *generate(of_kind(spec, kind));
        CHECK(plan_case(&c, MOE4_SCHEDULE_AUTO, false).streams);
        CHECK(plan_case(&c, MOE4_SCHEDULE_PREFILL, false).prefill);
        c.dims[MOE4_DIM_TOKENS] = 160;
        CHECK(plan_case(&c, MOE4_SCHEDULE_DECODE, false).streams);
        c.dims[MOE4_DIM_TOKENS]++;
        CHECK(plan_case(&c, MOE4_SCHEDULE_DECODE, false).prefill);
    }
}

TEST(plan, gives_large_experts_larger_chunks) {
    CHECK_EQUAL(plan_of(2048, 1024, 1, MOE4_SCHEDULE_PREFILL).chunk_routes, 112);
    CHECK_EQUAL(plan_of(2048, 2048, 1, MOE4_SCHEDULE_PREFILL).chunk_routes, 160);
}

#else
typedef int without_cuda_there_is_no_plan;
#endif
