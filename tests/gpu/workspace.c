/* The GPU's workspace, whose size needs no GPU to work out. */
#ifdef MOE4_WITH_CUDA

#include "gpu/plan.h"
#include "tests/support/test.h"

static size_t bytes_for(int64_t tokens, int64_t top_k, int64_t experts, int64_t width) {
    int64_t dims[MOE4_DIM_COUNT] = {
        [MOE4_DIM_TOKENS] = tokens, [MOE4_DIM_TOP_K] = top_k,        [MOE4_DIM_EXPERTS] = experts,
        [MOE4_DIM_HIDDEN] = width,  [MOE4_DIM_INTERMEDIATE] = width,
    };
    size_t row = (size_t)width * sizeof(uint16_t);
    return moe4_lay_out_workspace(dims, (moe4_scratch){.h = row, .d = row}).bytes;
}

TEST(workspace, stays_near_h_and_d_and_grows_with_the_tokens) {
    for (int64_t experts = 1; experts <= MOE4_MAX_EXPERTS; experts *= 4)
        for (int64_t top_k = 1; top_k <= MOE4_MAX_TOP_K; top_k *= 8)
            for (int64_t width = 16; width <= MOE4_MAX_WIDTH; width *= 16) {
                size_t smaller = 0;
                for (int64_t tokens = 1; tokens <= MOE4_MAX_TOKENS; tokens += tokens / 3 + 1) {
                    size_t h_and_d = (size_t)(tokens * top_k * 2 * width) * sizeof(uint16_t);
                    size_t bytes = bytes_for(tokens, top_k, experts, width);
                    CHECK(bytes >= smaller && bytes > h_and_d);
                    CHECK(bytes <= h_and_d + h_and_d / 10 + (1 << 20));
                    smaller = bytes;
                }
            }
}

TEST(workspace, has_chunks_for_the_worst_routes) {
    int64_t dims[MOE4_DIM_COUNT] = {
        [MOE4_DIM_TOKENS] = 27, [MOE4_DIM_TOP_K] = 1, [MOE4_DIM_EXPERTS] = 3};
    CHECK_EQUAL(moe4_max_chunks(dims, 8), 6); /* 9 routes each */
    dims[MOE4_DIM_EXPERTS] = 100;
    CHECK_EQUAL(moe4_max_chunks(dims, 8), 27);
}

#else
typedef int without_cuda_there_is_no_workspace;
#endif
