#include "judge/model.h"

#include "common/base/parallel.h"
#include "common/core/block.h"
#include "cpu/device.h"
#include "judge/eight_bits.h"
#include "judge/norms.h"
#include "judge/ties.h"

#include <float.h>
#include <string.h>

/* The values of a batch's parts. */
enum { BATCH_VALUES = 1 << 22 };

/* A channel has no say in the first attempt at the ties if its squared residual is this many times
 * both its variance and its token's mean. Later ones hear it, since a tie may lie in one channel.
 */
static const double WILD = 12;

/* A token's misfit is at least this share of its worst channel's, so that one which would fail by
 * that channel alone gets more attempts. */
static const double WORST_SHARE = 1.0 / 64;

static const moe4_change NO_CHANGE;
static const moe4_arithmetic WIDE;

typedef struct forecast {
    const moe4_subject *subject;
    const moe4_change *change;
    const moe4_query *queries;
    int64_t count;
    int32_t slots;
    moe4_pool *pool;
    moe4_prediction *out;
    moe4_noisy x; /* [Q, W] */
    /* At the routed experts' own width, which is W unless there are latent projections. */
    moe4_noisy routed_x, routed_parts, routed_y;
    /* The routed parts after latent_out_norm, and all the parts before output_norm. Without that
     * norm, each is the same memory as on its other side. */
    moe4_noisy normed_parts, parts;
    moe4_visit *visits; /* by expert, and last those of the shared one */
    int64_t *starts;    /* [E + 2], of each expert's visits */
    bool *failed;       /* [E + 1] */
} forecast;

int64_t moe4_query_batch(const moe4_subject *subject) {
    return 1 + BATCH_VALUES / (subject->top_k + 1) /
                   (subject->width + subject->layer->intermediate / 4);
}

int32_t moe4_slot_expert(const moe4_subject *subject, const int32_t *ids, int32_t slot) {
    const moe4_layer *layer = subject->layer;
    if (slot == subject->top_k)
        return layer->experts;
    int64_t expert = (int64_t)ids[slot] - layer->first_expert;
    return expert >= 0 && expert < layer->experts ? (int32_t)expert : -1;
}

static double factor_of(const forecast *job, int64_t query, int32_t slot) {
    const double *factors = job->change->factors;
    return factors ? factors[job->queries[query].token * job->slots + slot] : 1;
}

static void load_x(const forecast *job) {
    int64_t width = job->subject->width;
    for (int64_t i = 0; i < job->count * width; i++) {
        int64_t at = job->queries[i / width].token * width + i % width;
        job->x.values[i] = job->subject->x[at];
        job->x.variances[i] = moe4_input_variance(job->x.values[i]);
    }
}

static moe4_expert_view view_of_part(const moe4_subject *subject, moe4_block_part part) {
    return (moe4_expert_view){moe4_part_of(subject->layer, part), 0, &NO_CHANGE,
                              .peaks = subject->peaks + subject->layer->experts};
}

moe4_expert_view moe4_view_of(const moe4_subject *subject, const moe4_change *change,
                              int32_t expert) {
    return expert == subject->layer->experts
               ? view_of_part(subject, MOE4_PART_SHARED)
               : (moe4_expert_view){subject->layer, expert, change, .peaks = subject->peaks};
}

/* ---- The latent projections ---- */

static bool quantizes(const forecast *job, moe4_block_part part) {
    return job->subject->dense && moe4_has_eight_bits(moe4_part_of(job->subject->layer, part));
}

/* Under the wide bound of any quantizer, a projection with such scales may have four bits too. */
static bool may_have_four_bits(const forecast *job, int64_t query, moe4_expert_view linear) {
    return linear.layer && job->queries[query].arithmetic->rule == MOE4_RULE_ANY &&
           moe4_is_fp4(&linear.layer->banks[MOE4_DOWN]) &&
           linear.layer->banks[MOE4_DOWN].input_scales;
}

/* Each rounding on the way moves the codes of the experts' input. */
static void norm_latent_x(const moe4_norm *norm, moe4_input_rounding rounds, moe4_noisy row,
                          int64_t hidden) {
    for (int64_t i = 0; rounds && i < hidden; i++)
        row.values[i] = moe4_nearest_bf16(row.values[i]);
    bool rounds_steps = rounds == MOE4_ROUNDS_NORM_STEPS;
    for (int64_t i = 0; rounds_steps && norm->scales_first && i < hidden; i++) {
        double scale = (double)norm->scales[i];
        row.values[i] = scale == 0 ? 0 : moe4_nearest_bf16(row.values[i] * scale) / scale;
    }
    double rms = moe4_norm_rms(norm, row.values, hidden);
    for (int64_t i = 0; rounds_steps && !norm->scales_first && i < hidden; i++)
        row.values[i] = moe4_nearest_bf16(row.values[i] / rms) * rms;
    moe4_noisy_norm(norm, rms, row, row, hidden);
}

/* Four bits leave no room for an open tie before them, so their attempts take each side in turn. */
static int side_of(const moe4_query *query) {
    static const moe4_side sides[] = {MOE4_SIDE_DIVIDED, MOE4_SIDE_SMALLER, MOE4_SIDE_LARGER};
    return moe4_is_emulated(query->arithmetic) ? sides[query->attempt % 3] : query->side;
}

/* It uses x up. */
static void project_to_latent(const forecast *job) {
    const moe4_subject *subject = job->subject;
    moe4_expert_view linear = view_of_part(subject, MOE4_PART_LATENT_IN);
    const moe4_norm *norm = moe4_norm_of(subject->layer, MOE4_NORM_LATENT_IN);
    int64_t hidden = subject->layer->hidden;
    for (int64_t query = 0; query < job->count; query++) {
        const moe4_query *asked = &job->queries[query];
        moe4_noisy row = moe4_noisy_at(job->x, query * subject->width);
        if (quantizes(job, MOE4_PART_LATENT_IN))
            moe4_quantize_x(linear, MOE4_DOWN, subject->dense, side_of(asked), row);
        if (may_have_four_bits(job, query, linear))
            moe4_add_quantizer_noise(row, subject->width);
    }
    moe4_noisy_project(linear, MOE4_DOWN, job->count, job->x, job->routed_x);
    for (int64_t query = 0; norm && query < job->count; query++)
        norm_latent_x(norm, job->queries[query].arithmetic->rounds,
                      moe4_noisy_at(job->routed_x, query * hidden), hidden);
}

/* Quantizes the input of latent_out. That noise lies in as few directions as the routes do, so more
 * of it looks like their factors than the channels of y would suggest. */
static void quantize_latent_y(const forecast *job, int64_t query) {
    moe4_expert_view linear = view_of_part(job->subject, MOE4_PART_LATENT_OUT);
    int64_t hidden = job->subject->layer->hidden;
    moe4_noisy row = moe4_noisy_at(job->routed_y, query * hidden);
    if (quantizes(job, MOE4_PART_LATENT_OUT))
        moe4_quantize_h(linear, job->subject->dense, job->change->emulates_h, row);
    else if (may_have_four_bits(job, query, linear))
        moe4_add_quantizer_noise(row, hidden);
    else
        return;
    for (int64_t route = query * job->slots; route < (query + 1) * job->slots - 1; route++) {
        const double *part = job->normed_parts.values + route * hidden;
        double energy = moe4_energy(part, hidden);
        for (int64_t i = 0; i < hidden && energy > 0; i++)
            job->out->noise[route].norm_variance +=
                row.variances[i] * moe4_square(part[i] / energy);
    }
}

/* ---- The experts ---- */

static moe4_visit routed_visit(const forecast *job, int64_t query, int32_t slot, int32_t expert) {
    const moe4_subject *subject = job->subject;
    const moe4_layer *layer = subject->layer;
    const moe4_query *asked = &job->queries[query];
    bool on_input = moe4_weighs_input(layer, job->change);
    double weight = (double)asked->weights[slot];
    if (asked->arithmetic->rounds == MOE4_ROUNDS_ROUTER && weight < 1)
        weight = moe4_nearest_bf16(moe4_sigmoid_f64(moe4_nearest_bf16(log(weight / (1 - weight)))));
    int64_t route = query * job->slots + slot;
    int64_t given = asked->token * subject->top_k + slot;
    moe4_route_noise *noise = &job->out->noise[route];
    noise->weight_variance = subject->weight_variances[given];
    noise->weight_factor = subject->weight_factors ? subject->weight_factors[given] : 1;
    return (moe4_visit){.view = moe4_view_of(subject, job->change, expert),
                        .arithmetic = asked->arithmetic,
                        .rounds_x = moe4_rounds_x(asked->arithmetic),
                        .has_loose_x = quantizes(job, MOE4_PART_LATENT_IN),
                        .query = query,
                        .attempt = asked->attempt,
                        .side = asked->side,
                        .x = moe4_noisy_at(job->routed_x, query * layer->hidden),
                        .input_weight = on_input ? weight : 1,
                        .route_weight = on_input ? 1 : weight,
                        .output_weight = (on_input || asked->arithmetic->weighs_h ? 1 : weight) *
                                         factor_of(job, query, slot),
                        .weight_variance =
                            !on_input && !subject->args->weights ? noise->weight_variance : 0,
                        .part = moe4_noisy_at(job->routed_parts, route * layer->hidden),
                        .noise = noise};
}

/* `logits` are those of the shared gate, if there is one. */
static moe4_visit shared_visit(const forecast *job, int64_t query, moe4_noisy logits) {
    const moe4_subject *subject = job->subject;
    const moe4_query *asked = &job->queries[query];
    const moe4_arithmetic *arithmetic = asked->arithmetic->shared;
    if (!arithmetic && quantizes(job, MOE4_PART_SHARED))
        arithmetic = subject->dense;
    int64_t route = (query + 1) * job->slots - 1;
    double own = moe4_part_of(subject->layer, MOE4_PART_SHARED_GATE)
                     ? moe4_sigmoid_f64(logits.values[query])
                     : 1;
    double weight = subject->shared_weights ? (double)subject->shared_weights[asked->token] : own;
    moe4_route_noise *noise = &job->out->noise[route];
    noise->weight_variance = logits.variances[query];
    noise->weight_factor = subject->weight_factors && own > 0 ? weight / own : 1;
    return (moe4_visit){.view = view_of_part(subject, MOE4_PART_SHARED),
                        .arithmetic = arithmetic ? arithmetic : &WIDE,
                        .rounds_x = arithmetic && asked->arithmetic->rounds,
                        .query = query,
                        .attempt = asked->attempt,
                        .side = asked->side,
                        .x = moe4_noisy_at(job->x, query * subject->width),
                        .input_weight = 1,
                        .route_weight = 1,
                        .output_weight = weight * factor_of(job, query, job->slots - 1),
                        .part = moe4_noisy_at(job->parts, route * subject->width),
                        .noise = noise};
}

static bool is_free(const forecast *job, const moe4_visit *visit) {
    int64_t slot = (visit->noise - job->out->noise) % job->slots;
    const bool *routes = job->change->free_routes;
    return routes && routes[job->queries[visit->query].token * job->slots + slot];
}

static moe4_status list_visits(const forecast *job) {
    const moe4_subject *subject = job->subject;
    int32_t experts = subject->layer->experts;
    int64_t count = 0;
    for (int32_t expert = 0; expert < experts; expert++) {
        for (int64_t query = 0; query < job->count; query++)
            for (int32_t slot = 0; slot < subject->top_k; slot++)
                if (moe4_slot_expert(subject, job->queries[query].ids, slot) == expert)
                    job->visits[count++] = routed_visit(job, query, slot, expert);
        job->starts[expert + 1] = count;
    }
    moe4_expert_view gate = view_of_part(subject, MOE4_PART_SHARED_GATE);
    moe4_noisy logits = moe4_noisy_take(job->pool, job->count);
    MOE4_TRY(moe4_pool_check(job->pool));
    if (gate.layer) {
        moe4_noisy_project(gate, MOE4_DOWN, job->count, job->x, logits);
        load_x(job);
    }
    bool has_shared =
        moe4_part_of(subject->layer, MOE4_PART_SHARED) &&
        !subject->args->without_shared != (job->change->kind == MOE4_CHANGE_TOGGLE_SHARED);
    for (int64_t query = 0; has_shared && query < job->count; query++)
        job->visits[count++] = shared_visit(job, query, logits);
    job->starts[experts + 1] = count;
    for (moe4_visit *visit = job->visits; visit < job->visits + count; visit++) {
        visit->is_free = is_free(job, visit);
        visit->emulates_h = job->change->emulates_h;
        visit->view.requantizes = visit->arithmetic->requantizes;
        if (moe4_is_emulated(visit->arithmetic) && !job->change->values_only)
            visit->kept =
                MOE4_TAKE(job->pool, double, MOE4_KEPT_ARRAYS * visit->view.layer->intermediate);
    }
    return moe4_pool_check(job->pool);
}

/* The shared expert, which takes longest, comes first. */
static void expert_task(const void *context, int64_t task) {
    const forecast *job = context;
    int64_t expert = job->subject->layer->experts - task;
    moe4_visit *end = job->visits + job->starts[expert + 1];
    for (moe4_visit *first = job->visits + job->starts[expert], *next = first; first < end;
         first = next) {
        while (next < end && next->view.requantizes == first->view.requantizes)
            next++;
        job->failed[task] |= !moe4_visit_expert(first, next - first);
    }
}

static moe4_status run_experts(const forecast *job) {
    const moe4_layer *layer = job->subject->layer;
    MOE4_TRY(list_visits(job));
    moe4_parallel_for(moe4_as_cpu(layer->device)->threads, layer->experts + 1,
                      job->starts[layer->experts + 1] * layer->hidden * layer->intermediate *
                          MOE4_SCALAR_COST,
                      expert_task, job);
    for (int32_t task = 0; task <= layer->experts; task++)
        job->pool->failed |= job->failed[task];
    return moe4_pool_check(job->pool);
}

/* ---- The combine ---- */

/* Adds the parts to `y`. Each may be rounded, and so may each partial sum, in any order: none of
 * those passes the sum of the terms of one sign, and half of its square is allowed for each. */
static void combine(const forecast *job, int64_t width, moe4_noisy parts, moe4_noisy y) {
    for (int64_t i = 0; i < job->count * width; i++) {
        double sums[2] = {0, 0};
        int terms = 0;
        for (int32_t slot = 0; slot < job->slots; slot++) {
            int64_t at = (i / width * job->slots + slot) * width + i % width;
            double part = parts.values[at];
            sums[part < 0] += part;
            terms += part != 0;
            y.variances[i] += parts.variances[at] + MOE4_ROUNDING * part * part;
        }
        y.values[i] += sums[0] + sums[1];
        y.variances[i] += MOE4_ROUNDING * terms / 2 * moe4_square(fmax(sums[0], -sums[1]));
    }
}

static void clear(moe4_noisy rows, int64_t count) {
    memset(rows.values, 0, (size_t)count * sizeof *rows.values);
    memset(rows.variances, 0, (size_t)count * sizeof *rows.variances);
}

/* Norms each query's `sum` in place, and writes its `parts` with the same factors to `normed`. An
 * error in a route's factor moves the rms by that route's share of the sum, and so moves them all.
 */
static void norm_sums(const forecast *job, moe4_block_norm which, int64_t width, moe4_noisy sum,
                      moe4_noisy parts, moe4_noisy normed) {
    const moe4_subject *subject = job->subject;
    const moe4_norm *norm = moe4_norm_of(subject->layer, which);
    for (int64_t query = 0; norm && query < job->count; query++) {
        moe4_noisy row = moe4_noisy_at(sum, query * width);
        moe4_route_noise *noise = job->out->noise + query * job->slots;
        double rms = moe4_norm_rms(norm, row.values, width),
               energy = moe4_energy(row.values, width);
        double variance = 0;
        for (int32_t slot = 0; slot < job->slots; slot++) {
            int64_t first = (query * job->slots + slot) * width;
            int32_t expert = moe4_slot_expert(subject, job->queries[query].ids, slot);
            double share = 0;
            for (int64_t i = 0; i < width && energy > 0; i++)
                share += parts.values[first + i] * row.values[i] / energy;
            bool is_given = slot < subject->top_k && subject->args->weights;
            variance += share * share *
                        (MOE4_ROUNDING + noise[slot].gain_variance +
                         (is_given ? 0 : noise[slot].weight_variance) +
                         (expert < 0 ? 0 : moe4_square(subject->drifts[expert])));
            moe4_noisy_norm(norm, rms, moe4_noisy_at(parts, first), moe4_noisy_at(normed, first),
                            width);
        }
        bool is_latent = which == MOE4_NORM_LATENT_OUT;
        for (int32_t slot = 0; slot < job->slots - is_latent; slot++) {
            *(is_latent ? &noise[slot].latent_rms : &noise[slot].output_rms) = rms;
            noise[slot].norm_variance += variance;
        }
        moe4_noisy_norm(norm, rms, row, row, width);
    }
}

/* Latent parts are projected one by one, for their factors' sake, and y from their sum. */
static void compute_y(const forecast *job) {
    int64_t width = job->subject->width;
    int64_t hidden = job->subject->layer->hidden;
    moe4_expert_view latent = view_of_part(job->subject, MOE4_PART_LATENT_OUT);
    moe4_prediction *out = job->out;
    clear(out->y, job->count * width);
    for (int64_t route = 0; route < job->count * job->slots; route++)
        out->noise[route].norm_variance = 0;
    if (latent.layer) {
        clear(job->routed_y, job->count * hidden);
        combine(job, hidden, job->routed_parts, job->routed_y);
        /* The last combine adds the parts' variances again. The noise of eight bits must count
         * once. */
        for (int64_t i = 0; i < job->count * job->slots * hidden; i++)
            if (moe4_bits_of(job->queries[i / hidden / job->slots].arithmetic) == 8)
                job->routed_y.variances[i / hidden / job->slots * hidden + i % hidden] -=
                    job->routed_parts.variances[i];
        norm_sums(job, MOE4_NORM_LATENT_OUT, hidden, job->routed_y, job->routed_parts,
                  job->normed_parts);
        for (int64_t query = 0; query < job->count; query++)
            quantize_latent_y(job, query);
        moe4_noisy_project(latent, MOE4_DOWN, job->count, job->routed_y, out->y);
        for (int64_t query = 0; query < job->count; query++)
            clear(moe4_noisy_at(job->parts, query * job->slots * width), (job->slots - 1) * width);
        moe4_noisy_multiply(latent, MOE4_DOWN, job->count * job->slots, job->normed_parts,
                            job->parts);
        /* The last combine adds the parts, which leaves the bias and what quantizing has moved. */
        for (int64_t route = 0; route < job->count * job->slots; route++)
            for (int64_t i = 0; route % job->slots < job->slots - 1 && i < width; i++)
                out->y.values[route / job->slots * width + i] -=
                    job->parts.values[route * width + i];
    }
    combine(job, width, job->parts, out->y);
    norm_sums(job, MOE4_NORM_OUTPUT, width, out->y, job->parts, out->parts);
}

/* ---- The candidate ---- */

/* Zeros, with the precisions of `y`. */
static moe4_residuals take_residuals(const forecast *job, int64_t width, moe4_noisy y) {
    moe4_residuals residuals = {job->count, width, MOE4_TAKE(job->pool, double, job->count *width),
                                MOE4_TAKE(job->pool, double, job->count *width)};
    for (int64_t i = 0; !job->pool->failed && i < job->count * width; i++)
        residuals.precisions[i] = 1 / (y.variances[i] + moe4_square((double)FLT_MIN));
    return residuals;
}

static moe4_status find_residuals(const forecast *job, moe4_residuals *residuals) {
    const moe4_subject *subject = job->subject;
    int64_t width = subject->width;
    *residuals = take_residuals(job, width, job->out->y);
    MOE4_TRY(moe4_pool_check(job->pool));
    for (int64_t i = 0; i < job->count * width; i++) {
        int64_t token = job->queries[i / width].token;
        if (moe4_counts(subject, job->change, token, i % width))
            residuals->values[i] = subject->y[token * width + i % width] - job->out->y.values[i];
        else
            residuals->precisions[i] = 0;
    }
    for (int64_t query = 0; query < job->count; query++) {
        const double *values = residuals->values + query * width;
        double *precisions = residuals->precisions + query * width;
        moe4_noisy y = moe4_noisy_at(job->out->y, query * width);
        double variance = 0;
        for (int64_t i = 0; i < width; i++)
            variance += y.variances[i];
        double misfit = 0;
        for (int64_t i = 0; i < width; i++)
            misfit += precisions[i] * moe4_square(values[i]) / (double)width;
        /* The variances allow more than MOE4_FARTHEST does where the parts cancel, or where a few
         * channels hold most of y and of its error. */
        double allowed = moe4_square(moe4_with_dense_noise(subject, MOE4_FARTHEST / 2)) *
                         moe4_energy(y.values, width);
        double excess = fmax(1, fmax(variance, moe4_energy(values, width) / misfit) / allowed);
        excess = isfinite(excess) ? excess : 1;
        misfit *= excess;
        double worst = 0;
        for (int64_t i = 0; i < width; i++) {
            double square = excess * precisions[i] * moe4_square(values[i]);
            bool is_heard = job->queries[query].attempt > 0 || square <= WILD * fmax(misfit, 1);
            precisions[i] *= is_heard ? excess : 0;
            worst = fmax(worst, square);
        }
        job->out->misfits[query] = fmax(misfit, WORST_SHARE * worst);
    }
    return MOE4_OK;
}

/* From the residuals after a norm to those before it. */
static void undo_norm(const forecast *job, moe4_block_norm which, moe4_residuals residuals) {
    const moe4_norm *norm = moe4_norm_of(job->subject->layer, which);
    for (int64_t i = 0; norm && i < job->count * residuals.width; i++) {
        const moe4_route_noise *noise = &job->out->noise[i / residuals.width * job->slots];
        double rms = which == MOE4_NORM_OUTPUT ? noise->output_rms : noise->latent_rms;
        double factor = (double)norm->scales[i % residuals.width] / rms;
        residuals.values[i] = factor == 0 ? 0 : residuals.values[i] / factor;
        residuals.precisions[i] *= factor * factor;
    }
}

static moe4_status settle(const forecast *job) {
    const moe4_layer *layer = job->subject->layer;
    moe4_expert_view latent = view_of_part(job->subject, MOE4_PART_LATENT_OUT);
    int64_t first = latent.layer ? job->starts[layer->experts] : 0;
    int64_t width = job->subject->width;
    moe4_residuals residuals;
    MOE4_TRY(find_residuals(job, &residuals));
    for (int64_t query = 0; query < job->count; query++)
        job->out->unsettled[query] = sqrt(moe4_energy(residuals.values + query * width, width) /
                                          moe4_energy(job->out->y.values + query * width, width));
    if (latent.layer) {
        moe4_residuals inner = take_residuals(job, layer->hidden, job->routed_y);
        MOE4_TRY(moe4_pool_check(job->pool));
        undo_norm(job, MOE4_NORM_OUTPUT, residuals);
        MOE4_TRY(moe4_pull_back(latent, residuals, inner));
        undo_norm(job, MOE4_NORM_LATENT_OUT, inner);
        MOE4_TRY(moe4_settle_ties(job->visits, first, inner));
        compute_y(job);
        MOE4_TRY(find_residuals(job, &residuals));
    }
    undo_norm(job, MOE4_NORM_OUTPUT, residuals);
    MOE4_TRY(
        moe4_settle_ties(job->visits + first, job->starts[layer->experts + 1] - first, residuals));
    compute_y(job);
    return find_residuals(job, &residuals);
}

/* In a trained layer, one channel of x may reach one of y through all of h and all the routes at
 * once, which independent variances miss. So the exact ties of eight bits are run both ways. */
static moe4_status allow_ties(const forecast *job) {
    int64_t values = job->count * job->subject->width;
    moe4_change quick = *job->change;
    quick.values_only = true;
    moe4_query *ways = MOE4_TAKE(job->pool, moe4_query, 2 * job->count);
    MOE4_TRY(moe4_pool_check(job->pool));
    for (int64_t i = 0; i < 2 * job->count; i++) {
        ways[i] = job->queries[i % job->count];
        ways[i].side = i < job->count ? MOE4_SIDE_SMALLER : MOE4_SIDE_LARGER;
    }
    moe4_prediction both;
    MOE4_TRY(moe4_predict(job->subject, &quick, ways, 2 * job->count, job->pool, &both));
    for (int64_t i = 0; i < values; i++)
        job->out->y.variances[i] += moe4_square(both.y.values[values + i] - both.y.values[i]) / 4;
    return MOE4_OK;
}

moe4_status moe4_predict(const moe4_subject *subject, const moe4_change *change,
                         const moe4_query *queries, int64_t count, moe4_pool *pool,
                         moe4_prediction *prediction) {
    const moe4_layer *layer = subject->layer;
    moe4_expert_view latent = view_of_part(subject, MOE4_PART_LATENT_IN);
    int32_t slots = subject->top_k + 1;
    *prediction = (moe4_prediction){.y = moe4_noisy_take(pool, count * subject->width),
                                    .parts = moe4_noisy_take(pool, count * slots * subject->width),
                                    .noise = MOE4_TAKE(pool, moe4_route_noise, count * slots),
                                    .unsettled = MOE4_TAKE(pool, double, count),
                                    .misfits = MOE4_TAKE(pool, double, count)};
    forecast job = {.subject = subject,
                    .change = change,
                    .queries = queries,
                    .count = count,
                    .slots = slots,
                    .pool = pool,
                    .out = prediction,
                    .x = moe4_noisy_take(pool, count * subject->width),
                    .visits = MOE4_TAKE(pool, moe4_visit, count * slots),
                    .starts = MOE4_TAKE(pool, int64_t, layer->experts + 2),
                    .failed = MOE4_TAKE(pool, bool, layer->experts + 1)};
    job.routed_x = latent.layer ? moe4_noisy_take(pool, count * layer->hidden) : job.x;
    job.routed_y = latent.layer ? moe4_noisy_take(pool, count * layer->hidden) : prediction->y;
    job.parts = moe4_norm_of(layer, MOE4_NORM_OUTPUT)
                    ? moe4_noisy_take(pool, count * slots * subject->width)
                    : prediction->parts;
    job.routed_parts =
        latent.layer ? moe4_noisy_take(pool, count * slots * layer->hidden) : job.parts;
    job.normed_parts = moe4_norm_of(layer, MOE4_NORM_LATENT_OUT)
                           ? moe4_noisy_take(pool, count * slots * layer->hidden)
                           : job.routed_parts;
    MOE4_TRY(moe4_pool_check(pool));
    load_x(&job);
    if (latent.layer) {
        project_to_latent(&job);
        load_x(&job);
    }
    MOE4_TRY(run_experts(&job));
    compute_y(&job);
    if (change->values_only)
        return MOE4_OK;
    if (moe4_is_emulated(queries->arithmetic))
        return settle(&job);
    return moe4_bits_of(queries->arithmetic) == 8 || subject->dense ? allow_ties(&job) : MOE4_OK;
}
