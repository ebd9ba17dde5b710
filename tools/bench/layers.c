#include "tools/bench/layers.h"

#include "tools/bench/shapes.h"
#include "tools/bench/sweep.h"
#include "tools/bench/workload.h"
#include "tools/cli/progress.h"

#include <inttypes.h>
#include <math.h>

typedef struct result {
    int64_t tokens;
    moe4_timing timing, block; /* the second only with a router */
    moe4_load load;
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
    moe4_subject subject;
    double error; /* 0: not measured */
    result results[MOE4_MAX_LIST];
} heat;

static bool is_alone(const moe4_layer_bench *bench) {
    return bench->contender_count == 1;
}

static double floor_us(const result *r) {
    return fmax(r->read_us, r->multiply_us);
}

static const char *routes_name(const heat *h) {
    return h->bench->router ? "router" : moe4_bench_routes_names[h->subject.routes];
}

static moe4_status time_calls(const heat *h, result *r) {
    moe4_workload work = {.burst = h->bench->burst};
    moe4_status status = moe4_workload_open(&work, &h->subject, r->tokens);
    if (status == MOE4_OK)
        status = moe4_workload_time(&work, h->bench->schedule, false, &r->timing);
    if (status == MOE4_OK && h->bench->router)
        status = moe4_workload_time(&work, h->bench->schedule, true, &r->block);
    r->timing.compared += r->block.compared;
    r->timing.differing += r->block.differing;
    r->load = work.load;
    r->workspace_bytes = work.workspace_bytes;
    moe4_workload_close(&work);
    return status;
}

static moe4_status measure(heat *h, result *r) {
    const moe4_layer_bench *bench = h->bench;
    const moe4_case_spec *spec = &h->subject.spec;
    MOE4_TRY(time_calls(h, r));
    double flop = 6.0 * (double)(spec->hidden * spec->intermediate) * r->load.routes;
    double bytes = moe4_stored_expert_bytes(&h->subject) * r->load.experts;
    r->terabytes_a_second = bytes / r->timing.microseconds / 1e6;
    r->teraflops = flop / r->timing.microseconds / 1e6;
    if (!is_alone(bench) || !bench->device->is_gpu)
        return MOE4_OK;
    r->multiply_us = bench->dense_teraflops > 0 ? flop / bench->dense_teraflops / 1e6 : 0;
    return moe4_subject_read_time(&h->subject, bytes, &r->read_us);
}

static moe4_inversion worst_inversion(const heat *h) {
    double times[MOE4_MAX_LIST] = {0};
    for (int i = 0; i < h->bench->tokens.count; i++)
        times[i] = h->results[i].timing.microseconds;
    return moe4_worst_inversion(&h->bench->tokens, times);
}

static json_t *positive_or_null(double value) {
    return value > 0 ? json_real(value) : json_null();
}

static void add_to_report(const heat *h, const result *r) {
    char name[128];
    (void)snprintf(name, sizeof name, "%s/%s/%s/T%" PRId64, h->shape->name, h->name, routes_name(h),
                   r->tokens);
    json_t *details = json_pack(
        "{ss ss si ss ss sI sf sf so so so so sI sI}", "shape", h->shape->name, "format",
        moe4_formats[h->contender->format].name, "group_size", h->contender->group_size, "variant",
        h->contender->variant->name, "routes", routes_name(h), "tokens", (json_int_t)r->tokens,
        "experts_used", r->load.experts, "routes_held", r->load.routes, "floor_microseconds",
        positive_or_null(floor_us(r)), "read_microseconds", positive_or_null(r->read_us),
        "block_microseconds", positive_or_null(r->block.microseconds), "error",
        positive_or_null(h->error), "weight_bytes", (json_int_t)h->subject.copies[0]->device_bytes,
        "workspace_bytes", (json_int_t)r->workspace_bytes);
    moe4_report_timing(h->bench->report, name, &r->timing, details);
}

/* ---- Tables ---- */

static void print_shape(const moe4_layer_bench *bench, const moe4_shape *shape) {
    const moe4_case_spec *spec = &shape->spec;
    (void)fprintf(bench->table, "\n%s: %d of %d experts, top-%d, H %" PRId64 ", I %" PRId64 "\n",
                  shape->name, spec->experts, moe4_model_experts(spec), spec->top_k, spec->hidden,
                  spec->intermediate);
    if (is_alone(bench))
        return;
    (void)fprintf(bench->table, "%-30s", "time in us, by tokens");
    for (int i = 0; i < bench->tokens.count; i++)
        (void)fprintf(bench->table, " %9" PRId64, bench->tokens.values[i]);
    (void)fprintf(bench->table, " %13s  %s\n", "float64 error", "y against the oracle");
}

static void print_row(const heat *h, const result *r, FILE *table) {
    double time = r->timing.microseconds;
    (void)fprintf(table, "%7" PRId64 " %9.1f %9.1f %9.1f %7.2f %5.2f %7.1f", r->tokens,
                  r->load.routes / h->subject.spec.experts, time, floor_us(r), time / floor_us(r),
                  r->terabytes_a_second, r->teraflops);
    if (h->bench->router)
        (void)fprintf(table, " %9.1f %11.1f", r->block.microseconds, r->block.microseconds - time);
    else
        (void)fprintf(table, " %13.2f", (double)r->workspace_bytes / 1e6);
    (void)fprintf(table, "  %zu of %zu differ\n", r->timing.differing, r->timing.compared);
}

static void print_alone(const heat *h, FILE *table) {
    double stored = moe4_stored_expert_bytes(&h->subject) * h->subject.spec.experts;
    double held = (double)h->subject.copies[0]->device_bytes;
    (void)fprintf(table, "%s, routes: %s; %.1f MB on the device, %.4f times the stored size\n",
                  h->name, routes_name(h), held / 1e6, held / stored);
    (void)fprintf(
        table,
        " tokens an expert  time, us floor, us x floor  TB/s TFLOP/s %s  y against the oracle\n",
        h->bench->router ? "block, us router adds" : "workspace, MB");
    for (int i = 0; i < h->bench->tokens.count; i++)
        print_row(h, &h->results[i], table);
    moe4_inversion worst = worst_inversion(h);
    if (worst.ratio > 0)
        (void)fprintf(table,
                      "a batch's time over a larger one's: at most %.3f (%" PRId64 " and %" PRId64
                      " tokens)\n",
                      worst.ratio, worst.smaller, worst.larger);
}

static void print_beside_others(const heat *h, FILE *table) {
    size_t compared = 0, differing = 0;
    (void)fprintf(table, "%-22s %-7s", h->name, routes_name(h));
    for (const result *r = h->results; r < h->results + h->bench->tokens.count; r++) {
        (void)fprintf(table, " %9.1f", r->timing.microseconds);
        compared += r->timing.compared;
        differing += r->timing.differing;
    }
    (void)fprintf(table, " %13.2e  %zu of %zu differ\n", h->error, differing, compared);
}

/* ---- Running ---- */

static moe4_status run_token_counts(heat *h) {
    const moe4_layer_bench *bench = h->bench;
    for (int i = 0; i < bench->tokens.count; i++) {
        result *r = &h->results[i];
        *r = (result){.tokens = bench->tokens.values[i]};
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

static moe4_status run_heat(heat *h) {
    const moe4_layer_bench *bench = h->bench;
    moe4_case_spec spec = h->shape->spec;
    spec.gate_up_format = spec.down_format = h->contender->format;
    spec.group_size = h->contender->group_size;
    spec.variant = h->contender->variant;
    spec.op = bench->router ? MOE4_OP_BLOCK : MOE4_OP_FORWARD;
    spec.block = (moe4_block_spec){MOE4_ROUTER_SOFTMAX_NORMALIZED, .format = MOE4_FORMAT_BF16};
    MOE4_TRY(moe4_subject_open(&h->subject, bench->device, &spec));
    if (!is_alone(bench))
        MOE4_TRY(moe4_subject_error(&h->subject, &h->error));
    for (moe4_bench_routes routes = 0; routes < MOE4_BENCH_ROUTES_COUNT; routes++) {
        if (!(bench->routes >> routes & 1))
            continue;
        MOE4_TRY(moe4_subject_set_routes(&h->subject, routes));
        MOE4_TRY(run_token_counts(h));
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
        moe4_subject_close(&h.subject);
        MOE4_TRY(status);
    }
    return MOE4_OK;
}
