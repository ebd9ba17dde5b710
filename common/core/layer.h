/* A layer as every device sees it. */
#ifndef MOE4_CORE_LAYER_H
#define MOE4_CORE_LAYER_H

#include "common/moe4.h"
#include "common/tables/variants.h"

typedef enum moe4_projection {
    MOE4_GATE,
    MOE4_UP,
    MOE4_DOWN,
    MOE4_PROJECTION_COUNT
} moe4_projection;

extern const char *const moe4_projection_names[MOE4_PROJECTION_COUNT]; /* "gate"... */

struct moe4_layer {
    moe4_device *device;
    const moe4_variant *variant;
    moe4_activation activation;
    int32_t experts;
    int32_t first_expert;
    int64_t hidden;
    int64_t intermediate;
    /* Checked copies that own their arrays, with strides and global_scales filled in. A device
     * that packs the weights follows the entries only while it prepares the layer. */
    moe4_bank banks[MOE4_PROJECTION_COUNT];
    void *packed; /* the device's own */
    size_t device_bytes;
};

/* What multiplies an expert's chains. */
static inline float moe4_bank_alpha(const moe4_bank *bank, int32_t expert) {
    return bank->global_scales[expert] * moe4_formats[bank->format].alpha_factor;
}

#endif
