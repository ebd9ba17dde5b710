/* Seeded layers for the variants of other projects' kernels. */
#ifndef MOE4_TESTS_CPU_PEER_SUPPORT_H
#define MOE4_TESTS_CPU_PEER_SUPPORT_H

#include "tests/cpu/support.h"

int peer_count(void);
const moe4_peer *peer_at(int row);
const char *peer_name(int row);
const moe4_peer *peer_named(const char *name);

/* The spec in a format and at widths that the peer takes, without the parts that it refuses. The
 * seed picks among its formats. */
moe4_case_spec peer_spec(const moe4_peer *peer, moe4_case_spec spec);

/* The case of a spec as it is, under the peer. */
moe4_case *peer_case(const moe4_peer *peer, moe4_case_spec spec);

#endif
