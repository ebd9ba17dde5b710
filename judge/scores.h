/* The router in float64, and the other choices that its roundings allow. */
#ifndef MOE4_JUDGE_SCORES_H
#define MOE4_JUDGE_SCORES_H

#include "common/numeric/routing.h"
#include "judge/model.h"

enum { MOE4_MOST_CHOICES = 12 };

typedef struct moe4_scores {
    moe4_routing_rule rule;
    const float *bias, *expert_scales; /* each may be NULL */
    moe4_token_table table;            /* in host memory, with no id outside it */
    moe4_noisy logits;                 /* [T, R], with the variances that the weights may show */
    double *reaches;                   /* [T, R]: how far a sum may be off, before it is rounded */
    bool may_round;                    /* logits and scores to bf16, before the choice */
} moe4_scores;

/* The subject's layer has a router. */
moe4_status moe4_scores_compute(const moe4_subject *subject, moe4_pool *pool,
                                const moe4_scores **result);

/* Whether the token's logits are finite. */
bool moe4_scores_decide(const moe4_scores *scores, int64_t token);

/* Writes up to `most` different rows of k ids, the router's own first, and returns how many. */
int moe4_scores_choices(const moe4_scores *scores, int64_t token, int most, int32_t *ids);

/* Whether roundings could have led to these k ids. */
bool moe4_scores_allow(const moe4_scores *scores, int64_t token, const int32_t *ids);

/* The weights of `count` ids, 0 for one that is no expert's. With `toggled` they are divided by
 * their sum if the model's are not, and the reverse. `variances` are relative; may be NULL. */
void moe4_scores_weigh(const moe4_scores *scores, int64_t token, const int32_t *ids, int32_t count,
                       bool toggled, float *weights, double *variances);

bool moe4_scores_normalize(const moe4_scores *scores);

bool moe4_same_ids(const int32_t *a, const int32_t *b, int32_t count); /* in any order */

#endif
