/* `moe4 verify`: its options, and the choice of what it compares. */
#include "cli/verify/verify.h"

#include "cli/commands.h"
#include "golden/crosscheck.h"

typedef struct request {
    const char *shape, *format, *activation, *variant, *schedule, *routes, *values;
    const char *fp8_scales, *input_scaling;
    const char *checkpoint, *like, *layer, *input, *junit;
    int64_t experts, hidden, intermediate, top_k, group_size;
    uint64_t seed;
    moe4_device_choice device;
    bool json, shape_given;
    /* Whether an option was given that describes a generated layer, generated inputs, or a GPU's
     * runs. */
    bool layer_described, calls_described, runs_described;
    moe4_verify_plan plan;
    int32_t layer_number;
    moe4_input tensors;
} request;

/* The variant comes first, since it may have a format of its own. */
static moe4_status resolve_storage(const request *r, moe4_case_spec *spec) {
    const moe4_variant *variant;
    MOE4_TRY(moe4_find_variant(r->variant, &variant));
    moe4_spec_set_variant(spec, variant);
    if (r->format)
        MOE4_TRY(moe4_find_format(r->format, &spec->gate_up_format));
    spec->down_format = spec->gate_up_format;
    spec->group_size = (int32_t)r->group_size;
    if (r->group_size && !moe4_spec_chooses_scales(spec))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "--group-size needs an affine --format, or fp8");
    if (r->fp8_scales)
        MOE4_TRY(moe4_find_fp8_scale_kind(r->fp8_scales, &spec->fp8_scales));
    if (r->fp8_scales && !moe4_spec_has_format(spec, MOE4_FORMAT_FP8))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "--fp8-scales needs --format fp8 or --variant w8a8");
    if (r->input_scaling)
        MOE4_TRY(moe4_find_input_scaling(r->input_scaling, &spec->input_scaling));
    if (r->input_scaling && !moe4_spec_has_e4m3_inputs(spec))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "--input-scaling needs --variant w8a8 or w4a8");
    spec->down_scaling = spec->input_scaling;
    return MOE4_OK;
}

static moe4_status resolve_names(request *r) {
    moe4_case_spec *spec = &r->plan.spec;
    const moe4_shape *shape;
    MOE4_TRY(moe4_find_shape(r->shape, &shape));
    r->plan.name = r->experts || r->hidden || r->intermediate ? "generated" : shape->name;
    *spec = shape->spec;
    spec->seed = r->seed;
    spec->top_k = r->top_k ? (int32_t)r->top_k : spec->top_k;
    spec->experts = r->experts ? (int32_t)r->experts : spec->experts;
    spec->hidden = r->hidden ? r->hidden : spec->hidden;
    spec->intermediate = r->intermediate ? r->intermediate : spec->intermediate;
    MOE4_TRY(resolve_storage(r, spec));
    if (r->activation) {
        moe4_activation activation;
        MOE4_TRY(moe4_find_activation(r->activation, &activation));
        moe4_spec_set_activation(spec, activation);
    }
    if (r->routes)
        MOE4_TRY(moe4_find_route_kind(r->routes, &spec->routes));
    if (r->values)
        MOE4_TRY(moe4_find_value_kind(r->values, &spec->values));
    if (r->schedule && strcmp(r->schedule, "all") != 0) {
        moe4_schedule schedule;
        MOE4_TRY(moe4_find_schedule(r->schedule, &schedule));
        r->plan.schedules = 1u << schedule;
    }
    return moe4_spec_dims(spec, (int64_t[MOE4_DIM_COUNT]){0});
}

static moe4_status open_files(request *r) {
    moe4_verify_plan *plan = &r->plan;
    moe4_checkpoint_info info;
    MOE4_TRY(moe4_checkpoint_open_like(r->checkpoint, r->like, &plan->checkpoint));
    MOE4_TRY(moe4_choose_layers(plan->checkpoint, r->layer, &r->layer_number, &info));
    plan->name = r->checkpoint;
    plan->layers = info.layers;
    plan->layer_count = info.layer_count;
    if (r->input) {
        plan->input = &r->tensors;
        return moe4_read_layer_input(plan->checkpoint, info.layers[0], r->input, &r->tensors);
    }
    if (!r->top_k && info.top_k) {
        MOE4_TRY(moe4_in_context(r->checkpoint,
                                 moe4_check_range("top_k", info.top_k, 1, MOE4_MAX_TOP_K)));
        plan->spec.top_k = info.top_k;
    }
    return MOE4_OK;
}

/* Jobs count on a checkpoint's check to fail where their GPU is lost, so it falls back only on a
 * machine that never had one. */
static moe4_status open_gpu(const request *r, moe4_device **gpu) {
    MOE4_TRY(moe4_open_gpu_if_any(r->device, gpu));
    if (*gpu || !r->checkpoint || r->device == MOE4_DEVICE_CPU)
        return MOE4_OK;
    moe4_text cause = MOE4_TEXT("%s", moe4_last_error());
    if (r->schedule)
        return MOE4_FAIL(MOE4_ERROR_NO_GPU, "--schedule needs a GPU: %s", cause.text);
    if (moe4_machine_has_gpu(""))
        return MOE4_FAIL(MOE4_ERROR_NO_GPU,
                         "this machine has an NVIDIA GPU that cannot be used (%s); --device cpu "
                         "checks the oracle alone",
                         cause.text);
    return MOE4_OK;
}

static moe4_status verify(request *r, moe4_report *report) {
    moe4_device *gpu;
    MOE4_TRY(resolve_names(r));
    if (r->checkpoint)
        MOE4_TRY(open_files(r));
    MOE4_TRY(open_gpu(r, &gpu));
    if (gpu) {
        moe4_status status = moe4_verify_device(gpu, &r->plan, report);
        moe4_device_close(gpu);
        return status;
    }
    const char *cause = r->device == MOE4_DEVICE_CPU ? "--device cpu" : moe4_last_error();
    moe4_report_set(report, "no_gpu", moe4_json_text(cause));
    moe4_say(r->plan.text, "No GPU is checked (%s).", cause);
    report->without_gpu = r->checkpoint != NULL;
    if (r->checkpoint)
        return moe4_verify_paths(&r->plan, report);
    if (r->layer_described || r->calls_described || r->runs_described)
        moe4_note("with no GPU the goldens fix the cases, so of the options that describe one only "
                  "--shape applies");
    return moe4_verify_oracle(r->shape, &r->plan, report);
}

static const char *conflict(const request *r) {
    if (!r->checkpoint && (r->layer || r->input || r->like))
        return "--layer, --input and --like need a CHECKPOINT";
    if (r->checkpoint && (r->layer_described || r->shape_given))
        return "a CHECKPOINT has its own shape, sizes, format, scales and activation";
    if (r->input && r->calls_described)
        return "--input has its own tokens, routes and values";
    if (r->schedule && r->device == MOE4_DEVICE_CPU)
        return "--schedule is a GPU's, so it conflicts with --device cpu";
    return NULL;
}

static bool parse(int argc, char **argv, request *r, moe4_parsed *parsed) {
    bool *layer = &r->layer_described, *calls = &r->calls_described, *runs = &r->runs_described;
    const moe4_option options[] = {
        {"layer", "N|all", "of the checkpoint (default: its first with experts)",
         .text = &r->layer},
        {"input", "IN", "as 'moe4 run' takes it (default: generated)", .text = &r->input},
        MOE4_LIKE_OPTION(&r->like),
        {"device", "DEVICE", "cpu, gpu, or auto (default): the GPU if there is one",
         .device = &r->device},
        {"shape", "NAME", "of the generated layer: gemma4 (the default), qwen3 or fixture",
         .text = &r->shape, .given = &r->shape_given},
        {"experts", "E", "in place of the shape's", .integer = &r->experts, .min = 1,
         .max = MOE4_MAX_EXPERTS, .given = layer},
        {"hidden", "H", "in place of the shape's", .integer = &r->hidden, .min = 1,
         .max = MOE4_MAX_WIDTH, .given = layer},
        {"intermediate", "I", "in place of the shape's", .integer = &r->intermediate, .min = 1,
         .max = MOE4_MAX_WIDTH, .given = layer},
        {"activation", "NAME", "in place of the shape's", .text = &r->activation, .given = layer},
        {"format", "NAME",
         "of the generated weights: nvfp4, bf16, mxfp4, affine2\nto affine6, affine8, fp8 or mxfp8 "
         "(default: nvfp4,\nbut fp8 for w8a8 and mxfp4 for w4a8)",
         .text = &r->format, .given = layer},
        {"group-size", "N",
         "of an affine format or fp8: 32, 64 or 128\n(default: 64, but 128 for w8a8)",
         .integer = &r->group_size, .min = 32, .max = 128, .given = layer},
        MOE4_FP8_OPTIONS(&r->fp8_scales, &r->input_scaling, layer),
        {"tokens", "T,...", "one call for each count (default: 1,16,256)", .list = &r->plan.tokens,
         .max = MOE4_MAX_TOKENS, .given = calls},
        {"top-k", "K", "in place of the shape's or the checkpoint's", .integer = &r->top_k,
         .min = 1, .max = MOE4_MAX_TOP_K, .given = calls},
        {"routes", "KIND", "of the generated ids (default: uniform)", .text = &r->routes,
         .given = calls},
        {"values", "KIND", "of all generated numbers (default: ordinary)", .text = &r->values,
         .given = calls},
        {"seed", "N", "of all that is generated (default: 1)", .key = &r->seed, .given = calls},
        {"variant", "NAME", "one of 'moe4 variants' (default: w4a16)", .text = &r->variant,
         .given = runs},
        {"schedule", "NAME", "auto, decode, prefill or all (the default)", .text = &r->schedule,
         .given = runs},
        {"oracle-tokens", "N", "the oracle takes a sample of a larger call (default: 256)",
         .integer = &r->plan.oracle_tokens, .min = 2, .max = MOE4_MAX_TOKENS, .given = runs},
        MOE4_THREADS_OPTION(&r->plan.oracle.threads),
        MOE4_REPORT_OPTIONS(&r->json, &r->junit),
    };
    const moe4_syntax syntax = {
        .name = "verify",
        .usage = "[CHECKPOINT] [OPTIONS]",
        .about = "Compares the GPU with the oracle, bit for bit, at every stage and in every\n"
                 "schedule, on a generated layer or on a checkpoint's. Without a GPU it checks\n"
                 "only the oracle: on a checkpoint its paths against each other and against\n"
                 "float64, and else against the goldens. '--device gpu' forbids that.",
        .examples = "moe4 verify\n"
                    "moe4 verify --shape qwen3 --tokens 1,64,8192 --junit verify.xml\n"
                    "moe4 verify --variant w8a8 --fp8-scales rows --input-scaling token\n"
                    "moe4 verify model --layer all --input in.safetensors",
        MOE4_OPTIONS(options),
        .max_operands = 1};
    return moe4_parse_options(&syntax, argc, argv, parsed);
}

int moe4_verify_command(int argc, char **argv) {
    request r = {.shape = moe4_shapes[0].name,
                 .seed = 1,
                 .plan = {.tokens = {3, {1, 16, 256}},
                          .schedules = MOE4_EVERY_SCHEDULE,
                          .oracle_tokens = 256,
                          .oracle = {.size = sizeof r.plan.oracle}}};
    moe4_parsed parsed;
    if (!parse(argc, argv, &r, &parsed))
        return parsed.exit_code;
    r.checkpoint = parsed.operands[0];
    r.plan.text = r.json ? NULL : stdout;
    if (conflict(&r))
        return moe4_usage_error("verify", "%s", conflict(&r));

    moe4_report report = {.command = "verify"};
    moe4_status status = verify(&r, &report);
    if (status == MOE4_OK)
        moe4_report_print_summary(&report, r.plan.text);
    moe4_input_free(&r.tensors);
    moe4_checkpoint_close(r.plan.checkpoint);
    return moe4_report_finish(&report, status, r.json, r.junit);
}
