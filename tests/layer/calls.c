/* The half of harness.h that calls the public API. */
#include "tests/layer/harness.h"

typedef struct {
    moe4_device *device;
    void *memory;
} allocation;

static void destroy_layer(void *layer) {
    moe4_layer_destroy(layer);
}

moe4_layer *build_layer(moe4_device *device, const moe4_layer_desc *desc) {
    moe4_layer *layer = NULL;
    CHECK_OK(moe4_layer_create(device, desc, &layer));
    test_defer(destroy_layer, layer);
    return layer;
}

static void free_allocation(void *object) {
    const allocation *held = object;
    moe4_device_free(held->device, held->memory);
}

void *to_device(moe4_device *device, const void *host, size_t bytes) {
    allocation *held = test_alloc(sizeof *held);
    held->device = device;
    CHECK_OK(moe4_device_alloc(device, bytes, &held->memory));
    test_defer(free_allocation, held);
    if (host)
        CHECK_OK(moe4_device_upload(device, held->memory, host, bytes));
    else
        CHECK_OK(moe4_device_fill(device, held->memory, POISON, bytes));
    return held->memory;
}

void *from_device(moe4_device *device, const void *memory, size_t bytes) {
    void *host = test_alloc(bytes);
    CHECK_OK(moe4_device_synchronize(device, NULL));
    CHECK_OK(moe4_device_download(device, host, memory, bytes));
    return host;
}

batch batch_of(const moe4_case *c) {
    return (batch){c->dims[MOE4_DIM_TOKENS], (int32_t)c->dims[MOE4_DIM_TOP_K],
                   c->inputs[MOE4_LAYER_X], c->inputs[MOE4_LAYER_IDS],
                   c->inputs[MOE4_LAYER_WEIGHTS]};
}

static size_t y_bytes(const moe4_layer *layer, int64_t tokens) {
    return (size_t)(tokens * layer->hidden) * sizeof(uint16_t);
}

moe4_forward_args prepare_call(target on, const moe4_layer *layer, batch in) {
    size_t routes = (size_t)(in.tokens * in.top_k);
    moe4_forward_args args = {
        .size = sizeof args, .tokens = in.tokens, .top_k = in.top_k, .schedule = on.schedule};
    args.x = to_device(on.device, in.x, y_bytes(layer, in.tokens));
    args.ids = to_device(on.device, in.ids, routes * sizeof *in.ids);
    args.weights = to_device(on.device, in.weights, routes * sizeof *in.weights);
    args.y = to_device(on.device, NULL, y_bytes(layer, in.tokens));
    CHECK_OK(moe4_layer_workspace_size(layer, in.tokens, in.top_k, &args.workspace_bytes));
    args.workspace = to_device(on.device, NULL, args.workspace_bytes);
    return args;
}

size_t add_tap(const moe4_layer *layer, moe4_forward_args *args, moe4_stage stage) {
    bool is_hidden =
        stage == MOE4_STAGE_D || stage == MOE4_STAGE_GATE_INPUT || stage == MOE4_STAGE_UP_INPUT;
    int64_t width = is_hidden ? layer->hidden : layer->intermediate;
    size_t token_bytes = (size_t)(args->top_k * width) * sizeof(uint16_t);
    args->taps[stage] = to_device(layer->device, NULL, (size_t)args->tokens * token_bytes);
    return token_bytes;
}

const uint16_t *forward(const moe4_layer *layer, const moe4_forward_args *args) {
    CHECK_OK(moe4_layer_forward(layer, args));
    return from_device(layer->device, args->y, y_bytes(layer, args->tokens));
}
