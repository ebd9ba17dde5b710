/* Hopper's kernels for a few tokens, which share out their work by what they find in the ids. */
#include "tests/layer/harness.h"

static void check_auto(moe4_case_spec spec) {
    check_spec((target){test_gpu(), MOE4_SCHEDULE_AUTO}, spec);
}

/* Both products have several jobs for each block, in runs that cross panels. */
TEST(gpu_stream, every_kind_of_routes_up_to_the_last_batch) {
    static const int64_t token_counts[] = {1, 2, 4, 5, 9, 20, 21};
    for (int routes = 0; routes < MOE4_ROUTE_KIND_COUNT; routes++)
        for (size_t i = 0; i < MOE4_COUNT_OF(token_counts); i++)
            check_auto((moe4_case_spec){.experts = 40,
                                        .first_expert = routes % 2 * 24,
                                        .hidden = 1072,
                                        .intermediate = 336,
                                        .tokens = token_counts[i],
                                        .top_k = 8,
                                        .routes = (moe4_route_kind)routes});
}

TEST(gpu_stream, every_kind_of_layer) {
    moe4_case_spec spec = {.experts = 24, .hidden = 1168, .intermediate = 592, .top_k = 6};
    for (int kind = 0, kinds = kinds_on((target){.device = test_gpu()}); kind < kinds; kind++) {
        spec.tokens = kind % 2 ? 1 : 9;
        check_auto(of_kind(spec, kind));
    }
}

/* Lanes work out a block's jobs 32 at a time. */
TEST(gpu_stream, more_jobs_than_a_warp_has_lanes) {
    moe4_case_spec spec = {.experts = 128, .tokens = 2, .top_k = 64};
    spec.hidden = 12016, spec.intermediate = 16;
    check_auto(spec);
    spec.hidden = 16, spec.intermediate = MOE4_MAX_WIDTH; /* the most tiles */
    check_auto(spec);
}

TEST(gpu_stream, the_most_experts_and_the_most_routes_to_one) {
    for (int routes = 0; routes < MOE4_ROUTE_KIND_COUNT; routes++)
        for (int64_t tokens = 1; tokens <= 2; tokens++)
            check_auto((moe4_case_spec){.experts = MOE4_MAX_EXPERTS,
                                        .hidden = 16,
                                        .intermediate = 16,
                                        .tokens = tokens,
                                        .top_k = MOE4_MAX_TOP_K,
                                        .routes = (moe4_route_kind)routes});
}

/* With E4M3 inputs the decode schedule takes them for any batch of up to 160 routes. */
static void check_e4m3_kind(moe4_case_spec spec, int turn) {
    int first = first_e4m3_kind(), kind = first + turn % (kind_count() - first);
    require_kind(test_gpu(), kind);
    check_spec((target){test_gpu(), MOE4_SCHEDULE_DECODE}, of_kind(spec, kind));
}

TEST(gpu_stream, e4m3_inputs_in_every_kind_of_routes_up_to_the_last_batch) {
    static const int64_t token_counts[] = {1, 2, 4, 5, 9, 20, 21};
    for (int routes = 0, turn = 0; routes < MOE4_ROUTE_KIND_COUNT; routes++)
        for (size_t i = 0; i < MOE4_COUNT_OF(token_counts); i++)
            check_e4m3_kind((moe4_case_spec){.experts = 40,
                                             .first_expert = routes % 2 * 24,
                                             .hidden = 1072,
                                             .intermediate = 336,
                                             .tokens = token_counts[i],
                                             .top_k = 8,
                                             .routes = (moe4_route_kind)routes},
                            turn++);
}

TEST(gpu_stream, e4m3_inputs_with_many_jobs_and_the_most_experts) {
    for (int turn = 0; turn < 2; turn++) {
        moe4_case_spec spec = {.experts = 128, .tokens = 2, .top_k = 64};
        spec.hidden = 12016, spec.intermediate = 16;
        check_e4m3_kind(spec, turn);
        spec.experts = MOE4_MAX_EXPERTS, spec.hidden = 16;
        check_e4m3_kind(spec, turn);
    }
}

/* Where few routes would take decode, large experts take prefill. */
TEST(gpu_large_experts, on_both_sides_of_the_rule) {
    static const int64_t token_counts[] = {1, 8, 9};
    for (size_t i = 0; i < MOE4_COUNT_OF(token_counts); i++)
        check_auto((moe4_case_spec){.experts = 3,
                                    .hidden = 2064,
                                    .intermediate = 2048,
                                    .tokens = token_counts[i],
                                    .top_k = 4});
}
