/* The three banks of a seeded layer. */
#include "common/numeric/bits.h"
#include "golden/generators.h"

#include <stdlib.h>
#include <string.h>

#define F32 MOE4_LAYOUT_F32

enum { GAP_BYTE = 0xff /* a NaN, as a scale and as a bf16 */ };

typedef struct bank_storage {
    moe4_bank bank;
    uint8_t *weights;
    uint8_t *scales;
    float *biases;
    float *global_scales;
    const void **weight_entries;
    const void **scale_entries;
    const float **bias_entries;
} bank_storage;

struct moe4_case_banks {
    bank_storage projections[MOE4_PROJECTION_COUNT];
};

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

static void fill_row(const moe4_weight_row *at, moe4_format format, uint8_t *weights,
                     uint8_t *scales) {
    switch (format) { /* no default, so that a new format without a generator does not compile */
    case MOE4_FORMAT_NVFP4:
        moe4_generate_nvfp4_row(at, weights, scales);
        break;
    default:
        moe4_generate_bf16_row(at, weights);
        break;
    }
}

static void fill_expert(const moe4_case_spec *spec, moe4_projection projection, int32_t expert,
                        bank_storage *storage) {
    static const char *const purposes[MOE4_PROJECTION_COUNT] = {"gate", "up", "down"};
    const moe4_bank *bank = &storage->bank;
    uint64_t id = (uint64_t)spec->first_expert + (uint64_t)expert;
    moe4_weight_row at = {.spec = spec,
                          .projection = projection,
                          .key = moe4_random_at(moe4_purpose_key(spec, purposes[projection]), id),
                          .part = (uint32_t)(moe4_purpose_key(spec, "part") + id),
                          .rows = bank->rows,
                          .columns = bank->columns};
    moe4_stream stream = moe4_stream_at(at.key, MOE4_MAX_WIDTH); /* past every row's */
    int64_t first_row = expert * bank->rows;
    uint8_t *weights = storage->weights + spec->strided + first_row * bank->weight_stride;
    uint8_t *scales = storage->scales + spec->strided + first_row * bank->scale_stride;
    float *biases = storage->biases + first_row;

    storage->weight_entries[expert] = weights;
    storage->scale_entries[expert] = scales;
    storage->bias_entries[expert] = biases;
    storage->global_scales[expert] = moe4_f32_from_bits(global_scale(&at, bank->format, &stream));
    for (; at.row < at.rows; at.row++) {
        fill_row(&at, bank->format, weights + at.row * bank->weight_stride,
                 scales + at.row * bank->scale_stride);
        if (spec->bias)
            biases[at.row] = moe4_f32_from_bits(bias(&at, &stream));
    }
}

static uint8_t *allocate_rows(const moe4_case_spec *spec, size_t rows, int64_t stride) {
    size_t bytes = rows * (size_t)stride + spec->strided;
    uint8_t *memory = malloc(bytes ? bytes : 1);
    if (memory && spec->strided)
        memset(memory, GAP_BYTE, bytes);
    return memory;
}

static bool allocate_bank(const moe4_case_spec *spec, bank_storage *storage) {
    moe4_bank *bank = &storage->bank;
    const moe4_format_row *format = &moe4_formats[bank->format];
    size_t experts = (size_t)bank->experts, rows = experts * (size_t)bank->rows;

    bank->weight_stride = bank->columns * format->weight_bits / 8 + (spec->strided ? 5 : 0);
    if (format->scale_columns)
        bank->scale_stride = bank->columns / format->scale_columns + (spec->strided ? 3 : 0);
    storage->weights = allocate_rows(spec, rows, bank->weight_stride);
    storage->scales = allocate_rows(spec, rows, bank->scale_stride);
    storage->biases = malloc(rows * sizeof(float));
    storage->global_scales = malloc(experts * sizeof(float));
    storage->weight_entries = malloc(experts * sizeof(void *));
    storage->scale_entries = malloc(experts * sizeof(void *));
    storage->bias_entries = malloc(experts * sizeof(float *));

    bank->weights = storage->weight_entries;
    bank->scales = format->scale_columns ? storage->scale_entries : NULL;
    bank->global_scales = storage->global_scales;
    bank->biases = spec->bias ? storage->bias_entries : NULL;
    return storage->weights && storage->scales && storage->biases && storage->global_scales &&
           storage->weight_entries && storage->scale_entries && storage->bias_entries;
}

static moe4_status generate_bank(const moe4_case_spec *spec, moe4_projection projection,
                                 bank_storage *storage) {
    bool is_down = projection == MOE4_DOWN;
    moe4_bank *bank = &storage->bank;
    *bank = (moe4_bank){.size = sizeof *bank,
                        .format = is_down ? spec->down_format : spec->gate_up_format,
                        .experts = spec->experts,
                        .rows = is_down ? spec->hidden : spec->intermediate,
                        .columns = is_down ? spec->intermediate : spec->hidden};
    if (!allocate_bank(spec, storage))
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "no host memory for the weights of %d experts",
                         spec->experts);

#pragma omp parallel for if (bank->experts * bank->rows * bank->weight_stride > MOE4_PARALLEL_BYTES)
    for (int32_t expert = 0; expert < spec->experts; expert++)
        fill_expert(spec, projection, expert, storage);

    if (!spec->strided)
        bank->weight_stride = bank->scale_stride = 0;
    return MOE4_OK;
}

moe4_status moe4_generate_layer(const moe4_case_spec *spec, moe4_case *c) {
    c->banks = calloc(1, sizeof *c->banks);
    if (!c->banks)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "no host memory for a case's banks");
    bank_storage *projections = c->banks->projections;
    for (moe4_projection p = 0; p < MOE4_PROJECTION_COUNT; p++)
        MOE4_TRY(generate_bank(spec, p, &projections[p]));
    c->desc = (moe4_layer_desc){.size = sizeof c->desc,
                                .gate = &projections[MOE4_GATE].bank,
                                .up = &projections[MOE4_UP].bank,
                                .down = &projections[MOE4_DOWN].bank,
                                .variant = spec->variant ? spec->variant->name : NULL,
                                .activation = spec->activation,
                                .first_expert = spec->first_expert};
    return MOE4_OK;
}

void moe4_case_banks_free(moe4_case_banks *banks) {
    for (int p = 0; banks && p < MOE4_PROJECTION_COUNT; p++) {
        bank_storage *storage = &banks->projections[p];
        free(storage->weights);
        free(storage->scales);
        free(storage->biases);
        free(storage->global_scales);
        free(storage->weight_entries);
        free(storage->scale_entries);
        free(storage->bias_entries);
    }
    free(banks);
}
