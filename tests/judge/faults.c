/* Each fault is planted in the layer that the oracle runs, not in the judge's model. */
#include "common/numeric/scale_tiles.h"
#include "tests/judge/rig.h"

#include <math.h>

static void swap_gate_and_up(rig *r) {
    r->desc.gate = &r->routed[MOE4_UP].bank;
    r->desc.up = &r->routed[MOE4_GATE].bank;
}

static void swap_nibbles(rig *r) {
    for (rig_bank *b = r->routed; b < r->routed + MOE4_PROJECTION_COUNT; b++)
        for (int e = 0; e < RIG_EXPERTS; e++)
            for (size_t i = 0; i < sizeof b->codes[e]; i++)
                b->codes[e][i] = (uint8_t)(b->codes[e][i] << 4 | b->codes[e][i] >> 4);
}

static void invert_global_scales(rig *r) {
    for (int e = 0; e < RIG_EXPERTS; e++)
        r->routed[MOE4_DOWN].global_scales[e] = 1 / r->routed[MOE4_DOWN].global_scales[e];
}

static void omit_global_scales(rig *r) {
    r->routed[MOE4_DOWN].bank.global_scales = NULL;
}

static void give_up_the_scales_of_gate(rig *r) {
    r->routed[MOE4_UP].bank.global_scales = r->routed[MOE4_GATE].global_scales;
}

static void give_all_the_first_scale(rig *r) {
    for (int e = 0; e < RIG_EXPERTS; e++)
        r->routed[MOE4_DOWN].global_scales[e] = r->routed[MOE4_DOWN].global_scales[0];
}

static void misread_scales(rig_bank *b, bool as_tiled) {
    int64_t blocks = b->bank.columns / 16;
    for (int e = 0; e < RIG_EXPERTS; e++) {
        uint8_t *memory = test_alloc((size_t)moe4_scale_tiles_bytes(b->bank.rows, blocks));
        for (int64_t i = 0; i < b->bank.rows * blocks; i++)
            memory[as_tiled ? i : moe4_tiled_scale_offset(i / blocks, i % blocks, blocks)] =
                b->scales[e][i];
        for (int64_t i = 0; i < b->bank.rows * blocks; i++)
            b->scales[e][i] =
                memory[as_tiled ? moe4_tiled_scale_offset(i / blocks, i % blocks, blocks) : i];
    }
}

static void read_tiled(rig *r) {
    misread_scales(&r->routed[MOE4_DOWN], true);
}

static void read_untiled(rig *r) {
    misread_scales(&r->routed[MOE4_GATE], false);
    misread_scales(&r->routed[MOE4_UP], false);
}

static void transpose_scales_of_down(rig *r) {
    const rig_bank *stored = &rig_new()->routed[MOE4_DOWN];
    const int blocks = RIG_INTERMEDIATE / 16;
    for (int e = 0; e < RIG_EXPERTS; e++)
        for (int i = 0; i < RIG_HIDDEN * blocks; i++)
            r->routed[MOE4_DOWN].scales[e][i % blocks * RIG_HIDDEN + i / blocks] =
                stored->scales[e][i];
}

/* Gate and up must have one global scale. */
static void read_as_interleaved(rig *r) {
    const rig *stored = rig_new();
    for (int e = 0; e < RIG_EXPERTS; e++)
        for (int row = 0; row < 2 * RIG_INTERMEDIATE; row++) {
            const rig_bank *from = &stored->routed[row / RIG_INTERMEDIATE];
            rig_bank *to = &r->routed[row % 2];
            int source = row % RIG_INTERMEDIATE * RIG_HIDDEN, target = row / 2 * RIG_HIDDEN;
            memcpy(&to->codes[e][target / 2], &from->codes[e][source / 2], RIG_HIDDEN / 2);
            memcpy(&to->scales[e][target / 16], &from->scales[e][source / 16], RIG_HIDDEN / 16);
        }
}

static void take_weights(rig_bank *b, int expert, const rig_bank *stored, int source) {
    b->code_entries[expert] = stored->codes[source];
    b->scale_entries[expert] = stored->scales[source];
    b->global_scales[expert] = stored->global_scales[source];
    b->input_scales[expert] = stored->input_scales[source];
}

static void give_one_expert_anothers_up(rig *r) {
    take_weights(&r->routed[MOE4_UP], 3, &r->routed[MOE4_UP], 5);
}

static void shift_experts(rig *r) {
    rig *stored = rig_new();
    for (moe4_projection p = 0; p < MOE4_PROJECTION_COUNT; p++)
        for (int e = 0; e < RIG_EXPERTS; e++)
            take_weights(&r->routed[p], e, &stored->routed[p], (e + 2) % RIG_EXPERTS);
}

static void clamp(rig *r) {
    r->desc.activation = MOE4_ACTIVATION_CLAMPED_SWIGLU;
    r->desc.activation_limit = r->desc.activation_up_limit = 1.5f;
}

static void drop_clamp_of_up(rig *r) {
    r->desc.activation_up_limit = INFINITY;
}

static void add_bias_times(rig *r, float times) {
    float *bias = test_alloc(RIG_HIDDEN * sizeof *bias);
    const float **entries = test_alloc(RIG_EXPERTS * sizeof *entries);
    for (int i = 0; i < RIG_HIDDEN; i++)
        bias[i] = times * (float)(i * i % 7 - 2) / 16;
    for (int e = 0; e < RIG_EXPERTS; e++)
        entries[e] = bias;
    r->routed[MOE4_DOWN].bank.biases = entries;
}

static void add_bias(rig *r) {
    add_bias_times(r, 1);
}

static void add_bias_on_four_ranks(rig *r) {
    add_bias_times(r, 4);
}

static void take_gelu(rig *r) {
    r->desc.activation = MOE4_ACTIVATION_GELU_TANH;
}

static void skip_normalizing(rig *r) {
    r->router.normalize = 0;
}

static void drop_last_block_of_down(rig *r) {
    const size_t blocks = RIG_INTERMEDIATE / 16;
    for (int e = 0; e < RIG_EXPERTS; e++)
        for (size_t row = 1; row <= RIG_HIDDEN; row++)
            r->routed[MOE4_DOWN].scales[e][row * blocks - 1] = 0;
}

static void weigh_inputs(rig *r) {
    r->desc.weights_scale_input = 1;
}

static void scale_output(rig *r) {
    r->router.scale = 2.5f;
}

static void double_two_experts(rig *r) {
    r->routed[MOE4_DOWN].global_scales[1] *= 2;
    r->routed[MOE4_DOWN].global_scales[4] *= 3;
}

static const struct {
    const char *name, *fault, *text;
    void (*plant)(rig *r);
    void (*prepare)(rig *r); /* the model too; may be NULL */
} FAULTS[] = {
    {"gate_up", "gate_up_swapped", "gate and up are swapped", .plant = swap_gate_and_up},
    {"nibbles", "nibbles_swapped", "swapped, in every projection", .plant = swap_nibbles},
    {"reciprocal", "reciprocal_global_scale", "reciprocal, in down", .plant = invert_global_scales},
    {"no_global", "missing_global_scale", "left out, in down", .plant = omit_global_scales},
    {"of_gate", "shared_global_scale", "up takes gate's", .plant = give_up_the_scales_of_gate},
    {"of_first", "shared_global_scale", "the first one's", .plant = give_all_the_first_scale},
    {"tiled", "scales_read_tiled", "tiles, in down", .plant = read_tiled},
    {"untiled", "scales_read_untiled", "rows, in gate and up", .plant = read_untiled},
    {"gelu", "wrong_activation", "is gelu_tanh, but the model's is silu", .plant = take_gelu},
    {"raw_weights", "weights_not_renormalized", "not divided", .plant = skip_normalizing},
    {"tail", "dropped_tail", "down leave out the last 16 of 80", .plant = drop_last_block_of_down},
    {"weighed_input", "weights_on_wrong_side", "inputs, not their outputs", .plant = weigh_inputs},
    {"scaled", "output_scale", "every routed expert gives 2.", .plant = scale_output},
    {"two_experts", "expert_scale", "2 experts are each off", .plant = double_two_experts},
    {"transposed", "scales_transposed", "columns are read as rows, in down",
     .plant = transpose_scales_of_down},
    {"one_up", "another_experts_weights", "expert 3 has the weights of expert 5, in up",
     .plant = give_one_expert_anothers_up},
    {"shifted", "another_experts_weights", "expert e + 2, modulo 6, in every projection",
     .plant = shift_experts},
    {"interleaved", "gate_up_interleaved", "two halves, but are read as interleaved",
     read_as_interleaved, give_up_the_scales_of_gate},
    {"no_clamp", "dropped_clamp", "lacks its limit of 1.5 on up", drop_clamp_of_up, clamp},
    {"bias", "bias_on_every_rank", "added 4 times", add_bias_on_four_ranks, add_bias},
};

static const char *fault_row_name(int row) {
    static char name[64];
    (void)snprintf(name, sizeof name, "%s_%s", FAULTS[row / 2].name, row % 2 ? "w4a4" : "w4a16");
    return name;
}

TEST_ROWS(judge_faults, are_named, 2 * MOE4_COUNT_OF(FAULTS), fault_row_name) {
    rig *truth = rig_new(), *faulty = rig_new();
    faulty->desc.variant = row % 2 ? "w4a4" : "w4a16";
    if (FAULTS[row / 2].prepare) {
        FAULTS[row / 2].prepare(truth);
        FAULTS[row / 2].prepare(faulty);
    }
    FAULTS[row / 2].plant(faulty);
    moe4_judgement_info info = test_judge(rig_args(truth, rig_run(faulty)));
    CHECK_RULING(info, MOE4_RULING_WRONG, FAULTS[row / 2].fault);
    CHECK_CONTAINS(info.text, FAULTS[row / 2].text);
    CHECK_EQUAL(info.activation_bits, row % 2 ? 4 : 16);
}

TEST(judge_faults, two_percent_in_one_expert) {
    for (int e = 0; e < RIG_EXPERTS; e++) {
        rig *faulty = rig_new();
        faulty->routed[MOE4_DOWN].global_scales[e] *= e % 2 ? 1.02f : 0.98f;
        moe4_judgement_info info = test_judge(rig_args(rig_new(), rig_run(faulty)));
        CHECK_RULING(info, MOE4_RULING_WRONG, "expert_scale");
        CHECK_CONTAINS(info.text,
                       test_format("wrong: expert %d gives %s", e, e % 2 ? "1.0" : "0.9"));
    }
}

TEST(judge_faults, wrong_channels) {
    rig *r = rig_run(rig_new());
    for (int token = 0; token < RIG_TOKENS; token++)
        r->y[token * RIG_HIDDEN + 77] *= 1.1f;
    moe4_judgement_info info = test_judge(rig_args(r, r));
    CHECK_RULING(info, MOE4_RULING_WRONG, "wrong_channel");
    CHECK_CONTAINS(info.text, "all is right but channel 77");
    CHECK_CONTAINS(info.json, "\"channels_off\": [77]");

    for (int i = 15; i < RIG_VALUES; i += 16)
        r->y[i] = 0;
    info = test_judge(rig_args(r, r));
    CHECK_RULING(info, MOE4_RULING_WRONG, "wrong_channel");
    CHECK_CONTAINS(info.text, "11 of 160 off: 15, 31, 47, 63, 77, 79, 95, 111 and 3 more");
}

static void swap_rows(rig *r, int a, int b) {
    for (int i = 0; i < RIG_HIDDEN; i++) {
        float value = r->y[a * RIG_HIDDEN + i];
        r->y[a * RIG_HIDDEN + i] = r->y[b * RIG_HIDDEN + i];
        r->y[b * RIG_HIDDEN + i] = value;
    }
}

TEST(judge_faults, swapped_tokens) {
    rig *r = rig_run(rig_new());
    swap_rows(r, 4, 17);
    moe4_judgement_info info = test_judge(rig_args(r, r));
    CHECK_RULING(info, MOE4_RULING_WRONG, "tokens_swapped");
    CHECK_CONTAINS(info.text, "wrong: tokens 4 and 17 are swapped");
    swap_rows(r, 4, 9);
    CHECK_CONTAINS(test_judge(rig_args(r, r)).text,
                   "wrong: 3 tokens are out of order: row 4 of y is token 9's");
    memcpy(r->y + 9 * RIG_HIDDEN, r->y + 4 * RIG_HIDDEN, RIG_HIDDEN * sizeof *r->y);
    CHECK_RULING(test_judge(rig_args(r, r)), MOE4_RULING_WRONG, NULL);
}

TEST(judge_faults, one_dropped_route) {
    rig *r = rig_new();
    rig_route(r);
    r->weights[9 * RIG_TOP_K + 1] = 0;
    rig_run_on_routes(r);
    moe4_judgement_info info = test_judge(rig_args(r, r));
    CHECK_RULING(info, MOE4_RULING_WRONG, "dropped_route");
    CHECK_CONTAINS(info.text, "1 of 24 off: 9\n");
    CHECK_CONTAINS(info.text, test_format("token 9: expert %d gives ", r->ids[9 * RIG_TOP_K + 1]));
}

TEST(judge_faults, weights_in_the_wrong_slots) {
    rig *r = rig_new();
    rig_route(r);
    for (int i = 0; i < RIG_ROUTES; i++)
        r->weights[i] = 1 - r->weights[i];
    rig_run_on_routes(r);
    CHECK_RULING(test_judge(rig_args(r, r)), MOE4_RULING_WRONG, "route_weights");
}

TEST(judge_faults, the_shared_expert) {
    rig *with = rig_new();
    with->desc.shared = &with->shared;
    rig *without = rig_run(rig_new());
    moe4_judge_args lacking = rig_args(with, without);
    moe4_judge_args having = rig_args(with, rig_run(with));
    CHECK_RULING(test_judge(having), MOE4_RULING_EXACT, NULL);
    CHECK_CONTAINS(test_judge(lacking).text, "wrong: y lacks the shared expert");
    lacking.without_shared = having.without_shared = 1;
    CHECK_RULING(test_judge(lacking), MOE4_RULING_EXACT, NULL);
    CHECK_RULING(test_judge(having), MOE4_RULING_WRONG, "shared_expert");

    without->desc.shared = &without->shared;
    without->of_shared[MOE4_DOWN].global_scales[0] *= 1.5f;
    moe4_judgement_info info = test_judge(rig_args(with, rig_run(without)));
    CHECK_CONTAINS(info.text, "wrong: the shared expert gives 1.");
    CHECK_CONTAINS(info.json, "\"expert\": \"shared\"");
}

TEST(judge_faults, an_unknown_one_is_called_so) {
    rig *r = rig_new();
    r->routed[MOE4_UP].code_entries[3] = r->routed[MOE4_UP].codes[2];
    moe4_judgement_info info = test_judge(rig_args(rig_new(), rig_run(r)));
    CHECK_RULING(info, MOE4_RULING_WRONG, NULL);
    CHECK_CONTAINS(info.text, "wrong: none of the known faults fits");
    CHECK_CONTAINS(info.text, "just those that visit expert 3");
    CHECK_EQUAL(info.activation_bits, 16);
}

TEST(judge_faults, of_two_the_larger_is_the_closest) {
    rig *r = rig_new();
    swap_gate_and_up(r);
    r->routed[MOE4_DOWN].global_scales[2] *= 1.2f;
    moe4_judgement_info info = test_judge(rig_args(rig_new(), rig_run(r)));
    CHECK_RULING(info, MOE4_RULING_WRONG, NULL);
    CHECK_CONTAINS(info.text, "Closest     gate and up are swapped; but that leaves");
}
