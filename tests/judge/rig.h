/* A small NVFP4 block that a test can damage, and the judge on its output. All lasts until the test
 * ends. */
#ifndef MOE4_TESTS_JUDGE_RIG_H
#define MOE4_TESTS_JUDGE_RIG_H

#include "common/core/layer.h"
#include "golden/cases/case.h"
#include "tests/support/test.h"

enum { RIG_TOKENS = 24, RIG_TOP_K = 2, RIG_EXPERTS = 6, RIG_HIDDEN = 160, RIG_INTERMEDIATE = 80 };
enum { RIG_VALUES = RIG_TOKENS * RIG_HIDDEN, RIG_ROUTES = RIG_TOKENS * RIG_TOP_K };

typedef struct rig_bank {
    moe4_bank bank;
    uint8_t codes[RIG_EXPERTS][RIG_HIDDEN * RIG_INTERMEDIATE / 2];
    uint8_t scales[RIG_EXPERTS][RIG_HIDDEN * RIG_INTERMEDIATE / 16];
    const void *code_entries[RIG_EXPERTS], *scale_entries[RIG_EXPERTS];
    float global_scales[RIG_EXPERTS], input_scales[RIG_EXPERTS];
} rig_bank;

typedef struct rig {
    moe4_layer_desc desc, shared;
    moe4_router router;
    rig_bank routed[MOE4_PROJECTION_COUNT], of_shared[MOE4_PROJECTION_COUNT];
    moe4_bank logits;
    uint16_t router_weights[RIG_EXPERTS][RIG_HIDDEN];
    const void *router_entry;
    uint16_t x[RIG_VALUES];
    int32_t ids[RIG_ROUTES]; /* these three are the results of rig_run */
    float weights[RIG_ROUTES];
    float y[RIG_VALUES];
} rig;

/* Always the same. Its router normalizes, and `desc` lacks the shared expert. */
rig *rig_new(void);

void rig_route(rig *r);
void rig_run_on_routes(rig *r);
rig *rig_run(rig *r); /* both */

/* For the y of `candidate`, on the layer and the x of `truth`. */
moe4_judge_args rig_args(const rig *truth, const rig *candidate);
moe4_judge_args rig_args_with_routes(const rig *truth, const rig *candidate);

/* For what the oracle makes of a seeded case of the routed experts. `y` is set to that, which a
 * test may then change. */
moe4_judge_args case_args(const moe4_case *c, double **y);

moe4_judgement_info test_judge(moe4_judge_args args);

/* `fault` may be NULL. Shows the report when it fails. */
#define CHECK_RULING(info, ruling, fault) test_check_ruling(__FILE__, __LINE__, info, ruling, fault)
void test_check_ruling(const char *file, int line, moe4_judgement_info info, moe4_ruling ruling,
                       const char *fault);

#endif
