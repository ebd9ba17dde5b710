/* The kernels as the host sees them. Each takes one struct. Hopper's use programmatic dependent
 * launch (PDL): they may start before the previous kernel ends, and wait for it where they have to.
 * The portable ones have no such wait, and so are launched without PDL. */
#ifndef MOE4_KERNELS_KERNELS_H
#define MOE4_KERNELS_KERNELS_H

#include "common/moe4.h"
#include "common/numeric/activation.h"
#include "common/tables/variants.h"
#include "kernels/formats/codecs.h"

#include <stdbool.h>

#ifdef __cplusplus
#define MOE4_EXTERN extern "C"
#else
#define MOE4_EXTERN extern
#endif

typedef struct moe4_kernel {
    const char *name;
    const void *function;
    int32_t threads;
    int32_t smem_bytes;
    int32_t chunk_routes; /* a GEMM's largest chunk */
    int32_t cta_rows;     /* the packed rows that a GEMM takes at a time */
} moe4_kernel;

/* ---- Routes ---- */

/* Routes of one expert that go through the tensor cores together: order[first] and on. */
typedef struct moe4_chunk {
    int32_t expert; /* counted from the layer's first */
    int32_t first;
    int32_t count;
    int32_t finished; /* how many epilogue warps of prefill have stored their h */
} moe4_chunk;

typedef struct moe4_counters {
    int32_t chunks;
    int32_t largest_chunk; /* its routes, rounded up to the granule */
    uint32_t tickets[3];   /* jobs handed out, for each launch of the prefill kernel */
} moe4_counters;

typedef struct moe4_routes {
    const int32_t *ids; /* NULL: every route goes to the first expert */
    int32_t count;
    int32_t first_expert;
    int32_t experts;
    /* If not 0, a token has this many routes, of which the last has no id and goes to a shared
     * expert. That counts as expert 0, before the layer's own. */
    int32_t slots_with_shared;
    /* Bucketing writes the fields below. All are NULL where decode does without it: for up to
     * MOE4_UNBUCKETED_ROUTES, or with no ids. */
    int32_t *order;     /* the routes that are not skipped, by expert */
    moe4_chunk *chunks; /* those after the last have a count of 0 */
    moe4_counters *counters;
    int32_t max_chunks;
} moe4_routes;

enum {
    MOE4_UNBUCKETED_ROUTES = 160,
    MOE4_BUCKET_THREADS = 1024,
    MOE4_BUCKET_BATCH_ROUTES = 4096 /* the most that need no histogram kernel */
};

typedef struct moe4_bucket_params {
    moe4_routes routes;
    int32_t chunk_routes;  /* the most in a chunk */
    int32_t chunk_granule; /* an expert's routes are split at multiples of this */
    int32_t cta_routes;    /* each CTA takes this many, in order */
    int32_t *histograms;   /* [CTAs][experts]; with one CTA, NULL and no histogram kernel */
} moe4_bucket_params;

MOE4_EXTERN const moe4_kernel moe4_histogram_kernel;
MOE4_EXTERN const moe4_kernel moe4_bucket_kernel;

/* ---- The experts' GEMMs ---- */

typedef struct moe4_packed {
    uint8_t *weights;
    float *alphas; /* [experts][2], for a tile's first and last 8 rows */
    float *biases; /* [experts][panels * MOE4_PANEL_ROWS], or NULL */
    /* The same three of a shared expert that comes before these, or NULL. */
    const uint8_t *shared_weights;
    const float *shared_alphas, *shared_biases;
    moe4_codec codec;
    int32_t unit_bytes;
    int32_t rows; /* of gate and up together, if they are packed so */
    int32_t columns;
    int32_t panels;
    int32_t units;
} moe4_packed;

typedef enum moe4_epilogue {
    MOE4_EPILOGUE_PLAIN,
    MOE4_EPILOGUE_GATED,     /* h, from gate and up packed together */
    MOE4_EPILOGUE_ACTIVATED, /* h, from up alone */
    MOE4_EPILOGUE_F32        /* unrounded, for any number of rows; not in the prefill kernel */
} moe4_epilogue;

/* Rows in E4M3, which are whole segments, and how they are scaled. */
typedef struct moe4_e4m3_rows {
    uint8_t *codes;
    float *scales;              /* [rows][segments] */
    const float *static_scales; /* [experts], or NULL */
    moe4_input_scaling scaling;
} moe4_e4m3_rows;

/* One projection of all the routes. Inputs and outputs are in route order, but for prefill's tiles
 * of h. A skipped route's row is neither read nor written. */
typedef struct moe4_gemm {
    moe4_packed packed;
    const uint16_t *in;
    int32_t routes_per_input; /* k for x, 1 for h */
    bool rounds_acc;          /* the accumulator is rounded to bf16 before alpha */
    moe4_epilogue epilogue;
    moe4_gating gating;
    uint16_t *out; /* with the f32 epilogue, a tap or NULL */
    float *out_f32;
    uint16_t *g, *u; /* taps, or NULL */
    /* Of a promoted sum. Prefill reads these rows in place of `in`; a stream kernel makes its own.
     */
    moe4_e4m3_rows quantized_in;
} moe4_gemm;

/* The grid has a CTA for each `cta_rows` of each chunk, or of each route if ids are not
 * bucketed. */
typedef struct moe4_decode_params {
    moe4_routes routes;
    moe4_gemm gemm;
    bool routes_are_final; /* there are no ids, or the previous kernel has waited for `routes` */
} moe4_decode_params;

/* The grid is persistent, with a CTA for each SM. It takes up to MOE4_UNBUCKETED_ROUTES. */
typedef struct moe4_stream_params {
    moe4_routes routes;
    moe4_gemm gemm;
    /* As in moe4_decode_params. Without it, the kernel must wait before it launches its dependents:
     * they, and the combine, read the ids without a PDL wait. */
    bool routes_are_final;
    bool one_token; /* its routes seldom repeat an expert, so none is looked for */
    /* Dependents launch this many stages before the end, so that their first loads follow this
     * kernel's last. Any earlier they would hold it up, and they cannot multiply before it ends. */
    int32_t lead_stages;
} moe4_stream_params;

enum {
    MOE4_DECODE_GRANULE = 8,
    MOE4_PREFILL_GRANULE = 16,
    MOE4_PREFILL_MAX_ROUTES = 176,
    MOE4_SECTOR_COLUMNS = 16 /* prefill finds a row by a 32-bit count of these */
};

/* The grid is persistent, with a CTA for each SM. A second GEMM reads the first one's output, and
 * has the same codec and unit. In promoted sums the first then writes the second's `quantized_in`,
 * which needs a gate, and scales that depend on one segment. */
typedef struct moe4_prefill_params {
    moe4_routes routes;
    moe4_gemm gemms[2];
    int32_t gemm_count;
    /* For each GEMM: how many panels a job has, and how many jobs a chunk. */
    uint32_t job_panels[2], chunk_jobs[2];
    uint32_t *tickets;      /* the tile scheduler's counter, one of moe4_counters' */
    bool weights_read_once; /* most experts have one chunk, so L2 need not keep their weights */
    bool most_experts_used; /* so the first experts' weights are worth a prefetch into L2 */
    bool tiles_h; /* gated h is stored in whole units, as down's pipeline stages hold it */
} moe4_prefill_params;

typedef enum moe4_gemm_kind {
    MOE4_STREAM_FIRST, /* for gate and up */
    MOE4_STREAM_SECOND,
    MOE4_PREFILL,
    MOE4_DECODE_8, /* these three run on mma.sync, so only on bf16 operands */
    MOE4_DECODE_32,
    MOE4_TOKEN_DOWN,
    MOE4_GEMM_KINDS
} moe4_gemm_kind;

#define MOE4_DECLARE_CODEC_KERNELS(codec, name, decoder, packer)                                   \
    MOE4_EXTERN const moe4_kernel moe4_##name##_kernels[MOE4_GEMM_KINDS];
MOE4_CODECS(MOE4_DECLARE_CODEC_KERNELS)

/* The portable GEMMs take moe4_decode_params, and chunks of up to 8 routes or of up to 32. */
enum { MOE4_PORTABLE_8, MOE4_PORTABLE_32, MOE4_PORTABLE_KINDS };

MOE4_EXTERN const moe4_kernel moe4_portable_gemms[MOE4_BF16_CODEC_COUNT][MOE4_PORTABLE_KINDS];

/* NVFP4 GEMMs on CUDA cores. They take moe4_decode_params, and any number of CTAs. */
MOE4_EXTERN const moe4_kernel moe4_lanes2_kernel, moe4_lanes16_kernel;

/* ---- The elementwise work between GEMMs, for the routes that are not skipped. A thread takes
 * MOE4_PREPARED_COLUMNS, and leaves out each step whose pointer is NULL. ---- */

enum { MOE4_PREPARED_COLUMNS = 16 };

typedef struct moe4_prepare_params {
    moe4_routes routes;
    bool routes_are_final; /* as in moe4_decode_params */
    int32_t columns;
    const uint16_t *in;
    int32_t routes_per_input;
    const float *weights; /* multiply the input, which is then rounded */
    const uint16_t *gate; /* the input is u, and becomes h */
    moe4_gating gating;
    uint16_t *out;             /* may be the input, as may `quantized`, which is written last */
    const float *input_scales; /* [experts] */
    uint16_t *quantized;       /* to NVFP4 and back: code * block scale */
} moe4_prepare_params;

MOE4_EXTERN const moe4_kernel moe4_prepare_kernel;

/* ---- Quantizing to E4M3. A row has `row_warps` warps, which take this many segments at a time.
 * ---- */

enum { MOE4_QUANTIZE_WARP_SEGMENTS = 4 };

typedef struct moe4_quantize_e4m3_params {
    moe4_routes routes;
    bool by_route;       /* a row is a route, which may be skipped; or else a token */
    bool input_is_final; /* the previous kernel has waited for it, and does not write it */
    int32_t rows, columns, row_warps;
    const uint16_t *in;
    int32_t rows_per_input;
    moe4_e4m3_rows to; /* its codes and scales may be NULL */
    uint16_t *tap;     /* or NULL */
} moe4_quantize_e4m3_params;

MOE4_EXTERN const moe4_kernel moe4_quantize_e4m3_kernel;

/* ---- Packing: a CTA for each panel of one expert and each MOE4_PACK_CTA_UNITS ---- */

enum { MOE4_PACK_CTA_UNITS = 4 };

/* One expert of a bank. */
typedef struct moe4_stored_matrix {
    const uint8_t *weights, *scales, *offsets;
    int64_t weight_stride, scale_stride;
    int32_t bits, log2_scale_rows, log2_scale_columns;
    moe4_dtype scale_dtype;
    bool is_e4m3;
} moe4_stored_matrix;

/* A stored value that is not finite. The least, as a 64-bit integer, is the one reported. */
typedef struct moe4_bad_value {
    uint16_t column, row, expert;
    uint8_t part, half; /* the first is a moe4_stored_part */
} moe4_bad_value;

typedef struct moe4_pack_params {
    moe4_stored_matrix halves[2]; /* of a tile's rows: gate and up, or one matrix twice */
    moe4_packed packed;
    int32_t expert;
    bool gated;
    moe4_bad_value *first_bad;
} moe4_pack_params;

MOE4_EXTERN const moe4_kernel moe4_pack_kernel;

/* ---- One tensor-core instruction: a CTA for each tile ---- */

typedef struct moe4_step_params {
    const void *a, *b;
    const float *c;
    float *d;
    bool f16;
} moe4_step_params;

MOE4_EXTERN const moe4_kernel moe4_step_mma_kernel;
MOE4_EXTERN const moe4_kernel moe4_step_wgmma_kernel;
MOE4_EXTERN const moe4_kernel moe4_step_e4m3_kernel;

/* ---- A kernel that only reads, for the benchmark's floor: any number of CTAs ---- */

typedef struct moe4_read_params {
    const void *memory;
    size_t pieces;  /* of 16 bytes */
    uint32_t *sink; /* almost never written; it keeps the loads alive */
} moe4_read_params;

MOE4_EXTERN const moe4_kernel moe4_read_kernel;

#endif
