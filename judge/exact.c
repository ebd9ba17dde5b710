/* Every recipe is tried on one token, and the best of them on all. Those that differ only in the
 * tile are one family, since a kernel chooses its tile anew in each call. */
#include "judge/exact.h"

#include "common/base/check.h"
#include "common/core/peer_layer.h"

#include <string.h>

/* A recipe is near if no more than one in so many of a token's values differ. */
enum { NEAR = 10 };

/* After so many calls that no tile gives, no more tiles are looked for. */
enum { MOST_MISSES = 2 };

/* No setting of a kernel moves y by this share. */
static const double BEYOND_SETTINGS = 0.1;

typedef struct contender {
    moe4_layer layer;
    moe4_layer *owned; /* of which that is a copy; NULL for a peer's view */
    int64_t probed;    /* the values that differed on the latest token */
    bool has_run;      /* on all the tokens */
    int64_t differing; /* of those */
} contender;

typedef struct search {
    const moe4_subject *subject;
    const char *name;
    moe4_pool *pool;
    moe4_rerun rerun;
    moe4_layer *plain; /* under the default variant */
    contender *contenders;
    int count;
    uint16_t *y; /* scratch */
} search;

/* The best that a family has given for each call. */
typedef struct tally {
    const moe4_variant **variants;
    int64_t *differing;
    uint16_t *y;
} tally;

/* ---- The contenders ---- */

int moe4_bits_of_variant(const moe4_variant *variant) {
    moe4_rule_traits traits = moe4_traits_of(&variant->recipe->gate_up);
    return traits.has_segments ? 8 : traits.quantizes_input ? 4 : 16;
}

moe4_status moe4_check_recipe_name(const char *name) {
    const moe4_variant *variant;
    return moe4_names_peer(name) ? moe4_check_peer_name(name)
                                 : moe4_find_any_variant(name, &variant);
}

static bool is_named(const search *s, const moe4_variant *variant) {
    const moe4_variant *named;
    if (!s->name || variant->peer)
        return !s->name || moe4_peer_is_among(variant->peer, s->name);
    return !moe4_names_peer(s->name) && moe4_find_variant(s->name, &named) == MOE4_OK &&
           named->recipe == variant->recipe;
}

static bool is_first_of_recipe(const moe4_variant *variant) {
    for (const moe4_variant *earlier = moe4_variants; earlier < variant; earlier++)
        if (earlier->recipe == variant->recipe)
            return false;
    return true;
}

/* Fails with the reason if the recipe does not take the layer. */
static moe4_status add_contender(search *s, moe4_layer_desc desc, const moe4_variant *variant) {
    contender *next = &s->contenders[s->count];
    int bits = moe4_bits_of_variant(variant), stated = s->subject->args->activation_bits;
    if (bits < stated)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "its activations have %d bits, but activation_bits is %d", bits, stated);
    desc.variant = variant->name;
    if (variant->peer && s->name)
        MOE4_TRY(moe4_check_peer_release(s->plain, s->name));
    if (variant->peer)
        MOE4_TRY(moe4_layer_as_peer(s->plain, variant->peer, &next->layer));
    else if (variant != s->plain->variant)
        MOE4_TRY(moe4_layer_create(s->plain->device, &desc, &next->owned));
    if (!variant->peer)
        next->layer = next->owned ? *next->owned : *s->plain;
    s->count++;
    return MOE4_OK;
}

static moe4_status list_contenders(search *s, moe4_layer_desc desc) {
    int peer_count;
    const moe4_peer *peers = moe4_peers(&peer_count);
    s->contenders = MOE4_TAKE(s->pool, contender, moe4_variant_count + peer_count);
    MOE4_TRY(moe4_pool_check(s->pool));
    const moe4_variant *first = NULL;
    for (int i = 0; i < moe4_variant_count + peer_count; i++) {
        const moe4_variant *variant =
            i < moe4_variant_count ? &moe4_variants[i] : &peers[i - moe4_variant_count].variant;
        if (!is_named(s, variant) || (!variant->peer && !is_first_of_recipe(variant)))
            continue;
        first = first ? first : variant;
        if (add_contender(s, desc, variant) == MOE4_ERROR_MEMORY)
            return MOE4_ERROR_MEMORY;
    }
    if (s->count || !first)
        return MOE4_OK;
    return moe4_in_context("the expected recipe does not take this layer",
                           add_contender(s, desc, first));
}

static const moe4_peer *peer_of(const contender *c) {
    return c->layer.variant->peer;
}

static bool is_of_row(const contender *a, const contender *b) {
    return a == b || (peer_of(a) && peer_of(b) && peer_of(a)->row == peer_of(b)->row);
}

static bool is_of_family(const contender *a, const contender *b) {
    if (a == b || !is_of_row(a, b))
        return a == b;
    for (int bit = 0; bit < MOE4_PEER_SETTING_COUNT; bit++)
        if ((peer_of(a)->settings ^ peer_of(b)->settings) >> bit & 1 &&
            !moe4_peer_settings[bit].is_of_tile)
            return false;
    return true;
}

/* ---- One token ---- */

static int64_t count_differing(const search *s, int64_t first, int64_t tokens) {
    int64_t count = 0, width = s->subject->width;
    for (int64_t i = first * width; i < (first + tokens) * width; i++)
        count += !moe4_have_same_bits(s->subject->y[i], s->y[i]);
    return count;
}

static bool is_near(const search *s, int64_t differing) {
    return differing <= s->subject->width / NEAR;
}

static double energy_of(const search *s, int64_t token) {
    return moe4_energy(s->subject->y + token * s->subject->width, s->subject->width);
}

/* The first from `token` on, within the tokens before `end`, that can tell recipes apart. */
static int64_t telling_token(const search *s, int64_t token, int64_t end) {
    while (token < end - 1 && !isnormal(energy_of(s, token)))
        token++;
    return token;
}

static const moe4_span *call_of(const search *s, int64_t token) {
    const moe4_span *call = s->rerun.calls;
    while (token >= call->first + call->count)
        call++;
    return call;
}

/* Alone, a token keeps nearly all its bits unless its scale is the batch's. */
static moe4_status probe(const search *s, contender *c, int64_t token) {
    moe4_span span =
        moe4_scales_by_call(c->layer.variant) ? *call_of(s, token) : (moe4_span){token, 1, 0};
    MOE4_TRY(moe4_rerun_span(&s->rerun, &c->layer, span, s->y));
    c->probed = count_differing(s, token, 1);
    return MOE4_OK;
}

static bool is_beyond_settings(const search *s, int64_t token) {
    double distance = 0;
    for (int64_t i = token * s->subject->width; i < (token + 1) * s->subject->width; i++)
        distance += moe4_square(s->subject->y[i] - (double)moe4_bf16_to_f32(s->y[i]));
    return distance > moe4_square(BEYOND_SETTINGS) * energy_of(s, token);
}

/* Those of `family`, or with NULL all, that have not run yet. Sets the least that differ. */
static moe4_status probe_each(const search *s, const contender *family, int64_t token,
                              int64_t *least) {
    const contender *far = NULL;
    *least = s->subject->width;
    for (contender *c = s->contenders; c < s->contenders + s->count; c++) {
        if (c->has_run || (family && !is_of_family(c, family)))
            continue;
        c->probed = s->subject->width;
        if (far && is_of_row(c, far))
            continue;
        MOE4_TRY(probe(s, c, token));
        far = is_beyond_settings(s, token) ? c : NULL;
        *least = c->probed < *least ? c->probed : *least;
    }
    return MOE4_OK;
}

/* ---- All the tokens ---- */

static moe4_status run(const search *s, contender *c, tally *best) {
    c->has_run = true;
    moe4_status status = moe4_rerun_all(&s->rerun, &c->layer, s->y);
    c->differing = s->subject->tokens * s->subject->width;
    if (status != MOE4_OK) /* a search among orders that has grown too long names no kernel */
        return status == MOE4_ERROR_UNSUPPORTED && !s->name ? MOE4_OK : status;
    c->differing = count_differing(s, 0, s->subject->tokens);
    for (int64_t i = 0; i < s->rerun.call_count; i++) {
        moe4_span call = s->rerun.calls[i];
        int64_t differing = count_differing(s, call.first, call.count);
        if (best->variants[i] && differing >= best->differing[i])
            continue;
        best->variants[i] = c->layer.variant;
        best->differing[i] = differing;
        memcpy(best->y + call.first * s->subject->width, s->y + call.first * s->subject->width,
               (size_t)(call.count * s->subject->width) * sizeof *s->y);
    }
    return MOE4_OK;
}

/* Where atomics decide, a token alone need not be at its best. */
static bool is_worth_running(const search *s, const contender *c, int64_t least) {
    return !c->has_run && is_near(s, c->probed) &&
           (c->probed == least || moe4_has_atomics(c->layer.variant));
}

static moe4_status run_family(const search *s, const contender *family, int64_t least,
                              tally *best) {
    for (contender *c = s->contenders; c < s->contenders + s->count; c++)
        if (is_of_family(c, family) && is_worth_running(s, c, least))
            MOE4_TRY(run(s, c, best));
    return MOE4_OK;
}

static moe4_status try_other_tiles(const search *s, const contender *family, tally *best) {
    for (int64_t i = 0, misses = 0; i < s->rerun.call_count && misses < MOST_MISSES; i++) {
        moe4_span call = s->rerun.calls[i];
        int64_t least;
        if (!best->differing[i] || s->rerun.call_count == 1)
            continue;
        MOE4_TRY(
            probe_each(s, family, telling_token(s, call.first, call.first + call.count), &least));
        MOE4_TRY(run_family(s, family, least, best));
        misses += best->differing[i] > 0;
    }
    return MOE4_OK;
}

/* One tile for all the calls is the plainer account, and is given if there is one. */
static void note_exact(const search *s, const contender *family, tally *best,
                       moe4_bit_match *match) {
    int before = match->exact_count;
    for (const contender *c = s->contenders; c < s->contenders + s->count; c++)
        if (is_of_family(c, family) && c->has_run && !c->differing)
            match->exact[match->exact_count++] = c->layer.variant;
    bool has_one = match->exact_count > before;
    for (int64_t i = 0; i < s->rerun.call_count; i++) {
        best->variants[i] = has_one ? match->exact[before] : best->variants[i];
        int known = before;
        while (known < match->exact_count && match->exact[known] != best->variants[i])
            known++;
        if (known == match->exact_count)
            match->exact[match->exact_count++] = best->variants[i];
    }
}

/* `first` is run however far off it has been. */
static moe4_status try_family(const search *s, contender *first, int64_t least, moe4_pool *pool,
                              moe4_bit_match *match) {
    tally best = {MOE4_TAKE(pool, const moe4_variant *, s->rerun.call_count),
                  MOE4_TAKE(s->pool, int64_t, s->rerun.call_count),
                  MOE4_TAKE(pool, uint16_t, s->subject->tokens * s->subject->width)};
    MOE4_TRY(moe4_pool_check(pool));
    MOE4_TRY(moe4_pool_check(s->pool));
    MOE4_TRY(run(s, first, &best));
    MOE4_TRY(run_family(s, first, least, &best));
    if (!best.variants[0])
        return MOE4_OK;
    if (!moe4_is_exact(match))
        MOE4_TRY(try_other_tiles(s, first, &best));
    for (contender *c = s->contenders; c < s->contenders + s->count; c++)
        c->probed = is_of_family(c, first) ? s->subject->width : c->probed;
    int64_t differing = 0;
    for (int64_t i = 0; i < s->rerun.call_count; i++)
        differing += best.differing[i];
    if (!differing)
        note_exact(s, first, &best, match);
    if (!match->of_calls || differing < match->differing) {
        match->of_calls = best.variants;
        match->y = best.y;
        match->differing = differing;
    }
    return MOE4_OK;
}

/* What a recipe of another project's kernel leaves open. */
static const char *doubt_of(const search *s, const moe4_bit_match *match) {
    const moe4_judge_args *args = s->subject->args;
    const moe4_variant *variant = match->of_calls[0];
    if (!variant->peer || !match->differing)
        return NULL;
    if (!args->weights)
        return "the recipe has no router, so it needs the kernel's ids and weights";
    if (!moe4_is_routed_only(s->plain))
        return "the recipe is of the routed experts alone, and y is of a block with more parts";
    moe4_span last = match->calls[match->call_count - 1];
    bool is_open = last.cut && moe4_peer_follows_batch(variant->peer) &&
                   !(moe4_has_atomics(variant) && args->cut_ids);
    for (int64_t i = 0; is_open && i < last.first * s->subject->width; i++)
        is_open = moe4_have_same_bits(s->subject->y[i], match->y[i]);
    return is_open ? "its bits follow the whole batch, and the last call is cut short" : NULL;
}

static const char *other_mode_of(const search *s, const moe4_bit_match *match) {
    if (!s->subject->args->weights ||
        (match->of_calls && is_near(s, match->differing / s->subject->tokens)))
        return NULL;
    for (const contender *c = s->contenders; c < s->contenders + s->count; c++)
        if (peer_of(c) && peer_of(c)->row->kernel->other_mode)
            return peer_of(c)->row->kernel->other_mode;
    return NULL;
}

/* No recipe gives a value that bf16 lacks. */
static bool may_be_near(const search *s, int64_t token) {
    int64_t width = s->subject->width, others = 0;
    for (const double *y = s->subject->y + token * width; width--; y++)
        others += !moe4_have_same_bits(*y, moe4_f32_to_bf16((float)*y));
    return is_near(s, others);
}

static moe4_status run_search(search *s, moe4_layer_desc desc, moe4_pool *pool,
                              moe4_bit_match *match) {
    const moe4_subject *subject = s->subject;
    MOE4_TRY(moe4_rerun_open(subject, pool, &s->rerun));
    *match = (moe4_bit_match){.calls = s->rerun.calls, .call_count = s->rerun.call_count};
    int64_t token = telling_token(s, 0, subject->tokens), least;
    if (!s->name && !may_be_near(s, token))
        return MOE4_OK;
    MOE4_TRY(moe4_layer_create(subject->layer->device, &desc, &s->plain));
    MOE4_TRY(list_contenders(s, desc));
    s->y = MOE4_TAKE(s->pool, uint16_t, subject->tokens * subject->width);
    match->exact = MOE4_TAKE(pool, const moe4_variant *, s->count);
    MOE4_TRY(moe4_pool_check(s->pool));
    MOE4_TRY(moe4_pool_check(pool));
    MOE4_TRY(probe_each(s, NULL, token, &least));
    if (s->name && !is_near(s, least)) /* that token may be the one at fault */
        MOE4_TRY(
            probe_each(s, NULL, telling_token(s, subject->tokens / 2, subject->tokens), &least));
    for (contender *c = s->contenders; c < s->contenders + s->count; c++)
        if (is_worth_running(s, c, least) || (s->name && !match->of_calls && c->probed == least))
            MOE4_TRY(try_family(s, c, least, pool, match));
    match->doubt = match->of_calls ? doubt_of(s, match) : NULL;
    match->other_mode = other_mode_of(s, match);
    return MOE4_OK;
}

moe4_status moe4_find_match(const moe4_subject *subject, moe4_layer_desc desc, const char *name,
                            moe4_pool *pool, moe4_bit_match *match) {
    if (subject->args->without_shared)
        desc.shared = NULL;
    if (subject->args->without_shared || subject->shared_weights)
        desc.shared_gate = NULL;
    moe4_pool scratch = {0};
    search s = {.subject = subject, .name = name, .pool = &scratch};
    moe4_status status = run_search(&s, desc, pool, match);
    for (int i = 0; i < s.count; i++)
        moe4_layer_destroy(s.contenders[i].owned);
    moe4_layer_destroy(s.plain);
    return moe4_pool_release(&scratch, status);
}
