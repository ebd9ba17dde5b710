#include "tools/bench/layers.h"

#include "tools/bench/workload.h"
#include "tools/cli/progress.h"

#include <inttypes.h>
#include <math.h>

typedef struct result {
    int64_t tokens;
    moe4_timing timing;
    double read_us, multiply_us; /* both 0 without a floor */
    double terabytes_a_second, teraflops;
    size_t workspace_bytes;
} result;

/* One contender on one shape. */
typedef struct heat {
    const moe4_layer_bench *bench;
    const moe4_shape *shape;
    const moe4_contender *contender;
    char name[64]; /* "nvfp4/w4a16", "affine4,g64/w4a16" */
    moe4_bench_layers layers;
    double error;
    result results[MOE4_MAX_LIST];
} heat;

static bool is_alone(const moe4_layer_bench *bench) {
    return bench->contender_count == 1;
}

static double floor_us(const result *r) {
    return fmax(r->read_us, r->multiply_us);
}

static moe4_status measure(heat *h, result *r) {
    const moe4_layer_bench *bench = h->bench;
    const moe4_case_spec *spec = &h->layers.spec;
    double flop =
        6.0 * (double)(spec->hidden * spec->intermediate) * (double)(r->tokens * spec->top_k);
    moe4_workload work = {0};
    moe4_status status = moe4_workload_open(&work, &h->layers, r->tokens);
    if (status == MOE4_OK)
        status = moe4_workload_time(&work, bench->schedule, &r->timing);
    r->workspace_bytes = work.workspace_bytes;
    r->terabytes_a_second = work.touched_bytes / r->timing.microseconds / 1e6;
    r->teraflops = flop / r->timing.microseconds / 1e6;
    if (status == MOE4_OK && is_alone(bench) && bench->device->is_gpu) {
        r->multiply_us = bench->dense_teraflops > 0 ? flop / bench->dense_teraflops / 1e6 : 0;
        status = moe4_gpu_time_read(bench->device, (size_t)work.touched_bytes, &r->read_us);
    }
    moe4_workload_close(&work);
    return status;
}

static json_t *positive_or_null(double value) {
    return value > 0 ? json_real(value) : json_null();
}

static void add_to_report(const heat *h, const result *r) {
    char name[128];
    (void)snprintf(name, sizeof name, "%s/%s/T%" PRId64, h->shape->name, h->name, r->tokens);
    json_t *details = json_pack(
        "{ss ss si ss sI so so so sI sI}", "shape", h->shape->name, "format",
        moe4_formats[h->contender->format].name, "group_size", h->contender->group_size, "variant",
        h->contender->variant->name, "tokens", (json_int_t)r->tokens, "floor_microseconds",
        positive_or_null(floor_us(r)), "read_microseconds", positive_or_null(r->read_us), "error",
        positive_or_null(h->error), "weight_bytes", (json_int_t)h->layers.copies[0]->device_bytes,
        "workspace_bytes", (json_int_t)r->workspace_bytes);
    moe4_report_timing(h->bench->report, name, &r->timing, details);
}

/* ---- Tables ---- */

static void print_shape(const moe4_layer_bench *bench, const moe4_shape *shape) {
    const moe4_case_spec *spec = &shape->spec;
    (void)fprintf(bench->table, "\n%s: %d experts, top-%d, H %" PRId64 ", I %" PRId64 "\n",
                  shape->name, spec->experts, spec->top_k, spec->hidden, spec->intermediate);
    if (is_alone(bench))
        return;
    (void)fprintf(bench->table, "%-22s", "time in us, by tokens");
    for (int i = 0; i < bench->tokens.count; i++)
        (void)fprintf(bench->table, " %9" PRId64, bench->tokens.values[i]);
    (void)fprintf(bench->table, " %13s  %s\n", "float64 error", "y against the oracle");
}

static void print_alone(const heat *h, FILE *table) {
    double stored = (double)moe4_stored_expert_bytes(&h->layers) * h->layers.spec.experts;
    double held = (double)h->layers.copies[0]->device_bytes;
    (void)fprintf(table, "%s: relative error of y against float64 %.2e\n", h->name, h->error);
    (void)fprintf(table, "weights: %.1f MB on the device, %.4f times their stored size\n",
                  held / 1e6, held / stored);
    (void)fprintf(table, "%7s %9s %9s %7s %6s %8s %13s  %s\n", "tokens", "time, us", "floor, us",
                  "x floor", "TB/s", "TFLOP/s", "workspace, MB", "y against the oracle");
    for (const result *r = h->results; r < h->results + h->bench->tokens.count; r++)
        (void)fprintf(table,
                      "%7" PRId64 " %9.1f %9.1f %7.2f %6.2f %8.1f %13.2f  %zu of %zu differ\n",
                      r->tokens, r->timing.microseconds, floor_us(r),
                      r->timing.microseconds / floor_us(r), r->terabytes_a_second, r->teraflops,
                      (double)r->workspace_bytes / 1e6, r->timing.differing, r->timing.compared);
}

static void print_beside_others(const heat *h, FILE *table) {
    size_t compared = 0, differing = 0;
    (void)fprintf(table, "%-22s", h->name);
    for (const result *r = h->results; r < h->results + h->bench->tokens.count; r++) {
        (void)fprintf(table, " %9.1f", r->timing.microseconds);
        compared += r->timing.compared;
        differing += r->timing.differing;
    }
    (void)fprintf(table, " %13.2e  %zu of %zu differ\n", h->error, differing, compared);
}

/* ---- Running ---- */

static moe4_status run_heat(heat *h) {
    const moe4_layer_bench *bench = h->bench;
    moe4_case_spec spec = h->shape->spec;
    spec.gate_up_format = spec.down_format = h->contender->format;
    spec.group_size = h->contender->group_size;
    spec.variant = h->contender->variant;
    MOE4_TRY(moe4_bench_layers_open(&h->layers, bench->device, &spec));
    MOE4_TRY(moe4_bench_error(&h->layers, &h->error));
    for (int i = 0; i < bench->tokens.count; i++) {
        result *r = &h->results[i];
        r->tokens = bench->tokens.values[i];
        moe4_progress((double)i / bench->tokens.count, "%s, %s, %" PRId64 " tokens", h->shape->name,
                      h->name, r->tokens);
        moe4_status status = measure(h, r);
        moe4_progress_clear();
        MOE4_TRY(status);
        add_to_report(h, r);
    }
    if (bench->table) {
        (is_alone(bench) ? print_alone : print_beside_others)(h, bench->table);
        (void)fflush(bench->table);
    }
    return MOE4_OK;
}

static bool has_whole_groups(const moe4_case_spec *spec, int32_t group_size) {
    return !group_size || (spec->hidden % group_size == 0 && spec->intermediate % group_size == 0);
}

moe4_status moe4_bench_shape(const moe4_layer_bench *bench, const moe4_shape *shape) {
    if (bench->table)
        print_shape(bench, shape);
    for (int i = 0; i < bench->contender_count; i++) {
        heat h = {.bench = bench, .shape = shape, .contender = &bench->contenders[i]};
        char group[16] = "";
        if (h.contender->group_size)
            (void)snprintf(group, sizeof group, ",g%d", h.contender->group_size);
        (void)snprintf(h.name, sizeof h.name, "%s%s/%s", moe4_formats[h.contender->format].name,
                       group, h.contender->variant->name);
        if (!has_whole_groups(&shape->spec, h.contender->group_size)) {
            moe4_note("%s is left out: %s's widths are not whole groups", h.name, shape->name);
            continue;
        }
        moe4_status status = run_heat(&h);
        moe4_bench_layers_close(&h.layers);
        MOE4_TRY(status);
    }
    return MOE4_OK;
}
