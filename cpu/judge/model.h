/* A block in float64, each value with the variance of a correct kernel's error in it. */
#ifndef MOE4_JUDGE_MODEL_H
#define MOE4_JUDGE_MODEL_H

#include "common/internal.h"
#include "common/numeric/bf16.h"
#include "cpu/judge/pool.h"

/* The largest relative error of a rounding to bf16, and its variance at the foot of a binade, where
 * that is largest too. f16 and f32 are finer. */
#define MOE4_ROUNDOFF 0x1p-8
#define MOE4_ROUNDING (MOE4_ROUNDOFF * MOE4_ROUNDOFF / 3)

static inline double moe4_square(double value) {
    return value * value;
}

/* What a kernel makes of the inputs of its projections. */
typedef enum moe4_arithmetic {
    MOE4_ARITHMETIC_16_BIT,
    MOE4_ARITHMETIC_OWN_SCALES,     /* NVFP4, with each expert's input scale */
    MOE4_ARITHMETIC_LARGEST_SCALES, /* NVFP4, with the layer's largest */
    MOE4_ARITHMETIC_OTHER_SCALES,   /* four bits, known only by the size of their noise */
    MOE4_ARITHMETIC_COUNT
} moe4_arithmetic;

/* A candidate, and the routes with which it is judged. W is `width`. */
typedef struct moe4_subject {
    const moe4_judge_args *args;
    const moe4_layer *layer;
    int64_t tokens, width;
    const double *x, *router_x, *y; /* [T, W] */
    const double *drifts;           /* [E + 1], see moe4_find_drifts */
    int32_t top_k;
    int32_t *ids;                     /* [T, k] */
    float *weights;                   /* [T, k] */
    double *weight_variances;         /* [T, k], relative: what the router's roundings add */
    const struct moe4_scores *scores; /* NULL without a router */
} moe4_subject;

static inline double moe4_nearest_bf16(double value) {
    return (double)moe4_bf16_to_f32(moe4_f32_to_bf16((float)value));
}

/* A kernel may round an input that bf16 does not hold. */
static inline double moe4_input_variance(double value) {
    return moe4_nearest_bf16(value) == value ? 0 : MOE4_ROUNDING * value * value;
}

typedef enum moe4_change_kind {
    MOE4_CHANGE_NOTHING,
    MOE4_CHANGE_SWAP_GATE_UP,
    MOE4_CHANGE_SWAP_NIBBLES,
    MOE4_CHANGE_INVERT_GLOBAL,
    MOE4_CHANGE_OMIT_GLOBAL,
    MOE4_CHANGE_GLOBAL_OF_OTHER,  /* gate's for up, or up's for gate */
    MOE4_CHANGE_GLOBAL_OF_LARGER, /* of gate and up */
    MOE4_CHANGE_GLOBAL_OF_FIRST,  /* expert */
    MOE4_CHANGE_READ_TILED,
    MOE4_CHANGE_READ_UNTILED,
    MOE4_CHANGE_ACTIVATION, /* to `value` */
    MOE4_CHANGE_DROP_TAIL,  /* the last tile of `value` columns, whole or not */
    MOE4_CHANGE_MOVE_WEIGHTS,
    MOE4_CHANGE_TOGGLE_SHARED,
    MOE4_CHANGE_TOGGLE_NORMALIZE
} moe4_change_kind;

/* A fault that the reference is given. Zeroed, it is none. */
typedef struct moe4_change {
    moe4_change_kind kind;
    unsigned projections; /* a bit for each that it touches */
    int value;
    const double *factors;        /* [T, k + 1], of the contributions; may be NULL */
    const bool *ignored_channels; /* [W]; may be NULL */
    bool values_only;             /* the variances are not needed, and come out wrong */
} moe4_change;

static inline int64_t moe4_before_last_tile(int64_t columns, int tile) {
    return (columns - 1) / tile * tile;
}

static inline bool moe4_is_fp4(const moe4_bank *bank) {
    return bank->format == MOE4_FORMAT_NVFP4 || bank->format == MOE4_FORMAT_MXFP4;
}

/* Rows of values, and their variances. */
typedef struct moe4_noisy {
    double *values;
    double *variances;
} moe4_noisy;

static inline moe4_noisy moe4_noisy_take(moe4_pool *pool, int64_t count) {
    return (moe4_noisy){MOE4_TAKE(pool, double, count), MOE4_TAKE(pool, double, count)};
}

static inline moe4_noisy moe4_noisy_at(moe4_noisy rows, int64_t offset) {
    return (moe4_noisy){rows.values + offset, rows.variances + offset};
}

/* One token, computed one way. */
typedef struct moe4_query {
    int64_t token;
    moe4_arithmetic arithmetic;
    const int32_t *ids;
    const float *weights;
} moe4_query;

static inline moe4_query moe4_query_of(const moe4_subject *subject, int64_t token,
                                       moe4_arithmetic arithmetic) {
    int64_t first = token * subject->top_k;
    return (moe4_query){token, arithmetic, subject->ids + first, subject->weights + first};
}

/* How one route's errors hang together. */
typedef struct moe4_route_noise {
    double gain_variance; /* of the factor that they amount to */
    double concentration; /* 1 / the number of values of h that they come from */
} moe4_route_noise;

/* For Q queries, with S = k + 1 slots. */
typedef struct moe4_prediction {
    moe4_noisy y;            /* [Q, W] */
    moe4_noisy parts;        /* [Q, S, W]: what each slot contributes */
    moe4_route_noise *noise; /* [Q, S] */
} moe4_prediction;

/* The queries that are worth predicting at a time. */
int64_t moe4_query_batch(const moe4_subject *subject);

moe4_status moe4_predict(const moe4_subject *subject, const moe4_change *change,
                         const moe4_query *queries, int64_t count, moe4_pool *pool,
                         moe4_prediction *prediction);

/* Each query's squared distance from the candidate, over the candidate's finite values. */
moe4_status moe4_measure(const moe4_subject *subject, const moe4_change *change,
                         const moe4_query *queries, int64_t count, double *distances);

/* The expert of a slot: from 0 in the layer, E for the shared one, or -1 if it is skipped. */
int32_t moe4_slot_expert(const moe4_subject *subject, const int32_t *ids, int32_t slot);

/* ---- The pieces of a prediction ---- */

typedef struct moe4_expert_view {
    const moe4_layer *layer;
    int32_t expert;
    const moe4_change *change;
} moe4_expert_view;

/* Adds the products of `count` rows to `out`, which starts zeroed, without a bias. */
void moe4_noisy_multiply(moe4_expert_view view, moe4_projection projection, int64_t count,
                         moe4_noisy in, moe4_noisy out);

/* The same with the bias and the roundings, of which it adds those of the terms to `in`. */
void moe4_noisy_project(moe4_expert_view view, moe4_projection projection, int64_t count,
                        moe4_noisy in, moe4_noisy out);

/* Makes one row what a kernel of that arithmetic multiplies. */
void moe4_noisy_quantize(moe4_expert_view view, moe4_projection projection,
                         moe4_arithmetic arithmetic, moe4_noisy row);

#endif
