#include "tests/common/core/block_support.h"

#include "common/numeric/bf16.h"

#include <math.h>

moe4_device *device_at(int row) {
    return row ? test_gpu() : test_cpu();
}

const char *device_name(int row) {
    return row ? "gpu" : "cpu";
}

float draw_uniform(moe4_stream *stream, float reach) {
    return (float)moe4_draw_between(stream, -(1 << 20), 1 << 20) * 0x1p-20f * reach;
}

float *draw_floats(moe4_stream *stream, int64_t count, float middle, float reach) {
    float *values = test_alloc((size_t)count * sizeof *values);
    for (int64_t i = 0; i < count; i++)
        values[i] = middle + draw_uniform(stream, reach);
    return values;
}

uint16_t *draw_bf16(moe4_stream *stream, int64_t count, float reach) {
    uint16_t *values = test_alloc((size_t)count * sizeof *values);
    for (int64_t i = 0; i < count; i++)
        values[i] = moe4_f32_to_bf16(draw_uniform(stream, reach));
    return values;
}

const char *block_kind_name(int kind) {
    static const char *const names[BLOCK_KINDS] = {
        "softmax",      "gated",        "top_softmax", "grouped",      "latent",
        "latent_alone", "scales_input", "norm",        "best_groups",  "capped",
        "softplus",     "table",        "all_norms",   "normed_routes"};
    return names[kind];
}

moe4_bank *test_block_bank(test_block *block, int32_t experts, int64_t rows, int64_t columns) {
    moe4_bank *bank = test_alloc(sizeof *bank);
    const void **weights = test_alloc((size_t)experts * sizeof *weights);
    for (int32_t expert = 0; expert < experts; expert++)
        weights[expert] = draw_bf16(&block->stream, rows * columns, 2 / sqrtf((float)columns));
    *bank = (moe4_bank){.size = sizeof *bank,
                        .format = MOE4_FORMAT_BF16,
                        .experts = experts,
                        .rows = rows,
                        .columns = columns,
                        .weights = weights};
    return bank;
}

static const moe4_bank *with_bias(test_block *block, moe4_bank *bank) {
    const float **biases = test_alloc(sizeof *biases);
    biases[0] = draw_floats(&block->stream, bank->rows, 0, 1);
    bank->biases = biases;
    return bank;
}

static moe4_layer_desc experts_desc(test_block *block, int32_t experts, int64_t hidden,
                                    int64_t intermediate) {
    moe4_layer_desc desc = {.size = sizeof desc};
    desc.gate = test_block_bank(block, experts, intermediate, hidden);
    desc.up = test_block_bank(block, experts, intermediate, hidden);
    desc.down = test_block_bank(block, experts, hidden, intermediate);
    return desc;
}

static void set_router(test_block *block, block_kind kind) {
    moe4_router *router = &block->router;
    moe4_bank *logits = test_block_bank(block, 1, ROUTED, WIDTH);
    *router = (moe4_router){.size = sizeof *router, .logits = logits, .top_k = 3};
    router->normalize = kind == BLOCK_GATED || kind == BLOCK_GROUPED || kind == BLOCK_NORM;
    if (kind == BLOCK_TOP_SOFTMAX) {
        router->scoring = MOE4_SCORING_TOP_SOFTMAX;
        with_bias(block, logits);
    } else if (kind == BLOCK_GROUPED || kind == BLOCK_LATENT) {
        router->scoring = MOE4_SCORING_SIGMOID;
        router->selection_bias = draw_floats(&block->stream, ROUTED, 0, 0.25f);
        router->groups = kind == BLOCK_GROUPED ? 4 : 1;
        router->top_groups = kind == BLOCK_GROUPED ? 2 : 1;
        router->scale = 2.5f;
    } else if (kind == BLOCK_SCALES_INPUT) {
        router->scoring = MOE4_SCORING_SIGMOID;
        router->top_k = 1;
    } else if (kind == BLOCK_NORM) {
        router->norm_scales = draw_floats(&block->stream, WIDTH, 10, 5);
        router->norm_epsilon = 100; /* so that it shows */
        router->expert_scales = draw_floats(&block->stream, ROUTED, 1, 0.5f);
        block->router_x = draw_bf16(&block->stream, (int64_t)BATCH * WIDTH, 30);
    }
}

static void set_later_router(test_block *block, block_kind kind) {
    moe4_router *router = &block->router;
    router->normalize = 1;
    if (kind != BLOCK_TABLE)
        router->selection_bias = draw_floats(&block->stream, ROUTED, 0, 0.25f);
    if (kind == BLOCK_BEST_GROUPS) {
        router->groups = 4;
        router->top_groups = 2;
        router->groups_by_best = 1;
    } else if (kind == BLOCK_CAPPED) {
        router->scoring = MOE4_SCORING_SIGMOID;
        router->logit_cap = 1.5f;
        router->bias_on_logits = 1;
        router->sum_epsilon = 0.25f;
    } else {
        router->scoring = MOE4_SCORING_SQRT_SOFTPLUS;
    }
}

static void set_table(test_block *block) {
    moe4_router *router = &block->router;
    int32_t *table = test_alloc(sizeof *table * VOCABULARY * (size_t)router->top_k);
    for (int i = 0; i < VOCABULARY * router->top_k; i++)
        table[i] = (i / router->top_k + 5 * i) % ROUTED;
    router->token_experts = table;
    router->vocabulary = VOCABULARY;
    for (int token = 0; token < BATCH; token++)
        block->token_ids[token] = (VOCABULARY - 1 + 7 * token) % VOCABULARY;
}

/* Its epsilon is large, so that it shows. */
static const moe4_norm *new_norm(test_block *block, moe4_block_norm which, int64_t width) {
    block->norms[which] = (moe4_norm){.size = sizeof(moe4_norm),
                                      .scales = draw_floats(&block->stream, width, 1.5f, 1),
                                      .epsilon = 0.125f * (float)(which + 1),
                                      .scales_first = which == MOE4_NORM_EXPERT};
    return &block->norms[which];
}

static void set_norms(test_block *block, block_kind kind) {
    moe4_layer_desc *desc = &block->desc;
    if (kind == BLOCK_ALL_NORMS) {
        desc->latent_in_norm = new_norm(block, MOE4_NORM_LATENT_IN, LATENT);
        desc->latent_out_norm = new_norm(block, MOE4_NORM_LATENT_OUT, LATENT);
    }
    if (kind == BLOCK_ALL_NORMS || kind == BLOCK_NORMED_ROUTES)
        desc->expert_norm = new_norm(block, MOE4_NORM_EXPERT, desc->up->columns);
    if (kind == BLOCK_ALL_NORMS || kind == BLOCK_SOFTPLUS)
        desc->output_norm = new_norm(block, MOE4_NORM_OUTPUT, WIDTH);
    if (kind == BLOCK_SOFTPLUS)
        block->norms[MOE4_NORM_OUTPUT].scales = NULL;
}

test_block *test_block_new(block_kind kind) {
    test_block *block = test_alloc(sizeof *block);
    moe4_layer_desc *desc = &block->desc;
    bool is_latent = kind == BLOCK_LATENT || kind == BLOCK_LATENT_ALONE || kind == BLOCK_ALL_NORMS;
    block->stream = moe4_stream_at(0, kind);
    block->x = draw_bf16(&block->stream, (int64_t)BATCH * WIDTH, 2);
    *desc = experts_desc(block, ROUTED, is_latent ? LATENT : WIDTH, 32);
    block->shared = experts_desc(block, 1, WIDTH, 80);
    set_router(block, kind);
    if (kind >= BLOCK_BEST_GROUPS && kind <= BLOCK_TABLE)
        set_later_router(block, kind);
    if (kind == BLOCK_TABLE)
        set_table(block);
    set_norms(block, kind);
    desc->router = &block->router;
    desc->weights_scale_input = kind == BLOCK_SCALES_INPUT || kind == BLOCK_NORMED_ROUTES;
    if (kind == BLOCK_GATED || kind == BLOCK_GROUPED || kind == BLOCK_LATENT ||
        kind == BLOCK_SCALES_INPUT || kind >= BLOCK_SOFTPLUS)
        desc->shared = &block->shared;
    if (kind == BLOCK_GATED)
        desc->shared_gate = test_block_bank(block, 1, 1, WIDTH);
    if (is_latent) {
        desc->latent_in = with_bias(block, test_block_bank(block, 1, LATENT, WIDTH));
        desc->latent_out = with_bias(block, test_block_bank(block, 1, WIDTH, LATENT));
    }
    return block;
}

moe4_forward_args test_block_call(const test_block *block, const moe4_layer *layer, int64_t first,
                                  int64_t tokens) {
    moe4_device *device = layer->device;
    size_t bytes = (size_t)tokens * WIDTH * sizeof(uint16_t);
    moe4_forward_args args = {.size = sizeof args, .tokens = tokens};
    args.x = to_device(device, block->x + first * WIDTH, bytes);
    if (block->router_x)
        args.router_x = to_device(device, block->router_x + first * WIDTH, bytes);
    if (block->router.token_experts)
        args.token_ids =
            to_device(device, block->token_ids + first, (size_t)tokens * sizeof(int32_t));
    args.y = to_device(device, NULL, bytes);
    CHECK_OK(moe4_layer_workspace_size(layer, tokens, block->router.top_k, &args.workspace_bytes));
    if (args.workspace_bytes)
        args.workspace = to_device(device, NULL, args.workspace_bytes);
    return args;
}

moe4_signature test_block_tap(moe4_op op, const moe4_layer *layer, moe4_forward_args *args) {
    moe4_call call = {.op = op,
                      .layer = layer,
                      .dims = {[MOE4_DIM_TOKENS] = args->tokens,
                               [MOE4_DIM_TOP_K] = moe4_router_dim(layer, MOE4_DIM_TOP_K)}};
    moe4_signature signature;
    CHECK_OK(moe4_resolve(&call, &signature));
    for (moe4_stage stage = 0; (int)stage < MOE4_BLOCK_STAGE_COUNT; stage++) {
        const moe4_resolved_operand *operand = &signature.operands[moe4_block_operand_of(stage)];
        if (operand->bytes && operand->role != MOE4_ROLE_INPUT)
            args->taps[stage] = to_device(layer->device, NULL, operand->bytes);
    }
    return signature;
}
