/* The operators on NVFP4 and affine buffers. */
#include "kernels/operators/matrix.h"
#include "common/core/gating.h"
#include "common/numeric/lanes.h"
#include "common/numeric/nvfp4.h"
#include "common/operators/affine.h"
#include "common/operators/nvfp4.h"
#include "gpu/gpu.h"

static int64_t pieces_of(const moe4_call *call) {
    return call->dims[MOE4_DIM_TOKENS] * call->dims[MOE4_DIM_HIDDEN] / MOE4_PIECE;
}

/* ---- NVFP4 ---- */

static moe4_tiled_matrix tiled_matrix_of(const moe4_call *call) {
    int64_t blocks = call->dims[MOE4_DIM_HIDDEN] / MOE4_NVFP4_BLOCK;
    return (moe4_tiled_matrix){(uint32_t)call->dims[MOE4_DIM_TOKENS], (uint32_t)blocks,
                               (uint32_t)moe4_scale_tiles_across(blocks)};
}

static int64_t tiled_bytes(moe4_tiled_matrix matrix) {
    return moe4_scale_tiles_bytes(matrix.rows, matrix.blocks);
}

moe4_status moe4_gpu_nvfp4_dequantize(moe4_device *device, const moe4_call *call) {
    moe4_dequantize_params params = {
        .pieces = (size_t)pieces_of(call),
        .codes = call->tensors[MOE4_DEQUANTIZE_CODES],
        .scales = call->tensors[MOE4_DEQUANTIZE_SCALES],
        .values = call->tensors[MOE4_DEQUANTIZE_VALUES],
        .global_scale = moe4_real_setting(call, MOE4_SETTING_SCALE),
    };
    return moe4_launch_threads(device, &moe4_nvfp4_dequantize_kernel,
                               moe4_divide_up(pieces_of(call), MOE4_DEQUANTIZE_PIECES), &params,
                               call->stream);
}

moe4_status moe4_gpu_nvfp4_weight(moe4_device *device, const moe4_call *call) {
    moe4_retile_params params = {
        .matrix = tiled_matrix_of(call),
        .codes = call->tensors[MOE4_WEIGHT_CODES],
        .scales = call->tensors[MOE4_WEIGHT_SCALES],
        .out_codes = call->tensors[MOE4_WEIGHT_OUT_CODES],
        .out_scales = call->tensors[MOE4_WEIGHT_OUT_SCALES],
        .to_tiles = call->op == MOE4_OP_NVFP4_PREPARE_WEIGHT,
    };
    return moe4_launch_threads(device, &moe4_nvfp4_retile_kernel, tiled_bytes(params.matrix),
                               &params, call->stream);
}

moe4_status moe4_gpu_nvfp4_quantize(moe4_device *device, const moe4_call *call) {
    moe4_quantize_params params = {
        .matrix = tiled_matrix_of(call),
        .x = call->tensors[MOE4_QUANTIZE_X],
        .factor = call->tensors[MOE4_QUANTIZE_FACTOR],
        .inverse_rms = call->tensors[MOE4_QUANTIZE_INVERSE_RMS],
        .codes = call->tensors[MOE4_QUANTIZE_CODES],
        .scales = call->tensors[MOE4_QUANTIZE_SCALES],
        .input_scale = moe4_real_setting(call, MOE4_SETTING_SCALE),
        .epsilon = moe4_real_setting(call, MOE4_SETTING_EPSILON),
        .gating = moe4_gating_of_call(call),
    };
    const moe4_kernel *kernel = &moe4_nvfp4_quantize_kernel;
    if (call->op == MOE4_OP_NVFP4_GATED_QUANTIZE) {
        kernel = &moe4_nvfp4_gated_quantize_kernel;
    } else if (call->op == MOE4_OP_NVFP4_NORM_QUANTIZE) {
        kernel = &moe4_nvfp4_norm_quantize_kernel;
        MOE4_TRY(moe4_launch(device, &moe4_inverse_rms_kernel, call->dims[MOE4_DIM_TOKENS], &params,
                             call->stream));
    }
    return moe4_launch_threads(device, kernel, tiled_bytes(params.matrix), &params, call->stream);
}

moe4_status moe4_gpu_gated_activation(moe4_device *device, const moe4_call *call) {
    moe4_gated_params params = {
        .pieces = (size_t)pieces_of(call),
        .g = call->tensors[MOE4_GATED_G],
        .u = call->tensors[MOE4_GATED_U],
        .h = call->tensors[MOE4_GATED_H],
        .gating = moe4_gating_of_call(call),
    };
    return moe4_launch_threads(device, &moe4_gated_activation_kernel, pieces_of(call), &params,
                               call->stream);
}

/* ---- Affine ---- */

static moe4_affine_matrix affine_matrix_at(const moe4_call *call, int first) {
    return (moe4_affine_matrix){
        .packed = call->tensors[first + MOE4_AFFINE_PACKED],
        .scales = call->tensors[first + MOE4_AFFINE_SCALES],
        .offsets = call->tensors[first + MOE4_AFFINE_OFFSETS],
        .bits = moe4_int_setting(call, MOE4_SETTING_BITS),
        .group_shift = __builtin_ctz((unsigned)moe4_int_setting(call, MOE4_SETTING_GROUP_SIZE)),
        .dtype = (moe4_dtype)moe4_int_setting(call, MOE4_SETTING_DTYPE),
    };
}

moe4_status moe4_gpu_affine_pack(moe4_device *device, const moe4_call *call) {
    moe4_affine_pack_params params = {
        .pieces = (size_t)pieces_of(call),
        .from = call->tensors[MOE4_PACK_FROM],
        .to = call->tensors[MOE4_PACK_TO],
        .bits = moe4_int_setting(call, MOE4_SETTING_BITS),
        .unpacks = call->op == MOE4_OP_AFFINE_UNPACK,
    };
    return moe4_launch_threads(device, &moe4_affine_pack_kernel, pieces_of(call), &params,
                               call->stream);
}

moe4_status moe4_gpu_affine_dequantize(moe4_device *device, const moe4_call *call) {
    moe4_affine_dequantize_params params = {
        .pieces = (size_t)pieces_of(call),
        .matrix = affine_matrix_at(call, 0),
        .values = call->tensors[MOE4_AFFINE_VALUES],
    };
    return moe4_launch_threads(device, &moe4_affine_dequantize_kernel, pieces_of(call), &params,
                               call->stream);
}

moe4_status moe4_gpu_affine_pair(moe4_device *device, const moe4_call *call) {
    const int64_t *dims = call->dims, most_warps = 1 << 17;
    int64_t outputs = dims[MOE4_DIM_TOKENS] * dims[MOE4_DIM_TOP_K] * dims[MOE4_DIM_INTERMEDIATE];
    moe4_affine_pair_params params = {
        .outputs = (size_t)outputs,
        .top_k = (int32_t)dims[MOE4_DIM_TOP_K],
        .experts = (int32_t)dims[MOE4_DIM_EXPERTS],
        .rows = (int32_t)dims[MOE4_DIM_INTERMEDIATE],
        .columns = (int32_t)dims[MOE4_DIM_HIDDEN],
        .x = call->tensors[MOE4_PAIR_X],
        .ids = call->tensors[MOE4_PAIR_IDS],
        .gate = affine_matrix_at(call, MOE4_PAIR_GATE),
        .up = affine_matrix_at(call, MOE4_PAIR_UP),
        .g = call->tensors[MOE4_PAIR_G],
        .u = call->tensors[MOE4_PAIR_U],
        .h = call->tensors[MOE4_PAIR_H],
        .gating = moe4_gating_of_call(call),
    };
    int64_t warps = outputs < most_warps ? outputs : most_warps;
    return moe4_launch_threads(device, &moe4_affine_pair_kernel, warps * MOE4_LANES, &params,
                               call->stream);
}
