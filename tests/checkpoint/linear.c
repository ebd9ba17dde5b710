/* Linear layers whose sizes only their tensors tell. An expert's matrix stands in for one. */
#include "common/numeric/bf16.h"
#include "tests/checkpoint/model.h"

#define EXPERT "model.layers.1.mlp.experts.0."

static const char *const LAYOUTS[][2] = {{"gptq", "qweight"},
                                         {"gptq_v2", "scales"},
                                         {"compressed_integers", "weight_shape"},
                                         {"compressed_nvfp4", "input_global_scale"},
                                         {"compressed_fp8", "weight"},
                                         {"modelopt_int4", "weight_scale_2"},
                                         {"modelopt_mxfp4", "weight"},
                                         {"modelopt_fp8_blocks", "weight_scale"}};

static const char *layout_name(int row) {
    return LAYOUTS[row][0];
}

TEST_ROWS(linear, is_the_tools, MOE4_COUNT_OF(LAYOUTS), layout_name) {
    const char *folder = test_project_path(test_format("tests/data/layouts/%s", LAYOUTS[row][0]));
    moe4_checkpoint *checkpoint = test_open_checkpoint(test_format("%s/checkpoint", folder));
    const moe4_tensor *theirs = moe4_safetensors_find(
        test_open_tensors(test_format("%s/expected.safetensors", folder)), "up");
    const char *name = test_format(EXPERT "up_proj.%s", LAYOUTS[row][1]);
    int64_t shape[2];
    CHECK_OK(moe4_checkpoint_dequantize(checkpoint, name, shape, NULL));
    CHECK_BYTES(shape, theirs->shape + 1, sizeof shape);
    uint16_t *ours = test_alloc((size_t)(shape[0] * shape[1]) * sizeof *ours);
    CHECK_OK(moe4_checkpoint_dequantize(checkpoint, name, shape, ours));
    for (int64_t at = 0; at < shape[0] * shape[1]; at++)
        CHECK_EQUAL(ours[at], moe4_f32_to_bf16(((const float *)theirs->data)[at]));
}

TEST(linear, other_tensors_have_no_shape) {
    moe4_checkpoint *checkpoint =
        test_open_checkpoint(test_project_path("tests/data/layouts/gptq/checkpoint"));
    const char *names[] = {"", "model.layers.1.mlp.gate.weight", EXPERT "up_proj.bias",
                           test_format("%0300d.qweight", 0)};
    for (size_t i = 0; i < MOE4_COUNT_OF(names); i++) {
        int64_t shape[2] = {1, 1};
        CHECK_OK(moe4_checkpoint_dequantize(checkpoint, names[i], shape, NULL));
        CHECK(shape[0] == 0 && shape[1] == 0);
    }
    CHECK_FAILS(moe4_checkpoint_dequantize(checkpoint, "", NULL, NULL), MOE4_ERROR_ARGUMENT,
                "shape");
}

TEST(linear, refuses_what_gives_no_size_or_no_weights) {
    static const struct {
        const char *layout, *tensor;
        int rank;
        const char *message;
    } cases[] = {{"gptq", EXPERT "up_proj.qzeros", 0, "qzeros' does not give a matrix's size"},
                 {"compressed_int4", EXPERT "up_proj.weight_shape", 1, "shape' does not give"},
                 {"modelopt_w4a8", EXPERT "up_proj.weight_scale_2", 0, "the global scale 0"}};
    for (size_t i = 0; i < MOE4_COUNT_OF(cases); i++) {
        test_model *model = test_model_of_layout(cases[i].layout);
        test_model_set(model, cases[i].tensor, MOE4_F32, cases[i].rank, (int64_t[]){2}, 0);
        test_model_write(model);
        CHECK_FAILS(moe4_checkpoint_dequantize(test_open_checkpoint(model->folder), cases[i].tensor,
                                               (int64_t[2]){0}, test_alloc(4096)),
                    MOE4_ERROR_FILE, cases[i].message);
    }
}

TEST(linear, refuses_a_setting_that_is_harmless_to_the_block) {
    test_model *model = test_model_base();
    test_model_configure(model, "'quantization_config': {'quantized_layers': {'self_attn': "
                                "{'weight_scale_encoding': 'csf'}}}");
    test_model_write(model);
    CHECK_OK(test_model_load(model, NULL));
    CHECK_FAILS(moe4_checkpoint_dequantize(test_open_checkpoint(model->folder),
                                           QWEN_EXPERTS "0.up_proj.weight", (int64_t[2]){0}, NULL),
                MOE4_ERROR_UNSUPPORTED, "the config's weight_scale_encoding");
}
