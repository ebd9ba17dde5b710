/* A block in float64, each value with the variance of a correct kernel's error in it. */
#ifndef MOE4_JUDGE_MODEL_H
#define MOE4_JUDGE_MODEL_H

#include "common/internal.h"
#include "common/numeric/bf16.h"
#include "judge/arithmetic.h"
#include "judge/pool.h"

#include <math.h>

/* The largest relative error of a rounding to bf16, and its variance at the foot of a binade, where
 * that is largest too. f16 and f32 are finer. */
#define MOE4_ROUNDOFF 0x1p-8
#define MOE4_ROUNDING (MOE4_ROUNDOFF * MOE4_ROUNDOFF / 3)

/* Of a quotient in f32: kernels divide, or multiply by a reciprocal. */
#define MOE4_DIVISION_ERROR 0x1p-21

/* Two products, and an activation that may be a square, magnify an error of their input. */
#define MOE4_INPUT_GAIN 3.0

/* No token passes that is this far from an emulated quantizer, whatever its variances allow. */
#define MOE4_FARTHEST 0.045

/* Nor does a candidate whose median token is this far before its ties are settled. */
#define MOE4_FARTHEST_UNSETTLED 0.05

/* The most that eight bits in a projection's input add to that. */
#define MOE4_DENSE_NOISE 0.04

static inline double moe4_square(double value) {
    return value * value;
}

static inline double moe4_sigmoid_f64(double logit) {
    return 1 / (1 + exp(-logit));
}

/* From -1 to 1, and the same on every run. */
static inline double moe4_uniform(uint64_t *state) {
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (double)(*state >> 11) * 0x1p-52 - 1;
}

static inline double moe4_energy(const double *values, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += values[i] * values[i];
    return sum;
}

/* The largest finite magnitude of some values, and its variance. */
typedef struct moe4_peak {
    double magnitude, variance;
} moe4_peak;

enum { MOE4_PEAK_X, MOE4_PEAK_H, MOE4_PEAK_WEIGHTED_H, MOE4_PEAK_COUNT };

typedef struct moe4_peaks {
    moe4_peak of[MOE4_PEAK_COUNT];
} moe4_peaks;

static inline moe4_peak moe4_higher_peak(moe4_peak a, moe4_peak b) {
    return b.magnitude > a.magnitude && isfinite(b.magnitude) ? b : a;
}

/* A candidate, and the routes with which it is judged. W is `width`. */
typedef struct moe4_subject {
    const moe4_judge_args *args;
    const moe4_layer *layer;
    int64_t tokens, width;
    const double *x, *router_x, *y; /* [T, W] */
    const double *drifts;           /* [E + 1], see moe4_find_drifts */
    int32_t top_k;
    int32_t *ids;             /* [T, k] */
    float *weights;           /* [T, k] */
    double *weight_variances; /* [T, k], relative: what the router's roundings add */
    double *weight_factors;   /* [T, k]: each given weight over the router's; NULL if unchecked */
    const float *shared_weights;      /* [T], from the routes' fused slots; may be NULL */
    const struct moe4_scores *scores; /* NULL where the router is not used */
    const moe4_peaks *peaks;          /* [E + 1], of each expert's rows in the whole batch */
    /* Of the latent projections and the shared expert, where they have weights of eight bits and no
     * other arithmetic: an engine runs them all as linear layers. NULL: 16 bits. */
    const moe4_arithmetic *dense;
    bool seeks_peaks; /* and nothing else, so no token is worth a second attempt */
} moe4_subject;

/* The part may be NULL. */
static inline bool moe4_has_eight_bits(const moe4_layer *part) {
    return part && moe4_formats[part->banks[MOE4_DOWN].format].weight_bits == 8;
}

/* Either limit of an emulated quantizer, with room for the noise of the dense parts. */
static inline double moe4_with_dense_noise(const moe4_subject *subject, double limit) {
    return subject->dense ? hypot(limit, MOE4_DENSE_NOISE) : limit;
}

/* In each projection: a measure of the work. */
static inline int64_t moe4_weights_of_token(const moe4_subject *subject) {
    return subject->top_k * subject->layer->hidden * subject->layer->intermediate;
}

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
    MOE4_CHANGE_INTERLEAVE, /* gate and up, in runs of `value` rows; below 0 it undoes that */
    MOE4_CHANGE_EXPERTS,    /* each takes the weights of its one of `sources` */
    MOE4_CHANGE_SWAP_NIBBLES,
    MOE4_CHANGE_INVERT_GLOBAL,
    MOE4_CHANGE_OMIT_GLOBAL,
    MOE4_CHANGE_GLOBAL_OF_OTHER,  /* gate's for up, or up's for gate */
    MOE4_CHANGE_GLOBAL_OF_LARGER, /* of gate and up */
    MOE4_CHANGE_GLOBAL_OF_FIRST,  /* expert */
    MOE4_CHANGE_READ_TILED,
    MOE4_CHANGE_READ_UNTILED,
    MOE4_CHANGE_TRANSPOSE_SCALES, /* see misread_scales.h for `value` */
    MOE4_CHANGE_REPEAT_BIAS,      /* `value` times */
    MOE4_CHANGE_ACTIVATION,       /* to `value` */
    MOE4_CHANGE_DROP_CLAMP,       /* of the projections' outputs */
    MOE4_CHANGE_DROP_TAIL,        /* the last tile of `value` columns, whole or not */
    MOE4_CHANGE_MOVE_WEIGHTS,
    MOE4_CHANGE_SCALE, /* all the routed experts, by the same one of `factors` */
    MOE4_CHANGE_TOGGLE_SHARED,
    MOE4_CHANGE_TOGGLE_NORMALIZE
} moe4_change_kind;

/* A fault that the reference is given. Zeroed, it is none. */
typedef struct moe4_change {
    moe4_change_kind kind;
    unsigned projections; /* a bit for each that it touches */
    int value;
    const double *factors;        /* [T, k + 1], of the contributions; may be NULL */
    const int32_t *sources;       /* [E] */
    const bool *ignored_channels; /* [W]; may be NULL */
    const bool *free_routes; /* [T, k + 1]: for settling, these may have any factor; may be NULL */
    bool values_only;        /* the variances are not needed, and come out wrong */
    bool emulates_h;         /* and then eight bits give h the codes of its exact values */
} moe4_change;

/* Factors that differ belong to the routes as they are. */
static inline bool moe4_keeps_routes(const moe4_change *change) {
    return change->factors && change->kind != MOE4_CHANGE_SCALE;
}

static inline bool moe4_weighs_input(const moe4_layer *layer, const moe4_change *change) {
    return layer->weights_scale_input != (change->kind == MOE4_CHANGE_MOVE_WEIGHTS);
}

/* Whether a value of the candidate is compared. */
static inline bool moe4_counts(const moe4_subject *subject, const moe4_change *change,
                               int64_t token, int64_t channel) {
    return isfinite(subject->y[token * subject->width + channel]) &&
           !(change->ignored_channels && change->ignored_channels[channel]);
}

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

static inline moe4_peak moe4_peak_of(moe4_noisy row, int64_t count) {
    moe4_peak peak = {0, 0};
    for (int64_t i = 0; i < count; i++)
        peak = moe4_higher_peak(peak, (moe4_peak){fabs(row.values[i]), row.variances[i]});
    return peak;
}

/* One token, computed one way. */
typedef struct moe4_query {
    int64_t token;
    const moe4_arithmetic *arithmetic;
    const int32_t *ids;
    const float *weights;
    int attempt; /* each settles the ties from another start; the first, 0, from the exact values */
    int side;    /* see moe4_quantize_x */
} moe4_query;

static inline moe4_query moe4_query_of(const moe4_subject *subject, int64_t token,
                                       const moe4_arithmetic *arithmetic) {
    int64_t first = token * subject->top_k;
    return (moe4_query){token, arithmetic, subject->ids + first, subject->weights + first, 0, 0};
}

/* A value of h whose error, which all the channels share, is much of its route's. */
typedef struct moe4_outlier {
    int64_t column;
    double deviation;     /* times the routing weight */
    double share;         /* of the variance of all of h */
    double gain_variance; /* its part of the route's */
} moe4_outlier;

enum { MOE4_OUTLIERS = 8 };

/* How one route's errors hang together. */
typedef struct moe4_route_noise {
    double gain_variance; /* of the factor that they amount to */
    double concentration; /* 1 / the number of values of h that they come from */
    moe4_outlier outliers[MOE4_OUTLIERS];
    moe4_peaks peaks;
    double weight_factor, weight_variance; /* as the subject's, and for the shared slot too */
    /* What latent_out_norm and output_norm divide the token's sum by, and the variance of the
     * factor that the other routes' errors give this one through them. */
    double latent_rms, output_rms, norm_variance;
} moe4_route_noise;

/* For Q queries, with S = k + 1 slots. */
typedef struct moe4_prediction {
    moe4_noisy y;            /* [Q, W] */
    moe4_noisy parts;        /* [Q, S, W]: what each slot contributes */
    moe4_route_noise *noise; /* [Q, S] */
    /* [Q], and 0 if no ties are settled: the candidate's relative error before that, and its misfit
     * after: the mean square in variances, or more if one channel stands out. */
    double *unsettled, *misfits;
} moe4_prediction;

/* The queries that are worth predicting at a time. */
int64_t moe4_query_batch(const moe4_subject *subject);

/* With its variances, a prediction of four bits has its ties settled: see ties.h. */
moe4_status moe4_predict(const moe4_subject *subject, const moe4_change *change,
                         const moe4_query *queries, int64_t count, moe4_pool *pool,
                         moe4_prediction *prediction);

/* Each query's squared distance from the candidate, over the candidate's finite values. With
 * `forgives`, what factors of the routes explain counts for little. */
moe4_status moe4_measure(const moe4_subject *subject, const moe4_change *change,
                         const moe4_query *queries, int64_t count, bool forgives,
                         double *distances);

/* The expert of a slot: from 0 in the layer, E for the shared one, or -1 if it is skipped. */
int32_t moe4_slot_expert(const moe4_subject *subject, const int32_t *ids, int32_t slot);

/* The same for an index into [T, k + 1], with the subject's routes. */
static inline int32_t moe4_route_expert(const moe4_subject *subject, int64_t route) {
    int32_t slots = subject->top_k + 1;
    return moe4_slot_expert(subject, subject->ids + route / slots * subject->top_k,
                            (int32_t)(route % slots));
}

/* ---- The pieces of a prediction ---- */

typedef struct moe4_expert_view {
    const moe4_layer *layer;
    int32_t expert;
    const moe4_change *change;
    const moe4_peaks *peaks; /* of each of that layer's experts; only a quantizer reads them */
    bool requantizes;        /* as in the arithmetic */
} moe4_expert_view;

static inline moe4_change_kind moe4_change_in(moe4_expert_view view, moe4_projection projection) {
    return view.change->projections >> projection & 1 ? view.change->kind : MOE4_CHANGE_NOTHING;
}

/* The expert whose tensors the projection reads. */
static inline int32_t moe4_source_of(moe4_expert_view view, moe4_projection projection) {
    return moe4_change_in(view, projection) == MOE4_CHANGE_EXPERTS
               ? view.change->sources[view.expert]
               : view.expert;
}

/* Of an expert as moe4_slot_expert gives it. */
moe4_expert_view moe4_view_of(const moe4_subject *subject, const moe4_change *change,
                              int32_t expert);

/* Writes 16 or 32 columns of down, one after the other, times the scales of any expert_norm.
 * `first` is a multiple of 32. */
void moe4_read_columns(moe4_expert_view view, int64_t first, int count, double *columns);

/* 0 if the projection has none. */
double moe4_bias_at(moe4_expert_view view, moe4_projection projection, int64_t row);

/* Adds the products of `count` rows to `out`, which starts zeroed, without a bias. */
void moe4_noisy_multiply(moe4_expert_view view, moe4_projection projection, int64_t count,
                         moe4_noisy in, moe4_noisy out);

/* The same with the bias and the roundings, of which it adds those of the terms to `in`. */
void moe4_noisy_project(moe4_expert_view view, moe4_projection projection, int64_t count,
                        moe4_noisy in, moe4_noisy out);

#endif
