/* What every subcommand shares: exit codes, errors, devices and text for terminals. */
#ifndef MOE4_CLI_SUPPORT_CLI_H
#define MOE4_CLI_SUPPORT_CLI_H

#include "cli/support/text.h"
#include "common/base/check.h"

#include <stdbool.h>

#define MOE4_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

enum {
    MOE4_EXIT_OK = 0,
    MOE4_EXIT_FINDING = 1, /* a mismatch, or a GPU that failed while it ran */
    MOE4_EXIT_BAD_INPUT = 2,
    MOE4_EXIT_NO_GPU = 3
};

/* The exit code for a status. After a failure it first prints moe4_last_error(). */
int moe4_exit_code(moe4_status status);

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

/* Whether the /sys or /dev under `root` shows an NVIDIA GPU, with or without a working driver, that
 * an empty CUDA_VISIBLE_DEVICES does not hide. */
bool moe4_machine_has_gpu(const char *root);

moe4_status moe4_open_oracle(moe4_cpu_options options, moe4_profile profile, moe4_device **oracle);

/* ---- The terminal ---- */

/* The bytes of the first character, or 0 if it is not UTF-8. */
int moe4_decode_utf8(const char *text, uint32_t *point);

/* Each writes control characters and invalid UTF-8 as \xNN, so that a name cannot steer a terminal,
 * and the characters of `markup` as HTML's character references. */
void moe4_print_escaped(FILE *stream, const char *text, const char *markup);
__attribute__((format(printf, 3, 0))) void
moe4_print_formatted(FILE *stream, const char *markup, const char *format, va_list arguments);

static inline void moe4_print_text(FILE *stream, const char *text) {
    moe4_print_escaped(stream, text, "");
}

/* Returns the errno of the last flush that failed, this one or an earlier; else 0. */
int moe4_flush(FILE *stream);

/* One escaped line, after the blank lines that `format` begins with. A NULL stream takes none. */
MOE4_PRINTF(2) void moe4_say(FILE *stream, const char *format, ...);

/* The escaped line "moe4: MESSAGE" on standard error. */
MOE4_PRINTF(1) void moe4_note(const char *format, ...);

/* "512 B", "2.7 GB": in powers of 1000. */
moe4_text moe4_format_bytes(size_t bytes);

/* On a clock that never goes back. */
double moe4_seconds(void);

/* One bar on standard error, if that is a terminal, for one thread at a time. `fraction` runs from
 * 0 to 1. It draws at most ten times a second. Clear it before printing, as moe4_say does. */
MOE4_PRINTF(2) void moe4_progress(double fraction, const char *format, ...);
void moe4_progress_clear(void);

/* ---- The process ---- */

/* Round the whole command. The second fails if a file that it read has changed meanwhile. */
moe4_status moe4_watch_begin(void);
moe4_status moe4_watch_end(void);

/* For code that has no status to return: the command will write no report, and exit with 2. */
void moe4_note_lack_of_memory(void);
bool moe4_lacked_memory(void);

/* Whether mmap would grant this much, with this protection. */
bool moe4_has_address_space(size_t bytes, int protection);

#endif
