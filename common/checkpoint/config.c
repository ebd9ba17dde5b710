#include "common/checkpoint/config.h"

#include "common/checkpoint/json_file.h"
#include "common/core/check.h"
#include "common/numeric/nvfp4.h"

#include <inttypes.h>
#include <string.h>

/* Messages of the static functions leave the file's name to read_file. */

static const char *const EXPERT_COUNT_KEYS[MOE4_MAX_ALIASES] = {"num_experts", "num_local_experts",
                                                                "n_routed_experts"};

/* Under transformers' names. Its "gelu" is the exact one, which is another function. */
static const struct {
    const char *name;
    moe4_activation activation;
} ACTIVATIONS[] = {
    {"silu", MOE4_ACTIVATION_SILU},           {"swish", MOE4_ACTIVATION_SILU},
    {"gelu_new", MOE4_ACTIVATION_GELU_TANH},  {"gelu_pytorch_tanh", MOE4_ACTIVATION_GELU_TANH},
    {"gelu_tanh", MOE4_ACTIVATION_GELU_TANH},
};

/* In a mixed checkpoint each expert's tensors decide. */
static const char *const ALGORITHMS[MOE4_MAX_ALIASES] = {"NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"};

typedef struct setting {
    const char *key;
    const json_t *value; /* NULL if absent or null */
} setting;

static const json_t *member(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

/* A multimodal model nests its language model's settings, and the outer ones may be another's. */
static setting find_setting(const json_t *root, const char *const keys[MOE4_MAX_ALIASES]) {
    const json_t *scopes[] = {member(root, "text_config"), root};
    for (int scope = 0; scope < 2; scope++)
        for (int i = 0; i < MOE4_MAX_ALIASES && keys[i]; i++)
            if (member(scopes[scope], keys[i]))
                return (setting){keys[i], member(scopes[scope], keys[i])};
    return (setting){keys[0], NULL};
}

static setting find_key(const json_t *root, const char *key) {
    return find_setting(root, (const char *[MOE4_MAX_ALIASES]){key});
}

static const char *text_of(const json_t *value) {
    return json_is_string(value) ? json_string_value(value) : "(not a string)";
}

static const char *find_name(const char *const names[MOE4_MAX_ALIASES], const json_t *value) {
    for (int i = 0; i < MOE4_MAX_ALIASES && names[i]; i++)
        if (strcmp(names[i], text_of(value)) == 0)
            return names[i];
    return NULL;
}

static moe4_status read_size(setting size, int64_t multiple, int64_t limit, int64_t *out) {
    if (!size.value)
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s is missing, which a model with experts has",
                         size.key);
    double value = json_real_value(size.value);
    if (value > (double)limit)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "%s is %.15g, past the limit of %" PRId64,
                         size.key, value, limit);
    if (value < 1 || value != (double)(int64_t)value)
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s is not a positive whole number", size.key);
    *out = (int64_t)value;
    if (*out % multiple != 0)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "%s is %" PRId64 ", not a multiple of %" PRId64,
                         size.key, *out, multiple);
    return MOE4_OK;
}

static moe4_status read_family(const json_t *root, moe4_model_config *config) {
    const json_t *inner = find_key(root, "model_type").value, *outer = member(root, "model_type");
    if (!inner)
        return MOE4_FAIL(MOE4_ERROR_FILE, "model_type is missing");
    const json_t *types[] = {outer ? outer : inner, inner};
    for (int i = 0; i < 2; i++) {
        for (config->family = moe4_families; config->family->experts; config->family++) {
            config->model_type = find_name(config->family->model_types, types[i]);
            if (config->model_type)
                return MOE4_OK;
        }
    }
    moe4_set_error("unsupported model_type '%s'; moe4 reads", text_of(types[0]));
    for (const moe4_family *family = moe4_families; family->experts; family++)
        moe4_set_error("%s%s %s", moe4_last_error(), family == moe4_families ? "" : ",",
                       family->model_types[0]);
    return MOE4_ERROR_UNSUPPORTED;
}

static moe4_status read_activation(const json_t *root, moe4_model_config *config) {
    setting name = find_setting(root, config->family->activation_keys);
    config->activation = config->family->activation;
    if (!name.value)
        return MOE4_OK;
    for (size_t i = 0; i < sizeof ACTIVATIONS / sizeof *ACTIVATIONS; i++) {
        config->activation = ACTIVATIONS[i].activation;
        if (strcmp(ACTIVATIONS[i].name, text_of(name.value)) == 0)
            return MOE4_OK;
    }
    return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                     "unsupported activation '%s' in %s; moe4 has silu and gelu_pytorch_tanh",
                     text_of(name.value), name.key);
}

static moe4_status check_group_size(const json_t *settings) {
    const json_t *size = member(settings, "group_size");
    if (size && !json_is_real(size))
        return MOE4_FAIL(MOE4_ERROR_FILE, "group_size is not a number");
    if (size && json_real_value(size) != MOE4_NVFP4_BLOCK)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "unsupported quantization: group_size is %g, and NVFP4's is %d",
                         json_real_value(size), MOE4_NVFP4_BLOCK);
    return MOE4_OK;
}

/* The experts' tensors are checked too, so settings that are absent hide nothing. */
static moe4_status check_modelopt(const json_t *settings) {
    const json_t *algorithm = member(settings, "quant_algo");
    if (algorithm && !find_name(ALGORITHMS, algorithm))
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "unsupported quantization: quant_algo is '%s', and moe4 reads NVFP4",
                         text_of(algorithm));
    return check_group_size(settings);
}

static moe4_status check_quantization(const json_t *root) {
    if (member(member(root, "quantization"), "bits"))
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "unsupported quantization: MLX's, and moe4 reads ModelOpt's NVFP4");
    const json_t *settings = find_key(root, "quantization_config").value;
    const json_t *method = member(settings, "quant_method");
    if (method && strncmp(text_of(method), "modelopt", strlen("modelopt")) != 0)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "unsupported quantization: quant_method is '%s', and moe4 reads modelopt",
                         text_of(method));
    return check_modelopt(settings);
}

static moe4_status read_config(const json_t *root, moe4_model_config *config) {
    MOE4_TRY(read_family(root, config));
    MOE4_TRY(check_quantization(root));
    MOE4_TRY(read_activation(root, config));
    const moe4_family *family = config->family;
    MOE4_TRY(
        read_size(find_setting(root, EXPERT_COUNT_KEYS), 1, MOE4_MAX_EXPERTS, &config->experts));
    MOE4_TRY(read_size(find_key(root, "hidden_size"), MOE4_WIDTH_MULTIPLE, MOE4_MAX_WIDTH,
                       &config->hidden));
    MOE4_TRY(read_size(find_key(root, family->intermediate_key), MOE4_WIDTH_MULTIPLE,
                       MOE4_MAX_WIDTH, &config->intermediate));
    setting top_k = find_setting(root, family->top_k_keys);
    return top_k.value ? read_size(top_k, 1, MOE4_MAX_TOP_K, &config->top_k) : MOE4_OK;
}

static moe4_status read_quant_config(const json_t *root, moe4_model_config *config) {
    (void)config;
    return check_modelopt(member(root, "quantization"));
}

typedef moe4_status reader_fn(const json_t *root, moe4_model_config *config);

static moe4_status read_file(const char *path, reader_fn *reader, moe4_model_config *config) {
    json_t *root;
    MOE4_TRY(moe4_json_load(path, &root));
    moe4_status status = reader(root, config);
    json_decref(root);
    return moe4_in_context(path, status);
}

moe4_status moe4_model_config_read(const char *folder, moe4_model_config *config) {
    *config = (moe4_model_config){0};
    moe4_path path;
    MOE4_TRY(moe4_join_path(folder, "config.json", &path));
    MOE4_TRY(read_file(path.text, read_config, config));
    MOE4_TRY(moe4_join_path(folder, "hf_quant_config.json", &path));
    return moe4_path_exists(path.text) ? read_file(path.text, read_quant_config, config) : MOE4_OK;
}
