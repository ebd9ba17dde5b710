/* moe4 bench on whole layers: one beside its floor, or several beside each other. */
#ifndef MOE4_CLI_BENCH_LAYERS_H
#define MOE4_CLI_BENCH_LAYERS_H

#include "cli/bench/workload.h"
#include "cli/support/options.h"

enum { MOE4_MAX_CONTENDERS = 64 };

typedef struct moe4_contender {
    moe4_format format;
    int32_t group_size; /* 0 unless the format is affine */
    const moe4_variant *variant;
    bool has_activation; /* or else it has the shape's */
    moe4_activation activation;
} moe4_contender;

typedef struct moe4_layer_bench {
    moe4_device *device;
    moe4_contender contenders[MOE4_MAX_CONTENDERS];
    int contender_count;
    moe4_integer_list tokens;
    uint64_t routes;              /* a bit for each moe4_bench_routes */
    bool burst;                   /* as in moe4_graph_time */
    const moe4_layer_desc *model; /* a checkpoint's layer, of the shape's sizes; NULL: generated */
    bool whole_block;             /* it is timed too, and its router chooses the routes */
    moe4_bench_block block;       /* of a generated layer */
    moe4_schedule schedule;
    moe4_format shape_format;
    moe4_fp8_scale_kind fp8_scales;   /* of the contenders in fp8 */
    moe4_input_scaling input_scaling; /* of those with E4M3 inputs */
    double dense_teraflops;           /* in bf16; 0: not measured, so the floor is the read alone */
    FILE *table;                      /* NULL: none is printed */
    moe4_report *report;
} moe4_layer_bench;

/* Every combination that moe4 computes. The names are lists with commas, or "all". Without
 * `formats`, a recipe with E4M3 inputs has its own, and the others have `shape_format`. */
moe4_status moe4_choose_contenders(moe4_layer_bench *bench, const char *formats,
                                   const moe4_integer_list *group_sizes, const char *variants);

/* Gives each contender every activation of a list with commas, or of "all", one after another. */
moe4_status moe4_choose_activations(moe4_layer_bench *bench, const char *names);

/* The benchmark knows the shapes that have goldens, and larger ones that have none. */
enum { MOE4_MAX_BENCH_SHAPES = 8 };

typedef struct moe4_shape_list {
    int count;
    moe4_shape shapes[MOE4_MAX_BENCH_SHAPES];
} moe4_shape_list;

/* `names` is a list with commas, or "all", which is every model's. */
moe4_status moe4_choose_shapes(const char *names, moe4_shape_list *chosen);

/* The options that describe a generated block. NULL and 0 are the defaults. */
typedef struct moe4_block_options {
    const char *router_kind, *router_format, *shared;
    int64_t shared_intermediate;
    bool shared_gate;
} moe4_block_options;

moe4_status moe4_choose_block(const moe4_block_options *options, moe4_bench_block *block);

/* Sets the bit of each kind in a list with commas. */
moe4_status moe4_choose_routes(const char *names, uint64_t *kinds);

/* Token counts from 1 to 8,192. Schedules change at powers of two of the routes, so it has each
 * power of two, the count after it, and the one halfway to the next. */
moe4_integer_list moe4_sweep_tokens(void);

/* The routed experts that are generated for a contender. */
moe4_case_spec moe4_contender_spec(const moe4_layer_bench *bench, const moe4_shape *shape,
                                   const moe4_contender *contender);

/* A floor is measured only for a lone contender, and only on a GPU. */
moe4_status moe4_bench_shape(const moe4_layer_bench *bench, const moe4_shape *shape);

#endif
