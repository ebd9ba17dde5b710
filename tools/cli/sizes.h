/* Sizes for people. */
#ifndef MOE4_CLI_SIZES_H
#define MOE4_CLI_SIZES_H

#include <stddef.h>

typedef struct moe4_size_text {
    char text[32];
} moe4_size_text;

/* "512 B", "2.7 GB": in powers of 1000. */
moe4_size_text moe4_format_bytes(size_t bytes);

#endif
