/* Compares a device's tensor core with the oracle of each profile. */
#include "common/internal.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>

/* The biased exponents of a tile's values: from the first of each pair, over as many as the second.
 * Sums near 1 show the products of a step and the bits kept. Tiny ones show the lowest exponent and
 * subnormals, and huge ones overflow. */
typedef struct exponents {
    uint32_t a[2], b[2], c[2];
    bool positive; /* so that the terms' truncations add up */
} exponents;

enum { TILES = 5 };

static const exponents bf16_tiles[TILES] = {
    {{125, 4}, {125, 4}, {125, 4}, false}, {{115, 24}, {115, 24}, {110, 32}, false},
    {{0, 6}, {110, 10}, {0, 0}, false},    {{186, 6}, {186, 6}, {248, 7}, false},
    {{51, 4}, {51, 4}, {0, 0}, true},
};

static const exponents f16_tiles[TILES] = {
    {{13, 4}, {13, 4}, {125, 4}, false}, {{1, 30}, {1, 30}, {110, 40}, false},
    {{0, 2}, {0, 2}, {0, 0}, false},     {{0, 3}, {12, 8}, {0, 3}, false},
    {{10, 8}, {10, 8}, {120, 8}, true},
};

/* No product is tiny or huge here, so no sum shows the lowest exponent. */
static const exponents e4m3_tiles[TILES] = {
    {{5, 4}, {5, 4}, {125, 4}, false},   {{1, 14}, {1, 14}, {120, 24}, false},
    {{0, 2}, {0, 2}, {0, 0}, false},     {{0, 3}, {4, 10}, {115, 14}, false},
    {{3, 10}, {3, 10}, {120, 16}, true},
};

/* A row of a or b takes as many bytes in every type. */
enum { ROW_BYTES = MOE4_STEP_E4M3_DEPTH };

typedef struct operands {
    uint8_t a[TILES][MOE4_STEP_ROWS * ROW_BYTES];
    uint8_t b[TILES][MOE4_STEP_COLUMNS * ROW_BYTES];
    uint32_t c[TILES][MOE4_STEP_ROWS * MOE4_STEP_COLUMNS];
    uint32_t d[TILES][MOE4_STEP_ROWS * MOE4_STEP_COLUMNS];
} operands;

static uint32_t draw(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*state >> 32);
}

/* Fills `bytes` bytes with floats, or with +0 for a range of no exponents. */
static void draw_values(uint64_t *state, const uint32_t *range, bool positive, moe4_dtype dtype,
                        void *values, size_t bytes) {
    moe4_dtype_row layout = moe4_dtypes[dtype];
    size_t width = (size_t)layout.bits / 8;
    uint32_t sign_and_fraction =
        (uint32_t)!positive << (layout.bits - 1) | ((1u << layout.fraction_bits) - 1);
    memset(values, 0, bytes);
    for (size_t at = 0; range[1] && at < bytes; at += width) {
        uint32_t exponent = range[0] + draw(state) % range[1];
        uint32_t bits = (draw(state) & sign_and_fraction) | exponent << layout.fraction_bits;
        memcpy((uint8_t *)values + at, &bits, width);
    }
}

static void draw_operands(moe4_op op, const exponents *tiles, operands *to) {
    moe4_dtype dtype = moe4_operators[op]->operands[MOE4_STEP_A].dtype;
    uint64_t state = 1;
    for (int tile = 0; tile < TILES; tile++) {
        const exponents *ranges = &tiles[tile];
        draw_values(&state, ranges->a, ranges->positive, dtype, to->a[tile], sizeof to->a[tile]);
        draw_values(&state, ranges->b, ranges->positive, dtype, to->b[tile], sizeof to->b[tile]);
        draw_values(&state, ranges->c, ranges->positive, MOE4_F32, to->c[tile], sizeof to->c[tile]);
    }
}

/* `memory` is the device's, with room for the operands. */
static moe4_status run_in(moe4_device *device, moe4_op op, operands *host, uint8_t *memory) {
    moe4_call call = {.op = op,
                      .dims = {[MOE4_DIM_TOKENS] = TILES},
                      .tensors = {[MOE4_STEP_A] = memory + offsetof(operands, a),
                                  [MOE4_STEP_B] = memory + offsetof(operands, b),
                                  [MOE4_STEP_C] = memory + offsetof(operands, c),
                                  [MOE4_STEP_D] = memory + offsetof(operands, d)}};
    MOE4_TRY(moe4_device_upload(device, memory, host, offsetof(operands, d)));
    MOE4_TRY(moe4_dispatch(device, &call));
    MOE4_TRY(moe4_device_synchronize(device, NULL));
    return moe4_device_download(device, host->d, call.tensors[MOE4_STEP_D], sizeof host->d);
}

static moe4_status run(moe4_device *device, moe4_op op, operands *host) {
    void *memory = NULL;
    MOE4_TRY(moe4_device_alloc(device, sizeof *host, &memory));
    moe4_status status = run_in(device, op, host, memory);
    moe4_device_free(device, memory);
    return status;
}

static moe4_status predict(moe4_profile profile, moe4_op op, operands *host) {
    moe4_cpu_options options = {.size = sizeof options, .profile = profile, .threads = 1};
    moe4_device *oracle = NULL;
    MOE4_TRY(moe4_cpu_open(&options, &oracle));
    moe4_status status = run(oracle, op, host);
    moe4_device_close(oracle);
    return status;
}

static moe4_status compare(moe4_device *device, moe4_op op, operands *found, operands *expected,
                           moe4_probe *probe) {
    MOE4_TRY(run(device, op, found));
    probe->compared += (size_t)TILES * MOE4_STEP_ROWS * MOE4_STEP_COLUMNS;
    for (moe4_profile profile = 0; profile < (int)MOE4_PROFILE_COUNT; profile++) {
        MOE4_TRY(predict(profile, op, expected));
        for (int tile = 0; tile < TILES; tile++)
            for (int i = 0; i < MOE4_STEP_ROWS * MOE4_STEP_COLUMNS; i++)
                probe->differing[profile] += found->d[tile][i] != expected->d[tile][i];
    }
    probe->nearest = device->profile;
    for (moe4_profile profile = 0; profile < (int)MOE4_PROFILE_COUNT; profile++)
        if (probe->differing[profile] < probe->differing[probe->nearest])
            probe->nearest = profile;
    return MOE4_OK;
}

/* Adds the sums of one operator to `probe`. */
static moe4_status add_sums(moe4_device *device, moe4_op op, const exponents *tiles,
                            moe4_probe *probe) {
    operands *both = calloc(2, sizeof *both);
    if (!both)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory to probe the tensor core");
    draw_operands(op, tiles, both);
    both[1] = both[0];
    moe4_status status = compare(device, op, both, both + 1, probe);
    free(both);
    return status;
}

moe4_status moe4_probe_profile(moe4_device *device, moe4_probe *probe) {
    *probe = (moe4_probe){0};
    MOE4_TRY(add_sums(device, MOE4_OP_STEP_BF16, bf16_tiles, probe));
    return add_sums(device, MOE4_OP_STEP_F16, f16_tiles, probe);
}

moe4_status moe4_probe_fp8_profile(moe4_device *device, moe4_probe *probe) {
    *probe = (moe4_probe){0};
    return add_sums(device, MOE4_OP_STEP_E4M3, e4m3_tiles, probe);
}

static bool steps_agree(const moe4_step_row *a, const moe4_step_row *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

bool moe4_profiles_agree(moe4_profile a, moe4_profile b) {
    return steps_agree(&moe4_profiles[a].step16, &moe4_profiles[b].step16) &&
           steps_agree(&moe4_profiles[a].step8, &moe4_profiles[b].step8);
}
