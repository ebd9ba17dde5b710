/* A fixed list of small trials that launches every kernel, short enough for compute-sanitizer. */
#ifndef MOE4_FUZZ_SAMPLE_H
#define MOE4_FUZZ_SAMPLE_H

#include "fuzz/trial.h"

/* False past the last one. */
bool moe4_fuzz_sample(int index, moe4_trial *trial);

#endif
