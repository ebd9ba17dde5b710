/* The input is a case that `moe4 fuzz` saved. */
#include "fuzz/parsers/support.h"
#include "fuzz/trial.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    moe4_trial trial, again;
    if (!moe4_fuzz_accepted(moe4_trial_parse("case", data, size, &trial)))
        return 0;
    json_t *saved = moe4_trial_to_json(&trial);
    char *text = json_dumps(saved, JSON_COMPACT);
    moe4_fuzz_require(moe4_trial_parse("saved", text, strlen(text), &again) == MOE4_OK,
                      "a saved case can be read");
    char name[MOE4_TRIAL_NAME_SIZE], name_again[MOE4_TRIAL_NAME_SIZE];
    moe4_trial_name(&trial, name);
    moe4_trial_name(&again, name_again);
    moe4_fuzz_require(strcmp(name, name_again) == 0, "saving a case does not change it");
    free(text);
    json_decref(saved);
    return 0;
}
