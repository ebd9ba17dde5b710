/* The stages within one expert: a routed one, or the shared one. */
#include "cli/explain/replay.h"

#include "common/numeric/activation.h"
#include "cpu/reference.h"

static const moe4_stage outputs[MOE4_PROJECTION_COUNT] = {MOE4_STAGE_G, MOE4_STAGE_U, MOE4_STAGE_D};
static const moe4_stage inputs[MOE4_PROJECTION_COUNT] = {MOE4_STAGE_GATE_INPUT, MOE4_STAGE_UP_INPUT,
                                                         MOE4_STAGE_DOWN_INPUT};

static bool is_shared(const moe4_expert_visit *visit) {
    return visit->slot == MOE4_NO_INDEX;
}

/* The visit's row of a stage, as the oracle computed it. */
static const uint16_t *row_of(const moe4_expert_visit *visit, moe4_stage stage) {
    const moe4_resolved_operand *operand = &visit->trace->signature.operands[MOE4_BLOCK_G + stage];
    const uint16_t *rows = visit->trace->tensors[MOE4_BLOCK_G + stage];
    return rows + (is_shared(visit) ? 0 : visit->slot) * operand->shape[operand->rank - 1];
}

static moe4_part *add_part(const moe4_replay *replay, const moe4_expert_visit *visit,
                           moe4_stage stage, int64_t channel) {
    static const char *const names[MOE4_STAGE_COUNT][2] = {{"g", "shared_g"},
                                                           {"u", "shared_u"},
                                                           {"h", "shared_h"},
                                                           {"d", "shared_d"},
                                                           {"gate_input", "shared_gate_input"},
                                                           {"up_input", "shared_up_input"},
                                                           {"down_input", "shared_down_input"}};
    return moe4_add_part(replay, names[stage][is_shared(visit)], visit->slot, channel);
}

static moe4_projected_row row_to_project(const moe4_replay *replay, const moe4_expert_visit *visit,
                                         moe4_projection projection, int64_t channel) {
    moe4_projected_row row = {.layer = visit->layer,
                              .projection = projection,
                              .row = channel,
                              .source =
                                  projection == MOE4_DOWN ? row_of(visit, MOE4_STAGE_H) : visit->x};
    if (is_shared(visit))
        return row;
    const moe4_explained_route *route = &replay->explanation->routes[visit->slot];
    row.expert = route->expert - visit->layer->first_expert;
    if (visit->layer->weights_scale_input && projection != MOE4_DOWN)
        row.route_weight = &route->weight;
    row.peer = (moe4_peer_route){.call = replay->peer,
                                 .route = (int32_t)replay->first_route + visit->slot,
                                 .weight = &route->weight,
                                 .g = visit->layer->has_gate ? row_of(visit, MOE4_STAGE_G) : NULL,
                                 .u = row_of(visit, MOE4_STAGE_U)};
    return row;
}

moe4_status moe4_replay_output(const moe4_replay *replay, const moe4_expert_visit *visit,
                               moe4_projection projection, int64_t channel, float *value,
                               const moe4_part **added) {
    moe4_part *part = add_part(replay, visit, outputs[projection], channel);
    moe4_projected_row row = row_to_project(replay, visit, projection, channel);
    *added = part;
    MOE4_TRY(moe4_replay_projection(replay, &row, part, value));
    bool rounds = moe4_layer_traits(visit->layer, projection).rounds_result;
    float rounded = moe4_add_operation(
        part, MOE4_BF16, *value, part->operations[part->operation_count - 1].exact,
        "%s = bf16(v)%s", part->stage, rounds ? "" : ", for the trace; v goes on");
    if (rounds)
        *value = rounded;
    return moe4_check_part(replay, part, row_of(visit, outputs[projection]), channel);
}

/* Adds nothing where the recipe takes its input as it is. */
static moe4_status replay_input(const moe4_replay *replay, moe4_expert_visit *visit,
                                moe4_projection projection, int64_t column) {
    if (projection != MOE4_DOWN)
        visit->followed = column;
    if (!moe4_layer_traits(visit->layer, projection).quantizes_input)
        return MOE4_OK;
    moe4_part *part = add_part(replay, visit, inputs[projection], column);
    moe4_projected_row row = row_to_project(replay, visit, projection, column);
    if (row.peer.call)
        moe4_replay_peer_quantization(&row, part);
    else
        moe4_replay_quantization(&row, part);
    return moe4_check_part(replay, part, row_of(visit, inputs[projection]), column);
}

/* The limit, and the constants that the layer was given. */
static void add_constants(const moe4_layer *layer, moe4_part *part) {
    moe4_constants given = layer->constants;
    moe4_add_operand(part, "limit", moe4_constants_of(layer->activation, given).limit);
    if (given.up_limit != 0)
        moe4_add_operand(part, "up_limit", given.up_limit);
    if (given.alpha != 0)
        moe4_add_operand(part, "alpha", given.alpha);
    if (given.offset != 0)
        moe4_add_operand(part, "offset", given.offset);
}

static void activate(const moe4_layer *layer, float g, float u, moe4_part *part) {
    const char *name = moe4_activation_names[layer->activation];
    bool is_joint = moe4_activation_needs_gate(layer->activation);
    double exact = moe4_reference_activation(layer, g, u);
    if (layer->has_gate)
        moe4_add_operand(part, "g", g);
    moe4_add_operand(part, "u", u);
    if (is_joint)
        add_constants(layer, part);
    else if (layer->has_gate)
        moe4_add_operation(part, MOE4_F32, moe4_activate(layer->activation, g),
                           moe4_reference_activation(layer, g, 1), "a = %s(g)", name);
    float h =
        layer->has_gate ? moe4_gated(&layer->gating, g, u) : moe4_activate(layer->activation, u);
    if (is_joint || !layer->has_gate)
        moe4_add_operation(part, MOE4_F32, h, exact, "v = %s(%s)", name,
                           is_joint ? "g, u, limit" : "u");
    else
        moe4_add_operation(part, MOE4_F32, h, exact, "v = a * u");
    moe4_add_operation(part, MOE4_BF16, h, exact, "%s = bf16(v)", part->stage);
}

static moe4_status replay_h(const moe4_replay *replay, moe4_expert_visit *visit, int64_t channel) {
    moe4_part *part = add_part(replay, visit, MOE4_STAGE_H, channel);
    const moe4_part *projected;
    float g = 0, u;
    if (visit->layer->has_gate)
        MOE4_TRY(moe4_replay_output(replay, visit, MOE4_GATE, channel, &g, &projected));
    MOE4_TRY(moe4_replay_output(replay, visit, MOE4_UP, channel, &u, &projected));
    moe4_listener listener = moe4_listener_of(part);
    if (replay->peer && !is_shared(visit))
        moe4_peer_activate(replay->peer, moe4_f32_to_bf16(g), moe4_f32_to_bf16(u), &listener);
    else
        activate(visit->layer, g, u, part);
    MOE4_TRY(moe4_check_part(replay, part, row_of(visit, MOE4_STAGE_H), channel));
    return replay_input(replay, visit, MOE4_UP, projected->sum.largest);
}

moe4_status moe4_follow_input(const moe4_replay *replay, moe4_expert_visit *visit,
                              moe4_projection projection, int64_t column) {
    MOE4_TRY(replay_input(replay, visit, projection, column));
    return projection == MOE4_DOWN ? replay_h(replay, visit, column) : MOE4_OK;
}

moe4_status moe4_replay_expert(const moe4_replay *replay, moe4_expert_visit *visit,
                               moe4_stage stage, int64_t channel) {
    for (moe4_projection projection = 0; projection < MOE4_PROJECTION_COUNT; projection++) {
        if (stage == inputs[projection])
            return moe4_follow_input(replay, visit, projection, channel);
        if (stage != outputs[projection])
            continue;
        const moe4_part *part;
        float value;
        MOE4_TRY(moe4_replay_output(replay, visit, projection, channel, &value, &part));
        return moe4_follow_input(replay, visit, projection, part->sum.largest);
    }
    return replay_h(replay, visit, channel);
}
