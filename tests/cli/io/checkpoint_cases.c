/* `moe4 verify` and `moe4 golden` as users run them, on a stand-in for the GPU. */
#include "tests/cli/support/stand_in.h"

#include <math.h>

#define VERIFY(...) ON_STAND_IN(test_no_fault, verify, __VA_ARGS__)
#define GOLDEN(...) ON_STAND_IN(test_no_fault, golden, __VA_ARGS__)
#define SMALL "--experts=4", "--hidden=32", "--intermediate=16", "--top-k=2"

static const char *family(const char *name, const char *file) {
    return test_project_path(test_format("tests/data/families/%s/%s", name, file));
}

static void check_refused(test_output output, const char *cause) {
    CHECK_EXIT(output, MOE4_EXIT_BAD_INPUT);
    CHECK_CONTAINS(output.err, cause);
    CHECK(!strstr(output.out, "OK:"));
}

static void close_checkpoint(void *checkpoint) {
    moe4_checkpoint_close(checkpoint);
}

/* Of the model, or of the experts behind their latent projections. */
static int64_t width_of(const char *folder, bool routed) {
    moe4_checkpoint *checkpoint = NULL;
    moe4_checkpoint_info info = {.size = sizeof info};
    moe4_layer_desc desc = {.size = sizeof desc};
    CHECK_OK(moe4_checkpoint_open(folder, &checkpoint));
    test_defer(close_checkpoint, checkpoint);
    CHECK_OK(moe4_checkpoint_describe(checkpoint, &info));
    CHECK_OK(moe4_checkpoint_layer(checkpoint, info.layers[0], &desc));
    return routed ? desc.up->columns : info.hidden;
}

typedef struct tokens {
    int64_t count; /* 0 or 1 */
    float x;       /* every element */
    int32_t id;
    enum { WITH_ROUTES, WITH_ROUTER_X, X_ALONE } parts;
} tokens;

static const char *write_input(int64_t width, tokens in) {
    const char *path = test_format("%s/in.safetensors", test_folder());
    float *x = test_alloc((size_t)width * sizeof *x), weight = 1;
    for (int64_t i = 0; i < width; i++)
        x[i] = in.x;
    moe4_tensor tensors[] = {
        {.name = "x", .dtype = MOE4_F32, .rank = 2, .shape = {in.count, width}, .data = x},
        {.name = "ids", .dtype = MOE4_I32, .rank = 2, .shape = {in.count, 1}, .data = &in.id},
        {.name = "weights", .dtype = MOE4_F32, .rank = 2, .shape = {in.count, 1}, .data = &weight}};
    if (in.parts == WITH_ROUTER_X) {
        tensors[1] = tensors[0];
        tensors[1].name = "router_x";
    }
    CHECK_OK(moe4_safetensors_write(path, tensors, MOE4_COUNT_OF(tensors) - in.parts, NULL, 0));
    return path;
}

/* No layer of the CPU device calls this operator, so only the probe can see the fault. */
static void fault_in_one_step(const moe4_call *call) {
    if (call->op == MOE4_OP_STEP_F16)
        *(uint32_t *)call->tensors[MOE4_STEP_D] ^= 1;
}

TEST(verify_command, probes_the_tensor_core_in_every_form) {
    const char *model = family("mixtral", "checkpoint");
    const char *forms[][8] = {
        {"verify", SMALL, "--tokens=1"},
        {"verify", model, "--tokens=1", "--schedule=prefill"},
        {"verify", model, "--layer=all", "--input", family("mixtral", "input.safetensors")}};
    for (size_t i = 0; i < MOE4_COUNT_OF(forms); i++) {
        const char **f = forms[i];
        test_output sound = VERIFY(f[1], f[2], f[3], f[4], f[5]);
        CHECK_EXIT(sound, MOE4_EXIT_OK);
        CHECK_CONTAINS(sound.out,
                       "\nThe tensor core follows profile sm90 in all 5120 sums probed.\n");
        test_output strange = test_run_on_stand_in(fault_in_one_step, moe4_verify_command, f);
        CHECK_EXIT(strange, MOE4_EXIT_FINDING);
        CHECK_CONTAINS(strange.out, "The nearest, sm90, differs in 1 of 5120 sums.");
    }
    const json_t *report = test_parse_json(VERIFY(SMALL, "--json").out);
    const json_t *probe = json_array_get(json_object_get(report, "checks"), 0);
    CHECK_TEXT(json_string_value(json_object_get(probe, "name")), "tensor_core");
    CHECK_TEXT(json_string_value(json_object_get(probe, "follows")), "sm90");
}

static const tokens idle_inputs[] = {{0, 1, 0, WITH_ROUTES},  {0, 1, 0, X_ALONE},
                                     {1, 1, -1, WITH_ROUTES}, {1, 1, 999, WITH_ROUTES},
                                     {1, 0, 0, X_ALONE},      {1, NAN, 0, WITH_ROUTES}};

TEST(verify_command, comparing_nothing_is_no_pass) {
    const char *model = family("mixtral", "checkpoint");
    for (size_t i = 0; i < MOE4_COUNT_OF(idle_inputs); i++)
        check_refused(VERIFY(model, "--input", write_input(width_of(model, false), idle_inputs[i])),
                      "nothing was compared");
    check_refused(VERIFY(SMALL, "--tokens=0"), "nothing was compared");
    check_refused(VERIFY(SMALL, "--tokens=0", "--values=ties"), "nothing was compared");
    CHECK_EXIT(VERIFY(SMALL, "--tokens=0,1"), MOE4_EXIT_OK);
    CHECK_EXIT(VERIFY(SMALL, "--values=signed_zeros"), MOE4_EXIT_OK);
}

TEST(golden_command, comparing_nothing_is_no_pass) {
    const char *model = family("mixtral", "checkpoint"),
               *set = test_format("%s/set", test_folder());
    for (size_t i = 0; i < MOE4_COUNT_OF(idle_inputs); i++)
        check_refused(GOLDEN("record", model, "--set", set, "--input",
                             write_input(width_of(model, false), idle_inputs[i])),
                      "nothing was compared");
    CHECK(!test_exists(set));
    check_refused(RUN_MOE4("golden", "check", "--device=cpu", "--only=combine/T0,"),
                  "nothing was compared");
    check_refused(GOLDEN("check", "--only=combine/T0,"), "nothing was compared");
}

TEST(checkpoint_cases, skipped_routes_are_counted) {
    const char *model = test_project_path("tests/data/granite/checkpoint"), *set = test_folder();
    const char *input = test_format("%s/in.safetensors", test_folder());
    float x[128] = {1}, weights[] = {1, 1};
    const moe4_tensor tensors[] = {
        {.name = "x", .dtype = MOE4_F32, .rank = 2, .shape = {1, 128}, .data = x},
        {.name = "ids", .dtype = MOE4_I32, .rank = 2, .shape = {1, 2}, .data = (int32_t[]){0, 99}},
        {.name = "weights", .dtype = MOE4_F32, .rank = 2, .shape = {1, 2}, .data = weights}};
    CHECK_OK(moe4_safetensors_write(input, tensors, MOE4_COUNT_OF(tensors), NULL, 0));
    CHECK_CONTAINS(VERIFY(model, "--input", input).out, "1 of 2 routes are skipped");
    CHECK_EXIT(GOLDEN("record", model, "--input", input, "--set", set), MOE4_EXIT_OK);
    CHECK_CONTAINS(GOLDEN("check", "--set", set).out, "1 of 2 routes are skipped");
}

TEST(checkpoint_cases, x_may_have_the_width_of_latent_experts) {
    const char *model = family("nemotron_h_latent", "checkpoint"), *set = test_folder();
    const char *input = write_input(width_of(model, true), (tokens){1, 1, 0, WITH_ROUTES});
    CHECK(width_of(model, true) != width_of(model, false));
    CHECK_EXIT(VERIFY(model, "--input", input), MOE4_EXIT_OK);
    CHECK_EXIT(GOLDEN("record", model, "--input", input, "--set", set), MOE4_EXIT_OK);
    CHECK_EXIT(RUN_MOE4("golden", "check", "--set", set, "--device=cpu"), MOE4_EXIT_OK);
}

TEST(checkpoint_cases, a_tensor_that_the_input_gains_or_loses_is_named) {
    const char *model = family("mixtral", "checkpoint"), *without = test_folder(),
               *with = test_folder();
    const char *x = write_input(width_of(model, false), (tokens){1, 1, 0, X_ALONE});
    const char *both = write_input(width_of(model, false), (tokens){1, 1, 0, WITH_ROUTER_X});
    CHECK_EXIT(GOLDEN("record", model, "--input", x, "--set", without), MOE4_EXIT_OK);
    CHECK_EXIT(GOLDEN("record", model, "--input", both, "--set", with), MOE4_EXIT_OK);
    CHECK_CONTAINS(GOLDEN("check", "--input", both, "--set", without).out, "router_x is new");
    CHECK_CONTAINS(GOLDEN("check", "--input", x, "--set", with).out, "router_x differs");
}

static const char *unknown_model(void) {
    const char *model = test_format("%s/model", test_folder());
    CHECK_EXIT(RUN("cp", "-r", family("mixtral", "checkpoint"), model), 0);
    CHECK_EXIT(RUN("sed", "-i", "s/\"mixtral\"/\"novel\"/", test_format("%s/config.json", model)),
               0);
    return model;
}

TEST(checkpoint_cases, an_unknown_model_needs_like) {
    const char *model = unknown_model(), *input = family("mixtral", "input.safetensors");
    const char *set = test_folder();
    check_refused(VERIFY(model, "--input", input), "novel");
    CHECK_EXIT(VERIFY(model, "--input", input, "--like=mixtral"), MOE4_EXIT_OK);
    CHECK_EXIT(GOLDEN("record", family("mixtral", "checkpoint"), "--input", input, "--set", set),
               MOE4_EXIT_OK);
    check_refused(GOLDEN("check", model, "--set", set), "novel");
    CHECK_EXIT(GOLDEN("check", model, "--set", set, "--like=mixtral"), MOE4_EXIT_OK);
}

TEST(checkpoint_cases, a_golden_remembers_like) {
    const char *model = unknown_model(), *input = family("mixtral", "input.safetensors");
    const char *set = test_folder();
    check_refused(GOLDEN("record", model, "--input", input, "--set", set), "novel");
    CHECK_EXIT(GOLDEN("record", model, "--input", input, "--set", set, "--like=mixtral"),
               MOE4_EXIT_OK);
    CHECK_EXIT(RUN_MOE4("golden", "check", "--set", set, "--device=cpu"), MOE4_EXIT_OK);
}

TEST(checkpoint_cases, gemma_4_is_not_routed_on_x) {
    const char *model = family("gemma4", "checkpoint"), *set = test_folder();
    const char *x = write_input(width_of(model, false), (tokens){1, 1, 0, X_ALONE});
    const char *whole = family("gemma4", "input.safetensors");
    check_refused(VERIFY(model, "--input", x), "router_x");
    check_refused(GOLDEN("record", model, "--input", x, "--set", set), "router_x");
    CHECK_EXIT(VERIFY(model, "--input", whole), MOE4_EXIT_OK);
    CHECK_EXIT(VERIFY(model, "--tokens=1"), MOE4_EXIT_OK);
    CHECK_EXIT(GOLDEN("record", model, "--input", whole, "--set", set), MOE4_EXIT_OK);
    CHECK_EXIT(GOLDEN("check", "--set", set), MOE4_EXIT_OK);
    CHECK_EXIT(GOLDEN("check", "--set", set, "--input", x), MOE4_EXIT_FINDING);
}

TEST(commands, route_by_the_token_ids_of_the_input_or_say_that_it_lacks_them) {
    const char *folder = test_project_path("tests/data/types/deepseek_v4+table");
    const char *model = test_format("%s/checkpoint", folder);
    const char *y = test_format("%s/y.safetensors", test_folder());
    const char *set = test_format("%s/set", test_folder());
    const char *inputs[] = {test_format("%s/input.safetensors", folder),
                            write_input(width_of(model, false), (tokens){1, 1, 0, X_ALONE})};
    for (int lacks = 0; lacks < 2; lacks++) {
        const char *in = inputs[lacks];
        const test_output outputs[] = {
            RUN_MOE4("run", model, "--layer=3", "--input", in, "--output", y, "--device=cpu"),
            RUN_MOE4("explain", model, "--layer=3", "--input", in, "--token=0", "--channel=1"),
            RUN_MOE4("judge", model, "--layer=3", "--input", in, "--candidate", lacks ? in : y,
                     lacks ? "--tensor=x" : "--tensor=y"),
            VERIFY(model, "--input", in), GOLDEN("record", model, "--input", in, "--set", set)};
        for (size_t i = 0; i < MOE4_COUNT_OF(outputs); i++) {
            CHECK_EXIT(outputs[i], lacks ? MOE4_EXIT_BAD_INPUT : MOE4_EXIT_OK);
            CHECK_CONTAINS(outputs[i].err, lacks ? "looks a token's experts up by its id" : "");
        }
        CHECK_CONTAINS(outputs[2].out, lacks ? "" : "exact");
    }
}
