/* NVFP4 on buffers, and the gated activation that may precede it. */
#include "common/operators/nvfp4.h"

#include "common/core/check.h"
#include "common/core/device.h"
#include "common/core/sized.h"
#include "common/numeric/nvfp4.h"
#include "common/numeric/scale_tiles.h"
#include "common/operators/rows.h"

static int64_t code_bytes(const moe4_call *call) {
    return call->dims[MOE4_DIM_HIDDEN] / 2;
}

static int64_t blocks(const moe4_call *call) {
    return call->dims[MOE4_DIM_HIDDEN] / MOE4_NVFP4_BLOCK;
}

static int64_t tiles_down(const moe4_call *call) {
    return moe4_scale_tiles_down(call->dims[MOE4_DIM_TOKENS]);
}

static int64_t tiles_across(const moe4_call *call) {
    return moe4_scale_tiles_across(blocks(call));
}

/* clang-format off */
#define MATRIX_SIZES {MOE4_ROWS, MOE4_HIDDEN("columns", MOE4_NVFP4_BLOCK)}

#define VALUES MOE4_SHAPE(MOE4_BF16, DIM_T, DIM_H)
#define CODES MOE4_SHAPE(MOE4_U8, DIM_T, MOE4_DERIVED(code_bytes)), MOE4_WIDE
#define SCALES MOE4_SHAPE(MOE4_F8_E4M3, DIM_T, MOE4_DERIVED(blocks))
#define TILED_SCALES                                                                               \
    MOE4_SHAPE(MOE4_F8_E4M3, MOE4_DERIVED(tiles_down), MOE4_DERIVED(tiles_across),                 \
               MOE4_FIXED(MOE4_SCALE_TILE_BYTES))

/* A subnormal one would mean 0 to a caller that flushes them. The last two values push quotients
 * and products to the ends of f32. */
#define FACTOR(name)                                                                               \
    MOE4_REAL(SCALE, name, FLT_MIN, FLT_MAX, 0.0123f, 1, 0x1p-9f, 37.3f, 3e-38f, 1e37f)

#define QUANTIZED                                                                                  \
    [MOE4_QUANTIZE_SCALES] = {MOE4_OUTPUT("scales"), TILED_SCALES},                                \
    [MOE4_QUANTIZE_CODES] = {MOE4_OUTPUT("codes"), CODES}

#define WEIGHT_OPERANDS(from, to)                                                                  \
    {[MOE4_WEIGHT_CODES] = {MOE4_INPUT("codes", CODES), CODES},                                    \
     [MOE4_WEIGHT_SCALES] = {MOE4_INPUT("scales", SCALE_BYTES), from},                             \
     [MOE4_WEIGHT_OUT_CODES] = {MOE4_OUTPUT("out_codes"), CODES},                                  \
     [MOE4_WEIGHT_OUT_SCALES] = {MOE4_OUTPUT("out_scales"), to}}

const moe4_operator moe4_nvfp4_dequantize_row = {
    .name = "nvfp4_dequantize", .sizes = MATRIX_SIZES, .settings = {FACTOR("global_scale")},
    .operands = {
        [MOE4_DEQUANTIZE_CODES] = {MOE4_INPUT("codes", CODES), CODES},
        [MOE4_DEQUANTIZE_SCALES] = {MOE4_INPUT("scales", SCALE_BYTES), SCALES},
        [MOE4_DEQUANTIZE_VALUES] = {MOE4_OUTPUT("values"), VALUES},
    },
};

const moe4_operator moe4_nvfp4_prepare_weight_row = {
    .name = "nvfp4_prepare_weight", .sizes = MATRIX_SIZES,
    .operands = WEIGHT_OPERANDS(SCALES, TILED_SCALES),
};

const moe4_operator moe4_nvfp4_restore_weight_row = {
    .name = "nvfp4_restore_weight", .sizes = MATRIX_SIZES, .mixes_tokens = true,
    .operands = WEIGHT_OPERANDS(TILED_SCALES, SCALES),
};

const moe4_operator moe4_nvfp4_quantize_row = {
    .name = "nvfp4_quantize", .sizes = MATRIX_SIZES, .settings = {FACTOR("input_scale")},
    .operands = {[MOE4_QUANTIZE_X] = {MOE4_INPUT("x", VALUES), VALUES}, QUANTIZED},
};

const moe4_operator moe4_nvfp4_gated_quantize_row = {
    .name = "nvfp4_gated_quantize", .sizes = MATRIX_SIZES,
    .settings = {MOE4_GATED_SETTINGS, FACTOR("input_scale")},
    .operands = {
        [MOE4_QUANTIZE_X] = {MOE4_INPUT("g", VALUES), VALUES},
        [MOE4_QUANTIZE_FACTOR] = {MOE4_INPUT("u", VALUES), VALUES},
        QUANTIZED,
    },
};

const moe4_operator moe4_nvfp4_norm_quantize_row = {
    .name = "nvfp4_norm_quantize", .sizes = MATRIX_SIZES,
    .settings = {MOE4_REAL(EPSILON, "epsilon", 0, FLT_MAX, 1e-6f, 0, 1), FACTOR("input_scale")},
    .operands = {
        [MOE4_QUANTIZE_X] = {MOE4_INPUT("x", VALUES), VALUES},
        [MOE4_QUANTIZE_FACTOR] = {MOE4_INPUT("weight", VALUES), MOE4_SHAPE(MOE4_BF16, DIM_H)},
        [MOE4_QUANTIZE_INVERSE_RMS] = {MOE4_OUTPUT("inverse_rms"), MOE4_SHAPE(MOE4_F32, DIM_T)},
        QUANTIZED,
    },
};

const moe4_operator moe4_gated_activation_row = {
    .name = "gated_activation", .sizes = MATRIX_SIZES, .settings = {MOE4_GATED_SETTINGS},
    .operands = {
        [MOE4_GATED_G] = {MOE4_INPUT("g", VALUES), VALUES},
        [MOE4_GATED_U] = {MOE4_INPUT("u", VALUES), VALUES},
        [MOE4_GATED_H] = {MOE4_OUTPUT("h"), VALUES},
    },
};
/* clang-format on */

moe4_status moe4_nvfp4_tiled_scales_size(int64_t rows, int64_t columns, size_t *bytes) {
    moe4_call call = moe4_matrix_call(MOE4_OP_NVFP4_QUANTIZE, rows, columns, NULL);
    moe4_signature signature;
    call.settings[MOE4_SETTING_SCALE] = 1;
    MOE4_TRY(moe4_check_pointer("bytes", bytes));
    *bytes = 0;
    MOE4_TRY(moe4_resolve(&call, &signature));
    *bytes = signature.operands[MOE4_QUANTIZE_SCALES].bytes;
    return MOE4_OK;
}

moe4_status moe4_nvfp4_dequantize(moe4_device *device, const moe4_nvfp4_dequantize_args *args) {
    moe4_nvfp4_dequantize_args ours;
    MOE4_TRY(MOE4_READ_SIZED(moe4_nvfp4_dequantize_args, stream, args, &ours));
    moe4_call call =
        moe4_matrix_call(MOE4_OP_NVFP4_DEQUANTIZE, ours.rows, ours.columns, ours.stream);
    call.settings[MOE4_SETTING_SCALE] = ours.global_scale;
    call.tensors[MOE4_DEQUANTIZE_CODES] = (void *)ours.codes;
    call.tensors[MOE4_DEQUANTIZE_SCALES] = (void *)ours.scales;
    call.tensors[MOE4_DEQUANTIZE_VALUES] = ours.values;
    return moe4_dispatch(device, &call);
}

static moe4_status move_weight(moe4_op op, moe4_device *device,
                               const moe4_nvfp4_weight_args *args) {
    moe4_nvfp4_weight_args ours;
    MOE4_TRY(MOE4_READ_SIZED(moe4_nvfp4_weight_args, stream, args, &ours));
    moe4_call call = moe4_matrix_call(op, ours.rows, ours.columns, ours.stream);
    call.tensors[MOE4_WEIGHT_CODES] = (void *)ours.codes;
    call.tensors[MOE4_WEIGHT_SCALES] = (void *)ours.scales;
    call.tensors[MOE4_WEIGHT_OUT_CODES] = ours.out_codes;
    call.tensors[MOE4_WEIGHT_OUT_SCALES] = ours.out_scales;
    return moe4_dispatch(device, &call);
}

moe4_status moe4_nvfp4_prepare_weight(moe4_device *device, const moe4_nvfp4_weight_args *args) {
    return move_weight(MOE4_OP_NVFP4_PREPARE_WEIGHT, device, args);
}

moe4_status moe4_nvfp4_restore_weight(moe4_device *device, const moe4_nvfp4_weight_args *args) {
    return move_weight(MOE4_OP_NVFP4_RESTORE_WEIGHT, device, args);
}

static moe4_status quantize(moe4_device *device, moe4_call *call, float input_scale, void *codes,
                            void *scales) {
    call->settings[MOE4_SETTING_SCALE] = input_scale;
    call->tensors[MOE4_QUANTIZE_CODES] = codes;
    call->tensors[MOE4_QUANTIZE_SCALES] = scales;
    return moe4_dispatch(device, call);
}

moe4_status moe4_nvfp4_quantize(moe4_device *device, const moe4_nvfp4_quantize_args *args) {
    moe4_nvfp4_quantize_args ours;
    MOE4_TRY(MOE4_READ_SIZED(moe4_nvfp4_quantize_args, stream, args, &ours));
    moe4_call call = moe4_matrix_call(MOE4_OP_NVFP4_QUANTIZE, ours.rows, ours.columns, ours.stream);
    call.tensors[MOE4_QUANTIZE_X] = (void *)ours.x;
    return quantize(device, &call, ours.input_scale, ours.codes, ours.scales);
}

moe4_status moe4_nvfp4_gated_quantize(moe4_device *device,
                                      const moe4_nvfp4_gated_quantize_args *args) {
    moe4_nvfp4_gated_quantize_args ours;
    MOE4_TRY(MOE4_READ_SIZED(moe4_nvfp4_gated_quantize_args, stream, args, &ours));
    moe4_call call =
        moe4_matrix_call(MOE4_OP_NVFP4_GATED_QUANTIZE, ours.rows, ours.columns, ours.stream);
    moe4_set_activation(&call, ours.activation, ours.activation_limit);
    call.tensors[MOE4_QUANTIZE_X] = (void *)ours.g;
    call.tensors[MOE4_QUANTIZE_FACTOR] = (void *)ours.u;
    return quantize(device, &call, ours.input_scale, ours.codes, ours.scales);
}

moe4_status moe4_nvfp4_norm_quantize(moe4_device *device,
                                     const moe4_nvfp4_norm_quantize_args *args) {
    moe4_nvfp4_norm_quantize_args ours;
    MOE4_TRY(MOE4_READ_SIZED(moe4_nvfp4_norm_quantize_args, stream, args, &ours));
    moe4_call call =
        moe4_matrix_call(MOE4_OP_NVFP4_NORM_QUANTIZE, ours.rows, ours.columns, ours.stream);
    call.settings[MOE4_SETTING_EPSILON] = ours.epsilon;
    call.tensors[MOE4_QUANTIZE_X] = (void *)ours.x;
    call.tensors[MOE4_QUANTIZE_FACTOR] = (void *)ours.weight;
    call.tensors[MOE4_QUANTIZE_INVERSE_RMS] = ours.inverse_rms;
    return quantize(device, &call, ours.input_scale, ours.codes, ours.scales);
}

moe4_status moe4_gated_activation(moe4_device *device, const moe4_gated_activation_args *args) {
    moe4_gated_activation_args ours;
    MOE4_TRY(MOE4_READ_SIZED(moe4_gated_activation_args, stream, args, &ours));
    moe4_call call =
        moe4_matrix_call(MOE4_OP_GATED_ACTIVATION, ours.rows, ours.columns, ours.stream);
    moe4_set_activation(&call, ours.activation, ours.activation_limit);
    call.tensors[MOE4_GATED_G] = (void *)ours.g;
    call.tensors[MOE4_GATED_U] = (void *)ours.u;
    call.tensors[MOE4_GATED_H] = ours.h;
    return moe4_dispatch(device, &call);
}
