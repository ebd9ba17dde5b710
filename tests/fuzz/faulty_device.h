/* A stand-in for a GPU: the CPU device, with a fault planted after each forward call. */
#ifndef MOE4_TESTS_FAULTY_DEVICE_H
#define MOE4_TESTS_FAULTY_DEVICE_H

#include "common/internal.h"

typedef struct faulty_call {
    const moe4_call *call;
    int number;      /* of this forward call on the device, from 0 */
    uint16_t *y;     /* as the CPU computed it */
    size_t y_count;  /* at least 1 */
    uint16_t y_last; /* what its last element held before the call */
} faulty_call;

typedef moe4_status fault_fn(const faulty_call *c);

/* Lasts until the test ends. With NULL the device is sound. */
moe4_device *test_faulty_device(fault_fn *fault);

/* A sound one that refuses E4M3 inputs, as the portable kernels do. */
moe4_device *test_device_without_fp8(void);

/* Flips the lowest bit of y[0] if `condition` holds. */
moe4_status flip_if(const faulty_call *c, bool condition);

/* A wrong bit from 3 tokens and H = 48 up, which gives shrinking a known end. */
fault_fn fault_from_a_size;

/* A failed CUDA call. */
fault_fn fault_error;

#endif
