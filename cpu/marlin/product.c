#include "cpu/marlin/product.h"

#include "common/base/error.h"
#include "common/base/parallel.h"
#include "common/core/bank.h"
#include "common/numeric/e4m3.h"

#include <math.h>

static int64_t divide_up(int64_t count, int64_t size) {
    return (count + size - 1) / size;
}

static int64_t round_up(int64_t count, int64_t size) {
    return divide_up(count, size) * size;
}

/* ---- What vLLM makes of the weights ---- */

/* MXFP4 with that activation is gpt-oss's, which has a loader of its own. */
static void pad(const moe4_layer *layer, moe4_projection projection, moe4_marlin_product *product) {
    bool is_gpt_oss = layer->banks[projection].format == MOE4_FORMAT_MXFP4 &&
                      layer->activation == MOE4_ACTIVATION_CLAMPED_SWIGLU;
    int64_t hidden = round_up(layer->hidden, is_gpt_oss ? 256 : 64);
    int64_t intermediate = round_up(layer->intermediate, is_gpt_oss || hidden % 128 ? 128 : 64);
    bool is_pair = projection != MOE4_DOWN && layer->has_gate;
    bool is_interleaved = is_pair && is_gpt_oss;
    product->rows = projection == MOE4_DOWN ? hidden : is_pair ? 2 * intermediate : intermediate;
    product->columns = projection == MOE4_DOWN ? intermediate : hidden;
    product->up_row = is_interleaved ? 1 : is_pair ? intermediate : 0;
    product->row_spacing = is_interleaved ? 2 : 1;
}

/* Above this, a scale cannot be doubled. */
enum { HALF_OF_MAX = MOE4_E4M3_MAX - 8 };

/* Negative scales do not count. */
static int8_t largest_scale(const moe4_bank *bank, int8_t largest) {
    int64_t scales = moe4_bank_scale_row_bytes(bank);
    for (int32_t expert = 0; expert < bank->experts; expert++)
        for (int64_t row = 0; row < bank->rows && largest <= HALF_OF_MAX; row++) {
            const int8_t *bytes = (const int8_t *)moe4_bank_scale_row(bank, expert, row);
            for (int64_t i = 0; i < scales; i++)
                largest = (int8_t)(bytes[i] > largest ? bytes[i] : largest);
        }
    return largest;
}

/* NVFP4's codes and scales are moved into a bf16's bits without a change of bias, which leaves an
 * operand 2^119 too small. All of a product's scales are first doubled as often as E4M3 allows,
 * and one that is then subnormal is lost. E8M0's byte 0 becomes a bf16 zero. */
static moe4_repacking repacking_of(const moe4_layer *layer, moe4_projection projection) {
    if (layer->banks[projection].format != MOE4_FORMAT_NVFP4)
        return (moe4_repacking){0x1p-126f, 0};
    int8_t largest = largest_scale(&layer->banks[projection == MOE4_DOWN ? MOE4_DOWN : MOE4_UP], 0);
    if (projection != MOE4_DOWN)
        largest = largest_scale(&layer->banks[MOE4_GATE], largest);
    int doublings = largest ? ilogbf(448 / moe4_e4m3_to_f32((uint8_t)largest)) : 0;
    return (moe4_repacking){ldexpf(1, -6 - doublings), 119 - 7 - doublings};
}

float moe4_marlin_alpha(const moe4_marlin_product *product, float global_scale) {
    int drop = product->repacking.drop;
    return drop ? ldexpf(global_scale * 0x1p119f, drop + 7 - 119) : global_scale;
}

/* ---- The tile and the grid ---- */

enum { TILES = 3 };

/* In the order of preference, for row blocks of up to 16 routes and for larger ones. */
static const moe4_marlin_tile tiles[2][TILES] = {{{128, 128}, {64, 128}, {128, 64}},
                                                 {{64, 256}, {64, 128}, {128, 64}}};

/* As many as an SM has registers for, by the counts of the recorded launches. The first tile of
 * each list has twice the threads of the others. */
static int most_ctas(moe4_format format, int block_size, int tile) {
    int ctas = block_size > 16 ? 2 : block_size == 8 && format == MOE4_FORMAT_MXFP4 ? 4 : 3;
    return tile ? ctas : ctas / 2;
}

/* Marlin takes the first tile that lets the most CTAs share an SM. */
static void choose_tile(const moe4_bank *bank, const moe4_marlin_batch *batch,
                        const moe4_marlin_rules *rules, moe4_marlin_product *product) {
    int processors = rules->processors, block_size = batch->block_size;
    for (int i = 0; i < TILES; i++) {
        moe4_marlin_tile tile = tiles[block_size > 16][i];
        if (product->columns % tile.columns || product->rows % tile.rows)
            continue;
        int64_t busy = product->rows / tile.rows * batch->routes * 4 / processors;
        int grid =
            processors * (int)moe4_min(most_ctas(bank->format, block_size, i), busy ? busy : 1);
        if (grid > product->grid) {
            product->tile = tile;
            product->grid = grid;
        }
    }
}

/* Whole rounds of the grid take whole tiles. A last round of under a third takes another along. */
static void cut_stripes(const moe4_bank *bank, int32_t row_blocks, moe4_marlin_product *product) {
    int64_t all = row_blocks * (product->rows / product->tile.rows), cut = all;
    if (all > product->grid) {
        cut = all % product->grid;
        cut += 3 * cut <= product->grid ? product->grid : 0;
    }
    product->first_cut_tile = all - cut;
    product->stripe =
        round_up(divide_up(cut * product->columns, product->grid), product->tile.columns);
    if (bank->group_size) /* FP4's blocks divide every tile */
        product->stripe = round_up(product->stripe, bank->group_size);
}

static moe4_marlin_product plan_product(const moe4_layer *layer, moe4_projection projection,
                                        const moe4_marlin_batch *batch) {
    moe4_marlin_product product = {.repacking = repacking_of(layer, projection)};
    pad(layer, projection, &product);
    choose_tile(&layer->banks[projection], batch, &moe4_peer_rules_of(layer->variant)->marlin,
                &product);
    cut_stripes(&layer->banks[projection], batch->starts[layer->experts], &product);
    return product;
}

moe4_status moe4_marlin_plan_create(const moe4_layer *layer, const int32_t *ids, int64_t routes,
                                    moe4_marlin_plan *plan) {
    MOE4_TRY(moe4_marlin_batch_create(layer, ids, routes, &plan->batch));
    plan->products[0] = plan_product(layer, MOE4_UP, &plan->batch);
    plan->products[1] = plan_product(layer, MOE4_DOWN, &plan->batch);
    return MOE4_OK;
}

int64_t moe4_marlin_first_cut(const moe4_marlin_product *product, int32_t row_block, int64_t tile) {
    int64_t place =
        row_block * (product->rows / product->tile.rows) + tile - product->first_cut_tile;
    if (place < 0)
        return product->columns;
    return moe4_min(product->columns, product->stripe - place * product->columns % product->stripe);
}
