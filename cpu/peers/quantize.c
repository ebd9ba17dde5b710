/* Inputs in E4M3. The maxima and clamps are CUDA's, which drop a NaN. */
#include "cpu/peers/peer.h"

#include <math.h>

#define E4M3_MAX 448.0f

static bool is_fused(const moe4_peer_call *call, const moe4_peer_input *input) {
    return input->projection == MOE4_DOWN && call->activation.fuses_quantizer;
}

static const moe4_input_quantizer *quantizer_of(const moe4_peer_call *call,
                                                const moe4_peer_input *input) {
    const moe4_peer_rules *rules = call->rules;
    if (is_fused(call, input))
        return &rules->fused_quantizer;
    return input->projection == MOE4_DOWN && rules->quantizer_of_h.span ? &rules->quantizer_of_h
                                                                        : &rules->quantizer;
}

static int64_t columns_of(const moe4_peer_call *call, const moe4_peer_input *input) {
    return call->layer->banks[input->projection].columns;
}

/* Returns the segment's width. */
static int read_segment(const moe4_peer_call *call, const moe4_peer_input *input, int64_t first,
                        float *values) {
    int width = moe4_segment_width(columns_of(call, input), first);
    bool is_unrounded = is_fused(call, input) && !(call->activation.roundings & MOE4_ROUNDS_H);
    for (int k = 0; k < width; k++)
        values[k] = is_unrounded
                        ? moe4_peer_activate(call, input->g[first + k], input->u[first + k], NULL)
                        : moe4_bf16_to_f32(input->values[first + k]);
    return width;
}

static float larger_magnitude(float largest, float value) {
    return fabsf(value) > largest ? fabsf(value) : largest;
}

float moe4_largest_magnitude(const uint16_t *values, int64_t count) {
    float largest = 0;
    for (int64_t k = 0; k < count; k++)
        largest = larger_magnitude(largest, moe4_bf16_to_f32(values[k]));
    return largest;
}

/* What the scale of a segment with these values is made of. */
static float largest_of(const moe4_peer_call *call, const moe4_peer_input *input,
                        const float *values, int width) {
    float largest = 0;
    switch (quantizer_of(call, input)->span) {
    case MOE4_SPAN_NONE:
    case MOE4_SPAN_SEGMENT:
        break;
    case MOE4_SPAN_TOKEN:
        return moe4_largest_magnitude(input->values, columns_of(call, input));
    case MOE4_SPAN_CALL:
    case MOE4_SPAN_STATIC:
        return input->projection == MOE4_DOWN ? call->of_h : call->of_x;
    }
    for (int k = 0; k < width; k++)
        largest = larger_magnitude(largest, values[k]);
    return largest;
}

typedef struct scaling {
    float scale, inverse;
} scaling;

static float dynamic_scale(const moe4_input_quantizer *quantizer, float largest,
                           const moe4_listener *listener) {
    double exact = largest / (double)E4M3_MAX;
    float scale =
        quantizer->of_scale == MOE4_DIVIDE
            ? moe4_tell_f32(listener, "scale = largest / 448", largest / E4M3_MAX, exact).value
            : moe4_tell_f32(listener, "scale = largest * (1 / 448)", largest * (1 / E4M3_MAX),
                            exact)
                  .value;
    if (scale < quantizer->least_scale)
        scale = moe4_tell_f32(listener, "scale = the least that there is", quantizer->least_scale,
                              exact)
                    .value;
    if (!quantizer->rounds_scale_up)
        return scale;
    return moe4_tell_f32(listener, "scale = 2^ceil(log2(scale))", moe4_power_of_two_above(scale),
                         exact)
        .value;
}

static scaling scaling_of(const moe4_input_quantizer *quantizer, float largest,
                          const moe4_listener *listener) {
    static const char *const names[] = {[MOE4_SPAN_SEGMENT] = "largest_of_segment",
                                        [MOE4_SPAN_TOKEN] = "largest_of_row",
                                        [MOE4_SPAN_CALL] = "largest_of_batch",
                                        [MOE4_SPAN_STATIC] = "scale"};
    float scale = moe4_tell_operand(listener, names[quantizer->span], largest);
    if (largest < quantizer->least_largest)
        largest = moe4_tell_f32(listener, "largest = the least that there is",
                                quantizer->least_largest, largest)
                      .value;
    if (quantizer->span != MOE4_SPAN_STATIC)
        scale = dynamic_scale(quantizer, largest, listener);
    return (scaling){scale, quantizer->of_code == MOE4_DIVIDE_APPROXIMATELY
                                ? moe4_approximate_inverse(scale, largest)
                                : 1 / scale};
}

static float quotient(const moe4_input_quantizer *quantizer, scaling by, float value) {
    float scaled = quantizer->of_code == MOE4_DIVIDE ? value / by.scale : value * by.inverse;
    return isnan(scaled) ? -E4M3_MAX : scaled;
}

void moe4_peer_quantize(const moe4_peer_call *call, const moe4_peer_input *input,
                        moe4_segment *segments) {
    const moe4_input_quantizer *quantizer = quantizer_of(call, input);
    scaling by = {0};
    for (int64_t first = 0; first < columns_of(call, input); first += MOE4_SEGMENT_COLUMNS) {
        float values[MOE4_SEGMENT_COLUMNS];
        int width = read_segment(call, input, first, values);
        if (first == 0 || quantizer->span == MOE4_SPAN_SEGMENT)
            by = scaling_of(quantizer, largest_of(call, input, values, width), NULL);
        moe4_segment *segment = &segments[first / MOE4_SEGMENT_COLUMNS];
        *segment = (moe4_segment){.scale = by.scale};
        for (int k = 0; k < width; k++)
            segment->codes[k] = moe4_f32_to_e4m3(quotient(quantizer, by, values[k]));
    }
}

moe4_tracked moe4_peer_quantize_column(const moe4_peer_call *call, const moe4_peer_input *input,
                                       int64_t column, const moe4_listener *listener) {
    static const char *const formulas[] = {
        [MOE4_DIVIDE] = "code = e4m3(source / scale)",
        [MOE4_MULTIPLY_BY_INVERSE] = "code = e4m3(source * (1 / scale))",
        [MOE4_DIVIDE_APPROXIMATELY] = "code = e4m3(source / scale, approximately)"};
    const moe4_input_quantizer *quantizer = quantizer_of(call, input);
    float values[MOE4_SEGMENT_COLUMNS] = {0};
    int width = read_segment(call, input, column - column % MOE4_SEGMENT_COLUMNS, values);
    float source = values[column % MOE4_SEGMENT_COLUMNS];
    moe4_tell_operand(listener, "source", source);
    scaling by = scaling_of(quantizer, largest_of(call, input, values, width), listener);
    float scaled = quotient(quantizer, by, source);
    if (listener)
        listener->operation(listener->context, MOE4_F8_E4M3, scaled, source / (double)by.scale,
                            formulas[quantizer->of_code]);
    return (moe4_tracked){moe4_e4m3_to_f32(moe4_f32_to_e4m3(scaled)) * by.scale, source};
}
