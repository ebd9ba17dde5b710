/* Coordinate descent: a tie falls the other way if that brings its token nearer to the candidate.
 */
#include "judge/ties.h"

#include "common/base/parallel.h"
#include "cpu/device.h"

#include <math.h>
#include <string.h>

enum {
    PANEL = MOE4_WIDEST_BLOCK,
    X_ROUNDS = 3,
    GAIN_ROUNDS = 3,
    PULL_SWEEPS = 12,
    SHORT_COLUMN = 128
};

/* How far h may move in each sweep, in deviations. The likeliest ties are settled first. */
static const double REACHES[] = {0.75, 1.5, 2.5, 4, 4};

/* Mean squares of a residual, in variances: one that needs no more settling, one that nothing could
 * pass with, and one from which no settling is tried. */
static const double SETTLED = 0.15, HOPELESS = 3, BEYOND_TIES = 2000;

typedef struct settling {
    moe4_visit *visits;
    int64_t count, groups;
    moe4_residuals residuals;
    double *misfits; /* [Q], sums of squares in variances */
    double *shifts;  /* [count, width], of each visit's part */
    double *gains;   /* [count]: each part counts 1 + this many times */
    bool *failed;    /* [groups] */
} settling;

static void add_multiple(double factor, const double *from, double *to, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        to[i] += factor * from[i];
}

/* The misfit falls by factor * (2 * along - factor * length) if so much of a direction is added. */
typedef struct slope {
    double along, length;
} slope;

static slope slope_of(moe4_residuals residuals, int64_t query, const double *direction) {
    const double *precisions = residuals.precisions + query * residuals.width;
    const double *residual = residuals.values + query * residuals.width;
    double along = 0;
    double length = 0;
#pragma omp simd reduction(+ : along, length)
    for (int64_t i = 0; i < residuals.width; i++) {
        double weighted = precisions[i] * direction[i];
        along += weighted * residual[i];
        length += weighted * direction[i];
    }
    return (slope){along, length};
}

static slope slope_for(const settling *job, const moe4_visit *visit, const double *direction) {
    slope of = slope_of(job->residuals, visit->query, direction);
    double factor = 1 + job->gains[visit - job->visits];
    return (slope){of.along * factor, of.length * factor * factor};
}

static double benefit(slope of, double factor) {
    return factor * (2 * of.along - factor * of.length);
}

/* Adds a multiple of `direction` to the visit's part, if that helps. */
static bool try_move(const settling *job, const moe4_visit *visit, const double *direction,
                     slope of, double factor) {
    int64_t width = job->residuals.width;
    if (!(benefit(of, factor) > 0))
        return false;
    job->misfits[visit->query] -= benefit(of, factor);
    add_multiple(-factor * (1 + job->gains[visit - job->visits]), direction,
                 job->residuals.values + visit->query * width, width);
    add_multiple(factor, direction, job->shifts + (visit - job->visits) * width, width);
    return true;
}

static bool is_open(const settling *job, const moe4_visit *visit, int64_t group) {
    if (!visit->kept || visit->query % job->groups != group)
        return false;
    double misfit = job->misfits[visit->query] / (double)job->residuals.width;
    return misfit > SETTLED && misfit < BEYOND_TIES;
}

/* ---- The exact ties of x. Each moves all of h, so the expert runs again for each. ---- */

static int64_t list_trials(const settling *job, int64_t group, moe4_visit **visits, int64_t count,
                           moe4_pool *pool, moe4_visit *trials) {
    const moe4_layer *layer = visits[0]->view.layer;
    int64_t listed = 0;
    for (int64_t v = 0; v < count; v++)
        for (int tie = 0; is_open(job, visits[v], group) && tie < visits[v]->ties; tie++) {
            moe4_visit *trial = &trials[listed++];
            *trial = *visits[v];
            trial->query = v;
            trial->flips ^= 1u << tie;
            trial->part = moe4_noisy_take(pool, layer->hidden);
            trial->noise = MOE4_TAKE(pool, moe4_route_noise, 1);
            trial->kept = MOE4_TAKE(pool, double, MOE4_KEPT_ARRAYS * layer->intermediate);
        }
    return listed;
}

/* Returns how many of the visits have changed, which are then the first ones. */
static int64_t flip_x_ties(const settling *job, int64_t group, moe4_visit **visits, int64_t count) {
    int64_t width = job->residuals.width;
    moe4_pool pool = {0};
    moe4_visit *trials = MOE4_TAKE(&pool, moe4_visit, count * MOE4_MOST_TIES);
    int64_t listed = trials ? list_trials(job, group, visits, count, &pool, trials) : 0;
    pool.failed = pool.failed || (listed && !moe4_visit_expert(trials, listed));
    int64_t changed = 0;
    for (moe4_visit *trial = trials; !pool.failed && trial < trials + listed;) {
        int64_t v = trial->query;
        moe4_visit *visit = visits[v];
        const moe4_visit *best = NULL;
        slope steepest = {0, 0};
        for (; trial < trials + listed && trial->query == v; trial++) {
            add_multiple(-1, visit->part.values, trial->part.values, width);
            add_multiple(-1, job->shifts + (visit - job->visits) * width, trial->part.values,
                         width);
            slope own = slope_for(job, visit, trial->part.values);
            best = benefit(own, 1) > benefit(steepest, 1) ? trial : best;
            steepest = best == trial ? own : steepest;
        }
        if (!best || !try_move(job, visit, best->part.values, steepest, 1))
            continue;
        visit->flips = best->flips;
        visit->of_h = best->of_h;
        visit->noise->peaks = best->noise->peaks;
        memcpy(visit->kept, best->kept,
               (size_t)(MOE4_KEPT_ARRAYS * visit->view.layer->intermediate) * sizeof *visit->kept);
        if (visit->ties > 1)
            visits[changed++] = visit;
    }
    job->failed[group] |= pool.failed;
    (void)moe4_pool_release(&pool, MOE4_OK);
    return changed;
}

/* ---- The near ties of h. Each moves the part along columns of down. ---- */

/* One block of one visit's h. */
typedef struct block {
    const moe4_visit *visit;
    moe4_kept_h h;
    int count;
    double reach;
    const double *columns; /* [count, width], of down */
} block;

/* Of the codes within reach of value `i`, the nearest to what the candidate shows of it. */
static double code_shown(block b, int i, double unit, slope of) {
    double move = b.reach * sqrt(b.h.exact.variances[i]);
    double shown = b.h.quantized[i] + of.along / of.length / b.visit->column_weight;
    return moe4_quantized(fmin(fmax(shown, b.h.exact.values[i] - move), b.h.exact.values[i] + move),
                          unit);
}

/* With the codes that `slopes` show, or without them those of the exact values. `scratch` has room
 * for a column. */
static void try_unit(const settling *job, block b, double unit, const slope *slopes,
                     double *scratch) {
    int64_t width = job->residuals.width;
    double values[MOE4_WIDEST_BLOCK];
    memset(scratch, 0, (size_t)width * sizeof *scratch);
    for (int i = 0; i < b.count; i++) {
        values[i] =
            slopes ? code_shown(b, i, unit, slopes[i]) : moe4_quantized(b.h.exact.values[i], unit);
        add_multiple(values[i] - b.h.quantized[i], b.columns + i * width, scratch, width);
    }
    slope of = slope_for(job, b.visit, scratch);
    if (!try_move(job, b.visit, scratch, of, b.visit->column_weight))
        return;
    b.h.units[0] = unit;
    memcpy(b.h.quantized, values, (size_t)b.count * sizeof *values);
}

/* Each unit is weighed with the codes that suit it best, as if the columns were orthogonal. Short
 * ones are far from that. */
static void settle_unit(const settling *job, block b, double *scratch) {
    int64_t width = job->residuals.width;
    double units[MOE4_MOST_UNITS];
    int choices = moe4_block_units(&b.visit->of_h, b.h.exact, b.count, b.reach, units);
    if (choices == 1 && units[0] == b.h.units[0])
        return;
    for (int choice = 0; choice < choices && width <= SHORT_COLUMN; choice++)
        try_unit(job, b, units[choice], NULL, scratch);
    slope slopes[MOE4_WIDEST_BLOCK];
    for (int i = 0; i < b.count; i++)
        slopes[i] = slope_for(job, b.visit, b.columns + i * width);
    double best = 0;
    double most = 0;
    for (const double *unit = units; unit < units + choices; unit++) {
        double sum = 0;
        for (int i = 0; i < b.count; i++)
            sum += benefit(slopes[i], b.visit->column_weight *
                                          (code_shown(b, i, *unit, slopes[i]) - b.h.quantized[i]));
        best = sum > most ? *unit : best;
        most = fmax(most, sum);
    }
    if (most > 0)
        try_unit(job, b, best, slopes, scratch);
}

static void settle_codes(const settling *job, block b) {
    for (int i = 0; i < b.count; i++) {
        double move = b.reach * sqrt(b.h.exact.variances[i]);
        if (moe4_quantized(b.h.exact.values[i] - move, b.h.units[0]) == b.h.quantized[i] &&
            moe4_quantized(b.h.exact.values[i] + move, b.h.units[0]) == b.h.quantized[i])
            continue;
        const double *column = b.columns + i * job->residuals.width;
        slope of = slope_for(job, b.visit, column);
        double value = code_shown(b, i, b.h.units[0], of);
        if (try_move(job, b.visit, column, of, b.visit->column_weight * (value - b.h.quantized[i])))
            b.h.quantized[i] = value;
    }
}

static void flip_h_ties(const settling *job, moe4_visit **visits, int64_t count, double reach,
                        double *panel) {
    int64_t width = job->residuals.width;
    int64_t columns = visits[0]->view.layer->intermediate;
    int size = visits[0]->of_h.block;
    for (int64_t first = 0; first < columns; first += PANEL) {
        int depth = (int)moe4_min(PANEL, columns - first);
        moe4_read_columns(visits[0]->view, first, depth, panel);
        for (int64_t v = 0; v < count; v++)
            for (int at = 0; at < depth; at += size) {
                block b = {visits[v], moe4_kept_h_at(visits[v]->kept + first + at, columns),
                           (int)moe4_min(size, depth - at), reach, panel + at * width};
                settle_unit(job, b, panel + PANEL * width);
                settle_codes(job, b);
            }
    }
}

/* ---- The sweeps. Each task has some of the queries, which do not depend on one another. ---- */

/* The open visits to the expert of visit `*next`, which moves on to the following expert. */
static int64_t gather(const settling *job, int64_t group, int64_t *next, moe4_visit **open) {
    moe4_expert_view view = job->visits[*next].view;
    int64_t count = 0;
    for (; *next < job->count && job->visits[*next].view.layer == view.layer &&
           job->visits[*next].view.expert == view.expert;
         ++*next)
        if (is_open(job, &job->visits[*next], group))
            open[count++] = &job->visits[*next];
    return count;
}

/* Without this, the ties would take up some of a route's wrong factor, and blur it. */
static void fit_gains(const settling *job, int64_t group, double *part) {
    int64_t width = job->residuals.width;
    for (int64_t step = 0; step < GAIN_ROUNDS * job->count; step++) {
        int64_t v = step % job->count;
        int64_t query = job->visits[v].query;
        if (!job->visits[v].is_free || query % job->groups != group)
            continue;
        memcpy(part, job->visits[v].part.values, (size_t)width * sizeof *part);
        add_multiple(1, job->shifts + v * width, part, width);
        slope of = slope_of(job->residuals, query, part);
        double gain = of.length > 0 ? of.along / of.length : 0;
        job->gains[v] += gain;
        job->misfits[query] -= benefit(of, gain);
        add_multiple(-gain, part, job->residuals.values + query * width, width);
    }
}

static void group_task(const void *context, int64_t group) {
    const settling *job = context;
    moe4_pool pool = {0};
    moe4_visit **open = MOE4_TAKE(&pool, moe4_visit *, job->count);
    double *panel = MOE4_TAKE(&pool, double, (PANEL + 1) * job->residuals.width);
    job->failed[group] = pool.failed;
    /* A tie of x may be flipped only for what it does to one of h, so some attempts leave them. */
    int rounds = job->visits->attempt % 2 ? 0 : X_ROUNDS;
    for (size_t sweep = 0; !pool.failed && sweep <= sizeof REACHES / sizeof *REACHES; sweep++) {
        fit_gains(job, group, panel);
        for (int64_t next = 0; next < job->count;) {
            int64_t count = gather(job, group, &next, open);
            for (int round = 0; sweep == 0 && count && round < rounds; round++)
                count = flip_x_ties(job, group, open, count);
            if (sweep > 0 && count)
                flip_h_ties(job, open, count, REACHES[sweep - 1], panel);
        }
    }
    (void)moe4_pool_release(&pool, MOE4_OK);
}

moe4_status moe4_settle_ties(moe4_visit *visits, int64_t count, moe4_residuals residuals) {
    if (count == 0)
        return MOE4_OK;
    const moe4_layer *layer = visits->view.layer;
    int threads = moe4_thread_count(moe4_as_cpu(layer->device)->threads);
    int64_t width = residuals.width;
    moe4_pool pool = {0};
    settling job = {.visits = visits,
                    .count = count,
                    .groups = moe4_min(threads, residuals.queries),
                    .residuals = residuals,
                    .misfits = MOE4_TAKE(&pool, double, residuals.queries),
                    .shifts = MOE4_TAKE(&pool, double, count *width),
                    .gains = MOE4_TAKE(&pool, double, count),
                    .failed = MOE4_TAKE(&pool, bool, threads)};
    if (pool.failed)
        return moe4_pool_release(&pool, moe4_pool_check(&pool));
    for (int64_t query = 0; query < residuals.queries; query++)
        job.misfits[query] = slope_of(residuals, query, residuals.values + query * width).length;
    moe4_parallel_for(threads, job.groups, count * width * layer->intermediate * MOE4_SCALAR_COST,
                      group_task, &job);
    for (int64_t v = 0; v < count; v++)
        if (job.misfits[visits[v].query] < HOPELESS * (double)width)
            add_multiple(1, job.shifts + v * width, visits[v].part.values, width);
    for (int64_t group = 0; group < job.groups; group++)
        pool.failed |= job.failed[group];
    return moe4_pool_release(&pool, moe4_pool_check(&pool));
}

moe4_status moe4_pull_back(moe4_expert_view linear, moe4_residuals after, moe4_residuals before) {
    moe4_pool pool = {0};
    double *panel = MOE4_TAKE(&pool, double, PANEL *after.width);
    for (int64_t step = 0; panel && step < PULL_SWEEPS * before.width; step++) {
        int64_t at = step % before.width;
        if (at % PANEL == 0)
            moe4_read_columns(linear, at, (int)moe4_min(PANEL, before.width - at), panel);
        const double *column = panel + at % PANEL * after.width;
        for (int64_t query = 0; query < after.queries; query++) {
            slope of = slope_of(after, query, column);
            double move = of.length > 0 ? of.along / of.length : 0;
            before.values[query * before.width + at] += move;
            add_multiple(-move, column, after.values + query * after.width, after.width);
        }
    }
    return moe4_pool_release(&pool, moe4_pool_check(&pool));
}
