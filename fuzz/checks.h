/* What the fuzzer asks of a device on one trial. */
#ifndef MOE4_FUZZ_CHECKS_H
#define MOE4_FUZZ_CHECKS_H

#include "fuzz/trial.h"
#include "golden/compare.h"
#include "golden/fp8_support.h"

/* The subject is under test. Threads share the devices. */
typedef struct moe4_fuzz_devices {
    moe4_device *gpu; /* borrowed; NULL: the subjects are the CPU's widest path */
    moe4_device *subjects[MOE4_PROFILE_COUNT];
    moe4_device *oracles[MOE4_PROFILE_COUNT];
    /* The AVX2 path, which is checked too where the subject is AVX-512; else NULL. */
    moe4_device *narrower[MOE4_PROFILE_COUNT];
    bool lacks_fp8;
} moe4_fuzz_devices;

/* `gpu` against the oracle of its profile, or with NULL each vector path against the plain one in
 * every profile. Close them after a failure too. */
moe4_status moe4_fuzz_devices_open(moe4_device *gpu, moe4_fuzz_devices *devices);
void moe4_fuzz_devices_close(moe4_fuzz_devices *devices);

moe4_profile moe4_fuzz_profile(const moe4_fuzz_devices *devices, const moe4_trial *trial);

static inline bool moe4_fuzz_skips(const moe4_fuzz_devices *devices, const moe4_case_spec *spec) {
    return devices->lacks_fp8 && moe4_spec_needs_fp8(spec);
}

/* Each compares the subject's first run, which has taps, with another. */
typedef enum moe4_fuzz_check {
    MOE4_FUZZ_ORACLE,    /* the oracle's */
    MOE4_FUZZ_REPEAT,    /* a second one, on other poison */
    MOE4_FUZZ_NO_TAPS,   /* one without taps */
    MOE4_FUZZ_SCHEDULES, /* one in each other schedule but auto */
    MOE4_FUZZ_BATCH,     /* one of some of the tokens, in another order */
    MOE4_FUZZ_CHECK_COUNT
} moe4_fuzz_check;

const char *moe4_fuzz_check_name(moe4_fuzz_check check);

/* False where a check could not fail, such as that of schedules on the CPU. It is then not run. */
bool moe4_fuzz_check_applies(const moe4_fuzz_devices *devices, const moe4_trial *trial,
                             moe4_fuzz_check check);

typedef enum moe4_fuzz_finding_kind {
    MOE4_FOUND_NOTHING,
    MOE4_FOUND_DIFFERENCE, /* other bits, or damage to a guard or an input */
    MOE4_FOUND_ERROR       /* the subject failed a call */
} moe4_fuzz_finding_kind;

typedef struct moe4_fuzz_finding {
    moe4_fuzz_finding_kind kind;
    moe4_fuzz_check check;
    bool is_lasting; /* an error after which the device fails every call */
    char text[MOE4_DIFFERENCE_SIZE + 128];
} moe4_fuzz_finding;

/* One thread's memory on the devices. Set `devices` and `memory`, and zero the rest. */
typedef struct moe4_fuzz_worker {
    const moe4_fuzz_devices *devices;
    moe4_memory_mode memory;
    moe4_runner subjects[MOE4_PROFILE_COUNT];
    moe4_runner oracles[MOE4_PROFILE_COUNT];
} moe4_fuzz_worker;

/* Runs the checks up to the first finding. A failure means that the trial could not be judged: it
 * is not a valid one, or memory ran out. */
moe4_status moe4_fuzz_check_trial(moe4_fuzz_worker *worker, const moe4_trial *trial,
                                  moe4_fuzz_finding *finding);

/* Compares a single call of the subject with the oracle. */
moe4_status moe4_fuzz_check_once(moe4_fuzz_worker *worker, const moe4_trial *trial, bool taps,
                                 moe4_fuzz_finding *finding);

void moe4_fuzz_worker_release(moe4_fuzz_worker *worker);

#endif
