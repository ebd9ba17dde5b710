/* Reading the members of a zip archive: stored or deflated, with or without zip64. */
#ifndef MOE4_TOOLS_ZIP_FILE_H
#define MOE4_TOOLS_ZIP_FILE_H

#include "common/moe4.h"

typedef struct moe4_zip_member {
    uint8_t *data; /* the caller frees it; NULL if there is no such member, or after a failure */
    size_t bytes;
} moe4_zip_member;

/* Checks the member's CRC. Messages leave the archive's name to the caller. */
moe4_status moe4_zip_extract(const uint8_t *archive, size_t bytes, const char *name,
                             moe4_zip_member *member);

/* `name` has no zero at its end. */
typedef moe4_status moe4_zip_name_fn(void *context, const char *name, size_t name_bytes);

/* Visits each member's name, up to the first failure. */
moe4_status moe4_zip_list(const uint8_t *archive, size_t bytes, moe4_zip_name_fn *visit,
                          void *context);

#endif
