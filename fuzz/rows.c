#include "fuzz/rows.h"

#include "common/tables/names.h"

#include <stdlib.h>
#include <string.h>

const char *const moe4_fuzz_table_names[MOE4_TABLE_COUNT] = {
    [MOE4_TABLE_OPERATOR] = "operator",
    [MOE4_TABLE_VARIANT] = "variant",
    [MOE4_TABLE_FORMAT] = "format",
    [MOE4_TABLE_DOWN_FORMAT] = "down_format",
    [MOE4_TABLE_FORMATS] = "formats",
    [MOE4_TABLE_ACTIVATION] = "activation",
    [MOE4_TABLE_BIAS] = "bias",
    [MOE4_TABLE_LAYOUT] = "layout",
    [MOE4_TABLE_EXPERT_RANGE] = "expert_range",
    [MOE4_TABLE_SCHEDULE] = "schedule",
    [MOE4_TABLE_PROFILE] = "profile",
    [MOE4_TABLE_ROUTES] = "routes",
    [MOE4_TABLE_VALUES] = "values",
    [MOE4_TABLE_SIZES] = "sizes",
};

static const char *one_of_two(int row, const char *off, const char *on) {
    if (row > 1)
        return NULL;
    return row ? on : off;
}

const char *moe4_fuzz_row_name(moe4_fuzz_table table, int row) {
    switch (table) {
    case MOE4_TABLE_OPERATOR:
        return row < MOE4_OP_COUNT ? moe4_operators[row]->name : NULL;
    case MOE4_TABLE_VARIANT:
        return row < moe4_variant_count ? moe4_variants[row].name : NULL;
    case MOE4_TABLE_FORMAT:
    case MOE4_TABLE_DOWN_FORMAT:
        return row < MOE4_FORMAT_COUNT ? moe4_formats[row].name : NULL;
    case MOE4_TABLE_FORMATS:
        return one_of_two(row, "same", "mixed");
    case MOE4_TABLE_ACTIVATION:
        return row < MOE4_ACTIVATION_COUNT ? moe4_activation_names[row] : NULL;
    case MOE4_TABLE_BIAS:
        return one_of_two(row, "no", "yes");
    case MOE4_TABLE_LAYOUT:
        return one_of_two(row, "contiguous", "strided");
    case MOE4_TABLE_EXPERT_RANGE:
        return one_of_two(row, "from_zero", "offset");
    case MOE4_TABLE_SCHEDULE:
        return row < MOE4_SCHEDULE_COUNT ? moe4_schedule_names[row] : NULL;
    case MOE4_TABLE_PROFILE:
        return row < MOE4_PROFILE_COUNT ? moe4_profiles[row].name : NULL;
    case MOE4_TABLE_ROUTES:
        return row < MOE4_ROUTE_KIND_COUNT ? moe4_route_kind_names[row] : NULL;
    case MOE4_TABLE_VALUES:
        return row < MOE4_VALUE_KIND_COUNT ? moe4_value_kind_names[row] : NULL;
    default:
        return row < MOE4_AIM_COUNT ? moe4_aim_name((moe4_aim)row) : NULL;
    }
}

static int layer_row_of(const moe4_case_spec *spec, moe4_fuzz_table table) {
    switch (table) {
    case MOE4_TABLE_VARIANT:
        return (int)(spec->variant - moe4_variants);
    case MOE4_TABLE_FORMAT:
        return (int)spec->gate_up_format;
    case MOE4_TABLE_DOWN_FORMAT:
        return (int)spec->down_format;
    case MOE4_TABLE_FORMATS:
        return spec->gate_up_format != spec->down_format;
    case MOE4_TABLE_ACTIVATION:
        return (int)spec->activation;
    case MOE4_TABLE_BIAS:
        return spec->bias;
    case MOE4_TABLE_LAYOUT:
        return spec->strided;
    default:
        return spec->first_expert != 0;
    }
}

int moe4_fuzz_row_of(const moe4_fuzz_devices *devices, const moe4_drawn *drawn,
                     moe4_fuzz_table table) {
    const moe4_trial *trial = &drawn->trial;
    const moe4_case_spec *spec = &trial->spec;
    switch (table) {
    case MOE4_TABLE_OPERATOR:
        return (int)spec->op;
    case MOE4_TABLE_SCHEDULE:
        return moe4_fuzz_check_applies(devices, trial, MOE4_FUZZ_SCHEDULES) ? (int)trial->schedule
                                                                            : -1;
    case MOE4_TABLE_PROFILE:
        return (int)moe4_fuzz_profile(devices, trial);
    case MOE4_TABLE_ROUTES:
        return moe4_op_takes_routes(spec->op) ? (int)spec->routes : -1;
    case MOE4_TABLE_VALUES:
        return (int)spec->values;
    case MOE4_TABLE_SIZES:
        return moe4_op_takes_routes(spec->op) ? (int)drawn->aim : -1;
    default:
        return moe4_operators[spec->op]->takes_layer ? layer_row_of(spec, table) : -1;
    }
}

static moe4_status add_row(moe4_fuzz_filter *filter, char *pair) {
    const char *table_name = strsep(&pair, "=");
    if (!pair)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "'%s' is not TABLE=ROW", table_name);
    int table, row;
    MOE4_TRY(MOE4_FIND_ROW("table", table_name, moe4_fuzz_table_names, &table));

    const char *names[MOE4_MAX_TABLE_ROWS];
    size_t rows = 0;
    while ((names[rows] = moe4_fuzz_row_name((moe4_fuzz_table)table, (int)rows)) != NULL)
        rows++;
    MOE4_TRY(moe4_find_row(table_name, pair, (const void *)names, sizeof *names, rows, &row));
    filter->rows[table] |= UINT64_C(1) << row;
    return MOE4_OK;
}

moe4_status moe4_fuzz_filter_add(moe4_fuzz_filter *filter, const char *text) {
    char *copy = strdup(text);
    moe4_status status = copy ? MOE4_OK : MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory");
    for (char *rest = copy; rest && status == MOE4_OK;)
        status = add_row(filter, strsep(&rest, ","));
    free(copy);
    return status;
}

bool moe4_fuzz_filter_allows(const moe4_fuzz_filter *filter, const moe4_fuzz_devices *devices,
                             const moe4_drawn *drawn) {
    for (int table = 0; table < MOE4_TABLE_COUNT; table++) {
        if (filter->rows[table] == 0)
            continue;
        int row = moe4_fuzz_row_of(devices, drawn, (moe4_fuzz_table)table);
        if (row < 0 || !(filter->rows[table] >> row & 1))
            return false;
    }
    return true;
}
