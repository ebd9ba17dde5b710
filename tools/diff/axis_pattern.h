/* The simplest description of the places along one axis at which two tensors differ. */
#ifndef MOE4_DIFF_AXIS_PATTERN_H
#define MOE4_DIFF_AXIS_PATTERN_H

#include <stdbool.h>
#include <stdint.h>

typedef enum moe4_axis_kind {
    MOE4_AXIS_NONE,
    MOE4_AXIS_ONE,       /* `first` */
    MOE4_AXIS_LAST_TILE, /* `first` to `last`, in tiles of `size` */
    MOE4_AXIS_RANGE,     /* `first` to `last` */
    MOE4_AXIS_STRIDE     /* `first` to `last` of every `size` */
} moe4_axis_kind;

typedef struct moe4_axis_pattern {
    moe4_axis_kind kind;
    int64_t first, last, size;
    int64_t marked; /* the places that differ, whatever the kind */
} moe4_axis_pattern;

enum { MOE4_SMALLEST_TILE = 8, MOE4_LARGEST_TILE = 256 };

/* At least one of the `count` places is marked. */
moe4_axis_pattern moe4_axis_pattern_of(const bool *marks, int64_t count);

/* The logarithm of the chance that `marked` random places of `count` all lie in one of
 * `candidates` sets of `covered` places. */
double moe4_log_chance(int64_t marked, int64_t covered, int64_t count, double candidates);

/* Of 1 in 1,000. A pattern that is likelier than this may be an accident. */
#define MOE4_LOG_UNLIKELY (-6.9)

#endif
