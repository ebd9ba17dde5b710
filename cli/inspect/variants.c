/* Which variants can run a layer's routed experts. The library's own checks decide. */
#include "cli/inspect/inspect.h"

static bool takes_formats(const moe4_variant *variant, const moe4_listing *listing) {
    for (size_t i = 0; i < listing->count && listing->matrices[i].role <= MOE4_ROLE_DOWN; i++)
        if (!moe4_variant_takes_format(variant, listing->matrices[i].format))
            return false;
    return true;
}

static moe4_status build(moe4_checkpoint *checkpoint, int32_t number, const char *variant) {
    moe4_layer_desc whole = {.size = sizeof whole};
    MOE4_TRY(moe4_checkpoint_layer(checkpoint, number, &whole));
    whole.variant = variant;
    moe4_device *cpu;
    moe4_layer *layer = NULL;
    MOE4_TRY(moe4_cpu_open(NULL, &cpu));
    moe4_status status = moe4_layer_create(cpu, &whole, &layer);
    moe4_layer_destroy(layer);
    moe4_device_close(cpu);
    return status;
}

json_t *moe4_variants_json(moe4_checkpoint *checkpoint, int32_t layer, const moe4_listing *listing,
                           bool is_healthy) {
    json_t *names = json_array();
    for (int row = 0; row < moe4_variant_count && names; row++) {
        const moe4_variant *variant = &moe4_variants[row];
        if (!takes_formats(variant, listing))
            continue;
        /* Reading some layouts copies them, which the default alone is not worth. */
        moe4_status status =
            row == 0 && is_healthy ? MOE4_OK : build(checkpoint, layer, variant->name);
        if (status == MOE4_OK || status == MOE4_ERROR_MEMORY)
            names = moe4_json_append(names, status == MOE4_OK ? json_string(variant->name) : NULL);
    }
    moe4_checkpoint_release_layer(checkpoint, layer);
    return names;
}
