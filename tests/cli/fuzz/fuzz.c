/* `moe4 fuzz`: as a command, and in this process on a device with a planted fault. */
#include "cli/fuzz/fuzz.h"
#include "tests/fuzz/faulty_device.h"
#include "tests/support/test.h"

#include <stdlib.h>

static test_output execute_on(const moe4_fuzz_request *request, moe4_device *device) {
    char *text = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&text, &bytes);
    CHECK(out != NULL);
    int code = moe4_fuzz_execute(request, device, out);
    fclose(out);
    test_defer(free, text);
    return (test_output){code, text, ""};
}

static test_output execute(const moe4_fuzz_request *request, fault_fn *fault) {
    return execute_on(request, test_faulty_device(fault));
}

static void free_json(void *json) {
    json_decref(json);
}

static json_t *parse(const char *text) {
    json_t *root = json_loads(text, 0, NULL);
    CHECK_THAT(root, "not JSON: %s", text);
    test_defer(free_json, root);
    return root;
}

static const char *text_at(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    CHECK_THAT(text, "no text under \"%s\"", key);
    return text;
}

static const json_t *check_named(const json_t *report, const char *name) {
    const json_t *checks = json_object_get(report, "checks");
    for (size_t i = 0; i < json_array_size(checks); i++)
        if (strcmp(text_at(json_array_get(checks, i), "name"), name) == 0)
            return json_array_get(checks, i);
    FAIL("no check is named %s", name);
}

static moe4_fuzz_request campaign_in(const char *folder) {
    return (moe4_fuzz_request){.campaign = {.cases = 200, .jobs = 2}, .save = folder};
}

TEST(fuzz_command, shrinks_saves_and_replays_a_failure) {
    moe4_fuzz_request request = campaign_in(test_format("%s/new/it's here", test_folder()));
    request.json = true;
    request.junit = test_format("%s/report.xml", test_folder());
    test_output output = execute(&request, fault_from_a_size);
    CHECK_EXIT(output, 1);
    const json_t *report = parse(output.out), *failure = json_object_get(report, "failure");
    CHECK_TEXT(text_at(failure, "check"), "oracle");
    CHECK_CONTAINS(text_at(failure, "message"), "y: 1 of 144 values");
    CHECK_TEXT(text_at(check_named(report, "operator/forward"), "verdict"), "failed");
    CHECK_CONTAINS(test_read_file(request.junit, NULL), "<failure");

    moe4_fuzz_request replay = {MOE4_FUZZ_REPLAY, .replay = text_at(failure, "file")};
    output = execute(&replay, fault_from_a_size);
    CHECK_EXIT(output, 1);
    CHECK_CONTAINS(output.out, "y: 1 of 144 values");
    CHECK_EXIT(execute(&replay, NULL), 0);

    /* The shell reads the printed command as the words that were meant. */
    output = RUN("sh", "-c", test_format("printf '%%s|' %s", text_at(report, "replay")));
    CHECK_TEXT(output.out, test_format("moe4|fuzz|--device|gpu|--replay|%s|", replay.replay));

    request.mode = MOE4_FUZZ_KEY;
    request.key = strtoull(text_at(failure, "key"), NULL, 16);
    request.json = false;
    output = execute(&request, fault_from_a_size);
    CHECK_EXIT(output, 1);
    CHECK_CONTAINS(output.out, "T3,k1,E1,H48,I16");
    CHECK_CONTAINS(output.out, "-2.json");
}

TEST(fuzz_command, gives_the_key_when_the_case_cannot_be_saved) {
    const char *file = test_format("%s/file", test_folder());
    test_write_file(file, "", 0);
    moe4_fuzz_request request = campaign_in(file);
    test_output output = execute(&request, fault_error);
    CHECK_EXIT(output, 1);
    CHECK_CONTAINS(output.out, "an illegal address");
    CHECK_CONTAINS(output.out, "Replay  moe4 fuzz --device gpu --key 0x");
}

TEST(fuzz_command, samples_with_a_sound_device_and_a_faulty_one) {
    const moe4_fuzz_request request = {.mode = MOE4_FUZZ_SAMPLE};
    test_output output = execute(&request, NULL);
    CHECK_EXIT(output, 0);
    for (int op = 0; op < MOE4_OP_COUNT; op++)
        CHECK_CONTAINS(output.out, test_format("ok    %s/", moe4_operators[op]->name));
    CHECK_CONTAINS(output.out, "skip  kernels: no GPU");
    CHECK_EXIT(execute(&request, fault_from_a_size), 1);
}

TEST(fuzz_command, skips_e4m3_inputs_on_a_device_that_lacks_them) {
    moe4_device *device = test_device_without_fp8();
    test_output output = execute_on(&(moe4_fuzz_request){.mode = MOE4_FUZZ_SAMPLE}, device);
    CHECK_EXIT(output, 0);
    CHECK_CONTAINS(output.out, "skip  forward/w8a8/");
    CHECK_CONTAINS(output.out, "skip  step_e4m3/");
    CHECK(!strstr(output.out, "ok    forward/w4a8/"));

    moe4_fuzz_request request = campaign_in(test_folder());
    request.json = true;
    output = execute_on(&request, device);
    CHECK_EXIT(output, 0);
    const json_t *report = parse(output.out);
    CHECK_TEXT(text_at(check_named(report, "variant/w4a4"), "verdict"), "passed");
    CHECK_TEXT(text_at(check_named(report, "variant/w4a8"), "verdict"), "skipped");
    CHECK_TEXT(text_at(check_named(report, "operator/step_e4m3"), "verdict"), "skipped");

    CHECK_OK(moe4_fuzz_filter_add(&request.campaign.filter, "combination=forward:w8a8:*"));
    CHECK_EXIT(execute_on(&request, device), MOE4_EXIT_BAD_INPUT);
    request = (moe4_fuzz_request){MOE4_FUZZ_KEY, .key = (uint64_t)moe4_combination_count() - 1};
    CHECK_EQUAL(moe4_fuzz_draw(request.key).trial.spec.op, MOE4_OP_STEP_E4M3);
    CHECK_EXIT(execute_on(&request, device), MOE4_EXIT_BAD_INPUT);
}

TEST(fuzz_command, says_what_it_did_not_test_without_a_gpu) {
    test_hide_gpu();
    test_output output = RUN_MOE4("fuzz", "--cases", "100", "--seed", "5");
    CHECK_EXIT(output, 0);
    CHECK_CONTAINS(output.out, "No GPU is tested");
    CHECK_CONTAINS(output.out, "prefill (not reached)");
    CHECK_CONTAINS(output.out, "100 cases in");
    CHECK_EXIT(RUN_MOE4("fuzz", "--device", "gpu"), 3);
    test_setenv("REQUIRE_GPU", "1");
    CHECK_EXIT(RUN_MOE4("fuzz"), 3);
}

TEST(fuzz_command, counts_rows_and_skips_those_not_reached) {
    test_output output = RUN_MOE4("fuzz", "--device", "cpu", "--cases", "20", "--only",
                                  "format=bf16,sizes=tiny", "--json");
    CHECK_EXIT(output, 0);
    const json_t *report = parse(output.out);
    CHECK_EQUAL(json_integer_value(json_object_get(check_named(report, "format/bf16"), "cases")),
                20);
    CHECK_TEXT(text_at(check_named(report, "format/nvfp4"), "verdict"), "skipped");
    CHECK_TEXT(text_at(check_named(report, "check/schedules"), "verdict"), "skipped");
}

TEST(fuzz_command, ends_with_its_time_and_names_its_cases) {
    test_output output = RUN_MOE4("fuzz", "--device", "cpu", "--seconds", "0.05", "--verbose");
    CHECK_EXIT(output, 0);
    CHECK_CONTAINS(output.err, "key 0x");
}

static void check_refused(test_output output, const char *message) {
    CHECK_EXIT(output, 2);
    CHECK_CONTAINS(output.err, message);
}

TEST(fuzz_command, refuses_what_would_test_nothing) {
    test_hide_gpu();
    check_refused(RUN_MOE4("fuzz", "--seconds", "0"), "--seconds");
    check_refused(RUN_MOE4("fuzz", "--cases", "0"), "--cases");
    check_refused(RUN_MOE4("fuzz", "--sample", "--seed", "1"), "go neither");
    check_refused(RUN_MOE4("fuzz", "--only", "format=fp3"), "fp3");
    check_refused(RUN_MOE4("fuzz", "--only", "operator=combine,schedule=decode"), "no case");
    check_refused(RUN_MOE4("fuzz", "--replay", test_folder()), "no .json file");
    check_refused(RUN_MOE4("fuzz", "--replay", "absent.json"), "absent.json: No such file");
}

TEST(gpu_fuzz_command, sample_launches_every_kernel) {
    test_gpu();
    CHECK_EXIT(RUN_MOE4("fuzz", "--device", "gpu", "--sample"), 0);
    test_setenv("MOE4_PORTABLE", "1");
    CHECK_EXIT(RUN_MOE4("fuzz", "--device", "gpu", "--sample"), 0);
}

TEST(fuzz_command, a_case_of_no_tokens_alone_is_no_pass) {
    const char *path = test_format("%s/empty.json", test_folder());
    moe4_trial trial;
    CHECK_OK(moe4_trial_load(test_project_path("fuzz/cases/one_block_of_columns.json"), &trial));
    trial.spec.tokens = 0;
    CHECK_OK(moe4_trial_save(&trial, "", path));
    test_output output = RUN_MOE4("fuzz", "--device=cpu", "--json", "--replay", path);
    CHECK_EXIT(output, MOE4_EXIT_BAD_INPUT);
    CHECK_CONTAINS(output.err, "nothing was compared");
    CHECK_TEXT(output.out, "");
}

TEST(fuzz_command, a_missing_gpu_replaces_an_earlier_pass_in_the_xml) {
    const char *junit = test_format("%s/fuzz.xml", test_folder());
    test_hide_gpu();
    CHECK_EXIT(RUN_MOE4("fuzz", "--cases=1", "--junit", junit), MOE4_EXIT_OK);
    CHECK_EXIT(RUN_MOE4("fuzz", "--device=gpu", "--junit", junit), MOE4_EXIT_NO_GPU);
    CHECK_CONTAINS(test_read_file(junit, NULL), "failures=\"1\"");
}
