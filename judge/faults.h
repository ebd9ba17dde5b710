/* The faults that kernels are known to have. */
#ifndef MOE4_JUDGE_FAULTS_H
#define MOE4_JUDGE_FAULTS_H

#include "judge/model.h"

enum { MOE4_MOST_FAULTS = 96 };

/* Some of the projections. */
typedef struct moe4_place {
    unsigned projections; /* a bit for each */
    const char *name;     /* "gate and up" */
} moe4_place;

/* Engines multiply by gate and up in one kernel, so most faults lie in one of the first three. */
enum { MOE4_KERNEL_PLACES = 3, MOE4_PLACE_COUNT = 5 };

/* Its name is NULL if the layer has no such place. */
moe4_place moe4_place_in(const moe4_layer *layer, int index);

typedef struct moe4_fault {
    const char *name; /* "gate_up_swapped"; several faults may share one */
    char text[160];   /* "gate and up are swapped" */
    moe4_change change;
} moe4_fault;

/* Those that this layer can have, the likelier first. Returns how many. */
int moe4_list_faults(const moe4_subject *subject, moe4_fault faults[MOE4_MOST_FAULTS]);

/* The subject has a router. */
moe4_fault moe4_normalization_fault(const moe4_subject *subject);

moe4_fault moe4_make_fault(const char *name, moe4_change change, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#endif
