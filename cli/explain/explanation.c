/* Finds the element, has it replayed, and sets the float64 layer beside the parts. */
#include "cli/explain/replay.h"
#include "common/core/block.h"

#include <stdlib.h>

static moe4_status find_stage(const moe4_block_outputs *trace, const char *name, int *found) {
    moe4_text known = {""};
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const char *stage = trace->signature.operands[i].name;
        if (!trace->tensors[i])
            continue;
        *found = i;
        if (strcmp(stage, name) == 0)
            return MOE4_OK;
        moe4_append(&known, "%s%s", known.text[0] ? ", " : "", stage);
    }
    return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "this call computes no stage '%s'; it has %s", name,
                     known.text);
}

/* `extent` is 0 if the stage has no such axis. */
static moe4_status check_index(const char *stage, const char *option, int64_t index,
                               int64_t extent) {
    if (!extent && index != MOE4_NO_INDEX)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "stage %s takes no %s", stage, option);
    if (extent && index == MOE4_NO_INDEX)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "stage %s needs %s, from 0 to %" PRId64, stage,
                         option, extent - 1);
    if (index >= extent)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s is %" PRId64 ", but stage %s has 0 to %" PRId64,
                         option, index, stage, extent - 1);
    return MOE4_OK;
}

static moe4_status check_element(const moe4_replay *replay, int operand, moe4_element element) {
    const moe4_resolved_operand *stage = &replay->trace->signature.operands[operand];
    int slots = stage->rank == 3 || operand == MOE4_BLOCK_IDS || operand == MOE4_BLOCK_WEIGHTS;
    MOE4_TRY(check_index(stage->name, "--slot", element.slot, slots ? stage->shape[1] : 0));
    MOE4_TRY(check_index(stage->name, "--channel", element.channel,
                         stage->rank > 1 + slots ? stage->shape[1 + slots] : 0));
    if (stage->rank == 3 && replay->explanation->routes[element.slot].is_skipped)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "slot %" PRId64 " has the id %" PRId32
                         ", which the layer does not hold, so the route is skipped and its stages "
                         "are +0",
                         element.slot, replay->explanation->routes[element.slot].expert);
    return MOE4_OK;
}

static void set_references(moe4_explanation *explanation, const char *stage, const double *values,
                           int64_t width) {
    for (int i = 0; i < explanation->part_count; i++) {
        moe4_part *part = &explanation->parts[i];
        if (strcmp(part->stage, stage) != 0)
            continue;
        part->has_reference = true;
        part->reference = values[(part->slot > 0 ? part->slot : 0) * width + part->channel];
    }
}

/* Some kernels' d has the route's weight in it. */
static void weigh_routes(const moe4_replay *replay, const float *weights, double *d) {
    if (!replay->peer || !moe4_peer_weighs(replay->peer, MOE4_DOWN))
        return;
    for (int64_t i = 0; i < replay->explanation->top_k * replay->layer->hidden; i++)
        d[i] *= (double)weights[i / replay->layer->hidden];
}

/* The float64 layer gives its inner stages only from an x in bf16, so not behind a latent one. */
static moe4_status compute_references(const moe4_replay *replay, double *y, size_t room) {
    const moe4_layer *layer = replay->layer;
    moe4_explanation *explanation = replay->explanation;
    void *const *traced = replay->trace->tensors;
    double *const stages[MOE4_COMMON_STAGE_COUNT] = {y + room, y + 2 * room, y + 3 * room,
                                                     y + 4 * room};
    moe4_forward_args args = {
        .size = sizeof args,
        .tokens = 1,
        .top_k = explanation->top_k,
        .x = replay->token->x,
        .ids = explanation->has_router ? traced[MOE4_BLOCK_IDS] : replay->token->ids,
        .weights = explanation->has_router ? traced[MOE4_BLOCK_WEIGHTS] : replay->token->weights};
    if (!traced[MOE4_BLOCK_LATENT_X]) {
        MOE4_TRY(moe4_reference_forward(layer, &args, stages, y));
        weigh_routes(replay, args.weights, stages[MOE4_STAGE_D]);
        for (int stage = 0; stage < MOE4_COMMON_STAGE_COUNT; stage++)
            set_references(
                explanation, replay->trace->signature.operands[MOE4_BLOCK_G + stage].name,
                stages[stage], stage == MOE4_STAGE_D ? layer->hidden : layer->intermediate);
    }
    MOE4_TRY(moe4_reference_block(layer, &args, y));
    set_references(explanation, "y", y, 0);
    return MOE4_OK;
}

static moe4_status add_references(const moe4_replay *replay) {
    const moe4_layer *layer = replay->layer;
    /* For y, and then for each stage of the experts. */
    size_t room = (size_t)(replay->explanation->top_k * (layer->hidden + layer->intermediate) +
                           moe4_block_hidden(layer));
    double *memory = calloc((1 + MOE4_COMMON_STAGE_COUNT) * room, sizeof *memory);
    if (!memory)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for the float64 layer");
    moe4_status status = compute_references(replay, memory, room);
    free(memory);
    return status;
}

moe4_input moe4_one_token(const moe4_input *input, int64_t token) {
    return (moe4_input){
        .tokens = 1,
        .shared_weights = input->shared_weights ? input->shared_weights + token : NULL,
        .hidden = input->hidden,
        .top_k = input->top_k,
        .x = input->x + token * input->hidden,
        .router_x = input->router_x ? input->router_x + token * input->hidden : NULL,
        .token_ids = input->token_ids ? input->token_ids + token : NULL,
        .ids = input->ids ? input->ids + token * input->top_k : NULL,
        .weights = input->ids ? input->weights + token * input->top_k : NULL};
}

/* Its tensors are the token's rows of the trace's. */
static moe4_block_outputs trace_of_token(const moe4_block_outputs *trace, int64_t token) {
    moe4_block_outputs own = *trace;
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        if (own.tensors[i])
            own.tensors[i] =
                (char *)own.tensors[i] + (size_t)token * own.signature.operands[i].token_bytes;
    return own;
}

static moe4_status replay_element(const moe4_replay *replay, moe4_element element) {
    int operand = 0;
    moe4_replay_routes(replay);
    MOE4_TRY(find_stage(replay->trace, element.stage, &operand));
    MOE4_TRY(check_element(replay, operand, element));
    MOE4_TRY(moe4_replay_stage(replay, operand, (int)element.slot, element.channel));
    return add_references(replay);
}

moe4_status moe4_explain(const moe4_layer *layer, const moe4_input *input, int64_t token,
                         const moe4_block_outputs *trace, moe4_element element,
                         moe4_explanation *explanation) {
    *explanation = (moe4_explanation){.parts = calloc(MOE4_MOST_PARTS, sizeof(moe4_part))};
    if (!explanation->parts)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for the explanation");
    moe4_input own = moe4_one_token(input, token);
    moe4_block_outputs own_trace = trace_of_token(trace, token);
    moe4_replay replay = {layer,       &own, &own_trace,
                          explanation, NULL, token * trace->signature.dims[MOE4_DIM_TOP_K]};
    if (!moe4_peer_rules_of(layer->variant))
        return replay_element(&replay, element);
    moe4_peer_call peer;
    replay.peer = &peer;
    moe4_status status = moe4_open_peer_call(layer, input, trace, &peer);
    if (status == MOE4_OK)
        status = replay_element(&replay, element);
    moe4_peer_call_close(&peer);
    return status;
}

void moe4_explanation_free(moe4_explanation *explanation) {
    for (int i = 0; i < explanation->part_count; i++) {
        free(explanation->parts[i].sum.products);
        free(explanation->parts[i].sum.steps);
    }
    free(explanation->parts);
    *explanation = (moe4_explanation){0};
}
