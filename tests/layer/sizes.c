/* Sizes and routes at the edges of the kernels' tiles. */
#include "golden/random.h"
#include "tests/layer/harness.h"

enum { TILE = 8, LAST_EDGE = 304 };

static bool is_near_an_edge(int64_t count) {
    return (count + 1) % TILE <= 2;
}

/* On the GPU, wide enough for several tiles and a ragged one. The CPU's are far smaller. */
static moe4_case_spec edge_spec(target on, int format) {
    return (moe4_case_spec){.gate_up_format = (moe4_format)format,
                            .down_format = (moe4_format)format,
                            .experts = 3,
                            .hidden = on.device->is_gpu ? 272 : 32,
                            .intermediate = on.device->is_gpu ? 144 : 16,
                            .tokens = LAST_EDGE + 1,
                            .top_k = 1,
                            .seed = 2};
}

TEST_ON_DEVICES(layer_sizes, smallest_layer) {
    for (int64_t tokens = 0; tokens <= 2; tokens++)
        check_spec(
            on, (moe4_case_spec){
                    .experts = 1, .hidden = 16, .intermediate = 16, .tokens = tokens, .top_k = 1});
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
    for (int format = 0; format < MOE4_FORMAT_COUNT; format++)
        for (int64_t width = 16; width <= WIDEST; width += 16) {
            moe4_case_spec spec = edge_spec(on, format);
            spec.hidden = width;
            spec.intermediate = WIDEST + 16 - width;
            spec.experts = 2;
            spec.tokens = on.device->is_gpu ? 37 : 1;
            check_spec(on, spec);
        }
}

/* A shorter batch is the start of the longest, so one prediction serves them all. */
static void check_token_counts(target on, moe4_case_spec spec) {
    const moe4_case *longest = generate(spec);
    moe4_result expected = *predict(on, longest);
    moe4_runner *runner = load_runner(on.device, longest);
    moe4_case start = *longest;
    for (int64_t tokens = 1; tokens <= spec.tokens; tokens++) {
        if (tokens > TILE && !is_near_an_edge(tokens))
            continue;
        start.dims[MOE4_DIM_TOKENS] = expected.dims[MOE4_DIM_TOKENS] = tokens;
        moe4_run_options options = {.schedule = on.schedule, .taps = tokens % 2};
        check_same(test_format("%s, %d tokens", moe4_formats[spec.down_format].name, (int)tokens),
                   &expected, run_case(runner, &start, options), NULL);
    }
}

TEST_ON_DEVICES(layer_sizes, token_counts_at_every_tile_edge) {
    for (int format = 0; format < MOE4_FORMAT_COUNT; format++) {
        moe4_case_spec spec = edge_spec(on, format);
        spec.top_k = 2;
        check_token_counts(on, spec);
    }
}

TEST_ON_DEVICES(layer_sizes, all_tokens_on_one_expert_at_every_tile_edge) {
    for (int format = 0; format < MOE4_FORMAT_COUNT; format++) {
        moe4_case_spec spec = edge_spec(on, format);
        spec.routes = MOE4_ROUTES_ONE_EXPERT;
        check_token_counts(on, spec);
    }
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
    for (int format = 0; format < MOE4_FORMAT_COUNT; format++) {
        moe4_case_spec spec = edge_spec(on, format);
        spec.experts = LAST_EDGE + 2;
        spec.tokens = routes;
        const moe4_case *c = generate(spec);
        memcpy(c->inputs[MOE4_LAYER_IDS], ids, (size_t)routes * sizeof *ids);
        check_case(on, moe4_formats[format].name, c, MOE4_MEMORY_GUARDED);
    }
}
