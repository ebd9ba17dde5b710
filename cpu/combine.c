#include "cpu/combine.h"

#include "common/numeric/bf16.h"
#include "cpu/batch.h"
#include "cpu/device.h"
#include "cpu/parallel.h"

#include <math.h>

typedef struct combination {
    const moe4_combine_args *args;
    int32_t first_expert;
} combination;

static void combine_token(const void *context, int64_t token) {
    const combination *job = context;
    const moe4_combine_args *args = job->args;
    const uint16_t *d = args->d;
    uint16_t *y = args->y;
    for (int64_t column = 0; column < args->hidden; column++) {
        float sum = 0.0f;
        for (int64_t route = token * args->top_k; route < (token + 1) * args->top_k; route++)
            if (moe4_holds_id(job->first_expert, args->experts, args->ids[route]))
                sum = fmaf(args->weights[route], moe4_bf16_to_f32(d[route * args->hidden + column]),
                           sum);
        y[token * args->hidden + column] = moe4_f32_to_bf16(sum);
    }
}

void moe4_combine_ref(const moe4_combine_args *args, int32_t first_expert, int threads) {
    combination job = {args, first_expert};
    int64_t work = args->tokens * args->top_k * args->hidden * MOE4_SCALAR_COST;
    moe4_parallel_for(threads, args->tokens, work, combine_token, &job);
}

moe4_status moe4_cpu_combine(moe4_device *device, const moe4_call *call) {
    moe4_combine_args args = {.tokens = call->dims[MOE4_DIM_TOKENS],
                              .hidden = call->dims[MOE4_DIM_HIDDEN],
                              .top_k = (int32_t)call->dims[MOE4_DIM_TOP_K],
                              .experts = (int32_t)call->dims[MOE4_DIM_EXPERTS],
                              .d = call->tensors[MOE4_COMBINE_D],
                              .ids = call->tensors[MOE4_COMBINE_IDS],
                              .weights = call->tensors[MOE4_COMBINE_WEIGHTS],
                              .y = call->tensors[MOE4_COMBINE_Y]};
    moe4_combine_ref(&args, 0, moe4_as_cpu(device)->threads);
    return MOE4_OK;
}
