/* The rest of a model's MoE block, round a layer's routed experts. It is composed of the device's
 * own operators, so both devices run the same code. */
#ifndef MOE4_CORE_BLOCK_H
#define MOE4_CORE_BLOCK_H

#include "common/core/device.h"
#include "common/core/layer.h"

typedef enum moe4_block_part {
    MOE4_PART_ROUTER,
    MOE4_PART_SHARED, /* a layer of one expert; the others are linears */
    MOE4_PART_SHARED_GATE,
    MOE4_PART_LATENT_IN,
    MOE4_PART_LATENT_OUT,
    MOE4_PART_COUNT
} moe4_block_part;

typedef enum moe4_block_norm {
    MOE4_NORM_LATENT_IN,
    MOE4_NORM_EXPERT,
    MOE4_NORM_LATENT_OUT,
    MOE4_NORM_OUTPUT,
    MOE4_NORM_COUNT
} moe4_block_norm;

extern const char *const moe4_norm_names[MOE4_NORM_COUNT]; /* "latent_in_norm"... */

typedef enum moe4_block_vector {
    MOE4_VECTOR_SELECTION_BIAS,
    MOE4_VECTOR_EXPERT_SCALES,
    MOE4_VECTOR_NORM_WEIGHTS,  /* the router's norm_scales / sqrt(H) */
    MOE4_VECTOR_TOKEN_EXPERTS, /* int32 */
    MOE4_VECTOR_BLOCK_NORMS,   /* the scales of each moe4_block_norm */
    MOE4_VECTOR_COUNT = MOE4_VECTOR_BLOCK_NORMS + MOE4_NORM_COUNT
} moe4_block_vector;

/* A part or a vector that the block lacks is NULL. */
struct moe4_block {
    moe4_device *device;
    moe4_layer *parts[MOE4_PART_COUNT];
    void *vectors[MOE4_VECTOR_COUNT]; /* f32, in the device's memory */
    size_t vector_bytes[MOE4_VECTOR_COUNT];
    moe4_call routing;                /* a checked top_k call, without tokens and tensors */
    float norm_epsilon;               /* the router's */
    moe4_norm norms[MOE4_NORM_COUNT]; /* their scales are the vectors */
    int64_t vocabulary;
    bool needs_router_x;
    size_t device_bytes;
};

/* Gives the layer the block of `desc`, if that has one. After a failure, destroy the layer. */
moe4_status moe4_block_create(moe4_layer *layer, const moe4_layer_desc *desc);
void moe4_block_destroy(moe4_block *block);

/* NULL if the layer lacks the part, or is NULL. */
static inline const moe4_layer *moe4_part_of(const moe4_layer *layer, moe4_block_part part) {
    return layer && layer->block ? layer->block->parts[part] : NULL;
}

/* The width of the block's x and y. */
static inline int64_t moe4_block_hidden(const moe4_layer *layer) {
    const moe4_layer *latent_in = moe4_part_of(layer, MOE4_PART_LATENT_IN);
    return latent_in ? latent_in->banks[MOE4_DOWN].columns : layer->hidden;
}

/* One of the router's sizes: MOE4_DIM_TOP_K or MOE4_DIM_EXPERTS. 0 without a router. */
static inline int32_t moe4_router_dim(const moe4_layer *layer, moe4_dim dim) {
    return layer->block ? (int32_t)layer->block->routing.dims[dim] : 0;
}

/* NULL if the layer lacks the norm, or is NULL. Its scales are in the device's memory. */
static inline const moe4_norm *moe4_norm_of(const moe4_layer *layer, moe4_block_norm norm) {
    return layer && layer->block && layer->block->norms[norm].scales ? &layer->block->norms[norm]
                                                                     : NULL;
}

/* 0 unless the layer has a router with token_experts. */
static inline int64_t moe4_vocabulary(const moe4_layer *layer) {
    return layer && layer->block ? layer->block->vocabulary : 0;
}

#define MOE4_NO_ROUTER "layer has no router, so it needs ids and weights"

/* Fails if the router needs a router_x, for a call that routes and has none. */
moe4_status moe4_check_routes_on_x(const moe4_layer *layer);

/* Likewise for token_ids. */
moe4_status moe4_check_routes_without_token_ids(const moe4_layer *layer);

enum { MOE4_BLOCK_STAGE_COUNT = MOE4_STAGE_UNNORMED_Y + 1 };

/* A stage's position in a block's tensors. */
int moe4_block_operand_of(moe4_stage stage);

/* The operators route, block and block_with_routes, for any device. */
moe4_operator_fn moe4_block_run;
moe4_workspace_fn moe4_block_workspace;

#endif
