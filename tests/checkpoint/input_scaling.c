/* How a config says that activations are scaled, and which variants then run the layer. */
#include "common/tables/variants.h"
#include "tests/checkpoint/model.h"
#include "tests/golden/support.h"

#define FP8(members) "'quantization_config': {'quant_method': 'fp8', " members "}"
#define MODELOPT(members) "'quantization_config': {'quant_method': 'modelopt', " members "}"
#define COMPRESSED(groups)                                                                         \
    "'quantization_config': {'quant_method': 'compressed-tensors', 'format': 'mixed-precision', "  \
    "'config_groups': {" groups "}}"
#define GROUP(name, weights, inputs)                                                               \
    "'" name "': {'weights': {'type': 'float', " weights "}, "                                     \
    "'input_activations': {'type': 'float', 'num_bits': 8, " inputs "}}"
#define BY_TENSOR "'num_bits': 8, 'strategy': 'tensor'"
#define BY_ROW "'num_bits': 8, 'strategy': 'channel'"
#define BY_BLOCK "'num_bits': 8, 'strategy': 'block', 'block_structure': [128, 128]"
#define MXFP4 "'num_bits': 4, 'group_size': 32"
#define STATIC "'dynamic': false, 'strategy': 'tensor'"
#define TOKEN "'dynamic': true, 'strategy': 'token'"

/* A fixture's tensors, with its own config or another. */
static const struct {
    const char *name, *layout, *config, *scaling, *variants;
} DECLARED[] = {
    {"ct_block", "compressed_fp8_block", NULL, "group", "w4a16, w8a8"},
    {"ct_dynamic", "compressed_fp8_dynamic", NULL, "token", "w4a16, w8a8"},
    {"ct_static", "compressed_fp8_static", NULL, "static", "w4a16, w8a8"},
    {"ct_weights_alone", "compressed_fp8", NULL, "group", "w4a16"},
    {"ct_mxfp4_fp8", "compressed_mxfp4_fp8", NULL, "group", "w4a16, w4a8"},
    {"ct_mxfp4", "compressed_mxfp4", NULL, "group", "w4a16, w4a8"},
    {"ct_mxfp8_inputs", "compressed_mxfp4",
     COMPRESSED(GROUP("a", MXFP4, "'dynamic': true, 'group_size': 32")), "power_of_two",
     "w4a16, w4a8"},
    {"ct_e8m0_scales", "compressed_fp8_block",
     COMPRESSED(GROUP("a", BY_BLOCK, "'group_size': 128, 'scale_dtype': 'torch.uint8'")),
     "power_of_two", "w4a16, w8a8"},
    {"ct_dynamic_tensor", "compressed_fp8_static",
     COMPRESSED(GROUP("a", BY_TENSOR, "'dynamic': true, 'strategy': 'tensor'")), "token",
     "w4a16, w8a8"},
    {"ct_other_weights", "compressed_fp8_dynamic",
     COMPRESSED(GROUP("a", BY_BLOCK, "'group_size': 128") ", " GROUP("b", BY_ROW, TOKEN)), "token",
     "w4a16, w8a8"},
    {"ct_attention", "compressed_fp8_static",
     COMPRESSED(GROUP("self_attn", BY_TENSOR, STATIC) ", " GROUP("b", BY_TENSOR, TOKEN)), "token",
     "w4a16, w8a8"},
    {"ct_both_with_scales", "compressed_fp8_static",
     COMPRESSED(GROUP("a", BY_TENSOR, TOKEN) ", " GROUP("b", BY_TENSOR, STATIC)), "static",
     "w4a16, w8a8"},
    {"ct_both_without", "compressed_fp8_dynamic",
     COMPRESSED(GROUP("a", BY_ROW, STATIC) ", " GROUP("b", BY_ROW, TOKEN)), "token", "w4a16, w8a8"},
    {"fp8_block", "compressed_fp8_block", FP8("'weight_block_size': [128, 128]"), "group",
     "w4a16, w8a8"},
    {"fp8_ue8m0", "compressed_fp8_block",
     FP8("'weight_block_size': [128, 128], 'scale_fmt': 'ue8m0'"), "power_of_two", "w4a16, w8a8"},
    {"fp8_narrow_blocks", "fp8_stacked", NULL, "power_of_two", "w4a16"},
    {"fp8_tensor", "fp8_tensor", NULL, "token", "w4a16, w8a8"},
    {"fp8_static", "compressed_fp8_static", FP8("'activation_scheme': 'static'"), "static",
     "w4a16, w8a8"},
    {"fp8_static_without", "fp8_tensor", FP8("'activation_scheme': 'static'"), "static", "w4a16"},
    {"fp8_fp4_experts", "fp8_mxfp4", NULL, "power_of_two", "w4a16, w4a8"},
    {"modelopt_fp8", "modelopt_fp8", NULL, "static", "w4a16, w8a8"},
    {"modelopt_rows", "modelopt_fp8_rows", NULL, "token", "w4a16, w8a8"},
    {"modelopt_mxfp4", "modelopt_mxfp4", NULL, "static", "w4a16, w4a8"},
    {"algorithm_fp8", "modelopt_fp8", MODELOPT("'quantization': {'quant_algo': 'FP8'}"), "static",
     "w4a16, w8a8"},
    {"algorithm_nvfp4", "modelopt_fp8", MODELOPT("'quant_algo': 'NVFP4', 'group_size': 16"),
     "group", "w4a16, w8a8"},
    {"algorithm_rows", "modelopt_fp8_rows", MODELOPT("'quant_algo': 'FP8_PER_CHANNEL_PER_TOKEN'"),
     "token", "w4a16, w8a8"},
    {"algorithm_blocks", "compressed_fp8_block", MODELOPT("'quant_algo': 'FP8_PB_WO'"), "group",
     "w4a16, w8a8"},
    {"algorithm_mxfp4", "modelopt_mxfp4", MODELOPT("'quant_algo': 'W4A8_MXFP4_FP8'"), "static",
     "w4a16, w4a8"},
    {"gpt_oss", "gpt_oss", NULL, "group", "w4a16, w4a8"},
    {"mlx", "mlx_mxfp4", NULL, "group", "w4a16, w4a8"}};

static const char *declared_name(int row) {
    return DECLARED[row].name;
}

TEST_ROWS(input_scaling, is_the_configs, MOE4_COUNT_OF(DECLARED), declared_name) {
    test_model *model = test_model_of_layout(DECLARED[row].layout);
    if (DECLARED[row].config)
        test_model_configure(model, DECLARED[row].config);
    moe4_layer_desc desc;
    CHECK_OK(test_model_load_block(model, &desc));
    const moe4_bank *banks[] = {desc.gate, desc.up, desc.down};
    for (size_t i = 0; i < MOE4_COUNT_OF(banks); i++)
        CHECK_TEXT(moe4_input_scaling_names[banks[i]->input_scaling], DECLARED[row].scaling);
    const char *text = RUN_MOE4("inspect", model->folder, "--layer", "1").out;
    CHECK_CONTAINS(text, test_format(", input scaling %s\n", DECLARED[row].scaling));
    CHECK_CONTAINS(text, test_format("  variants     %s\n", DECLARED[row].variants));
}

static moe4_status build(moe4_layer_desc desc, const char *variant) {
    moe4_layer *layer = NULL;
    desc.variant = variant;
    moe4_status status = moe4_layer_create(test_cpu(), &desc, &layer);
    moe4_layer_destroy(layer);
    return status;
}

TEST(input_scaling, a_static_scale_that_is_missing_or_zero_is_refused_by_name_where_it_is_used) {
    test_model *models[] = {test_model_of_layout("fp8_tensor"),
                            test_model_of_layout("compressed_fp8_static")};
    test_model_configure(models[0], FP8("'activation_scheme': 'static'"));
    moe4_tensor *scale = test_model_tensor(models[1], "1.down_proj.input_scale");
    scale->data = test_alloc(scale->bytes);
    const char *names[] = {"experts.0.w1.input_scale", scale->name};
    for (size_t i = 0; i < MOE4_COUNT_OF(models); i++) {
        moe4_layer_desc desc;
        CHECK_OK(test_model_load_block(models[i], &desc));
        CHECK_OK(build(desc, "w4a16"));
        CHECK_FAILS(build(desc, "w8a8"), MOE4_ERROR_ARGUMENT, names[i]);
    }
}

TEST(input_scaling, any_experts_scale_tells_that_it_is_static) {
    test_model *model = test_model_of_layout("compressed_fp8_static");
    test_model_configure(
        model, COMPRESSED(GROUP("a", BY_TENSOR, TOKEN) ", " GROUP("b", BY_TENSOR, STATIC)));
    test_model_remove(model, test_model_tensor(model, "0.down_proj.input_scale")->name);
    moe4_layer_desc desc;
    CHECK_OK(test_model_load_block(model, &desc));
    CHECK_FAILS(build(desc, "w8a8"), MOE4_ERROR_ARGUMENT, "experts.0.down_proj.input_scale");
}

static const char *variants_in_json(const test_model *model) {
    const char *scaling;
    json_t *variants;
    test_model_write(model);
    CHECK(json_unpack(
              test_parse_json(RUN_MOE4("inspect", model->folder, "--layer", "1", "--json").out),
              "{s[{s[{ss}] so}]}", "layers", "matrices", "input_scaling", &scaling, "variants",
              &variants) == 0);
    const char *text = scaling;
    for (size_t i = 0; i < json_array_size(variants); i++)
        text = test_format("%s %s", text, json_string_value(json_array_get(variants, i)));
    return text;
}

TEST(input_scaling, inspect_lists_only_the_variants_that_take_the_values) {
    test_model *model = test_model_of_layout("compressed_mxfp4_fp8");
    CHECK_TEXT(variants_in_json(model), "group w4a16 w4a8");
    moe4_tensor *tensor = test_model_tensor(model, "1.up_proj.weight_scale");
    uint8_t *scales = memcpy(test_alloc(tensor->bytes), tensor->data, tensor->bytes);
    tensor->data = scales;
    scales[0] -= 30;
    CHECK_TEXT(variants_in_json(model), "group w4a16");
    scales[0] = 0xff;
    CHECK_TEXT(variants_in_json(model), "group");
}
