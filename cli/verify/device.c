/* `moe4 verify` where there is a GPU. */
#include "cli/verify/verify.h"
#include "golden/crosscheck.h"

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

static void report_call(moe4_verifier *v, const moe4_crosscheck *check,
                        const moe4_accuracy *accuracy, double seconds) {
    for (int s = 0; s < MOE4_SCHEDULE_COUNT; s++) {
        if (!check->schedules[s].ran)
            continue;
        char name[2 * sizeof v->layer_name];
        snprintf(name, sizeof name, "%s%s/T%" PRId64 "/%s", v->layer_name,
                 check->first.op == MOE4_OP_BLOCK ? "/block" : "",
                 check->first.dims[MOE4_DIM_TOKENS], moe4_schedule_names[s]);
        moe4_report_add(v->report, moe4_check_of(name, check->schedules[s].failure,
                                                 seconds / __builtin_popcount(v->plan->schedules),
                                                 details(check, s, accuracy)));
    }
}

static moe4_status verify_call(moe4_verifier *v, const moe4_case *c) {
    const moe4_verify_plan *plan = v->plan;
    double start = moe4_seconds();
    moe4_crosscheck check;
    moe4_accuracy accuracy;
    moe4_status status = moe4_crosscheck_run(&v->subjects[0], &v->oracle, c, plan->schedules,
                                             plan->oracle_tokens, &check);
    if (status == MOE4_OK)
        status = moe4_measure_accuracy(v->oracle.layer, &check.sample, &check.expected, &accuracy);
    moe4_progress_clear();
    if (status == MOE4_OK) {
        v->had_effect |= moe4_experts_had_effect(&check.expected);
        report_call(v, &check, &accuracy, moe4_seconds() - start);
        if (plan->text)
            print_call(plan->text, &check, &accuracy);
    }
    moe4_crosscheck_free(&check);
    return status;
}

moe4_status moe4_verify_device(moe4_device *device, const moe4_verify_plan *plan,
                               moe4_report *report) {
    moe4_verifier v = {plan, report, verify_call, .subjects = {{.device = device}},
                       .subject_count = 1};
    MOE4_TRY(moe4_open_oracle(plan->oracle, device->profile, &v.oracle.device));

    moe4_report_set(report, "against", json_string("oracle"));
    moe4_report_set_device(report, device);
    moe4_say(plan->text, "%s (%s) against the oracle, %s", device->name, device->toolkit,
             v.oracle.device->name);

    moe4_status status = moe4_verify_profile(device, plan->text, report);
    if (status == MOE4_OK)
        status = moe4_verify_calls(&v);
    moe4_device_close(v.oracle.device);
    return status;
}
