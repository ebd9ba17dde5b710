/* Weight formats. A row of weights is a stream of codes, and a weight is code * scale + offset. */
#ifndef MOE4_TABLES_FORMATS_H
#define MOE4_TABLES_FORMATS_H

#include "common/moe4.h"

#include <stdbool.h>

enum {
    MOE4_FORMAT_COUNT = MOE4_FORMAT_MXFP8 + 1, /* those that experts may have */
    MOE4_RUN_COLUMNS = 16
};

typedef struct moe4_format_row moe4_format_row;

/* MOE4_RUN_COLUMNS consecutive weights of a row, which share their scale in every format. */
typedef struct moe4_stored_run {
    const moe4_format_row *format;
    const uint8_t *codes;
    moe4_dtype scale_dtype;
    float scale, offset; /* 1 and 0 where the format has none */
} moe4_stored_run;

/* The weights of a row that share a scale. */
typedef struct moe4_scale_block {
    int columns; /* a power of two; 0: the format has no scales */
    moe4_dtype dtype;
} moe4_scale_block;

/* The rows have no designators, so the compiler names a field that one lacks. */
struct moe4_format_row {
    const char *name;
    int weight_bits;
    moe4_scale_block scales;
    bool chooses_scales; /* each bank has its own in place of those */
    bool is_affine;      /* it has offsets */
    bool is_e4m3;        /* so a code can be NaN, which a layer refuses */
    /* Operands are the weights divided by this power of two, and alpha carries it. */
    float alpha_factor;
    /* The run's weights exactly, without the global scale. */
    void (*dequantize)(const moe4_stored_run *run, double *weights);
    /* The bf16 that a tensor core multiplies for each. NULL in f32, whose sum splits them. */
    void (*to_operands)(const moe4_stored_run *run, uint16_t *operands);
};

extern const moe4_format_row moe4_formats[MOE4_FORMAT_F32 + 1];

/* Finds a format that experts may have. An unknown name fails with a list of the known ones. */
moe4_status moe4_find_format(const char *name, moe4_format *format);

#endif
