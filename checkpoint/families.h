/* Model families: what their MoE block computes, and how checkpoints name its tensors. */
#ifndef MOE4_CHECKPOINT_FAMILIES_H
#define MOE4_CHECKPOINT_FAMILIES_H

#include "checkpoint/matrix.h"
#include "common/core/layer.h"

#include <stdbool.h>

/* A tensor's name is: a layer prefix, the layer's number and a dot, the family's block, an
 * arrangement's container, the expert's number and a dot if they are one by one, a source's name,
 * and a layout's suffix. Lists of aliases end at NULL or at their size. */

enum { MOE4_MAX_ALIASES = 3, MOE4_MAX_CHOICES = 6 };

/* Begins a container or a vector's name that is in the layer itself, not in its block. */
#define MOE4_BESIDE_BLOCK "../"

/* How the three projections of experts are named and laid out. */
typedef struct moe4_arrangement {
    const char *container;
    const char *sources[MOE4_PROJECTION_COUNT]; /* gate and up may be one tensor */
    bool numbered;                              /* each expert has tensors of its own */
    bool bare;        /* parameters, not modules: no ".weight", and "_" before other suffixes */
    bool interleaved; /* of gate and up in one tensor; else the gate comes first */
    bool transposed;
    bool of_mlx;          /* mlx-lm's, in which `moe4 quantize` writes MLX checkpoints */
    const char *in_block; /* in any other block these names are a dense MLP's; NULL: any */
} moe4_arrangement;

/* A number of config.json, and transformers' default for it. Without a key it is a constant. */
typedef struct moe4_config_key {
    const char *key; /* its spellings, separated by spaces */
    double fallback;
    bool null_is_absent; /* else null is none, or false */
} moe4_config_key;

/* The constants of the activations that have some. */
typedef struct moe4_family_limits {
    moe4_activation clamped; /* what SiLU becomes in a layer that has a limit */
    moe4_config_key routed, shared;
    moe4_config_key up; /* without a key, u has the limit of g */
    moe4_config_key alpha;
} moe4_family_limits;

typedef struct moe4_family_router {
    const char *names[MOE4_MAX_ALIASES];
    moe4_scoring scoring;
    const char *scoring_key; /* by which the config may choose another */
    moe4_config_key top_k;   /* without a key, it has the usual ones */
    moe4_config_key normalize;
    moe4_config_key groups;
    moe4_config_key top_groups;
    moe4_config_key scale;
    moe4_config_key logit_cap;
    moe4_config_key logit_factor;
    moe4_config_key table_layers; /* so many first layers route by the token's id */
    float sum_epsilon;
    bool groups_by_best; /* and then topk_method says whether groups count at all */
    bool bias_on_logits;
    bool needs_router_x;
} moe4_family_router;

typedef struct moe4_family_vector {
    const char *names[MOE4_MAX_ALIASES];
    moe4_config_key present; /* without a key, it always is */
    moe4_config_key epsilon; /* of a norm */
    bool less_one;           /* the tensor holds the norm's factors less 1 */
    bool scales_first;       /* as in moe4_norm */
} moe4_family_vector;

/* Its width is the product of the two numbers, and 0 if there is no shared expert. */
typedef struct moe4_family_shared {
    const moe4_arrangement *arrangements[MOE4_MAX_CHOICES];
    moe4_config_key count; /* without a key: 1 */
    moe4_config_key width; /* without a key: the routed experts' */
    const char *logit;
    bool averaged_by_default; /* with the routed experts, which moe4 refuses */
} moe4_family_shared;

typedef struct moe4_family {
    const char *name;
    const char *model_types[MOE4_MAX_ALIASES];
    const char *architectures; /* patterns of those that are not named after a model type */
    const char *blocks[MOE4_MAX_CHOICES];
    const moe4_arrangement *arrangements[MOE4_MAX_CHOICES];
    bool may_be_transposed; /* its stack of gate and up has been released both ways round */
    const char *layer_kind_keys[MOE4_MAX_ALIASES]; /* where a layer is attention or experts */
    int32_t leading_dense_layers;                  /* if the config has no first_k_dense_replace */
    const char *intermediate_key;
    const char *activation_key; /* NULL if the model's code reads none */
    moe4_activation activation; /* if the config names none */
    moe4_family_limits limits;
    bool gateless;
    bool weights_scale_input;
    bool biased;                  /* the routed experts and the router have biases */
    moe4_config_key dense_biased; /* the shared expert and latent projections have them */
    moe4_config_key latent_width; /* 0: there are no latent projections */
    const char *latent_names[2];  /* into the latent width, and out of it */
    moe4_family_router router;
    moe4_family_vector vectors[MOE4_STORED_VECTORS];
    moe4_family_shared shared;
    struct {
        const char *tool, *model_types, *reason;
    } no_layout; /* what `moe4 quantize` refuses to write */
    /* mlx-lm converts the model's other tensors only while the experts are not stacked. */
    bool mlx_converts_by_experts;
    bool matches_mlx; /* `moe4 quantize` is known to write what mlx-lm does with the rest */
} moe4_family;

/* For each moe4_activation, the names that configs give it, separated by spaces. */
extern const char *const moe4_activation_spellings[];

/* Likewise for each moe4_scoring. */
extern const char *const moe4_scoring_spellings[];

/* Ends with a row that has no name. */
extern const moe4_family moe4_families[];

/* NULL for an unknown type, and for NULL. */
const moe4_family *moe4_find_family(const char *model_type);

/* Ends with NULL. */
extern const char *const moe4_layer_prefixes[];

#endif
