/* What moe4 explain replays, against the oracle's trace, on seeded layers of every kind. */
#include "cli/explain/explanation.h"
#include "cli/io/elements.h"
#include "common/core/block.h"
#include "cpu/weights.h"
#include "tests/cli/support/traces.h"
#include "tests/layer/harness.h"

typedef struct subject {
    const moe4_layer *layer;
    moe4_input token;
    const moe4_block_outputs *trace;
} subject;

static subject subject_of(moe4_case_spec spec, moe4_profile profile) {
    moe4_device *cpu = test_open_cpu(profile);
    const moe4_case *c = generate(spec);
    subject s = {build_layer(cpu, &c->desc),
                 .token = {.tokens = 1,
                           .top_k = c->inputs[MOE4_BLOCK_IDS] ? spec.top_k : 0,
                           .x = c->inputs[MOE4_BLOCK_X],
                           .router_x = c->inputs[MOE4_BLOCK_ROUTER_X],
                           .token_ids = c->inputs[MOE4_BLOCK_TOKEN_IDS],
                           .ids = c->inputs[MOE4_BLOCK_IDS],
                           .weights = c->inputs[MOE4_BLOCK_WEIGHTS]}};
    s.trace = trace_block(s.layer, &s.token, MOE4_SCHEDULE_AUTO, true);
    return s;
}

static void free_explanation(void *explanation) {
    moe4_explanation_free(explanation);
}

static moe4_explanation *new_explanation(void) {
    moe4_explanation *explanation = test_alloc(sizeof *explanation);
    test_defer(free_explanation, explanation);
    return explanation;
}

static moe4_element element_at(const moe4_resolved_operand *stage, int64_t index) {
    int64_t width = stage->shape[stage->rank - 1];
    return (moe4_element){stage->name, stage->rank == 3 ? index / width : MOE4_NO_INDEX,
                          stage->rank > 1 ? index % width : MOE4_NO_INDEX};
}

static int64_t element_count(const moe4_resolved_operand *stage) {
    return (int64_t)stage->bytes * 8 / moe4_dtypes[stage->dtype].bits;
}

/* The stages that end in an operation of their own. */
static bool is_replayed(const subject *s, int operand) {
    return s->trace->tensors[operand] && operand != MOE4_BLOCK_IDS && operand != MOE4_BLOCK_WEIGHTS;
}

static const moe4_explanation *check_element(const subject *s, int operand, int64_t index) {
    const moe4_resolved_operand *stage = &s->trace->signature.operands[operand];
    moe4_explanation *explanation = new_explanation();
    CHECK_OK(moe4_explain(s->layer, &s->token, 0, s->trace, element_at(stage, index), explanation));
    const moe4_part *part = explanation->parts;
    const moe4_operation *last = &part->operations[part->operation_count - 1];
    moe4_tensor traced = {.dtype = stage->dtype, .data = s->trace->tensors[operand]};
    CHECK_TEXT(part->stage, stage->name);
    CHECK_EQUAL(last->dtype, stage->dtype);
    CHECK_EQUAL(last->bits, moe4_element_bits(&traced, (size_t)index));
    return explanation;
}

/* The first and the last element of each stage, and one that the seed chooses. */
static void check_every_stage(moe4_case_spec spec, moe4_profile profile) {
    subject s = subject_of(spec, profile);
    for (int operand = 0; operand < MOE4_MAX_OPERANDS; operand++) {
        if (!is_replayed(&s, operand))
            continue;
        int64_t count = element_count(&s.trace->signature.operands[operand]);
        const int64_t indices[] = {0, count - 1, (int64_t)(spec.seed * 37 + 11) % count};
        for (size_t i = 0; i < MOE4_COUNT_OF(indices); i++)
            moe4_explanation_free((moe4_explanation *)check_element(&s, operand, indices[i]));
    }
}

/* Past 512 columns, lanes of 16 take a second turn. */
static const moe4_case_spec ROUTED = {.op = MOE4_OP_BLOCK_WITH_ROUTES,
                                      .experts = 2,
                                      .hidden = 528,
                                      .intermediate = 16,
                                      .tokens = 1,
                                      .top_k = 2};

TEST_ROWS(explain, replays_the_oracles_bits, kind_count(), kind_name) {
    for (int values = 0; values < MOE4_VALUE_KIND_COUNT; values++) {
        moe4_case_spec spec = ROUTED;
        spec.hidden = values == MOE4_VALUES_ORDINARY || values == MOE4_VALUES_WIDE ? 528 : 48;
        spec.values = (moe4_value_kind)values;
        spec.seed = (uint64_t)row + (uint64_t)values;
        spec.bias = spec.seed % 2;
        spec.activation = (moe4_activation)(spec.seed % MOE4_ACTIVATION_COUNT);
        spec.input_scales = (moe4_input_scale_kind)(spec.seed % MOE4_INPUT_SCALE_KIND_COUNT);
        check_every_stage(of_kind(spec, row), (moe4_profile)(spec.seed % MOE4_PROFILE_COUNT));
    }
}

static const char *scaling_name(int row) {
    return test_format("%s_%s", row % 2 ? "w4a8" : "w8a8", moe4_input_scaling_names[row / 2]);
}

static moe4_case_spec with_scaling(int row) {
    moe4_case_spec spec = ROUTED;
    const moe4_variant *variant = NULL;
    CHECK_OK(moe4_find_variant(row % 2 ? "w4a8" : "w8a8", &variant));
    moe4_spec_set_variant(&spec, variant);
    spec.hidden = 272;
    spec.input_scaling = spec.down_scaling = (moe4_input_scaling)(row / 2);
    spec.input_scales = MOE4_INPUT_SCALES_DISTINCT;
    moe4_spec_fit(&spec);
    return spec;
}

TEST_ROWS(explain, replays_segments, 2 * MOE4_SCALING_COUNT, scaling_name) {
    for (int values = 0; values < MOE4_VALUE_KIND_COUNT; values++) {
        moe4_case_spec spec = with_scaling(row);
        spec.values = (moe4_value_kind)values;
        spec.seed = (uint64_t)row + (uint64_t)values;
        spec.weights_scale_input = spec.bias = spec.seed % 2;
        check_every_stage(spec, (moe4_profile)(spec.seed % MOE4_PROFILE_COUNT));
    }
}

TEST_ROWS(explain, the_exact_value_has_every_scale, 2 * MOE4_SCALING_COUNT, scaling_name) {
    subject s = subject_of(with_scaling(row), MOE4_PROFILE_SM90);
    const moe4_part *part = check_element(&s, MOE4_BLOCK_G + MOE4_STAGE_U, 5)->parts;
    double *weights = test_alloc((size_t)part->sum.columns * sizeof *weights), expected = 0;
    moe4_bank_dequantize_row(&s.layer->banks[MOE4_UP], part->expert, 5, weights);
    for (int64_t k = 0; k < part->sum.columns; k++)
        expected += weights[k] * part->sum.products[k].input * part->sum.products[k].input_scale;
    double exact = part->operations[part->operation_count - 1].exact;
    CHECK_THAT(fabs(exact - expected) < 1e-11 * fabs(exact), "%.17g, not %.17g", exact, expected);
}

static const char *router_name(int row) {
    return moe4_router_kind_names[row];
}

enum { BLOCK_SHARED_KINDS = MOE4_SHARED_GATED + 1 }; /* the others differ only in their width */

static moe4_case_spec block_spec(moe4_router_kind router, int number) {
    moe4_case_spec spec = {.op = MOE4_OP_BLOCK,
                           .block = {router, (moe4_shared_kind)(number % BLOCK_SHARED_KINDS),
                                     (moe4_format)((number + (int)router) % MOE4_FORMAT_COUNT),
                                     .latent = number % 2},
                           .experts = 8,
                           .hidden = 32,
                           .intermediate = 16,
                           .tokens = 1,
                           .top_k = 3,
                           .seed = (uint64_t)number};
    moe4_spec_fit(&spec);
    return spec;
}

TEST(explain, replays_an_f32_router) {
    moe4_case_spec spec = block_spec(MOE4_ROUTER_SIGMOID_BIASED, 0);
    spec.block.format = MOE4_FORMAT_F32;
    spec.hidden = 144;
    check_every_stage(spec, MOE4_PROFILE_SM90);
    check_every_stage(spec, MOE4_PROFILE_SM80);
}

TEST_ROWS(explain, replays_a_whole_block, MOE4_ROUTER_KIND_COUNT, router_name) {
    for (int number = 0; number < 2 * BLOCK_SHARED_KINDS; number++) {
        moe4_case_spec spec = block_spec((moe4_router_kind)row, number);
        moe4_spec_set_variant(&spec, &moe4_variants[(row + number) % moe4_variant_count]);
        moe4_spec_fit(&spec);
        check_every_stage(spec, MOE4_PROFILE_SM90);
    }
}

TEST(explain, replays_every_set_of_norms) {
    for (unsigned norms = 1; norms < 1u << MOE4_NORM_COUNT; norms++) {
        for (int latent = 0; latent < 2; latent++) {
            moe4_case_spec spec = block_spec(MOE4_ROUTER_SIGMOID_BIASED, 2 * (int)norms + latent);
            spec.block.norms = norms;
            check_every_stage(spec, MOE4_PROFILE_SM90);
        }
    }
}

/* An f32 weight takes a few roundings, of which exp's is the largest. */
TEST_ROWS(explain, exact_weights_are_the_routers, MOE4_ROUTER_KIND_COUNT, router_name) {
    subject s = subject_of(block_spec((moe4_router_kind)row, 0), MOE4_PROFILE_SM90);
    const moe4_explanation *explanation = check_element(&s, MOE4_BLOCK_Y, 0);
    for (int slot = 0; slot < explanation->top_k; slot++) {
        const moe4_explained_route *route = &explanation->routes[slot];
        CHECK_EQUAL(route->expert, ((int32_t *)s.trace->tensors[MOE4_BLOCK_IDS])[slot]);
        CHECK(route->expert != explanation->runner_up.expert);
        CHECK(fabs(route->weight - route->exact_weight) <= 0x1p-19 * fabs(route->exact_weight));
    }
}

/* g has no rounding before it, so two float64 sums in different orders must agree. */
TEST_ROWS(explain, the_exact_value_is_float64s, kind_count(), kind_name) {
    moe4_case_spec spec = of_kind(ROUTED, row);
    subject s = subject_of(spec, MOE4_PROFILE_SM90);
    const moe4_part *part = check_element(&s, MOE4_BLOCK_G + MOE4_STAGE_U, 21)->parts;
    double exact = part->operations[part->operation_count - 1].exact;
    bool rounds_input =
        moe4_variant_quantizes_inputs(moe4_spec_variant(&spec)) || spec.weights_scale_input;
    CHECK(part->has_reference);
    CHECK_THAT((fabs(exact - part->reference) < 1e-11 * fabs(exact)) == !rounds_input,
               "%.17g beside %.17g", exact, part->reference);
}

TEST(explain, a_trace_with_another_bit_is_noticed) {
    subject s = subject_of(block_spec(MOE4_ROUTER_RMS_SOFTMAX, 5), MOE4_PROFILE_SM90);
    for (int operand = 0; operand < MOE4_MAX_OPERANDS; operand++) {
        if (!is_replayed(&s, operand))
            continue;
        const moe4_resolved_operand *stage = &s.trace->signature.operands[operand];
        uint8_t *lowest_byte = s.trace->tensors[operand];
        moe4_explanation *explanation = new_explanation();
        *lowest_byte ^= 1;
        CHECK_FAILS(moe4_explain(s.layer, &s.token, 0, s.trace, element_at(stage, 0), explanation),
                    MOE4_ERROR_UNSUPPORTED, test_format("the replay of %s gives", stage->name));
        CHECK(explanation->disagrees);
        *lowest_byte ^= 1;
    }
}

TEST(explain, takes_the_most_routes) {
    moe4_case_spec spec = block_spec(MOE4_ROUTER_RMS_SOFTMAX, 5);
    spec.experts = spec.top_k = MOE4_MAX_TOP_K;
    CHECK_OK(moe4_find_variant("w4a4", &spec.variant));
    check_every_stage(spec, MOE4_PROFILE_SM90);
}
