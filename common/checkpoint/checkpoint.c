/* The checkpoint functions of moe4.h. */
#include "common/checkpoint/experts.h"
#include "common/core/check.h"
#include "common/core/sized.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { MAX_LAYERS = 4096 };

struct moe4_checkpoint {
    moe4_model_config config;
    moe4_shards shards;
    const char *layer_prefix;
    int32_t layers[MAX_LAYERS];
    int32_t layer_count;
    moe4_loaded_experts *loaded; /* one for each of `layers`, zeroed until it is asked for */
};

/* The layer of an expert's tensor, or -1 for any other name. */
static long layer_of(const char *name, const char *prefix, const moe4_family *family) {
    size_t length = strlen(prefix);
    if (strncmp(name, prefix, length) != 0 || name[length] < '0' || name[length] > '9')
        return -1;
    char *rest;
    long layer = strtol(name + length, &rest, 10);
    return strncmp(rest, family->experts, strlen(family->experts)) == 0 ? layer : -1;
}

static moe4_status note_layer(moe4_checkpoint *checkpoint, const char *name, bool *has_experts) {
    const char *folder = checkpoint->shards.folder;
    for (const char *const *prefix = moe4_layer_prefixes; *prefix; prefix++) {
        long layer = layer_of(name, *prefix, checkpoint->config.family);
        if (layer < 0)
            continue;
        if (layer >= MAX_LAYERS)
            return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                             "%s: tensor '%s' is past the limit of %d layers", folder, name,
                             MAX_LAYERS);
        if (checkpoint->layer_prefix && checkpoint->layer_prefix != *prefix)
            return MOE4_FAIL(MOE4_ERROR_FILE, "%s: there are experts under both '%s' and '%s'",
                             folder, checkpoint->layer_prefix, *prefix);
        checkpoint->layer_prefix = *prefix;
        has_experts[layer] = true;
    }
    return MOE4_OK;
}

/* From the tensors' names, so a folder may hold any of the model's layers. */
static moe4_status find_layers(moe4_checkpoint *checkpoint) {
    bool has_experts[MAX_LAYERS] = {false};
    const char *name;
    json_t *file;
    json_object_foreach(checkpoint->shards.weight_map, name, file) {
        MOE4_TRY(note_layer(checkpoint, name, has_experts));
    }
    for (int32_t layer = 0; layer < MAX_LAYERS; layer++)
        if (has_experts[layer])
            checkpoint->layers[checkpoint->layer_count++] = layer;
    if (checkpoint->layer_count == 0)
        return MOE4_FAIL(
            MOE4_ERROR_FILE, "%s: the experts are missing: no tensor has a name like '%s0%s*'",
            checkpoint->shards.folder, moe4_layer_prefixes[0], checkpoint->config.family->experts);
    checkpoint->loaded = calloc((size_t)checkpoint->layer_count, sizeof *checkpoint->loaded);
    if (!checkpoint->loaded)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "%s: out of memory", checkpoint->shards.folder);
    return MOE4_OK;
}

static moe4_status read_folder(const char *folder, moe4_checkpoint *checkpoint) {
    struct stat status;
    if (stat(folder, &status) != 0)
        return MOE4_FAIL(MOE4_ERROR_IO, "%s: cannot open: %s", folder, strerror(errno));
    if (!S_ISDIR(status.st_mode))
        return MOE4_FAIL(MOE4_ERROR_IO, "%s: not a folder; give the one that holds config.json",
                         folder);
    MOE4_TRY(moe4_model_config_read(folder, &checkpoint->config));
    MOE4_TRY(moe4_shards_open(folder, &checkpoint->shards));
    return find_layers(checkpoint);
}

moe4_status moe4_checkpoint_open(const char *folder, moe4_checkpoint **checkpoint) {
    MOE4_TRY(moe4_check_pointer("checkpoint", checkpoint));
    *checkpoint = NULL;
    MOE4_TRY(moe4_check_pointer("folder", folder));
    moe4_checkpoint *opened = calloc(1, sizeof *opened);
    if (!opened)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "%s: out of memory", folder);
    moe4_status status = read_folder(folder, opened);
    if (status == MOE4_OK)
        *checkpoint = opened;
    else
        moe4_checkpoint_close(opened);
    return status;
}

void moe4_checkpoint_close(moe4_checkpoint *checkpoint) {
    if (!checkpoint)
        return;
    for (int32_t i = 0; checkpoint->loaded && i < checkpoint->layer_count; i++)
        moe4_experts_free(&checkpoint->loaded[i]);
    free(checkpoint->loaded);
    moe4_shards_close(&checkpoint->shards);
    free(checkpoint);
}

moe4_status moe4_checkpoint_describe(const moe4_checkpoint *checkpoint,
                                     moe4_checkpoint_info *info) {
    MOE4_TRY(moe4_check_pointer("checkpoint", checkpoint));
    const moe4_model_config *config = &checkpoint->config;
    moe4_checkpoint_info result = {.model_type = config->model_type,
                                   .layers = checkpoint->layers,
                                   .layer_count = checkpoint->layer_count,
                                   .experts = (int32_t)config->experts,
                                   .hidden = config->hidden,
                                   .intermediate = config->intermediate,
                                   .top_k = config->top_k};
    return MOE4_WRITE_SIZED(moe4_checkpoint_info, top_k, info, &result);
}

static moe4_status find_layer(const moe4_checkpoint *checkpoint, int32_t layer, int32_t *position) {
    int32_t count = checkpoint->layer_count;
    for (*position = 0; *position < count; ++*position)
        if (checkpoint->layers[*position] == layer)
            return MOE4_OK;
    if (count == 1)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s: layer %d has no experts; only layer %d has",
                         checkpoint->shards.folder, layer, checkpoint->layers[0]);
    return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                     "%s: layer %d has no experts; %d layers from %d to %d have",
                     checkpoint->shards.folder, layer, count, checkpoint->layers[0],
                     checkpoint->layers[count - 1]);
}

moe4_status moe4_checkpoint_layer(moe4_checkpoint *checkpoint, int32_t layer,
                                  moe4_layer_desc *desc) {
    MOE4_TRY(moe4_check_pointer("checkpoint", checkpoint));
    int32_t position;
    MOE4_TRY(find_layer(checkpoint, layer, &position));
    moe4_loaded_experts *experts = &checkpoint->loaded[position];
    if (!experts->banks[MOE4_UP].weights) {
        char prefix[128];
        (void)snprintf(prefix, sizeof prefix, "%s%d%s", checkpoint->layer_prefix, layer,
                       checkpoint->config.family->experts);
        MOE4_TRY(moe4_experts_load(&checkpoint->shards, &checkpoint->config, prefix, experts));
    }
    moe4_layer_desc result = {.gate = &experts->banks[MOE4_GATE],
                              .up = &experts->banks[MOE4_UP],
                              .down = &experts->banks[MOE4_DOWN],
                              .activation = checkpoint->config.activation};
    return MOE4_WRITE_SIZED(moe4_layer_desc, first_expert, desc, &result);
}
