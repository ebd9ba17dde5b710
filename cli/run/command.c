/* moe4 run: one layer of a checkpoint on the tokens of a file. */
#include "checkpoint/io/safetensors_write.h"
#include "cli/commands.h"
#include "cli/io/tensor_file.h"
#include "cli/run/call.h"
#include "cli/support/options.h"
#include "common/base/mapped_file.h"

#include <fnmatch.h>
#include <libgen.h>
#include <xxhash.h>

typedef struct run_request {
    const char *checkpoint, *input, *output;         /* the last two may be NULL */
    const char *variant, *schedule, *profile, *like; /* the last two may be NULL */
    int64_t layer;
    moe4_device_choice device;
    bool trace, json;
} run_request;

/* A copy that kept the metadata and gained x, or weights, is no longer only an output. */
static bool is_stage_of_an_output(const moe4_safetensors *file, const char *name) {
    const moe4_operand *operands = moe4_operators[MOE4_OP_BLOCK]->operands;
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        if (operands[i].name && strcmp(operands[i].name, name) == 0)
            return operands[i].role != MOE4_ROLE_INPUT &&
                   moe4_safetensors_metadata(file, MOE4_OUTPUT_VERSION_KEY);
    return false;
}

static bool is_output(const void *data, size_t bytes) {
    return moe4_safetensors_all(data, bytes, is_stage_of_an_output);
}

static const moe4_output_kind OUTPUT = {"an output of moe4 run", is_output, true};

static bool has_model_name(const char *folder, moe4_path path) {
    static const char names[] = "@(model*.safetensors|?(hf_quant_)config.json|model*.index.json)";
    const char *slash = strrchr(path.text, '/');
    return fnmatch(names, slash ? slash + 1 : path.text, FNM_EXTMATCH) == 0 &&
           moe4_is_same_file(dirname(path.text), folder);
}

/* Whether the checkpoint in `folder` takes a file of this path for its own, by the name alone. A
 * new file of such a name would hide or contradict the real one. */
static bool is_model_file(const char *folder, const char *file) {
    moe4_path path;
    return (moe4_join_path("", file, &path) == MOE4_OK && has_model_name(folder, path)) ||
           (moe4_follow_links(file, &path) == MOE4_OK && has_model_name(folder, path));
}

static moe4_status check_output(const run_request *request) {
    if (fnmatch("*.np[yz]", request->output, 0) == 0)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "%s: --output is a safetensors file, which NumPy could not load",
                         request->output);
    if (request->input && moe4_is_same_file(request->input, request->output))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s: --output would overwrite the input",
                         request->output);
    if (is_model_file(request->checkpoint, request->output))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "%s: --output would overwrite or hide a file of the checkpoint",
                         request->output);
    MOE4_TRY(moe4_output_check(request->output, &OUTPUT));
    /* A missing folder should show before the work, too. */
    if (!moe4_path_exists(request->output))
        return moe4_follow_links(request->output, &(moe4_path){""});
    return MOE4_OK;
}

static moe4_status open_device(const run_request *request, moe4_profile profile,
                               moe4_device **device) {
    moe4_device_choice choice = request->device;
    if (choice == MOE4_DEVICE_AUTO && request->profile && !moe4_gpu_required())
        choice = MOE4_DEVICE_CPU; /* it has every profile */
    MOE4_TRY(moe4_open_gpu_if_any(choice, device));
    if (!*device)
        return moe4_cpu_open(&(moe4_cpu_options){sizeof(moe4_cpu_options), .profile = profile},
                             device);
    if (request->profile && (*device)->profile != profile)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s computes profile %s; %s needs --device cpu",
                         (*device)->name, moe4_profiles[(*device)->profile].name, request->profile);
    return MOE4_OK;
}

/* y has the shape of x, and the stages have one axis of tokens. */
static size_t list_outputs(const moe4_run_call *run, bool trace, moe4_tensor *tensors) {
    const moe4_input *input = &run->input;
    const void *routes[MOE4_MAX_OPERANDS] = {
        [MOE4_BLOCK_IDS] = input->ids, [MOE4_BLOCK_WEIGHTS] = input->weights};
    size_t count = 0;
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const moe4_resolved_operand *operand = &run->outputs.signature.operands[i];
        const void *data = trace && routes[i] ? routes[i] : run->outputs.tensors[i];
        if (!data)
            continue;
        moe4_tensor *tensor = &tensors[count++];
        *tensor = (moe4_tensor){
            .name = operand->name, .dtype = operand->dtype, .rank = operand->rank, .data = data};
        memcpy(tensor->shape, operand->shape, sizeof operand->shape);
        if (i == MOE4_BLOCK_Y) {
            memcpy(tensor->shape, input->leading, sizeof input->leading);
            tensor->shape[input->leading_rank] = input->hidden;
            tensor->rank = input->leading_rank + 1;
        }
    }
    return count;
}

/* A digest of the bf16 tokens, so that moe4 diff can tell when two runs had others. */
static uint64_t digest_of(const moe4_run_call *run) {
    const moe4_input *input = &run->input;
    size_t bytes = (size_t)(input->tokens * input->hidden) * sizeof *input->x;
    uint64_t digest = XXH3_64bits(input->x, bytes);
    if (moe4_vocabulary(run->layer))
        digest =
            XXH3_64bits_withSeed(input->token_ids, (size_t)input->tokens * sizeof(int32_t), digest);
    return input->router_x ? XXH3_64bits_withSeed(input->router_x, bytes, digest) : digest;
}

static moe4_status write_output(const run_request *request, const moe4_run_call *run) {
    const moe4_device *device = run->device;
    const moe4_metadata metadata[] = {
        {MOE4_OUTPUT_VERSION_KEY, MOE4_OUTPUT_VERSION},
        {"moe4", moe4_version()},
        {"layer", MOE4_TEXT("%" PRId32, run->number).text},
        {"input_digest", MOE4_TEXT("%016" PRIx64, digest_of(run)).text},
        {"computed", moe4_run_call_scope(run)},
        {"variant", run->layer->variant->name},
        {"recipe", run->layer->variant->recipe->name},
        {"profile", moe4_profiles[device->profile].name},
        {"device", device->name},
    };
    moe4_tensor tensors[MOE4_MAX_OPERANDS];
    size_t count = list_outputs(run, request->trace, tensors);
    return moe4_safetensors_save(request->output, &OUTPUT, tensors, count, metadata,
                                 MOE4_COUNT_OF(metadata));
}

static moe4_status print_summary(const run_request *request, const moe4_run_call *run) {
    const moe4_device *device = run->device;
    const int64_t *dims = run->outputs.signature.dims;
    const char *profile = moe4_profiles[device->profile].name, *scope = moe4_run_call_scope(run);
    moe4_text digest =
        MOE4_TEXT("%016" PRIx64, XXH3_64bits(run->outputs.tensors[MOE4_BLOCK_Y],
                                             run->outputs.signature.operands[MOE4_BLOCK_Y].bytes));
    if (!request->json) {
        moe4_say(stdout,
                 "%s: y [%" PRId64 ", %" PRId64 "]%s of layer %" PRId32
                 ", %s on %s, profile %s (%s)",
                 request->output ? request->output : "not saved", run->input.tokens,
                 run->input.hidden, request->trace ? " and the trace" : "", run->number,
                 run->desc.variant, device->name, profile, scope);
        if (!request->input || !request->output)
            printf("y's digest is %s%s\n", digest.text,
                   request->input ? "" : ", on generated tokens; --input gives your own");
        moe4_print_skipped_routes(stdout, request->input, run->skipped);
        return MOE4_OK;
    }
    json_t *keys = json_pack(
        "{so sI sI sI sI sI sI ss ss ss ss ss ss sb ss sI ss}", "output",
        request->output ? moe4_json_text(request->output) : json_null(), "layer",
        (json_int_t)run->number, "tokens", (json_int_t)dims[MOE4_DIM_TOKENS], "top_k",
        (json_int_t)dims[MOE4_DIM_TOP_K], "experts", (json_int_t)dims[MOE4_DIM_EXPERTS], "hidden",
        (json_int_t)run->input.hidden, "intermediate", (json_int_t)dims[MOE4_DIM_INTERMEDIATE],
        "variant", run->desc.variant, "recipe", run->layer->variant->recipe->name, "schedule",
        request->schedule, "profile", profile, "device", device->name, "toolkit", device->toolkit,
        "gpu", device->is_gpu, "computed", scope, "skipped_routes", (json_int_t)run->skipped.count,
        "y_digest", digest.text);
    return moe4_print_results(stdout, "run", MOE4_FEW_DIGITS, keys);
}

static moe4_status run_layer(const run_request *request, moe4_run_call *run) {
    const moe4_variant *variant;
    moe4_schedule schedule;
    moe4_profile profile = 0;
    MOE4_TRY(moe4_find_any_variant(request->variant, &variant));
    MOE4_TRY(moe4_find_schedule(request->schedule, &schedule));
    if (request->profile)
        MOE4_TRY(moe4_find_profile(request->profile, &profile));
    if (request->output)
        MOE4_TRY(check_output(request));
    MOE4_TRY(moe4_run_call_read(request->checkpoint, request->like, (int32_t)request->layer,
                                request->input, run));
    run->desc.variant = variant->name;
    moe4_output_note_checkpoint(run->checkpoint);
    MOE4_TRY(open_device(request, profile, &run->device));
    MOE4_TRY(moe4_run_call_compute(run, &run->input, schedule, request->trace));
    if (request->output)
        MOE4_TRY(write_output(request, run));
    moe4_watch_mapped_files(NULL); /* the output is in place, and no later change can spoil it */
    return print_summary(request, run);
}

int moe4_run_command(int argc, char **argv) {
    run_request request = {.schedule = "auto", .layer = -1};
    const moe4_option options[] = {
        {"layer", "N",
         "the layer's number, as in its tensors' names\n(default: the first with experts)",
         .integer = &request.layer, .max = INT32_MAX},
        {"input", "IN",
         "safetensors, .npz or .npy: x, and perhaps router_x and\n"
         "token_ids, or ids and weights (default: generated tokens)",
         .text = &request.input},
        {"output", "OUT", "safetensors file to write, with y in bf16, shaped like x",
         .text = &request.output},
        MOE4_LIKE_OPTION(&request.like),
        {"device", "DEVICE", "cpu, gpu, or auto (default): the GPU if there is one",
         .device = &request.device},
        {"variant", "NAME", "the routed experts' arithmetic, from 'moe4 variants' (default w4a16)",
         .text = &request.variant},
        {"schedule", "NAME", "auto (default), decode or prefill; none changes a bit",
         .text = &request.schedule},
        {"profile", "NAME", "the tensor core that the CPU predicts: sm90 (default), sm100 or sm80",
         .text = &request.profile},
        {"trace", NULL, "also write the routes and every stage that the layer has",
         .flag = &request.trace},
        {"json", NULL, "print the summary as JSON", .flag = &request.json},
    };
    const moe4_syntax syntax = {
        .name = "run",
        .usage = "CHECKPOINT [--layer N] [--input IN] [--output OUT] [OPTIONS]",
        .about = "Runs the MoE block of one layer: router, routed experts and shared expert.\n"
                 "If IN has ids [T, k] and weights [T, k], only the routed experts run, with\n"
                 "those routes. CHECKPOINT is a model folder, with config.json and .safetensors\n"
                 "files. The CPU and the GPU give the same bits.",
        .examples = "moe4 run tests/data/granite/checkpoint --layer 12 \\\n"
                    "    --input tests/data/granite/input.safetensors --output y.safetensors",
        MOE4_OPTIONS(options),
        .min_operands = 1,
        .max_operands = 1};
    moe4_parsed parsed;
    if (!moe4_parse_options(&syntax, argc, argv, &parsed))
        return parsed.exit_code;
    if (request.trace && !request.output)
        return moe4_usage_error("run", "--trace needs --output");
    request.checkpoint = parsed.operands[0];
    moe4_run_call run = {0};
    int exit_code = moe4_exit_code(run_layer(&request, &run));
    moe4_run_call_free(&run);
    return exit_code;
}
