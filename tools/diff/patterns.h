/* What all the differing elements of a tensor have in common. */
#ifndef MOE4_DIFF_PATTERNS_H
#define MOE4_DIFF_PATTERNS_H

#include "tools/diff/difference.h"

/* Where some elements lie. */
typedef struct moe4_marks {
    bool *lines; /* by row * slots + slot */
    bool *columns;
} moe4_marks;

/* Returns at least one {"kind", "text", and the kind's numbers}, as docs/diff.md lists them; NULL
 * without memory. The large differences are searched if all of them together show nothing. */
json_t *moe4_find_patterns(const moe4_difference *difference, moe4_marks all, moe4_marks large);

#endif
