#include "cli/support/cli.h"

#include "common/base/mapped_file.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int moe4_exit_code(moe4_status status) {
    if (status == MOE4_OK)
        return MOE4_EXIT_OK;
    (void)moe4_check_watched_files(); /* if one has changed, that is the cause to give */
    moe4_note("%s", moe4_lacked_memory() ? "out of memory" : moe4_last_error());
    if (status == MOE4_ERROR_NO_GPU)
        return MOE4_EXIT_NO_GPU;
    return status == MOE4_ERROR_GPU ? MOE4_EXIT_FINDING : MOE4_EXIT_BAD_INPUT;
}

bool moe4_gpu_required(void) {
    const char *value = getenv("REQUIRE_GPU");
    return value && value[0] && strcmp(value, "0") != 0;
}

moe4_status moe4_open_gpu_if_any(moe4_device_choice choice, moe4_device **gpu) {
    *gpu = NULL;
    if (choice == MOE4_DEVICE_CPU)
        return MOE4_OK;
    moe4_status status = moe4_gpu_open(0, gpu);
    bool optional = choice == MOE4_DEVICE_AUTO && !moe4_gpu_required();
    return status == MOE4_ERROR_NO_GPU && optional ? MOE4_OK : status;
}

static bool file_begins_with(const char *folder, const char *name, const char *start) {
    char line[16] = "";
    FILE *file = fopen(MOE4_TEXT("%s/%s", folder, name).text, "re");
    if (!file)
        return false;
    bool found = fgets(line, sizeof line, file) && strncmp(line, start, strlen(start)) == 0;
    fclose(file);
    return found;
}

bool moe4_machine_has_gpu(const char *root) {
    static const char nvidia[] = "0x10de", display_controller[] = "0x03";
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && (!visible[0] || visible[0] == '-'))
        return false;
    glob_t devices = {0};
    bool found = access(MOE4_TEXT("%s/dev/nvidiactl", root).text, F_OK) == 0;
    (void)glob(MOE4_TEXT("%s/sys/bus/pci/devices/*", root).text, GLOB_NOSORT, NULL, &devices);
    for (size_t i = 0; i < devices.gl_pathc && !found; i++)
        found = file_begins_with(devices.gl_pathv[i], "vendor", nvidia) &&
                file_begins_with(devices.gl_pathv[i], "class", display_controller);
    globfree(&devices);
    return found;
}

moe4_status moe4_open_oracle(moe4_cpu_options options, moe4_profile profile, moe4_device **oracle) {
    options.profile = profile;
    return moe4_cpu_open(&options, oracle);
}
