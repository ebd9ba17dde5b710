#include "tools/bench/sweep.h"

static void add_if_larger(moe4_integer_list *list, int64_t value) {
    if (value > list->values[list->count - 1])
        list->values[list->count++] = value;
}

moe4_integer_list moe4_sweep_tokens(void) {
    enum { MOST = 8192 };
    moe4_integer_list tokens = {1, {1}};
    for (int64_t power = 1; power < MOST; power *= 2) {
        add_if_larger(&tokens, power + 1);
        add_if_larger(&tokens, power + power / 2);
        add_if_larger(&tokens, 2 * power);
    }
    return tokens;
}

moe4_inversion moe4_worst_inversion(const moe4_integer_list *tokens, const double *times) {
    moe4_inversion worst = {0};
    for (int i = 0; i < tokens->count; i++)
        for (int j = 0; j < tokens->count; j++)
            if (tokens->values[i] < tokens->values[j] && times[i] / times[j] > worst.ratio)
                worst = (moe4_inversion){times[i] / times[j], tokens->values[i], tokens->values[j]};
    return worst;
}
