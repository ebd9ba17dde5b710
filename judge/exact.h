/* Which of the oracle's recipes give a candidate's bits: moe4's own, and other projects' kernels.
 */
#ifndef MOE4_JUDGE_EXACT_H
#define MOE4_JUDGE_EXACT_H

#include "judge/rerun.h"

/* The recipe that comes nearest to a candidate. */
typedef struct moe4_bit_match {
    const moe4_span *calls;
    int64_t call_count;
    const moe4_variant **of_calls; /* they differ only in the tile; NULL if no recipe is near */
    const uint16_t *y;             /* [T, W], as they give it */
    int64_t differing;             /* of its values */
    const moe4_variant **exact;    /* if none differs: each recipe that does as well, once */
    int exact_count;
    const char *doubt; /* why the kernel's own y could differ from it too; NULL if it could not */
    const char *other_mode; /* if none is near: the advice of a kernel that y may yet be from */
} moe4_bit_match;

static inline bool moe4_is_exact(const moe4_bit_match *match) {
    return match->of_calls && !match->differing;
}

/* The end of the calls from `call` on that have its recipe. */
static inline int64_t moe4_end_of_tile(const moe4_bit_match *match, int64_t call) {
    int64_t end = call;
    while (end < match->call_count && match->of_calls[end] == match->of_calls[call])
        end++;
    return end;
}

static inline int64_t moe4_last_token_before(const moe4_bit_match *match, int64_t end) {
    return match->calls[end - 1].first + match->calls[end - 1].count - 1;
}

/* Any NaN is as good as another. */
static inline bool moe4_have_same_bits(double candidate, uint16_t oracle) {
    double value = (double)moe4_bf16_to_f32(oracle);
    return isnan(value) ? isnan(candidate)
                        : value == candidate && !signbit(value) == !signbit(candidate);
}

/* Fails unless some recipe has the name, and then lists the known ones. */
moe4_status moe4_check_recipe_name(const char *name);

/* Searches the recipes that `name` admits, or with NULL all. A name gets a match however far off
 * that is, and fails if none of its recipes takes the layer. `desc` is the subject's layer, and the
 * arrays live in `pool`. */
moe4_status moe4_find_match(const moe4_subject *subject, moe4_layer_desc desc, const char *name,
                            moe4_pool *pool, moe4_bit_match *match);

/* Of its activations. */
int moe4_bits_of_variant(const moe4_variant *variant);

#endif
