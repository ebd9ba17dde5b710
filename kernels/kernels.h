/* The kernels as the host sees them. Each takes one struct, and each must be launched so that it
 * may start before the kernel ahead of it ends: it waits by itself where it has to. */
#ifndef MOE4_KERNELS_KERNELS_H
#define MOE4_KERNELS_KERNELS_H

#ifdef __cplusplus
extern "C" {
#endif

#include "common/moe4.h"
#include "common/tables/variants.h"

#include <stdbool.h>

typedef struct moe4_kernel {
    const char *name;
    const void *function;
    int32_t threads;
    int32_t shared_bytes;
    int32_t chunk_routes; /* a product's largest chunk */

    int32_t block_rows; /* the packed rows that a product takes at a time */
} moe4_kernel;

/* ---- Routes ---- */

/* Routes of one expert that go through the tensor cores together: order[first] and on. */
typedef struct moe4_chunk {
    int32_t expert; /* counted from the layer's first */
    int32_t first;
    int32_t count;
    int32_t finished; /* the prefill kernel's count of the stores of h that are complete */
} moe4_chunk;

typedef struct moe4_counters {
    int32_t chunks;
    uint32_t tickets[3]; /* jobs handed out, for each launch of the prefill kernel */
} moe4_counters;

typedef struct moe4_routes {
    const int32_t *ids;
    int32_t count;
    int32_t first_expert;
    int32_t experts;
    /* What bucketing writes. Decode does without for up to MOE4_UNBUCKETED_ROUTES: all are NULL. */
    int32_t *order;     /* the routes that are not skipped, by expert, then ascending */
    moe4_chunk *chunks; /* those after the last have a count of 0 */
    moe4_counters *counters;
    int32_t max_chunks;
} moe4_routes;

enum {
    MOE4_UNBUCKETED_ROUTES = 128,
    MOE4_BUCKET_THREADS = 1024,
    MOE4_BUCKET_SHARED_COUNTS = 5 * MOE4_MAX_EXPERTS
};

typedef struct moe4_bucket_params {
    moe4_routes routes;
    int32_t chunk_routes;  /* the most in a chunk */
    int32_t chunk_granule; /* a chunk costs as much as the next multiple of this */
    int32_t block_routes;  /* each block takes this many, in order */
    int32_t *histograms;   /* [blocks][experts]; with one block, NULL and no histogram kernel */
} moe4_bucket_params;

extern const moe4_kernel moe4_histogram_kernel;
extern const moe4_kernel moe4_bucket_kernel;

/* ---- Products ---- */

typedef enum moe4_product_index {
    MOE4_PRODUCT_GATE_UP,
    MOE4_PRODUCT_DOWN,
    MOE4_PRODUCT_COUNT
} moe4_product_index;

typedef struct moe4_packed {
    uint8_t *weights;
    float *alphas; /* [experts][2], for a tile's first and last 8 rows */
    float *biases; /* [experts][panels * MOE4_PANEL_ROWS], or NULL */
    int32_t rows;  /* 2 I or H */
    int32_t columns;
    int32_t panels;
    int32_t units;
} moe4_packed;

/* Inputs and outputs are bf16 in route order. A skipped route's row is neither read nor written. */
typedef struct moe4_product {
    moe4_packed packed;
    const uint16_t *in;
    int32_t routes_per_input; /* k for x, 1 for h */
    uint16_t *out;            /* h or d */
    bool gated;
    moe4_activation activation;
    uint16_t *g, *u; /* taps, or NULL */
} moe4_product;

/* A block for each chunk (each route, if they are not bucketed) and each `block_rows`. */
typedef struct moe4_decode_params {
    moe4_routes routes;
    moe4_product product;
    bool routes_are_final; /* the kernel ahead writes none of `routes`, and has waited for them */
} moe4_decode_params;

enum { MOE4_DECODE_GRANULE = 8, MOE4_PREFILL_GRANULE = 16, MOE4_PREFILL_MAX_ROUTES = 144 };

/* A block for each multiprocessor. One launch does the products from `begin` to before `end`. */
typedef struct moe4_prefill_params {
    moe4_routes routes;
    moe4_product products[MOE4_PRODUCT_COUNT];
    int32_t begin, end;
    uint32_t *tickets;      /* one of the counters' */
    int32_t chunk_routes;   /* bucketing's: a multiple of the granule */
    bool weights_read_once; /* most experts have one chunk, so L2 need not keep their weights */
} moe4_prefill_params;

typedef enum moe4_product_kernel {
    MOE4_DECODE_NARROW, /* 8 routes by half a panel, to spread one token over the whole GPU */
    MOE4_DECODE_8,
    MOE4_DECODE_32,
    MOE4_PREFILL,
    MOE4_PRODUCT_KERNELS
} moe4_product_kernel;

typedef struct moe4_format_kernels {
    moe4_kernel products[MOE4_PRODUCT_KERNELS];
} moe4_format_kernels;

extern const moe4_format_kernels moe4_nvfp4_kernels, moe4_bf16_kernels;

/* ---- One tensor-core instruction: a block for each tile ---- */

typedef struct moe4_step_params {
    const uint16_t *a, *b;
    const float *c;
    float *d;
    bool f16;
} moe4_step_params;

extern const moe4_kernel moe4_step_mma_kernel;
extern const moe4_kernel moe4_step_wgmma_kernel;

/* ---- A kernel that only reads, for the benchmark's floor: any number of blocks ---- */

typedef struct moe4_read_params {
    const void *memory;
    size_t pieces;  /* of 16 bytes */
    uint32_t *sink; /* almost never written; it keeps the loads alive */
} moe4_read_params;

extern const moe4_kernel moe4_read_kernel;

#ifdef __cplusplus
}
#endif

#endif
