/* The rows that the fuzzer counts its cases by, and can be held to. */
#ifndef MOE4_FUZZ_ROWS_H
#define MOE4_FUZZ_ROWS_H

#include "fuzz/checks.h"
#include "fuzz/draw.h"

typedef enum moe4_fuzz_table {
    MOE4_TABLE_COMBINATION,
    MOE4_TABLE_OPERATOR,
    MOE4_TABLE_VARIANT,
    MOE4_TABLE_FORMAT,
    MOE4_TABLE_DOWN_FORMAT,
    MOE4_TABLE_FORMATS,
    MOE4_TABLE_GROUP_SIZE,
    MOE4_TABLE_SCALE_DTYPE,
    MOE4_TABLE_FP8_SCALES,
    MOE4_TABLE_INPUT_SCALING,
    MOE4_TABLE_DOWN_SCALING,
    MOE4_TABLE_INPUT_SCALES,
    MOE4_TABLE_GATE,
    MOE4_TABLE_WEIGHTS_SCALE,
    MOE4_TABLE_ACTIVATION,
    MOE4_TABLE_BIAS,
    MOE4_TABLE_LAYOUT,
    MOE4_TABLE_EXPERT_RANGE,
    MOE4_TABLE_ROUTER,
    MOE4_TABLE_ROUTER_FORMAT,
    MOE4_TABLE_SHARED,
    MOE4_TABLE_LATENT,
    MOE4_TABLE_NORMS,
    MOE4_TABLE_SCHEDULE,
    MOE4_TABLE_PROFILE,
    MOE4_TABLE_ROUTES,
    MOE4_TABLE_VALUES,
    MOE4_TABLE_SIZES,
    MOE4_TABLE_COUNT
} moe4_fuzz_table;

enum { MOE4_MAX_TABLE_ROWS = MOE4_MAX_COMBINATIONS };

typedef struct moe4_fuzz_table_row {
    const char *name;
    const void *rows; /* each begins with its name; NULL: moe4_fuzz_row_name finds them itself */
    size_t row_bytes;
    int count;
} moe4_fuzz_table_row;

extern const moe4_fuzz_table_row moe4_fuzz_tables[MOE4_TABLE_COUNT];

/* NULL past the table's last row. */
const char *moe4_fuzz_row_name(moe4_fuzz_table table, int row);

/* A case's row in each table, or -1 where the table has no bearing on it on these devices. */
typedef struct moe4_fuzz_rows {
    int of[MOE4_TABLE_COUNT];
} moe4_fuzz_rows;

moe4_fuzz_rows moe4_fuzz_rows_of(const moe4_fuzz_devices *devices, const moe4_drawn *drawn);

/* A case must have one of the wanted rows of each table that has any, and no refused row. */
typedef struct moe4_fuzz_filter {
    bool narrowed[MOE4_TABLE_COUNT];
    bool wanted[MOE4_TABLE_COUNT][MOE4_MAX_TABLE_ROWS];
    bool refused[MOE4_TABLE_COUNT][MOE4_MAX_TABLE_ROWS];
} moe4_fuzz_filter;

/* Each takes the rows of "format=bf16,operator=affine_*". */
moe4_status moe4_fuzz_filter_add(moe4_fuzz_filter *filter, const char *text);
moe4_status moe4_fuzz_filter_refuse(moe4_fuzz_filter *filter, const char *text);

/* `row` is -1 if the table has no bearing on the case. */
bool moe4_fuzz_filter_allows_row(const moe4_fuzz_filter *filter, moe4_fuzz_table table, int row);

/* Nor is a case allowed that the devices skip. */
bool moe4_fuzz_filter_allows(const moe4_fuzz_filter *filter, const moe4_fuzz_devices *devices,
                             const moe4_drawn *drawn);

#endif
