/* The page of `moe4 judge --html`. */
#include "cli/diff/difference.h"
#include "cli/io/elements.h"
#include "cli/io/html_page.h"
#include "cli/judge/results.h"

static double deviations_at(const void *context, int64_t token, int64_t channel) {
    const moe4_judgement *j = context;
    return j->assessment.tokens[token].is_judged
               ? (double)j->assessment.deviations[token * j->width + channel]
               : MOE4_NO_VALUE;
}

/* A line of the text is two spaces, a label and the rest. */
static void write_report(moe4_page *page, const moe4_judgement *j) {
    moe4_page_table(page, (const char *const[]){"", "", NULL});
    for (const char *end = strchr(j->text, '\n'); end[1]; end = strchr(end + 1, '\n')) {
        const char *label = end + strlen("\n  ");
        const char *rest = label + MOE4_LABEL_WIDTH;
        moe4_page_cell(page, "%.*s", MOE4_LABEL_WIDTH, label);
        moe4_page_cell(page, "%.*s", (int)strcspn(rest, "\n"), rest);
    }
    moe4_page_table_end(page);
}

static double ulps_from_expected(const void *context, int64_t token, int64_t channel) {
    const moe4_judgement *j = context;
    int64_t i = token * j->width + channel;
    if (moe4_have_same_bits(j->y[i], j->expected.y[i]))
        return 0;
    double expected = (double)moe4_bf16_to_f32(j->expected.y[i]);
    return isfinite(j->y[i]) && isfinite(expected)
               ? fmax(1, moe4_ulps_between(MOE4_BF16, expected, j->y[i]))
               : (double)INFINITY;
}

static void draw_by_token(moe4_page *page, const moe4_judgement *j, double *shares) {
    moe4_page_heat_map(page, &(moe4_heat_map){"Error by token and channel", "token", "channel",
                                              "error, in deviations of the allowed rounding",
                                              j->tokens, j->width, .value_at = deviations_at,
                                              .context = j, .limit = j->assessment.element_limit});
    for (int64_t token = 0; token < j->tokens; token++) {
        const moe4_token_result *result = &j->assessment.tokens[token];
        shares[token] = !result->is_judged  ? MOE4_NO_VALUE
                        : result->error > 0 ? result->error / result->bound
                                            : 0;
    }
    moe4_page_bar_chart(page, &(moe4_bar_chart){"Each token's error over its own bound", "token",
                                                "error / bound", j->tokens, shares, .limit = 1});
}

static void average_over_tokens(const moe4_judgement *j, int32_t expert, double *means) {
    int64_t count = 0;
    memset(means, 0, (size_t)j->width * sizeof *means);
    for (int64_t slot = 0; slot < j->tokens * (j->top_k + 1); slot++) {
        int64_t token = slot / (j->top_k + 1);
        if (j->slot_experts[slot] != expert || !j->assessment.tokens[token].is_judged)
            continue;
        count++;
        for (int64_t channel = 0; channel < j->width; channel++)
            means[channel] += deviations_at(j, token, channel);
    }
    for (int64_t channel = 0; channel < j->width; channel++)
        means[channel] = count ? means[channel] / (double)count : MOE4_NO_VALUE;
}

static void draw_by_expert(moe4_page *page, const moe4_judgement *j, double *cells) {
    for (int32_t e = 0; e < j->experts; e++)
        average_over_tokens(j, e, cells + e * j->width);
    moe4_page_heat_map(
        page, &(moe4_heat_map){"Error by expert and channel, the mean of its tokens", "expert",
                               "channel", "error, in deviations of the allowed rounding",
                               j->experts, j->width, cells, .limit = j->assessment.element_limit});
    for (int32_t e = 0; e < j->experts; e++) {
        const moe4_factor *expert = &j->assessment.experts[e];
        cells[e] = expert->limit > 0 ? fabs(expert->factor - 1) / expert->limit : MOE4_NO_VALUE;
    }
    moe4_page_bar_chart(page, &(moe4_bar_chart){"The error of each expert's scale over its limit",
                                                "expert", "error / limit", j->experts, cells,
                                                .limit = 1});
}

static void draw_histogram(moe4_page *page, const moe4_judgement *j) {
    double counts[MOE4_BUCKET_COUNT] = {0};
    const char *names[MOE4_BUCKET_COUNT] = {"0"};
    for (int i = 1; i < MOE4_BUCKET_COUNT; i++)
        names[i] = moe4_buckets[i].name;
    for (int64_t i = 0; i < j->tokens * j->width; i++) {
        if (!j->assessment.tokens[i / j->width].is_judged)
            continue;
        double ulps = isfinite(j->y[i])
                          ? moe4_ulps_between(MOE4_BF16, j->assessment.reference[i], j->y[i])
                          : (double)INFINITY;
        int bucket = 0;
        while (ulps > moe4_buckets[bucket].most_ulps)
            bucket++;
        counts[bucket]++;
    }
    moe4_page_bar_chart(page, &(moe4_bar_chart){"Distances from the reference", "ulps of bf16",
                                                "elements", MOE4_BUCKET_COUNT, counts, names,
                                                .logarithmic = true});
}

static void write_layers(moe4_page *page, const moe4_judge_results *results) {
    moe4_page_table(page, (const char *const[]){"layer", "error", "verdict", NULL});
    for (size_t i = 0; i < json_array_size(results->layers); i++) {
        const json_t *entry = json_array_get(results->layers, i);
        moe4_page_cell(page, "%d", moe4_entry_layer(entry));
        moe4_page_cell(page, "%s", moe4_entry_error(entry).text);
        moe4_page_cell(page, "%s", moe4_entry_text(entry, "summary"));
    }
    moe4_page_table_end(page);
    moe4_page_heading(page, "Layer %d, %s", moe4_entry_layer(results->shown_entry),
                      results->ruling == MOE4_RULING_WRONG ? "the first that is wrong"
                                                           : "the nearest to its bounds");
}

moe4_status moe4_judge_write_page(const moe4_judge_request *request,
                                  const moe4_judge_results *results) {
    const moe4_judgement *j = results->shown;
    moe4_page page;
    MOE4_TRY(moe4_page_open(request->html, "moe4 judge", &page));
    moe4_page_verdict(&page, results->ruling != MOE4_RULING_WRONG, "%s",
                      moe4_judge_headline_of(results).text);
    if (results->missing)
        write_layers(&page, results);
    moe4_page_paragraph(&page, "Tensor '%s' of %s, against %s.",
                        moe4_entry_text(results->shown_entry, "tensor"),
                        moe4_entry_text(results->shown_entry, "file"), request->checkpoint);
    write_report(&page, j);
    if (j->expected.differing)
        moe4_page_heat_map(&page, &(moe4_heat_map){"Values that lack the expected bits", "token",
                                                   "channel", "ulps of bf16", j->tokens, j->width,
                                                   .value_at = ulps_from_expected, .context = j,
                                                   .limit = 0.5});
    moe4_pool pool = {0};
    double *scratch = MOE4_TAKE(&pool, double, j->tokens + j->experts * j->width);
    page.incomplete |= !scratch;
    if (scratch) {
        draw_by_token(&page, j, scratch);
        draw_by_expert(&page, j, scratch);
        draw_histogram(&page, j);
    }
    return moe4_pool_release(&pool, moe4_page_close(&page));
}
