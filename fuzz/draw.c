#include "fuzz/draw.h"

#include "golden/cases/numbers.h"

/* Any row of a table, but most often the first, which is the default. */
static int favour_first(moe4_stream *s, int rows) {
    return moe4_one_in(s, 4) ? 0 : moe4_draw_between(s, 0, rows - 1);
}

static moe4_format draw_format(moe4_stream *s) {
    return (moe4_format)favour_first(s, MOE4_FORMAT_COUNT);
}

static void draw_scales(moe4_stream *s, moe4_case_spec *spec) {
    spec->group_size = moe4_group_sizes[favour_first(s, MOE4_GROUP_SIZE_COUNT)];
    spec->scale_dtype = (moe4_dtype)moe4_draw_below(s, MOE4_SCALE_DTYPE_COUNT);
}

static void draw_storage(moe4_stream *s, bool mixed, moe4_case_spec *spec) {
    draw_scales(s, spec);
    spec->fp8_scales = (moe4_fp8_scale_kind)moe4_draw_below(s, MOE4_FP8_SCALE_KIND_COUNT);
    if (!mixed && !moe4_op_takes(spec->op, MOE4_TAKES_LINEAR) && moe4_one_in(s, 3)) {
        moe4_spec_set_variant(spec,
                              &moe4_variants[moe4_draw_between(s, 0, moe4_variant_count - 1)]);
        spec->input_scaling = (moe4_input_scaling)moe4_draw_below(s, MOE4_SCALING_COUNT);
        return;
    }
    spec->gate_up_format = spec->down_format = draw_format(s);
    if (mixed || moe4_one_in(s, 4)) {
        spec->gate = moe4_one_in(s, 2) ? MOE4_GATE_OWN_FORMAT : MOE4_GATE_LIKE_UP;
        spec->gate_format = draw_format(s);
        spec->down_format = draw_format(s);
    }
}

/* What is left to draw of a recipe with E4M3 inputs, whose group is a segment. */
static void draw_segments(moe4_stream *s, moe4_case_spec *spec) {
    spec->scale_dtype = (moe4_dtype)moe4_draw_below(s, MOE4_SCALE_DTYPE_COUNT);
    spec->fp8_scales = (moe4_fp8_scale_kind)favour_first(s, MOE4_FP8_SCALE_KIND_COUNT);
    spec->mixes_fp8_scales = moe4_one_in(s, 3);
    spec->down_scaling = spec->input_scaling;
    if (moe4_one_in(s, 3))
        spec->down_scaling = (moe4_input_scaling)moe4_draw_below(s, MOE4_SCALING_COUNT);
    if (moe4_one_in(s, 4)) /* a token's routes then share their input */
        spec->input_scales = MOE4_INPUT_SCALES_COMMON;
}

/* Ordinary values pass most limits. */
static void draw_constants(moe4_stream *s, moe4_case_spec *spec) {
    static const float limits[] = {0, 0.75f, 1.3f, 0.1f, 4, 30, INFINITY};
    static const float alphas[] = {0, 1.702f, 0.3f, 1, 9}, offsets[] = {0, 0.5f, -1, 0x1p-12f};
    const int limit_count = sizeof limits / sizeof *limits;
    spec->constants.limit = limits[moe4_draw_between(s, 0, limit_count - 1)];
    if (moe4_one_in(s, 3))
        return;
    spec->constants.up_limit = limits[favour_first(s, limit_count)];
    spec->constants.alpha = alphas[favour_first(s, sizeof alphas / sizeof *alphas)];
    if (spec->activation == MOE4_ACTIVATION_CLAMPED_SWIGLU)
        spec->constants.offset = offsets[favour_first(s, sizeof offsets / sizeof *offsets)];
}

static void draw_layer(moe4_stream *s, const moe4_combination_row *row, moe4_case_spec *spec) {
    if (!row->fixes_storage)
        draw_storage(s, row->mixes_formats, spec);
    spec->input_scales = (moe4_input_scale_kind)favour_first(s, MOE4_INPUT_SCALE_KIND_COUNT);
    if (moe4_spec_has_e4m3_inputs(spec))
        draw_segments(s, spec);
    else if (row->fixes_storage && spec->down_format == MOE4_FORMAT_FP8)
        draw_scales(s, spec);
    spec->activation = (moe4_activation)moe4_draw_below(s, MOE4_ACTIVATION_COUNT);
    if (moe4_activation_needs_gate(spec->activation))
        draw_constants(s, spec);
    else if (moe4_one_in(s, 4))
        spec->gate = MOE4_GATE_NONE;
    spec->bias = moe4_one_in(s, 3);
    spec->strided = moe4_one_in(s, 4);
    spec->weights_scale_input = moe4_one_in(s, 6);
    if (!moe4_op_takes(spec->op, MOE4_TAKES_ROUTER))
        return;
    if (!row->fixes_router)
        spec->block.router = (moe4_router_kind)moe4_draw_below(s, MOE4_ROUTER_KIND_COUNT);
    spec->block.shared = (moe4_shared_kind)moe4_draw_below(s, MOE4_SHARED_KIND_COUNT);
    spec->block.format = moe4_one_in(s, 3) ? MOE4_FORMAT_BF16 : draw_format(s);
    if (moe4_one_in(s, 5))
        spec->block.format = MOE4_FORMAT_F32;
    spec->block.latent = moe4_one_in(s, 4);
    if (moe4_one_in(s, spec->block.latent ? 2 : 5))
        spec->block.norms = moe4_draw_below(s, MOE4_EVERY_NORM + 1);
}

/* A router has a row for every id below the layer's too. */
static void draw_expert_range(moe4_stream *s, moe4_case_spec *spec) {
    bool has_router = moe4_op_takes(spec->op, MOE4_TAKES_ROUTER);
    int first = moe4_draw_log_uniform(s, 1, has_router ? 64 : MOE4_MAX_EXPERTS);
    if (has_router)
        spec->first_expert = first + spec->experts <= MOE4_MAX_EXPERTS ? first : 0;
    else
        spec->first_expert = moe4_one_in(s, 8) ? INT32_MAX - spec->experts + 1 : first;
}

static void draw_settings(moe4_stream *s, unsigned fixed, moe4_case_spec *spec) {
    for (moe4_setting setting = 0; setting < MOE4_SETTING_COUNT; setting++) {
        const moe4_setting_rule *rule = &moe4_operators[spec->op]->settings[setting];
        if (!rule->name || fixed >> setting & 1)
            continue;
        if (rule->is_option && !moe4_one_in(s, 2))
            continue;
        float value = (float)rule->values[favour_first(s, rule->count)];
        if (rule->is_real && moe4_one_in(s, 4))
            value *= 1 + (float)moe4_draw_below(s, 1 << 23) * 0x1p-23f;
        spec->settings[setting] = (double)value;
    }
}

/* Groups of at least two experts, enough of which are kept for the top k. */
static void draw_groups(moe4_stream *s, moe4_case_spec *spec) {
    int groups = moe4_draw_log_uniform(s, 1, (spec->experts + 1) / 2);
    int size = spec->experts / groups < 2 ? 2 : spec->experts / groups;
    spec->experts = groups * size;
    moe4_spec_fit(spec);
    spec->settings[MOE4_SETTING_GROUPS] = groups;
    spec->settings[MOE4_SETTING_TOP_GROUPS] =
        moe4_draw_between(s, (spec->top_k + size - 1) / size, groups);
}

moe4_drawn moe4_fuzz_draw(uint64_t key) {
    moe4_stream s = {key, 0};
    moe4_drawn drawn = {key, .combination =
                                 (int)(key % MOE4_MAX_COMBINATIONS) % moe4_combination_count()};
    const moe4_combination_row *row = moe4_combination_at(drawn.combination);
    const moe4_operator *op = moe4_operators[row->spec.op];
    moe4_case_spec spec = row->spec;
    spec.seed = moe4_draw(&s) >> 32;
    spec.values = (moe4_value_kind)favour_first(&s, MOE4_VALUE_KIND_COUNT);
    spec.optional_inputs = (uint32_t)moe4_draw(&s);
    if (moe4_op_takes_routes(spec.op))
        spec.routes = (moe4_route_kind)favour_first(&s, MOE4_ROUTE_KIND_COUNT);
    draw_settings(&s, row->fixed_settings, &spec);
    if (op->takes_layer)
        draw_layer(&s, row, &spec);

    drawn.aim = moe4_draw_sizes(&s, &spec);
    spec.block.latent &= spec.hidden < MOE4_MAX_WIDTH / 2; /* they are wider than the experts */
    if (spec.intermediate >= MOE4_MAX_WIDTH / 2)
        spec.block.shared = MOE4_SHARED_NONE;
    if (op->takes_layer && moe4_one_in(&s, 4))
        draw_expert_range(&s, &spec);
    if (op->settings[MOE4_SETTING_GROUPS].name && moe4_one_in(&s, 3))
        draw_groups(&s, &spec);
    if (spec.values == MOE4_VALUES_EVERY_GATE) /* or small cases would count only subnormals */
        spec.first_token = moe4_draw_below(&s, 1 << 16);

    drawn.trial.spec = moe4_spec_settled(&spec);
    drawn.trial.profile = (moe4_profile)moe4_draw_below(&s, MOE4_PROFILE_COUNT);
    if (op->has_schedules)
        drawn.trial.schedule = (moe4_schedule)moe4_draw_below(&s, MOE4_SCHEDULE_COUNT);
    return drawn;
}
