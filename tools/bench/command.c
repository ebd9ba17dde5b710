/* moe4 bench: the layer's time on the GPU, beside the floor measured in the same run. */
#include "tools/bench/workload.h"
#include "tools/cli/options.h"
#include "tools/cli/progress.h"
#include "tools/commands.h"
#include "tools/report.h"

#include <inttypes.h>
#include <math.h>

typedef struct bench {
    moe4_integer_list tokens;
    moe4_schedule schedule;
    moe4_format format;
    bool json;
    moe4_device *gpu;
    double dense_teraflops; /* 0: not measured, so the floor is the read alone */
    moe4_report report;
} bench;

typedef struct result {
    const char *shape;
    int64_t tokens;
    moe4_timing timing;
    double read_us, multiply_us;
    double terabytes_a_second, teraflops;
    size_t workspace_bytes;
} result;

static double floor_us(const result *r) {
    return fmax(r->read_us, r->multiply_us);
}

static moe4_status measure(const bench *b, moe4_bench_layers *layers, result *r) {
    const moe4_case_spec *spec = &layers->spec;
    double flop =
        6.0 * (double)(spec->hidden * spec->intermediate) * (double)(r->tokens * spec->top_k);
    moe4_workload work = {0};
    moe4_status status = moe4_workload_open(&work, layers, r->tokens);
    if (status == MOE4_OK)
        status = moe4_workload_time(&work, b->schedule, &r->timing);
    if (status == MOE4_OK) {
        r->workspace_bytes = work.workspace_bytes;
        r->terabytes_a_second = work.touched_bytes / r->timing.microseconds / 1e6;
        r->teraflops = flop / r->timing.microseconds / 1e6;
        r->multiply_us = b->dense_teraflops > 0 ? flop / b->dense_teraflops / 1e6 : 0;
        status = moe4_gpu_time_read(b->gpu, (size_t)work.touched_bytes, &r->read_us);
    }
    moe4_workload_close(&work);
    return status;
}

static void print_heading(const char *shape, const moe4_bench_layers *layers) {
    const moe4_case_spec *spec = &layers->spec;
    double stored = (double)moe4_stored_expert_bytes(spec) * spec->experts;
    double held = (double)layers->copies[0]->device_bytes;
    printf("\n%s: %d experts, top-%d, H %" PRId64 ", I %" PRId64 ", %s\n", shape, spec->experts,
           spec->top_k, spec->hidden, spec->intermediate, moe4_formats[spec->down_format].name);
    printf("weights: %.1f MB on the device, %.4f times their stored size\n", held / 1e6,
           held / stored);
    printf("%7s %9s %9s %7s %6s %8s %13s  %s\n", "tokens", "time, us", "floor, us", "x floor",
           "TB/s", "TFLOP/s", "workspace, MB", "y against the oracle");
}

static void print_row(const result *r) {
    printf("%7" PRId64 " %9.1f %9.1f %7.2f %6.2f %8.1f %13.2f  %zu of %zu differ\n", r->tokens,
           r->timing.microseconds, floor_us(r), r->timing.microseconds / floor_us(r),
           r->terabytes_a_second, r->teraflops, (double)r->workspace_bytes / 1e6,
           r->timing.differing, r->timing.compared);
    (void)fflush(stdout);
}

static void add_to_report(moe4_report *report, const moe4_bench_layers *layers, const result *r) {
    char name[64];
    (void)snprintf(name, sizeof name, "%s/T%" PRId64, r->shape, r->tokens);
    json_t *details =
        json_pack("{ss sI sf sf sf sI sI sI sI}", "shape", r->shape, "tokens",
                  (json_int_t)r->tokens, "microseconds", r->timing.microseconds,
                  "floor_microseconds", floor_us(r), "read_microseconds", r->read_us,
                  "weight_bytes", (json_int_t)layers->copies[0]->device_bytes, "workspace_bytes",
                  (json_int_t)r->workspace_bytes, "compared", (json_int_t)r->timing.compared,
                  "differing", (json_int_t)r->timing.differing);
    report->incomplete |= !details;
    moe4_report_add(
        report, (moe4_check){
                    .name = name,
                    .verdict = r->timing.differing ? MOE4_FAILED : MOE4_PASSED,
                    .message = r->timing.differing ? "the timed y differs from the oracle's" : NULL,
                    .details = details,
                });
}

static moe4_status bench_shape(bench *b, const moe4_shape *shape) {
    moe4_case_spec spec = shape->spec;
    spec.gate_up_format = spec.down_format = b->format;
    moe4_bench_layers layers = {0};
    moe4_status status = moe4_bench_layers_open(&layers, b->gpu, &spec);
    if (status == MOE4_OK && !b->json)
        print_heading(shape->name, &layers);
    for (int i = 0; i < b->tokens.count && status == MOE4_OK; i++) {
        result r = {.shape = shape->name, .tokens = b->tokens.values[i]};
        moe4_progress((double)i / b->tokens.count, "%s, %" PRId64 " tokens", r.shape, r.tokens);
        status = measure(b, &layers, &r);
        moe4_progress_clear();
        if (status == MOE4_OK)
            add_to_report(&b->report, &layers, &r);
        if (status == MOE4_OK && !b->json)
            print_row(&r);
    }
    moe4_bench_layers_close(&layers);
    return status;
}

static moe4_status describe_gpu(bench *b) {
    moe4_status status = moe4_gpu_time_dense(b->gpu, &b->dense_teraflops);
    if (status == MOE4_ERROR_UNSUPPORTED)
        moe4_note("the floor counts reading alone: %s", moe4_last_error());
    else if (status != MOE4_OK)
        return status;
    moe4_report_set(&b->report, "device", moe4_json_text(b->gpu->name));
    moe4_report_set(&b->report, "toolkit", moe4_json_text(b->gpu->toolkit));
    moe4_report_set(&b->report, "format", json_string(moe4_formats[b->format].name));
    moe4_report_set(&b->report, "schedule", json_string(moe4_schedule_names[b->schedule]));
    moe4_report_set(&b->report, "dense_teraflops",
                    status == MOE4_OK ? json_real(b->dense_teraflops) : json_null());
    if (b->json)
        return MOE4_OK;
    printf("%s, %s, schedule %s\n", b->gpu->name, b->gpu->toolkit,
           moe4_schedule_names[b->schedule]);
    if (status == MOE4_OK)
        printf("dense bf16 product (cuBLAS, 8192^3): %.0f TFLOP/s\n", b->dense_teraflops);
    return MOE4_OK;
}

static moe4_status bench_shapes(bench *b, const char *only) {
    const moe4_shape *shapes = moe4_shapes;
    if (only)
        MOE4_TRY(moe4_find_shape(only, &shapes));
    MOE4_TRY(moe4_open_gpu_if_any(MOE4_DEVICE_GPU, &b->gpu));
    MOE4_TRY(describe_gpu(b));
    for (int i = 0; i < (only ? 1 : moe4_shape_count); i++)
        MOE4_TRY(bench_shape(b, &shapes[i]));
    return b->json ? moe4_report_print_json(&b->report, stdout) : MOE4_OK;
}

int moe4_bench_command(int argc, char **argv) {
    bench b = {.tokens = {8, {1, 4, 16, 64, 256, 1024, 4096, 8192}},
               .report = {.command = "bench"}};
    const char *shape = NULL, *format = "nvfp4", *schedule = "auto";
    const moe4_option options[] = {
        {"shape", "NAME", "gemma4 or qwen3 (default: each)", .text = &shape},
        {"tokens", "LIST", "token counts (default: 1,4,16,64,256,1024,4096,8192)",
         .list = &b.tokens, .min = 1, .max = MOE4_MAX_TOKENS / MOE4_BENCH_COPIES},
        {"format", "NAME", "nvfp4 (default) or bf16", .text = &format},
        {"schedule", "NAME", "auto (default), decode or prefill", .text = &schedule},
        {"json", NULL, "print JSON instead of a table", .flag = &b.json},
    };
    const moe4_syntax syntax = {
        .name = "bench",
        .usage = "[OPTIONS]",
        .about =
            "Times a generated layer on the GPU, from x, ids and weights to y, and checks the\n"
            "timed outputs against the oracle. The floor is the larger of two times from the\n"
            "same run: reading the experts used, and their products at cuBLAS's dense rate.",
        .examples = "moe4 bench --shape qwen3 --tokens 1,64,4096",
        .options = options,
        .option_count = MOE4_COUNT_OF(options),
    };
    moe4_parsed parsed;
    if (!moe4_parse_options(&syntax, argc, argv, &parsed))
        return parsed.exit_code;

    moe4_status status = moe4_find_format(format, &b.format);
    if (status == MOE4_OK)
        status = moe4_find_schedule(schedule, &b.schedule);
    if (status == MOE4_OK)
        status = bench_shapes(&b, shape);
    int exit_code = status == MOE4_OK && b.report.counts[MOE4_FAILED] ? MOE4_EXIT_FINDING
                                                                      : moe4_exit_code(status);
    moe4_report_free(&b.report);
    moe4_device_close(b.gpu);
    return exit_code;
}
