#include "tests/support/test.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct {
    const char *name;
    const char *value;
} variable;

static void assign(void *object) {
    const variable *wanted = object;
    if (wanted->value)
        setenv(wanted->name, wanted->value, 1);
    else
        unsetenv(wanted->name);
}

void test_setenv(const char *name, const char *value) {
    const char *old = getenv(name);
    variable *saved = test_alloc(sizeof *saved);
    *saved = (variable){test_format("%s", name), old ? test_format("%s", old) : NULL};
    test_defer(assign, saved);
    assign(&(variable){name, value});
}

void test_hide_gpu(void) {
    test_setenv("CUDA_VISIBLE_DEVICES", "");
    test_setenv("REQUIRE_GPU", NULL);
}

const char *test_moe4_path(void) {
    char self[PATH_MAX] = {0};
    if (readlink("/proc/self/exe", self, sizeof self - 1) < 0)
        FAIL("cannot find the test program: %s", strerror(errno));
    return test_format("%s/moe4", dirname(self));
}

test_output test_run(const char *const *argv) {
    const char *folder = test_folder();
    const char *out = test_format("%s/out", folder), *err = test_format("%s/err", folder);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, out, O_WRONLY | O_CREAT, 0600);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, err, O_WRONLY | O_CREAT, 0600);
    pid_t child = 0;
    int error = posix_spawnp(&child, argv[0], &actions, NULL, (char *const *)argv, environ);
    posix_spawn_file_actions_destroy(&actions);
    int status = 0;
    if (error || waitpid(child, &status, 0) < 0)
        FAIL("cannot run %s: %s", argv[0], strerror(error ? error : errno));
    return (test_output){WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
                         test_read_file(out, NULL), test_read_file(err, NULL)};
}
