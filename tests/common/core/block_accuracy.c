/* The block against the models' formulas in float64, which share no code with it. */
#include "common/numeric/bf16.h"
#include "tests/common/core/block_support.h"

#include <math.h>

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double *numbers(int64_t count) {
    return test_alloc((size_t)count * sizeof(double));
}

static double *widen(const uint16_t *values, int64_t count) {
    double *wide = numbers(count);
    for (int64_t i = 0; i < count; i++)
        wide[i] = (double)moe4_bf16_to_f32(values[i]);
    return wide;
}

static double *multiply(const moe4_bank *bank, int expert, const double *x) {
    const uint16_t *weights = bank->weights[expert];
    double *y = numbers(bank->rows);
    for (int64_t row = 0; row < bank->rows; row++) {
        y[row] = bank->biases ? (double)bank->biases[expert][row] : 0;
        for (int64_t i = 0; i < bank->columns; i++)
            y[row] += (double)moe4_bf16_to_f32(weights[row * bank->columns + i]) * x[i];
    }
    return y;
}

/* `norm` may be NULL. */
static double *normalize(const moe4_norm *norm, double *x, int64_t count) {
    double squares = 0;
    for (int64_t i = 0; norm && i < count; i++) {
        x[i] *= norm->scales && norm->scales_first ? (double)norm->scales[i] : 1;
        squares += x[i] * x[i];
    }
    for (int64_t i = 0; norm && i < count; i++) {
        x[i] /= sqrt(squares / (double)count + (double)norm->epsilon);
        x[i] *= norm->scales && !norm->scales_first ? (double)norm->scales[i] : 1;
    }
    return x;
}

static void add_expert(const moe4_layer_desc *desc, int expert, double weight, const double *x,
                       double *y) {
    double before = desc->weights_scale_input ? weight : 1;
    double *g = multiply(desc->gate, expert, x);
    double *h = multiply(desc->up, expert, x);
    for (int64_t i = 0; i < desc->up->rows; i++)
        h[i] *= before * (before * g[i]) * sigmoid(before * g[i]);
    const double *d =
        normalize(desc->expert_norm, multiply(desc->down, expert, h), desc->down->rows);
    for (int64_t i = 0; i < desc->down->rows; i++)
        y[i] += (desc->weights_scale_input ? 1 : weight) * d[i];
}

static double *logits_of(const moe4_router *router, double *x) {
    double squares = 0;
    for (int i = 0; i < WIDTH; i++)
        squares += x[i] * x[i];
    for (int i = 0; router->norm_scales && i < WIDTH; i++)
        x[i] *= (double)router->norm_scales[i] /
                sqrt((squares / WIDTH + (double)router->norm_epsilon) * WIDTH);
    return multiply(router->logits, 0, x);
}

static int count_above(const double *values, int count, double value) {
    int above = 0;
    for (int i = 0; i < count; i++)
        above += values[i] > value;
    return above;
}

static void drop_groups(const moe4_router *router, double *choice) {
    double sums[ROUTED] = {0};
    int size = ROUTED / router->groups, counted = router->groups_by_best ? 1 : 2;
    for (int e = 0; e < ROUTED; e++)
        sums[e / size] +=
            count_above(&choice[e - e % size], size, choice[e]) < counted ? choice[e] : 0;
    for (int e = 0; e < ROUTED; e++)
        if (count_above(sums, router->groups, sums[e / size]) >= router->top_groups)
            choice[e] = -(double)INFINITY;
}

static double score(const moe4_router *router, double logit) {
    if (router->scoring == MOE4_SCORING_SQRT_SOFTPLUS)
        return sqrt(log(1 + exp(logit)));
    return router->scoring == MOE4_SCORING_SIGMOID ? sigmoid(logit) : exp(logit);
}

static int times_chosen(const moe4_router *router, const double *choice, int32_t token_id, int e) {
    int times = 0;
    if (!router->token_experts)
        return count_above(choice, ROUTED, choice[e]) < router->top_k;
    for (int slot = 0; slot < router->top_k; slot++)
        times += router->token_experts[token_id * router->top_k + slot] == e;
    return times;
}

/* Each expert's weight, which is 0 unless it is chosen. */
static double *route(const moe4_router *router, double *x, int32_t token_id) {
    double *p = logits_of(router, x);
    double choice[ROUTED];
    double all = 0;
    double chosen = (double)router->sum_epsilon, cap = (double)router->logit_cap;
    for (int e = 0; e < ROUTED; e++) {
        choice[e] = cap != 0 ? cap * tanh(p[e] / cap) : p[e];
        p[e] = score(router, choice[e]);
        all += p[e];
    }
    for (int e = 0; e < ROUTED; e++) {
        if (!router->bias_on_logits)
            choice[e] = router->scoring == MOE4_SCORING_SOFTMAX ? p[e] / all : p[e];
        choice[e] += router->selection_bias ? (double)router->selection_bias[e] : 0;
    }
    if (router->groups)
        drop_groups(router, choice);
    for (int e = 0; e < ROUTED; e++) {
        p[e] *= times_chosen(router, choice, token_id, e);
        chosen += p[e];
    }
    for (int e = 0; e < ROUTED; e++) {
        if (router->normalize || router->scoring == MOE4_SCORING_TOP_SOFTMAX)
            p[e] /= chosen;
        else if (router->scoring == MOE4_SCORING_SOFTMAX)
            p[e] /= all;
        p[e] *= router->scale != 0 ? (double)router->scale : 1;
        p[e] *= router->expert_scales ? (double)router->expert_scales[e] : 1;
    }
    return p;
}

static const double *naive_block(const moe4_layer_desc *desc, const double *x,
                                 const double *weights) {
    const double *input =
        desc->latent_in ? normalize(desc->latent_in_norm, multiply(desc->latent_in, 0, x), LATENT)
                        : x;
    double *y = numbers(WIDTH);
    for (int e = 0; e < ROUTED; e++)
        add_expert(desc, e, weights[e], input, y);
    y = desc->latent_out
            ? multiply(desc->latent_out, 0, normalize(desc->latent_out_norm, y, LATENT))
            : y;
    if (desc->shared)
        add_expert(desc->shared, 0,
                   desc->shared_gate ? sigmoid(multiply(desc->shared_gate, 0, x)[0]) : 1, x, y);
    return normalize(desc->output_norm, y, WIDTH);
}

static void check_close(const char *what, const double *actual, const double *expected, int count,
                        double bound) {
    double error = 0;
    double norm = 0;
    for (int i = 0; i < count; i++) {
        error += (actual[i] - expected[i]) * (actual[i] - expected[i]);
        norm += expected[i] * expected[i];
    }
    CHECK_THAT(sqrt(error / norm) <= bound, "%s is off by %g", what, sqrt(error / norm));
}

/* y has up to twelve roundings to bf16 behind it, each of at most 2^-8 and of about 2^-9.3 in the
 * mean. The weights have one, of the norm's result, or none. */
TEST_ROWS(block, follows_the_models_formula, BLOCK_KINDS, block_kind_name) {
    const test_block *block = test_block_new((block_kind)row);
    const moe4_layer *layer = build_layer(test_cpu(), &block->desc);
    moe4_forward_args args = test_block_call(block, layer, 0, BATCH);
    test_block_tap(MOE4_OP_BLOCK, layer, &args);
    CHECK_OK(moe4_layer_block(layer, &args));
    args.top_k = block->router.top_k;
    args.ids = args.taps[MOE4_STAGE_IDS];
    args.weights = args.taps[MOE4_STAGE_WEIGHTS];
    double *reference = numbers((int64_t)BATCH * WIDTH);
    CHECK_OK(moe4_reference_block(layer, &args, reference));

    const uint16_t *router_x = block->router_x ? block->router_x : block->x;
    for (int64_t at = 0, token = 0; token < BATCH; token++, at += WIDTH) {
        const double *x = widen(block->x + at, WIDTH);
        const double *weights =
            route(&block->router, widen(router_x + at, WIDTH), block->token_ids[token]);
        double *ours = numbers(ROUTED);
        for (int64_t i = token * args.top_k; i < (token + 1) * args.top_k; i++)
            ours[args.ids[i]] += (double)args.weights[i];
        check_close("a weight", ours, weights, ROUTED, block->router_x ? 0x1p-7 : 0x1p-18);
        check_close("y", widen((uint16_t *)args.y + at, WIDTH),
                    naive_block(&block->desc, x, weights), WIDTH, 0.01);
        check_close("the reference", reference + at, naive_block(&block->desc, x, ours), WIDTH,
                    0x1p-40);
    }
}
