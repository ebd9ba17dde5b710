/* `moe4 verify CHECKPOINT` where there is no GPU: the oracle against itself and against float64. */
#include "cli/verify/verify.h"
#include "cpu/device.h"
#include "golden/compare.h"

#include <stdlib.h>

_Static_assert(MOE4_CPU_PLAIN + 1 + MOE4_VECTOR_PATH_COUNT == MOE4_CPU_PATH_COUNT, "every path");

/* Relative L2, of any stage. Roundings to bf16 come to about a tenth of it. */
static const double ERROR_LIMIT = 0.05;
/* The plain path is slow, so it takes only as many tokens as have about so many products. */
static const int64_t PLAIN_PRODUCTS = 1 << 28;

typedef struct outcome {
    moe4_case sample;     /* of the call: what the vector paths compute */
    moe4_case few;        /* of the sample: what the plain path and float64 compute */
    int64_t *tokens;      /* which ones the last selection took */
    moe4_result expected; /* the plain path's */
    moe4_accuracy accuracy;
    moe4_comparison comparisons[MOE4_VECTOR_PATH_COUNT];
} outcome;

static moe4_status select_up_to(const moe4_case *from, int64_t most, int64_t *tokens,
                                moe4_case *out) {
    int64_t count = moe4_sample_tokens(from->dims[MOE4_DIM_TOKENS], most < 2 ? 2 : most, tokens);
    return moe4_case_select(from, tokens, count, out);
}

static void add_check(moe4_verifier *v, const moe4_case *c, const outcome *out, moe4_check check) {
    char name[2 * sizeof v->layer_name];
    snprintf(name, sizeof name, "%s%s/T%" PRId64 "/%s", v->layer_name,
             c->op == MOE4_OP_BLOCK ? "/block" : "", c->dims[MOE4_DIM_TOKENS], check.name);
    json_object_set_new(check.details, "tokens", json_integer(c->dims[MOE4_DIM_TOKENS]));
    json_object_set_new(check.details, "oracle_tokens",
                        json_integer(out->few.dims[MOE4_DIM_TOKENS]));
    moe4_progress_clear();
    if (check.message)
        moe4_say(v->plan->text, "  %s: %s: %s", check.verdict == MOE4_FAILED ? "FAILED" : "Skipped",
                 check.name, check.message);
    check.name = name;
    moe4_report_add(v->report, check);
}

static moe4_status compare_path(moe4_verifier *v, const moe4_case *c, int path, outcome *out) {
    double start = moe4_seconds();
    moe4_comparison *comparison = &out->comparisons[path];
    moe4_result result;
    char difference[MOE4_DIFFERENCE_SIZE];
    MOE4_TRY(moe4_runner_run(&v->subjects[path], &out->sample, (moe4_run_options){.taps = true},
                             &result));
    moe4_compare(&out->expected, &result, out->tokens, comparison);
    moe4_comparison_describe(comparison, difference);
    add_check(v, c, out,
              moe4_check_of(v->subjects[path].device->name, difference, moe4_seconds() - start,
                            json_pack("{so}", "stages", moe4_comparison_to_json(comparison))));
    moe4_result_free(&result);
    return MOE4_OK;
}

/* Why the error of this call has no bound, or NULL. */
static const char *why_unbounded(const moe4_verifier *v) {
    if (moe4_layer_traits(v->oracle.layer, MOE4_DOWN).quantizes_input)
        return "the recipe quantizes activations, and float64 does not";
    return v->plan->spec.values == MOE4_VALUES_ORDINARY ? NULL
                                                        : "these values aim at the limits of bf16";
}

static moe4_status compare_float64(moe4_verifier *v, const moe4_case *c, outcome *out) {
    double start = moe4_seconds();
    MOE4_TRY(moe4_measure_accuracy(v->oracle.layer, &out->few, &out->expected, &out->accuracy));
    const double *errors = out->accuracy.errors;
    int worst = 0;
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        if (isnan(errors[worst]) || errors[i] > errors[worst])
            worst = i;
    moe4_text failure = {""};
    if (errors[worst] > ERROR_LIMIT)
        failure = MOE4_TEXT("%s has an error of %.2g, past the limit of %g",
                            c->operands[worst].name, errors[worst], ERROR_LIMIT);
    if (out->accuracy.lost)
        failure = MOE4_TEXT("%zu values are not finite, but float64's are", out->accuracy.lost);
    moe4_check check =
        moe4_check_of("float64", failure.text, moe4_seconds() - start,
                      json_pack("{so}", "float64_error", moe4_accuracy_to_json(&out->accuracy)));
    const char *reason = isnan(errors[worst]) && !out->accuracy.lost
                             ? "no output is finite and not zero"
                             : why_unbounded(v);
    if (reason) {
        check.verdict = MOE4_SKIPPED;
        check.message = reason;
    }
    add_check(v, c, out, check);
    return MOE4_OK;
}

static void print_table(FILE *text, const moe4_verifier *v, const outcome *out) {
    fprintf(text, "  %-14s%11s%11s", "stage", "compared", v->subject_count ? "differ in:" : "");
    for (int path = 0; path < v->subject_count; path++)
        fprintf(text, "%14s", v->subjects[path].device->name);
    fputs(MOE4_ERROR_HEADING "\n", text);
    moe4_comparison own; /* for its list of stages */
    moe4_compare(&out->expected, &out->expected, NULL, &own);
    for (int i = 0; i < own.stage_count; i++) {
        const moe4_operand *operand = own.stages[i].operand;
        fprintf(text, "  %-14s%11zu%11s", operand->name, own.stages[i].compared, "");
        for (int path = 0; path < v->subject_count; path++)
            fprintf(text, "%14zu", out->comparisons[path].stages[i].differing);
        moe4_print_error_column(
            text, out->accuracy.errors[operand - moe4_operators[out->few.op]->operands]);
    }
    fflush(text);
}

static moe4_status compare_all(moe4_verifier *v, const moe4_case *c, outcome *out) {
    const moe4_layer *layer = v->oracle.layer;
    int64_t tokens = c->dims[MOE4_DIM_TOKENS], top_k = c->dims[MOE4_DIM_TOP_K];
    int64_t products = top_k * MOE4_PROJECTION_COUNT * layer->hidden * layer->intermediate;
    out->tokens = calloc((size_t)tokens + 1, sizeof *out->tokens);
    if (!out->tokens)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "no host memory for a sample of tokens");
    MOE4_TRY(select_up_to(c, v->plan->oracle_tokens, out->tokens, &out->sample));
    MOE4_TRY(select_up_to(&out->sample, PLAIN_PRODUCTS / products, out->tokens, &out->few));
    MOE4_TRY(
        moe4_runner_run(&v->oracle, &out->few, (moe4_run_options){.taps = true}, &out->expected));
    v->had_effect |= moe4_experts_had_effect(&out->expected);

    int64_t few = out->few.dims[MOE4_DIM_TOKENS];
    moe4_say(v->plan->text, "\n%" PRId64 " token%s, top-%" PRId64 "%s%s", tokens,
             moe4_plural(tokens), top_k, c->op == MOE4_OP_BLOCK ? ", the whole block" : "",
             few < tokens ? MOE4_TEXT(" (%" PRId64 " of them are compared)", few).text : "");
    for (int path = 0; path < v->subject_count; path++)
        MOE4_TRY(compare_path(v, c, path, out));
    MOE4_TRY(compare_float64(v, c, out));
    if (v->plan->text)
        print_table(v->plan->text, v, out);
    return MOE4_OK;
}

static moe4_status verify_call(moe4_verifier *v, const moe4_case *c) {
    outcome out = {0};
    moe4_status status = compare_all(v, c, &out);
    free(out.tokens);
    moe4_case_free(&out.sample);
    moe4_case_free(&out.few);
    moe4_result_free(&out.expected);
    return status;
}

moe4_status moe4_verify_paths_on(moe4_device *plain, moe4_device *const *vector, int vector_count,
                                 const moe4_verify_plan *plan, moe4_report *report) {
    moe4_verifier v = {plan, report, verify_call, {.device = plain}, .subject_count = vector_count};
    for (int path = 0; path < vector_count; path++)
        v.subjects[path].device = vector[path];
    moe4_report_set(report, "against", json_string("itself"));
    moe4_report_set_device(report, plain);
    moe4_say(plan->text, vector_count
                             ? "The oracle's vector paths against its plain one, and that against "
                               "float64."
                             : "The oracle against float64. This processor has no vector path.");
    if (!vector_count)
        moe4_report_add(report, (moe4_check){"vector_paths", MOE4_SKIPPED,
                                             .message = "this processor has none"});
    return moe4_verify_calls(&v);
}

moe4_status moe4_verify_paths(const moe4_verify_plan *plan, moe4_report *report) {
    moe4_device *devices[1 + MOE4_VECTOR_PATH_COUNT] = {0};
    moe4_cpu_options options = plan->oracle;
    moe4_status status = MOE4_OK;
    int count = 0;
    for (int path = MOE4_CPU_PLAIN; path < MOE4_CPU_PATH_COUNT && status == MOE4_OK; path++) {
        options.path = (moe4_cpu_path)path;
        if (moe4_has_cpu_path(options.path))
            status = moe4_cpu_open(&options, &devices[count++]);
    }
    if (status == MOE4_OK)
        status = moe4_verify_paths_on(devices[0], devices + 1, count - 1, plan, report);
    for (int i = 0; i < count; i++)
        moe4_device_close(devices[i]);
    return status;
}
