/* Other projects' kernels: naming them, and holding y to their bits. */
#include "common/numeric/bf16.h"
#include "tests/cpu/peer_support.h"
#include "tests/judge/rig.h"

#include <math.h>

static moe4_case_spec with_tokens(int64_t tokens) {
    return (moe4_case_spec){.op = MOE4_OP_FORWARD,
                            .experts = 3,
                            .hidden = 128,
                            .intermediate = 64,
                            .tokens = tokens,
                            .top_k = 2,
                            .input_scales = MOE4_INPUT_SCALES_DISTINCT};
}

static moe4_case *case_under(const char *name, moe4_case_spec spec) {
    return peer_case(peer_named(name), peer_spec(peer_named(name), spec));
}

static void flip_last_bit(double *value) {
    *value = (double)moe4_bf16_to_f32(moe4_f32_to_bf16((float)*value) ^ 1);
}

/* The one with the most settings. */
static const moe4_peer *last_of_row(int row) {
    int last = peer_count() - 1;
    while (peer_at(last)->row != &moe4_peer_rows[row])
        last--;
    return peer_at(last);
}

static const char *row_name(int row) {
    return last_of_row(row)->name;
}

TEST_ROWS(judge_kernels, are_named_and_one_bit_fails, moe4_peer_row_count, row_name) {
    const moe4_peer *peer = last_of_row(row);
    double *y;
    moe4_judge_args args = case_args(case_under(peer->name, with_tokens(2)), &y);
    moe4_judgement_info info = test_judge(args);
    CHECK_RULING(info, MOE4_RULING_EXACT, NULL);
    CHECK_CONTAINS(info.json, test_format("\"%s\"", peer->name));

    args.expect = peer->row->kernel->name;
    int64_t index = row % 2 * args.desc->up->columns + 5;
    flip_last_bit(&y[index]);
    info = test_judge(args);
    CHECK_RULING(info, MOE4_RULING_WRONG, "other_bits");
    CHECK(info.differing == 1 && info.first_differing == index && !info.recipe);
    CHECK_CONTAINS(info.text, test_format("Elements    y[%d, 5] is ", row % 2));
}

TEST(judge_kernels, a_setting_is_found_and_may_be_demanded) {
    double *y;
    const char *name = "vllm_triton_fp8_block@0.26+f32_scales+k32";
    moe4_judge_args args = case_args(case_under(name, with_tokens(2)), &y);
    args.expect = "vllm_triton_fp8_block+k32";
    moe4_judgement_info info = test_judge(args);
    CHECK_RULING(info, MOE4_RULING_EXACT, NULL);
    CHECK_TEXT(info.recipe, name);
    CHECK_TEXT(info.setting, "f32_scales+k32");
    CHECK(info.differing == 0 && info.first_differing == -1);
    CHECK_CONTAINS(info.text, "which depend on the tile\n");
    CHECK_CONTAINS(info.text, "k32: a tile has 32 columns\n");
    CHECK_CONTAINS(info.json, "\"follows_tile\": true, \"follows_batch\": false");

    args.expect = "vllm_deep_gemm";
    info = test_judge(args);
    CHECK_RULING(info, MOE4_RULING_WRONG, "other_bits");
    CHECK_CONTAINS(info.text, test_format("Found       the bits of %s ", name));
}

TEST(judge_kernels, a_tile_may_change_between_calls_but_not_within_one) {
    double *y, *later;
    moe4_case *c = case_under("vllm_triton_fp8_block", with_tokens(3));
    moe4_judge_args args = case_args(c, &y);
    c->desc.variant = "vllm_triton_fp8_block+k32";
    case_args(c, &later);
    int64_t width = c->desc.up->columns;
    memcpy(y + 2 * width, later + 2 * width, (size_t)width * sizeof *y);
    args.expect = "vllm_triton_fp8_block";
    CHECK_RULING(test_judge(args), MOE4_RULING_WRONG, "other_bits");
    args.call_tokens = (const int64_t[]){2, 100};
    args.calls = 2;
    moe4_judgement_info info = test_judge(args);
    CHECK_RULING(info, MOE4_RULING_EXACT, NULL);
    CHECK_CONTAINS(info.text, "Other tiles tokens 2-2: vllm_triton_fp8_block@");
}

TEST(judge_kernels, a_scale_from_the_batch_needs_the_whole_call) {
    double *y;
    moe4_case *c = case_under("vllm_triton_fp8_tensor@0.36+dynamic", with_tokens(3));
    ((uint16_t *)c->inputs[MOE4_LAYER_X])[2 * c->desc.up->columns] = moe4_f32_to_bf16(41);
    moe4_judge_args args = case_args(c, &y);
    CHECK_CONTAINS(test_judge(args).text, "which depend on the batch\n");
    args.tokens = 2;
    args.call_tokens = (const int64_t[]){3};
    args.calls = 1;
    args.activation_bits = 8;
    args.expect = "vllm_triton_fp8_tensor+dynamic";
    moe4_judgement *none;
    CHECK_FAILS(moe4_judge(test_cpu(), &args, &none), MOE4_ERROR_ARGUMENT, "cut short");
}

/* The first and the last block of a sum are large and cancel, so that it shows where it is cut. */
static void expose_cuts(const moe4_case *c, float size) {
    const moe4_bank *banks[] = {c->desc.gate, c->desc.up};
    int64_t width = c->desc.up->columns, last = width - MOE4_RUN_COLUMNS;
    for (int64_t i = 0; i < 2 * c->desc.up->experts * c->desc.up->rows; i++) {
        const moe4_bank *bank = banks[i % 2];
        int64_t expert = i / 2 / bank->rows, row = i / 2 % bank->rows;
        uint8_t *codes = (uint8_t *)bank->weights[expert] + row * width / 2;
        uint8_t *scales = (uint8_t *)bank->scales[expert] + row * width / MOE4_RUN_COLUMNS;
        for (int k = 0; k < MOE4_RUN_COLUMNS / 2; k++)
            codes[last / 2 + k] = codes[k] ^ 0x88;
        scales[last / MOE4_RUN_COLUMNS] = scales[0];
    }
    uint16_t *x = c->inputs[MOE4_LAYER_X];
    for (int64_t i = 0; i < c->dims[MOE4_DIM_TOKENS] * width; i++)
        x[i] = i % width < MOE4_RUN_COLUMNS || i % width >= last ? moe4_f32_to_bf16(size) : x[i];
}

TEST(judge_kernels, marlin_is_run_on_the_routes_that_were_cut_off) {
    double *y;
    moe4_case_spec spec = with_tokens(60);
    spec.experts = 8;
    spec.hidden = 640;
    spec.intermediate = 320;
    const moe4_case *c = case_under("vllm_marlin", spec);
    expose_cuts(c, 256);
    moe4_judge_args args = case_args(c, &y);
    args.tokens = 8;
    args.call_tokens = (const int64_t[]){60};
    args.calls = 1;
    moe4_judgement_info info = test_judge(args);
    CHECK_RULING(info, MOE4_RULING_ROUNDING, NULL);
    CHECK_CONTAINS(info.text, "Nearly      the bits of vllm_marlin@");
    CHECK_CONTAINS(info.text, "the last call is cut short\n");
    args.cut_ids = args.ids + args.tokens * args.top_k;
    info = test_judge(args);
    CHECK_RULING(info, MOE4_RULING_EXACT, NULL);
    CHECK_CONTAINS(info.text, "an order that atomics decide");
}

TEST(judge_kernels, a_token_that_marlin_flushes_is_not_the_fault) {
    double *y;
    const moe4_case *c = case_under("vllm_marlin", with_tokens(4));
    int64_t width = c->desc.up->columns;
    uint16_t *x = c->inputs[MOE4_LAYER_X];
    for (int64_t i = width; i < 2 * width; i++)
        x[i] = moe4_f32_to_bf16(0x1p-24f * moe4_bf16_to_f32(x[i]));
    moe4_judge_args args = case_args(c, &y);
    args.expect = "vllm_marlin";
    CHECK_RULING(test_judge(args), MOE4_RULING_EXACT, NULL);
    for (int token = 0; token < 2; token++) {
        flip_last_bit(&y[token * width]);
        moe4_judgement_info info = test_judge(args);
        CHECK_RULING(info, MOE4_RULING_WRONG, "other_bits");
        CHECK_CONTAINS(info.text, "1 of 4 off under that recipe too: 1\n");
    }
    memset(y + 2 * width, 0, (size_t)width * sizeof *y);
    CHECK_RULING(test_judge(args), MOE4_RULING_WRONG, "dropped_route");
}

TEST(judge_kernels, moe4s_own_recipes_may_be_expected) {
    rig *r = rig_run(rig_new());
    moe4_judge_args args = rig_args(r, r);
    args.expect = "w4a16";
    CHECK_RULING(test_judge(args), MOE4_RULING_EXACT, NULL);
    args.expect = "selected";
    CHECK_RULING(test_judge(args), MOE4_RULING_WRONG, "other_bits");
    args.expect = "w4a16";
    r->y[7] = nextafterf(r->y[7], 0);
    CHECK_CONTAINS(test_judge(args).text, " (no bf16), not ");
    for (int i = 0; i < RIG_HIDDEN; i++)
        r->y[i] = 0;
    moe4_judgement_info info = test_judge(args);
    CHECK_RULING(info, MOE4_RULING_WRONG, "dropped_route");
    CHECK_EQUAL(info.differing, RIG_HIDDEN);
    CHECK_CONTAINS(info.text, "1 of 24 tokens: 0\n");
}

#define CHECK_REFUSED(change, status, part)                                                        \
    do {                                                                                           \
        moe4_judge_args args = rig_args_with_routes(r, r);                                         \
        moe4_judgement *none;                                                                      \
        args.expect = "vllm_humming@0.36";                                                         \
        change;                                                                                    \
        CHECK_FAILS(moe4_judge(test_cpu(), &args, &none), MOE4_ERROR_##status, part);              \
    } while (0)

TEST(judge_kernels, what_cannot_be_expected_is_an_error) {
    static const int64_t call_tokens[] = {RIG_TOKENS - 1, 1, 1};
    rig *r = rig_new();
    r->routed[MOE4_GATE].bank.global_scales = r->routed[MOE4_UP].global_scales;
    float *y = rig_run(r)->y;
    y[0] = moe4_bf16_to_f32(moe4_f32_to_bf16(y[0]) ^ 1); /* equal bits would pass */
    CHECK_REFUSED(args.expect = "", ARGUMENT, "vllm_marlin");
    CHECK_REFUSED(args.expect = "triton", ARGUMENT, "'triton'");
    CHECK_REFUSED(args.expect = "vllm_humming@0.1", ARGUMENT, "that kernel has vllm_humming@");
    CHECK_REFUSED(args.expect = "vllm_triton_bf16", UNSUPPORTED, "format is nvfp4");
    CHECK_REFUSED((args.expect = "w4a4", args.activation_bits = 16), ARGUMENT, "have 4 bits");
    CHECK_REFUSED(args.weights = NULL, ARGUMENT, "needs the kernel's ids and weights");
    CHECK_REFUSED(args.call_tokens = call_tokens, ARGUMENT, "calls is 0");
    CHECK_REFUSED((args.call_tokens = call_tokens, args.calls = 1), ARGUMENT, "add up to 23");
    CHECK_REFUSED((args.call_tokens = call_tokens, args.calls = 3), ARGUMENT, "add up to 25");
    r->desc.shared = &r->shared;
    CHECK_REFUSED(rig_run(r), ARGUMENT, "the routed experts alone");
}
