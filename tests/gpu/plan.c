/* The choice of kernels, at sizes that no test could allocate. It needs no GPU. */
#ifdef MOE4_WITH_CUDA

#include "gpu/plan.h"
#include "gpu/gpu.h"
#include "tests/layer/harness.h"

static moe4_plan plan_of(int64_t hidden, int64_t intermediate, int64_t tokens,
                         moe4_schedule schedule) {
    moe4_gpu gpu = {.device.is_gpu = true};
    const moe4_case *c = generate((moe4_case_spec){
        .experts = 1, .hidden = hidden, .intermediate = intermediate, .tokens = 1, .top_k = 1});
    moe4_layer layer = *build_layer(test_cpu(), &c->desc);
    layer.device = &gpu.device;
    moe4_call call = moe4_case_call(c, &layer);
    call.dims[MOE4_DIM_TOKENS] = tokens;
    call.dims[MOE4_DIM_TOP_K] = MOE4_MAX_TOP_K;
    call.schedule = schedule;
    return moe4_plan_call(&call);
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

TEST(plan, gives_large_experts_larger_chunks) {
    CHECK_EQUAL(plan_of(2048, 1024, 1, MOE4_SCHEDULE_PREFILL).chunk_routes, 112);
    CHECK_EQUAL(plan_of(2048, 2048, 1, MOE4_SCHEDULE_PREFILL).chunk_routes, 160);
}

#else
typedef int without_cuda_there_is_no_plan;
#endif
