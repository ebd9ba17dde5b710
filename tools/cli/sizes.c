#include "tools/cli/sizes.h"

#include <stdio.h>

moe4_size_text moe4_format_bytes(size_t bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
    double amount = (double)bytes;
    int unit = 0;
    for (; amount >= 999.95; unit++)
        amount /= 1000;
    moe4_size_text size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit > 0, amount, units[unit]);
    return size;
}
