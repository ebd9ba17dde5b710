#include "fuzz/combinations.h"

#include <assert.h>
#include <pthread.h>

static moe4_combination_row rows[MOE4_MAX_COMBINATIONS];
static int row_count;

static void add(const moe4_combination_row *row) {
    assert(row_count < MOE4_MAX_COMBINATIONS);
    rows[row_count++] = *row;
}

static void add_named(moe4_combination_row row, const char *name) {
    moe4_append_to_name(row.name, ":%s", name);
    add(&row);
}

static bool splits_by(moe4_op op, moe4_setting setting) {
    const moe4_setting_rule *rules = moe4_operators[op]->settings;
    if (setting == MOE4_SETTING_ACTIVATION && rules[MOE4_SETTING_BITS].name)
        return false; /* it has rows enough */
    return rules[setting].name &&
           (setting == MOE4_SETTING_DTYPE || setting == MOE4_SETTING_ACTIVATION ||
            setting == MOE4_SETTING_BITS || setting == MOE4_SETTING_GROUP_SIZE ||
            setting == MOE4_SETTING_SCORING);
}

/* The product of the settings that split it, counted like the digits of a number. */
static void add_settings(const moe4_combination_row *plain) {
    moe4_op op = plain->spec.op;
    for (int number = 0;; number++) {
        moe4_combination_row row = *plain;
        int rest = number;
        for (moe4_setting setting = 0; setting < MOE4_SETTING_COUNT; setting++) {
            const moe4_setting_rule *rule = &moe4_operators[op]->settings[setting];
            if (!splits_by(op, setting))
                continue;
            row.spec.settings[setting] = rule->values[rest % rule->count];
            row.fixed_settings |= 1u << setting;
            rest /= rule->count;
            moe4_append_to_name(row.name, ":");
            moe4_append_setting(row.name, op, setting, row.spec.settings[setting]);
        }
        if (rest > 0)
            return;
        add(&row);
    }
}

/* Their groups and dtypes are drawn. */
static void add_fp8_scales(moe4_combination_row row) {
    for (int kind = 0; kind < MOE4_FP8_SCALE_KIND_COUNT; kind++) {
        row.spec.fp8_scales = (moe4_fp8_scale_kind)kind;
        add_named(row, moe4_fp8_scale_kind_names[kind]);
    }
}

static void add_format(moe4_combination_row row, moe4_format format) {
    row.spec.gate_up_format = row.spec.down_format = format;
    moe4_append_to_name(row.name, ":%s", moe4_formats[format].name);
    if (format == MOE4_FORMAT_FP8) {
        add_fp8_scales(row);
        return;
    }
    if (!moe4_formats[format].is_affine) {
        add(&row);
        return;
    }
    for (int group = 0; group < MOE4_GROUP_SIZE_COUNT; group++) {
        moe4_combination_row grouped = row;
        grouped.spec.group_size = moe4_group_sizes[group];
        moe4_append_to_name(grouped.name, ":g%d", grouped.spec.group_size);
        for (int dtype = 0; dtype < MOE4_SCALE_DTYPE_COUNT; dtype++) {
            grouped.spec.scale_dtype = (moe4_dtype)dtype;
            add_named(grouped, moe4_scale_dtype_names[dtype]);
        }
    }
}

/* The layout of their weights' scales is drawn. */
static void add_input_scalings(moe4_combination_row row) {
    moe4_append_to_name(row.name, ":%s", row.spec.variant->name);
    for (int scaling = 0; scaling < MOE4_SCALING_COUNT; scaling++) {
        row.spec.input_scaling = (moe4_input_scaling)scaling;
        add_named(row, moe4_input_scaling_names[scaling]);
    }
}

static void add_layers(moe4_combination_row row) {
    row.mixes_formats = true;
    add_named(row, "mixed");
    row.mixes_formats = false;
    row.fixes_storage = true;
    for (int format = 0; format < MOE4_FORMAT_COUNT; format++)
        add_format(row, (moe4_format)format);
    for (int variant = 1; variant < moe4_variant_count; variant++) {
        moe4_combination_row own = row;
        moe4_spec_set_variant(&own.spec, &moe4_variants[variant]);
        if (moe4_spec_has_e4m3_inputs(&own.spec))
            add_input_scalings(own);
        else
            add_named(own, own.spec.variant->name);
    }
}

static void add_routers(moe4_combination_row row) {
    row.fixes_router = true;
    for (int router = 0; router < MOE4_ROUTER_KIND_COUNT; router++) {
        row.spec.block.router = (moe4_router_kind)router;
        add_named(row, moe4_router_kind_names[router]);
    }
}

static void list_combinations(void) {
    for (moe4_op op = 0; op < MOE4_OP_COUNT; op++) {
        moe4_combination_row row = {.spec = {.op = op, .variant = &moe4_variants[0]}};
        moe4_append_to_name(row.name, "%s", moe4_operators[op]->name);
        if (op == MOE4_OP_FORWARD)
            add_layers(row);
        else if (op == MOE4_OP_BLOCK)
            add_routers(row);
        else
            add_settings(&row);
    }
}

int moe4_combination_count(void) {
    static pthread_once_t listed = PTHREAD_ONCE_INIT;
    (void)pthread_once(&listed, list_combinations);
    return row_count;
}

const moe4_combination_row *moe4_combination_at(int index) {
    return index < moe4_combination_count() ? &rows[index] : NULL;
}
