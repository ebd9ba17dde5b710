/* Builds and checks the parts of a block. */
#include "common/base/check.h"
#include "common/base/sized.h"
#include "common/core/block.h"
#include "common/core/routing.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

const char *const moe4_norm_names[MOE4_NORM_COUNT] = {"latent_in_norm", "expert_norm",
                                                      "latent_out_norm", "output_norm"};

static bool has_block(const moe4_layer_desc *desc) {
    return desc->router || desc->shared || desc->shared_gate || desc->latent_in ||
           desc->latent_out || desc->latent_in_norm || desc->expert_norm || desc->latent_out_norm ||
           desc->output_norm;
}

static moe4_status check_takes_x(const moe4_layer *layer, const char *name, int64_t columns) {
    return moe4_check_equal(name, columns, "the width of x", moe4_block_hidden(layer));
}

static moe4_status add_linear(moe4_block *block, moe4_block_part part, const char *name,
                              const moe4_bank *bank) {
    return moe4_in_context(name, moe4_linear_create(block->device, bank, &block->parts[part]));
}

static moe4_status add_latent(moe4_layer *layer, const moe4_layer_desc *desc) {
    moe4_block *block = layer->block;
    if (!desc->latent_in || !desc->latent_out)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "latent_in and latent_out come together or not at all");
    MOE4_TRY(add_linear(block, MOE4_PART_LATENT_IN, "latent_in", desc->latent_in));
    MOE4_TRY(add_linear(block, MOE4_PART_LATENT_OUT, "latent_out", desc->latent_out));
    const moe4_bank *in = desc->latent_in, *out = desc->latent_out;
    MOE4_TRY(moe4_check_equal("latent_in.rows", in->rows, "up.columns", layer->hidden));
    MOE4_TRY(moe4_check_equal("latent_out.columns", out->columns, "down.rows", layer->hidden));
    return moe4_check_equal("latent_out.rows", out->rows, "latent_in.columns", in->columns);
}

static moe4_status add_shared(moe4_layer *layer, const moe4_layer_desc *callers) {
    moe4_layer **shared = &layer->block->parts[MOE4_PART_SHARED];
    MOE4_READ_ARGS(moe4_layer_desc, latent_out, callers, desc);
    if (has_block(&desc) || desc.weights_scale_input || desc.first_expert)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "it sees every token, so it takes no router, shared "
                                              "expert, latent projection, norm, first_expert or "
                                              "weights_scale_input");
    MOE4_TRY(moe4_layer_create(layer->device, callers, shared));
    MOE4_TRY(moe4_check_range("up.experts", (*shared)->experts, 1, 1));
    return check_takes_x(layer, "up.columns", (*shared)->hidden);
}

static moe4_status add_shared_gate(moe4_layer *layer, const moe4_bank *bank) {
    moe4_block *block = layer->block;
    if (!block->parts[MOE4_PART_SHARED])
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "shared_gate is set, but shared is NULL");
    MOE4_TRY(add_linear(block, MOE4_PART_SHARED_GATE, "shared_gate", bank));
    MOE4_TRY(moe4_check_range("shared_gate.rows", bank->rows, 1, 1));
    return check_takes_x(layer, "shared_gate.columns", bank->columns);
}

static moe4_status upload_vector(moe4_block *block, moe4_block_vector vector, const void *values,
                                 size_t bytes) {
    MOE4_TRY(moe4_device_alloc(block->device, bytes, &block->vectors[vector]));
    block->vector_bytes[vector] = bytes;
    block->device_bytes += block->device->is_gpu ? bytes : 0;
    return moe4_device_upload(block->device, block->vectors[vector], values, bytes);
}

/* Gives the device `values`, which may be NULL, each divided by `divisor`. */
static moe4_status add_vector(moe4_block *block, moe4_block_vector vector, const char *name,
                              const float *values, int64_t count, float divisor) {
    if (!values)
        return MOE4_OK;
    MOE4_TRY(moe4_check_alignment(name, values, sizeof *values));
    for (int64_t i = 0; i < count; i++)
        if (!isfinite(values[i]))
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s[%" PRId64 "] is not finite (%g)", name, i,
                             (double)values[i]);
    size_t bytes = (size_t)count * sizeof *values;
    float *quotients = malloc(bytes);
    if (!quotients)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for %s", name);
    for (int64_t i = 0; i < count; i++)
        quotients[i] = values[i] / divisor;
    moe4_status status = upload_vector(block, vector, quotients, bytes);
    free(quotients);
    return status;
}

static moe4_status check_epsilon(const char *name, float epsilon) {
    if (!isfinite(epsilon) || epsilon < 0)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s is %g, but must be finite and 0 or more", name,
                         (double)epsilon);
    return MOE4_OK;
}

static moe4_status add_ones(moe4_block *block, moe4_block_vector vector, int64_t count) {
    float *ones = malloc((size_t)count * sizeof *ones);
    if (!ones)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for scales");
    for (int64_t i = 0; i < count; i++)
        ones[i] = 1;
    moe4_status status = upload_vector(block, vector, ones, (size_t)count * sizeof *ones);
    free(ones);
    return status;
}

static moe4_status add_norm(moe4_layer *layer, moe4_block_norm which, const moe4_norm *callers) {
    moe4_block *block = layer->block;
    moe4_block_vector vector = (moe4_block_vector)(MOE4_VECTOR_BLOCK_NORMS + (int)which);
    int64_t width = which == MOE4_NORM_OUTPUT ? moe4_block_hidden(layer) : layer->hidden;
    MOE4_READ_ARGS(moe4_norm, scales_first, callers, norm);
    if ((which == MOE4_NORM_LATENT_IN || which == MOE4_NORM_LATENT_OUT) &&
        !block->parts[MOE4_PART_LATENT_IN])
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "the block has no latent projections");
    MOE4_TRY(check_epsilon("epsilon", norm.epsilon));
    MOE4_TRY(norm.scales ? add_vector(block, vector, "scales", norm.scales, width, 1)
                         : add_ones(block, vector, width));
    norm.scales = block->vectors[vector];
    norm.scales_first = norm.scales_first != 0;
    block->norms[which] = norm;
    return MOE4_OK;
}

static moe4_status add_token_experts(moe4_block *block, const moe4_router *router) {
    const int32_t *table = router->token_experts;
    if (!table)
        return router->vocabulary ? moe4_check_pointer("token_experts", table) : MOE4_OK;
    if (router->selection_bias || router->groups)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "token_experts makes the choice, so it takes no selection_bias or groups");
    MOE4_TRY(moe4_check_range("vocabulary", router->vocabulary, 1, MOE4_MAX_VOCABULARY));
    MOE4_TRY(moe4_check_alignment("token_experts", table, sizeof *table));
    int64_t count = router->vocabulary * router->top_k, last = router->logits->rows - 1;
    for (int64_t i = 0; i < count; i++)
        if (table[i] < 0 || table[i] > last)
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                             "token_experts[%" PRId64 ", %" PRId64 "] is %" PRId32
                             ", but must be from 0 to %" PRId64,
                             i / router->top_k, i % router->top_k, table[i], last);
    block->vocabulary = router->vocabulary;
    return upload_vector(block, MOE4_VECTOR_TOKEN_EXPERTS, table, (size_t)count * sizeof *table);
}

static moe4_status read_routing(moe4_layer *layer, const moe4_router *router, int64_t rows) {
    MOE4_TRY(moe4_check_range("logits.rows", rows, 1, MOE4_MAX_EXPERTS));
    int64_t last_expert = (int64_t)layer->first_expert + layer->experts - 1;
    if (last_expert >= rows)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "logits.rows is %" PRId64 ", but the layer holds expert %" PRId64, rows,
                         last_expert);
    MOE4_TRY(check_epsilon("norm_epsilon", router->norm_epsilon));
    layer->block->needs_router_x = router->needs_router_x != 0;
    layer->block->norm_epsilon = router->norm_epsilon;
    layer->block->routing =
        moe4_top_k_call(&(moe4_top_k_args){.experts = (int32_t)rows,
                                           .top_k = router->top_k,
                                           .dtype = MOE4_F32,
                                           .scoring = router->scoring,
                                           .normalize = router->normalize,
                                           .groups = router->groups,
                                           .top_groups = router->top_groups,
                                           .scale = router->scale,
                                           .groups_by_best = router->groups_by_best,
                                           .bias_on_logits = router->bias_on_logits,
                                           .logit_cap = router->logit_cap,
                                           .sum_epsilon = router->sum_epsilon});
    moe4_signature signature;
    return moe4_resolve(&layer->block->routing, &signature);
}

static moe4_status add_router(moe4_layer *layer, const moe4_router *callers) {
    moe4_block *block = layer->block;
    MOE4_READ_ARGS(moe4_router, needs_router_x, callers, router);
    MOE4_TRY(moe4_in_context("logits", moe4_logits_create(block->device, router.logits,
                                                          &block->parts[MOE4_PART_ROUTER])));
    int64_t rows = router.logits->rows, columns = router.logits->columns;
    MOE4_TRY(check_takes_x(layer, "logits.columns", columns));
    MOE4_TRY(read_routing(layer, &router, rows));
    MOE4_TRY(add_token_experts(block, &router));
    MOE4_TRY(add_vector(block, MOE4_VECTOR_SELECTION_BIAS, "selection_bias", router.selection_bias,
                        rows, 1));
    MOE4_TRY(add_vector(block, MOE4_VECTOR_EXPERT_SCALES, "expert_scales", router.expert_scales,
                        rows, 1));
    return add_vector(block, MOE4_VECTOR_NORM_WEIGHTS, "norm_scales", router.norm_scales, columns,
                      sqrtf((float)columns));
}

moe4_status moe4_block_create(moe4_layer *layer, const moe4_layer_desc *desc) {
    if (!has_block(desc))
        return MOE4_OK;
    moe4_block *block = layer->block = calloc(1, sizeof *block);
    if (!block)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for a block");
    block->device = layer->device;
    if (desc->latent_in || desc->latent_out) /* first, since it sets the width of x */
        MOE4_TRY(add_latent(layer, desc));
    if (desc->router)
        MOE4_TRY(moe4_in_context("router", add_router(layer, desc->router)));
    if (desc->shared)
        MOE4_TRY(moe4_in_context("shared", add_shared(layer, desc->shared)));
    if (desc->shared_gate)
        MOE4_TRY(add_shared_gate(layer, desc->shared_gate));
    const moe4_norm *norms[MOE4_NORM_COUNT] = {desc->latent_in_norm, desc->expert_norm,
                                               desc->latent_out_norm, desc->output_norm};
    for (moe4_block_norm norm = 0; norm < MOE4_NORM_COUNT; norm++)
        if (norms[norm])
            MOE4_TRY(moe4_in_context(moe4_norm_names[norm], add_norm(layer, norm, norms[norm])));
    for (int part = 0; part < MOE4_PART_COUNT; part++)
        block->device_bytes += block->parts[part] ? block->parts[part]->device_bytes : 0;
    return MOE4_OK;
}

void moe4_block_destroy(moe4_block *block) {
    if (!block)
        return;
    for (int part = 0; part < MOE4_PART_COUNT; part++)
        moe4_layer_destroy(block->parts[part]);
    for (int vector = 0; vector < MOE4_VECTOR_COUNT; vector++)
        moe4_device_free(block->device, block->vectors[vector]);
    free(block);
}
