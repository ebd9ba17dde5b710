#!/bin/sh
# Prints the digest of the GPU path: its sources, and the flags given as the argument.
set -eu
cd "$(dirname "$0")/../.."
{
    printf '%s\n' "$1"
    find kernels gpu common/moe4.h common/core common/numeric common/tables \
        -path kernels/testing -prune -o -path gpu/absent.c -prune -o \
        \( -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' \) ! -name '.*' -print0 2>/dev/null |
        LC_ALL=C sort -z | xargs -0 sha256sum
} | sha256sum | cut -d ' ' -f 1
