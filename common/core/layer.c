#include "common/core/layer.h"

#include "common/core/bank.h"
#include "common/core/check.h"
#include "common/core/device.h"
#include "common/core/float_mode.h"
#include "common/core/sized.h"

#include <inttypes.h>
#include <stdlib.h>

const char *const moe4_projection_names[MOE4_PROJECTION_COUNT] = {"gate", "up", "down"};

static moe4_status check_equal(const char *name, int64_t value, const char *gate_name,
                               int64_t gate_value) {
    if (value != gate_value)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s is %" PRId64 ", but gate.%s is %" PRId64, name,
                         value, gate_name, gate_value);
    return MOE4_OK;
}

static moe4_status check_banks_agree(const moe4_bank *gate, const moe4_bank *up,
                                     const moe4_bank *down) {
    if (up->format != gate->format)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "up.format is %s, but gate.format is %s",
                         moe4_formats[up->format].name, moe4_formats[gate->format].name);
    MOE4_TRY(check_equal("up.experts", up->experts, "experts", gate->experts));
    MOE4_TRY(check_equal("up.rows", up->rows, "rows", gate->rows));
    MOE4_TRY(check_equal("up.columns", up->columns, "columns", gate->columns));
    MOE4_TRY(check_equal("down.experts", down->experts, "experts", gate->experts));
    MOE4_TRY(check_equal("down.rows", down->rows, "columns", gate->columns));
    return check_equal("down.columns", down->columns, "rows", gate->rows);
}

/* Fills `draft`, whose banks still borrow the caller's arrays, and takes no memory. */
static moe4_status read_desc(const moe4_layer_desc *callers, moe4_layer *draft) {
    moe4_layer_desc desc;
    MOE4_TRY(MOE4_READ_SIZED(moe4_layer_desc, first_expert, callers, &desc));
    MOE4_TRY(moe4_check_range("activation", desc.activation, 0, MOE4_ACTIVATION_COUNT - 1));
    MOE4_TRY(
        moe4_find_variant(desc.variant ? desc.variant : moe4_variants[0].name, &draft->variant));

    const moe4_bank *given[MOE4_PROJECTION_COUNT] = {desc.gate, desc.up, desc.down};
    moe4_bank *banks = draft->banks;
    for (int p = 0; p < MOE4_PROJECTION_COUNT; p++)
        MOE4_TRY(moe4_in_context(moe4_projection_names[p], moe4_bank_read(given[p], &banks[p])));
    MOE4_TRY(check_banks_agree(&banks[MOE4_GATE], &banks[MOE4_UP], &banks[MOE4_DOWN]));

    draft->activation = desc.activation;
    draft->experts = banks[MOE4_GATE].experts;
    draft->first_expert = desc.first_expert;
    draft->hidden = banks[MOE4_GATE].columns;
    draft->intermediate = banks[MOE4_GATE].rows;
    MOE4_TRY(
        moe4_check_range("first_expert", desc.first_expert, 0, INT32_MAX - (draft->experts - 1)));
    for (int p = 0; p < MOE4_PROJECTION_COUNT; p++)
        MOE4_TRY(moe4_in_context(moe4_projection_names[p], moe4_bank_check_experts(&banks[p])));
    return MOE4_OK;
}

static void free_layer(moe4_layer *layer) {
    for (int p = 0; p < MOE4_PROJECTION_COUNT; p++)
        moe4_bank_release(&layer->banks[p]);
    free(layer);
}

static moe4_status copy_layer(const moe4_layer *draft, moe4_layer **copy) {
    moe4_layer *layer = malloc(sizeof *layer);
    if (!layer)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for a layer");
    *layer = *draft;
    moe4_status status = MOE4_OK;
    /* No early exit: free_layer must find no array that is still the caller's. */
    for (int p = 0; p < MOE4_PROJECTION_COUNT; p++)
        if (moe4_bank_copy(&draft->banks[p], &layer->banks[p]) != MOE4_OK)
            status = MOE4_ERROR_MEMORY;
    if (status == MOE4_OK)
        *copy = layer;
    else
        free_layer(layer);
    return status;
}

static moe4_status build_layer(moe4_device *device, const moe4_layer_desc *desc,
                               moe4_layer **built) {
    moe4_layer draft = {.device = device};
    moe4_layer *layer = NULL;
    MOE4_TRY(read_desc(desc, &draft));
    MOE4_TRY(copy_layer(&draft, &layer));
    moe4_status status =
        device->table->prepare_layer ? device->table->prepare_layer(layer) : MOE4_OK;
    if (status == MOE4_OK)
        *built = layer;
    else
        moe4_layer_destroy(layer);
    return status;
}

moe4_status moe4_layer_create(moe4_device *device, const moe4_layer_desc *desc,
                              moe4_layer **layer) {
    MOE4_TRY(moe4_check_pointer("layer", layer));
    *layer = NULL;
    MOE4_TRY(moe4_check_pointer("device", device));
    /* Alphas are computed here, for the checks and for a device's packing. */
    moe4_float_mode mode = moe4_float_mode_enter();
    moe4_status status = build_layer(device, desc, layer);
    moe4_float_mode_leave(mode);
    return status;
}

void moe4_layer_destroy(moe4_layer *layer) {
    if (!layer)
        return;
    if (layer->device->table->release_layer)
        layer->device->table->release_layer(layer);
    free_layer(layer);
}

moe4_status moe4_layer_describe(const moe4_layer *layer, moe4_layer_info *info) {
    MOE4_TRY(moe4_check_pointer("layer", layer));
    moe4_layer_info ours = {.experts = layer->experts,
                            .first_expert = layer->first_expert,
                            .hidden = layer->hidden,
                            .intermediate = layer->intermediate,
                            .variant = layer->variant->name,
                            .device_bytes = layer->device_bytes};
    return MOE4_WRITE_SIZED(moe4_layer_info, device_bytes, info, &ours);
}
