/* The benchmark's own logic, with the CPU device in the GPU's place. No test looks at a time. */
#include "cli/bench/operators.h"
#include "cli/bench/series.h"
#include "tests/fuzz/faulty_device.h"
#include "tests/support/test.h"

#include <math.h>
#include <stdlib.h>

TEST(bench, needs_a_gpu) {
    test_hide_gpu();
    test_output output = RUN_MOE4("bench");
    CHECK_EXIT(output, MOE4_EXIT_NO_GPU);
    CHECK_CONTAINS(output.err, "no usable GPU");
    CHECK_TEXT(output.out, "");
    CHECK_EXIT(RUN_MOE4("bench", "--operators", "--json"), MOE4_EXIT_NO_GPU);
}

static void check_refused(test_output output, const char *message) {
    CHECK_EXIT(output, MOE4_EXIT_BAD_INPUT);
    CHECK_CONTAINS(output.err, message);
}

TEST(bench, names_a_wrong_option_before_it_looks_for_a_gpu) {
    check_refused(RUN_MOE4("bench", "--shape", "gemma5"), "gemma5");
    check_refused(RUN_MOE4("bench", "--tokens", "0"), "--tokens");
    check_refused(RUN_MOE4("bench", "--format", "nvfp4,affine7"), "affine7");
    check_refused(RUN_MOE4("bench", "--variant", "w4a4,"), "variant");
    check_refused(RUN_MOE4("bench", "--group-size", "48"), "--group-size is 48");
    check_refused(RUN_MOE4("bench", "--variant", "fused", "--format", "bf16"), "--format nvfp4");
    check_refused(RUN_MOE4("bench", "--variant", "w4a8", "--format", "fp8"), "--format mxfp4");
    check_refused(RUN_MOE4("bench", "--input-scaling", "token"), "needs --variant w8a8");
    check_refused(RUN_MOE4("bench", "--variant", "w4a8", "--fp8-scales", "rows"), "--format fp8");
    check_refused(RUN_MOE4("bench", "--operators", "--tokens", "1"), "--operators");
    check_refused(RUN_MOE4("bench", "--operators", "--burst"), "no other option");
    check_refused(RUN_MOE4("bench", "--shape", "mixtral,llama"), "gpt-oss-20b");
    check_refused(RUN_MOE4("bench", "--routes", "uniform,even"), "even");
    check_refused(RUN_MOE4("bench", "--router", "--routes", "skewed"), "no --routes");
    check_refused(RUN_MOE4("bench", "--sweep", "--tokens", "1"), "no --tokens");
    check_refused(RUN_MOE4("bench", "--router", "--variant", "all"), "one variant");
    check_refused(RUN_MOE4("bench", "--activation", "silu,situ"), "soft_capped_silu");
    check_refused(RUN_MOE4("bench", "--shape", "all", "--variant", "fused"), "not mxfp4");
}

TEST(bench, names_wrong_sizes_blocks_and_checkpoints) {
    const char *model = test_project_path("tests/data/granite/checkpoint");
    check_refused(RUN_MOE4("bench", "--experts", "4"), "top-k is 8");
    check_refused(RUN_MOE4("bench", "--hidden", "100"), "is 100");
    check_refused(RUN_MOE4("bench", "--shape", "all", "--top-k", "2"), "one --shape");
    check_refused(RUN_MOE4("bench", "--shared", "f8"), "f8");
    check_refused(RUN_MOE4("bench", "--shared-intermediate", "24"), "the shared expert");
    check_refused(RUN_MOE4("bench", "--router", "--shared-gate"), "need a shared expert");
    check_refused(RUN_MOE4("bench", "--router", "--block"), "no --block");
    check_refused(RUN_MOE4("bench", "--router-kind", "deepseek"), "sigmoid_grouped");
    check_refused(RUN_MOE4("bench", "--router-format", "f16"), "f32");
    check_refused(RUN_MOE4("bench", "--layer", "1"), "need a CHECKPOINT");
    check_refused(RUN_MOE4("bench", "no-such-model"), "no-such-model");
    check_refused(RUN_MOE4("bench", model, "--shared", "bf16"), "has its own");
    check_refused(RUN_MOE4("bench", model, "--layer", "99"), "99");
    check_refused(RUN_MOE4("bench", model, "--block", "--top-k", "1"), "own top-k");
    check_refused(RUN_MOE4("bench", model, "--block"), "gate.weight' is missing");
    test_hide_gpu();
    CHECK_EXIT(RUN_MOE4("bench", model), MOE4_EXIT_NO_GPU);
    CHECK_EXIT(RUN_MOE4("bench", "--experts", "512", "--shared", "bf16"), MOE4_EXIT_NO_GPU);
}

TEST(bench, combines_the_formats_groups_and_variants_that_exist) {
    moe4_layer_bench bench = {0};
    CHECK_OK(moe4_choose_contenders(&bench, "affine4,nvfp4", &(moe4_integer_list){2, {32, 128}},
                                    "selected,w4a16"));
    CHECK_EQUAL(bench.contender_count, 4);
    CHECK_TEXT(bench.contenders[1].variant->name, "reference");
    CHECK_EQUAL(bench.contenders[1].group_size, 0);
    CHECK_EQUAL(bench.contenders[3].format, MOE4_FORMAT_AFFINE4);
    CHECK_EQUAL(bench.contenders[3].group_size, 128);
}

TEST(bench, gives_recipes_with_e4m3_inputs_their_own_format) {
    moe4_layer_bench bench = {.shape_format = MOE4_FORMAT_NVFP4};
    CHECK_OK(moe4_choose_contenders(&bench, NULL, &(moe4_integer_list){1, {64}}, "all"));
    CHECK_EQUAL(bench.contender_count, moe4_variant_count);
    CHECK_OK(moe4_choose_contenders(&bench, NULL, &(moe4_integer_list){1, {64}}, "w8a8"));
    CHECK_EQUAL(bench.contender_count, 1);
    CHECK_EQUAL(bench.contenders[0].format, MOE4_FORMAT_FP8);
}

/* A table and a report, which last until the test ends. */
typedef struct sink {
    FILE *table;
    char *text;
    size_t length;
    moe4_report report;
} sink;

static void close_sink(void *object) {
    sink *out = object;
    fclose(out->table);
    free(out->text);
    moe4_report_free(&out->report);
}

static sink *open_sink(void) {
    sink *out = test_alloc(sizeof *out);
    out->table = open_memstream(&out->text, &out->length);
    CHECK(out->table);
    test_defer(close_sink, out);
    return out;
}

static const json_t *detail(const sink *out, size_t check, const char *key) {
    return json_object_get(json_array_get(out->report.checks, check), key);
}

static sink *bench_small(moe4_layer_bench bench, const char *formats, const char *variants) {
    const moe4_shape shape = {"small",
                              {.experts = 4, .hidden = 64, .intermediate = 32, .top_k = 2}};
    sink *out = open_sink();
    bench.tokens = (moe4_integer_list){2, {1, 5}};
    bench.routes = 1 << MOE4_BENCH_UNIFORM;
    bench.table = out->table;
    bench.report = &out->report;
    CHECK_OK(moe4_choose_contenders(&bench, formats, &(moe4_integer_list){1, {32}}, variants));
    CHECK_OK(moe4_bench_shape(&bench, &shape));
    CHECK_EQUAL(out->report.counts[MOE4_FAILED], 0);
    return out;
}

static sink *bench_small_layers(const char *formats, const char *variants) {
    return bench_small((moe4_layer_bench){.device = test_cpu()}, formats, variants);
}

TEST(bench, gives_each_activation_over_the_silu_of_its_own_format) {
    const moe4_shape shape = {"small",
                              {.experts = 4, .hidden = 64, .intermediate = 32, .top_k = 2}};
    sink *out = open_sink();
    moe4_layer_bench bench = {test_cpu(), .tokens = {1, {3}}, .routes = 1 << MOE4_BENCH_UNIFORM,
                              .table = out->table, .report = &out->report};
    CHECK_OK(moe4_choose_contenders(&bench, "nvfp4,bf16", &(moe4_integer_list){0}, "w4a16"));
    CHECK_OK(moe4_choose_activations(&bench, "soft_capped_silu,silu"));
    CHECK_OK(moe4_bench_shape(&bench, &shape));
    CHECK_EQUAL(out->report.counts[MOE4_PASSED], 4);
    CHECK_TEXT(json_string_value(detail(out, 3, "name")),
               "small/bf16/w4a16/soft_capped_silu/uniform/T3");
    CHECK(json_is_null(detail(out, 2, "over_silu")));
    CHECK(json_real_value(detail(out, 3, "over_silu")) ==
          json_real_value(detail(out, 3, "microseconds")) /
              json_real_value(detail(out, 2, "microseconds")));
    CHECK_CONTAINS(out->text, "\n  over silu ");
}

TEST(bench, names_the_scales_and_leaves_out_what_the_device_lacks) {
    moe4_layer_bench bench = {test_cpu(), .fp8_scales = MOE4_FP8_ROWS,
                              .input_scaling = MOE4_SCALING_STATIC};
    CHECK_CONTAINS(bench_small(bench, "fp8", "w8a8")->text, "fp8,rows/w8a8,static, routes");
    bench.device = test_device_without_fp8();
    sink *out = bench_small(bench, "fp8", "w4a16,w8a8");
    CHECK_EQUAL(out->report.counts[MOE4_PASSED], 2);
    CHECK(!strstr(out->text, "w8a8"));
}

TEST(bench, shows_one_layer_by_tokens) {
    sink *out = bench_small_layers("nvfp4", "w4a16");
    CHECK_CONTAINS(out->text, "nvfp4/w4a16, routes: uniform");
    CHECK_CONTAINS(out->text, "0 of 4096 differ");
    CHECK_TEXT(json_string_value(detail(out, 1, "name")), "small/nvfp4/w4a16/uniform/T5");
    CHECK_CONTAINS(out->text, "over a larger one's: at most");
}

/* Each model's shape at a size that the CPU takes. */
static sink *bench_every_shape(moe4_layer_bench bench) {
    moe4_shape_list all;
    sink *out = open_sink();
    bench.device = test_cpu();
    bench.table = out->table;
    bench.report = &out->report;
    CHECK_OK(moe4_choose_shapes("all", &all));
    CHECK_EQUAL(all.count, 7);
    for (moe4_shape *shape = all.shapes; shape < all.shapes + all.count; shape++) {
        shape->spec.hidden = 64;
        shape->spec.intermediate = 32;
        CHECK_OK(moe4_choose_contenders(&bench, moe4_formats[shape->spec.down_format].name,
                                        &(moe4_integer_list){0}, "w4a16"));
        CHECK_OK(moe4_bench_shape(&bench, shape));
    }
    CHECK_EQUAL(out->report.counts[MOE4_FAILED], 0);
    return out;
}

TEST(bench, counts_only_the_routes_that_a_rank_holds) {
    uint64_t both = 0;
    CHECK_OK(moe4_choose_routes("uniform,skewed", &both));
    sink *out = bench_every_shape((moe4_layer_bench){.tokens = {1, {130}}, .routes = both});
    CHECK_EQUAL(out->report.counts[MOE4_PASSED], 14);
    CHECK_EQUAL(json_real_value(detail(out, 1, "routes_held")), 130 * 8);
    CHECK_TEXT(json_string_value(detail(out, 11, "name")), "deepseek/nvfp4/w4a16/skewed/T130");
    for (size_t check = 10; check < 12; check++) {
        double held = json_real_value(detail(out, check, "routes_held"));
        CHECK_THAT(110 < held && held < 150, "an eighth of 1,040 routes is not %g", held);
    }
    CHECK_TEXT(json_string_value(detail(out, 12, "format")), "mxfp4");
}

static moe4_layer_bench with_block(moe4_block_options options) {
    moe4_layer_bench bench = {test_cpu(), .tokens = {1, {7}}, .routes = 1 << MOE4_BENCH_UNIFORM,
                              .whole_block = true};
    CHECK_OK(moe4_choose_block(&options, &bench.block));
    return bench;
}

TEST(bench, checks_the_experts_the_shared_one_and_the_block_on_the_routers_routes) {
    sink *out = bench_every_shape(with_block((moe4_block_options){0}));
    CHECK_EQUAL(out->report.counts[MOE4_PASSED], 7);
    CHECK_CONTAINS(out->text, "with shared block, us router adds");
    CHECK_CONTAINS(out->text, "0 of 12288 differ");
    CHECK_TEXT(json_string_value(detail(out, 6, "block")),
               "softmax router in bf16, shared expert in mxfp4 of I 32");
    CHECK(json_is_real(detail(out, 6, "shared_microseconds")));
    CHECK(json_is_real(detail(out, 6, "block_microseconds")));
}

TEST(bench, builds_the_block_that_the_options_describe) {
    moe4_block_options options = {"sigmoid_grouped", "f32", "bf16", 64, true};
    CHECK_CONTAINS(bench_small(with_block(options), "fp8", "w8a8")->text,
                   "biased grouped sigmoid router in f32, gated shared expert in bf16 of I 64\n");
    options = (moe4_block_options){"token_table", .shared = "none"};
    sink *out = bench_small(with_block(options), "nvfp4", "w4a16");
    CHECK_CONTAINS(out->text, "0 of 8192 differ");
    CHECK(json_is_null(detail(out, 0, "shared_microseconds")));
}

TEST(bench, keeps_a_biased_routers_loads_even) {
    const moe4_shape shape = {"small",
                              {.experts = 256, .hidden = 256, .intermediate = 16, .top_k = 8}};
    moe4_layer_bench bench = with_block((moe4_block_options){.router_kind = "sigmoid_grouped"});
    sink *out = open_sink();
    bench.tokens.values[0] = 16;
    bench.report = &out->report;
    CHECK_OK(moe4_choose_contenders(&bench, "nvfp4", &(moe4_integer_list){0}, "w4a16"));
    CHECK_OK(moe4_bench_shape(&bench, &shape));
    double used = json_real_value(detail(out, 0, "experts_used"));
    CHECK_THAT(used > 95, "16 tokens use %g experts, where uniform routes use 102", used);
}

static const char *const checkpoints[] = {"deepseek_v3", "gemma4", "gpt_oss", "llama4",
                                          "nemotron_h_latent"};

static const char *checkpoint_name(int row) {
    return checkpoints[row];
}

static void close_checkpoint(void *checkpoint) {
    moe4_checkpoint_close(checkpoint);
}

TEST_ROWS(bench, times_a_checkpoints_block, MOE4_COUNT_OF(checkpoints), checkpoint_name) {
    const char *folder = test_format("tests/data/families/%s/checkpoint", checkpoints[row]);
    moe4_checkpoint *checkpoint = NULL;
    moe4_checkpoint_info info = {.size = sizeof info};
    moe4_layer_desc desc = {.size = sizeof desc};
    CHECK_OK(moe4_checkpoint_open(test_project_path(folder), &checkpoint));
    test_defer(close_checkpoint, checkpoint);
    CHECK_OK(moe4_checkpoint_describe(checkpoint, &info));
    CHECK_OK(moe4_checkpoint_layer(checkpoint, info.layers[0], &desc));
    sink *out = open_sink();
    moe4_layer_bench bench = with_block((moe4_block_options){0});
    bench.model = &desc;
    bench.report = &out->report;
    CHECK_OK(moe4_choose_contenders(&bench, moe4_formats[desc.down->format].name,
                                    &(moe4_integer_list){0}, "w4a16"));
    const moe4_shape shape = {"checkpoint", moe4_sizes_of(&desc, info.top_k)};
    CHECK_OK(moe4_bench_shape(&bench, &shape));
    bench.whole_block = false;
    CHECK_OK(moe4_bench_shape(&bench, &shape));
    CHECK_EQUAL(out->report.counts[MOE4_PASSED], 2);
    CHECK_EQUAL(json_integer_value(detail(out, 0, "compared")),
                MOE4_BENCH_WITNESSES * (desc.down->rows + (desc.shared ? 2 : 1) * info.hidden));
}

/* The busiest expert's load over the mean, among 32 of which a token takes 8. */
static double busiest_load(moe4_bench_routes kind) {
    enum { TOKENS = 4096, TOP_K = 8, EXPERTS = 32 };
    int32_t *ids = test_alloc(sizeof *ids * TOKENS * TOP_K), loads[EXPERTS] = {0}, most = 0;
    float *weights = test_alloc(sizeof *weights * TOKENS * TOP_K);
    moe4_draw_bench_routes(&(moe4_case_spec){.experts = EXPERTS, .top_k = TOP_K}, kind, 1, TOKENS,
                           ids, weights);
    for (int token = 0; token < TOKENS; token++) {
        uint32_t chosen = 0;
        for (int slot = 0; slot < TOP_K; slot++, ids++) {
            chosen |= 1u << *ids;
            most += ++loads[*ids] > most;
        }
        CHECK_EQUAL(__builtin_popcount(chosen), TOP_K);
    }
    return (double)most * EXPERTS / (TOKENS * TOP_K);
}

TEST(bench, skews_routes_as_granites_routers_do) {
    const double granite = 2.92;
    double uniform = busiest_load(MOE4_BENCH_UNIFORM), skewed = busiest_load(MOE4_BENCH_SKEWED);
    CHECK_THAT(uniform < 1.1 && fabs(skewed - granite) < 0.3, "%g and %g", uniform, skewed);
}

TEST(bench, finds_a_wrong_witness_in_each_call) {
    moe4_bench_weights weights = {0};
    moe4_timed_layer timed = {0};
    moe4_workload work = {0};
    moe4_timing timings[MOE4_TIMED_CALL_COUNT];
    const moe4_case_spec spec = {.experts = 4, .hidden = 64, .intermediate = 32, .top_k = 2};
    const moe4_layer_bench bench = with_block((moe4_block_options){0});
    CHECK_OK(moe4_bench_weights_generate(&weights, &spec, &bench.block));
    CHECK_OK(moe4_timed_layer_open(&timed, test_cpu(), &weights.desc, spec.top_k, true));
    CHECK_OK(moe4_timed_layer_set_routes(&timed, MOE4_BENCH_UNIFORM));
    const int last = MOE4_BENCH_WITNESSES * 64 - 1;
    ((uint16_t *)timed.of_experts.expected.outputs[MOE4_LAYER_Y])[last] ^= 1;
    ((uint16_t *)timed.of_block.expected.outputs[MOE4_BLOCK_Y])[0] ^= 1;
    ((uint16_t *)timed.of_block.expected.outputs[MOE4_BLOCK_Y])[last] ^= 1;
    CHECK_OK(moe4_workload_open(&work, &timed, 300));
    for (moe4_timed_call call = 0; call < MOE4_TIMED_CALL_COUNT; call++)
        CHECK_OK(moe4_workload_time(&work, MOE4_SCHEDULE_AUTO, call, &timings[call]));
    moe4_workload_close(&work);
    moe4_timed_layer_close(&timed);
    moe4_bench_weights_free(&weights);
    CHECK_EQUAL(timings[MOE4_TIMED_EXPERTS].differing, 1);
    CHECK_EQUAL(timings[MOE4_TIMED_WITH_SHARED].differing, 2);
    CHECK_EQUAL(timings[MOE4_TIMED_BLOCK].differing, 2);
}

TEST(bench, sweeps_both_sides_of_each_power_of_two) {
    moe4_integer_list tokens = moe4_sweep_tokens();
    CHECK_EQUAL(tokens.count, 37);
    CHECK_BYTES(tokens.values, ((int64_t[]){1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 17}),
                11 * sizeof(int64_t));
    CHECK_EQUAL(tokens.values[36], 8192);
}

TEST(bench, lists_the_batches_that_are_a_tenth_slower_than_larger_or_uniform_ones) {
    const moe4_bench_result uniform[] = {{9, {20}, .read_us = 10},
                                         {1, {10}, .read_us = 5},
                                         {8, {30}, .read_us = 10},
                                         {16, {21}, .multiply_us = 10}};
    moe4_bench_result skewed[] = {{9, {25, 0, 30}, .read_us = 10},
                                  {1, {10, 0, 15}, .read_us = 5},
                                  {8, {30, 0, 31.5}, .read_us = 10},
                                  {16, {20, 0, 30}, .multiply_us = 10}};
    sink *out = open_sink();
    moe4_compare_results(skewed, uniform, 4);
    moe4_print_comparisons(skewed, 4, out->table);
    fflush(out->table);
    CHECK_TEXT(out->text,
               "a batch's time over a larger one's: at most 1.500 (T8); over 1.1: T9 (1.250) T8 "
               "(1.500)\n"
               "the block's time over a larger batch's: at most 1.050 (T8); over 1.1: none\n"
               "x floor over that of uniform routes: at most 1.250 (T9); over 1.1: T9 (1.250)\n");
}

TEST(bench, shows_variants_side_by_side_with_their_errors) {
    sink *out = bench_small_layers("nvfp4,bf16", "w4a16,reference");
    CHECK_CONTAINS(out->text, "\nnvfp4/reference ");
    CHECK_CONTAINS(out->text, "\nbf16/w4a16 ");
    double w4a16 = json_real_value(detail(out, 0, "error"));
    double reference = json_real_value(detail(out, 2, "error"));
    CHECK_THAT(0 < reference && reference < w4a16 && w4a16 < 0.01, "%g and %g", reference, w4a16);
}

TEST(bench, takes_every_format_and_variant) {
    sink *out = bench_small_layers("all", "all");
    size_t layers = (size_t)(moe4_variant_count + MOE4_FORMAT_COUNT - 1);
    CHECK_EQUAL(out->report.counts[MOE4_PASSED], 2 * layers);
    CHECK_CONTAINS(out->text, "\naffine3,g32/w4a16 ");
    for (size_t check = 0; check < 2 * layers; check++) {
        double error = json_real_value(detail(out, check, "error"));
        CHECK_THAT(0 < error && error < 0.5, "check %zu has an error of %g", check, error);
    }
}

static moe4_operator_trial shrink(moe4_operator_trial trial) {
    const int64_t most[MOE4_DIM_COUNT] = {24, 8, 16, 32, 24};
    for (int dim = 0; dim < MOE4_DIM_COUNT; dim++)
        trial.dims[dim] = trial.dims[dim] < most[dim] ? trial.dims[dim] : most[dim];
    return trial;
}

TEST(bench, runs_every_operator_trial) {
    sink *out = open_sink();
    for (int i = 0; i < moe4_operator_trial_count; i++) {
        moe4_operator_trial trial = shrink(moe4_operator_trials[i]);
        CHECK_OK(moe4_bench_trial(test_cpu(), &trial, out->table, 1, &out->report));
    }
    CHECK_EQUAL(out->report.counts[MOE4_PASSED], moe4_operator_trial_count);
    CHECK_CONTAINS(out->text, "\npermute/T24,k8,E16,H32 ");
    CHECK_EQUAL(json_real_value(detail(out, 2, "bytes")), 9 * 24 * 32 * 2 + (2 * 24 * 8 + 17) * 4);
}

static moe4_status write_nothing(moe4_device *device, const moe4_call *call) {
    (void)device, (void)call;
    return MOE4_OK;
}

TEST(bench, fails_an_operator_whose_output_is_wrong) {
    moe4_device device = *test_cpu();
    moe4_device_table table = *device.table;
    table.operators[MOE4_OP_UNPERMUTE] = write_nothing;
    device.table = &table;
    sink *out = open_sink();
    const moe4_operator_trial trial = {MOE4_OP_UNPERMUTE, {3, 2, 0, 5}};
    CHECK_OK(moe4_bench_trial(&device, &trial, out->table, 1, &out->report));
    CHECK_EQUAL(out->report.counts[MOE4_FAILED], 1);
    CHECK_CONTAINS(out->text, "15 of 15 differ");
}

TEST(bench, offsets_count_distinct_routes) {
    const moe4_operator_trial trial = {MOE4_OP_GROUPED_GEMM, {12, 3, 3, 1, 1}};
    const moe4_resolved_operand operand = {.meaning = MOE4_MEANS_OFFSETS, .bytes = 16};
    int32_t offsets[4];
    moe4_fill_trial_input(&trial, &operand, offsets);
    CHECK_BYTES(offsets, ((int32_t[]){0, 4, 8, 12}), sizeof offsets);
}
