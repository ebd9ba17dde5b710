/* moe4 bench: times on the GPU, beside what they are held against, measured in the same run. */
#include "cli/bench/layers.h"
#include "cli/bench/operators.h"
#include "cli/commands.h"

typedef struct request {
    const char *shapes, *routes, *formats, *variants, *schedule, *fp8_scales, *input_scaling;
    const char *activations;
    moe4_integer_list group_sizes;
    bool sweep, operators, json;
    bool has_tokens, has_layer_options;
} request;

static moe4_status open_gpu(moe4_layer_bench *bench) {
    MOE4_TRY(moe4_open_gpu_if_any(MOE4_DEVICE_GPU, &bench->device));
    moe4_report_set_device(bench->report, bench->device);
    moe4_say(bench->table, "%s, %s", bench->device->name, bench->device->toolkit);
    return MOE4_OK;
}

static moe4_status time_dense_product(moe4_layer_bench *bench) {
    moe4_status status = moe4_gpu_time_dense(bench->device, bench->burst, &bench->dense_teraflops);
    if (status == MOE4_ERROR_UNSUPPORTED) {
        moe4_note("the floor counts reading alone: %s", moe4_last_error());
        return MOE4_OK;
    }
    if (status == MOE4_OK)
        moe4_say(bench->table, "dense bf16 product (cuBLAS, 8192^3): %.0f TFLOP/s",
                 bench->dense_teraflops);
    return status;
}

static moe4_status choose_contenders(const request *asked, const moe4_shape *shape,
                                     moe4_layer_bench *bench) {
    bool has_fp8 = false, has_e4m3_inputs = false;
    bench->shape_format = shape->spec.down_format;
    MOE4_TRY(moe4_choose_contenders(bench, asked->formats, &asked->group_sizes, asked->variants));
    if (asked->activations)
        MOE4_TRY(moe4_choose_activations(bench, asked->activations));
    for (int i = 0; i < bench->contender_count; i++) {
        has_fp8 |= bench->contenders[i].format == MOE4_FORMAT_FP8;
        has_e4m3_inputs |= moe4_variant_has_e4m3_inputs(bench->contenders[i].variant);
    }
    if (asked->fp8_scales && !has_fp8)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "--fp8-scales needs --format fp8 or --variant w8a8");
    if (asked->input_scaling && !has_e4m3_inputs)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "--input-scaling needs --variant w8a8 or w4a8");
    return MOE4_OK;
}

/* Finds every wrong option before the GPU is opened. */
static moe4_status read_request(const request *asked, moe4_layer_bench *bench,
                                moe4_shape_list *shapes, bool *needs_floor) {
    bool side_by_side = false;
    MOE4_TRY(moe4_choose_shapes(asked->shapes, shapes));
    MOE4_TRY(moe4_choose_routes(asked->routes ? asked->routes : "uniform", &bench->routes));
    MOE4_TRY(moe4_find_schedule(asked->schedule, &bench->schedule));
    if (asked->fp8_scales)
        MOE4_TRY(moe4_find_fp8_scale_kind(asked->fp8_scales, &bench->fp8_scales));
    if (asked->input_scaling)
        MOE4_TRY(moe4_find_input_scaling(asked->input_scaling, &bench->input_scaling));
    for (int i = 0; i < shapes->count; i++) {
        MOE4_TRY(choose_contenders(asked, &shapes->shapes[i], bench));
        *(bench->contender_count == 1 ? needs_floor : &side_by_side) = true;
    }
    if (asked->sweep && asked->has_tokens)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "--sweep has its own token counts, so takes no --tokens");
    if (bench->router && asked->routes)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "--router chooses the routes, so takes no --routes");
    if (side_by_side && (bench->router || asked->sweep))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "--router and --sweep take one format, one variant and one activation");
    if (asked->sweep)
        bench->tokens = moe4_sweep_tokens();
    if (side_by_side && !asked->has_tokens)
        bench->tokens = (moe4_integer_list){3, {1, 64, 1024}};
    return MOE4_OK;
}

static moe4_status bench_layers(const request *asked, moe4_layer_bench *bench) {
    moe4_shape_list shapes = {0};
    bool needs_floor = false;
    MOE4_TRY(read_request(asked, bench, &shapes, &needs_floor));
    MOE4_TRY(open_gpu(bench));
    moe4_say(bench->table, "schedule: %s%s", moe4_schedule_names[bench->schedule],
             bench->burst ? "; timed in bursts" : "");
    if (needs_floor && bench->dense_teraflops == 0)
        MOE4_TRY(time_dense_product(bench));
    moe4_report_set(bench->report, "schedule", json_string(moe4_schedule_names[bench->schedule]));
    moe4_report_set(bench->report, "burst", json_boolean(bench->burst));
    moe4_report_set(bench->report, "dense_teraflops",
                    bench->dense_teraflops > 0 ? json_real(bench->dense_teraflops) : json_null());
    for (int i = 0; i < shapes.count; i++) {
        MOE4_TRY(choose_contenders(asked, &shapes.shapes[i], bench));
        MOE4_TRY(moe4_bench_shape(bench, &shapes.shapes[i]));
    }
    if (bench->report->counts[MOE4_PASSED] + bench->report->counts[MOE4_FAILED] == 0)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "no layer was left to time");
    return MOE4_OK;
}

static moe4_status bench_operators(moe4_layer_bench *bench) {
    MOE4_TRY(open_gpu(bench));
    return moe4_bench_operators(bench->device, bench->table, bench->report);
}

int moe4_bench_command(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "oracle") == 0)
        return moe4_bench_oracle_command(argc - 1, argv + 1);
    moe4_report report = {.command = "bench"};
    moe4_layer_bench bench = {.tokens = {8, {1, 4, 16, 64, 256, 1024, 4096, 8192}},
                              .report = &report};
    request asked = {.shapes = "gemma4,qwen3",
                     .variants = "w4a16",
                     .schedule = "auto",
                     .group_sizes = {1, {64}}};
    bool *of_layers = &asked.has_layer_options;
    const moe4_option options[] = {
        {"shape", "LIST",
         "of gemma4, qwen3 (default: these two), mixtral,\ndeepseek and gpt-oss-20b; or all",
         .text = &asked.shapes, .given = of_layers},
        {"tokens", "LIST",
         "token counts (default: 1,4,16,64,256,1024,4096,8192,\nor 1,64,1024 side by side)",
         .list = &bench.tokens, .min = 1, .max = MOE4_MAX_TOKENS / MOE4_BENCH_COPIES,
         .given = &asked.has_tokens},
        {"sweep", NULL, "37 token counts from 1 to 8192 instead", .flag = &asked.sweep,
         .given = of_layers},
        {"routes", "LIST", "of uniform (default) and skewed", .text = &asked.routes,
         .given = of_layers},
        {"router", NULL, "also time the block with a bf16 softmax router", .flag = &bench.router,
         .given = of_layers},
        {"format", "LIST",
         "of nvfp4, bf16, mxfp4, affine2 to affine6, affine8,\nfp8 and mxfp8; or all (default: the "
         "shape's own,\nbut fp8 for w8a8 and mxfp4 for w4a8)",
         .text = &asked.formats, .given = of_layers},
        {"group-size", "LIST", "of affine formats: 32, 64 (default) or 128",
         .list = &asked.group_sizes, .min = 32, .max = 128, .given = of_layers},
        {"variant", "LIST", "names from 'moe4 variants', or all (default: w4a16)",
         .text = &asked.variants, .given = of_layers},
        {"activation", "LIST",
         "names, or all (default: the shape's own). With silu\namong them, each is also given "
         "over silu's time",
         .text = &asked.activations, .given = of_layers},
        MOE4_FP8_OPTIONS(&asked.fp8_scales, &asked.input_scaling, of_layers),
        {"schedule", "NAME", "auto (default), decode or prefill", .text = &asked.schedule,
         .given = of_layers},
        {"burst", NULL,
         "rest before each time, and replay for about 50 ms,\nbefore the power limit lowers the "
         "clock",
         .flag = &bench.burst, .given = of_layers},
        {"dense-rate", "TFLOPS", "of the floor's bf16 products (default: cuBLAS is timed)",
         .real = &bench.dense_teraflops, .min = 1, .max = 1000000, .given = of_layers},
        {"operators", NULL, "time single operators beside a device copy instead",
         .flag = &asked.operators},
        {"json", NULL, "print JSON instead of a table", .flag = &asked.json},
    };
    const moe4_syntax syntax = {
        .name = "bench",
        .usage = "[OPTIONS]",
        .about =
            "Times a generated layer on the GPU, from x, ids and weights to y, and checks the\n"
            "timed outputs against the oracle. The floor is the larger of two times from the\n"
            "same run: reading the experts used, and their products at cuBLAS's dense bf16 rate,\n"
            "or twice that for w8a8 and w4a8. Several formats, variants or activations are\n"
            "shown side by side, without floors.",
        .examples = "moe4 bench --shape qwen3 --tokens 1,64,4096\n"
                    "moe4 bench --shape all --routes uniform,skewed --sweep\n"
                    "moe4 bench --router --tokens 1\n"
                    "moe4 bench --shape gemma4 --variant all\n"
                    "moe4 bench --variant w8a8 --fp8-scales rows --input-scaling token\n"
                    "moe4 bench --format nvfp4,affine4 --group-size 32,64\n"
                    "moe4 bench --shape qwen3 --activation all --burst\n"
                    "moe4 bench --operators\n"
                    "moe4 bench oracle --help",
        MOE4_OPTIONS(options)};
    moe4_parsed parsed;
    if (!moe4_parse_options(&syntax, argc, argv, &parsed))
        return parsed.exit_code;
    if (asked.operators && (asked.has_layer_options || asked.has_tokens))
        return moe4_usage_error("bench", "--operators takes no other option but --json");

    bench.table = asked.json ? NULL : stdout;
    moe4_status status = asked.operators ? bench_operators(&bench) : bench_layers(&asked, &bench);
    moe4_device_close(bench.device);
    return moe4_report_finish(&report, status, asked.json, NULL);
}
