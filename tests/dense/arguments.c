/* Every wrong argument of a dense operator is refused by name, before anything is touched. */
#include "tests/dense/support.h"

/* Calls `function` on `good` with one field changed. */
#define CHECK_REFUSES(function, good, field, value, message)                                       \
    do {                                                                                           \
        __typeof__(good) wrong = (good);                                                           \
        wrong.field = (value);                                                                     \
        CHECK_FAILS(function(device, &wrong), MOE4_ERROR_ARGUMENT, message);                       \
    } while (0)

static void *buffer(moe4_device *device) {
    static const uint8_t zeros[4096];
    return dense_upload(device, zeros, sizeof zeros);
}

static void *odd(const void *memory) {
    return (uint8_t *)memory + 1;
}

DENSE_DEVICE_TEST(prepare_buckets_names_a_wrong_argument) {
    moe4_device *device = dense_device(row);
    moe4_prepare_buckets_args good = {.size = sizeof good,
                                      .tokens = 2,
                                      .top_k = 2,
                                      .experts = 4,
                                      .ids = buffer(device),
                                      .counts = buffer(device),
                                      .offsets = buffer(device),
                                      .order = buffer(device),
                                      .positions = buffer(device),
                                      .indices = buffer(device)};
    size_t bytes = 0;
    CHECK_OK(moe4_prepare_buckets(device, &good));
    CHECK_REFUSES(moe4_prepare_buckets, good, size, 8, "moe4_prepare_buckets_args");
    CHECK_REFUSES(moe4_prepare_buckets, good, tokens, -1, "tokens is -1");
    CHECK_REFUSES(moe4_prepare_buckets, good, top_k, 0, "top_k is 0");
    CHECK_REFUSES(moe4_prepare_buckets, good, top_k, 5, "top_k is 5");
    CHECK_REFUSES(moe4_prepare_buckets, good, experts, 4097, "experts is 4097");
    CHECK_REFUSES(moe4_prepare_buckets, good, counts, NULL, "counts is NULL");
    CHECK_REFUSES(moe4_prepare_buckets, good, ids, odd(good.ids), "ids is not aligned");
    CHECK_REFUSES(moe4_prepare_buckets, good, positions, good.order, "positions overlaps order");
    CHECK_FAILS(moe4_prepare_buckets_workspace_size(device, NULL, &bytes), MOE4_ERROR_ARGUMENT,
                "moe4_prepare_buckets_args");
}

DENSE_DEVICE_TEST(permute_names_a_wrong_argument) {
    moe4_device *device = dense_device(row);
    moe4_permute_args good = {.size = sizeof good,
                              .tokens = 2,
                              .hidden = 5,
                              .top_k = 2,
                              .experts = 4,
                              .x = buffer(device),
                              .ids = buffer(device),
                              .rows = buffer(device),
                              .offsets = buffer(device),
                              .sort_indices = buffer(device),
                              .workspace = buffer(device),
                              .workspace_bytes = 16};
    size_t bytes = 0;
    CHECK_OK(moe4_permute(device, &good));
    CHECK_REFUSES(moe4_permute, good, size, 0, "moe4_permute_args");
    CHECK_REFUSES(moe4_permute, good, tokens, INT64_MAX / 2 + 1, "tokens is 4611686018427387904");
    CHECK_REFUSES(moe4_permute, good, hidden, 0, "hidden is 0");
    CHECK_REFUSES(moe4_permute, good, top_k, 5, "top_k is 5");
    CHECK_REFUSES(moe4_permute, good, dtype, MOE4_F64, "dtype is");
    CHECK_REFUSES(moe4_permute, good, reserved, 1, "reserved is 1");
    CHECK_REFUSES(moe4_permute, good, rows, odd(good.rows), "rows is not aligned");
    CHECK_REFUSES(moe4_permute, good, rows, (void *)good.x, "rows overlaps x");
    CHECK_FAILS(moe4_permute_workspace_size(device, NULL, &bytes), MOE4_ERROR_ARGUMENT,
                "moe4_permute_args");
    if (device->is_gpu)
        CHECK_REFUSES(moe4_permute, good, workspace_bytes, 15, "workspace_bytes is 15");
}

DENSE_DEVICE_TEST(the_reduces_name_a_wrong_argument) {
    moe4_device *device = dense_device(row);
    moe4_weighted_reduce_args good = {.size = sizeof good,
                                      .tokens = 2,
                                      .hidden = 5,
                                      .top_k = 2,
                                      .rows = buffer(device),
                                      .weights = buffer(device),
                                      .y = buffer(device)};
    CHECK_OK(moe4_weighted_reduce(device, &good));
    CHECK_REFUSES(moe4_weighted_reduce, good, size, 0, "moe4_weighted_reduce_args");
    CHECK_REFUSES(moe4_weighted_reduce, good, hidden, INT64_MAX, "hidden is 9223372036854775807");
    CHECK_REFUSES(moe4_weighted_reduce, good, top_k, 65, "top_k is 65");
    CHECK_REFUSES(moe4_weighted_reduce, good, weights_dtype, (moe4_weights_dtype)3,
                  "weights_dtype is");
    CHECK_REFUSES(moe4_weighted_reduce, good, reserved, -1, "reserved is -1");
    CHECK_REFUSES(moe4_weighted_reduce, good, weights, odd(good.weights), "weights is not aligned");
    CHECK_REFUSES(moe4_weighted_reduce, good, positions, odd(good.rows),
                  "positions is not aligned");

    moe4_unpermute_args back = {.size = sizeof back,
                                .tokens = 2,
                                .hidden = 5,
                                .top_k = 2,
                                .rows = good.rows,
                                .sort_indices = buffer(device),
                                .weights = good.weights,
                                .y = good.y,
                                .workspace = buffer(device),
                                .workspace_bytes = 16};
    size_t bytes = 0;
    CHECK_OK(moe4_unpermute(device, &back));
    CHECK_REFUSES(moe4_unpermute, back, size, 0, "moe4_unpermute_args");
    CHECK_REFUSES(moe4_unpermute, back, dtype, MOE4_U8, "dtype is");
    CHECK_REFUSES(moe4_unpermute, back, reserved, 1, "reserved is 1");
    CHECK_REFUSES(moe4_unpermute, back, sort_indices, NULL, "sort_indices is NULL");
    CHECK_REFUSES(moe4_unpermute, back, y, (void *)back.rows, "y overlaps rows");
    CHECK_FAILS(moe4_unpermute_workspace_size(device, NULL, &bytes), MOE4_ERROR_ARGUMENT,
                "moe4_unpermute_args");
    if (device->is_gpu)
        CHECK_REFUSES(moe4_unpermute, back, workspace, NULL, "workspace is NULL");
}

DENSE_DEVICE_TEST(the_grouped_gemm_names_a_wrong_argument) {
    moe4_device *device = dense_device(row);
    moe4_grouped_gemm_args good = {.size = sizeof good,
                                   .rows = 3,
                                   .in_features = 5,
                                   .out_features = 7,
                                   .experts = 2,
                                   .x = buffer(device),
                                   .w = buffer(device),
                                   .offsets = buffer(device),
                                   .y = buffer(device)};
    CHECK_OK(moe4_grouped_gemm(device, &good));
    CHECK_REFUSES(moe4_grouped_gemm, good, size, 0, "moe4_grouped_gemm_args");
    CHECK_REFUSES(moe4_grouped_gemm, good, rows, INT64_MAX / 5 + 1, "rows is 1844674407370955162");
    CHECK_REFUSES(moe4_grouped_gemm, good, in_features, 0, "in_features is 0");
    CHECK_REFUSES(moe4_grouped_gemm, good, out_features, 65537, "out_features is 65537");
    CHECK_REFUSES(moe4_grouped_gemm, good, experts, 0, "experts is 0");
    CHECK_REFUSES(moe4_grouped_gemm, good, dtype, MOE4_F8_E4M3, "dtype is");
    CHECK_REFUSES(moe4_grouped_gemm, good, activation, (moe4_gemm_activation)3, "activation is 3");
    CHECK_REFUSES(moe4_grouped_gemm, good, schedule, (moe4_schedule)3, "schedule is 3");
    CHECK_REFUSES(moe4_grouped_gemm, good, offsets, NULL, "offsets is NULL");
    CHECK_REFUSES(moe4_grouped_gemm, good, w, odd(good.w), "w is not aligned");
    CHECK_REFUSES(moe4_grouped_gemm, good, y, (void *)good.x, "y overlaps x");
    if (device->is_gpu)
        CHECK_REFUSES(moe4_grouped_gemm, good, x, odd(odd(good.x)), "x is not aligned to 16 bytes");
}
