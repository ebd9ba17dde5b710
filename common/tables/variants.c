#include "common/tables/variants.h"

#include "common/core/error.h"
#include "common/numeric/nvfp4.h"
#include "common/tables/names.h"

const moe4_format_row moe4_formats[MOE4_FORMAT_COUNT] = {
    [MOE4_FORMAT_NVFP4] = {"nvfp4", 4, MOE4_NVFP4_BLOCK, MOE4_NVFP4_ALPHA_FACTOR},
    [MOE4_FORMAT_BF16] = {"bf16", 16, 0, 1.0f},
};

const moe4_profile_row moe4_profiles[MOE4_PROFILE_COUNT] = {
    [MOE4_PROFILE_SM90] = {"sm90", 16, 25, -133},
    [MOE4_PROFILE_SM100] = {"sm100", 16, 25, -133},
    [MOE4_PROFILE_SM80] = {"sm80", 8, 24, -132},
};

const char *const moe4_activation_names[MOE4_ACTIVATION_COUNT] = {
    [MOE4_ACTIVATION_SILU] = "silu",
    [MOE4_ACTIVATION_GELU_TANH] = "gelu_tanh",
};

const char *const moe4_schedule_names[MOE4_SCHEDULE_COUNT] = {
    [MOE4_SCHEDULE_AUTO] = "auto",
    [MOE4_SCHEDULE_DECODE] = "decode",
    [MOE4_SCHEDULE_PREFILL] = "prefill",
};

static const moe4_recipe w4a16 = {
    .name = "w4a16",
    .gate_up = {MOE4_INPUT_BF16, MOE4_SUM_CHAIN, MOE4_SCALE_AFTER_SUM, MOE4_ROUND_BF16},
    .down = {MOE4_INPUT_BF16, MOE4_SUM_CHAIN, MOE4_SCALE_AFTER_SUM, MOE4_ROUND_BF16},
};

const moe4_variant moe4_variants[] = {
    {"w4a16", &w4a16, MOE4_SCHEDULE_AUTO},
};

const int moe4_variant_count = sizeof moe4_variants / sizeof moe4_variants[0];

moe4_status moe4_find_format(const char *name, moe4_format *format) {
    int row = 0;
    MOE4_TRY(MOE4_FIND_ROW("format", name, moe4_formats, &row));
    *format = (moe4_format)row;
    return MOE4_OK;
}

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

moe4_status moe4_find_variant(const char *name, const moe4_variant **variant) {
    int row = 0;
    MOE4_TRY(MOE4_FIND_ROW("variant", name, moe4_variants, &row));
    *variant = &moe4_variants[row];
    return MOE4_OK;
}
