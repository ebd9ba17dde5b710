#include "checkpoint/config.h"

#include "common/base/check.h"

#include <ctype.h>
#include <string.h>

/* Messages of the static functions leave the file's name to moe4_model_config_read. */

/* Ends the thread's message with the types that `like` may name. */
static moe4_status list_known_types(moe4_status status) {
    const char *lead = "; moe4 knows ";
    for (const moe4_family *family = moe4_families; family->name; family++)
        for (int i = 0; i < MOE4_MAX_ALIASES && family->model_types[i]; i++, lead = ", ")
            moe4_set_error("%s%s%s", moe4_last_error(), lead, family->model_types[i]);
    return status;
}

/* Ends a message about a model that may be of another family. */
static moe4_status suggest_like(moe4_status status) {
    return MOE4_FAIL(status,
                     "%s. If its MoE block is that of a type in docs/models.md, name that type "
                     "with --like (`like` in C and Python)",
                     moe4_last_error());
}

/* The block is the language model's, so its type decides, whatever model wraps it. */
static moe4_status read_family(const json_t *root, const char *like, moe4_model_config *config) {
    const json_t *type = moe4_json_setting(root, "model_type");
    const char *inner = type ? moe4_json_string_of(type) : NULL;
    const char *outer = json_string_value(json_object_get(root, "model_type"));
    const moe4_family *wrapper = moe4_find_family(outer);
    config->family = moe4_find_family(like ? like : inner);
    if (like && !config->family)
        return list_known_types(MOE4_FAIL(MOE4_ERROR_ARGUMENT, "like is '%s'", like));
    config->own_type = wrapper ? outer : inner ? inner : "";
    config->model_type = like ? config->family->model_types[0] : config->own_type;
    if (like || (config->family && (!wrapper || wrapper == config->family)))
        return MOE4_OK;
    if (!inner)
        return suggest_like(MOE4_FAIL(MOE4_ERROR_FILE, "model_type is missing"));
    if (wrapper)
        return suggest_like(MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                                      "model_type is '%s', but '%s' in text_config", outer, inner));
    return suggest_like(MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "unsupported model_type '%s'", inner));
}

/* In lower case and without underscores, "Qwen3MoeForCausalLM" holds "qwen3_moe". */
static moe4_tensor_name folded(const char *name) {
    moe4_tensor_name result = {0};
    for (size_t length = 0; *name && length + 1 < sizeof result.text; name++)
        if (*name != '_')
            result.text[length++] = (char)tolower((unsigned char)*name);
    return result;
}

/* Engines choose a model's code by its architecture, and some models borrow a model_type. */
static moe4_status check_architecture(const json_t *scope) {
    const char *type = json_string_value(json_object_get(scope, "model_type"));
    const char *name =
        json_string_value(json_array_get(json_object_get(scope, "architectures"), 0));
    const moe4_family *family = moe4_find_family(type);
    if (!family || !name || moe4_matches(name, family->architectures))
        return MOE4_OK;
    for (int i = 0; i < MOE4_MAX_ALIASES && family->model_types[i]; i++)
        if (strstr(folded(name).text, folded(family->model_types[i]).text))
            return MOE4_OK;
    return suggest_like(MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                                  "architectures has '%s', which is no model of model_type '%s'",
                                  name, type));
}

static int32_t first_layer_with_experts(const moe4_model_config *config) {
    for (int32_t layer = 0; layer < MOE4_MAX_LAYERS; layer++)
        if (moe4_config_has_experts(config, layer))
            return layer;
    return 0;
}

static moe4_status read_config(const json_t *root, const char *like, moe4_model_config *config) {
    const json_t *inner = json_object_get(root, "text_config");
    config->model = json_is_object(inner) ? inner : root;
    MOE4_TRY(read_family(root, like, config));
    MOE4_TRY(moe4_quantization_from_config(root, &config->quantization));
    config->layer = first_layer_with_experts(config);
    MOE4_TRY(moe4_read_block_settings(config));
    if (like)
        return MOE4_OK;
    MOE4_TRY(check_architecture(root));
    return check_architecture(inner);
}

static moe4_status read_tools_file(const char *name,
                                   moe4_status (*read)(json_t *, moe4_quantization *),
                                   moe4_model_config *config) {
    moe4_path path;
    json_t *root;
    MOE4_TRY(moe4_join_path(config->folder.text, name, &path));
    if (!moe4_path_exists(path.text))
        return MOE4_OK;
    MOE4_TRY(moe4_json_load(path.text, &root));
    moe4_status status = read(root, &config->quantization);
    json_decref(root);
    return moe4_in_context(path.text, status);
}

moe4_status moe4_load_config_json(const char *folder, moe4_path *path, json_t **root) {
    MOE4_TRY(moe4_join_path(folder, "config.json", path));
    MOE4_TRY(moe4_json_load(path->text, root));
    json_t *nested[] = {json_object_get(json_object_get(*root, "thinker_config"), "text_config"),
                        json_object_get(*root, "llm_config")};
    for (size_t i = 0; i < sizeof nested / sizeof(json_t *); i++)
        if (json_is_object(nested[i]) && !moe4_json_member(*root, "text_config") &&
            json_object_set(*root, "text_config", nested[i]) != 0)
            return MOE4_FAIL(MOE4_ERROR_MEMORY, "%s: out of memory", path->text);
    return MOE4_OK;
}

moe4_status moe4_model_config_read(const char *folder, const char *like,
                                   moe4_model_config *config) {
    *config = (moe4_model_config){0};
    moe4_path path;
    MOE4_TRY(moe4_join_path("", folder, &config->folder));
    MOE4_TRY(moe4_load_config_json(folder, &path, &config->root));
    MOE4_TRY(moe4_in_context(path.text, read_config(config->root, like, config)));
    if (config->quantization.of_methods & moe4_layout_bit(moe4_find_layout("gptq", NULL)))
        MOE4_TRY(
            read_tools_file("quantize_config.json", moe4_quantization_from_gptqs_file, config));
    return read_tools_file("hf_quant_config.json", moe4_quantization_from_modelopts_file, config);
}

static moe4_status in_config(const moe4_model_config *config, moe4_status status) {
    if (status == MOE4_OK)
        return MOE4_OK;
    return MOE4_FAIL(status == MOE4_ERROR_ARGUMENT ? MOE4_ERROR_FILE : status,
                     "%s: config.json: %s", config->folder.text, moe4_last_error());
}

moe4_status moe4_layer_config(const moe4_model_config *model, int32_t layer,
                              moe4_model_config *of_layer) {
    *of_layer = *model;
    of_layer->layer = layer;
    return in_config(model, moe4_read_block_settings(of_layer));
}

moe4_status moe4_check_router_settings(const moe4_model_config *config) {
    moe4_model_config copy = *config;
    return in_config(config, moe4_read_router_settings(&copy));
}

moe4_status moe4_check_shared_width(const moe4_model_config *config) {
    if (!config->shared_width)
        return MOE4_OK;
    return in_config(config, moe4_check_width("the shared expert's width", config->shared_width));
}

void moe4_model_config_free(moe4_model_config *config) {
    json_decref(config->root);
    *config = (moe4_model_config){0};
}
