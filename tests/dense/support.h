/* What the tests of the dense operators share. Memory lasts until the test ends. */
#ifndef MOE4_TESTS_DENSE_SUPPORT_H
#define MOE4_TESTS_DENSE_SUPPORT_H

#include "common/internal.h"
#include "common/operators/dense.h"
#include "tests/support/test.h"

/* A test for each device and dtype. The body has `dense_device(row)` and `dense_dtype(row)`. */
enum { DENSE_DTYPES = 3 };
#define DENSE_TEST(name) TEST_ROWS(dense, name, 2 * DENSE_DTYPES, dense_row_name)
#define DENSE_DEVICE_TEST(name) TEST_ROWS(dense, name, 2, dense_device_name)

const char *dense_device_name(int row);
const char *dense_row_name(int row);
moe4_device *dense_device(int row);
moe4_dtype dense_dtype(int row);
size_t dense_bytes(moe4_dtype dtype, int64_t count);

/* In host memory, rounded to `dtype`. */
void *dense_values(moe4_dtype dtype, const float *values, int64_t count);
void *dense_random(moe4_dtype dtype, int64_t count, uint64_t key);

/* Device memory between guards, which holds `data`, or poison if that is NULL. */
void *dense_upload(moe4_device *device, const void *data, size_t bytes);

/* Of the whole of what dense_upload gave. It checks the guards. */
void *dense_download(moe4_device *device, const void *memory, size_t bytes);

#define CHECK_HOLDS(device, memory, expected, bytes)                                               \
    CHECK_BYTES(dense_download(device, memory, bytes), expected, bytes)

/* Runs a call whose inputs are in host memory, and returns it with its outputs there too. */
moe4_call dense_run(moe4_device *device, moe4_call call);

/* The device gives the oracle's bits in every output. Unless `guarded`, each buffer is an
 * allocation of its exact size, for sanitizers. */
void dense_check_against_oracle(moe4_device *device, moe4_call call, bool guarded);

#endif
