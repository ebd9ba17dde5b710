/* A token's y depends only on the benches of its own routes. So each token's *choices* are listed
 * first: the outcomes of its routes that together give its y. Then a seating is sought that makes
 * one choice for every token. */
#include "cpu/marlin/nearest.h"

#include "common/base/error.h"
#include "cpu/combine.h"
#include "cpu/marlin/seating.h"
#include "cpu/peers/peer.h"

#include <stdlib.h>

enum {
    CHUNK_BYTES = 32 << 20, /* of the d that are computed together */
    MOST_FAULTS = 2,        /* in a token that still counts as explained */
    MOST_WRONG_TOKENS = 8,  /* that are not, before the candidate counts as another kernel's */
    MOST_TRIES = 1 << 18,   /* of a token's outcomes */
    MOST_GUESSES = 1 << 12  /* of tokens' choices, beside one for each token */
};

typedef struct choices {
    uint16_t *outcomes; /* [count, top_k] */
    size_t count;       /* 0: the token takes any seats */
} choices;

typedef struct search {
    const moe4_call *call;
    const uint16_t *candidate;
    int64_t tokens, top_k, hidden;
    moe4_peer_call peer;
    moe4_seating seating;
    choices *choices;
    int64_t wrong_tokens, guesses_left;
} search;

static moe4_status lack_memory(void) {
    return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for the orders of Marlin's routes");
}

static moe4_status give_up(void) {
    return MOE4_FAIL(
        MOE4_ERROR_UNSUPPORTED,
        "Marlin's atomics leave too many possible results to search: judge a call of fewer tokens");
}

static moe4_seated_route *routes_of(const search *s, int64_t token) {
    return s->seating.routes + token * s->top_k;
}

/* ---- One token's choices ---- */

typedef struct token_search {
    const search *s;
    int64_t token, tries;
    const moe4_seated_route *routes;
    const uint16_t *d[MOE4_MAX_TOP_K]; /* [benches, hidden] */
    /* The columns in which benches differ, by the last slot in which they do. */
    int32_t *columns, ends[MOE4_MAX_TOP_K];
    uint16_t outcomes[MOE4_MAX_TOP_K];
    choices *found;
} token_search;

static void find_outcomes(const token_search *t, int slot) {
    const moe4_seated_route *route = &t->routes[slot];
    int64_t hidden = t->s->hidden;
    for (int bench = 0; bench < route->bench_count; bench++) {
        int first = 0;
        while (memcmp(t->d[slot] + first * hidden, t->d[slot] + bench * hidden,
                      (size_t)hidden * sizeof(uint16_t)) != 0)
            first++;
        route->options[bench].outcome = (uint16_t)first;
    }
}

static int last_varying_slot(const token_search *t, int64_t column) {
    for (int slot = (int)t->s->top_k - 1; slot >= 0; slot--)
        for (int bench = 1; bench < t->routes[slot].bench_count; bench++)
            if (t->d[slot][bench * t->s->hidden + column] != t->d[slot][column])
                return slot;
    return -1;
}

static bool is_right(const token_search *t, int64_t column) {
    const search *s = t->s;
    moe4_peer_routes routes = {.count = (int)s->top_k};
    for (int slot = 0; slot < routes.count; slot++) {
        routes.is_held[slot] = t->routes[slot].bench_count;
        if (routes.is_held[slot])
            routes.d[slot] = moe4_bf16_to_f32(t->d[slot][t->outcomes[slot] * s->hidden + column]);
    }
    moe4_shared_term shared = moe4_shared_term_from(s->call->shared, t->token, s->hidden);
    return moe4_peer_output(&s->peer, &routes, &shared, column) ==
           s->candidate[t->token * s->hidden + column];
}

/* Returns the number of the other columns that are wrong, as they are in every order. */
static int64_t sort_columns(token_search *t) {
    int32_t *slots = t->columns + t->s->hidden, count = 0;
    int64_t wrong = 0;
    for (int32_t column = 0; column < t->s->hidden; column++) {
        slots[column] = last_varying_slot(t, column);
        wrong += slots[column] < 0 && !is_right(t, column);
    }
    for (int slot = 0; slot < t->s->top_k; slot++) {
        for (int32_t column = 0; column < t->s->hidden; column++)
            if (slots[column] == slot)
                t->columns[count++] = column;
        t->ends[slot] = count;
    }
    return wrong;
}

static moe4_status add_choice(const token_search *t) {
    choices *found = t->found;
    size_t bytes = (size_t)t->s->top_k * sizeof *found->outcomes;
    if (!(found->count & (found->count - 1))) {
        uint16_t *grown = realloc(found->outcomes, (2 * found->count + 1) * bytes);
        if (!grown)
            return lack_memory();
        found->outcomes = grown;
    }
    memcpy((char *)found->outcomes + found->count++ * bytes, t->outcomes, bytes);
    return MOE4_OK;
}

/* Adds each choice from `slot` on that leaves no more than `faults` columns wrong. */
// NOLINTNEXTLINE(misc-no-recursion)
static moe4_status try_outcomes(token_search *t, int slot, int faults) {
    if (slot == t->s->top_k)
        return add_choice(t);
    const moe4_seated_route *route = &t->routes[slot];
    if (!route->bench_count)
        return try_outcomes(t, slot + 1, faults);
    for (int bench = 0; bench < route->bench_count; bench++) {
        if (route->options[bench].outcome != bench)
            continue;
        if (++t->tries > MOST_TRIES)
            return give_up();
        t->outcomes[slot] = (uint16_t)bench;
        int left = faults;
        for (int32_t i = slot ? t->ends[slot - 1] : 0; i < t->ends[slot] && left >= 0; i++)
            left -= !is_right(t, t->columns[i]);
        if (left >= 0)
            MOE4_TRY(try_outcomes(t, slot + 1, left));
    }
    return MOE4_OK;
}

/* `d` has a row for each bench of each of the token's routes, and `columns` room for two rows. */
static moe4_status list_choices(search *s, int64_t token, const uint16_t *d, int32_t *columns) {
    token_search t = {s, token, .routes = routes_of(s, token), .columns = columns,
                      .found = &s->choices[token]};
    for (int slot = 0; slot < s->top_k; d += t.routes[slot++].bench_count * s->hidden) {
        t.d[slot] = d;
        find_outcomes(&t, slot);
    }
    for (int64_t faults = 0, wrong = sort_columns(&t);
         wrong + faults <= MOST_FAULTS && !t.found->count; faults++)
        MOE4_TRY(try_outcomes(&t, 0, (int)faults));
    s->wrong_tokens += !t.found->count;
    return MOE4_OK;
}

/* ---- Every option's d ---- */

/* 0 if none of its routes has more than one. */
static int64_t count_options(const search *s, int64_t token) {
    int64_t options = 0;
    bool is_free = false;
    for (int slot = 0; slot < s->top_k; slot++) {
        options += routes_of(s, token)[slot].bench_count;
        is_free |= routes_of(s, token)[slot].bench_count > 1;
    }
    return is_free ? options : 0;
}

/* Some tokens' options, each as a token of one route. */
typedef struct chunk {
    int64_t first_token, end_token, options;
    uint16_t *x, *d;
    int32_t *ids, *row_blocks, *columns;
    float *weights;
} chunk;

static void gather(const search *s, const chunk *c) {
    void *const *given = s->call->tensors;
    int64_t at = 0;
    for (int64_t token = c->first_token; token < c->end_token; token++) {
        int64_t end = at + count_options(s, token);
        for (int64_t i = token * s->top_k; at < end; i++)
            for (int bench = 0; bench < s->seating.routes[i].bench_count; bench++, at++) {
                memcpy(c->x + at * s->hidden,
                       (const uint16_t *)given[MOE4_LAYER_X] + token * s->hidden,
                       (size_t)s->hidden * sizeof *c->x);
                c->ids[at] = ((const int32_t *)given[MOE4_LAYER_IDS])[i];
                c->weights[at] = ((const float *)given[MOE4_LAYER_WEIGHTS])[i];
                c->row_blocks[at] = s->seating.routes[i].benches[bench].row_block;
            }
    }
}

static moe4_status search_chunk(search *s, const chunk *c) {
    moe4_call call = {.op = MOE4_OP_EXPERTS,
                      .layer = s->call->layer,
                      .dims = {[MOE4_DIM_TOKENS] = c->options, [MOE4_DIM_TOP_K] = 1},
                      .tensors = {[MOE4_LAYER_X] = c->x,
                                  [MOE4_LAYER_IDS] = c->ids,
                                  [MOE4_LAYER_WEIGHTS] = c->weights,
                                  [MOE4_LAYER_D] = c->d}};
    moe4_peer_call peer = s->peer;
    peer.marlin.batch.blocks = c->row_blocks;
    gather(s, c);
    MOE4_TRY(moe4_run_peer(&call, &peer));
    const uint16_t *d = c->d;
    for (int64_t token = c->first_token; token < c->end_token; token++) {
        if (count_options(s, token))
            MOE4_TRY(list_choices(s, token, d, c->columns));
        d += count_options(s, token) * s->hidden;
    }
    return MOE4_OK;
}

static moe4_status search_from(search *s, int64_t *token) {
    chunk c = {.first_token = *token};
    while (*token < s->tokens && c.options * s->hidden * (int64_t)sizeof *c.d < CHUNK_BYTES)
        c.options += count_options(s, (*token)++);
    c.end_token = *token;
    if (!c.options)
        return MOE4_OK;
    size_t options = (size_t)c.options, hidden = (size_t)s->hidden;
    c.x = malloc(options * hidden * sizeof *c.x);
    c.d = malloc(options * hidden * sizeof *c.d);
    c.ids = malloc(options * sizeof *c.ids);
    c.row_blocks = malloc(options * sizeof *c.row_blocks);
    c.weights = malloc(options * sizeof *c.weights);
    c.columns = malloc(2 * hidden * sizeof *c.columns);
    bool allocated = c.x && c.d && c.ids && c.row_blocks && c.weights && c.columns;
    moe4_status status = allocated ? search_chunk(s, &c) : lack_memory();
    free(c.x);
    free(c.d);
    free(c.ids);
    free(c.row_blocks);
    free(c.weights);
    free(c.columns);
    return status;
}

/* ---- A choice for every token ---- */

/* Allows each of the token's routes the outcomes that it has in some of `count` choices. */
static void allow(const search *s, int64_t token, const uint16_t *outcomes, size_t count) {
    for (int slot = 0; count && slot < s->top_k; slot++) {
        const moe4_seated_route *route = &routes_of(s, token)[slot];
        for (moe4_seat_option *option = route->options;
             option < route->options + route->bench_count; option++) {
            option->is_allowed = false;
            for (size_t i = 0; i < count && !option->is_allowed; i++)
                option->is_allowed = outcomes[(int64_t)i * s->top_k + slot] == option->outcome;
        }
    }
}

static bool has_made_a_choice(const search *s, int64_t token) {
    const choices *listed = &s->choices[token];
    uint16_t outcomes[MOE4_MAX_TOP_K] = {0};
    for (int slot = 0; slot < s->top_k; slot++) {
        const moe4_seated_route *route = &routes_of(s, token)[slot];
        if (route->bench_count)
            outcomes[slot] = route->options[route->bench].outcome;
    }
    for (size_t i = 0; i < listed->count; i++)
        if (memcmp(listed->outcomes + (int64_t)i * s->top_k, outcomes,
                   (size_t)s->top_k * sizeof *outcomes) == 0)
            return true;
    return !listed->count;
}

/* The matching sees each route alone, so it may mix a token's choices. Those are then tried in
 * turn. */
// NOLINTNEXTLINE(misc-no-recursion)
static bool seat_all(search *s) {
    if (!moe4_seating_match(&s->seating))
        return false;
    int64_t token = 0;
    while (token < s->tokens && has_made_a_choice(s, token))
        token++;
    if (token == s->tokens)
        return true;
    const choices *listed = &s->choices[token];
    for (size_t i = 0; i < listed->count && s->guesses_left-- > 0; i++) {
        allow(s, token, listed->outcomes + (int64_t)i * s->top_k, 1);
        if (seat_all(s))
            return true;
    }
    allow(s, token, listed->outcomes, listed->count);
    return false;
}

static int64_t count_differences(const search *s, int64_t token) {
    const uint16_t *y = s->call->tensors[MOE4_LAYER_Y];
    int64_t count = 0;
    for (int64_t i = token * s->hidden; i < (token + 1) * s->hidden; i++)
        count += y[i] != s->candidate[i];
    return count;
}

static moe4_status find_order(search *s) {
    moe4_marlin_plan *plan = &s->peer.marlin;
    MOE4_TRY(moe4_run_peer(s->call, &s->peer));
    size_t bytes = (size_t)(s->tokens * s->hidden) * sizeof *s->candidate;
    if (!plan->batch.uses_atomics ||
        memcmp(s->call->tensors[MOE4_LAYER_Y], s->candidate, bytes) == 0)
        return MOE4_OK;
    MOE4_TRY(moe4_seating_create(s->call->layer, &plan->batch, plan->products,
                                 s->call->tensors[MOE4_LAYER_IDS], &s->seating));
    bool may_improve = false;
    for (int64_t token = 0; token < s->tokens; token++) {
        if (count_options(s, token))
            may_improve |= count_differences(s, token) > 0;
        else
            s->wrong_tokens += count_differences(s, token) > MOST_FAULTS;
    }
    for (int64_t token = 0;
         may_improve && token < s->tokens && s->wrong_tokens <= MOST_WRONG_TOKENS;)
        MOE4_TRY(search_from(s, &token));
    if (!may_improve || s->wrong_tokens > MOST_WRONG_TOKENS)
        return MOE4_OK;

    for (int64_t token = 0; token < s->tokens; token++)
        allow(s, token, s->choices[token].outcomes, s->choices[token].count);
    if (!seat_all(s) && s->guesses_left < 0)
        return give_up();
    moe4_seating_match(&s->seating);
    moe4_seating_finish(&s->seating, plan->batch.blocks);
    return moe4_run_peer(s->call, &s->peer);
}

moe4_status moe4_marlin_nearest(const moe4_call *call, const uint16_t *candidate) {
    int64_t tokens = call->dims[MOE4_DIM_TOKENS];
    search s = {call,
                candidate,
                tokens,
                call->dims[MOE4_DIM_TOP_K],
                call->layer->hidden,
                .choices = calloc((size_t)tokens + 1, sizeof *s.choices),
                .guesses_left = MOST_GUESSES + tokens};
    moe4_status status = s.choices ? moe4_peer_call_of(call, &s.peer) : lack_memory();
    if (status == MOE4_OK)
        status = find_order(&s);
    for (int64_t token = 0; s.choices && token < tokens; token++)
        free(s.choices[token].outcomes);
    free(s.choices);
    moe4_seating_free(&s.seating);
    moe4_peer_call_close(&s.peer);
    return status;
}
