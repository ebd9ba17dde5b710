#include "common/tables/operators.h"

#include "common/base/error.h"
#include "common/operators/rows.h"
#include "common/tables/names.h"

const moe4_operator *const moe4_operators[MOE4_OP_COUNT] = {
    [MOE4_OP_FORWARD] = &moe4_forward_row,
    [MOE4_OP_EXPERTS] = &moe4_experts_row,
    [MOE4_OP_COMBINE] = &moe4_combine_row,
    [MOE4_OP_STEP_BF16] = &moe4_step_bf16_row,
    [MOE4_OP_STEP_F16] = &moe4_step_f16_row,
    [MOE4_OP_LINEAR] = &moe4_linear_row,
    [MOE4_OP_LINEAR_F32] = &moe4_linear_f32_row,
    [MOE4_OP_MLP] = &moe4_mlp_row,
    [MOE4_OP_PREPARE_BUCKETS] = &moe4_prepare_buckets_row,
    [MOE4_OP_PERMUTE] = &moe4_permute_row,
    [MOE4_OP_WEIGHTED_REDUCE] = &moe4_weighted_reduce_row,
    [MOE4_OP_BUCKETED_REDUCE] = &moe4_bucketed_reduce_row,
    [MOE4_OP_UNPERMUTE] = &moe4_unpermute_row,
    [MOE4_OP_GROUPED_GEMM] = &moe4_grouped_gemm_row,
    [MOE4_OP_TOP_K] = &moe4_top_k_row,
    [MOE4_OP_ROUTER_NORM] = &moe4_router_norm_row,
    [MOE4_OP_ROUTE] = &moe4_route_row,
    [MOE4_OP_BLOCK] = &moe4_block_row,
    [MOE4_OP_BLOCK_WITH_ROUTES] = &moe4_block_with_routes_row,
    [MOE4_OP_NVFP4_DEQUANTIZE] = &moe4_nvfp4_dequantize_row,
    [MOE4_OP_NVFP4_PREPARE_WEIGHT] = &moe4_nvfp4_prepare_weight_row,
    [MOE4_OP_NVFP4_RESTORE_WEIGHT] = &moe4_nvfp4_restore_weight_row,
    [MOE4_OP_NVFP4_QUANTIZE] = &moe4_nvfp4_quantize_row,
    [MOE4_OP_NVFP4_GATED_QUANTIZE] = &moe4_nvfp4_gated_quantize_row,
    [MOE4_OP_NVFP4_NORM_QUANTIZE] = &moe4_nvfp4_norm_quantize_row,
    [MOE4_OP_GATED_ACTIVATION] = &moe4_gated_activation_row,
    [MOE4_OP_AFFINE_PACK] = &moe4_affine_pack_row,
    [MOE4_OP_AFFINE_UNPACK] = &moe4_affine_unpack_row,
    [MOE4_OP_AFFINE_DEQUANTIZE] = &moe4_affine_dequantize_row,
    [MOE4_OP_AFFINE_PAIR] = &moe4_affine_pair_row,
    [MOE4_OP_STEP_E4M3] = &moe4_step_e4m3_row,
};

moe4_status moe4_find_operator(const char *name, moe4_op *op) {
    const char *names[MOE4_OP_COUNT];
    int row = 0;
    for (int i = 0; i < MOE4_OP_COUNT; i++)
        names[i] = moe4_operators[i]->name;
    MOE4_TRY(MOE4_FIND_ROW("operator", name, names, &row));
    *op = (moe4_op)row;
    return MOE4_OK;
}
