/* Rows of one expert that lie more than 2^32 bytes apart. */
#include "tests/layer/harness.h"

#include <sys/mman.h>

/* The vector path computes the address of every sixteenth row. */
enum { ROWS = 32, COLUMNS = 16, STRIDE = 320 << 20, PAGE_ROOM = 1 << 16 };

static const size_t span = (size_t)ROWS * STRIDE;

static void unmap(void *memory) {
    munmap(memory, span);
}

/* Only the rows themselves take memory: the rest is addresses that nothing may read. */
static const void *const *spread(const void *rows, size_t row_bytes) {
    uint8_t *far = mmap(NULL, span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (far == MAP_FAILED)
        test_skip("no room for %zu bytes of addresses", span);
    test_defer(unmap, far);
    for (size_t row = 0; row < ROWS; row++) {
        CHECK(mprotect(far + row * STRIDE, PAGE_ROOM, PROT_READ | PROT_WRITE) == 0);
        memcpy(far + row * STRIDE, (const uint8_t *)rows + row * row_bytes, row_bytes);
    }
    const void **entry = (const void **)test_alloc(sizeof *entry);
    *entry = far;
    return entry;
}

TEST_ON_DEVICES(layer_limits, rows_past_32_bit_offsets) {
    const moe4_case *near = generate((moe4_case_spec){
        .experts = 1, .hidden = ROWS, .intermediate = COLUMNS, .tokens = 2, .top_k = 1});
    moe4_bank down = *near->desc.down;
    down.weights = spread(down.weights[0], COLUMNS / 2);
    down.scales = spread(down.scales[0], 1);
    down.weight_stride = down.scale_stride = STRIDE;
    moe4_case far = *near;
    far.desc.down = &down;

    moe4_run_options options = {on.schedule, .taps = true};
    check_same("far rows", predict(on, near), run_case(load_runner(on.device, &far), &far, options),
               NULL);
}
