/* Sizes and routes at the edges of the kernels' tiles. */
#include "golden/cases/random.h"
#include "tests/layer/harness.h"

enum { TILE = 8, LAST_EDGE = 304 };

static bool is_near_an_edge(int64_t count) {
    return (count + 1) % TILE <= 2;
}

/* On the GPU, wide enough for several tiles and a ragged one. The CPU's are far smaller. */
static moe4_case_spec edge_spec(target on) {
    return (moe4_case_spec){.experts = 3,
                            .hidden = on.device->is_gpu ? 272 : 32,
                            .intermediate = on.device->is_gpu ? 144 : 16,
                            .tokens = LAST_EDGE + 1,
                            .top_k = 1,
                            .seed = 2};
}

/* The CPU groups tokens in the same way whatever the kind. */
static int kinds_with_edges(target on) {
    return on.device->is_gpu ? kinds_on(on) : 2;
}

TEST_ON_DEVICES(layer_sizes, smallest_layer) {
    moe4_case_spec spec = {.experts = 1, .hidden = 16, .intermediate = 16, .top_k = 1};
    for (int kind = 0, kinds = kinds_on(on); kind < kinds; kind++)
        for (spec.tokens = 0; spec.tokens <= 2; spec.tokens++)
            check_spec(on, of_kind(spec, kind));
}

TEST_ON_DEVICES(layer_sizes, every_kind_of_routes_at_an_intermediate_size_of_176) {
    for (int routes = 0; routes < MOE4_ROUTE_KIND_COUNT; routes++)
        check_spec(on, (moe4_case_spec){.experts = 9,
                                        .first_expert = routes % 2 * 5,
                                        .hidden = 48,
                                        .intermediate = 176,
                                        .tokens = on.device->is_gpu ? 700 : 20,
                                        .top_k = 4,
                                        .routes = (moe4_route_kind)routes});
}

TEST_ON_DEVICES(layer_sizes, every_width_to_528) {
    enum { WIDEST = 528 };
    for (int kind = 0, kinds = kinds_on(on); kind < kinds; kind++)
        for (int64_t width = 16; width <= WIDEST; width += 16) {
            moe4_case_spec spec = edge_spec(on);
            spec.hidden = width;
            spec.intermediate = WIDEST + 16 - width;
            spec.experts = 2;
            spec.tokens = on.device->is_gpu ? 37 : 1;
            if (takes_turn(on, kind, width / 16))
                check_spec(on, of_kind(spec, kind));
        }
}

/* A shorter batch is the start of the longest, so one prediction serves them all. */
static void check_token_counts(target on, moe4_case_spec spec, int kind) {
    const moe4_case *longest = generate(of_kind(spec, kind));
    const moe4_result *expected = predict(on, longest);
    moe4_runner *runner = load_runner(on.device, longest);
    int64_t *all = test_alloc((size_t)spec.tokens * sizeof *all);
    for (int64_t tokens = 1; tokens <= spec.tokens; tokens++) {
        all[tokens - 1] = tokens - 1;
        if ((tokens > TILE && !is_near_an_edge(tokens)) || !takes_turn(on, kind, tokens))
            continue;
        moe4_run_options options = {.schedule = on.schedule, .taps = tokens % 2};
        check_same(test_format("%s, %d tokens", kind_name(kind), (int)tokens),
                   run_case(runner, select_tokens(longest, all, tokens), options), expected, all);
    }
}

TEST_ON_DEVICES(layer_sizes, token_counts_at_every_tile_edge) {
    moe4_case_spec spec = edge_spec(on);
    spec.top_k = 2;
    for (int kind = 0, kinds = kinds_with_edges(on); kind < kinds; kind++)
        check_token_counts(on, spec, kind);
}

TEST_ON_DEVICES(layer_sizes, all_tokens_on_one_expert_at_every_tile_edge) {
    moe4_case_spec spec = edge_spec(on);
    spec.routes = MOE4_ROUTES_ONE_EXPERT;
    for (int kind = 0, kinds = kinds_with_edges(on); kind < kinds; kind++)
        check_token_counts(on, spec, kind);
}

/* Expert e takes e routes if that is near an edge, else none. Returns how many that makes. */
static int64_t shuffled_edge_routes(int32_t *ids) {
    moe4_stream stream = moe4_stream_at(3, 0);
    uint32_t count = 0;
    for (int32_t expert = 0; expert <= LAST_EDGE + 1; expert++)
        for (int32_t route = 0; is_near_an_edge(expert) && route < expert; route++) {
            uint32_t place = moe4_draw_below(&stream, count + 1);
            ids[count++] = ids[place];
            ids[place] = expert;
        }
    return count;
}

TEST_ON_DEVICES(layer_sizes, routes_an_expert_at_every_tile_edge) {
    int32_t *ids = test_alloc(sizeof *ids * LAST_EDGE * LAST_EDGE);
    int64_t routes = shuffled_edge_routes(ids);
    for (int kind = 0, kinds = kinds_with_edges(on); kind < kinds; kind++) {
        if (!takes_turn(on, kind, (int64_t)on.schedule))
            continue;
        moe4_case_spec spec = edge_spec(on);
        spec.experts = LAST_EDGE + 2;
        spec.tokens = routes;
        if (kind != 0)
            spec.hidden = spec.intermediate = 32;
        const moe4_case *c = generate(of_kind(spec, kind));
        memcpy(c->inputs[MOE4_LAYER_IDS], ids, (size_t)routes * sizeof *ids);
        check_case(on, kind_name(kind), c, MOE4_MEMORY_GUARDED);
    }
}

/* Too many routes for one block, and too many experts for one pass of its threads. Only the
 * bucketing kernels run, so racecheck is quick on it. */
TEST(gpu_buckets, many_routes_to_many_experts) {
    check_spec((target){test_gpu(), MOE4_SCHEDULE_AUTO},
               (moe4_case_spec){
                   .op = MOE4_OP_PREPARE_BUCKETS, .experts = 2100, .tokens = 2100, .top_k = 2});
}

/* Only where I is whole units, and without taps, does prefill keep h in tiles. */
TEST(gpu_tiles_of_h, at_every_tile_edge) {
    target on = {test_gpu(), MOE4_SCHEDULE_PREFILL};
    for (int kind = 0, kinds = kinds_on(on); kind < kinds; kind++) {
        moe4_case_spec spec = edge_spec(on);
        spec.intermediate = 64 * (1 + (kind + 2) % 4);
        spec.routes = kind % 2 ? MOE4_ROUTES_SKEWED : MOE4_ROUTES_ONE_EXPERT;
        check_token_counts(on, spec, kind);
        spec.tokens = 3000;
        spec.top_k = 2;
        check_spec(on, of_kind(spec, kind));
    }
}
