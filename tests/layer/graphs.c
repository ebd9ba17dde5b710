/* A CUDA graph holds addresses and sizes, and nothing of the data that it was captured on. The CPU
 * has no graphs, so it makes the call again. */
#include "tests/layer/harness.h"

typedef struct {
    moe4_device *device;
    moe4_call call;
    moe4_graph *graph;
} recording;

static moe4_status enqueue(void *context, void *stream) {
    const recording *recorded = context;
    moe4_call call = recorded->call;
    call.stream = stream;
    return moe4_dispatch(recorded->device, &call);
}

static void destroy_graph(void *recorded) {
    moe4_graph_destroy(((recording *)recorded)->graph);
}

static bool is_output(const moe4_case *c, int operand) {
    return c->operands[operand].role == MOE4_ROLE_OUTPUT;
}

static recording *record(target on, const moe4_case *c) {
    recording *recorded = test_alloc(sizeof *recorded);
    moe4_call *call = &recorded->call;
    recorded->device = on.device;
    *call = moe4_case_call(c, load_runner(on.device, c)->layer);
    call->schedule = moe4_operators[c->op]->has_schedules ? on.schedule : MOE4_SCHEDULE_AUTO;
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        if (c->inputs[i] || is_output(c, i))
            call->tensors[i] = to_device(on.device, c->inputs[i], c->operands[i].bytes);
    CHECK_OK(moe4_call_workspace_size(on.device, call, &call->workspace_bytes));
    call->workspace = to_device(on.device, NULL, call->workspace_bytes);
    test_defer(destroy_graph, recorded);
    if (on.device->is_gpu)
        CHECK_OK(moe4_graph_capture(on.device, enqueue, recorded, &recorded->graph));
    return recorded;
}

static void check_replay(target on, recording *recorded, const moe4_case *c, const char *name) {
    void *const *tensors = recorded->call.tensors;
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        size_t bytes = c->operands[i].bytes;
        if (c->inputs[i])
            CHECK_OK(moe4_device_upload(on.device, tensors[i], c->inputs[i], bytes));
        else if (is_output(c, i))
            CHECK_OK(moe4_device_fill(on.device, tensors[i], POISON, bytes));
    }
    CHECK_OK(recorded->graph ? moe4_graph_replay(recorded->graph, NULL) : enqueue(recorded, NULL));
    void *const *expected = predict(on, c)->outputs;
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        size_t bytes = c->operands[i].bytes;
        if (is_output(c, i))
            CHECK_THAT(memcmp(from_device(on.device, tensors[i], bytes), expected[i], bytes) == 0,
                       "%s: %s differs", name, moe4_operators[c->op]->operands[i].name);
    }
}

/* The second replay finds what the first left in the workspace, and the third finds 0xff. */
static void check_replays(target on, moe4_case_spec spec) {
    recording *recorded = record(on, generate(spec));
    for (int replay = 0; replay < (on.device->is_gpu ? 3 : 1); replay++) {
        char name[MOE4_SPEC_NAME_SIZE];
        spec.first_token += spec.tokens;
        moe4_spec_name(&spec, name);
        if (replay == 2)
            CHECK_OK(moe4_device_fill(on.device, recorded->call.workspace, POISON,
                                      recorded->call.workspace_bytes));
        check_replay(on, recorded, generate(spec), name);
    }
}

/* On a GPU, with and without the kernel that buckets the routes. */
static void check_batches(target on, moe4_case_spec spec) {
    for (spec.tokens = 2; spec.tokens <= (on.device->is_gpu ? 150 : 2); spec.tokens *= 75)
        check_replays(on, spec);
}

static const moe4_case_spec small = {.experts = 4,
                                     .hidden = 48,
                                     .intermediate = 32,
                                     .tokens = 2,
                                     .top_k = 2,
                                     .routes = MOE4_ROUTES_SKIPPED,
                                     .seed = 5};

TEST_ON_DEVICES(graphs, replay_every_format_and_variant) {
    for (int kind = 0, kinds = kinds_on(on); kind < kinds; kind++)
        check_batches(on, of_kind(small, kind));
}

/* Each kind of layer once, while the routers and the other parts take turns. */
TEST_ON_DEVICES(graphs, replay_a_whole_block) {
    moe4_case_spec spec = small;
    spec.op = MOE4_OP_BLOCK;
    for (int kind = 0, kinds = kinds_on(on); kind < kinds; kind++) {
        spec.block = (moe4_block_spec){.router = (moe4_router_kind)(kind % MOE4_ROUTER_KIND_COUNT),
                                       .shared = (moe4_shared_kind)(kind % MOE4_SHARED_KIND_COUNT),
                                       .format = MOE4_FORMAT_BF16,
                                       .latent = kind % 4 == 1,
                                       .norms = kind % 8 == 1 ? MOE4_EVERY_NORM : 0};
        check_batches(on, of_kind(spec, kind));
    }
}

TEST_ON_DEVICES(graphs, replay_every_operator) {
    for (moe4_op op = 0; op < MOE4_OP_COUNT; op++) {
        moe4_case_spec spec = small;
        spec.op = op;
        moe4_spec_fit(&spec);
        if (moe4_spec_needs_fp8(&spec) && moe4_device_lacks_fp8(on.device))
            continue;
        if (moe4_operators[op]->has_schedules || on.schedule == MOE4_SCHEDULE_AUTO)
            check_replays(on, spec);
    }
}

static moe4_case_spec whole_block(moe4_format format, uint64_t seed) {
    return (moe4_case_spec){
        .op = MOE4_OP_BLOCK,
        .block = {MOE4_ROUTER_RMS_SOFTMAX, MOE4_SHARED_GATED, format, .latent = true},
        .bias = true,
        .experts = 6,
        .hidden = 80,
        .intermediate = 48,
        .tokens = 5,
        .top_k = 2,
        .seed = seed};
}

TEST_ON_DEVICES(replace, a_graph_then_gives_the_bits_of_the_new_weights) {
    static const moe4_format routers[] = {MOE4_FORMAT_BF16, MOE4_FORMAT_F32};
    for (size_t i = 0; i < MOE4_COUNT_OF(routers); i++) {
        const moe4_case *first = generate(whole_block(routers[i], 1));
        const moe4_case *second = generate(whole_block(routers[i], 2));
        recording *recorded = record(on, first);
        check_replay(on, recorded, first, "as built");
        CHECK_OK(moe4_layer_replace((moe4_layer *)recorded->call.layer, &second->desc));
        check_replay(on, recorded, second, "replaced");
    }
}

static void check_refused(recording *recorded, moe4_case_spec spec, const char *part) {
    CHECK_FAILS(moe4_layer_replace((moe4_layer *)recorded->call.layer, &generate(spec)->desc),
                MOE4_ERROR_ARGUMENT, part);
}

TEST_ON_DEVICES(replace, a_refusal_leaves_the_layer_as_it_was) {
    const moe4_case_spec alike = whole_block(MOE4_FORMAT_BF16, 2);
    const moe4_case *first = generate(whole_block(MOE4_FORMAT_BF16, 1));
    recording *recorded = record(on, first);
    moe4_case_spec other;
    other = alike, other.intermediate += 16;
    check_refused(recorded, other, "gate: rows is not as in the layer");
    other = alike, other.down_format = MOE4_FORMAT_BF16;
    check_refused(recorded, other, "down: format is not");
    other = alike, other.bias = false;
    check_refused(recorded, other, "biases is not");
    other = alike, other.activation = MOE4_ACTIVATION_RELU2;
    check_refused(recorded, other, "activation is not");
    other = alike, other.block.shared = MOE4_SHARED_PLAIN;
    check_refused(recorded, other, "shared_gate is not");
    other = alike, other.block.format = MOE4_FORMAT_F32;
    check_refused(recorded, other, "router: variant is not");
    other = alike, other.top_k = 3;
    check_refused(recorded, other, "router: top_k is not");
    other = alike, other.block.router = MOE4_ROUTER_SOFTMAX_NORMALIZED;
    check_refused(recorded, other, "router: ");

    const moe4_case *damaged = generate(alike);
    ((uint8_t *)damaged->desc.shared->down->scales[0])[0] = 0x7f;
    CHECK_FAILS(moe4_layer_replace((moe4_layer *)recorded->call.layer, &damaged->desc),
                MOE4_ERROR_ARGUMENT, "not finite");
    check_replay(on, recorded, first, "after the refusals");
}

/* The new layer has other scales of weights and of inputs, and the larger batch takes prefill. */
TEST_ON_FP8_DEVICES(replace, gives_the_new_bits_with_e4m3_inputs) {
    for (int kind = first_e4m3_kind(); kind < kind_count(); kind++) {
        moe4_case_spec spec = whole_block(MOE4_FORMAT_BF16, 1);
        spec.tokens = on.device->is_gpu && kind % 2 ? 70 : 5;
        spec = of_kind(spec, kind);
        const moe4_case *first = generate(spec);
        spec.seed++;
        const moe4_case *second = generate(spec);
        recording *recorded = record(on, first);
        check_replay(on, recorded, first, kind_name(kind));
        CHECK_OK(moe4_layer_replace((moe4_layer *)recorded->call.layer, &second->desc));
        spec.down_scaling = (moe4_input_scaling)((spec.down_scaling + 1) % MOE4_SCALING_COUNT);
        check_refused(recorded, spec, "down: input_scaling is not");
        check_replay(on, recorded, second, kind_name(kind));
    }
}
