#include "cpu/segments.h"

#include "common/core/bank.h"
#include "common/numeric/mxfp4_fold.h"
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
    if (bank->format != MOE4_FORMAT_MXFP4)
        return (moe4_weight_row){bank, expert, row, 0, 1.0f};
    uint8_t top = moe4_mxfp4_top_scale(moe4_bank_weight_row(bank, expert, row),
                                       moe4_bank_scale_row(bank, expert, row), bank->columns);
    return (moe4_weight_row){bank, expert, row, top, moe4_folded_row_scale(top)};
}

void moe4_weight_segment(const moe4_weight_row *row, int64_t first, moe4_segment *segment) {
    const moe4_bank *bank = row->bank;
    moe4_stored_run run = moe4_bank_run(bank, row->expert, row->row, first);
    int width = moe4_segment_width(bank->columns, first);
    if (bank->format != MOE4_FORMAT_MXFP4) {
        *segment = (moe4_segment){.scale = run.scale};
        memcpy(segment->codes, run.codes, (size_t)width);
        return;
    }
    const uint8_t *scales = moe4_bank_scale_row(bank, row->expert, row->row);
    *segment = (moe4_segment){.scale = 1.0f};
    for (int k = 0; k < width; k++)
        segment->codes[k] =
            moe4_fold_code(moe4_nvfp4_code(run.codes, k),
                           moe4_fold_drop(row->top, scales[(first + k) / MOE4_MXFP4_BLOCK]));
}
