/* Whole files, mapped for reading. */
#ifndef MOE4_CHECKPOINT_MAPPED_FILE_H
#define MOE4_CHECKPOINT_MAPPED_FILE_H

#include "common/moe4.h"

typedef struct moe4_mapped_file {
    const void *data; /* NULL if the file is empty */
    size_t bytes;
} moe4_mapped_file;

/* Takes only a regular file, or a link to one. After a failure `file` is zeroed. */
moe4_status moe4_map_file(const char *path, moe4_mapped_file *file);

/* Harmless on a zeroed file. */
void moe4_unmap_file(moe4_mapped_file *file);

/* Starts to read part of a mapped file. A page fault would read its neighbours too. */
void moe4_fetch_pages(const void *data, size_t bytes);

/* Takes part of a mapped file out of resident memory. It is read again if it is used again. */
void moe4_drop_pages(const void *data, size_t bytes);

#endif
