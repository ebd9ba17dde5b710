/* moe4 judge: whether someone else's output of a layer is right, and if not, why. */
#include "checkpoint/listing.h"
#include "cli/commands.h"
#include "cli/io/html_page.h"
#include "cli/judge/candidate.h"
#include "cli/judge/folder.h"
#include "cli/judge/results.h"
#include "cli/support/options.h"
#include "common/base/check.h"

#include <stdlib.h>

typedef struct hearing {
    moe4_checkpoint *checkpoint;
    int32_t *layers; /* of a folder */
    moe4_judge_results results;
} hearing;

static moe4_status judge_candidate(const moe4_candidate *candidate, moe4_judgement **judgement) {
    moe4_cpu_options options = {.size = sizeof options, .profile = candidate->profile};
    moe4_device *cpu;
    MOE4_TRY(moe4_cpu_open(&options, &cpu));
    moe4_status status =
        moe4_in_context(candidate->output.path, moe4_judge(cpu, &candidate->args, judgement));
    moe4_device_close(cpu);
    return status;
}

/* A block that passes is judged again by its experts' kernel alone, whose bits the other parts
 * hide. The layer is left with the judgement that says more. */
static moe4_status judge_with_kernel(moe4_candidate *candidate, moe4_judged_layer *layer) {
    const char *expect = candidate->args.expect;
    candidate->args.expect = NULL;
    MOE4_TRY(judge_candidate(candidate, &layer->judgement));
    moe4_ruling ruling = layer->judgement->ruling;
    if (ruling == MOE4_RULING_WRONG || (ruling == MOE4_RULING_EXACT && !expect))
        return MOE4_OK;
    moe4_judgement *of_kernel = NULL;
    candidate->args.expect = expect;
    MOE4_TRY(moe4_candidate_narrow_to_kernel(candidate));
    MOE4_TRY(judge_candidate(candidate, &of_kernel));
    bool says_more = expect || of_kernel->ruling == MOE4_RULING_EXACT;
    moe4_judgement_destroy(says_more ? layer->judgement : of_kernel);
    if (says_more) {
        layer->judgement = of_kernel;
        layer->tensor = candidate->tensor;
        layer->scope = "; that is the experts' kernel, and the whole block is within rounding";
    }
    return MOE4_OK;
}

static moe4_status judge_file(const moe4_judge_request *request, hearing *s) {
    moe4_candidate candidate;
    moe4_status status = moe4_candidate_read(request, s->checkpoint, &candidate);
    moe4_judged_layer layer = {NULL, candidate.args.layer, candidate.output.path, candidate.tensor,
                               ""};
    if (status == MOE4_OK)
        status = moe4_candidate_has_kernel(request, &candidate)
                     ? judge_with_kernel(&candidate, &layer)
                     : judge_candidate(&candidate, &layer.judgement);
    if (status == MOE4_OK)
        status = moe4_judge_results_add(&s->results, layer);
    else
        moe4_judgement_destroy(layer.judgement);
    moe4_checkpoint_release_layer(s->checkpoint, candidate.args.layer);
    moe4_candidate_free(&candidate);
    return status;
}

/* `paths` holds what `narrowed` then points to. */
static moe4_status narrow_to_layer(const moe4_judge_request *request, int32_t layer,
                                   moe4_path paths[2], moe4_judge_request *narrowed) {
    *narrowed = *request;
    narrowed->layer = layer;
    narrowed->candidate = paths[0].text;
    MOE4_TRY(moe4_layer_file(request->candidate, layer, &paths[0]));
    if (request->input && moe4_is_folder(request->input)) {
        narrowed->input = paths[1].text;
        MOE4_TRY(moe4_layer_file(request->input, layer, &paths[1]));
    }
    return MOE4_OK;
}

static moe4_status find_missing_layers(hearing *s) {
    moe4_checkpoint_info model = {.size = sizeof model};
    MOE4_TRY(moe4_checkpoint_describe(s->checkpoint, &model));
    bool is_whole = (s->results.missing = json_array()) != NULL;
    for (const int32_t *layer = model.layers; layer < model.layers + model.layer_count; layer++) {
        bool has_file = false;
        for (size_t i = 0; i < s->results.files; i++)
            has_file |= s->layers[i] == *layer;
        is_whole &=
            has_file || json_array_append_new(s->results.missing, json_integer(*layer)) == 0;
    }
    return moe4_pool_check(&(moe4_pool){.failed = !is_whole});
}

/* Of those that a plain run of the model goes through. The missing ones ascend. */
static moe4_status require_every_layer(const char *folder, const hearing *s) {
    const json_t *first = json_array_get(s->results.missing, 0);
    int32_t layer = (int32_t)json_integer_value(first);
    if (!first || moe4_predicts_further_tokens(moe4_checkpoint_config(s->checkpoint), layer))
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_FILE,
                     "%s: it lacks layer %d, and --expect holds every layer to its bits; "
                     "--layer judges one alone",
                     folder, layer);
}

static moe4_status judge_folder(const moe4_judge_request *request, hearing *s) {
    moe4_judge_results *results = &s->results;
    moe4_path paths[2];
    moe4_judge_request narrowed;
    if (request->layer >= 0) {
        MOE4_TRY(narrow_to_layer(request, (int32_t)request->layer, paths, &narrowed));
        return judge_file(&narrowed, s);
    }
    MOE4_TRY(moe4_list_layer_files(request->candidate, &s->layers, &results->files));
    MOE4_TRY(find_missing_layers(s));
    if (request->expect)
        MOE4_TRY(require_every_layer(request->candidate, s));
    for (size_t i = 0; i < results->files; i++) {
        moe4_progress((double)i / (double)results->files, "layer %d", s->layers[i]);
        MOE4_TRY(narrow_to_layer(request, s->layers[i], paths, &narrowed));
        MOE4_TRY(judge_file(&narrowed, s));
        moe4_progress_clear();
        if (!request->json)
            moe4_judge_print_latest(results);
        if (results->ruling == MOE4_RULING_WRONG && !request->all)
            break;
    }
    return MOE4_OK;
}

static moe4_status judge_and_report(const moe4_judge_request *request, hearing *s) {
    if (request->expect)
        MOE4_TRY(moe4_in_context("--expect", moe4_check_recipe_name(request->expect)));
    MOE4_TRY(moe4_checkpoint_open_like(request->checkpoint, request->like, &s->checkpoint));
    moe4_output_note_checkpoint(s->checkpoint);
    moe4_output_note_input(request->candidate); /* a folder counts as well as its files */
    MOE4_TRY((moe4_is_folder(request->candidate) ? judge_folder : judge_file)(request, s));
    if (request->html)
        MOE4_TRY(moe4_judge_write_page(request, &s->results));
    if (request->json)
        return moe4_judge_print_json(&s->results);
    moe4_judge_print(&s->results);
    return MOE4_OK;
}

static int judge_and_release(const moe4_judge_request *request) {
    if (request->with_shared && request->without_shared)
        return moe4_usage_error("judge", "--with-shared contradicts --without-shared");
    if (request->check_routes && request->trust_routes)
        return moe4_usage_error("judge", "--check-routes contradicts --trust-routes");
    if (request->activation_bits != 0 && request->activation_bits != 4 &&
        request->activation_bits != 8 && request->activation_bits != 16)
        return moe4_usage_error("judge", "--activation-bits must be 4, 8 or 16");
    hearing s = {.results = {.files = 1, .checks.command = "judge"}};
    moe4_status status = judge_and_report(request, &s);
    int exit_code = moe4_report_finish(&s.results.checks, status, false, request->junit);
    moe4_judge_results_free(&s.results);
    free(s.layers);
    moe4_checkpoint_close(s.checkpoint);
    return exit_code;
}

int moe4_judge_command(int argc, char **argv) {
    moe4_judge_request request = {.layer = -1};
    const moe4_option options[] = {
        {"candidate", "OUT",
         "safetensors, .npz or .npy: y, and perhaps its ids and weights;\n"
         "or a folder with a layer_N.safetensors for each layer",
         .required = true, .text = &request.candidate},
        {"input", "IN",
         "x, and perhaps router_x, token_ids, ids and weights\n(default: those in OUT)",
         .text = &request.input},
        {"layer", "N", "the layer's number (default: as OUT says)", .integer = &request.layer,
         .max = INT32_MAX},
        {"like", "TYPE", "read the model as one of this known model_type", .text = &request.like},
        {"tensor", "NAME", "the output's name in OUT (default: y, or its only tensor)",
         .text = &request.tensor},
        {"with-shared", NULL,
         "y includes the shared expert (default, unless IN has routes without it)",
         .flag = &request.with_shared},
        {"without-shared", NULL, "y leaves it out", .flag = &request.without_shared},
        {"check-routes", NULL, "routes must be the router's (default for those in OUT)",
         .flag = &request.check_routes},
        {"trust-routes", NULL, "they need not be (default for those in IN)",
         .flag = &request.trust_routes},
        {"activation-bits", "N", "the kernel's, 16, 8 or 4 (default: whichever y shows)",
         .integer = &request.activation_bits, .min = 4, .max = 16},
        {"any-quantizer", NULL,
         "4-bit activations need not be like those of a quantizer that moe4\n"
         "knows. The bound is then wide, and passes errors of 15% and more",
         .flag = &request.any_quantizer},
        {"expect", "NAME",
         "pass only the bits of this recipe, such as vllm_triton_bf16 or w4a16;\n"
         "`moe4 variants` lists them",
         .text = &request.expect},
        {"profile", "NAME", "whose bits are exact: sm90 (default), sm100 or sm80",
         .text = &request.profile},
        {"all", NULL, "in a folder, go on past the first wrong layer", .flag = &request.all},
        {"html", "FILE", "also write one self-contained page, with heat maps",
         .text = &request.html, .output = &moe4_page_kind},
        MOE4_REPORT_OPTIONS(&request.json, &request.junit),
    };
    const moe4_syntax syntax = {
        .name = "judge",
        .usage = "CHECKPOINT --candidate OUT [--input IN] [--layer N] [OPTIONS]",
        .about =
            "Says whether anyone's output of an MoE layer has the bits of a known kernel, is\n"
            "within the rounding of a correct one, or is wrong. If it is wrong, it says which\n"
            "tokens and experts are off, names the known fault that fits, and exits with 1.\n"
            "It needs no GPU.",
        .examples = "moe4 judge model --layer 12 --input in.safetensors --candidate y.npy\n"
                    "moe4 judge model --candidate captured/ --html judge.html\n"
                    "moe4 judge model --candidate captured/ --expect vllm_triton_bf16",
        .options = options,
        .option_count = MOE4_COUNT_OF(options),
        .min_operands = 1,
        .max_operands = 1};
    moe4_parsed parsed;
    if (!moe4_parse_options(&syntax, argc, argv, &parsed))
        return parsed.exit_code;
    request.checkpoint = parsed.operands[0];
    return judge_and_release(&request);
}
