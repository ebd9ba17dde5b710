/* moe4 explain on other projects' kernels. It fails by itself if a part has other bits. */
#include "cli/explain/explanation.h"
#include "common/core/block.h"
#include "tests/cli/support/traces.h"
#include "tests/cpu/peer_support.h"

static void free_explanation(void *explanation) {
    moe4_explanation_free(explanation);
}

static const moe4_case_spec BLOCK = {.op = MOE4_OP_BLOCK,
                                     .block = {.format = MOE4_FORMAT_BF16},
                                     .experts = 6,
                                     .hidden = 144,
                                     .intermediate = 32,
                                     .tokens = 2,
                                     .top_k = 2};

/* Of the last token's y, which takes in every other stage. */
static const moe4_explanation *explain_y(const moe4_peer *peer, moe4_case_spec spec) {
    const moe4_case *c = peer_case(peer, peer_spec(peer, spec));
    const moe4_layer *layer = cpu_layer(cpu_open(MOE4_PROFILE_SM90, MOE4_CPU_AUTO, 1), c);
    moe4_input input = {
        .tokens = spec.tokens, .hidden = moe4_block_hidden(layer), .x = c->inputs[MOE4_BLOCK_X]};
    const moe4_block_outputs *trace = trace_block(layer, &input, MOE4_SCHEDULE_AUTO, true);
    moe4_explanation *explanation = test_alloc(sizeof *explanation);
    test_defer(free_explanation, explanation);
    CHECK_OK(moe4_explain(layer, &input, spec.tokens - 1, trace,
                          (moe4_element){"y", MOE4_NO_INDEX, 19}, explanation));
    const moe4_part *y = explanation->parts;
    const uint16_t *traced = trace->tensors[MOE4_BLOCK_Y];
    CHECK_EQUAL(y->operations[y->operation_count - 1].bits,
                traced[(spec.tokens - 1) * input.hidden + 19]);
    return explanation;
}

TEST_ROWS(explain, replays_a_peer, peer_count(), peer_name) {
    moe4_case_spec spec = BLOCK;
    spec.seed = (uint64_t)row;
    spec.bias = row % 2;
    spec.weights_scale_input = row % 3 == 0;
    spec.block.shared = (moe4_shared_kind)(row % MOE4_SHARED_KIND_COUNT);
    spec.block.latent = row % 5 == 4;
    explain_y(peer_at(row), spec);
}

TEST(explain, replays_a_peers_activations) {
#define OF(name) (1u << MOE4_ACTIVATION_##name)
    static const struct {
        const char *name;
        unsigned lacks;
    } kernels[] = {{"vllm_triton_bf16", 0},
                   {"vllm_deep_gemm", OF(GELU) | OF(GELU_TANH) | OF(CLAMPED_SWIGLU)},
                   {"vllm_humming", 0},
                   {"transformers_grouped_mm", OF(SILU_THEN_CLAMP)}};
    for (size_t i = 0; i < MOE4_COUNT_OF(kernels); i++) {
        for (int activation = 0; activation < MOE4_ACTIVATION_SOFT_CAPPED_SILU; activation++) {
            if (kernels[i].lacks >> activation & 1)
                continue;
            const moe4_peer *peer = peer_named(kernels[i].name);
            bool is_fixed = peer->rules.activation == MOE4_CODE_HUMMING &&
                            activation == MOE4_ACTIVATION_SILU_THEN_CLAMP;
            moe4_case_spec spec = BLOCK;
            spec.activation = (moe4_activation)activation;
            spec.constants.limit = is_fixed ? 7 : 0.5f;
            spec.gate = activation == MOE4_ACTIVATION_RELU2 ? MOE4_GATE_NONE : MOE4_GATE_LIKE_UP;
            explain_y(peer, spec);
        }
    }
}

TEST(explain, sets_a_weighted_d_beside_a_weighted_reference) {
    const moe4_explanation *weighted = explain_y(peer_named("vllm_triton_bf16"), BLOCK);
    const moe4_explanation *plain = explain_y(peer_named("transformers_grouped_mm"), BLOCK);
    const moe4_part *d = &weighted->parts[1];
    CHECK_TEXT(d->stage, "d");
    CHECK(d->reference != 0 &&
          d->reference == plain->parts[1].reference * (double)weighted->routes[d->slot].weight);
}

TEST(explain, takes_a_peers_most_routes) {
    moe4_case_spec spec = BLOCK;
    spec.experts = spec.top_k = MOE4_MAX_TOP_K;
    spec.hidden = 32;
    spec.block.shared = MOE4_SHARED_GATED;
    explain_y(peer_named("transformers_grouped_mm"), spec);
}
