/* The real tools' checkpoints, with one thing changed. */
#include "common/base/paths.h"
#include "tests/checkpoint/model.h"

#include <glob.h>
#include <math.h>

#define GEMMAS_GATE "'model.layers.1.experts.switch_glu.gate_proj'"

/* The tensor gets this dtype, and every byte of it becomes `fill`. */
static const struct {
    const char *name, *layout, *tensor;
    moe4_dtype dtype;
    uint8_t fill;
    const char *message;
} DAMAGED[] = {
    {"zero_divisor", "compressed_nvfp4", "1.up_proj.weight_global_scale", MOE4_F32, 0,
     "a divisor of 0"},
    {"whole_divisor", "compressed_nvfp4", "1.up_proj.weight_global_scale", MOE4_I32, 1,
     "dtype I32"},
    {"e8m0_nan", "gpt_oss", "down_proj_scales", MOE4_U8, 0xff, "not finite: NaN at [0, 0]"},
    {"e4m3_nan", "mlx_nvfp4", "up_proj.scales", MOE4_U8, 0x7f, "not finite"},
    {"affine_scale", "mlx_affine4", "down_proj.scales", MOE4_BF16, 0xff, "not finite"},
    {"affine_offset", "mlx_affine8_f16", "switch_mlp.up_proj.biases", MOE4_F16, 0x7c, "not finite"},
    {"two_dtypes", "mlx_affine4", "down_proj.biases", MOE4_F16, 0, "dtype F16, expected BF16"},
    {"bytes_for_affine", "mlx_affine4", "down_proj.scales", MOE4_U8, 0,
     "expected BF16, F16 or F32"},
    {"integer_scale", "compressed_int4", "1.up_proj.weight_scale", MOE4_BF16, 0xff, "not finite"},
    {"routers_scale", "compressed_integers", "gate.weight_scale", MOE4_BF16, 0xff, "not finite"},
    {"gptq_scale", "gptq", "1.down_proj.scales", MOE4_F16, 0x7c, "not finite"},
    {"unpacked_zeros", "awq", "1.w2.qzeros", MOE4_I8, 0, "dtype I8, expected I32"},
    {"long_order", "gptq", "1.up_proj.g_idx", MOE4_I64, 0, "dtype I64, expected I32"},
    {"mx_nan", "fp8_mxfp4", "1.w3.scale", MOE4_F8_E8M0, 0xff, "not finite"},
    {"nan_code", "fp8_block", "1.up_proj.weight", MOE4_F8_E4M3, 0x7f, "not finite: NaN at [0, 0]"},
    {"shared_nan_code", "fp8_block", "shared_experts.up_proj.weight", MOE4_F8_E4M3, 0xff, "NaN"},
    {"routers_nan_code", "compressed_fp8", "gate.weight", MOE4_F8_E4M3, 0xff, "NaN"},
    {"mlx_nan_code", "mlx_mxfp8", "up_proj.weight", MOE4_U32, 0xff, "NaN"},
    {"block_scale", "fp8_block", "1.up_proj.weight_scale_inv", MOE4_F32, 0xff, "not finite"},
    {"e8m0_block_scale", "fp8_stacked", "gate_up_proj_scale_inv", MOE4_U8, 0xff, "not finite"},
    {"e4m3_block_scale", "fp8_stacked", "down_proj_scale_inv", MOE4_F8_E4M3, 1, "expected F8_E8M0"},
    {"tensors_scale", "fp8_tensor", "1.w2.weight_scale_inv", MOE4_F32, 0xff, "not finite"},
    {"mxfp8_scale", "modelopt_mxfp8", "1.up_proj.weight_scale", MOE4_U8, 0xff, "not finite"},
    {"e5m2", "fp8_block", "1.up_proj.weight", MOE4_F8_E5M2, 0, "dtype F8_E5M2, expected F8_E4M3"},
    {"whole_bias", "gpt_oss", "gate_up_proj_bias", MOE4_I16, 0, "dtype I16"},
    {"whole_vector", "mlx_affine4", "per_expert_scale", MOE4_I16, 0, "dtype I16"},
};

static const char *damaged_name(int row) {
    return DAMAGED[row].name;
}

TEST_ROWS(layouts, refuses_tensor, MOE4_COUNT_OF(DAMAGED), damaged_name) {
    test_model *model = test_model_of_layout(DAMAGED[row].layout);
    moe4_tensor old = *test_model_tensor(model, DAMAGED[row].tensor);
    test_model_set(model, old.name, DAMAGED[row].dtype, old.rank, old.shape, DAMAGED[row].fill);
    moe4_layer_desc desc;
    CHECK_FAILS(test_model_load_block(model, &desc), MOE4_ERROR_FILE, DAMAGED[row].message);
    CHECK_CONTAINS(moe4_last_error(), old.name);
}

static const struct {
    const char *name, *layout, *members, *message;
} CONTRADICTED[] = {
    {"no_mlx_settings", "mlx_affine4", "'quantization': null, 'quantization_config': null",
     "no MLX `quantization`"},
    {"other_width", "mlx_affine4", "'quantization': {'bits': 4, " GEMMAS_GATE ": {'bits': 8}}",
     "expected [2, 64, 16]"},
    {"other_group", "mlx_affine4",
     "'quantization': {'bits': 4, " GEMMAS_GATE ": {'group_size': 128}}", "groups of 128"},
    {"override", "mlx_affine4",
     "'quantization': {'bits': 4, 'model.layers.1.router.proj': {'mode': 'mxfp6'}}",
     "router.proj: unsupported quantization: mode is 'mxfp6'"},
    {"fp8_alone", "modelopt_mixed", "'quantization_config': null", "unsupported quantization"},
    {"fewer_experts", "gpt_oss", "'num_local_experts': 1", "expected [1, 128, 2, 16]"},
};

static const char *contradicted_name(int row) {
    return CONTRADICTED[row].name;
}

TEST_ROWS(layouts, refuses_config, MOE4_COUNT_OF(CONTRADICTED), contradicted_name) {
    test_model *model = test_model_of_layout(CONTRADICTED[row].layout);
    test_model_configure(model, CONTRADICTED[row].members);
    moe4_layer_desc desc;
    CHECK(test_model_load_block(model, &desc) != MOE4_OK);
    CHECK_CONTAINS(moe4_last_error(), CONTRADICTED[row].message);
}

TEST(layouts, mlxs_settings_may_be_only_in_their_mirror_or_the_shapes) {
    static const char *const settings[] = {"null", "{'bits': 4, 'mode': 'nvfp4'}"};
    moe4_layer_desc desc;
    for (size_t i = 0; i < MOE4_COUNT_OF(settings); i++) {
        test_model *model = test_model_of_layout("mlx_overrides");
        test_model_configure(model, test_format("'quantization': %s", settings[i]));
        CHECK_OK(test_model_load_block(model, &desc));
        CHECK(desc.gate->format == MOE4_FORMAT_AFFINE3 && desc.gate->group_size == 32);
        CHECK(desc.up->format == MOE4_FORMAT_AFFINE5 && desc.up->group_size == 128);
        CHECK(desc.down->format == MOE4_FORMAT_BF16);
        CHECK(desc.router->logits->format == MOE4_FORMAT_AFFINE6);
    }
    for (int is_mx = 0; is_mx < 2; is_mx++) {
        test_model *model = test_model_of_layout(is_mx ? "mlx_mxfp4" : "mlx_nvfp4");
        test_model_configure(model, "'quantization': {'bits': 8}");
        CHECK_OK(test_model_load_block(model, &desc));
        CHECK_EQUAL(desc.up->format, is_mx ? MOE4_FORMAT_MXFP4 : MOE4_FORMAT_NVFP4);
    }
}

TEST(layouts, inspect_finds_nan_and_inf_in_every_tensor_of_floats) {
    static const char *const layouts[] = {
        "plain_f16",      "plain_f32",          "modelopt_mixed",        "fp8_block",
        "compressed_fp8", "../families/llama4", "../families/qwen3_next"};
    static const uint32_t values[MOE4_DTYPE_COUNT] = {
        [MOE4_BF16] = 0xff80, [MOE4_F16] = 0x7c00, [MOE4_F32] = 0x7f800001, [MOE4_F8_E4M3] = 0xff};
    for (size_t layout = 0; layout < MOE4_COUNT_OF(layouts); layout++) {
        test_model *model = test_model_of_layout(layouts[layout]);
        for (size_t i = 0; i < model->count; i++) {
            moe4_tensor old = model->tensors[i];
            size_t width = (size_t)moe4_dtypes[old.dtype].bits / 8;
            if (!values[old.dtype])
                continue;
            uint8_t *data = test_model_set(model, old.name, old.dtype, old.rank, old.shape, 0);
            memcpy(data, old.data, old.bytes);
            memcpy(data + old.bytes - width, &values[old.dtype], width);
        }
        test_model_write(model);
        test_output output = RUN_MOE4("inspect", model->folder, "--layer", "1", "--json");
        CHECK_EXIT(output, 1);
        for (size_t i = 0; i < model->count; i++)
            if (values[model->tensors[i].dtype])
                CHECK_CONTAINS(output.out, test_format("tensor '%s' ", model->tensors[i].name));
    }
}

TEST(layouts, a_stack_may_have_a_global_scale_for_each_part) {
    test_model *model = test_model_of_layout("modelopt_llama4");
    static const float scales[3][2] = {{1, 2}, {3, 4}, {5, 6}};
    const char *name = test_model_tensor(model, "gate_up_proj_weight_scale_2")->name;
    memcpy(test_model_set(model, name, MOE4_F32, 2, (int64_t[]){3, 2}, 0), scales, sizeof scales);
    moe4_layer_desc desc;
    CHECK_OK(test_model_load_block(model, &desc));
    CHECK(desc.gate->global_scales[1] == 3 && desc.up->global_scales[2] == 6);
    test_model_set(model, name, MOE4_F32, 2, (int64_t[]){3, 3}, 0);
    CHECK_FAILS(test_model_load_block(model, &desc), MOE4_ERROR_FILE, "has shape [3, 3]");
}

/* The fixture was calibrated to an amax of 4, whose divisor is 6 * 448 / 4. */
TEST(layouts, input_scales_are_factors_and_are_refused_only_where_used) {
    test_model *model = test_model_of_layout("compressed_nvfp4");
    const char *name = test_model_tensor(model, "2.down_proj.input_global_scale")->name;
    test_model_set(model, name, MOE4_I32, 0, NULL, 1);
    moe4_layer_desc desc;
    CHECK_OK(test_model_load_block(model, &desc));
    CHECK(desc.down->input_scales[1] == 1.0f / 672 && isnan(desc.down->input_scales[2]));
    moe4_layer *layer;
    CHECK_OK(moe4_layer_create(test_cpu(), &desc, &layer));
    moe4_layer_destroy(layer);
    desc.variant = "w4a4";
    CHECK(moe4_layer_create(test_cpu(), &desc, &layer) != MOE4_OK);
    CHECK_CONTAINS(moe4_last_error(), name);
}

TEST(layouts, gpt_oss_may_have_no_limit) {
    test_model *model = test_model_of_layout("gpt_oss");
    test_model_configure(model, "'swiglu_limit': 1e308");
    moe4_layer_desc desc;
    CHECK_OK(test_model_load_block(model, &desc));
    CHECK(desc.activation_limit > 1e38f && isfinite(desc.activation_limit));
}

TEST(layouts, an_input_scale_for_fp8_is_not_taken_for_nvfp4s) {
    moe4_layer_desc desc;
    CHECK_OK(test_model_load_block(test_model_of_layout("modelopt_w4a8"), &desc));
    CHECK(desc.up->format == MOE4_FORMAT_NVFP4 && !desc.up->input_scales);
}

TEST(layouts, are_healthy_and_refuse_a_scale_of_the_wrong_shape) {
    glob_t found;
    CHECK_EQUAL(glob(test_project_path("tests/data/layouts/[!p]*"), 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        test_model *model = test_model_of_layout(strrchr(found.gl_pathv[i], '/') + 1);
        test_model_write(model);
        CHECK_EXIT(RUN_MOE4("inspect", model->folder, "--layer", "1"), 0);
        moe4_tensor *scale = model->tensors;
        while (!moe4_matches(scale->name, "*weight_scale *scale_inv *scales *w1.scale"))
            scale++;
        int64_t shape[MOE4_MAX_RANK] = {1};
        memcpy(shape, scale->shape, (size_t)scale->rank * sizeof *shape);
        int rank = scale->rank ? scale->rank : 1;
        shape[rank - 1] += 4;
        test_model_set(model, scale->name, scale->dtype, rank, shape, 0x38);
        CHECK_FAILS(test_model_load_block(model, &(moe4_layer_desc){0}), MOE4_ERROR_FILE,
                    test_format("tensor '%s' has shape", scale->name));
    }
    globfree(&found);
}
