/* What can be told of a checkpoint that moe4 cannot run. */
#include "cli/inspect/inspect.h"

#include <ctype.h>
#include <string.h>

enum { MOST_ROWS = 24, LONGEST_VALUE = 60 };

static const char BLOCK_KEYS[] = "model_type architectures hidden_size num_hidden_layers *expert* "
                                 "*moe* *intermediate_size *topk* *top_k* *rout* *_act *swiglu*";
static const char METHOD_KEYS[] = "quant_method quant_algo format bits mode";
static const char BLOCK_TENSORS[] = "*expert* *moe* *router* *.gate.* *.switch_*";

/* Training's settings say nothing of the block. */
static json_t *add_settings(json_t *settings, const json_t *scope, const char *keys) {
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)scope, key, value) {
        if (moe4_matches(key, keys) && !moe4_matches(key, "*_loss_* output_* index_*") &&
            !json_is_null(value))
            settings = moe4_json_merge(settings, json_pack("{sO}", key, value));
    }
    return settings;
}

static json_t *settings_of(const char *folder) {
    moe4_path path;
    json_t *root = NULL, *settings = json_object();
    if (moe4_load_config_json(folder, &path, &root) == MOE4_OK) {
        settings = add_settings(settings, root, BLOCK_KEYS);
        settings = add_settings(settings, json_object_get(root, "text_config"), BLOCK_KEYS);
        settings = add_settings(settings, json_object_get(root, "ffn_config"), "*ffn_* moe_*");
        settings = add_settings(settings, json_object_get(root, "quantization"), METHOD_KEYS);
        settings =
            add_settings(settings, moe4_json_setting(root, "quantization_config"), METHOD_KEYS);
    }
    json_decref(root);
    return settings;
}

/* With a star for each number of a layer or an expert. */
static moe4_tensor_name pattern_of(const char *name) {
    moe4_tensor_name pattern = {0};
    for (size_t length = 0; *name && length + 1 < sizeof pattern.text; length++) {
        size_t digits = length && pattern.text[length - 1] == '.' ? strspn(name, "0123456789") : 0;
        bool is_number = digits && name[digits] == '.';
        pattern.text[length] = (char)(is_number ? '*' : isascii(*name) ? *name : '?');
        name += is_number ? digits : 1;
    }
    return pattern;
}

/* The dtype and shape are those of the first, and null if its shard cannot be read. */
static json_t *new_row(moe4_shards *shards, const char *name, const char *pattern) {
    const moe4_tensor *tensor = NULL;
    (void)moe4_shards_find(shards, name, &tensor);
    json_t *shape = tensor ? json_array() : json_null();
    for (int i = 0; tensor && i < tensor->rank; i++)
        shape = moe4_json_append(shape, json_integer(tensor->shape[i]));
    return json_pack("{ss si ss? so}", "name", pattern, "count", 0, "dtype",
                     tensor ? moe4_dtypes[tensor->dtype].name : NULL, "shape", shape);
}

static json_t *tensors_of(moe4_shards *shards) {
    json_t *rows = json_array(), *by_pattern = json_object(), *file;
    const char *name;
    json_object_foreach(shards->weight_map, name, file) {
        if (!moe4_matches(name, BLOCK_TENSORS))
            continue;
        moe4_tensor_name pattern = pattern_of(name);
        json_t *row = json_object_get(by_pattern, pattern.text);
        if (!row) {
            row = new_row(shards, name, pattern.text);
            rows = moe4_json_append(rows, json_incref(row));
            if (json_object_set_new(by_pattern, pattern.text, row) != 0)
                continue;
        }
        json_t *count = json_object_get(row, "count");
        json_integer_set(count, json_integer_value(count) + 1);
    }
    json_decref(by_pattern);
    return rows;
}

static void print_value(const char *lead, const json_t *value) {
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(7));
    bool is_whole = json_is_real(value) && text && moe4_matches(text, "*.0");
    int length = text ? (int)strlen(text) - 2 * is_whole : 0;
    moe4_say(stdout, "  %s %.*s%s", lead, length < LONGEST_VALUE ? length : LONGEST_VALUE,
             text ? text : "", length > LONGEST_VALUE ? "..." : "");
    free(text);
}

static void print_survey(const json_t *survey) {
    const json_t *rows = json_object_get(survey, "block_tensors");
    const char *key;
    json_t *value;
    char lead[sizeof(moe4_tensor_name) + 64];
    puts("Settings:");
    json_object_foreach(json_object_get(survey, "settings"), key, value) {
        (void)snprintf(lead, sizeof lead, "%-32s", key);
        print_value(lead, value);
    }
    printf("\nOf %lld tensors, %s named like an MoE block's%s\n",
           json_integer_value(json_object_get(survey, "tensors")),
           json_array_size(rows) ? "these are" : "none is", json_array_size(rows) ? ":" : ".");
    for (size_t i = 0; i < json_array_size(rows) && i < MOST_ROWS; i++) {
        const json_t *row = json_array_get(rows, i);
        const char *dtype = json_string_value(json_object_get(row, "dtype"));
        (void)snprintf(lead, sizeof lead, "%6lld x %s  %s",
                       json_integer_value(json_object_get(row, "count")),
                       json_string_value(json_object_get(row, "name")), dtype ? dtype : "");
        if (dtype)
            print_value(lead, json_object_get(row, "shape"));
        else
            moe4_say(stdout, "  %s(its shard cannot be read)", lead);
    }
    if (json_array_size(rows) > MOST_ROWS)
        printf("  and %zu more names, which --json lists\n", json_array_size(rows) - MOST_ROWS);
    puts("\nmoe4 cannot run it. What it lacks:");
    (void)fflush(stdout);
}

moe4_status moe4_survey(const char *folder, bool json) {
    json_t *lacks = moe4_json_text(moe4_last_error());
    if (!lacks)
        return MOE4_ERROR_UNSUPPORTED;
    moe4_shards shards;
    (void)moe4_shards_open(folder, &shards);
    json_t *survey = json_pack(
        "{sb so sO so sI so}", "ok", false, "checkpoint", moe4_json_text(folder), "lacks", lacks,
        "settings", settings_of(folder), "tensors", (json_int_t)json_object_size(shards.weight_map),
        "block_tensors", tensors_of(&shards));
    moe4_shards_close(&shards);
    if (json)
        (void)moe4_print_results(stdout, "inspect", MOE4_FEW_DIGITS, json_incref(survey));
    else if (survey)
        print_survey(survey);
    json_decref(survey);
    moe4_set_error("%s", json_string_value(lacks));
    json_decref(lacks);
    return MOE4_ERROR_UNSUPPORTED;
}
