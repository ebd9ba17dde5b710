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

/* The other ways to scale E4M3 inputs, each with some options. */
static const struct {
    const char *name, *variant;
    moe4_input_scaling scaling;
    moe4_fp8_scale_kind fp8_scales;
    moe4_input_scale_kind input_scales;
    int option; /* OPTIONS: none */
} scalings[] = {
    {"w8a8_rows_token", "w8a8", MOE4_SCALING_TOKEN, MOE4_FP8_ROWS, 0, WEIGHTED_INPUT},
    {"w8a8_tensor_static", "w8a8", MOE4_SCALING_STATIC, MOE4_FP8_TENSOR, MOE4_INPUT_SCALES_DISTINCT,
     OPTIONS},
    {"w8a8_e8m0_power_of_two", "w8a8", MOE4_SCALING_POWER_OF_TWO, MOE4_FP8_E8M0_BLOCKS, 0,
     GATELESS},
    {"w4a8_static", "w4a8", MOE4_SCALING_STATIC, 0, MOE4_INPUT_SCALES_COMMON, CLAMPED},
};

/* After the options come the variants, but for the default, and then the scalings. */
enum { FIRST_OPTION = MOE4_COUNT_OF(storages), FIRST_VARIANT = FIRST_OPTION + OPTIONS };

static int first_scaling(void) {
    return FIRST_VARIANT + moe4_variant_count - 1;
}

int kind_count(void) {
    return first_scaling() + (int)MOE4_COUNT_OF(scalings);
}

static const moe4_variant *variant_of(int kind) {
    return &moe4_variants[kind - FIRST_VARIANT + 1];
}

int first_e4m3_kind(void) {
    int first = FIRST_VARIANT;
    while (!moe4_variant_has_e4m3_inputs(variant_of(first)))
        first++;
    for (int kind = first; kind < first_scaling(); kind++)
        CHECK_THAT(moe4_variant_has_e4m3_inputs(variant_of(kind)), "%s is out of order",
                   variant_of(kind)->name);
    return first;
}

int kinds_on(target on) {
    return moe4_device_lacks_fp8(on.device) ? first_e4m3_kind() : kind_count();
}

void require_kind(moe4_device *device, int kind) {
    if (kind >= first_e4m3_kind() && moe4_device_lacks_fp8(device))
        test_skip(MOE4_LACKS_FP8);
}

const char *kind_name(int kind) {
    if (kind >= first_scaling())
        return scalings[kind - first_scaling()].name;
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
        spec->constants.limit = 0.5F;
        spec->bias = true;
    } else if (option == WEIGHTED_INPUT) {
        spec->weights_scale_input = true;
        spec->gate = MOE4_GATE_OWN_FORMAT;
        spec->gate_format = MOE4_FORMAT_BF16;
    } else if (option == TWO_INPUT_SCALES) {
        CHECK_OK(moe4_find_variant("w4a4", &spec->variant));
        spec->input_scales = MOE4_INPUT_SCALES_DISTINCT;
    }
}

static void set_scaling(moe4_case_spec *spec, int row) {
    const moe4_variant *variant;
    set_option(spec, scalings[row].option);
    CHECK_OK(moe4_find_variant(scalings[row].variant, &variant));
    moe4_spec_set_variant(spec, variant);
    spec->input_scaling = spec->down_scaling = scalings[row].scaling;
    spec->fp8_scales = scalings[row].fp8_scales;
    spec->input_scales = scalings[row].input_scales;
}

moe4_case_spec of_kind(moe4_case_spec spec, int kind) {
    if (kind < FIRST_OPTION) {
        spec.gate_up_format = spec.down_format = storages[kind].format;
        spec.group_size = storages[kind].group_size;
        spec.scale_dtype = storages[kind].scale_dtype;
        spec.fp8_scales = storages[kind].fp8_scales;
    } else if (kind < FIRST_VARIANT) {
        set_option(&spec, kind - FIRST_OPTION);
    } else if (kind < first_scaling()) {
        moe4_spec_set_variant(&spec, variant_of(kind));
    } else {
        set_scaling(&spec, kind - first_scaling());
    }
    moe4_spec_fit(&spec);
    return spec;
}

bool takes_turn(target on, int kind, int64_t point) {
    int turns = on.device->is_gpu ? 7 : kind_count() - 1;
    return kind == 0 || (kind + point + (int)on.schedule) % turns == 0;
}
