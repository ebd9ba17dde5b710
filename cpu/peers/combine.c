/* The sum of a token's routes. */
#include "cpu/peers/peer.h"

#include <math.h>
#include <stdio.h>

/* PyTorch's reduction deals its terms to this many sums in turn, and then adds those in order. */
enum { TORCH_SUMS = 4 };

static moe4_tracked tell_term(const moe4_listener *listener, const char *sum, float weight, float d,
                              int slot, moe4_tracked result) {
    char formula[80];
    if (listener)
        (void)snprintf(formula, sizeof formula, "%s += %.9g * %.9g (slot %d)", sum, (double)weight,
                       (double)d, slot);
    return moe4_tell_f32(listener, formula, result.value, result.exact);
}

static moe4_tracked in_order(const moe4_peer_routes *routes, bool weighs,
                             const moe4_listener *listener) {
    moe4_tracked sum = {0, 0};
    for (int slot = 0; slot < routes->count; slot++) {
        if (!routes->is_held[slot])
            continue;
        float weight = weighs ? routes->weights[slot] : 1, d = routes->d[slot];
        sum = tell_term(listener, "sum", weight, d, slot,
                        (moe4_tracked){fmaf(weight, d, sum.value), sum.exact + (double)weight * d});
    }
    return sum;
}

static moe4_tracked as_torch(const moe4_peer_routes *routes, bool in_bf16,
                             const moe4_listener *listener) {
    static const char *const names[TORCH_SUMS] = {"sum", "sum1", "sum2", "sum3"};
    static const char *const joins[TORCH_SUMS] = {"", "sum += sum1", "sum += sum2", "sum += sum3"};
    moe4_tracked sums[TORCH_SUMS] = {{0, 0}};
    for (int slot = 0; slot < routes->count; slot++) {
        if (!routes->is_held[slot])
            continue;
        moe4_tracked *sum = &sums[slot % TORCH_SUMS];
        float weight = in_bf16 ? moe4_bf16_rounded(routes->weights[slot]) : routes->weights[slot];
        float d = routes->d[slot], term = in_bf16 ? moe4_bf16_rounded(weight * d) : weight * d;
        double exact = (double)routes->weights[slot] * d;
        *sum = tell_term(listener, names[slot % TORCH_SUMS], weight, d, slot,
                         (moe4_tracked){sum->value + term, sum->exact + exact});
    }
    for (int i = 1; i < TORCH_SUMS && i < routes->count; i++)
        sums[0] = moe4_tell_f32(listener, joins[i], sums[0].value + sums[i].value,
                                sums[0].exact + sums[i].exact);
    return sums[0];
}

moe4_tracked moe4_peer_combine(const moe4_peer_call *call, const moe4_peer_routes *routes,
                               const moe4_listener *listener) {
    switch (call->rules->combine) {
    case MOE4_COMBINE_ADDS:
        break;
    case MOE4_COMBINE_FUSES:
        return in_order(routes, !call->layer->weights_scale_input, listener);
    case MOE4_COMBINE_TORCH_BF16:
        return as_torch(routes, true, listener);
    case MOE4_COMBINE_TORCH_F32:
        return as_torch(routes, false, listener);
    }
    return in_order(routes, false, listener);
}
