#include "cli/io/input.h"

#include "tests/support/test.h"

#include <math.h>

enum { X, IDS, WEIGHTS, TENSORS, HIDDEN = 2 };

/* One token and two routes, all zeros. */
static moe4_tensor *plain_tensors(void) {
    static const uint64_t zeros[8];
    const moe4_tensor plain[TENSORS] = {
        {.name = "x", .dtype = MOE4_BF16, .rank = 2, .shape = {1, HIDDEN}, .data = zeros},
        {.name = "ids", .dtype = MOE4_I32, .rank = 2, .shape = {1, 2}, .data = zeros},
        {.name = "weights", .dtype = MOE4_F32, .rank = 2, .shape = {1, 2}, .data = zeros}};
    return memcpy(test_alloc(sizeof plain), plain, sizeof plain);
}

static void free_input(void *input) {
    moe4_input_free(input);
}

static moe4_status write_and_read(const moe4_tensor *tensors, size_t count, moe4_input **input) {
    const char *path = test_format("%s/in", test_folder());
    CHECK_OK(moe4_safetensors_write(path, tensors, count, NULL, 0));
    *input = test_alloc(sizeof **input);
    test_defer(free_input, *input);
    return moe4_input_read(path, 0, HIDDEN, *input);
}

static const moe4_input *read_with(int which, moe4_dtype dtype, const void *data) {
    moe4_tensor *tensors = plain_tensors();
    tensors[which].dtype = dtype;
    tensors[which].data = data;
    moe4_input *input;
    CHECK_OK(write_and_read(tensors, TENSORS, &input));
    CHECK(input->tokens == 1 && input->top_k == 2 && input->hidden == HIDDEN);
    return input;
}

TEST(input, x_becomes_bf16_with_ties_to_even) {
    const uint16_t expected[] = {0x3f80, 0xbf82};
    const float single[] = {0x1.01p0f, -0x1.03p0f};
    const uint16_t half[] = {0x3c04, 0xbc0c};
    CHECK_BYTES(read_with(X, MOE4_F32, single)->x, expected, sizeof expected);
    CHECK_BYTES(read_with(X, MOE4_F16, half)->x, expected, sizeof expected);
    CHECK_BYTES(read_with(X, MOE4_BF16, expected)->x, expected, sizeof expected);
    CHECK_BYTES(read_with(X, MOE4_U16, expected)->x, expected, sizeof expected);
}

TEST(input, weights_become_f32) {
    const float expected[] = {0.5f, -3};
    const double wide[] = {0.5, -3};
    const uint16_t half[] = {0x3800, 0xc200}, brain[] = {0x3f00, 0xc040};
    CHECK_BYTES(read_with(WEIGHTS, MOE4_F64, wide)->weights, expected, sizeof expected);
    CHECK_BYTES(read_with(WEIGHTS, MOE4_F32, expected)->weights, expected, sizeof expected);
    CHECK_BYTES(read_with(WEIGHTS, MOE4_F16, half)->weights, expected, sizeof expected);
    CHECK_BYTES(read_with(WEIGHTS, MOE4_BF16, brain)->weights, expected, sizeof expected);
}

static void check_ids(moe4_dtype dtype, const void *data, int32_t first, int32_t second) {
    const moe4_input *input = read_with(IDS, dtype, data);
    CHECK_EQUAL(input->ids[0], first);
    CHECK_EQUAL(input->ids[1], second);
}

TEST(input, no_id_wraps_into_range) {
    check_ids(MOE4_I8, (int8_t[]){-128, 127}, -128, 127);
    check_ids(MOE4_U8, (uint8_t[]){255, 128}, 255, 128);
    check_ids(MOE4_I16, (int16_t[]){-1, 4095}, -1, 4095);
    check_ids(MOE4_U16, (uint16_t[]){65535, 0}, 65535, 0);
    check_ids(MOE4_I32, (int32_t[]){INT32_MIN, INT32_MAX}, INT32_MIN, INT32_MAX);
    check_ids(MOE4_U32, (uint32_t[]){UINT32_MAX, 1}, INT32_MAX, 1);
    check_ids(MOE4_I64, (int64_t[]){INT64_C(1) << 32, -(INT64_C(1) << 32)}, INT32_MAX, INT32_MIN);
    check_ids(MOE4_I64, (int64_t[]){-1, 7}, -1, 7);
    check_ids(MOE4_U64, (uint64_t[]){UINT64_C(1) << 63, 1}, INT32_MAX, 1);
}

static const struct {
    const char *name;
    int which;
    moe4_dtype dtype;
    int rank;
    int64_t shape[4];
    moe4_status status;
    const char *message;
} WRONG[] = {
    {"x_dtype", X, MOE4_I16, 2, {1, 2}, MOE4_ERROR_FILE, "'x' has dtype I16, expected BF16, F16"},
    {"x_rank", X, MOE4_BF16, 4, {1, 1, 1, 2}, MOE4_ERROR_FILE, "'x' has shape [1, 1, 1, 2]"},
    {"x_width", X, MOE4_BF16, 2, {1, 4}, MOE4_ERROR_FILE, "[1, 4], expected [1, 2]"},
    {"tokens", X, MOE4_BF16, 2, {1048577, 0}, MOE4_ERROR_ARGUMENT, "past the limit of 1048576"},
    {"ids_dtype", IDS, MOE4_F32, 2, {1, 2}, MOE4_ERROR_FILE, "expected an integer type"},
    {"ids_tokens", IDS, MOE4_I32, 2, {2, 2}, MOE4_ERROR_FILE, "'ids' has shape [2, 2]"},
    {"no_routes", IDS, MOE4_I32, 2, {1, 0}, MOE4_ERROR_ARGUMENT, "top-k of 0"},
    {"many_routes", IDS, MOE4_I32, 2, {0, 65}, MOE4_ERROR_ARGUMENT, "top-k of 65"},
    {"weights_dtype", WEIGHTS, MOE4_I32, 2, {1, 2}, MOE4_ERROR_FILE, "'weights' has dtype I32"},
    {"weights_shape", WEIGHTS, MOE4_F32, 2, {1, 1}, MOE4_ERROR_FILE, "'weights' has shape [1, 1]"},
};

static const char *wrong_name(int row) {
    return WRONG[row].name;
}

TEST_ROWS(input, refuses, MOE4_COUNT_OF(WRONG), wrong_name) {
    moe4_tensor *tensors = plain_tensors(), *wrong = &tensors[WRONG[row].which];
    wrong->dtype = WRONG[row].dtype;
    wrong->rank = WRONG[row].rank;
    memcpy(wrong->shape, WRONG[row].shape, sizeof WRONG[row].shape);
    moe4_input *input;
    CHECK_FAILS(write_and_read(tensors, TENSORS, &input), WRONG[row].status, WRONG[row].message);
}

TEST(input, names_what_is_missing) {
    moe4_input *input;
    CHECK_FAILS(write_and_read(plain_tensors(), 0, &input), MOE4_ERROR_FILE, "'x' is missing");
    CHECK_OK(write_and_read(plain_tensors(), 1, &input));
    CHECK(input->top_k == 0 && !input->ids);
    CHECK_FAILS(write_and_read(plain_tensors(), 2, &input), MOE4_ERROR_FILE,
                "'weights' is missing");
    moe4_tensor *misnamed = plain_tensors();
    misnamed->name = "hidden_states";
    CHECK_FAILS(write_and_read(misnamed, 1, &input), MOE4_ERROR_FILE,
                "'x' is missing; the file has 'hidden_states'");
}

TEST(input, f64_is_rounded_once) {
    const double beside_ties[] = {0x1.0100000001p0, -0x1.02ffffffffp0};
    const uint16_t expected[] = {0x3f81, 0xbf81};
    CHECK_BYTES(read_with(X, MOE4_F64, beside_ties)->x, expected, sizeof expected);
}

TEST(input, weights_may_have_8_bits) {
    static const struct {
        moe4_dtype dtype;
        uint8_t bytes[2];
        float expected[2];
    } cases[] = {{MOE4_F8_E4M3, {0x30, 0xc4}, {0.5f, -3}},
                 {MOE4_F8_E5M2, {0x38, 0xc2}, {0.5f, -3}},
                 {MOE4_F8_E4M3FNUZ, {0x38, 0xcc}, {0.5f, -3}},
                 {MOE4_F8_E5M2FNUZ, {0x3c, 0xc6}, {0.5f, -3}},
                 {MOE4_F8_E8M0, {126, 129}, {0.5f, 4}}};
    for (size_t i = 0; i < MOE4_COUNT_OF(cases); i++)
        CHECK_BYTES(read_with(WEIGHTS, cases[i].dtype, cases[i].bytes)->weights, cases[i].expected,
                    sizeof cases[i].expected);
    CHECK(isnan(read_with(WEIGHTS, MOE4_F8_E4M3FNUZ, (uint8_t[]){0x80, 0})->weights[0]));
}

typedef struct shape {
    int rank;
    int64_t extents[3];
} shape;

static void reshape(moe4_tensor *tensor, shape to) {
    tensor->rank = to.rank;
    memcpy(tensor->shape, to.extents, sizeof to.extents);
}

/* A top-k of 0 means that the routes do not fit. */
static const struct {
    const char *name;
    shape x, routes;
    int64_t tokens, top_k;
} SHAPES[] = {
    {"one_token", {1, {HIDDEN}}, {1, {3}}, 1, 3},
    {"one_token_with_a_row", {1, {HIDDEN}}, {2, {1, 3}}, 1, 3},
    {"batch", {3, {2, 3, HIDDEN}}, {3, {2, 3, 2}}, 6, 2},
    {"flat_routes", {3, {2, 3, HIDDEN}}, {2, {6, 2}}, 6, 2},
    {"argmax", {2, {4, HIDDEN}}, {1, {4}}, 4, 1},
    {"argmax_of_a_batch", {3, {2, 3, HIDDEN}}, {2, {2, 3}}, 6, 1},
    {"empty_batch", {3, {0, 5, HIDDEN}}, {3, {0, 5, 2}}, 0, 2},
    {"sequence_first", {3, {2, 3, HIDDEN}}, {3, {3, 2, 2}}, 6, 0},
    {"one_row_for_all", {2, {4, HIDDEN}}, {1, {2}}, 4, 0},
};

static const char *shape_name(int row) {
    return SHAPES[row].name;
}

TEST_ROWS(input, shapes, MOE4_COUNT_OF(SHAPES), shape_name) {
    moe4_tensor *tensors = plain_tensors();
    for (int i = 0; i < TENSORS; i++)
        reshape(&tensors[i], i == X ? SHAPES[row].x : SHAPES[row].routes);
    moe4_input *input;
    if (!SHAPES[row].top_k) {
        CHECK_FAILS(write_and_read(tensors, TENSORS, &input), MOE4_ERROR_FILE, "'ids' has shape");
        return;
    }
    CHECK_OK(write_and_read(tensors, TENSORS, &input));
    CHECK(input->tokens == SHAPES[row].tokens && input->top_k == SHAPES[row].top_k);
    CHECK_EQUAL(input->leading_rank, SHAPES[row].x.rank - 1);
}

TEST(input, without_routes_the_router_may_see_another_x) {
    static const uint16_t seen[] = {0x3f80, 0x4000};
    moe4_tensor *tensors = plain_tensors();
    tensors[1] = tensors[X];
    tensors[1].name = "router_x";
    tensors[1].data = seen;
    const char *path = test_format("%s/in", test_folder());
    moe4_input *input = test_alloc(sizeof *input);
    test_defer(free_input, input);
    CHECK_OK(moe4_safetensors_write(path, tensors, 2, NULL, 0));
    CHECK_OK(moe4_input_read(path, HIDDEN, 16, input));
    CHECK(!input->ids && !input->weights && input->top_k == 0);
    CHECK_BYTES(input->router_x, seen, sizeof seen);
    moe4_input_free(input);

    tensors[1].shape[0] = 0;
    CHECK_OK(moe4_safetensors_write(path, tensors, 2, NULL, 0));
    CHECK_FAILS(moe4_input_read(path, HIDDEN, 16, input), MOE4_ERROR_FILE,
                "'router_x' has shape [0, 2], expected [1, 2]");
}

TEST(input, token_ids_matter_only_to_a_layer_with_a_vocabulary) {
    static const int64_t ids[] = {7, 1LL << 40};
    moe4_tensor *tensors = plain_tensors();
    moe4_input *input;
    CHECK_OK(write_and_read(tensors, 1, &input));
    CHECK_FAILS(moe4_input_require_token_ids(input, 8), MOE4_ERROR_FILE,
                "/in: tensor 'token_ids' is missing, and this layer looks");

    tensors[1] = (moe4_tensor){
        .name = "token_ids", .dtype = MOE4_I64, .rank = 2, .shape = {1, 1}, .data = ids};
    CHECK_OK(write_and_read(tensors, 2, &input));
    CHECK_OK(moe4_input_require_token_ids(input, 8));
    CHECK_EQUAL(input->token_ids[0], 7);
    CHECK_FAILS(moe4_input_require_token_ids(input, 7), MOE4_ERROR_ARGUMENT,
                "/in: token_ids[0] is 7, but the router's table has the ids 0 to 6");
    tensors[1].data = ids + 1;
    CHECK_OK(write_and_read(tensors, 2, &input));
    CHECK_FAILS(moe4_input_require_token_ids(input, 8), MOE4_ERROR_ARGUMENT, "is 2147483647");

    tensors[1].data = ids;
    tensors[1].shape[1] = 2;
    CHECK_OK(write_and_read(tensors, 2, &input));
    CHECK_OK(moe4_input_require_token_ids(input, 0));
    CHECK_FAILS(moe4_input_require_token_ids(input, 8), MOE4_ERROR_FILE, "has shape [1, 2]");
    tensors[1].dtype = MOE4_F64;
    CHECK_OK(write_and_read(tensors, 2, &input));
    CHECK_FAILS(moe4_input_require_token_ids(input, 8), MOE4_ERROR_FILE, "has dtype F64");
}
