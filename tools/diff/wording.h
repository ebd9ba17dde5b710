/* What the text and the page both say. No result holds a name from a file. */
#ifndef MOE4_DIFF_WORDING_H
#define MOE4_DIFF_WORDING_H

#include "tools/diff/files.h"

typedef struct moe4_words {
    char text[2 * sizeof(moe4_shape_text) + 96];
} moe4_words;

/* The last line is `before`, the name of the first difference if there is one, and `after`. */
typedef struct moe4_diff_verdict {
    const char *before, *name;
    moe4_words after;
} moe4_diff_verdict;

moe4_diff_verdict moe4_diff_verdict_of(const moe4_diff *diff);

/* "BF16 [4, 64]", or "BF16 [4, 64] / F32 [2, 2, 64]" if the files differ in that. */
moe4_words moe4_words_for_types(const moe4_difference *difference);

/* "equal", "only in A", "3 of 256 differ, relative L2 0.004" */
moe4_words moe4_words_for_outcome(const moe4_difference *difference);

/* The counts and the sizes of the errors, in a sentence or two. */
moe4_words moe4_words_for_errors(const moe4_difference *difference);

/* "Pattern: one token: 3." */
moe4_words moe4_words_for_pattern(const moe4_difference *difference, size_t number);

/* "ulps of BF16", or "units" */
moe4_words moe4_words_for_unit(const moe4_difference *difference);

/* A row of the table of the worst elements. */
enum { MOE4_WORST_COLUMNS = 6 };
extern const char *const moe4_worst_headings[MOE4_WORST_COLUMNS + 1];
moe4_words moe4_words_for_worst(const moe4_difference *difference, int64_t row, int column);

/* A long list has only the tensors that are not equal. */
static inline bool moe4_diff_lists(const moe4_diff *diff, const moe4_difference *difference) {
    return diff->count <= 32 || difference->outcome != MOE4_EQUAL;
}

/* The keys of moe4 run's metadata, and NULL. */
extern const char *const moe4_run_keys[];

/* Whether both files have the key, with different values. */
bool moe4_diff_metadata(const moe4_diff *diff, const char *key, const char *values[2]);

#endif
