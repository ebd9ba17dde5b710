/* Token ids in host memory, where one outside the vocabulary can be refused. */
#ifndef MOE4_JUDGE_TOKEN_IDS_H
#define MOE4_JUDGE_TOKEN_IDS_H

#include "common/base/check.h"

#include <inttypes.h>

static inline moe4_status moe4_check_token_ids(const int32_t *ids, int64_t tokens,
                                               int64_t vocabulary) {
    for (int64_t i = 0; i < tokens; i++)
        if (ids[i] < 0 || ids[i] >= vocabulary)
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                             "token_ids[%" PRId64 "] is %" PRId32
                             ", but the router's table has the ids 0 to %" PRId64,
                             i, ids[i], vocabulary - 1);
    return MOE4_OK;
}

#endif
