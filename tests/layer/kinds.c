/* The kinds of layer that take different code, and how a sweep is shared out among them. */
#include "tests/layer/harness.h"

typedef struct {
    const char *name;
    moe4_format format;
    int32_t group_size;
    moe4_dtype scale_dtype;
    moe4_fp8_scale_kind fp8_scales;
} storage;

/* Every format, and each of the GPU's decoders with each layout of scales in its unit. */
static const storage storages[] = {
    {"nvfp4", .format = MOE4_FORMAT_NVFP4},
    {"bf16", .format = MOE4_FORMAT_BF16},
    {"mxfp4", .format = MOE4_FORMAT_MXFP4},
    {"affine2_128_f16", MOE4_FORMAT_AFFINE2, 128, .scale_dtype = MOE4_F16},
    {"affine3_32_bf16", MOE4_FORMAT_AFFINE3, 32, .scale_dtype = MOE4_BF16},
    {"affine4_64_bf16", MOE4_FORMAT_AFFINE4, 64, .scale_dtype = MOE4_BF16},
    {"affine4_32_f32", MOE4_FORMAT_AFFINE4, 32, .scale_dtype = MOE4_F32},
    {"affine5_32_f16", MOE4_FORMAT_AFFINE5, 32, .scale_dtype = MOE4_F16},
    {"affine6_32_bf16", MOE4_FORMAT_AFFINE6, 32, .scale_dtype = MOE4_BF16},
    {"affine8_128_bf16", MOE4_FORMAT_AFFINE8, 128, .scale_dtype = MOE4_BF16},
    {"affine8_64_f32", MOE4_FORMAT_AFFINE8, 64, .scale_dtype = MOE4_F32},
    {"fp8_blocks_128_f32", MOE4_FORMAT_FP8, 128, MOE4_F32, MOE4_FP8_BLOCKS},
    {"fp8_blocks_32_e8m0", MOE4_FORMAT_FP8, 32, .fp8_scales = MOE4_FP8_E8M0_BLOCKS},
    {"fp8_groups_32_f16", MOE4_FORMAT_FP8, 32, MOE4_F16, MOE4_FP8_GROUPS},
    {"fp8_rows_bf16", MOE4_FORMAT_FP8, .fp8_scales = MOE4_FP8_ROWS},
    {"fp8_tensor", MOE4_FORMAT_FP8, .fp8_scales = MOE4_FP8_TENSOR},
    {"mxfp8", .format = MOE4_FORMAT_MXFP8},
};
_Static_assert(MOE4_FORMAT_COUNT == 11, "a new format needs a row above");

enum { GATELESS, CLAMPED, WEIGHTED_INPUT, TWO_INPUT_SCALES, OPTIONS };
static const char *const option_names[OPTIONS] = {"gateless", "clamped", "weighted_input",
                                                  "two_input_scales"};

/* After the options come the variants, but for the default. */
enum { FIRST_OPTION = MOE4_COUNT_OF(storages), FIRST_VARIANT = FIRST_OPTION + OPTIONS };

int kind_count(void) {
    return FIRST_VARIANT + moe4_variant_count - 1;
}

static const moe4_variant *variant_of(int kind) {
    return &moe4_variants[kind - FIRST_VARIANT + 1];
}

const char *kind_name(int kind) {
    if (kind < FIRST_OPTION)
        return storages[kind].name;
    return kind < FIRST_VARIANT ? option_names[kind - FIRST_OPTION] : variant_of(kind)->name;
}

static void set_option(moe4_case_spec *spec, int option) {
    if (option == GATELESS) {
        spec->gate = MOE4_GATE_NONE;
        spec->activation = MOE4_ACTIVATION_RELU2;
    } else if (option == CLAMPED) {
        spec->activation = MOE4_ACTIVATION_CLAMPED_SWIGLU;
        spec->activation_limit = 0.5F;
        spec->bias = true;
    } else if (option == WEIGHTED_INPUT) {
        spec->weights_scale_input = true;
        spec->gate = MOE4_GATE_OWN_FORMAT;
        spec->gate_format = MOE4_FORMAT_BF16;
    } else {
        CHECK_OK(moe4_find_variant("w4a4", &spec->variant));
        spec->input_scales = MOE4_INPUT_SCALES_DISTINCT;
    }
}

moe4_case_spec of_kind(moe4_case_spec spec, int kind) {
    if (kind < FIRST_OPTION) {
        spec.gate_up_format = spec.down_format = storages[kind].format;
        spec.group_size = storages[kind].group_size;
        spec.scale_dtype = storages[kind].scale_dtype;
        spec.fp8_scales = storages[kind].fp8_scales;
    } else if (kind < FIRST_VARIANT) {
        set_option(&spec, kind - FIRST_OPTION);
    } else {
        spec.variant = variant_of(kind);
    }
    moe4_spec_fit(&spec);
    return spec;
}

bool takes_turn(target on, int kind, int64_t point) {
    int turns = on.device->is_gpu ? 7 : kind_count() - 1;
    return kind == 0 || (kind + point + (int)on.schedule) % turns == 0;
}
