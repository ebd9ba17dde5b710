/* What `moe4 judge` is asked. */
#ifndef MOE4_CLI_JUDGE_REQUEST_H
#define MOE4_CLI_JUDGE_REQUEST_H

#include <stdbool.h>
#include <stdint.h>

typedef struct moe4_judge_request {
    const char *checkpoint, *candidate;
    const char *input, *like, *tensor, *profile, *expect, *html, *junit; /* each may be NULL */
    int64_t layer;                                                       /* -1: as the files say */
    int64_t activation_bits;                                             /* 0: whichever y shows */
    bool with_shared, without_shared, check_routes, trust_routes;
    bool any_quantizer, all, json;
} moe4_judge_request;

#endif
