/* `moe4 verify` where there is a GPU. */
#include "cli/verify/verify.h"
#include "golden/crosscheck.h"

enum { NAME_SIZE = 1024 };

typedef struct verifier {
    const moe4_verify_plan *plan;
    moe4_report *report;
    moe4_runner device;
    moe4_runner oracle;
    char layer_name[NAME_SIZE];
    int32_t layers_done;
    bool compared_any;
} verifier;

static const moe4_schedule_outcome *first_schedule(const moe4_crosscheck *check) {
    const moe4_schedule_outcome *schedule = check->schedules;
    while (!schedule->ran)
        schedule++;
    return schedule;
}

static void print_stages(FILE *text, const moe4_crosscheck *check, moe4_pairing pairing,
                         const moe4_accuracy *accuracy) {
    const moe4_comparison *comparison = &first_schedule(check)->comparisons[pairing];
    for (int i = 0; i < comparison->stage_count; i++) {
        const moe4_operand *operand = comparison->stages[i].operand;
        const char *label =
            MOE4_TEXT("%s%s", operand->name, pairing == MOE4_ORACLE_UNTAPPED ? " (no taps)" : "")
                .text;
        fprintf(text, "  %-12s%11zu%11s", label, comparison->stages[i].compared, "");
        for (int s = 0; s < MOE4_SCHEDULE_COUNT; s++)
            if (check->schedules[s].ran)
                fprintf(text, "%9zu", check->schedules[s].comparisons[pairing].stages[i].differing);
        moe4_print_error_column(text,
                                accuracy->errors[operand - moe4_operators[accuracy->op]->operands]);
    }
}

static void print_total(FILE *text, const moe4_crosscheck *check, const char *what,
                        moe4_pairing from, moe4_pairing to) {
    size_t compared = 0, differing = 0;
    for (int s = 0; s < MOE4_SCHEDULE_COUNT; s++) {
        for (moe4_pairing pairing = from; pairing <= to; pairing++) {
            const moe4_comparison *comparison = &check->schedules[s].comparisons[pairing];
            for (int i = 0; i < comparison->stage_count; i++) {
                compared += comparison->stages[i].compared;
                differing += comparison->stages[i].differing;
            }
        }
    }
    if (compared)
        fprintf(text, "  %s: %zu compared, %zu differ\n", what, compared, differing);
}

static void print_call(FILE *text, const moe4_crosscheck *check, const moe4_accuracy *accuracy) {
    int64_t tokens = check->first.dims[MOE4_DIM_TOKENS];
    int64_t sampled = check->sample.dims[MOE4_DIM_TOKENS];
    fprintf(text, "\n%" PRId64 " token%s, top-%" PRId64, tokens, moe4_plural(tokens),
            check->first.dims[MOE4_DIM_TOP_K]);
    if (check->first.op == MOE4_OP_BLOCK)
        fputs(", the whole block", text);
    if (sampled < tokens)
        fprintf(text, " (the oracle takes %" PRId64 " of them)", sampled);
    fprintf(text, "\n  %-12s%11s%11s", "stage", "compared", "differ in:");
    for (int s = 0; s < MOE4_SCHEDULE_COUNT; s++)
        if (check->schedules[s].ran)
            fprintf(text, "%9s", moe4_schedule_names[s]);
    fputs(MOE4_ERROR_HEADING "\n", text);
    print_stages(text, check, MOE4_ORACLE_TAPPED, accuracy);
    print_stages(text, check, MOE4_ORACLE_UNTAPPED, accuracy);
    print_total(text, check, "between runs, on all tokens", MOE4_FIRST_TAPPED, MOE4_FIRST_UNTAPPED);
    print_total(text, check, "the last token alone", MOE4_TOKEN_ALONE, MOE4_TOKEN_ALONE);
    for (int s = 0; s < MOE4_SCHEDULE_COUNT; s++)
        if (check->schedules[s].failure[0])
            fprintf(text, "  FAILED: %s\n", check->schedules[s].failure);
    fflush(text);
}

static json_t *details(const moe4_crosscheck *check, int schedule, const moe4_accuracy *accuracy) {
    json_t *comparisons = json_object();
    for (int pairing = 0; pairing < MOE4_PAIRING_COUNT; pairing++) {
        const moe4_comparison *comparison = &check->schedules[schedule].comparisons[pairing];
        if (comparison->stage_count)
            json_object_set_new(comparisons, moe4_pairings[pairing].key,
                                moe4_comparison_to_json(comparison));
    }
    return json_pack("{ss sI sI so so}", "schedule", moe4_schedule_names[schedule], "tokens",
                     (json_int_t)check->first.dims[MOE4_DIM_TOKENS], "oracle_tokens",
                     (json_int_t)check->sample.dims[MOE4_DIM_TOKENS], "comparisons", comparisons,
                     "float64_error", moe4_accuracy_to_json(accuracy));
}

static void report_call(verifier *v, const moe4_crosscheck *check, const moe4_accuracy *accuracy,
                        double seconds) {
    for (int s = 0; s < MOE4_SCHEDULE_COUNT; s++) {
        if (!check->schedules[s].ran)
            continue;
        char name[2 * NAME_SIZE];
        snprintf(name, sizeof name, "%s%s/T%" PRId64 "/%s", v->layer_name,
                 check->first.op == MOE4_OP_BLOCK ? "/block" : "",
                 check->first.dims[MOE4_DIM_TOKENS], moe4_schedule_names[s]);
        moe4_report_add(v->report, moe4_check_of(name, check->schedules[s].failure,
                                                 seconds / __builtin_popcount(v->plan->schedules),
                                                 details(check, s, accuracy)));
    }
}

static moe4_status verify_call(verifier *v, const moe4_case *c) {
    const moe4_verify_plan *plan = v->plan;
    double start = moe4_seconds();
    moe4_crosscheck check;
    moe4_accuracy accuracy;
    moe4_status status = moe4_crosscheck_run(&v->device, &v->oracle, c, plan->schedules,
                                             plan->oracle_tokens, &check);
    if (status == MOE4_OK)
        status = moe4_measure_accuracy(v->oracle.layer, &check.sample, &check.expected, &accuracy);
    moe4_progress_clear();
    if (status == MOE4_OK) {
        /* A kind of values such as signed_zeros may aim at nothing but zeros or NaN. */
        v->compared_any |= moe4_experts_had_effect(&check.expected) ||
                           (plan->spec.values != MOE4_VALUES_ORDINARY && c->dims[MOE4_DIM_TOKENS]);
        report_call(v, &check, &accuracy, moe4_seconds() - start);
        if (plan->text)
            print_call(plan->text, &check, &accuracy);
    }
    moe4_crosscheck_free(&check);
    return status;
}

static moe4_status load_layer(verifier *v, const moe4_case *layer) {
    MOE4_TRY(moe4_runner_load(&v->oracle, layer));
    MOE4_TRY(moe4_runner_load(&v->device, layer));
    const moe4_layer *built = v->oracle.layer;
    moe4_text variant = MOE4_TEXT("%s", built->variant->name);
    if (moe4_variant_has_e4m3_inputs(built->variant))
        moe4_append(&variant, ", input scaling %s+%s",
                    moe4_input_scaling_names[built->banks[MOE4_UP].input_scaling],
                    moe4_input_scaling_names[built->banks[MOE4_DOWN].input_scaling]);
    moe4_say(v->plan->text, "\n%s: %d experts, H %" PRId64 ", I %" PRId64 ", %s+%s, %s, %s%s",
             v->layer_name, built->experts, built->hidden, built->intermediate,
             moe4_formats[built->banks[MOE4_UP].format].name,
             moe4_formats[built->banks[MOE4_DOWN].format].name,
             moe4_activation_names[built->activation], variant.text,
             v->plan->input ? "" : MOE4_TEXT(", seed %" PRIu64, v->plan->spec.seed).text);
    return MOE4_OK;
}

static void show_progress(const verifier *v, double of_layer, int64_t tokens) {
    int32_t layers = v->plan->checkpoint ? v->plan->layer_count : 1;
    moe4_progress((v->layers_done + of_layer) / layers, "%" PRId64 " tokens", tokens);
}

/* For each count of tokens the routed experts, and the whole block if there is a router. */
static moe4_status verify_generated_calls(verifier *v, const moe4_layer_desc *desc) {
    const moe4_integer_list *tokens = &v->plan->tokens;
    int per_count = desc->router ? 2 : 1, calls = per_count * tokens->count;
    for (int call = 0; call < calls; call++) {
        moe4_case_spec spec = v->plan->spec;
        moe4_case c;
        spec.tokens = tokens->values[call / per_count];
        if (call % per_count) {
            spec.op = MOE4_OP_BLOCK;
            spec.top_k = desc->router->top_k;
        }
        show_progress(v, (double)call / calls, spec.tokens);
        MOE4_TRY(moe4_case_generate_inputs(&spec, desc, &c));
        moe4_status status = verify_call(v, &c);
        moe4_case_free(&c);
        MOE4_TRY(status);
    }
    return MOE4_OK;
}

static moe4_status verify_checkpoint_layer(verifier *v, int32_t number, moe4_case *layer) {
    const moe4_verify_plan *plan = v->plan;
    const moe4_variant *variant = moe4_spec_variant(&plan->spec);
    snprintf(v->layer_name, sizeof v->layer_name, "%s/layer%d", plan->name, number);
    if (plan->input) {
        MOE4_TRY(moe4_case_from_files(plan->checkpoint, number, variant, plan->input, layer));
        MOE4_TRY(load_layer(v, layer));
        MOE4_TRY(moe4_check_router_input(v->oracle.layer, layer));
        moe4_report_skipped_routes(v->report, plan->text, v->layer_name, layer);
        show_progress(v, 0, plan->input->tokens);
        return verify_call(v, layer);
    }
    *layer = (moe4_case){.op = MOE4_OP_FORWARD, .desc = {.size = sizeof layer->desc}};
    MOE4_TRY(moe4_checkpoint_layer(plan->checkpoint, number, &layer->desc));
    layer->desc.variant = variant->name;
    MOE4_TRY(load_layer(v, layer));
    return verify_generated_calls(v, &layer->desc);
}

static moe4_status verify_layers(verifier *v, moe4_case *layer) {
    const moe4_verify_plan *plan = v->plan;
    if (!plan->checkpoint) {
        snprintf(v->layer_name, sizeof v->layer_name, "%s", plan->name);
        MOE4_TRY(moe4_case_generate(&plan->spec, layer));
        MOE4_TRY(load_layer(v, layer));
        return verify_generated_calls(v, &layer->desc);
    }
    for (; v->layers_done < plan->layer_count; v->layers_done++) {
        int32_t number = plan->layers[v->layers_done];
        MOE4_TRY(verify_checkpoint_layer(v, number, layer));
        moe4_runner_release(&v->oracle);
        moe4_case_free(layer);
        moe4_checkpoint_release_layer(plan->checkpoint, number);
    }
    return MOE4_OK;
}

moe4_status moe4_verify_device(moe4_device *device, const moe4_verify_plan *plan,
                               moe4_report *report) {
    verifier v = {.plan = plan, .report = report, .device = {.device = device}};
    MOE4_TRY(moe4_open_oracle(plan->oracle, device->profile, &v.oracle.device));

    moe4_report_set(report, "against", json_string("oracle"));
    moe4_report_set_device(report, device);
    moe4_say(plan->text, "%s (%s) against the oracle, %s", device->name, device->toolkit,
             v.oracle.device->name);

    moe4_case layer = {0};
    moe4_status status = moe4_verify_profile(device, plan->text, report);
    if (status == MOE4_OK)
        status = verify_layers(&v, &layer);
    if (status == MOE4_OK && !v.compared_any && moe4_report_ok(report))
        status = moe4_nothing_compared();
    moe4_runner_release(&v.device);
    moe4_runner_release(&v.oracle);
    moe4_case_free(&layer);
    moe4_device_close(v.oracle.device);
    return status;
}
