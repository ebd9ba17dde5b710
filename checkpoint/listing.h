/* Everything that one layer of a checkpoint holds of its MoE block, healthy or not. */
#ifndef MOE4_CHECKPOINT_LISTING_H
#define MOE4_CHECKPOINT_LISTING_H

#include "checkpoint/config.h"

typedef struct moe4_listing {
    moe4_model_config config; /* of this layer */
    /* Every matrix that the config calls for, present or not, by role and then by expert. */
    moe4_matrix *matrices;
    size_t count;
    moe4_vector vectors[MOE4_STORED_VECTORS];
    /* Some tensor of the layer beyond the routed experts is there. If none is, the folder serves
     * only for given routes. */
    bool has_block;
    const char **unread; /* tensors of the block that moe4 does not know: a layer is refused */
    size_t unread_count;
} moe4_listing;

/* How the names of one layer's block begin: "model.layers.", 3, "mlp.". */
typedef struct moe4_layer_path {
    const char *prefix;
    long layer;
    const char *block;
} moe4_layer_path;

/* Whether `name` is a tensor of some layer's routed experts, and if so of which. */
bool moe4_names_an_expert(const moe4_family *family, const char *name, moe4_layer_path *path);

/* Whether the tensor is a router's, or any part's of a block, under the prefix and block of `path`.
 * Each sets the path's layer. */
bool moe4_names_a_router(const moe4_family *family, const char *name, moe4_layer_path *path);
bool moe4_names_part_of_block(const moe4_family *family, const char *name, moe4_layer_path *path);

/* `listing` starts zeroed, but for its config. */
moe4_status moe4_locate_layer(moe4_shards *shards, moe4_layer_path path, moe4_listing *listing);

/* Opens the layer's shards and reads no value. It fails only if the layer has no experts or should
 * have none, a shard cannot be read, or the quantization is unsupported. Tensors and strings live
 * as long as the checkpoint. Free the listing after a failure too. */
moe4_status moe4_checkpoint_list(moe4_checkpoint *checkpoint, int32_t layer, moe4_listing *listing);
void moe4_listing_free(moe4_listing *listing);

/* Fails, naming it, if a shard that holds one of the tensors has been written to. */
moe4_status moe4_check_listing_files(const moe4_listing *listing);

/* The number of layers, ascending in `layers`, for which the config has experts and the folder has
 * none. Listing one fails with a message that says so. */
int32_t moe4_checkpoint_lacking_layers(const moe4_checkpoint *checkpoint, const int32_t **layers);

/* Fails, with the cause, if the layer has more than routed experts, and yet no router was read. */
moe4_status moe4_checkpoint_check_block(moe4_checkpoint *checkpoint, int32_t layer);

/* How the names of the layer's MoE block begin: "model.layers.3.mlp." */
moe4_tensor_name moe4_checkpoint_block_name(const moe4_checkpoint *checkpoint, int32_t layer);

/* Fails, saying why `name`, one of `unread`, cannot be ignored. */
moe4_status moe4_refuse_unread(const moe4_model_config *config, const char *name);

const moe4_model_config *moe4_checkpoint_config(const moe4_checkpoint *checkpoint);
moe4_shards *moe4_checkpoint_shards(moe4_checkpoint *checkpoint);

#endif
