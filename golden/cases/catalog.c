/* No case here may depend on how many rows a table has, or a new row would change the old ones.
 * The default recipe in the first formats gets the widest choice of cases. */
#include "golden/cases/catalog.h"

#include <math.h>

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
static const sizes small = {7, 2, 4, 80, 48};
static const sizes two_panels = {5, 2, 4, 144, 144};

static moe4_status add(const walk *w, moe4_case_spec spec, sizes s, bool whole) {
    char name[MOE4_SPEC_NAME_SIZE];
    spec.tokens = s.tokens;
    spec.top_k = s.top_k;
    spec.experts = s.experts;
    spec.hidden = s.hidden;
    spec.intermediate = s.intermediate;
    moe4_spec_fit(&spec);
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
    for (spec.activation = 0; spec.activation <= MOE4_ACTIVATION_GELU_TANH; spec.activation++) {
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

static moe4_status add_first_formats(const walk *w, moe4_case_spec spec) {
    for (spec.gate_up_format = 0; spec.gate_up_format <= MOE4_FORMAT_BF16; spec.gate_up_format++) {
        for (spec.down_format = 0; spec.down_format <= MOE4_FORMAT_BF16; spec.down_format++)
            MOE4_TRY(add_activations(w, spec));
        spec.down_format = spec.gate_up_format;
        MOE4_TRY(add_route_kinds(w, spec));
        if (spec.op == MOE4_OP_FORWARD)
            MOE4_TRY(add_sizes(w, spec));
    }
    return MOE4_OK;
}

static moe4_status add_shape(const walk *w, moe4_case_spec spec, int64_t tokens) {
    return add(w, spec, (sizes){tokens, spec.top_k, spec.experts, spec.hidden, spec.intermediate},
               false);
}

/* Adds the case with the inputs and sizes of the original operators' tests. */
static moe4_status add_fixture(const walk *w, moe4_case_spec spec) {
    const moe4_shape *shape;
    MOE4_TRY(moe4_find_shape("fixture", &shape));
    spec.fixture = true;
    spec.activation = shape->spec.activation;
    for (moe4_dim dim = MOE4_DIM_TOP_K; dim < MOE4_DIM_COUNT; dim++)
        moe4_spec_set_dim(&spec, dim, moe4_spec_dim(&shape->spec, dim));
    return add_shape(w, spec, moe4_op_has_input(spec.op, MOE4_MEANS_OFFSETS) ? spec.top_k : 1);
}

/* The options of a layer, each with and without a bias. */
static moe4_status add_options(const walk *w, moe4_case_spec plain) {
    for (int bias = 0; bias < 2; bias++) {
        moe4_case_spec spec = plain;
        spec.bias = bias;
        spec.activation = MOE4_ACTIVATION_CLAMPED_SWIGLU;
        spec.constants.limit = bias ? 0.75f : 0;
        MOE4_TRY(add(w, spec, small, false));
        spec.activation = MOE4_ACTIVATION_RELU2;
        spec.constants.limit = 0;
        spec.gate = bias ? MOE4_GATE_LIKE_UP : MOE4_GATE_NONE;
        spec.weights_scale_input = bias;
        spec.routes = MOE4_ROUTES_SKIPPED;
        MOE4_TRY(add(w, spec, small, false));
    }
    return MOE4_OK;
}

static moe4_status add_later_activations(const walk *w, moe4_case_spec spec) {
    for (spec.activation = MOE4_ACTIVATION_RELU2; spec.activation <= MOE4_ACTIVATION_CLAMPED_SWIGLU;
         spec.activation++) {
        moe4_case_spec every_gate = spec;
        every_gate.values = MOE4_VALUES_EVERY_GATE;
        MOE4_TRY(add_value_kinds(w, spec));
        MOE4_TRY(add(w, every_gate, (sizes){4096, 2, 2, 32, 16}, false));
    }
    return MOE4_OK;
}

/* Ordinary values pass these limits. */
static const struct {
    moe4_activation activation;
    moe4_constants constants;
    moe4_gate_kind gate;
} gatings[] = {
    {MOE4_ACTIVATION_GELU, .gate = MOE4_GATE_LIKE_UP},
    {MOE4_ACTIVATION_GELU, .gate = MOE4_GATE_NONE},
    {MOE4_ACTIVATION_CLAMPED_SWIGLU, .constants = {0.75f, 1.3f, .alpha = 1.25f, .offset = -0.5f}},
    {MOE4_ACTIVATION_CLAMPED_SILU, .constants = {.limit = 0.75f}},
    {MOE4_ACTIVATION_CLAMPED_SILU, .constants = {INFINITY, 1.3f, .alpha = 1.702f}},
    {MOE4_ACTIVATION_SILU_THEN_CLAMP, .constants = {.limit = 0.3f}},
    {MOE4_ACTIVATION_SOFT_CAPPED_SILU, .constants = {.limit = 0.75f, .up_limit = 1.3f}},
    {MOE4_ACTIVATION_SOFT_CAPPED_SILU, .constants = {.limit = 4, .up_limit = INFINITY}},
};

/* Each on every value of g, and in each variant with few routes and with many. */
static moe4_status add_gatings(const walk *w, moe4_case_spec spec) {
    for (size_t row = 0; row < sizeof gatings / sizeof *gatings; row++) {
        spec.activation = gatings[row].activation;
        spec.constants = gatings[row].constants;
        spec.gate = gatings[row].gate;
        moe4_case_spec every_gate = spec;
        every_gate.values = MOE4_VALUES_EVERY_GATE;
        MOE4_TRY(add_value_kinds(w, spec));
        MOE4_TRY(add(w, every_gate, (sizes){4096, 2, 2, 32, 16}, false));
        for (int variant = 0; variant < moe4_variant_count; variant++) {
            moe4_case_spec own = spec;
            moe4_spec_set_variant(&own, &moe4_variants[variant]);
            own.bias = row % 2;
            MOE4_TRY(add(w, own, small, false));
            if (variant == 0 || moe4_spec_has_e4m3_inputs(&own))
                MOE4_TRY(add(w, own, (sizes){70, 2, 3, 144, 144}, false));
        }
    }
    return MOE4_OK;
}

static moe4_status add_groups(const walk *w, moe4_case_spec spec) {
    for (int dtype = 0; dtype < MOE4_SCALE_DTYPE_COUNT; dtype++) {
        spec.scale_dtype = (moe4_dtype)dtype;
        spec.group_size = moe4_group_sizes[0];
        if (spec.down_format == MOE4_FORMAT_AFFINE4 || spec.down_format == MOE4_FORMAT_AFFINE8 ||
            dtype == (int)spec.down_format % 3)
            MOE4_TRY(add_value_kinds(w, spec));
        for (int group = 0; group < MOE4_GROUP_SIZE_COUNT; group++) {
            spec.group_size = moe4_group_sizes[group];
            MOE4_TRY(add(w, spec, two_panels, false));
        }
    }
    return MOE4_OK;
}

/* No block is full at the end of the rows or of the columns. */
static moe4_status add_fp8_scales(const walk *w, moe4_case_spec spec) {
    for (spec.fp8_scales = 0; spec.fp8_scales < MOE4_FP8_SCALE_KIND_COUNT; spec.fp8_scales++) {
        spec.scale_dtype = MOE4_F32;
        spec.group_size = moe4_group_sizes[0];
        MOE4_TRY(add_value_kinds(w, spec));
        for (int turn = 0; turn < MOE4_GROUP_SIZE_COUNT; turn++) {
            spec.scale_dtype = (moe4_dtype)turn;
            spec.group_size = moe4_group_sizes[turn];
            MOE4_TRY(add(w, spec, two_panels, false));
        }
    }
    return MOE4_OK;
}

static moe4_status add_format(const walk *w, moe4_case_spec spec, moe4_format format) {
    spec.gate_up_format = spec.down_format = format;
    MOE4_TRY(add_options(w, spec));
    MOE4_TRY(add_fixture(w, spec));
    if (format <= MOE4_FORMAT_BF16)
        return MOE4_OK;
    MOE4_TRY((format == MOE4_FORMAT_FP8        ? add_fp8_scales
              : moe4_formats[format].is_affine ? add_groups
                                               : add_value_kinds)(w, spec));
    spec.gate = MOE4_GATE_OWN_FORMAT;
    spec.gate_format = (moe4_format)(format - 1);
    spec.down_format = (moe4_format)(format - 2);
    spec.strided = true;
    return add(w, spec, small, false);
}

static moe4_status add_variant(const walk *w, moe4_case_spec spec) {
    MOE4_TRY(add_value_kinds(w, spec));
    MOE4_TRY(add_options(w, spec));
    MOE4_TRY(add_fixture(w, spec));
    MOE4_TRY(add(w, spec, (sizes){9, 2, 3, 1040, 272}, false));
    for (spec.input_scales = 0; spec.input_scales < MOE4_INPUT_SCALE_KIND_COUNT;
         spec.input_scales++) {
        spec.routes = MOE4_ROUTES_EMPTY;
        MOE4_TRY(add(w, spec, (sizes){40, 2, 6, 48, 32}, false));
        if (!moe4_spec_reads_input_scales(&spec))
            break;
    }
    return MOE4_OK;
}

/* Each scaling with itself in every kind of values, and with another for down. Rows end inside a
 * segment, and the larger batch has more routes than the GPU's kernels for few tokens take. */
static moe4_status add_input_scalings(const walk *w, moe4_case_spec plain) {
    const sizes many_routes = {70, 2, 3, 272, 144};
    for (int scaling = 0; scaling <= MOE4_SCALING_STATIC; scaling++) {
        moe4_case_spec spec = plain;
        spec.input_scaling = spec.down_scaling = (moe4_input_scaling)scaling;
        MOE4_TRY(add_variant(w, spec));
        spec.down_scaling = scaling ? (moe4_input_scaling)(scaling - 1) : MOE4_SCALING_STATIC;
        MOE4_TRY(add(w, spec, many_routes, false));
    }
    return MOE4_OK;
}

static moe4_status add_e4m3_variant(const walk *w, moe4_case_spec spec) {
    const sizes three_segments = {5, 2, 4, 272, 272};
    MOE4_TRY(add_input_scalings(w, spec));
    MOE4_TRY(add(w, spec, tiny, true));
    for (int kind = 0; spec.down_format == MOE4_FORMAT_FP8 && kind <= MOE4_FP8_TENSOR; kind++) {
        spec.fp8_scales = (moe4_fp8_scale_kind)kind;
        spec.scale_dtype = (moe4_dtype)(kind % 3);
        spec.seed = 1 + (uint64_t)kind;
        for (int mixed = 0; mixed < 2; mixed++) {
            spec.mixes_fp8_scales = spec.strided = mixed;
            MOE4_TRY(add(w, spec, three_segments, false));
        }
    }
    return MOE4_OK;
}

static moe4_status add_forward(const walk *w, moe4_case_spec spec) {
    MOE4_TRY(add_first_formats(w, spec));
    MOE4_TRY(add_later_activations(w, spec));
    MOE4_TRY(add_gatings(w, spec));
    for (int format = 0; format < MOE4_FORMAT_COUNT; format++)
        MOE4_TRY(add_format(w, spec, (moe4_format)format));
    for (int variant = 1; variant < moe4_variant_count; variant++) {
        moe4_case_spec own = spec;
        moe4_spec_set_variant(&own, &moe4_variants[variant]);
        MOE4_TRY((moe4_spec_has_e4m3_inputs(&own) ? add_e4m3_variant : add_variant)(w, own));
    }
    return MOE4_OK;
}

/* Any other operator on a layer, in each format and variant. */
static moe4_status add_storages(const walk *w, moe4_case_spec plain) {
    const sizes odd_rows = {19, 2, 4, 37, 80};
    for (int format = 0; format < MOE4_FORMAT_COUNT; format++) {
        moe4_case_spec spec = plain;
        spec.gate_up_format = spec.down_format = spec.block.format = (moe4_format)format;
        spec.bias = format % 2;
        MOE4_TRY(add(w, spec, odd_rows, false));
    }
    bool has_variants = !moe4_op_takes(plain.op, MOE4_TAKES_LINEAR) && plain.op != MOE4_OP_ROUTE;
    for (int variant = 1; has_variants && variant < moe4_variant_count; variant++) {
        moe4_case_spec spec = plain;
        moe4_spec_set_variant(&spec, &moe4_variants[variant]);
        MOE4_TRY(add(w, spec, odd_rows, false));
    }
    return MOE4_OK;
}

static moe4_status add_routers(const walk *w, moe4_case_spec spec) {
    static const moe4_value_kind kinds[] = {MOE4_VALUES_ORDINARY, MOE4_VALUES_TIES,
                                            MOE4_VALUES_SPECIALS, MOE4_VALUES_WIDE};
    spec.optional_inputs = 0;
    for (int router = 0; router < MOE4_ROUTER_KIND_COUNT; router++) {
        for (int kind = 0; kind < (int)(sizeof kinds / sizeof *kinds); kind++) {
            spec.values = kinds[kind];
            spec.block =
                (moe4_block_spec){(moe4_router_kind)router, (moe4_shared_kind)((router + kind) % 3),
                                  MOE4_FORMAT_BF16, .latent = kind == 3};
            spec.weights_scale_input = router == MOE4_ROUTER_SIGMOID;
            MOE4_TRY(add(w, spec, (sizes){12, 4, 40, 48, 16}, false));
            if (router >= MOE4_ROUTER_SQRT_SOFTPLUS) /* the router's kernel for few tokens */
                MOE4_TRY(add(w, spec, (sizes){5, 6, kind % 2 ? 256 : 40, 48, 16}, false));
        }
    }
    return MOE4_OK;
}

/* Each alone, the two that need no latent projections, and all. The seeds give each every form. */
static moe4_status add_norms(const walk *w, moe4_case_spec spec) {
    static const unsigned sets[] = {1, 2, 4, 8, 2 | 8, 1 | 2 | 4 | 8};
    static const moe4_value_kind kinds[] = {MOE4_VALUES_ORDINARY, MOE4_VALUES_WIDE,
                                            MOE4_VALUES_SPECIALS};
    spec.optional_inputs = 0;
    spec.routes = MOE4_ROUTES_SKIPPED;
    for (size_t set = 0; set < sizeof sets / sizeof *sets; set++) {
        for (int turn = 0; turn < 3; turn++) {
            spec.seed = 1 + (uint64_t)turn;
            spec.values = kinds[(set + (size_t)turn) % 3];
            spec.first_expert = turn == 1 ? 2 : 0;
            spec.block = (moe4_block_spec){MOE4_ROUTER_SIGMOID_BIASED, (moe4_shared_kind)turn,
                                           MOE4_FORMAT_BF16, sets[set] != (2 | 8), sets[set]};
            MOE4_TRY(add(w, spec, (sizes){12, 3, 5, 80, 48}, false));
        }
    }
    return MOE4_OK;
}

/* The tokens, the rows and the columns each fill a thread block, and end inside the next. */
static moe4_status add_f32_router(const walk *w, moe4_case_spec spec) {
    spec.block = (moe4_block_spec){MOE4_ROUTER_SIGMOID_BIASED, .format = MOE4_FORMAT_F32};
    MOE4_TRY(add_value_kinds(w, spec));
    spec.bias = spec.strided = true;
    return add(w, spec, (sizes){75, 6, 70, 1200, 16}, false);
}

static moe4_status add_with_layer(const walk *w, moe4_case_spec spec) {
    spec.optional_inputs = moe4_op_optional_inputs(spec.op);
    spec.block = (moe4_block_spec){MOE4_ROUTER_RMS_SOFTMAX, MOE4_SHARED_GATED, MOE4_FORMAT_BF16,
                                   .latent = true};
    MOE4_TRY(add_storages(w, spec));
    if (spec.op == MOE4_OP_EXPERTS)
        return add_first_formats(w, spec);
    if (moe4_op_takes(spec.op, MOE4_TAKES_ROUTER) && !moe4_op_takes_routes(spec.op))
        MOE4_TRY(add_routers(w, spec));
    if (spec.op == MOE4_OP_ROUTE)
        MOE4_TRY(add_f32_router(w, spec));
    if (spec.op == MOE4_OP_BLOCK || spec.op == MOE4_OP_BLOCK_WITH_ROUTES)
        MOE4_TRY(add_norms(w, spec));
    MOE4_TRY(add_fixture(w, spec));
    return add_value_kinds(w, spec);
}

/* The options of top_k where they act: with groups and a bias, under each scoring. */
static moe4_status add_routing_options(const walk *w, moe4_case_spec plain) {
    for (int scoring = 0; scoring <= MOE4_SCORING_SQRT_SOFTPLUS; scoring++) {
        for (int option = MOE4_SETTING_GROUPS_BY_BEST; option <= MOE4_SETTING_SUM_EPSILON;
             option++) {
            moe4_case_spec spec = plain;
            spec.settings[MOE4_SETTING_SCORING] = scoring;
            spec.settings[option] = moe4_operators[spec.op]->settings[option].values[1];
            MOE4_TRY(add(w, spec, (sizes){33, 8, 64, 64, 64}, false));
        }
    }
    return MOE4_OK;
}

/* Each value of each setting beside the first, with the others at their first. */
static moe4_status add_settings(const walk *w, moe4_case_spec plain) {
    const sizes ragged = {131, 3, 37, 139, 21};
    for (moe4_setting setting = 0; setting < MOE4_SETTING_COUNT; setting++) {
        const moe4_setting_rule *rule = &moe4_operators[plain.op]->settings[setting];
        for (int i = 1; i < rule->count; i++) {
            moe4_case_spec spec = plain;
            spec.settings[setting] = rule->values[i];
            MOE4_TRY(add(w, spec, ragged, false));
            if (setting == MOE4_SETTING_DTYPE || setting == MOE4_SETTING_SCORING)
                MOE4_TRY(add_value_kinds(w, spec));
            if (setting == MOE4_SETTING_BITS || setting == MOE4_SETTING_DTYPE)
                MOE4_TRY(add_fixture(w, spec));
        }
    }
    MOE4_TRY(add(w, plain, ragged, false));
    plain.optional_inputs = moe4_op_optional_inputs(plain.op);
    if (moe4_operators[plain.op]->settings[MOE4_SETTING_GROUPS].name) {
        plain.settings[MOE4_SETTING_GROUPS] = 8;
        plain.settings[MOE4_SETTING_TOP_GROUPS] = 4;
        MOE4_TRY(add_routing_options(w, plain));
    }
    return plain.optional_inputs ? add(w, plain, (sizes){33, 8, 256, 64, 64}, false) : MOE4_OK;
}

/* The step and the combine have each kind whole too, for use as test vectors. */
static moe4_status add_without_layer(const walk *w, moe4_case_spec spec) {
    const sizes long_case = {128, 8, 16, 176, 80};
    bool has_vectors = spec.op == MOE4_OP_COMBINE || moe4_op_is_step(spec.op);
    for (moe4_setting setting = 0; setting < MOE4_SETTING_COUNT; setting++)
        spec.settings[setting] = moe4_operators[spec.op]->settings[setting].values[0];
    if (moe4_op_takes_routes(spec.op))
        MOE4_TRY(add_route_kinds(w, spec));
    MOE4_TRY(add(w, spec, (sizes){0, 2, 4, 64, 64}, false));
    if (!has_vectors) {
        MOE4_TRY(add(w, spec, tiny, true));
        MOE4_TRY(add_settings(w, spec));
        MOE4_TRY(add_fixture(w, spec));
        return add_value_kinds(w, spec);
    }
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
        if (op == MOE4_OP_FORWARD)
            MOE4_TRY(add_forward(&w, spec));
        else
            MOE4_TRY(
                (moe4_operators[op]->takes_layer ? add_with_layer : add_without_layer)(&w, spec));
    }
    for (int shape = 0; shape < moe4_shape_count; shape++) {
        moe4_case_spec spec = moe4_catalog_shape_case(&moe4_shapes[shape]);
        MOE4_TRY(add_shape(&w, spec, spec.tokens));
    }
    return MOE4_OK;
}
