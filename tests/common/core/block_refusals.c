/* Each wrong description and call of a block is refused by name. */
#include "tests/common/core/block_support.h"

#include <math.h>

static moe4_status try_to_build(const test_block *block) {
    moe4_layer *layer;
    moe4_status status = moe4_layer_create(test_cpu(), &block->desc, &layer);
    CHECK((status == MOE4_OK) == (layer != NULL));
    moe4_layer_destroy(layer);
    return status;
}

#define WRONG(field, value, part) REFUSED_WITH(block->field, value, try_to_build(block), part)
#define MATRIX(rows, columns) test_block_bank(block, 1, rows, columns)

TEST(block_desc, a_wrong_router) {
    test_block *block = test_block_new(BLOCK_GROUPED);
    float *spoiled = draw_floats(&block->stream, WIDTH, 1, 0);
    spoiled[ROUTED - 1] = INFINITY;
    WRONG(router.size, 8, "router: moe4_router");
    WRONG(router.logits, NULL, "router: logits: ");
    WRONG(router.logits, MATRIX(ROUTED, LATENT), "logits.columns is 48, but the width of x is 96");
    WRONG(router.logits, MATRIX(8, WIDTH), "logits.rows is 8, but the layer holds expert 11");
    WRONG(router.logits, MATRIX(MOE4_MAX_EXPERTS + 1, WIDTH), "logits.rows is 4097");
    WRONG(desc.first_expert, 1, "the layer holds expert 12");
    WRONG(router.top_k, 0, "router: top_k is 0");
    WRONG(router.top_k, ROUTED + 1, "router: top_k is 13");
    WRONG(router.top_k, 7, "top_groups leaves only 6");
    WRONG(router.groups, 5, "does not divide");
    WRONG(router.scoring, (moe4_scoring)4, "scoring is 4");
    WRONG(router.scale, NAN, "scale is nan");
    WRONG(router.norm_epsilon, -1, "norm_epsilon is -1");
    WRONG(router.norm_epsilon, NAN, "norm_epsilon is nan");
    WRONG(router.selection_bias, spoiled, "selection_bias[11] is not finite");
    WRONG(router.expert_scales, spoiled, "expert_scales[11] is not finite");
    WRONG(router.norm_scales, spoiled, "norm_scales[11] is not finite");
}

TEST(block_desc, a_wrong_table) {
    test_block *block = test_block_new(BLOCK_TABLE);
    WRONG(router.token_experts, NULL, "router: token_experts is NULL");
    WRONG(router.vocabulary, 0, "router: vocabulary is 0");
    WRONG(router.vocabulary, MOE4_MAX_VOCABULARY + 1, "router: vocabulary is 16777217");
    WRONG(router.selection_bias, (float[ROUTED]){0}, "it takes no selection_bias or groups");
    WRONG(router.token_experts, (int32_t[VOCABULARY * 3]){[5] = -1}, "token_experts[1, 2] is -1");
    WRONG(router.token_experts, (int32_t[VOCABULARY * 3]){[VOCABULARY * 3 - 1] = ROUTED},
          "token_experts[22, 2] is 12, but must be from 0 to 11");
}

TEST(block_desc, a_wrong_norm) {
    test_block *block = test_block_new(BLOCK_NORMED_ROUTES);
    const moe4_norm *norm = block->desc.expert_norm;
    WRONG(norms[MOE4_NORM_EXPERT].size, 0, "expert_norm: moe4_norm.size is 0");
    WRONG(norms[MOE4_NORM_EXPERT].epsilon, -1, "expert_norm: epsilon is -1");
    WRONG(norms[MOE4_NORM_EXPERT].scales, (float[WIDTH]){[WIDTH - 1] = NAN},
          "expert_norm: scales[95] is not finite");
    WRONG(desc.latent_in_norm, norm, "latent_in_norm: the block has no latent projections");
    WRONG(desc.latent_out_norm, norm, "latent_out_norm: the block has no latent projections");
    WRONG(shared.output_norm, norm, "shared: it sees every token");
}

TEST(block_desc, a_wrong_shared_expert) {
    test_block *block = test_block_new(BLOCK_GATED);
    test_block *latent = test_block_new(BLOCK_LATENT);
    WRONG(desc.shared, NULL, "shared_gate is set, but shared is NULL");
    WRONG(desc.shared, &block->desc, "shared: it sees every token");
    WRONG(shared.weights_scale_input, 1, "shared: it sees every token");
    WRONG(shared.first_expert, 1, "shared: it sees every token");
    WRONG(shared.size, 8, "shared: moe4_layer_desc");
    WRONG(shared.down, NULL, "shared: down: ");
    WRONG(desc.shared_gate, MATRIX(2, WIDTH), "shared_gate.rows is 2");
    WRONG(desc.shared_gate, MATRIX(1, LATENT), "shared_gate.columns is 48");
    moe4_layer_desc other = {
        .size = sizeof other, .up = latent->desc.up, .down = latent->desc.down};
    WRONG(desc.shared, &other, "shared: up.experts is 12");
    other.up = MATRIX(16, LATENT);
    other.down = MATRIX(LATENT, 16);
    WRONG(desc.shared, &other, "shared: up.columns is 48, but the width of x is 96");
}

TEST(block_desc, a_wrong_latent_projection) {
    test_block *block = test_block_new(BLOCK_LATENT);
    WRONG(desc.latent_in, NULL, "come together");
    WRONG(desc.latent_out, NULL, "come together");
    WRONG(desc.latent_in, MATRIX(LATENT, 8), "latent_in: ");
    WRONG(desc.latent_out, test_block_bank(block, 2, WIDTH, LATENT), "latent_out: ");
    WRONG(desc.latent_in, MATRIX(32, WIDTH), "latent_in.rows is 32, but up.columns is 48");
    WRONG(desc.latent_out, MATRIX(WIDTH, 32), "latent_out.columns is 32, but down.rows is 48");
    WRONG(desc.latent_out, MATRIX(32, LATENT), "latent_out.rows is 32");
}

TEST(block_desc, the_routers_vectors_are_copied) {
    test_block *block = test_block_new(BLOCK_NORM);
    const moe4_layer *layer = build_layer(test_cpu(), &block->desc);
    moe4_forward_args before = test_block_call(block, layer, 0, 1);
    moe4_forward_args after = test_block_call(block, layer, 0, 1);
    CHECK_OK(moe4_layer_block(layer, &before));
    memset((float *)block->router.expert_scales, 0, ROUTED * sizeof(float));
    memset((float *)block->router.norm_scales, 0, WIDTH * sizeof(float));
    memset(&block->router, 0, sizeof block->router);
    CHECK_OK(moe4_layer_block(layer, &after));
    CHECK_BYTES(after.y, before.y, WIDTH * sizeof(uint16_t));
}

#define WRONG_ARGUMENT(field, value, part)                                                         \
    REFUSED_WITH(args.field, value, moe4_layer_block(layer, &args), part)

TEST(block_call, a_wrong_argument) {
    test_block *block = test_block_new(BLOCK_NORM);
    const moe4_layer *layer = build_layer(test_cpu(), &block->desc);
    moe4_forward_args args = test_block_call(block, layer, 0, 1);
    void *spare = test_alloc(1024);
    REFUSED(moe4_layer_block(NULL, &args), "layer is NULL");
    REFUSED(moe4_layer_route(layer, &args), "ids is NULL");
    WRONG_ARGUMENT(size, 8, "moe4_forward_args");
    WRONG_ARGUMENT(top_k, 2, "top_k is 2, but the layer's router chooses 3");
    WRONG_ARGUMENT(x, NULL, "x is NULL");
    WRONG_ARGUMENT(y, NULL, "y is NULL");
    WRONG_ARGUMENT(router_x, args.y, "y overlaps router_x");
    WRONG_ARGUMENT(taps[MOE4_STAGE_SHARED_D], spare, "shared_d is tapped");
    WRONG_ARGUMENT(taps[MOE4_MAX_STAGES - 1], spare, "no such stage");
    args.top_k = 3;
    WRONG_ARGUMENT(ids, spare, "weights is NULL");
    WRONG_ARGUMENT(weights, spare, "ids is NULL");
    args.taps[MOE4_STAGE_D] = spare;
    REFUSED(moe4_layer_route(layer, &args), "d is tapped, but route does not compute it");
    args.ids = spare;
    WRONG_ARGUMENT(taps[MOE4_STAGE_IDS], spare, "ids is tapped");
}

TEST(block_call, without_a_router_it_needs_routes) {
    test_block *block = test_block_new(BLOCK_SOFTMAX);
    block->desc.router = NULL;
    const moe4_layer *layer = build_layer(test_cpu(), &block->desc);
    moe4_forward_args args = test_block_call(block, layer, 0, 1);
    REFUSED(moe4_layer_block(layer, &args), "layer has no router");
    args.top_k = 3;
    REFUSED(moe4_layer_route(layer, &args), "layer has no router");
    CHECK_OK(moe4_layer_block(layer, &(moe4_forward_args){.size = sizeof args, .top_k = 3}));
}

TEST(block_call, no_tokens_need_no_buffers) {
    const moe4_layer *layer = build_layer(test_cpu(), &test_block_new(BLOCK_LATENT)->desc);
    moe4_forward_args args = {.size = sizeof args};
    CHECK_OK(moe4_layer_block(layer, &args));
    CHECK_OK(moe4_layer_route(layer, &args));
    CHECK_OK(moe4_reference_block(layer, &(moe4_forward_args){.top_k = 1}, NULL));
    CHECK_OK(moe4_layer_workspace_size(layer, 0, 0, &args.workspace_bytes));
    CHECK_EQUAL(args.workspace_bytes, 0);
}
