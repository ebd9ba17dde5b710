/* Affine weights on buffers. */
#include "common/operators/affine.h"

#include "common/core/device.h"
#include "common/core/error.h"
#include "common/core/sized.h"
#include "common/operators/rows.h"

enum { WORD_BITS = 32 };

static int64_t words(const moe4_call *call) {
    return call->dims[MOE4_DIM_HIDDEN] * moe4_int_setting(call, MOE4_SETTING_BITS) / WORD_BITS;
}

static int64_t groups(const moe4_call *call) {
    return call->dims[MOE4_DIM_HIDDEN] / moe4_int_setting(call, MOE4_SETTING_GROUP_SIZE);
}

/* clang-format off */
#define WIDTH MOE4_CHOICE(BITS, "bits", 2, 3, 4, 5, 6, 8)
#define FORMAT                                                                                     \
    WIDTH, MOE4_CHOICE(GROUP_SIZE, "group_size", 32, 64, 128),                                     \
    MOE4_CHOICE(DTYPE, "scale_dtype", MOE4_BF16, MOE4_F16, MOE4_F32)

#define WHOLE_GROUPS(argument)                                                                     \
    [MOE4_DIM_HIDDEN] = {.name = (argument), .least = WORD_BITS, .most = MOE4_MAX_WIDTH,           \
                         .multiple = WORD_BITS, .whole_groups = true}

#define CODES MOE4_SHAPE(MOE4_U8, DIM_T, DIM_H), MOE4_WIDE
#define PACKED(...) MOE4_SHAPE(MOE4_U32, __VA_ARGS__, MOE4_DERIVED(words)), MOE4_WIDE
#define PER_GROUP(...)                                                                             \
    MOE4_SHAPE_IN_SET_DTYPE(__VA_ARGS__, MOE4_DERIVED(groups)), .alignment = MOE4_ALIGN_ELEMENT

/* The three tensors from position `first`, whose rows have the extents that follow `prefix`. */
#define MATRIX(first, prefix, ...)                                                                 \
    [(first) + MOE4_AFFINE_PACKED] = {MOE4_INPUT(#prefix "packed", CODES), PACKED(__VA_ARGS__)},   \
    [(first) + MOE4_AFFINE_SCALES] = {MOE4_INPUT(#prefix "scales", GROUP_SCALES),                  \
                                      PER_GROUP(__VA_ARGS__)},                                     \
    [(first) + MOE4_AFFINE_OFFSETS] = {MOE4_INPUT(#prefix "offsets", GROUP_OFFSETS),               \
                                       PER_GROUP(__VA_ARGS__)}

#define ROUTE_ROWS MOE4_SHAPE(MOE4_BF16, DIM_T, DIM_K, DIM_I)

const moe4_operator moe4_affine_pack_row = {
    .name = "affine_pack", .sizes = {MOE4_ROWS, MOE4_HIDDEN("columns", WORD_BITS)},
    .settings = {WIDTH},
    .operands = {
        [MOE4_PACK_FROM] = {MOE4_INPUT("codes", CODES), CODES},
        [MOE4_PACK_TO] = {MOE4_OUTPUT("packed"), PACKED(DIM_T)},
    },
};

const moe4_operator moe4_affine_unpack_row = {
    .name = "affine_unpack", .sizes = {MOE4_ROWS, MOE4_HIDDEN("columns", WORD_BITS)},
    .settings = {WIDTH},
    .operands = {
        [MOE4_PACK_FROM] = {MOE4_INPUT("packed", CODES), PACKED(DIM_T)},
        [MOE4_PACK_TO] = {MOE4_OUTPUT("codes"), CODES},
    },
};

const moe4_operator moe4_affine_dequantize_row = {
    .name = "affine_dequantize", .sizes = {MOE4_ROWS, WHOLE_GROUPS("columns")},
    .settings = {FORMAT},
    .operands = {
        MATRIX(0, , DIM_T),
        [MOE4_AFFINE_VALUES] = {MOE4_OUTPUT("values"), MOE4_SHAPE(MOE4_BF16, DIM_T, DIM_H)},
    },
};

const moe4_operator moe4_affine_pair_row = {
    .name = "affine_pair",
    .sizes = {MOE4_TOKENS("tokens"), MOE4_TOP_K_OF_EXPERTS("top_k"), MOE4_EXPERTS("experts"),
              WHOLE_GROUPS("hidden"), MOE4_INTERMEDIATE("intermediate", 1)},
    .settings = {FORMAT, MOE4_GATED_SETTINGS},
    .operands = {
        [MOE4_PAIR_X] = {MOE4_INPUT("x", VALUES), MOE4_SHAPE(MOE4_BF16, DIM_T, DIM_H)},
        [MOE4_PAIR_IDS] = {MOE4_INPUT("ids", IDS), MOE4_SHAPE(MOE4_I32, DIM_T, DIM_K)},
        MATRIX(MOE4_PAIR_GATE, gate_, DIM_E, DIM_I),
        MATRIX(MOE4_PAIR_UP, up_, DIM_E, DIM_I),
        [MOE4_PAIR_G] = {MOE4_OUTPUT("g"), ROUTE_ROWS},
        [MOE4_PAIR_U] = {MOE4_OUTPUT("u"), ROUTE_ROWS},
        [MOE4_PAIR_H] = {MOE4_TAP("h"), ROUTE_ROWS},
    },
};
/* clang-format on */

static void set_format(moe4_call *call, int32_t bits, int32_t group_size, moe4_dtype scale_dtype) {
    call->settings[MOE4_SETTING_BITS] = bits;
    call->settings[MOE4_SETTING_GROUP_SIZE] = group_size;
    call->settings[MOE4_SETTING_DTYPE] = scale_dtype;
}

static void set_matrix(void **tensors, const void *packed, const void *scales,
                       const void *offsets) {
    tensors[MOE4_AFFINE_PACKED] = (void *)packed;
    tensors[MOE4_AFFINE_SCALES] = (void *)scales;
    tensors[MOE4_AFFINE_OFFSETS] = (void *)offsets;
}

moe4_status moe4_affine_pack(moe4_device *device, const moe4_affine_pack_args *args) {
    moe4_affine_pack_args ours;
    MOE4_TRY(MOE4_READ_SIZED(moe4_affine_pack_args, stream, args, &ours));
    moe4_call call = moe4_matrix_call(MOE4_OP_AFFINE_PACK, ours.rows, ours.columns, ours.stream);
    call.settings[MOE4_SETTING_BITS] = ours.bits;
    call.tensors[MOE4_PACK_FROM] = (void *)ours.codes;
    call.tensors[MOE4_PACK_TO] = ours.packed;
    return moe4_dispatch(device, &call);
}

moe4_status moe4_affine_unpack(moe4_device *device, const moe4_affine_unpack_args *args) {
    moe4_affine_unpack_args ours;
    MOE4_TRY(MOE4_READ_SIZED(moe4_affine_unpack_args, stream, args, &ours));
    moe4_call call = moe4_matrix_call(MOE4_OP_AFFINE_UNPACK, ours.rows, ours.columns, ours.stream);
    call.settings[MOE4_SETTING_BITS] = ours.bits;
    call.tensors[MOE4_PACK_FROM] = (void *)ours.packed;
    call.tensors[MOE4_PACK_TO] = ours.codes;
    return moe4_dispatch(device, &call);
}

moe4_status moe4_affine_dequantize(moe4_device *device, const moe4_affine_dequantize_args *args) {
    moe4_affine_dequantize_args ours;
    MOE4_TRY(MOE4_READ_SIZED(moe4_affine_dequantize_args, stream, args, &ours));
    moe4_call call =
        moe4_matrix_call(MOE4_OP_AFFINE_DEQUANTIZE, ours.rows, ours.columns, ours.stream);
    set_format(&call, ours.bits, ours.group_size, ours.scale_dtype);
    set_matrix(call.tensors, ours.packed, ours.scales, ours.offsets);
    call.tensors[MOE4_AFFINE_VALUES] = ours.values;
    return moe4_dispatch(device, &call);
}

moe4_status moe4_affine_pair(moe4_device *device, const moe4_affine_pair_args *args) {
    moe4_affine_pair_args ours;
    MOE4_TRY(MOE4_READ_SIZED(moe4_affine_pair_args, stream, args, &ours));
    moe4_call call = {.op = MOE4_OP_AFFINE_PAIR,
                      .dims = {[MOE4_DIM_TOKENS] = ours.tokens,
                               [MOE4_DIM_TOP_K] = ours.top_k,
                               [MOE4_DIM_EXPERTS] = ours.experts,
                               [MOE4_DIM_HIDDEN] = ours.hidden,
                               [MOE4_DIM_INTERMEDIATE] = ours.intermediate},
                      .tensors = {[MOE4_PAIR_X] = (void *)ours.x,
                                  [MOE4_PAIR_IDS] = (void *)ours.ids,
                                  [MOE4_PAIR_G] = ours.g,
                                  [MOE4_PAIR_U] = ours.u,
                                  [MOE4_PAIR_H] = ours.h},
                      .stream = ours.stream};
    set_format(&call, ours.bits, ours.group_size, ours.scale_dtype);
    moe4_set_activation(&call, ours.activation, ours.activation_limit);
    set_matrix(call.tensors + MOE4_PAIR_GATE, ours.gate_packed, ours.gate_scales,
               ours.gate_offsets);
    set_matrix(call.tensors + MOE4_PAIR_UP, ours.up_packed, ours.up_scales, ours.up_offsets);
    return moe4_dispatch(device, &call);
}
