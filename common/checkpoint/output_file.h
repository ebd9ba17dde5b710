/* Files that appear whole or not at all: written under a temporary name, synced, then renamed. */
#ifndef MOE4_CHECKPOINT_OUTPUT_FILE_H
#define MOE4_CHECKPOINT_OUTPUT_FILE_H

#include "common/moe4.h"

#include <stdio.h>

typedef struct moe4_output_file {
    FILE *stream; /* writes need no checking: the commit reports any that failed */
    char *path;
    char *temporary; /* NULL for a pipe or a device, which is written in place */
} moe4_output_file;

/* A symbolic link is followed, and a file that is replaced keeps its permissions. After a failure
 * `file` is zeroed. */
moe4_status moe4_output_open(const char *path, moe4_output_file *file);

/* Zeroes `file`. After a failure the temporary is gone and the path holds what it held before. */
moe4_status moe4_output_commit(moe4_output_file *file);

/* Harmless on a zeroed file, and so after a commit. */
void moe4_output_discard(moe4_output_file *file);

/* Opens, writes and commits. */
moe4_status moe4_write_file(const char *path, const void *data, size_t bytes);

#endif
