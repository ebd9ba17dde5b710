/* The weighted sum of a token's routes. */
#include "common/core/device.h"
#include "common/core/error.h"
#include "common/core/sized.h"
#include "common/operators/rows.h"

/* clang-format off */
const moe4_operator moe4_combine_row = {
    .name = "combine",
    .sizes = {MOE4_TOKENS("tokens"), MOE4_TOP_K("top_k"), MOE4_EXPERTS("experts"),
              MOE4_HIDDEN("hidden", 16)},
    .operands = {
        [MOE4_COMBINE_D] = {MOE4_INPUT("d", VALUES), MOE4_SHAPE(MOE4_BF16, DIM_T, DIM_K, DIM_H)},
        [MOE4_COMBINE_IDS] = {MOE4_INPUT("ids", IDS), MOE4_SHAPE(MOE4_I32, DIM_T, DIM_K)},
        [MOE4_COMBINE_WEIGHTS] = {MOE4_INPUT("weights", ROUTING_WEIGHTS),
                                  MOE4_SHAPE(MOE4_F32, DIM_T, DIM_K)},
        [MOE4_COMBINE_Y] = {MOE4_OUTPUT("y"), MOE4_SHAPE(MOE4_BF16, DIM_T, DIM_H)},
    },
};
/* clang-format on */

moe4_status moe4_combine(moe4_device *device, const moe4_combine_args *args) {
    moe4_combine_args ours;
    MOE4_TRY(MOE4_READ_SIZED(moe4_combine_args, stream, args, &ours));
    moe4_call call = {.op = MOE4_OP_COMBINE,
                      .dims = {[MOE4_DIM_TOKENS] = ours.tokens,
                               [MOE4_DIM_TOP_K] = ours.top_k,
                               [MOE4_DIM_EXPERTS] = ours.experts,
                               [MOE4_DIM_HIDDEN] = ours.hidden},
                      .tensors = {[MOE4_COMBINE_D] = (void *)ours.d,
                                  [MOE4_COMBINE_IDS] = (void *)ours.ids,
                                  [MOE4_COMBINE_WEIGHTS] = (void *)ours.weights,
                                  [MOE4_COMBINE_Y] = ours.y},
                      .stream = ours.stream};
    return moe4_dispatch(device, &call);
}
