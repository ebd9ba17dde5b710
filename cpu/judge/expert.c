#include "cpu/judge/expert.h"

#include "cpu/reference.h"

#include <math.h>

/* Of act(g) and of its product with u. */
static const double GATING_VARIANCE = 2 * MOE4_ROUNDING;

/* `x` is scratch. */
static void project_inputs(moe4_expert_view view, moe4_projection projection,
                           const moe4_visit *visits, int64_t count, moe4_noisy x, moe4_noisy out) {
    const moe4_bank *bank = &view.layer->banks[projection];
    for (int64_t v = 0; v < count; v++) {
        moe4_noisy row = moe4_noisy_at(x, v * bank->columns);
        double weight = visits[v].input_weight;
        double rounding = weight == 1 ? 0 : 2 * MOE4_ROUNDING; /* of the weight and the product */
        for (int64_t i = 0; i < bank->columns; i++) {
            row.values[i] = weight * visits[v].x.values[i];
            row.variances[i] =
                weight * weight * visits[v].x.variances[i] + rounding * moe4_square(row.values[i]);
        }
        moe4_noisy_quantize(view, projection, visits[v].arithmetic, row);
    }
    moe4_noisy_project(view, projection, count, x, out);
}

/* h replaces u. Differences stand for derivatives, since an activation may have a kink. */
static void activate(const moe4_layer *layer, int64_t count, moe4_noisy g, moe4_noisy u) {
    for (int64_t i = 0; i < count; i++) {
        double h = moe4_reference_activation(layer, g.values[i], u.values[i]);
        double variance = GATING_VARIANCE * h * h;
        for (int side = -1; side <= 1; side += 2) {
            double moved_g = g.values[i] + side * sqrt(g.variances[i]);
            double moved_u = u.values[i] + side * sqrt(u.variances[i]);
            variance += moe4_square(moe4_reference_activation(layer, moved_g, u.values[i]) - h) / 2;
            variance += moe4_square(moe4_reference_activation(layer, g.values[i], moved_u) - h) / 2;
        }
        u.values[i] = h;
        u.variances[i] = variance;
    }
}

static moe4_route_noise noise_of(moe4_noisy h, int64_t count) {
    double energy = 0;
    double variance = 0;
    for (int64_t i = 0; i < count; i++) {
        energy += moe4_square(h.values[i]);
        variance += h.variances[i];
    }
    moe4_route_noise noise = {0};
    for (int64_t i = 0; i < count && energy > 0 && variance > 0; i++) {
        noise.gain_variance += h.variances[i] / energy * (moe4_square(h.values[i]) / energy);
        noise.concentration += moe4_square(h.variances[i] / variance);
    }
    return noise;
}

static void project_down(moe4_expert_view view, const moe4_visit *visits, int64_t count,
                         moe4_noisy h, moe4_noisy d) {
    const moe4_bank *bank = &view.layer->banks[MOE4_DOWN];
    for (int64_t v = 0; v < count; v++)
        moe4_noisy_quantize(view, MOE4_DOWN, visits[v].arithmetic,
                            moe4_noisy_at(h, v * bank->columns));
    moe4_noisy_project(view, MOE4_DOWN, count, h, d);
    for (int64_t v = 0; v < count; v++) {
        *visits[v].noise = noise_of(moe4_noisy_at(h, v * bank->columns), bank->columns);
        double weight = visits[v].output_weight;
        for (int64_t i = 0; i < bank->rows; i++) {
            visits[v].part.values[i] = weight * d.values[v * bank->rows + i];
            visits[v].part.variances[i] = weight * weight * d.variances[v * bank->rows + i];
        }
    }
}

bool moe4_visit_expert(moe4_expert_view view, const moe4_visit *visits, int64_t count) {
    moe4_layer layer = *view.layer;
    if (view.change->kind == MOE4_CHANGE_ACTIVATION)
        layer.activation = (moe4_activation)view.change->value;
    bool swaps = view.change->kind == MOE4_CHANGE_SWAP_GATE_UP;
    moe4_pool pool = {0};
    moe4_noisy x = moe4_noisy_take(&pool, count * layer.hidden);
    moe4_noisy g = moe4_noisy_take(&pool, count * layer.intermediate);
    moe4_noisy u = moe4_noisy_take(&pool, count * layer.intermediate);
    moe4_noisy d = moe4_noisy_take(&pool, count * layer.hidden);
    if (!pool.failed) {
        if (layer.has_gate)
            project_inputs(view, MOE4_GATE, visits, count, x, swaps ? u : g);
        project_inputs(view, MOE4_UP, visits, count, x, swaps ? g : u);
        activate(&layer, count * layer.intermediate, g, u);
        project_down(view, visits, count, u, d);
    }
    (void)moe4_pool_release(&pool, MOE4_OK);
    return !pool.failed;
}
