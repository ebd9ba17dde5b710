/* The runner, the comparison and the crosscheck notice what a faulty device does. */
#include "golden/crosscheck.h"
#include "tests/golden/support.h"

static const moe4_run_options tapped = {.taps = true};

static void write_past_y(const moe4_call *call) {
    ((uint16_t *)call->tensors[MOE4_LAYER_Y])[call->dims[MOE4_DIM_TOKENS] * 176 + 1] = 0;
}

static void write_before_x(const moe4_call *call) {
    ((uint8_t *)call->tensors[MOE4_LAYER_X])[-3] = 0;
}

static void write_before_h(const moe4_call *call) {
    ((uint8_t *)call->tensors[MOE4_LAYER_H])[-1] = 0;
}

static void write_past_workspace(const moe4_call *call) {
    memset(call->workspace, 0, call->workspace_bytes + 1);
}

static void change_ids(const moe4_call *call) {
    ((int32_t *)call->tensors[MOE4_LAYER_IDS])[2]++;
}

static const struct {
    void (*fault)(const moe4_call *call);
    const char *damage;
} damages[] = {
    {test_no_fault, ""},
    {write_past_y, "a write past the end of y, at byte +2"},
    {write_before_x, "a write before the start of x, at byte -3"},
    {write_before_h, "a write before the start of h, at byte -1"},
    {write_past_workspace, "a write past the end of the workspace, at byte +0"},
    {change_ids, "the input ids was changed"},
};

/* A large arena is filled and read back in another way than a small one. */
TEST(runner, names_what_a_call_damaged) {
    const moe4_case *c = test_seeded_case(test_small_spec(MOE4_OP_FORWARD));
    const moe4_result *expected = test_oracle_result(c);
    for (size_t workspace = 100; workspace <= 10000000; workspace *= 100000) {
        for (size_t i = 0; i < MOE4_COUNT_OF(damages); i++) {
            moe4_runner *runner =
                test_loaded_runner(test_device_with_fault(damages[i].fault, workspace), c);
            const moe4_result *result = test_run_case(runner, c, tapped);
            moe4_comparison comparison;
            char text[MOE4_DIFFERENCE_SIZE];
            CHECK_EQUAL(moe4_compare(expected, result, NULL, &comparison), i == 0);
            moe4_comparison_describe(&comparison, text);
            CHECK_TEXT(text, damages[i].damage);
        }
    }
}

static moe4_call last_call;
static uint8_t last_poison;

static void remember_call(const moe4_call *call) {
    last_call = *call;
    last_poison = ((const uint8_t *)call->workspace)[call->workspace_bytes - 1];
}

TEST(runner, gives_the_least_that_a_device_asks_for) {
    const moe4_case *c = test_seeded_case(test_small_spec(MOE4_OP_FORWARD));
    moe4_runner *runner = test_loaded_runner(test_device_with_fault(remember_call, 1000), c);
    for (int flip = 0; flip <= 0x0f; flip += 0x0f) {
        const void *arena = runner->arena;
        const moe4_result *result =
            test_run_case(runner, c, (moe4_run_options){.poison_flip = (uint8_t)flip});
        CHECK(!arena || runner->arena == arena);
        CHECK_EQUAL(last_poison, 0xff ^ flip);
        CHECK_EQUAL(last_call.workspace_bytes, 1000);
        CHECK_EQUAL(((uintptr_t)last_call.tensors[MOE4_LAYER_X] - (uintptr_t)runner->arena) % 32,
                    16);
        CHECK(!last_call.tensors[MOE4_LAYER_H] && !result->outputs[MOE4_LAYER_H]);
    }
}

TEST_ROWS(runner, both_memory_modes_agree, MOE4_OP_COUNT, test_operator_name) {
    moe4_case_spec spec = test_small_spec((moe4_op)row);
    for (spec.tokens = 0; spec.tokens <= 150; spec.tokens += 150) {
        const moe4_case *c = test_seeded_case(spec);
        moe4_runner *exact = test_loaded_runner(test_cpu(), c);
        moe4_comparison comparison;
        exact->memory = MOE4_MEMORY_EXACT;
        CHECK(moe4_compare(test_oracle_result(c), test_run_case(exact, c, tapped), NULL,
                           &comparison));
        CHECK(!exact->arena);
    }
}

TEST(compare, counts_and_places_the_differences) {
    const moe4_case *c = test_seeded_case(test_small_spec(MOE4_OP_FORWARD));
    moe4_result *expected = test_oracle_result(c), *actual = test_oracle_result(c);
    moe4_comparison comparison;
    char text[MOE4_DIFFERENCE_SIZE];
    ((uint16_t *)expected->outputs[MOE4_LAYER_H])[(4 * 3 + 2) * 80 + 7] = 0x0000;
    ((uint16_t *)actual->outputs[MOE4_LAYER_H])[(4 * 3 + 2) * 80 + 7] = 0x8000;
    ((uint16_t *)actual->outputs[MOE4_LAYER_H])[19 * 3 * 80 - 1] ^= 1;
    ((uint16_t *)actual->outputs[MOE4_LAYER_Y])[0] ^= 1;

    CHECK(!moe4_compare(expected, actual, NULL, &comparison));
    moe4_comparison_describe(&comparison, text);
    CHECK_TEXT(text, "h: 2 of 4560 values differ, first at [4, 2, 7]: expected 0x0000, got 0x8000");
    json_t *stages = moe4_comparison_to_json(&comparison);
    bool as_promised = json_equal(
        json_array_get(stages, 2),
        test_parse_json(
            "{\"stage\": \"h\", \"compared\": 4560, \"differing\": 2, \"first\": "
            "{\"index\": [4, 2, 7], \"expected\": \"0x0000\", \"actual\": \"0x8000\"}}"));
    json_decref(stages);
    CHECK(as_promised);
    CHECK_EQUAL(comparison.stages[4].differing, 1);
}

TEST(compare, results_with_nothing_in_common_are_not_equal) {
    const moe4_result empty = {0};
    moe4_comparison comparison;
    CHECK(!moe4_compare(&empty, &empty, NULL, &comparison));
}

static void spoil_y_without_taps(const moe4_call *call) {
    *(uint16_t *)call->tensors[MOE4_LAYER_Y] ^= !call->tensors[MOE4_LAYER_G];
}

static void spoil_unsampled_token(const moe4_call *call) {
    if (call->schedule == MOE4_SCHEDULE_DECODE && call->dims[MOE4_DIM_TOKENS] > 1)
        ((uint16_t *)call->tensors[MOE4_LAYER_Y])[5 * 176 + 1] ^= 1;
}

static void spoil_single_token(const moe4_call *call) {
    *(uint16_t *)call->tensors[MOE4_LAYER_Y] ^= call->dims[MOE4_DIM_TOKENS] == 1;
}

static void free_crosscheck(void *check) {
    moe4_crosscheck_free(check);
}

TEST(crosscheck, each_pairing_catches_what_the_others_miss) {
    static const struct {
        void (*fault)(const moe4_call *call);
        const char *failure;
    } faults[] = {
        {test_no_fault, "none"},
        {test_fault_in_prefill_h,
         "prefill schedule, against the oracle: h: 1 of 480 values differ, first at [18, 2, 79]"},
        {spoil_y_without_taps, "auto schedule, without taps, against the oracle: y: 1 of 352"},
        {spoil_unsampled_token, "decode schedule, against the first schedule: y: 1 of 3344 values "
                                "differ, first at [5, 1]"},
        {spoil_single_token, "against itself alone: y: 1 of 176 values differ, first at [18, 0]"},
        {write_past_y, "past the end of y"},
    };
    const moe4_case *c = test_seeded_case(test_small_spec(MOE4_OP_FORWARD));
    moe4_runner *oracle = test_loaded_runner(test_cpu(), c);
    for (size_t i = 0; i < MOE4_COUNT_OF(faults); i++) {
        moe4_runner *device = test_loaded_runner(test_device_with_fault(faults[i].fault, 0), c);
        moe4_crosscheck *check = test_alloc(sizeof *check);
        test_defer(free_crosscheck, check);
        CHECK_OK(moe4_crosscheck_run(device, oracle, c, MOE4_EVERY_SCHEDULE, 2, check));
        const char *failure = moe4_crosscheck_failure(check);
        CHECK_CONTAINS(failure ? failure : "none", faults[i].failure);
    }
}
