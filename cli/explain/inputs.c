/* A projection's input, from its source to the operands of its sum. */
#include "cli/explain/replay.h"
#include "common/numeric/nvfp4_quantize.h"

static const moe4_bank *bank_of(const moe4_projected_row *row) {
    return &row->layer->banks[row->projection];
}

static moe4_input_rule rule_of(const moe4_projected_row *row) {
    return moe4_layer_recipe(row->layer, row->projection)->input;
}

static float input_scale_of(const moe4_projected_row *row) {
    return moe4_layer_input_scale(row->layer, row->projection, row->expert);
}

static uint16_t source_at(const moe4_projected_row *row, int64_t column) {
    uint16_t source = row->source[column];
    return row->route_weight ? moe4_f32_to_bf16(*row->route_weight * moe4_bf16_to_f32(source))
                             : source;
}

static void read_block(float input_scale, moe4_product *products, uint16_t *inputs) {
    uint8_t codes[MOE4_NVFP4_BLOCK / 2];
    uint8_t scale = moe4_nvfp4_quantize_block(inputs, input_scale, codes);
    moe4_nvfp4_round_block(inputs, input_scale, inputs);
    for (int i = 0; i < MOE4_NVFP4_BLOCK; i++) {
        products[i].input_code = moe4_nvfp4_code(codes, i);
        products[i].input_scale = moe4_e4m3_to_f32(scale);
        products[i].input = moe4_bf16_to_f32(inputs[i]);
    }
}

void moe4_read_inputs(const moe4_projected_row *row, moe4_product *products, uint16_t *inputs,
                      moe4_segment *segments) {
    const moe4_bank *bank = bank_of(row);
    if (row->peer.call)
        moe4_read_peer_inputs(row, inputs, segments);
    for (int64_t k = 0; k < bank->columns; k++) {
        if (!row->peer.call)
            inputs[k] = source_at(row, k);
        products[k].input = products[k].source = moe4_bf16_to_f32(inputs[k]);
        products[k].input_code = MOE4_NO_INDEX;
    }
    switch (rule_of(row)) {
    case MOE4_INPUT_BF16:
        break;
    case MOE4_INPUT_NVFP4:
        for (int64_t k = 0; k < bank->columns; k += MOE4_NVFP4_BLOCK)
            read_block(input_scale_of(row), products + k, inputs + k);
        break;
    case MOE4_INPUT_E4M3:
        if (!row->peer.call)
            moe4_quantize_segments(inputs, bank->columns, bank->input_scaling, input_scale_of(row),
                                   segments);
        for (int64_t k = 0; k < bank->columns; k++) {
            const moe4_segment *segment = &segments[k / MOE4_SEGMENT_COLUMNS];
            uint8_t code = segment->codes[k % MOE4_SEGMENT_COLUMNS];
            products[k].input_code = code;
            products[k].input_scale = segment->scale;
            products[k].input = moe4_e4m3_to_f32(code);
        }
        break;
    }
}

/* Adds the largest magnitude among the `span` columns that share a scale with the row's. */
static uint16_t add_largest(const moe4_projected_row *row, moe4_part *part, const char *name,
                            int64_t span) {
    int64_t first = row->row / span * span;
    uint16_t largest = 0;
    for (int64_t k = first; k < first + span && k < bank_of(row)->columns; k++)
        if ((source_at(row, k) & MOE4_BF16_MAGNITUDE) > largest)
            largest = source_at(row, k) & MOE4_BF16_MAGNITUDE;
    moe4_add_operand(part, name, moe4_bf16_to_f32(largest));
    return largest;
}

static void replay_nvfp4(const moe4_projected_row *row, moe4_part *part, float x) {
    float input_scale = input_scale_of(row);
    uint16_t largest = add_largest(row, part, "largest_of_block", MOE4_NVFP4_BLOCK);
    moe4_add_operand(part, "input_scale", input_scale);
    double ideal = largest ? moe4_bf16_to_f32(largest) / (6.0 * input_scale) : 1;
    float scale = moe4_add_operation(
        part, MOE4_F8_E4M3, moe4_nvfp4_ideal_scale(largest, input_scale), ideal, "scale = e4m3(%s)",
        largest ? "largest_of_block / (6 * input_scale)" : "1");
    float code = moe4_add_operation(part, MOE4_F4, x / (scale * input_scale),
                                    x / ((double)scale * input_scale),
                                    "code = e2m1(source / (scale * input_scale))");
    moe4_add_operation(part, MOE4_BF16, code * scale, (double)x / input_scale, "%s = code * scale",
                       part->stage);
}

static void replay_e4m3(const moe4_projected_row *row, moe4_part *part, float x) {
    static const char *const formulas[MOE4_SCALING_COUNT] = {
        [MOE4_SCALING_GROUP] = "largest_of_segment / 448",
        [MOE4_SCALING_POWER_OF_TWO] = "2^ceil(log2(largest_of_segment / 448))",
        [MOE4_SCALING_TOKEN] = "largest_of_row / 448",
        [MOE4_SCALING_STATIC] = "input_scale"};
    moe4_input_scaling scaling = bank_of(row)->input_scaling;
    uint16_t largest = scaling == MOE4_SCALING_TOKEN
                           ? add_largest(row, part, "largest_of_row", bank_of(row)->columns)
                           : add_largest(row, part, "largest_of_segment", MOE4_SEGMENT_COLUMNS);
    float scale = moe4_segment_scale(scaling, largest, input_scale_of(row));
    double ideal = moe4_bf16_to_f32(largest) / 448.0;
    const char *formula = formulas[scaling];
    if (scaling == MOE4_SCALING_STATIC) {
        moe4_add_operand(part, "input_scale", input_scale_of(row));
        ideal = input_scale_of(row);
    } else if (scale == moe4_segment_scale(scaling, 0, 0)) {
        formula = "the least that there is";
        ideal = scale;
    }
    moe4_add_operation(part, MOE4_F32, scale, ideal, "scale = %s",
                       isnan(scale) ? "NaN, since the largest is not finite" : formula);
    float code = moe4_add_operation(part, MOE4_F8_E4M3, x * (1.0f / scale), x / (double)scale,
                                    "code = e4m3(source * (1 / scale))");
    moe4_add_operation(part, MOE4_BF16, code * scale, x, "%s = bf16(code * scale)", part->stage);
}

void moe4_replay_quantization(const moe4_projected_row *row, moe4_part *part) {
    float x = moe4_bf16_to_f32(row->source[row->row]);
    moe4_add_operand(part, "source", x);
    if (row->route_weight) {
        moe4_add_operand(part, "weight", *row->route_weight);
        x = moe4_add_operation(part, MOE4_BF16, *row->route_weight * x,
                               (double)*row->route_weight * x, "source = bf16(weight * source)");
    }
    switch (rule_of(row)) {
    case MOE4_INPUT_BF16:
        break;
    case MOE4_INPUT_NVFP4:
        replay_nvfp4(row, part, x);
        break;
    case MOE4_INPUT_E4M3:
        replay_e4m3(row, part, x);
        break;
    }
}
