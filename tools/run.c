/* moe4 run: one layer of a checkpoint on the tokens of a file. */
#include "common/checkpoint/json_file.h"
#include "common/internal.h"
#include "golden/runner.h"
#include "tools/cli/options.h"
#include "tools/commands.h"
#include "tools/input.h"
#include "tools/report.h"

#include <dirent.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

static const char OUTPUT_VERSION[] = "1";

typedef struct run_request {
    const char *checkpoint, *input, *output;
    const char *variant, *schedule, *profile; /* the profile may be NULL */
    int64_t layer;
    moe4_device_choice device;
    bool trace, json;
} run_request;

typedef struct run_state {
    const moe4_variant *variant;
    moe4_schedule schedule;
    moe4_profile profile;
    moe4_checkpoint *checkpoint;
    moe4_layer_desc desc;
    moe4_case call;
    moe4_runner runner;
    moe4_result result;
} run_state;

static bool is_same_file(const char *path, const struct stat *file) {
    struct stat other;
    return stat(path, &other) == 0 && other.st_dev == file->st_dev && other.st_ino == file->st_ino;
}

static bool is_model_file(const char *folder, const struct stat *file) {
    DIR *listing = opendir(folder);
    if (!listing)
        return false;
    bool found = false;
    moe4_path path;
    for (const struct dirent *entry; !found && (entry = readdir(listing));)
        found = (fnmatch("*.json", entry->d_name, 0) == 0 ||
                 fnmatch("model*.safetensors", entry->d_name, 0) == 0) &&
                moe4_join_path(folder, entry->d_name, &path) == MOE4_OK &&
                is_same_file(path.text, file);
    closedir(listing);
    return found;
}

static moe4_status protect_inputs(const run_request *request) {
    struct stat output;
    if (stat(request->output, &output) != 0)
        return MOE4_OK;
    if (is_same_file(request->input, &output))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s: --output would overwrite the input",
                         request->output);
    if (is_model_file(request->checkpoint, &output))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s: --output would overwrite the checkpoint",
                         request->output);
    return MOE4_OK;
}

static moe4_status find_names(const run_request *request, run_state *run) {
    MOE4_TRY(moe4_find_variant(request->variant, &run->variant));
    MOE4_TRY(moe4_find_schedule(request->schedule, &run->schedule));
    return request->profile ? moe4_find_profile(request->profile, &run->profile) : MOE4_OK;
}

static moe4_status read_call(const run_request *request, run_state *run) {
    MOE4_TRY(moe4_checkpoint_open(request->checkpoint, &run->checkpoint));
    run->desc.size = sizeof run->desc;
    MOE4_TRY(moe4_checkpoint_layer(run->checkpoint, (int32_t)request->layer, &run->desc));
    run->desc.variant = run->variant->name;
    moe4_input input;
    MOE4_TRY(moe4_input_read(request->input, run->desc.up->columns, &input));
    moe4_status status = moe4_case_from_inputs(&run->desc, input.tokens, input.top_k, input.x,
                                               input.ids, input.weights, &run->call);
    moe4_input_free(&input);
    return status;
}

static moe4_status open_device(const run_request *request, run_state *run) {
    moe4_device_choice choice = request->device;
    if (choice == MOE4_DEVICE_AUTO && request->profile && !moe4_gpu_required())
        choice = MOE4_DEVICE_CPU; /* it has every profile */
    moe4_cpu_options options = {.size = sizeof options, .profile = run->profile};
    MOE4_TRY(moe4_open_device(choice, &options, &run->runner.device));
    const moe4_device *device = run->runner.device;
    if (request->profile && device->profile != run->profile)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s computes profile %s; %s needs --device cpu",
                         device->name, moe4_profiles[device->profile].name, request->profile);
    return MOE4_OK;
}

static moe4_status compute(const run_request *request, run_state *run) {
    MOE4_TRY(moe4_runner_load(&run->runner, &run->call));
    moe4_run_options options = {.schedule = run->schedule, .taps = request->trace};
    MOE4_TRY(moe4_runner_run(&run->runner, &run->call, options, &run->result));
    if (run->result.damage[0])
        return MOE4_FAIL(MOE4_ERROR_GPU, "the run damaged memory: %s", run->result.damage);
    return MOE4_OK;
}

static size_t list_outputs(const run_state *run, bool trace, moe4_tensor *tensors) {
    size_t count = 0;
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const moe4_operand *operand = &moe4_operators[MOE4_OP_FORWARD]->operands[i];
        bool traced = moe4_operand_role(operand, NULL) != MOE4_ROLE_ABSENT && i != MOE4_LAYER_X;
        if (trace ? !traced : operand->role != MOE4_ROLE_OUTPUT)
            continue;
        bool is_input = operand->role == MOE4_ROLE_INPUT;
        moe4_tensor *tensor = &tensors[count++];
        *tensor = (moe4_tensor){.name = operand->name,
                                .dtype = operand->dtype,
                                .rank = operand->rank,
                                .data = is_input ? run->call.inputs[i] : run->result.outputs[i]};
        moe4_operand_shape(operand, run->call.dims, tensor->shape);
    }
    return count;
}

static moe4_status write_output(const run_request *request, const run_state *run) {
    const moe4_device *device = run->runner.device;
    char layer[24];
    (void)snprintf(layer, sizeof layer, "%" PRId64, request->layer);
    const moe4_metadata metadata[] = {
        {"moe4_output_version", OUTPUT_VERSION},
        {"moe4", moe4_version()},
        {"layer", layer},
        {"variant", run->variant->name},
        {"recipe", run->variant->recipe->name},
        {"profile", moe4_profiles[device->profile].name},
        {"device", device->name},
    };
    moe4_tensor tensors[MOE4_MAX_OPERANDS];
    size_t count = list_outputs(run, request->trace, tensors);
    return moe4_safetensors_write(request->output, tensors, count, metadata,
                                  MOE4_COUNT_OF(metadata));
}

static moe4_status print_json(const run_request *request, const run_state *run) {
    const moe4_device *device = run->runner.device;
    const int64_t *dims = run->call.dims;
    json_t *summary = json_pack(
        "{si ss ss so sI sI sI sI sI sI ss ss ss ss ss ss sb}", "version", MOE4_REPORT_VERSION,
        "command", "run", "moe4", moe4_version(), "output", moe4_json_text(request->output),
        "layer", (json_int_t)request->layer, "tokens", (json_int_t)dims[MOE4_DIM_TOKENS], "top_k",
        (json_int_t)dims[MOE4_DIM_TOP_K], "experts", (json_int_t)dims[MOE4_DIM_EXPERTS], "hidden",
        (json_int_t)dims[MOE4_DIM_HIDDEN], "intermediate", (json_int_t)dims[MOE4_DIM_INTERMEDIATE],
        "variant", run->variant->name, "recipe", run->variant->recipe->name, "schedule",
        moe4_schedule_names[run->schedule], "profile", moe4_profiles[device->profile].name,
        "device", device->name, "toolkit", device->toolkit, "gpu", device->is_gpu);
    moe4_status status = moe4_print_json(summary, stdout);
    json_decref(summary);
    return status;
}

static void print_line(const run_request *request, const run_state *run) {
    const moe4_device *device = run->runner.device;
    moe4_print_text(stdout, request->output);
    printf(": y [%" PRId64 ", %" PRId64 "]%s of layer %" PRId64 ", %s on %s, profile %s\n",
           run->call.dims[MOE4_DIM_TOKENS], run->call.dims[MOE4_DIM_HIDDEN],
           request->trace ? " and the trace" : "", request->layer, run->variant->name, device->name,
           moe4_profiles[device->profile].name);
}

static moe4_status run_layer(const run_request *request, run_state *run) {
    MOE4_TRY(find_names(request, run));
    MOE4_TRY(read_call(request, run));
    MOE4_TRY(protect_inputs(request));
    MOE4_TRY(open_device(request, run));
    MOE4_TRY(compute(request, run));
    MOE4_TRY(write_output(request, run));
    if (request->json)
        return print_json(request, run);
    print_line(request, run);
    return MOE4_OK;
}

static int run_and_release(const run_request *request) {
    run_state run = {.runner.memory = MOE4_MEMORY_EXACT};
    int exit_code = moe4_exit_code(run_layer(request, &run));
    moe4_result_free(&run.result);
    moe4_runner_release(&run.runner);
    moe4_device_close(run.runner.device);
    moe4_case_free(&run.call);
    moe4_checkpoint_close(run.checkpoint);
    return exit_code;
}

int moe4_run_command(int argc, char **argv) {
    run_request request = {.variant = moe4_variants[0].name, .schedule = "auto"};
    const moe4_option options[] = {
        {"layer", "N", "the layer's number, as in its tensors' names", .required = true,
         .integer = &request.layer, .max = INT32_MAX},
        {"input", "IN", "safetensors file with x [T, H], ids [T, k] and weights [T, k]",
         .required = true, .text = &request.input},
        {"output", "OUT", "safetensors file to write, with y [T, H] in bf16", .required = true,
         .text = &request.output},
        {"device", "DEVICE", "cpu, gpu, or auto (default): the GPU if there is one",
         .device = &request.device},
        {"variant", "NAME", "the arithmetic (default w4a16)", .text = &request.variant},
        {"schedule", "NAME", "auto (default), decode or prefill; none changes a bit",
         .text = &request.schedule},
        {"profile", "NAME", "the tensor core that the CPU predicts: sm90 (default), sm100 or sm80",
         .text = &request.profile},
        {"trace", NULL, "also write the routes and the stages g, u, h and d",
         .flag = &request.trace},
        {"json", NULL, "print the summary as JSON", .flag = &request.json},
    };
    const moe4_syntax syntax = {
        .name = "run",
        .usage = "CHECKPOINT --layer N --input IN --output OUT [OPTIONS]",
        .about = "Runs the routed experts of one layer. CHECKPOINT is a model folder, with\n"
                 "config.json and .safetensors files. The CPU and the GPU give the same bits.",
        .examples = "moe4 run tests/data/granite/checkpoint --layer 12 \\\n"
                    "    --input tests/data/granite/input.safetensors --output y.safetensors",
        .options = options,
        .option_count = MOE4_COUNT_OF(options),
        .min_operands = 1,
        .max_operands = 1};
    moe4_parsed parsed;
    if (!moe4_parse_options(&syntax, argc, argv, &parsed))
        return parsed.exit_code;
    request.checkpoint = parsed.operands[0];
    return run_and_release(&request);
}
