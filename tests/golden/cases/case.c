#include "common/numeric/mxfp4_fold.h"
#include "golden/cases/catalog.h"
#include "golden/cases/random.h"
#include "tests/golden/support.h"

#include <math.h>

static const char *digest_of(const moe4_case *c) {
    json_t *digests;
    moe4_digest digest;
    CHECK_OK(moe4_digest_inputs(c, &digests));
    CHECK_OK(moe4_golden_set_digest(digests, &digest));
    json_decref(digests);
    return test_format("%s", digest.text);
}

/* Goldens and saved cases depend on these bytes. If this fails, undo the change to the generator.
 */
TEST(case, generator_1_never_changes) {
    static const struct {
        moe4_op op;
        moe4_format format;
        const char *digest;
    } pins[] = {
        {MOE4_OP_FORWARD, MOE4_FORMAT_NVFP4, "843a339cd0df5d2c0f7116e829234f7e"},
        {MOE4_OP_FORWARD, MOE4_FORMAT_BF16, "79fbd751fbd975543405186a8d71e237"},
        {MOE4_OP_COMBINE, MOE4_FORMAT_NVFP4, "13a681ac64b195c2c4e11400aaab1005"},
        {MOE4_OP_STEP_BF16, MOE4_FORMAT_NVFP4, "4f88a8f38c2feac2636bf6d1ffa21f09"},
        {MOE4_OP_STEP_F16, MOE4_FORMAT_NVFP4, "ee9c50e2d05873dc0280799dca823203"},
    };
    for (size_t i = 0; i < MOE4_COUNT_OF(pins); i++) {
        moe4_case_spec spec = test_small_spec(pins[i].op);
        moe4_digest all = {""};
        spec.gate_up_format = spec.down_format = pins[i].format;
        spec.bias = true;
        spec.first_expert = 7;
        for (spec.values = 0; spec.values <= MOE4_VALUES_ZERO_TIMES_HUGE; spec.values++) {
            spec.routes = spec.values % (MOE4_ROUTES_REPEATED + 1);
            spec.seed = UINT64_MAX - spec.values;
            const char *chained = test_format("%s%s", all.text, digest_of(test_seeded_case(spec)));
            all = moe4_digest_bytes(chained, strlen(chained));
        }
        CHECK_TEXT(all.text, pins[i].digest);
    }
}

TEST(case, the_stream_is_splitmix64) {
    CHECK(moe4_random_at(0, 0) == 0xe220a8397b1dcdafu);
    CHECK(moe4_random_at(0, 1) == 0x6e789e6aa1b965f4u);
}

static const char *separating_operator(int row) {
    return moe4_op_separates_tokens((moe4_op)row) ? test_operator_name(row) : NULL;
}

TEST_ROWS(case, a_token_does_not_depend_on_the_count, MOE4_OP_COUNT, separating_operator) {
    const int64_t tokens[] = {11, 12, 13};
    for (moe4_value_kind kind = 0; kind < MOE4_VALUE_KIND_COUNT; kind++) {
        moe4_case_spec spec = test_small_spec((moe4_op)row);
        moe4_case selected;
        spec.values = kind;
        spec.routes = kind % MOE4_ROUTE_KIND_COUNT;
        CHECK_OK(moe4_case_select(test_seeded_case(spec), tokens, 3, &selected));
        const char *digest = digest_of(&selected);
        moe4_case_free(&selected);
        spec.first_token = 11;
        spec.tokens = 3;
        CHECK_TEXT(digest_of(test_seeded_case(spec)), digest);
    }
}

TEST(case, another_seed_changes_every_input) {
    moe4_case_spec spec = test_small_spec(MOE4_OP_FORWARD);
    json_t *one, *two, *digest;
    const char *name;
    CHECK_OK(moe4_digest_inputs(test_seeded_case(spec), &one));
    spec.seed++;
    CHECK_OK(moe4_digest_inputs(test_seeded_case(spec), &two));
    CHECK_EQUAL(json_object_size(one), 7);
    json_object_foreach(one, name, digest)
        CHECK_EQUAL(json_equal(digest, json_object_get(two, name)), strcmp(name, "layer") == 0);
    json_decref(one);
    json_decref(two);
}

TEST(case, strides_move_the_weights_and_change_no_bit) {
    moe4_case_spec spec = test_small_spec(MOE4_OP_FORWARD);
    moe4_comparison comparison;
    spec.down_format = MOE4_FORMAT_BF16;
    const moe4_case *plain = test_seeded_case(spec);
    spec.strided = true;
    const moe4_case *strided = test_seeded_case(spec);
    CHECK((uintptr_t)strided->desc.down->weights[0] % 2 == 1);
    CHECK(strided->desc.gate->scale_stride > 176 / 16);
    CHECK_TEXT(digest_of(strided), digest_of(plain));
    CHECK(moe4_compare(test_oracle_result(plain), test_oracle_result(strided), NULL, &comparison));
}

TEST(case, inputs_can_be_given_or_generated_on_a_borrowed_layer) {
    moe4_case_spec spec = test_small_spec(MOE4_OP_FORWARD);
    const moe4_case *whole = test_seeded_case(spec);
    moe4_case c;
    spec.hidden = spec.experts = 0;
    CHECK_OK(moe4_case_generate_inputs(&spec, &whole->desc, &c));
    CHECK_TEXT(digest_of(&c), digest_of(whole));
    moe4_case_free(&c);
    CHECK_OK(moe4_case_from_inputs(&whole->desc, 19, 3, whole->inputs[MOE4_LAYER_X],
                                   whole->inputs[MOE4_LAYER_IDS], whole->inputs[MOE4_LAYER_WEIGHTS],
                                   &c));
    CHECK_TEXT(digest_of(&c), digest_of(whole));
    moe4_case_free(&c);
    CHECK_FAILS(moe4_case_select(whole, (int64_t[]){19}, 1, &c), MOE4_ERROR_ARGUMENT, "token 19");
}

TEST(case, every_kind_makes_layers_that_are_accepted) {
    moe4_case_spec spec = {
        .bias = true, .top_k = 1, .experts = 512, .hidden = 16, .intermediate = 16};
    for (spec.values = 0; spec.values < MOE4_VALUE_KIND_COUNT; spec.values++) {
        for (int format = 0; format < MOE4_FORMAT_COUNT; format++) {
            spec.gate_up_format = spec.down_format = (moe4_format)format;
            moe4_case_spec fitted = spec;
            moe4_spec_fit(&fitted);
            test_loaded_runner(test_cpu(), test_seeded_case(fitted));
        }
    }
}

TEST(case, every_kind_makes_layers_that_recipes_with_e4m3_inputs_accept) {
    moe4_case_spec spec = {.top_k = 1, .experts = 8, .hidden = 288, .intermediate = 64};
    for (int variant = 0; variant < moe4_variant_count; variant++) {
        moe4_spec_set_variant(&spec, &moe4_variants[variant]);
        for (int turn = 0; moe4_spec_has_e4m3_inputs(&spec) && turn < 78; turn++, spec.seed++) {
            spec.values = (moe4_value_kind)(turn % MOE4_VALUE_KIND_COUNT);
            spec.input_scales = (moe4_input_scale_kind)(turn % MOE4_INPUT_SCALE_KIND_COUNT);
            spec.fp8_scales = (moe4_fp8_scale_kind)(turn % MOE4_FP8_SCALE_KIND_COUNT);
            spec.input_scaling = spec.down_scaling = MOE4_SCALING_STATIC;
            spec.mixes_fp8_scales = turn % 2;
            test_loaded_runner(test_cpu(), test_seeded_case(spec));
        }
    }
}

TEST(case, mxfp4_for_w4a8_has_every_drop_that_folds_and_zero_blocks_above_the_top) {
    enum { ROWS = 64, BLOCKS = 16 };
    moe4_case_spec spec = {.values = MOE4_VALUES_WIDE,
                           .top_k = 1,
                           .experts = 1,
                           .hidden = BLOCKS * MOE4_MXFP4_BLOCK,
                           .intermediate = ROWS};
    CHECK_OK(moe4_find_variant("w4a8", &spec.variant));
    moe4_spec_set_variant(&spec, spec.variant);
    const moe4_bank *up = test_seeded_case(spec)->desc.up;
    const uint8_t *codes = up->weights[0], *scales = up->scales[0];
    unsigned drops = 0, zeros_above = 0;
    for (int r = 0; r < ROWS; r++) {
        uint8_t top = moe4_mxfp4_top_scale(codes, scales, up->columns);
        for (int block = 0; block < BLOCKS; block++, codes += MOE4_MXFP4_BLOCK / 2, scales++)
            if (moe4_mxfp4_block_is_zero(codes))
                zeros_above += *scales > top;
            else
                drops |= 1u << moe4_fold_drop(top, *scales);
    }
    CHECK_EQUAL(drops, (1u << MOE4_FOLD_ONLY_ZERO) - 1);
    CHECK(zeros_above > 0);
}

TEST(case, a_size_past_its_limit_is_refused_by_name) {
    moe4_case_spec spec = test_small_spec(MOE4_OP_FORWARD);
    moe4_case c;
    spec.first_expert = INT32_MAX - 3;
    CHECK_FAILS(moe4_case_generate(&spec, &c), MOE4_ERROR_ARGUMENT, "first_expert");
    spec.intermediate = 24;
    CHECK_FAILS(moe4_case_generate(&spec, &c), MOE4_ERROR_ARGUMENT, "intermediate");
    spec.top_k = 65;
    CHECK_FAILS(moe4_case_generate(&spec, &c), MOE4_ERROR_ARGUMENT, "top_k");
}

typedef struct route_census {
    int loads[16]; /* of each expert */
    int busiest, idle, repeats, absent, absent_with_nan;
    bool lowest, highest;
} route_census;

static route_census count_routes(moe4_route_kind routes) {
    moe4_case_spec spec = {.routes = routes,
                           .tokens = 400,
                           .top_k = 4,
                           .experts = 16,
                           .first_expert = 100,
                           .hidden = 16,
                           .intermediate = 16};
    const moe4_case *c = test_seeded_case(spec);
    const int32_t *ids = c->inputs[MOE4_LAYER_IDS];
    const float *weights = c->inputs[MOE4_LAYER_WEIGHTS];
    route_census census = {0};
    for (int route = 0; route < 1600; route++) {
        bool held = ids[route] >= 100 && ids[route] < 116;
        if (held)
            census.loads[ids[route] - 100]++;
        census.absent += !held;
        census.absent_with_nan += !held && isnan(weights[route]);
        census.lowest |= ids[route] == INT32_MIN;
        census.highest |= ids[route] == INT32_MAX;
        for (int earlier = route / 4 * 4; earlier < route; earlier++)
            census.repeats += held && ids[earlier] == ids[route];
    }
    for (int expert = 0; expert < 16; expert++) {
        census.idle += census.loads[expert] == 0;
        if (census.loads[expert] > census.busiest)
            census.busiest = census.loads[expert];
    }
    return census;
}

TEST(case, routes_are_of_their_kind) {
    route_census uniform = count_routes(MOE4_ROUTES_UNIFORM);
    route_census skipped = count_routes(MOE4_ROUTES_SKIPPED);
    CHECK(uniform.busiest < 140 && !uniform.idle && !uniform.repeats && !uniform.absent);
    CHECK(skipped.absent > 400 && skipped.absent < 1000 && skipped.absent_with_nan > 20);
    CHECK(skipped.lowest && skipped.highest);
    CHECK(count_routes(MOE4_ROUTES_SKEWED).busiest > 300);
    CHECK_EQUAL(count_routes(MOE4_ROUTES_EMPTY).idle, 12);
    CHECK_EQUAL(count_routes(MOE4_ROUTES_ONE_EXPERT).busiest, 1600);
    CHECK(count_routes(MOE4_ROUTES_REPEATED).repeats > 400);
}

TEST(case, a_sample_ascends_from_the_first_token_to_the_last) {
    const int64_t counts[] = {1, 255, 256, 257, 8192, MOE4_MAX_TOKENS};
    int64_t sample[256];
    for (size_t i = 0; i < MOE4_COUNT_OF(counts); i++) {
        int64_t taken = moe4_sample_tokens(counts[i], 256, sample);
        CHECK_EQUAL(taken, counts[i] < 256 ? counts[i] : 256);
        CHECK_EQUAL(sample[0], 0);
        CHECK_EQUAL(sample[taken - 1], counts[i] - 1);
        for (int64_t t = 1; t < taken; t++)
            CHECK(sample[t] > sample[t - 1]);
    }
}

static moe4_status check_round_trip(void *names, const moe4_golden_source *source) {
    moe4_case_spec spec;
    char name[MOE4_SPEC_NAME_SIZE];
    json_t *object = moe4_spec_to_json(&source->spec);
    CHECK_OK(moe4_spec_from_json(object, &spec));
    moe4_spec_name(&spec, name);
    CHECK_TEXT(name, source->name);
    CHECK_THAT(!json_object_get(names, name), "%s comes twice", name);
    json_object_set_new(names, name, object);
    return MOE4_OK;
}

TEST(spec, every_built_in_case_has_its_own_name_and_survives_json) {
    json_t *names = test_parse_json("{}");
    CHECK_OK(moe4_catalog_walk(check_round_trip, names));
    CHECK(json_object_get(
        names, "forward/w4a16/nvfp4+nvfp4/gelu_tanh/T8,k8,E128,H2816,I704/uniform/ordinary/seed1"));
    CHECK(json_object_get(names, "step_f16/T5/any_bits/seed1"));
}

TEST(spec, bad_json_is_refused_by_name) {
    static const struct {
        const char *patch;
        moe4_status status;
        const char *message;
    } cases[] = {
        {"{\"generator\": 2}", MOE4_ERROR_UNSUPPORTED, "generator 2"},
        {"{\"generator\": null}", MOE4_ERROR_FILE, "version"},
        {"{\"seed\": \"-1\"}", MOE4_ERROR_FILE, "seed"},
        {"{\"seed\": \"18446744073709551616\"}", MOE4_ERROR_FILE, "seed"},
        {"{\"values\": \"odd\"}", MOE4_ERROR_ARGUMENT, "'odd'; known: ordinary, scales"},
        {"{\"experts\": 4294967297}", MOE4_ERROR_ARGUMENT, "experts"},
        {"{\"hidden\": 16.0}", MOE4_ERROR_FILE, "hidden"},
        {"{\"first_token\": -1}", MOE4_ERROR_ARGUMENT, "first_token"},
        {"{\"layer\": {}}", MOE4_ERROR_FILE, "variant"},
    };
    for (size_t i = 0; i < MOE4_COUNT_OF(cases); i++) {
        moe4_case_spec spec = test_small_spec(MOE4_OP_FORWARD);
        json_t *object = test_parse_json(cases[i].patch);
        json_object_update_missing_new(object, moe4_spec_to_json(&spec));
        CHECK_FAILS(moe4_spec_from_json(object, &spec), cases[i].status, cases[i].message);
    }
}
