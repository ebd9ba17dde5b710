/* A call of a block as a list of the device's own operators. They run in turn on one stream, so
 * all share one workspace, which follows the block's intermediate tensors. */
#include "common/base/error.h"
#include "common/core/block.h"

enum { ALIGNMENT = 128, MOST_STEPS = 14 };

/* After the operands: latent_out's result, on its way to the shared expert's term. */
enum { PROJECTED_Y = MOE4_BLOCK_Y + 1, BUFFERS };

enum { ROUTES_D = MOE4_BLOCK_G + MOE4_STAGE_D };

typedef struct plan {
    const moe4_call *call;
    bool shared_is_route; /* the routed experts' own call runs it */
    void *buffers[BUFFERS];
    moe4_call steps[MOST_STEPS];
    int step_count;
} plan;

static const moe4_layer *part(const plan *p, moe4_block_part which) {
    return moe4_part_of(p->call->layer, which);
}

static bool adds_after_latent(const moe4_call *call) {
    return call->op != MOE4_OP_ROUTE && moe4_part_of(call->layer, MOE4_PART_LATENT_OUT) &&
           moe4_part_of(call->layer, MOE4_PART_SHARED);
}

/* `layer` is NULL for an operator that takes none. */
static moe4_call *add_step(plan *p, moe4_op op, const moe4_layer *layer) {
    moe4_call *step = &p->steps[p->step_count++];
    *step = (moe4_call){
        .op = op,
        .layer = layer,
        .dims = {[MOE4_DIM_TOKENS] = p->call->dims[MOE4_DIM_TOKENS],
                 [MOE4_DIM_TOP_K] = 1,
                 [MOE4_DIM_EXPERTS] = layer ? layer->experts : 1,
                 [MOE4_DIM_HIDDEN] = layer ? layer->hidden : moe4_block_hidden(p->call->layer),
                 [MOE4_DIM_INTERMEDIATE] = layer ? layer->intermediate : 0},
        .schedule = p->call->schedule,
        .stream = p->call->stream};
    return step;
}

static void add_gemm(plan *p, moe4_op op, moe4_block_part which, int from, int to) {
    moe4_call *step = add_step(p, op, part(p, which));
    step->tensors[MOE4_LAYER_X] = p->buffers[from];
    step->tensors[op == MOE4_OP_MLP ? MOE4_LAYER_D : MOE4_LAYER_Y] = p->buffers[to];
}

static const moe4_norm *norm_of(const plan *p, moe4_block_norm which) {
    return moe4_norm_of(p->call->layer, which);
}

static moe4_call *add_norm(plan *p, const moe4_norm *norm, int from, int to) {
    moe4_call *step = add_step(p, MOE4_OP_ROUTER_NORM, NULL);
    step->settings[MOE4_SETTING_EPSILON] = (double)norm->epsilon;
    step->settings[MOE4_SETTING_SCALES_FIRST] = norm->scales_first;
    step->tensors[MOE4_ROUTER_NORM_X] = p->buffers[from];
    step->tensors[MOE4_ROUTER_NORM_WEIGHTS] = (void *)norm->scales;
    step->tensors[MOE4_ROUTER_NORM_Y] = p->buffers[to];
    return step;
}

/* Of a stage with the experts' width, and `rows` rows for each token. */
static void add_narrow_norm(plan *p, moe4_block_norm which, int64_t rows, int from, int to) {
    moe4_call *step = add_norm(p, norm_of(p, which), from, to);
    step->dims[MOE4_DIM_TOKENS] *= rows;
    step->dims[MOE4_DIM_HIDDEN] = p->call->layer->hidden;
}

static void add_router(plan *p) {
    const moe4_block *block = p->call->layer->block;
    int input = p->buffers[MOE4_BLOCK_ROUTER_X] ? MOE4_BLOCK_ROUTER_X : MOE4_BLOCK_X;
    if (block->vectors[MOE4_VECTOR_NORM_WEIGHTS]) {
        moe4_norm norm = {.scales = block->vectors[MOE4_VECTOR_NORM_WEIGHTS],
                          .epsilon = block->norm_epsilon};
        add_norm(p, &norm, input, MOE4_BLOCK_ROUTER_INPUT);
        input = MOE4_BLOCK_ROUTER_INPUT;
    }
    add_gemm(p, MOE4_OP_LINEAR_F32, MOE4_PART_ROUTER, input, MOE4_BLOCK_LOGITS);

    moe4_call *top_k = &p->steps[p->step_count++];
    *top_k = block->routing;
    top_k->dims[MOE4_DIM_TOKENS] = p->call->dims[MOE4_DIM_TOKENS];
    top_k->tensors[MOE4_TOP_K_LOGITS] = p->buffers[MOE4_BLOCK_LOGITS];
    top_k->tensors[MOE4_TOP_K_SELECTION_BIAS] = block->vectors[MOE4_VECTOR_SELECTION_BIAS];
    top_k->tensors[MOE4_TOP_K_EXPERT_SCALES] = block->vectors[MOE4_VECTOR_EXPERT_SCALES];
    top_k->tensors[MOE4_TOP_K_IDS] = p->buffers[MOE4_BLOCK_IDS];
    top_k->tensors[MOE4_TOP_K_WEIGHTS] = p->buffers[MOE4_BLOCK_WEIGHTS];
    top_k->table = (moe4_token_table){.experts = block->vectors[MOE4_VECTOR_TOKEN_EXPERTS],
                                      .token_ids = p->buffers[MOE4_BLOCK_TOKEN_IDS],
                                      .vocabulary = (uint32_t)block->vocabulary};
    top_k->stream = p->call->stream;
}

/* The routes' norms and their combine, after experts that ran without one. */
static void add_normed_combine(plan *p, int to) {
    const moe4_layer *layer = p->call->layer;
    int64_t top_k = p->call->dims[MOE4_DIM_TOP_K];
    add_narrow_norm(p, MOE4_NORM_EXPERT, top_k, ROUTES_D, MOE4_BLOCK_NORMED_D);
    moe4_call *sum = add_step(p, MOE4_OP_COMBINE, NULL);
    sum->dims[MOE4_DIM_TOP_K] = top_k;
    sum->dims[MOE4_DIM_EXPERTS] = layer->experts;
    sum->dims[MOE4_DIM_HIDDEN] = layer->hidden;
    sum->first_expert = layer->first_expert;
    sum->tensors[MOE4_COMBINE_D] = p->buffers[MOE4_BLOCK_NORMED_D];
    sum->tensors[MOE4_COMBINE_IDS] = p->buffers[MOE4_BLOCK_IDS];
    if (!layer->weights_scale_input)
        sum->tensors[MOE4_COMBINE_WEIGHTS] = p->buffers[MOE4_BLOCK_WEIGHTS];
    sum->tensors[MOE4_COMBINE_Y] = p->buffers[to];
}

static void add_routed_experts(plan *p, int from, int to) {
    bool is_normed = norm_of(p, MOE4_NORM_EXPERT);
    moe4_call *step = add_step(p, is_normed ? MOE4_OP_EXPERTS : MOE4_OP_FORWARD, p->call->layer);
    step->dims[MOE4_DIM_TOP_K] = p->call->dims[MOE4_DIM_TOP_K];
    step->tensors[MOE4_LAYER_X] = p->buffers[from];
    step->tensors[MOE4_LAYER_IDS] = p->buffers[MOE4_BLOCK_IDS];
    step->tensors[MOE4_LAYER_WEIGHTS] = p->buffers[MOE4_BLOCK_WEIGHTS];
    for (int stage = 0; stage < MOE4_STAGE_COUNT; stage++)
        step->tensors[MOE4_LAYER_G + stage] = p->buffers[MOE4_BLOCK_G + stage];
    if (is_normed)
        add_normed_combine(p, to);
    else
        step->tensors[MOE4_LAYER_Y] = p->buffers[to];
}

static void add_latent_experts(plan *p, int to) {
    int x = norm_of(p, MOE4_NORM_LATENT_IN) ? MOE4_BLOCK_UNNORMED_X : MOE4_BLOCK_LATENT_X;
    int y = norm_of(p, MOE4_NORM_LATENT_OUT) ? MOE4_BLOCK_NORMED_Y : MOE4_BLOCK_LATENT_Y;
    int projected = adds_after_latent(p->call) ? PROJECTED_Y : to;
    add_gemm(p, MOE4_OP_LINEAR, MOE4_PART_LATENT_IN, MOE4_BLOCK_X, x);
    if (x != MOE4_BLOCK_LATENT_X)
        add_narrow_norm(p, MOE4_NORM_LATENT_IN, 1, x, MOE4_BLOCK_LATENT_X);
    add_routed_experts(p, MOE4_BLOCK_LATENT_X, MOE4_BLOCK_LATENT_Y);
    if (y != MOE4_BLOCK_LATENT_Y)
        add_narrow_norm(p, MOE4_NORM_LATENT_OUT, 1, MOE4_BLOCK_LATENT_Y, y);
    add_gemm(p, MOE4_OP_LINEAR, MOE4_PART_LATENT_OUT, y, projected);
    if (projected == to)
        return;
    moe4_call *sum = add_step(p, MOE4_OP_COMBINE, NULL); /* one route of weight 1 */
    sum->tensors[MOE4_COMBINE_D] = p->buffers[projected];
    sum->tensors[MOE4_COMBINE_Y] = p->buffers[to];
}

/* A call cannot read its routes back, so the combine itself looks for a fused slot. */
static moe4_shared_term shared_term(const plan *p) {
    moe4_shared_term term = {.d = p->buffers[MOE4_BLOCK_SHARED_D],
                             .logits = p->buffers[MOE4_BLOCK_SHARED_LOGIT],
                             .weights = p->call->shared.weights,
                             .stride = 1};
    int32_t slot = moe4_router_dim(p->call->layer, MOE4_DIM_TOP_K);
    if (!term.weights && p->buffers[MOE4_BLOCK_WEIGHTS] && slot &&
        slot < p->call->dims[MOE4_DIM_TOP_K]) {
        term.weights = (const float *)p->buffers[MOE4_BLOCK_WEIGHTS] + slot;
        term.ids = (const int32_t *)p->buffers[MOE4_BLOCK_IDS] + slot;
        term.id = moe4_router_dim(p->call->layer, MOE4_DIM_EXPERTS);
        term.stride = (int32_t)p->call->dims[MOE4_DIM_TOP_K];
    }
    return term;
}

/* It must read the routed experts' x and join their own combine. */
static bool shared_can_be_route(const moe4_call *call) {
    const moe4_layer *layer = call->layer, *shared = moe4_part_of(layer, MOE4_PART_SHARED);
    const moe4_device_table *table = layer->device->table;
    return shared && !moe4_part_of(layer, MOE4_PART_LATENT_IN) &&
           !moe4_norm_of(layer, MOE4_NORM_EXPERT) && table->runs_as_route &&
           table->runs_as_route(layer, shared);
}

/* A tap has no rows for one more route. */
static bool taps_experts(const moe4_call *call) {
    for (int stage = 0; stage < MOE4_STAGE_COUNT; stage++)
        if (call->tensors[MOE4_BLOCK_G + stage])
            return true;
    return call->tensors[MOE4_BLOCK_SHARED_D];
}

/* The shared expert runs before the routed ones or among them, so that their combine can add it. */
static void add_steps(plan *p) {
    if (p->call->op != MOE4_OP_BLOCK_WITH_ROUTES)
        add_router(p);
    if (p->call->op == MOE4_OP_ROUTE)
        return;
    if (part(p, MOE4_PART_SHARED_GATE))
        add_gemm(p, MOE4_OP_LINEAR_F32, MOE4_PART_SHARED_GATE, MOE4_BLOCK_X,
                 MOE4_BLOCK_SHARED_LOGIT);
    if (part(p, MOE4_PART_SHARED) && !p->shared_is_route)
        add_gemm(p, MOE4_OP_MLP, MOE4_PART_SHARED, MOE4_BLOCK_X, MOE4_BLOCK_SHARED_D);
    int sum = norm_of(p, MOE4_NORM_OUTPUT) ? MOE4_BLOCK_UNNORMED_Y : MOE4_BLOCK_Y;
    if (part(p, MOE4_PART_LATENT_IN))
        add_latent_experts(p, sum);
    else
        add_routed_experts(p, MOE4_BLOCK_X, sum);
    p->steps[p->step_count - 1].shared = shared_term(p);
    if (p->shared_is_route)
        p->steps[p->step_count - 1].shared_expert = part(p, MOE4_PART_SHARED);
    if (sum != MOE4_BLOCK_Y)
        add_norm(p, norm_of(p, MOE4_NORM_OUTPUT), sum, MOE4_BLOCK_Y);
}

/* offsets[i] to offsets[i + 1] is the room of buffer i, for when it is not tapped. The routed
 * experts' own stages need none, but for a d that a norm reads. */
static void lay_out(const moe4_call *call, size_t offsets[BUFFERS + 1]) {
    moe4_signature signature = {0};
    (void)moe4_resolve(call, &signature); /* the call has passed it once */
    offsets[0] = 0;
    for (int i = 0; i < BUFFERS; i++) {
        bool is_experts = i >= MOE4_BLOCK_G && i < MOE4_BLOCK_G + MOE4_STAGE_COUNT &&
                          !(i == ROUTES_D && moe4_norm_of(call->layer, MOE4_NORM_EXPERT));
        size_t bytes = 0;
        if (i == PROJECTED_Y && adds_after_latent(call))
            bytes = signature.operands[MOE4_BLOCK_Y].bytes;
        else if (signature.operands[i].role == MOE4_ROLE_TAP && !is_experts)
            bytes = signature.operands[i].bytes;
        offsets[i + 1] = offsets[i] + (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    }
}

static size_t own_bytes(const size_t offsets[BUFFERS + 1], size_t padding) {
    return offsets[BUFFERS] ? padding + offsets[BUFFERS] : 0;
}

static size_t steps_workspace(const moe4_call *call, bool shared_is_route) {
    plan p = {.call = call, .shared_is_route = shared_is_route};
    size_t most = 0;
    add_steps(&p);
    for (int i = 0; i < p.step_count; i++) {
        size_t bytes = 0;
        (void)moe4_call_workspace_size(call->layer->device, &p.steps[i], &bytes);
        most = bytes > most ? bytes : most;
    }
    return most;
}

size_t moe4_block_workspace(const moe4_call *call) {
    size_t offsets[BUFFERS + 1];
    size_t tapped = steps_workspace(call, false);
    size_t untapped = shared_can_be_route(call) ? steps_workspace(call, true) : 0;
    lay_out(call, offsets);
    return own_bytes(offsets, ALIGNMENT) + (tapped > untapped ? tapped : untapped);
}

static moe4_status run_steps(moe4_device *device, const moe4_call *step, const moe4_call *end) {
    while (step < end) {
        int taken = 0;
        if (device->table->run_together)
            MOE4_TRY(device->table->run_together(device, step, (int)(end - step), &taken));
        step += taken;
        if (taken)
            continue;
        moe4_operator_fn *run = device->table->operators[step->op];
        if (!run)
            return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "%s has no operator %s", device->name,
                             moe4_operators[step->op]->name);
        MOE4_TRY(run(device, step++));
    }
    return MOE4_OK;
}

moe4_status moe4_block_run(moe4_device *device, const moe4_call *call) {
    plan p = {.call = call, .shared_is_route = shared_can_be_route(call) && !taps_experts(call)};
    size_t offsets[BUFFERS + 1];
    size_t padding = -(uintptr_t)call->workspace % ALIGNMENT;
    uint8_t *memory = call->workspace;
    lay_out(call, offsets);
    size_t own = own_bytes(offsets, padding);
    for (int i = 0; i < BUFFERS; i++) {
        p.buffers[i] = call->tensors[i];
        if (!p.buffers[i] && offsets[i + 1] > offsets[i])
            p.buffers[i] = memory + padding + offsets[i];
    }
    add_steps(&p);
    for (moe4_call *step = p.steps; step < p.steps + p.step_count; step++) {
        step->workspace = own ? memory + own : memory;
        step->workspace_bytes = call->workspace_bytes - own;
    }
    return run_steps(device, p.steps, p.steps + p.step_count);
}
