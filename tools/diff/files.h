/* Two files' tensors, paired by name and compared. */
#ifndef MOE4_DIFF_FILES_H
#define MOE4_DIFF_FILES_H

#include "tools/diff/difference.h"
#include "tools/tensor_file.h"

typedef struct moe4_diff_request {
    const char *paths[2];
    const char *tensor; /* a name, or a pattern of fnmatch; NULL: all */
    bool common;        /* a tensor that one file lacks is no difference */
    int64_t worst;
} moe4_diff_request;

/* One that is zeroed, or that a failure left, may be freed. */
typedef struct moe4_diff {
    moe4_tensor_file files[2];
    moe4_difference *tensors; /* stages in the order of computing, and then the others by name */
    size_t count;
    size_t compared;              /* those in both files */
    const moe4_difference *first; /* that differs, in both files if any does; NULL: none */
} moe4_diff;

moe4_status moe4_diff_files(const moe4_diff_request *request, moe4_diff *diff);
void moe4_diff_free(moe4_diff *diff);

#endif
