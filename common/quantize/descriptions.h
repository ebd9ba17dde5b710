/* The JSON files of a quantized checkpoint. */
#ifndef MOE4_QUANTIZE_DESCRIPTIONS_H
#define MOE4_QUANTIZE_DESCRIPTIONS_H

#include "common/quantize/plan.h"

/* The index, ModelOpt's hf_quant_config.json, and last config.json, without which no program takes
 * the folder for a model. */
moe4_status moe4_write_descriptions(const moe4_quantize_request *request, const moe4_plan *plan,
                                    const char *folder);

#endif
