/* The pieces that every line of a judgement's text is made of. */
#include "judge/report_text.h"

#include <inttypes.h>

enum { MOST_RANGES = 8 };

void moe4_print_label(FILE *out, const char *name) {
    fprintf(out, "  %-*s", MOE4_LABEL_WIDTH, name);
}

bool moe4_begin_entry(FILE *out, const char *name, int64_t index, int64_t count, int64_t most) {
    if (index <= most)
        moe4_print_label(out, index ? "" : name);
    if (index == most)
        fprintf(out, "and %" PRId64 " more\n", count - most);
    return index < most;
}

void moe4_print_set(const moe4_judgement *j, FILE *out, const char *name, const char *what,
                    moe4_membership *has, int64_t total) {
    int64_t count = 0;
    for (int64_t i = 0; i < total; i++)
        count += has(j, i);
    if (count == 0)
        return;
    moe4_print_label(out, name);
    fprintf(out, "%" PRId64 " of %" PRId64 " %s:", count, total, what);
    for (int64_t i = 0, ranges = 0; count > 0 && ranges < MOST_RANGES; i++) {
        if (!has(j, i))
            continue;
        int64_t first = i;
        while (i + 1 < total && has(j, i + 1))
            i++;
        fprintf(out, "%s %" PRId64, ranges++ ? "," : "", first);
        if (i > first)
            fprintf(out, "-%" PRId64, i);
        count -= i - first + 1;
    }
    if (count > 0)
        fprintf(out, " and %" PRId64 " more", count);
    fputc('\n', out);
}

moe4_percent moe4_in_percent(double share) {
    moe4_percent result;
    (void)snprintf(result.text, sizeof result.text,
                   share >= 0.1 && share < 100 ? "%.0f%%" : "%.2g%%", 100 * share);
    return result;
}
