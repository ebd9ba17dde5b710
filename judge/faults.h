/* The faults that kernels are known to have. */
#ifndef MOE4_JUDGE_FAULTS_H
#define MOE4_JUDGE_FAULTS_H

#include "judge/model.h"

enum { MOE4_MOST_FAULTS = 72 };

typedef struct moe4_fault {
    const char *name; /* "gate_up_swapped"; several faults may share one */
    char text[128];   /* "gate and up are swapped" */
    moe4_change change;
} moe4_fault;

/* Those that this layer can have, the likelier first. Returns how many. */
int moe4_list_faults(const moe4_subject *subject, moe4_fault faults[MOE4_MOST_FAULTS]);

/* The subject has a router. */
moe4_fault moe4_normalization_fault(const moe4_subject *subject);

moe4_fault moe4_make_fault(const char *name, moe4_change change, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#endif
