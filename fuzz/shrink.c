#include "fuzz/shrink.h"

#include <string.h>

enum { SEEDS_A_CANDIDATE = 6 };

typedef struct shrinker {
    moe4_fuzz_worker *worker;
    moe4_trial *best;
    moe4_finding *finding;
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
        moe4_finding finding;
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

/* Each takes `n` units off one size, or returns false if that would leave none. */
typedef bool cut_fn(moe4_case_spec *spec, int64_t n);

static bool cut_last_tokens(moe4_case_spec *spec, int64_t n) {
    spec->tokens -= n;
    return spec->tokens > 0;
}

static bool cut_first_tokens(moe4_case_spec *spec, int64_t n) {
    spec->first_token += n;
    return cut_last_tokens(spec, n);
}

static bool cut_hidden(moe4_case_spec *spec, int64_t n) {
    spec->hidden -= n;
    return spec->hidden > 0;
}

static bool cut_intermediate(moe4_case_spec *spec, int64_t n) {
    spec->intermediate -= n;
    return spec->intermediate > 0;
}

static bool cut_experts(moe4_case_spec *spec, int64_t n) {
    spec->experts -= (int32_t)n;
    return spec->experts > 0;
}

static bool cut_top_k(moe4_case_spec *spec, int64_t n) {
    spec->top_k -= (int32_t)n;
    return spec->top_k > 0;
}

static const struct {
    moe4_dim dim;
    cut_fn *cut;
} cuts[] = {{MOE4_DIM_TOKENS, cut_last_tokens}, {MOE4_DIM_TOKENS, cut_first_tokens},
            {MOE4_DIM_HIDDEN, cut_hidden},      {MOE4_DIM_INTERMEDIATE, cut_intermediate},
            {MOE4_DIM_EXPERTS, cut_experts},    {MOE4_DIM_TOP_K, cut_top_k}};

/* Powers of two, downward: a bisection if the fault needs a least size, and they keep the
 * remainders that a fault in a tail needs. */
static bool cut_size(shrinker *s, cut_fn *cut) {
    bool shrunk = false;
    for (int64_t n = MOE4_MAX_TOKENS / 2; n > 0; n /= 2) {
        moe4_case_spec spec = s->best->spec;
        if (cut(&spec, n) && accept(s, spec))
            shrunk = true;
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
    OPTION(input_scales),
    OPTION(block.shared),
    OPTION(block.latent),
    OPTION(block.format),
    OPTION(block.router),
    OPTION(optional_inputs),
    OPTION(routes),
    OPTION(activation_limit),
    OPTION(activation),
    OPTION(values),
};

void moe4_fuzz_shrink(moe4_fuzz_worker *worker, moe4_trial *trial, moe4_finding *finding,
                      int attempts) {
    shrinker s = {worker, trial, finding, attempts};
    bool shrunk = finding->kind == MOE4_FOUND_DIFFERENCE;
    while (shrunk) {
        shrunk = false;
        for (size_t i = 0; i < sizeof cuts / sizeof *cuts; i++)
            shrunk |= moe4_op_takes_dim(trial->spec.op, cuts[i].dim) && cut_size(&s, cuts[i].cut);
        for (size_t i = 0; i < sizeof options / sizeof *options; i++)
            shrunk |= reset(&s, options[i].offset, options[i].bytes);
    }
}
