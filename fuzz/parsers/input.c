/* The input is an IN file, for a hidden size of 4. */
#include "tools/input.h"
#include "fuzz/parsers/support.h"

enum { HIDDEN = 4 };

static void convert(const moe4_safetensors *file) {
    moe4_input input;
    if (moe4_fuzz_accepted(moe4_input_convert(file, HIDDEN, &input))) {
        size_t routes = (size_t)(input.tokens * input.top_k);
        moe4_fuzz_require(input.top_k >= 1 && input.top_k <= MOE4_MAX_TOP_K, "top-k is in range");
        moe4_fuzz_touch(input.x, (size_t)input.tokens * HIDDEN * sizeof *input.x);
        moe4_fuzz_touch(input.ids, routes * sizeof *input.ids);
        moe4_fuzz_touch(input.weights, routes * sizeof *input.weights);
    }
    moe4_input_free(&input);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    moe4_fuzz_with_safetensors((moe4_fuzz_bytes){data, size}, convert);
    return 0;
}
