#include "cpu/sums.h"
#include "tests/cpu/naive.h"

static const char *value_kind_name(int row) {
    return moe4_value_kind_names[row];
}

TEST_ROWS(oracle, follows_the_recipe, MOE4_VALUE_KIND_COUNT, value_kind_name) {
    for (int i = 0; i < 2 * MOE4_PROFILE_COUNT; i++) {
        const moe4_case *c = cpu_case(
            (moe4_case_spec){.gate_up_format = (moe4_format)(i % 2),
                             .down_format = (moe4_format)((i + row) % 2),
                             .activation = (moe4_activation)((i / 2 + row) % MOE4_ACTIVATION_COUNT),
                             .bias = i % 3 == 1,
                             .strided = i >= 3,
                             .experts = 3,
                             .first_expert = i,
                             .hidden = 80,
                             .intermediate = 48,
                             .tokens = 4,
                             .top_k = 2,
                             .routes = (moe4_route_kind)((i + row) % MOE4_ROUTE_KIND_COUNT),
                             .values = (moe4_value_kind)row,
                             .seed = (uint64_t)i});
        moe4_profile profile = (moe4_profile)(i / 2);
        check_against_naive(cpu_open(profile, MOE4_CPU_PLAIN, 1), c);
        check_against_naive(cpu_open(profile, MOE4_CPU_AUTO, 1), c);
    }
}

/* Nine seeds give each format every group size with every type of scale. */
TEST_ROWS(oracle, takes_each_projection_in_any_format, MOE4_FORMAT_COUNT, cpu_format_name) {
    for (int i = 0; i < 9; i++) {
        const moe4_format formats[] = {(moe4_format)((row + i) % MOE4_FORMAT_COUNT),
                                       (moe4_format)row,
                                       (moe4_format)((row + 2 * i) % MOE4_FORMAT_COUNT)};
        moe4_case *c =
            cpu_case_in((moe4_case_spec){.activation = (moe4_activation)(i % MOE4_ACTIVATION_COUNT),
                                         .bias = i % 2,
                                         .experts = 2,
                                         .hidden = 128,
                                         .intermediate = 32,
                                         .tokens = 2,
                                         .top_k = 1,
                                         .seed = (uint64_t)i},
                        formats);
        c->desc.activation_limit = 0.5f;
        moe4_profile profile = (moe4_profile)(i % MOE4_PROFILE_COUNT);
        check_against_naive(cpu_open(profile, i == 0 ? MOE4_CPU_PLAIN : MOE4_CPU_AUTO, 1), c);
    }
}

TEST(oracle, splits_a_crowded_expert_into_groups) {
    check_against_naive(test_cpu(),
                        cpu_case((moe4_case_spec){.experts = 3,
                                                  .hidden = 32,
                                                  .intermediate = 144,
                                                  .tokens = MOE4_BLOCK_INPUTS * 4 / 3 + 1,
                                                  .top_k = 3,
                                                  .routes = MOE4_ROUTES_SKEWED}));
}

/* h and d pass the 32 MiB of a batch. Nearly every route is skipped, to keep it quick. */
TEST(oracle, takes_a_large_call_in_batches) {
    const moe4_case *c = cpu_case((moe4_case_spec){
        .experts = 2, .hidden = 32, .intermediate = 16, .tokens = 5600, .top_k = MOE4_MAX_TOP_K});
    int32_t *ids = c->inputs[MOE4_LAYER_IDS];
    for (size_t route = 0; route < cpu_elements(c, MOE4_LAYER_IDS); route++)
        if (route % 211 != 0)
            ids[route] = INT32_MIN;
    check_against_naive(test_cpu(), c);
}

TEST(oracle, holds_ids_up_to_the_largest) {
    moe4_case c = *cpu_case(
        (moe4_case_spec){.experts = 2, .hidden = 16, .intermediate = 16, .tokens = 1, .top_k = 5});
    const int32_t ids[] = {INT32_MAX, INT32_MIN, INT32_MAX - 1, INT32_MAX - 2, 0};
    memcpy(c.inputs[MOE4_LAYER_IDS], ids, sizeof ids);
    c.desc.first_expert = INT32_MAX - 1;
    check_against_naive(test_cpu(), &c);
}

TEST(oracle, the_two_halves_equal_the_whole) {
    const moe4_case *c = cpu_case((moe4_case_spec){.experts = 4,
                                                   .hidden = 48,
                                                   .intermediate = 32,
                                                   .tokens = 9,
                                                   .top_k = 3,
                                                   .routes = MOE4_ROUTES_SKIPPED});
    moe4_forward_args whole = cpu_forward(test_cpu(), c);
    moe4_forward_args halves = cpu_forward_args(c);
    moe4_combine_args combine = {.size = sizeof combine,
                                 .tokens = halves.tokens,
                                 .hidden = c->dims[MOE4_DIM_HIDDEN],
                                 .top_k = halves.top_k,
                                 .experts = c->desc.gate->experts,
                                 .d = halves.taps[MOE4_STAGE_D],
                                 .ids = halves.ids,
                                 .weights = halves.weights,
                                 .y = halves.y};
    CHECK_OK(moe4_layer_experts(cpu_layer(test_cpu(), c), &halves));
    CHECK_OK(moe4_combine(test_cpu(), &combine));
    cpu_check_outputs(c, &halves, &whole);
}
