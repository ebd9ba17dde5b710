#include "cli/verify/verify.h"

#include "tests/checkpoint/model.h"
#include "tests/fuzz/faulty_device.h"
#include "tests/golden/support.h"
#include "tests/layer/harness.h"

static const char *latent_model(void) {
    return test_project_path("tests/data/families/nemotron_h_latent/checkpoint");
}

TEST(verify_paths, a_checkpoint_without_a_gpu_does_not_read_as_a_gpu_check) {
    test_hide_gpu();
    test_output out = RUN_MOE4("verify", latent_model(), "--tokens=0,5");
    CHECK_EXIT(out, 0);
    CHECK_CONTAINS(out.out, "No GPU is checked");
    CHECK_CONTAINS(out.out, "5 tokens, top-3, the whole block");
    CHECK_CONTAINS(out.out, "\nOK for the oracle alone: no GPU was checked (");

    out = RUN_MOE4("verify", latent_model(), "--tokens=5", "--device=cpu", "--json");
    const json_t *root = test_parse_json(out.out);
    CHECK(json_is_true(json_object_get(root, "ok")) && json_is_false(json_object_get(root, "gpu")));
    CHECK_TEXT(json_string_value(json_object_get(root, "against")), "itself");
    CHECK_EXIT(RUN_MOE4("verify", latent_model(), "--tokens=0"), 2);
}

TEST(verify_paths, a_block_that_cannot_be_read_is_skipped_by_name) {
    test_model *model = test_model_base();
    test_model_write(model);
    test_output out = RUN_MOE4("verify", model->folder, "--tokens=3", "--device=cpu");
    CHECK_CONTAINS(out.out, "Skipped: the whole block: ");
    CHECK_CONTAINS(out.out, "gate.weight' is missing");
    CHECK_CONTAINS(out.out, "1 skipped");
}

static void release_runner(void *runner) {
    moe4_runner_release(runner);
}

TEST(verify_paths, a_nan_that_float64_lacks_is_counted) {
    moe4_runner *oracle = test_alloc(sizeof *oracle);
    const moe4_case *c = generate(test_small_spec(MOE4_OP_FORWARD));
    moe4_result result;
    moe4_accuracy sound, spoiled;
    oracle->device = test_cpu();
    test_defer(release_runner, oracle);
    CHECK_OK(moe4_runner_load(oracle, c));
    CHECK_OK(moe4_runner_run(oracle, c, (moe4_run_options){0}, &result));
    CHECK_OK(moe4_measure_accuracy(oracle->layer, c, &result, &sound));
    *(uint16_t *)result.outputs[MOE4_LAYER_Y] = 0x7fff;
    CHECK_OK(moe4_measure_accuracy(oracle->layer, c, &result, &spoiled));
    moe4_result_free(&result);
    CHECK(sound.lost == 0 && spoiled.lost == 1);
}

static moe4_report *verify_on(moe4_device *vector, const char *variant) {
    moe4_verify_plan plan = {"small", test_small_spec(MOE4_OP_FORWARD), .tokens = {1, {40}},
                             .oracle_tokens = 10};
    CHECK_OK(moe4_find_variant(variant, &plan.spec.variant));
    moe4_report *report = test_new_report();
    CHECK_OK(moe4_verify_paths_on(test_cpu(), &vector, vector != NULL, &plan, report));
    return report;
}

TEST(verify_paths, one_wrong_bit_of_a_vector_path_fails) {
    CHECK_EQUAL(verify_on(test_faulty_device(NULL), NULL)->counts[MOE4_PASSED], 2);
    moe4_report *report = verify_on(test_faulty_device(fault_from_a_size), NULL);
    CHECK_EQUAL(report->counts[MOE4_FAILED], 1);
    CHECK_CONTAINS(test_first_failure(report), "small/T40/a stand-in");
}

/* On tokens this small, h is a subnormal of bf16 with a bit or two. */
TEST(verify_paths, what_all_paths_agree_on_can_fail_against_float64) {
    const char *input = test_format("%s/in.safetensors", test_folder());
    float x[128];
    for (int i = 0; i < 128; i++)
        x[i] = (float)(i % 7 - 3) * 0x1p-66f;
    const moe4_tensor tensors[] = {
        {.name = "x", .dtype = MOE4_F32, .rank = 2, .shape = {1, 128}, .data = x},
        {.name = "ids", .dtype = MOE4_I32, .rank = 1, .shape = {1}, .data = &(int32_t){1}},
        {.name = "weights", .dtype = MOE4_F32, .rank = 1, .shape = {1}, .data = &(float){1}}};
    CHECK_OK(moe4_safetensors_write(input, tensors, 3, NULL, 0));
    test_output out = RUN_MOE4("verify", test_project_path("tests/data/granite/checkpoint"),
                               "--device=cpu", "--input", input);
    CHECK_EXIT(out, 1);
    CHECK_CONTAINS(out.out, "FAILED: float64: ");
    CHECK_CONTAINS(out.out, "FAILED (1 failed");
}

TEST(verify_paths, what_cannot_be_checked_is_skipped) {
    moe4_report *report = verify_on(NULL, "w4a4");
    CHECK_EQUAL(report->counts[MOE4_SKIPPED], 2);
    CHECK(!moe4_report_ok(report));
}

static void write_attribute(const char *device, const char *name, const char *text) {
    test_write_file(test_format("%s/%s", device, name), text, strlen(text));
}

TEST(verify_paths, a_gpu_without_its_driver_is_seen_unless_it_is_hidden) {
    const char *root = test_folder(), *device = test_format("%s/sys/bus/pci/devices/0", root);
    test_setenv("CUDA_VISIBLE_DEVICES", NULL);
    CHECK(!moe4_machine_has_gpu(root));
    CHECK_EXIT(RUN("mkdir", "-p", device), 0);
    write_attribute(device, "vendor", "0x10de\n");
    write_attribute(device, "class", "0x040300\n"); /* audio */
    CHECK(!moe4_machine_has_gpu(root));
    write_attribute(device, "class", "0x030200\n");
    CHECK(moe4_machine_has_gpu(root));
    test_hide_gpu();
    CHECK(!moe4_machine_has_gpu(root));
}
