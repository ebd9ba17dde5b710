#include "fuzz/rows.h"

#include "common/tables/names.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#define ROWS(array, count) array, sizeof *(array), count
#define TWO(off, on) (const char *const[]){off, on}, sizeof(char *), 2

static const char *const GROUP_SIZES[MOE4_GROUP_SIZE_COUNT] = {"32", "64", "128"};

const moe4_fuzz_table_row moe4_fuzz_tables[MOE4_TABLE_COUNT] = {
    [MOE4_TABLE_COMBINATION] = {.name = "combination"},
    [MOE4_TABLE_OPERATOR] = {.name = "operator"},
    [MOE4_TABLE_VARIANT] = {.name = "variant"},
    [MOE4_TABLE_FORMAT] = {"format", ROWS(moe4_formats, MOE4_FORMAT_COUNT)},
    [MOE4_TABLE_DOWN_FORMAT] = {"down_format", ROWS(moe4_formats, MOE4_FORMAT_COUNT)},
    [MOE4_TABLE_FORMATS] = {"formats", TWO("same", "mixed")},
    [MOE4_TABLE_GROUP_SIZE] = {"group_size", ROWS(GROUP_SIZES, MOE4_GROUP_SIZE_COUNT)},
    [MOE4_TABLE_SCALE_DTYPE] = {"scale_dtype",
                                ROWS(moe4_scale_dtype_names, MOE4_SCALE_DTYPE_COUNT)},
    [MOE4_TABLE_FP8_SCALES] = {"fp8_scales",
                               ROWS(moe4_fp8_scale_kind_names, MOE4_FP8_SCALE_KIND_COUNT)},
    [MOE4_TABLE_INPUT_SCALING] = {"input_scaling",
                                  ROWS(moe4_input_scaling_names, MOE4_SCALING_COUNT)},
    [MOE4_TABLE_DOWN_SCALING] = {"down_scaling",
                                 ROWS(moe4_input_scaling_names, MOE4_SCALING_COUNT)},
    [MOE4_TABLE_INPUT_SCALES] = {"input_scales",
                                 ROWS(moe4_input_scale_kind_names, MOE4_INPUT_SCALE_KIND_COUNT)},
    [MOE4_TABLE_GATE] = {"gate", TWO("no", "yes")},
    [MOE4_TABLE_WEIGHTS_SCALE] = {"weights_scale", TWO("output", "input")},
    [MOE4_TABLE_ACTIVATION] = {"activation", ROWS(moe4_activation_names, MOE4_ACTIVATION_COUNT)},
    [MOE4_TABLE_BIAS] = {"bias", TWO("no", "yes")},
    [MOE4_TABLE_LAYOUT] = {"layout", TWO("contiguous", "strided")},
    [MOE4_TABLE_EXPERT_RANGE] = {"expert_range", TWO("from_zero", "offset")},
    [MOE4_TABLE_ROUTER] = {"router", ROWS(moe4_router_kind_names, MOE4_ROUTER_KIND_COUNT)},
    [MOE4_TABLE_ROUTER_FORMAT] = {"router_format", ROWS(moe4_formats, MOE4_FORMAT_COUNT)},
    [MOE4_TABLE_SHARED] = {"shared", ROWS(moe4_shared_kind_names, MOE4_SHARED_KIND_COUNT)},
    [MOE4_TABLE_LATENT] = {"latent", TWO("no", "yes")},
    [MOE4_TABLE_NORMS] = {"norms", TWO("no", "yes")},
    [MOE4_TABLE_SCHEDULE] = {"schedule", ROWS(moe4_schedule_names, MOE4_SCHEDULE_COUNT)},
    [MOE4_TABLE_PROFILE] = {"profile", ROWS(moe4_profiles, MOE4_PROFILE_COUNT)},
    [MOE4_TABLE_ROUTES] = {"routes", ROWS(moe4_route_kind_names, MOE4_ROUTE_KIND_COUNT)},
    [MOE4_TABLE_VALUES] = {"values", ROWS(moe4_value_kind_names, MOE4_VALUE_KIND_COUNT)},
    [MOE4_TABLE_SIZES] = {"sizes", ROWS(moe4_aims, MOE4_AIM_COUNT)},
};

const char *moe4_fuzz_row_name(moe4_fuzz_table table, int row) {
    const moe4_fuzz_table_row *t = &moe4_fuzz_tables[table];
    if (table == MOE4_TABLE_COMBINATION)
        return row < moe4_combination_count() ? moe4_combination_at(row)->name : NULL;
    if (table == MOE4_TABLE_OPERATOR)
        return row < MOE4_OP_COUNT ? moe4_operators[row]->name : NULL;
    if (table == MOE4_TABLE_VARIANT)
        return row < moe4_variant_count ? moe4_variants[row].name : NULL;
    if (table == MOE4_TABLE_ROUTER_FORMAT && row == MOE4_FORMAT_COUNT)
        return moe4_formats[MOE4_FORMAT_F32].name;
    const char *rows = t->rows;
    return row < t->count ? *(const char *const *)(rows + (size_t)row * t->row_bytes) : NULL;
}

static int row_if(bool has_bearing, unsigned row) {
    return has_bearing ? (int)row : -1;
}

moe4_fuzz_rows moe4_fuzz_rows_of(const moe4_fuzz_devices *devices, const moe4_drawn *drawn) {
    const moe4_trial *trial = &drawn->trial;
    const moe4_case_spec *spec = &trial->spec;
    bool has_matrices = moe4_operators[spec->op]->takes_layer && spec->op != MOE4_OP_ROUTE;
    bool has_experts = has_matrices && !moe4_op_takes(spec->op, MOE4_TAKES_LINEAR);
    bool has_groups = has_matrices && moe4_spec_chooses_scales(spec);
    bool is_block = moe4_op_takes(spec->op, MOE4_TAKES_ROUTER),
         has_routes = moe4_op_takes_routes(spec->op);
    bool has_segments = has_experts && moe4_spec_has_e4m3_inputs(spec);
    bool is_mixed = spec->mixes_fp8_scales || spec->gate_up_format != spec->down_format ||
                    spec->gate_up_format != moe4_spec_format(spec, MOE4_GATE);
    bool has_schedules = moe4_fuzz_check_applies(devices, trial, MOE4_FUZZ_SCHEDULES);
    unsigned router_format =
        spec->block.format == MOE4_FORMAT_F32 ? MOE4_FORMAT_COUNT : spec->block.format;
    return (moe4_fuzz_rows){{
        [MOE4_TABLE_COMBINATION] = drawn->combination,
        [MOE4_TABLE_OPERATOR] = (int)spec->op,
        [MOE4_TABLE_VARIANT] = has_experts ? (int)(spec->variant - moe4_variants) : -1,
        [MOE4_TABLE_FORMAT] = row_if(has_experts, spec->gate_up_format),
        [MOE4_TABLE_DOWN_FORMAT] = row_if(has_matrices, spec->down_format),
        [MOE4_TABLE_FORMATS] = row_if(has_experts, is_mixed),
        [MOE4_TABLE_GROUP_SIZE] = has_groups ? moe4_spec_group_size(spec) / 64 : -1,
        [MOE4_TABLE_SCALE_DTYPE] = row_if(has_groups, spec->scale_dtype),
        [MOE4_TABLE_FP8_SCALES] =
            row_if(has_matrices && moe4_spec_has_format(spec, MOE4_FORMAT_FP8), spec->fp8_scales),
        [MOE4_TABLE_INPUT_SCALING] = row_if(has_segments, spec->input_scaling),
        [MOE4_TABLE_DOWN_SCALING] = row_if(has_segments, spec->down_scaling),
        [MOE4_TABLE_INPUT_SCALES] =
            row_if(has_experts && moe4_spec_reads_input_scales(spec), spec->input_scales),
        [MOE4_TABLE_GATE] = row_if(has_experts, spec->gate != MOE4_GATE_NONE),
        [MOE4_TABLE_WEIGHTS_SCALE] = row_if(has_experts, spec->weights_scale_input),
        [MOE4_TABLE_ACTIVATION] = row_if(has_experts, spec->activation),
        [MOE4_TABLE_BIAS] = row_if(has_matrices, spec->bias),
        [MOE4_TABLE_LAYOUT] = row_if(has_matrices, spec->strided),
        [MOE4_TABLE_EXPERT_RANGE] = row_if(has_experts, spec->first_expert != 0),
        [MOE4_TABLE_ROUTER] = row_if(is_block && !has_routes, spec->block.router),
        [MOE4_TABLE_ROUTER_FORMAT] = row_if(is_block && !has_routes, router_format),
        [MOE4_TABLE_SHARED] = row_if(is_block && has_experts, spec->block.shared),
        [MOE4_TABLE_LATENT] = row_if(is_block && has_experts, spec->block.latent),
        [MOE4_TABLE_NORMS] = row_if(is_block && has_experts, spec->block.norms != 0),
        [MOE4_TABLE_SCHEDULE] = row_if(has_schedules, trial->schedule),
        [MOE4_TABLE_PROFILE] = (int)moe4_fuzz_profile(devices, trial),
        [MOE4_TABLE_ROUTES] = row_if(has_routes, spec->routes),
        [MOE4_TABLE_VALUES] = (int)spec->values,
        [MOE4_TABLE_SIZES] = row_if(moe4_op_has_aim(spec->op), drawn->aim),
    }};
}

static moe4_status mark_rows(moe4_fuzz_filter *filter, bool refuse, char *pair) {
    const char *table_name = strsep(&pair, "=");
    if (!pair)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "'%s' is not TABLE=ROW", table_name);
    int table, row;
    MOE4_TRY(MOE4_FIND_ROW("table", table_name, moe4_fuzz_tables, &table));

    const char *names[MOE4_MAX_TABLE_ROWS + 1];
    bool *marks = refuse ? filter->refused[table] : filter->wanted[table], found = false;
    for (row = 0; (names[row] = moe4_fuzz_row_name((moe4_fuzz_table)table, row)) != NULL; row++)
        if (fnmatch(pair, names[row], 0) == 0)
            found = marks[row] = true;
    filter->narrowed[table] |= found && !refuse;
    if (found)
        return MOE4_OK;
    if (table == MOE4_TABLE_COMBINATION)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "unknown combination '%s'; `moe4 fuzz --cases 1` lists them", pair);
    return moe4_find_row(table_name, pair, (const void *)names, sizeof *names, (size_t)row, &row);
}

static moe4_status mark_all(moe4_fuzz_filter *filter, bool refuse, const char *text) {
    char *copy = strdup(text);
    moe4_status status = copy ? MOE4_OK : MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory");
    for (char *rest = copy; rest && status == MOE4_OK;)
        status = mark_rows(filter, refuse, strsep(&rest, ","));
    free(copy);
    return status;
}

moe4_status moe4_fuzz_filter_add(moe4_fuzz_filter *filter, const char *text) {
    return mark_all(filter, false, text);
}

moe4_status moe4_fuzz_filter_refuse(moe4_fuzz_filter *filter, const char *text) {
    return mark_all(filter, true, text);
}

bool moe4_fuzz_filter_allows_row(const moe4_fuzz_filter *filter, moe4_fuzz_table table, int row) {
    if (row < 0)
        return !filter->narrowed[table];
    return !filter->refused[table][row] && (!filter->narrowed[table] || filter->wanted[table][row]);
}

bool moe4_fuzz_filter_allows(const moe4_fuzz_filter *filter, const moe4_fuzz_devices *devices,
                             const moe4_drawn *drawn) {
    moe4_fuzz_rows rows = moe4_fuzz_rows_of(devices, drawn);
    for (moe4_fuzz_table table = 0; table < MOE4_TABLE_COUNT; table++)
        if (!moe4_fuzz_filter_allows_row(filter, table, rows.of[table]))
            return false;
    return !moe4_fuzz_skips(devices, &drawn->trial.spec);
}
