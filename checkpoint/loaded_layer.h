/* One layer of a checkpoint, as a moe4_layer_desc and all that it points to. */
#ifndef MOE4_CHECKPOINT_LOADED_LAYER_H
#define MOE4_CHECKPOINT_LOADED_LAYER_H

#include "checkpoint/listing.h"
#include "common/base/arena.h"

typedef struct moe4_loaded_layer {
    moe4_listing listing; /* the caller fills it, and the layer then owns it */
    moe4_arena arena;
    moe4_bank banks[MOE4_ROLE_COUNT];
    moe4_router router;
    moe4_norm norms[MOE4_STORED_VECTORS];
    moe4_layer_desc shared;
    moe4_layer_desc desc;
    /* Given routes need only the experts, so why the rest is lacking is kept until it is asked. */
    moe4_status block_status;
    char *block_message;
    bool lacks_dense_parts;
} moe4_loaded_layer;

/* `layer` must not move from here on. Release it after a failure too. */
moe4_status moe4_loaded_layer_fill(moe4_loaded_layer *layer);

/* Also takes the pages of its tensors out of the process's resident memory. */
void moe4_loaded_layer_release(moe4_loaded_layer *layer);

/* Makes a bank of `count` matrices in one role, which points into their files wherever the storage
 * allows. A weight's scale that is not finite is refused by its tensor's name. */
moe4_status moe4_load_bank(const moe4_matrix *matrices, int32_t count, moe4_arena *arena,
                           moe4_bank *bank);

/* Each leaves its results as they are if the layer has no such tensor. */
moe4_status moe4_load_vector(const moe4_vector *vector, moe4_arena *arena, const float **values);
moe4_status moe4_load_table(const moe4_vector *table, moe4_arena *arena, moe4_router *router);

#endif
