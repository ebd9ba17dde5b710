#include "tests/checkpoint/model.h"

#define QUANTIZED(members) "'quantization_config': {" members "}"

static const struct {
    const char *name, *members;
    moe4_status status;
    const char *message;
} REFUSED[] = {
    {"no_family", "'model_type': null", MOE4_ERROR_FILE, "config.json: model_type is missing"},
    {"family", "'model_type': 'phimoe', 'hidden_act': 'silu'", MOE4_ERROR_UNSUPPORTED,
     "unsupported model_type 'phimoe'. If its MoE block is that of a type in docs/models.md, name "
     "that type with --like (`like` in C and Python)"},
    {"family_is_no_text", "'model_type': ['qwen3_moe']", MOE4_ERROR_UNSUPPORTED, "--like"},
    {"inner_family", "'text_config': {'model_type': 'novel'}", MOE4_ERROR_UNSUPPORTED,
     "model_type is 'qwen3_moe', but 'novel' in text_config"},
    {"two_families", "'text_config': {'model_type': 'olmoe'}", MOE4_ERROR_UNSUPPORTED,
     "model_type is 'qwen3_moe', but 'olmoe' in text_config"},
    {"architecture", "'architectures': ['MiniMaxM2ForCausalLM']", MOE4_ERROR_UNSUPPORTED,
     "architectures has 'MiniMaxM2ForCausalLM', which is no model of model_type 'qwen3_moe'. If"},
    {"activation", "'hidden_act': 'mish'", MOE4_ERROR_UNSUPPORTED, "activation 'mish'"},
    {"soft_caps", "'hidden_act': 'situ'", MOE4_ERROR_UNSUPPORTED, "activation 'situ'"},
    {"limit_of_gelu", "'model_type': 'hy_v4', 'hidden_act': 'gelu'", MOE4_ERROR_UNSUPPORTED,
     "swiglu_limit is 10, but moe4 has limits only for silu"},
    {"short_list", "'model_type': 'step3p5', 'swiglu_limits': [0, 0, 7]", MOE4_ERROR_FILE,
     "swiglu_limits has no entry for layer 3"},
    {"average", "'model_type': 'cohere2_moe', 'intermediate_size': 64, 'num_shared_experts': 1",
     MOE4_ERROR_UNSUPPORTED, "shared_expert_combination_strategy is average by default"},
    {"activation_type", "'hidden_act': 1", MOE4_ERROR_UNSUPPORTED, "in hidden_act"},
    {"dense", "'num_experts': null", MOE4_ERROR_FILE, "num_experts is missing"},
    {"no_experts", "'num_experts': 0", MOE4_ERROR_FILE, "so the model has no experts"},
    {"many_experts", "'num_experts': 4097", MOE4_ERROR_UNSUPPORTED, "past the limit of 4096"},
    {"wide", "'hidden_size': 1e300", MOE4_ERROR_UNSUPPORTED, "past the limit of 65536"},
    {"fraction", "'hidden_size': 64.5", MOE4_ERROR_FILE, "hidden_size is not a positive"},
    {"text", "'hidden_size': '64'", MOE4_ERROR_FILE, "hidden_size is not a positive"},
    {"odd", "'moe_intermediate_size': 72", MOE4_ERROR_UNSUPPORTED, "72, not a multiple of 16"},
    {"quantizer", QUANTIZED("'quant_method': 'hqq'"), MOE4_ERROR_UNSUPPORTED,
     "config.json: unsupported quantization: quant_method is 'hqq', and moe4 reads modelopt, "},
    {"awq", QUANTIZED("'quant_algo': 'NVFP4_AWQ'"), MOE4_ERROR_UNSUPPORTED, "'NVFP4_AWQ'"},
    {"group", QUANTIZED("'group_size': 32"), MOE4_ERROR_UNSUPPORTED, "group_size is 32"},
    {"group_text", QUANTIZED("'group_size': '16'"), MOE4_ERROR_FILE, "group_size is not a number"},
    {"mlx", "'quantization': {'bits': 7}", MOE4_ERROR_UNSUPPORTED, "bits is 7"},
    {"mlx_group", "'quantization': {'bits': 4, 'group_size': 16}", MOE4_ERROR_UNSUPPORTED,
     "group_size is 16"},
    {"mlx_text", "'quantization': {'bits': '4'}", MOE4_ERROR_FILE, "bits is not a number"},
    {"int8", QUANTIZED("'quant_method': 'compressed-tensors', 'format': 'int-quantized'"),
     MOE4_ERROR_UNSUPPORTED, "'int-quantized'"},
    {"rotations", QUANTIZED("'quant_method': 'compressed-tensors', 'transform_config': {'a': 1}"),
     MOE4_ERROR_UNSUPPORTED, "transform_config"},
    {"alpha", "'model_type': 'gpt_oss', 'intermediate_size': 64, 'swiglu_alpha': -1",
     MOE4_ERROR_FILE, "swiglu_alpha is not a positive number"},
    {"latent", "'model_type': 'nemotron_h', 'moe_latent_size': 8", MOE4_ERROR_UNSUPPORTED,
     "moe_latent_size is 8"},
};

static const char *refused_name(int row) {
    return REFUSED[row].name;
}

TEST_ROWS(config, refuses, MOE4_COUNT_OF(REFUSED), refused_name) {
    test_model *model = test_model_base();
    test_model_configure(model, REFUSED[row].members);
    test_model_write(model);
    CHECK_FAILS(test_model_load(model, NULL), REFUSED[row].status, REFUSED[row].message);
}

static const struct {
    const char *name, *members;
    moe4_activation activation;
} ACCEPTED[] = {
    {"default", "", MOE4_ACTIVATION_SILU},
    {"gelu", "'hidden_act': 'gelu_pytorch_tanh'", MOE4_ACTIVATION_GELU_TANH},
    {"exact_gelu", "'hidden_act': 'gelu'", MOE4_ACTIVATION_GELU},
    {"own_layer", "'per_layer_config': {'03': {'hidden_act': 'relu2'}}", MOE4_ACTIVATION_RELU2},
    {"other_layer", "'per_layer_config': {'2': {'hidden_act': 'relu2'}}", MOE4_ACTIVATION_SILU},
    {"own_width",
     "'moe_intermediate_size': 16, 'block_configs': [{}, {}, {}, {'moe_intermediate_size': 64}]",
     MOE4_ACTIVATION_SILU},
    {"listed_experts", "'num_experts': [8, 8, 8, 2]", MOE4_ACTIVATION_SILU},
    {"own_limit", "'model_type': 'step3p5', 'swiglu_limits': [0, 0, 0, 7]",
     MOE4_ACTIVATION_SILU_THEN_CLAMP},
    {"other_limit", "'model_type': 'step3p5', 'swiglu_limits': [7, 7, 7, 0]", MOE4_ACTIVATION_SILU},
    {"thinker",
     "'model_type': 'qwen3_omni_moe', 'thinker_config': {'text_config': {'hidden_act': 'relu2'}}",
     MOE4_ACTIVATION_RELU2},
    {"alias", "'num_experts': null, 'num_local_experts': 2.0", MOE4_ACTIVATION_SILU},
    {"nested_first", "'hidden_size': 16, 'text_config': {'hidden_size': 64}", MOE4_ACTIVATION_SILU},
    {"nested_family", "'model_type': 'wrapper', 'text_config': {'model_type': 'qwen3_moe'}",
     MOE4_ACTIVATION_SILU},
    {"outer_activation", "'hidden_act': 'gelu', 'text_config': {'hidden_act': 'relu2'}",
     MOE4_ACTIVATION_RELU2},
    {"leftover_activation", "'hidden_act': 'silu', 'hidden_activation': 'gelu'",
     MOE4_ACTIVATION_SILU},
    {"architecture", "'architectures': ['FSDPQwen3MoeForCausalLM']", MOE4_ACTIVATION_SILU},
    {"further_tokens", "'num_hidden_layers': 3, 'moe_layers': [1]", MOE4_ACTIVATION_SILU},
    {"weight_only",
     QUANTIZED("'quant_method': 'modelopt', 'quant_algo': 'W4A16_NVFP4', 'group_size': 16"),
     MOE4_ACTIVATION_SILU},
};

static const char *accepted_name(int row) {
    return ACCEPTED[row].name;
}

TEST_ROWS(config, accepts, MOE4_COUNT_OF(ACCEPTED), accepted_name) {
    test_model *model = test_model_base();
    test_model_configure(model, ACCEPTED[row].members);
    test_model_write(model);
    moe4_layer_desc desc;
    CHECK_OK(test_model_load(model, &desc));
    CHECK_EQUAL(desc.activation, ACCEPTED[row].activation);
    CHECK_EQUAL(desc.up->experts, TEST_MODEL_EXPERTS);
    CHECK_EQUAL(desc.up->columns, TEST_MODEL_WIDTH);
}

TEST(config, like_names_the_family) {
    static const char *const types[][2] = {{"'novel'", "novel"}, {"null", ""}};
    for (size_t i = 0; i < MOE4_COUNT_OF(types); i++) {
        test_model *model = test_model_base();
        test_model_configure(model, test_format("'model_type': %s", types[i][0]));
        test_model_write(model);
        moe4_checkpoint *checkpoint;
        CHECK_FAILS(moe4_checkpoint_open_like(model->folder, "novel", &checkpoint),
                    MOE4_ERROR_ARGUMENT, "like is 'novel'; moe4 knows gemma4");
        model->like = "glm4_moe";
        moe4_layer_desc desc;
        CHECK_OK(test_model_load(model, &desc));
        CHECK(desc.gate->global_scales[1] == 0.5f && desc.activation == MOE4_ACTIVATION_SILU);
        CHECK_EXIT(RUN_MOE4("inspect", model->folder), 2);
        test_output output = RUN_MOE4("inspect", model->folder, "--like", model->like);
        CHECK_EXIT(output, 0);
        CHECK_CONTAINS(output.out, test_format("GLM-4.5 (model_type %s)", types[i][1]));
    }
}

TEST(config, a_nul_neither_stops_it_nor_ends_a_string) {
    static const char text[] = "{'a\\u0000': 'b\\u0000', 'hidden_size': 64, 'num_experts': 2, "
                               "'moe_intermediate_size': 64, 'model_type': 'qwen3_moe";
    test_model *model = test_model_base();
    test_model_write(model);
    test_model_write_text(model, "config.json", test_format("%s'}", text));
    CHECK_OK(test_model_load(model, NULL));
    test_model_write_text(model, "config.json", test_format("%s\\u0000\\\\u0000'}", text));
    CHECK_FAILS(test_model_load(model, NULL), MOE4_ERROR_UNSUPPORTED, "moe\xe2\x90\x80\\u0000'");
}

TEST(config, modelopts_own_file_counts_too) {
    test_model *model = test_model_base();
    test_model_write(model);
    test_model_write_text(model, "hf_quant_config.json",
                          "{'quantization': {'quant_algo': 'NVFP4', 'group_size': 16}}");
    CHECK_OK(test_model_load(model, NULL));
    test_model_write_text(model, "hf_quant_config.json",
                          "{'quantization': {'quant_algo': 'Q8_0'}}");
    CHECK_FAILS(test_model_load(model, NULL), MOE4_ERROR_UNSUPPORTED,
                "hf_quant_config.json: unsupported quantization: quant_algo is 'Q8_0'");
    test_model_write_text(model, "hf_quant_config.json", "{'weight_scale_encoding': 'csf'}");
    CHECK_FAILS(test_model_load(model, NULL), MOE4_ERROR_UNSUPPORTED, "weight_scale_encoding");
}
