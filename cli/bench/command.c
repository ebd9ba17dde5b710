/* moe4 bench: times on the GPU, beside what they are held against, measured in the same run. */
#include "cli/bench/layers.h"
#include "cli/bench/operators.h"
#include "cli/commands.h"
#include "cli/io/checkpoint_cases.h"

typedef struct request {
    const char *shapes, *routes, *formats, *variants, *schedule, *fp8_scales, *input_scaling;
    const char *activations, *folder, *like, *layer;
    int64_t sizes[MOE4_DIM_COUNT]; /* 0: the shape's */
    moe4_integer_list group_sizes;
    moe4_block_options block;
    bool sweep, operators, json, router_alone;
    bool has_tokens, has_layer_options, describes_weights, describes_block;
    moe4_checkpoint *checkpoint;
    moe4_layer_desc model;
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

static moe4_status open_checkpoint(request *asked, moe4_layer_bench *bench, moe4_shape *shape) {
    moe4_layer_desc *desc = &asked->model;
    moe4_checkpoint_info info;
    int32_t one = 0;
    MOE4_TRY(moe4_checkpoint_open_like(asked->folder, asked->like, &asked->checkpoint));
    MOE4_TRY(moe4_choose_layers(asked->checkpoint, asked->layer, &one, &info));
    int32_t layer = info.layers[0];
    desc->size = sizeof *desc;
    MOE4_TRY(moe4_checkpoint_layer(asked->checkpoint, layer, desc));
    if (bench->whole_block)
        MOE4_TRY(moe4_checkpoint_require_router(asked->checkpoint, layer));
    MOE4_TRY(moe4_describe_with_layer(asked->checkpoint, desc, &info));
    if (!info.top_k && !asked->sizes[MOE4_DIM_TOP_K])
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s does not say its top-k, so give --top-k",
                         asked->folder);
    *shape = (moe4_shape){"checkpoint", moe4_sizes_of(desc, info.top_k)};
    shape->spec.down_format = desc->down->format;
    asked->formats = moe4_formats[desc->down->format].name;
    if (moe4_formats[desc->down->format].is_affine)
        asked->group_sizes = (moe4_integer_list){1, {desc->down->group_size}};
    bench->model = desc;
    moe4_report_set(bench->report, "checkpoint", moe4_json_text(asked->folder));
    moe4_report_set(bench->report, "layer", json_integer(layer));
    return MOE4_OK;
}

static moe4_status choose_shapes(request *asked, moe4_layer_bench *bench, moe4_shape_list *shapes) {
    bool has_sizes = false;
    for (moe4_dim dim = 0; dim < MOE4_DIM_COUNT; dim++)
        has_sizes |= asked->sizes[dim] != 0;
    const char *usual = has_sizes ? "qwen3" : "gemma4,qwen3";
    shapes->count = 1;
    MOE4_TRY(asked->folder ? open_checkpoint(asked, bench, shapes->shapes)
                           : moe4_choose_shapes(asked->shapes ? asked->shapes : usual, shapes));
    if (has_sizes && shapes->count > 1)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "--experts, --top-k, --hidden and --intermediate take one --shape");
    moe4_shape *shape = shapes->shapes;
    for (moe4_dim dim = 0; dim < MOE4_DIM_COUNT; dim++)
        if (asked->sizes[dim])
            moe4_spec_set_dim(&shape->spec, dim, asked->sizes[dim]);
    if (has_sizes && !asked->folder)
        shape->name = "generated";
    int32_t experts = moe4_model_experts(&shape->spec); /* a token's are distinct */
    MOE4_TRY(moe4_check_range("the model's experts", experts, 1, MOE4_MAX_EXPERTS));
    return moe4_check_range("top-k", shape->spec.top_k, 1,
                            experts < MOE4_MAX_TOP_K ? experts : MOE4_MAX_TOP_K);
}

/* Among several layers, one whose groups do not fit is only left out. */
static moe4_status check_sizes(const moe4_layer_bench *bench, const moe4_shape *shape) {
    int64_t dims[MOE4_DIM_COUNT];
    for (int i = 0; i < bench->contender_count && !bench->model; i++) {
        if (bench->contenders[i].group_size)
            continue;
        moe4_case_spec spec = moe4_contender_spec(bench, shape, &bench->contenders[i]);
        MOE4_TRY(moe4_spec_dims(&spec, dims));
        spec = moe4_shared_spec(&spec, &bench->block);
        MOE4_TRY(moe4_in_context("the shared expert", moe4_spec_dims(&spec, dims)));
    }
    return MOE4_OK;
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
    return check_sizes(bench, shape);
}

/* Finds every wrong option before the GPU is opened. */
static moe4_status read_request(request *asked, moe4_layer_bench *bench, moe4_shape_list *shapes,
                                bool *needs_floor) {
    bool side_by_side = false;
    bench->whole_block |= asked->router_alone || asked->describes_block;
    if (asked->router_alone)
        asked->block.shared = "none";
    MOE4_TRY(moe4_choose_block(&asked->block, &bench->block));
    MOE4_TRY(choose_shapes(asked, bench, shapes));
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
    if (bench->whole_block && asked->routes)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "a block's router chooses the routes, so it takes no --routes");
    if (side_by_side && (bench->whole_block || asked->sweep))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "a block and --sweep take one format, one variant and one activation");
    if (asked->sweep)
        bench->tokens = moe4_sweep_tokens();
    if (side_by_side && !asked->has_tokens)
        bench->tokens = (moe4_integer_list){3, {1, 64, 1024}};
    return MOE4_OK;
}

static moe4_status bench_layers(request *asked, moe4_layer_bench *bench) {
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

static const char *conflict(const request *asked, const moe4_layer_bench *bench) {
    bool describes_layer = asked->describes_weights || asked->describes_block;
    if (asked->operators &&
        (asked->has_layer_options || asked->has_tokens || describes_layer || asked->folder))
        return "--operators takes no other option but --json";
    if (!asked->folder && (asked->layer || asked->like))
        return "--layer and --like need a CHECKPOINT";
    if (asked->layer && strcmp(asked->layer, "all") == 0)
        return "--layer takes one number";
    if (asked->folder && (describes_layer || asked->router_alone))
        return "a CHECKPOINT has its own sizes, formats, activation and block, which --block times";
    if (asked->folder && bench->whole_block && asked->sizes[MOE4_DIM_TOP_K])
        return "a CHECKPOINT's router has its own top-k";
    if (asked->router_alone && (bench->whole_block || asked->block.shared))
        return "--router is a block without a shared expert, so it takes no --block or --shared";
    return NULL;
}

static bool parse(int argc, char **argv, request *asked, moe4_layer_bench *bench,
                  moe4_parsed *parsed) {
    bool *of_layers = &asked->has_layer_options, *of_weights = &asked->describes_weights;
    bool *of_block = &asked->describes_block;
    const moe4_option options[] = {
        {"layer", "N", "of the checkpoint (default: its first with experts)",
         .text = &asked->layer},
        MOE4_LIKE_OPTION(&asked->like),
        {"shape", "LIST",
         "of gemma4, qwen3 (default: these two), qwen3.5, tp8,\nmixtral, deepseek and gpt-oss-20b; "
         "or all",
         .text = &asked->shapes, .given = of_weights},
        {"experts", "E", "in place of the shape's, which is then qwen3 by default",
         .integer = &asked->sizes[MOE4_DIM_EXPERTS], .min = 1, .max = MOE4_MAX_EXPERTS,
         .given = of_weights},
        {"hidden", "H", "likewise", .integer = &asked->sizes[MOE4_DIM_HIDDEN], .min = 1,
         .max = MOE4_MAX_WIDTH, .given = of_weights},
        {"intermediate", "I", "likewise", .integer = &asked->sizes[MOE4_DIM_INTERMEDIATE], .min = 1,
         .max = MOE4_MAX_WIDTH, .given = of_weights},
        {"top-k", "K", "likewise, or in place of the checkpoint's",
         .integer = &asked->sizes[MOE4_DIM_TOP_K], .min = 1, .max = MOE4_MAX_TOP_K,
         .given = of_layers},
        {"tokens", "LIST",
         "token counts (default: 1,4,16,64,256,1024,4096,8192,\nor 1,64,1024 side by side)",
         .list = &bench->tokens, .min = 1, .max = MOE4_MAX_TOKENS / MOE4_BENCH_COPIES,
         .given = &asked->has_tokens},
        {"sweep", NULL, "37 token counts from 1 to 8192 instead", .flag = &asked->sweep,
         .given = of_layers},
        {"routes", "LIST", "of uniform (default) and skewed", .text = &asked->routes,
         .given = of_layers},
        {"block", NULL,
         "also time the experts with a shared one, and the whole\nblock. The next five options "
         "imply it",
         .flag = &bench->whole_block, .given = of_layers},
        {"shared", "FORMAT", "of the shared expert (default: the others'), or none",
         .text = &asked->block.shared, .given = of_block},
        {"shared-intermediate", "I", "its width (default: the others')",
         .integer = &asked->block.shared_intermediate, .min = 1, .max = MOE4_MAX_WIDTH,
         .given = of_block},
        {"shared-gate", NULL, "a sigmoid weights it, as in Qwen", .flag = &asked->block.shared_gate,
         .given = of_block},
        {"router-kind", "NAME",
         "softmax_normalized (default), sigmoid_biased,\nsigmoid_grouped (DeepSeek's), and more",
         .text = &asked->block.router_kind, .given = of_block},
        {"router-format", "NAME", "bf16 (default) or f32", .text = &asked->block.router_format,
         .given = of_block},
        {"router", NULL, "short for --shared none", .flag = &asked->router_alone,
         .given = of_layers},
        {"format", "LIST",
         "of nvfp4, bf16, mxfp4, affine2 to affine6, affine8,\nfp8 and mxfp8; or all (default: the "
         "shape's own,\nbut fp8 for w8a8 and mxfp4 for w4a8)",
         .text = &asked->formats, .given = of_weights},
        {"group-size", "LIST", "of affine formats: 32, 64 (default) or 128",
         .list = &asked->group_sizes, .min = 32, .max = 128, .given = of_weights},
        {"variant", "LIST", "names from 'moe4 variants', or all (default: w4a16)",
         .text = &asked->variants, .given = of_layers},
        {"activation", "LIST",
         "names, or all (default: the shape's own). With silu\namong them, each is also given "
         "over silu's time",
         .text = &asked->activations, .given = of_weights},
        MOE4_FP8_OPTIONS(&asked->fp8_scales, &asked->input_scaling, of_weights),
        {"schedule", "NAME", "auto (default), decode or prefill", .text = &asked->schedule,
         .given = of_layers},
        {"burst", NULL,
         "rest before each time, and replay for about 50 ms,\nbefore the power limit lowers the "
         "clock",
         .flag = &bench->burst, .given = of_layers},
        {"dense-rate", "TFLOPS", "of the floor's bf16 products (default: cuBLAS is timed)",
         .real = &bench->dense_teraflops, .min = 1, .max = 1000000, .given = of_layers},
        {"operators", NULL, "time single operators beside a device copy instead",
         .flag = &asked->operators},
        {"json", NULL, "print JSON instead of a table", .flag = &asked->json},
    };
    const moe4_syntax syntax = {
        .name = "bench",
        .usage = "[CHECKPOINT] [OPTIONS]",
        .about =
            "Times a generated layer or a checkpoint's on the GPU, from x, ids and weights to y,\n"
            "and checks the timed outputs against the oracle. The floor is the larger of two\n"
            "times from the same run: reading the routed experts used, and their products at\n"
            "cuBLAS's dense bf16 rate, or twice that for w8a8 and w4a8. Several formats,\n"
            "variants or activations are shown side by side, without floors.",
        .examples = "moe4 bench --shape qwen3 --tokens 1,64,4096\n"
                    "moe4 bench --shape all --routes uniform,skewed --sweep\n"
                    "moe4 bench --shape qwen3.5 --block\n"
                    "moe4 bench --shape tp8 --router-kind sigmoid_grouped --router-format f32\n"
                    "moe4 bench --experts 512 --top-k 10 --intermediate 512 --shared bf16\n"
                    "moe4 bench model --layer 3 --block\n"
                    "moe4 bench --shape gemma4 --variant all\n"
                    "moe4 bench --variant w8a8 --fp8-scales rows --input-scaling token\n"
                    "moe4 bench --format nvfp4,affine4 --group-size 32,64\n"
                    "moe4 bench --shape qwen3 --activation all --burst\n"
                    "moe4 bench --operators\n"
                    "moe4 bench oracle --help",
        MOE4_OPTIONS(options),
        .max_operands = 1};
    return moe4_parse_options(&syntax, argc, argv, parsed);
}

int moe4_bench_command(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "oracle") == 0)
        return moe4_bench_oracle_command(argc - 1, argv + 1);
    moe4_report report = {.command = "bench"};
    moe4_layer_bench bench = {.tokens = {8, {1, 4, 16, 64, 256, 1024, 4096, 8192}},
                              .report = &report};
    request asked = {.variants = "w4a16", .schedule = "auto", .group_sizes = {1, {64}}};
    moe4_parsed parsed;
    if (!parse(argc, argv, &asked, &bench, &parsed))
        return parsed.exit_code;
    asked.folder = parsed.operands[0];
    if (conflict(&asked, &bench))
        return moe4_usage_error("bench", "%s", conflict(&asked, &bench));

    bench.table = asked.json ? NULL : stdout;
    moe4_status status = asked.operators ? bench_operators(&bench) : bench_layers(&asked, &bench);
    moe4_device_close(bench.device);
    moe4_checkpoint_close(asked.checkpoint);
    return moe4_report_finish(&report, status, asked.json, NULL);
}
