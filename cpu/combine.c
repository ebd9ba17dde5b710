#include "cpu/combine.h"

#include "common/numeric/activation.h"
#include "common/numeric/bf16.h"
#include "cpu/batch.h"
#include "cpu/device.h"

#include <math.h>

static float sum_routes(const moe4_combination *job, int64_t token, int64_t column) {
    float sum = 0.0f;
    for (int64_t route = token * job->top_k; route < (token + 1) * job->top_k; route++) {
        if (job->ids && !moe4_holds_id(job->first_expert, job->experts, job->ids[route]))
            continue;
        int64_t at = route * job->hidden + column;
        float d = job->d_is_f32 ? ((const float *)job->d)[at]
                                : moe4_bf16_to_f32(((const uint16_t *)job->d)[at]);
        sum = fmaf(job->weights ? job->weights[route] : 1.0f, d, sum);
    }
    return sum;
}

float moe4_shared_weight(moe4_shared_term shared) {
    bool is_fused = shared.weights && (!shared.ids || *shared.ids == shared.id);
    return is_fused ? *shared.weights : shared.logits ? moe4_sigmoid(*shared.logits) : 1.0f;
}

static void combine_token(const void *context, int64_t token) {
    const moe4_combination *job = context;
    moe4_shared_term shared = moe4_shared_term_from(job->shared, token, job->hidden);
    float shared_weight = moe4_shared_weight(shared);
    for (int64_t column = 0; column < job->hidden; column++) {
        float sum = sum_routes(job, token, column);
        if (shared.d)
            sum = fmaf(shared_weight, moe4_bf16_to_f32(shared.d[column]), sum);
        job->y[token * job->hidden + column] = moe4_f32_to_bf16(sum);
    }
}

void moe4_combine_ref(const moe4_combination *combination, int threads) {
    int64_t tokens = combination->tokens;
    int64_t work = tokens * combination->top_k * combination->hidden * MOE4_SCALAR_COST;
    moe4_parallel_for(threads, tokens, work, combine_token, combination);
}

moe4_status moe4_cpu_combine(moe4_device *device, const moe4_call *call) {
    moe4_combination combination = {.d = call->tensors[MOE4_COMBINE_D],
                                    .ids = call->tensors[MOE4_COMBINE_IDS],
                                    .weights = call->tensors[MOE4_COMBINE_WEIGHTS],
                                    .shared = call->shared,
                                    .y = call->tensors[MOE4_COMBINE_Y],
                                    .tokens = call->dims[MOE4_DIM_TOKENS],
                                    .top_k = call->dims[MOE4_DIM_TOP_K],
                                    .hidden = call->dims[MOE4_DIM_HIDDEN],
                                    .first_expert = call->first_expert,
                                    .experts = (int32_t)call->dims[MOE4_DIM_EXPERTS]};
    moe4_combine_ref(&combination, moe4_as_cpu(device)->threads);
    return MOE4_OK;
}
