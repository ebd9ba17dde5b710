/* Which of the oracle's recipes give a candidate's bits. */
#ifndef MOE4_JUDGE_EXACT_H
#define MOE4_JUDGE_EXACT_H

#include "judge/model.h"

/* Sets the bit of each such recipe's first row in moe4_variants. `desc` is the subject's layer. */
moe4_status moe4_find_exact(const moe4_subject *subject, moe4_layer_desc desc, uint32_t *variants);

/* Of its activations. */
int moe4_bits_of_variant(const moe4_variant *variant);

#endif
