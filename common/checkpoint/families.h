/* Model families, and the ways in which checkpoints name and store their experts. */
#ifndef MOE4_CHECKPOINT_FAMILIES_H
#define MOE4_CHECKPOINT_FAMILIES_H

#include "common/core/layer.h"
#include "common/tables/dtypes.h"

#include <stdbool.h>

/* An expert's tensors are named: a layer prefix, the layer's number, the family's `experts`, the
 * expert's number and a dot unless they are stacked, a source's name, and a layout's suffix. */

enum { MOE4_MAX_ALIASES = 3 };

/* Which tensor holds a projection. */
typedef struct moe4_source {
    const char *name;
    int part; /* of `parts` equal runs of rows */
    int parts;
} moe4_source;

typedef struct moe4_arrangement {
    bool stacked; /* all experts in one tensor, with no suffix */
    moe4_source sources[MOE4_PROJECTION_COUNT];
} moe4_arrangement;

/* How one matrix is stored. Lists of names here end at NULL or at their size. */
typedef struct moe4_layout {
    moe4_format format;
    bool stacks;
    const char *weight;
    moe4_dtype weight_dtype;
    const char *scale; /* E4M3; NULL: none */
    const char *global_scale;
    const char *unused[MOE4_MAX_ALIASES]; /* may be there, and change no result */
} moe4_layout;

typedef struct moe4_family {
    const char *model_types[MOE4_MAX_ALIASES];
    const char *experts;
    const moe4_arrangement *arrangements[MOE4_MAX_ALIASES];
    const char *intermediate_key;
    const char *top_k_keys[MOE4_MAX_ALIASES];
    const char *activation_keys[MOE4_MAX_ALIASES];
    moe4_activation activation; /* if the config names none */
} moe4_family;

/* Each ends with a row of zeros. */
extern const char *const moe4_layer_prefixes[];
extern const moe4_layout moe4_layouts[];
extern const moe4_family moe4_families[];

#endif
