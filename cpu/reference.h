/* What the float64 reference shares with the judge's model. */
#ifndef MOE4_CPU_REFERENCE_H
#define MOE4_CPU_REFERENCE_H

#include "common/core/layer.h"

/* OpenBLAS has buffers for only so many callers at once. */
enum { MOE4_MOST_BLAS_THREADS = 32 };

/* h, with libm's functions. */
double moe4_reference_activation(const moe4_layer *layer, double g, double u);

#endif
