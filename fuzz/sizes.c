/* The sizes of a drawn case. */
#include "common/base/check.h"
#include "common/numeric/e4m3_quantize.h"
#include "fuzz/draw.h"
#include "golden/cases/numbers.h"

/* These bound the time of the generator and of the oracle. */
enum {
    MAX_LAYER_PRODUCTS = 1 << 24,
    MAX_LAYER_WEIGHTS = 1 << 20, /* of one projection */
    MAX_PRODUCTS = 1 << 21,
    MAX_VALUES = 1 << 17
};

enum { STEP = MOE4_WIDTH_MULTIPLE }; /* the columns of a tensor-core step */

int moe4_draw_log_uniform(moe4_stream *s, int low, int high) {
    int octaves = 0;
    while (low << (octaves + 1) < high)
        octaves++;
    int from = low << moe4_draw_between(s, 0, octaves);
    return moe4_draw_between(s, from, 2 * from < high ? 2 * from : high);
}

static int round_about(moe4_stream *s, int edge) {
    return edge + moe4_draw_between(s, -1, 1);
}

static int width(moe4_stream *s, int low, int high) {
    return STEP * moe4_draw_between(s, low / STEP, high / STEP);
}

/* One or two whole tiles, a step short or with a tail. Kernels take K and rows in 64, 128 and 256,
 * and gate and up are interleaved, which halves those for I. */
static int edge_width(moe4_stream *s) {
    int tile = 32 << moe4_draw_between(s, 0, 3);
    int whole = tile * moe4_draw_between(s, 1, 2);
    return whole + STEP * moe4_draw_between(s, -1, 3);
}

static void small_widths(moe4_stream *s, moe4_case_spec *spec, int most) {
    spec->hidden = width(s, STEP, most);
    spec->intermediate = width(s, STEP, most);
}

static void widen_one(moe4_stream *s, moe4_case_spec *spec, int to) {
    *(moe4_one_in(s, 2) ? &spec->hidden : &spec->intermediate) = to;
}

static void set_routes(moe4_stream *s, moe4_case_spec *spec, int routes, int most_top_k) {
    spec->top_k = moe4_draw_log_uniform(s, 1, most_top_k);
    spec->tokens = (routes + spec->top_k - 1) / spec->top_k;
}

/* With k = E every expert gets exactly one route a token, unless the kind of routes says other. */
static void set_routes_an_expert(moe4_stream *s, moe4_case_spec *spec, int routes) {
    small_widths(s, spec, 32);
    if (moe4_one_in(s, 6))
        widen_one(s, spec, edge_width(s));
    spec->experts = moe4_one_in(s, 2) ? 1 : moe4_draw_between(s, 2, 3);
    spec->top_k = moe4_one_in(s, 2) ? 1 : spec->experts;
    spec->tokens = routes;
}

static void aim_tiny(moe4_stream *s, moe4_case_spec *spec) {
    small_widths(s, spec, 64);
    spec->experts = moe4_draw_between(s, 1, 8);
    spec->top_k = moe4_draw_between(s, 1, 4);
    spec->tokens = moe4_one_in(s, 50) ? 0 : moe4_draw_log_uniform(s, 1, 9);
}

static void aim_widths(moe4_stream *s, moe4_case_spec *spec) {
    small_widths(s, spec, 48);
    widen_one(s, spec, edge_width(s));
    if (moe4_one_in(s, 4))
        widen_one(s, spec, edge_width(s));
    spec->experts = moe4_draw_between(s, 1, 3);
    set_routes(s, spec, moe4_draw_between(s, 1, 5), 2);
}

static void aim_decode_groups(moe4_stream *s, moe4_case_spec *spec) {
    set_routes_an_expert(s, spec, round_about(s, 8 << moe4_draw_between(s, 0, 3)));
}

static void aim_prefill_chunks(moe4_stream *s, moe4_case_spec *spec) {
    int eights = moe4_one_in(s, 5) ? moe4_draw_between(s, 19, 75) : moe4_draw_between(s, 1, 18);
    set_routes_an_expert(s, spec, round_about(s, 8 * eights));
}

/* No bucketing, one thread block of it, or several. */
static void aim_buckets(moe4_stream *s, moe4_case_spec *spec) {
    spec->hidden = spec->intermediate = STEP;
    spec->experts = moe4_draw_log_uniform(s, 2, 300);
    int routes = moe4_one_in(s, 2) ? round_about(s, 64 << moe4_draw_between(s, 0, 7))
                                   : moe4_draw_log_uniform(s, 80, 20000);
    set_routes(s, spec, routes, moe4_one_in(s, 2) ? 1 : MOE4_MAX_TOP_K);
}

/* A K that takes the rings of shared memory round, and as many rows in the other projection. */
static void aim_long_rows(moe4_stream *s, moe4_case_spec *spec) {
    spec->hidden = spec->intermediate = STEP;
    widen_one(s, spec,
              STEP *
                  moe4_draw_log_uniform(s, 62, moe4_one_in(s, 50) ? MOE4_MAX_WIDTH / STEP : 260));
    spec->experts = moe4_draw_between(s, 1, 2);
    set_routes(s, spec, moe4_draw_log_uniform(s, 1, moe4_one_in(s, 4) ? 48 : 4), 2);
}

/* More tiles than a GPU has multiprocessors, so that a persistent CTA takes several. */
static void aim_many_tiles(moe4_stream *s, moe4_case_spec *spec) {
    small_widths(s, spec, 32);
    if (moe4_one_in(s, 4))
        widen_one(s, spec, width(s, 48, 144));
    spec->experts = moe4_draw_between(s, 130, 400);
    set_routes(s, spec, moe4_draw_between(s, spec->experts, 2 * spec->experts), 16);
}

static void aim_many_experts(moe4_stream *s, moe4_case_spec *spec) {
    spec->hidden = spec->intermediate = STEP;
    int experts = moe4_one_in(s, 2) ? round_about(s, 32 << moe4_draw_between(s, 0, 7))
                                    : moe4_draw_log_uniform(s, 16, MOE4_MAX_EXPERTS);
    spec->experts = experts < MOE4_MAX_EXPERTS ? experts : MOE4_MAX_EXPERTS;
    set_routes(s, spec, moe4_draw_log_uniform(s, 1, moe4_one_in(s, 8) ? 8192 : 512),
               MOE4_MAX_TOP_K);
}

static void aim_all_at_once(moe4_stream *s, moe4_case_spec *spec) {
    spec->hidden = edge_width(s);
    spec->intermediate = edge_width(s);
    spec->experts = moe4_draw_log_uniform(s, 1, 16);
    set_routes(s, spec, moe4_draw_log_uniform(s, 8, 400), 8);
}

const moe4_aim_row moe4_aims[MOE4_AIM_COUNT] = {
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

static moe4_aim draw_aim(moe4_stream *s) {
    int left = moe4_draw_between(s, 0, 99);
    int aim = 0;
    while (aim < MOE4_AIM_COUNT - 1 && left >= moe4_aims[aim].percent)
        left -= moe4_aims[aim++].percent;
    return (moe4_aim)aim;
}

bool moe4_op_has_aim(moe4_op op) {
    return moe4_op_takes_dim(op, MOE4_DIM_HIDDEN) || moe4_op_takes_dim(op, MOE4_DIM_EXPERTS);
}

/* The aims think in steps of 16 columns. Operators may take any width, or only whole groups. */
static void adapt_width(moe4_stream *s, moe4_case_spec *spec, moe4_dim dim) {
    int64_t size = moe4_spec_dim(spec, dim), multiple = moe4_spec_limits(spec, dim).multiple;
    if (!moe4_op_takes_dim(spec->op, dim))
        size = 1;
    else if (multiple < STEP)
        size -= moe4_one_in(s, 2) ? 8 * moe4_draw_between(s, 0, 1) : moe4_draw_between(s, 0, 15);
    else if (size <= 3 * STEP && moe4_one_in(s, 3))
        size = size / STEP * multiple;
    moe4_spec_set_dim(spec, dim, size);
}

/* Most aims have rows of less than a segment, which would never be promoted twice. */
static void add_segments(moe4_stream *s, moe4_aim aim, int64_t *width) {
    if (*width <= MOE4_SEGMENT_COLUMNS && moe4_one_in(s, aim == MOE4_AIM_TINY ? 2 : 6))
        *width += MOE4_SEGMENT_COLUMNS * moe4_draw_between(s, 1, 2);
}

/* An operator without slots takes the routes as its rows, and routing wants many experts. */
static void adapt_routes(moe4_stream *s, moe4_case_spec *spec) {
    if (!moe4_op_takes_dim(spec->op, MOE4_DIM_TOP_K)) {
        spec->tokens *= spec->top_k;
        spec->top_k = 1;
    }
    if (!moe4_op_takes_dim(spec->op, MOE4_DIM_EXPERTS))
        spec->experts = 1;
    if (moe4_op_has_input(spec->op, MOE4_MEANS_LOGITS) && moe4_one_in(s, 2)) {
        spec->experts = moe4_draw_log_uniform(s, 8, 1100);
        spec->top_k = moe4_draw_log_uniform(s, 1, MOE4_MAX_TOP_K);
    }
}

static int64_t at_most(int64_t count, int64_t budget, int64_t each) {
    int64_t most = budget > each ? budget / each : 1;
    return count < most ? count : most;
}

static void keep_small(moe4_case_spec *spec) {
    bool has_layer = moe4_operators[spec->op]->takes_layer;
    bool multiplies = moe4_op_takes_dim(spec->op, MOE4_DIM_INTERMEDIATE);
    int64_t matrix = spec->hidden * spec->intermediate, a_token = matrix * spec->top_k;
    if (multiplies)
        spec->experts =
            (int32_t)at_most(spec->experts, has_layer ? MAX_LAYER_WEIGHTS : MAX_VALUES, matrix);
    if (has_layer)
        spec->tokens = at_most(spec->tokens, MAX_LAYER_PRODUCTS, 3 * a_token);
    else
        spec->tokens = at_most(spec->tokens, multiplies ? MAX_PRODUCTS : MAX_VALUES, a_token);
    if (moe4_op_has_input(spec->op, MOE4_MEANS_LOGITS) ||
        moe4_op_takes(spec->op, MOE4_TAKES_ROUTER))
        spec->tokens = at_most(spec->tokens, MAX_VALUES, spec->experts);
}

moe4_aim moe4_draw_sizes(moe4_stream *s, moe4_case_spec *spec) {
    if (!moe4_op_has_aim(spec->op)) {
        spec->tokens = moe4_draw_log_uniform(s, 1, moe4_one_in(s, 20) ? 300 : 8);
        return MOE4_AIM_TINY;
    }
    moe4_aim aim = draw_aim(s);
    moe4_aims[aim].draw(s, spec);
    adapt_routes(s, spec);
    adapt_width(s, spec, MOE4_DIM_HIDDEN);
    adapt_width(s, spec, MOE4_DIM_INTERMEDIATE);
    if (moe4_spec_has_e4m3_inputs(spec)) {
        add_segments(s, aim, &spec->hidden);
        add_segments(s, aim, &spec->intermediate);
    }
    moe4_spec_fit(spec);
    keep_small(spec);
    moe4_spec_fit(spec);
    return aim;
}
