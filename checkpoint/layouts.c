#include "checkpoint/layouts.h"

#include "common/base/paths.h"

#include <string.h>

const moe4_quant_method moe4_modelopt_method = {"modelopt", {"quant_algo"}, "MIXED_PRECISION"};
const moe4_quant_method moe4_mlx_method = {"mlx", .scheme_keys = {"mode"}};
static const moe4_quant_method COMPRESSED = {"compressed-tensors", {"format"}, "mixed-precision"};
static const moe4_quant_method MXFP4 = {.name = "mxfp4"}, FP8 = {.name = "fp8"},
                               MXFP8 = {.name = "mxfp8"};
static const moe4_quant_method GPTQ = {"gptq", .scheme_keys = {"checkpoint_format", "format"}};
static const moe4_quant_method AWQ = {"awq", .scheme_keys = {"version", "format"}};

/* DeepSeek, transformers and vLLM each have their own names. Every one of these is a factor. */
#define FP8_SUFFIXES                                                                               \
    .suffixes = {"weight",                                                                         \
                 "weight_scale_inv weight_scale scale_inv scale",                                  \
                 NULL,                                                                             \
                 NULL,                                                                             \
                 "input_scale activation_scale",                                                   \
                 "bias"}
#define E4M3_TENSORS                                                                               \
    MOE4_F8_E4M3, .suffixes = {"weight", "weight_scale", NULL, NULL, "input_scale", "bias"},       \
                  .needs_method = true
#define GPTQ_TENSORS                                                                               \
    MOE4_FORMAT_AFFINE4, MOE4_I32,                                                                 \
        .suffixes = {"qweight", "scales", NULL, NULL, NULL, "bias", "qzeros", "g_idx"},            \
        .needs_method = true, .like_gptq = true

/* Suffixes are in the order of moe4_piece. */
const moe4_layout_row moe4_layouts[] = {
    {"modelopt", &moe4_modelopt_method, "NVFP4 W4A16_NVFP4", MOE4_FORMAT_NVFP4, MOE4_U8,
     .suffixes = {"weight", "weight_scale", NULL, "weight_scale_2", "input_scale", "bias"}},
    /* Its input scale is for FP8, so the recipes that quantize to NVFP4 must not get it. */
    {"modelopt-w4a8", &moe4_modelopt_method, "W4A8_NVFP4_FP8", MOE4_FORMAT_NVFP4, MOE4_U8,
     .suffixes = {"weight", "weight_scale", NULL, "weight_scale_2", NULL,
                  "bias", [MOE4_PIECE_UNUSED] = "input_scale"},
     .needs_method = true},
    {"modelopt-mxfp4", &moe4_modelopt_method, "MXFP4 W4A16_MXFP4 W4A8_MXFP4_FP8", MOE4_FORMAT_MXFP4,
     MOE4_U8, .suffixes = {"weight", "weight_scale", NULL, NULL, "input_scale", "bias"},
     .needs_method = true},
    /* Its second scale only brings the weights into the range of FP8, and is divided out again. */
    {"modelopt-int4", &moe4_modelopt_method, "W4A16_AWQ W4A8_AWQ", MOE4_FORMAT_AFFINE4, MOE4_U8,
     .suffixes = {"weight", "weight_scale", NULL, NULL, "input_scale",
                  "bias", [MOE4_PIECE_UNUSED] = "weight_scale_2"},
     .packing = MOE4_PACKED_ACROSS, .needs_method = true},
    {"modelopt-fp8", &moe4_modelopt_method, "FP8 FP8_PER_CHANNEL_PER_TOKEN " MOE4_MODELOPT_BLOCKS,
     MOE4_FORMAT_FP8, E4M3_TENSORS},
    {"modelopt-mxfp8", &moe4_modelopt_method, "MXFP8", MOE4_FORMAT_MXFP8, E4M3_TENSORS},

    {"compressed-tensors", &COMPRESSED, "nvfp4-pack-quantized", MOE4_FORMAT_NVFP4, MOE4_U8,
     .suffixes = {"weight_packed", "weight_scale", NULL, "weight_global_scale",
                  "input_global_scale", "bias"},
     .reciprocal = true},
    {"compressed-tensors-mxfp4", &COMPRESSED, "mxfp4-pack-quantized", MOE4_FORMAT_MXFP4, MOE4_U8,
     .suffixes = {"weight_packed", "weight_scale", NULL, NULL, "input_scale", "bias"},
     .needs_method = true},
    {"compressed-tensors-int", &COMPRESSED, "pack-quantized", MOE4_FORMAT_AFFINE4, MOE4_I32,
     .suffixes = {"weight_packed", "weight_scale", NULL, NULL, "input_scale", "bias",
                  "weight_zero_point", "weight_g_idx", "weight_shape"},
     .needs_method = true},
    {"compressed-tensors-fp8", &COMPRESSED, "float-quantized naive-quantized", MOE4_FORMAT_FP8,
     E4M3_TENSORS},
    {"compressed-tensors-mxfp8", &COMPRESSED, "mxfp8-quantized", MOE4_FORMAT_MXFP8, E4M3_TENSORS},

    {"mlx-affine", &moe4_mlx_method, "affine", MOE4_FORMAT_AFFINE4, MOE4_U32,
     .suffixes = {"weight", "scales", "biases", NULL, NULL, "bias"}},
    {"mlx-nvfp4", &moe4_mlx_method, "nvfp4", MOE4_FORMAT_NVFP4, MOE4_U32,
     .suffixes = {"weight", "scales", NULL, "global_scale", NULL, "bias"}, .amax = true},
    {"mlx-mxfp4", &moe4_mlx_method, "mxfp4", MOE4_FORMAT_MXFP4, MOE4_U32,
     .suffixes = {"weight", "scales", NULL, NULL, NULL, "bias"}},
    {"mlx-mxfp8", &moe4_mlx_method, "mxfp8", MOE4_FORMAT_MXFP8, MOE4_U32,
     .suffixes = {"weight", "scales", NULL, NULL, NULL, "bias"}},

    {"gpt-oss", &MXFP4, NULL, MOE4_FORMAT_MXFP4, MOE4_U8,
     .suffixes = {"blocks", "scales", NULL, NULL, NULL, "bias"}, .blocked = true},
    {"fp8", &FP8, NULL, MOE4_FORMAT_FP8, MOE4_F8_E4M3, FP8_SUFFIXES, .needs_method = true},
    {"mxfp8", &MXFP8, NULL, MOE4_FORMAT_MXFP8, MOE4_F8_E4M3, FP8_SUFFIXES, .needs_method = true},
    {"fp8-mxfp4", &FP8, NULL, MOE4_FORMAT_MXFP4, MOE4_I8, FP8_SUFFIXES, .needs_method = true},
    {"gptq", &GPTQ, "gptq", GPTQ_TENSORS, .less_one = true},
    {"gptq-v2", &GPTQ, "gptq_v2", GPTQ_TENSORS},
    {"awq", &AWQ, "gemm GEMM", GPTQ_TENSORS, .packing = MOE4_PACKED_SHUFFLED},

    {"plain", NULL, NULL, MOE4_FORMAT_BF16, MOE4_BF16,
     .suffixes = {"weight", NULL, NULL, NULL, NULL, "bias"}}};

_Static_assert(sizeof moe4_layouts / sizeof *moe4_layouts <= 64,
               "moe4_quantization has a bit each");

const moe4_layout_row *moe4_find_layout(const char *method, const char *scheme) {
    for (const moe4_layout_row *layout = moe4_layouts; layout->method; layout++)
        if (strcmp(layout->method->name, method) == 0 &&
            (!scheme || moe4_matches(scheme, layout->schemes)))
            return layout;
    return NULL;
}
