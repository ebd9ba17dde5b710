/* One bank of a seeded layer. */
#include "common/base/check.h"
#include "common/base/parallel.h"
#include "common/core/bank.h"
#include "common/numeric/bits.h"
#include "golden/cases/generators.h"

#define F32 MOE4_LAYOUT_F32

enum { GAP_BYTE = 0xff /* a NaN, as a scale and as a bf16 */ };

/* The power of two by which a kind moves a projection's outputs away from 1. Experts take turns,
 * so that g, u, h and d each reach the end of the range in some of them. */
static int output_exponent(const moe4_weight_row *at) {
    static const int underflow[4][MOE4_PROJECTION_COUNT] = {
        {-126, 0, 0}, {-63, -63, 0}, {0, 0, -127}, {0, -126, 0}};
    static const int overflow[4][MOE4_PROJECTION_COUNT] = {
        {127, 0, 0}, {63, 63, 0}, {0, 0, 127}, {-120, -120, 0}};
    bool is_down = at->projection == MOE4_DOWN;
    switch (at->spec->values) {
    case MOE4_VALUES_UNDERFLOW:
        return underflow[at->part % 4][at->projection];
    case MOE4_VALUES_OVERFLOW:
        return overflow[at->part % 4][at->projection];
    case MOE4_VALUES_SUBNORMAL_INPUTS:
        return is_down ? 0 : 125;
    case MOE4_VALUES_WIDE:
        return is_down ? 0 : -12;
    case MOE4_VALUES_CANCELLATION:
        return is_down ? 0 : 9;
    default:
        return 0;
    }
}

static uint32_t global_scale(const moe4_weight_row *at, moe4_format format, moe4_stream *stream) {
    int unit = 127 - (int)(moe4_f32_bits(moe4_formats[format].alpha_factor) >> 23); /* alpha 1 */
    int chain = 3 + (moe4_floor_log2((uint32_t)at->columns) + 1) / 2; /* an ordinary one's size */
    int exponent = unit - chain + output_exponent(at);
    uint32_t ordinary = moe4_draw_positive(stream, F32, exponent, exponent) | 1;
    uint32_t sign = moe4_draw_zero(stream, F32);

    switch (at->spec->values) {
    case MOE4_VALUES_TIES: /* a g so large that act(g) = g, and h can tie too */
        return moe4_pack_number(F32, 1, at->projection == MOE4_GATE ? unit + 4 : unit);
    case MOE4_VALUES_EVERY_GATE: /* a chain is never -0, so that takes a negative alpha */
        return moe4_pack_number(F32, at->part % 2 ? -1 : 1, unit);
    case MOE4_VALUES_SIGNED_ZEROS:
        return sign | (moe4_one_in(stream, 8) ? 0 : ordinary);
    case MOE4_VALUES_ANY_BITS: /* any whose alpha is finite, since a layer refuses the others */
        return sign | (moe4_one_in(stream, 4) ? moe4_draw_positive(stream, F32, -149, 127 + unit)
                                              : ordinary);
    default:
        return ordinary;
    }
}

static uint32_t bias(const moe4_weight_row *at, moe4_stream *stream) {
    switch (at->spec->values) {
    case MOE4_VALUES_TIES:
        return moe4_pack_number(F32, moe4_draw_between(stream, -4, 4), -3);
    case MOE4_VALUES_SCALES:
    case MOE4_VALUES_SIGNED_ZEROS:
        return moe4_draw_zero(stream, F32);
    case MOE4_VALUES_EVERY_GATE: /* -0 changes no sum */
        return moe4_sign_bit(F32);
    case MOE4_VALUES_UNDERFLOW:
    case MOE4_VALUES_OVERFLOW:
        return moe4_draw_number(stream, F32, output_exponent(at) - 4, output_exponent(at) - 1);
    case MOE4_VALUES_ANY_BITS:
        return moe4_one_in(stream, 16) ? moe4_draw_finite(stream, F32) : 0;
    default:
        return moe4_draw_number(stream, F32, -5, -2);
    }
}

/* What calibration would find: the largest input, over 6 x 448, or for E4M3 over 448. */
static int calibrated_exponent(const moe4_weight_row *at) {
    bool is_e4m3 = moe4_spec_has_e4m3_inputs(at->spec);
    int ordinary = is_e4m3 ? -7 : -9;
    int tiny = is_e4m3 ? -128 : -134; /* round -128, a scale's reciprocal overflows */
    if (at->projection != MOE4_DOWN && at->spec->values == MOE4_VALUES_WIDE)
        return ordinary + 12;
    if (at->projection != MOE4_DOWN && at->spec->values == MOE4_VALUES_SUBNORMAL_INPUTS)
        return at->part % 2 ? ordinary : tiny;
    return ordinary;
}

static uint32_t input_scale(moe4_weight_row at, uint64_t id) {
    moe4_input_scale_kind kind = at.spec->input_scales;
    moe4_value_kind values = at.spec->values;
    if (kind == MOE4_INPUT_SCALES_COMMON)
        id = at.part = 0;
    bool are_equal = kind == MOE4_INPUT_SCALES_EQUAL || kind == MOE4_INPUT_SCALES_COMMON ||
                     (kind != MOE4_INPUT_SCALES_DISTINCT && at.spec->seed % 2);
    bool follows_up = at.projection == MOE4_GATE && are_equal;
    moe4_stream stream = moe4_stream_at(moe4_purpose_key(at.spec, "input scales"),
                                        3 * id + (follows_up ? MOE4_UP : at.projection));
    int exponent = calibrated_exponent(&at) + moe4_draw_between(&stream, -1, 1);
    if (kind == MOE4_INPUT_SCALES_SATURATING)
        exponent -= moe4_draw_between(&stream, 2, 12);
    if (kind == MOE4_INPUT_SCALES_VANISHING)
        exponent += moe4_draw_between(&stream, 14, 19);
    /* These have global scales that leave alpha no room. */
    if (exponent > -2 && (values == MOE4_VALUES_OVERFLOW || values == MOE4_VALUES_ANY_BITS ||
                          values == MOE4_VALUES_SUBNORMAL_INPUTS))
        exponent = -2;
    if (kind == MOE4_INPUT_SCALES_POWERS)
        return moe4_pack_number(F32, 1, exponent);
    return moe4_draw_positive(&stream, F32, exponent, exponent);
}

static void fill_row(const moe4_weight_row *at, const moe4_bank *bank, uint8_t *weights,
                     uint8_t *scales, uint8_t *offsets) {
    switch (bank->format) {
    case MOE4_FORMAT_NVFP4:
        moe4_generate_nvfp4_row(at, weights, scales);
        break;
    case MOE4_FORMAT_MXFP4:
        moe4_generate_mxfp4_row(at, weights, scales);
        if (moe4_spec_has_e4m3_inputs(at->spec))
            moe4_make_row_foldable(at, weights, scales);
        break;
    case MOE4_FORMAT_BF16:
        moe4_generate_bf16_row(at, weights);
        break;
    case MOE4_FORMAT_F32:
        moe4_generate_f32_row(at, weights);
        break;
    case MOE4_FORMAT_AFFINE2:
    case MOE4_FORMAT_AFFINE3:
    case MOE4_FORMAT_AFFINE4:
    case MOE4_FORMAT_AFFINE5:
    case MOE4_FORMAT_AFFINE6:
    case MOE4_FORMAT_AFFINE8:
        moe4_generate_affine_row(at, moe4_formats[bank->format].weight_bits, weights, scales,
                                 offsets);
        break;
    case MOE4_FORMAT_FP8:
    case MOE4_FORMAT_MXFP8:
        moe4_generate_e4m3_row(at, bank, weights, scales);
        break;
    }
}

typedef struct bank_job {
    const moe4_case_spec *spec;
    const moe4_bank_plan *plan;
    const moe4_bank *bank; /* whose arrays the job fills */
} bank_job;

static void fill_expert(const void *context, int64_t expert) {
    const bank_job *job = context;
    const moe4_case_spec *spec = job->spec;
    const moe4_bank_plan *plan = job->plan;
    const moe4_bank *bank = job->bank;
    uint64_t id = (uint64_t)spec->first_expert + (uint64_t)expert;
    moe4_weight_row at = {.spec = spec,
                          .projection = plan->projection,
                          .key = moe4_random_at(moe4_purpose_key(spec, plan->purpose), id),
                          .part = (uint32_t)(moe4_purpose_key(spec, "part") + id),
                          .rows = bank->rows,
                          .columns = bank->columns};
    moe4_stream stream = moe4_stream_at(at.key, MOE4_MAX_WIDTH); /* past every row's */
    ((float *)bank->global_scales)[expert] =
        moe4_f32_from_bits(global_scale(&at, bank->format, &stream));
    if (bank->input_scales)
        ((float *)bank->input_scales)[expert] = moe4_f32_from_bits(input_scale(at, id));
    for (int64_t row = 0; row < at.rows; row++) {
        at.row = plan->distinct_rows ? row % plan->distinct_rows : row;
        fill_row(&at, bank, (uint8_t *)moe4_bank_weight_row(bank, (int32_t)expert, row),
                 bank->scales ? (uint8_t *)moe4_bank_scale_row(bank, (int32_t)expert, row) : NULL,
                 bank->offsets ? (uint8_t *)moe4_bank_offset_row(bank, (int32_t)expert, row)
                               : NULL);
        if (bank->biases)
            ((float *)bank->biases[expert])[row] = moe4_f32_from_bits(bias(&at, &stream));
    }
}

/* An entry for each expert. Strided rows begin at an odd address, and have gaps. */
static void *allocate_rows(const moe4_bank *bank, int64_t stride, bool strided, moe4_arena *arena) {
    size_t expert_bytes = (size_t)(bank->rows * stride);
    size_t bytes = (size_t)bank->experts * expert_bytes + strided;
    uint8_t *memory = moe4_arena_alloc(arena, 1, bytes);
    void **entries = moe4_arena_alloc(arena, bank->experts, sizeof *entries);
    if (strided && !arena->failed)
        memset(memory, GAP_BYTE, bytes);
    for (size_t expert = 0; expert < (size_t)bank->experts && !arena->failed; expert++)
        entries[expert] = memory + strided + expert * expert_bytes;
    return entries;
}

static void choose_scales(const moe4_case_spec *spec, moe4_bank *bank) {
    moe4_fp8_scale_kind kind = bank->format == MOE4_FORMAT_FP8 ? spec->fp8_scales : MOE4_FP8_GROUPS;
    if (!moe4_formats[bank->format].chooses_scales || kind == MOE4_FP8_TENSOR)
        return;
    bank->scale_dtype = kind == MOE4_FP8_E8M0_BLOCKS ? MOE4_F8_E8M0 : spec->scale_dtype;
    bank->group_size = kind == MOE4_FP8_ROWS ? MOE4_MAX_WIDTH : moe4_spec_group_size(spec);
    if (kind == MOE4_FP8_BLOCKS || kind == MOE4_FP8_E8M0_BLOCKS)
        bank->group_rows = bank->group_size;
}

/* A block of any shape and dtype, or none, but no narrower than the spec's groups. */
static void draw_fp8_scales(const moe4_case_spec *spec, const char *purpose, moe4_bank *bank) {
    static const moe4_dtype dtypes[] = {MOE4_BF16, MOE4_F16, MOE4_F32, MOE4_F8_E8M0};
    moe4_stream stream = moe4_stream_at(~moe4_purpose_key(spec, purpose), 0);
    if (moe4_one_in(&stream, 8))
        return;
    bank->scale_dtype = dtypes[moe4_draw_below(&stream, sizeof dtypes / sizeof *dtypes)];
    bank->group_size = moe4_spec_group_size(spec) << moe4_draw_between(&stream, 0, 2);
    bank->group_rows = 1 << moe4_draw_between(&stream, 0, 8);
}

moe4_status moe4_generate_bank(const moe4_case_spec *spec, moe4_bank_plan plan, moe4_arena *arena,
                               const moe4_bank **made) {
    MOE4_TRY(moe4_check_width("the columns of a bank", plan.columns));
    bool is_affine = moe4_formats[plan.format].is_affine, strided = spec->strided;
    moe4_bank bank = {.size = sizeof bank,
                      .format = plan.format,
                      .experts = spec->experts,
                      .rows = plan.rows,
                      .columns = plan.columns};
    bank.input_scaling = plan.projection == MOE4_DOWN ? spec->down_scaling : spec->input_scaling;
    if (spec->mixes_fp8_scales && plan.format == MOE4_FORMAT_FP8 && plan.projection != MOE4_UP)
        draw_fp8_scales(spec, plan.purpose, &bank);
    else
        choose_scales(spec, &bank);
    bank.weight_stride = moe4_bank_weight_row_bytes(&bank) + (strided ? 5 : 0);
    bank.weights = allocate_rows(&bank, bank.weight_stride, strided, arena);
    if (moe4_bank_scale_columns(&bank)) {
        bank.scale_stride = moe4_bank_scale_row_bytes(&bank) + (strided ? 3 : 0);
        bank.scales = allocate_rows(&bank, bank.scale_stride, strided, arena);
    }
    bank.offsets = is_affine ? allocate_rows(&bank, bank.scale_stride, strided, arena) : NULL;
    bank.biases = spec->bias ? allocate_rows(&bank, sizeof(float), false, arena) : NULL;
    bank.global_scales = moe4_arena_alloc(arena, bank.experts, sizeof(float));
    if (moe4_spec_reads_input_scales(spec))
        bank.input_scales = moe4_arena_alloc(arena, bank.experts, sizeof(float));
    if (arena->failed)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "no host memory for the weights of %d experts",
                         spec->experts);

    moe4_parallel_for(0, bank.experts, bank.experts * bank.rows * bank.weight_stride, fill_expert,
                      &(bank_job){spec, &plan, &bank});
    if (!strided)
        bank.weight_stride = bank.scale_stride = 0;
    *made = moe4_arena_copy(arena, &bank, sizeof bank);
    return *made ? MOE4_OK : MOE4_ERROR_MEMORY;
}
