#include "judge/mixups.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A row of y may be another token's if it lies this near to that one's reference, relatively. */
static const double NEAR = 0.5;

/* A route with a smaller factor may have another expert's weights. Under another's gate it keeps a
 * good part of its own. */
static const double LACKING = 0.8;

/* The least cosine of another expert's output with what the token holds in the route's place: in
 * deviations of an unrelated one's, and at most. */
static const double BEYOND_CHANCE = 2.5, SURE_COSINE = 0.5;

/* Among many wrong routes the true source shows faintly, so the next best are tried too. */
enum { RUNNERS_UP = 3 };

/* ---- Tokens ---- */

/* The token, off and not yet taken, whose reference is nearest to row `row` of y; -1 if none is. */
static int64_t owner_of(const moe4_subject *subject, const moe4_assessment *symptoms, int64_t row,
                        const bool *is_taken) {
    int64_t width = subject->width, owner = -1;
    const double *y = subject->y + row * width;
    double least = moe4_square(NEAR) * moe4_energy(y, width);
    for (int64_t step = 0; step < subject->tokens; step++) {
        int64_t token =
            (row + step) % subject->tokens; /* its own first, which cuts the rest short */
        if (!symptoms->tokens[token].is_off || is_taken[token])
            continue;
        double distance = 0;
        for (int64_t i = 0; i < width && distance < least; i++)
            distance += moe4_square(y[i] - symptoms->reference[token * width + i]);
        if (distance < least) {
            least = distance;
            owner = token;
        }
    }
    return owner;
}

moe4_status moe4_find_swapped_tokens(const moe4_subject *subject, const moe4_assessment *symptoms,
                                     moe4_pool *pool, const double **y, moe4_fault *fault) {
    int64_t width = subject->width, moved = 0, first = 0;
    int64_t *owners = MOE4_TAKE(pool, int64_t, subject->tokens);
    bool *is_taken = MOE4_TAKE(pool, bool, subject->tokens);
    MOE4_TRY(moe4_pool_check(pool));
    for (int64_t row = 0; row < subject->tokens; row++) {
        owners[row] =
            symptoms->tokens[row].is_off ? owner_of(subject, symptoms, row, is_taken) : row;
        if (owners[row] < 0 && (is_taken[row] || !(symptoms->tokens[row].error < 2 * NEAR)))
            return MOE4_OK;
        owners[row] = owners[row] < 0 ? row : owners[row]; /* coarse activations took it far */
        is_taken[owners[row]] = true;
        first = moved ? first : row;
        moved += owners[row] != row;
    }
    if (!moved)
        return MOE4_OK;
    double *in_order = MOE4_TAKE(pool, double, subject->tokens *width);
    MOE4_TRY(moe4_pool_check(pool));
    for (int64_t row = 0; row < subject->tokens; row++)
        memcpy(in_order + owners[row] * width, subject->y + row * width,
               (size_t)width * sizeof *in_order);
    *y = in_order;
    *fault = moved == 2 ? moe4_make_fault("tokens_swapped", (moe4_change){0},
                                          "tokens %" PRId64 " and %" PRId64 " are swapped", first,
                                          owners[first])
                        : moe4_make_fault("tokens_swapped", (moe4_change){0},
                                          "%" PRId64 " tokens are out of order: row %" PRId64
                                          " of y is token %" PRId64 "'s",
                                          moved, first, owners[first]);
    return MOE4_OK;
}

/* ---- Experts ---- */

static const char NAME[] = "another_experts_weights";

typedef struct mixup {
    const moe4_subject *subject;
    moe4_place place;
    moe4_pool *pool;
    int64_t token;
    int32_t slot;
    int32_t *sources; /* [E] */
} mixup;

static bool is_lacking(moe4_factor route) {
    return route.is_off && route.factor < LACKING;
}

/* The one that would show most clearly, as an index into [T, k + 1]; -1 if there is none. */
static int64_t clearest_lacking_route(const moe4_subject *subject,
                                      const moe4_assessment *symptoms) {
    const moe4_factor *routes = symptoms->routes;
    int64_t slots = subject->top_k + 1, found = -1;
    for (int64_t route = 0; route < subject->tokens * slots; route++)
        if (route % slots < subject->top_k && is_lacking(routes[route]) &&
            (found < 0 || routes[route].limit < routes[found].limit))
            found = route;
    return found;
}

/* What the route would contribute with the weights of `source`. */
static moe4_status contribution(const mixup *m, int32_t source, double *part) {
    const moe4_subject *subject = m->subject;
    moe4_query query = moe4_query_of(subject, m->token, &(const moe4_arithmetic){0});
    int32_t ids[MOE4_MAX_TOP_K];
    for (int32_t slot = 0; slot < subject->top_k; slot++)
        ids[slot] = slot == m->slot ? query.ids[slot] : -1;
    query.ids = ids;
    m->sources[moe4_slot_expert(subject, ids, m->slot)] = source;
    moe4_change change = {.kind = MOE4_CHANGE_EXPERTS,
                          .projections = m->place.projections,
                          .sources = m->sources,
                          .values_only = true};
    moe4_pool pool = {0};
    moe4_prediction prediction;
    moe4_status status = moe4_predict(subject, &change, &query, 1, &pool, &prediction);
    if (status == MOE4_OK)
        memcpy(part, prediction.parts.values + m->slot * subject->width,
               (size_t)subject->width * sizeof *part);
    return moe4_pool_release(&pool, status);
}

static double cosine(const double *a, const double *b, int64_t count) {
    double product = 0;
    for (int64_t i = 0; i < count; i++)
        product += a[i] * b[i];
    return product / sqrt(moe4_energy(a, count) * moe4_energy(b, count));
}

/* Sets the likeness of each other expert that fits beyond chance. The rest stay 0. */
static moe4_status compare_sources(const mixup *m, const moe4_assessment *symptoms, int32_t own,
                                   double *likenesses) {
    int64_t width = m->subject->width, first = m->token * width;
    double *held = MOE4_TAKE(m->pool, double, width), *part = MOE4_TAKE(m->pool, double, width);
    MOE4_TRY(moe4_pool_check(m->pool));
    for (int64_t i = 0; i < width; i++)
        held[i] = m->subject->y[first + i] - symptoms->reference[first + i];
    mixup each = *m;
    for (each.slot = 0; each.slot < m->subject->top_k; each.slot++) {
        int64_t route = m->token * (m->subject->top_k + 1) + each.slot;
        if (!is_lacking(symptoms->routes[route]))
            continue;
        MOE4_TRY(contribution(&each, moe4_route_expert(m->subject, route), part));
        for (int64_t i = 0; i < width; i++)
            held[i] += part[i];
    }
    double least = fmin(SURE_COSINE, BEYOND_CHANCE / sqrt((double)width));
    for (int32_t other = 0; other < m->subject->layer->experts; other++) {
        if (other == own)
            continue;
        MOE4_TRY(contribution(m, other, part));
        double likeness = cosine(held, part, width);
        likenesses[other] = likeness > least ? likeness : 0;
    }
    return MOE4_OK;
}

/* -1 if none is left. */
static int32_t take_likeliest(double *likenesses, int32_t experts) {
    int32_t best = 0;
    for (int32_t e = 1; e < experts; e++)
        best = likenesses[e] > likenesses[best] ? e : best;
    bool fits = likenesses[best] > 0;
    likenesses[best] = 0;
    return fits ? best : -1;
}

/* Expert e takes the weights of `offset + step * e`, modulo their number. NULL if memory runs out.
 */
static int32_t *new_sources(const mixup *m, int32_t offset, int32_t step) {
    int32_t experts = m->subject->layer->experts;
    int32_t *sources = MOE4_TAKE(m->pool, int32_t, experts);
    for (int32_t e = 0; sources && e < experts; e++)
        sources[e] = (experts + offset + step * e) % experts;
    return sources;
}

static moe4_change with_sources(const mixup *m, const int32_t *sources) {
    return (moe4_change){
        .kind = MOE4_CHANGE_EXPERTS, .projections = m->place.projections, .sources = sources};
}

/* All experts are shifted as far as `expert` is from `source`. */
static moe4_fault shifted(const mixup *m, int32_t expert, int32_t source) {
    int32_t experts = m->subject->layer->experts, shift = (source - expert + experts) % experts;
    shift -= shift > experts / 2 ? experts : 0;
    return moe4_make_fault(NAME, with_sources(m, new_sources(m, shift, 1)),
                           "each expert e has the weights of expert e %c %d, modulo %d, in %s",
                           shift < 0 ? '-' : '+', abs(shift), experts, m->place.name);
}

moe4_status moe4_list_mixed_experts(const moe4_subject *subject, const moe4_assessment *symptoms,
                                    moe4_place place, moe4_pool *pool,
                                    moe4_fault faults[MOE4_MOST_FAULTS], int *count) {
    int64_t route = clearest_lacking_route(subject, symptoms), slots = subject->top_k + 1;
    *count = 0;
    if (route < 0)
        return MOE4_OK;
    mixup m = {subject, place, pool, route / slots, (int32_t)(route % slots), NULL};
    const int32_t *ids = subject->ids + m.token * subject->top_k;
    int32_t own = moe4_slot_expert(subject, ids, m.slot);
    int32_t first = subject->layer->first_expert, experts = subject->layer->experts;
    int32_t *one = m.sources = new_sources(&m, 0, 1), *two = new_sources(&m, 0, 1);
    double *likenesses = MOE4_TAKE(pool, double, experts);
    if (!one || !two || !likenesses)
        return moe4_pool_check(pool);
    MOE4_TRY(compare_sources(&m, symptoms, own, likenesses));
    int32_t source = take_likeliest(likenesses, experts);
    if (source < 0)
        return MOE4_OK;
    one[own] = two[own] = source;
    two[source] = own;
    faults[(*count)++] = moe4_make_fault(NAME, with_sources(&m, one),
                                         "expert %d has the weights of expert %d, in %s",
                                         first + own, first + source, place.name);
    faults[(*count)++] = moe4_make_fault(NAME, with_sources(&m, two),
                                         "experts %d and %d have each other's weights, in %s",
                                         first + own, first + source, place.name);
    faults[(*count)++] = moe4_make_fault(NAME, with_sources(&m, new_sources(&m, source, 0)),
                                         "all experts have the weights of expert %d, in %s",
                                         first + source, place.name);
    /* The source that shows best may be that of any of the token's routes. */
    for (int32_t slot = 0; slot < subject->top_k && *count < MOE4_MOST_FAULTS - RUNNERS_UP;
         slot++) {
        int32_t e = moe4_slot_expert(subject, ids, slot);
        if (e >= 0 && e != source)
            faults[(*count)++] = shifted(&m, e, source);
    }
    for (int i = 0; i < RUNNERS_UP && (source = take_likeliest(likenesses, experts)) >= 0; i++)
        faults[(*count)++] = shifted(&m, own, source);
    return moe4_pool_check(pool);
}
