#include "common/moe4.h"

const char *moe4_version(void) {
    return MOE4_VERSION;
}
