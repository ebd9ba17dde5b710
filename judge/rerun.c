#include "judge/rerun.h"

#include "common/base/check.h"
#include "common/base/parallel.h"
#include "common/core/block.h"
#include "common/tables/peers.h"
#include "cpu/marlin/nearest.h"

#include <inttypes.h>
#include <string.h>

/* With room for `more` after them, which are 0. */
static uint16_t *narrowed(const double *values, int64_t count, int64_t more, moe4_pool *pool) {
    uint16_t *narrow = MOE4_TAKE(pool, uint16_t, count + more);
    for (int64_t i = 0; narrow && i < count; i++)
        narrow[i] = moe4_f32_to_bf16((float)values[i]);
    return narrow;
}

static moe4_status check_calls(const moe4_judge_args *args) {
    MOE4_TRY(moe4_check_alignment("call_tokens", args->call_tokens, sizeof *args->call_tokens));
    MOE4_TRY(moe4_check_alignment("cut_ids", args->cut_ids, sizeof *args->cut_ids));
    MOE4_TRY(moe4_check_range("calls", args->calls, 1, MOE4_MAX_TOKENS));
    int64_t before_last = 0, total = 0;
    for (int64_t call = 0; call < args->calls; call++) {
        MOE4_TRY(
            moe4_check_range("each of call_tokens", args->call_tokens[call], 1, MOE4_MAX_TOKENS));
        before_last = total;
        total += args->call_tokens[call];
    }
    if (before_last < args->tokens && args->tokens <= total)
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                     "call_tokens add up to %" PRId64 ", and x's %" PRId64
                     " tokens do not end in the last call",
                     total, args->tokens);
}

moe4_status moe4_rerun_open(const moe4_subject *subject, moe4_pool *pool, moe4_rerun *rerun) {
    const moe4_judge_args *args = subject->args;
    int64_t values = subject->tokens * subject->width;
    if (args->call_tokens)
        MOE4_TRY(check_calls(args));
    *rerun = (moe4_rerun){.subject = subject,
                          .x = narrowed(subject->x, values, 0, pool),
                          .router_x = narrowed(subject->router_x, values, 0, pool),
                          .call_count = args->call_tokens ? args->calls : 1};
    rerun->calls = MOE4_TAKE(pool, moe4_span, rerun->call_count);
    MOE4_TRY(moe4_pool_check(pool));
    for (int64_t call = 0, first = 0; call < rerun->call_count; call++) {
        int64_t whole = args->call_tokens ? args->call_tokens[call] : subject->tokens;
        int64_t kept = moe4_min(whole, subject->tokens - first);
        rerun->calls[call] = (moe4_span){first, kept, whole - kept};
        first += kept;
    }
    return MOE4_OK;
}

static moe4_status dispatch(moe4_call call) {
    MOE4_TRY(moe4_call_workspace_size(call.layer->device, &call, &call.workspace_bytes));
    moe4_pool pool = {0};
    call.workspace = moe4_pool_take(&pool, 1, call.workspace_bytes);
    moe4_status status = moe4_pool_check(&pool);
    return moe4_pool_release(&pool,
                             status == MOE4_OK ? moe4_dispatch(call.layer->device, &call) : status);
}

moe4_status moe4_rerun_span(const moe4_rerun *rerun, const moe4_layer *layer, moe4_span span,
                            uint16_t *y) {
    const moe4_subject *subject = rerun->subject;
    int64_t first = span.first * subject->width;
    bool has_routes = subject->args->weights != NULL;
    moe4_call call = {
        .op = has_routes ? MOE4_OP_BLOCK_WITH_ROUTES : MOE4_OP_BLOCK,
        .layer = layer,
        .dims = {[MOE4_DIM_TOKENS] = span.count,
                 [MOE4_DIM_TOP_K] =
                     has_routes ? subject->top_k : moe4_router_dim(layer, MOE4_DIM_TOP_K)},
        .tensors = {[MOE4_BLOCK_X] = (void *)(rerun->x + first), [MOE4_BLOCK_Y] = y + first},
        .shared.weights = subject->shared_weights ? subject->shared_weights + span.first : NULL};
    if (has_routes) {
        call.tensors[MOE4_BLOCK_IDS] = subject->ids + span.first * subject->top_k;
        call.tensors[MOE4_BLOCK_WEIGHTS] = subject->weights + span.first * subject->top_k;
    } else {
        call.tensors[MOE4_BLOCK_ROUTER_X] = (void *)(rerun->router_x + first);
        if (moe4_vocabulary(layer))
            call.tensors[MOE4_BLOCK_TOKEN_IDS] = (void *)(subject->args->token_ids + span.first);
    }
    return dispatch(call);
}

bool moe4_has_atomics(const moe4_variant *variant) {
    return variant->peer && variant->peer->rules.marlin.processors;
}

bool moe4_scales_by_call(const moe4_variant *variant) {
    return variant->peer && variant->peer->rules.quantizer.span == MOE4_SPAN_CALL;
}

bool moe4_is_routed_only(const moe4_layer *layer) {
    return !moe4_part_of(layer, MOE4_PART_SHARED) && !moe4_part_of(layer, MOE4_PART_LATENT_IN) &&
           !moe4_norm_of(layer, MOE4_NORM_EXPERT) && !moe4_norm_of(layer, MOE4_NORM_OUTPUT);
}

/* Of the tokens that were cut off, only the places of their routes matter. They run with an x and
 * weights of 0, and so give zeros in any order. */
static moe4_status rerun_nearest(const moe4_rerun *rerun, const moe4_layer *layer, moe4_span span,
                                 moe4_pool *pool, uint16_t *y) {
    const moe4_subject *subject = rerun->subject;
    int64_t width = subject->width, top_k = subject->top_k, first = span.first * width;
    int64_t cut = subject->args->cut_ids ? span.cut : 0, tokens = span.count + cut;
    int32_t *ids = MOE4_TAKE(pool, int32_t, tokens * top_k);
    float *weights = MOE4_TAKE(pool, float, tokens *top_k);
    uint16_t *nearest = MOE4_TAKE(pool, uint16_t, tokens * width);
    uint16_t *x = narrowed(subject->x + first, span.count * width, cut * width, pool);
    uint16_t *candidate = narrowed(subject->y + first, span.count * width, cut * width, pool);
    MOE4_TRY(moe4_pool_check(pool));
    size_t routes = (size_t)(span.count * top_k);
    memcpy(ids, subject->ids + span.first * top_k, routes * sizeof *ids);
    memcpy(weights, subject->weights + span.first * top_k, routes * sizeof *weights);
    if (cut)
        memcpy(ids + routes, subject->args->cut_ids, (size_t)(cut * top_k) * sizeof *ids);
    moe4_call call = {.op = MOE4_OP_FORWARD,
                      .layer = layer,
                      .dims = {[MOE4_DIM_TOKENS] = tokens,
                               [MOE4_DIM_TOP_K] = top_k,
                               [MOE4_DIM_EXPERTS] = layer->experts,
                               [MOE4_DIM_HIDDEN] = width,
                               [MOE4_DIM_INTERMEDIATE] = layer->intermediate},
                      .tensors = {[MOE4_LAYER_X] = x,
                                  [MOE4_LAYER_IDS] = ids,
                                  [MOE4_LAYER_WEIGHTS] = weights,
                                  [MOE4_LAYER_Y] = nearest}};
    MOE4_TRY(moe4_marlin_nearest(&call, candidate));
    memcpy(y + first, nearest, (size_t)(span.count * width) * sizeof *y);
    return MOE4_OK;
}

moe4_status moe4_rerun_all(const moe4_rerun *rerun, const moe4_layer *layer, uint16_t *y) {
    const moe4_peer *peer = layer->variant->peer;
    if (!peer || !moe4_peer_follows_batch(peer))
        return moe4_rerun_span(rerun, layer, (moe4_span){0, rerun->subject->tokens, 0}, y);
    bool searches = moe4_has_atomics(layer->variant) && rerun->subject->args->weights &&
                    moe4_is_routed_only(layer);
    for (const moe4_span *call = rerun->calls; call < rerun->calls + rerun->call_count; call++) {
        moe4_pool pool = {0};
        MOE4_TRY(moe4_pool_release(&pool, searches ? rerun_nearest(rerun, layer, *call, &pool, y)
                                                   : moe4_rerun_span(rerun, layer, *call, y)));
    }
    return MOE4_OK;
}
