/* The sizes of a drawn case. */
#ifndef MOE4_FUZZ_SIZES_H
#define MOE4_FUZZ_SIZES_H

#include "fuzz/draw.h"
#include "golden/numbers.h"

/* Each octave from `low` to `high` is as likely as the next. */
int moe4_draw_log_uniform(moe4_stream *s, int low, int high);

/* For a spec that has its formats and settings. */
moe4_aim moe4_draw_sizes(moe4_stream *s, moe4_case_spec *spec);

#endif
