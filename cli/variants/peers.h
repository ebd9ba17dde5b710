/* The part of moe4 variants that lists other projects' kernels. */
#ifndef MOE4_CLI_VARIANTS_PEERS_H
#define MOE4_CLI_VARIANTS_PEERS_H

#include <jansson.h>

void moe4_print_peers(void);

/* An array with each recipe of each kernel. NULL if memory runs out. */
json_t *moe4_peers_json(void);

#endif
