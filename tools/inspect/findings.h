/* The findings of a health check, for people and for programs. */
#ifndef MOE4_INSPECT_FINDINGS_H
#define MOE4_INSPECT_FINDINGS_H

#include "common/health/health.h"

#include <stdio.h>

/* A paragraph for each kind, of a few lines however many findings it has. */
void moe4_print_findings(const moe4_findings *findings, FILE *stream);

/* Every one: [{"kind", "layer", "expert", "role", "tensor", "count", "message"}]. NULL if memory
 * runs out. */
json_t *moe4_findings_json(const moe4_findings *findings);

/* Layers and experts alike are numbered below this. */
enum { MOE4_MAX_NUMBERED = 4096 };

typedef struct moe4_number_set {
    bool has[MOE4_MAX_NUMBERED];
} moe4_number_set;

/* `lead`, then "layer 3" or "layers 0-2, 5", cut short if it is long. Nothing for an empty set. */
void moe4_print_numbers(FILE *stream, const char *lead, const char *noun,
                        const moe4_number_set *set);

#endif
