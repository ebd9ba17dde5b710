/* What a model folder's config.json and hf_quant_config.json say about its experts. */
#ifndef MOE4_CHECKPOINT_CONFIG_H
#define MOE4_CHECKPOINT_CONFIG_H

#include "common/checkpoint/families.h"

typedef struct moe4_model_config {
    const moe4_family *family;
    const char *model_type; /* the family's own string */
    moe4_activation activation;
    int64_t experts;
    int64_t hidden;
    int64_t intermediate;
    int64_t top_k; /* 0 if the config does not say */
} moe4_model_config;

/* Sizes are within the library's limits. A model that moe4 would compute wrongly is refused. */
moe4_status moe4_model_config_read(const char *folder, moe4_model_config *config);

#endif
