#include "tools/tensor_file.h"

#include "common/checkpoint/json_file.h"
#include "common/core/check.h"
#include "tools/cli/cli.h"
#include "tools/numpy_file.h"
#include "tools/zip_file.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static int by_name(const void *a, const void *b) {
    return strcmp(((const moe4_tensor *)a)->name, ((const moe4_tensor *)b)->name);
}

/* A tensor of a NumPy file owns its name and its data. NULL if memory runs out. */
static moe4_tensor *add_array(moe4_tensor_file *file, const char *name, size_t name_bytes) {
    moe4_tensor *grown = realloc(file->tensors, (file->count + 1) * sizeof *grown);
    if (!grown)
        return NULL;
    file->tensors = grown;
    grown[file->count] = (moe4_tensor){.name = strndup(name, name_bytes), .file = file->path};
    return grown[file->count].name ? &grown[file->count++] : NULL;
}

static moe4_status add_member(void *context, const char *name, size_t name_bytes) {
    static const char suffix[] = ".npy";
    size_t stem = name_bytes - strlen(suffix);
    if (name_bytes < strlen(suffix) || memcmp(name + stem, suffix, strlen(suffix)) != 0 ||
        strnlen(name, stem) < stem)
        return MOE4_FAIL(MOE4_ERROR_FILE,
                         "'%.*s' is not a NumPy array; save with numpy.savez or safetensors, not "
                         "torch.save",
                         (int)name_bytes, name);
    return add_array(context, name, stem) ? MOE4_OK : MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory");
}

static moe4_status read_npz(const void *data, size_t bytes, moe4_tensor_file *file) {
    MOE4_TRY(moe4_zip_list(data, bytes, add_member, file));
    if (file->count)
        qsort(file->tensors, file->count, sizeof *file->tensors, by_name);
    for (size_t i = 1; i < file->count; i++)
        if (by_name(&file->tensors[i - 1], &file->tensors[i]) == 0)
            return MOE4_FAIL(MOE4_ERROR_FILE, "two arrays are named '%s'", file->tensors[i].name);
    for (size_t i = 0; i < file->count;) {
        moe4_tensor *tensor = &file->tensors[i];
        moe4_status status = moe4_npz_read(data, bytes, tensor);
        if (status == MOE4_OK) {
            i++;
        } else if (status == MOE4_ERROR_UNSUPPORTED && tensor->dtype == MOE4_NPY_NO_NUMBERS) {
            moe4_note("%s: left out %s", file->path, moe4_last_error());
            free((void *)tensor->name);
            memmove(tensor, tensor + 1, (--file->count - i) * sizeof *tensor);
        } else {
            return status;
        }
    }
    return MOE4_OK;
}

static moe4_status read_npy(const void *data, size_t bytes, moe4_tensor_file *file) {
    moe4_tensor *tensor = add_array(file, "", 0);
    if (!tensor)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory");
    return moe4_npy_read(data, bytes, tensor);
}

static moe4_status check_version(const moe4_tensor_file *file) {
    const char *version = moe4_tensor_file_metadata(file, MOE4_OUTPUT_VERSION_KEY);
    if (!version || strcmp(version, MOE4_OUTPUT_VERSION) == 0)
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "%s: its %s is '%s', but moe4 %s reads version %s",
                     file->path, MOE4_OUTPUT_VERSION_KEY, version, moe4_version(),
                     MOE4_OUTPUT_VERSION);
}

moe4_status moe4_tensor_file_parse(const char *path, const void *data, size_t bytes,
                                   moe4_tensor_file *file) {
    *file = (moe4_tensor_file){.path = path};
    if (moe4_is_npy(data, bytes))
        return moe4_in_context(path, read_npy(data, bytes, file));
    if (moe4_is_npz(data, bytes))
        return moe4_in_context(path, read_npz(data, bytes, file));
    MOE4_TRY(moe4_safetensors_parse(path, data, bytes, &file->safetensors));
    MOE4_TRY(check_version(file));
    size_t count = moe4_safetensors_count(file->safetensors);
    file->tensors = calloc(count + 1, sizeof *file->tensors);
    if (!file->tensors)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "%s: out of memory", path);
    for (; file->count < count; file->count++)
        file->tensors[file->count] = *moe4_safetensors_at(file->safetensors, file->count);
    return MOE4_OK;
}

moe4_status moe4_tensor_file_open(const char *path, moe4_tensor_file *file) {
    *file = (moe4_tensor_file){0};
    moe4_mapped_file mapped;
    MOE4_TRY(moe4_map_file(path, &mapped));
    moe4_status status = moe4_tensor_file_parse(path, mapped.data, mapped.bytes, file);
    file->mapped = mapped;
    return status;
}

void moe4_tensor_file_close(moe4_tensor_file *file) {
    for (size_t i = 0; i < file->count && !file->safetensors; i++) {
        free((void *)file->tensors[i].name);
        free((void *)file->tensors[i].data);
    }
    free(file->tensors);
    moe4_safetensors_close(file->safetensors);
    moe4_unmap_file(&file->mapped);
    *file = (moe4_tensor_file){0};
}

const moe4_tensor *moe4_tensor_file_find(const moe4_tensor_file *file, const char *name) {
    const moe4_tensor key = {.name = name};
    return file->count ? bsearch(&key, file->tensors, file->count, sizeof key, by_name) : NULL;
}

const char *moe4_tensor_file_metadata(const moe4_tensor_file *file, const char *key) {
    return file->safetensors ? moe4_safetensors_metadata(file->safetensors, key) : NULL;
}

bool moe4_is_same_file(const char *path, const char *other) {
    struct stat a, b;
    return stat(path, &a) == 0 && stat(other, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

bool moe4_is_model_file(const char *folder, const char *file) {
    DIR *listing = opendir(folder);
    if (!listing)
        return false;
    bool found = false;
    moe4_path path;
    for (const struct dirent *entry; !found && (entry = readdir(listing));)
        found = (fnmatch("*.json", entry->d_name, 0) == 0 ||
                 fnmatch("model*.safetensors", entry->d_name, 0) == 0) &&
                moe4_join_path(folder, entry->d_name, &path) == MOE4_OK &&
                moe4_is_same_file(path.text, file);
    closedir(listing);
    return found;
}
