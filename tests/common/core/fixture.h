/* A valid layer and call for a test to spoil, on a device that records what reaches it. */
#ifndef MOE4_TESTS_CORE_FIXTURE_H
#define MOE4_TESTS_CORE_FIXTURE_H

#include "common/internal.h"
#include "tests/support/test.h"

#define REFUSED(call, part) CHECK_FAILS(call, MOE4_ERROR_ARGUMENT, part)

/* With `field` set to `value`, the call is refused. The field is then put back. */
#define REFUSED_WITH(field, value, call, part)                                                     \
    do {                                                                                           \
        __typeof__(field) before = (field);                                                        \
        (field) = (value);                                                                         \
        REFUSED(call, part);                                                                       \
        (field) = before;                                                                          \
    } while (0)

enum { EXPERTS = 2, HIDDEN = 32, INTERMEDIATE = 16, TOKENS = 2, TOP_K = 3, WORKSPACE_BYTES = 64 };

typedef struct bank_arrays {
    uint8_t scale_bytes[EXPERTS][HIDDEN * INTERMEDIATE / 16];
    const void *weights[EXPERTS];
    const void *scales[EXPERTS];
    const float *biases[EXPERTS];
    float global_scales[EXPERTS];
} bank_arrays;

typedef struct core_fixture {
    moe4_device device; /* aligns to 16 bytes, needs a workspace, and lacks the steps */
    moe4_status prepare_status;
    int prepared;
    int released;
    int calls;
    moe4_call last_call;

    float zeros[HIDDEN * INTERMEDIATE];
    bank_arrays arrays[MOE4_PROJECTION_COUNT];
    moe4_bank banks[MOE4_PROJECTION_COUNT];
    moe4_layer_desc desc;
    moe4_layer *layer;
    moe4_forward_args args;
} core_fixture;

/* It has no layer yet, and lasts until the test ends. */
core_fixture *core_fixture_new(void);

/* Builds `layer` from `desc`, in place of the last. */
moe4_status core_fixture_build(core_fixture *fixture);

#endif
