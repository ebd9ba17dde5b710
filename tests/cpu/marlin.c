/* Marlin's paths, and the search for its order of routes. The goldens hold its bits. */
#include "cpu/marlin/nearest.h"
#include "cpu/peers/peer.h"
#include "golden/cases/random.h"
#include "tests/cpu/peer_support.h"

static const moe4_format formats[] = {MOE4_FORMAT_NVFP4, MOE4_FORMAT_MXFP4, MOE4_FORMAT_AFFINE4};

static const char *format_name(int row) {
    return moe4_formats[formats[row]].name;
}

typedef struct trial {
    moe4_call call;
    size_t values; /* of y */
} trial;

static trial open_trial(moe4_case_spec spec, moe4_cpu_path path) {
    spec.op = MOE4_OP_FORWARD;
    spec.down_format = spec.gate_up_format;
    moe4_case c = *peer_case(peer_named("vllm_marlin"), spec);
    trial t = {moe4_case_call(&c, cpu_layer(cpu_open(MOE4_PROFILE_SM90, path, 0), &c)),
               cpu_elements(&c, MOE4_LAYER_Y)};
    memcpy(t.call.tensors, c.inputs, sizeof c.inputs);
    return t;
}

static uint16_t *new_y(trial *t) {
    return t->call.tensors[MOE4_LAYER_Y] = test_alloc(t->values * sizeof(uint16_t));
}

static uint16_t *forward(trial *t) {
    uint16_t *y = new_y(t);
    CHECK_OK(moe4_dispatch(t->call.layer->device, &t->call));
    return y;
}

static size_t count_differing(const trial *t, const uint16_t *a, const uint16_t *b) {
    size_t count = 0;
    for (size_t i = 0; i < t->values; i++)
        count += a[i] != b[i];
    return count;
}

/* With padding in both sizes, and in MXFP4 with gate and up interleaved. */
TEST_ROWS(marlin, every_path_gives_the_plain_bits, 3, format_name) {
    for (moe4_value_kind values = 0; values < MOE4_VALUE_KIND_COUNT; values++) {
        moe4_case_spec spec = {.gate_up_format = formats[row],
                               .group_size = 32,
                               .scale_dtype = (moe4_dtype)(values % 3),
                               .activation = values % 2 ? MOE4_ACTIVATION_CLAMPED_SWIGLU
                                                        : MOE4_ACTIVATION_SILU,
                               .bias = values % 4 == 1 && formats[row] == MOE4_FORMAT_MXFP4,
                               .experts = 3,
                               .hidden = 192,
                               .intermediate = 96,
                               .tokens = 2,
                               .top_k = 2,
                               .values = values,
                               .seed = values};
        trial plain = open_trial(spec, MOE4_CPU_PLAIN), fast = open_trial(spec, MOE4_CPU_AUTO);
        CHECK_THAT(count_differing(&plain, forward(&plain), forward(&fast)) == 0,
                   "%s values differ", moe4_value_kind_names[values]);
    }
}

/* ---- Launches ---- */

/* A plan reads no weights but NVFP4's scales, and these banks have no rows. */
static moe4_marlin_plan plan_of(moe4_layer layer, moe4_format format, int64_t routes) {
    layer.variant = &peer_named("vllm_marlin")->variant;
    layer.has_gate = true;
    for (int p = 0; p < MOE4_PROJECTION_COUNT; p++)
        layer.banks[p].format = format;
    moe4_marlin_plan plan;
    int32_t *ids = test_alloc((size_t)routes * sizeof *ids);
    CHECK_OK(moe4_marlin_plan_create(&layer, ids, routes, &plan));
    moe4_marlin_plan_free(&plan);
    return plan;
}

static const char *launch_of(const moe4_marlin_product *product) {
    return test_format("%dx%d %d", product->tile.columns, product->tile.rows, product->grid);
}

/* As an H200's profiler saw them. The quick goldens are too small for every grid to show. */
TEST(marlin, has_the_recorded_tiles_and_grids) {
    const moe4_layer qwen = {.experts = 128, .hidden = 2048, .intermediate = 768};
    const moe4_layer ragged = {.experts = 32, .hidden = 2560, .intermediate = 320};
    const moe4_layer pair = {.experts = 8, .hidden = 512, .intermediate = 512};
    const struct {
        const moe4_layer *layer;
        moe4_format format;
        int routes;
        const char *gate_up, *down;
    } launches[] = {{&qwen, MOE4_FORMAT_NVFP4, 8, "128x64 396", "64x128 396"},
                    {&qwen, MOE4_FORMAT_MXFP4, 8, "128x64 528", "128x64 528"},
                    {&qwen, MOE4_FORMAT_AFFINE4, 512, "64x128 396", "64x128 396"},
                    {&qwen, MOE4_FORMAT_MXFP4, 512, "64x128 528", "64x128 528"},
                    {&qwen, MOE4_FORMAT_MXFP4, 1024, "64x128 396", "64x128 396"},
                    {&qwen, MOE4_FORMAT_NVFP4, 2048, "64x128 264", "64x128 264"},
                    {&qwen, MOE4_FORMAT_AFFINE4, 8192, "64x128 264", "64x128 264"},
                    {&ragged, MOE4_FORMAT_MXFP4, 12, "128x64 396", "64x128 528"},
                    {&pair, MOE4_FORMAT_NVFP4, 8, "128x64 396", "128x128 132"}};
    for (size_t i = 0; i < sizeof launches / sizeof *launches; i++) {
        moe4_marlin_plan plan = plan_of(*launches[i].layer, launches[i].format, launches[i].routes);
        CHECK_TEXT(launch_of(&plan.products[0]), launches[i].gate_up);
        CHECK_TEXT(launch_of(&plan.products[1]), launches[i].down);
    }
}

TEST(marlin, only_gpt_oss_pads_mxfp4) {
    moe4_layer layer = {.experts = 32, .hidden = 2880, .intermediate = 640};
    CHECK_EQUAL(plan_of(layer, MOE4_FORMAT_MXFP4, 4).products[0].columns, 2880);
    layer.activation = MOE4_ACTIVATION_CLAMPED_SWIGLU;
    layer.intermediate = 2880;
    moe4_marlin_product down = plan_of(layer, MOE4_FORMAT_MXFP4, 4).products[1];
    CHECK_EQUAL(down.rows, 3072);
    CHECK_EQUAL(down.columns, 2944);
}

/* ---- Orders ---- */

/* Up's first 16 products are `size` times too large, and its last 16 cancel them. What a sum loses
 * beside them depends on its cuts, so the larger they are, the more tokens show their row blocks.
 */
static trial open_skewed(int32_t experts, float size, uint64_t seed) {
    enum { HIDDEN = 640, TOKENS = 40, LAST = HIDDEN - MOE4_RUN_COLUMNS };
    trial t = open_trial((moe4_case_spec){.experts = experts,
                                          .hidden = HIDDEN,
                                          .intermediate = 320,
                                          .tokens = TOKENS,
                                          .top_k = 3,
                                          .routes = MOE4_ROUTES_SKEWED,
                                          .seed = seed},
                         MOE4_CPU_AUTO);
    const moe4_bank *gate = &t.call.layer->banks[MOE4_GATE], *up = &t.call.layer->banks[MOE4_UP];
    for (int64_t i = 0; i < experts * up->rows; i++) {
        int32_t expert = (int32_t)(i / up->rows);
        uint8_t *codes = (uint8_t *)moe4_bank_weight_row(up, expert, i % up->rows);
        uint8_t *scales = (uint8_t *)moe4_bank_scale_row(up, expert, i % up->rows);
        uint8_t *of_gate = (uint8_t *)moe4_bank_scale_row(gate, expert, i % up->rows);
        for (int k = 0; k < MOE4_RUN_COLUMNS / 2; k++)
            codes[LAST / 2 + k] = codes[k] ^ 0x88;
        scales[LAST / MOE4_RUN_COLUMNS] = scales[0];
        of_gate[LAST / MOE4_RUN_COLUMNS] = of_gate[0] = 0;
    }
    uint16_t(*x)[HIDDEN] = t.call.tensors[MOE4_LAYER_X];
    for (int i = 0; i < TOKENS * MOE4_RUN_COLUMNS; i++)
        x[i % TOKENS][i / TOKENS] = x[i % TOKENS][LAST + i / TOKENS] = moe4_f32_to_bf16(size);
    return t;
}

typedef void reorder_fn(const int32_t *ids, moe4_stream *stream, moe4_marlin_batch *batch);

static void shuffle(const int32_t *ids, moe4_stream *stream, moe4_marlin_batch *batch) {
    for (int i = 0; i < 4000; i++) {
        uint32_t a = moe4_draw_below(stream, (uint32_t)batch->routes);
        uint32_t b = moe4_draw_below(stream, (uint32_t)batch->routes);
        int32_t block = batch->blocks[a];
        if (ids[a] == ids[b]) {
            batch->blocks[a] = batch->blocks[b];
            batch->blocks[b] = block;
        }
    }
}

/* Each token's result is possible, but the blocks cannot hold them all. */
static void overfill(const int32_t *ids, moe4_stream *stream, moe4_marlin_batch *batch) {
    (void)stream;
    for (int64_t route = 0; route < batch->routes; route++)
        batch->blocks[route] = batch->starts[ids[route] + 1] - 1;
}

static uint16_t *forward_in_order(trial *t, reorder_fn *reorder, uint64_t seed) {
    moe4_stream stream = moe4_stream_at(seed, 0);
    moe4_peer_call peer;
    uint16_t *y = new_y(t);
    moe4_status status = moe4_peer_call_of(&t->call, &peer);
    if (status == MOE4_OK) {
        reorder(t->call.tensors[MOE4_LAYER_IDS], &stream, &peer.marlin.batch);
        status = moe4_run_peer(&t->call, &peer);
    }
    moe4_peer_call_close(&peer);
    CHECK_OK(status);
    return y;
}

static size_t distance_to_nearest(trial *t, const uint16_t *candidate) {
    const uint16_t *nearest = new_y(t);
    CHECK_OK(moe4_marlin_nearest(&t->call, candidate));
    return count_differing(t, nearest, candidate);
}

TEST(marlin, any_order_of_the_atomics_is_found) {
    for (uint64_t seed = 1; seed <= 2; seed++) {
        trial t = open_skewed(65, seed == 1 ? 0x1p6f : 0x1p14f, seed);
        uint16_t *y = forward_in_order(&t, shuffle, seed);
        CHECK(count_differing(&t, y, forward(&t)) > 0);
        CHECK_EQUAL(distance_to_nearest(&t, y), 0);
        y[seed * 1000] ^= 0x100;
        CHECK_EQUAL(distance_to_nearest(&t, y), 1);
    }
}

/* Two routes that are alike may change places, but not both take the same one. */
TEST(marlin, a_tokens_routes_are_seated_together) {
    trial t = open_skewed(65, 0x1p14f, 2);
    int32_t *ids = t.call.tensors[MOE4_LAYER_IDS];
    float *weights = t.call.tensors[MOE4_LAYER_WEIGHTS];
    for (int64_t token = 0; token < t.call.dims[MOE4_DIM_TOKENS]; token++) {
        int64_t first = token * t.call.dims[MOE4_DIM_TOP_K];
        ids[first] = ids[first + 1] = (int32_t)(token % 3);
        weights[first] = weights[first + 1];
    }
    CHECK_EQUAL(distance_to_nearest(&t, forward_in_order(&t, shuffle, 1)), 0);
}

TEST(marlin, no_order_overfills_a_row_block) {
    trial t = open_skewed(65, 0x1p14f, 2);
    CHECK(distance_to_nearest(&t, forward_in_order(&t, overfill, 0)) > 0);
}

TEST(marlin, a_small_call_of_few_experts_has_one_order) {
    trial t = open_skewed(64, 0x1p14f, 2);
    CHECK_EQUAL(distance_to_nearest(&t, forward(&t)), 0);
    CHECK(distance_to_nearest(&t, forward_in_order(&t, shuffle, 0)) > 0);
}

TEST(marlin, refuses_what_it_does_not_predict) {
    const moe4_status no = MOE4_ERROR_UNSUPPORTED;
    const moe4_peer *marlin = peer_named("vllm_marlin");
    moe4_case_spec spec = {.op = MOE4_OP_FORWARD,
                           .experts = 2,
                           .hidden = 96,
                           .intermediate = 64,
                           .tokens = 1,
                           .top_k = 1};
    moe4_layer *layer = NULL;
    CHECK_FAILS(moe4_layer_create(test_cpu(), &peer_case(marlin, spec)->desc, &layer), no,
                "gate: columns is 96");
    spec.hidden = 128;
    moe4_layer_desc desc = cpu_case(spec)->desc;
    desc.variant = marlin->name;
    CHECK_FAILS(moe4_layer_create(test_cpu(), &desc, &layer), no,
                "gate: expert 0: the global scale is not that of up");
    spec.down_format = MOE4_FORMAT_AFFINE4;
    CHECK_FAILS(moe4_layer_create(test_cpu(), &peer_case(marlin, spec)->desc, &layer), no,
                "down: variant vllm_marlin@0.26 needs the format");
    spec.gate_up_format = MOE4_FORMAT_AFFINE4;
    spec.hidden = 64;
    CHECK_FAILS(moe4_layer_create(test_cpu(), &peer_case(marlin, spec)->desc, &layer), no,
                "gate: a row has one scale");
    spec.hidden = 128;
    CHECK_FAILS(moe4_layer_create(test_cpu(), &peer_case(marlin, spec)->desc, &layer), no,
                "gate: group_size is 64");
    spec.group_size = 32;
    desc = peer_case(marlin, spec)->desc;
    moe4_bank down = *cpu_case(spec)->desc.down;
    desc.down = &down;
    CHECK_FAILS(moe4_layer_create(test_cpu(), &desc, &layer), no,
                "down: expert 0: the global scale is not 1");
    down.global_scales = NULL;
    CHECK_FAILS(moe4_layer_create(test_cpu(), &desc, &layer), no, "down: a zero point is not 8");
    spec.bias = true;
    CHECK_FAILS(moe4_layer_create(test_cpu(), &peer_case(marlin, spec)->desc, &layer), no,
                "takes biases only in mxfp4");
}
