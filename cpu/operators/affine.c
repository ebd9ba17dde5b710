/* The definitions of the affine operators. Rows hold whole words and whole groups, so a tensor is
 * one stream, and a weight's index finds its code and its group. */
#include "common/numeric/affine.h"
#include "common/core/gating.h"
#include "common/numeric/lanes.h"
#include "common/operators/affine.h"
#include "cpu/device.h"

typedef struct matrix {
    void *const *parts;
    int bits;
    int group_size;
    moe4_dtype dtype;
} matrix;

static matrix matrix_at(const moe4_call *call, int first) {
    return (matrix){call->tensors + first, moe4_int_setting(call, MOE4_SETTING_BITS),
                    moe4_int_setting(call, MOE4_SETTING_GROUP_SIZE),
                    (moe4_dtype)moe4_int_setting(call, MOE4_SETTING_DTYPE)};
}

typedef struct group {
    const uint8_t *codes;
    float scale, offset;
} group;

/* The group that begins at the weight `first`. */
static group group_at(const matrix *m, int64_t first) {
    int64_t index = first / m->group_size;
    return (group){(const uint8_t *)m->parts[MOE4_AFFINE_PACKED] + first * m->bits / 8,
                   moe4_float_at(m->parts[MOE4_AFFINE_SCALES], m->dtype, index),
                   moe4_float_at(m->parts[MOE4_AFFINE_OFFSETS], m->dtype, index)};
}

static void pack_row(const void *context, int64_t row) {
    const moe4_call *call = context;
    int64_t eights = call->dims[MOE4_DIM_HIDDEN] / 8;
    int bits = moe4_int_setting(call, MOE4_SETTING_BITS);
    const uint8_t *codes = call->tensors[MOE4_PACK_FROM];
    uint8_t *packed = call->tensors[MOE4_PACK_TO];
    for (int64_t i = row * eights; i < (row + 1) * eights; i++)
        moe4_affine_pack_eight(codes + i * 8, bits, packed + i * bits);
}

static void unpack_row(const void *context, int64_t row) {
    const moe4_call *call = context;
    int64_t columns = call->dims[MOE4_DIM_HIDDEN];
    int bits = moe4_int_setting(call, MOE4_SETTING_BITS);
    uint8_t *codes = call->tensors[MOE4_PACK_TO];
    for (int64_t i = row * columns; i < (row + 1) * columns; i++)
        codes[i] = (uint8_t)moe4_affine_code(call->tensors[MOE4_PACK_FROM], bits, i);
}

static void dequantize_row(const void *context, int64_t row) {
    const moe4_call *call = context;
    int64_t columns = call->dims[MOE4_DIM_HIDDEN];
    matrix m = matrix_at(call, 0);
    uint16_t *values = call->tensors[MOE4_AFFINE_VALUES];
    for (int64_t first = row * columns; first < (row + 1) * columns; first += m.group_size) {
        group g = group_at(&m, first);
        for (int i = 0; i < m.group_size; i++)
            values[first + i] = moe4_affine_operand(moe4_affine_code(g.codes, m.bits, i), m.dtype,
                                                    g.scale, g.offset);
    }
}

/* Unlike a chain's operands, these weights stay in f32. */
static uint16_t dot(const matrix *m, int64_t row, const uint16_t *x, int64_t columns) {
    float sums[MOE4_LANES] = {0};
    for (int64_t first = 0; first < columns; first += m->group_size) {
        group g = group_at(m, row * columns + first);
        for (int i = 0; i < m->group_size; i++) {
            float weight = fmaf((float)moe4_affine_code(g.codes, m->bits, i), g.scale, g.offset);
            float *sum = &sums[moe4_lane_of(first + i, MOE4_AFFINE_RUN(m->bits))];
            *sum = fmaf(moe4_bf16_to_f32(x[first + i]), weight, *sum);
        }
    }
    return moe4_f32_to_bf16(moe4_lanes_tree(sums));
}

static void pair_route(const void *context, int64_t route) {
    const moe4_call *call = context;
    int64_t rows = call->dims[MOE4_DIM_INTERMEDIATE], columns = call->dims[MOE4_DIM_HIDDEN];
    int64_t id = ((const int32_t *)call->tensors[MOE4_PAIR_IDS])[route];
    bool held = id >= 0 && id < call->dims[MOE4_DIM_EXPERTS];
    matrix gate = matrix_at(call, MOE4_PAIR_GATE), up = matrix_at(call, MOE4_PAIR_UP);
    moe4_gating gating = moe4_gating_of_call(call);
    const uint16_t *x =
        (const uint16_t *)call->tensors[MOE4_PAIR_X] + route / call->dims[MOE4_DIM_TOP_K] * columns;
    uint16_t *g = call->tensors[MOE4_PAIR_G], *u = call->tensors[MOE4_PAIR_U];
    uint16_t *h = call->tensors[MOE4_PAIR_H];
    for (int64_t row = 0, at = route * rows; row < rows; row++, at++) {
        g[at] = held ? dot(&gate, id * rows + row, x, columns) : 0;
        u[at] = held ? dot(&up, id * rows + row, x, columns) : 0;
        if (h) /* every activation makes +0 of a skipped route's zeros */
            h[at] = moe4_f32_to_bf16(
                moe4_gated(&gating, moe4_bf16_to_f32(g[at]), moe4_bf16_to_f32(u[at])));
    }
}

moe4_status moe4_cpu_affine_pack(moe4_device *device, const moe4_call *call) {
    return moe4_cpu_each_row(device, call, pack_row);
}

moe4_status moe4_cpu_affine_unpack(moe4_device *device, const moe4_call *call) {
    return moe4_cpu_each_row(device, call, unpack_row);
}

moe4_status moe4_cpu_affine_dequantize(moe4_device *device, const moe4_call *call) {
    return moe4_cpu_each_row(device, call, dequantize_row);
}

moe4_status moe4_cpu_affine_pair(moe4_device *device, const moe4_call *call) {
    int64_t routes = call->dims[MOE4_DIM_TOKENS] * call->dims[MOE4_DIM_TOP_K];
    int64_t products = routes * call->dims[MOE4_DIM_INTERMEDIATE] * call->dims[MOE4_DIM_HIDDEN];
    int64_t work = moe4_min(products, INT32_MAX) * 2 * MOE4_SCALAR_COST;
    moe4_parallel_for(moe4_as_cpu(device)->threads, routes, work, pair_route, call);
    return MOE4_OK;
}
