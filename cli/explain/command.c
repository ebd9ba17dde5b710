/* moe4 explain: one element of what moe4 run computes, rounding by rounding. */
#include "cli/commands.h"
#include "cli/explain/explanation.h"
#include "cli/support/options.h"

typedef struct explain_request {
    const char *checkpoint, *input, *variant, *profile, *like;
    int64_t layer, token;
    moe4_element element;
    bool steps, products, json;
} explain_request;

static moe4_status print_result(const explain_request *request, const moe4_run_call *call,
                                const moe4_explanation *explanation) {
    moe4_detail detail = request->products ? MOE4_ALL_PRODUCTS
                         : request->steps  ? MOE4_ALL_STEPS
                                           : MOE4_SOME_STEPS;
    const moe4_variant *variant = call->layer->variant;
    const char *profile = moe4_profiles[call->device->profile].name;
    const char *scope = moe4_run_call_scope(call);
    if (!request->json) {
        printf("Token %" PRId64 " in layer %" PRId64 ", %s, profile %s (%s)\n", request->token,
               request->layer, variant->name, profile, scope);
        moe4_print_skipped_routes(stdout, request->input, call->skipped);
        moe4_explanation_print(explanation, detail);
        return MOE4_OK;
    }
    json_t *keys = json_pack("{sI sI ss ss ss ss sI}", "layer", (json_int_t)request->layer, "token",
                             (json_int_t)request->token, "variant", variant->name, "recipe",
                             variant->recipe->name, "profile", profile, "computed", scope,
                             "skipped_routes", (json_int_t)call->skipped.count);
    return moe4_print_results(stdout, "explain", MOE4_ALL_DIGITS,
                              moe4_json_merge(keys, moe4_explanation_to_json(explanation, detail)));
}

static moe4_status explain(const explain_request *request, moe4_run_call *call,
                           moe4_explanation *explanation) {
    const moe4_variant *variant;
    moe4_cpu_options options = {.size = sizeof options};
    MOE4_TRY(moe4_find_any_variant(request->variant, &variant));
    MOE4_TRY(moe4_find_profile(request->profile, &options.profile));
    MOE4_TRY(moe4_run_call_read(request->checkpoint, request->like, (int32_t)request->layer,
                                request->input, call));
    if (request->token >= call->input.tokens)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "--token is %" PRId64 ", but %s has %" PRId64 " token%s", request->token,
                         request->input, call->input.tokens, moe4_plural(call->input.tokens));
    call->desc.variant = variant->name;
    bool needs_batch = variant->peer && moe4_peer_follows_batch(variant->peer);
    moe4_input input = needs_batch ? call->input : moe4_one_token(&call->input, request->token);
    MOE4_TRY(moe4_cpu_open(&options, &call->device));
    MOE4_TRY(moe4_run_call_compute(call, &input, MOE4_SCHEDULE_AUTO, true));
    MOE4_TRY(moe4_explain(call->layer, &input, needs_batch ? request->token : 0, &call->outputs,
                          request->element, explanation));
    return print_result(request, call, explanation);
}

int moe4_explain_command(int argc, char **argv) {
    explain_request request = {.profile = moe4_profiles[0].name,
                               .element = {"y", MOE4_NO_INDEX, MOE4_NO_INDEX}};
    const moe4_option options[] = {
        {"layer", "N", "the layer's number, as in its tensors' names", .required = true,
         .integer = &request.layer, .max = INT32_MAX},
        {"input", "IN", "as for 'moe4 run'", .required = true, .text = &request.input},
        MOE4_LIKE_OPTION(&request.like),
        {"token", "T", "from 0, counting through batch and sequence", .required = true,
         .integer = &request.token, .max = MOE4_MAX_TOKENS - 1},
        {"channel", "C", "the element's column; in the logits, its expert",
         .integer = &request.element.channel, .max = MOE4_MAX_WIDTH - 1},
        {"stage", "NAME", "a tensor of 'moe4 run --trace' (default y)",
         .text = &request.element.stage},
        {"slot", "S", "which of the token's routes, in a stage that each route has",
         .integer = &request.element.slot, .max = MOE4_MAX_TOP_K - 1},
        {"variant", "NAME", "the routed experts' arithmetic, from 'moe4 variants' (default w4a16)",
         .text = &request.variant},
        {"profile", "NAME", "the tensor core: sm90 (default), sm100 or sm80",
         .text = &request.profile},
        {"steps", NULL, "show every step of each sum", .flag = &request.steps},
        {"products", NULL, "show every step, and every product in it", .flag = &request.products},
        {"json", NULL, "print it as JSON, with every step", .flag = &request.json},
    };
    const moe4_syntax syntax = {
        .name = "explain",
        .usage = "CHECKPOINT --layer N --input IN --token T --channel C [OPTIONS]",
        .about =
            "Takes one element of what 'moe4 run' computes apart: its routes, codes and scales,\n"
            "the steps of its sums and each rounding, beside the exact values. It follows the\n"
            "largest term back to x, and checks every part against the oracle's bits.",
        .examples = "moe4 explain tests/data/granite/checkpoint --layer 12 \\\n"
                    "    --input tests/data/granite/input.safetensors --token 3 --channel 20\n"
                    "moe4 explain model --layer 0 --input in.npz --token 3 --stage h --slot 1 "
                    "--channel 7",
        MOE4_OPTIONS(options),
        .min_operands = 1,
        .max_operands = 1};
    moe4_parsed parsed;
    if (!moe4_parse_options(&syntax, argc, argv, &parsed))
        return parsed.exit_code;
    request.checkpoint = parsed.operands[0];
    moe4_run_call call = {0};
    moe4_explanation explanation = {0};
    int exit_code = moe4_exit_code(explain(&request, &call, &explanation));
    exit_code = explanation.disagrees ? MOE4_EXIT_FINDING : exit_code;
    moe4_explanation_free(&explanation);
    moe4_run_call_free(&call);
    return exit_code;
}
