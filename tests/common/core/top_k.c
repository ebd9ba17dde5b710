/* Top-k routing through the public API. */
#include "checkpoint/io/safetensors.h"
#include "common/numeric/bf16.h"
#include "common/numeric/f16.h"
#include "golden/cases/random.h"
#include "tests/common/core/block_support.h"

#include <math.h>

typedef struct routes {
    const int32_t *ids;
    const float *weights;
} routes;

/* `args` has its inputs in host memory. */
static routes route(moe4_device *device, moe4_top_k_args args) {
    size_t vector_bytes = (size_t)args.experts * sizeof(float);
    size_t route_bytes = (size_t)(args.tokens * args.top_k) * sizeof(float);
    size_t logit_bytes = (size_t)(args.tokens * args.experts * moe4_dtypes[args.dtype].bits / 8);
    args.size = sizeof args;
    args.logits = to_device(device, args.logits, logit_bytes);
    if (args.selection_bias)
        args.selection_bias = to_device(device, args.selection_bias, vector_bytes);
    if (args.expert_scales)
        args.expert_scales = to_device(device, args.expert_scales, vector_bytes);
    args.ids = to_device(device, NULL, route_bytes);
    args.weights = to_device(device, NULL, route_bytes);
    CHECK_OK(moe4_top_k(device, &args));
    CHECK_OK(moe4_device_synchronize(device, NULL));
    return (routes){from_device(device, args.ids, route_bytes),
                    from_device(device, args.weights, route_bytes)};
}

#define LIST(type, ...) ((const type[]){__VA_ARGS__})
#define LOGITS(...)                                                                                \
    .tokens = 1, .dtype = MOE4_F32, .logits = LIST(float, __VA_ARGS__),                            \
    .experts = sizeof LIST(float, __VA_ARGS__) / sizeof(float)
#define ROUTE(...) route(device_at(row), (moe4_top_k_args){__VA_ARGS__})
#define CHECK_LIST(actual, type, ...)                                                              \
    CHECK_BYTES(actual, LIST(type, __VA_ARGS__), sizeof LIST(type, __VA_ARGS__))
#define CHECK_IDS(r, ...) CHECK_LIST((r).ids, int32_t, __VA_ARGS__)
#define CHECK_WEIGHTS(r, ...) CHECK_LIST((r).weights, float, __VA_ARGS__)
#define CHECK_TWO_NANS(r) CHECK_LIST((r).weights, uint32_t, MOE4_F32_NAN, MOE4_F32_NAN)

TEST_ON_BOTH(top_k, ties_go_to_the_lower_id) {
    routes r = ROUTE(LOGITS(-INFINITY, 3, 3, -200, 3, 3), .top_k = 2);
    CHECK_IDS(r, 1, 2);
    CHECK_WEIGHTS(r, 0.25f, 0.25f);
    r = ROUTE(LOGITS(-0.0f, 0, -0.0f, 0), .top_k = 4, .scoring = MOE4_SCORING_SIGMOID);
    CHECK_IDS(r, 0, 1, 2, 3);
    CHECK_WEIGHTS(r, 0.5f, 0.5f, 0.5f, 0.5f);
}

TEST_ON_BOTH(top_k, weights_are_normalized_and_scaled) {
    CHECK_WEIGHTS(ROUTE(LOGITS(1, 1, 1, 1), .top_k = 2, .normalize = 7), 0.5f, 0.5f);
    CHECK_WEIGHTS(ROUTE(LOGITS(1, 1, 1), .top_k = 2, .scoring = MOE4_SCORING_TOP_SOFTMAX), 0.5f,
                  0.5f);
    routes r = ROUTE(LOGITS(0, 1, 1), .top_k = 2, .normalize = 1, .scale = 3,
                     .expert_scales = LIST(float, 100, 2, -4));
    CHECK_WEIGHTS(r, 3, -6);
}

TEST_ON_BOTH(top_k, logits_decide_where_scores_round_together) {
    CHECK_IDS(ROUTE(LOGITS(30, 50, 40), .top_k = 3, .scoring = MOE4_SCORING_SIGMOID), 1, 2, 0);
    routes r = ROUTE(LOGITS(-3e30f, -2e30f, -1e38f, -4e30f), .top_k = 3);
    CHECK_IDS(r, 1, 0, 3);
    CHECK_WEIGHTS(r, 1, 0, 0);
}

TEST_ON_BOTH(top_k, a_bias_changes_the_choice_and_no_weight) {
    routes r = ROUTE(LOGITS(100, 0, 0), .top_k = 2, .scoring = MOE4_SCORING_SIGMOID,
                     .selection_bias = LIST(float, 0, 0, 0.75f));
    CHECK_IDS(r, 2, 0);
    CHECK_WEIGHTS(r, 0.5f, 1);
    r = ROUTE(LOGITS(0, -200), .top_k = 1, .selection_bias = LIST(float, 0, 2));
    CHECK_IDS(r, 1);
    CHECK_WEIGHTS(r, 0);
}

TEST_ON_BOTH(top_k, a_group_counts_its_best_two) {
    routes r = ROUTE(LOGITS(9, 0, 0, 5, 5, -99, 4, 4, 4), .top_k = 3, .groups = 3, .top_groups = 1,
                     .scoring = MOE4_SCORING_TOP_SOFTMAX);
    CHECK_IDS(r, 3, 4, 5);
    /* A dropped expert stays behind a kept one whose biased score is negative. */
    r = ROUTE(LOGITS(0, 0, 0, 0), .top_k = 2, .groups = 2, .top_groups = 1,
              .scoring = MOE4_SCORING_SIGMOID, .selection_bias = LIST(float, -3, -3, -2, -1));
    CHECK_IDS(r, 3, 2);
    CHECK_IDS(ROUTE(LOGITS(1, 2, 2, 1), .top_k = 2, .groups = 2, .top_groups = 1), 1, 0);
}

TEST_ON_BOTH(top_k, a_group_may_count_its_best_alone) {
    CHECK_IDS(ROUTE(LOGITS(9, 0, 0, 5, 5, -99, 4, 4, 4), .top_k = 3, .groups = 3, .top_groups = 1,
                    .scoring = MOE4_SCORING_TOP_SOFTMAX, .groups_by_best = 1),
              0, 1, 2);
}

TEST_ON_BOTH(top_k, a_bias_may_go_on_the_logits) {
    routes r = ROUTE(LOGITS(100, 0, -1), .top_k = 2, .scoring = MOE4_SCORING_SIGMOID,
                     .selection_bias = LIST(float, 0, 2, 2.5f), .bias_on_logits = 1);
    CHECK_IDS(r, 0, 1);
    CHECK_WEIGHTS(r, 1, 0.5f);
}

TEST_ON_BOTH(top_k, softplus_has_its_root_taken) {
    routes r = ROUTE(LOGITS(-200, 64, 256), .top_k = 3, .scoring = MOE4_SCORING_SQRT_SOFTPLUS);
    CHECK_IDS(r, 2, 1, 0);
    CHECK_WEIGHTS(r, 16, 8, 0);
    r = ROUTE(LOGITS(-200, 64, 256), .top_k = 2, .scoring = MOE4_SCORING_SQRT_SOFTPLUS,
              .normalize = 1, .sum_epsilon = 8);
    CHECK_WEIGHTS(r, 0.5f, 0.25f);
}

TEST_ON_BOTH(top_k, a_cap_comes_before_the_choice_and_the_weights) {
    routes r = ROUTE(LOGITS(0, 1e9f, INFINITY), .top_k = 2, .logit_cap = 64,
                     .scoring = MOE4_SCORING_SQRT_SOFTPLUS);
    CHECK_IDS(r, 1, 2);
    CHECK_WEIGHTS(r, 8, 8);
    r = ROUTE(LOGITS(0, 1e9f, INFINITY), .top_k = 1, .logit_cap = 64,
              .scoring = MOE4_SCORING_SQRT_SOFTPLUS, .selection_bias = LIST(float, 0, 0, 1));
    CHECK_IDS(r, 2);
    CHECK_WEIGHTS(r, 8);
}

TEST_ON_BOTH(top_k, a_nan_ranks_highest_and_spoils_its_tokens_weights) {
    for (moe4_scoring scoring = 0; scoring <= MOE4_SCORING_SIGMOID; scoring++) {
        routes r =
            ROUTE(.tokens = 2, .experts = 3, .dtype = MOE4_F32, .top_k = 2,
                  .logits = LIST(float, 1, INFINITY, -NAN, 0, 0, -INFINITY), .scoring = scoring);
        CHECK_IDS(r, 2, 1, 0, 1);
        CHECK_TWO_NANS(r);
        CHECK(r.weights[2] == 0.5f && r.weights[3] == 0.5f);
        CHECK_TWO_NANS(ROUTE(LOGITS(9, 9, NAN, 0), .top_k = 2, .groups = 2, .top_groups = 1,
                             .scoring = scoring, .normalize = 1));
    }
}

TEST_ON_BOTH(top_k, infinities_keep_the_ids_distinct) {
    routes r = ROUTE(LOGITS(-INFINITY, -INFINITY, -INFINITY), .top_k = 2, .normalize = 1);
    CHECK_IDS(r, 0, 1);
    CHECK_TWO_NANS(r);
    r = ROUTE(LOGITS(0, -INFINITY, INFINITY), .top_k = 2);
    CHECK_IDS(r, 2, 0);
    CHECK_TWO_NANS(r);
    r = ROUTE(LOGITS(-INFINITY, -INFINITY), .top_k = 2, .normalize = 1,
              .scoring = MOE4_SCORING_SIGMOID);
    CHECK_WEIGHTS(r, 0, 0);
}

/* ---- Against PyTorch, and against the oracle ---- */

static const moe4_dtype dtypes[] = {MOE4_F32, MOE4_F16, MOE4_BF16};

static void close_file(void *file) {
    moe4_safetensors_close(file);
}

static const void *copy_of(const moe4_safetensors *file, const char *name) {
    const moe4_tensor *tensor;
    CHECK_OK(moe4_safetensors_require(file, name, &tensor));
    return memcpy(test_alloc(tensor->bytes), tensor->data, tensor->bytes);
}

/* PyTorch worked in float64. A weight here has an exp or a sigmoid above and below its division,
 * each good to about 2^-21 on these logits. */
static void check_as_torch(moe4_device *device, const moe4_safetensors *file, const char *rule,
                           moe4_top_k_args args) {
    args.tokens = 16;
    args.experts = 160;
    args.top_k = 8;
    for (size_t i = 0; i < MOE4_COUNT_OF(dtypes); i++) {
        const char *dtype = moe4_dtypes[dtypes[i]].name;
        args.dtype = dtypes[i];
        args.logits = copy_of(file, test_format("%s.logits", dtype));
        routes r = route(device, args);
        const float *weights = copy_of(file, test_format("%s.%s.weights", dtype, rule));
        CHECK_BYTES(r.ids, copy_of(file, test_format("%s.%s.ids", dtype, rule)),
                    (size_t)(args.tokens * args.top_k) * sizeof *r.ids);
        for (int64_t at = 0; at < args.tokens * args.top_k; at++)
            CHECK_THAT(fabsf(r.weights[at] / weights[at] - 1) <= 0x1p-20f, "%s in %s: %a, not %a",
                       rule, dtype, (double)r.weights[at], (double)weights[at]);
    }
}

#define AS_TORCH(rule, ...)                                                                        \
    check_as_torch(device_at(row), file, rule, (moe4_top_k_args){__VA_ARGS__})

TEST_ON_BOTH(top_k, agrees_with_pytorch) {
    moe4_safetensors *file;
    CHECK_OK(
        moe4_safetensors_open(test_project_path("tests/data/routing/torch.safetensors"), &file));
    test_defer(close_file, file);
    AS_TORCH("softmax", .scoring = MOE4_SCORING_SOFTMAX);
    AS_TORCH("normalized", .normalize = 1);
    AS_TORCH("top_softmax", .scoring = MOE4_SCORING_TOP_SOFTMAX);
    AS_TORCH("sigmoid", .scoring = MOE4_SCORING_SIGMOID);
    AS_TORCH("scaled", .normalize = 1, .expert_scales = copy_of(file, "expert_scales"));
    AS_TORCH("grouped", .scoring = MOE4_SCORING_SIGMOID, .normalize = 1, .groups = 8,
             .top_groups = 3, .scale = 2.5f, .selection_bias = copy_of(file, "selection_bias"));
}

/* By its token: a few values that tie, values far apart, and any bits. */
static void *draw_logits(moe4_stream *stream, const moe4_top_k_args *args) {
    void *logits = test_alloc((size_t)(args->tokens * args->experts) * sizeof(float));
    for (int64_t at = 0; at < args->tokens * args->experts; at++) {
        int64_t kind = at / args->experts % 4;
        float value = kind == 0   ? (float)moe4_draw_between(stream, -2, 2)
                      : kind == 3 ? moe4_f32_from_bits((uint32_t)moe4_draw(stream))
                                  : draw_uniform(stream, kind == 1 ? 4 : 100);
        if (args->dtype == MOE4_F32)
            ((float *)logits)[at] = value;
        else
            ((uint16_t *)logits)[at] =
                args->dtype == MOE4_F16 ? moe4_f32_to_f16(value) : moe4_f32_to_bf16(value);
    }
    return logits;
}

enum { NORMALIZED = 1, GROUPED = 2, BIASED = 4, EACH_SCORING = 8, OPTIONS = 4 * EACH_SCORING };

/* `size` is the experts, top_k, groups and top_groups. */
static void check_options(moe4_device *device, const int32_t size[4], int options) {
    moe4_stream stream = moe4_stream_at((uint64_t)size[0], (uint64_t)options);
    moe4_top_k_args args = {.tokens = 5,
                            .experts = size[0],
                            .top_k = size[1],
                            .dtype = dtypes[moe4_draw_below(&stream, 3)],
                            .scoring = (moe4_scoring)(options / EACH_SCORING),
                            .normalize = options & NORMALIZED,
                            .groups = options & GROUPED ? size[2] : 0,
                            .top_groups = options & GROUPED ? size[3] : 0};
    args.groups_by_best = moe4_draw_below(&stream, 3) == 0;
    args.bias_on_logits = moe4_draw_below(&stream, 3) == 0;
    args.logit_cap = moe4_draw_below(&stream, 3) ? 0 : 30;
    args.sum_epsilon = moe4_draw_below(&stream, 3) ? 0 : 1e-6f;
    args.logits = draw_logits(&stream, &args);
    args.selection_bias = options & BIASED ? draw_floats(&stream, args.experts, 0, 0.01f) : NULL;
    args.expert_scales = options % 3 ? draw_floats(&stream, args.experts, 1, 0.5f) : NULL;
    const char *name = test_format("%d experts, options %d", args.experts, options);
    routes r = route(device, args);
    for (int at = 0; at < args.tokens * args.top_k; at++) {
        bool is_sound = r.ids[at] >= 0 && r.ids[at] < args.experts;
        for (int before = at - at % args.top_k; before < at; before++)
            is_sound = is_sound && r.ids[before] != r.ids[at];
        CHECK_THAT(is_sound, "%s: ids[%d] is %d", name, at, r.ids[at]);
    }
    if (!device->is_gpu)
        return;
    routes expected = route(test_cpu(), args);
    size_t bytes = (size_t)(args.tokens * args.top_k) * sizeof(float);
    test_check_bytes(__FILE__, __LINE__, name, r.ids, expected.ids, bytes);
    test_check_bytes(__FILE__, __LINE__, name, r.weights, expected.weights, bytes);
}

/* The sizes lie round those at which the kernel changes its layout. */
TEST_ON_BOTH(top_k, every_option_at_every_edge_of_the_sizes) {
    static const int32_t sizes[][4] = {{1, 1, 0, 0},         {33, 33, 0, 0},      {64, 64, 2, 2},
                                       {128, 8, 8, 4},       {129, 32, 43, 11},   {256, 8, 8, 4},
                                       {1024, 22, 512, 200}, {1025, 64, 5, 1},    {2048, 3, 2, 1},
                                       {2049, 40, 683, 20},  {4096, 64, 2048, 32}};
    for (size_t i = 0; i < MOE4_COUNT_OF(sizes); i++)
        for (int options = 0; options < OPTIONS; options++)
            check_options(device_at(row), sizes[i], options);
}

/* For the sanitizers: lanes share keys only with groups, or with more than 128 experts. */
TEST(gpu_sample, routing_through_shared_memory) {
    check_options(test_gpu(), LIST(int32_t, 260, 33, 130, 20), GROUPED | BIASED);
    check_options(test_gpu(), LIST(int32_t, 4096, 2, 2048, 3), GROUPED);
}

TEST(top_k, names_each_wrong_argument) {
    static float memory[4][16];
    moe4_top_k_args args = {.size = sizeof args,
                            .tokens = 1,
                            .experts = 12,
                            .top_k = 4,
                            .dtype = MOE4_F32,
                            .groups = 3,
                            .top_groups = 1,
                            .logits = memory[0],
                            .ids = (int32_t *)memory[1],
                            .weights = memory[2]};
#define WRONG(field, value, part)                                                                  \
    REFUSED_WITH(args.field, value, moe4_top_k(test_cpu(), &args), part)
    CHECK_OK(moe4_top_k(test_cpu(), &args));
    WRONG(size, 8, "moe4_top_k_args");
    WRONG(tokens, -1, "tokens is -1");
    WRONG(experts, MOE4_MAX_EXPERTS + 1, "experts is 4097");
    WRONG(top_k, 0, "top_k is 0");
    WRONG(top_k, 13, "top_k is 13");
    WRONG(top_k, 5, "top_groups leaves only 4");
    WRONG(dtype, MOE4_I32, "dtype is I32");
    WRONG(scoring, (moe4_scoring)4, "scoring is 4");
    WRONG(logit_cap, -1, "logit_cap is -1");
    WRONG(sum_epsilon, NAN, "sum_epsilon is nan");
    WRONG(scale, INFINITY, "scale is inf");
    WRONG(scale, NAN, "scale is nan");
    WRONG(groups, -3, "groups is -3");
    WRONG(groups, 5, "does not divide the 12 experts");
    WRONG(groups, 12, "needs two experts");
    WRONG(groups, 0, "top_groups is 1");
    WRONG(top_groups, 0, "top_groups is 0");
    WRONG(top_groups, 4, "top_groups is 4");
    WRONG(logits, NULL, "logits is NULL");
    WRONG(logits, (char *)memory + 2, "logits");
    WRONG(ids, NULL, "ids is NULL");
    WRONG(weights, memory[1], "weights overlaps ids");
    WRONG(selection_bias, memory[2], "overlaps selection_bias");
    REFUSED(moe4_top_k(NULL, &args), "device is NULL");
    args = (moe4_top_k_args){.size = sizeof args, .experts = 100, .top_k = 64};
    CHECK_OK(moe4_top_k(test_cpu(), &args));
    WRONG(top_k, 65, "top_k is 65");
}
