/* What the keys draw, without running it. */
#include "fuzz/rows.h"
#include "golden/cases/random.h"
#include "tests/fuzz/faulty_device.h"
#include "tests/support/test.h"

enum { DRAWS = 80000 };

static moe4_drawn draw(int i) {
    return moe4_fuzz_draw(moe4_random_at(0, (uint64_t)i));
}

static const char *table_name(int table) {
    return moe4_fuzz_tables[table].name;
}

TEST_ROWS(fuzz_draw, reaches_every_row, MOE4_TABLE_COUNT, table_name) {
    moe4_fuzz_table table = (moe4_fuzz_table)row;
    /* Only a GPU has schedules, and only the CPU has every profile. */
    moe4_fuzz_devices devices = {.gpu =
                                     table == MOE4_TABLE_PROFILE ? NULL : test_faulty_device(NULL)};
    int counts[MOE4_MAX_TABLE_ROWS + 1] = {0};
    CHECK(moe4_fuzz_row_name(table, MOE4_MAX_TABLE_ROWS - 1) == NULL);
    for (int i = 0; i < DRAWS; i++) {
        moe4_drawn drawn = draw(i);
        counts[1 + moe4_fuzz_rows_of(&devices, &drawn).of[table]]++;
    }
    for (int r = 0; moe4_fuzz_row_name(table, r); r++)
        CHECK_THAT(counts[1 + r] >= DRAWS / 1000, "%s has %d cases", moe4_fuzz_row_name(table, r),
                   counts[1 + r]);
}

static int64_t routes_of(const moe4_case_spec *spec) {
    return spec->tokens * spec->top_k;
}

TEST(fuzz_draw, keeps_to_the_limits_and_mostly_small) {
    int small = 0, empty = 0;
    for (int i = 0; i < DRAWS; i++) {
        moe4_case_spec spec = draw(i).trial.spec;
        int64_t products = 3 * spec.hidden * spec.intermediate * routes_of(&spec);
        small += products <= 1 << 18;
        empty += spec.tokens == 0;
        int64_t dims[MOE4_DIM_COUNT];
        CHECK_OK(moe4_spec_dims(&spec, dims));
    }
    CHECK(small > DRAWS * 2 / 3);
    CHECK(empty > 0);
}

TEST(fuzz_draw, crosses_the_edges_of_the_kernels) {
    enum { MOST = 160 };
    int one_expert[MOST + 1] = {0}, hidden[MOST + 1] = {0}, intermediate[MOST + 1] = {0};
    int layers = 0, long_rows = 0, many_routes = 0, many_tiles = 0;
    for (int i = 0; i < DRAWS; i++) {
        moe4_case_spec spec = draw(i).trial.spec;
        if (!moe4_operators[spec.op]->takes_layer)
            continue;
        layers++;
        if (spec.experts == 1 && routes_of(&spec) <= MOST)
            one_expert[routes_of(&spec)]++;
        hidden[spec.hidden / 16 < MOST ? spec.hidden / 16 : MOST]++;
        intermediate[spec.intermediate / 16 < MOST ? spec.intermediate / 16 : MOST]++;
        long_rows += spec.hidden > 1000 || spec.intermediate > 1000;
        many_routes += routes_of(&spec) > 4096;
        many_tiles += spec.experts > 132 && routes_of(&spec) > 2 * 132;
    }
    for (int step = -1; step <= 1; step++) {
        for (int edge = 8; edge <= 144; edge += 8)
            CHECK_THAT(one_expert[edge + step] > 0, "no expert has %d routes", edge + step);
        for (int edge = 64; edge <= 512; edge *= 2)
            CHECK_THAT(hidden[edge / 16 + step] > 10 && intermediate[edge / 16 + step] > 10,
                       "few widths of %d", edge + 16 * step);
    }
    CHECK_THAT(long_rows > layers / 50 && many_routes > layers / 400 && many_tiles > layers / 100,
               "of %d: %d, %d and %d", layers, long_rows, many_routes, many_tiles);
}

TEST(fuzz_filter, takes_any_row_of_a_table_and_all_tables) {
    moe4_fuzz_filter filter = {0};
    CHECK_OK(moe4_fuzz_filter_add(&filter, "values=ties,format=bf16,values=overflow"));
    const moe4_fuzz_devices cpu = {0};
    int allowed = 0;
    for (int i = 0; i < DRAWS; i++) {
        moe4_drawn drawn = draw(i);
        const moe4_case_spec *spec = &drawn.trial.spec;
        bool wanted = (spec->values == MOE4_VALUES_TIES || spec->values == MOE4_VALUES_OVERFLOW) &&
                      moe4_fuzz_rows_of(&cpu, &drawn).of[MOE4_TABLE_FORMAT] == MOE4_FORMAT_BF16;
        CHECK_EQUAL(moe4_fuzz_filter_allows(&filter, &cpu, &drawn), wanted);
        allowed += wanted;
    }
    CHECK(allowed > 0);
}

TEST(fuzz_filter, names_what_it_does_not_know) {
    moe4_fuzz_filter filter = {0};
    const moe4_status bad = MOE4_ERROR_ARGUMENT;
    CHECK_FAILS(moe4_fuzz_filter_add(&filter, "bf16,bias=no"), bad, "'bf16' is not TABLE=ROW");
    CHECK_FAILS(moe4_fuzz_filter_add(&filter, "bias=no,"), bad, "'' is not TABLE=ROW");
    CHECK_FAILS(moe4_fuzz_filter_add(&filter, "form=bf16"), bad,
                "table 'form'; known: combination");
    CHECK_FAILS(moe4_fuzz_filter_add(&filter, "bias=n"), bad, "bias 'n'; known: no, yes");
}
