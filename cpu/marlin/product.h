/* One launch of Marlin: gate with up, or down. Its tiles of outputs are numbered row block by row
 * block. The last of them are laid end to end over K and cut into stripes, one for each CTA. */
#ifndef MOE4_CPU_MARLIN_PRODUCT_H
#define MOE4_CPU_MARLIN_PRODUCT_H

#include "cpu/marlin/batch.h"
#include "cpu/sums.h"

/* Of the weights: Marlin's thread_k and thread_n. */
typedef struct moe4_marlin_tile {
    int columns, rows;
} moe4_marlin_tile;

typedef struct moe4_marlin_product {
    moe4_repacking repacking;
    moe4_marlin_tile tile;
    int grid;
    int64_t rows, columns; /* of the padded matrix */
    int64_t up_row;        /* where up begins in it */
    int row_spacing;       /* 2 if gate and up are interleaved */
    int64_t first_cut_tile;
    int64_t stripe; /* in columns */
} moe4_marlin_product;

enum { MOE4_MARLIN_PRODUCTS = 2 };

/* Of one call. One that is zeroed, or that a failure left, may be freed. */
typedef struct moe4_marlin_plan {
    moe4_marlin_batch batch;
    moe4_marlin_product products[MOE4_MARLIN_PRODUCTS];
} moe4_marlin_plan;

moe4_status moe4_marlin_plan_create(const moe4_layer *layer, const int32_t *ids, int64_t routes,
                                    moe4_marlin_plan *plan);

static inline void moe4_marlin_plan_free(moe4_marlin_plan *plan) {
    moe4_marlin_batch_free(&plan->batch);
}

static inline const moe4_marlin_product *moe4_marlin_product_of(const moe4_marlin_plan *plan,
                                                                moe4_projection projection) {
    return &plan->products[projection == MOE4_DOWN];
}

/* Where the first segment of a tile's columns ends. Each of the others is a stripe long. */
int64_t moe4_marlin_first_cut(const moe4_marlin_product *product, int32_t row_block, int64_t tile);

/* The factor of an expert's sums. */
float moe4_marlin_alpha(const moe4_marlin_product *product, float global_scale);

/* What a task's sums take beside its weights and inputs. */
typedef struct moe4_marlin_task {
    const moe4_marlin_plan *plan;
    moe4_projection projection;
    const int32_t *routes; /* of the inputs, in the plan's batch */
} moe4_marlin_task;

/* An observer sees these lanes. */
enum { MOE4_MARLIN_TOTAL, MOE4_MARLIN_SEGMENT, MOE4_MARLIN_WARP };

void moe4_marlin_sums(moe4_sums_fn *chains, const moe4_step_row *step, const moe4_row_block *block,
                      const moe4_inputs *inputs, float (*sums)[MOE4_BLOCK_ROWS]);

#endif
