/* Finding a table's row by its name. */
#ifndef MOE4_TABLES_NAMES_H
#define MOE4_TABLES_NAMES_H

#include "common/moe4.h"

/* Each row begins with its name, a `const char *`. An unknown name fails with a message that says
 * what `kind` of name it was meant to be, and lists the known ones. */
#define MOE4_FIND_ROW(kind, name, table, row)                                                      \
    moe4_find_row(kind, name, table, sizeof(table)[0], sizeof(table) / sizeof(table)[0], row)

moe4_status moe4_find_row(const char *kind, const char *name, const void *table, size_t row_bytes,
                          size_t rows, int *row);

#endif
