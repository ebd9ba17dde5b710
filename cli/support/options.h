/* A subcommand's options as a table, which also gives its --help. */
#ifndef MOE4_CLI_SUPPORT_OPTIONS_H
#define MOE4_CLI_SUPPORT_OPTIONS_H

#include "checkpoint/io/output_file.h"
#include "cli/support/cli.h"
#include "common/base/parallel.h"

enum { MOE4_MAX_OPTIONS = 32, MOE4_MAX_LIST = 64 };

typedef struct moe4_integer_list {
    int count;
    int64_t values[MOE4_MAX_LIST];
} moe4_integer_list;

/* Set one of the targets. It keeps its value, the default, unless the option is given. */
typedef struct moe4_option {
    const char *name;  /* "layer" */
    const char *value; /* what --help calls the value: "N"; NULL for a flag */
    const char *help;  /* may have several lines */
    bool required;
    bool *flag;
    const char **text;
    const moe4_output_kind *output; /* `text` names a file to write, which is checked at once */
    int64_t *integer;               /* from min to max */
    moe4_integer_list *list;        /* "1,16,256", each from min to max */
    uint64_t *key;                  /* decimal, or hexadecimal after 0x */
    double *real;                   /* from min to max */
    moe4_device_choice *device;
    int64_t min, max;
    bool *given; /* optional: set to true if the option is given */
} moe4_option;

/* The rows that several subcommands have. */
/* clang-format off */
#define MOE4_THREADS_OPTION(target) {"threads", "N", "of the oracle (default: one for each core)", \
    .integer = (target), .min = 1, .max = MOE4_MAX_THREADS}
#define MOE4_LIKE_OPTION(target) \
    {"like", "MODEL_TYPE", "read an unknown model_type as this known one", .text = (target)}
#define MOE4_FP8_OPTIONS(scales, scaling, was_given) \
    {"fp8-scales", "KIND", "what shares a scale in fp8: blocks (the default),\n" \
     "e8m0_blocks, groups, rows or tensor", .text = (scales), .given = (was_given)}, \
    {"input-scaling", "NAME", "of w8a8 and w4a8: group (the default), power_of_two,\n" \
     "token or static", .text = (scaling), .given = (was_given)}
#define MOE4_REPORT_OPTIONS(json, junit) \
    {"json", NULL, "print the results as JSON", .flag = (json)}, \
    {"junit", "FILE", "also write them as JUnit XML", .text = (junit), .output = &moe4_junit_kind}
/* clang-format on */

typedef struct moe4_syntax {
    const char *name;     /* "run", "golden check" */
    const char *usage;    /* what follows the name: "CHECKPOINT --layer N [OPTIONS]" */
    const char *about;    /* these two may have several lines */
    const char *examples; /* "moe4 run model --layer 0" */
    const moe4_option *options;
    size_t option_count;
    int min_operands, max_operands;
} moe4_syntax;

#define MOE4_OPTIONS(table) .options = (table), .option_count = MOE4_COUNT_OF(table)

typedef struct moe4_parsed {
    char **operands; /* the arguments that are not options, and then NULL */
    int operand_count;
    int exit_code;
} moe4_parsed;

/* argv[0] is the subcommand's name. Returns false when the subcommand should only return
 * parsed->exit_code: it has printed the help or a usage error. */
bool moe4_parse_options(const moe4_syntax *syntax, int argc, char **argv, moe4_parsed *parsed);

/* Prints the message and how to get help. Returns MOE4_EXIT_BAD_INPUT. */
MOE4_PRINTF(2) int moe4_usage_error(const char *command, const char *format, ...);

/* For values that the table cannot describe, like "N or all". `name` is for the message. */
moe4_status moe4_parse_integer(const char *name, const char *text, int64_t min, int64_t max,
                               int64_t *value);

#endif
