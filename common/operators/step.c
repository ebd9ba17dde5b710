/* The tensor core's own instruction. It has no public function. */
#include "common/operators/rows.h"

/* clang-format off */
#define TILES(type, rows, columns)                                                                 \
    MOE4_SHAPE(type, DIM_T, MOE4_FIXED(MOE4_STEP_##rows), MOE4_FIXED(MOE4_STEP_##columns))

#define STEP_OPERANDS(type, depth)                                                                 \
    {[MOE4_STEP_A] = {MOE4_INPUT("a", VALUES), TILES(type, ROWS, depth)},                          \
     [MOE4_STEP_B] = {MOE4_INPUT("b", VALUES), TILES(type, COLUMNS, depth)},                       \
     [MOE4_STEP_C] = {MOE4_INPUT("c", VALUES), TILES(MOE4_F32, ROWS, COLUMNS)},                    \
     [MOE4_STEP_D] = {MOE4_OUTPUT("d"), TILES(MOE4_F32, ROWS, COLUMNS)}}

const moe4_operator moe4_step_bf16_row = {
    .name = "step_bf16", .has_schedules = true, .sizes = {MOE4_TOKENS("tokens")},
    .operands = STEP_OPERANDS(MOE4_BF16, DEPTH),
};

const moe4_operator moe4_step_f16_row = {
    .name = "step_f16", .has_schedules = true, .sizes = {MOE4_TOKENS("tokens")},
    .operands = STEP_OPERANDS(MOE4_F16, DEPTH),
};

const moe4_operator moe4_step_e4m3_row = {
    .name = "step_e4m3", .sizes = {MOE4_TOKENS("tokens")},
    .operands = STEP_OPERANDS(MOE4_F8_E4M3, E4M3_DEPTH),
};
/* clang-format on */
