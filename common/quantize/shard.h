/* Carries out a plan's steps. */
#ifndef MOE4_QUANTIZE_SHARD_H
#define MOE4_QUANTIZE_SHARD_H

#include "common/quantize/plan.h"

moe4_status moe4_write_shards(const moe4_quantize_request *request, moe4_checkpoint *checkpoint,
                              const moe4_plan *plan, const char *folder);

enum { MOE4_QUANTIZED_METADATA = 5 };

/* Of every shard, and of the index. */
void moe4_quantized_metadata(moe4_tool tool, moe4_metadata metadata[MOE4_QUANTIZED_METADATA]);

#endif
