#include "golden/fp8_support.h"

#include "golden/runner.h"

bool moe4_device_lacks_fp8(moe4_device *device) {
    moe4_runner runner = {device, .memory = MOE4_MEMORY_EXACT};
    moe4_result result = {0};
    moe4_case step;
    moe4_status status =
        moe4_case_generate(&(moe4_case_spec){.op = MOE4_OP_STEP_E4M3, .tokens = 1}, &step);
    if (status == MOE4_OK)
        status = moe4_runner_run(&runner, &step, (moe4_run_options){0}, &result);
    moe4_result_free(&result);
    moe4_runner_release(&runner);
    moe4_case_free(&step);
    return status == MOE4_ERROR_UNSUPPORTED;
}
