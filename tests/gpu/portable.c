/* The kernels of the GPUs other than Hopper. What they compute is tested by the rows gpu_portable.
 */
#ifdef MOE4_WITH_CUDA

#include "golden/crosscheck.h"
#include "gpu/gpu.h"
#include "tests/layer/harness.h"

static uint64_t launches_of(bool portable) {
    uint64_t launches = 0;
    for (int kernel = 0; kernel < moe4_kernel_count(); kernel++)
        if (moe4_kernel_is_portable(kernel) == portable)
            launches += moe4_kernel_launches(kernel);
    return launches;
}

TEST(portable, every_kernel_has_a_name_of_its_own) {
    for (int kernel = 0; kernel < moe4_kernel_count(); kernel++)
        for (int other = 0; other < kernel; other++)
            CHECK_THAT(strcmp(moe4_kernel_name(kernel), moe4_kernel_name(other)) != 0,
                       "two are called %s", moe4_kernel_name(kernel));
}

TEST(portable, kernels_are_those_named_so) {
    for (int kernel = 0; kernel < moe4_kernel_count(); kernel++)
        CHECK_EQUAL(moe4_kernel_is_portable(kernel),
                    strncmp(moe4_kernel_name(kernel), "portable_", 9) == 0);
}

TEST(portable, gemms_are_listed_in_the_order_of_the_codecs) {
    for (moe4_codec codec = 0; (int)codec < MOE4_BF16_CODEC_COUNT; codec++) {
        CHECK_TEXT(moe4_portable_gemms[codec][MOE4_PORTABLE_8].name,
                   test_format("portable_%s", moe4_gemm_kernel_of(codec, MOE4_DECODE_8)->name));
        CHECK_TEXT(moe4_portable_gemms[codec][MOE4_PORTABLE_32].name,
                   test_format("portable_%s", moe4_gemm_kernel_of(codec, MOE4_DECODE_32)->name));
    }
}

/* On an H100 a kernel of Hopper's would give the right bits, and fail on every other GPU. */
TEST(gpu_portable, no_operator_launches_a_kernel_of_hopper) {
    moe4_device *gpu = test_portable_gpu();
    uint64_t of_hopper = launches_of(false);
    for (moe4_op op = 0; op < MOE4_OP_COUNT; op++)
        for (moe4_schedule schedule = 0; schedule < (int)MOE4_SCHEDULE_COUNT; schedule++) {
            moe4_case_spec spec = {
                .op = op, .experts = 4, .hidden = 64, .intermediate = 64, .tokens = 70, .top_k = 2};
            uint64_t before = launches_of(true);
            if (!moe4_op_takes_schedule(op, schedule) || moe4_spec_needs_fp8(&spec))
                continue;
            moe4_spec_fit(&spec);
            check_spec((target){gpu, schedule}, spec);
            CHECK_THAT(launches_of(true) > before && launches_of(false) == of_hopper, "%s, %s",
                       moe4_operators[op]->name, moe4_schedule_names[schedule]);
        }
}

TEST(gpu_portable, refuse_e4m3_inputs_by_name) {
    moe4_device *gpu = test_portable_gpu();
    const moe4_case_spec spec = {.experts = 2, .hidden = 32, .intermediate = 32, .top_k = 1};
    for (int kind = first_e4m3_kind(); kind < kind_count(); kind++) {
        const moe4_case *c = generate(of_kind(spec, kind));
        moe4_layer *layer = NULL;
        size_t bytes;
        CHECK_FAILS(moe4_layer_create(gpu, &c->desc, &layer), MOE4_ERROR_UNSUPPORTED,
                    c->desc.variant);
        CHECK(layer == NULL);
        CHECK_FAILS(moe4_layer_memory_size(gpu, &c->desc, &bytes), MOE4_ERROR_UNSUPPORTED,
                    c->desc.variant);
    }
    const moe4_case *step = generate((moe4_case_spec){.op = MOE4_OP_STEP_E4M3, .tokens = 1});
    moe4_result result;
    CHECK_FAILS(moe4_runner_run(load_runner(gpu, step), step, (moe4_run_options){0}, &result),
                MOE4_ERROR_UNSUPPORTED, "step_e4m3");
}

/* Or every check of them would be skipped. */
TEST(gpu_portable, alone_lack_fp8) {
    CHECK(moe4_device_lacks_fp8(test_portable_gpu()));
    CHECK_EQUAL(moe4_device_lacks_fp8(test_gpu()), moe4_is_portable(test_gpu()));
}

TEST(gpu_portable, the_environment_can_ask_for_them) {
    moe4_profile profile = test_gpu()->profile;
    moe4_device *gpu = NULL;
    test_setenv("MOE4_PORTABLE", "1");
    CHECK_OK(moe4_gpu_open(0, &gpu));
    test_close_at_end(gpu);
    CHECK(moe4_is_portable(gpu));
    CHECK_EQUAL(gpu->profile, profile);
}

#else
typedef int without_cuda_there_are_no_kernels;
#endif
