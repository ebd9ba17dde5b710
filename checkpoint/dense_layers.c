/* Which layers the config leaves without experts. */
#include "checkpoint/config.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef enum layer_rule {
    LEADING,       /* so many first layers are dense */
    TRAILING,      /* those after this one are, unless it is negative */
    FIRST_OF_EACH, /* of each run of so many layers, one has experts */
    LAST_OF_EACH,
    OFFSET_IN_EACH, /* the one that expert_layer_offset names */
    DENSE_NUMBERS,
    MOE_NUMBERS,
    KINDS /* a letter, word or flag for each layer */
} layer_rule;

static const struct {
    const char *key;
    layer_rule rule;
} KEYS[] = {
    {"first_k_dense_replace", LEADING},    {"num_dense_layers", LEADING},
    {"moe_layer_start_index", LEADING},    {"moe_layer_end_index", TRAILING},
    {"moe_layer_freq", FIRST_OF_EACH},     {"moe_layer_freq", KINDS},
    {"decoder_sparse_step", LAST_OF_EACH}, {"interleave_moe_layer_step", LAST_OF_EACH},
    {"moe_layer_interval", LAST_OF_EACH},  {"expert_layer_period", OFFSET_IN_EACH},
    {"mlp_only_layers", DENSE_NUMBERS},    {"moe_layers", MOE_NUMBERS},
    {"moe_layers_enum", MOE_NUMBERS},      {"mlp_layer_types", KINDS},
};

/* Step's list is a text, "3,4,5". */
static bool lists(const json_t *numbers, int32_t layer) {
    for (const char *at = json_string_value(numbers); at && *at;
         at += strcspn(at, ","), at += *at == ',')
        if (strtol(at, NULL, 10) == layer)
            return true;
    for (size_t i = 0; i < json_array_size(numbers); i++)
        if (json_is_real(json_array_get(numbers, i)) &&
            json_real_value(json_array_get(numbers, i)) == layer)
            return true;
    return false;
}

static size_t length_of(const json_t *kinds) {
    return json_string_length(kinds) + json_array_size(kinds);
}

static bool is_dense_kind(const json_t *kinds, size_t layer) {
    if (layer >= length_of(kinds))
        return false;
    if (json_is_string(kinds))
        return json_string_value(kinds)[layer] != 'E';
    const json_t *kind = json_array_get(kinds, layer);
    return !json_is_true(kind) && json_real_value(kind) == 0 &&
           !moe4_matches(moe4_json_string_of(kind), "moe hash_moe sparse E");
}

static bool makes_dense(const moe4_model_config *config, layer_rule rule, const json_t *value,
                        int32_t layer) {
    double number = json_real_value(value);
    switch (rule) {
    case LEADING:
        return layer < number;
    case TRAILING:
        return json_is_real(value) && number >= 0 && layer > number;
    case OFFSET_IN_EACH:
        value = moe4_json_setting(config->root, "expert_layer_offset");
        return number > 0 && value && fmod(layer, number) != json_real_value(value);
    case FIRST_OF_EACH:
    case LAST_OF_EACH:
        return number > 0 && fmod(layer + (rule == LAST_OF_EACH), number) != 0;
    case DENSE_NUMBERS:
        return lists(value, layer);
    case MOE_NUMBERS:
        return (json_is_array(value) || json_is_string(value)) && !lists(value, layer);
    default:
        return is_dense_kind(value, (size_t)layer);
    }
}

/* The first of the family's keys that list every layer's kind, or NULL. */
static const char *kinds_key(const moe4_model_config *config) {
    const char *const *keys = config->family->layer_kind_keys;
    for (int i = 0; i < MOE4_MAX_ALIASES && keys[i]; i++)
        if (moe4_json_setting(config->root, keys[i]))
            return keys[i];
    return NULL;
}

static double layer_count(const moe4_model_config *config) {
    const char *key = kinds_key(config);
    return key ? (double)length_of(moe4_json_setting(config->root, key))
               : json_real_value(moe4_json_setting(config->root, "num_hidden_layers"));
}

bool moe4_predicts_further_tokens(const moe4_model_config *config, int32_t layer) {
    return layer_count(config) > 0 && layer >= layer_count(config);
}

const char *moe4_dense_by_key(const moe4_model_config *config, int32_t layer) {
    if (moe4_predicts_further_tokens(config, layer)) /* these keys do not describe it */
        return NULL;
    for (size_t i = 0; i < sizeof KEYS / sizeof *KEYS; i++)
        if (makes_dense(config, KEYS[i].rule, moe4_json_setting(config->root, KEYS[i].key), layer))
            return KEYS[i].key;
    const char *key = kinds_key(config);
    return makes_dense(config, KINDS, moe4_json_setting(config->root, key), layer) ? key : NULL;
}

bool moe4_config_has_experts(const moe4_model_config *config, int32_t layer) {
    bool by_default = layer < config->family->leading_dense_layers;
    for (size_t i = 0; i < sizeof KEYS / sizeof *KEYS; i++)
        if (moe4_matches(KEYS[i].key, "*dense* *_layers *_enum *_types"))
            by_default &= !moe4_json_setting(config->root, KEYS[i].key);
    return layer >= 0 && layer < layer_count(config) && !by_default &&
           !moe4_dense_by_key(config, layer);
}

bool moe4_config_has_table(const moe4_model_config *config) {
    moe4_config_key setting = config->family->router.table_layers;
    const json_t *kinds = moe4_json_member(config->model, "mlp_layer_types");
    const json_t *count = moe4_json_member(config->model, setting.key);
    if (setting.key && kinds)
        return moe4_matches(moe4_json_string_of(json_array_get(kinds, (size_t)config->layer)),
                            "hash_moe");
    return config->layer < (count ? json_real_value(count) : setting.fallback);
}
