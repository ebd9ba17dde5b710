/* Operators: a name, a tensor signature and an argument check. Devices supply the code. */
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
    MOE4_OP_COUNT
} moe4_op;

/* Positions in a call's tensors. Outputs come in the order in which they are computed. */
enum { /* forward; experts leaves the weights and y absent */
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
enum { /* d = c + a * transposed b: a [T, 64, 16], b [T, 8, 16], c and d f32 [T, 64, 8] */
       MOE4_STEP_A,
       MOE4_STEP_B,
       MOE4_STEP_C,
       MOE4_STEP_D
};
enum { MOE4_STEP_ROWS = 64, MOE4_STEP_COLUMNS = 8, MOE4_STEP_DEPTH = 16 };
enum { MOE4_MAX_OPERANDS = 16, MOE4_MAX_OPERAND_RANK = 3 };

typedef enum moe4_dim {
    MOE4_DIM_TOKENS,
    MOE4_DIM_TOP_K,
    MOE4_DIM_EXPERTS,
    MOE4_DIM_HIDDEN,
    MOE4_DIM_INTERMEDIATE,
    MOE4_DIM_COUNT
} moe4_dim;

typedef enum moe4_role {
    MOE4_ROLE_ABSENT,
    MOE4_ROLE_INPUT,
    MOE4_ROLE_OUTPUT,
    MOE4_ROLE_TAP /* an output that may be NULL */
} moe4_role;

typedef struct moe4_extent {
    moe4_dim dim;
    int fixed; /* if not 0, the extent, whatever `dim` says */
} moe4_extent;

typedef struct moe4_operand {
    const char *name; /* "x", "h" */
    moe4_role role;
    moe4_dtype dtype;
    int rank;
    moe4_extent shape[MOE4_MAX_OPERAND_RANK];
} moe4_operand;

/* One call of any operator. The public functions fill one, and so do harnesses. */
typedef struct moe4_call {
    moe4_op op;
    const moe4_layer *layer;
    int64_t dims[MOE4_DIM_COUNT]; /* a layer supplies its own three */
    void *tensors[MOE4_MAX_OPERANDS];
    moe4_schedule schedule;
    void *workspace;
    size_t workspace_bytes;
    void *stream;
    moe4_shared_term shared; /* of a forward or a combine, set only by a block, past the checks */
} moe4_call;

typedef struct moe4_operator {
    const char *name; /* "forward", "experts", "combine", "step_bf16", "step_f16" */
    bool takes_layer;
    bool has_schedules;
    moe4_operand operands[MOE4_MAX_OPERANDS];
    moe4_status (*check)(const moe4_call *call); /* of the sizes; tensors are checked for all */
} moe4_operator;

extern const moe4_operator moe4_operators[MOE4_OP_COUNT];

moe4_status moe4_find_operator(const char *name, moe4_op *op);

/* For sizes that have passed the operator's check. An absent operand has no elements. */
void moe4_operand_shape(const moe4_operand *operand, const int64_t *dims, int64_t *shape);
size_t moe4_operand_elements(const moe4_operand *operand, const int64_t *dims);
size_t moe4_operand_bytes(const moe4_operand *operand, const int64_t *dims);

#endif
