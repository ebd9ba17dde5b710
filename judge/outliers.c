#include "judge/outliers.h"

#include "common/base/parallel.h"
#include "common/core/block.h"
#include "judge/quantizer.h"

/* An outlier of h is traced through the regression if it has this share of its token's variance. */
static const double LEAST_SHARE = 0.02;

static void pass_norm(const moe4_norm *norm, double rms, double *error, int64_t columns) {
    for (int64_t i = 0; norm && i < columns; i++)
        error[i] *= (double)norm->scales[i] / rms;
}

static moe4_status allow_outlier(const moe4_subject *subject, moe4_expert_view view,
                                 const moe4_route_noise *noise, moe4_outlier outlier, moe4_fit *fit,
                                 moe4_pool *pool) {
    int64_t rows = view.layer->hidden;
    int64_t first = outlier.column / MOE4_WIDEST_BLOCK * MOE4_WIDEST_BLOCK;
    double *columns = MOE4_TAKE(pool, double, MOE4_WIDEST_BLOCK *rows);
    double *projected = MOE4_TAKE(pool, double, subject->width);
    MOE4_TRY(moe4_pool_check(pool));
    moe4_read_columns(view, first,
                      (int)moe4_min(MOE4_WIDEST_BLOCK, view.layer->intermediate - first), columns);
    double *error = columns + (outlier.column - first) * rows;
    for (int64_t i = 0; i < rows; i++)
        error[i] *= outlier.deviation;
    const moe4_layer *latent = moe4_part_of(view.layer, MOE4_PART_LATENT_OUT);
    pass_norm(moe4_norm_of(view.layer, MOE4_NORM_LATENT_OUT), noise->latent_rms, error, rows);
    if (latent)
        moe4_noisy_multiply(
            (moe4_expert_view){latent, 0, &(moe4_change){.values_only = true}, .peaks = NULL},
            MOE4_DOWN, 1, (moe4_noisy){error, NULL}, (moe4_noisy){projected, NULL});
    error = latent ? projected : error;
    pass_norm(moe4_norm_of(subject->layer, MOE4_NORM_OUTPUT), noise->output_rms, error,
              subject->width);
    moe4_fit_allow(fit, error);
    return MOE4_OK;
}

moe4_status moe4_allow_outliers(const moe4_subject *subject, const moe4_change *change,
                                const int32_t *ids, const double *variances,
                                const moe4_route_noise *noise, moe4_fit *fit,
                                double *concentration) {
    double sums[MOE4_MOST_SLOTS] = {0};
    double total = 0;
    for (int32_t slot = 0; slot < fit->slots; slot++) {
        for (int64_t i = 0; i < fit->width; i++)
            sums[slot] += variances[slot * fit->width + i];
        total += sums[slot];
    }
    *concentration =
        1 / (double)(subject->dense ? moe4_min(fit->width, subject->layer->hidden) : fit->width);
    for (int32_t slot = 0; slot < fit->slots && total > 0; slot++) {
        double share = sums[slot] / total;
        *concentration += share * share * noise[slot].concentration;
        const moe4_outlier *outliers = noise[slot].outliers;
        for (int i = 0; i < MOE4_OUTLIERS && share * outliers[i].share > LEAST_SHARE; i++) {
            moe4_expert_view view =
                moe4_view_of(subject, change, moe4_slot_expert(subject, ids, slot));
            double before = fit->gain_variances[slot];
            moe4_pool pool = {0};
            MOE4_TRY(moe4_pool_release(
                &pool, allow_outlier(subject, view, &noise[slot], outliers[i], fit, &pool)));
            /* The route's own noise has that much of it already. */
            fit->gain_variances[slot] =
                fmax(before, fit->gain_variances[slot] - outliers[i].gain_variance);
        }
    }
    return MOE4_OK;
}
