#include "fuzz/draw.h"

#include "common/core/check.h"
#include "golden/random.h"

/* The most products in a case, which bounds the oracle's time. */
enum { MAX_PRODUCTS = 1 << 24, BLOCK = MOE4_WIDTH_MULTIPLE };

static bool one_in(moe4_stream *s, uint32_t n) {
    return moe4_draw_below(s, n) == 0;
}

/* Each octave from `low` to `high` is as likely as the next. */
static int log_uniform(moe4_stream *s, int low, int high) {
    int octaves = 0;
    while (low << (octaves + 1) < high)
        octaves++;
    int from = low << moe4_draw_between(s, 0, octaves);
    return moe4_draw_between(s, from, 2 * from < high ? 2 * from : high);
}

static int round_about(moe4_stream *s, int edge) {
    return edge + moe4_draw_between(s, -1, 1);
}

/* Any row of a table, but most often the first, which is the default. */
static int favour_first(moe4_stream *s, int rows) {
    return one_in(s, 4) ? 0 : moe4_draw_between(s, 0, rows - 1);
}

static int width(moe4_stream *s, int low, int high) {
    return BLOCK * moe4_draw_between(s, low / BLOCK, high / BLOCK);
}

/* One or two whole tiles, a block short or with a tail. Kernels take K and rows in 64, 128 and 256,
 * and gate and up are interleaved, which halves those for I. */
static int edge_width(moe4_stream *s) {
    int tile = 32 << moe4_draw_between(s, 0, 3);
    int whole = tile * moe4_draw_between(s, 1, 2);
    return whole + BLOCK * moe4_draw_between(s, -1, 3);
}

static void small_widths(moe4_stream *s, moe4_case_spec *spec, int most) {
    spec->hidden = width(s, BLOCK, most);
    spec->intermediate = width(s, BLOCK, most);
}

static void widen_one(moe4_stream *s, moe4_case_spec *spec, int to) {
    *(one_in(s, 2) ? &spec->hidden : &spec->intermediate) = to;
}

static void set_routes(moe4_stream *s, moe4_case_spec *spec, int routes, int most_top_k) {
    spec->top_k = log_uniform(s, 1, most_top_k);
    spec->tokens = (routes + spec->top_k - 1) / spec->top_k;
}

/* With k = E every expert gets exactly one route a token, unless the kind of routes says other. */
static void set_routes_an_expert(moe4_stream *s, moe4_case_spec *spec, int routes) {
    small_widths(s, spec, 32);
    if (one_in(s, 6))
        widen_one(s, spec, edge_width(s));
    spec->experts = one_in(s, 2) ? 1 : moe4_draw_between(s, 2, 3);
    spec->top_k = one_in(s, 2) ? 1 : spec->experts;
    spec->tokens = routes;
}

static void aim_tiny(moe4_stream *s, moe4_case_spec *spec) {
    small_widths(s, spec, 64);
    spec->experts = moe4_draw_between(s, 1, 8);
    spec->top_k = moe4_draw_between(s, 1, 4);
    spec->tokens = one_in(s, 50) ? 0 : log_uniform(s, 1, 9);
}

static void aim_widths(moe4_stream *s, moe4_case_spec *spec) {
    small_widths(s, spec, 48);
    widen_one(s, spec, edge_width(s));
    if (one_in(s, 4))
        widen_one(s, spec, edge_width(s));
    spec->experts = moe4_draw_between(s, 1, 3);
    set_routes(s, spec, moe4_draw_between(s, 1, 5), 2);
}

static void aim_decode_groups(moe4_stream *s, moe4_case_spec *spec) {
    set_routes_an_expert(s, spec, round_about(s, 8 << moe4_draw_between(s, 0, 3)));
}

static void aim_prefill_chunks(moe4_stream *s, moe4_case_spec *spec) {
    int eights = one_in(s, 5) ? moe4_draw_between(s, 19, 75) : moe4_draw_between(s, 1, 18);
    set_routes_an_expert(s, spec, round_about(s, 8 * eights));
}

/* No bucketing, one block of it, or several. */
static void aim_buckets(moe4_stream *s, moe4_case_spec *spec) {
    spec->hidden = spec->intermediate = BLOCK;
    spec->experts = log_uniform(s, 2, 300);
    int routes =
        one_in(s, 2) ? round_about(s, 64 << moe4_draw_between(s, 0, 7)) : log_uniform(s, 80, 20000);
    set_routes(s, spec, routes, one_in(s, 2) ? 1 : MOE4_MAX_TOP_K);
}

/* A K that takes the rings of shared memory round, and as many rows in the other projection. */
static void aim_long_rows(moe4_stream *s, moe4_case_spec *spec) {
    spec->hidden = spec->intermediate = BLOCK;
    widen_one(s, spec, BLOCK * log_uniform(s, 62, one_in(s, 50) ? MOE4_MAX_WIDTH / BLOCK : 260));
    spec->experts = moe4_draw_between(s, 1, 2);
    set_routes(s, spec, log_uniform(s, 1, one_in(s, 4) ? 48 : 4), 2);
}

/* More tiles than a GPU has multiprocessors, so that a persistent block takes several. */
static void aim_many_tiles(moe4_stream *s, moe4_case_spec *spec) {
    small_widths(s, spec, 32);
    if (one_in(s, 4))
        widen_one(s, spec, width(s, 48, 144));
    spec->experts = moe4_draw_between(s, 130, 400);
    set_routes(s, spec, moe4_draw_between(s, spec->experts, 2 * spec->experts), 16);
}

static void aim_many_experts(moe4_stream *s, moe4_case_spec *spec) {
    spec->hidden = spec->intermediate = BLOCK;
    int experts = one_in(s, 2) ? round_about(s, 32 << moe4_draw_between(s, 0, 7))
                               : log_uniform(s, 16, MOE4_MAX_EXPERTS);
    spec->experts = experts < MOE4_MAX_EXPERTS ? experts : MOE4_MAX_EXPERTS;
    set_routes(s, spec, log_uniform(s, 1, one_in(s, 8) ? 8192 : 512), MOE4_MAX_TOP_K);
}

static void aim_all_at_once(moe4_stream *s, moe4_case_spec *spec) {
    spec->hidden = edge_width(s);
    spec->intermediate = edge_width(s);
    spec->experts = log_uniform(s, 1, 16);
    set_routes(s, spec, log_uniform(s, 8, 400), 8);
}

static const struct {
    const char *name;
    int percent;
    void (*draw)(moe4_stream *s, moe4_case_spec *spec);
} aims[MOE4_AIM_COUNT] = {
    [MOE4_AIM_TINY] = {"tiny", 52, aim_tiny},
    [MOE4_AIM_WIDTHS] = {"widths", 16, aim_widths},
    [MOE4_AIM_DECODE_GROUPS] = {"decode_groups", 10, aim_decode_groups},
    [MOE4_AIM_PREFILL_CHUNKS] = {"prefill_chunks", 9, aim_prefill_chunks},
    [MOE4_AIM_BUCKETS] = {"buckets", 3, aim_buckets},
    [MOE4_AIM_LONG_ROWS] = {"long_rows", 5, aim_long_rows},
    [MOE4_AIM_MANY_TILES] = {"many_tiles", 2, aim_many_tiles},
    [MOE4_AIM_MANY_EXPERTS] = {"many_experts", 2, aim_many_experts},
    [MOE4_AIM_ALL_AT_ONCE] = {"all_at_once", 1, aim_all_at_once},
};

const char *moe4_aim_name(moe4_aim aim) {
    return aims[aim].name;
}

static moe4_aim draw_aim(moe4_stream *s) {
    int left = moe4_draw_between(s, 0, 99);
    int aim = 0;
    while (aim < MOE4_AIM_COUNT - 1 && left >= aims[aim].percent)
        left -= aims[aim++].percent;
    return (moe4_aim)aim;
}

/* Operators with a layer have the most code behind them. */
static moe4_op draw_operator(moe4_stream *s) {
    for (;;) {
        moe4_op op = (moe4_op)moe4_draw_below(s, MOE4_OP_COUNT);
        if (moe4_operators[op]->takes_layer || one_in(s, 8))
            return op;
    }
}

static void draw_layer(moe4_stream *s, moe4_case_spec *spec) {
    spec->variant = &moe4_variants[favour_first(s, moe4_variant_count)];
    spec->gate_up_format = (moe4_format)favour_first(s, MOE4_FORMAT_COUNT);
    spec->down_format =
        one_in(s, 2) ? spec->gate_up_format : (moe4_format)favour_first(s, MOE4_FORMAT_COUNT);
    spec->activation = (moe4_activation)moe4_draw_below(s, MOE4_ACTIVATION_COUNT);
    spec->bias = one_in(s, 3);
    spec->strided = one_in(s, 4);
    if (one_in(s, 4))
        spec->first_expert =
            one_in(s, 8) ? INT32_MAX - spec->experts + 1 : log_uniform(s, 1, MOE4_MAX_EXPERTS);

    int64_t a_token = 3 * spec->hidden * spec->intermediate * spec->top_k;
    if (spec->tokens * a_token > MAX_PRODUCTS)
        spec->tokens = MAX_PRODUCTS / a_token;
}

moe4_drawn moe4_fuzz_draw(uint64_t key) {
    moe4_stream s = {key, 0};
    moe4_drawn drawn = {.key = key};
    moe4_case_spec *spec = &drawn.trial.spec;
    spec->op = draw_operator(&s);
    spec->seed = moe4_draw(&s) >> 32;
    spec->values = (moe4_value_kind)favour_first(&s, MOE4_VALUE_KIND_COUNT);
    drawn.trial.profile = (moe4_profile)moe4_draw_below(&s, MOE4_PROFILE_COUNT);

    if (moe4_op_takes_routes(spec->op)) {
        spec->routes = (moe4_route_kind)favour_first(&s, MOE4_ROUTE_KIND_COUNT);
        drawn.aim = draw_aim(&s);
        aims[drawn.aim].draw(&s, spec);
    } else {
        spec->tokens = log_uniform(&s, 1, one_in(&s, 20) ? 300 : 8);
    }
    if (moe4_operators[spec->op]->takes_layer)
        draw_layer(&s, spec);
    if (moe4_operators[spec->op]->has_schedules)
        drawn.trial.schedule = (moe4_schedule)moe4_draw_below(&s, MOE4_SCHEDULE_COUNT);
    return drawn;
}
