/* Options that name several rows of a table. */
#ifndef MOE4_BENCH_NAME_LIST_H
#define MOE4_BENCH_NAME_LIST_H

#include "common/moe4.h"

typedef moe4_status moe4_find_fn(const char *name, int *row);

/* Sets a bit for each of the `rows` that a list with commas names, or for each if it is "all". */
moe4_status moe4_parse_name_list(const char *list, int rows, moe4_find_fn *find, uint64_t *chosen);

#endif
