#include "cpu/step.h"
#include "common/numeric/bf16.h"
#include "tests/cpu/support.h"

#include <math.h>

/* In E4M3, a and b hold twice as many. */
typedef struct record {
    uint16_t a[MOE4_STEP_DEPTH];
    uint16_t b[MOE4_STEP_DEPTH];
    uint32_t c;
    uint32_t d;
} record;

static const struct {
    const char *name;
    moe4_profile profile;
    bool has_e4m3;
} gpus[] = {{"h100", MOE4_PROFILE_SM90, true},
            {"h200", MOE4_PROFILE_SM90, true},
            {"b200", MOE4_PROFILE_SM100, false},
            {"a100", MOE4_PROFILE_SM80, false},
            {"l40s", MOE4_PROFILE_SM80, true}};

enum { GPUS = sizeof gpus / sizeof gpus[0], RECORDS = 5000 };

static const char *gpu_name(int row) {
    return gpus[row].name;
}

/* Through the operator, eight records a tile: record i is at row i % 64 and column i % 8. */
static void check_records(int gpu, moe4_op op, const char *type) {
    enum { TILES = RECORDS / MOE4_STEP_COLUMNS };
    size_t bytes = 0;
    const char *path = test_shared_path(test_format("vectors/%s_%s.bin", gpus[gpu].name, type));
    const record *records = (const void *)test_read_file(path, &bytes);
    CHECK_EQUAL(bytes, RECORDS * sizeof *records);

    uint16_t(*a)[MOE4_STEP_ROWS][MOE4_STEP_DEPTH] = test_alloc(TILES * sizeof *a);
    uint16_t(*b)[MOE4_STEP_DEPTH] = test_alloc(RECORDS * sizeof *b);
    uint32_t(*c)[MOE4_STEP_ROWS][MOE4_STEP_COLUMNS] = test_alloc(TILES * sizeof *c);
    uint32_t(*d)[MOE4_STEP_ROWS][MOE4_STEP_COLUMNS] = test_alloc(TILES * sizeof *d);
    for (int i = 0; i < RECORDS; i++) {
        memcpy(a[i / 8][i % MOE4_STEP_ROWS], records[i].a, sizeof records[i].a);
        memcpy(b[i], records[i].b, sizeof records[i].b);
        c[i / 8][i % MOE4_STEP_ROWS][i % 8] = records[i].c;
    }
    moe4_call call = {.op = op, .dims = {[MOE4_DIM_TOKENS] = TILES}, .tensors = {a, b, c, d}};
    CHECK_OK(moe4_dispatch(cpu_open(gpus[gpu].profile, MOE4_CPU_AUTO, 0), &call));
    for (int i = 0; i < RECORDS; i++) {
        uint32_t actual = d[i / 8][i % MOE4_STEP_ROWS][i % 8];
        CHECK_THAT(actual == records[i].d, "%s, record %d: 0x%08x, not 0x%08x", path, i, actual,
                   records[i].d);
    }
}

TEST_ROWS(step, reproduces_the_published_vectors, GPUS, gpu_name) {
    check_records(row, MOE4_OP_STEP_BF16, "bf16");
    check_records(row, MOE4_OP_STEP_F16, "f16");
    if (gpus[row].has_e4m3)
        check_records(row, MOE4_OP_STEP_E4M3, "e4m3");
}

/* The bits of c + `count` times a * b. */
static uint32_t repeat(moe4_profile profile, float c, int count, float a, float b) {
    record step = {.c = moe4_f32_bits(c)};
    for (int i = 0; i < count; i++) {
        step.a[i] = moe4_f32_to_bf16(a);
        step.b[i] = moe4_f32_to_bf16(b);
    }
    return moe4_instruction(&moe4_profiles[profile].step16, MOE4_BF16, step.a, step.b, step.c);
}

#define SM90(...) repeat(MOE4_PROFILE_SM90, __VA_ARGS__)
#define SM80(...) repeat(MOE4_PROFILE_SM80, __VA_ARGS__)

TEST(step, truncates_each_term_and_the_sum_toward_zero) {
    CHECK_EQUAL(SM90(1, 16, 0x1p-25f, 1), moe4_f32_bits(1 + 0x1p-21f));
    CHECK_EQUAL(SM90(1, 16, 0x1.fep-26f, 1), moe4_f32_bits(1));
    CHECK_EQUAL(SM90(1, 16, -0x1.fep-26f, 1), moe4_f32_bits(1));
    CHECK_EQUAL(SM90(-1, 7, -0x1p-25f, 1), moe4_f32_bits(-1 - 0x1p-23f));
    CHECK_EQUAL(SM80(1, 16, 0x1p-25f, 1), moe4_f32_bits(1));
}

TEST(step, does_not_normalize_a_product) {
    CHECK_EQUAL(SM90(-0x1p-25f, 1, 1.5f, 1.5f), moe4_f32_bits(2.25f - 0x1p-22f));
    CHECK_EQUAL(SM90(-0x1p-25f, 1, 2.25f, 1), moe4_f32_bits(2.25f));
}

TEST(step, sm80_truncates_after_eight_products) {
    record step = {.a = {[7] = 0x3380, [8] = 0x3380}, .b = {[7] = 0x3f80, [8] = 0x3f80}};
    uint32_t one = moe4_f32_bits(1); /* and twice 2^-24 */
    CHECK_EQUAL(
        moe4_instruction(&moe4_profiles[MOE4_PROFILE_SM90].step16, MOE4_BF16, step.a, step.b, one),
        one + 1);
    CHECK_EQUAL(
        moe4_instruction(&moe4_profiles[MOE4_PROFILE_SM80].step16, MOE4_BF16, step.a, step.b, one),
        one);
}

TEST(step, at_the_ends_of_the_range) {
    CHECK_EQUAL(SM90(-0.0f, 16, -0.0f, 1), 0);
    CHECK_EQUAL(SM90(0x1p-149f, 16, 0, 0x1p127f), 1);
    CHECK_EQUAL(SM90(0, 1, -0x1p-75f, 0x1p-75f), 0);
    CHECK_EQUAL(SM90(0, 2, -0x1p-75f, 0x1p-75f), 0x80000001);
    CHECK_EQUAL(SM90(0x1p127f, 1, 0x1p64f, 0x1p63f), MOE4_F32_INF);
    CHECK_EQUAL(SM90(0x1p127f, 1, -0x1p64f, 0x1p64f), moe4_f32_bits(-0x1p127f));
}

TEST(step, with_values_that_are_not_finite) {
    CHECK_EQUAL(SM90(1, 2, INFINITY, -1), moe4_f32_bits(-INFINITY));
    CHECK_EQUAL(SM90(INFINITY, 1, -1, INFINITY), MOE4_F32_NAN);
    CHECK_EQUAL(SM90(1, 1, INFINITY, 0), MOE4_F32_NAN);
    CHECK_EQUAL(SM90(1, 1, 0, INFINITY), MOE4_F32_NAN);
    CHECK_EQUAL(SM90(1, 1, 0, NAN), MOE4_F32_NAN);
    CHECK_EQUAL(SM90(-NAN, 0, 0, 0), MOE4_F32_NAN);
}

/* The bits of c + `count` times a * b, in E4M3. */
static uint32_t repeat_e4m3(moe4_profile profile, float c, size_t count, float a, float b) {
    uint8_t as[MOE4_STEP_E4M3_DEPTH] = {0}, bs[MOE4_STEP_E4M3_DEPTH] = {0};
    memset(as, moe4_f32_to_e4m3(a), count);
    memset(bs, moe4_f32_to_e4m3(b), count);
    return moe4_instruction(&moe4_profiles[profile].step8, MOE4_F8_E4M3, as, bs, moe4_f32_bits(c));
}

#define FP8(profile, ...) repeat_e4m3(MOE4_PROFILE_##profile, __VA_ARGS__)

TEST(step, in_e4m3_keeps_13_bits_of_each_term_and_of_the_sum) {
    CHECK_EQUAL(FP8(SM90, 1, 32, 0x1p-7f, 0x1p-6f), moe4_f32_bits(1 + 0x1p-8f));
    CHECK_EQUAL(FP8(SM90, 1, 32, -0x1p-7f, 0x1p-7f), moe4_f32_bits(1));
    CHECK_EQUAL(FP8(SM100, 1, 32, -0x1p-7f, 0x1p-7f), moe4_f32_bits(1 - 0x1p-9f));
    CHECK_EQUAL(FP8(SM90, -1 - 0x1.8p-13f, 0, 0, 0), moe4_f32_bits(-1 - 0x1p-13f));
    CHECK_EQUAL(FP8(SM90, 1 + 0x1p-13f, 1, 1, 1), moe4_f32_bits(2));
}

TEST(step, in_e4m3_has_nan_but_no_inf) {
    CHECK_EQUAL(FP8(SM90, 0, 32, 448, -256), moe4_f32_bits(-32 * 448 * 256));
    CHECK_EQUAL(FP8(SM90, 0, 1, 0x1p-9f, 0x1p-9f), moe4_f32_bits(0x1p-18f));
    CHECK_EQUAL(FP8(SM90, 1, 1, 0, NAN), MOE4_F32_NAN);
    CHECK_EQUAL(FP8(SM90, -INFINITY, 32, 448, 448), moe4_f32_bits(-INFINITY));
}
