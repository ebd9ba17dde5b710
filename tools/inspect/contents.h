/* What a checkpoint holds: formats and sizes. */
#ifndef MOE4_INSPECT_CONTENTS_H
#define MOE4_INSPECT_CONTENTS_H

#include "common/checkpoint/listing.h"

/* Appends {"layer", "bytes", "matrices"} to `layers`. */
moe4_status moe4_describe_layer(moe4_checkpoint *checkpoint, int32_t layer, json_t *layers);

/* Layers that are alike share a table. */
void moe4_print_layers(const json_t *layers);

typedef struct moe4_file_totals {
    size_t files, tensors, bytes;
} moe4_file_totals;

/* Opens every shard, so that one that is missing or damaged shows though it holds no expert. */
moe4_status moe4_count_files(moe4_checkpoint *checkpoint, moe4_file_totals *totals);

#endif
