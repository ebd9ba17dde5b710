/* The largest sizes that moe4 takes, and offsets past 32 bits. */
#include "tests/layer/harness.h"

TEST_ON_DEVICES(layer_limits, most_experts_and_routes_a_token) {
    for (int64_t tokens = 1; tokens <= (on.device->is_gpu ? 4096 : 64); tokens *= 64)
        check_spec(on, (moe4_case_spec){.experts = MOE4_MAX_EXPERTS,
                                        .hidden = 16,
                                        .intermediate = 16,
                                        .tokens = tokens,
                                        .top_k = MOE4_MAX_TOP_K});
}

TEST_ON_DEVICES(layer_limits, widest_layers) {
    for (int kind = 0, kinds = kinds_on(on); kind < kinds; kind++)
        for (int wide_hidden = 0; wide_hidden < 2; wide_hidden++) {
            moe4_case_spec spec = {.experts = on.device->is_gpu ? 2 : 1,
                                   .hidden = wide_hidden ? MOE4_MAX_WIDTH : 16,
                                   .intermediate = wide_hidden ? 16 : MOE4_MAX_WIDTH,
                                   .tokens = on.device->is_gpu ? 9 : 1,
                                   .top_k = on.device->is_gpu ? 2 : 1};
            if (takes_turn(on, kind, 4 * wide_hidden))
                check_spec(on, of_kind(spec, kind));
        }
}

typedef struct {
    moe4_device *device;
    int64_t tokens;
    int64_t period; /* token t is a copy of token t % period */
} long_batch;

static int64_t block_tokens(long_batch in, int64_t start) {
    return in.tokens - start < in.period ? in.tokens - start : in.period;
}

/* The last whole block and what follows it. */
static bool is_at_the_end(long_batch in, int64_t start) {
    return start >= (in.tokens / in.period - 1) * in.period;
}

/* Of a tensor of over 1 GiB, only the two ends are worth the time that a copy takes. */
static bool is_copied(long_batch in, int64_t start, size_t token_bytes) {
    return (size_t)in.tokens * token_bytes <= 1 << 30 || start == 0 || is_at_the_end(in, start);
}

static void upload_blocks(long_batch in, const void *to, const void *block, size_t token_bytes) {
    for (int64_t start = 0; start < in.tokens; start += in.period)
        if (is_copied(in, start, token_bytes))
            CHECK_OK(moe4_device_upload(in.device, (char *)to + (size_t)start * token_bytes, block,
                                        (size_t)block_tokens(in, start) * token_bytes));
}

static void check_blocks(long_batch in, const char *what, const char *memory, const void *block,
                         size_t token_bytes, bool only_the_end) {
    void *got = test_alloc((size_t)in.period * token_bytes);
    for (int64_t start = 0; start < in.tokens; start += in.period) {
        if (only_the_end ? !is_at_the_end(in, start) : !is_copied(in, start, token_bytes))
            continue;
        size_t bytes = (size_t)block_tokens(in, start) * token_bytes;
        CHECK_OK(moe4_device_download(in.device, got, memory + (size_t)start * token_bytes, bytes));
        CHECK_THAT(memcmp(got, block, bytes) == 0, "%s differs in the tokens from %lld on", what,
                   (long long)start);
    }
}

/* The host holds one block of tokens, and the device copies of it. Its length is odd, so an offset
 * that wraps round does not land on a copy. Of h and d, only the end is checked. */
static void check_long_batch(target on, moe4_case_spec spec) {
    long_batch in = {on.device, spec.tokens, spec.tokens / (on.device->is_gpu ? 512 : 1024) | 1};
    spec.tokens = in.period;
    const moe4_case *block = generate(spec);
    void *const *expected = predict(on, block)->outputs;

    const moe4_layer *layer = build_layer(on.device, &block->desc);
    size_t row_bytes = (size_t)spec.hidden * sizeof(uint16_t), routes = (size_t)spec.top_k;
    moe4_forward_args args =
        prepare_call(on, layer, (batch){.tokens = in.tokens, .top_k = spec.top_k});
    upload_blocks(in, args.x, block->inputs[MOE4_LAYER_X], row_bytes);
    upload_blocks(in, args.ids, block->inputs[MOE4_LAYER_IDS], routes * sizeof *args.ids);
    upload_blocks(in, args.weights, block->inputs[MOE4_LAYER_WEIGHTS], routes * sizeof(float));
    CHECK_OK(moe4_layer_forward(layer, &args));
    CHECK_OK(moe4_device_synchronize(on.device, NULL));
    check_blocks(in, "y", args.y, expected[MOE4_LAYER_Y], row_bytes, false);

    size_t h_bytes = add_tap(layer, &args, MOE4_STAGE_H);
    size_t d_bytes = add_tap(layer, &args, MOE4_STAGE_D);
    CHECK_OK(moe4_layer_experts(layer, &args));
    CHECK_OK(moe4_device_synchronize(on.device, NULL));
    check_blocks(in, "h", args.taps[MOE4_STAGE_H], expected[MOE4_LAYER_H], h_bytes, true);
    check_blocks(in, "d", args.taps[MOE4_STAGE_D], expected[MOE4_LAYER_D], d_bytes, true);
}

static moe4_case_spec sized(int64_t tokens, int32_t top_k, int64_t hidden, int64_t intermediate) {
    return (moe4_case_spec){.experts = 16,
                            .hidden = hidden,
                            .intermediate = intermediate,
                            .tokens = tokens,
                            .top_k = top_k};
}

TEST_ON_DEVICES(layer_limits, most_tokens) {
    check_long_batch(on, sized(MOE4_MAX_TOKENS, 1, 16, 16));
}

/* More tiles of one expert than a grid's second dimension holds. */
TEST_ON_GPU(layer_limits, most_tokens_and_routes_on_one_expert) {
    moe4_case_spec spec = sized(MOE4_MAX_TOKENS, MOE4_MAX_TOP_K, 16, 16);
    spec.routes = MOE4_ROUTES_ONE_EXPERT;
    check_long_batch(on, spec);
}

TEST_ON_GPU(field_faults, d_has_more_than_2_to_the_31_values) {
    check_long_batch(on, sized(52430, 10, 4096, 16));
}

TEST_ON_GPU(layer_limits, h_has_more_than_2_to_the_31_values) {
    check_long_batch(on, sized(52430, 10, 16, 4096));
}

/* Each route has its own quantized x, and the codes of x, and then those of h, pass 2^31 bytes. */
TEST(gpu_layer_limits, e4m3_inputs_have_more_than_2_to_the_31_codes) {
    target on = {test_gpu(), MOE4_SCHEDULE_AUTO};
    moe4_case_spec wide_x = of_kind(sized(52430, 10, 4096, 16), first_e4m3_kind());
    wide_x.weights_scale_input = true;
    require_kind(on.device, first_e4m3_kind());
    check_long_batch(on, wide_x);
    check_long_batch(on, of_kind(sized(52430, 10, 16, 4096), first_e4m3_kind()));
}

TEST_ON_GPU(layer_limits, x_has_more_than_2_to_the_31_values) {
    check_long_batch(on, sized(524300, 1, 4096, 16));
}
