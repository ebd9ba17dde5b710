/* Hopper's kernels for a router and a shared expert, and the launches that they save. */
#include "tests/layer/harness.h"

static void check_auto(moe4_case_spec spec) {
    check_spec((target){test_gpu(), MOE4_SCHEDULE_AUTO}, spec);
}

/* Of all the kernels with `word` in their name. */
static uint64_t launches_of(const char *word) {
    uint64_t launches = 0;
    for (int kernel = 0; kernel < moe4_kernel_count(); kernel++)
        launches += strstr(moe4_kernel_name(kernel), word) ? moe4_kernel_launches(kernel) : 0;
    return launches;
}

/* K ends at each place in a stage, and on both sides of what the pipelines hold. */
TEST(gpu_linears, at_the_edges_of_tiles_and_pipelines) {
    static const int64_t widths[] = {16,   80,   144,  208,  512,  528,
                                     1024, 1040, 1792, 1808, 2064, 7184};
    static const int64_t token_counts[] = {1, 8, 9, 177, 500, 1450};
    for (size_t i = 0; i < MOE4_COUNT_OF(widths); i++)
        for (size_t j = 0; j < MOE4_COUNT_OF(token_counts); j++)
            check_auto((moe4_case_spec){.op = MOE4_OP_LINEAR_F32,
                                        .down_format = MOE4_FORMAT_BF16,
                                        .bias = (i + j) % 2,
                                        .experts = 1,
                                        .hidden = 131,
                                        .intermediate = widths[i],
                                        .tokens = token_counts[j],
                                        .top_k = 1});
}

TEST(gpu_linears, route_in_clusters_of_any_size) {
    static const moe4_value_kind values[] = {MOE4_VALUES_ORDINARY, MOE4_VALUES_TIES,
                                             MOE4_VALUES_SPECIALS, MOE4_VALUES_SIGNED_ZEROS};
    static const int32_t top_ks[] = {1, 8, 32, 33, 6};
    size_t turn = 0;
    for (int router = 0; router < MOE4_ROUTER_KIND_COUNT; router++)
        for (int32_t experts = 1; experts <= 257; experts += experts % 16 == 1 ? 14 : 1, turn++)
            check_auto(
                (moe4_case_spec){.op = MOE4_OP_ROUTE,
                                 .block = {(moe4_router_kind)router, .format = MOE4_FORMAT_BF16},
                                 .values = values[turn % MOE4_COUNT_OF(values)],
                                 .experts = experts,
                                 .hidden = 208,
                                 .intermediate = 16,
                                 .tokens = (int64_t)(turn % 19) + 1,
                                 .top_k = top_ks[turn % MOE4_COUNT_OF(top_ks)]});
}

static const moe4_case_spec block = {
    .op = MOE4_OP_BLOCK,
    .block = {.shared = MOE4_SHARED_ALIKE_GATED, .format = MOE4_FORMAT_BF16},
    .experts = 40,
    .hidden = 336,
    .intermediate = 144,
    .tokens = 3,
    .top_k = 7};

static uint64_t launches_for(moe4_case_spec spec) {
    moe4_runner *runner = load_runner(test_gpu(), generate(spec));
    uint64_t before = launches_of("");
    (void)run_case(runner, generate(spec), (moe4_run_options){0});
    return launches_of("") - before;
}

TEST(gpu_block, takes_four_launches_but_one_token_three_and_a_bf16_shared_expert_five) {
    moe4_case_spec spec = block;
    spec.experts = 256;
    CHECK_EQUAL(launches_for(spec), 4);
    spec.tokens = 1;
    CHECK_EQUAL(launches_for(spec), 3);
    spec.tokens = 3;
    spec.block.shared = MOE4_SHARED_GATED;
    spec.gate_up_format = spec.down_format = MOE4_FORMAT_BF16;
    CHECK_EQUAL(launches_for(spec), 5);
}

/* The widths lie round those at which a CTA takes more tiles, on 132 SMs. With the longest rows or
 * the most routes, down and the combine are two kernels again. */
TEST(gpu_block, one_token_at_the_edges_of_its_kernel) {
    static const int64_t widths[] = {16, 2112, 2128, 4240, 8464, 16896, 16912};
    static const int64_t depths[] = {16, 80, 704, 720};
    static const int32_t top_ks[] = {1, 8, 15, 16, 17};
    static const moe4_shared_kind shared[] = {MOE4_SHARED_NONE, MOE4_SHARED_ALIKE_GATED,
                                              MOE4_SHARED_GATED};
    moe4_case_spec spec = block;
    spec.op = MOE4_OP_BLOCK_WITH_ROUTES;
    spec.experts = 18;
    spec.tokens = 1;
    size_t turn = 0;
    for (size_t i = 0; i < MOE4_COUNT_OF(widths); i++)
        for (size_t j = 0; j < MOE4_COUNT_OF(top_ks); j++, turn++) {
            spec.hidden = widths[i];
            spec.intermediate = depths[turn % (i < 3 ? MOE4_COUNT_OF(depths) : 2)];
            spec.top_k = top_ks[j];
            spec.block.shared = shared[turn % MOE4_COUNT_OF(shared)];
            spec.routes = (moe4_route_kind)(turn % MOE4_ROUTE_KIND_COUNT);
            spec.bias = turn / 2 % 2;
            check_auto(spec);
        }
}

TEST(gpu_block, one_token_in_every_kind_of_layer) {
    moe4_case_spec spec = {
        .experts = 9, .hidden = 2192, .intermediate = 208, .tokens = 1, .top_k = 6};
    for (int kind = 0; kind < kinds_on((target){.device = test_gpu()}); kind++)
        check_auto(of_kind(spec, kind));
}

/* A sum is -0 once a negative product underflows, and a skipped route must leave it so. */
TEST(gpu_block, one_token_keeps_a_negative_zero) {
    enum { HIDDEN = 336 };
    const moe4_case *c = generate((moe4_case_spec){
        .experts = 2, .hidden = HIDDEN, .intermediate = 144, .tokens = 1, .top_k = 2});
    batch in = batch_of(c);
    in.ids = (const int32_t[]){0, -1};
    in.weights = (const float[]){0x1p-149f, 1};
    const uint16_t *y[2];
    for (int i = 0; i < 2; i++) {
        target on = {i ? test_gpu() : test_cpu(), MOE4_SCHEDULE_AUTO};
        const moe4_layer *layer = build_layer(on.device, &c->desc);
        moe4_forward_args args = prepare_call(on, layer, in);
        y[i] = forward(layer, &args);
    }
    CHECK_BYTES(y[1], y[0], HIDDEN * sizeof *y[0]);
}

/* K and the tokens end on both sides of a round and of a CTA, in both of the kernels. */
TEST(gpu_f32_router, at_the_edges_of_rounds_and_tiles) {
    static const int64_t widths[] = {16, 144, 1024, 1040, 2064, 8192, 8208};
    static const int64_t token_counts[] = {1, 16, 17, 65};
    moe4_device *devices[] = {test_gpu(), test_portable_gpu()};
    for (size_t i = 0; i < MOE4_COUNT_OF(widths); i++)
        for (size_t j = 0; j < 2 * MOE4_COUNT_OF(token_counts); j++)
            check_spec((target){devices[(i + j / 2) % 2],
                                j % 2 ? MOE4_SCHEDULE_PREFILL : MOE4_SCHEDULE_DECODE},
                       (moe4_case_spec){.op = MOE4_OP_ROUTE,
                                        .block.format = MOE4_FORMAT_F32,
                                        .experts = i % 2 ? 33 : 71,
                                        .hidden = widths[i],
                                        .intermediate = 16,
                                        .tokens = token_counts[j / 2],
                                        .top_k = 4});
}

/* 20 tokens are the last that need no bucketing, and 600 take several CTAs for it. */
static const int64_t block_tokens[] = {1, 9, 20, 21, 130, 600};

TEST(gpu_block, shared_expert_as_a_route_in_every_kind_of_layer) {
    moe4_device *devices[] = {test_gpu(), test_portable_gpu()};
    for (size_t d = 0; d < MOE4_COUNT_OF(devices); d++) {
        target on = {devices[d], MOE4_SCHEDULE_AUTO};
        for (int kind = 0; kind < kinds_on(on); kind++)
            for (size_t i = (size_t)kind % 2; i < MOE4_COUNT_OF(block_tokens); i += 2) {
                moe4_case_spec spec = block;
                spec.tokens = block_tokens[i];
                spec.block.shared = kind % 3 ? MOE4_SHARED_ALIKE : MOE4_SHARED_ALIKE_GATED;
                check_spec(on, of_kind(spec, kind));
            }
    }
}

TEST(gpu_block, shared_expert_as_a_route_beside_every_kind_of_routes) {
    moe4_case_spec spec = block;
    spec.op = MOE4_OP_BLOCK_WITH_ROUTES;
    for (int routes = 0; routes < MOE4_ROUTE_KIND_COUNT; routes++)
        for (size_t i = 0; i < MOE4_COUNT_OF(block_tokens); i++) {
            spec.routes = (moe4_route_kind)routes;
            spec.first_expert = routes % 2 * 24;
            spec.tokens = block_tokens[i];
            check_auto(spec);
        }
    spec.first_expert = 0;
    spec.hidden = spec.intermediate = 16;
    spec.top_k = MOE4_MAX_TOP_K;
    for (spec.experts = MOE4_MAX_EXPERTS - 1; spec.experts <= MOE4_MAX_EXPERTS; spec.experts++)
        for (spec.tokens = 2; spec.tokens <= 3; spec.tokens++)
            check_auto(spec);
}

TEST(gpu_block, shared_expert_in_bf16_with_every_activation) {
    static const int64_t token_counts[] = {1, 9, 100, 400, 1200, 6000};
    moe4_case_spec spec = block;
    spec.block.shared = MOE4_SHARED_GATED;
    spec.gate_up_format = spec.down_format = MOE4_FORMAT_BF16;
    spec.top_k = 1;
    for (int activation = 0; activation < MOE4_ACTIVATION_COUNT; activation++)
        for (size_t i = 0; i < MOE4_COUNT_OF(token_counts); i++) {
            moe4_spec_set_activation(&spec, (moe4_activation)activation);
            spec.gate = activation == MOE4_ACTIVATION_RELU2 ? MOE4_GATE_NONE : MOE4_GATE_LIKE_UP;
            spec.bias = i % 2;
            spec.tokens = token_counts[i];
            check_auto(spec);
        }
}

/* One GEMM has so few columns and so many work tiles that a job is a run of several. A chunk's last
 * run is short, and ends in a lone panel. */
static void check_runs_of_work_tiles(moe4_case_spec spec) {
    static const int64_t token_counts[] = {40, 40, 400};
    int kinds[] = {0, first_e4m3_kind()};
    spec.experts = 256;
    spec.top_k = 8;
    for (size_t i = 0; i < MOE4_COUNT_OF(kinds); i++)
        for (size_t j = 0; j < MOE4_COUNT_OF(token_counts); j++) {
            spec.tokens = token_counts[j];
            spec.bias = j == 0;
            check_auto(of_kind(spec, kinds[i]));
        }
}

TEST(gpu_prefill, down_in_runs_of_work_tiles) {
    check_runs_of_work_tiles((moe4_case_spec){.hidden = 4752, .intermediate = 128});
}

TEST(gpu_prefill, gate_and_up_in_runs_of_work_tiles) {
    check_runs_of_work_tiles((moe4_case_spec){.hidden = 128, .intermediate = 1216});
}
