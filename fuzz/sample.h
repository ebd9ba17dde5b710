/* A fixed list of small trials that launches every kernel, short enough for compute-sanitizer. */
#ifndef MOE4_FUZZ_SAMPLE_H
#define MOE4_FUZZ_SAMPLE_H

#include "fuzz/trial.h"

/* Each is called once: racecheck takes long over every launch. */
typedef struct moe4_sample_call {
    moe4_trial trial;
    bool taps;
} moe4_sample_call;

/* NULL past the last one. */
const moe4_sample_call *moe4_fuzz_sample(int index);

#endif
