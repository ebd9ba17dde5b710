#include "cli/bench/layers.h"

#include "golden/fp8_support.h"

#include <math.h>

typedef struct result {
    int64_t tokens;
    moe4_timing timing, block; /* the second only with a router */
    moe4_load load;
    double read_us, multiply_us; /* both 0 without a floor */
    double terabytes_a_second, teraflops;
    size_t workspace_bytes;
    double over_silu; /* 0: no such comparison */
} result;

/* The times of the last series with SiLU, which those after it differ from only in activation. */
typedef struct baseline {
    double microseconds[MOE4_BENCH_ROUTES_COUNT][MOE4_MAX_LIST];
} baseline;

/* The results of one contender on one shape, for each token count. */
typedef struct series {
    const moe4_layer_bench *bench;
    const moe4_shape *shape;
    const moe4_contender *contender;
    moe4_text name; /* "nvfp4/w4a16", "affine4,g64/w4a16" */
    baseline *silu;
    moe4_timed_layer timed;
    double error; /* 0: not measured */
    result results[MOE4_MAX_LIST];
} series;

static bool is_alone(const moe4_layer_bench *bench) {
    return bench->contender_count == 1;
}

static double floor_us(const result *r) {
    return fmax(r->read_us, r->multiply_us);
}

static const char *routes_name(const series *s) {
    return s->bench->router ? "router" : moe4_bench_routes_names[s->timed.routes];
}

static moe4_status time_calls(const series *s, result *r) {
    moe4_workload work = {.burst = s->bench->burst};
    moe4_status status = moe4_workload_open(&work, &s->timed, r->tokens);
    if (status == MOE4_OK)
        status = moe4_workload_time(&work, s->bench->schedule, false, &r->timing);
    if (status == MOE4_OK && s->bench->router)
        status = moe4_workload_time(&work, s->bench->schedule, true, &r->block);
    r->timing.compared += r->block.compared;
    r->timing.differing += r->block.differing;
    r->load = work.load;
    r->workspace_bytes = work.workspace_bytes;
    moe4_workload_close(&work);
    return status;
}

static moe4_status measure(series *s, result *r) {
    const moe4_layer_bench *bench = s->bench;
    const moe4_case_spec *spec = &s->timed.spec;
    MOE4_TRY(time_calls(s, r));
    double flop = 6.0 * (double)(spec->hidden * spec->intermediate) * r->load.routes;
    double bytes = moe4_stored_expert_bytes(&s->timed) * r->load.experts;
    r->terabytes_a_second = bytes / r->timing.microseconds / 1e6;
    r->teraflops = flop / r->timing.microseconds / 1e6;
    if (!is_alone(bench) || !bench->device->is_gpu)
        return MOE4_OK;
    double teraflops = bench->dense_teraflops * (moe4_spec_has_e4m3_inputs(spec) ? 2 : 1);
    r->multiply_us = teraflops > 0 ? flop / teraflops / 1e6 : 0;
    return moe4_timed_layer_read_time(&s->timed, bytes, &r->read_us);
}

moe4_inversion moe4_worst_inversion(const moe4_integer_list *tokens, const double *times) {
    moe4_inversion worst = {0};
    for (int i = 0; i < tokens->count; i++)
        for (int j = 0; j < tokens->count; j++)
            if (tokens->values[i] < tokens->values[j] && times[i] / times[j] > worst.ratio)
                worst = (moe4_inversion){times[i] / times[j], tokens->values[i], tokens->values[j]};
    return worst;
}

static moe4_inversion worst_inversion(const series *s) {
    double times[MOE4_MAX_LIST] = {0};
    for (int i = 0; i < s->bench->tokens.count; i++)
        times[i] = s->results[i].timing.microseconds;
    return moe4_worst_inversion(&s->bench->tokens, times);
}

static json_t *positive_or_null(double value) {
    return value > 0 ? json_real(value) : json_null();
}

static void add_to_report(const series *s, const result *r) {
    moe4_text name =
        MOE4_TEXT("%s/%s/%s/T%" PRId64, s->shape->name, s->name.text, routes_name(s), r->tokens);
    json_t *details = json_pack(
        "{ss ss si ss ss sI sf sf so so so so sI sI ss so}", "shape", s->shape->name, "format",
        moe4_formats[s->contender->format].name, "group_size", s->contender->group_size, "variant",
        s->contender->variant->name, "routes", routes_name(s), "tokens", (json_int_t)r->tokens,
        "experts_used", r->load.experts, "routes_held", r->load.routes, "floor_microseconds",
        positive_or_null(floor_us(r)), "read_microseconds", positive_or_null(r->read_us),
        "block_microseconds", positive_or_null(r->block.microseconds), "error",
        positive_or_null(s->error), "weight_bytes", (json_int_t)s->timed.copies[0]->device_bytes,
        "workspace_bytes", (json_int_t)r->workspace_bytes, "activation",
        moe4_activation_names[s->timed.spec.activation], "over_silu",
        positive_or_null(r->over_silu));
    moe4_report_timing(s->bench->report, name.text, &r->timing, details);
}

/* ---- Tables ---- */

static int name_width(const moe4_layer_bench *bench) {
    return bench->contenders[0].has_activation ? 32 : 22;
}

static void print_shape(const moe4_layer_bench *bench, const moe4_shape *shape) {
    const moe4_case_spec *spec = &shape->spec;
    fprintf(bench->table, "\n%s: %d of %d experts, top-%d, H %" PRId64 ", I %" PRId64 "\n",
            shape->name, spec->experts, moe4_model_experts(spec), spec->top_k, spec->hidden,
            spec->intermediate);
    if (is_alone(bench))
        return;
    fprintf(bench->table, "%-*s", name_width(bench) + 8, "time in us, by tokens");
    for (int i = 0; i < bench->tokens.count; i++)
        fprintf(bench->table, " %9" PRId64, bench->tokens.values[i]);
    fprintf(bench->table, " %13s  %s\n", "float64 error", "y against the oracle");
}

static void print_row(const series *s, const result *r, FILE *table) {
    double time = r->timing.microseconds;
    fprintf(table, "%7" PRId64 " %9.1f %9.1f %9.1f %7.2f %5.2f %7.1f", r->tokens,
            r->load.routes / s->timed.spec.experts, time, floor_us(r), time / floor_us(r),
            r->terabytes_a_second, r->teraflops);
    if (s->bench->router)
        fprintf(table, " %9.1f %11.1f", r->block.microseconds, r->block.microseconds - time);
    else
        fprintf(table, " %13.2f", (double)r->workspace_bytes / 1e6);
    fprintf(table, "  %zu of %zu differ\n", r->timing.differing, r->timing.compared);
}

static void print_alone(const series *s, FILE *table) {
    double stored = moe4_stored_expert_bytes(&s->timed) * s->timed.spec.experts;
    double held = (double)s->timed.copies[0]->device_bytes;
    fprintf(table, "%s, routes: %s; %.1f MB on the device, %.4f times the stored size\n",
            s->name.text, routes_name(s), held / 1e6, held / stored);
    fprintf(
        table,
        " tokens an expert  time, us floor, us x floor  TB/s TFLOP/s %s  y against the oracle\n",
        s->bench->router ? "block, us router adds" : "workspace, MB");
    for (int i = 0; i < s->bench->tokens.count; i++)
        print_row(s, &s->results[i], table);
    moe4_inversion worst = worst_inversion(s);
    if (worst.ratio > 0)
        moe4_say(table,
                 "a batch's time over a larger one's: at most %.3f (%" PRId64 " and %" PRId64
                 " tokens)",
                 worst.ratio, worst.smaller, worst.larger);
}

static void print_beside_others(const series *s, FILE *table) {
    size_t compared = 0, differing = 0;
    fprintf(table, "%-*s %-7s", name_width(s->bench), s->name.text, routes_name(s));
    for (const result *r = s->results; r < s->results + s->bench->tokens.count; r++) {
        fprintf(table, " %9.1f", r->timing.microseconds);
        compared += r->timing.compared;
        differing += r->timing.differing;
    }
    fprintf(table, " %13.2e  %zu of %zu differ\n", s->error, differing, compared);
    if (s->results[0].over_silu == 0)
        return;
    fprintf(table, "%-*s", name_width(s->bench) + 8, "  over silu");
    for (int i = 0; i < s->bench->tokens.count; i++)
        fprintf(table, " %9.3f", s->results[i].over_silu);
    fputc('\n', table);
}

/* ---- Running ---- */

static moe4_status run_token_counts(series *s) {
    const moe4_layer_bench *bench = s->bench;
    for (int i = 0; i < bench->tokens.count; i++) {
        result *r = &s->results[i];
        *r = (result){.tokens = bench->tokens.values[i]};
        moe4_progress((double)i / bench->tokens.count, "%s, %s, %" PRId64 " tokens", s->shape->name,
                      s->name.text, r->tokens);
        MOE4_TRY(measure(s, r));
        moe4_progress_clear();
        double *silu = &s->silu->microseconds[s->timed.routes][i];
        if (s->contender->has_activation && s->contender->activation == MOE4_ACTIVATION_SILU)
            *silu = r->timing.microseconds;
        else if (*silu > 0)
            r->over_silu = r->timing.microseconds / *silu;
        add_to_report(s, r);
    }
    if (bench->table) {
        (is_alone(bench) ? print_alone : print_beside_others)(s, bench->table);
        fflush(bench->table);
    }
    return MOE4_OK;
}

static moe4_case_spec spec_of(const series *s) {
    const moe4_layer_bench *bench = s->bench;
    moe4_case_spec spec = s->shape->spec;
    moe4_spec_set_variant(&spec, s->contender->variant);
    spec.gate_up_format = spec.down_format = s->contender->format;
    spec.group_size = s->contender->group_size;
    spec.fp8_scales = bench->fp8_scales;
    if (s->contender->has_activation)
        moe4_spec_set_activation(&spec, s->contender->activation);
    spec.input_scaling = spec.down_scaling = bench->input_scaling;
    if (moe4_spec_has_e4m3_inputs(&spec))
        spec.input_scales = MOE4_INPUT_SCALES_COMMON;
    spec.op = bench->router ? MOE4_OP_BLOCK : MOE4_OP_FORWARD;
    spec.block = (moe4_block_spec){MOE4_ROUTER_SOFTMAX_NORMALIZED, .format = MOE4_FORMAT_BF16};
    return spec;
}

static moe4_text name_of(const moe4_case_spec *spec) {
    moe4_text name = MOE4_TEXT("%s", moe4_formats[spec->down_format].name);
    if (spec->group_size)
        moe4_append(&name, ",g%d", spec->group_size);
    if (spec->down_format == MOE4_FORMAT_FP8 && spec->fp8_scales != MOE4_FP8_BLOCKS)
        moe4_append(&name, ",%s", moe4_fp8_scale_kind_names[spec->fp8_scales]);
    moe4_append(&name, "/%s", spec->variant->name);
    if (moe4_spec_has_e4m3_inputs(spec) && spec->input_scaling != MOE4_SCALING_GROUP)
        moe4_append(&name, ",%s", moe4_input_scaling_names[spec->input_scaling]);
    return name;
}

static moe4_status run_series(series *s, const moe4_case_spec *spec) {
    const moe4_layer_bench *bench = s->bench;
    MOE4_TRY(moe4_timed_layer_open(&s->timed, bench->device, spec));
    if (!is_alone(bench))
        MOE4_TRY(moe4_timed_layer_error(&s->timed, &s->error));
    for (moe4_bench_routes routes = 0; routes < MOE4_BENCH_ROUTES_COUNT; routes++) {
        if (!(bench->routes >> routes & 1))
            continue;
        MOE4_TRY(moe4_timed_layer_set_routes(&s->timed, routes));
        MOE4_TRY(run_token_counts(s));
    }
    return MOE4_OK;
}

static bool has_whole_groups(const moe4_case_spec *spec, int32_t group_size) {
    return !group_size || (spec->hidden % group_size == 0 && spec->intermediate % group_size == 0);
}

moe4_status moe4_bench_shape(const moe4_layer_bench *bench, const moe4_shape *shape) {
    baseline silu = {0};
    if (bench->table)
        print_shape(bench, shape);
    for (int i = 0; i < bench->contender_count; i++) {
        series s = {.bench = bench, .shape = shape, .contender = &bench->contenders[i]};
        const moe4_case_spec spec = spec_of(&s);
        s.name = name_of(&spec);
        s.silu = &silu;
        if (s.contender->has_activation)
            moe4_append(&s.name, "/%s", moe4_activation_names[spec.activation]);
        if (moe4_spec_needs_fp8(&spec) && moe4_device_lacks_fp8(bench->device)) {
            moe4_note("%s is left out: " MOE4_LACKS_FP8, s.name.text);
            continue;
        }
        if (!has_whole_groups(&shape->spec, s.contender->group_size)) {
            moe4_note("%s is left out: %s's widths are not whole groups", s.name.text, shape->name);
            continue;
        }
        moe4_status status = run_series(&s, &spec);
        moe4_timed_layer_close(&s.timed);
        MOE4_TRY(status);
    }
    return MOE4_OK;
}
