/* moe4 bench oracle: the CPU device's whole layer, beside sgemm on the same products. */
#ifndef MOE4_BENCH_ORACLE_H
#define MOE4_BENCH_ORACLE_H

#include "tools/commands.h"

moe4_command_fn moe4_bench_oracle_command;

#endif
