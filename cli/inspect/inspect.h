/* The two halves of `moe4 inspect`: what a checkpoint holds, and what its health check found. */
#ifndef MOE4_CLI_INSPECT_INSPECT_H
#define MOE4_CLI_INSPECT_INSPECT_H

#include "checkpoint/health.h"
#include "checkpoint/listing.h"
#include "cli/io/json.h"
#include "common/tables/variants.h"

/* Appends {"layer", "bytes", "matrices", "block", "variants"} to `layers`. */
moe4_status moe4_describe_layer(moe4_checkpoint *checkpoint, int32_t layer, bool is_healthy,
                                json_t *layers);

/* The names of those that can run the layer. NULL if memory runs out. */
json_t *moe4_variants_json(moe4_checkpoint *checkpoint, int32_t layer, const moe4_listing *listing,
                           bool is_healthy);

/* {"scoring", "top_k", "activation", "limit", "parts", "inputs"}. NULL if memory runs out. */
json_t *moe4_block_json(const moe4_listing *listing);
void moe4_print_block(const json_t *block);

/* After a failure with MOE4_ERROR_UNSUPPORTED, prints the settings and tensors that bear on the
 * block. It returns that failure, with its message. */
moe4_status moe4_survey(const char *folder, bool json);

/* Layers that are alike share a table. */
void moe4_print_layers(const json_t *layers);

typedef struct moe4_file_totals {
    size_t files, tensors, bytes;
} moe4_file_totals;

/* Opens every shard, so that one that is missing or damaged shows though it holds no expert. */
moe4_status moe4_count_files(moe4_checkpoint *checkpoint, moe4_file_totals *totals);

/* A paragraph for each kind, of a few lines however many findings it has. */
void moe4_print_findings(const moe4_findings *findings);

/* Every one: [{"kind", "layer", "expert", "role", "tensor", "count", "message"}]. NULL if memory
 * runs out. */
json_t *moe4_findings_json(const moe4_findings *findings);

/* Layers and experts alike are numbered below this. */
enum { MOE4_MAX_NUMBERED = 4096 };

typedef struct moe4_number_set {
    bool has[MOE4_MAX_NUMBERED];
} moe4_number_set;

/* `lead`, then "layer 3" or "layers 0-2, 5", cut short if it is long. Nothing for an empty set. */
void moe4_print_numbers(const char *lead, const char *noun, const moe4_number_set *set);

#endif
