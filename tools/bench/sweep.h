/* Whether a batch is ever slower than a larger one. */
#ifndef MOE4_BENCH_SWEEP_H
#define MOE4_BENCH_SWEEP_H

#include "tools/cli/options.h"

/* From 1 to 8,192. Schedules change at powers of two of the routes, so it has each power of two,
 * the count after it, and the one halfway to the next. */
moe4_integer_list moe4_sweep_tokens(void);

typedef struct moe4_inversion {
    double ratio; /* of the smaller batch's time to the larger's; 0 if there is no pair */
    int64_t smaller, larger;
} moe4_inversion;

moe4_inversion moe4_worst_inversion(const moe4_integer_list *tokens, const double *times);

#endif
