/* Hopper's kernels for a few tokens, which share out their work by what they find in the ids. */
#include "tests/layer/harness.h"

static void check_auto(moe4_case_spec spec) {
    check_spec((target){test_gpu(), MOE4_SCHEDULE_AUTO}, spec);
}

/* Both products have several jobs for each block, in runs that cross panels. */
TEST(gpu_stream, every_kind_of_routes_up_to_the_last_batch) {
    static const int64_t token_counts[] = {1, 2, 4, 5, 9, 16, 17};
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

/* With E4M3 inputs the decode schedule takes them for any batch of up to 128 routes. */
static void check_e4m3_kind(moe4_case_spec spec, int turn) {
    int first = first_e4m3_kind(), kind = first + turn % (kind_count() - first);
    require_kind(test_gpu(), kind);
    check_spec((target){test_gpu(), MOE4_SCHEDULE_DECODE}, of_kind(spec, kind));
}

TEST(gpu_stream, e4m3_inputs_in_every_kind_of_routes_up_to_the_last_batch) {
    static const int64_t token_counts[] = {1, 2, 4, 5, 9, 16, 17};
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

/* On both sides of what the router's own kernel holds in shared memory, for 8 tokens and for 1. */
TEST(gpu_logits, at_the_edges_of_shared_memory) {
    static const int64_t widths[] = {16, 80, 2816, 4096, 4416, 4432, 6272, 6288};
    for (size_t i = 0; i < MOE4_COUNT_OF(widths); i++)
        for (int64_t tokens = 1; tokens <= 9; tokens++)
            check_auto((moe4_case_spec){.op = MOE4_OP_LINEAR_F32,
                                        .down_format = MOE4_FORMAT_BF16,
                                        .bias = tokens % 2,
                                        .experts = 1,
                                        .hidden = 131,
                                        .intermediate = widths[i],
                                        .tokens = tokens,
                                        .top_k = 1});
}

/* That kernel also routes, in a cluster of 1 to 8 blocks. */
TEST(gpu_logits, route_in_a_cluster_of_any_size) {
    static const moe4_value_kind values[] = {MOE4_VALUES_ORDINARY, MOE4_VALUES_TIES,
                                             MOE4_VALUES_SPECIALS, MOE4_VALUES_SIGNED_ZEROS};
    static const int32_t top_ks[] = {1, 8, 32, 33, 6};
    size_t turn = 0;
    for (int router = 0; router < MOE4_ROUTER_KIND_COUNT; router++)
        for (int32_t experts = 1; experts <= 129; experts += experts % 16 == 1 ? 14 : 1, turn++)
            check_auto(
                (moe4_case_spec){.op = MOE4_OP_ROUTE,
                                 .block = {(moe4_router_kind)router, .format = MOE4_FORMAT_BF16},
                                 .values = values[turn % MOE4_COUNT_OF(values)],
                                 .experts = experts,
                                 .hidden = 208,
                                 .intermediate = 16,
                                 .tokens = (int64_t)(turn % 11 % 9) + 1,
                                 .top_k = top_ks[turn % MOE4_COUNT_OF(top_ks)]});
}

static uint64_t launches_of(const char *name) {
    int kernel = 0;
    while (kernel < moe4_kernel_count() && strcmp(moe4_kernel_name(kernel), name) != 0)
        kernel++;
    CHECK_THAT(kernel < moe4_kernel_count(), "no kernel is called %s", name);
    return moe4_kernel_launches(kernel);
}

/* Each of the cluster's blocks then needs a multiprocessor to itself. */
TEST(gpu_logits, route_with_the_most_shared_memory) {
    (void)test_gpu(); /* without one there are no kernels */
    uint64_t apart = launches_of("top_k");
    check_auto((moe4_case_spec){.op = MOE4_OP_ROUTE,
                                .block.format = MOE4_FORMAT_BF16,
                                .experts = 128,
                                .hidden = 4416,
                                .intermediate = 16,
                                .tokens = 8,
                                .top_k = 8});
    CHECK_EQUAL(launches_of("top_k"), apart);
}
