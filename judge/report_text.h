/* What the files that write a judgement's text share. */
#ifndef MOE4_JUDGE_REPORT_TEXT_H
#define MOE4_JUDGE_REPORT_TEXT_H

#include "judge/judgement.h"

#include <stdio.h>

enum { MOE4_MOST_LINES = 6 };

/* Of a line; "" continues the one before. */
void moe4_print_label(FILE *out, const char *name);

/* Begins the line of entry `index` of `count`, or else returns false. */
bool moe4_begin_entry(FILE *out, const char *name, int64_t index, int64_t count, int64_t most);

typedef bool moe4_membership(const moe4_judgement *j, int64_t index);

/* "3 of 64 WHAT: 0-1, 9", or nothing if there are none. */
void moe4_print_set(const moe4_judgement *j, FILE *out, const char *name, const char *what,
                    moe4_membership *has, int64_t total);

/* "the bits of recipe w4a16" */
void moe4_print_exact(const moe4_bit_match *match, FILE *out);

/* The lines on the recipe that was found or expected. */
void moe4_print_bits(const moe4_judgement *j, FILE *out);

/* A line on a recipe that gives most of y, if none was expected. */
void moe4_print_near_miss(const moe4_judgement *j, FILE *out);

#endif
