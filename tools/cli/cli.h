/* What every subcommand shares: exit codes, errors, devices and text for terminals. */
#ifndef MOE4_CLI_CLI_H
#define MOE4_CLI_CLI_H

#include "common/moe4.h"

#include <stdbool.h>
#include <stdio.h>

#define MOE4_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

enum {
    MOE4_EXIT_OK = 0,
    MOE4_EXIT_FINDING = 1, /* a mismatch, or a GPU that failed while it ran */
    MOE4_EXIT_BAD_INPUT = 2,
    MOE4_EXIT_NO_GPU = 3
};

/* The exit code for a status. After a failure it first prints moe4_last_error(). */
int moe4_exit_code(moe4_status status);

/* Writes control characters and invalid UTF-8 as \xNN, so that a name cannot steer a terminal. */
void moe4_print_text(FILE *stream, const char *text);

/* "moe4: MESSAGE" and a newline on standard error, written by moe4_print_text. */
void moe4_note(const char *format, ...) __attribute__((format(printf, 1, 2)));

typedef enum moe4_device_choice {
    MOE4_DEVICE_AUTO,
    MOE4_DEVICE_CPU,
    MOE4_DEVICE_GPU
} moe4_device_choice;

/* Whether the environment has REQUIRE_GPU, set to anything but 0 or nothing. */
bool moe4_gpu_required(void);

/* Opens GPU 0. Where there is none and none is required (by `choice` or REQUIRE_GPU=1), and for
 * MOE4_DEVICE_CPU, it succeeds with *gpu NULL; in the first case moe4_last_error() says why. */
moe4_status moe4_open_gpu_if_any(moe4_device_choice choice, moe4_device **gpu);

/* The GPU as above, or else the CPU device with `options`, which may be NULL. */
moe4_status moe4_open_device(moe4_device_choice choice, const moe4_cpu_options *options,
                             moe4_device **device);

/* Where moe4's own files are (golden/, tests/data/, fuzz/): MOE4_ROOT, else the sources' folder. */
const char *moe4_root(void);

/* On a clock that never goes back. */
double moe4_seconds(void);

#endif
