#include "common/quantize/folder.h"

#include "common/core/error.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <ftw.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static moe4_status fail_io(const char *path, const char *action) {
    return MOE4_FAIL(MOE4_ERROR_IO, "%s: cannot %s: %s", path, action, strerror(errno));
}

static int is_entry(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

moe4_status moe4_for_each_entry(const char *folder, moe4_entry_fn *visit, void *context) {
    struct dirent **entries;
    int count = scandir(folder, &entries, is_entry, alphasort);
    if (count < 0)
        return fail_io(folder, "list");
    moe4_status status = MOE4_OK;
    for (int i = 0; i < count; i++) {
        moe4_path path;
        if (status == MOE4_OK)
            status = moe4_join_path(folder, entries[i]->d_name, &path);
        if (status == MOE4_OK)
            status = visit(context, path.text, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return status;
}

bool moe4_is_real_folder(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

/* Whether `path`, which has no links, is `folder` or lies in it. By identity, since one folder can
 * have two names: through a mount, or where case is ignored. */
static bool is_within(moe4_path path, const char *folder) {
    struct stat wanted, found;
    if (stat(folder, &wanted) != 0)
        return false;
    for (char *at = path.text;; at = dirname(at)) {
        if (stat(at, &found) == 0 && found.st_dev == wanted.st_dev && found.st_ino == wanted.st_ino)
            return true;
        if (strcmp(at, "/") == 0)
            return false;
    }
}

static moe4_status refuse_link_into_output(void *context, const char *path, const char *name) {
    (void)name;
    const moe4_output_folder *folder = context;
    moe4_path target;
    if (realpath(path, target.text) && is_within(target, folder->path.text))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "%s: not replaced, since the input's %s links into it", folder->name,
                         path);
    return moe4_is_real_folder(path) ? moe4_for_each_entry(path, refuse_link_into_output, context)
                                     : MOE4_OK;
}

typedef struct census {
    const moe4_output_folder *folder;
    int entries;
    bool has_config, has_shard;
    char foreign[NAME_MAX + 1]; /* a folder that the new checkpoint would not bring back */
} census;

static moe4_status count_entry(void *context, const char *path, const char *name) {
    census *c = context;
    c->entries++;
    c->has_config |= strcmp(name, "config.json") == 0;
    c->has_shard |= fnmatch("*.safetensors", name, FNM_PERIOD) == 0;
    moe4_path twin;
    MOE4_TRY(moe4_join_path(c->folder->input.text, name, &twin));
    if (moe4_is_real_folder(path) && (name[0] == '.' || !moe4_is_real_folder(twin.text)))
        (void)snprintf(c->foreign, sizeof c->foreign, "%s", name);
    return MOE4_OK;
}

static moe4_status check_target(moe4_output_folder *folder, bool *replaces) {
    const char *name = folder->name, *path = folder->path.text;
    *replaces = false;
    if (is_within(folder->input, path) || is_within(folder->path, folder->input.text))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "%s: the output must not be the input, hold it or lie in it", name);
    if (!moe4_path_exists(path))
        return MOE4_OK;
    if (!moe4_is_real_folder(path))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s: exists, and is not a folder", name);
    census c = {.folder = folder};
    MOE4_TRY(moe4_for_each_entry(path, count_entry, &c));
    if (c.entries == 0)
        return MOE4_OK;
    if (!c.has_config || !c.has_shard)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "%s: exists and is not a checkpoint, so not even --force replaces it",
                         name);
    if (c.foreign[0])
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "%s: exists and holds the folder '%s', so not even --force replaces it",
                         name, c.foreign);
    if (!folder->force)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s: exists; --force replaces it", name);
    *replaces = true;
    return moe4_for_each_entry(folder->input.text, refuse_link_into_output, folder);
}

/* Only the last part of the name may be absent. */
static moe4_status resolve(const char *name, moe4_path *path) {
    if (realpath(name, path->text))
        return MOE4_OK;
    moe4_path first, second, parent;
    MOE4_TRY(moe4_join_path("", name, &first));
    second = first;
    if (!name[0] || errno != ENOENT || !realpath(dirname(first.text), parent.text))
        return fail_io(name, "create");
    return moe4_join_path(parent.text, basename(second.text), path);
}

/* Hidden, so that what a killed process leaves is not taken for a result. */
static moe4_status make_temporary(const moe4_output_folder *folder, moe4_path *temporary) {
    moe4_path parent = folder->path, made;
    const char *beside = dirname(parent.text);
    struct stat inner, outer;
    if (stat(folder->path.text, &inner) == 0 && stat(beside, &outer) == 0 &&
        inner.st_dev != outer.st_dev)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s: is a mount point; name a folder in it",
                         folder->name);
    for (unsigned serial = 0;; serial++) {
        char name[64];
        (void)snprintf(name, sizeof name, ".moe4-%ld-%u.tmp", (long)getpid(), serial);
        MOE4_TRY(moe4_join_path(beside, name, &made));
        if (mkdir(made.text, 0777) == 0)
            break;
        if (errno != EEXIST)
            return fail_io(folder->name, "create");
    }
    *temporary = made;
    return MOE4_OK;
}

moe4_status moe4_output_folder_begin(const char *name, const char *input, bool force,
                                     moe4_output_folder *folder) {
    *folder = (moe4_output_folder){.name = name, .force = force};
    bool replaces;
    MOE4_TRY(resolve(input, &folder->input));
    MOE4_TRY(resolve(name, &folder->path));
    MOE4_TRY(check_target(folder, &replaces));
    return make_temporary(folder, &folder->temporary);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    (void)remove(path);
    return 0;
}

static void remove_folder(const char *path) {
    (void)nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

/* Not every file system can, and the files themselves are synced. */
static void sync_folder(const char *path) {
    int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor >= 0) {
        (void)fsync(descriptor);
        close(descriptor);
    }
}

/* For file systems that cannot exchange two names, like NFS. */
static moe4_status replace_in_two_steps(const moe4_output_folder *folder) {
    moe4_path old;
    MOE4_TRY(make_temporary(folder, &old));
    moe4_status status = MOE4_OK;
    if (rename(folder->path.text, old.text) != 0) {
        status = fail_io(folder->name, "replace");
    } else if (rename(folder->temporary.text, folder->path.text) != 0) {
        status = fail_io(folder->name, "replace");
        if (rename(old.text, folder->path.text) != 0)
            return MOE4_FAIL(status, "%s; the old one is in %s", moe4_last_error(), old.text);
    }
    remove_folder(old.text);
    return status;
}

static moe4_status put_in_place(moe4_output_folder *folder) {
    const char *from = folder->temporary.text, *to = folder->path.text;
    bool replaces;
    MOE4_TRY(check_target(folder, &replaces)); /* again, since hours may have passed */
    struct stat old;
    if (stat(to, &old) == 0)
        (void)chmod(from, (old.st_mode & 07777) | S_IRWXU);
    sync_folder(from);
    if (!replaces)
        return rename(from, to) == 0 ? MOE4_OK : fail_io(folder->name, "create");
    if (renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_EXCHANGE) == 0)
        return MOE4_OK;
    return replace_in_two_steps(folder);
}

moe4_status moe4_output_folder_end(moe4_output_folder *folder, moe4_status status) {
    if (!folder->temporary.text[0])
        return status;
    if (status == MOE4_OK)
        status = put_in_place(folder);
    sync_folder(dirname(folder->path.text));
    remove_folder(folder->temporary.text); /* after an exchange, the old checkpoint */
    *folder = (moe4_output_folder){0};
    return status;
}
