/* What config.json and hf_quant_config.json say about a model's MoE block. */
#ifndef MOE4_CHECKPOINT_CONFIG_H
#define MOE4_CHECKPOINT_CONFIG_H

#include "checkpoint/families.h"
#include "checkpoint/io/json_file.h"
#include "checkpoint/quantization.h"

enum { MOE4_MAX_LAYERS = 4096 };

/* As in moe4_layer_desc. */
typedef struct moe4_config_activation {
    moe4_activation kind;
    float limit, up_limit, alpha;
} moe4_config_activation;

typedef struct moe4_model_config {
    moe4_path folder;
    json_t *root;        /* config.json */
    const json_t *model; /* its text_config, or else the root */
    const moe4_family *family;
    const char *model_type; /* the known type as which it is read */
    const char *own_type;   /* which differs from that only under `like`; "" if it has none */
    moe4_quantization quantization;

    /* All the rest may differ by layer. */
    int32_t layer;
    moe4_config_activation activation, shared_activation;
    int64_t experts;
    int64_t hidden;
    int64_t intermediate;
    int64_t top_k;          /* 0 if the config does not say */
    int64_t latent;         /* the routed experts' width in place of `hidden`; 0: none */
    int64_t shared_experts; /* which are one matrix side by side */
    int64_t shared_width;   /* of them all; 0: no shared expert */
    bool dense_biased;
    bool has_vector[MOE4_STORED_VECTORS];
    float epsilons[MOE4_STORED_VECTORS]; /* of those that are a norm's */
    int64_t groups, top_groups; /* as the config has them, even if they keep every expert */
    float logit_factor;         /* 0: none */
    moe4_router router; /* without its tensors; sound only if moe4_check_router_settings passes */
} moe4_model_config;

/* It is that of the first layer with experts, whose sizes are within the library's limits. A model
 * that moe4 would compute wrongly is refused. `like` is that of moe4_checkpoint_open_like. Free the
 * config after a failure too. */
moe4_status moe4_model_config_read(const char *folder, const char *like, moe4_model_config *config);
void moe4_model_config_free(moe4_model_config *config);

/* The same for another layer. `of_layer` borrows from `model`, and is not freed. */
moe4_status moe4_layer_config(const moe4_model_config *model, int32_t layer,
                              moe4_model_config *of_layer);

/* Reads config.json. A language model that is nested under another name becomes its text_config. */
moe4_status moe4_load_config_json(const char *folder, moe4_path *path, json_t **root);

/* Sets all that may differ by layer, for `config->layer`. Messages name no file. A fault in the
 * router's settings fails only the second. */
moe4_status moe4_read_block_settings(moe4_model_config *config);
moe4_status moe4_read_router_settings(moe4_model_config *config);

/* The objects that hold the layer's settings, from the one that decides to the outer config. Any
 * may be NULL. */
enum { MOE4_SCOPES = 4 };
void moe4_config_scopes(const moe4_model_config *config, const json_t *scopes[MOE4_SCOPES]);

/* Only a whole block needs these settings, so a fault in them does not stop a call with routes. */
moe4_status moe4_check_router_settings(const moe4_model_config *config);
moe4_status moe4_check_shared_width(const moe4_model_config *config);

/* Which layers have experts, by the config alone: none if it does not say how many it has. */
bool moe4_config_has_experts(const moe4_model_config *config, int32_t layer);

/* The key that leaves the layer without experts, or NULL. */
const char *moe4_dense_by_key(const moe4_model_config *config, int32_t layer);

/* Whether the layer comes after the config's last, so that only speculative decoding runs it. */
bool moe4_predicts_further_tokens(const moe4_model_config *config, int32_t layer);

/* Whether the layer routes by a table of token ids. */
bool moe4_config_has_table(const moe4_model_config *config);

/* Each fails on the first key that states something other than what moe4 computes. */
moe4_status moe4_check_expert_keys(const moe4_model_config *config);
moe4_status moe4_check_router_keys(const moe4_model_config *config);

#endif
