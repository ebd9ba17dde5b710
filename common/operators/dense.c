/* Bucket preparation, permute, the weighted reduces and the grouped GEMM. */
#include "common/operators/dense.h"

#include "common/core/check.h"
#include "common/core/device.h"
#include "common/core/sized.h"
#include "common/operators/rows.h"

/* clang-format off */
#define ROUTES MOE4_DERIVED(moe4_routes_extent)
#define OFFSETS MOE4_DERIVED(moe4_offsets_extent)
#define DTYPE MOE4_CHOICE(DTYPE, "dtype", MOE4_BF16, MOE4_F16, MOE4_F32)
#define VALUES_OF(...) MOE4_SHAPE_IN_SET_DTYPE(__VA_ARGS__), MOE4_WIDE
#define IDS {MOE4_INPUT("ids", IDS), MOE4_SHAPE(MOE4_I32, DIM_T, DIM_K)}
#define LIST(name, extent) {MOE4_OUTPUT(name), MOE4_SHAPE(MOE4_I32, extent)}

const moe4_operator moe4_prepare_buckets_row = {
    .name = "prepare_buckets", .mixes_tokens = true,
    .sizes = {MOE4_TOKENS("tokens"), MOE4_TOP_K_OF_EXPERTS("top_k"), MOE4_EXPERTS("experts")},
    .operands = {
        [MOE4_BUCKETS_IDS] = IDS,
        [MOE4_BUCKETS_COUNTS] = LIST("counts", DIM_E),
        [MOE4_BUCKETS_OFFSETS] = LIST("offsets", DIM_E),
        [MOE4_BUCKETS_ORDER] = LIST("order", ROUTES),
        [MOE4_BUCKETS_POSITIONS] = LIST("positions", ROUTES),
        [MOE4_BUCKETS_INDICES] = LIST("indices", DIM_E),
    },
};

const moe4_operator moe4_permute_row = {
    .name = "permute", .mixes_tokens = true,
    .sizes = {MOE4_TOKENS("tokens"), MOE4_TOP_K_OF_EXPERTS("top_k"), MOE4_EXPERTS("experts"),
              MOE4_HIDDEN("hidden", 1)},
    .settings = {DTYPE},
    .operands = {
        [MOE4_PERMUTE_X] = {MOE4_INPUT("x", VALUES), VALUES_OF(DIM_T, DIM_H)},
        [MOE4_PERMUTE_IDS] = IDS,
        [MOE4_PERMUTE_OFFSETS] = LIST("offsets", OFFSETS),
        [MOE4_PERMUTE_SORT_INDICES] = LIST("sort_indices", ROUTES),
        [MOE4_PERMUTE_ROWS] = {MOE4_OUTPUT("rows"), VALUES_OF(ROUTES, DIM_H)},
    },
};

#define REDUCE_RULES                                                                               \
    .sizes = {MOE4_TOKENS("tokens"), MOE4_TOP_K("top_k"), MOE4_HIDDEN("hidden", 1)},               \
    .settings = {DTYPE, MOE4_CHOICE(WEIGHTS_DTYPE, "weights_dtype", MOE4_F32, MOE4_BF16, MOE4_F16)}
#define REDUCE_OPERANDS                                                                            \
    [MOE4_REDUCE_ROWS] = {MOE4_INPUT("rows", VALUES), VALUES_OF(DIM_T, DIM_K, DIM_H)},          \
    [MOE4_REDUCE_WEIGHTS] = {MOE4_INPUT("weights", ROUTING_WEIGHTS),                               \
                             MOE4_SHAPE(MOE4_F32, DIM_T, DIM_K), .has_weights_dtype = true,      \
                             .alignment = MOE4_ALIGN_ELEMENT},                                     \
    [MOE4_REDUCE_Y] = {MOE4_OUTPUT("y"), VALUES_OF(DIM_T, DIM_H)}
#define MAP(name) [MOE4_REDUCE_MAP] = {MOE4_INPUT(name, PERMUTATION), MOE4_SHAPE(MOE4_I32, ROUTES)}

const moe4_operator moe4_weighted_reduce_row = {
    .name = "weighted_reduce", REDUCE_RULES, .operands = {REDUCE_OPERANDS},
};

const moe4_operator moe4_bucketed_reduce_row = {
    .name = "bucketed_reduce", .mixes_tokens = true, REDUCE_RULES,
    .operands = {REDUCE_OPERANDS, MAP("positions")},
};

const moe4_operator moe4_unpermute_row = {
    .name = "unpermute", .mixes_tokens = true, REDUCE_RULES,
    .operands = {REDUCE_OPERANDS, MAP("sort_indices")},
};

const moe4_operator moe4_grouped_gemm_row = {
    .name = "grouped_gemm", .has_schedules = true, .mixes_tokens = true,
    .sizes = {MOE4_SIZE(MOE4_DIM_TOKENS, "rows", 0, (int64_t)MOE4_MAX_TOKENS * MOE4_MAX_TOP_K, 1),
              MOE4_EXPERTS("experts"), MOE4_HIDDEN("in_features", 1),
              MOE4_INTERMEDIATE("out_features", 1)},
    .settings = {DTYPE, MOE4_CHOICE(ACTIVATION, "activation", MOE4_GEMM_IDENTITY, MOE4_GEMM_SILU,
                                    MOE4_GEMM_GELU_TANH)},
    .operands = {
        [MOE4_GEMM_X] = {MOE4_INPUT("x", VALUES), VALUES_OF(DIM_T, DIM_H)},
        [MOE4_GEMM_W] = {MOE4_INPUT("w", MATRIX), VALUES_OF(DIM_E, DIM_H, DIM_I)},
        [MOE4_GEMM_OFFSETS] = {MOE4_INPUT("offsets", OFFSETS), MOE4_SHAPE(MOE4_I32, OFFSETS)},
        [MOE4_GEMM_Y] = {MOE4_OUTPUT("y"), VALUES_OF(DIM_T, DIM_I)},
    },
};
/* clang-format on */

static moe4_status buckets_call(const moe4_prepare_buckets_args *callers, moe4_call *call) {
    moe4_prepare_buckets_args args;
    MOE4_TRY(MOE4_READ_SIZED(moe4_prepare_buckets_args, stream, callers, &args));
    *call = (moe4_call){.op = MOE4_OP_PREPARE_BUCKETS,
                        .dims = {[MOE4_DIM_TOKENS] = args.tokens,
                                 [MOE4_DIM_TOP_K] = args.top_k,
                                 [MOE4_DIM_EXPERTS] = args.experts},
                        .tensors = {[MOE4_BUCKETS_IDS] = (void *)args.ids,
                                    [MOE4_BUCKETS_COUNTS] = args.counts,
                                    [MOE4_BUCKETS_OFFSETS] = args.offsets,
                                    [MOE4_BUCKETS_ORDER] = args.order,
                                    [MOE4_BUCKETS_POSITIONS] = args.positions,
                                    [MOE4_BUCKETS_INDICES] = args.indices},
                        .workspace = args.workspace,
                        .workspace_bytes = args.workspace_bytes,
                        .stream = args.stream};
    return MOE4_OK;
}

moe4_status moe4_prepare_buckets(moe4_device *device, const moe4_prepare_buckets_args *args) {
    moe4_call call;
    MOE4_TRY(buckets_call(args, &call));
    return moe4_dispatch(device, &call);
}

moe4_status moe4_prepare_buckets_workspace_size(const moe4_device *device,
                                                const moe4_prepare_buckets_args *args,
                                                size_t *bytes) {
    moe4_call call;
    MOE4_TRY(buckets_call(args, &call));
    return moe4_call_workspace_size(device, &call, bytes);
}

static moe4_status permute_call(const moe4_permute_args *callers, moe4_call *call) {
    moe4_permute_args args;
    MOE4_TRY(MOE4_READ_SIZED(moe4_permute_args, reserved, callers, &args));
    *call = (moe4_call){.op = MOE4_OP_PERMUTE,
                        .dims = {[MOE4_DIM_TOKENS] = args.tokens,
                                 [MOE4_DIM_TOP_K] = args.top_k,
                                 [MOE4_DIM_EXPERTS] = args.experts,
                                 [MOE4_DIM_HIDDEN] = args.hidden},
                        .settings = {[MOE4_SETTING_DTYPE] = args.dtype},
                        .tensors = {[MOE4_PERMUTE_X] = (void *)args.x,
                                    [MOE4_PERMUTE_IDS] = (void *)args.ids,
                                    [MOE4_PERMUTE_OFFSETS] = args.offsets,
                                    [MOE4_PERMUTE_SORT_INDICES] = args.sort_indices,
                                    [MOE4_PERMUTE_ROWS] = args.rows},
                        .workspace = args.workspace,
                        .workspace_bytes = args.workspace_bytes,
                        .stream = args.stream};
    return moe4_check_range("reserved", args.reserved, 0, 0);
}

moe4_status moe4_permute(moe4_device *device, const moe4_permute_args *args) {
    moe4_call call;
    MOE4_TRY(permute_call(args, &call));
    return moe4_dispatch(device, &call);
}

moe4_status moe4_permute_workspace_size(const moe4_device *device, const moe4_permute_args *args,
                                        size_t *bytes) {
    moe4_call call;
    MOE4_TRY(permute_call(args, &call));
    return moe4_call_workspace_size(device, &call, bytes);
}

static moe4_status reduce_call(moe4_op op, const moe4_weighted_reduce_args *args, moe4_call *call) {
    static const moe4_dtype dtypes[] = {[MOE4_WEIGHTS_F32] = MOE4_F32,
                                        [MOE4_WEIGHTS_BF16] = MOE4_BF16,
                                        [MOE4_WEIGHTS_F16] = MOE4_F16};
    MOE4_TRY(moe4_check_range("weights_dtype", args->weights_dtype, 0, MOE4_WEIGHTS_F16));
    *call = (moe4_call){.op = op,
                        .dims = {[MOE4_DIM_TOKENS] = args->tokens,
                                 [MOE4_DIM_TOP_K] = args->top_k,
                                 [MOE4_DIM_HIDDEN] = args->hidden},
                        .settings = {[MOE4_SETTING_DTYPE] = args->dtype,
                                     [MOE4_SETTING_WEIGHTS_DTYPE] = dtypes[args->weights_dtype]},
                        .tensors = {[MOE4_REDUCE_ROWS] = (void *)args->rows,
                                    [MOE4_REDUCE_MAP] = (void *)args->positions,
                                    [MOE4_REDUCE_WEIGHTS] = (void *)args->weights,
                                    [MOE4_REDUCE_Y] = args->y},
                        .stream = args->stream};
    return moe4_check_range("reserved", args->reserved, 0, 0);
}

moe4_status moe4_weighted_reduce(moe4_device *device, const moe4_weighted_reduce_args *args) {
    moe4_weighted_reduce_args ours;
    moe4_call call;
    MOE4_TRY(MOE4_READ_SIZED(moe4_weighted_reduce_args, reserved, args, &ours));
    MOE4_TRY(reduce_call(ours.positions ? MOE4_OP_BUCKETED_REDUCE : MOE4_OP_WEIGHTED_REDUCE, &ours,
                         &call));
    return moe4_dispatch(device, &call);
}

static moe4_status unpermute_call(const moe4_unpermute_args *callers, moe4_call *call) {
    moe4_unpermute_args args;
    MOE4_TRY(MOE4_READ_SIZED(moe4_unpermute_args, reserved, callers, &args));
    moe4_weighted_reduce_args reduce = {.tokens = args.tokens,
                                        .hidden = args.hidden,
                                        .rows = args.rows,
                                        .positions = args.sort_indices,
                                        .weights = args.weights,
                                        .y = args.y,
                                        .stream = args.stream,
                                        .top_k = args.top_k,
                                        .dtype = args.dtype,
                                        .weights_dtype = args.weights_dtype,
                                        .reserved = args.reserved};
    MOE4_TRY(reduce_call(MOE4_OP_UNPERMUTE, &reduce, call));
    call->workspace = args.workspace;
    call->workspace_bytes = args.workspace_bytes;
    return MOE4_OK;
}

moe4_status moe4_unpermute(moe4_device *device, const moe4_unpermute_args *args) {
    moe4_call call;
    MOE4_TRY(unpermute_call(args, &call));
    return moe4_dispatch(device, &call);
}

moe4_status moe4_unpermute_workspace_size(const moe4_device *device,
                                          const moe4_unpermute_args *args, size_t *bytes) {
    moe4_call call;
    MOE4_TRY(unpermute_call(args, &call));
    return moe4_call_workspace_size(device, &call, bytes);
}

moe4_status moe4_grouped_gemm(moe4_device *device, const moe4_grouped_gemm_args *args) {
    moe4_grouped_gemm_args ours;
    MOE4_TRY(MOE4_READ_SIZED(moe4_grouped_gemm_args, schedule, args, &ours));
    moe4_call call = {
        .op = MOE4_OP_GROUPED_GEMM,
        .dims = {[MOE4_DIM_TOKENS] = ours.rows,
                 [MOE4_DIM_EXPERTS] = ours.experts,
                 [MOE4_DIM_HIDDEN] = ours.in_features,
                 [MOE4_DIM_INTERMEDIATE] = ours.out_features},
        .settings =
            {[MOE4_SETTING_DTYPE] = ours.dtype, [MOE4_SETTING_ACTIVATION] = ours.activation},
        .tensors = {[MOE4_GEMM_X] = (void *)ours.x,
                    [MOE4_GEMM_W] = (void *)ours.w,
                    [MOE4_GEMM_OFFSETS] = (void *)ours.offsets,
                    [MOE4_GEMM_Y] = ours.y},
        .schedule = ours.schedule,
        .stream = ours.stream};
    return moe4_dispatch(device, &call);
}
