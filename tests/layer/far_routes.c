/* The field fault of 32-bit offsets, on the CPU: a d of over 2^31 values, in little memory. The
 * GPU's test is in limits.c. */
#include "tests/layer/harness.h"

#include <sys/mman.h>
#include <unistd.h>

/* d passes 2^31 values at token 8,192, several of the oracle's batches before the end. */
enum { TOKENS = 8448, TOP_K = 64, HIDDEN = 4096, WINDOW = 4 << 20 };

typedef struct span {
    uint8_t *bytes;
    size_t size;
} span;

static void unmap(void *object) {
    const span *mapped = object;
    munmap(mapped->bytes, mapped->size);
}

/* Only the first window and the last two are memory of their own. All the others are one. */
static uint8_t *map_hollow(size_t size) {
    span *mapped = test_alloc(sizeof *mapped);
    *mapped = (span){mmap(NULL, size, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0),
                     size};
    if (mapped->bytes == MAP_FAILED)
        test_skip("no room for %zu bytes of addresses", size);
    test_defer(unmap, mapped);
    int window = memfd_create("window", MFD_CLOEXEC);
    bool is_mapped = window >= 0 && ftruncate(window, WINDOW) == 0;
    for (size_t at = WINDOW; is_mapped && at + 2 * (size_t)WINDOW <= size; at += WINDOW)
        is_mapped = mmap(mapped->bytes + at, WINDOW, PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_FIXED | MAP_POPULATE, window, 0) != MAP_FAILED;
    close(window);
    CHECK(is_mapped);
    return mapped->bytes;
}

/* The routes of the tokens in between are skipped, which takes little time. */
TEST(field_faults, d_has_more_than_2_to_the_31_values_on_the_cpu) {
    static const size_t places[] = {0, TOKENS - 2, TOKENS - 1};
    const size_t row_bytes = HIDDEN * sizeof(uint16_t), d_bytes = TOP_K * row_bytes;
    const moe4_case *alone = generate((moe4_case_spec){
        .experts = 16, .hidden = HIDDEN, .intermediate = 16, .tokens = 3, .top_k = TOP_K});
    batch in = batch_of(alone);
    uint8_t *x = map_hollow(TOKENS * row_bytes), *y = map_hollow(TOKENS * row_bytes);
    uint8_t *d = map_hollow(TOKENS * d_bytes);
    int32_t(*ids)[TOP_K] = memset(test_alloc(TOKENS * sizeof *ids), 0xff, TOKENS * sizeof *ids);
    float(*weights)[TOP_K] = test_alloc(TOKENS * sizeof *weights);
    for (size_t i = 0; i < MOE4_COUNT_OF(places); i++) {
        memcpy(x + places[i] * row_bytes, in.x + i * HIDDEN, row_bytes);
        memcpy(ids[places[i]], in.ids + i * TOP_K, sizeof *ids);
        memcpy(weights[places[i]], in.weights + i * TOP_K, sizeof *weights);
    }
    moe4_forward_args args = {.size = sizeof args,
                              .tokens = TOKENS,
                              .top_k = TOP_K,
                              .x = x,
                              .ids = ids[0],
                              .weights = weights[0],
                              .y = y,
                              .taps[MOE4_STAGE_D] = d};
    CHECK_OK(moe4_layer_forward(build_layer(test_cpu(), &alone->desc), &args));

    void *const *expected =
        run_case(load_runner(test_cpu(), alone), alone, (moe4_run_options){.taps = true})->outputs;
    for (size_t i = 0; i < MOE4_COUNT_OF(places); i++) {
        CHECK_BYTES(d + places[i] * d_bytes, (char *)expected[MOE4_LAYER_D] + i * d_bytes, d_bytes);
        CHECK_BYTES(y + places[i] * row_bytes, (char *)expected[MOE4_LAYER_Y] + i * row_bytes,
                    row_bytes);
    }
}
