/* One layer's files, as the arguments of moe4_judge. */
#ifndef MOE4_TOOLS_JUDGE_CANDIDATE_H
#define MOE4_TOOLS_JUDGE_CANDIDATE_H

#include "cpu/judge/pool.h"
#include "tools/judge/request.h"
#include "tools/tensor_file.h"

typedef struct moe4_candidate {
    moe4_judge_args args; /* they point into the rest, so it must not move */
    moe4_layer_desc desc;
    moe4_profile profile;
    const char *tensor; /* y's name */
    moe4_tensor_file output, input;
    moe4_pool pool;
} moe4_candidate;

/* The request's paths are of files. Free the candidate after a failure too. */
moe4_status moe4_candidate_read(const moe4_judge_request *request, moe4_checkpoint *checkpoint,
                                moe4_candidate *candidate);

void moe4_candidate_free(moe4_candidate *candidate);

#endif
