/* Runs one test on every device and in every schedule. What is returned lasts until it ends. */
#ifndef MOE4_TESTS_LAYER_HARNESS_H
#define MOE4_TESTS_LAYER_HARNESS_H

#include "golden/compare.h"
#include "golden/fp8_support.h"
#include "tests/support/test.h"

typedef struct target {
    moe4_device *device;
    moe4_schedule schedule;
} target;

/* Row 0 is the CPU. Then come the GPU's schedules, and last its portable kernels. */
enum { TARGET_COUNT = 2 + MOE4_SCHEDULE_COUNT };
target target_at(int row);
const char *target_name(int row);
const char *gpu_target_name(int row);

#define TEST_ON(suite, name, first, row_name)                                                      \
    static void on_##suite##_##name(target on);                                                    \
    TEST_ROWS(suite, name, TARGET_COUNT - (first), row_name) {                                     \
        on_##suite##_##name(target_at((first) + row));                                             \
    }                                                                                              \
    static void on_##suite##_##name(target on)

/* The body sees `target on`. */
#define TEST_ON_DEVICES(suite, name) TEST_ON(suite, name, 0, target_name)
#define TEST_ON_GPU(suite, name) TEST_ON(suite, name, 1, gpu_target_name)

/* For recipes with E4M3 inputs: every row but that of the portable kernels. */
#define TEST_ON_FP8_DEVICES(suite, name)                                                           \
    static void on_##suite##_##name(target on);                                                    \
    TEST_ROWS(suite, name, TARGET_COUNT - 1, target_name) {                                        \
        require_kind(target_at(row).device, first_e4m3_kind());                                    \
        on_##suite##_##name(target_at(row));                                                       \
    }                                                                                              \
    static void on_##suite##_##name(target on)

/* ---- Seeded cases, between guard bytes ---- */

const moe4_case *generate(moe4_case_spec spec);
const moe4_case *select_tokens(const moe4_case *from, const int64_t *tokens, int64_t count);
moe4_runner *load_runner(moe4_device *device, const moe4_case *c);
const moe4_result *run_case(moe4_runner *runner, const moe4_case *c, moe4_run_options options);

/* What `on` must give, with taps: the oracle's bits, or the plain definition's for the oracle. */
const moe4_result *predict(target on, const moe4_case *c);

/* As moe4_compare. `what` begins the message. */
void check_same(const char *what, const moe4_result *expected, const moe4_result *actual,
                const int64_t *tokens);

/* With and without taps. Of a large batch, a sample of tokens is predicted. */
void check_case(target on, const char *what, const moe4_case *c, moe4_memory_mode memory);
void check_spec(target on, moe4_case_spec spec);

/* ---- Kinds of layer: each format, option and variant. Kind 0 is the default. ---- */

int kind_count(void);
const char *kind_name(int kind);

/* How many the device computes. Those with E4M3 inputs come last, and portable kernels lack them.
 */
int kinds_on(target on);

/* Those are the kinds from this one on. */
int first_e4m3_kind(void);

/* Skips the test on a device that does not compute the kind. */
void require_kind(moe4_device *device, int kind);

/* With its widths raised to whole blocks or groups. */
moe4_case_spec of_kind(moe4_case_spec spec, int kind);

/* Kind 0 takes every point of a sweep, and the others share the points out. */
bool takes_turn(target on, int kind, int64_t point);

/* ---- The public API itself ---- */

enum { POISON = 0xff };

moe4_layer *build_layer(moe4_device *device, const moe4_layer_desc *desc);

/* A copy of `host`, or POISON if that is NULL. */
void *to_device(moe4_device *device, const void *host, size_t bytes);
void *from_device(moe4_device *device, const void *memory, size_t bytes);

typedef struct batch {
    int64_t tokens;
    int32_t top_k;
    const uint16_t *x; /* NULL, for each of these: left as POISON */
    const int32_t *ids;
    const float *weights;
} batch;

batch batch_of(const moe4_case *c);

/* The batch in the device's memory, with `y` and the workspace poisoned. */
moe4_forward_args prepare_call(target on, const moe4_layer *layer, batch in);

/* Gives the call a poisoned tap. Returns the bytes of one token in it. */
size_t add_tap(const moe4_layer *layer, moe4_forward_args *args, moe4_stage stage);

/* Runs the call and returns y. */
const uint16_t *forward(const moe4_layer *layer, const moe4_forward_args *args);

#endif
