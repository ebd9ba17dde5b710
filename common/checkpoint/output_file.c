#include "common/checkpoint/output_file.h"

#include "common/core/error.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { NAME_ATTEMPTS = 100 };

static moe4_status fail_and_discard(const char *path, moe4_output_file *file) {
    moe4_set_error("%s: cannot write: %s", path, strerror(errno));
    moe4_output_discard(file);
    return MOE4_ERROR_IO;
}

/* Beside the target, since a rename cannot cross file systems. The name is hidden and has no
 * known ending, so that what a killed process leaves is never taken for a result. */
static void open_temporary(moe4_output_file *file) {
    static atomic_uint serial;
    const char *slash = strrchr(file->path, '/');
    int folder_length = slash ? (int)(slash + 1 - file->path) : 0;
    size_t size = (size_t)folder_length + 64;
    char *name = malloc(size);
    for (int attempt = 0; name && attempt < NAME_ATTEMPTS; attempt++) {
        (void)snprintf(name, size, "%.*s.moe4-%ld-%u.tmp", folder_length, file->path,
                       (long)getpid(), atomic_fetch_add(&serial, 1));
        file->stream = fopen(name, "wbxe");
        if (file->stream) {
            file->temporary = name;
            return;
        }
        if (errno != EEXIST)
            break;
    }
    free(name);
}

moe4_status moe4_output_open(const char *path, moe4_output_file *file) {
    *file = (moe4_output_file){0};
    struct stat old;
    bool exists = stat(path, &old) == 0;
    bool replaces = exists && S_ISREG(old.st_mode);
    file->path = replaces ? realpath(path, NULL) : strdup(path);
    if (!file->path)
        return fail_and_discard(path, file);
    if (exists && !replaces)
        file->stream = fopen(path, "wbe"); /* a rename would destroy the pipe or device */
    else
        open_temporary(file);
    if (!file->stream)
        return fail_and_discard(path, file);
    if (replaces)
        (void)fchmod(fileno(file->stream), old.st_mode & 0777); /* FAT has no permissions */
    return MOE4_OK;
}

moe4_status moe4_output_commit(moe4_output_file *file) {
    if (fflush(file->stream) != 0 || ferror(file->stream))
        return fail_and_discard(file->path, file);
    if (file->temporary &&
        (fsync(fileno(file->stream)) != 0 || rename(file->temporary, file->path) != 0))
        return fail_and_discard(file->path, file);
    free(file->temporary);
    file->temporary = NULL;
    moe4_output_discard(file);
    return MOE4_OK;
}

void moe4_output_discard(moe4_output_file *file) {
    if (file->stream)
        (void)fclose(file->stream);
    if (file->temporary)
        unlink(file->temporary);
    free(file->temporary);
    free(file->path);
    *file = (moe4_output_file){0};
}

moe4_status moe4_write_file(const char *path, const void *data, size_t bytes) {
    moe4_output_file file;
    MOE4_TRY(moe4_output_open(path, &file));
    if (bytes)
        (void)fwrite(data, 1, bytes, file.stream);
    return moe4_output_commit(&file);
}
