#include "fuzz/shrink.h"

#include <string.h>

enum { SEEDS_A_CANDIDATE = 6 };

typedef struct shrinker {
    moe4_fuzz_worker *worker;
    moe4_trial *best;
    moe4_fuzz_finding *finding;
    int attempts_left;
} shrinker;

/* Other sizes mean other data, which may hide a fault that a fresh seed shows again. The further
 * seeds also give a race more chances. */
static bool accept(shrinker *s, moe4_case_spec spec) {
    moe4_trial candidate = *s->best;
    int64_t dims[MOE4_DIM_COUNT];
    if (moe4_spec_dims(&spec, dims) != MOE4_OK)
        return false;
    candidate.spec = spec;
    for (int i = 0; i < SEEDS_A_CANDIDATE && s->attempts_left > 0; i++, candidate.spec.seed++) {
        s->attempts_left--;
        moe4_fuzz_finding finding;
        if (moe4_fuzz_check_trial(s->worker, &candidate, &finding) != MOE4_OK)
            return false;
        if (finding.kind == MOE4_FOUND_ERROR)
            s->attempts_left = 0;
        if (finding.kind == MOE4_FOUND_DIFFERENCE) {
            *s->best = candidate;
            *s->finding = finding;
            return true;
        }
    }
    return false;
}

/* It takes off powers of two, downward: that is a bisection if the fault needs a least size, and
 * keeps the remainders that a fault in a tail needs. */
static bool cut_size(shrinker *s, moe4_dim dim, bool from_front) {
    bool shrunk = false;
    for (int64_t n = MOE4_MAX_TOKENS / 2; n > 0 && moe4_op_takes_dim(s->best->spec.op, dim);
         n /= 2) {
        moe4_case_spec spec = s->best->spec;
        int64_t size = moe4_spec_dim(&spec, dim) - n;
        moe4_spec_set_dim(&spec, dim, size);
        spec.first_token += from_front ? n : 0;
        shrunk |= size > 0 && accept(s, spec);
    }
    return shrunk;
}

/* Sets one option to its default, which is zero. */
static bool reset(shrinker *s, size_t offset, size_t bytes) {
    moe4_case_spec spec = s->best->spec;
    char *field = (char *)&spec + offset;
    memset(field, 0, bytes);
    return memcmp(field, (const char *)&s->best->spec + offset, bytes) != 0 && accept(s, spec);
}

#define OPTION(field)                                                                              \
    { offsetof(moe4_case_spec, field), sizeof((moe4_case_spec){0}.field) }

static const struct {
    size_t offset, bytes;
} options[] = {
    OPTION(strided),
    OPTION(bias),
    OPTION(first_expert),
    OPTION(weights_scale_input),
    OPTION(gate),
    OPTION(gate_up_format),
    OPTION(down_format),
    OPTION(mixes_fp8_scales),
    OPTION(fp8_scales),
    OPTION(input_scaling),
    OPTION(down_scaling),
    OPTION(input_scales),
    OPTION(block.shared),
    OPTION(block.norms),
    OPTION(block.latent),
    OPTION(block.format),
    OPTION(block.router),
    OPTION(optional_inputs),
    OPTION(routes),
    OPTION(constants.offset),
    OPTION(constants.alpha),
    OPTION(constants.up_limit),
    OPTION(constants.limit),
    OPTION(activation),
    OPTION(values),
};

void moe4_fuzz_shrink(moe4_fuzz_worker *worker, moe4_trial *trial, moe4_fuzz_finding *finding,
                      int attempts) {
    shrinker s = {worker, trial, finding, attempts};
    bool shrunk = finding->kind == MOE4_FOUND_DIFFERENCE;
    while (shrunk) {
        shrunk = cut_size(&s, MOE4_DIM_TOKENS, false);
        shrunk |= cut_size(&s, MOE4_DIM_TOKENS, true);
        shrunk |= cut_size(&s, MOE4_DIM_HIDDEN, false);
        shrunk |= cut_size(&s, MOE4_DIM_INTERMEDIATE, false);
        shrunk |= cut_size(&s, MOE4_DIM_EXPERTS, false);
        shrunk |= cut_size(&s, MOE4_DIM_TOP_K, false);
        for (size_t i = 0; i < sizeof options / sizeof *options; i++)
            shrunk |= reset(&s, options[i].offset, options[i].bytes);
    }
}
