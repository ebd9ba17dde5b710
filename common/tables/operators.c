#include "common/tables/operators.h"

#include "common/core/check.h"
#include "common/tables/names.h"

static moe4_status check_tokens(const moe4_call *call) {
    return moe4_check_range("tokens", call->dims[MOE4_DIM_TOKENS], 0, MOE4_MAX_TOKENS);
}

/* top_k may pass the experts: a layer may hold a range of them, and ids may repeat. */
static moe4_status check_routes(const moe4_call *call) {
    MOE4_TRY(check_tokens(call));
    return moe4_check_range("top_k", call->dims[MOE4_DIM_TOP_K], 1, MOE4_MAX_TOP_K);
}

static moe4_status check_combine(const moe4_call *call) {
    MOE4_TRY(check_routes(call));
    MOE4_TRY(moe4_check_range("experts", call->dims[MOE4_DIM_EXPERTS], 1, MOE4_MAX_EXPERTS));
    return moe4_check_width("hidden", call->dims[MOE4_DIM_HIDDEN]);
}

/* clang-format off */
#define TOKENS {.dim = MOE4_DIM_TOKENS}
#define TOP_K {.dim = MOE4_DIM_TOP_K}
#define HIDDEN {.dim = MOE4_DIM_HIDDEN}
#define INTERMEDIATE {.dim = MOE4_DIM_INTERMEDIATE}
#define ROWS {.fixed = MOE4_STEP_ROWS}
#define COLUMNS {.fixed = MOE4_STEP_COLUMNS}
#define DEPTH {.fixed = MOE4_STEP_DEPTH}

#define EXPERTS_OPERANDS(d_role)                                                                   \
    [MOE4_LAYER_X] = {"x", MOE4_ROLE_INPUT, MOE4_BF16, 2, {TOKENS, HIDDEN}},                       \
    [MOE4_LAYER_IDS] = {"ids", MOE4_ROLE_INPUT, MOE4_I32, 2, {TOKENS, TOP_K}},                     \
    [MOE4_LAYER_G] = {"g", MOE4_ROLE_TAP, MOE4_BF16, 3, {TOKENS, TOP_K, INTERMEDIATE}},            \
    [MOE4_LAYER_U] = {"u", MOE4_ROLE_TAP, MOE4_BF16, 3, {TOKENS, TOP_K, INTERMEDIATE}},            \
    [MOE4_LAYER_H] = {"h", MOE4_ROLE_TAP, MOE4_BF16, 3, {TOKENS, TOP_K, INTERMEDIATE}},            \
    [MOE4_LAYER_D] = {"d", d_role, MOE4_BF16, 3, {TOKENS, TOP_K, HIDDEN}}

#define STEP_OPERANDS(dtype)                                                                       \
    [MOE4_STEP_A] = {"a", MOE4_ROLE_INPUT, dtype, 3, {TOKENS, ROWS, DEPTH}},                       \
    [MOE4_STEP_B] = {"b", MOE4_ROLE_INPUT, dtype, 3, {TOKENS, COLUMNS, DEPTH}},                    \
    [MOE4_STEP_C] = {"c", MOE4_ROLE_INPUT, MOE4_F32, 3, {TOKENS, ROWS, COLUMNS}},                  \
    [MOE4_STEP_D] = {"d", MOE4_ROLE_OUTPUT, MOE4_F32, 3, {TOKENS, ROWS, COLUMNS}}

const moe4_operator moe4_operators[MOE4_OP_COUNT] = {
    [MOE4_OP_FORWARD] = {
        .name = "forward", .takes_layer = true, .has_schedules = true, .check = check_routes,
        .operands = {
            EXPERTS_OPERANDS(MOE4_ROLE_TAP),
            [MOE4_LAYER_WEIGHTS] = {"weights", MOE4_ROLE_INPUT, MOE4_F32, 2, {TOKENS, TOP_K}},
            [MOE4_LAYER_Y] = {"y", MOE4_ROLE_OUTPUT, MOE4_BF16, 2, {TOKENS, HIDDEN}},
        },
    },
    [MOE4_OP_EXPERTS] = {
        .name = "experts", .takes_layer = true, .has_schedules = true, .check = check_routes,
        .operands = {EXPERTS_OPERANDS(MOE4_ROLE_OUTPUT)},
    },
    [MOE4_OP_COMBINE] = {
        .name = "combine", .check = check_combine,
        .operands = {
            [MOE4_COMBINE_D] = {"d", MOE4_ROLE_INPUT, MOE4_BF16, 3, {TOKENS, TOP_K, HIDDEN}},
            [MOE4_COMBINE_IDS] = {"ids", MOE4_ROLE_INPUT, MOE4_I32, 2, {TOKENS, TOP_K}},
            [MOE4_COMBINE_WEIGHTS] = {"weights", MOE4_ROLE_INPUT, MOE4_F32, 2, {TOKENS, TOP_K}},
            [MOE4_COMBINE_Y] = {"y", MOE4_ROLE_OUTPUT, MOE4_BF16, 2, {TOKENS, HIDDEN}},
        },
    },
    [MOE4_OP_STEP_BF16] = {
        .name = "step_bf16", .has_schedules = true, .check = check_tokens,
        .operands = {STEP_OPERANDS(MOE4_BF16)},
    },
    [MOE4_OP_STEP_F16] = {
        .name = "step_f16", .has_schedules = true, .check = check_tokens,
        .operands = {STEP_OPERANDS(MOE4_F16)},
    },
};
/* clang-format on */

moe4_status moe4_find_operator(const char *name, moe4_op *op) {
    int row = 0;
    MOE4_TRY(MOE4_FIND_ROW("operator", name, moe4_operators, &row));
    *op = (moe4_op)row;
    return MOE4_OK;
}

void moe4_operand_shape(const moe4_operand *operand, const int64_t *dims, int64_t *shape) {
    for (int axis = 0; axis < operand->rank; axis++) {
        moe4_extent extent = operand->shape[axis];
        shape[axis] = extent.fixed ? extent.fixed : dims[extent.dim];
    }
}

size_t moe4_operand_elements(const moe4_operand *operand, const int64_t *dims) {
    int64_t shape[MOE4_MAX_OPERAND_RANK] = {0};
    moe4_operand_shape(operand, dims, shape);
    size_t elements = operand->role != MOE4_ROLE_ABSENT;
    for (int axis = 0; axis < operand->rank; axis++)
        elements *= (size_t)shape[axis];
    return elements;
}

size_t moe4_operand_bytes(const moe4_operand *operand, const int64_t *dims) {
    size_t bits = moe4_operand_elements(operand, dims) * (size_t)moe4_dtypes[operand->dtype].bits;
    return (bits + 7) / 8;
}
