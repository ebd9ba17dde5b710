/* What all the differing elements of a tensor have in common. */
#ifndef MOE4_DIFF_PATTERNS_H
#define MOE4_DIFF_PATTERNS_H

#include "tools/diff/difference.h"

/* `lines` marks each row * slots + slot that differs, and `columns` each column. Returns at least
 * one {"kind", "text", and the kind's numbers}, as docs/diff.md lists them; NULL without memory. */
json_t *moe4_find_patterns(const moe4_difference *difference, const bool *lines,
                           const bool *columns);

#endif
