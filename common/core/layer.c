#include "common/core/layer.h"

#include "common/base/check.h"
#include "common/base/float_mode.h"
#include "common/base/sized.h"
#include "common/core/bank.h"
#include "common/core/block.h"
#include "common/core/device.h"
#include "common/core/layer_files.h"
#include "common/core/peer_layer.h"
#include "common/numeric/e4m3_quantize.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MEMORY_ALIGNMENT = 128 };

static moe4_status check_banks_agree(const moe4_layer *draft) {
    const moe4_bank *gate = &draft->banks[MOE4_GATE];
    const moe4_bank *up = &draft->banks[MOE4_UP];
    const moe4_bank *down = &draft->banks[MOE4_DOWN];
    if (draft->has_gate) {
        MOE4_TRY(moe4_check_equal("gate.experts", gate->experts, "up.experts", up->experts));
        MOE4_TRY(moe4_check_equal("gate.rows", gate->rows, "up.rows", up->rows));
        MOE4_TRY(moe4_check_equal("gate.in_gpu_memory", !!gate->in_gpu_memory, "up.in_gpu_memory",
                                  !!up->in_gpu_memory));
        MOE4_TRY(moe4_check_equal("gate.columns", gate->columns, "up.columns", up->columns));
    }
    MOE4_TRY(moe4_check_equal("down.experts", down->experts, "up.experts", up->experts));
    MOE4_TRY(moe4_check_equal("down.rows", down->rows, "up.columns", up->columns));
    return moe4_check_equal("down.columns", down->columns, "up.rows", up->rows);
}

/* A segment has one scale of weights, and gate and up have one quantized input. */
static moe4_status check_segments(const moe4_layer *draft, moe4_projection projection) {
    const moe4_bank *bank = &draft->banks[projection];
    moe4_input_scaling ups = draft->banks[MOE4_UP].input_scaling;
    if (projection == MOE4_GATE && bank->input_scaling != ups)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "input_scaling is %s and up's is %s, but in variant %s they read one "
                         "quantized input",
                         moe4_input_scaling_names[bank->input_scaling],
                         moe4_input_scaling_names[ups], draft->variant->name);
    if (bank->format == MOE4_FORMAT_MXFP4)
        return moe4_bank_check_folding(bank);
    if (bank->group_size && bank->group_size < MOE4_SEGMENT_COLUMNS)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "group_size is %" PRId32 ", but variant %s needs scales that span %d "
                         "columns or more. Variant w4a16 runs this layer",
                         bank->group_size, draft->variant->name, MOE4_SEGMENT_COLUMNS);
    return MOE4_OK;
}

static moe4_status check_projection(const moe4_layer *draft, moe4_projection projection) {
    const moe4_bank *bank = &draft->banks[projection];
    const char *variant = draft->variant->name;
    moe4_rule_traits traits = moe4_layer_traits(draft, projection);
    if (!moe4_variant_takes_format(draft->variant, bank->format))
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "format is %s, but variant %s takes only %s",
                         moe4_formats[bank->format].name, variant,
                         draft->variant->recipe->only_format->name);
    if (bank->in_gpu_memory && !draft->device->is_gpu)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "its weights are in a GPU's memory, which the CPU cannot read");
    MOE4_TRY(moe4_check_layer_files(draft));
    MOE4_TRY(moe4_bank_check_experts(bank));
    if (traits.has_segments && !draft->variant->peer)
        MOE4_TRY(check_segments(draft, projection));
    if (moe4_layer_uses_input_scales(draft, projection))
        MOE4_TRY(moe4_bank_check_input_scales(bank, variant));
    for (int32_t expert = 0; expert < bank->experts; expert++)
        if (!isfinite(moe4_layer_alpha(draft, projection, expert)))
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                             "expert %" PRId32 ": the global scale%s is too large: alpha, %g times "
                             "it, overflows f32",
                             expert, traits.input_scale_in_alpha ? " times the input scale" : "",
                             (double)moe4_formats[bank->format].alpha_factor);
    return MOE4_OK;
}

static moe4_status read_activation(const moe4_layer_desc *desc, moe4_layer *draft) {
    MOE4_TRY(moe4_check_activation(desc));
    draft->activation = desc->activation;
    draft->constants = (moe4_constants){desc->activation_limit, desc->activation_up_limit,
                                        desc->activation_alpha, desc->activation_offset};
    draft->gating = moe4_gating_of(draft->activation, draft->constants);
    return MOE4_OK;
}

/* Fills `draft`, whose banks still borrow the caller's arrays, and takes no memory. */
static moe4_status read_desc(const moe4_layer_desc *desc, moe4_layer *draft) {
    MOE4_TRY(moe4_check_range("reserved", desc->reserved, 0, 0));
    MOE4_TRY(read_activation(desc, draft));
    MOE4_TRY(moe4_find_any_variant(desc->variant, &draft->variant));
    draft->has_gate = desc->gate != NULL;
    draft->weights_scale_input = desc->weights_scale_input != 0;

    const moe4_bank *given[MOE4_PROJECTION_COUNT] = {desc->gate, desc->up, desc->down};
    moe4_bank *banks = draft->banks;
    moe4_projection first = draft->has_gate ? MOE4_GATE : MOE4_UP;
    for (moe4_projection p = first; p < MOE4_PROJECTION_COUNT; p++)
        MOE4_TRY(moe4_in_context(moe4_projection_names[p], moe4_bank_read(given[p], &banks[p])));
    MOE4_TRY(check_banks_agree(draft));

    draft->experts = banks[MOE4_UP].experts;
    draft->first_expert = desc->first_expert;
    draft->hidden = banks[MOE4_UP].columns;
    draft->intermediate = banks[MOE4_UP].rows;
    MOE4_TRY(
        moe4_check_range("first_expert", desc->first_expert, 0, INT32_MAX - (draft->experts - 1)));
    if (draft->variant->peer) {
        MOE4_TRY(moe4_check_peer_layer(draft));
        MOE4_TRY(moe4_check_peer_release(draft, desc->variant));
    }
    if (moe4_peer_rules_of(draft->variant) && desc->expert_norm)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "variant %s combines its routes itself, so it takes no expert_norm",
                         draft->variant->name);
    for (moe4_projection p = first; p < MOE4_PROJECTION_COUNT; p++)
        MOE4_TRY(moe4_in_context(moe4_projection_names[p], check_projection(draft, p)));
    return MOE4_OK;
}

static moe4_status measure(moe4_layer *draft) {
    const moe4_device_table *table = draft->device->table;
    return table->measure_layer ? table->measure_layer(draft) : MOE4_OK;
}

static moe4_status find_memory(moe4_layer *layer, const moe4_layer_desc *desc) {
    if (!layer->device_bytes || !desc->memory) {
        layer->owns_memory = true;
        return moe4_device_alloc(layer->device, layer->device_bytes, &layer->memory);
    }
    if (desc->memory_bytes < layer->device_bytes)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "memory_bytes is %zu, but this layer needs %zu",
                         desc->memory_bytes, layer->device_bytes);
    layer->memory = desc->memory;
    return moe4_check_alignment("memory", desc->memory, MEMORY_ALIGNMENT);
}

/* This and the builders below may fail with a layer, which `create` then destroys. */
static moe4_status prepare(moe4_layer *draft, const moe4_layer_desc *desc, moe4_layer **created) {
    const moe4_device_table *table = draft->device->table;
    MOE4_TRY(measure(draft));
    moe4_layer *layer = *created = malloc(sizeof *layer);
    if (!layer)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for a layer");
    *layer = *draft;
    memset(layer->banks, 0, sizeof layer->banks); /* so that no array of the caller's is freed */
    for (moe4_projection p = 0; p < MOE4_PROJECTION_COUNT; p++)
        if (moe4_layer_has(draft, p))
            MOE4_TRY(moe4_bank_copy(&draft->banks[p], &layer->banks[p]));
    MOE4_TRY(find_memory(layer, desc));
    return table->prepare_layer ? table->prepare_layer(layer) : MOE4_OK;
}

static moe4_status build_layer(moe4_device *device, const void *callers, moe4_layer **layer) {
    moe4_layer draft = {.device = device};
    MOE4_READ_ARGS(moe4_layer_desc, latent_out, callers, desc);
    MOE4_TRY(read_desc(&desc, &draft));
    MOE4_TRY(prepare(&draft, &desc, layer));
    if (desc.missing_parts && !((*layer)->missing_parts = strdup(desc.missing_parts)))
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for a layer");
    return moe4_block_create(*layer, &desc);
}

moe4_status moe4_layer_memory_size(moe4_device *device, const moe4_layer_desc *desc,
                                   size_t *bytes) {
    moe4_layer draft = {.device = device};
    MOE4_TRY(moe4_check_pointer("bytes", bytes));
    *bytes = 0;
    MOE4_TRY(moe4_check_pointer("device", device));
    MOE4_READ_ARGS(moe4_layer_desc, latent_out, desc, ours);
    moe4_float_mode mode = moe4_float_mode_enter(); /* as in `create`, which must agree */
    moe4_status status = read_desc(&ours, &draft);
    if (status == MOE4_OK)
        status = measure(&draft);
    moe4_float_mode_leave(mode);
    *bytes = draft.device_bytes;
    return status;
}

static moe4_status build_matrix(moe4_device *device, const moe4_bank *callers, bool is_router,
                                moe4_layer **layer) {
    moe4_layer draft = {
        .device = device, .variant = &moe4_variants[0], .is_linear = true, .experts = 1};
    moe4_bank *bank = &draft.banks[MOE4_DOWN];
    MOE4_TRY(moe4_bank_read_matrix(callers, is_router, bank));
    if (bank->format == MOE4_FORMAT_F32)
        draft.variant = &moe4_f32_router_variant;
    MOE4_TRY(check_projection(&draft, MOE4_DOWN));
    draft.hidden = bank->rows;
    draft.intermediate = bank->columns;
    return prepare(&draft, &(moe4_layer_desc){0}, layer);
}

static moe4_status build_linear(moe4_device *device, const void *callers, moe4_layer **layer) {
    return build_matrix(device, callers, false, layer);
}

static moe4_status build_logits(moe4_device *device, const void *callers, moe4_layer **layer) {
    return build_matrix(device, callers, true, layer);
}

typedef moe4_status build_fn(moe4_device *device, const void *callers, moe4_layer **layer);

static moe4_status create(build_fn *build, moe4_device *device, const void *callers,
                          moe4_layer **layer) {
    MOE4_TRY(moe4_check_pointer("layer", layer));
    *layer = NULL;
    MOE4_TRY(moe4_check_pointer("device", device));
    /* Alphas are computed here, for the checks and for a device's packing. */
    moe4_float_mode mode = moe4_float_mode_enter();
    moe4_status status = build(device, callers, layer);
    moe4_float_mode_leave(mode);
    if (status == MOE4_OK)
        status = moe4_check_layer_files(*layer);
    if (status != MOE4_OK) {
        moe4_layer_destroy(*layer);
        *layer = NULL;
    }
    return status;
}

moe4_status moe4_layer_create(moe4_device *device, const moe4_layer_desc *desc,
                              moe4_layer **layer) {
    return create(build_layer, device, desc, layer);
}

moe4_status moe4_linear_create(moe4_device *device, const moe4_bank *bank, moe4_layer **layer) {
    return create(build_linear, device, bank, layer);
}

moe4_status moe4_logits_create(moe4_device *device, const moe4_bank *bank, moe4_layer **layer) {
    return create(build_logits, device, bank, layer);
}

void moe4_layer_destroy(moe4_layer *layer) {
    if (!layer)
        return;
    moe4_block_destroy(layer->block);
    if (layer->device->table->release_layer)
        layer->device->table->release_layer(layer);
    if (layer->owns_memory)
        moe4_device_free(layer->device, layer->memory);
    for (int p = 0; p < MOE4_PROJECTION_COUNT; p++)
        moe4_bank_release(&layer->banks[p]);
    free(layer->missing_parts);
    free(layer);
}

moe4_status moe4_layer_describe(const moe4_layer *layer, moe4_layer_info *info) {
    MOE4_TRY(moe4_check_pointer("layer", layer));
    moe4_layer_info ours = {.experts = layer->experts,
                            .first_expert = layer->first_expert,
                            .hidden = layer->hidden,
                            .intermediate = layer->intermediate,
                            .variant = layer->variant->name,
                            .device_bytes = layer->device_bytes,
                            .block_hidden = moe4_block_hidden(layer),
                            .router_experts = moe4_router_dim(layer, MOE4_DIM_EXPERTS),
                            .top_k = moe4_router_dim(layer, MOE4_DIM_TOP_K),
                            .vocabulary = moe4_vocabulary(layer)};
    ours.device_bytes += layer->block ? layer->block->device_bytes : 0;
    return MOE4_WRITE_SIZED(moe4_layer_info, top_k, info, &ours);
}
