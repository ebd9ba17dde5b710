/* The rows of the operator table, and the words that they are written in. */
#ifndef MOE4_OPERATORS_ROWS_H
#define MOE4_OPERATORS_ROWS_H

#include "common/tables/operators.h"
#include "common/tables/variants.h"

#include <float.h>
#include <math.h>

extern const moe4_operator moe4_forward_row, moe4_experts_row;
extern const moe4_operator moe4_linear_row, moe4_linear_f32_row, moe4_mlp_row;

extern const moe4_operator moe4_combine_row;
extern const moe4_operator moe4_top_k_row, moe4_router_norm_row;
extern const moe4_operator moe4_route_row, moe4_block_row, moe4_block_with_routes_row;

extern const moe4_operator moe4_step_bf16_row, moe4_step_f16_row, moe4_step_e4m3_row;

extern const moe4_operator moe4_prepare_buckets_row, moe4_permute_row, moe4_weighted_reduce_row,
    moe4_bucketed_reduce_row, moe4_unpermute_row, moe4_grouped_gemm_row;

extern const moe4_operator moe4_nvfp4_dequantize_row, moe4_nvfp4_prepare_weight_row,
    moe4_nvfp4_restore_weight_row, moe4_nvfp4_quantize_row, moe4_nvfp4_gated_quantize_row,
    moe4_nvfp4_norm_quantize_row, moe4_gated_activation_row;

extern const moe4_operator moe4_affine_pack_row, moe4_affine_unpack_row, moe4_affine_dequantize_row,
    moe4_affine_pair_row;

static inline int64_t moe4_routes_extent(const moe4_call *call) {
    return call->dims[MOE4_DIM_TOKENS] * call->dims[MOE4_DIM_TOP_K];
}

/* clang-format off */
#define MOE4_HOW_MANY(type, ...) (int)(sizeof((type[]){__VA_ARGS__}) / sizeof(type))

/* Entries of `sizes`, under the name of the public argument. */
#define MOE4_SIZE(dim, argument, from, to, step)                                                   \
    [dim] = {.name = (argument), .least = (from), .most = (to), .multiple = (step)}
#define MOE4_TOKENS(name) MOE4_SIZE(MOE4_DIM_TOKENS, name, 0, MOE4_MAX_TOKENS, 1)
#define MOE4_ROWS MOE4_TOKENS("rows")
#define MOE4_TOP_K(name) MOE4_SIZE(MOE4_DIM_TOP_K, name, 1, MOE4_MAX_TOP_K, 1)
#define MOE4_EXPERTS(name) MOE4_SIZE(MOE4_DIM_EXPERTS, name, 1, MOE4_MAX_EXPERTS, 1)
#define MOE4_HIDDEN(name, step) MOE4_SIZE(MOE4_DIM_HIDDEN, name, step, MOE4_MAX_WIDTH, step)
#define MOE4_INTERMEDIATE(name, step)                                                              \
    MOE4_SIZE(MOE4_DIM_INTERMEDIATE, name, step, MOE4_MAX_WIDTH, step)
#define MOE4_TOP_K_OF_EXPERTS(argument)                                                            \
    [MOE4_DIM_TOP_K] = {.name = (argument), .least = 1, .most = MOE4_MAX_TOP_K, .multiple = 1,     \
                        .within_experts = true}

/* Entries of `settings`. The first value is the one that harnesses start from. */
#define MOE4_CHOICE(setting, argument, ...)                                                        \
    [MOE4_SETTING_##setting] = {.name = (argument), .count = MOE4_HOW_MANY(double, __VA_ARGS__),   \
                                .values = {__VA_ARGS__}}
#define MOE4_REAL(setting, argument, from, to, ...)                                                \
    [MOE4_SETTING_##setting] = {.name = (argument), .count = MOE4_HOW_MANY(double, __VA_ARGS__),   \
                                .values = {__VA_ARGS__}, .is_real = true, .least = (from),         \
                                .most = (to)}
#define MOE4_SWITCH(setting, argument)                                                             \
    [MOE4_SETTING_##setting] = {.name = (argument), .count = 2, .values = {0, 1}, .is_option = true}
#define MOE4_REAL_OPTION(setting, argument, to, to_try)                                            \
    [MOE4_SETTING_##setting] = {.name = (argument), .count = 2, .values = {0, (to_try)},           \
                                .is_real = true, .most = (to), .is_option = true}
#define MOE4_GATED_SETTINGS                                                                        \
    MOE4_CHOICE(ACTIVATION, "activation", MOE4_ACTIVATION_SILU, MOE4_ACTIVATION_GELU_TANH,         \
                MOE4_ACTIVATION_RELU2, MOE4_ACTIVATION_CLAMPED_SWIGLU),                            \
    MOE4_REAL(LIMIT, "activation_limit", FLT_MIN, INFINITY, 7, 0.3f)

/* An entry of `operands` is a role and a shape, and then any other field by name. */
#define MOE4_INPUT(text, means)                                                                    \
    .name = (text), .role = MOE4_ROLE_INPUT, .meaning = MOE4_MEANS_##means
#define MOE4_OUTPUT(text) .name = (text), .role = MOE4_ROLE_OUTPUT
#define MOE4_TAP(text) .name = (text), .role = MOE4_ROLE_TAP
#define MOE4_SHAPE(type, ...)                                                                      \
    .dtype = (type), .rank = MOE4_HOW_MANY(moe4_extent, __VA_ARGS__), .shape = {__VA_ARGS__}
#define MOE4_SHAPE_IN_SET_DTYPE(...) MOE4_SHAPE(MOE4_BF16, __VA_ARGS__), .has_set_dtype = true
#define MOE4_WIDE .alignment = MOE4_ALIGN_WIDE

#define MOE4_ON_LAYER(text, kind)                                                                  \
    .name = (text), .takes_layer = true, .layer_kind = (kind), .has_schedules = true
#define MOE4_WIDTHS MOE4_HIDDEN("hidden", 16), MOE4_INTERMEDIATE("intermediate", 16)
/* top_k may pass the experts: a layer may hold a range of them, and ids may repeat. */
#define MOE4_ROUTED_SIZES                                                                          \
    {MOE4_TOKENS("tokens"), MOE4_TOP_K("top_k"), MOE4_EXPERTS("experts"), MOE4_WIDTHS}
#define MOE4_ROUTE_ROWS(width) MOE4_SHAPE(MOE4_BF16, DIM_T, DIM_K, width)

#define DIM_T {.dim = MOE4_DIM_TOKENS}
#define DIM_K {.dim = MOE4_DIM_TOP_K}
#define DIM_E {.dim = MOE4_DIM_EXPERTS}
#define DIM_H {.dim = MOE4_DIM_HIDDEN}
#define DIM_I {.dim = MOE4_DIM_INTERMEDIATE}
#define MOE4_FIXED(extent) {.fixed = (extent)}
#define MOE4_DERIVED(function) {.derive = (function)}
/* clang-format on */

#endif
