/* The operands of promoted sums: inputs and weights in E4M3, a segment of columns at a time. */
#ifndef MOE4_CPU_SEGMENTS_H
#define MOE4_CPU_SEGMENTS_H

#include "common/core/bank.h"
#include "common/numeric/e4m3_quantize.h"
#include "common/numeric/mxfp4_fold.h"

/* A row's last one is padded with zeros. */
typedef struct moe4_segment {
    uint8_t codes[MOE4_SEGMENT_COLUMNS];
    float scale;
} moe4_segment;

static inline int64_t moe4_segment_count(int64_t columns) {
    return (columns + MOE4_SEGMENT_COLUMNS - 1) / MOE4_SEGMENT_COLUMNS;
}

/* The columns of the segment that starts at `first`, without its padding. */
static inline int moe4_segment_width(int64_t columns, int64_t first) {
    return columns - first < MOE4_SEGMENT_COLUMNS ? (int)(columns - first) : MOE4_SEGMENT_COLUMNS;
}

/* The bf16 without a sign from which the scale of the segment at `first` is made. */
uint16_t moe4_segment_largest(const uint16_t *input, int64_t columns, moe4_input_scaling scaling,
                              int64_t first);

void moe4_quantize_segments(const uint16_t *input, int64_t columns, moe4_input_scaling scaling,
                            float static_scale, moe4_segment *segments);

/* Sets `values` to what an input's stage holds. */
void moe4_show_segments(const moe4_segment *segments, int64_t columns, uint16_t *values);

/* A row of an FP8 or an MXFP4 bank. */
typedef struct moe4_weight_row {
    const moe4_bank *bank;
    const uint8_t *codes, *scales;
    bool is_folded; /* it is MXFP4 */
    uint8_t top;    /* its top scale, then */
    float scale;    /* of the row's whole sum */
} moe4_weight_row;

moe4_weight_row moe4_open_weight_row(const moe4_bank *bank, int32_t expert, int64_t row);

/* Of the block at `column` of a folded row. */
static inline int moe4_weight_drop(const moe4_weight_row *row, int64_t column) {
    return moe4_fold_drop(row->top, row->scales[column / MOE4_MXFP4_BLOCK]);
}

/* Of the segment at `first`. */
static inline float moe4_weight_scale(const moe4_weight_row *row, int64_t first) {
    if (row->is_folded || !row->scales)
        return 1.0f;
    moe4_scale_block block = moe4_bank_scale_block(row->bank);
    return moe4_float_at(row->scales, block.dtype, first >> __builtin_ctz((unsigned)block.columns));
}

/* The row's operands from `first`, a multiple of MOE4_SEGMENT_COLUMNS. */
void moe4_weight_segment(const moe4_weight_row *row, int64_t first, moe4_segment *segment);

#endif
