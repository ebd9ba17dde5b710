/* What another project's kernel takes of a layer, and which of its code computes h. */
#ifndef MOE4_CORE_PEER_LAYER_H
#define MOE4_CORE_PEER_LAYER_H

#include "common/core/layer.h"
#include "common/tables/peers.h"

/* A function of a bf16, as one piece of GPU code computes it in f32; see cpu/peers/curves.c. */
typedef enum moe4_curve {
    MOE4_CURVE_NONE,
    MOE4_CURVE_SILU,            /* g / (1 + expf(-alpha * g)) */
    MOE4_CURVE_SILU_BY_SIGMOID, /* g * (1 / (1 + expf(-alpha * g))) */
    MOE4_CURVE_DIVISOR,         /* 1 + expf(-alpha * g), by which u * g is then divided */
    MOE4_CURVE_TRITON_SILU,     /* the first, with the approximate power and division */
    MOE4_CURVE_TRITON_SILU_BY_SIGMOID,
    MOE4_CURVE_HUMMING_SILU, /* Triton's, but 0 where the divisor is over 2^126 */
    MOE4_CURVE_TORCH_SWIGLU, /* g * sigmoid(alpha * g), with alpha * g and the sigmoid in bf16 */
    MOE4_CURVE_GELU,
    MOE4_CURVE_GELU_TANH,
    MOE4_CURVE_HUMMING_GELU_TANH, /* which multiplies the cube in another order */
    MOE4_CURVE_RELU2
} moe4_curve;

/* The roundings to bf16 on the way to h. */
enum { MOE4_ROUNDS_CURVE = 1, MOE4_ROUNDS_U = 2 /* after its offset */, MOE4_ROUNDS_H = 4 };

/* h = min(curve(min(g, limit)), late_limit) * (clamp(u) + offset), or without a gate curve(u). */
typedef struct moe4_peer_activation {
    moe4_curve curve;
    unsigned roundings;
    bool fuses_quantizer; /* so h takes the rules' fused_quantizer */
} moe4_peer_activation;

/* Its curve is MOE4_CURVE_NONE if the layer's rules lack the activation. */
moe4_peer_activation moe4_peer_activation_of(const moe4_layer *layer);

/* Refuses, by name, what the kernel lacks or the recipe does not predict. */
moe4_status moe4_check_peer_layer(const moe4_layer *layer);

/* Refuses a name whose one release departs from the recipe in the layer's activation. */
moe4_status moe4_check_peer_release(const moe4_layer *layer, const char *name);

/* Makes `view` a CPU layer's routed experts under a peer, at no cost. It borrows all that `layer`
 * holds, and is not destroyed. */
moe4_status moe4_layer_as_peer(const moe4_layer *layer, const moe4_peer *peer, moe4_layer *view);

#endif
