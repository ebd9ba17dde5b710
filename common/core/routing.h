/* One call of top-k routing, as the oracle and the kernel both take it. */
#ifndef MOE4_CORE_ROUTING_H
#define MOE4_CORE_ROUTING_H

#include "common/numeric/routing.h"
#include "common/tables/operators.h"

typedef struct moe4_routing {
    moe4_routing_rule rule;
    int32_t tokens;
    moe4_dtype dtype;
    const void *logits;          /* [tokens, experts] */
    const float *selection_bias; /* [experts], if the rule has one */
    const float *expert_scales;  /* [experts], or NULL */
    int32_t *ids;                /* [tokens, top_k] */
    float *weights;
    moe4_token_table table;
} moe4_routing;

/* A token's row of the table, or NULL if its id is outside the vocabulary. */
MOE4_INLINE const int32_t *moe4_table_row(const moe4_routing *routing, int32_t token_id) {
    if ((uint32_t)token_id >= routing->table.vocabulary)
        return NULL;
    return routing->table.experts + (int64_t)token_id * routing->rule.top_k;
}

moe4_call moe4_top_k_call(const moe4_top_k_args *args);

/* The call must be of top_k, and have passed its checks. */
moe4_routing moe4_routing_of(const moe4_call *call);

#endif
