#include "cpu/device.h"

#include "tests/common/core/fixture.h"
#include "tests/cpu/support.h"

TEST(cpu_device, refuses_wrong_options) {
    moe4_cpu_options options = {.size = sizeof options};
    moe4_device *device = test_cpu();
    REFUSED(moe4_cpu_open(&options, NULL), "device is NULL");
    REFUSED_WITH(options.size, 0, moe4_cpu_open(&options, &device), "moe4_cpu_options.size");
    REFUSED_WITH(options.profile, 99, moe4_cpu_open(&options, &device), "profile is 99");
    REFUSED_WITH(options.path, 99, moe4_cpu_open(&options, &device), "path is 99");
    REFUSED_WITH(options.threads, -1, moe4_cpu_open(&options, &device), "threads is -1");
    REFUSED_WITH(options.threads, 1LL << 32, moe4_cpu_open(&options, &device), "threads is");
    CHECK(!device);
    moe4_device_close(device);
}

TEST(cpu_device, describes_itself) {
    moe4_device_info info = {.size = sizeof info};
    REFUSED(moe4_device_describe(NULL, &info), "device is NULL");
    CHECK_OK(moe4_device_describe(cpu_open(MOE4_PROFILE_SM80, MOE4_CPU_PLAIN, 0), &info));
    CHECK_TEXT(info.name, "CPU (plain)");
    CHECK(!info.is_gpu && info.profile == MOE4_PROFILE_SM80 && info.toolkit[0] == '\0');
}

TEST(cpu_device, auto_takes_the_widest_path) {
    moe4_cpu_path widest = moe4_has_avx512() ? MOE4_CPU_AVX512 : MOE4_CPU_AVX2;
    CHECK_TEXT(test_cpu()->name, cpu_open(MOE4_PROFILE_SM90, widest, 0)->name);
}

TEST(cpu_device, takes_the_path_named_or_says_that_it_lacks_it) {
    static const char *const names[] = {"plain", "avx2", "avx512"};
    const bool has[] = {true, moe4_has_avx2(), moe4_has_avx512()};
    moe4_cpu_options options = {.size = sizeof options};
    for (int i = 0; i < 3; i++) {
        moe4_device *device = NULL;
        CHECK_OK(moe4_find_cpu_path(names[i], &options.path));
        if (has[i])
            CHECK_TEXT(cpu_open(MOE4_PROFILE_SM90, options.path, 0)->name,
                       test_format("CPU (%s)", names[i]));
        else
            CHECK_FAILS(moe4_cpu_open(&options, &device), MOE4_ERROR_UNSUPPORTED, names[i]);
    }
}

TEST(cpu_device, copies_and_fills_memory) {
    moe4_device *cpu = test_cpu();
    void *memory = NULL;
    char text[5] = "";
    CHECK_OK(moe4_device_alloc(cpu, 4, &memory));
    CHECK_OK(moe4_device_upload(cpu, memory, "abcd", 4));
    CHECK_OK(moe4_device_fill(cpu, memory, 'z', 2));
    CHECK_OK(moe4_device_synchronize(cpu, NULL));
    CHECK_OK(moe4_device_download(cpu, text, memory, 4));
    moe4_device_free(cpu, memory);
    CHECK_TEXT(text, "zzcd");
}

TEST(cpu_device, zero_bytes_need_no_memory) {
    moe4_device *cpu = test_cpu();
    void *memory = cpu;
    CHECK_OK(moe4_device_alloc(cpu, 0, &memory));
    CHECK(!memory);
    CHECK_OK(moe4_device_upload(cpu, NULL, NULL, 0));
    CHECK_OK(moe4_device_download(cpu, NULL, NULL, 0));
    CHECK_OK(moe4_device_fill(cpu, NULL, 0, 0));
    moe4_device_free(cpu, NULL);
    moe4_device_free(NULL, NULL);
}

TEST(cpu_device, refuses_wrong_memory_calls) {
    moe4_device *cpu = test_cpu();
    void *memory = NULL;
    char byte = 0;
    CHECK_FAILS(moe4_device_alloc(cpu, SIZE_MAX, &memory), MOE4_ERROR_MEMORY, "out of memory");
    REFUSED(moe4_device_alloc(NULL, 1, &memory), "device is NULL");
    REFUSED(moe4_device_alloc(cpu, 1, NULL), "memory is NULL");
    REFUSED(moe4_device_upload(NULL, &byte, "", 1), "device is NULL");
    REFUSED(moe4_device_download(cpu, &byte, NULL, 1), "from is NULL");
    REFUSED(moe4_device_fill(cpu, NULL, 0, 1), "to is NULL");
    REFUSED(moe4_device_synchronize(NULL, NULL), "device is NULL");
}
