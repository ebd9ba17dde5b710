/* The checkpoint functions of moe4.h and listing.h. */
#include "checkpoint/loaded_layer.h"
#include "common/base/check.h"
#include "common/base/float_mode.h"
#include "common/base/sized.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

struct moe4_checkpoint {
    moe4_model_config config;
    moe4_shards shards;
    moe4_layer_path path; /* of any layer with experts */
    int32_t layers[MOE4_MAX_LAYERS];
    int32_t layer_count;
    int32_t
        lacking[MOE4_MAX_LAYERS]; /* layers with experts by the config, but not by the tensors */
    int32_t lacking_count;
    moe4_loaded_layer *loaded; /* one for each of `layers`, zeroed until it is asked for */
};

static moe4_status note_layer(moe4_checkpoint *checkpoint, const char *name, bool *has_experts) {
    const char *folder = checkpoint->shards.folder;
    moe4_layer_path path, *known = &checkpoint->path;
    if (!moe4_names_an_expert(checkpoint->config.family, name, &path))
        return MOE4_OK;
    if (path.layer >= MOE4_MAX_LAYERS)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "%s: tensor '%s' is past the limit of %d layers",
                         folder, name, MOE4_MAX_LAYERS);
    if (known->prefix && (known->prefix != path.prefix || known->block != path.block))
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s: there are experts under both '%sN.%s' and '%sN.%s'",
                         folder, known->prefix, known->block, path.prefix, path.block);
    *known = path;
    has_experts[path.layer] = true;
    return MOE4_OK;
}

static moe4_status refuse_absent_experts(const moe4_checkpoint *checkpoint) {
    const char *folder = checkpoint->shards.folder, *block = checkpoint->config.family->blocks[0];
    const char *name;
    json_t *file;
    json_object_foreach(checkpoint->shards.weight_map, name, file) {
        if (strstr(name, ".experts."))
            return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                             "%s: the experts have unsupported names, like '%s'; moe4 reads "
                             "'%s0.%sexperts.*'",
                             folder, name, moe4_layer_prefixes[0], block);
    }
    return MOE4_FAIL(MOE4_ERROR_FILE,
                     "%s: the experts are missing: no tensor has a name like '%s0.%sexperts.*'",
                     folder, moe4_layer_prefixes[0], block);
}

/* A layer with a router but no experts has lost them, and must not pass for a dense one. */
static void note_lone_routers(const moe4_checkpoint *checkpoint, bool *has_experts) {
    moe4_layer_path path = checkpoint->path;
    const char *name;
    json_t *file;
    json_object_foreach(checkpoint->shards.weight_map, name, file) {
        if (moe4_names_a_router(checkpoint->config.family, name, &path) &&
            path.layer < MOE4_MAX_LAYERS)
            has_experts[path.layer] = true;
    }
}

/* It goes by the tensors' names, so a folder may hold any of the model's layers. */
static moe4_status find_layers(moe4_checkpoint *checkpoint) {
    bool has_experts[MOE4_MAX_LAYERS] = {false};
    const char *name;
    json_t *file;
    json_object_foreach(checkpoint->shards.weight_map, name, file) {
        MOE4_TRY(note_layer(checkpoint, name, has_experts));
    }
    if (checkpoint->path.prefix)
        note_lone_routers(checkpoint, has_experts);
    for (int32_t layer = 0; layer < MOE4_MAX_LAYERS; layer++)
        if (has_experts[layer])
            checkpoint->layers[checkpoint->layer_count++] = layer;
        else if (moe4_config_has_experts(&checkpoint->config, layer))
            checkpoint->lacking[checkpoint->lacking_count++] = layer;
    if (checkpoint->layer_count == 0)
        return moe4_shards_note_lacking(&checkpoint->shards, refuse_absent_experts(checkpoint));
    checkpoint->loaded = calloc((size_t)checkpoint->layer_count, sizeof *checkpoint->loaded);
    if (!checkpoint->loaded)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "%s: out of memory", checkpoint->shards.folder);
    return MOE4_OK;
}

/* "owner/name", perhaps with "@revision". The Python package's command looks for these words. */
static moe4_status refuse_absent_folder(const char *folder) {
    static const char id[] = "[[:alnum:]_]*([[:alnum:]_.-])/[[:alnum:]_]*([[:alnum:]_.-])?(@*)";
    bool is_absent = errno == ENOENT;
    moe4_status status = moe4_fail_io(folder, "open");
    if (!is_absent || fnmatch(id, folder, FNM_EXTMATCH) != 0)
        return status;
    return MOE4_FAIL(status,
                     "%s; a hub id needs the Python package, and the moe4 that pip installs or "
                     "'python -m moe4'",
                     moe4_last_error());
}

static moe4_status read_folder(const char *folder, const char *like, moe4_checkpoint *checkpoint) {
    struct stat status;
    if (stat(folder, &status) != 0)
        return refuse_absent_folder(folder);
    if (!S_ISDIR(status.st_mode))
        return MOE4_FAIL(MOE4_ERROR_IO, "%s: not a folder; give the one that holds config.json",
                         folder);
    if (moe4_folder_has(folder, "snapshots") && !moe4_folder_has(folder, "config.json"))
        return MOE4_FAIL(MOE4_ERROR_IO,
                         "%s: no config.json; in the hub's cache, give a folder under snapshots/",
                         folder);
    MOE4_TRY(moe4_refuse_other_weights(folder));
    MOE4_TRY(moe4_model_config_read(folder, like, &checkpoint->config));
    MOE4_TRY(moe4_shards_open(folder, &checkpoint->shards));
    return find_layers(checkpoint);
}

moe4_status moe4_checkpoint_open(const char *folder, moe4_checkpoint **checkpoint) {
    return moe4_checkpoint_open_like(folder, NULL, checkpoint);
}

moe4_status moe4_checkpoint_open_like(const char *folder, const char *like,
                                      moe4_checkpoint **checkpoint) {
    MOE4_TRY(moe4_check_pointer("checkpoint", checkpoint));
    *checkpoint = NULL;
    MOE4_TRY(moe4_check_pointer("folder", folder));
    moe4_checkpoint *opened = calloc(1, sizeof *opened);
    if (!opened)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "%s: out of memory", folder);
    moe4_float_mode mode = moe4_float_mode_enter();
    moe4_status status = read_folder(folder, like, opened);
    moe4_float_mode_leave(mode);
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
        moe4_loaded_layer_release(&checkpoint->loaded[i]);
    free(checkpoint->loaded);
    moe4_shards_close(&checkpoint->shards);
    moe4_model_config_free(&checkpoint->config);
    free(checkpoint);
}

moe4_status moe4_checkpoint_describe(const moe4_checkpoint *checkpoint,
                                     moe4_checkpoint_info *info) {
    MOE4_TRY(moe4_check_pointer("checkpoint", checkpoint));
    const moe4_model_config *config = &checkpoint->config;
    moe4_checkpoint_info result = {.model_type = config->own_type,
                                   .layers = checkpoint->layers,
                                   .layer_count = checkpoint->layer_count,
                                   .experts = (int32_t)config->experts,
                                   .hidden = config->hidden,
                                   .intermediate = config->intermediate,
                                   .top_k = (int32_t)config->top_k};
    return MOE4_WRITE_SIZED(moe4_checkpoint_info, reserved, info, &result);
}

/* Its place in `layers`, or -1. */
static int32_t position_of(const moe4_checkpoint *checkpoint, long layer) {
    int32_t position = checkpoint->layer_count - 1;
    while (position >= 0 && checkpoint->layers[position] != layer)
        position--;
    return position;
}

moe4_status moe4_checkpoint_block_of(const moe4_checkpoint *checkpoint, const char *tensor,
                                     int32_t *layer) {
    MOE4_TRY(moe4_check_pointer("checkpoint", checkpoint));
    MOE4_TRY(moe4_check_pointer("tensor", tensor));
    MOE4_TRY(moe4_check_pointer("layer", layer));
    moe4_layer_path path = checkpoint->path;
    bool in_block = moe4_names_part_of_block(checkpoint->config.family, tensor, &path);
    *layer = in_block && position_of(checkpoint, path.layer) >= 0 ? (int32_t)path.layer : -1;
    return MOE4_OK;
}

static moe4_status check_layer(const moe4_checkpoint *checkpoint, int32_t layer) {
    MOE4_TRY(moe4_check_pointer("checkpoint", checkpoint));
    int32_t count = checkpoint->layer_count;
    if (position_of(checkpoint, layer) >= 0)
        return MOE4_OK;
    if (moe4_config_has_experts(&checkpoint->config, layer))
        moe4_set_error("%s: layer %d has no experts, though config.json calls for them: no tensor "
                       "has a name like '%sexperts.*'",
                       checkpoint->shards.folder, layer,
                       moe4_checkpoint_block_name(checkpoint, layer).text);
    else if (count == 1)
        moe4_set_error("%s: layer %d has no experts; only layer %d has", checkpoint->shards.folder,
                       layer, checkpoint->layers[0]);
    else
        moe4_set_error("%s: layer %d has no experts; %d layers from %d to %d have",
                       checkpoint->shards.folder, layer, count, checkpoint->layers[0],
                       checkpoint->layers[count - 1]);
    return moe4_shards_note_lacking(&checkpoint->shards, MOE4_ERROR_ARGUMENT);
}

moe4_status moe4_checkpoint_list(moe4_checkpoint *checkpoint, int32_t layer,
                                 moe4_listing *listing) {
    *listing = (moe4_listing){0};
    MOE4_TRY(check_layer(checkpoint, layer));
    const char *key = moe4_dense_by_key(&checkpoint->config, layer);
    if (key)
        return MOE4_FAIL(MOE4_ERROR_FILE,
                         "%s: config.json: %s makes layer %d dense, but its tensors have experts",
                         checkpoint->shards.folder, key, layer);
    moe4_layer_path path = checkpoint->path;
    path.layer = layer;
    MOE4_TRY(moe4_layer_config(&checkpoint->config, layer, &listing->config));
    MOE4_TRY(moe4_locate_layer(&checkpoint->shards, path, listing));
    return moe4_check_listing_files(listing);
}

static moe4_status load_layer(moe4_checkpoint *checkpoint, int32_t layer,
                              const moe4_loaded_layer **found) {
    MOE4_TRY(check_layer(checkpoint, layer));
    moe4_loaded_layer *loaded = &checkpoint->loaded[position_of(checkpoint, layer)];
    *found = loaded;
    if (loaded->desc.up)
        return MOE4_OK;
    /* Loading takes reciprocals, which the floating-point mode could change. */
    moe4_float_mode mode = moe4_float_mode_enter();
    moe4_status status = moe4_checkpoint_list(checkpoint, layer, &loaded->listing);
    if (status == MOE4_OK)
        status = moe4_loaded_layer_fill(loaded);
    moe4_float_mode_leave(mode);
    if (status == MOE4_OK)
        status = moe4_check_listing_files(&loaded->listing);
    if (status != MOE4_OK)
        moe4_loaded_layer_release(loaded);
    return moe4_shards_note_lacking(&checkpoint->shards, status);
}

moe4_status moe4_checkpoint_layer(moe4_checkpoint *checkpoint, int32_t layer,
                                  moe4_layer_desc *desc) {
    const moe4_loaded_layer *loaded;
    MOE4_TRY(load_layer(checkpoint, layer, &loaded));
    return MOE4_WRITE_SIZED(moe4_layer_desc, latent_out, desc, &loaded->desc);
}

moe4_status moe4_checkpoint_require_router(moe4_checkpoint *checkpoint, int32_t layer) {
    const moe4_loaded_layer *loaded;
    MOE4_TRY(load_layer(checkpoint, layer, &loaded));
    if (loaded->block_status != MOE4_OK)
        return moe4_shards_note_lacking(
            &checkpoint->shards, MOE4_FAIL(loaded->block_status, "%s", loaded->block_message));
    return MOE4_OK;
}

moe4_status moe4_checkpoint_check_block(moe4_checkpoint *checkpoint, int32_t layer) {
    const moe4_loaded_layer *loaded;
    MOE4_TRY(load_layer(checkpoint, layer, &loaded));
    return loaded->listing.has_block ? moe4_checkpoint_require_router(checkpoint, layer) : MOE4_OK;
}

void moe4_checkpoint_release_layer(moe4_checkpoint *checkpoint, int32_t layer) {
    if (checkpoint && position_of(checkpoint, layer) >= 0)
        moe4_loaded_layer_release(&checkpoint->loaded[position_of(checkpoint, layer)]);
}

int32_t moe4_checkpoint_lacking_layers(const moe4_checkpoint *checkpoint, const int32_t **layers) {
    *layers = checkpoint->lacking;
    return checkpoint->lacking_count;
}

moe4_tensor_name moe4_checkpoint_block_name(const moe4_checkpoint *checkpoint, int32_t layer) {
    moe4_tensor_name name = {0};
    (void)snprintf(name.text, sizeof name.text, "%s%d.%s", checkpoint->path.prefix, layer,
                   checkpoint->path.block);
    return name;
}

const moe4_model_config *moe4_checkpoint_config(const moe4_checkpoint *checkpoint) {
    return &checkpoint->config;
}

moe4_shards *moe4_checkpoint_shards(moe4_checkpoint *checkpoint) {
    return &checkpoint->shards;
}
