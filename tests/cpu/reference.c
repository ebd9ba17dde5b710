#include "common/numeric/bf16.h"
#include "tests/common/core/fixture.h"
#include "tests/cpu/naive.h"

#include <math.h>

typedef struct outputs {
    double *stages[MOE4_COMMON_STAGE_COUNT];
    double *y;
} outputs;

static double *poisoned(const moe4_case *c, int operand) {
    size_t bytes = cpu_elements(c, operand) * sizeof(double);
    return memset(test_alloc(bytes), 0xff, bytes);
}

static outputs run_reference(const moe4_layer *layer, const moe4_case *c) {
    moe4_forward_args args = cpu_forward_args(c);
    outputs out = {.y = poisoned(c, MOE4_LAYER_Y)};
    for (int stage = 0; stage < MOE4_COMMON_STAGE_COUNT; stage++)
        out.stages[stage] = poisoned(c, MOE4_LAYER_G + stage);
    CHECK_OK(moe4_reference_forward(layer, &args, out.stages, out.y));
    return out;
}

/* Two float64 sums of under 2^8 terms differ by less than 2^-44 of the terms' magnitudes. */
static void check_close(double actual, double expected, double magnitudes) {
    CHECK_THAT(fabs(actual - expected) <= 0x1p-44 * magnitudes, "%a, not %a", actual, expected);
}

static void check_projection(const moe4_bank *bank, int32_t expert, const double *input,
                             const double *output) {
    for (int64_t row = 0; row < bank->rows; row++) {
        double sum = bank->biases ? (double)bank->biases[expert][row] : 0;
        double magnitudes = fabs(sum);
        for (int64_t k = 0; k < bank->columns; k++) {
            double term =
                naive_weight(bank, expert, row, k) * (double)bank->global_scales[expert] * input[k];
            sum += term;
            magnitudes += fabs(term);
        }
        check_close(output[row], sum, magnitudes);
    }
}

static double textbook_activation(moe4_activation activation, double x) {
    if (activation == MOE4_ACTIVATION_SILU)
        return x * (1 + tanh(x / 2)) / 2;
    if (activation == MOE4_ACTIVATION_RELU2)
        return x * fmax(x, 0);
    if (activation == MOE4_ACTIVATION_GELU)
        return x * (1 + erf(x * M_SQRT1_2)) / 2;
    return x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * pow(x, 3)))) / 2;
}

static double textbook_h(const moe4_layer *layer, double g, double u) {
    double limit = layer->constants.limit, within = fmin(fmax(u, -limit), limit);
    if (layer->activation == MOE4_ACTIVATION_CLAMPED_SWIGLU)
        return (within + 1) * textbook_activation(MOE4_ACTIVATION_SILU, 1.702 * fmin(g, limit)) /
               1.702;
    if (layer->activation == MOE4_ACTIVATION_CLAMPED_SILU)
        return textbook_activation(MOE4_ACTIVATION_SILU, fmin(g, limit)) * within;
    if (layer->activation == MOE4_ACTIVATION_SILU_THEN_CLAMP)
        return fmin(textbook_activation(MOE4_ACTIVATION_SILU, g), limit) * within;
    if (layer->activation == MOE4_ACTIVATION_SOFT_CAPPED_SILU)
        return limit * limit * tanh(g / limit) * tanh(u / limit) * (1 + tanh(g / 2)) / 2;
    return layer->has_gate ? textbook_activation(layer->activation, g) * u
                           : textbook_activation(layer->activation, u);
}

static void check_route(const moe4_layer *layer, int32_t expert, const uint16_t *x_bits,
                        double weight, const outputs *out, int64_t route) {
    double *x = test_alloc((size_t)layer->hidden * sizeof *x);
    const double *g = out->stages[MOE4_STAGE_G] + route * layer->intermediate;
    const double *u = out->stages[MOE4_STAGE_U] + route * layer->intermediate;
    const double *h = out->stages[MOE4_STAGE_H] + route * layer->intermediate;
    for (int64_t k = 0; k < layer->hidden; k++)
        x[k] = weight * (double)moe4_bf16_to_f32(x_bits[k]);
    if (layer->has_gate)
        check_projection(&layer->banks[MOE4_GATE], expert, x, g);
    else
        CHECK(g[0] == 0 && g[layer->intermediate - 1] == 0);
    check_projection(&layer->banks[MOE4_UP], expert, x, u);
    for (int64_t i = 0; i < layer->intermediate; i++)
        check_close(h[i], textbook_h(layer, g[i], u[i]), (1 + g[i] * g[i]) * (1 + u[i] * u[i]));
    check_projection(&layer->banks[MOE4_DOWN], expert, h,
                     out->stages[MOE4_STAGE_D] + route * layer->hidden);
}

static void check_reference(const moe4_case *c) {
    const moe4_layer *layer = cpu_layer(test_cpu(), c);
    const moe4_forward_args args = cpu_forward_args(c);
    const outputs out = run_reference(layer, c);
    size_t elements = cpu_elements(c, MOE4_LAYER_Y);
    double *y = test_alloc(elements * sizeof *y);
    for (int64_t route = 0; route < args.tokens * args.top_k; route++) {
        int64_t expert = (int64_t)args.ids[route] - layer->first_expert;
        int64_t start = route / args.top_k * layer->hidden;
        const double *d = out.stages[MOE4_STAGE_D] + route * layer->hidden;
        if (expert < 0 || expert >= layer->experts) {
            CHECK(d[0] == 0 && d[layer->hidden - 1] == 0);
            continue;
        }
        double weight = args.weights[route];
        check_route(layer, (int32_t)expert, (const uint16_t *)args.x + start,
                    layer->weights_scale_input ? weight : 1, &out, route);
        for (int64_t i = 0; i < layer->hidden; i++)
            y[start + i] += (layer->weights_scale_input ? 1 : weight) * d[i];
    }
    CHECK_BYTES(out.y, y, elements * sizeof *y);
    CHECK_OK(moe4_reference_wide(layer, &args, cpu_widened(args.x, elements), y));
    CHECK_BYTES(out.y, y, elements * sizeof *y);
}

TEST_ROWS(reference, equals_the_textbook_at_every_stage, MOE4_FORMAT_COUNT, cpu_format_name) {
    const moe4_format formats[] = {(moe4_format)row, (moe4_format)row,
                                   (moe4_format)((row + 1) % MOE4_FORMAT_COUNT)};
    for (int i = 0; i < MOE4_ACTIVATION_COUNT; i++) {
        moe4_case *c = cpu_case_in((moe4_case_spec){.activation = (moe4_activation)i,
                                                    .bias = (i + row) % 2,
                                                    .strided = true,
                                                    .experts = 2,
                                                    .first_expert = i,
                                                    .hidden = row ? 96 : 144,
                                                    .intermediate = row ? 32 : 80,
                                                    .tokens = row ? 3 : 40,
                                                    .top_k = 3,
                                                    .routes = MOE4_ROUTES_SKIPPED,
                                                    .seed = (uint64_t)i},
                                   formats);
        c->desc.activation_limit = 0.5f;
        c->desc.weights_scale_input = (i + row) % 3 == 1;
        if (i == row % 4 && !moe4_activation_needs_gate(c->desc.activation))
            c->desc.gate = NULL;
        check_reference(c);
    }
}

TEST(reference, takes_a_large_call_in_batches) {
    const moe4_case *c = cpu_case((moe4_case_spec){
        .experts = 2, .hidden = 32, .intermediate = 16, .tokens = 1400, .top_k = MOE4_MAX_TOP_K});
    int32_t *ids = c->inputs[MOE4_LAYER_IDS];
    for (size_t route = 0; route < cpu_elements(c, MOE4_LAYER_IDS); route++)
        ids[route] = route % 101 ? -1 : ids[route];
    check_reference(c);
}

TEST(reference, refuses_wrong_arguments) {
    core_fixture *f = core_fixture_new();
    const moe4_layer *layer = cpu_layer(test_cpu(), &(moe4_case){.desc = f->desc});
    moe4_forward_args args = f->args;
    double y[TOKENS * HIDDEN];
    CHECK_OK(core_fixture_build(f));
    REFUSED(moe4_reference_forward(f->layer, &args, NULL, y), "needs a layer on the CPU");
    REFUSED(moe4_reference_forward(NULL, &args, NULL, y), "layer is NULL");
    REFUSED(moe4_reference_forward(layer, NULL, NULL, y), "args is NULL");
    REFUSED(moe4_reference_forward(layer, &args, NULL, NULL), "y is NULL");
    REFUSED_WITH(args.top_k, 0, moe4_reference_forward(layer, &args, NULL, y), "top_k is 0");
    REFUSED_WITH(args.x, NULL, moe4_reference_forward(layer, &args, NULL, y), "x is NULL");
    REFUSED_WITH(args.ids, NULL, moe4_reference_forward(layer, &args, NULL, y), "ids is NULL");
    REFUSED_WITH(args.weights, NULL, moe4_reference_forward(layer, &args, NULL, y), "weights is");
    REFUSED(moe4_reference_dense(layer, 1, args.x, y), "experts is 2");
    CHECK_OK(moe4_reference_forward(layer, &(moe4_forward_args){.top_k = 1}, NULL, NULL));
}
