#include "judge/expert.h"

#include "common/base/parallel.h"
#include "common/core/block.h"
#include "cpu/reference.h"
#include "judge/eight_bits.h"
#include "judge/norms.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Of act(g) and of its product with u, and with the steps of two soft caps too. */
static const double GATING_VARIANCE = 2 * MOE4_ROUNDING, CAPPED_VARIANCE = 4 * MOE4_ROUNDING;

/* What the near ties of h that y cannot tell apart may leave, as a share of h's norm. */
static const double UNSETTLED = 0.02;

/* How far from the exact h an attempt at settling may start, in deviations. */
static const double WIDEST_START = 2;

/* `x` is scratch. */
static void project_inputs(moe4_projection projection, moe4_visit *visits, int64_t count,
                           moe4_noisy x, moe4_noisy out) {
    moe4_expert_view view = visits->view;
    int64_t columns = view.layer->hidden;
    for (moe4_visit *visit = visits; visit < visits + count; visit++) {
        const moe4_arithmetic *arithmetic = visit->arithmetic;
        moe4_noisy row = moe4_noisy_at(x, (visit - visits) * columns);
        double weight = visit->input_weight;
        double rounding = weight == 1 ? 0 : 2 * MOE4_ROUNDING; /* of the weight and the product */
        for (int64_t i = 0; i < columns; i++) {
            double value = weight * visit->x.values[i];
            row.values[i] = visit->rounds_x ? moe4_nearest_bf16(value) : value;
            row.variances[i] = weight * weight * visit->x.variances[i] + rounding * value * value;
        }
        moe4_peak peak = visit->noise->peaks.of[MOE4_PEAK_X] = moe4_peak_of(row, columns);
        if (arithmetic->rule == MOE4_RULE_ANY)
            moe4_add_quantizer_noise(row, columns);
        if (moe4_bits_of(arithmetic) == 8)
            visit->noise->gain_variance =
                moe4_square(MOE4_INPUT_GAIN) *
                moe4_quantize_x(view, MOE4_UP, arithmetic,
                                visit->has_loose_x ? MOE4_SIDE_LOOSE : visit->side, row);
        if (!moe4_is_emulated(arithmetic))
            continue;
        moe4_quantizer quantizer = moe4_quantizer_of(view, projection, arithmetic, peak);
        visit->ties = moe4_quantize_exact(&quantizer, row, columns, visit->flips);
    }
    moe4_noisy_project(view, projection, count, x, out);
}

/* h replaces u. Differences stand for derivatives, since an activation may have a kink. */
static void activate(const moe4_layer *layer, const moe4_visit *visit, moe4_noisy g, moe4_noisy u) {
    bool is_capped = layer->activation == MOE4_ACTIVATION_SOFT_CAPPED_SILU;
    for (int64_t i = 0; i < layer->intermediate; i++) {
        double h = moe4_reference_activation(layer, g.values[i], u.values[i]);
        double variance = (is_capped ? CAPPED_VARIANCE : GATING_VARIANCE) * h * h;
        for (int side = -1; side <= 1 && !visit->view.change->values_only; side += 2) {
            double moved_g = g.values[i] + side * sqrt(g.variances[i]);
            double moved_u = u.values[i] + side * sqrt(u.variances[i]);
            variance += moe4_square(moe4_reference_activation(layer, moved_g, u.values[i]) - h) / 2;
            variance += moe4_square(moe4_reference_activation(layer, g.values[i], moved_u) - h) / 2;
        }
        u.values[i] = h;
        u.variances[i] = variance;
    }
}

static void weigh_h(const moe4_visit *visit, moe4_noisy h, int64_t columns) {
    double weight = visit->route_weight;
    moe4_peak peak = visit->noise->peaks.of[MOE4_PEAK_H] = moe4_peak_of(h, columns);
    visit->noise->peaks.of[MOE4_PEAK_WEIGHTED_H] = (moe4_peak){
        fabs(weight) * peak.magnitude,
        weight * weight * (peak.variance + visit->weight_variance * moe4_square(peak.magnitude))};
    for (int64_t i = 0; visit->arithmetic->weighs_h && i < columns; i++) {
        h.values[i] *= weight;
        h.variances[i] =
            weight * weight * h.variances[i] + visit->weight_variance * moe4_square(h.values[i]);
    }
}

static void emulate_h(moe4_visit *visit, moe4_noisy h, int64_t columns) {
    const moe4_quantizer *quantizer = &visit->of_h;
    visit->of_h =
        moe4_quantizer_of(visit->view, MOE4_DOWN, visit->arithmetic, moe4_peak_of(h, columns));
    moe4_kept_h kept = visit->kept ? moe4_kept_h_at(visit->kept, columns) : (moe4_kept_h){0};
    double spread = fmin(WIDEST_START, sqrt(visit->attempt & ~1) / 2);
    uint64_t state = (uint64_t)visit->attempt << 32 | (uint64_t)visit->view.expert;
    for (int64_t i = 0; visit->kept && i < columns; i++) {
        kept.exact.values[i] = h.values[i];
        kept.exact.variances[i] =
            h.variances[i] + quantizer->scale_variance * moe4_square(h.values[i]);
        h.values[i] += spread * moe4_uniform(&state) * sqrt(kept.exact.variances[i]);
    }
    double units[MOE4_MOST_UNITS] = {0};
    for (int64_t i = 0; i < columns; i++) {
        if (i % quantizer->block == 0)
            moe4_block_units(quantizer, moe4_noisy_at(h, i),
                             (int)moe4_min(quantizer->block, columns - i), 0, units);
        h.values[i] = moe4_quantized(h.values[i], units[0]);
        if (visit->kept) {
            kept.quantized[i] = h.values[i];
            kept.units[i] = units[0];
        }
    }
    double variance = moe4_square(UNSETTLED) * moe4_energy(h.values, columns) / (double)columns;
    for (int64_t i = 0; i < columns; i++)
        h.variances[i] = variance;
}

static void find_noise(const moe4_visit *visit, moe4_noisy h, int64_t count) {
    moe4_route_noise *noise = visit->noise;
    double energy = moe4_energy(h.values, count);
    double variance = 0;
    for (int64_t i = 0; i < count; i++)
        variance += h.variances[i];
    noise->gain_variance += visit->of_h.scale_variance;
    for (int64_t i = 0; i < count && energy > 0 && variance > 0; i++) {
        moe4_outlier next = {i, fabs(visit->column_weight) * sqrt(h.variances[i]),
                             h.variances[i] / variance,
                             h.variances[i] / energy * (moe4_square(h.values[i]) / energy)};
        noise->gain_variance += next.gain_variance;
        noise->concentration += moe4_square(next.share);
        for (moe4_outlier *o = noise->outliers; o < noise->outliers + MOE4_OUTLIERS; o++)
            if (next.share > o->share) {
                moe4_outlier displaced = *o;
                *o = next;
                next = displaced;
            }
    }
}

static void project_down(moe4_visit *visits, int64_t count, moe4_noisy h, moe4_noisy d) {
    const moe4_bank *bank = &visits->view.layer->banks[MOE4_DOWN];
    const moe4_norm *norm = moe4_norm_of(visits->view.layer, MOE4_NORM_EXPERT);
    for (int64_t v = 0; v < count; v++) {
        moe4_noisy row = moe4_noisy_at(h, v * bank->columns);
        weigh_h(&visits[v], row, bank->columns);
        if (visits[v].arithmetic->rule == MOE4_RULE_ANY)
            moe4_add_quantizer_noise(row, bank->columns);
        if (moe4_bits_of(visits[v].arithmetic) == 8)
            moe4_quantize_h(visits->view, visits[v].arithmetic, visits[v].emulates_h, row);
        if (moe4_is_emulated(visits[v].arithmetic))
            emulate_h(&visits[v], row, bank->columns);
    }
    moe4_noisy_project(visits->view, MOE4_DOWN, count, h, d);
    for (int64_t v = 0; v < count; v++) {
        moe4_noisy row = moe4_noisy_at(d, v * bank->rows);
        for (int64_t i = 0; visits[v].arithmetic->weighs_h && i < bank->rows;
             i++) /* and the bias */
            row.values[i] +=
                (visits[v].route_weight - 1) * moe4_bias_at(visits->view, MOE4_DOWN, i);
        double rms = norm ? moe4_norm_rms(norm, row.values, bank->rows) : 1;
        visits[v].column_weight = visits[v].output_weight / rms;
        if (norm)
            moe4_noisy_norm(norm, rms, row, row, bank->rows);
        if (!visits->view.change->values_only)
            find_noise(&visits[v], moe4_noisy_at(h, v * bank->columns), bank->columns);
        double weight = visits[v].output_weight;
        for (int64_t i = 0; i < bank->rows; i++) {
            visits[v].part.values[i] = weight * d.values[v * bank->rows + i];
            visits[v].part.variances[i] = weight * weight * d.variances[v * bank->rows + i];
        }
    }
}

/* With the activation that the change gives it. */
static moe4_layer changed_layer(moe4_expert_view view) {
    moe4_layer layer = *view.layer;
    if (view.change->kind == MOE4_CHANGE_ACTIVATION)
        layer.activation = (moe4_activation)view.change->value;
    layer.constants = moe4_constants_of(layer.activation, layer.constants);
    if (moe4_change_in(view, MOE4_GATE) == MOE4_CHANGE_DROP_CLAMP)
        layer.constants.limit = INFINITY;
    if (moe4_change_in(view, MOE4_UP) == MOE4_CHANGE_DROP_CLAMP)
        layer.constants.up_limit = INFINITY;
    return layer;
}

/* Takes the halves of one fused row for alternating runs of g and u, or with a negative `run` the
 * reverse. `scratch` has room for both. */
static void interleave(int run, int64_t columns, double *g, double *u, double *scratch) {
    int64_t length = abs(run);
    memcpy(scratch, g, (size_t)columns * sizeof *g);
    memcpy(scratch + columns, u, (size_t)columns * sizeof *u);
    for (int64_t fused = 0; fused < 2 * columns; fused++) {
        int64_t apart = fused / length % 2 * columns + fused / length / 2 * length + fused % length;
        int64_t to = run > 0 ? apart : fused;
        *(to < columns ? g + to : u + to - columns) = scratch[run > 0 ? fused : apart];
    }
}

bool moe4_visit_expert(moe4_visit *visits, int64_t count) {
    const moe4_change *change = visits->view.change;
    moe4_layer layer = changed_layer(visits->view);
    bool swaps = change->kind == MOE4_CHANGE_SWAP_GATE_UP;
    moe4_pool pool = {0};
    moe4_noisy x = moe4_noisy_take(&pool, count * layer.hidden);
    moe4_noisy g = moe4_noisy_take(&pool, count * layer.intermediate);
    moe4_noisy u = moe4_noisy_take(&pool, count * layer.intermediate);
    moe4_noisy d = moe4_noisy_take(&pool, count * layer.hidden);
    double *fused = change->kind == MOE4_CHANGE_INTERLEAVE
                        ? MOE4_TAKE(&pool, double, 2 * layer.intermediate)
                        : NULL;
    if (!pool.failed) {
        if (layer.has_gate)
            project_inputs(MOE4_GATE, visits, count, x, swaps ? u : g);
        project_inputs(MOE4_UP, visits, count, x, swaps ? g : u);
        for (int64_t v = 0; v < count; v++) {
            moe4_noisy own_g = moe4_noisy_at(g, v * layer.intermediate);
            moe4_noisy own_u = moe4_noisy_at(u, v * layer.intermediate);
            if (fused) {
                interleave(change->value, layer.intermediate, own_g.values, own_u.values, fused);
                interleave(change->value, layer.intermediate, own_g.variances, own_u.variances,
                           fused);
            }
            activate(&layer, &visits[v], own_g, own_u);
        }
        project_down(visits, count, u, d);
    }
    (void)moe4_pool_release(&pool, MOE4_OK);
    return !pool.failed;
}
