/* Bucket preparation, permute, unpermute and the weighted reduces, on literal values. */
#include "tests/dense/support.h"

#include <math.h>

/* Four tokens, top-2, among four experts. Expert 1 is empty, and three routes are skipped. */
static const int32_t ids[] = {3, 0, 2, -1, 0, 0, 4, INT32_MIN};
static const int32_t order[] = {1, 4, 5, 2, 0, -1, -1, -1};

DENSE_DEVICE_TEST(buckets_are_stable_and_mark_what_is_skipped) {
    moe4_device *device = dense_device(row);
    const int32_t counts[] = {3, 0, 1, 1}, offsets[] = {0, 3, 3, 4}, indices[] = {0, 1, 2, 3};
    const int32_t positions[] = {4, 0, 3, -1, 1, 2, -1, -1};
    moe4_prepare_buckets_args args = {.size = sizeof args,
                                      .tokens = 4,
                                      .top_k = 2,
                                      .experts = 4,
                                      .ids = dense_upload(device, ids, sizeof ids),
                                      .counts = dense_upload(device, NULL, sizeof counts),
                                      .offsets = dense_upload(device, NULL, sizeof offsets),
                                      .order = dense_upload(device, NULL, sizeof order),
                                      .positions = dense_upload(device, NULL, sizeof positions),
                                      .indices = dense_upload(device, NULL, sizeof indices)};
    CHECK_OK(moe4_prepare_buckets_workspace_size(device, &args, &args.workspace_bytes));
    args.workspace = dense_upload(device, NULL, args.workspace_bytes);
    CHECK_OK(moe4_prepare_buckets(device, &args));
    CHECK_HOLDS(device, args.counts, counts, sizeof counts);
    CHECK_HOLDS(device, args.offsets, offsets, sizeof offsets);
    CHECK_HOLDS(device, args.order, order, sizeof order);
    CHECK_HOLDS(device, args.positions, positions, sizeof positions);
    CHECK_HOLDS(device, args.indices, indices, sizeof indices);
}

DENSE_TEST(permute_copies_tokens_and_clears_the_rest) {
    moe4_device *device = dense_device(row);
    moe4_dtype dtype = dense_dtype(row);
    const float x[] = {1, -0.0f, 2, 3, 4, NAN, 6, 7, 8, 9, 10, 11};
    const float rows[8 * 3] = {1, -0.0f, 2, 6, 7, 8, 6, 7, 8, 3, 4, NAN, 1, -0.0f, 2};
    const int32_t offsets[] = {0, 3, 3, 4, 5};
    moe4_permute_args args = {
        .size = sizeof args,
        .tokens = 4,
        .hidden = 3,
        .top_k = 2,
        .experts = 4,
        .dtype = dtype,
        .x = dense_upload(device, dense_values(dtype, x, 12), dense_bytes(dtype, 12)),
        .ids = dense_upload(device, ids, sizeof ids),
        .rows = dense_upload(device, NULL, dense_bytes(dtype, 24)),
        .offsets = dense_upload(device, NULL, sizeof offsets),
        .sort_indices = dense_upload(device, NULL, sizeof order)};
    CHECK_OK(moe4_permute_workspace_size(device, &args, &args.workspace_bytes));
    args.workspace = dense_upload(device, NULL, args.workspace_bytes);
    CHECK_OK(moe4_permute(device, &args));
    CHECK_HOLDS(device, args.offsets, offsets, sizeof offsets);
    CHECK_HOLDS(device, args.sort_indices, order, sizeof order);
    CHECK_HOLDS(device, args.rows, dense_values(dtype, rows, 24), dense_bytes(dtype, 24));
}

DENSE_DEVICE_TEST(no_tokens_still_give_offsets) {
    const int32_t zeros[4] = {0}, indices[] = {0, 1, 2};
    moe4_call call = {
        .op = MOE4_OP_PERMUTE,
        .dims = {[MOE4_DIM_TOP_K] = 2, [MOE4_DIM_EXPERTS] = 3, [MOE4_DIM_HIDDEN] = 8}};
    CHECK_BYTES(dense_run(dense_device(row), call).tensors[MOE4_PERMUTE_OFFSETS], zeros, 16);
    call.op = MOE4_OP_PREPARE_BUCKETS;
    call = dense_run(dense_device(row), call);
    CHECK_BYTES(call.tensors[MOE4_BUCKETS_COUNTS], zeros, 12);
    CHECK_BYTES(call.tensors[MOE4_BUCKETS_OFFSETS], zeros, 12);
    CHECK_BYTES(call.tensors[MOE4_BUCKETS_INDICES], indices, 12);
}

/* Two tokens, top-3, and rows of one value. */
static moe4_weighted_reduce_args reduce_args(int row, const float *rows, moe4_dtype weights_dtype,
                                             const float *weights) {
    moe4_device *device = dense_device(row);
    moe4_dtype dtype = dense_dtype(row);
    return (moe4_weighted_reduce_args){
        .size = sizeof(moe4_weighted_reduce_args),
        .tokens = 2,
        .hidden = 1,
        .top_k = 3,
        .dtype = dtype,
        .weights_dtype = weights_dtype == MOE4_F32    ? MOE4_WEIGHTS_F32
                         : weights_dtype == MOE4_BF16 ? MOE4_WEIGHTS_BF16
                                                      : MOE4_WEIGHTS_F16,
        .rows = dense_upload(device, dense_values(dtype, rows, 6), dense_bytes(dtype, 6)),
        .weights = dense_upload(device, dense_values(weights_dtype, weights, 6),
                                dense_bytes(weights_dtype, 6)),
        .y = dense_upload(device, NULL, dense_bytes(dtype, 2))};
}

static void check_y(int row, const void *y, float first, float second) {
    moe4_dtype dtype = dense_dtype(row);
    CHECK_HOLDS(dense_device(row), y, dense_values(dtype, (const float[]){first, second}, 2),
                dense_bytes(dtype, 2));
}

static const float powers[] = {1, 2, 4, 8, 16, 32};

DENSE_TEST(reduce_takes_weights_of_every_dtype) {
    const float weights[] = {1, 0.5f, -2, 0.25f, 3, 1};
    for (int i = 0; i < DENSE_DTYPES; i++) {
        moe4_weighted_reduce_args args = reduce_args(row, powers, dense_dtype(2 * i), weights);
        CHECK_OK(moe4_weighted_reduce(dense_device(row), &args));
        check_y(row, args.y, -6, 82);
    }
}

/* In another order the first token's sum is 1, and without fusing the second's is 0. */
DENSE_TEST(reduce_is_fused_and_in_slot_order) {
    const float rows[] = {1, 1, 1, 1, 3, 0};
    const float weights[] = {0x1p25f, 1, -0x1p25f, -0x1.800004p+11f, 0x1.000002p+10f, 0};
    moe4_weighted_reduce_args args = reduce_args(row, rows, MOE4_F32, weights);
    CHECK_OK(moe4_weighted_reduce(dense_device(row), &args));
    check_y(row, args.y, 0, -0x1p-13f);
}

DENSE_TEST(reduce_starts_at_plus_zero_and_stores_the_canonical_nan) {
    const float rows[] = {-0.0f, -0.0f, -0.0f, INFINITY, -INFINITY, 1};
    moe4_weighted_reduce_args args = reduce_args(row, rows, MOE4_F32, powers);
    CHECK_OK(moe4_weighted_reduce(dense_device(row), &args));
    const uint16_t narrow[] = {0, 0x7fff};
    const uint32_t wide[] = {0, 0x7fffffff};
    CHECK_HOLDS(dense_device(row), args.y, args.dtype == MOE4_F32 ? (const void *)wide : narrow,
                dense_bytes(args.dtype, 2));
}

DENSE_TEST(reduce_skips_positions_that_are_no_row) {
    const int32_t positions[] = {5, 6, 5, INT32_MIN, INT32_MAX, -1};
    const float weights[] = {1, NAN, 2, INFINITY, NAN, 1};
    moe4_weighted_reduce_args args = reduce_args(row, powers, MOE4_F32, weights);
    args.positions = dense_upload(dense_device(row), positions, sizeof positions);
    CHECK_OK(moe4_weighted_reduce(dense_device(row), &args));
    check_y(row, args.y, 96, 0);
}

/* Route 0 is named by rows 1 and 4, and routes 1, 3 and 5 by none. */
DENSE_TEST(unpermute_reads_the_last_row_that_names_a_route) {
    moe4_device *device = dense_device(row);
    const int32_t sort_indices[] = {4, 0, 6, 2, 0, INT32_MIN};
    const float weights[] = {1, NAN, 0.5f, NAN, 3, NAN};
    moe4_weighted_reduce_args same = reduce_args(row, powers, MOE4_F32, weights);
    moe4_unpermute_args args = {.size = sizeof args,
                                .tokens = 2,
                                .hidden = 1,
                                .top_k = 3,
                                .dtype = same.dtype,

                                .rows = same.rows,
                                .sort_indices =
                                    dense_upload(device, sort_indices, sizeof sort_indices),
                                .weights = same.weights,
                                .y = same.y};
    CHECK_OK(moe4_unpermute_workspace_size(device, &args, &args.workspace_bytes));
    args.workspace = dense_upload(device, NULL, args.workspace_bytes);
    CHECK_OK(moe4_unpermute(device, &args));
    check_y(row, args.y, 20, 3);
}

DENSE_DEVICE_TEST(the_plain_reduce_is_the_combine) {
    enum { TOKENS = 5, TOP_K = 11, HIDDEN = 48 };
    void *d = dense_random(MOE4_BF16, (int64_t)TOKENS * TOP_K * HIDDEN, 1);
    void *weights = dense_random(MOE4_F32, (int64_t)TOKENS * TOP_K, 2);
    moe4_call combine = {.op = MOE4_OP_COMBINE,
                         .dims = {TOKENS, TOP_K, 1, HIDDEN},
                         .tensors = {[MOE4_COMBINE_D] = d,
                                     [MOE4_COMBINE_IDS] = (int32_t[TOKENS * TOP_K]){0},
                                     [MOE4_COMBINE_WEIGHTS] = weights}};
    moe4_call reduce = {.op = MOE4_OP_WEIGHTED_REDUCE,
                        .dims = {TOKENS, TOP_K, 0, HIDDEN},
                        .settings = {[MOE4_SETTING_WEIGHTS_DTYPE] = MOE4_F32},
                        .tensors = {[MOE4_REDUCE_ROWS] = d, [MOE4_REDUCE_WEIGHTS] = weights}};
    CHECK_BYTES(dense_run(dense_device(row), reduce).tensors[MOE4_REDUCE_Y],
                dense_run(dense_device(row), combine).tensors[MOE4_COMBINE_Y],
                dense_bytes(MOE4_BF16, (int64_t)TOKENS * HIDDEN));
}
