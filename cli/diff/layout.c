/* Finding a tensor's elements by stage, token, route and channel. */
#include "cli/diff/difference.h"

typedef enum stage_kind {
    TOKEN_ROWS,    /* [T, width] */
    COMBINED_ROWS, /* the same, summed over the token's routes */
    LOGIT_ROWS,
    TOKEN_VALUES, /* [T] */
    ROUTE_VALUES, /* [T, k] */
    ROUTE_ROWS,   /* [T, k, width] */
    OTHER
} stage_kind;

static const struct {
    const char *name;
    stage_kind kind;
} stages[] = {{"x", TOKEN_ROWS},           {"router_x", TOKEN_ROWS},
              {"token_ids", TOKEN_VALUES}, {"router_input", TOKEN_ROWS},
              {"logits", LOGIT_ROWS},      {"ids", ROUTE_VALUES},
              {"weights", ROUTE_VALUES},   {"shared_logit", TOKEN_VALUES},
              {"shared_d", TOKEN_ROWS},    {"unnormed_x", TOKEN_ROWS},
              {"latent_x", TOKEN_ROWS},    {"gate_input", ROUTE_ROWS},
              {"up_input", ROUTE_ROWS},    {"g", ROUTE_ROWS},
              {"u", ROUTE_ROWS},           {"h", ROUTE_ROWS},
              {"down_input", ROUTE_ROWS},  {"d", ROUTE_ROWS},
              {"normed_d", ROUTE_ROWS},    {"latent_y", COMBINED_ROWS},
              {"normed_y", COMBINED_ROWS}, {"unnormed_y", COMBINED_ROWS},
              {"y", COMBINED_ROWS}};

enum { STAGE_COUNT = MOE4_COUNT_OF(stages) };

int moe4_stage_order(const char *name) {
    int order = 0;
    while (order < STAGE_COUNT && strcmp(name, stages[order].name) != 0)
        order++;
    return order;
}

bool moe4_is_stage(const char *name) {
    return moe4_stage_order(name) < STAGE_COUNT;
}

static int64_t count_of(const moe4_tensor *tensor) {
    return (int64_t)(tensor->bytes * 8 / (size_t)moe4_dtypes[tensor->dtype].bits);
}

/* Counted from the last, which is 1. An axis that the tensor lacks has one element. */
static int64_t extent(const moe4_tensor *tensor, int from_last) {
    return tensor->rank >= from_last ? tensor->shape[tensor->rank - from_last] : 1;
}

static bool are_ids(const moe4_tensor *ids) {
    return ids && ids->bytes && ids->dtype != MOE4_C64 && !moe4_number_types[ids->dtype].is_float &&
           extent(ids, 1) <= MOE4_MAX_TOP_K;
}

static void add_routes(moe4_layout *layout, const moe4_tensor *ids) {
    if (!are_ids(ids) || count_of(ids) != layout->rows * extent(ids, 1) ||
        (layout->has_slots && extent(ids, 1) != layout->slots))
        return;
    layout->ids = ids;
    layout->top_k = extent(ids, 1);
    for (int64_t route = 0; route < count_of(ids); route++)
        if (moe4_layout_expert(layout, route) >= layout->experts)
            layout->experts = moe4_layout_expert(layout, route) + 1;
}

moe4_layout moe4_layout_of_tensor(const char *name, const moe4_tensor *tensor,
                                  const moe4_tensor *ids) {
    stage_kind kind = moe4_is_stage(name) ? stages[moe4_stage_order(name)].kind : OTHER;
    if (kind == ROUTE_ROWS && tensor->rank < 3) /* its rows may be in any order */
        kind = OTHER;
    moe4_layout layout = {.row_name = kind == OTHER ? "row" : "token",
                          .column_name = kind == OTHER        ? "column"
                                         : kind == LOGIT_ROWS ? "expert"
                                                              : "channel",
                          .has_slots = kind == ROUTE_VALUES || kind == ROUTE_ROWS,
                          .has_columns = kind != TOKEN_VALUES && kind != ROUTE_VALUES};
    if (count_of(tensor) == 0)
        return layout;
    layout.columns = layout.has_columns ? extent(tensor, 1) : 1;
    layout.slots = layout.has_slots ? extent(tensor, layout.has_columns ? 2 : 1) : 1;
    layout.rows = count_of(tensor) / layout.columns / layout.slots;
    if (layout.has_slots || kind == COMBINED_ROWS)
        add_routes(&layout, ids);
    return layout;
}

int32_t moe4_layout_expert(const moe4_layout *layout, int64_t route) {
    double id = moe4_element_value(layout->ids, (size_t)route);
    return id >= 0 && id < MOE4_MAX_EXPERTS ? (int32_t)id : -1;
}

moe4_text moe4_layout_place(const moe4_layout *layout, int64_t index) {
    int64_t line = index / layout->columns;
    moe4_text place = MOE4_TEXT("%s %" PRId64, layout->row_name, line / layout->slots);
    if (layout->has_slots)
        moe4_append(&place, ", slot %" PRId64, line % layout->slots);
    if (layout->has_slots && layout->ids && moe4_layout_expert(layout, line) >= 0)
        moe4_append(&place, " (expert %" PRId32 ")", moe4_layout_expert(layout, line));
    if (layout->has_columns)
        moe4_append(&place, ", %s %" PRId64, layout->column_name, index % layout->columns);
    return place;
}

/* Across dtypes, a NaN equals a NaN, and only floats have a -0. */
static bool are_equal(const moe4_difference *d, const moe4_element_pair *pair) {
    if (d->a.dtype == d->b.dtype)
        return pair->a_bits == pair->b_bits;
    if (pair->a != pair->b)
        return isnan(pair->a) && isnan(pair->b);
    return !moe4_number_types[d->a.dtype].is_float || !moe4_number_types[d->b.dtype].is_float ||
           !signbit(pair->a) == !signbit(pair->b);
}

moe4_element_pair moe4_difference_at(const moe4_difference *d, int64_t index) {
    moe4_element_pair pair = {.index = index,
                              .a_bits = moe4_element_bits(&d->a, (size_t)index),
                              .b_bits = moe4_element_bits(&d->b, (size_t)index)};
    pair.a = moe4_value_of_bits(d->a.dtype, pair.a_bits);
    pair.b = moe4_value_of_bits(d->b.dtype, pair.b_bits);
    pair.differs = !are_equal(d, &pair);
    if (pair.differs && isfinite(pair.a) && isfinite(pair.b)) {
        long double distance = fabsl(pair.a - pair.b);
        pair.distance = distance < DBL_MAX ? (double)distance : DBL_MAX;
        pair.ulps = moe4_number_types[d->ulp_dtype].is_float
                        ? moe4_ulps_between(d->ulp_dtype, (double)pair.a, (double)pair.b)
                        : pair.distance;
    } else if (pair.differs) {
        pair.distance = pair.ulps = INFINITY;
    }
    return pair;
}

int moe4_difference_coordinates(const moe4_difference *difference, int64_t index,
                                int64_t coordinates[MOE4_MAX_RANK]) {
    const moe4_tensor *tensor = moe4_indexed_tensor(difference);
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        coordinates[axis] = index % tensor->shape[axis];
        index /= tensor->shape[axis];
    }
    return tensor->rank;
}
