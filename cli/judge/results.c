#include "cli/judge/results.h"

#include <string.h>

/* The flags that would put right a y that was only described wrongly. */
static const struct {
    const char *fault, *hint;
} HINTS[] = {
    {"shared_expert", "if that is meant, say so with --with-shared or --without-shared"},
    {"wrong_experts", "--trust-routes takes routes as given"},
};

/* Of a correct 4-bit kernel, as a share of y. */
static const double LARGEST_NOISE = 0.3;

static bool is_more_telling(const moe4_judgement *judgement, const moe4_judgement *shown) {
    return shown->ruling != MOE4_RULING_WRONG &&
           (judgement->ruling == MOE4_RULING_WRONG ||
            judgement->assessment.usage > shown->assessment.usage);
}

moe4_status moe4_judge_results_add(moe4_judge_results *results, moe4_judged_layer layer) {
    moe4_judgement *judgement = layer.judgement;
    char name[32];
    (void)snprintf(name, sizeof name, "layer %d", layer.number);
    moe4_report_add(&results->checks,
                    moe4_check_of(name,
                                  judgement->ruling == MOE4_RULING_WRONG ? judgement->text : NULL,
                                  0, NULL));
    if (!results->layers)
        results->layers = json_array();
    json_t *entry =
        json_pack("{si so so ss%+}", "layer", layer.number, "file", moe4_json_text(layer.file),
                  "tensor", moe4_json_text(layer.tensor), "summary", judgement->text,
                  strcspn(judgement->text, "\n"), layer.scope);
    bool is_whole = json_object_update_new(entry, moe4_judgement_json(judgement)) == 0;
    is_whole &= json_array_append_new(results->layers, entry) == 0;
    results->has_scope |= *layer.scope != 0;
    if (!results->shown || judgement->ruling < results->ruling)
        results->ruling = judgement->ruling;
    if (!results->shown || is_more_telling(judgement, results->shown)) {
        moe4_judgement_destroy(results->shown);
        results->shown = judgement;
        results->shown_entry = entry;
    } else {
        moe4_judgement_destroy(judgement);
    }
    return moe4_pool_check(&(moe4_pool){.failed = !is_whole});
}

void moe4_judge_results_free(moe4_judge_results *results) {
    json_decref(results->layers);
    json_decref(results->missing);
    moe4_judgement_destroy(results->shown);
}

/* "; the folder lacks layers 0-3, 9". A list that is too long ends in dots. */
static void add_missing_layers(const json_t *missing, moe4_judge_headline *line) {
    size_t count = json_array_size(missing);
    const char *lead = count == 1 ? "; the folder lacks layer " : "; the folder lacks layers ";
    for (size_t i = 0, used = strlen(line->text); i < count; i++, lead = ", ") {
        json_int_t first = json_integer_value(json_array_get(missing, i));
        json_int_t last = first;
        for (; json_integer_value(json_array_get(missing, i + 1)) == last + 1; i++)
            last++;
        if (used + 64 > sizeof line->text) {
            (void)sprintf(line->text + used, ", ...");
            return;
        }
        used += (size_t)sprintf(line->text + used, "%s%d", lead, (int)first);
        if (last > first)
            used += (size_t)sprintf(line->text + used, "-%d", (int)last);
    }
}

moe4_judge_headline moe4_judge_headline_of(const moe4_judge_results *results) {
    moe4_judge_headline line;
    const char *summary = moe4_entry_text(results->shown_entry, "summary");
    int layer = moe4_entry_layer(results->shown_entry);
    if (!results->missing)
        (void)snprintf(line.text, sizeof line.text, "layer %d: %s", layer, summary);
    else if (results->ruling == MOE4_RULING_WRONG)
        (void)snprintf(line.text, sizeof line.text, "the first wrong layer is %d%s", layer,
                       strchr(summary, ':'));
    else
        (void)snprintf(line.text, sizeof line.text, "no layer is wrong (%zu judged)%s",
                       results->files,
                       results->ruling != MOE4_RULING_EXACT ? ""
                       : results->has_scope ? ", and each one's experts' kernel is exact"
                                            : ", and each is exact");
    add_missing_layers(results->missing, &line);
    return line;
}

void moe4_judge_print_latest(const moe4_judge_results *results) {
    const json_t *entry = json_array_get(results->layers, json_array_size(results->layers) - 1);
    printf("layer %d: %s (error %s)\n", moe4_entry_layer(entry), moe4_entry_text(entry, "summary"),
           moe4_entry_error(entry).text);
    fflush(stdout);
}

static void print_hint(const char *hint) {
    printf("  %-*s%s\n", MOE4_LABEL_WIDTH, "Hint", hint);
}

void moe4_judge_print(const moe4_judge_results *results) {
    const moe4_judgement *shown = results->shown;
    printf("%s%s\n", results->missing ? "\n" : "", moe4_judge_headline_of(results).text);
    if (results->missing && results->ruling != MOE4_RULING_WRONG) {
        if (moe4_other_mode(shown))
            print_hint(moe4_other_mode(shown));
        return;
    }
    fputs(strchr(shown->text, '\n') + 1, stdout);
    for (size_t i = 0; shown->diagnosis.fault.name && i < sizeof HINTS / sizeof *HINTS; i++)
        if (strcmp(shown->diagnosis.fault.name, HINTS[i].fault) == 0)
            print_hint(HINTS[i].hint);
    if (results->ruling == MOE4_RULING_WRONG && !shown->diagnosis.fault.name &&
        shown->assessment.arithmetic.rule != MOE4_RULE_ANY &&
        shown->assessment.typical_remainder > MOE4_FARTHEST &&
        shown->assessment.typical_remainder < LARGEST_NOISE)
        print_hint("for 4 bits unlike those that moe4 emulates, --any-quantizer widens the bound");
    size_t left = results->files - json_array_size(results->layers);
    if (left)
        printf("%zu more %s not judged; --all goes on.\n", left,
               left == 1 ? "layer was" : "layers were");
}

moe4_status moe4_judge_print_json(const moe4_judge_results *results) {
    bool is_wrong = results->ruling == MOE4_RULING_WRONG;
    size_t not_judged =
        results->files - json_array_size(results->layers) + json_array_size(results->missing);
    json_t *report = json_pack(
        "{si ss ss ss so sI so sO}", "version", MOE4_REPORT_VERSION, "command", "judge", "moe4",
        moe4_version(), "verdict", moe4_ruling_names[results->ruling], "first_wrong",
        is_wrong ? json_integer(moe4_entry_layer(results->shown_entry)) : json_null(), "not_judged",
        (json_int_t)not_judged, "missing",
        results->missing ? json_incref(results->missing) : json_array(), "layers", results->layers);
    moe4_status status = moe4_print_json(report, stdout);
    json_decref(report);
    return status;
}
