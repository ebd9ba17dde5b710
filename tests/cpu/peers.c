/* The variants of other projects' kernels, apart from what their goldens hold. */
#include "cpu/peers/peer.h"
#include "tests/cpu/peer_support.h"

static const moe4_case_spec SMALL = {.op = MOE4_OP_FORWARD,
                                     .experts = 3,
                                     .hidden = 144,
                                     .intermediate = 48,
                                     .tokens = 2,
                                     .top_k = 2,
                                     .input_scales = MOE4_INPUT_SCALES_DISTINCT};

static moe4_device *fastest(void) {
    return cpu_open(MOE4_PROFILE_SM90, MOE4_CPU_AUTO, 1);
}

static moe4_case *small_case(const char *name, moe4_case_spec spec) {
    return peer_case(peer_named(name), peer_spec(peer_named(name), spec));
}

TEST_ROWS(peers, the_fastest_path_has_the_plain_bits, peer_count(), peer_name) {
    moe4_case_spec spec = SMALL;
    spec.seed = (uint64_t)row;
    spec.tokens = 1;
    spec.intermediate = 16;
    spec.hidden = 112;
    spec.bias = spec.strided = row % 2;
    spec.weights_scale_input = row % 3 == 0;
    spec.values = (moe4_value_kind)(row % MOE4_VALUE_KIND_COUNT);
    spec.routes = (moe4_route_kind)(row % MOE4_ROUTE_KIND_COUNT);
    const moe4_case *c = small_case(peer_name(row), spec);
    moe4_forward_args plain = cpu_forward(cpu_open(MOE4_PROFILE_SM90, MOE4_CPU_PLAIN, 1), c);
    moe4_forward_args fast = cpu_forward(fastest(), c);
    cpu_check_outputs(c, &fast, &plain);
}

/* Each quantization of an operand costs about 3% in E4M3 and 10% in FP4. */
TEST_ROWS(peers, are_near_float64, peer_count(), peer_name) {
    static const double bounds[] = {
        [MOE4_INPUT_BF16] = 0.01, [MOE4_INPUT_E4M3] = 0.12, [MOE4_INPUT_NVFP4] = 0.4};
    moe4_case_spec spec = SMALL;
    spec.seed = (uint64_t)row;
    spec.bias = row % 2;
    spec.weights_scale_input = row % 5 == 0;
    const moe4_case *c = small_case(peer_name(row), spec);
    moe4_forward_args args = cpu_forward(fastest(), c);
    size_t count = cpu_elements(c, MOE4_LAYER_Y);
    double *exact = test_alloc(count * sizeof *exact);
    CHECK_OK(moe4_reference_forward(cpu_layer(fastest(), c), &args, NULL, exact));
    double error = cpu_relative_error(args.y, exact, count);
    CHECK_THAT(error < bounds[peer_at(row)->recipe.gate_up.input], "the error is %g", error);
}

/* The second token is so large that it sets any scale which the two share. */
TEST_ROWS(peers, a_token_follows_its_batch_only_where_that_is_said, peer_count(), peer_name) {
    const moe4_case *c = small_case(peer_name(row), SMALL);
    const moe4_layer *layer = cpu_layer(fastest(), c);
    moe4_forward_args both = cpu_forward_args(c), alone = cpu_forward_args(c);
    size_t bytes = (size_t)layer->hidden * sizeof(uint16_t);
    uint16_t *x = memcpy(test_alloc(2 * bytes), both.x, 2 * bytes);
    x[layer->hidden] = moe4_f32_to_bf16(100);
    both.x = x;
    alone.tokens = 1;
    CHECK_OK(moe4_layer_forward(layer, &both));
    CHECK_OK(moe4_layer_forward(layer, &alone));
    bool differs = memcmp(both.y, alone.y, bytes) != 0;
    CHECK(!differs || moe4_peer_follows_batch(peer_at(row)));
    CHECK(differs || peer_at(row)->rules.quantizer.span != MOE4_SPAN_CALL);
}

TEST(peers, a_view_has_the_bits_of_a_layer) {
    const moe4_peer *peer = peer_named("vllm_deep_gemm");
    moe4_case *c = small_case(peer->name, SMALL);
    moe4_forward_args expected = cpu_forward(fastest(), c), actual = cpu_forward_args(c);
    moe4_layer view;
    c->desc.variant = "w4a16";
    CHECK_OK(moe4_layer_as_peer(cpu_layer(fastest(), c), peer, &view));
    CHECK_OK(moe4_layer_forward(&view, &actual));
    cpu_check_outputs(c, &actual, &expected);
}

static void check_refused(const moe4_case *c, moe4_status status, const char *message) {
    moe4_layer *layer = NULL;
    CHECK_FAILS(moe4_layer_create(fastest(), &c->desc, &layer), status, message);
}

TEST(peers, refuse_weights_that_the_kernel_does_not_take) {
    const moe4_peer *block = peer_named("vllm_triton_fp8_block");
    const moe4_peer *tensor = peer_named("vllm_triton_fp8_tensor");
    const moe4_status no = MOE4_ERROR_UNSUPPORTED;
    moe4_case_spec spec = peer_spec(block, SMALL);
    check_refused(peer_case(block, SMALL), no, "gate: format is nvfp4, but variant vllm_triton_f");
    check_refused(peer_case(tensor, spec), no, "one scale for each matrix");
    check_refused(peer_case(block, peer_spec(tensor, SMALL)), no, "each block of 128 by 128");
    spec.bias = true;
    check_refused(peer_case(peer_named("vllm_deep_gemm"), spec), no, "takes no biases");
    spec.bias = false;
    spec.intermediate = 144;
    check_refused(peer_case(block, spec), no, "down: columns is 144, but variant");

    moe4_case *c = small_case(tensor->name, SMALL);
    moe4_bank down = *c->desc.down;
    down.input_scales = NULL;
    c->desc.down = &down;
    check_refused(c, MOE4_ERROR_ARGUMENT, "down: input_scales is NULL");
}

TEST(peers, refuse_what_they_do_not_predict) {
    const moe4_status no = MOE4_ERROR_UNSUPPORTED;
    moe4_case *c = small_case("vllm_triton_bf16", SMALL);
    c->desc.activation = MOE4_ACTIVATION_SOFT_CAPPED_SILU;
    check_refused(c, no, "does not predict activation soft_capped_silu");
    c->desc.activation = MOE4_ACTIVATION_CLAMPED_SILU;
    c->desc.activation_limit = 1.1f;
    check_refused(c, no, "needs one that bf16 holds");
    c->desc.activation_limit = 7;
    c->desc.activation_alpha = 2;
    check_refused(c, no, "only with the default activation_alpha");

    c = small_case("transformers_grouped_mm", SMALL);
    c->desc.expert_norm = &(moe4_norm){.size = sizeof(moe4_norm)};
    check_refused(c, no, "takes no expert_norm");
    c->desc.expert_norm = NULL;
    c->desc.gate = NULL;
    check_refused(c, no, "activation silu without a gate");
    c->desc.weights_scale_input = 1;
    check_refused(c, no, "does not predict weights_scale_input");
}

TEST(peers, humming_refuses_what_was_not_recorded) {
    const moe4_peer *humming = peer_named("vllm_humming");
    moe4_case_spec spec = peer_spec(humming, SMALL);
    moe4_case *c = peer_case(humming, spec);
    moe4_bank gate = *c->desc.gate;
    gate.global_scales = (const float[]){1, 2, 3};
    c->desc.gate = &gate;
    check_refused(c, MOE4_ERROR_UNSUPPORTED, "the global scale is not that of up");

    spec.gate_up_format = spec.down_format = MOE4_FORMAT_AFFINE4;
    spec.group_size = 64;
    moe4_spec_fit(&spec);
    check_refused(peer_case(humming, spec), MOE4_ERROR_UNSUPPORTED, "only in groups of 32");
}

TEST(peers, refuse_a_release_that_departs_from_them) {
    const moe4_status no = MOE4_ERROR_UNSUPPORTED;
    moe4_case *c = small_case("vllm_triton_bf16", SMALL);
    c->desc.activation = MOE4_ACTIVATION_GELU;
    cpu_layer(fastest(), c);
    c->desc.variant = "vllm_triton_bf16@0.36.0";
    check_refused(c, no, "activation gelu: release 0.36 has another erff");
    c->desc.activation = MOE4_ACTIVATION_CLAMPED_SILU;
    c->desc.activation_limit = 7;
    cpu_layer(fastest(), c);
    c->desc.variant = "vllm_triton_bf16@0.26";
    check_refused(c, no, "release 0.26 leaves it to torch.compile");
    c->desc.activation = MOE4_ACTIVATION_SILU_THEN_CLAMP;
    cpu_layer(fastest(), c);
    c->desc.activation_limit = 3;
    check_refused(c, no, "release 0.26 clamps at 7");

    c = small_case("vllm_humming", SMALL);
    c->desc.activation = MOE4_ACTIVATION_SILU_THEN_CLAMP;
    c->desc.activation_limit = 3;
    check_refused(c, no, "release 0.36 clamps at 7");
}

/* The refusal comes before any call of the device. */
TEST(peers, are_for_the_cpu_alone) {
    moe4_device accelerator = {.is_gpu = true};
    moe4_layer *layer = NULL;
    for (int i = 0; i < peer_count(); i += 7)
        CHECK_FAILS(moe4_layer_create(&accelerator, &small_case(peer_name(i), SMALL)->desc, &layer),
                    MOE4_ERROR_UNSUPPORTED, "is for the CPU alone");
}
