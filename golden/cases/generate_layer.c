/* A seeded layer: its experts or its one matrix, and the rest of its block. */
#include "common/numeric/bits.h"
#include "golden/cases/generators.h"

#define F32 MOE4_LAYOUT_F32

static const struct {
    moe4_scoring scoring;
    float scale;
    bool normalize, selection_bias, groups, norm, groups_by_best, bias_on_logits, table;
    float logit_cap, sum_epsilon;
} routers[MOE4_ROUTER_KIND_COUNT] = {
    [MOE4_ROUTER_SOFTMAX] = {.scoring = MOE4_SCORING_SOFTMAX},
    [MOE4_ROUTER_SOFTMAX_NORMALIZED] = {.scoring = MOE4_SCORING_SOFTMAX, .normalize = true},
    [MOE4_ROUTER_TOP_SOFTMAX] = {.scoring = MOE4_SCORING_TOP_SOFTMAX},
    [MOE4_ROUTER_SIGMOID] = {.scoring = MOE4_SCORING_SIGMOID},
    [MOE4_ROUTER_SIGMOID_BIASED] = {MOE4_SCORING_SIGMOID, 2.5f, .normalize = true,
                                    .selection_bias = true},
    [MOE4_ROUTER_SIGMOID_GROUPED] = {MOE4_SCORING_SIGMOID, 2.5f, .normalize = true,
                                     .selection_bias = true, .groups = true},
    [MOE4_ROUTER_RMS_SOFTMAX] = {.scoring = MOE4_SCORING_SOFTMAX, .normalize = true, .norm = true},
    [MOE4_ROUTER_SQRT_SOFTPLUS] = {MOE4_SCORING_SQRT_SOFTPLUS, 1.5f, .normalize = true,
                                   .selection_bias = true},
    [MOE4_ROUTER_TOKEN_TABLE] = {MOE4_SCORING_SQRT_SOFTPLUS, 1.5f, .normalize = true,
                                 .table = true},
    [MOE4_ROUTER_SOFTMAX_BIASED] = {MOE4_SCORING_SOFTMAX, .normalize = true,
                                    .selection_bias = true},
    [MOE4_ROUTER_SOFTMAX_BEST_GROUPS] = {MOE4_SCORING_SOFTMAX, 16, .groups = true,
                                         .groups_by_best = true},
    [MOE4_ROUTER_SOFTMAX_CAPPED] = {MOE4_SCORING_SOFTMAX, .logit_cap = 1.5f},
    [MOE4_ROUTER_SIGMOID_LOGIT_BIASED] = {MOE4_SCORING_SIGMOID, .normalize = true,
                                          .selection_bias = true, .bias_on_logits = true,
                                          .logit_cap = 3, .sum_epsilon = 0.125f},
};

enum { VOCABULARY = 37 };

static moe4_status generate_experts(const moe4_case_spec *spec, moe4_arena *arena,
                                    moe4_layer_desc *desc) {
    *desc = (moe4_layer_desc){.size = sizeof *desc,
                              .variant = spec->variant->name,
                              .activation = spec->activation,
                              .first_expert = spec->first_expert,
                              .activation_limit = spec->constants.limit,
                              .activation_up_limit = spec->constants.up_limit,
                              .activation_alpha = spec->constants.alpha,
                              .activation_offset = spec->constants.offset,
                              .weights_scale_input = spec->weights_scale_input};
    const moe4_bank **banks[MOE4_PROJECTION_COUNT] = {&desc->gate, &desc->up, &desc->down};
    for (moe4_projection p = spec->gate == MOE4_GATE_NONE ? MOE4_UP : MOE4_GATE;
         p < MOE4_PROJECTION_COUNT; p++) {
        moe4_bank_plan plan = {moe4_projection_names[p], p, moe4_spec_format(spec, p),
                               .rows = p == MOE4_DOWN ? spec->hidden : spec->intermediate,
                               .columns = p == MOE4_DOWN ? spec->intermediate : spec->hidden};
        MOE4_TRY(moe4_generate_bank(spec, plan, arena, banks[p]));
    }
    return MOE4_OK;
}

/* A bank of one matrix, which meets its input as up meets x. */
static moe4_status generate_matrix(const moe4_case_spec *spec, moe4_bank_plan plan,
                                   moe4_arena *arena, const moe4_bank **bank) {
    moe4_case_spec one = *spec;
    one.variant = &moe4_variants[0];
    one.experts = 1;
    one.first_expert = 0;
    plan.projection = MOE4_UP;
    return moe4_generate_bank(&one, plan, arena, bank);
}

/* The values are finite, as a layer demands, and all equal in the kind with ties. */
static const float *generate_vector(const moe4_case_spec *spec, const char *purpose, int low,
                                    int high, int64_t count, moe4_arena *arena) {
    moe4_stream stream = moe4_stream_at(moe4_purpose_key(spec, purpose), 0);
    float *values = moe4_arena_alloc(arena, count, sizeof *values);
    for (int64_t i = 0; values && i < count; i++) {
        uint32_t bits = moe4_draw_positive(&stream, F32, low, high);
        bits |= moe4_one_in(&stream, 4) ? moe4_sign_bit(F32) : 0;
        values[i] =
            i > 0 && spec->values == MOE4_VALUES_TIES ? values[0] : moe4_f32_from_bits(bits);
    }
    return values;
}

/* Returns the router's rows, which may grow to fill the groups. */
static int32_t choose_groups(int32_t rows, moe4_router *router) {
    router->groups = rows >= 32 ? 8 : 2 + 2 * (rows >= 8);
    int32_t size = rows > router->groups ? (rows + router->groups - 1) / router->groups : 2;
    int32_t needed = (router->top_k + size - 1) / size;
    router->top_groups = needed > router->groups / 2 ? needed : router->groups / 2;
    return size * router->groups;
}

/* A row may name an expert twice. */
static const int32_t *generate_table(const moe4_case_spec *spec, int64_t rows, moe4_arena *arena) {
    moe4_stream stream = moe4_stream_at(moe4_purpose_key(spec, "token_experts"), 0);
    int32_t count = VOCABULARY * spec->top_k;
    int32_t *table = moe4_arena_alloc(arena, count, sizeof *table);
    for (int32_t i = 0; table && i < count; i++)
        table[i] = (int32_t)moe4_draw_below(&stream, (uint32_t)rows);
    return table;
}

static moe4_status generate_router(const moe4_case_spec *spec, int64_t width, moe4_arena *arena,
                                   moe4_router *router) {
    moe4_router_kind kind = spec->block.router;
    *router = (moe4_router){.size = sizeof *router,
                            .scoring = routers[kind].scoring,
                            .top_k = spec->top_k,
                            .normalize = routers[kind].normalize,
                            .scale = routers[kind].scale,
                            .groups_by_best = routers[kind].groups_by_best,
                            .bias_on_logits = routers[kind].bias_on_logits,
                            .logit_cap = routers[kind].logit_cap,
                            .sum_epsilon = routers[kind].sum_epsilon};
    int64_t rows = spec->first_expert + spec->experts;
    rows = rows > spec->top_k ? rows : spec->top_k;
    if (routers[kind].groups)
        rows = choose_groups((int32_t)rows, router);

    if (routers[kind].selection_bias)
        router->selection_bias = generate_vector(spec, "selection_bias", -6, -1, rows, arena);
    if (routers[kind].table) {
        router->token_experts = generate_table(spec, rows, arena);
        router->vocabulary = VOCABULARY;
    }
    if (routers[kind].norm) {
        router->expert_scales = generate_vector(spec, "expert_scales", -1, 0, rows, arena);
        router->norm_scales = generate_vector(spec, "norm_scales", 2, 4, width, arena);
        router->norm_epsilon = 0x1.0c6f7ap-20f; /* 1e-6 */
    }
    moe4_bank_plan plan = {"router", .format = spec->block.format, .rows = rows, .columns = width,
                           .distinct_rows = spec->values == MOE4_VALUES_TIES ? 3 : 0};
    return generate_matrix(spec, plan, arena, &router->logits);
}

static moe4_status generate_shared(const moe4_case_spec *spec, int64_t width, moe4_case *c) {
    moe4_case_spec shared = *spec;
    shared.seed = moe4_purpose_key(spec, "shared");
    shared.experts = 1;
    shared.first_expert = 0;
    shared.weights_scale_input = false;
    shared.hidden = width;
    if (spec->block.shared < MOE4_SHARED_ALIKE)
        shared.intermediate += moe4_spec_limits(spec, MOE4_DIM_INTERMEDIATE).multiple;
    moe4_layer_desc *desc = moe4_arena_alloc(&c->arena, 1, sizeof *desc);
    c->desc.shared = desc;
    return desc ? generate_experts(&shared, &c->arena, desc) : MOE4_ERROR_MEMORY;
}

static moe4_status generate_norms(const moe4_case_spec *spec, int64_t width, moe4_case *c) {
    const moe4_norm **places[MOE4_NORM_COUNT] = {&c->desc.latent_in_norm, &c->desc.expert_norm,
                                                 &c->desc.latent_out_norm, &c->desc.output_norm};
    for (int which = 0; which < MOE4_NORM_COUNT; which++) {
        if (!(spec->block.norms >> which & 1))
            continue;
        moe4_norm *norm = moe4_arena_alloc(&c->arena, 1, sizeof *norm);
        if (!norm)
            return MOE4_ERROR_MEMORY;
        uint64_t form = (spec->seed + (uint64_t)which) % 3;
        *norm = (moe4_norm){sizeof *norm, .epsilon = 0x1p-17f, .scales_first = form == 1};
        if (form != 2)
            norm->scales =
                generate_vector(spec, moe4_norm_names[which], -1, 1,
                                which == MOE4_NORM_OUTPUT ? width : spec->hidden, &c->arena);
        *places[which] = norm;
    }
    return MOE4_OK;
}

static moe4_status generate_block(const moe4_case_spec *spec, moe4_case *c) {
    moe4_format format =
        spec->block.format == MOE4_FORMAT_F32 ? MOE4_FORMAT_BF16 : spec->block.format;
    int64_t width = spec->hidden;
    if (spec->block.latent) {
        width += moe4_spec_limits(spec, MOE4_DIM_HIDDEN).multiple;
        moe4_bank_plan in = {"latent_in", .format = format, .rows = spec->hidden, .columns = width};
        moe4_bank_plan out = {"latent_out", .format = format, .rows = width,
                              .columns = spec->hidden};
        MOE4_TRY(generate_matrix(spec, in, &c->arena, &c->desc.latent_in));
        MOE4_TRY(generate_matrix(spec, out, &c->arena, &c->desc.latent_out));
    }
    if (spec->block.shared != MOE4_SHARED_NONE)
        MOE4_TRY(generate_shared(spec, width, c));
    moe4_bank_plan gate = {"shared_gate", .format = format, .rows = 1, .columns = width};
    if (spec->block.shared == MOE4_SHARED_GATED || spec->block.shared == MOE4_SHARED_ALIKE_GATED)
        MOE4_TRY(generate_matrix(spec, gate, &c->arena, &c->desc.shared_gate));
    MOE4_TRY(generate_norms(spec, width, c));
    moe4_router *router = moe4_arena_alloc(&c->arena, 1, sizeof *router);
    c->desc.router = router;
    return router ? generate_router(spec, width, &c->arena, router) : MOE4_ERROR_MEMORY;
}

moe4_status moe4_generate_layer(const moe4_case_spec *spec, moe4_case *c) {
    if (moe4_op_takes(spec->op, MOE4_TAKES_LINEAR)) {
        moe4_bank_plan plan = {"linear", .format = spec->down_format, .rows = spec->hidden,
                               .columns = spec->intermediate};
        c->desc.size = sizeof c->desc;
        return generate_matrix(spec, plan, &c->arena, &c->desc.down);
    }
    MOE4_TRY(generate_experts(spec, &c->arena, &c->desc));
    return moe4_op_takes(spec->op, MOE4_TAKES_ROUTER) ? generate_block(spec, c) : MOE4_OK;
}
