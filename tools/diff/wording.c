#include "tools/diff/wording.h"

#include "tools/elements.h"

#include <inttypes.h>
#include <stdarg.h>

const char *const moe4_worst_headings[] = {"element", "A", "B", "|A - B|", "ulps", "where", NULL};

const char *const moe4_run_keys[] = {"moe4",   "layer",   "input_digest", "computed", "variant",
                                     "recipe", "profile", "device",       NULL};

__attribute__((format(printf, 2, 3))) static void append(moe4_words *words, const char *format,
                                                         ...) {
    size_t length = strlen(words->text);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(words->text + length, sizeof words->text - length, format, arguments);
    va_end(arguments);
}

static const char *plural(int64_t count) {
    return count == 1 ? "" : "s";
}

static moe4_shape_text shape_of(const moe4_tensor *tensor) {
    return moe4_format_shape(tensor->rank, tensor->shape);
}

static moe4_shape_text index_of(const moe4_difference *d, int64_t index) {
    int64_t coordinates[MOE4_MAX_RANK];
    return moe4_format_shape(moe4_difference_coordinates(d, index, coordinates), coordinates);
}

moe4_diff_verdict moe4_diff_verdict_of(const moe4_diff *diff) {
    const moe4_difference *d = diff->first;
    moe4_diff_verdict verdict = {.before = "OK: no element differs", .name = ""};
    moe4_words *after = &verdict.after;
    if (!d) {
        append(after, " (%zu tensor%s compared", diff->compared, plural((int64_t)diff->compared));
        if (diff->count > diff->compared)
            append(after, ", %zu in one file only", diff->count - diff->compared);
        append(after, ").");
        return verdict;
    }
    verdict.name = d->name;
    if (!moe4_is_in_both(d)) {
        verdict.before = "DIFFERENT: ";
        append(after, " is %s. The tensors in both files are equal; --common compares only those.",
               moe4_words_for_outcome(d).text);
        return verdict;
    }
    verdict.before = moe4_is_stage(d->name) ? "DIFFERENT: the first stage that differs is "
                                            : "DIFFERENT: the first tensor that differs is ";
    if (d->outcome == MOE4_SHAPES_DIFFER)
        append(after, ", which is %s in A and %s in B.", shape_of(&d->a).text,
               shape_of(&d->b).text);
    else if (d->differing == 1)
        append(after, ", at %s.", index_of(d, d->worst->index).text);
    else
        append(after, ", in %" PRId64 " of %" PRId64 " elements.", d->differing, d->elements);
    return verdict;
}

moe4_words moe4_words_for_types(const moe4_difference *d) {
    moe4_words sides[2] = {{""}, {""}};
    for (int side = 0; side < 2; side++) {
        const moe4_tensor *tensor = side ? &d->b : &d->a;
        append(&sides[side], "%s %s", moe4_dtypes[tensor->dtype].name, shape_of(tensor).text);
    }
    if (moe4_is_in_both(d) && strcmp(sides[0].text, sides[1].text) != 0)
        append(&sides[0], " / %s", sides[1].text);
    return sides[d->outcome == MOE4_ONLY_IN_B];
}

static bool has_ulps(const moe4_difference *d) {
    return moe4_number_types[d->ulp_dtype].is_float;
}

static int digits_of(double ulps) {
    return ulps == floor(ulps) ? 10 : ulps < 100 ? 3 : 6;
}

moe4_words moe4_words_for_outcome(const moe4_difference *d) {
    static const char *const outcomes[] = {"equal", "", "the shapes differ", "only in A",
                                           "only in B"};
    moe4_words words = {""};
    append(&words, "%s", outcomes[d->outcome]);
    if (d->outcome != MOE4_VALUES_DIFFER)
        return words;
    int64_t not_finite = d->histogram[MOE4_NOT_FINITE_BUCKET];
    append(&words, "%" PRId64 " of %" PRId64 " differ", d->differing, d->elements);
    if (not_finite < d->differing && has_ulps(d))
        append(&words, ", relative L2 %.2g", d->relative_l2);
    if (not_finite)
        append(&words, ", %" PRId64 " with NaN or Inf", not_finite);
    return words;
}

moe4_words moe4_words_for_unit(const moe4_difference *d) {
    moe4_words words = {"units"};
    if (has_ulps(d))
        (void)snprintf(words.text, sizeof words.text, "ulps of %s", moe4_dtypes[d->ulp_dtype].name);
    return words;
}

moe4_words moe4_words_for_errors(const moe4_difference *d) {
    moe4_words words = {""};
    append(&words, "%" PRId64 " of %" PRId64 " elements differ (%.3g%%)", d->differing, d->elements,
           100.0 * (double)d->differing / (double)d->elements);
    if (d->histogram[MOE4_NOT_FINITE_BUCKET] < d->differing) {
        append(&words, ", by up to %.3g", d->most_distance);
        if (has_ulps(d))
            append(&words, " and up to %.*g ulp%s", digits_of(d->most_ulps), d->most_ulps,
                   d->most_ulps == 1 ? "" : "s");
    }
    append(&words, ".");
    if (d->histogram[MOE4_NOT_FINITE_BUCKET])
        append(&words, " Of them, NaN or Inf: %" PRId64 " in A, %" PRId64 " in B.",
               d->not_finite[0], d->not_finite[1]);
    return words;
}

moe4_words moe4_words_for_pattern(const moe4_difference *d, size_t number) {
    const json_t *pattern = json_array_get(d->patterns, number);
    moe4_words words = {"Pattern"};
    if (strcmp(json_string_value(json_object_get(pattern, "among")), "large") == 0)
        append(&words, " of the %" PRId64 " large difference%s", d->large, plural(d->large));
    append(&words, ": %s.", json_string_value(json_object_get(pattern, "text")));
    return words;
}

moe4_words moe4_words_for_worst(const moe4_difference *d, int64_t row, int column) {
    const moe4_element_pair *pair = &d->worst[row];
    moe4_dtype dtype = column == 1 ? d->a.dtype : d->b.dtype;
    uint64_t bits = column == 1 ? pair->a_bits : pair->b_bits;
    moe4_words words = {""};
    if (column == 0)
        append(&words, "%s", index_of(d, pair->index).text);
    else if (column <= 2)
        append(&words, "%s (%s)", moe4_format_value(dtype, bits).text,
               moe4_format_bits(dtype, bits).text);
    else if (column == 5)
        append(&words, "%s", moe4_layout_place(&d->layout, pair->index).text);
    else if (isinf(pair->distance))
        append(&words, "-");
    else if (column == 3)
        append(&words, "%.3g", pair->distance);
    else
        append(&words, "%.*g", digits_of(pair->ulps), pair->ulps);
    return words;
}

bool moe4_diff_metadata(const moe4_diff *diff, const char *key, const char *values[2]) {
    for (int side = 0; side < 2; side++)
        values[side] = moe4_tensor_file_metadata(&diff->files[side], key);
    return values[0] && values[1] && strcmp(values[0], values[1]) != 0;
}
