#include "cli/verify/verify.h"

#include "tests/fuzz/faulty_device.h"
#include "tests/golden/support.h"

#include <stdlib.h>

enum { PROBE = 2 }; /* the checks that come before the calls */

static moe4_verify_plan small_plan(void) {
    return (moe4_verify_plan){.name = "small",
                              .spec = test_small_spec(MOE4_OP_FORWARD),
                              .tokens = {3, {0, 1, 40}},
                              .schedules = MOE4_EVERY_SCHEDULE,
                              .oracle_tokens = 10,
                              .oracle = {.size = sizeof(moe4_cpu_options)}};
}

/* Returns what it prints. */
static const char *verify_on(moe4_device *device, moe4_verify_plan plan, moe4_report *report) {
    const char *path = test_format("%s/out", test_folder());
    plan.text = fopen(path, "w");
    CHECK(plan.text);
    moe4_status status = moe4_verify_device(device, &plan, report);
    fclose(plan.text);
    CHECK_OK(status);
    return test_read_file(path, NULL);
}

static double error_of_y(const json_t *holder) {
    return json_real_value(json_object_get(json_object_get(holder, "float64_error"), "y"));
}

TEST(verify, a_sound_device_passes_in_each_schedule) {
    moe4_report *report = test_new_report();
    const char *text = verify_on(test_cpu(), small_plan(), report);
    CHECK_EQUAL(report->counts[MOE4_PASSED], PROBE + 3 * MOE4_SCHEDULE_COUNT);
    CHECK(moe4_report_ok(report));
    CHECK_CONTAINS(text, "40 tokens, top-3 (the oracle takes 10 of them)");
    CHECK_CONTAINS(text, "  y (no taps)        1760                   0        0        0");
    /* Five roundings to bf16, each of about 0.0017. */
    double error = error_of_y(json_array_get(report->checks, PROBE + 8));
    CHECK_THAT(error > 0.002 && error < 0.005, "%g", error);
}

TEST(verify, one_wrong_bit_is_counted_in_its_stage_and_schedule) {
    moe4_report *report = test_new_report();
    moe4_verify_plan plan = small_plan();
    moe4_device *device = test_device_with_fault(test_fault_in_prefill_h, 0);
    const char *text = verify_on(device, plan, report);
    CHECK_EQUAL(report->counts[MOE4_FAILED], 2);
    CHECK_CONTAINS(text, "  h                  2400                   0        0        1");
    CHECK_CONTAINS(text, "FAILED: prefill schedule, against the oracle: h: 1 of 2400 values "
                         "differ, first at [39, 2, 79]");
    CHECK_CONTAINS(test_first_failure(report), "small/T1/prefill");

    plan.schedules = 1u << MOE4_SCHEDULE_DECODE;
    report = test_new_report();
    verify_on(device, plan, report);
    CHECK(moe4_report_ok(report) && report->counts[MOE4_PASSED] == PROBE + 3);
}

TEST(verify, has_the_stages_of_e4m3_inputs_unless_the_device_refuses_them) {
    moe4_verify_plan plan = small_plan();
    CHECK_OK(moe4_find_variant("w8a8", &plan.spec.variant));
    moe4_spec_set_variant(&plan.spec, plan.spec.variant);
    plan.spec.down_scaling = MOE4_SCALING_TOKEN;
    moe4_report *report = test_new_report();
    const char *text = verify_on(test_cpu(), plan, report);
    CHECK(moe4_report_ok(report));
    CHECK_CONTAINS(text, "fp8+fp8, silu, w8a8, input scaling group+token");
    CHECK_CONTAINS(text, "  down_input ");
    /* E4M3 keeps three bits of fraction, of x and then of h. */
    double error = error_of_y(json_array_get(report->checks, PROBE + 8));
    CHECK_THAT(error > 0.02 && error < 0.07, "%g", error);
    CHECK_FAILS(moe4_verify_device(test_device_without_fp8(), &plan, test_new_report()),
                MOE4_ERROR_UNSUPPORTED, "w8a8");
}

static void close_checkpoint(void *checkpoint) {
    moe4_checkpoint_close(checkpoint);
}

static void free_input(void *input) {
    moe4_input_free(input);
}

TEST(verify, takes_a_checkpoint_with_or_without_an_input) {
    moe4_verify_plan plan = small_plan();
    moe4_checkpoint_info info;
    moe4_input *input = test_alloc(sizeof *input);
    int32_t one;
    CHECK_OK(
        moe4_checkpoint_open(test_project_path("tests/data/granite/checkpoint"), &plan.checkpoint));
    test_defer(close_checkpoint, plan.checkpoint);
    CHECK_OK(moe4_choose_layers(plan.checkpoint, "all", &one, &info));
    plan.layers = info.layers;
    plan.layer_count = info.layer_count;
    moe4_report *report = test_new_report();
    CHECK_CONTAINS(verify_on(test_cpu(), plan, report), "small/layer12: ");
    CHECK_EQUAL(report->counts[MOE4_PASSED], PROBE + 9);

    CHECK_OK(moe4_input_read(test_project_path("tests/data/granite/input.safetensors"), 0,
                             info.hidden, input));
    test_defer(free_input, input);
    plan.input = input;
    report = test_new_report();
    verify_on(test_cpu(), plan, report);
    CHECK_EQUAL(report->counts[MOE4_PASSED], PROBE + 3);

    CHECK_OK(moe4_choose_layers(plan.checkpoint, "3", &one, &info));
    plan.layers = info.layers;
    CHECK(moe4_verify_device(test_cpu(), &plan, test_new_report()) != MOE4_OK);
    CHECK_CONTAINS(moe4_last_error(), "layer 3");
}

TEST(verify, takes_the_whole_block_of_a_checkpoint_that_has_a_router) {
    const char *folder = test_project_path("tests/data/families/nemotron_h_latent");
    moe4_verify_plan plan = small_plan();
    moe4_checkpoint_info info;
    moe4_input *input = test_alloc(sizeof *input);
    int32_t one;
    CHECK_OK(moe4_checkpoint_open(test_format("%s/checkpoint", folder), &plan.checkpoint));
    test_defer(close_checkpoint, plan.checkpoint);
    CHECK_OK(moe4_choose_layers(plan.checkpoint, NULL, &one, &info));
    plan.layers = info.layers;
    plan.layer_count = info.layer_count;
    moe4_report *report = test_new_report();
    CHECK_CONTAINS(verify_on(test_cpu(), plan, report), ", the whole block");
    CHECK_EQUAL(report->counts[MOE4_PASSED], PROBE + 2 * 3 * MOE4_SCHEDULE_COUNT);

    CHECK_OK(moe4_input_read(test_format("%s/input.safetensors", folder), info.hidden, info.hidden,
                             input));
    test_defer(free_input, input);
    plan.input = input;
    report = test_new_report();
    CHECK_CONTAINS(verify_on(test_cpu(), plan, report), "  shared_d ");
    CHECK_EQUAL(report->counts[MOE4_PASSED], PROBE + MOE4_SCHEDULE_COUNT);
    double error = error_of_y(json_array_get(report->checks, PROBE));
    CHECK_THAT(error > 0.001 && error < 0.01, "%g", error);
}

TEST(verify, without_a_gpu_checks_the_goldens_and_says_so) {
    const char *junit = test_format("%s/verify.xml", test_folder());
    test_hide_gpu();
    test_output out = RUN_MOE4("verify", "--junit", junit);
    CHECK_EXIT(out, 0);
    CHECK_CONTAINS(out.out, "No GPU is checked");
    CHECK_CONTAINS(out.out, "against the goldens recorded on NVIDIA H");
    CHECK_CONTAINS(out.out,
                   "error against float64\n  g                   45056        0               1.6");
    CHECK_CONTAINS(test_read_file(junit, NULL), "<property name=\"gpu\" value=\"false\"/>");
}

TEST(verify, without_a_gpu_or_goldens_fails) {
    test_hide_gpu();
    test_setenv("MOE4_ROOT", test_folder());
    test_output out = RUN_MOE4("verify");
    CHECK_EXIT(out, 2);
    CHECK_CONTAINS(out.err, MOE4_GOLDEN_INDEX);
}

TEST(verify, a_gpu_that_is_required_and_absent_gives_3) {
    const char *junit = test_format("%s/verify.xml", test_folder());
    test_hide_gpu();
    const char *model = test_project_path("tests/data/granite/checkpoint");
    CHECK_EXIT(RUN_MOE4("verify", model, "--device=gpu"), 3);
    CHECK_EXIT(RUN_MOE4("verify", model, "--schedule=all"), 3);
    test_setenv("REQUIRE_GPU", "1");
    CHECK_EXIT(RUN_MOE4("verify", model), 3);
    test_output out = RUN_MOE4("verify", "--json", "--junit", junit);
    CHECK_EXIT(out, 3);
    CHECK_TEXT(out.out, "");
    CHECK_CONTAINS(test_read_file(junit, NULL), "failures=\"1\"");
}

TEST(verify, bad_usage_names_its_cause) {
    static const char *const cases[][3] = {
        {"--shape=llama", "--json", "known: gemma4, qwen3"},
        {"--format=fp6", "--json", "fp6"},
        {"--schedule=fast", "--json", "fast"},
        {"--hidden=24", "--json", "multiple of 16"},
        {"--input-scaling=token", "--json", "needs --variant w8a8 or w4a8"},
        {"--input-scaling=row", "--variant=w8a8", "known: group, power_of_two"},
        {"--fp8-scales=rows", "--variant=w4a8", "needs --format fp8"},
        {"model", "--input-scaling=token", "has its own shape"},
        {"--tokens=1,-1", "--json", "tokens"},
        {"--layer=0", "--json", "need a CHECKPOINT"},
        {"model", "--shape=qwen3", "has its own shape"},
        {"--device=cpu", "--schedule=decode", "conflicts with --device cpu"},
        {"no-such-folder", "--json", "no-such-folder"},
    };
    for (size_t i = 0; i < MOE4_COUNT_OF(cases); i++) {
        test_output out = RUN_MOE4("verify", cases[i][0], cases[i][1]);
        CHECK_EXIT(out, 2);
        CHECK_CONTAINS(out.err, cases[i][2]);
    }
}

TEST(gpu_verify, passes_on_a_small_layer) {
    test_gpu();
    test_output out = RUN_MOE4("verify", "--experts=9", "--hidden=272", "--intermediate=176",
                               "--tokens=0,1,300", "--json");
    CHECK_EXIT(out, 0);
    const json_t *root = test_parse_json(out.out);
    CHECK(json_is_true(json_object_get(root, "gpu")));
    CHECK_EQUAL(json_integer_value(json_object_get(root, "passed")),
                PROBE - moe4_device_lacks_fp8(test_gpu()) + 3 * MOE4_SCHEDULE_COUNT);
}

TEST(verify, takes_a_checkpoint_with_e4m3_inputs) {
    moe4_verify_plan plan = small_plan();
    moe4_checkpoint_info info;
    CHECK_OK(moe4_checkpoint_open(test_project_path("tests/data/layouts/fp8_tensor/checkpoint"),
                                  &plan.checkpoint));
    test_defer(close_checkpoint, plan.checkpoint);
    CHECK_OK(moe4_choose_layers(plan.checkpoint, NULL, NULL, &info));
    plan.layers = info.layers;
    plan.layer_count = 1;
    CHECK_OK(moe4_find_variant("w8a8", &plan.spec.variant));
    moe4_spec_set_variant(&plan.spec, plan.spec.variant);
    moe4_report *report = test_new_report();
    CHECK_CONTAINS(verify_on(test_cpu(), plan, report), "w8a8, input scaling ");
    CHECK(moe4_report_ok(report));
}

static test_output verify_small_layer(const char *variant, const char *option) {
    return RUN_MOE4("verify", "--experts=9", "--hidden=288", "--intermediate=160",
                    "--tokens=0,1,300", "--variant", variant, option);
}

TEST(gpu_verify, takes_e4m3_inputs_but_not_with_the_portable_kernels) {
    if (moe4_device_lacks_fp8(test_gpu()))
        test_skip(MOE4_LACKS_FP8);
    CHECK_EXIT(verify_small_layer("w8a8", "--fp8-scales=rows"), 0);
    CHECK_EXIT(verify_small_layer("w4a8", "--input-scaling=static"), 0);
    test_setenv("MOE4_PORTABLE", "1");
    test_output out = verify_small_layer("w8a8", "--json");
    CHECK_EXIT(out, MOE4_EXIT_BAD_INPUT);
    CHECK_CONTAINS(out.err, "w8a8");
}

TEST(gpu_verify, probes_the_tensor_core_with_each_set_of_kernels) {
    const char *checkpoint = test_project_path("tests/data/granite/checkpoint");
    test_gpu();
    for (int portable = 0; portable < 2; portable++) {
        test_setenv("MOE4_PORTABLE", portable ? "1" : NULL);
        test_output out = RUN_MOE4("verify", checkpoint, "--tokens=1", "--device=gpu");
        CHECK_EXIT(out, 0);
        CHECK_CONTAINS(out.out, " in all 5120 sums probed.\n");
    }
}
