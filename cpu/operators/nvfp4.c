/* The definitions of the NVFP4 operators and of the gated activation, a row at a time. */
#include "common/operators/nvfp4.h"

#include "common/core/gating.h"
#include "common/numeric/nvfp4_quantize.h"
#include "common/numeric/rms_norm.h"
#include "common/numeric/scale_tiles.h"
#include "cpu/device.h"

enum { BLOCK = MOE4_NVFP4_BLOCK };

static int64_t blocks_of(const moe4_call *call) {
    return call->dims[MOE4_DIM_HIDDEN] / BLOCK;
}

static float bf16_at(const moe4_call *call, int tensor, int64_t index) {
    return moe4_bf16_to_f32(((const uint16_t *)call->tensors[tensor])[index]);
}

static uint16_t gated(const moe4_call *call, float g, float u) {
    moe4_gating gating = moe4_gating_of_call(call);
    return moe4_f32_to_bf16(moe4_gated(&gating, g, u));
}

static void gate_row(const void *context, int64_t row) {
    const moe4_call *call = context;
    int64_t columns = call->dims[MOE4_DIM_HIDDEN];
    uint16_t *h = call->tensors[MOE4_GATED_H];
    for (int64_t i = row * columns; i < (row + 1) * columns; i++)
        h[i] = gated(call, bf16_at(call, MOE4_GATED_G, i), bf16_at(call, MOE4_GATED_U, i));
}

static void dequantize_row(const void *context, int64_t row) {
    const moe4_call *call = context;
    int64_t columns = call->dims[MOE4_DIM_HIDDEN];
    const uint8_t *codes = call->tensors[MOE4_DEQUANTIZE_CODES];
    const uint8_t *scales = call->tensors[MOE4_DEQUANTIZE_SCALES];
    uint16_t *values = call->tensors[MOE4_DEQUANTIZE_VALUES];
    for (int64_t i = row * columns; i < (row + 1) * columns; i++)
        values[i] = moe4_nvfp4_dequantize_value(moe4_nvfp4_code(codes, i), scales[i / BLOCK],
                                                moe4_real_setting(call, MOE4_SETTING_SCALE));
}

static void move_row(const void *context, int64_t row) {
    const moe4_call *call = context;
    int64_t blocks = blocks_of(call), code_bytes = blocks * BLOCK / 2;
    const uint8_t *from = call->tensors[MOE4_WEIGHT_SCALES];
    uint8_t *to = call->tensors[MOE4_WEIGHT_OUT_SCALES];
    memcpy((uint8_t *)call->tensors[MOE4_WEIGHT_OUT_CODES] + row * code_bytes,
           (const uint8_t *)call->tensors[MOE4_WEIGHT_CODES] + row * code_bytes,
           (size_t)code_bytes);
    for (int64_t block = 0; block < blocks; block++) {
        int64_t plain = row * blocks + block, tiled = moe4_tiled_scale_offset(row, block, blocks);
        if (call->op == MOE4_OP_NVFP4_PREPARE_WEIGHT)
            to[tiled] = from[plain];
        else
            to[plain] = from[tiled];
    }
}

static uint16_t value_to_quantize(const moe4_call *call, int64_t row, int64_t column) {
    int64_t index = row * call->dims[MOE4_DIM_HIDDEN] + column;
    float x = bf16_at(call, MOE4_QUANTIZE_X, index);
    if (call->op == MOE4_OP_NVFP4_GATED_QUANTIZE)
        return gated(call, x, bf16_at(call, MOE4_QUANTIZE_FACTOR, index));
    if (call->op == MOE4_OP_NVFP4_NORM_QUANTIZE) {
        const float *inverse_rms = call->tensors[MOE4_QUANTIZE_INVERSE_RMS];
        x = moe4_normalized(x, inverse_rms[row], bf16_at(call, MOE4_QUANTIZE_FACTOR, column));
    }
    return moe4_f32_to_bf16(x);
}

static void quantize_row(const void *context, int64_t row) {
    const moe4_call *call = context;
    int64_t columns = call->dims[MOE4_DIM_HIDDEN], blocks = blocks_of(call);
    const uint16_t *x = call->tensors[MOE4_QUANTIZE_X];
    float *inverse_rms = call->tensors[MOE4_QUANTIZE_INVERSE_RMS];
    uint8_t *codes = call->tensors[MOE4_QUANTIZE_CODES];
    uint8_t *scales = call->tensors[MOE4_QUANTIZE_SCALES];
    if (call->op == MOE4_OP_NVFP4_NORM_QUANTIZE)
        inverse_rms[row] = moe4_inverse_rms(x + row * columns, NULL, columns,
                                            moe4_real_setting(call, MOE4_SETTING_EPSILON));
    for (int64_t block = 0; block < blocks; block++) {
        uint16_t values[BLOCK];
        for (int i = 0; i < BLOCK; i++)
            values[i] = value_to_quantize(call, row, block * BLOCK + i);
        scales[moe4_tiled_scale_offset(row, block, blocks)] =
            moe4_nvfp4_quantize_block(values, moe4_real_setting(call, MOE4_SETTING_SCALE),
                                      codes + (row * blocks + block) * (BLOCK / 2));
    }
}

static void clear_tiles(const moe4_call *call, int tensor) {
    memset(call->tensors[tensor], 0,
           (size_t)moe4_scale_tiles_bytes(call->dims[MOE4_DIM_TOKENS], blocks_of(call)));
}

moe4_status moe4_cpu_gated_activation(moe4_device *device, const moe4_call *call) {
    return moe4_cpu_each_row(device, call, gate_row);
}

moe4_status moe4_cpu_nvfp4_dequantize(moe4_device *device, const moe4_call *call) {
    return moe4_cpu_each_row(device, call, dequantize_row);
}

moe4_status moe4_cpu_nvfp4_weight(moe4_device *device, const moe4_call *call) {
    if (call->op == MOE4_OP_NVFP4_PREPARE_WEIGHT)
        clear_tiles(call, MOE4_WEIGHT_OUT_SCALES);
    return moe4_cpu_each_row(device, call, move_row);
}

moe4_status moe4_cpu_nvfp4_quantize(moe4_device *device, const moe4_call *call) {
    clear_tiles(call, MOE4_QUANTIZE_SCALES);
    return moe4_cpu_each_row(device, call, quantize_row);
}
