/* moe4 inspect: what a checkpoint holds, and what is wrong with it. */
#include "cli/commands.h"
#include "cli/inspect/inspect.h"
#include "cli/support/options.h"

typedef struct inspection {
    const char *folder;
    const char *like;
    moe4_checkpoint *checkpoint;
    moe4_checkpoint_info info;
    json_t *layers;
    size_t checked;
    moe4_findings findings;
    moe4_file_totals totals; /* zero if one layer was chosen */
} inspection;

/* A layer that the folder lacks has a finding, and nothing to describe. */
static moe4_status inspect_layer(inspection *in, int32_t layer) {
    size_t earlier = in->findings.count;
    MOE4_TRY(moe4_check_health(in->checkpoint, layer, &in->findings));
    in->checked++;
    for (int32_t i = 0; i < in->info.layer_count; i++)
        if (in->info.layers[i] == layer)
            return moe4_describe_layer(in->checkpoint, layer, in->findings.count == earlier,
                                       in->layers);
    return MOE4_OK;
}

static moe4_status inspect(inspection *in, const char *choice) {
    int64_t layer = -1;
    if (strcmp(choice, "all") != 0)
        MOE4_TRY(moe4_parse_integer("--layer", choice, 0, INT32_MAX, &layer));
    MOE4_TRY(moe4_checkpoint_open_like(in->folder, in->like, &in->checkpoint));
    MOE4_TRY(moe4_checkpoint_describe(in->checkpoint, &in->info));
    if (layer >= 0)
        return inspect_layer(in, (int32_t)layer);
    for (int32_t i = 0; i < in->info.layer_count; i++) {
        moe4_progress((double)i / in->info.layer_count, "layer %d", in->info.layers[i]);
        MOE4_TRY(inspect_layer(in, in->info.layers[i]));
    }
    moe4_progress_clear();
    const int32_t *lacking;
    for (int32_t i = 0; i < moe4_checkpoint_lacking_layers(in->checkpoint, &lacking); i++)
        MOE4_TRY(inspect_layer(in, lacking[i]));
    return moe4_count_files(in->checkpoint, &in->totals);
}

static json_t *count_or_null(size_t count) {
    return count ? json_integer((json_int_t)count) : json_null();
}

static moe4_status print_json(const inspection *in) {
    const moe4_model_config *config = moe4_checkpoint_config(in->checkpoint);
    json_t *keys = json_pack(
        "{sb so ss so si so sI sI ss so so so sO so}", "ok", in->findings.count == 0, "checkpoint",
        moe4_json_text(in->folder), "family", config->family->name, "model_type",
        moe4_json_text(in->info.model_type), "experts", in->info.experts, "top_k",
        count_or_null((size_t)in->info.top_k), "hidden", (json_int_t)in->info.hidden,
        "intermediate", (json_int_t)in->info.intermediate, "activation",
        moe4_activation_names[config->activation.kind], "files", count_or_null(in->totals.files),
        "tensors", count_or_null(in->totals.tensors), "bytes", count_or_null(in->totals.bytes),
        "layers", in->layers, "findings", moe4_findings_json(&in->findings));
    return moe4_print_results(stdout, "inspect", MOE4_FEW_DIGITS, keys);
}

static void print_model(const inspection *in) {
    const moe4_model_config *config = moe4_checkpoint_config(in->checkpoint);
    const moe4_checkpoint_info *info = &in->info;
    moe4_say(stdout, "Family:  %s (model_type %s)", config->family->name, info->model_type);
    printf("Experts: %d", info->experts);
    if (info->top_k)
        printf(", %" PRId32 " a token", info->top_k);
    moe4_number_set layers = {{false}};
    for (int32_t i = 0; i < info->layer_count; i++)
        layers.has[info->layers[i]] = true;
    moe4_print_numbers(", in ", "layer", &layers);
    printf("\nSizes:   hidden %" PRId64 ", intermediate %" PRId64 ", activation %s\n", info->hidden,
           info->intermediate, moe4_activation_names[config->activation.kind]);
    if (in->totals.files)
        printf("Files:   %zu, with %zu tensors of %s\n", in->totals.files, in->totals.tensors,
               moe4_format_bytes(in->totals.bytes).text);
}

static moe4_status print_text(const inspection *in) {
    size_t layers = in->checked, findings = in->findings.count;
    print_model(in);
    moe4_print_layers(in->layers);
    moe4_print_findings(&in->findings);
    if (findings)
        printf("\nFAILED: %zu finding%s", findings, findings > 1 ? "s" : "");
    else
        fputs("\nOK: no finding", stdout);
    printf(" (%zu layer%s checked).\n", layers, layers > 1 ? "s" : "");
    return MOE4_OK;
}

int moe4_inspect_command(int argc, char **argv) {
    const char *layer = "all", *like = NULL;
    bool json = false;
    const moe4_option options[] = {
        {"layer", "N|all", "the layer to check (default all); one needs only its own shards",
         .text = &layer},
        {"like", "TYPE", "read the model as one of this known model_type", .text = &like},
        {"json", NULL, "print the results as JSON, with every finding", .flag = &json},
    };
    const moe4_syntax syntax = {
        .name = "inspect",
        .usage = "CHECKPOINT [OPTIONS]",
        .about = "Shows a checkpoint's family, layers, formats, sizes and the variants that run\n"
                 "it, and checks its MoE blocks for missing layers and tensors, NaN and Inf,\n"
                 "scales of zero, uncalibrated experts and shapes that contradict the config.\n"
                 "Exits with 1 on a finding. Of a model that moe4 cannot run it shows the\n"
                 "settings and tensors, says what is lacking, and exits with 2.",
        .examples = "moe4 inspect tests/data/granite/checkpoint",
        MOE4_OPTIONS(options),
        .min_operands = 1,
        .max_operands = 1};
    moe4_parsed parsed;
    if (!moe4_parse_options(&syntax, argc, argv, &parsed))
        return parsed.exit_code;
    inspection in = {parsed.operands[0], like, .info.size = sizeof in.info, .layers = json_array()};
    moe4_status status = inspect(&in, layer);
    if (status == MOE4_OK)
        status = json ? print_json(&in) : print_text(&in);
    else if (status == MOE4_ERROR_UNSUPPORTED)
        status = moe4_survey(in.folder, json);
    int code = status == MOE4_OK && in.findings.count ? MOE4_EXIT_FINDING : moe4_exit_code(status);
    moe4_findings_free(&in.findings);
    json_decref(in.layers);
    moe4_checkpoint_close(in.checkpoint);
    return code;
}
