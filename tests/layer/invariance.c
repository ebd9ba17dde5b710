/* Different ways to compute the same tokens give the same bits. */
#include "golden/crosscheck.h"
#include "tests/layer/harness.h"

#include <pthread.h>

enum { TOKENS = 45, TOP_K = 3, EXPERTS = 8, HIDDEN = 96 };
static const size_t y_bytes = sizeof(uint16_t) * TOKENS * HIDDEN;
static const size_t d_bytes = sizeof(uint16_t) * TOKENS * TOP_K * HIDDEN;

static const moe4_case_spec common_spec = {.experts = EXPERTS,
                                           .hidden = HIDDEN,
                                           .intermediate = 48,
                                           .tokens = TOKENS,
                                           .top_k = TOP_K,
                                           .bias = true,
                                           .routes = MOE4_ROUTES_SKIPPED,
                                           .seed = 4};

static void check_alone_and_among_8192(target on, moe4_case_spec spec, bool taps) {
    spec.tokens = 8192;
    spec.routes = MOE4_ROUTES_SKEWED;
    const moe4_case *whole = generate(spec);
    moe4_runner *runner = load_runner(on.device, whole);
    moe4_run_options options = {.schedule = on.schedule, .taps = taps};
    const moe4_result *in_batch = run_case(runner, whole, options);
    int64_t tokens[32];
    int64_t count = moe4_sample_tokens(spec.tokens, MOE4_COUNT_OF(tokens), tokens);
    for (int64_t i = 0; i < count; i++)
        check_same(test_format("token %d", (int)tokens[i]),
                   run_case(runner, select_tokens(whole, &tokens[i], 1), options), in_batch,
                   &tokens[i]);
}

TEST_ON_DEVICES(layer_invariance, a_token_alone_and_in_a_batch_of_8192) {
    moe4_case_spec spec = common_spec;
    if (on.device->is_gpu) {
        spec.hidden = 2816;
        spec.intermediate = 704;
    }
    check_alone_and_among_8192(on, spec, true);
}

/* Only without taps does the GPU quantize h as it makes it. */
TEST_ON_FP8_DEVICES(layer_invariance, e4m3_inputs_alone_and_in_a_batch_of_8192) {
    moe4_case_spec spec = common_spec;
    spec.hidden = on.device->is_gpu ? 1040 : 32;
    spec.intermediate = on.device->is_gpu ? 336 : 16;
    spec.top_k = on.device->is_gpu ? TOP_K : 1;
    for (int kind = first_e4m3_kind(); kind < kind_count(); kind++)
        check_alone_and_among_8192(on, of_kind(spec, kind), false);
}

/* In every schedule, with taps and without, and for the last token alone. */
static void crosscheck(moe4_device *device, moe4_case_spec spec, int64_t predicted_tokens) {
    const moe4_case *c = generate(spec);
    moe4_crosscheck check;
    moe4_status status = moe4_crosscheck_run(load_runner(device, c), load_runner(test_cpu(), c), c,
                                             MOE4_EVERY_SCHEDULE, predicted_tokens, &check);
    const char *failure = moe4_crosscheck_failure(&check);
    failure = failure ? test_format("%s", failure) : NULL;
    moe4_crosscheck_free(&check);
    CHECK_OK(status);
    CHECK_THAT(!failure, "%s", failure);
}

TEST_ROWS(layer_invariance, no_batch_changes_a_token, kind_count(), kind_name) {
    crosscheck(test_cpu(), of_kind(common_spec, row), 4);
}

TEST_ROWS(layer_invariance, gpu_no_batch_changes_a_token_of_a_model, kind_count(), kind_name) {
    moe4_case_spec spec = common_spec;
    spec.experts = 3;
    spec.top_k = 2;
    spec.hidden = 2816;
    spec.intermediate = 704;
    spec.tokens = 400;
    require_kind(test_gpu(), row);
    crosscheck(test_gpu(), of_kind(spec, row), 16);
}

/* `taps` has the bit 1 << stage of each that is wanted. */
static void check_taps(target on, const moe4_layer *layer, const moe4_case *c, int taps,
                       void *const *expected) {
    moe4_forward_args args = prepare_call(on, layer, batch_of(c));
    size_t bytes[MOE4_STAGE_COUNT] = {0};
    for (int stage = 0; stage < MOE4_STAGE_COUNT; stage++)
        if (taps >> stage & 1)
            bytes[stage] = (size_t)args.tokens * add_tap(layer, &args, (moe4_stage)stage);
    CHECK_BYTES(forward(layer, &args), expected[MOE4_LAYER_Y], c->operands[MOE4_LAYER_Y].bytes);
    for (int stage = 0; stage < MOE4_STAGE_COUNT; stage++)
        if (taps >> stage & 1)
            CHECK_BYTES(from_device(on.device, args.taps[stage], bytes[stage]),
                        expected[MOE4_LAYER_G + stage], bytes[stage]);
}

TEST_ON_DEVICES(layer_invariance, no_set_of_taps_changes_a_bit) {
    moe4_case_spec spec = common_spec;
    spec.tokens = on.device->is_gpu ? TOKENS : 2;
    for (int kind = 0, kinds = kinds_on(on); kind < kinds; kind++) {
        const moe4_case *c = generate(of_kind(spec, kind));
        void *const *expected = predict(on, c)->outputs;
        const moe4_layer *layer = build_layer(on.device, &c->desc);
        bool quantizes = moe4_variant_quantizes_inputs(layer->variant);
        int sets = 1 << (quantizes ? MOE4_STAGE_COUNT : MOE4_COMMON_STAGE_COUNT);
        for (int taps = 0; taps < sets; taps++)
            if (takes_turn(on, kind, taps))
                check_taps(on, layer, c, taps, expected);
    }
}

static const uint16_t *experts_alone(target on, const moe4_layer_desc *desc, batch in) {
    const moe4_layer *layer = build_layer(on.device, desc);
    moe4_forward_args args = prepare_call(on, layer, in);
    args.weights = NULL;
    args.y = NULL;
    add_tap(layer, &args, MOE4_STAGE_D);
    CHECK_OK(moe4_layer_experts(layer, &args));
    return from_device(on.device, args.taps[MOE4_STAGE_D], d_bytes);
}

static void check_combine_equals_forward(target on, const moe4_case *c, const uint16_t *d) {
    const moe4_layer *layer = build_layer(on.device, &c->desc);
    moe4_forward_args whole = prepare_call(on, layer, batch_of(c));
    moe4_combine_args args = {.size = sizeof args,
                              .tokens = TOKENS,
                              .hidden = HIDDEN,
                              .top_k = TOP_K,
                              .experts = EXPERTS,
                              .ids = whole.ids,
                              .weights = whole.weights};
    args.d = to_device(on.device, d, d_bytes);
    args.y = to_device(on.device, NULL, y_bytes);
    CHECK_OK(moe4_combine(on.device, &args));
    CHECK_BYTES(from_device(on.device, args.y, y_bytes), forward(layer, &whole), y_bytes);
}

TEST_ON_DEVICES(layer_invariance, experts_then_combine_equals_forward) {
    const moe4_case *c = generate(common_spec);
    check_combine_equals_forward(on, c, experts_alone(on, &c->desc, batch_of(c)));
}

static const moe4_bank *slice_bank(const moe4_bank *whole, int32_t first, int32_t count) {
    moe4_bank *part = test_alloc(sizeof *part);
    *part = *whole;
    part->experts = count;
    part->weights += first;
    part->scales += first;
    part->global_scales += first;
    part->biases += first;
    return part;
}

static const uint16_t *range_alone(target on, const moe4_case *c, int32_t first, int32_t count) {
    moe4_layer_desc desc = c->desc;
    desc.first_expert = first;
    desc.gate = slice_bank(desc.gate, first, count);
    desc.up = slice_bank(desc.up, first, count);
    desc.down = slice_bank(desc.down, first, count);
    return experts_alone(on, &desc, batch_of(c));
}

TEST_ON_DEVICES(layer_invariance, two_ranges_of_experts_add_up_to_the_whole) {
    enum { SPLIT = 3 };
    const moe4_case *c = generate(common_spec);
    const uint16_t *low = range_alone(on, c, 0, SPLIT);
    const uint16_t *high = range_alone(on, c, SPLIT, EXPERTS - SPLIT);
    uint16_t *d = test_alloc(d_bytes);
    for (size_t i = 0; i < d_bytes / sizeof *d; i++) {
        CHECK_EQUAL(batch_of(c).ids[i / HIDDEN] < SPLIT ? high[i] : low[i], 0);
        d[i] = low[i] | high[i];
    }
    check_combine_equals_forward(on, c, d);
}

TEST_ON_DEVICES(layer_invariance, one_workspace_serves_smaller_calls_and_other_layers) {
    moe4_case_spec larger = common_spec;
    larger.tokens = 300;
    larger.top_k = 5;
    larger.hidden = 128;
    const moe4_case *big = generate(larger), *small = generate(common_spec);
    const moe4_layer *first = build_layer(on.device, &big->desc);
    const moe4_layer *second = build_layer(on.device, &small->desc);
    moe4_forward_args before = prepare_call(on, first, batch_of(big));
    moe4_forward_args after = prepare_call(on, second, batch_of(small));
    after.workspace = before.workspace;
    after.workspace_bytes = before.workspace_bytes;

    const uint16_t *big_y = forward(first, &before);
    CHECK_OK(moe4_layer_forward(second, &after));
    CHECK_BYTES(forward(first, &before), big_y, sizeof *big_y * 300 * 128);
    CHECK_BYTES(from_device(on.device, after.y, y_bytes), predict(on, small)->outputs[MOE4_LAYER_Y],
                y_bytes);
}

typedef struct caller {
    pthread_t thread;
    const moe4_layer *layer;
    moe4_forward_args args;
    int failures;
} caller;

static void *call_repeatedly(void *context) {
    caller *self = context;
    for (int run = 0; run < 8; run++)
        self->failures += moe4_layer_forward(self->layer, &self->args) != MOE4_OK;
    self->failures += moe4_device_synchronize(self->layer->device, self->args.stream) != MOE4_OK;
    return NULL;
}

TEST_ON_DEVICES(layer_invariance, threads_and_streams_share_a_layer) {
    enum { THREADS = 4, CUDA_STREAM_PER_THREAD = 2 };
    const moe4_case *c = generate(common_spec);
    const moe4_layer *layer = build_layer(on.device, &c->desc);
    caller callers[THREADS];
    for (int i = 0; i < THREADS; i++) {
        callers[i] = (caller){.layer = layer, .args = prepare_call(on, layer, batch_of(c))};
        callers[i].args.stream = (void *)CUDA_STREAM_PER_THREAD;
    }
    int started = 0;
    while (started < THREADS &&
           !pthread_create(&callers[started].thread, NULL, call_repeatedly, &callers[started]))
        started++;
    for (int i = 0; i < started; i++)
        pthread_join(callers[i].thread, NULL);
    const void *expected = predict(on, c)->outputs[MOE4_LAYER_Y];
    for (int i = 0; i < THREADS; i++) {
        CHECK(i < started && callers[i].failures == 0);
        CHECK_BYTES(from_device(on.device, callers[i].args.y, y_bytes), expected, y_bytes);
    }
}
