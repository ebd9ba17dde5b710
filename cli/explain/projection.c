/* One output of one matrix, from its codes to its scaled sum. */
#include "cli/explain/replay.h"
#include "common/core/bank.h"
#include "common/numeric/affine.h"
#include "common/numeric/lanes.h"
#include "common/numeric/split.h"
#include "cpu/device.h"

#include <stdlib.h>

enum { RUN = MOE4_STEP_DEPTH };

static const moe4_bank *bank_of(const moe4_projected_row *row) {
    return &row->layer->banks[row->projection];
}

static const moe4_projection_recipe *recipe_of(const moe4_projected_row *row) {
    return moe4_layer_recipe(row->layer, row->projection);
}

static moe4_rule_traits traits_of(const moe4_projected_row *row) {
    return moe4_traits_of(recipe_of(row));
}

/* ---- Weights ---- */

/* NULL, unless the kernel is Marlin. */
static const moe4_repacking *repacking_of(const moe4_projected_row *row) {
    if (recipe_of(row)->sum != MOE4_SUM_WARPS)
        return NULL;
    return &moe4_marlin_product_of(&row->peer.call->marlin, row->projection)->repacking;
}

static void read_weights(const moe4_projected_row *row, int64_t column, moe4_product *products) {
    moe4_stored_run run = moe4_bank_run(bank_of(row), row->expert, row->row, column);
    const moe4_format_row *format = run.format;
    if (recipe_of(row)->sum == MOE4_SUM_FP4_UNIT)
        run.scale = fabsf(run.scale);
    if (repacking_of(row))
        moe4_repack_run(repacking_of(row), &run);
    double dropped = repacking_of(row) ? ldexp(1, -repacking_of(row)->drop) : 1;
    float global_scale = bank_of(row)->global_scales[row->expert];
    uint16_t operands[RUN] = {0};
    double exact[RUN], codes[RUN];
    format->dequantize(&run, exact);
    format->dequantize(&(moe4_stored_run){format, run.codes, run.scale_dtype, 1, 0}, codes);
    if (format->to_operands)
        format->to_operands(&run, operands);
    for (int i = 0; i < RUN; i++) {
        moe4_product *product = &products[i];
        product->factor = 1;
        product->weight_code = MOE4_NO_INDEX;
        if (format->weight_bits <= 8) {
            product->weight_code = (int)moe4_affine_code(run.codes, format->weight_bits, i);
            product->weight_scale = run.scale;
            product->weight_offset = run.offset;
        }
        if (traits_of(row).alpha_in_weights) {
            product->weight = (float)codes[i] * (run.scale * global_scale);
            product->exact_weight = exact[i] * global_scale;
        } else {
            product->weight = format->to_operands ? moe4_bf16_to_f32(operands[i]) : (float)exact[i];
            product->exact_weight = exact[i] / format->alpha_factor;
        }
        product->weight *= (float)dropped;
        product->exact_weight *= dropped;
    }
}

/* Gives the products the E4M3 operands of a promoted sum, and the sum its row's scale. */
static void read_segments(const moe4_projected_row *row, moe4_sum *sum) {
    moe4_weight_row weights = moe4_open_weight_row(bank_of(row), row->expert, row->row);
    sum->row_scale = weights.is_folded ? weights.scale : 0;
    for (int64_t first = 0; first < sum->columns; first += MOE4_SEGMENT_COLUMNS) {
        moe4_segment segment;
        moe4_weight_segment(&weights, first, &segment);
        for (int k = 0; k < moe4_segment_width(sum->columns, first); k++) {
            moe4_product *product = &sum->products[first + k];
            product->exact_weight = product->weight = moe4_e4m3_to_f32(segment.codes[k]);
            if (sum->promotion.order != MOE4_PROMOTE_NEVER)
                product->factor = (double)product->input_scale * segment.scale;
        }
    }
}

/* The products' inputs, as the FP4 unit takes them. */
static void read_blocks(const moe4_sum *sum, moe4_fp4_block *blocks) {
    for (int64_t k = 0; k < sum->columns; k += 2) {
        const moe4_product *pair = &sum->products[k];
        moe4_fp4_block *block = &blocks[k / MOE4_NVFP4_BLOCK];
        block->codes[k % MOE4_NVFP4_BLOCK / 2] =
            (uint8_t)(pair[0].input_code | pair[1].input_code << 4);
        block->scale = moe4_f32_to_e4m3(pair->input_scale);
    }
}

/* ---- The sum and its scale ---- */

typedef struct accumulator {
    float value;
    long double exact;
} accumulator;

typedef struct follower {
    moe4_sum *sum;
    accumulator lanes[MOE4_LANES];
} follower;

/* Follows the plain oracle through a sum, and keeps the exact value beside each rounding. */
static void record(void *context, moe4_rounding step) {
    follower *f = context;
    accumulator *to = &f->lanes[step.lane == MOE4_NO_LANE ? 0 : step.lane];
    long double unrounded = to->value;
    for (int64_t k = step.first_column; k < step.first_column + step.columns; k++) {
        const moe4_product *product = &f->sum->products[k];
        bool is_split = f->sum->rule == MOE4_SUM_SPLIT_CHAINS;
        float weight = is_split ? moe4_bf16_to_f32(moe4_split_term(product->weight, step.term))
                                : product->weight;
        unrounded += (long double)weight * product->input;
        to->exact += (long double)(is_split ? weight : product->exact_weight) * product->input;
    }
    if (step.added_lane != MOE4_NO_LANE) {
        long double factor = f->sum->products[step.first_column].factor;
        unrounded += f->lanes[step.added_lane].value * factor;
        to->exact += f->lanes[step.added_lane].exact * factor;
        f->lanes[step.added_lane] = (accumulator){0};
    }
    to->value = step.value;
    f->sum->steps[f->sum->step_count++] =
        (moe4_sum_step){step, (double)to->exact, (double)(step.value - unrounded)};
}

static moe4_status take_sums(const moe4_projected_row *row, const moe4_cpu_path_row *path,
                             const moe4_row_block *block, const moe4_inputs *inputs,
                             float (*sums)[MOE4_BLOCK_ROWS]) {
    const moe4_profile_row *profile = &moe4_profiles[row->layer->device->profile];
    if (!row->peer.call)
        moe4_cpu_sum(path, recipe_of(row)->sum, profile, block, inputs, sums);
    else if (!moe4_peer_sum(row->peer.call, path, row->projection, block, inputs, &row->peer.route,
                            sums))
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for a sum");
    return MOE4_OK;
}

/* The rows round this one that a vector path takes together. */
static moe4_row_block block_round(const moe4_projected_row *row) {
    int64_t first = row->row / RUN * RUN, rest = bank_of(row)->rows - first;
    return (moe4_row_block){bank_of(row), row->expert, first, rest < RUN ? (int)rest : RUN, NULL};
}

/* Records the steps on the plain path, and gives the sum of the device's own path to check them
 * by. No stage holds the f32 sum, and bf16 would hide a wrong last bit. */
static moe4_status follow_sum(const moe4_projected_row *row, moe4_inputs inputs, moe4_sum *sum,
                              float *expected) {
    moe4_row_block alone = {bank_of(row), row->expert, row->row, 1, NULL}, block = block_round(row);
    moe4_observer observer = {record, &(follower){.sum = sum}};
    float sums[MOE4_BLOCK_INPUTS][MOE4_BLOCK_ROWS];
    moe4_inputs observed = inputs;
    observed.observer = &observer;
    MOE4_TRY(take_sums(row, &moe4_cpu_paths[MOE4_CPU_PLAIN], &alone, &observed, sums));
    MOE4_TRY(take_sums(row, moe4_as_cpu(row->layer->device)->path, &block, &inputs, sums));
    *expected = sums[0][row->row - block.first_row];
    return MOE4_OK;
}

/* A NaN is the largest, so that following it leads to its cause. */
static int64_t largest_product(const moe4_sum *sum) {
    int64_t largest = 0;
    double most = 0;
    for (int64_t k = 0; k < sum->columns && sum->traits.has_segments; k++)
        if (!isfinite(sum->products[k].source)) /* it made NaN of all that share its scale */
            return k;
    for (int64_t k = 0; k < sum->columns && !isnan(most); k++) {
        const moe4_product *product = &sum->products[k];
        double size = fabs(product->factor * product->weight * product->input);
        if (isnan(size) || size > most) {
            most = size;
            largest = k;
        }
    }
    return largest;
}

static float add_alpha(const moe4_projected_row *row, moe4_part *part, double *exact) {
    const moe4_bank *bank = bank_of(row);
    float factor = moe4_formats[bank->format].alpha_factor;
    bool has_input_scale = traits_of(row).input_scale_in_alpha;
    *exact = (double)bank->global_scales[row->expert] * factor;
    if (has_input_scale) {
        moe4_add_operand(part, "input_scale", bank->input_scales[row->expert]);
        *exact *= bank->input_scales[row->expert];
    }
    return moe4_add_operation(part, MOE4_F32,
                              moe4_layer_alpha(row->layer, row->projection, row->expert), *exact,
                              "alpha = global_scale%s%s", has_input_scale ? " * input_scale" : "",
                              factor == 1 ? "" : MOE4_TEXT(" * %g", (double)factor).text);
}

static float scale_sum(const moe4_projected_row *row, moe4_part *part, float sum, double exact) {
    const moe4_bank *bank = bank_of(row);
    float bias = bank->biases ? bank->biases[row->expert][row->row] : 0;
    moe4_add_operand(part, "global_scale", bank->global_scales[row->expert]);
    if (row->route_weight)
        moe4_add_operand(part, "weight", *row->route_weight);
    if (bank->biases)
        moe4_add_operand(part, "bias", bias);
    if (traits_of(row).alpha_in_weights)
        return moe4_add_operation(part, MOE4_F32, bank->biases ? sum + bias : sum, exact + bias,
                                  "v = sum%s", bank->biases ? " + bias" : "");
    if (traits_of(row).rounds_sum)
        sum = moe4_add_operation(part, MOE4_BF16, sum, exact, "sum = bf16(sum)");
    double exact_alpha;
    float alpha = add_alpha(row, part, &exact_alpha);
    if (bank->biases)
        return moe4_add_operation(part, MOE4_F32, fmaf(sum, alpha, bias),
                                  exact * exact_alpha + bias, "v = fmaf(sum, alpha, bias)");
    return moe4_add_operation(part, MOE4_F32, sum * alpha, exact * exact_alpha, "v = sum * alpha");
}

/* `inputs` and `segments` are room for the row's input. */
static moe4_status replay_in(const moe4_replay *replay, const moe4_projected_row *row,
                             uint16_t *inputs, moe4_segment *segments, moe4_part *part,
                             float *value) {
    moe4_sum *sum = &part->sum;
    moe4_read_inputs(row, sum->products, inputs, segments);
    for (int64_t k = 0; k < sum->columns; k += RUN)
        read_weights(row, k, sum->products + k);
    if (sum->traits.has_segments)
        read_segments(row, sum);
    moe4_fp4_block blocks[MOE4_MAX_WIDTH / MOE4_NVFP4_BLOCK];
    if (sum->rule == MOE4_SUM_FP4_UNIT)
        read_blocks(sum, blocks);
    moe4_inputs operands = {
        .count = 1, .rows = {inputs}, .segments = {segments}, .blocks = {blocks}};
    float expected;
    MOE4_TRY(follow_sum(row, operands, sum, &expected));
    sum->largest = largest_product(sum);
    const moe4_sum_step *last = &sum->steps[sum->step_count - 1];
    float total = last->taken.value;
    double exact = last->exact;
    if (sum->row_scale != 0) {
        moe4_add_operand(part, "row_scale", sum->row_scale);
        exact *= sum->row_scale;
        total = moe4_add_operation(part, MOE4_F32, total * sum->row_scale, exact,
                                   "sum = sum * row_scale");
    }
    *value = row->peer.call ? moe4_finish_peer_sum(row, part, (moe4_tracked){total, exact})
                            : scale_sum(row, part, total, exact);
    return moe4_check_replay(replay, part, total, expected);
}

static moe4_status replay_row(const moe4_replay *replay, const moe4_projected_row *row,
                              moe4_part *part, float *value) {
    moe4_sum *sum = &part->sum;
    *sum = (moe4_sum){recipe_of(row)->sum, traits_of(row), bank_of(row)->format,
                      .columns = bank_of(row)->columns};
    if (row->peer.call)
        sum->promotion = row->peer.call->rules->promotion;
    if (sum->rule == MOE4_SUM_WARPS) {
        sum->marlin = *moe4_marlin_product_of(&row->peer.call->marlin, row->projection);
        sum->row_block = row->peer.call->marlin.batch.blocks[row->peer.route];
    }
    sum->products = calloc((size_t)sum->columns, sizeof *sum->products);
    sum->steps = calloc((size_t)sum->columns + MOE4_LANES, sizeof *sum->steps);
    uint16_t *inputs = calloc((size_t)sum->columns, sizeof *inputs);
    moe4_segment *segments = calloc((size_t)moe4_segment_count(sum->columns), sizeof *segments);
    moe4_status status;
    if (sum->products && sum->steps && inputs && segments)
        status = replay_in(replay, row, inputs, segments, part, value);
    else
        status = MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for the sum of %s", part->stage);
    free(inputs);
    free(segments);
    return status;
}

/* A peer's row is replayed in a layer that has the weights as its kernel reads them. */
moe4_status moe4_replay_projection(const moe4_replay *replay, const moe4_projected_row *row,
                                   moe4_part *part, float *value) {
    if (!row->peer.call)
        return replay_row(replay, row, part, value);
    moe4_row_block stored = block_round(row);
    moe4_peer_weights weights;
    if (!moe4_peer_weights_open(row->peer.call, row->projection, &stored, &weights))
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for the weights of %s", part->stage);
    int place = (int)(row->row - stored.first_row);
    moe4_layer loaded = *row->layer;
    loaded.banks[row->projection] = *weights.block.bank;
    moe4_projected_row read = *row;
    read.layer = &loaded;
    read.expert = weights.block.expert;
    read.row = weights.block.first_row + place;
    read.peer.factors = moe4_peer_factors_of(row->peer.call, &stored, &weights.block, place);
    part->is_requantized = weights.memory != NULL;
    moe4_status status = replay_row(replay, &read, part, value);
    moe4_peer_weights_close(&weights);
    return status;
}
