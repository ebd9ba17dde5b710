#include "judge/exact.h"

#include "common/core/block.h"

static bool have_same_bits(double candidate, uint16_t oracle) {
    double value = (double)moe4_bf16_to_f32(oracle);
    return isnan(value) ? isnan(candidate)
                        : value == candidate && !signbit(value) == !signbit(candidate);
}

static uint16_t *narrowed(const double *values, int64_t count, moe4_pool *pool) {
    uint16_t *narrow = MOE4_TAKE(pool, uint16_t, count);
    for (int64_t i = 0; narrow && i < count; i++)
        narrow[i] = moe4_f32_to_bf16((float)values[i]);
    return narrow;
}

/* On the first `tokens` of the call. */
static moe4_status compare(const moe4_subject *subject, const moe4_layer *layer, moe4_call call,
                           int64_t tokens, bool *is_same) {
    call.layer = layer;
    call.dims[MOE4_DIM_TOKENS] = tokens;
    MOE4_TRY(moe4_dispatch(layer->device, &call));
    const uint16_t *y = call.tensors[MOE4_BLOCK_Y];
    for (int64_t i = 0; i < tokens * subject->width && *is_same; i++)
        *is_same = have_same_bits(subject->y[i], y[i]);
    return MOE4_OK;
}

static moe4_status try_layer(const moe4_subject *subject, const moe4_layer *layer, moe4_call call,
                             moe4_pool *pool, bool *is_same) {
    MOE4_TRY(moe4_layer_workspace_size(layer, subject->tokens, (int32_t)call.dims[MOE4_DIM_TOP_K],
                                       &call.workspace_bytes));
    call.workspace = moe4_pool_take(pool, 1, call.workspace_bytes);
    MOE4_TRY(moe4_pool_check(pool));
    *is_same = true;
    MOE4_TRY(compare(subject, layer, call, 1, is_same));
    return *is_same ? compare(subject, layer, call, subject->tokens, is_same) : MOE4_OK;
}

static moe4_status try_variant(const moe4_subject *subject, const moe4_layer_desc *desc,
                               moe4_call call, bool *is_same) {
    moe4_layer *layer = NULL;
    moe4_status status = moe4_layer_create(subject->layer->device, desc, &layer);
    if (status != MOE4_OK) /* the recipe does not take these formats or input scales */
        return status == MOE4_ERROR_MEMORY ? status : MOE4_OK;
    moe4_pool pool = {0};
    status = moe4_pool_release(&pool, try_layer(subject, layer, call, &pool, is_same));
    moe4_layer_destroy(layer);
    return status;
}

int moe4_bits_of_variant(const moe4_variant *variant) {
    moe4_rule_traits traits = moe4_traits_of(&variant->recipe->gate_up);
    return traits.has_segments ? 8 : traits.quantizes_input ? 4 : 16;
}

static bool is_worth_trying(const moe4_subject *subject, int row) {
    for (int earlier = 0; earlier < row; earlier++)
        if (moe4_variants[earlier].recipe == moe4_variants[row].recipe)
            return false;
    return moe4_bits_of_variant(&moe4_variants[row]) >= subject->args->activation_bits;
}

static moe4_status try_variants(const moe4_subject *subject, moe4_layer_desc desc, moe4_pool *pool,
                                uint32_t *variants) {
    int64_t values = subject->tokens * subject->width;
    bool has_routes = subject->args->weights != NULL;
    moe4_call call = {
        .op = has_routes ? MOE4_OP_BLOCK_WITH_ROUTES : MOE4_OP_BLOCK,
        .dims = {[MOE4_DIM_TOP_K] =
                     has_routes ? subject->top_k : moe4_router_dim(subject->layer, MOE4_DIM_TOP_K)},
        .tensors = {[MOE4_BLOCK_X] = narrowed(subject->x, values, pool),
                    [MOE4_BLOCK_Y] = MOE4_TAKE(pool, uint16_t, values)},
        .shared.weights = subject->shared_weights};
    if (has_routes) {
        call.tensors[MOE4_BLOCK_IDS] = subject->ids;
        call.tensors[MOE4_BLOCK_WEIGHTS] = subject->weights;
    } else {
        call.tensors[MOE4_BLOCK_ROUTER_X] = narrowed(subject->router_x, values, pool);
        if (moe4_vocabulary(subject->layer))
            call.tensors[MOE4_BLOCK_TOKEN_IDS] = (void *)subject->args->token_ids;
    }
    MOE4_TRY(moe4_pool_check(pool));
    for (int row = 0; row < moe4_variant_count; row++) {
        bool is_same = false;
        desc.variant = moe4_variants[row].name;
        if (is_worth_trying(subject, row))
            MOE4_TRY(try_variant(subject, &desc, call, &is_same));
        *variants |= (uint32_t)is_same << row;
    }
    return MOE4_OK;
}

moe4_status moe4_find_exact(const moe4_subject *subject, moe4_layer_desc desc, uint32_t *variants) {
    if (subject->args->without_shared)
        desc.shared = NULL;
    if (subject->args->without_shared || subject->shared_weights)
        desc.shared_gate = NULL;
    *variants = 0;
    moe4_pool pool = {0};
    return moe4_pool_release(&pool, try_variants(subject, desc, &pool, variants));
}
