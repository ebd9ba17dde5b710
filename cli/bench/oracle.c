/* moe4 bench oracle: the CPU device's whole layer, beside sgemm on the same products. */
#include "cli/bench/layers.h"
#include "cli/bench/sgemm.h"
#include "cli/commands.h"
#include "cpu/device.h"

#include <malloc.h>
#include <math.h>
#include <stdlib.h>
#include <time.h>

typedef struct request {
    const char *shape, *formats, *variant, *path;
    moe4_integer_list threads, routes;
    int64_t experts, repeats;
    const char *sgemm_kernels; /* NULL: there is no OpenBLAS to compare with */
    FILE *table;               /* NULL: none is printed */
    moe4_report report;
} request;

/* One format at one token count. It starts zeroed, and may be closed after a failure. */
typedef struct workload {
    const char *format;
    int64_t routes_an_expert;
    moe4_case call;
    moe4_sgemm_layer sgemm;
    moe4_case last_token;
    moe4_runner plain;
    moe4_result expected; /* of the last token, by the plain path */
} workload;

typedef struct measurement {
    int threads;
    double microseconds, sgemm_microseconds; /* the least of the repeats; NaN: not timed */
    double added_bytes;                      /* the peak during a call; negative: unknown */
    bool differs;
} measurement;

/* In microseconds. One thread is timed by its own clock, so that other programs count for less. */
static double now(int threads) {
    struct timespec time;
    clock_gettime(threads == 1 ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e6 + (double)time.tv_nsec / 1e3;
}

/* The most memory that has been resident since the last reset, or -1. */
static double peak_bytes(void) {
    FILE *status = fopen("/proc/self/status", "r");
    double bytes = -1;
    char line[256];
    while (status && fgets(line, sizeof line, status))
        if (strncmp(line, "VmHWM:", 6) == 0)
            bytes = 1024 * strtod(line + 6, NULL);
    if (status)
        fclose(status);
    return bytes;
}

/* Gives what is resident now, or -1 where the system keeps no such peak. */
static double reset_peak(void) {
    malloc_trim(0);
    FILE *references = fopen("/proc/self/clear_refs", "w");
    if (!references)
        return -1;
    fputs("5", references);
    return fclose(references) == 0 ? peak_bytes() : -1;
}

static moe4_status prepare(workload *work, const moe4_case_spec *spec) {
    moe4_cpu_options options = {sizeof options, .path = MOE4_CPU_PLAIN};
    MOE4_TRY(moe4_case_generate(spec, &work->call));
    MOE4_TRY(moe4_sgemm_open(&work->sgemm, &work->call));
    MOE4_TRY(moe4_cpu_open(&options, &work->plain.device));
    MOE4_TRY(moe4_case_select(&work->call, &(int64_t){spec->tokens - 1}, 1, &work->last_token));
    MOE4_TRY(moe4_runner_load(&work->plain, &work->last_token));
    return moe4_runner_run(&work->plain, &work->last_token, (moe4_run_options){0}, &work->expected);
}

static moe4_status time_layer(const workload *work, const moe4_layer *layer, measurement *m) {
    const moe4_case *call = &work->call;
    const moe4_resolved_operand *y = &call->operands[MOE4_LAYER_Y];
    double resident = reset_peak();
    moe4_forward_args args = {.size = sizeof args,
                              .tokens = call->dims[MOE4_DIM_TOKENS],
                              .top_k = (int32_t)call->dims[MOE4_DIM_TOP_K],
                              .x = call->inputs[MOE4_LAYER_X],
                              .ids = call->inputs[MOE4_LAYER_IDS],
                              .weights = call->inputs[MOE4_LAYER_WEIGHTS]};
    MOE4_TRY(moe4_device_alloc(layer->device, y->bytes, &args.y));
    memset(args.y, 0xff, y->bytes);
    double start = now(m->threads);
    moe4_status status = moe4_layer_forward(layer, &args);
    m->microseconds = fmin(m->microseconds, now(m->threads) - start);
    m->added_bytes = resident < 0 ? -1 : fmax(m->added_bytes, peak_bytes() - resident);
    m->differs |= memcmp((const char *)args.y + y->bytes - y->token_bytes,
                         work->expected.outputs[MOE4_LAYER_Y], y->token_bytes) != 0;
    moe4_device_free(layer->device, args.y);
    return status;
}

static moe4_status time_sgemm(const workload *work, measurement *m) {
    MOE4_TRY(moe4_sgemm_check_room(m->threads));
    for (int weights_first = 0; weights_first < 2; weights_first++) {
        double start = now(m->threads);
        moe4_sgemm_run(&work->sgemm, weights_first, m->threads);
        m->sgemm_microseconds = fmin(m->sgemm_microseconds, now(m->threads) - start);
    }
    return MOE4_OK;
}

/* The two take turns, so that both meet the same load. */
static moe4_status measure(const request *asked, const workload *work, moe4_device *cpu,
                           measurement *m) {
    moe4_layer *layer = NULL;
    moe4_status status = moe4_case_create_layer(&work->call, cpu, &layer);
    for (int64_t i = 0; i < asked->repeats && status == MOE4_OK; i++) {
        status = time_layer(work, layer, m);
        if (status == MOE4_OK && asked->sgemm_kernels)
            status = time_sgemm(work, m);
    }
    moe4_layer_destroy(layer);
    return status;
}

static void show(request *asked, const workload *work, const char *path, const measurement *m,
                 double gain) {
    const moe4_sgemm_layer *sizes = &work->sgemm;
    double kiloflop = 6e-3 * (double)(sizes->hidden * sizes->intermediate) * (double)sizes->routes;
    double ratio = m->sgemm_microseconds / m->microseconds;
    moe4_text name = MOE4_TEXT("%s/%s/routes%" PRId64 "/threads%d", work->format, path,
                               work->routes_an_expert, m->threads);
    const char *megabytes = m->added_bytes < 0 ? "-" : MOE4_TEXT("%.1f", m->added_bytes / 1e6).text;
    moe4_say(asked->table, "%-8s %-7s %6" PRId64 " %7d %9.1f %8.1f %8.1f %6.3f %6.2f %7s%s",
             work->format, path, work->routes_an_expert, m->threads, m->microseconds / 1e3,
             kiloflop / m->microseconds, kiloflop / m->sgemm_microseconds, ratio, gain, megabytes,
             m->differs ? "  DIFFERS" : "");
    json_t *details =
        json_pack("{ss ss sI si sf so? so? sf so}", "format", work->format, "path", path, "routes",
                  (json_int_t)work->routes_an_expert, "threads", m->threads, "microseconds",
                  m->microseconds, "sgemm_microseconds", json_real(m->sgemm_microseconds), "ratio",
                  json_real(ratio), "gain", gain, "added_bytes",
                  m->added_bytes < 0 ? json_null() : json_integer((json_int_t)m->added_bytes));
    const char *failure = m->differs ? "the timed output differs from the plain path's" : NULL;
    moe4_report_add(&asked->report, moe4_check_of(name.text, failure, 0, details));
}

static moe4_status bench_threads(request *asked, const workload *work, moe4_cpu_path path) {
    double first_microseconds = 0;
    for (int i = 0; i < asked->threads.count; i++) {
        moe4_cpu_options options = {sizeof options, .path = path,
                                    .threads = asked->threads.values[i]};
        measurement m = {(int)options.threads, NAN, .sgemm_microseconds = NAN};
        moe4_device *cpu = NULL;
        MOE4_TRY(moe4_cpu_open(&options, &cpu));
        const char *name = moe4_as_cpu(cpu)->path->name;
        moe4_status status = measure(asked, work, cpu, &m);
        moe4_device_close(cpu);
        MOE4_TRY(status);
        first_microseconds = i == 0 ? m.microseconds : first_microseconds;
        show(asked, work, name, &m, first_microseconds / m.microseconds);
    }
    return MOE4_OK;
}

static moe4_status bench_workload(request *asked, moe4_case_spec spec, int64_t routes_an_expert,
                                  moe4_cpu_path path) {
    workload work = {moe4_formats[spec.down_format].name, .routes_an_expert = routes_an_expert};
    spec.tokens = (routes_an_expert * spec.experts + spec.top_k - 1) / spec.top_k;
    moe4_status status = prepare(&work, &spec);
    if (status == MOE4_OK)
        status = bench_threads(asked, &work, path);
    moe4_result_free(&work.expected);
    moe4_runner_release(&work.plain);
    moe4_device_close(work.plain.device);
    moe4_case_free(&work.last_token);
    moe4_sgemm_close(&work.sgemm);
    moe4_case_free(&work.call);
    return status;
}

static void introduce(request *asked, const moe4_case_spec *spec) {
    moe4_report_set(&asked->report, "shape", json_string(asked->shape));
    moe4_report_set(&asked->report, "variant", json_string(spec->variant->name));
    moe4_report_set(&asked->report, "experts", json_integer(spec->experts));
    const char *kernels = asked->sgemm_kernels;
    moe4_report_set(&asked->report, "sgemm_kernels",
                    kernels ? moe4_json_text(kernels) : json_null());
    moe4_say(asked->table,
             "%s, %s: %d experts, top-%d, H %" PRId64 ", I %" PRId64 "; sgemm's kernels: %s",
             asked->shape, spec->variant->name, spec->experts, spec->top_k, spec->hidden,
             spec->intermediate,
             kernels ? kernels : "none, since libopenblas.so.0 cannot be loaded");
    moe4_say(asked->table,
             "format   path    routes threads        ms  GFLOP/s    sgemm  ratio   gain      MB");
}

static moe4_status bench(request *asked) {
    const moe4_shape *shape = NULL;
    const moe4_variant *variant = NULL;
    moe4_layer_bench layers = {0};
    moe4_cpu_path path = MOE4_CPU_AUTO;
    MOE4_TRY(moe4_find_shape(asked->shape, &shape));
    MOE4_TRY(moe4_find_cpu_path(asked->path, &path));
    MOE4_TRY(moe4_find_variant(asked->variant, &variant));
    const moe4_format_row *only = variant->recipe->only_format;
    const char *formats = asked->formats ? asked->formats : only ? only->name : "nvfp4";
    MOE4_TRY(
        moe4_choose_contenders(&layers, formats, &(moe4_integer_list){1, {64}}, variant->name));
    moe4_case_spec spec = {.variant = variant,
                           .activation = shape->spec.activation,
                           .experts = (int32_t)asked->experts,
                           .hidden = shape->spec.hidden,
                           .intermediate = shape->spec.intermediate,
                           .top_k = (int32_t)moe4_min(shape->spec.top_k, asked->experts)};
    MOE4_TRY(moe4_sgemm_check_room(1));
    asked->sgemm_kernels = moe4_sgemm_load();
    introduce(asked, &spec);
    for (int c = 0; c < layers.contender_count; c++) {
        spec.gate_up_format = spec.down_format = layers.contenders[c].format;
        spec.group_size = spec.down_format == MOE4_FORMAT_FP8 ? MOE4_SEGMENT_COLUMNS : 0;
        for (int r = 0; r < asked->routes.count; r++)
            MOE4_TRY(bench_workload(asked, spec, asked->routes.values[r], path));
    }
    return MOE4_OK;
}

int moe4_bench_oracle_command(int argc, char **argv) {
    request asked = {.shape = moe4_shapes[0].name,
                     .path = "auto",
                     .threads = {1, {1}},
                     .routes = {1, {64}},
                     .experts = 16,
                     .repeats = 3,
                     .report.command = "bench oracle"};
    bool json = false;
    const moe4_option options[] = {
        {"shape", "NAME", "gemma4 (default) or qwen3: H, I, top-k and activation",
         .text = &asked.shape},
        {"experts", "N", "default: 16", .integer = &asked.experts, .min = 1,
         .max = MOE4_MAX_EXPERTS},
        {"routes", "LIST", "tokens an expert, on average (default: 64)", .list = &asked.routes,
         .min = 1, .max = MOE4_MAX_TOKENS},
        {"format", "LIST", "as in 'moe4 bench', or all (default: nvfp4, or the variant's)",
         .text = &asked.formats},
        {"variant", "NAME", "default: w4a16", .text = &asked.variant},
        {"path", "NAME", "auto (default), plain, avx2 or avx512", .text = &asked.path},
        {"threads", "LIST", "default: 1; the gain is over the first", .list = &asked.threads,
         .min = 1, .max = MOE4_MOST_SGEMM_THREADS},
        {"repeats", "N", "of which the fastest counts (default: 3)", .integer = &asked.repeats,
         .min = 1, .max = 1000},
        {"json", NULL, "print JSON instead of a table", .flag = &json},
    };
    const moe4_syntax syntax = {
        .name = "bench oracle",
        .usage = "[OPTIONS]",
        .about = "Times a generated layer on the oracle, from x, ids and weights to y, beside\n"
                 "OpenBLAS's sgemm on the same products and threads. The last token is checked\n"
                 "against the plain path. MB is the most memory that a call adds, with its y.",
        .examples = "OPENBLAS_CORETYPE=Haswell moe4 bench oracle --path avx2 --format all\n"
                    "moe4 bench oracle --variant w8a8 --threads 1,4,16\n"
                    "moe4 bench oracle --routes 64,640",
        MOE4_OPTIONS(options)};
    moe4_parsed parsed;
    if (!moe4_parse_options(&syntax, argc, argv, &parsed))
        return parsed.exit_code;
    asked.table = json ? NULL : stdout;
    moe4_status status = bench(&asked);
    return moe4_report_finish(&asked.report, status, json, NULL);
}
