#include "tools/bench/shapes.h"

#include "common/tables/names.h"
#include "tools/bench/name_list.h"
#include "tools/cli/cli.h"

#include <assert.h>
#include <string.h>

static const moe4_shape large_shapes[] = {
    {"mixtral", {.experts = 8, .hidden = 4096, .intermediate = 14336, .top_k = 2}},
    {"deepseek", /* one of eight ranks of DeepSeek-V3 */
     {.experts = 32, .first_expert = 224, .hidden = 7168, .intermediate = 2048, .top_k = 8}},
    {"gpt-oss-20b",
     {.gate_up_format = MOE4_FORMAT_MXFP4,
      .down_format = MOE4_FORMAT_MXFP4,
      .activation = MOE4_ACTIVATION_CLAMPED_SWIGLU,
      .bias = true,
      .experts = 32,
      .hidden = 2880,
      .intermediate = 2880,
      .top_k = 4}},
};

static moe4_shape_list known_shapes(void) {
    moe4_shape_list known = {0};
    assert(moe4_shape_count + (int)MOE4_COUNT_OF(large_shapes) <= MOE4_MAX_BENCH_SHAPES);
    for (int i = 0; i < moe4_shape_count; i++)
        known.shapes[known.count++] = moe4_shapes[i];
    for (size_t i = 0; i < MOE4_COUNT_OF(large_shapes); i++)
        known.shapes[known.count++] = large_shapes[i];
    return known;
}

static moe4_status find_shape(const char *name, int *row) {
    moe4_shape_list known = known_shapes();
    return moe4_find_row("shape", name, known.shapes, sizeof known.shapes[0], (size_t)known.count,
                         row);
}

moe4_status moe4_choose_shapes(const char *names, moe4_shape_list *chosen) {
    moe4_shape_list known = known_shapes();
    bool models_only = strcmp(names, "all") == 0;
    uint64_t rows = 0;
    MOE4_TRY(moe4_parse_name_list(names, known.count, find_shape, &rows));
    chosen->count = 0;
    for (int row = 0; row < known.count; row++)
        if (rows >> row & 1 && !(models_only && known.shapes[row].spec.fixture))
            chosen->shapes[chosen->count++] = known.shapes[row];
    return MOE4_OK;
}
