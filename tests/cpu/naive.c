#include "tests/cpu/naive.h"

#include "common/core/bank.h"
#include "common/numeric/activation.h"
#include "common/numeric/f16.h"
#include "common/numeric/nvfp4.h"
#include "cpu/step.h"

#include <mpfr.h>

typedef enum method { W4A16, L2, L16, TC, TC2, FP8 } method;

static const struct {
    const char *variant;
    method gate_up, down;
} methods[] = {
    {"w4a16", W4A16, W4A16}, {"w4a4", TC, TC},     {"reference", L2, L2}, {"tensor_core", TC2, TC2},
    {"grouped", TC, TC},     {"fused", TC, TC},    {"direct", L16, L16},  {"direct_down", TC, L16},
    {"hybrid", L16, TC},     {"bucketed", TC, TC}, {"w8a8", FP8, FP8},    {"w4a8", FP8, FP8},
};

static method method_of(const moe4_layer *layer, moe4_projection projection) {
    for (size_t i = 0; i < MOE4_COUNT_OF(methods); i++)
        if (strcmp(methods[i].variant, layer->variant->name) == 0)
            return projection == MOE4_DOWN ? methods[i].down : methods[i].gate_up;
    FAIL("%s has no naive form", layer->variant->name);
}

static float bf(float value) {
    return moe4_bf16_to_f32(moe4_f32_to_bf16(value));
}

/* ---- Weights ---- */

typedef struct matrix_row {
    const moe4_bank *bank;
    int32_t expert;
    int64_t row;
} matrix_row;

static uint32_t field_of(const uint8_t *stream, int bits, int64_t index) {
    uint32_t field = 0;
    for (int64_t i = 0, bit = index * bits; i < bits; i++, bit++)
        field |= (uint32_t)(stream[bit / 8] >> bit % 8 & 1) << i;
    return field;
}

static uint32_t stored(matrix_row at, int64_t column) {
    return field_of(moe4_bank_weight_row(at.bank, at.expert, at.row),
                    moe4_formats[at.bank->format].weight_bits, column);
}

static float code_of(matrix_row at, int64_t column) {
    uint8_t code = (uint8_t)stored(at, column);
    return moe4_formats[at.bank->format].is_e4m3 ? moe4_e4m3_to_f32(code) : moe4_e2m1_to_f32(code);
}

static float group_value(const moe4_bank *bank, const uint8_t *row, int64_t column) {
    int64_t group = bank->group_size ? column / bank->group_size : 0;
    uint32_t bits = field_of(row, moe4_dtypes[bank->scale_dtype].bits, group);
    if (bank->scale_dtype == MOE4_F8_E8M0)
        return ldexpf(1, (int)bits - 127);
    if (bank->scale_dtype == MOE4_F16)
        return moe4_f16_to_f32((uint16_t)bits);
    return moe4_f32_from_bits(bank->scale_dtype == MOE4_BF16 ? bits << 16 : bits);
}

static float scale_of(matrix_row at, int64_t column) {
    if (!at.bank->scales)
        return 1;
    int64_t block = at.bank->group_rows ? at.row / at.bank->group_rows : at.row;
    const uint8_t *scales =
        (const uint8_t *)at.bank->scales[at.expert] + block * at.bank->scale_stride;
    if (at.bank->format == MOE4_FORMAT_NVFP4)
        return moe4_e4m3_to_f32(scales[column / 16]);
    if (at.bank->format == MOE4_FORMAT_MXFP4 || at.bank->format == MOE4_FORMAT_MXFP8)
        return ldexpf(1, scales[column / 32] - 127);
    return group_value(at.bank, scales, column);
}

static float offset_of(matrix_row at, int64_t column) {
    return group_value(at.bank, moe4_bank_offset_row(at.bank, at.expert, at.row), column);
}

double naive_weight(const moe4_bank *bank, int32_t expert, int64_t row, int64_t column) {
    matrix_row at = {bank, expert, row};
    if (bank->format == MOE4_FORMAT_BF16)
        return moe4_bf16_to_f32((uint16_t)stored(at, column));
    if (bank->offsets)
        return fma(stored(at, column), scale_of(at, column), offset_of(at, column));
    return (double)code_of(at, column) * scale_of(at, column);
}

/* bf16 terms that cancel do so exactly, so 8 bits are right for a subnormal result too. */
static float rounded_once(uint32_t q, float scale, float offset) {
    MPFR_DECL_INIT(sum, 8);
    MPFR_DECL_INIT(product, 24);
    mpfr_set_d(product, (double)q * scale, MPFR_RNDN);
    mpfr_add_d(sum, product, offset, MPFR_RNDN);
    return mpfr_get_flt(sum, MPFR_RNDN);
}

static float operand_of(matrix_row at, int64_t column) {
    if (at.bank->format == MOE4_FORMAT_NVFP4)
        return code_of(at, column) * scale_of(at, column) / 128;
    if (!at.bank->offsets)
        return moe4_bf16_to_f32(
            moe4_f32_to_bf16((float)naive_weight(at.bank, at.expert, at.row, column)));
    if (at.bank->scale_dtype == MOE4_BF16)
        return rounded_once(stored(at, column), scale_of(at, column), offset_of(at, column));
    return fmaf((float)stored(at, column), scale_of(at, column), offset_of(at, column));
}

/* ---- Sums ---- */

typedef struct input {
    uint16_t *values;
    float *codes, *scales; /* if it is quantized */
} input;

static input quantize(const uint16_t *x, int64_t width, float gx) {
    size_t bytes = (size_t)width * sizeof(float);
    input in = {test_alloc(bytes), test_alloc(bytes), test_alloc(bytes)};
    for (int64_t first = 0; first < width; first += 16) {
        float m = 0;
        bool finite = true;
        for (int64_t k = first; k < first + 16; k++) {
            m = fmaxf(m, fabsf(moe4_bf16_to_f32(x[k])));
            finite = finite && isfinite(moe4_bf16_to_f32(x[k]));
        }
        float s = finite ? moe4_e4m3_to_f32(moe4_f32_to_e4m3(m == 0 ? 1 : m / (6 * gx))) : NAN;
        in.scales[first / 16] = s;
        for (int64_t k = first; k < first + 16; k++) {
            in.codes[k] = moe4_e2m1_to_f32(moe4_f32_to_e2m1(moe4_bf16_to_f32(x[k]) / (s * gx)));
            in.values[k] = moe4_f32_to_bf16(in.codes[k] * s);
        }
    }
    return in;
}

static float segment_scale(const uint16_t *x, int64_t count, moe4_input_scaling scaling, float gx) {
    float m = 0x1p-100f;
    for (int64_t k = 0; k < count; k++) {
        if (!isfinite(moe4_bf16_to_f32(x[k])))
            return NAN;
        m = fmaxf(m, fabsf(moe4_bf16_to_f32(x[k])));
    }
    if (scaling == MOE4_SCALING_POWER_OF_TWO)
        return (float)exp2(ceil(log2((double)(m / 448))));
    return scaling == MOE4_SCALING_STATIC ? gx : m / 448;
}

static input quantize_e4m3(const uint16_t *x, int64_t width, moe4_input_scaling scaling, float gx) {
    size_t bytes = (size_t)width * sizeof(float);
    input in = {test_alloc(bytes), test_alloc(bytes), test_alloc(bytes)};
    for (int64_t first = 0; first < width; first += 128) {
        int64_t end = first + 128 < width ? first + 128 : width;
        float s = scaling == MOE4_SCALING_TOKEN
                      ? segment_scale(x, width, scaling, gx)
                      : segment_scale(x + first, end - first, scaling, gx);
        in.scales[first / 128] = s;
        for (int64_t k = first; k < end; k++) {
            in.codes[k] = moe4_e4m3_to_f32(moe4_f32_to_e4m3(moe4_bf16_to_f32(x[k]) * (1 / s)));
            in.values[k] = moe4_f32_to_bf16(in.codes[k] * s);
        }
    }
    return in;
}

static float chain(moe4_profile profile, matrix_row at, const uint16_t *x) {
    int products = moe4_profiles[profile].step16.products;
    uint32_t c = 0;
    for (int64_t column = 0; column < at.bank->columns; column += products) {
        uint16_t operands[MOE4_STEP_DEPTH];
        for (int k = 0; k < products; k++)
            operands[k] = moe4_f32_to_bf16(operand_of(at, column + k));
        c = moe4_step(&moe4_profiles[profile].step16, MOE4_BF16, operands, x + column, c);
    }
    return moe4_f32_from_bits(c);
}

/* Of the lanes `first`, `first + step` and so on. */
static float tree(const float *lanes, int first, int step) {
    return step == 32 ? lanes[first]
                      : tree(lanes, first, 2 * step) + tree(lanes, first + step, 2 * step);
}

static float lanes_of_2(matrix_row at, const uint16_t *x, float gw) {
    float s[32] = {0};
    for (int64_t c = 0; c < at.bank->columns; c++) {
        float w = code_of(at, c) * (scale_of(at, c) * gw);
        s[c / 2 % 32] = fmaf(moe4_bf16_to_f32(x[c]), w, s[c / 2 % 32]);
    }
    return tree(s, 0, 1);
}

static float lanes_of_16(matrix_row at, input x) {
    float s[32] = {0};
    for (int64_t b = 0; b < at.bank->columns / 16; b++) {
        float p = 0;
        for (int64_t c = 16 * b; c < 16 * b + 16; c++)
            p += x.codes[c] * code_of(at, c);
        s[b % 32] = fmaf(p, x.scales[b] * scale_of(at, 16 * b) / 128, s[b % 32]);
    }
    return tree(s, 0, 1);
}

/* An MXFP4 row's largest scale among its weights that are not zero, over 64. */
static double row_scale_of(matrix_row at) {
    double top = 0x1p-127;
    for (int64_t c = 0; c < at.bank->columns; c++)
        top = code_of(at, c) != 0 ? fmax(top, scale_of(at, c)) : top;
    return top / 64;
}

static float promoted(moe4_profile profile, matrix_row at, input x) {
    const moe4_step_row *step = &moe4_profiles[profile].step8;
    bool folds = at.bank->format == MOE4_FORMAT_MXFP4;
    double row_scale = folds ? row_scale_of(at) : 1;
    float sum = 0;
    for (int64_t first = 0; first < at.bank->columns; first += 128) {
        uint8_t a[128] = {0}, b[128] = {0};
        for (int64_t c = first; c < first + 128 && c < at.bank->columns; c++) {
            double w = code_of(at, c) * (folds ? scale_of(at, c) / row_scale : 1);
            a[c - first] = moe4_f32_to_e4m3((float)w);
            b[c - first] = moe4_f32_to_e4m3(x.codes[c]);
            CHECK(moe4_e4m3_to_f32(a[c - first]) == w);
        }
        uint32_t p = 0;
        for (int k = 0; k < 128; k += step->products)
            p = moe4_step(step, MOE4_F8_E4M3, a + k, b + k, p);
        float sw = folds ? 1 : scale_of(at, first);
        sum = fmaf(moe4_f32_from_bits(p), x.scales[first / 128] * sw, sum);
    }
    return sum * (float)row_scale;
}

static float output(moe4_profile profile, method how, matrix_row at, input x) {
    const moe4_bank *bank = at.bank;
    const float *bias = bank->biases ? &bank->biases[at.expert][at.row] : NULL;
    float gw = bank->global_scales[at.expert];
    if (how == L2)
        return bias ? lanes_of_2(at, x.values, gw) + *bias : lanes_of_2(at, x.values, gw);
    float alpha = how == W4A16 || how == FP8 ? gw : bank->input_scales[at.expert] * gw;
    alpha *= bank->format == MOE4_FORMAT_NVFP4 ? 128 : 1;
    float sum = how == L16   ? lanes_of_16(at, x)
                : how == FP8 ? promoted(profile, at, x)
                             : chain(profile, at, x.values);
    sum = how == TC2 ? bf(sum) : sum;
    return bias ? fmaf(sum, alpha, *bias) : sum * alpha;
}

float naive_linear(moe4_profile profile, const moe4_bank *bank, int64_t row, const uint16_t *x) {
    return output(profile, W4A16, (matrix_row){bank, 0, row}, (input){.values = (uint16_t *)x});
}

/* ---- The layer ---- */

typedef struct visit {
    moe4_profile profile;
    const moe4_layer *layer;
    const moe4_forward_args *args;
    int64_t route;
} visit;

static uint16_t *tap_row(const visit *at, int stage, int64_t width) {
    return (uint16_t *)at->args->taps[stage] + at->route * width;
}

static float static_scale(const moe4_layer *layer, moe4_projection projection, int32_t expert) {
    float scale = 0;
    for (moe4_projection p = 0; p < MOE4_PROJECTION_COUNT; p++)
        if ((p == MOE4_DOWN) == (projection == MOE4_DOWN) && layer->banks[p].input_scales)
            scale = fmaxf(scale, layer->banks[p].input_scales[expert]);
    return scale;
}

static float *project(const visit *at, moe4_projection projection, uint16_t *x) {
    const moe4_bank *bank = &at->layer->banks[projection];
    int32_t expert = at->args->ids[at->route] - at->layer->first_expert;
    method how = method_of(at->layer, projection);
    input in = {.values = x};
    if (how != W4A16 && how != L2) {
        in = how == FP8 ? quantize_e4m3(x, bank->columns, bank->input_scaling,
                                        static_scale(at->layer, projection, expert))
                        : quantize(x, bank->columns, bank->input_scales[expert]);
        memcpy(tap_row(at, MOE4_STAGE_GATE_INPUT + (int)projection, bank->columns), in.values,
               (size_t)bank->columns * sizeof *x);
    }
    uint16_t *tap =
        tap_row(at, projection == MOE4_DOWN ? MOE4_STAGE_D : (int)projection, bank->rows);
    float *out = test_alloc((size_t)bank->rows * sizeof *out);
    for (int64_t row = 0; row < bank->rows; row++) {
        float value = output(at->profile, how, (matrix_row){bank, expert, row}, in);
        tap[row] = moe4_f32_to_bf16(value);
        out[row] = how == L2 ? value : bf(value);
    }
    return out;
}

static void add_route(const visit *at, const moe4_layer_desc *desc, float *sums) {
    const moe4_layer *layer = at->layer;
    float weight = at->args->weights[at->route];
    moe4_gating gating = moe4_gating_of(
        desc->activation, (moe4_constants){desc->activation_limit, desc->activation_up_limit,
                                           desc->activation_alpha, desc->activation_offset});
    const uint16_t *token = at->args->x;
    token += at->route / at->args->top_k * layer->hidden;
    uint16_t *x = test_alloc((size_t)layer->hidden * sizeof *x);
    for (int64_t k = 0; k < layer->hidden; k++)
        x[k] = desc->weights_scale_input ? moe4_f32_to_bf16(weight * moe4_bf16_to_f32(token[k]))
                                         : token[k];
    const float *g = desc->gate ? project(at, MOE4_GATE, x) : NULL;
    const float *u = project(at, MOE4_UP, x);
    uint16_t *h = tap_row(at, MOE4_STAGE_H, layer->intermediate);
    for (int64_t i = 0; i < layer->intermediate; i++)
        h[i] = moe4_f32_to_bf16(g ? moe4_gated(&gating, g[i], u[i])
                                  : moe4_activate(desc->activation, u[i]));
    const float *d = project(at, MOE4_DOWN, h);
    for (int64_t i = 0; i < layer->hidden; i++)
        sums[i] = fmaf(desc->weights_scale_input ? 1 : weight, d[i], sums[i]);
}

static moe4_forward_args naive_forward(moe4_profile profile, const moe4_case *c) {
    moe4_forward_args args = cpu_forward_args(c);
    visit at = {profile, cpu_layer(test_cpu(), c), &args, 0};
    float *sums = test_alloc(cpu_elements(c, MOE4_LAYER_Y) * sizeof *sums);
    for (int stage = 0; stage < MOE4_STAGE_COUNT; stage++)
        if (args.taps[stage])
            memset(args.taps[stage], 0, cpu_elements(c, MOE4_LAYER_G + stage) * sizeof(uint16_t));
    for (; at.route < args.tokens * args.top_k; at.route++) {
        int64_t expert = (int64_t)args.ids[at.route] - at.layer->first_expert;
        if (expert >= 0 && expert < at.layer->experts)
            add_route(&at, &c->desc, sums + at.route / args.top_k * at.layer->hidden);
    }
    for (size_t i = 0; i < cpu_elements(c, MOE4_LAYER_Y); i++)
        ((uint16_t *)args.y)[i] = moe4_f32_to_bf16(sums[i]);
    return args;
}

void check_against_naive(moe4_device *cpu, const moe4_case *c) {
    moe4_forward_args expected = naive_forward(cpu->profile, c);
    moe4_forward_args tapped = cpu_forward(cpu, c);
    cpu_check_outputs(c, &tapped, &expected);

    moe4_forward_args untapped = cpu_forward_args(c);
    memset(untapped.taps, 0, sizeof untapped.taps);
    CHECK_OK(moe4_layer_forward(cpu_layer(cpu, c), &untapped));
    cpu_check_outputs(c, &untapped, &expected);
}
