/* The stages round the experts: the router, the latent projections, the norms and the combine. */
#include "common/core/block.h"
#include "cli/explain/replay.h"
#include "common/numeric/activation.h"
#include "common/numeric/rms_norm.h"

static const void *stage_of(const moe4_replay *replay, int operand) {
    return replay->trace->tensors[operand];
}

static float bf16_at(const void *values, int64_t index) {
    return moe4_bf16_to_f32(((const uint16_t *)values)[index]);
}

static moe4_part *add_part(const moe4_replay *replay, int operand, int64_t channel) {
    return moe4_add_part(replay, replay->trace->signature.operands[operand].name, MOE4_NO_INDEX,
                         channel);
}

/* ---- Single matrices ---- */

/* `value` is the result, in `dtype`. */
static moe4_status project(const moe4_replay *replay, moe4_block_part matrix,
                           const uint16_t *source, moe4_dtype dtype, moe4_part *part,
                           float *value) {
    moe4_projected_row row = {.layer = moe4_part_of(replay->layer, matrix),
                              .projection = MOE4_DOWN,
                              .row = part->channel == MOE4_NO_INDEX ? 0 : part->channel,
                              .source = source};
    MOE4_TRY(moe4_replay_projection(replay, &row, part, value));
    if (dtype == MOE4_BF16)
        *value = moe4_add_operation(part, dtype, *value,
                                    part->operations[part->operation_count - 1].exact,
                                    "%s = bf16(v)", part->stage);
    return MOE4_OK;
}

static moe4_status replay_linear(const moe4_replay *replay, int operand, moe4_block_part matrix,
                                 const uint16_t *source, int64_t channel) {
    moe4_part *part = add_part(replay, operand, channel);
    float value;
    MOE4_TRY(project(replay, matrix, source, replay->trace->signature.operands[operand].dtype, part,
                     &value));
    return moe4_check_part(replay, part, stage_of(replay, operand),
                           channel == MOE4_NO_INDEX ? 0 : channel);
}

static moe4_status replay_shared_logit(const moe4_replay *replay) {
    return replay_linear(replay, MOE4_BLOCK_SHARED_LOGIT, MOE4_PART_SHARED_GATE, replay->token->x,
                         MOE4_NO_INDEX);
}

/* ---- Norms ---- */

/* `source` has all the token's rows. `slot` is MOE4_NO_INDEX unless it has one for each route. */
static moe4_status replay_norm(const moe4_replay *replay, const moe4_norm *norm,
                               const uint16_t *source, int operand, int slot, int64_t channel) {
    const moe4_resolved_operand *stage = &replay->trace->signature.operands[operand];
    int64_t width = stage->shape[stage->rank - 1], start = slot > 0 ? slot * width : 0;
    const uint16_t *row = source + start;
    const float *first = norm->scales_first ? norm->scales : NULL;
    float x = bf16_at(row, channel), weight = norm->scales[channel];
    double squares = 0;
    for (int64_t k = 0; k < width; k++) {
        double value = (double)bf16_at(row, k) * (first ? first[k] : 1);
        squares += value * value;
    }
    double exact = 1 / sqrt(squares / (double)width + norm->epsilon);
    moe4_part *part = moe4_add_part(replay, stage->name, slot, channel);
    moe4_add_operand(part, "x", x);
    moe4_add_operand(part, "epsilon", norm->epsilon);
    moe4_add_operand(part, "weight", weight);
    float inverse = moe4_add_operation(
        part, MOE4_F32, moe4_inverse_rms(row, first, width, norm->epsilon), exact,
        "inverse_rms = 1 / sqrt(mean(%s^2) + epsilon)", first ? "(x * weight)" : "x");
    float value = moe4_add_operation(part, MOE4_F32, moe4_normalized(x, inverse, weight),
                                     x * exact * weight, "v = x * inverse_rms * weight");
    moe4_add_operation(part, MOE4_BF16, value, x * exact * weight, "%s = bf16(v)", stage->name);
    return moe4_check_part(replay, part, stage_of(replay, operand), start + channel);
}

/* Does nothing if the block lacks the norm. */
static moe4_status replay_block_norm(const moe4_replay *replay, moe4_block_norm which, int slot,
                                     int64_t channel) {
    static const struct {
        int from, to;
    } stages[MOE4_NORM_COUNT] = {
        [MOE4_NORM_LATENT_IN] = {MOE4_BLOCK_UNNORMED_X, MOE4_BLOCK_LATENT_X},
        [MOE4_NORM_EXPERT] = {MOE4_BLOCK_G + MOE4_STAGE_D, MOE4_BLOCK_NORMED_D},
        [MOE4_NORM_LATENT_OUT] = {MOE4_BLOCK_LATENT_Y, MOE4_BLOCK_NORMED_Y},
        [MOE4_NORM_OUTPUT] = {MOE4_BLOCK_UNNORMED_Y, MOE4_BLOCK_Y},
    };
    const moe4_norm *norm = moe4_norm_of(replay->layer, which);
    return norm ? replay_norm(replay, norm, stage_of(replay, stages[which].from), stages[which].to,
                              slot, channel)
                : MOE4_OK;
}

static moe4_status replay_latent_x(const moe4_replay *replay, int64_t channel) {
    bool is_normed = stage_of(replay, MOE4_BLOCK_UNNORMED_X) != NULL;
    MOE4_TRY(replay_block_norm(replay, MOE4_NORM_LATENT_IN, MOE4_NO_INDEX, channel));
    return replay_linear(replay, is_normed ? MOE4_BLOCK_UNNORMED_X : MOE4_BLOCK_LATENT_X,
                         MOE4_PART_LATENT_IN, replay->token->x, channel);
}

/* ---- The router ---- */

static const uint16_t *router_x(const moe4_replay *replay) {
    return replay->token->router_x ? replay->token->router_x : replay->token->x;
}

static moe4_status replay_router_input(const moe4_replay *replay, int64_t channel) {
    const moe4_block *block = replay->layer->block;
    moe4_norm norm = {.scales = block->vectors[MOE4_VECTOR_NORM_WEIGHTS],
                      .epsilon = block->norm_epsilon};
    return replay_norm(replay, &norm, router_x(replay), MOE4_BLOCK_ROUTER_INPUT, MOE4_NO_INDEX,
                       channel);
}

static moe4_status replay_logit(const moe4_replay *replay, int64_t expert) {
    const uint16_t *normalized = stage_of(replay, MOE4_BLOCK_ROUTER_INPUT);
    const moe4_part *part = &replay->explanation->parts[replay->explanation->part_count];
    MOE4_TRY(replay_linear(replay, MOE4_BLOCK_LOGITS, MOE4_PART_ROUTER,
                           normalized ? normalized : router_x(replay), expert));
    return normalized ? replay_router_input(replay, part->sum.largest) : MOE4_OK;
}

/* ---- Experts ---- */

static moe4_expert_visit visit_of(const moe4_replay *replay, int slot) {
    const uint16_t *latent_x = stage_of(replay, MOE4_BLOCK_LATENT_X);
    return (moe4_expert_visit){replay->layer, replay->trace, slot,
                               .x = latent_x ? latent_x : replay->token->x};
}

static moe4_status follow_to_x(const moe4_replay *replay, const moe4_expert_visit *visit) {
    return stage_of(replay, MOE4_BLOCK_LATENT_X) ? replay_latent_x(replay, visit->followed)
                                                 : MOE4_OK;
}

static moe4_status replay_traced_shared(const moe4_replay *replay, moe4_expert_visit *visit,
                                        int64_t channel, bool follow) {
    const moe4_part *part;
    float value;
    MOE4_TRY(moe4_replay_output(replay, visit, MOE4_DOWN, channel, &value, &part));
    MOE4_TRY(moe4_check_part(replay, part, stage_of(replay, MOE4_BLOCK_SHARED_D), channel));
    return follow ? moe4_follow_input(replay, visit, MOE4_DOWN, part->sum.largest) : MOE4_OK;
}

/* A block's trace lacks the shared expert's inner stages, so it runs once more, alone. */
static moe4_status replay_shared(const moe4_replay *replay, int64_t channel, bool follow) {
    moe4_block_outputs trace;
    moe4_expert_visit visit = {moe4_part_of(replay->layer, MOE4_PART_SHARED), &trace, MOE4_NO_INDEX,
                               .x = replay->token->x};
    moe4_input alone = {.tokens = 1,
                        .top_k = 1,
                        .x = replay->token->x,
                        .ids = (int32_t[]){0},
                        .weights = (float[]){1}};
    moe4_status status = moe4_run_block(visit.layer, &alone, MOE4_SCHEDULE_AUTO, true, &trace);
    if (status == MOE4_OK)
        status = replay_traced_shared(replay, &visit, channel, follow);
    moe4_block_outputs_free(&trace);
    return status;
}

/* ---- Combines ---- */

typedef struct combination {
    moe4_part *part;
    float sum;
    double exact;
} combination;

static void add_term(combination *c, float weight, double exact_weight, float d, const char *what) {
    c->exact += exact_weight * d;
    c->sum = moe4_add_operation(c->part, MOE4_F32, fmaf(weight, d, c->sum), c->exact,
                                "sum += %.9g * %.9g (%s)", (double)weight, (double)d, what);
}

static void add_as_peer(const moe4_replay *replay, const moe4_peer_routes *routes, combination *c) {
    moe4_listener listener = moe4_listener_of(c->part);
    moe4_tracked sum = moe4_peer_combine(replay->peer, routes, &listener);
    if (stage_of(replay, MOE4_BLOCK_SHARED_D) && !stage_of(replay, MOE4_BLOCK_LATENT_Y))
        sum = moe4_tell_bf16(&listener, "sum = bf16(sum), the kernel's y", sum.value, sum.exact);
    c->sum = sum.value;
    c->exact = sum.exact;
}

static moe4_status add_routes(const moe4_replay *replay, combination *c) {
    const uint16_t *normed = stage_of(replay, MOE4_BLOCK_NORMED_D);
    const moe4_part *largest = NULL;
    double most = -1;
    moe4_peer_routes routes = {.count = replay->explanation->top_k};
    for (int slot = 0; slot < replay->explanation->top_k; slot++) {
        const moe4_explained_route *route = &replay->explanation->routes[slot];
        if (route->is_skipped)
            continue;
        moe4_expert_visit visit = visit_of(replay, slot);
        const moe4_part *part;
        float d, weight = replay->layer->weights_scale_input ? 1 : route->weight;
        MOE4_TRY(moe4_replay_output(replay, &visit, MOE4_DOWN, c->part->channel, &d, &part));
        if (normed)
            d = bf16_at(normed, slot * replay->layer->hidden + c->part->channel);
        routes.is_held[slot] = true;
        routes.weights[slot] = weight;
        routes.d[slot] = d;
        if (!replay->peer)
            add_term(c, weight, weight, d, MOE4_TEXT("slot %d", slot).text);
        bool has_weight = replay->peer && moe4_peer_weighs(replay->peer, MOE4_DOWN);
        double size = fabs(has_weight ? d : (double)weight * d);
        if (!isnan(most) && (isnan(size) || size > most)) {
            most = size;
            largest = part;
        }
    }
    if (replay->peer)
        add_as_peer(replay, &routes, c);
    if (!largest)
        return MOE4_OK;
    moe4_expert_visit visit = visit_of(replay, largest->slot);
    MOE4_TRY(replay_block_norm(replay, MOE4_NORM_EXPERT, largest->slot, c->part->channel));
    MOE4_TRY(moe4_follow_input(replay, &visit, MOE4_DOWN, largest->sum.largest));
    return follow_to_x(replay, &visit);
}

static moe4_status add_shared(const moe4_replay *replay, combination *c) {
    const float *logit = stage_of(replay, MOE4_BLOCK_SHARED_LOGIT);
    float given = replay->token->shared_weights ? *replay->token->shared_weights : 1;
    double exact = logit ? 1 / (1 + exp(-(double)*logit)) : given;
    float weight = logit ? moe4_add_operation(c->part, MOE4_F32, moe4_sigmoid(*logit), exact,
                                              "sigmoid(shared_logit)")
                         : given;
    add_term(c, weight, exact, bf16_at(stage_of(replay, MOE4_BLOCK_SHARED_D), c->part->channel),
             "shared_d");
    MOE4_TRY(replay_shared(replay, c->part->channel, false));
    return logit ? replay_shared_logit(replay) : MOE4_OK;
}

static moe4_status finish(const moe4_replay *replay, const combination *c, int operand) {
    moe4_add_operation(c->part, MOE4_BF16, c->sum, c->exact, "%s = bf16(sum)", c->part->stage);
    return moe4_check_part(replay, c->part, stage_of(replay, operand), c->part->channel);
}

static moe4_status replay_latent_y(const moe4_replay *replay, int64_t channel) {
    combination c = {.part = add_part(replay, MOE4_BLOCK_LATENT_Y, channel)};
    MOE4_TRY(add_routes(replay, &c));
    return finish(replay, &c, MOE4_BLOCK_LATENT_Y);
}

/* What latent_out reads, with or without a norm. */
static moe4_status replay_normed_y(const moe4_replay *replay, int64_t channel) {
    MOE4_TRY(replay_block_norm(replay, MOE4_NORM_LATENT_OUT, MOE4_NO_INDEX, channel));
    return replay_latent_y(replay, channel);
}

/* The block's sum, which is y unless a norm follows. */
static moe4_status replay_sum(const moe4_replay *replay, int64_t channel) {
    int sum = stage_of(replay, MOE4_BLOCK_UNNORMED_Y) ? MOE4_BLOCK_UNNORMED_Y : MOE4_BLOCK_Y;
    const uint16_t *normed_y = stage_of(replay, MOE4_BLOCK_NORMED_Y);
    const uint16_t *latent_y = normed_y ? normed_y : stage_of(replay, MOE4_BLOCK_LATENT_Y);
    bool has_shared = stage_of(replay, MOE4_BLOCK_SHARED_D) != NULL;
    if (latent_y && !has_shared) {
        const moe4_part *part = &replay->explanation->parts[replay->explanation->part_count];
        MOE4_TRY(replay_linear(replay, sum, MOE4_PART_LATENT_OUT, latent_y, channel));
        return replay_normed_y(replay, part->sum.largest);
    }
    combination c = {.part = add_part(replay, sum, channel)};
    if (latent_y) {
        moe4_part *part = moe4_add_part(replay, "latent_out", MOE4_NO_INDEX, channel);
        float projected;
        MOE4_TRY(project(replay, MOE4_PART_LATENT_OUT, latent_y, MOE4_BF16, part, &projected));
        add_term(&c, 1, 1, projected, part->stage);
        MOE4_TRY(replay_normed_y(replay, part->sum.largest));
    } else {
        MOE4_TRY(add_routes(replay, &c));
    }
    if (has_shared)
        MOE4_TRY(add_shared(replay, &c));
    return finish(replay, &c, sum);
}

moe4_status moe4_replay_stage(const moe4_replay *replay, int operand, int slot, int64_t channel) {
    switch (operand) {
    case MOE4_BLOCK_ROUTER_INPUT:
        return replay_router_input(replay, channel);
    case MOE4_BLOCK_LOGITS:
        return replay_logit(replay, channel);
    case MOE4_BLOCK_IDS:
    case MOE4_BLOCK_WEIGHTS:
        return replay_logit(replay, replay->explanation->routes[slot].expert);
    case MOE4_BLOCK_SHARED_LOGIT:
        return replay_shared_logit(replay);
    case MOE4_BLOCK_SHARED_D:
        return replay_shared(replay, channel, true);
    case MOE4_BLOCK_LATENT_X:
        return replay_latent_x(replay, channel);
    case MOE4_BLOCK_LATENT_Y:
        return replay_latent_y(replay, channel);
    case MOE4_BLOCK_UNNORMED_X:
        return replay_linear(replay, operand, MOE4_PART_LATENT_IN, replay->token->x, channel);
    case MOE4_BLOCK_NORMED_Y:
        return replay_normed_y(replay, channel);
    case MOE4_BLOCK_UNNORMED_Y:
        return replay_sum(replay, channel);
    case MOE4_BLOCK_Y:
        MOE4_TRY(replay_block_norm(replay, MOE4_NORM_OUTPUT, MOE4_NO_INDEX, channel));
        return replay_sum(replay, channel);
    case MOE4_BLOCK_NORMED_D:
        MOE4_TRY(replay_block_norm(replay, MOE4_NORM_EXPERT, slot, channel));
        operand = MOE4_BLOCK_G + MOE4_STAGE_D;
        break;
    default:
        break;
    }
    moe4_expert_visit visit = visit_of(replay, slot);
    MOE4_TRY(moe4_replay_expert(replay, &visit, (moe4_stage)(operand - MOE4_BLOCK_G), channel));
    return follow_to_x(replay, &visit);
}
