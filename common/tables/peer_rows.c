/* The kernels, their settings, and their rules in each release. */
#include "common/tables/peers.h"

#include <string.h>

/* ---- Settings ---- */

static void unfuse(moe4_peer_rules *rules) {
    rules->activation = MOE4_CODE_VLLM;
}

static void keep_weights_in_f32(moe4_peer_rules *rules) {
    rules->combine = MOE4_COMBINE_TORCH_F32;
}

static void chain_64_columns(moe4_peer_rules *rules) {
    rules->promotion.halvings = 1;
}

static void chain_32_columns(moe4_peer_rules *rules) {
    rules->promotion.halvings = 2;
}

static void swap_operands(moe4_peer_rules *rules) {
    rules->promotion.order = MOE4_PROMOTE_WEIGHT_FIRST;
}

static void widen_to_f16(moe4_peer_rules *rules) {
    rules->promotion.widens = true;
}

/* clang-format off */
#define ON MOE4_PEER_BIT

const moe4_peer_setting_row moe4_peer_settings[MOE4_PEER_SETTING_COUNT] = {
    [MOE4_PEER_F32_SCALES] = {"f32_scales", "scales are not rounded to powers of two", false, 0, NULL},
    [MOE4_PEER_UNFUSED] = {"unfused", "h is rounded to bf16 before its quantizer", false, 0, unfuse},
    [MOE4_PEER_DYNAMIC] = {"dynamic", "the inputs' one scale comes from the batch", false, 0, NULL},
    [MOE4_PEER_F32_WEIGHTS] = {"f32_weights", "the routing weights are f32, not bf16", false, 0, keep_weights_in_f32},
    [MOE4_PEER_K64] = {"k64", "a tile has 64 columns", true, 0, chain_64_columns},
    [MOE4_PEER_K32] = {"k32", "a tile has 32 columns", true, ON(K64), chain_32_columns},
    [MOE4_PEER_SWAP] = {"swap", "the operands are swapped", true, 0, swap_operands},
    [MOE4_PEER_SMALL_TILE] = {"small_tile", "a tile is too small for wgmma", true, 0, widen_to_f16},
};

/* ---- Kernels ---- */

#define CHAIN {MOE4_INPUT_BF16, MOE4_SUM_CHAIN, MOE4_SCALE_AFTER_SUM, MOE4_ROUND_BF16}
#define PROMOTED {MOE4_INPUT_E4M3, MOE4_SUM_PROMOTED, MOE4_SCALE_AFTER_SUM, MOE4_ROUND_BF16}
#define WARPS {MOE4_INPUT_BF16, MOE4_SUM_WARPS, MOE4_SCALE_AFTER_SUM, MOE4_ROUND_BF16}
#define FORMAT(name) (1u << MOE4_FORMAT_##name)
#define FOUR_BITS                                                                                  \
    .formats = FORMAT(NVFP4) | FORMAT(MXFP4) | FORMAT(AFFINE4), .takes_biases = true,              \
    .loads_four_bits = true
#define TRITON(suffix, kind, sums)                                                                 \
    "vllm_triton_" suffix, "vLLM's Triton fused MoE " kind, "vLLM", sums, sums,                    \
    .takes_weights_on_input = true

static const moe4_peer_kernel triton_bf16 = {
    TRITON("bf16", "in bf16", CHAIN), .formats = FORMAT(BF16), .takes_biases = true};
static const moe4_peer_kernel triton_block = {
    TRITON("fp8_block", "in FP8 by block", PROMOTED), .formats = FORMAT(FP8),
    .scales = MOE4_SCALES_BY_BLOCK, .width_multiple = 128};
static const moe4_peer_kernel triton_channel = {
    TRITON("fp8_channel", "in FP8 by channel", PROMOTED), .formats = FORMAT(FP8),
    .scales = MOE4_SCALES_BY_CHANNEL};
static const moe4_peer_kernel triton_tensor = {
    TRITON("fp8_tensor", "in FP8 by tensor", PROMOTED), .formats = FORMAT(FP8),
    .scales = MOE4_SCALES_BY_TENSOR};
static const moe4_peer_kernel deep_gemm = {
    "vllm_deep_gemm", "DeepGEMM, as vLLM calls it", "vLLM", PROMOTED, PROMOTED,
    .formats = FORMAT(FP8), .scales = MOE4_SCALES_BY_BLOCK, .width_multiple = 128};
static const moe4_peer_kernel humming = {
    "vllm_humming", "Humming in vLLM's batch-invariant mode", "vLLM", CHAIN, CHAIN, FOUR_BITS,
    .other_mode = "Humming's bits are predicted only with VLLM_BATCH_INVARIANT=1, not by default"};
static const moe4_peer_kernel grouped_mm = {
    "transformers_grouped_mm", "transformers' grouped_mm experts", "transformers", CHAIN, CHAIN,
    .formats = FORMAT(BF16), .takes_biases = true};
static const moe4_peer_kernel marlin = {
    "vllm_marlin", "Marlin, as vLLM calls it", "vLLM", WARPS, WARPS, FOUR_BITS};

/* moe4's variants of these names, with the FP4 unit in place of each chain. */
#define FP4(sum, scale) {MOE4_INPUT_NVFP4, MOE4_SUM_##sum, MOE4_SCALE_AFTER_##scale, MOE4_ROUND_BF16}
#define BLACKWELL(variant, gate_up, down)                                                          \
    (&(const moe4_peer_kernel){"blackwell_" variant, variant " on Blackwell's FP4 unit", "libmir", \
     gate_up, down, FORMAT(NVFP4), .takes_biases = true, .takes_weights_on_input = true})

/* ---- Quantizers ---- */

#define LEAST_LARGEST 1e-10f
#define LEAST_SCALE (1.0f / (448 * 512))

#define GROUPS(division) {MOE4_SPAN_SEGMENT, LEAST_LARGEST, .of_code = (division)}
#define ROUNDED_GROUPS {MOE4_SPAN_SEGMENT, LEAST_LARGEST, 1e-10f, .rounds_scale_up = true}
#define CUDA_GROUPS_OF_H {MOE4_SPAN_SEGMENT, .least_scale = LEAST_SCALE}
#define TRITON_GROUPS_OF_H                                                                         \
    {MOE4_SPAN_SEGMENT, LEAST_LARGEST, .of_scale = MOE4_MULTIPLY_BY_INVERSE,                       \
     .of_code = MOE4_DIVIDE_APPROXIMATELY}
#define TRITON_ROUNDED_GROUPS_OF_H                                                                 \
    {MOE4_SPAN_SEGMENT, LEAST_LARGEST, .of_scale = MOE4_MULTIPLY_BY_INVERSE,                       \
     .rounds_scale_up = true}
#define WHOLE_CALL(...) {MOE4_SPAN_CALL, .of_code = MOE4_MULTIPLY_BY_INVERSE, __VA_ARGS__}

/* ---- Rows ---- */

#define RULES(...) (&(const moe4_peer_rules){__VA_ARGS__})
#define BY_TILE .promotion = {.order = MOE4_PROMOTE_INPUT_FIRST}
#define ONE_CHAIN .promotion = {.order = MOE4_PROMOTE_NEVER}
#define TILES (ON(K64) | ON(K32) | ON(SWAP) | ON(SMALL_TILE))
#define FUSED_SILU .activation = MOE4_CODE_VLLM_FUSED, .fused_quantizer = CUDA_GROUPS_OF_H
#define DEEP_GEMM .activation = MOE4_CODE_DEEP_GEMM, .combine = MOE4_COMBINE_FUSES

/* With a scale that is a power of two, the kind of division changes no bit. */
const moe4_peer_row moe4_peer_rows[] = {
    {&triton_bf16, "0.26,0.36", 0, 0, RULES(.activation = MOE4_CODE_VLLM)},
    {&triton_block, "0.26,0.36", 0, TILES, RULES(BY_TILE, .quantizer = ROUNDED_GROUPS)},
    {&triton_block, "0.26", ON(F32_SCALES), TILES | ON(UNFUSED),
     RULES(BY_TILE, FUSED_SILU, .quantizer = GROUPS(MOE4_DIVIDE))},
    {&triton_block, "0.36", ON(F32_SCALES), TILES | ON(UNFUSED),
     RULES(BY_TILE, FUSED_SILU, .quantizer = GROUPS(MOE4_MULTIPLY_BY_INVERSE))},
    {&triton_channel, "0.26,0.36", 0, ON(SMALL_TILE),
     RULES(ONE_CHAIN, .quantizer = {MOE4_SPAN_TOKEN, .least_scale = LEAST_SCALE})},
    {&triton_tensor, "0.26,0.36", 0, ON(SMALL_TILE),
     RULES(ONE_CHAIN, .weights = MOE4_WEIGHTS_ONE_SCALE,
           .quantizer = {MOE4_SPAN_STATIC, .of_code = MOE4_MULTIPLY_BY_INVERSE})},
    {&triton_tensor, "0.26", ON(DYNAMIC), ON(SMALL_TILE),
     RULES(ONE_CHAIN, .weights = MOE4_WEIGHTS_ONE_SCALE, .quantizer = WHOLE_CALL())},
    {&triton_tensor, "0.36", ON(DYNAMIC), ON(SMALL_TILE),
     RULES(ONE_CHAIN, .weights = MOE4_WEIGHTS_ONE_SCALE, .quantizer = WHOLE_CALL(),
           .quantizer_of_h = WHOLE_CALL(.least_scale = 1e-10f, .of_scale = MOE4_MULTIPLY_BY_INVERSE))},
    {&deep_gemm, "0.26,0.36", 0, 0,
     RULES(DEEP_GEMM, .weights = MOE4_WEIGHTS_POWER_OF_TWO, .quantizer = ROUNDED_GROUPS,
           .fused_quantizer = TRITON_ROUNDED_GROUPS_OF_H)},
    {&deep_gemm, "0.26", ON(F32_SCALES), 0,
     RULES(DEEP_GEMM, .quantizer = GROUPS(MOE4_DIVIDE), .fused_quantizer = TRITON_GROUPS_OF_H)},
    {&deep_gemm, "0.36", ON(F32_SCALES), 0,
     RULES(DEEP_GEMM, .quantizer = GROUPS(MOE4_MULTIPLY_BY_INVERSE),
           .fused_quantizer = TRITON_GROUPS_OF_H)},
    {&humming, "0.36", 0, 0,
     RULES(.epilogue = MOE4_EPILOGUE_BIAS_LAST, .activation = MOE4_CODE_HUMMING,
           .combine = MOE4_COMBINE_FUSES)},
    {&grouped_mm, "5.17", 0, ON(F32_WEIGHTS),
     RULES(.epilogue = MOE4_EPILOGUE_BIAS_LAST, .activation = MOE4_CODE_TORCH,
           .combine = MOE4_COMBINE_TORCH_BF16)},
    {&marlin, "0.26", 0, 0, RULES(.epilogue = MOE4_EPILOGUE_MARLIN, .marlin = {.processors = 132})},
    {.kernel = BLACKWELL("w4a4", FP4(FP4_UNIT, SUM), FP4(FP4_UNIT, SUM))},
    {.kernel = BLACKWELL("tensor_core", FP4(FP4_UNIT, ROUNDING), FP4(FP4_UNIT, ROUNDING))},
    {.kernel = BLACKWELL("direct_down", FP4(FP4_UNIT, SUM), FP4(LANES_16, SUM))},
    {.kernel = BLACKWELL("hybrid", FP4(LANES_16, SUM), FP4(FP4_UNIT, SUM))},
};
/* clang-format on */

const int moe4_peer_row_count = sizeof moe4_peer_rows / sizeof *moe4_peer_rows;

bool moe4_names_peer(const char *name) {
    size_t length = strcspn(name, "@,+");
    for (int row = 0; row < moe4_peer_row_count; row++) {
        const char *kernel = moe4_peer_rows[row].kernel->name;
        if (strlen(kernel) == length && strncmp(name, kernel, length) == 0)
            return true;
    }
    return false;
}
