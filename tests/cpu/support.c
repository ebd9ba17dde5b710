#include "tests/cpu/support.h"

#include "common/core/bank.h"
#include "common/numeric/bf16.h"
#include "golden/cases/numbers.h"

#include <math.h>

static void free_case(void *c) {
    moe4_case_free(c);
}

static void destroy_layer(void *layer) {
    moe4_layer_destroy(layer);
}

moe4_device *cpu_open(moe4_profile profile, moe4_cpu_path path, int threads) {
    moe4_cpu_options options = {sizeof options, profile, path, threads};
    moe4_device *device = NULL;
    moe4_status status = moe4_cpu_open(&options, &device);
    if (status == MOE4_ERROR_UNSUPPORTED)
        test_skip("%s", moe4_last_error());
    CHECK_OK(status);
    test_close_at_end(device);
    return device;
}

const moe4_case *cpu_case(moe4_case_spec spec) {
    moe4_case *c = test_alloc(sizeof *c);
    test_defer(free_case, c);
    CHECK_OK(moe4_case_generate(&spec, c));
    return c;
}

const moe4_layer *cpu_layer(moe4_device *device, const moe4_case *c) {
    moe4_layer *layer = NULL;
    CHECK_OK(moe4_layer_create(device, &c->desc, &layer));
    test_defer(destroy_layer, layer);
    return layer;
}

size_t cpu_elements(const moe4_case *c, int operand) {
    const moe4_operand *row = &moe4_operators[c->op]->operands[operand];
    size_t elements = 1;
    for (int axis = 0; axis < row->rank; axis++)
        elements *= (size_t)c->dims[row->shape[axis].dim];
    return elements;
}

static void *poisoned(const moe4_case *c, int operand) {
    size_t bytes = cpu_elements(c, operand) * sizeof(uint16_t);
    return memset(test_alloc(bytes), 0xff, bytes);
}

moe4_forward_args cpu_forward_args(const moe4_case *c) {
    moe4_forward_args args = {.size = sizeof args,
                              .tokens = c->dims[MOE4_DIM_TOKENS],
                              .top_k = (int32_t)c->dims[MOE4_DIM_TOP_K],
                              .x = c->inputs[MOE4_LAYER_X],
                              .ids = c->inputs[MOE4_LAYER_IDS],
                              .weights = c->inputs[MOE4_LAYER_WEIGHTS],
                              .y = poisoned(c, MOE4_LAYER_Y)};
    const moe4_variant *variant = NULL;
    CHECK_OK(moe4_find_any_variant(c->desc.variant, &variant));
    int stages =
        moe4_variant_quantizes_inputs(variant) ? MOE4_STAGE_COUNT : MOE4_COMMON_STAGE_COUNT;
    for (int stage = 0; stage < stages; stage++)
        args.taps[stage] = poisoned(c, MOE4_LAYER_G + stage);
    return args;
}

moe4_forward_args cpu_forward(moe4_device *device, const moe4_case *c) {
    moe4_forward_args args = cpu_forward_args(c);
    CHECK_OK(moe4_layer_forward(cpu_layer(device, c), &args));
    return args;
}

void cpu_check_outputs(const moe4_case *c, const moe4_forward_args *actual,
                       const moe4_forward_args *expected) {
    for (int stage = 0; stage < MOE4_STAGE_COUNT; stage++)
        if (actual->taps[stage])
            CHECK_BYTES(actual->taps[stage], expected->taps[stage],
                        cpu_elements(c, MOE4_LAYER_G + stage) * sizeof(uint16_t));
    CHECK_BYTES(actual->y, expected->y, cpu_elements(c, MOE4_LAYER_Y) * sizeof(uint16_t));
}

static void *copy_of(const void *object, size_t bytes) {
    return memcpy(test_alloc(bytes), object, bytes);
}

static const moe4_bank **bank_of(moe4_case *c, int projection) {
    return projection == MOE4_GATE ? &c->desc.gate
           : projection == MOE4_UP ? &c->desc.up
                                   : &c->desc.down;
}

moe4_case *cpu_with_variant(const moe4_case *c, const char *variant) {
    moe4_case *made = copy_of(c, sizeof *c);
    moe4_stream stream = moe4_stream_at(6, 0);
    made->desc.variant = variant;
    for (int p = 0; p < MOE4_PROJECTION_COUNT; p++) {
        moe4_bank *bank = copy_of(*bank_of(made, p), sizeof *bank);
        float *scales = test_alloc((size_t)bank->experts * sizeof *scales);
        for (int expert = 0; expert < bank->experts; expert++)
            scales[expert] =
                moe4_f32_from_bits(moe4_draw_positive(&stream, MOE4_LAYOUT_F32, -5, -2));
        bank->input_scales = scales;
        *bank_of(made, p) = bank;
    }
    return made;
}

/* Weights of about 1/8. An offset is negative and cancels the mean of q * scale, roughly. */
static uint32_t draw_scale(moe4_stream *stream, const moe4_bank *bank, bool is_offset) {
    const moe4_float_layout layouts[] = {MOE4_LAYOUT_BF16, MOE4_LAYOUT_F16, MOE4_LAYOUT_F32};
    moe4_float_layout layout = layouts[bank->scale_dtype];
    int exponent = is_offset ? -3 : -2 - moe4_formats[bank->format].weight_bits;
    if (bank->format == MOE4_FORMAT_MXFP8)
        return (uint32_t)moe4_draw_between(stream, 127 - 11, 127 - 9);
    if (bank->format == MOE4_FORMAT_MXFP4)
        return (uint32_t)moe4_draw_between(stream, 127 - 6, 127 - 4);
    return moe4_draw_positive(stream, layout, exponent, exponent) |
           (is_offset ? moe4_sign_bit(layout) : 0);
}

typedef enum part { CODES, SCALES, OFFSETS } part;

/* At odd addresses. */
static const void *const *draw_part(moe4_stream *stream, const moe4_bank *bank, part kind) {
    const void **entries = test_alloc((size_t)bank->experts * sizeof *entries);
    int step = kind == CODES ? 1 : moe4_dtypes[moe4_bank_scale_block(bank).dtype].bits / 8;
    int64_t bytes = bank->rows * (kind == CODES ? bank->weight_stride : bank->scale_stride);
    for (int expert = 0; expert < bank->experts; expert++) {
        uint8_t *data = (uint8_t *)test_alloc((size_t)bytes + 1) + 1;
        for (int64_t at = 0; at < bytes; at += step) {
            uint64_t bits =
                kind == CODES ? moe4_draw(stream) : draw_scale(stream, bank, kind == OFFSETS);
            if (kind == CODES && moe4_formats[bank->format].is_e4m3 && (bits & 0x7f) == 0x7f)
                bits--; /* not NaN */
            memcpy(data + at, &bits, (size_t)step);
        }
        entries[expert] = data;
    }
    return entries;
}

static moe4_bank *recoded(const moe4_bank *like, moe4_format format, uint64_t seed,
                          bool for_segments) {
    moe4_stream stream = moe4_stream_at(7, seed);
    moe4_bank *bank = copy_of(like, sizeof *like);
    bank->format = format;
    bank->scale_dtype = (moe4_dtype)(seed % 3);
    for (bank->group_size = 32 << seed / 3 % 3; bank->columns % bank->group_size;)
        bank->group_size /= 2;
    if (for_segments)
        bank->group_size = MOE4_SEGMENT_COLUMNS << seed / 3 % 2;
    bank->weight_stride = moe4_bank_weight_row_bytes(bank) + 1;
    bank->scale_stride =
        moe4_bank_scale_row_bytes(bank) + moe4_dtypes[moe4_bank_scale_block(bank).dtype].bits / 8;
    bank->global_scales = NULL;
    bank->weights = draw_part(&stream, bank, CODES);
    bank->scales = draw_part(&stream, bank, SCALES);
    bank->offsets = moe4_formats[format].is_affine ? draw_part(&stream, bank, OFFSETS) : NULL;
    bank->group_rows = format == MOE4_FORMAT_FP8 ? 1 << seed % 7 : 0;
    return bank;
}

moe4_case *cpu_case_in(moe4_case_spec spec, const moe4_format formats[MOE4_PROJECTION_COUNT]) {
    moe4_case *made = copy_of(cpu_case(spec), sizeof *made);
    spec.gate_up_format = spec.down_format = MOE4_FORMAT_BF16;
    moe4_case *in_bf16 = copy_of(cpu_case(spec), sizeof *made);
    for (int p = 0; p < MOE4_PROJECTION_COUNT; p++) {
        const moe4_bank **bank = bank_of(made, p);
        if (formats[p] == MOE4_FORMAT_BF16)
            *bank = *bank_of(in_bf16, p);
        else if (formats[p] != MOE4_FORMAT_NVFP4)
            *bank = recoded(*bank, formats[p], spec.seed * 4 + (uint64_t)p, false);
    }
    return made;
}

moe4_case *cpu_variant_case(moe4_case_spec spec, const char *variant) {
    const moe4_variant *row = NULL;
    CHECK_OK(moe4_find_variant(variant, &row));
    if (moe4_variant_takes_format(row, MOE4_FORMAT_NVFP4))
        return cpu_with_variant(cpu_case(spec), variant);
    moe4_format format = (moe4_format)(row->recipe->only_format - moe4_formats);
    if (format == MOE4_FORMAT_MXFP4) {
        spec.hidden += spec.hidden % MOE4_MXFP4_BLOCK;
        spec.intermediate += spec.intermediate % MOE4_MXFP4_BLOCK;
    }
    moe4_case *made = cpu_with_variant(cpu_case(spec), variant);
    for (int p = 0; p < MOE4_PROJECTION_COUNT; p++) {
        const moe4_bank **bank = bank_of(made, p);
        moe4_bank *coded = recoded(*bank, format, spec.seed * 4 + (uint64_t)p, true);
        coded->input_scaling =
            (moe4_input_scaling)((spec.seed + (p == MOE4_DOWN)) % MOE4_SCALING_COUNT);
        float *scales = test_alloc((size_t)coded->experts * sizeof *scales);
        for (int expert = 0; expert < coded->experts; expert++)
            scales[expert] = 0.6f + 0.1f * (float)((expert + p) % 7);
        coded->global_scales = scales;
        *bank = coded;
    }
    return made;
}

double *cpu_widened(const void *values, size_t count) {
    double *wide = test_alloc(count * sizeof *wide);
    for (size_t i = 0; i < count; i++)
        wide[i] = moe4_bf16_to_f32(((const uint16_t *)values)[i]);
    return wide;
}

double cpu_relative_error(const void *actual, const double *exact, size_t count) {
    const double *wide = cpu_widened(actual, count);
    double error = 0, norm = 0;
    for (size_t i = 0; i < count; i++) {
        error = hypot(error, wide[i] - exact[i]);
        norm = hypot(norm, exact[i]);
    }
    return error / norm;
}

static moe4_cpu_path path_of(int setup) {
    return (moe4_cpu_path)(MOE4_CPU_AVX2 + setup / MOE4_PROFILE_COUNT);
}

const moe4_cpu_path_row *cpu_setup_path(int setup) {
    if (!moe4_has_cpu_path(path_of(setup)))
        test_skip("this processor lacks %s", moe4_cpu_paths[path_of(setup)].name);
    return &moe4_cpu_paths[path_of(setup)];
}

const moe4_profile_row *cpu_setup_profile(int setup) {
    return &moe4_profiles[setup % MOE4_PROFILE_COUNT];
}

const char *cpu_setup_name(int setup) {
    return test_format("%s_%s", moe4_cpu_paths[path_of(setup)].name,
                       cpu_setup_profile(setup)->name);
}

const char *cpu_variant_name(int row) {
    return moe4_variants[row].name;
}

const char *cpu_format_name(int row) {
    return moe4_formats[row].name;
}

const char *cpu_profile_name(int row) {
    return moe4_profiles[row].name;
}
