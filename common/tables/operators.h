/* Operators: a name, sizes, settings and a tensor signature. The rows are in common/operators/, one
 * file a family, and devices supply the code. */
#ifndef MOE4_TABLES_OPERATORS_H
#define MOE4_TABLES_OPERATORS_H

#include "common/core/shared_term.h"
#include "common/moe4.h"
#include "common/tables/dtypes.h"

#include <stdbool.h>

typedef enum moe4_op {
    MOE4_OP_FORWARD,
    MOE4_OP_EXPERTS,
    MOE4_OP_COMBINE,
    /* The tensor core's own instruction on T tiles: by mma.sync in the decode schedule (and in
     * auto), by wgmma in the prefill one. */
    MOE4_OP_STEP_BF16,
    MOE4_OP_STEP_F16,
    /* The parts of a block that every token passes through. They use the layer's positions: one
     * matrix takes x to y, and one expert takes x to d. */
    MOE4_OP_LINEAR,
    MOE4_OP_LINEAR_F32,
    MOE4_OP_MLP,
    MOE4_OP_PREPARE_BUCKETS,
    MOE4_OP_PERMUTE,
    MOE4_OP_WEIGHTED_REDUCE,
    MOE4_OP_BUCKETED_REDUCE,
    MOE4_OP_UNPERMUTE,
    MOE4_OP_GROUPED_GEMM,
    MOE4_OP_TOP_K,
    MOE4_OP_ROUTER_NORM,
    MOE4_OP_ROUTE,
    MOE4_OP_BLOCK,
    MOE4_OP_BLOCK_WITH_ROUTES,
    MOE4_OP_NVFP4_DEQUANTIZE,
    MOE4_OP_NVFP4_PREPARE_WEIGHT,
    MOE4_OP_NVFP4_RESTORE_WEIGHT,
    MOE4_OP_NVFP4_QUANTIZE,
    MOE4_OP_NVFP4_GATED_QUANTIZE,
    MOE4_OP_NVFP4_NORM_QUANTIZE,
    MOE4_OP_GATED_ACTIVATION,
    MOE4_OP_AFFINE_PACK,
    MOE4_OP_AFFINE_UNPACK,
    MOE4_OP_AFFINE_DEQUANTIZE,
    MOE4_OP_AFFINE_PAIR,
    MOE4_OP_STEP_E4M3, /* by wgmma, the only way to Hopper's FP8 tensor core */
    MOE4_OP_COUNT
} moe4_op;

/* Positions in a call's tensors. Outputs come in the order in which they are computed. */
enum { /* forward; experts has no y, and has weights only if they scale the input */
       MOE4_LAYER_X,
       MOE4_LAYER_IDS,
       MOE4_LAYER_WEIGHTS,
       MOE4_LAYER_G,
       MOE4_LAYER_U,
       MOE4_LAYER_H,
       MOE4_LAYER_D,
       MOE4_LAYER_GATE_INPUT,
       MOE4_LAYER_UP_INPUT,
       MOE4_LAYER_DOWN_INPUT,
       MOE4_LAYER_Y
};
enum { MOE4_COMBINE_D, MOE4_COMBINE_IDS, MOE4_COMBINE_WEIGHTS, MOE4_COMBINE_Y };
enum {
    MOE4_TOP_K_LOGITS,
    MOE4_TOP_K_SELECTION_BIAS,
    MOE4_TOP_K_EXPERT_SCALES,
    MOE4_TOP_K_IDS,
    MOE4_TOP_K_WEIGHTS
};
enum { MOE4_ROUTER_NORM_X, MOE4_ROUTER_NORM_WEIGHTS, MOE4_ROUTER_NORM_Y };
enum { /* block; route ends with the token ids, and block_with_routes takes ids and weights */
       MOE4_BLOCK_X,
       MOE4_BLOCK_ROUTER_X,
       MOE4_BLOCK_ROUTER_INPUT,
       MOE4_BLOCK_LOGITS,
       MOE4_BLOCK_IDS,
       MOE4_BLOCK_WEIGHTS,
       MOE4_BLOCK_TOKEN_IDS,
       MOE4_BLOCK_SHARED_LOGIT,
       MOE4_BLOCK_SHARED_D,
       MOE4_BLOCK_UNNORMED_X,
       MOE4_BLOCK_LATENT_X,
       MOE4_BLOCK_G, /* and the routed experts' other stages */
       MOE4_BLOCK_NORMED_D = MOE4_BLOCK_G + MOE4_LAYER_Y - MOE4_LAYER_G,
       MOE4_BLOCK_LATENT_Y,
       MOE4_BLOCK_NORMED_Y,
       MOE4_BLOCK_UNNORMED_Y,
       MOE4_BLOCK_Y
};
enum { /* d = c + a * transposed b: a [T, 64, 16], b [T, 8, 16], c and d f32 [T, 64, 8]. In
        * E4M3 the depth is 32. */
       MOE4_STEP_A,
       MOE4_STEP_B,
       MOE4_STEP_C,
       MOE4_STEP_D
};
enum {
    MOE4_STEP_ROWS = 64,
    MOE4_STEP_COLUMNS = 8,
    MOE4_STEP_DEPTH = 16,
    MOE4_STEP_E4M3_DEPTH = 32
};
enum { MOE4_MAX_OPERANDS = 24, MOE4_MAX_OPERAND_RANK = 3, MOE4_MAX_SETTING_VALUES = 8 };

/* An operator on a plain matrix takes its rows as the tokens and its columns as the hidden size.
 * Calls list their sizes in this order. */
typedef enum moe4_dim {
    MOE4_DIM_TOKENS,
    MOE4_DIM_TOP_K,
    MOE4_DIM_EXPERTS,
    MOE4_DIM_HIDDEN,
    MOE4_DIM_INTERMEDIATE,
    MOE4_DIM_COUNT
} moe4_dim;

typedef enum moe4_setting {
    MOE4_SETTING_DTYPE,
    MOE4_SETTING_ACTIVATION,
    MOE4_SETTING_BITS,
    MOE4_SETTING_GROUP_SIZE,
    MOE4_SETTING_SCORING,
    MOE4_SETTING_NORMALIZE,
    MOE4_SETTING_LIMIT,
    MOE4_SETTING_EPSILON,
    MOE4_SETTING_SCALE,
    MOE4_SETTING_GROUPS,
    MOE4_SETTING_TOP_GROUPS,
    MOE4_SETTING_WEIGHTS_DTYPE,
    MOE4_SETTING_GROUPS_BY_BEST,
    MOE4_SETTING_BIAS_ON_LOGITS,
    MOE4_SETTING_LOGIT_CAP,
    MOE4_SETTING_SUM_EPSILON,
    MOE4_SETTING_SCALES_FIRST,
    MOE4_SETTING_COUNT
} moe4_setting;

/* Routes that are looked up, not chosen. All its memory is the device's. */
typedef struct moe4_token_table {
    const int32_t *experts;   /* [vocabulary, k]; NULL: there is no table */
    const int32_t *token_ids; /* [T] */
    uint32_t vocabulary;
} moe4_token_table;

/* One call of any operator. The public functions fill one, and so do harnesses. */
typedef struct moe4_call {
    moe4_op op;
    const moe4_layer *layer;
    int64_t dims[MOE4_DIM_COUNT];        /* a layer supplies its own three */
    double settings[MOE4_SETTING_COUNT]; /* each an int or a float */
    void *tensors[MOE4_MAX_OPERANDS];
    moe4_schedule schedule;
    void *workspace;
    size_t workspace_bytes;
    void *stream;
    /* These are set only by a block, past the checks. */
    moe4_shared_term shared; /* of a forward or a combine */
    /* Of a forward without taps, which then computes the shared term's d as one more route. */
    const moe4_layer *shared_expert;
    moe4_token_table table; /* of a top_k */
    int32_t first_expert;   /* of a combine */
} moe4_call;

static inline int moe4_int_setting(const moe4_call *call, moe4_setting setting) {
    return (int)call->settings[setting];
}

static inline float moe4_real_setting(const moe4_call *call, moe4_setting setting) {
    return (float)call->settings[setting];
}

/* ---- What a row says ---- */

typedef struct moe4_size_rule {
    const char *name; /* of the public argument; NULL: the operator does not use this size */
    int64_t least, most, multiple;
    bool whole_groups;   /* also a multiple of the group size */
    bool within_experts; /* also at most the experts */
} moe4_size_rule;

typedef struct moe4_setting_rule {
    const char *name; /* of the public argument; NULL: the operator does not use this setting */
    int count;
    double values[MOE4_MAX_SETTING_VALUES]; /* all that it takes; of a real, some to try */
    bool is_real;                           /* it takes every float from `least` to `most` */
    float least, most;
    bool is_option; /* 0 turns it off, and a case's name and file then leave it out */
} moe4_setting_rule;

typedef enum moe4_role {
    MOE4_ROLE_ABSENT,
    MOE4_ROLE_INPUT,
    MOE4_ROLE_OUTPUT,
    MOE4_ROLE_TAP /* an output that may be NULL */
} moe4_role;

/* What a sensible input holds. Every operator stays in bounds on any bytes. */
typedef enum moe4_meaning {
    MOE4_MEANS_VALUES,
    MOE4_MEANS_MATRIX, /* weights, which multiply values */
    MOE4_MEANS_LOGITS,
    MOE4_MEANS_IDS,
    MOE4_MEANS_ROUTING_WEIGHTS,
    MOE4_MEANS_OFFSETS,      /* ascending, from 0 to the tokens */
    MOE4_MEANS_PERMUTATION,  /* of its own indices */
    MOE4_MEANS_CODES,        /* any bits */
    MOE4_MEANS_SCALE_BYTES,  /* E4M3 */
    MOE4_MEANS_GROUP_SCALES, /* of affine groups, as are the next */
    MOE4_MEANS_GROUP_OFFSETS,
    MOE4_MEANS_TOKEN_IDS /* below moe4_vocabulary */
} moe4_meaning;

/* Wide is the device's own alignment, which is for its vector loads. */
typedef enum moe4_alignment {
    MOE4_ALIGN_DEFAULT, /* wide for a 16-bit type, else the element's */
    MOE4_ALIGN_ELEMENT,
    MOE4_ALIGN_WIDE
} moe4_alignment;

/* The first that is set of `derive`, `fixed` and `dim`. */
typedef struct moe4_extent {
    moe4_dim dim;
    int fixed;
    int64_t (*derive)(const moe4_call *call); /* from checked sizes and settings, and the layer */
} moe4_extent;

typedef struct moe4_operand {
    const char *name; /* "x", "h" */
    moe4_role role;
    moe4_dtype dtype;
    int rank;
    moe4_extent shape[MOE4_MAX_OPERAND_RANK];
    moe4_meaning meaning;
    moe4_alignment alignment;
    bool has_set_dtype;     /* its dtype is the call's MOE4_SETTING_DTYPE */
    bool has_weights_dtype; /* or its MOE4_SETTING_WEIGHTS_DTYPE */
    bool is_optional;       /* an input that may be NULL */
    /* NULL: always. A NULL layer stands for the default variant and no options. */
    bool (*is_present)(const moe4_layer *layer);
} moe4_operand;

/* What an operator's layer must be. */
typedef enum moe4_layer_kind {
    MOE4_TAKES_EXPERTS,
    MOE4_TAKES_ONE_EXPERT,
    MOE4_TAKES_LINEAR,
    MOE4_TAKES_ROUTER /* experts with a router, and perhaps the rest of a block */
} moe4_layer_kind;

typedef struct moe4_operator {
    const char *name; /* "forward" */
    bool takes_layer;
    moe4_layer_kind layer_kind;
    bool has_schedules;
    bool mixes_tokens; /* if not, a token's part of each output depends on no other token */
    moe4_size_rule sizes[MOE4_DIM_COUNT];
    moe4_setting_rule settings[MOE4_SETTING_COUNT];
    moe4_operand operands[MOE4_MAX_OPERANDS];
    moe4_status (*check)(const moe4_call *call); /* of what the rules cannot say; may be NULL */
} moe4_operator;

extern const moe4_operator *const moe4_operators[MOE4_OP_COUNT];

moe4_status moe4_find_operator(const char *name, moe4_op *op);

/* ---- What a row means for one call ---- */

/* An absent operand has only its name. */
typedef struct moe4_resolved_operand {
    const char *name;
    moe4_role role;
    moe4_meaning meaning;
    bool is_optional; /* it may be NULL, as every tap may */
    bool is_wide;     /* it needs the device's alignment, and not only its element's */
    moe4_dtype dtype;
    int rank;
    int64_t shape[MOE4_MAX_OPERAND_RANK];
    size_t elements, bytes;
    size_t token_elements, token_bytes; /* 0 unless its first extent is the tokens */
} moe4_resolved_operand;

typedef struct moe4_signature {
    int64_t dims[MOE4_DIM_COUNT]; /* with the layer's; 0 where not in use */
    moe4_resolved_operand operands[MOE4_MAX_OPERANDS];
} moe4_signature;

/* Checks a call's operator, sizes and settings, and gives its operands. It reads only those and the
 * layer. Without a layer, the call's own sizes stand for the layer's. */
moe4_status moe4_resolve(const moe4_call *call, moe4_signature *signature);

/* The row's rule for a size, narrowed by the call's group size and experts. */
moe4_size_rule moe4_size_limits(const moe4_call *call, moe4_dim dim);

moe4_role moe4_operand_role(const moe4_operand *operand, const moe4_layer *layer);

#endif
