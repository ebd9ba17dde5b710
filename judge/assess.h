/* The tests of a candidate against one reference. */
#ifndef MOE4_JUDGE_ASSESS_H
#define MOE4_JUDGE_ASSESS_H

#include "judge/model.h"

/* Errors and bounds are L2 norms, relative to the reference's. */
typedef struct moe4_token_result {
    double error;
    double bound;     /* on the error */
    double remainder; /* the error that no factors of the routes explain */
    double factor;    /* the one that fits all its routes best */
    bool is_judged;   /* false if the reference is not finite */
    bool is_off;
    bool is_misweighed; /* with the router's weights in place of the given ones, it would be off */
} moe4_token_result;

/* The candidate holds `factor` times what a route or an expert should contribute. */
typedef struct moe4_factor {
    double factor;
    double limit; /* on its distance from 1; 0 if nothing was contributed */
    bool is_off;
} moe4_factor;

/* A token has k + 1 slots, the last for the shared expert, which is also the last of E + 1
 * experts. */
typedef struct moe4_assessment {
    moe4_arithmetic arithmetic;
    const moe4_arithmetic *dense; /* as the subject's */
    double farthest_unsettled;    /* the limit on `unsettled` */
    bool passes;                  /* in its finite values */
    double unsettled; /* the median token's error before its ties are settled; 0 if not tested */
    double excess;    /* with eight bits, the median token's remainder over its limit; else 0 */
    double error, remainder;
    double typical_remainder; /* the median token's */
    double misfit;            /* the median token's mean square remainder, in variances */
    double usage;             /* the largest of all the tests' statistics, each over its limit */
    int64_t not_finite;
    int64_t routes_judged; /* those to routed experts that should add something */
    int64_t tokens_judged, tokens_off, routes_off, experts_off, channels_off;
    /* The smallest relative errors that would fail: medians over tokens, experts and channels. */
    double token_limit, expert_limit, channel_limit;
    double element_limit;      /* in deviations */
    float *deviations;         /* [T, W]: each error over the deviation that rounding may give it */
    double *reference;         /* [T, W] */
    moe4_token_result *tokens; /* [T] */
    moe4_factor *routes;       /* [T, k + 1] */
    moe4_factor *experts;      /* [E + 1] */
    bool *channel_is_off;      /* [W] */
    moe4_peaks *peaks;         /* [E + 1] */
} moe4_assessment;

/* Whether most of the noise that it allows is that of eight bits, which is known well. */
static inline bool moe4_knows_noise(const moe4_assessment *assessment) {
    return moe4_bits_of(&assessment->arithmetic) == 8 ||
           (assessment->dense && moe4_bits_of(&assessment->arithmetic) == 16);
}

/* The assessment's arrays live in `pool`. */
moe4_status moe4_assess(const moe4_subject *subject, const moe4_change *change,
                        moe4_arithmetic arithmetic, moe4_pool *pool, moe4_assessment *assessment);

/* Sorts the values. 0 if there are none. */
double moe4_median(double *values, int64_t count);

#endif
