#!/bin/sh
# Prints the digest of the GPU path: its sources, and the flags given as the argument. It names
# what is left out, so that a new folder is covered unasked.
set -eu
cd "$(dirname "$0")/../.."
{
    printf '%s\n' "$1"
    find kernels gpu common \( -path kernels/testing -o -path gpu/absent.c -o \
        -path common/checkpoint -o -path common/health -o -path common/quantize \) -prune -o \
        \( -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' \) ! -name '.*' -print0 2>/dev/null |
        LC_ALL=C sort -z | xargs -0 sha256sum
} | sha256sum | cut -d ' ' -f 1
