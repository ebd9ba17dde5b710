/* One layer's files, as the arguments of moe4_judge. */
#ifndef MOE4_CLI_JUDGE_CANDIDATE_H
#define MOE4_CLI_JUDGE_CANDIDATE_H

#include "cli/io/tensor_file.h"
#include "cli/judge/request.h"
#include "judge/pool.h"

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

/* Whether the capture also has what the experts' kernel alone took and gave. */
bool moe4_candidate_has_kernel(const moe4_judge_request *request, const moe4_candidate *candidate);

/* Makes that the candidate. */
moe4_status moe4_candidate_narrow_to_kernel(moe4_candidate *candidate);

void moe4_candidate_free(moe4_candidate *candidate);

#endif
