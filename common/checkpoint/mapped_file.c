#include "common/checkpoint/mapped_file.h"

#include "common/core/error.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static moe4_status map_descriptor(const char *path, int descriptor, moe4_mapped_file *file) {
    struct stat status;
    if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode))
        return MOE4_FAIL(MOE4_ERROR_IO, "%s: not a regular file", path);
    if (status.st_size == 0)
        return MOE4_OK;
    size_t bytes = (size_t)status.st_size;
    void *data = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED)
        return MOE4_FAIL(MOE4_ERROR_IO, "%s: cannot map: %s", path, strerror(errno));
    *file = (moe4_mapped_file){data, bytes};
    return MOE4_OK;
}

moe4_status moe4_map_file(const char *path, moe4_mapped_file *file) {
    *file = (moe4_mapped_file){0};
    /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return MOE4_FAIL(MOE4_ERROR_IO, "%s: cannot open: %s", path, strerror(errno));
    moe4_status status = map_descriptor(path, descriptor, file);
    close(descriptor);
    return status;
}

void moe4_unmap_file(moe4_mapped_file *file) {
    if (file->data)
        munmap((void *)file->data, file->bytes);
    *file = (moe4_mapped_file){0};
}

static void advise(const void *data, size_t bytes, int advice) {
    size_t into_page = (uintptr_t)data % (size_t)sysconf(_SC_PAGESIZE);
    if (bytes > 0)
        (void)madvise((char *)data - into_page, into_page + bytes, advice);
}

void moe4_fetch_pages(const void *data, size_t bytes) {
    advise(data, bytes, MADV_WILLNEED);
}

void moe4_drop_pages(const void *data, size_t bytes) {
    advise(data, bytes, MADV_DONTNEED);
}
