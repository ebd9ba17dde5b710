#include "checkpoint/loaded_layer.h"

#include "common/base/check.h"
#include "common/base/mapped_file.h"

#include <string.h>

static const char *first_unread(const moe4_family *family, const moe4_listing *listing,
                                bool routed) {
    moe4_layer_path path;
    for (size_t i = 0; i < listing->unread_count; i++)
        if (moe4_names_an_expert(family, listing->unread[i], &path) == routed)
            return listing->unread[i];
    return NULL;
}

/* Loads the routed experts, or else all the other roles but the router. */
static moe4_status load_roles(const moe4_model_config *config, bool routed,
                              moe4_loaded_layer *layer) {
    const moe4_listing *listing = &layer->listing;
    moe4_status status = MOE4_OK;
    for (size_t i = 0; i < listing->count && status == MOE4_OK; i++) {
        const moe4_matrix *matrix = &listing->matrices[i];
        if (matrix->expert == 0 && (matrix->role <= MOE4_ROLE_DOWN) == routed &&
            matrix->role != MOE4_ROLE_ROUTER)
            status = moe4_load_bank(matrix, routed ? (int32_t)config->experts : 1, &layer->arena,
                                    &layer->banks[matrix->role]);
    }
    const char *unread = first_unread(config->family, listing, routed);
    if (!unread)
        return status;
    if (status == MOE4_OK)
        return moe4_refuse_unread(config, unread);
    /* What seems to be missing is often there, in a layout that moe4 does not know. */
    return MOE4_FAIL(status, "%s; the layer has '%s', which moe4 does not read", moe4_last_error(),
                     unread);
}

static const moe4_bank *bank_of(const moe4_loaded_layer *layer, int role) {
    return layer->banks[role].weights ? &layer->banks[role] : NULL;
}

static moe4_layer_desc experts_of(moe4_config_activation activation, const moe4_loaded_layer *layer,
                                  int gate_role) {
    return (moe4_layer_desc){.size = sizeof(moe4_layer_desc),
                             .gate = bank_of(layer, gate_role),
                             .up = bank_of(layer, gate_role + MOE4_UP),
                             .down = bank_of(layer, gate_role + MOE4_DOWN),
                             .activation = activation.kind,
                             .activation_limit = activation.limit,
                             .activation_up_limit = activation.up_limit,
                             .activation_alpha = activation.alpha};
}

static moe4_status load_norm(const moe4_model_config *config, int role, moe4_loaded_layer *layer) {
    const moe4_family_vector *row = &config->family->vectors[role];
    const moe4_vector *vector = &layer->listing.vectors[role];
    moe4_norm *norm = &layer->norms[role];
    *norm = (moe4_norm){sizeof *norm, NULL, config->epsilons[role], row->scales_first};
    MOE4_TRY(moe4_load_vector(vector, &layer->arena, &norm->scales));
    for (int64_t i = 0; norm->scales && row->less_one && i < vector->length; i++)
        ((float *)norm->scales)[i] += 1;
    return MOE4_OK;
}

static const moe4_norm *norm_of(const moe4_loaded_layer *layer, int role) {
    return layer->norms[role].scales ? &layer->norms[role] : NULL;
}

static bool has_dense_parts(const moe4_model_config *config) {
    bool has_any = config->shared_width || (config->latent && config->latent != config->hidden);
    for (int role = MOE4_STORED_LATENT_IN_NORM; role < MOE4_STORED_VECTORS; role++)
        has_any |= config->has_vector[role];
    return has_any;
}

/* The shared expert, latent projections and norms, which a block with given routes needs too. */
static moe4_status load_dense_parts(const moe4_model_config *config, moe4_loaded_layer *layer) {
    MOE4_TRY(moe4_check_shared_width(config));
    MOE4_TRY(load_roles(config, false, layer));
    for (int role = MOE4_STORED_LATENT_IN_NORM; role < MOE4_STORED_VECTORS; role++)
        MOE4_TRY(load_norm(config, role, layer));
    moe4_layer_desc *desc = &layer->desc;
    layer->shared = experts_of(config->shared_activation, layer, MOE4_ROLE_SHARED_GATE);
    desc->shared = config->shared_width ? &layer->shared : NULL;
    desc->shared_gate = bank_of(layer, MOE4_ROLE_SHARED_LOGIT);
    desc->latent_in = bank_of(layer, MOE4_ROLE_LATENT_IN);
    desc->latent_out = bank_of(layer, MOE4_ROLE_LATENT_OUT);
    desc->latent_in_norm = norm_of(layer, MOE4_STORED_LATENT_IN_NORM);
    desc->expert_norm = norm_of(layer, MOE4_STORED_EXPERT_NORM);
    desc->latent_out_norm = norm_of(layer, MOE4_STORED_LATENT_OUT_NORM);
    desc->output_norm = norm_of(layer, MOE4_STORED_OUTPUT_NORM);
    layer->lacks_dense_parts = false;
    return MOE4_OK;
}

static moe4_status load_block(const moe4_model_config *config, moe4_loaded_layer *layer) {
    const moe4_matrix *logits = layer->listing.matrices;
    while (logits->role != MOE4_ROLE_ROUTER)
        logits++;
    if (!layer->listing.has_block)
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s: the router's tensor '%s' is missing",
                         config->folder.text, logits->names[MOE4_PIECE_WEIGHTS].text);
    /* An unsupported setting is told first, since it often explains why a tensor is missing. */
    moe4_status status = load_dense_parts(config, layer);
    if (status != MOE4_ERROR_MEMORY)
        MOE4_TRY(moe4_check_router_settings(config));
    MOE4_TRY(status);
    MOE4_TRY(moe4_load_bank(logits, 1, &layer->arena, &layer->banks[MOE4_ROLE_ROUTER]));

    moe4_router *router = &layer->router;
    *router = config->router;
    router->logits = bank_of(layer, MOE4_ROLE_ROUTER);
    if (config->logit_factor != 0)
        *(float *)router->logits->global_scales *= config->logit_factor;
    const moe4_vector *stored = layer->listing.vectors;
    const float **vectors[] = {&router->selection_bias, &router->expert_scales,
                               &router->norm_scales};
    for (int role = 0; role <= MOE4_STORED_NORM_SCALES; role++)
        MOE4_TRY(moe4_load_vector(&stored[role], &layer->arena, vectors[role]));
    MOE4_TRY(moe4_load_table(&stored[MOE4_STORED_TOKEN_EXPERTS], &layer->arena, router));
    layer->desc.router = router;
    return MOE4_OK;
}

/* Visits the data of the matrices' pieces from `first` on. A stack counts once for each role. */
static void visit_tensors(const moe4_listing *listing, int first,
                          void (*visit)(const void *data, size_t bytes)) {
    for (size_t i = 0; i < listing->count; i++) {
        const moe4_matrix *matrix = &listing->matrices[i];
        bool is_first_user = matrix->expert == 0 || !matrix->placement.stack;
        for (int piece = first; piece < MOE4_PIECE_COUNT && is_first_user; piece++)
            if (matrix->tensors[piece])
                visit(matrix->tensors[piece]->data, matrix->tensors[piece]->bytes);
    }
}

moe4_status moe4_loaded_layer_fill(moe4_loaded_layer *layer) {
    const moe4_model_config *config = &layer->listing.config;
    /* Everything but the weights is about to be read. */
    visit_tensors(&layer->listing, MOE4_PIECE_SCALES, moe4_fetch_pages);
    MOE4_TRY(load_roles(config, true, layer));
    layer->desc = experts_of(config->activation, layer, MOE4_ROLE_GATE);
    layer->lacks_dense_parts = has_dense_parts(config);
    layer->desc.weights_scale_input = config->family->weights_scale_input;
    layer->block_status = load_block(config, layer);
    if (layer->block_status == MOE4_OK || layer->block_status == MOE4_ERROR_MEMORY)
        return layer->block_status;
    const char *why = moe4_last_error();
    layer->block_message = moe4_arena_copy(&layer->arena, why, strlen(why) + 1);
    if (layer->lacks_dense_parts)
        layer->desc.missing_parts = layer->block_message;
    return layer->block_message ? MOE4_OK : MOE4_ERROR_MEMORY;
}

void moe4_loaded_layer_release(moe4_loaded_layer *layer) {
    visit_tensors(&layer->listing, MOE4_PIECE_WEIGHTS, moe4_drop_pages);
    moe4_listing_free(&layer->listing);
    moe4_arena_free(&layer->arena);
    *layer = (moe4_loaded_layer){0};
}
