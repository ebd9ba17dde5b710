/* The combinations that the fuzzer draws evenly: each operator in each dtype, width and group size,
 * and the layer in each variant, format and router. They follow from the tables. */
#ifndef MOE4_FUZZ_COMBINATIONS_H
#define MOE4_FUZZ_COMBINATIONS_H

#include "golden/cases/spec.h"

enum { MOE4_MAX_COMBINATIONS = 512 };

typedef struct moe4_combination_row {
    char name[MOE4_SPEC_NAME_SIZE]; /* "forward:affine4:g64:bf16" */
    moe4_case_spec spec;            /* its operator, and the fields that it fixes */
    bool fixes_storage;             /* the variant, the formats, and what else its name has */
    bool fixes_router;
    bool mixes_formats;
    unsigned fixed_settings; /* the bit 1 << setting of each */
} moe4_combination_row;

int moe4_combination_count(void);

/* NULL past the last. */
const moe4_combination_row *moe4_combination_at(int index);

#endif
