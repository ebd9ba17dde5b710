/* The stages within one expert: a routed one, or the shared one. */
#ifndef MOE4_EXPLAIN_EXPERT_H
#define MOE4_EXPLAIN_EXPERT_H

#include "tools/explain/replay.h"

typedef struct moe4_expert_visit {
    const moe4_layer *layer;
    const moe4_block_outputs *trace; /* of that layer */
    int slot;                        /* MOE4_NO_INDEX: the shared expert */
    const uint16_t *x;
    int64_t followed; /* becomes the column of x that the largest terms lead to */
} moe4_expert_visit;

/* d alone. `value` is what the combine takes, and `part` holds the largest term. */
moe4_status moe4_replay_d(const moe4_replay *replay, const moe4_expert_visit *visit,
                          int64_t channel, float *value, const moe4_part **part);

/* What is behind the largest term of such a part. */
moe4_status moe4_follow_d(const moe4_replay *replay, moe4_expert_visit *visit, const moe4_part *d);

/* Any of the expert's stages, and what is behind its largest term. */
moe4_status moe4_replay_expert(const moe4_replay *replay, moe4_expert_visit *visit,
                               moe4_stage stage, int64_t channel);

#endif
