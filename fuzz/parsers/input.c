/* The input is an IN file, for a hidden size of 4. */
#include "cli/io/input.h"
#include "fuzz/parsers/support.h"

#include <stdlib.h>

enum { HIDDEN = 4 };

static void touch_input(const moe4_input *input) {
    size_t x_bytes = (size_t)input->tokens * HIDDEN * sizeof *input->x;
    size_t routes = (size_t)(input->tokens * input->top_k);
    moe4_fuzz_require(!input->ids == !input->top_k && input->top_k <= MOE4_MAX_TOP_K,
                      "top-k is in range");
    moe4_fuzz_touch(input->x, x_bytes);
    moe4_fuzz_touch(input->router_x, input->router_x ? x_bytes : 0);
    moe4_fuzz_touch(input->token_ids,
                    input->token_ids ? (size_t)input->tokens * sizeof(int32_t) : 0);
    moe4_fuzz_touch(input->ids, routes * sizeof *input->ids);
    moe4_fuzz_touch(input->weights, routes * sizeof *input->weights);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    moe4_fuzz_bytes file = moe4_fuzz_frame((moe4_fuzz_bytes){data, size});
    moe4_input input;
    if (moe4_fuzz_accepted(moe4_input_parse("in", file.data, file.size, HIDDEN, HIDDEN, &input)))
        touch_input(&input);
    moe4_input_free(&input);
    free((void *)file.data);
    return 0;
}
