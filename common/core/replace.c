/* Replaces a layer's weights where they lie, so that captured graphs stay valid. The new weights
 * are first built into a layer of their own, so nothing changes unless all of them are sound. */
#include "common/base/check.h"
#include "common/base/sized.h"
#include "common/core/block.h"

#include <string.h>

#define CHECK_SAME(name, field)                                                                    \
    do {                                                                                           \
        if (ours->field != theirs->field)                                                          \
            return differs(name);                                                                  \
    } while (0)

static const char *const part_names[MOE4_PART_COUNT] = {[MOE4_PART_ROUTER] = "router",
                                                        [MOE4_PART_SHARED] = "shared",
                                                        [MOE4_PART_SHARED_GATE] = "shared_gate",
                                                        [MOE4_PART_LATENT_IN] = "latent_in",
                                                        [MOE4_PART_LATENT_OUT] = "latent_out"};

static moe4_status differs(const char *name) {
    return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                     "%s is not as in the layer, of which only the values can be replaced", name);
}

static moe4_status check_bank(const moe4_bank *ours, const moe4_bank *theirs, bool has_segments) {
    CHECK_SAME("experts", experts);
    CHECK_SAME("rows", rows);
    CHECK_SAME("columns", columns);
    CHECK_SAME("format", format);
    CHECK_SAME("group_size", group_size);
    CHECK_SAME("group_rows", group_rows);
    CHECK_SAME("scale_dtype", scale_dtype);
    if (has_segments)
        CHECK_SAME("input_scaling", input_scaling);
    if (!ours->scales != !theirs->scales)
        return differs("scales");
    return !ours->biases == !theirs->biases ? MOE4_OK : differs("biases");
}

static moe4_status check_constants(moe4_constants old, moe4_constants new) {
    const moe4_constants *ours = &old, *theirs = &new;
    CHECK_SAME("activation_limit", limit);
    CHECK_SAME("activation_up_limit", up_limit);
    CHECK_SAME("activation_alpha", alpha);
    CHECK_SAME("activation_offset", offset);
    return MOE4_OK;
}

static moe4_status check_experts(const moe4_layer *ours, const moe4_layer *theirs) {
    CHECK_SAME("variant", variant);
    CHECK_SAME("activation", activation);
    MOE4_TRY(check_constants(moe4_constants_of(ours->activation, ours->constants),
                             moe4_constants_of(theirs->activation, theirs->constants)));
    CHECK_SAME("gate", has_gate);
    CHECK_SAME("weights_scale_input", weights_scale_input);
    CHECK_SAME("first_expert", first_expert);
    for (moe4_projection p = 0; p < MOE4_PROJECTION_COUNT; p++)
        MOE4_TRY(moe4_in_context(moe4_projection_names[p],
                                 check_bank(&ours->banks[p], &theirs->banks[p],
                                            moe4_layer_traits(ours, p).has_segments)));
    CHECK_SAME("whether gate and up have equal input scales", gate_with_up);
    return MOE4_OK;
}

static moe4_status check_router(const moe4_block *ours, const moe4_block *theirs) {
    CHECK_SAME("norm_epsilon", norm_epsilon);
    CHECK_SAME("needs_router_x", needs_router_x);
    CHECK_SAME("top_k", routing.dims[MOE4_DIM_TOP_K]);
    for (int setting = 0; setting < MOE4_SETTING_COUNT; setting++)
        CHECK_SAME(moe4_operators[MOE4_OP_TOP_K]->settings[setting].name,
                   routing.settings[setting]);
    CHECK_SAME("the size of token_experts", vector_bytes[MOE4_VECTOR_TOKEN_EXPERTS]);
    for (int vector = 0; vector < MOE4_VECTOR_BLOCK_NORMS; vector++)
        CHECK_SAME("the set of its vectors", vector_bytes[vector]);
    return MOE4_OK;
}

static moe4_status check_block(const moe4_block *ours, const moe4_block *theirs) {
    for (int norm = 0; norm < MOE4_NORM_COUNT; norm++) {
        CHECK_SAME(moe4_norm_names[norm], vector_bytes[MOE4_VECTOR_BLOCK_NORMS + norm]);
        CHECK_SAME(moe4_norm_names[norm], norms[norm].epsilon);
        CHECK_SAME(moe4_norm_names[norm], norms[norm].scales_first);
    }
    return moe4_in_context("router", check_router(ours, theirs));
}

static moe4_status check_alike(const moe4_layer *ours, const moe4_layer *theirs) {
    MOE4_TRY(check_experts(ours, theirs));
    if (!ours->missing_parts != !theirs->missing_parts)
        return differs("missing_parts");
    for (moe4_block_part part = 0; part < MOE4_PART_COUNT; part++) {
        const moe4_layer *old = moe4_part_of(ours, part), *new = moe4_part_of(theirs, part);
        if (!old != !new)
            return differs(part_names[part]);
        if (old)
            MOE4_TRY(moe4_in_context(part_names[part], check_experts(old, new)));
    }
    if (!ours->block != !theirs->block)
        return differs("the set of norms");
    return ours->block ? check_block(ours->block, theirs->block) : MOE4_OK;
}

/* `from` is left with the old banks, and frees them. */
static moe4_status take_experts(moe4_layer *layer, moe4_layer *from) {
    moe4_layer old = *layer;
    memcpy(layer->banks, from->banks, sizeof layer->banks);
    memcpy(from->banks, old.banks, sizeof from->banks);
    return layer->device_bytes ? layer->device->table->copy(layer->device, layer->memory,
                                                            from->memory, layer->device_bytes)
                               : MOE4_OK;
}

static moe4_status take_weights(moe4_layer *layer, moe4_layer *from) {
    moe4_block *block = layer->block;
    MOE4_TRY(take_experts(layer, from));
    for (int part = 0; block && part < MOE4_PART_COUNT; part++)
        if (block->parts[part])
            MOE4_TRY(take_experts(block->parts[part], from->block->parts[part]));
    for (int vector = 0; block && vector < MOE4_VECTOR_COUNT; vector++)
        if (block->vectors[vector])
            MOE4_TRY(layer->device->table->copy(layer->device, block->vectors[vector],
                                                from->block->vectors[vector],
                                                block->vector_bytes[vector]));
    return MOE4_OK;
}

moe4_status moe4_layer_replace(moe4_layer *layer, const moe4_layer_desc *desc) {
    moe4_layer_desc ours, shared;
    moe4_layer *fresh = NULL;
    MOE4_TRY(moe4_check_pointer("layer", layer));
    MOE4_TRY(MOE4_READ_SIZED(moe4_layer_desc, latent_out, desc, &ours));
    ours.memory = NULL;
    if (ours.shared) {
        MOE4_TRY(moe4_in_context(
            "shared", MOE4_READ_SIZED(moe4_layer_desc, latent_out, ours.shared, &shared)));
        shared.memory = NULL;
        ours.shared = &shared;
    }
    MOE4_TRY(moe4_layer_create(layer->device, &ours, &fresh));
    moe4_status status = check_alike(layer, fresh);
    if (status == MOE4_OK)
        status = take_weights(layer, fresh);
    moe4_layer_destroy(fresh);
    return status;
}
