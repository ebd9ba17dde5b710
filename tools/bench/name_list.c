#include "tools/bench/name_list.h"

#include "common/core/error.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

moe4_status moe4_parse_name_list(const char *list, int rows, moe4_find_fn *find, uint64_t *chosen) {
    *chosen = strcmp(list, "all") == 0 ? (UINT64_C(1) << rows) - 1 : 0;
    for (bool more = *chosen == 0; more;) {
        char name[64];
        int length = (int)strcspn(list, ","), row = 0;
        (void)snprintf(name, sizeof name, "%.*s", length, list);
        MOE4_TRY(find(name, &row));
        *chosen |= UINT64_C(1) << row;
        more = list[length] == ',';
        list += length + 1;
    }
    return MOE4_OK;
}
