/* A judgement, for people. */
#include "judge/report_text.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { MOST_FINDINGS = 3 };

static const char *const RULES[MOE4_RULE_COUNT] = {
    "16-bit activations",
    "NVFP4 activations",
    "NVFP4 activations in bf16 arithmetic",
    "four-over-six NVFP4 activations",
    "MXFP4 activations, with scales rounded down",
    "MXFP4 activations, with scales rounded up",
    "MXFP4 activations, with scales rounded to nearest",
    "4-bit activations, by the wide bound of any quantizer",
    "FP8 activations",
    "FP8 activations in bf16 arithmetic",
    "FP8 activations under powers of two",
    "INT8 activations"};

static const char *const SCALES[MOE4_SCALE_COUNT] = {"",
                                                     ", with each expert's input scale",
                                                     ", with the layer's largest input scale",
                                                     ", with a scale from the batch",
                                                     ", with a scale from each expert's rows",
                                                     ", with a scale from each token",
                                                     ""};

static const char *plural(int64_t count) {
    return count == 1 ? "" : "s";
}

static void print_summary(const moe4_judgement *j, FILE *out) {
    fprintf(out, "%s: ", moe4_ruling_names[j->ruling]);
    if (j->ruling == MOE4_RULING_EXACT) {
        moe4_print_exact(&j->found, out);
    } else if (j->ruling == MOE4_RULING_ROUNDING) {
        fprintf(out, "consistent with a correct kernel with %d-bit activations",
                moe4_activation_bits(j));
    } else {
        fputs(j->diagnosis.fault.name ? j->diagnosis.fault.text : "none of the known faults fits",
              out);
    }
    fputc('\n', out);
}

/* Without one, every error is a sum of nothing. */
static bool has_finite_value(const moe4_judgement *j) {
    for (int64_t i = 0; i < j->tokens * j->width; i++)
        if (isfinite(j->y[i]))
            return true;
    return false;
}

static void print_fault(const moe4_judgement *j, FILE *out) {
    const moe4_diagnosis *diagnosis = &j->diagnosis;
    if (diagnosis->fault.name) {
        moe4_print_label(out, "Fault");
        fprintf(out, "%s; apart from it the error is %s, which is rounding\n",
                diagnosis->fault.name, moe4_in_percent(diagnosis->error).text);
    } else if (diagnosis->closest.name) {
        moe4_print_label(out, "Closest");
        fprintf(out, "%s; but that leaves an error of %s\n", diagnosis->closest.text,
                moe4_in_percent(diagnosis->closest_error).text);
    }
}

static void print_arithmetic(const moe4_arithmetic *arithmetic, FILE *out) {
    fprintf(out, "%s%s%s%s", RULES[arithmetic->rule], SCALES[arithmetic->source],
            arithmetic->least_scale > 0 ? ", and a least block scale" : "",
            arithmetic->weighs_h ? ", and h weighted first" : "");
    if (arithmetic->group && arithmetic->rule != MOE4_RULE_E4M3_POWER_OF_TWO)
        fprintf(out, ", with a scale from each %d columns", arithmetic->group);
    if (arithmetic->requantizes)
        fputs(arithmetic->rule == MOE4_RULE_E4M3_POWER_OF_TWO
                  ? ", and weights requantized to such scales"
                  : ", and gate and up requantized to one scale",
              out);
    fputc('\n', out);
}

static void print_error(const moe4_judgement *j, FILE *out) {
    const moe4_assessment *found = &j->assessment;
    const moe4_token_result *worst = NULL;
    for (const moe4_token_result *t = found->tokens; t < found->tokens + j->tokens; t++)
        if (t->is_judged && (!worst || t->error * worst->bound > worst->error * t->bound))
            worst = t;
    moe4_print_label(out, "Kernel");
    fputs(j->ruling == MOE4_RULING_WRONG && !j->diagnosis.fault.name ? "judged with " : "", out);
    print_arithmetic(&found->arithmetic, out);
    if (found->dense) {
        moe4_print_label(out, "Dense parts");
        print_arithmetic(found->dense, out);
    }
    moe4_print_label(out, "Error");
    fprintf(out, "%s against float64", moe4_in_percent(j->error).text);
    if (moe4_is_emulated(&found->arithmetic))
        fprintf(out, ", %s against such a kernel", moe4_in_percent(found->error).text);
    if (moe4_bits_of(&found->arithmetic) == 8)
        fprintf(out, ", %s given its codes of x", moe4_in_percent(found->error).text);
    if (worst && j->ruling != MOE4_RULING_EXACT)
        fprintf(out, "; token %td has %s, with a bound of %s", worst - found->tokens,
                moe4_in_percent(worst->error).text, moe4_in_percent(worst->bound).text);
    fputc('\n', out);
    if (found->excess > 1 && !found->tokens_off) {
        moe4_print_label(out, "Noise");
        fprintf(out, "no token is off alone, but the median one has %.2f times its limit\n",
                found->excess);
    }
    if (found->unsettled > found->farthest_unsettled) {
        moe4_print_label(out, "Ties");
        fprintf(out, "before they are settled, the median token has %s, with a bound of %s\n",
                moe4_in_percent(found->unsettled).text,
                moe4_in_percent(found->farthest_unsettled).text);
    }
}

static void print_reach(const moe4_assessment *found, FILE *out) {
    moe4_print_label(out, "Would see");
    fprintf(out, "an error of %s in a token, %s in an expert's scale, %s in a channel\n",
            moe4_in_percent(found->token_limit).text, moe4_in_percent(found->expert_limit).text,
            moe4_in_percent(found->channel_limit).text);
}

static bool token_is_off(const moe4_judgement *j, int64_t token) {
    return j->assessment.tokens[token].is_off;
}

static bool token_is_skipped(const moe4_judgement *j, int64_t token) {
    return !j->assessment.tokens[token].is_judged;
}

static bool channel_is_off(const moe4_judgement *j, int64_t channel) {
    return j->assessment.channel_is_off[channel];
}

static void print_not_finite(const moe4_judgement *j, FILE *out) {
    int64_t count = j->assessment.not_finite;
    if (count == 0)
        return;
    int64_t first = 0;
    while (isfinite(j->y[first]) || token_is_skipped(j, first / j->width))
        first++;
    moe4_print_label(out, "Not finite");
    fprintf(out, "%" PRId64 " value%s, from y[%" PRId64 ", %" PRId64 "] = %s\n", count,
            plural(count), first / j->width, first % j->width, isnan(j->y[first]) ? "NaN" : "Inf");
}

/* Whether the tokens that are off are just those that visit the expert. */
static bool accounts_for_tokens(const moe4_judgement *j, int32_t expert) {
    for (int64_t token = 0; token < j->tokens; token++) {
        bool visits = false;
        for (int32_t slot = 0; slot < j->top_k; slot++)
            visits |= j->slot_experts[token * (j->top_k + 1) + slot] == expert;
        if (visits != token_is_off(j, token) && !token_is_skipped(j, token))
            return false;
    }
    return true;
}

static void print_common_expert(const moe4_judgement *j, FILE *out) {
    int64_t off = j->assessment.tokens_off;
    for (int32_t e = 0; e < j->experts && off > 1 && off < j->assessment.tokens_judged; e++)
        if (accounts_for_tokens(j, e)) {
            moe4_print_label(out, "");
            fprintf(out, "just those that visit expert %d\n", j->first_expert + e);
        }
}

static void print_factor(const moe4_judgement *j, FILE *out, int32_t expert, moe4_factor found) {
    if (expert == j->experts)
        fputs("the shared expert", out);
    else
        fprintf(out, "expert %d", j->first_expert + expert);
    fprintf(out, fabs(found.factor) < 100 ? " gives %.3f" : " gives %.3g", found.factor);
    fprintf(out, " times what it should (limit %s)\n", moe4_in_percent(found.limit).text);
}

/* A route's factor says nothing more if it is that of its expert. */
static bool route_stands_out(const moe4_judgement *j, int64_t route) {
    const moe4_factor *own = &j->assessment.routes[route];
    if (!own->is_off)
        return false;
    const moe4_factor *expert = &j->assessment.experts[j->slot_experts[route]];
    return !expert->is_off ||
           fabs(own->factor - expert->factor) > own->limit * fmax(1, fabs(expert->factor));
}

static void print_factors(const moe4_judgement *j, FILE *out) {
    const moe4_assessment *found = &j->assessment;
    int32_t slots = j->top_k + 1;
    bool by_route = false;
    for (int64_t i = 0; i < j->tokens * slots; i++)
        by_route |= route_stands_out(j, i);
    for (int32_t e = 0, shown = 0; e <= j->experts; e++)
        if (found->experts[e].is_off &&
            moe4_begin_entry(out, "Experts", shown++, found->experts_off, MOE4_MOST_LINES))
            print_factor(j, out, e, found->experts[e]);
    for (int64_t i = 0, shown = 0; by_route && i < j->tokens * slots; i++)
        if (found->routes[i].is_off &&
            moe4_begin_entry(out, "Routes", shown++, found->routes_off, MOE4_MOST_LINES)) {
            fprintf(out, "token %" PRId64 ": ", i / slots);
            print_factor(j, out, j->slot_experts[i], found->routes[i]);
        }
}

static void print_symptoms(const moe4_judgement *j, FILE *out) {
    const moe4_assessment *found = &j->assessment;
    print_not_finite(j, out);
    moe4_print_set(j, out, "Tokens", "off", token_is_off, j->tokens);
    print_common_expert(j, out);
    if (found->channels_off <= j->width / 2) {
        moe4_print_set(j, out, "Channels", "off", channel_is_off, j->width);
    } else if (found->remainder > found->error / 4) {
        moe4_print_label(out, "Factors");
        fprintf(out, "no factors of the routes explain it: the best leave an error of %s\n",
                moe4_in_percent(found->remainder).text);
        if (j->diagnosis.fault.name)
            return;
    }
    print_factors(j, out);
}

static void print_routing(const moe4_judgement *j, FILE *out) {
    static const char *const sources[MOE4_ROUTE_SOURCE_COUNT] = {
        "the router's", "the candidate's", "taken as given", "as given: there is no router"};
    const moe4_route_check *check = &j->route_check;
    moe4_print_label(out, "Routing");
    fputs(sources[check->source], out);
    if (check->first_wrong >= 0)
        fprintf(out,
                "; not the router's: %" PRId64 " token%s in ids, %" PRId64
                " in weights, from token %" PRId64,
                check->wrong_ids, plural(check->wrong_ids), check->wrong_weights,
                check->first_wrong);
    else if (check->is_compared && check->source != MOE4_ROUTES_FROM_ROUTER)
        fputs("; it agrees with the router", out);
    if (check->skipped)
        fprintf(out, "; %" PRId64 " of %" PRId64 " routes are skipped", check->skipped,
                j->tokens * j->top_k);
    if (check->near_ties)
        fprintf(out, "; %" PRId64 " near tie%s fell the other way", check->near_ties,
                plural(check->near_ties));
    fputc('\n', out);
    if (j->has_shared) {
        moe4_print_label(out, "Shared");
        fprintf(out, "judged %s the shared expert\n", j->without_shared ? "without" : "with");
    }
}

static bool is_suspect(const moe4_judgement *j, const moe4_cause *cause) {
    int32_t expert = cause->expert - j->first_expert;
    return expert >= 0 && expert < j->experts &&
           (j->assessment.experts[expert].is_off ||
            (j->assessment.tokens_off && accounts_for_tokens(j, expert)));
}

/* Those of the experts that are off come first. */
static void print_causes(const moe4_judgement *j, FILE *out) {
    const moe4_causes *causes = &j->causes;
    const char *lead = j->ruling == MOE4_RULING_WRONG ? "a possible cause: " : "";
    int64_t shown = 0;
    for (int suspects = 1; suspects >= 0; suspects--)
        for (int64_t i = 0; i < causes->count; i++)
            if (is_suspect(j, &causes->items[i]) == suspects &&
                moe4_begin_entry(out, "Checkpoint", shown++, causes->count, MOST_FINDINGS))
                fprintf(out, "%s%s\n", lead, causes->items[i].message);
}

char *moe4_judgement_text(const moe4_judgement *j) {
    char *text = NULL;
    size_t length = 0;
    FILE *out = open_memstream(&text, &length);
    if (!out)
        return NULL;
    print_summary(j, out);
    moe4_print_bits(j, out);
    if (has_finite_value(j) && j->assessment.tokens_judged) {
        print_fault(j, out);
        print_error(j, out);
    }
    moe4_print_near_miss(j, out);
    if (moe4_other_mode(j)) {
        moe4_print_label(out, "Hint");
        fprintf(out, "%s\n", moe4_other_mode(j));
    }
    if (j->is_off_as_expected)
        moe4_print_set(j, out, "Tokens", "off under that recipe too", token_is_off, j->tokens);
    else if (j->ruling == MOE4_RULING_WRONG)
        print_symptoms(j, out);
    else if (!j->expected.of_calls)
        print_reach(&j->assessment, out);
    moe4_print_set(j, out, "Not judged", "tokens, whose right y is not finite", token_is_skipped,
                   j->tokens);
    print_routing(j, out);
    print_causes(j, out);
    bool is_whole = !ferror(out);
    if (fclose(out) == 0 && is_whole)
        return text;
    free(text);
    return NULL;
}
