/* No case here may depend on how many rows a table has, or a new row would change the old ones. */
#include "golden/catalog.h"

typedef struct walk {
    moe4_catalog_fn *visit;
    void *context;
} walk;

typedef struct sizes {
    int64_t tokens;
    int32_t top_k;
    int32_t experts;
    int64_t hidden;
    int64_t intermediate;
} sizes;

/* No size is a multiple of a tile, and there is an expert for each part that a kind hands out. */
static const sizes usual = {19, 3, 5, 176, 80};
static const sizes tiny = {5, 2, 4, 32, 16};

static moe4_status add(const walk *w, moe4_case_spec spec, sizes s, bool whole) {
    char name[MOE4_SPEC_NAME_SIZE];
    spec.tokens = s.tokens;
    spec.top_k = s.top_k;
    spec.experts = s.experts;
    spec.hidden = s.hidden;
    spec.intermediate = s.intermediate;
    moe4_spec_name(&spec, name);
    return w->visit(w->context, &(moe4_golden_source){.name = name, .spec = spec, .whole = whole});
}

static moe4_status add_value_kinds(const walk *w, moe4_case_spec spec) {
    const sizes all_pairs = {64, 2, 2, 64, 64};
    for (spec.values = 0; spec.values < MOE4_VALUE_KIND_COUNT; spec.values++) {
        /* Counting from 0 would give a small case only subnormals. */
        spec.first_token = spec.values == MOE4_VALUES_EVERY_GATE ? 1016 : 0;
        MOE4_TRY(add(w, spec, spec.values == MOE4_VALUES_SCALES ? all_pairs : usual, false));
    }
    return MOE4_OK;
}

static moe4_status add_route_kinds(const walk *w, moe4_case_spec spec) {
    const sizes many_routes = {150, 4, 11, 48, 32};
    spec.first_expert = 3;
    for (spec.routes = 0; spec.routes < MOE4_ROUTE_KIND_COUNT; spec.routes++)
        MOE4_TRY(add(w, spec, many_routes, false));
    return MOE4_OK;
}

static moe4_status add_sizes(const walk *w, moe4_case_spec spec) {
    static const sizes edges[] = {
        {0, 2, 4, 64, 64},
        {1, 1, 1, 16, 16},
        {33, 2, 4, 16, 16},
        {33, 2, 4, 128, 176},
        {9, 2, 3, 1040, 272},
        {8192, 2, 16, 16, 32},
        {9, MOE4_MAX_TOP_K, MOE4_MAX_EXPERTS, 16, 16},
        {2, 1, 2, MOE4_MAX_WIDTH, 16},
        {2, 1, 2, 32, MOE4_MAX_WIDTH},
    };
    for (size_t i = 0; i < sizeof edges / sizeof *edges; i++)
        MOE4_TRY(add(w, spec, edges[i], false));
    spec.strided = true;
    return add(w, spec, (sizes){7, 2, 3, 80, 48}, false);
}

static moe4_status add_activations(const walk *w, moe4_case_spec spec) {
    for (spec.activation = 0; spec.activation < (int)MOE4_ACTIVATION_COUNT; spec.activation++) {
        moe4_case_spec biased = spec, every_gate = spec;
        biased.bias = true;
        every_gate.values = MOE4_VALUES_EVERY_GATE;
        MOE4_TRY(add_value_kinds(w, spec));
        MOE4_TRY(add(w, biased, tiny, true));
        /* The other operators on a layer are parts of this one. */
        if (spec.op != MOE4_OP_FORWARD || spec.gate_up_format != spec.down_format)
            continue;
        MOE4_TRY(add_value_kinds(w, biased));
        MOE4_TRY(add(w, every_gate, (sizes){4096, 2, 2, 32, 16}, false));
    }
    return MOE4_OK;
}

static moe4_status add_formats(const walk *w, moe4_case_spec spec) {
    for (spec.gate_up_format = 0; spec.gate_up_format < (int)MOE4_FORMAT_COUNT;
         spec.gate_up_format++) {
        for (spec.down_format = 0; spec.down_format < (int)MOE4_FORMAT_COUNT; spec.down_format++)
            MOE4_TRY(add_activations(w, spec));
        spec.down_format = spec.gate_up_format;
        MOE4_TRY(add_route_kinds(w, spec));
        if (spec.op == MOE4_OP_FORWARD)
            MOE4_TRY(add_sizes(w, spec));
    }
    return MOE4_OK;
}

/* Each kind whole, for use as test vectors, and at length as digests. */
static moe4_status add_without_layer(const walk *w, moe4_case_spec spec) {
    const sizes long_case = {128, 8, 16, 176, 80};
    if (moe4_op_takes_routes(spec.op))
        MOE4_TRY(add_route_kinds(w, spec));
    MOE4_TRY(add(w, spec, (sizes){0, 2, 4, 64, 64}, false));
    for (spec.values = 0; spec.values < MOE4_VALUE_KIND_COUNT; spec.values++) {
        spec.first_token = 0;
        MOE4_TRY(add(w, spec, tiny, true));
        spec.first_token = tiny.tokens;
        MOE4_TRY(add(w, spec, long_case, false));
    }
    return MOE4_OK;
}

moe4_case_spec moe4_catalog_shape_case(const moe4_shape *shape) {
    moe4_case_spec spec = shape->spec;
    spec.tokens = 8;
    spec.seed = 1;
    return spec;
}

moe4_status moe4_catalog_walk(moe4_catalog_fn *visit, void *context) {
    const walk w = {visit, context};
    for (moe4_op op = 0; op < MOE4_OP_COUNT; op++) {
        moe4_case_spec spec = {.op = op, .seed = 1};
        if (!moe4_operators[op]->takes_layer) {
            MOE4_TRY(add_without_layer(&w, spec));
            continue;
        }
        for (int variant = 0; variant < moe4_variant_count; variant++) {
            spec.variant = &moe4_variants[variant];
            MOE4_TRY(add_formats(&w, spec));
        }
    }
    for (int shape = 0; shape < moe4_shape_count; shape++) {
        moe4_case_spec s = moe4_catalog_shape_case(&moe4_shapes[shape]);
        MOE4_TRY(
            add(&w, s, (sizes){s.tokens, s.top_k, s.experts, s.hidden, s.intermediate}, false));
    }
    return MOE4_OK;
}
