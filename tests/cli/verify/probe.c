/* Finding a device's profile, and the goldens that hold for it. */
#include "cli/verify/verify.h"
#include "common/internal.h"
#include "cpu/step.h"
#include "tests/golden/support.h"

static const char *profile_name(int row) {
    return moe4_profiles[row].name;
}

typedef struct verdict {
    bool passed;
    const char *text;
    const json_t *follows, *fp8; /* of the first check; the whole second one */
} verdict;

static verdict verify(moe4_device *device) {
    const char *path = test_format("%s/text", test_folder());
    moe4_report *report = test_new_report();
    FILE *text = fopen(path, "w");
    CHECK(text != NULL);
    moe4_status status = moe4_verify_profile(device, text, report);
    fclose(text);
    CHECK_OK(status);
    return (verdict){moe4_report_ok(report), test_read_file(path, NULL),
                     json_object_get(json_array_get(report->checks, 0), "follows"),
                     json_array_get(report->checks, 1)};
}

TEST_ROWS(probe, finds_the_profile, MOE4_PROFILE_COUNT, profile_name) {
    moe4_device *cpu = test_open_cpu((moe4_profile)row);
    moe4_probe probe, fp8;
    CHECK_OK(moe4_probe_profile(cpu, &probe));
    CHECK_OK(moe4_probe_fp8_profile(cpu, &fp8));
    CHECK(probe.nearest == cpu->profile && fp8.nearest == cpu->profile);
    for (moe4_profile other = 0; other < (int)MOE4_PROFILE_COUNT; other++)
        CHECK_EQUAL(probe.differing[other] + fp8.differing[other] == 0,
                    moe4_profiles_agree(cpu->profile, other));

    verdict found = verify(cpu);
    CHECK(found.passed);
    CHECK_CONTAINS(found.text, test_format("follows profile %s in all 5120", profile_name(row)));
    CHECK_TEXT(json_string_value(found.follows), profile_name(row));
    CHECK_CONTAINS(found.text, test_format("FP8 tensor core follows profile %s in all 2560",
                                           profile_name(row)));
}

static moe4_profile_row tensor_core;

static void step_as_the_tensor_core(const moe4_call *call) {
    enum { ROW_BYTES = 32 };
    moe4_dtype dtype = moe4_operators[call->op]->operands[MOE4_STEP_A].dtype;
    const uint8_t *a = call->tensors[MOE4_STEP_A], *b = call->tensors[MOE4_STEP_B];
    const uint32_t *c = call->tensors[MOE4_STEP_C];
    uint32_t *d = call->tensors[MOE4_STEP_D];
    for (int64_t row = 0; row < call->dims[MOE4_DIM_TOKENS] * MOE4_STEP_ROWS; row++)
        for (int64_t column = 0; column < MOE4_STEP_COLUMNS; column++) {
            int64_t b_row = row / MOE4_STEP_ROWS * MOE4_STEP_COLUMNS + column;
            int64_t at = row * MOE4_STEP_COLUMNS + column;
            d[at] = moe4_instruction(moe4_step_for(&tensor_core, dtype), dtype, a + row * ROW_BYTES,
                                     b + b_row * ROW_BYTES, c[at]);
        }
}

/* It reports sm90. */
static moe4_device *device_with(moe4_profile_row core) {
    tensor_core = core;
    return test_device_with_fault(step_as_the_tensor_core, 0);
}

TEST(probe, does_not_trust_what_the_device_reports) {
    verdict found = verify(device_with(moe4_profiles[MOE4_PROFILE_SM80]));
    CHECK(!found.passed);
    CHECK_CONTAINS(found.text, "follows profile sm80, but the device reports sm90");
}

typedef struct stranger {
    const char *name;
    moe4_step_row step;
} stranger;

/* Each differs from a profile by one step in one parameter. */
static const stranger strangers[] = {
    {"sm90_in_two_steps", {8, 25, 23, -133}},
    {"sm90_with_a_bit_more", {16, 26, 23, -133}},
    {"sm90_with_a_bit_less", {16, 24, 23, -133}},
    {"sm90_reaching_lower", {16, 25, 23, -134}},
    {"sm90_ending_higher", {16, 25, 23, -132}},
    {"sm80_in_four_steps", {4, 24, 23, -132}},
    {"sm80_with_a_bit_less", {8, 23, 23, -132}},
    {"sm80_reaching_lower", {8, 24, 23, -133}},
    {"sm80_ending_higher", {8, 24, 23, -131}},
    {"sm90_with_a_shorter_result", {16, 25, 22, -133}},
};

static const char *stranger_name(int row) {
    return strangers[row].name;
}

TEST_ROWS(probe, says_if_no_profile_fits, sizeof strangers / sizeof *strangers, stranger_name) {
    moe4_profile_row core = moe4_profiles[MOE4_PROFILE_SM90];
    core.step16 = strangers[row].step;
    verdict found = verify(device_with(core));
    CHECK(!found.passed);
    CHECK_CONTAINS(found.text, "FAILED: The tensor core follows none");
    CHECK(json_is_null(found.follows));
}

static const stranger fp8_strangers[] = {
    {"sm90_in_four_steps", {8, 13, 13, -133}},
    {"sm90_with_a_bit_more", {32, 14, 13, -133}},
    {"sm90_with_a_bit_less", {32, 12, 13, -133}},
    {"sm90_with_a_longer_result", {32, 13, 14, -133}},
    {"sm90_with_a_shorter_result", {32, 13, 12, -133}},
    {"sm80_with_a_bit_more", {16, 14, 13, -132}},
    {"sm100_in_two_steps", {16, 25, 23, -133}},
    {"sm100_with_a_bit_more", {32, 26, 23, -133}},
    {"sm100_with_a_bit_less", {32, 24, 23, -133}},
};

static const char *fp8_stranger_name(int row) {
    return fp8_strangers[row].name;
}

TEST_ROWS(probe, says_if_no_fp8_step_fits, MOE4_COUNT_OF(fp8_strangers), fp8_stranger_name) {
    moe4_profile_row core = moe4_profiles[MOE4_PROFILE_SM90];
    core.step8 = fp8_strangers[row].step;
    verdict found = verify(device_with(core));
    CHECK(!found.passed);
    CHECK_CONTAINS(found.text, "FAILED: The FP8 tensor core follows none");
    CHECK_TEXT(json_string_value(found.follows), "sm90");
    CHECK(json_is_null(json_object_get(found.fp8, "follows")));
}

static const char *fp8_verdict(verdict found) {
    return json_string_value(json_object_get(found.fp8, "verdict"));
}

TEST(probe, does_not_apply_to_a_device_without_fp8_steps) {
    moe4_device *device = device_with(moe4_profiles[MOE4_PROFILE_SM90]);
    CHECK_TEXT(fp8_verdict(verify(device)), "passed");
    ((moe4_device_table *)device->table)->operators[MOE4_OP_STEP_E4M3] = NULL;
    verdict found = verify(device);
    CHECK(found.passed);
    CHECK_TEXT(fp8_verdict(found), "skipped");
    CHECK_CONTAINS(found.text, "The probe of the FP8 tensor core does not apply: ");
}

TEST(probe, gpu_follows_the_profile_that_it_reports) {
    verdict found = verify(test_gpu()), portable = verify(test_portable_gpu());
    CHECK_THAT(found.passed, "%s", found.text);
    CHECK_THAT(portable.passed, "%s", portable.text);
    CHECK_TEXT(fp8_verdict(portable), "skipped");
}

static const size_t *golden_counts(moe4_profile profile, const char *only) {
    moe4_golden_job job = {.folder = test_project_path("golden/data"),
                           .only = only,
                           .oracle = {.size = sizeof job.oracle}};
    moe4_report *report = test_new_report();
    CHECK_OK(moe4_golden_check(test_open_cpu(profile), &job, report));
    CHECK_THAT(report->counts[MOE4_FAILED] == 0, "%s", test_first_failure(report));
    return report->counts;
}

TEST(probe, goldens_are_skipped_only_where_the_profile_changes_their_bits) {
    CHECK_EQUAL(golden_counts(MOE4_PROFILE_SM100, "step_bf16/")[MOE4_SKIPPED], 0);
    CHECK_EQUAL(golden_counts(MOE4_PROFILE_SM80, "combine/")[MOE4_SKIPPED], 0);
    CHECK(golden_counts(MOE4_PROFILE_SM80, "step_bf16/")[MOE4_SKIPPED] > 0);
}
