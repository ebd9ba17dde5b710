#include "cli/support/cli.h"
#include "tests/checkpoint/quantize/support.h"

#include <unistd.h>

static test_model *model_of_layers(const int *layers, size_t count) {
    test_model *model = test_model_empty();
    for (size_t i = 0; i < count; i++)
        test_model_add_experts(model, test_format("model.layers.%d.mlp.experts.", layers[i]));
    return model;
}

TEST(inspect, shows_family_layers_formats_and_sizes) {
    test_model *model = model_of_layers((int[]){1, 2, 3, 7}, 4);
    for (size_t i = model->count; i-- > 0;)
        if (strstr(model->tensors[i].name, "input_scale"))
            test_model_remove(model, model->tensors[i].name);
    test_model_set_scalar(model, "model.layers.2.mlp.experts.0.up_proj.input_scale", 1);
    test_model_write(model);
    test_output output = RUN_MOE4("inspect", model->folder);
    CHECK_EXIT(output, 1);
    CHECK_CONTAINS(output.out, "Family:  Qwen3-MoE (model_type qwen3_moe)\nExperts: 2");
    CHECK_CONTAINS(output.out, "in layers 1-3, 7\nSizes:   hidden 64, intermediate 64");
    CHECK_CONTAINS(output.out, "\nLayers 1, 3, 7: 13.8 kB a layer\n  gate            2 x [64, 64]  "
                               "        4.6 kB  nvfp4 in groups of 16, modelopt, weight-only\n");
    CHECK_CONTAINS(output.out, "some with input scales");
    CHECK_CONTAINS(output.out, "Uncalibrated projections: 5, in layer 2; experts 0-1\n");
    CHECK_CONTAINS(output.out, "[expert 1, up]\n  and 2 more, which --json lists\n");
    CHECK_CONTAINS(output.out, "FAILED: 5 findings (4 layers checked).\n");
    output = RUN_MOE4("inspect", model->folder, "--layer", "7");
    CHECK_EXIT(output, 0);
    CHECK_CONTAINS(output.out, "OK: no finding (1 layer checked).\n");
}

/* The folder has layer 3 alone. */
static const struct {
    const char *name, *members, *lacking;
} STACKS[] = {
    {"every_layer", "'num_hidden_layers': 6", "layers 0-2, 4-5"},
    {"dense_list", "'num_hidden_layers': 6, 'mlp_only_layers': [0, 1, 4]", "layers 2, 5"},
    {"sparse_step", "'num_hidden_layers': 6, 'decoder_sparse_step': 2", "layers 1, 5"},
    {"interleaved", "'num_hidden_layers': 8, 'interleave_moe_layer_step': 4", "layer 7"},
    {"moe_list", "'num_hidden_layers': 6, 'moe_layers': [0, 3]", "layer 0"},
    {"default_leading", "'num_hidden_layers': 5, 'model_type': 'deepseek_v3'", "layer 4"},
    {"leading", "'num_hidden_layers': 4, 'model_type': 'glm4_moe', 'first_k_dense_replace': 2",
     "layer 2"},
    {"frequency", "'num_hidden_layers': 7, 'first_k_dense_replace': 1, 'moe_layer_freq': 3",
     "layer 6"},
    {"flags", "'num_hidden_layers': 4, 'moe_layer_freq': [0, 1, 0, 1]", "layer 1"},
    {"kinds",
     "'text_config': {'num_hidden_layers': 4, 'mlp_layer_types': ['dense', 'dense', 'sparse']}",
     "layer 2"},
    {"pattern", "'model_type': 'nemotron_h', 'hybrid_override_pattern': 'ME*E-E'", "layers 1, 5"},
    {"block_types",
     "'model_type': 'nemotron_h', 'layers_block_type': ['moe', 'mlp', 'mamba', 'moe']", "layer 0"},
    {"whole", "'num_hidden_layers': 4, 'first_k_dense_replace': 3", NULL},
};

static const char *stack_name(int row) {
    return STACKS[row].name;
}

TEST_ROWS(inspect, finds_the_configs_layers_that_are_missing, MOE4_COUNT_OF(STACKS), stack_name) {
    test_model *model = test_model_empty();
    bool nemotron = strstr(STACKS[row].members, "nemotron");
    test_model_add_experts(model, nemotron ? "model.layers.3.mixer.experts." : QWEN_EXPERTS);
    for (size_t i = model->count; nemotron && i-- > 0;)
        if (strstr(model->tensors[i].name, "gate_proj"))
            test_model_remove(model, model->tensors[i].name);
    test_model_configure(model, STACKS[row].members);
    test_model_write(model);
    CHECK_EXIT(RUN_MOE4("inspect", model->folder, "--layer", "3"), 0);
    test_output output = RUN_MOE4("inspect", model->folder);
    CHECK_EXIT(output, STACKS[row].lacking ? 1 : 0);
    if (!STACKS[row].lacking)
        return;
    CHECK_CONTAINS(output.out, test_format(", in %s\n", STACKS[row].lacking));
    CHECK_CONTAINS(output.out, "has no experts, though config.json calls for them");
}

TEST(inspect, stays_short_with_thousands_of_findings) {
    test_model *model = test_model_base();
    test_model_configure(model, "'num_experts': 1000");
    test_model_write(model);
    test_output output = RUN_MOE4("inspect", model->folder);
    CHECK_EXIT(output, 1);
    CHECK_CONTAINS(output.out, "Missing tensors: 8982, in layer 3; experts 2-999\n");
    int lines = 0;
    for (const char *at = output.out; *at; at++)
        lines += *at == '\n';
    CHECK(lines < 30);
    output = RUN_MOE4("inspect", model->folder, "--json");
    CHECK_EXIT(output, 1);
    CHECK_EQUAL(json_array_size(json_object_get(test_parse_json(output.out), "findings")),
                998 * 3 * 4);
}

TEST(inspect, gives_json_and_keeps_names_text) {
    test_model *model = test_model_base();
    test_model_set_scalar(model, QWEN_EXPERTS "1.up_proj.weight_scale_2", 0);
    test_model_set_scalar(model, QWEN_EXPERTS "\033[2J", 0);
    test_model_write(model);
    CHECK_CONTAINS(RUN_MOE4("inspect", model->folder).out, "experts.\\x1b[2J");
    test_output output = RUN_MOE4("inspect", model->folder, "--json");
    CHECK_EXIT(output, 1);
    const char *family, *format, *kind, *role;
    int version, ok, tensors, bytes, expert;
    CHECK(json_unpack(test_parse_json(output.out),
                      "{si sb ss si s[{si s[{ss}]}] s[{ss si ss}{sn}]}", "version", &version, "ok",
                      &ok, "family", &family, "tensors", &tensors, "layers", "bytes", &bytes,
                      "matrices", "format", &format, "findings", "kind", &kind, "expert", &expert,
                      "role", &role, "expert") == 0);
    CHECK_TEXT(test_format("%d %d %s %d %d %s %s %d %s", version, ok, family, tensors, bytes,
                           format, kind, expert, role),
               "1 0 Qwen3-MoE 25 13872 nvfp4 zero_scale 1 up");
}

TEST(inspect, exits_2_on_what_cannot_be_read) {
    test_model *model = test_model_base();
    test_model_set_scalar(model, "model.norm.weight", 1);
    test_model_write_sharded(model, model->count - 1);
    CHECK(unlink(test_model_path(model, "b.safetensors")) == 0);
    CHECK_EXIT(RUN_MOE4("inspect", model->folder, "--layer", "3"), 0);
    const char *const cases[][3] = {{model->folder, "all", "missing shard"},
                                    {model->folder, "4", "layer 4 has no experts"},
                                    {model->folder, "some", "--layer"},
                                    {test_folder(), "all", "config.json"}};
    for (size_t i = 0; i < MOE4_COUNT_OF(cases); i++) {
        test_output output = RUN_MOE4("inspect", cases[i][0], "--layer", cases[i][1]);
        CHECK_EXIT(output, 2);
        CHECK_CONTAINS(output.err, cases[i][2]);
        CHECK_TEXT(output.out, "");
    }
}

TEST(inspect, sizes_are_in_powers_of_1000) {
    CHECK_TEXT(test_format("%s", moe4_format_bytes(999).text), "999 B");
    CHECK_TEXT(test_format("%s", moe4_format_bytes(999999).text), "1.0 MB");
    CHECK_TEXT(test_format("%s", moe4_format_bytes(SIZE_MAX).text), "18.4 EB");
}

TEST(inspect, describes_a_model_that_cannot_be_run) {
    test_model *model = model_of_layers((int[]){1, 2}, 2);
    test_model_configure(model, "'model_type': 'novel', 'moe_zeal': 1.5, 'rope_theta': 1");
    test_model_write(model);
    test_output output = RUN_MOE4("inspect", model->folder);
    CHECK_EXIT(output, 2);
    CHECK_CONTAINS(output.out, "  moe_zeal                         1.5\n");
    CHECK_CONTAINS(output.out, "4 x model.layers.*.mlp.experts.*.up_proj.weight  U8 [64, 32]\n");
    CHECK(!strstr(output.out, "rope_theta"));
    CHECK_CONTAINS(output.err, "unsupported model_type 'novel'");
    output = RUN_MOE4("inspect", model->folder, "--json");
    CHECK_EXIT(output, 2);
    CHECK_CONTAINS(output.out, "unsupported model_type 'novel'");
    CHECK_CONTAINS(output.out, "\"block_tensors\"");
}

TEST(inspect, needs_only_the_shards_of_its_layer) {
    test_model *model = model_of_layers((int[]){1, 2}, 2);
    test_model_write_sharded(model, model->count / 2);
    CHECK_EQUAL(unlink(test_model_path(model, "a.safetensors")), 0);
    test_output output = RUN_MOE4("inspect", model->folder, "--layer", "2");
    CHECK_EXIT(output, 0);
    CHECK_CONTAINS(output.out, "run needs    x, ids, weights\n");
    output = RUN_MOE4("inspect", model->folder, "--layer", "1");
    CHECK_EXIT(output, 2);
    CHECK_CONTAINS(output.err, "missing shard");
    CHECK_CONTAINS(output.err, "a.safetensors");
}
