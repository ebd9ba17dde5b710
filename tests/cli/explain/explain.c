/* The command. explain_replay.c has the bits of every kind of layer. */
#include "cli/io/elements.h"
#include "tests/cli/support/traces.h"
#include "tests/golden/support.h"

#include <math.h>

TEST_ROWS(explain, gives_the_y_of_moe4_run, TRACED_LAYER_COUNT, traced_layer_name) {
    const moe4_tensor *y = moe4_safetensors_at(test_open_tensors(write_y(row, "cpu", "auto")), 0);
    uint64_t expected = moe4_element_bits(y, (size_t)(5 * y->shape[y->rank - 1] + 20));
    test_output output =
        RUN_ON_TRACED("explain", row, "--token", "5", "--channel", "20", "--json", "--products");
    CHECK_EXIT(output, 0);
    json_t *operations;
    int version;
    CHECK(json_unpack(test_parse_json(output.out), "{si s[{so}]}", "version", &version, "parts",
                      "operations", &operations) == 0);
    CHECK_EQUAL(version, 1);
    json_t *last = json_array_get(operations, json_array_size(operations) - 1);
    CHECK_TEXT(json_string_value(json_object_get(last, "bits")),
               moe4_format_bits(MOE4_BF16, expected).text);

    output = RUN_ON_TRACED("explain", row, "--token", "5", "--channel", "20", "--products");
    CHECK_EXIT(output, 0);
    CHECK_CONTAINS(output.out, moe4_format_bits(MOE4_BF16, expected).text);
    CHECK_CONTAINS(output.out, "Each part has the oracle's bits.\n");
}

/* One token on the base model, with a route to expert 1 and one that is skipped. */
static const char *write_input(float third_of_x) {
    test_model *call = test_model_empty();
    float *x = test_model_set(call, "x", MOE4_F32, 1, (int64_t[]){TEST_MODEL_WIDTH}, 0);
    for (int i = 0; i < TEST_MODEL_WIDTH; i++)
        x[i] = i == 2 ? third_of_x : 1;
    memcpy(test_model_set(call, "ids", MOE4_I32, 1, (int64_t[]){2}, 0), (int32_t[]){1, -1}, 8);
    memcpy(test_model_set(call, "weights", MOE4_F32, 1, (int64_t[]){2}, 0), (float[]){0.5f, 1}, 8);
    test_model_write(call);
    return test_model_path(call, "model.safetensors");
}

static const char *write_model(void) {
    test_model *model = test_model_base();
    test_model_write(model);
    return model->folder;
}

#define EXPLAIN_BASE(third_of_x, ...)                                                              \
    RUN_MOE4("explain", write_model(), "--layer", "3", "--input", write_input(third_of_x),         \
             __VA_ARGS__)

static const char *with_single_spaces(const char *text) {
    char *result = test_alloc(strlen(text) + 1), *end = result;
    for (const char *at = text; *at; at++)
        if (*at != ' ' || at[1] != ' ')
            *end++ = *at;
    return result;
}

/* x sums to 64.25, so u is 32.125, a tie that rounds to 32. */
TEST(explain, shows_codes_steps_and_roundings) {
    test_output output = EXPLAIN_BASE(1.25f, "--token", "0", "--channel", "7");
    CHECK_EXIT(output, 0);
    const char *lines[] = {"1 -1 1 skipped",
                           "sum += 0.5 * 1 (slot 0)",
                           "y = bf16(sum) 0.5 0x3f00 0.5 0\n",
                           "u, slot 0 (expert 1), channel 0: a chain over 64 nvfp4 weights, in 4",
                           "step 0: columns 0-15 0.126953125 0x3e020000 0.126953125 0\n",
                           "weight codes 2222222222222222, scale 1\n",
                           "column 2: weight 0.0078125 * input 1.25 = 0.009765625 (the largest)",
                           "u = bf16(v) 32 0x4200 32.125 -0.5\n",
                           "beside the whole layer in float64 0.5 0x3f00 0.503913879"};
    for (size_t i = 0; i < MOE4_COUNT_OF(lines); i++)
        CHECK_CONTAINS(with_single_spaces(output.out), lines[i]);
}

TEST(explain, follows_a_nan_to_its_column_of_x) {
    test_output output = EXPLAIN_BASE(NAN, "--token", "0", "--channel", "7");
    CHECK_EXIT(output, 0);
    CHECK_CONTAINS(output.out, "column 2: weight 0.0078125 * input nan = nan (the largest)");
    CHECK(!strstr(output.out, "-nan"));
    CHECK(test_parse_json(EXPLAIN_BASE(NAN, "--token", "0", "--channel", "7", "--json").out));
}

/* Every weight is the code 1 times 0.5. */
static const char *write_fp8_model(void) {
    static const char *const projections[] = {"gate_proj", "up_proj", "down_proj"};
    test_model *model = test_model_empty();
    test_model_configure(model, "'quantization_config': {'quant_method': 'fp8', "
                                "'activation_scheme': 'dynamic', 'weight_block_size': [128, 128]}");
    for (int i = 0; i < 3 * TEST_MODEL_EXPERTS; i++) {
        const char *name = test_format(QWEN_EXPERTS "%d.%s.weight", i / 3, projections[i % 3]);
        test_model_set(model, name, MOE4_F8_E4M3, 2,
                       (int64_t[]){TEST_MODEL_WIDTH, TEST_MODEL_WIDTH}, 0x38);
        *(float *)test_model_set(model, test_format("%s_scale_inv", name), MOE4_F32, 2,
                                 (int64_t[]){1, 1}, 0) = 0.5f;
    }
    test_model_write(model);
    return model->folder;
}

#define EXPLAIN_FP8(third_of_x, ...)                                                               \
    RUN_MOE4("explain", write_fp8_model(), "--layer=3", "--input", write_input(third_of_x),        \
             "--variant=w8a8", "--token=0", "--stage=u", "--slot=0", "--channel=7", __VA_ARGS__)

/* The largest of x is 1.75, so its scale is 2^-8, and its codes are 448 and 63 times 256. */
TEST(explain, shows_a_segments_steps_and_scales) {
    test_output output = EXPLAIN_FP8(1.75f, "--steps");
    CHECK_EXIT(output, 0);
    const char *lines[] = {"promoted chains over 64 fp8 weights, in 3 steps",
                           "step 0: chain 0 += columns 0-31 8384 ",
                           "input codes 78 78 7e 78 ",
                           "column 2: weight 1 * input 448 = 448; the input is quantized from 1.75",
                           "step 1: chain 0 += columns 32-63 16576 ",
                           "step 2: sum += chain 0 * factor 32.375 ",
                           "factor = input scale 0.00390625 * weight scale 0.5\n",
                           "scale = largest_of_segment / 448 0.00390625 ",
                           "code = e4m3(source * (1 / scale)) 448 0x7e 448 0\n"};
    for (size_t i = 0; i < MOE4_COUNT_OF(lines); i++)
        CHECK_CONTAINS(with_single_spaces(output.out), lines[i]);
    CHECK_CONTAINS(EXPLAIN_FP8(1.75f, "--json").out, "\"factor\": 0.001953125");

    output = EXPLAIN_FP8(INFINITY, "--steps");
    CHECK_CONTAINS(output.out,
                   "column 2: weight 1 * input nan = nan; the input is quantized from inf");
    CHECK_CONTAINS(output.out, "scale = NaN, since the largest is not finite");
}

TEST(explain, names_what_is_out_of_range) {
    const char *cases[][5] = {
        {"--token=1", "--stage=y", "--channel=0", NULL, "has 1 token"},
        {"--token=0", "--stage=y", "--channel=64", NULL,
         "--channel is 64, but stage y has 0 to 63"},
        {"--token=0", "--stage=y", NULL, NULL, "stage y needs --channel"},
        {"--token=0", "--stage=y", "--channel=0", "--slot=0", "stage y takes no --slot"},
        {"--token=0", "--stage=h", "--channel=0", NULL, "stage h needs --slot, from 0 to 1"},
        {"--token=0", "--stage=h", "--channel=0", "--slot=1", "the route is skipped"},
        {"--token=0", "--stage=logits", "--channel=0", NULL, "it has g, u, h, d, y"},
    };
    for (size_t i = 0; i < MOE4_COUNT_OF(cases); i++) {
        test_output output = EXPLAIN_BASE(1, cases[i][0], cases[i][1], cases[i][2], cases[i][3]);
        CHECK_EXIT(output, MOE4_EXIT_BAD_INPUT);
        CHECK_CONTAINS(output.err, cases[i][4]);
        CHECK_TEXT(output.out, "");
    }
}

/* Its one scale comes from all the tokens, so the token cannot run alone. */
TEST(explain, gives_the_y_of_a_kernel_that_follows_its_batch) {
    const char *model = test_project_path("tests/data/layouts/modelopt_fp8/checkpoint");
    const char *input = test_project_path("tests/data/layouts/modelopt_fp8/input.safetensors");
    const char *name = "vllm_triton_fp8_tensor@0.36+dynamic",
               *path = test_format("%s/y.safetensors", test_folder());
    CHECK_EXIT(RUN_MOE4("run", model, "--layer", "1", "--input", input, "--device", "cpu",
                        "--variant", name, "--output", path),
               0);
    const moe4_tensor *y = moe4_safetensors_at(test_open_tensors(path), 0);
    for (int token = 0; token < 2; token++) {
        test_output output =
            RUN_MOE4("explain", model, "--layer", "1", "--input", input, "--variant", name,
                     "--token", test_format("%d", token), "--channel", "3");
        CHECK_EXIT(output, 0);
        uint64_t bits = moe4_element_bits(y, (size_t)(token * y->shape[y->rank - 1] + 3));
        const char *line = strstr(output.out, "y = bf16(sum)");
        CHECK_CONTAINS(test_format("%.90s", line), moe4_format_bits(MOE4_BF16, bits).text);
        CHECK_CONTAINS(output.out, "largest_of_batch = ");
        CHECK_CONTAINS(output.out, "the kernel's loader quantized again");
    }
}
