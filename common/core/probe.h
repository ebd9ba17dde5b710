/* Which profile a device's tensor core follows, found by running single instructions on it. */
#ifndef MOE4_CORE_PROBE_H
#define MOE4_CORE_PROBE_H

#include "common/core/device.h"
#include "common/tables/variants.h"

typedef struct moe4_probe {
    size_t compared;                      /* sums, against the oracle of each profile */
    size_t differing[MOE4_PROFILE_COUNT]; /* the device follows a profile that has none */
    moe4_profile nearest;                 /* of those with the fewest, the device's own first */
} moe4_probe;

/* It allocates and waits, so not during a graph's capture. */
moe4_status moe4_probe_profile(moe4_device *device, moe4_probe *probe);

/* Profiles with the same arithmetic give the same bits, and no probe tells them apart. */
bool moe4_profiles_agree(moe4_profile a, moe4_profile b);

#endif
