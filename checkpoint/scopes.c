/* Where in config.json a layer's settings are. */
#include "checkpoint/config.h"

#include <stdlib.h>

/* transformers' per_layer_config maps layers' numbers, which it may pad with zeros, to overrides.
 * block_configs lists them. */
static const json_t *overrides_of(const moe4_model_config *config, const char *name) {
    json_t *layers = (json_t *)moe4_json_setting(config->root, name), *overrides;
    const char *number;
    json_object_foreach(layers, number, overrides) {
        if (strtol(number, NULL, 10) == config->layer)
            return overrides;
    }
    return json_array_get(layers, (size_t)config->layer);
}

void moe4_config_scopes(const moe4_model_config *config, const json_t *scopes[MOE4_SCOPES]) {
    scopes[0] = overrides_of(config, "per_layer_config");
    scopes[1] = overrides_of(config, "block_configs");
    scopes[2] = config->model;
    scopes[3] = config->model == config->root ? NULL : config->root;
}
