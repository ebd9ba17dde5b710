/* A layer as every device sees it. */
#ifndef MOE4_CORE_LAYER_H
#define MOE4_CORE_LAYER_H

#include "common/core/gating.h"
#include "common/moe4.h"
#include "common/tables/peers.h"

typedef enum moe4_projection {
    MOE4_GATE,
    MOE4_UP,
    MOE4_DOWN,
    MOE4_PROJECTION_COUNT
} moe4_projection;

extern const char *const moe4_projection_names[MOE4_PROJECTION_COUNT]; /* "gate"... */

typedef struct moe4_block moe4_block;

struct moe4_layer {
    moe4_device *device;
    const moe4_variant *variant;
    moe4_activation activation;
    moe4_constants constants; /* as given, so 0 where they are the activation's defaults */
    moe4_gating gating;       /* what the devices compute with */
    bool has_gate;
    bool weights_scale_input;
    bool is_linear; /* one expert with only a down bank, of any number of rows */
    int32_t experts;
    int32_t first_expert;
    int64_t hidden;
    int64_t intermediate;
    /* Checked copies that own their arrays, with strides and global_scales filled in. A device
     * that packs the weights follows the entries only while it prepares the layer. A projection
     * that the layer lacks is all zeros. */
    moe4_bank banks[MOE4_PROJECTION_COUNT];
    void *memory;        /* the device's, with the packed weights */
    size_t device_bytes; /* of that, so without the block's */
    bool owns_memory;
    bool gate_with_up;   /* the two are packed as one matrix */
    void *packed;        /* the device's own account of what lies where in `memory` */
    char *missing_parts; /* as in moe4_layer_desc */
    moe4_block *block;   /* the router, shared expert and latent projections; may be NULL */
};

/* A layer of the default variant that computes one matrix: `hidden` is the bank's rows, from 1,
 * and `intermediate` its columns. moe4_layer_destroy frees it. */
moe4_status moe4_linear_create(moe4_device *device, const moe4_bank *bank, moe4_layer **layer);

/* Creates a router's linear, whose bank may also be f32. */
moe4_status moe4_logits_create(moe4_device *device, const moe4_bank *bank, moe4_layer **layer);

static inline bool moe4_layer_has(const moe4_layer *layer, moe4_projection projection) {
    return layer->banks[projection].experts != 0;
}

static inline const moe4_projection_recipe *moe4_layer_recipe(const moe4_layer *layer,
                                                              moe4_projection projection) {
    const moe4_recipe *recipe = layer->variant->recipe;
    return projection == MOE4_DOWN ? &recipe->down : &recipe->gate_up;
}

static inline moe4_rule_traits moe4_layer_traits(const moe4_layer *layer,
                                                 moe4_projection projection) {
    return moe4_traits_of(moe4_layer_recipe(layer, projection));
}

/* Whether the projection needs and reads its bank's input_scales. */
static inline bool moe4_layer_uses_input_scales(const moe4_layer *layer,
                                                moe4_projection projection) {
    moe4_rule_traits traits = moe4_layer_traits(layer, projection);
    const moe4_peer_rules *rules = moe4_peer_rules_of(layer->variant);
    if (rules)
        return rules->quantizer.span == MOE4_SPAN_STATIC;
    return traits.input_scale_in_alpha ||
           (traits.has_segments && layer->banks[projection].input_scaling == MOE4_SCALING_STATIC);
}

/* The scale with which an expert's projection quantizes its input; 1 if it uses none. */
static inline float moe4_layer_input_scale(const moe4_layer *layer, moe4_projection projection,
                                           int32_t expert) {
    if (!moe4_layer_uses_input_scales(layer, projection))
        return 1.0f;
    if (projection == MOE4_DOWN || !layer->has_gate ||
        !moe4_layer_traits(layer, projection).has_segments)
        return layer->banks[projection].input_scales[expert];
    float gate = layer->banks[MOE4_GATE].input_scales[expert];
    float up = layer->banks[MOE4_UP].input_scales[expert];
    return gate > up ? gate : up;
}

/* The factor of an expert's projection that the recipe's scale rule applies. Where that is in the
 * weights, it is the global scale itself. */
static inline float moe4_layer_alpha(const moe4_layer *layer, moe4_projection projection,
                                     int32_t expert) {
    moe4_rule_traits traits = moe4_layer_traits(layer, projection);
    const moe4_bank *bank = &layer->banks[projection];
    float alpha = bank->global_scales ? bank->global_scales[expert] : 1.0f;
    if (traits.input_scale_in_alpha)
        alpha *= bank->input_scales[expert];
    return traits.alpha_in_weights ? alpha : alpha * moe4_formats[bank->format].alpha_factor;
}

#endif
