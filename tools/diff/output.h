/* A diff for a terminal, for a program and for a browser. */
#ifndef MOE4_DIFF_OUTPUT_H
#define MOE4_DIFF_OUTPUT_H

#include "tools/diff/files.h"

/* The details are those of the first difference, or of `all`. */
void moe4_diff_print(const moe4_diff *diff, bool all);
moe4_status moe4_diff_print_json(const moe4_diff *diff);
moe4_status moe4_diff_write_page(const moe4_diff *diff, bool all, const char *path);

#endif
