#include "common/checkpoint/json_file.h"
#include "common/checkpoint/mapped_file.h"
#include "common/checkpoint/output_file.h"
#include "tests/support/test.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

TEST(output_file, appears_only_at_the_commit) {
    const char *folder = test_folder(), *path = test_format("%s/out", folder);
    moe4_output_file file;
    CHECK_OK(moe4_output_open(path, &file));
    CHECK(fputs("text", file.stream) >= 0 && fflush(file.stream) == 0);
    CHECK(!test_exists(path));
    CHECK_OK(moe4_output_commit(&file));
    moe4_output_discard(&file);
    CHECK_TEXT(test_read_file(path, NULL), "text");
    CHECK_TEXT(RUN("ls", "-A", folder).out, "out\n");
}

TEST(output_file, a_discarded_one_leaves_nothing) {
    const char *folder = test_folder();
    moe4_output_file file;
    CHECK_OK(moe4_output_open(test_format("%s/out", folder), &file));
    moe4_output_discard(&file);
    CHECK_TEXT(RUN("ls", "-A", folder).out, "");
}

/* A limit on file size fails a write just as a full disk does. */
static moe4_status write_past_limit(const char *path, const void *data, size_t bytes) {
    struct rlimit old;
    CHECK_EQUAL(getrlimit(RLIMIT_FSIZE, &old), 0);
    void (*handler)(int) = signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){10, old.rlim_max});
    moe4_status status = moe4_write_file(path, data, bytes);
    setrlimit(RLIMIT_FSIZE, &old);
    (void)signal(SIGXFSZ, handler);
    return status;
}

TEST(output_file, a_failed_write_keeps_the_old_file) {
    const char *folder = test_folder(), *path = test_format("%s/out", folder);
    test_write_file(path, "old", 3);
    /* The small write fails at the flush, and the large one before it. */
    for (size_t bytes = 16; bytes <= 1 << 20; bytes <<= 16)
        CHECK_FAILS(write_past_limit(path, test_alloc(bytes), bytes), MOE4_ERROR_IO,
                    "out: cannot write: File too large");
    CHECK_TEXT(test_read_file(path, NULL), "old");
    CHECK_TEXT(RUN("ls", "-A", folder).out, "out\n");
}

TEST(output_file, keeps_links_and_permissions) {
    const char *folder = test_folder();
    const char *target = test_format("%s/target", folder), *link = test_format("%s/link", folder);
    test_write_file(target, "old", 3);
    CHECK(chmod(target, 0600) == 0 && symlink("target", link) == 0);
    CHECK_OK(moe4_write_file(link, NULL, 0));
    struct stat status;
    CHECK_EQUAL(stat(target, &status), 0);
    CHECK_EQUAL(status.st_size, 0);
    CHECK_EQUAL(status.st_mode & 0777, 0600);
}

TEST(output_file, writes_into_a_pipe) {
    const char *path = test_format("%s/pipe", test_folder());
    CHECK_EQUAL(mkfifo(path, 0600), 0);
    int reader = open(path, O_RDONLY | O_NONBLOCK);
    CHECK_OK(moe4_write_file(path, "text", 4));
    char text[8] = "";
    CHECK_EQUAL(read(reader, text, sizeof text), 4);
    close(reader);
    CHECK_TEXT(text, "text");
}

TEST(output_file, names_a_path_that_cannot_be_written) {
    const char *folder = test_folder(), *path = test_format("%s/no/out", folder);
    CHECK_FAILS(moe4_write_file(path, "", 0), MOE4_ERROR_IO, "no/out: cannot write: No such file");
    CHECK_FAILS(moe4_write_file(folder, "", 0), MOE4_ERROR_IO, "Is a directory");

    moe4_output_file file;
    CHECK_OK(moe4_output_open(test_format("%s/late", folder), &file));
    CHECK_EQUAL(mkdir(file.path, 0700), 0);
    CHECK_FAILS(moe4_output_commit(&file), MOE4_ERROR_IO, "late: cannot write");
    CHECK_TEXT(RUN("ls", "-A", folder).out, "late\n");
}

TEST(mapped_file, takes_only_regular_files) {
    const char *folder = test_folder(), *path = test_format("%s/file", folder);
    moe4_mapped_file file;
    CHECK_FAILS(moe4_map_file(path, &file), MOE4_ERROR_IO, "file: cannot open: No such file");
    CHECK_FAILS(moe4_map_file(folder, &file), MOE4_ERROR_IO, "not a regular file");
    CHECK_EQUAL(mkfifo(path, 0600), 0);
    CHECK_FAILS(moe4_map_file(path, &file), MOE4_ERROR_IO, "not a regular file");
}

static moe4_status load_json(const char *text, json_t **object) {
    const char *path = test_format("%s/file.json", test_folder());
    test_write_file(path, text, strlen(text));
    return moe4_json_load(path, object);
}

TEST(json_file, reads_what_python_and_editors_write) {
    json_t *object;
    CHECK_OK(load_json("\xef\xbb\xbf{\"a\": [NaN,Infinity, -Infinity],\r\n \"b\\\\\": NaN, "
                       "\"c\": \"\\\" NaN\", \"d\": 100000000000000000000}\r\n",
                       &object));
    char text[128] = "";
    json_dumpb(object, text, sizeof text - 1, JSON_COMPACT);
    json_decref(object);
    CHECK_TEXT(text, "{\"a\":[null,1e308,-1e308],\"b\\\\\":null,\"c\":\"\\\" NaN\",\"d\":1e20}");
}

TEST(json_file, names_what_it_cannot_read) {
    json_t *object;
    CHECK_FAILS(load_json("", &object), MOE4_ERROR_FILE, "file.json: truncated");
    CHECK_FAILS(load_json("{\n\"a\": 1,\n}", &object), MOE4_ERROR_FILE, "on line 3");
    CHECK_FAILS(load_json("NaNNaNNaNNaN", &object), MOE4_ERROR_FILE, "not valid JSON");
    CHECK_FAILS(load_json("[]", &object), MOE4_ERROR_FILE, "not a JSON object");
    CHECK_FAILS(load_json("\xff\xfe{", &object), MOE4_ERROR_FILE, "UTF-16");
    CHECK_FAILS(load_json("\xfe\xff", &object), MOE4_ERROR_FILE, "UTF-16");
    CHECK_FAILS(load_json("version https://git-lfs", &object), MOE4_ERROR_FILE, "Git LFS");

    const char *path = test_format("%s/sparse.json", test_folder());
    test_write_file(path, "{}", 2);
    CHECK_EQUAL(truncate(path, 100000001), 0);
    CHECK_FAILS(moe4_json_load(path, &object), MOE4_ERROR_FILE, "past the limit");
}

TEST(json_file, joins_paths) {
    moe4_path path;
    CHECK_OK(moe4_join_path("a/", "b", &path));
    CHECK_TEXT(path.text, "a/b");
    CHECK_FAILS(moe4_join_path("a", test_format("%*s", PATH_MAX, ""), &path), MOE4_ERROR_IO,
                "too long");
}
