/* The rows that the fuzzer counts its cases by, and can be held to. */
#ifndef MOE4_FUZZ_ROWS_H
#define MOE4_FUZZ_ROWS_H

#include "fuzz/checks.h"
#include "fuzz/draw.h"

typedef enum moe4_fuzz_table {
    MOE4_TABLE_OPERATOR,
    MOE4_TABLE_VARIANT,
    MOE4_TABLE_FORMAT,
    MOE4_TABLE_DOWN_FORMAT,
    MOE4_TABLE_FORMATS,
    MOE4_TABLE_ACTIVATION,
    MOE4_TABLE_BIAS,
    MOE4_TABLE_LAYOUT,
    MOE4_TABLE_EXPERT_RANGE,
    MOE4_TABLE_SCHEDULE,
    MOE4_TABLE_PROFILE,
    MOE4_TABLE_ROUTES,
    MOE4_TABLE_VALUES,
    MOE4_TABLE_SIZES,
    MOE4_TABLE_COUNT
} moe4_fuzz_table;

enum { MOE4_MAX_TABLE_ROWS = 64 };

extern const char *const moe4_fuzz_table_names[MOE4_TABLE_COUNT];

/* NULL past the table's last row. */
const char *moe4_fuzz_row_name(moe4_fuzz_table table, int row);

/* -1 if the table has no bearing on the case on these devices. */
int moe4_fuzz_row_of(const moe4_fuzz_devices *devices, const moe4_drawn *drawn,
                     moe4_fuzz_table table);

/* For each table a set of rows, one of which a case must have. An empty set allows all. */
typedef struct moe4_fuzz_filter {
    uint64_t rows[MOE4_TABLE_COUNT];
} moe4_fuzz_filter;

/* Adds the rows of "format=bf16,schedule=decode". */
moe4_status moe4_fuzz_filter_add(moe4_fuzz_filter *filter, const char *text);

bool moe4_fuzz_filter_allows(const moe4_fuzz_filter *filter, const moe4_fuzz_devices *devices,
                             const moe4_drawn *drawn);

#endif
