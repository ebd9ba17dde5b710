/* Finding a layer's matrices among a checkpoint's tensors. */
#include "checkpoint/choose_layout.h"
#include "checkpoint/listing.h"
#include "common/base/check.h"
#include "common/base/mapped_file.h"

#include <stdlib.h>
#include <string.h>

typedef struct locator {
    moe4_shards *shards;
    const moe4_model_config *config;
    moe4_layer_path path;
    moe4_tensor_name layer; /* "model.layers.3." */
    moe4_tensor_name block; /* "model.layers.3.mlp." */
    json_t *taken;          /* the names of the listing's tensors, as keys */
    int32_t sample;         /* the first expert that has tensors: it shows how they are stored */
    moe4_listing *listing;
} locator;

/* What follows `start` in the text, or NULL if it begins otherwise or is NULL. */
static const char *after(const char *text, const char *start) {
    size_t length = strlen(start);
    return text && strncmp(text, start, length) == 0 ? text + length : NULL;
}

static bool lies_in(const moe4_arrangement *arrangement, const char *block, const char *rest) {
    if (arrangement->container[0])
        return after(rest, arrangement->container);
    if (arrangement->in_block && strcmp(arrangement->in_block, block) != 0)
        return false;
    for (int p = 0; p < MOE4_PROJECTION_COUNT; p++)
        if (arrangement->sources[p] && after(after(rest, arrangement->sources[p]), "."))
            return true;
    return false;
}

/* Whether the rest of a name, after its layer, is a routed expert's. Every family's arrangements
 * count, so that experts under another's names are refused and not overlooked. */
static bool in_expert_scope(const char *module, const char *block) {
    const char *rest = after(module, block);
    for (const moe4_family *family = moe4_families; rest && family->name; family++)
        for (int i = 0; i < MOE4_MAX_CHOICES && family->arrangements[i]; i++)
            if (lies_in(family->arrangements[i], block, rest))
                return true;
    return false;
}

/* What follows the layer's number and its dot, or NULL. Sets the path's layer. */
static const char *in_layer(const char *name, moe4_layer_path *path) {
    const char *number = after(name, path->prefix);
    if (!number || *number < '0' || *number > '9')
        return NULL;
    char *dot;
    path->layer = strtol(number, &dot, 10);
    return after(dot, ".");
}

bool moe4_names_an_expert(const moe4_family *family, const char *name, moe4_layer_path *path) {
    for (const char *const *prefix = moe4_layer_prefixes; *prefix; prefix++) {
        path->prefix = *prefix;
        const char *rest = in_layer(name, path);
        for (int i = 0; rest && i < MOE4_MAX_CHOICES && family->blocks[i]; i++) {
            path->block = family->blocks[i];
            if (in_expert_scope(rest, path->block))
                return true;
        }
    }
    return false;
}

bool moe4_names_a_router(const moe4_family *family, const char *name, moe4_layer_path *path) {
    const char *module = after(in_layer(name, path), path->block);
    for (int i = 0; i < MOE4_MAX_ALIASES && family->router.names[i]; i++)
        if (after(after(module, family->router.names[i]), "."))
            return true;
    return false;
}

/* Whether a name, after its layer, begins with one from a family's row. */
static bool begins_with(const char *module, const char *block, const char *listed) {
    const char *beside = after(listed, MOE4_BESIDE_BLOCK);
    return beside ? after(module, beside) : after(after(module, block), listed);
}

bool moe4_names_part_of_block(const moe4_family *family, const char *name, moe4_layer_path *path) {
    const char *module = in_layer(name, path), *block = path->block;
    /* Where the block is the layer itself, attention and the norms lie in it too. */
    if ((block[0] ? after(module, block) : after(module, "router.")) ||
        in_expert_scope(module, block) || moe4_names_a_router(family, name, path))
        return true;
    for (int i = 0; i < MOE4_MAX_CHOICES && family->shared.arrangements[i]; i++)
        if (begins_with(module, block, family->shared.arrangements[i]->container))
            return true;
    for (int role = 0; role < MOE4_STORED_VECTORS; role++)
        for (int i = 0; i < MOE4_MAX_ALIASES && family->vectors[role].names[i]; i++)
            if (begins_with(module, block, family->vectors[role].names[i]))
                return true;
    return false;
}

/* ---- Names. Every part comes from a table or is a number, so none is cut. ---- */

static moe4_tensor_name joined(const char *first, const char *second, const char *third) {
    moe4_tensor_name name = {0};
    if (snprintf(name.text, sizeof name.text, "%s%s%s", first, second, third) < 0)
        name.text[0] = '\0';
    return name;
}

/* The whole of a name from a family's row. */
static moe4_tensor_name placed(const locator *l, const char *listed, const char *suffix) {
    const char *beside = after(listed, MOE4_BESIDE_BLOCK);
    return joined(beside ? l->layer.text : l->block.text, beside ? beside : listed, suffix);
}

static moe4_tensor_name module_of(const locator *l, const moe4_arrangement *arrangement,
                                  const char *source, int32_t expert) {
    char number[16] = "";
    if (arrangement->numbered)
        (void)snprintf(number, sizeof number, "%d.", expert);
    return joined(placed(l, arrangement->container, number).text, source, "");
}

static moe4_status take(locator *l, const char *name) {
    if (name[0] && json_object_set_new_nocheck(l->taken, name, json_null()) != 0)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "%s: out of memory", l->shards->folder);
    return MOE4_OK;
}

/* ---- Matrices ---- */

/* One expert decides the layout, which the others must then have. */
static moe4_status add_role(locator *l, const moe4_arrangement *arrangement, const char *source,
                            moe4_matrix first) {
    int32_t experts = first.role <= MOE4_ROLE_DOWN ? (int32_t)l->config->experts : 1;
    bool dense = first.role > MOE4_ROLE_DOWN && first.role != MOE4_ROLE_ROUTER;
    first.needs_bias = dense ? l->config->dense_biased : l->config->family->biased;
    first.is_dequantized = first.role == MOE4_ROLE_ROUTER;
    first.shards = l->shards;
    first.placement.bare = arrangement->bare;
    first.module = module_of(l, arrangement, source, l->sample);
    MOE4_TRY(moe4_choose_layout(&l->config->quantization, &first));
    MOE4_TRY(moe4_fit_layout(&l->config->quantization, &l->config->quantization.block, &first));
    moe4_matrix *of_role = &l->listing->matrices[l->listing->count];
    for (int32_t expert = 0; expert < experts; expert++) {
        moe4_matrix *matrix = &l->listing->matrices[l->listing->count++];
        *matrix = first;
        matrix->expert = expert;
        matrix->module = module_of(l, arrangement, source, expert);
        MOE4_TRY(moe4_find_pieces(matrix));
        for (int piece = 0; piece < MOE4_PIECE_COUNT; piece++)
            MOE4_TRY(take(l, matrix->names[piece].text));
        if (first.may_be_static && matrix->tensors[MOE4_PIECE_INPUT_SCALE])
            first.input_scaling = MOE4_SCALING_STATIC;
    }
    for (int32_t expert = 0; expert < experts; expert++)
        of_role[expert].input_scaling = first.input_scaling;
    return MOE4_OK;
}

/* Adds gate, up and down, in the roles from `gate_role` on. */
static moe4_status add_projections(locator *l, const moe4_arrangement *arrangement,
                                   moe4_matrix_role gate_role, int64_t outer, int64_t inner) {
    const char *const *sources = arrangement->sources;
    bool gateless = l->config->family->gateless;
    bool fused = !gateless && strcmp(sources[MOE4_GATE], sources[MOE4_UP]) == 0;
    bool stacked = gate_role == MOE4_ROLE_GATE && !arrangement->numbered;
    for (int p = gateless ? MOE4_UP : MOE4_GATE; p < MOE4_PROJECTION_COUNT; p++) {
        bool shares = fused && p != MOE4_DOWN;
        moe4_matrix first = {.role = (moe4_matrix_role)((int)gate_role + p),
                             .rows = p == MOE4_DOWN ? outer : inner,
                             .columns = p == MOE4_DOWN ? inner : outer,
                             .placement = {.stack = stacked ? (int32_t)l->config->experts : 0,
                                           .parts = shares ? 2 : 1,
                                           .part = shares ? p : 0,
                                           .interleaved = shares && arrangement->interleaved,
                                           .transposed = arrangement->transposed}};
        MOE4_TRY(add_role(l, arrangement, sources[p], first));
    }
    return MOE4_OK;
}

static moe4_status add_linear(locator *l, moe4_matrix_role role, const char *name, int64_t rows,
                              int64_t columns) {
    moe4_matrix only = {.role = role, .rows = rows, .columns = columns, .placement.parts = 1};
    return add_role(l, &(moe4_arrangement){.container = ""}, name, only);
}

static int projections_present(const locator *l, const moe4_arrangement *arrangement) {
    int count = 0;
    for (int p = 0; p < MOE4_PROJECTION_COUNT; p++) {
        const char *source = arrangement->sources[p];
        count += source && moe4_has_tensors(l->shards, module_of(l, arrangement, source, l->sample),
                                            arrangement->bare);
    }
    return count;
}

/* The arrangement with the most projections there. If none is, the first says what is missing. */
static const moe4_arrangement *choose_arrangement(const locator *l,
                                                  const moe4_arrangement *const *choices) {
    const moe4_arrangement *chosen = choices[0];
    for (int i = 1; i < MOE4_MAX_CHOICES && choices[i]; i++)
        if (projections_present(l, choices[i]) > projections_present(l, chosen))
            chosen = choices[i];
    return chosen;
}

static const moe4_arrangement *find_sample(locator *l) {
    for (l->sample = 0; l->sample < l->config->experts; l->sample++) {
        const moe4_arrangement *chosen = choose_arrangement(l, l->config->family->arrangements);
        if (projections_present(l, chosen) > 0)
            return chosen;
    }
    l->sample = 0;
    return choose_arrangement(l, l->config->family->arrangements);
}

/* The shape tells, unless a matrix is square. One that is then transposed is refused by its shape.
 */
static moe4_status find_transposition(const locator *l, moe4_arrangement *arrangement) {
    const moe4_model_config *config = l->config;
    const moe4_tensor *stack;
    if (!config->family->may_be_transposed || !arrangement->bare ||
        config->hidden == config->intermediate || config->hidden == 2 * config->intermediate)
        return MOE4_OK;
    moe4_tensor_name name = module_of(l, arrangement, arrangement->sources[MOE4_GATE], 0);
    MOE4_TRY(moe4_shards_find(l->shards, name.text, &stack));
    arrangement->transposed = stack && stack->rank == 3 && stack->shape[1] == config->hidden;
    return MOE4_OK;
}

static moe4_status add_router(locator *l) {
    const moe4_model_config *config = l->config;
    const moe4_family_router *router = &config->family->router;
    const char *name = router->names[0];
    for (int i = 1; i < MOE4_MAX_ALIASES && router->names[i]; i++)
        if (moe4_has_tensors(l->shards, placed(l, router->names[i], ""), false))
            name = router->names[i];
    return add_linear(l, MOE4_ROLE_ROUTER, name, config->experts, config->hidden);
}

static int64_t length_of(const moe4_model_config *config, moe4_vector_role role) {
    switch (role) {
    case MOE4_STORED_SELECTION_BIAS:
    case MOE4_STORED_EXPERT_SCALES:
        return config->experts;
    case MOE4_STORED_TOKEN_EXPERTS:
        return config->router.top_k;
    case MOE4_STORED_NORM_SCALES:
    case MOE4_STORED_OUTPUT_NORM:
        return config->hidden;
    default:
        return config->latent ? config->latent : config->hidden;
    }
}

static moe4_status add_vector(locator *l, moe4_vector_role role) {
    const moe4_model_config *config = l->config;
    const char *const *names = config->family->vectors[role].names, *name = names[0];
    for (int i = 1; i < MOE4_MAX_ALIASES && names[i]; i++)
        if (json_object_get(l->shards->weight_map, placed(l, names[i], "").text))
            name = names[i];
    moe4_vector *vector = &l->listing->vectors[role];
    *vector = (moe4_vector){.shards = l->shards,
                            .name = placed(l, name, ""),
                            .length = length_of(config, role),
                            .ids_below = role == MOE4_STORED_TOKEN_EXPERTS ? config->experts : 0};
    MOE4_TRY(take(l, vector->name.text));
    return moe4_shards_find(l->shards, vector->name.text, &vector->tensor);
}

static moe4_status add_block(locator *l) {
    const moe4_model_config *config = l->config;
    const moe4_family *family = config->family;
    int64_t hidden = config->hidden;
    if (config->shared_width)
        MOE4_TRY(add_projections(l, choose_arrangement(l, family->shared.arrangements),
                                 MOE4_ROLE_SHARED_GATE, hidden, config->shared_width));
    if (config->shared_width && family->shared.logit)
        MOE4_TRY(add_linear(l, MOE4_ROLE_SHARED_LOGIT, family->shared.logit, 1, hidden));
    MOE4_TRY(add_router(l));
    for (moe4_vector_role role = 0; role < MOE4_STORED_VECTORS; role++)
        if (config->has_vector[role])
            MOE4_TRY(add_vector(l, role));
    if (!config->latent)
        return MOE4_OK;
    MOE4_TRY(add_linear(l, MOE4_ROLE_LATENT_IN, family->latent_names[0], config->latent, hidden));
    return add_linear(l, MOE4_ROLE_LATENT_OUT, family->latent_names[1], hidden, config->latent);
}

/* ---- What is left. A bias, AWQ's pre_quant_scale or one expert too many would otherwise be
 * dropped in silence. ---- */

static moe4_status add_unread(locator *l) {
    moe4_listing *listing = l->listing;
    listing->unread = malloc(json_object_size(l->shards->weight_map) * sizeof *listing->unread);
    if (!listing->unread)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "%s: out of memory", l->shards->folder);
    const char *name;
    json_t *file;
    json_object_foreach(l->shards->weight_map, name, file) {
        /* ModelOpt's calibration leaves "_amax" behind, which changes no result. */
        if (!after(name, l->layer.text) || moe4_matches(name, "*._amax"))
            continue;
        listing->has_block |= !in_expert_scope(after(name, l->layer.text), l->path.block);
        if (moe4_names_part_of_block(l->config->family, name, &l->path) &&
            !json_object_get(l->taken, name))
            listing->unread[listing->unread_count++] = name;
    }
    return MOE4_OK;
}

moe4_status moe4_refuse_unread(const moe4_model_config *config, const char *name) {
    const char *folder = config->folder.text, *numbered = strstr(name, ".experts.");
    if (numbered && strtol(numbered + strlen(".experts."), NULL, 10) >= config->experts)
        return MOE4_FAIL(MOE4_ERROR_FILE,
                         "%s: tensor '%s' contradicts config.json, which has %d experts", folder,
                         name, (int)config->experts);
    return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                     "%s: unsupported tensor '%s'; the result would be wrong without it", folder,
                     name);
}

static moe4_status add_all(locator *l) {
    const moe4_model_config *config = l->config;
    size_t most = (size_t)config->experts * MOE4_PROJECTION_COUNT + MOE4_ROLE_COUNT;
    l->listing->matrices = calloc(most, sizeof *l->listing->matrices);
    if (!l->listing->matrices)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "%s: out of memory", l->shards->folder);
    moe4_arrangement arrangement = *find_sample(l);
    MOE4_TRY(find_transposition(l, &arrangement));
    MOE4_TRY(add_projections(l, &arrangement, MOE4_ROLE_GATE,
                             config->latent ? config->latent : config->hidden,
                             config->intermediate));
    MOE4_TRY(add_block(l));
    return add_unread(l);
}

moe4_status moe4_locate_layer(moe4_shards *shards, moe4_layer_path path, moe4_listing *listing) {
    locator l = {.shards = shards,
                 .config = &listing->config,
                 .path = path,
                 .taken = json_object(),
                 .listing = listing};
    (void)snprintf(l.layer.text, sizeof l.layer.text, "%s%ld.", path.prefix, path.layer);
    l.block = joined(l.layer.text, path.block, "");
    moe4_status status = add_all(&l);
    json_decref(l.taken);
    return status;
}

void moe4_listing_free(moe4_listing *listing) {
    free(listing->matrices);
    free((void *)listing->unread);
    *listing = (moe4_listing){0};
}

static bool listing_reads(const void *reader, const moe4_mapped_file *file) {
    const moe4_listing *listing = reader;
    for (const moe4_matrix *m = listing->matrices; m < listing->matrices + listing->count; m++)
        for (int piece = 0; piece < MOE4_PIECE_COUNT; piece++)
            if (m->tensors[piece] && moe4_file_holds(file, m->tensors[piece]->data))
                return true;
    for (const moe4_vector *v = listing->vectors; v < listing->vectors + MOE4_STORED_VECTORS; v++)
        if (v->tensor && moe4_file_holds(file, v->tensor->data))
            return true;
    return false;
}

moe4_status moe4_check_listing_files(const moe4_listing *listing) {
    return moe4_check_mapped_files(listing_reads, listing);
}
