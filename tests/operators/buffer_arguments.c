/* The messages of the NVFP4 and affine operators. With no rows, a valid call needs no buffers. */
#include "tests/common/core/fixture.h"

#include <math.h>

#define WRONG(function, field, value, part)                                                        \
    REFUSED_WITH(args.field, value, function(test_cpu(), &args), part)

#define CHECK_STRUCT(function)                                                                     \
    do {                                                                                           \
        CHECK_OK(function(test_cpu(), &args));                                                     \
        REFUSED(function(NULL, &args), "device is NULL");                                          \
        REFUSED(function(test_cpu(), NULL), "_args is NULL");                                      \
        WRONG(function, size, sizeof args - 8, "_args.size is");                                   \
    } while (0)

TEST(buffer_arguments, of_quantizing) {
    moe4_nvfp4_quantize_args args = {.size = sizeof args, .columns = 16, .input_scale = 1};
    CHECK_STRUCT(moe4_nvfp4_quantize);
    WRONG(moe4_nvfp4_quantize, rows, 1, "x is NULL");
    WRONG(moe4_nvfp4_quantize, rows, INT64_MAX, "rows is 9223372036854775807, but must be from 0");
    WRONG(moe4_nvfp4_quantize, columns, 24, "columns is 24, but must be a multiple of 16");
    WRONG(moe4_nvfp4_quantize, input_scale, 0, "input_scale is 0, but must be from 1.17549e-38");
    WRONG(moe4_nvfp4_quantize, input_scale, -1, "input_scale is -1");
    WRONG(moe4_nvfp4_quantize, input_scale, INFINITY, "input_scale is inf");
}

TEST(buffer_arguments, of_dequantizing) {
    moe4_nvfp4_dequantize_args args = {.size = sizeof args, .columns = 16, .global_scale = 1};
    CHECK_STRUCT(moe4_nvfp4_dequantize);
    WRONG(moe4_nvfp4_dequantize, global_scale, 0, "global_scale is 0");
}

TEST(buffer_arguments, of_tiling) {
    moe4_nvfp4_weight_args args = {.size = sizeof args, .columns = 16};
    size_t bytes = 1;
    CHECK_STRUCT(moe4_nvfp4_prepare_weight);
    CHECK_STRUCT(moe4_nvfp4_restore_weight);
    REFUSED(moe4_nvfp4_tiled_scales_size(1, 16, NULL), "bytes is NULL");
    REFUSED(moe4_nvfp4_tiled_scales_size(1, 1LL << 62, &bytes), "columns is");
    CHECK_EQUAL(bytes, 0);
    CHECK_OK(moe4_nvfp4_tiled_scales_size(MOE4_MAX_TOKENS, MOE4_MAX_WIDTH, &bytes));
    CHECK_EQUAL(bytes, 1LL << 32);
}

TEST(buffer_arguments, of_gating) {
    moe4_gated_activation_args args = {.size = sizeof args, .columns = 16};
    CHECK_STRUCT(moe4_gated_activation);
    WRONG(moe4_gated_activation, activation, (moe4_activation)4,
          "activation is 4, but must be 0, 1, 2 or 3");
    WRONG(moe4_gated_activation, activation_limit, -1, "activation_limit is -1");
}

TEST(buffer_arguments, of_gating_and_quantizing) {
    moe4_nvfp4_gated_quantize_args args = {.size = sizeof args, .columns = 16, .input_scale = 1};
    CHECK_STRUCT(moe4_nvfp4_gated_quantize);
    WRONG(moe4_nvfp4_gated_quantize, rows, 1, "g is NULL");
}

TEST(buffer_arguments, of_the_norm) {
    moe4_nvfp4_norm_quantize_args args = {.size = sizeof args, .columns = 16, .input_scale = 1};
    CHECK_STRUCT(moe4_nvfp4_norm_quantize);
    WRONG(moe4_nvfp4_norm_quantize, epsilon, -1, "epsilon is -1, but must be from 0 to");
    WRONG(moe4_nvfp4_norm_quantize, epsilon, INFINITY, "epsilon is inf");
}

TEST(buffer_arguments, of_packing) {
    moe4_affine_pack_args args = {.size = sizeof args, .columns = 32, .bits = 3};
    CHECK_STRUCT(moe4_affine_pack);
    WRONG(moe4_affine_pack, bits, 7, "bits is 7, but must be 2, 3, 4, 5, 6 or 8");
    WRONG(moe4_affine_pack, columns, 48, "columns is 48, but must be a multiple of 32");
}

TEST(buffer_arguments, of_unpacking) {
    moe4_affine_unpack_args args = {.size = sizeof args, .columns = 32, .bits = 3};
    CHECK_STRUCT(moe4_affine_unpack);
    WRONG(moe4_affine_unpack, bits, 0, "bits is 0");
}

TEST(buffer_arguments, of_affine_groups) {
    moe4_affine_dequantize_args args = {
        .size = sizeof args, .columns = 192, .bits = 5, .group_size = 64};
    CHECK_STRUCT(moe4_affine_dequantize);
    WRONG(moe4_affine_dequantize, group_size, 0, "group_size is 0, but must be 32, 64 or 128");
    WRONG(moe4_affine_dequantize, group_size, 128, "columns is 192, but must be a multiple of 128");
    WRONG(moe4_affine_dequantize, scale_dtype, MOE4_F64,
          "scale_dtype is F64, but must be BF16, F16 or F32");
    WRONG(moe4_affine_dequantize, scale_dtype, (moe4_dtype)99, "scale_dtype is 99");
}

TEST(buffer_arguments, of_the_pair) {
    moe4_affine_pair_args args = {.size = sizeof args,
                                  .hidden = 32,
                                  .intermediate = 1,
                                  .top_k = 2,
                                  .experts = 2,
                                  .bits = 4,
                                  .group_size = 32};
    CHECK_STRUCT(moe4_affine_pair);
    WRONG(moe4_affine_pair, top_k, 0, "top_k is 0, but must be from 1 to 2");
    WRONG(moe4_affine_pair, top_k, 3, "top_k is 3, but must be from 1 to 2");
    WRONG(moe4_affine_pair, experts, 0, "experts is 0");
    WRONG(moe4_affine_pair, intermediate, 1LL << 62, "intermediate is");
}
