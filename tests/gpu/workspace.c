/* The GPU's workspace, whose size needs no GPU to work out. */
#ifdef MOE4_WITH_CUDA

#include "gpu/plan.h"
#include "tests/layer/harness.h"

static size_t bytes_for(int64_t tokens, int64_t top_k, int64_t experts, int64_t width) {
    int64_t dims[MOE4_DIM_COUNT] = {
        [MOE4_DIM_TOKENS] = tokens, [MOE4_DIM_TOP_K] = top_k,        [MOE4_DIM_EXPERTS] = experts,
        [MOE4_DIM_HIDDEN] = width,  [MOE4_DIM_INTERMEDIATE] = width,
    };
    size_t row = (size_t)width * sizeof(uint16_t);
    return moe4_lay_out_scratch(dims, (moe4_scratch){.h = row, .d = row}).bytes;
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

/* What a layer asks for, where H and I count as whole segments. */
TEST(gpu_workspace, of_e4m3_inputs_stays_near_h_d_and_their_codes) {
    enum { HIDDEN = 9 * 128, INTERMEDIATE = 3 * 128 };
    const moe4_case_spec ragged = {
        .experts = 4, .hidden = HIDDEN - 96, .intermediate = INTERMEDIATE - 32, .top_k = 1};
    require_kind(test_gpu(), first_e4m3_kind());
    for (int kind = first_e4m3_kind(); kind < kind_count(); kind++) {
        moe4_case_spec spec = of_kind(ragged, kind);
        const moe4_layer *layer = build_layer(test_gpu(), &generate(spec)->desc);
        bool by_route = spec.weights_scale_input || spec.input_scaling == MOE4_SCALING_STATIC;
        for (int32_t top_k = 1; top_k <= MOE4_MAX_TOP_K; top_k *= 8) {
            size_t smaller = 0, bytes = 0;
            for (int64_t tokens = 1; tokens <= 1 << 16; tokens += tokens / 3 + 1, smaller = bytes) {
                size_t parts = (size_t)(tokens * top_k * (2 * HIDDEN + 3 * INTERMEDIATE) +
                                        tokens * (by_route ? top_k : 1) * HIDDEN);
                CHECK_OK(moe4_layer_workspace_size(layer, tokens, top_k, &bytes));
                CHECK_THAT(smaller <= bytes && bytes <= parts + parts / 10 + (1 << 20),
                           "%s: %zu bytes for %d tokens, top-%d", kind_name(kind), bytes,
                           (int)tokens, top_k);
            }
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
