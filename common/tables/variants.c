#include "common/tables/variants.h"

#include "common/base/error.h"
#include "common/tables/names.h"
#include "common/tables/peers.h"

#include <string.h>

const moe4_profile_row moe4_profiles[MOE4_PROFILE_COUNT] = {
    [MOE4_PROFILE_SM90] = {"sm90", {16, 25, 23, -133}, {32, 13, 13, -133}},
    [MOE4_PROFILE_SM100] = {"sm100", {16, 25, 23, -133}, {32, 25, 23, -133}},
    [MOE4_PROFILE_SM80] = {"sm80", {8, 24, 23, -132}, {16, 13, 13, -132}},
};

const char *const moe4_activation_names[MOE4_ACTIVATION_COUNT] = {
    [MOE4_ACTIVATION_SILU] = "silu",
    [MOE4_ACTIVATION_GELU_TANH] = "gelu_tanh",
    [MOE4_ACTIVATION_RELU2] = "relu2",
    [MOE4_ACTIVATION_CLAMPED_SWIGLU] = "clamped_swiglu",
    [MOE4_ACTIVATION_GELU] = "gelu",
    [MOE4_ACTIVATION_CLAMPED_SILU] = "clamped_silu",
    [MOE4_ACTIVATION_SILU_THEN_CLAMP] = "silu_then_clamp",
    [MOE4_ACTIVATION_SOFT_CAPPED_SILU] = "soft_capped_silu",
};

const char *const moe4_schedule_names[MOE4_SCHEDULE_COUNT] = {
    [MOE4_SCHEDULE_AUTO] = "auto",
    [MOE4_SCHEDULE_DECODE] = "decode",
    [MOE4_SCHEDULE_PREFILL] = "prefill",
};

const char *const moe4_input_scaling_names[MOE4_SCALING_COUNT] = {
    [MOE4_SCALING_GROUP] = "group",
    [MOE4_SCALING_POWER_OF_TWO] = "power_of_two",
    [MOE4_SCALING_TOKEN] = "token",
    [MOE4_SCALING_STATIC] = "static",
};

/* clang-format off */
#define BF16_CHAIN {MOE4_INPUT_BF16, MOE4_SUM_CHAIN, MOE4_SCALE_AFTER_SUM, MOE4_ROUND_BF16}
#define BF16_LANES {MOE4_INPUT_BF16, MOE4_SUM_LANES_2, MOE4_SCALE_IN_WEIGHTS, MOE4_ROUND_NONE}
#define FP4_CHAIN {MOE4_INPUT_NVFP4, MOE4_SUM_CHAIN, MOE4_SCALE_AFTER_SUM, MOE4_ROUND_BF16}
#define FP4_LANES {MOE4_INPUT_NVFP4, MOE4_SUM_LANES_16, MOE4_SCALE_AFTER_SUM, MOE4_ROUND_BF16}
#define FP4_ROUNDED {MOE4_INPUT_NVFP4, MOE4_SUM_CHAIN, MOE4_SCALE_AFTER_ROUNDING, MOE4_ROUND_BF16}
#define FP8_PROMOTED {MOE4_INPUT_E4M3, MOE4_SUM_PROMOTED, MOE4_SCALE_AFTER_SUM, MOE4_ROUND_BF16}
#define SPLIT_CHAINS {MOE4_INPUT_BF16, MOE4_SUM_SPLIT_CHAINS, MOE4_SCALE_AFTER_SUM, MOE4_ROUND_NONE}
#define ONLY(format) (&moe4_formats[MOE4_FORMAT_##format])
/* clang-format on */

static const moe4_recipe w4a16 = {"w4a16", BF16_CHAIN, BF16_CHAIN, NULL};
static const moe4_recipe w4a4 = {"w4a4", FP4_CHAIN, FP4_CHAIN, ONLY(NVFP4)};
static const moe4_recipe reference = {"reference", BF16_LANES, BF16_LANES, ONLY(NVFP4)};
static const moe4_recipe tensor_core = {"tensor_core", FP4_ROUNDED, FP4_ROUNDED, ONLY(NVFP4)};
static const moe4_recipe direct = {"direct", FP4_LANES, FP4_LANES, ONLY(NVFP4)};
static const moe4_recipe direct_down = {"direct_down", FP4_CHAIN, FP4_LANES, ONLY(NVFP4)};
static const moe4_recipe hybrid = {"hybrid", FP4_LANES, FP4_CHAIN, ONLY(NVFP4)};
static const moe4_recipe w8a8 = {"w8a8", FP8_PROMOTED, FP8_PROMOTED, ONLY(FP8)};
static const moe4_recipe w4a8 = {"w4a8", FP8_PROMOTED, FP8_PROMOTED, ONLY(MXFP4)};

const moe4_variant moe4_variants[] = {
    {.name = "w4a16", .recipe = &w4a16},
    {.name = "w4a4", .recipe = &w4a4},
    {.name = "reference", .recipe = &reference, .alias = "selected"},
    {.name = "tensor_core", .recipe = &tensor_core},
    {.name = "grouped", .recipe = &w4a4, .schedule = MOE4_SCHEDULE_DECODE},
    {.name = "fused", .recipe = &w4a4, .schedule = MOE4_SCHEDULE_DECODE, .fuses_quantizer = true},
    {.name = "direct", .recipe = &direct},
    {.name = "direct_down", .recipe = &direct_down},
    {.name = "hybrid", .recipe = &hybrid},
    {.name = "bucketed", .recipe = &w4a4, .schedule = MOE4_SCHEDULE_PREFILL},
    {.name = "w8a8", .recipe = &w8a8},
    {.name = "w4a8", .recipe = &w4a8},
};

const int moe4_variant_count = sizeof moe4_variants / sizeof moe4_variants[0];

static const moe4_recipe f32_router = {"f32_router", SPLIT_CHAINS, SPLIT_CHAINS, NULL};
const moe4_variant moe4_f32_router_variant = {.name = "f32_router", .recipe = &f32_router};

moe4_status moe4_find_profile(const char *name, moe4_profile *profile) {
    int row = 0;
    MOE4_TRY(MOE4_FIND_ROW("profile", name, moe4_profiles, &row));
    *profile = (moe4_profile)row;
    return MOE4_OK;
}

moe4_status moe4_find_activation(const char *name, moe4_activation *activation) {
    int row = 0;
    MOE4_TRY(MOE4_FIND_ROW("activation", name, moe4_activation_names, &row));
    *activation = (moe4_activation)row;
    return MOE4_OK;
}

moe4_status moe4_find_schedule(const char *name, moe4_schedule *schedule) {
    int row = 0;
    MOE4_TRY(MOE4_FIND_ROW("schedule", name, moe4_schedule_names, &row));
    *schedule = (moe4_schedule)row;
    return MOE4_OK;
}

static const char *main_name(const char *name) {
    for (int row = 0; row < moe4_variant_count; row++)
        if (moe4_variants[row].alias && strcmp(name, moe4_variants[row].alias) == 0)
            return moe4_variants[row].name;
    return name;
}

moe4_status moe4_find_variant(const char *name, const moe4_variant **variant) {
    int row = 0;
    if (name && moe4_names_peer(name))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "variant %.200s is another project's kernel, which moe4 only predicts: "
                         "'run', 'explain' and 'judge' take it",
                         name);
    if (name)
        MOE4_TRY(MOE4_FIND_ROW("variant", main_name(name), moe4_variants, &row));
    *variant = &moe4_variants[row];
    return MOE4_OK;
}
