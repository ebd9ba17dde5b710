/* The arithmetic of other projects' kernels, an element at a time. The oracle and `moe4 explain`
 * run the same functions, and explain listens to them. */
#ifndef MOE4_CPU_PEERS_PEER_H
#define MOE4_CPU_PEERS_PEER_H

#include "common/core/peer_layer.h"
#include "common/core/shared_term.h"
#include "cpu/device.h"
#include "cpu/marlin/product.h"

typedef struct moe4_listener {
    void (*operand)(void *context, const char *name, float value);
    /* `value` is not yet rounded to `dtype`. `exact` is from the operands, with no rounding. */
    void (*operation)(void *context, moe4_dtype dtype, float value, double exact,
                      const char *formula);
    void *context;
} moe4_listener;

/* A value, beside what it would be with no rounding. */
typedef struct moe4_tracked {
    float value;
    double exact;
} moe4_tracked;

/* Here and below `listener` may be NULL. */
static inline float moe4_tell_operand(const moe4_listener *listener, const char *name,
                                      float value) {
    if (listener)
        listener->operand(listener->context, name, value);
    return value;
}

static inline moe4_tracked moe4_tell_f32(const moe4_listener *listener, const char *formula,
                                         float value, double exact) {
    if (listener)
        listener->operation(listener->context, MOE4_F32, value, exact, formula);
    return (moe4_tracked){value, exact};
}

static inline float moe4_bf16_rounded(float value) {
    return moe4_bf16_to_f32(moe4_f32_to_bf16(value));
}

static inline moe4_tracked moe4_tell_bf16(const moe4_listener *listener, const char *formula,
                                          float value, double exact) {
    if (listener)
        listener->operation(listener->context, MOE4_BF16, value, exact, formula);
    return (moe4_tracked){moe4_bf16_rounded(value), exact};
}

/* What the elements of one call share. */
typedef struct moe4_peer_call {
    const moe4_layer *layer;
    const moe4_peer_rules *rules;
    moe4_peer_activation activation;
    moe4_marlin_plan marlin;
    /* Where all the tokens share a scale: the static one, or else their largest magnitude. */
    float of_x, of_h;
} moe4_peer_call;

/* Fills in all but an of_h that comes from h. It reads the sizes, x, ids and weights of `args`, and
 * the last two may be NULL. Close the call even after a failure. */
moe4_status moe4_peer_call_open(const moe4_layer *layer, const moe4_forward_args *args,
                                moe4_peer_call *call);
moe4_status moe4_peer_call_of(const moe4_call *of_layer, moe4_peer_call *call);
void moe4_peer_call_close(moe4_peer_call *call);

/* ---- curves.c and activation.c ---- */

/* `is_steep`: the sigmoid is of 1.702 g. */
float moe4_curve_at(moe4_curve curve, bool is_steep, uint16_t g);

/* The GPU's approximate 1 / scale, for a scale that is `largest` * (1 / 448). */
float moe4_approximate_inverse(float scale, float largest);

/* 2^ceil(log2(scale)), with the logarithm in f32: one just over an integer is rounded to it. */
float moe4_power_of_two_above(float scale);

/* h, as the next stage takes it. */
float moe4_peer_activate(const moe4_peer_call *call, uint16_t g, uint16_t u,
                         const moe4_listener *listener);

/* ---- quantize.c ---- */

/* Under weights_scale_input. The weight is first rounded to x's type. */
static inline uint16_t moe4_peer_weigh_input(float weight, uint16_t x) {
    return moe4_f32_to_bf16(moe4_bf16_rounded(weight) * moe4_bf16_to_f32(x));
}

/* A route's x or h. */
typedef struct moe4_peer_input {
    moe4_projection projection;
    const uint16_t *values;
    const uint16_t *g, *u; /* of h, where the quantizer takes that before it is rounded */
} moe4_peer_input;

float moe4_largest_magnitude(const uint16_t *values, int64_t count);

void moe4_peer_quantize(const moe4_peer_call *call, const moe4_peer_input *input,
                        moe4_segment *segments);

/* Tells how one column gets its scale and code, and returns their product. */
moe4_tracked moe4_peer_quantize_column(const moe4_peer_call *call, const moe4_peer_input *input,
                                       int64_t column, const moe4_listener *listener);

/* ---- weights.c ---- */

/* A block of rows as the kernel reads them. It points into itself, so it is never copied. */
typedef struct moe4_peer_weights {
    moe4_row_block block;
    moe4_bank bank;
    const void *codes, *scales; /* the bank's one entry of each */
    float global_scale;
    void *memory;
} moe4_peer_weights;

/* The rows lie within one run of MOE4_BLOCK_ROWS. False if memory runs out. */
bool moe4_peer_weights_open(const moe4_peer_call *call, moe4_projection projection,
                            const moe4_row_block *stored, moe4_peer_weights *weights);
void moe4_peer_weights_close(moe4_peer_weights *weights);

/* ---- projection.c ---- */

/* `routes` has the place in the call of each input. False if memory runs out. */
bool moe4_peer_sum(const moe4_peer_call *call, const moe4_cpu_path_row *path,
                   moe4_projection projection, const moe4_row_block *block,
                   const moe4_inputs *inputs, const int32_t *routes,
                   float (*sums)[MOE4_BLOCK_ROWS]);

/* What an epilogue takes beside the sum. */
typedef struct moe4_peer_factors {
    float input_scale, weight_scale; /* of a chain that is never promoted */
    float alpha;
    const float *bias;   /* NULL: none */
    const float *weight; /* the route's, where the epilogue applies it; or else NULL */
} moe4_peer_factors;

/* Those of `row` in a block that moe4_peer_weights_open made of `stored`, but the route's two. */
moe4_peer_factors moe4_peer_factors_of(const moe4_peer_call *call, const moe4_row_block *stored,
                                       const moe4_row_block *block, int row);

/* Whether a route's weight is among the factors of the projection. */
bool moe4_peer_weighs(const moe4_peer_call *call, moe4_projection projection);

/* g, u or d before its last rounding, which is to bf16. */
moe4_tracked moe4_peer_finish(const moe4_peer_call *call, const moe4_peer_factors *factors,
                              moe4_tracked sum, const moe4_listener *listener);

/* ---- combine.c ---- */

/* One column of a token's routes. */
typedef struct moe4_peer_routes {
    int count;
    bool is_held[MOE4_MAX_TOP_K];
    float weights[MOE4_MAX_TOP_K], d[MOE4_MAX_TOP_K];
} moe4_peer_routes;

/* y before its rounding to bf16. */
moe4_tracked moe4_peer_combine(const moe4_peer_call *call, const moe4_peer_routes *routes,
                               const moe4_listener *listener);

/* ---- layer.c ---- */

/* y itself. A shared expert is no part of the kernel, and is added to its rounded result. */
uint16_t moe4_peer_output(const moe4_peer_call *call, const moe4_peer_routes *routes,
                          const moe4_shared_term *shared, int64_t column);

moe4_status moe4_run_peer(const moe4_call *call, const moe4_peer_call *peer);
moe4_status moe4_cpu_peer_layer(const moe4_call *call);

#endif
