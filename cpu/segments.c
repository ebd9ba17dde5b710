#include "cpu/segments.h"

#include "common/numeric/nvfp4.h"

uint16_t moe4_segment_largest(const uint16_t *input, int64_t columns, moe4_input_scaling scaling,
                              int64_t first) {
    bool is_whole = scaling == MOE4_SCALING_TOKEN;
    int64_t end = is_whole ? columns : first + moe4_segment_width(columns, first);
    uint16_t largest = 0;
    for (int64_t k = is_whole ? 0 : first; k < end; k++)
        if ((input[k] & MOE4_BF16_MAGNITUDE) > largest)
            largest = input[k] & MOE4_BF16_MAGNITUDE;
    return largest;
}

void moe4_quantize_segments(const uint16_t *input, int64_t columns, moe4_input_scaling scaling,
                            float static_scale, moe4_segment *segments) {
    float scale = 0;
    for (int64_t first = 0; first < columns; first += MOE4_SEGMENT_COLUMNS, segments++) {
        if (first == 0 || scaling != MOE4_SCALING_TOKEN)
            scale = moe4_segment_scale(
                scaling, moe4_segment_largest(input, columns, scaling, first), static_scale);
        *segments = (moe4_segment){.scale = scale};
        for (int k = 0; k < moe4_segment_width(columns, first); k++)
            segments->codes[k] = moe4_segment_code(input[first + k], scale);
    }
}

void moe4_show_segments(const moe4_segment *segments, int64_t columns, uint16_t *values) {
    for (int64_t first = 0; first < columns; first += MOE4_SEGMENT_COLUMNS, segments++)
        for (int k = 0; k < moe4_segment_width(columns, first); k++)
            values[first + k] = moe4_segment_value(segments->codes[k], segments->scale);
}

moe4_weight_row moe4_open_weight_row(const moe4_bank *bank, int32_t expert, int64_t row) {
    moe4_weight_row opened = {.bank = bank,
                              .codes = moe4_bank_weight_row(bank, expert, row),
                              .is_folded = bank->format == MOE4_FORMAT_MXFP4,
                              .scale = 1.0f};
    if (!bank->scales)
        return opened;
    opened.scales = moe4_bank_scale_row(bank, expert, row);
    if (opened.is_folded) {
        opened.top = moe4_mxfp4_top_scale(opened.codes, opened.scales, bank->columns);
        opened.scale = moe4_folded_row_scale(opened.top);
    }
    return opened;
}

void moe4_weight_segment(const moe4_weight_row *row, int64_t first, moe4_segment *segment) {
    *segment = (moe4_segment){.scale = moe4_weight_scale(row, first)};
    for (int k = 0; k < moe4_segment_width(row->bank->columns, first); k++)
        segment->codes[k] = row->is_folded
                                ? moe4_fold_code(moe4_nvfp4_code(row->codes + first / 2, k),
                                                 moe4_weight_drop(row, first + k))
                                : row->codes[first + k];
}
