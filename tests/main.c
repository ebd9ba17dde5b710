/* The test program. */
#include "common/internal.h"
#include "tests/support/runner.h"

#include <fnmatch.h>
#include <getopt.h>
#include <stdlib.h>

static const char usage[] =
    "Usage: moe4-tests [OPTIONS] [PATTERN...]\n\n"
    "Runs the tests whose names contain a PATTERN, or all. * and ? are wildcards.\n\n"
    "  --except PATTERN  leave these out; may be repeated\n"
    "  --gpu-tests       only the tests that need a GPU\n"
    "  --fail-fast       stop at the first failure\n"
    "  --shard I/N       run only every Nth of the chosen tests, starting with number I (from 0)\n"
    "  --list            print the names and run nothing\n"
    "  --quiet           print only failures and the totals\n"
    "  --gpu             print which GPU the tests would use, and run nothing\n"
    "  --kernels         at the end, print how often each GPU kernel was launched\n\n"
    "REQUIRE_GPU=1 fails the tests that a missing GPU would skip.\n";

enum { MOST_EXCEPTIONS = 64 };

typedef struct {
    char **patterns;
    int pattern_count;
    char *exceptions[MOST_EXCEPTIONS];
    int exception_count;
    unsigned long shard, shards;
    bool list, quiet, gpu, kernels, gpu_tests, fail_fast;
} selection;

static bool parse_shard(const char *text, selection *chosen) {
    char *end = NULL;
    chosen->shard = strtoul(text, &end, 10);
    chosen->shards = *end == '/' ? strtoul(end + 1, &end, 10) : 0;
    return !*end && chosen->shard < chosen->shards;
}

static bool parse(int argc, char **argv, selection *chosen) {
    static const struct option options[] = {
        {"except", required_argument, NULL, 'e'}, {"shard", required_argument, NULL, 's'},
        {"list", no_argument, NULL, 'l'},         {"quiet", no_argument, NULL, 'q'},
        {"gpu", no_argument, NULL, 'g'},          {"kernels", no_argument, NULL, 'k'},
        {"gpu-tests", no_argument, NULL, 't'},    {"fail-fast", no_argument, NULL, 'f'},
        {"help", no_argument, NULL, 'h'},         {0}};
    for (int code; (code = getopt_long(argc, argv, "", options, NULL)) >= 0;) {
        if (code == 'e' && chosen->exception_count < MOST_EXCEPTIONS)
            chosen->exceptions[chosen->exception_count++] = optarg;
        else if (code == 'l')
            chosen->list = true;
        else if (code == 'q')
            chosen->quiet = true;
        else if (code == 'g')
            chosen->gpu = true;
        else if (code == 'k')
            chosen->kernels = true;
        else if (code == 't')
            chosen->gpu_tests = true;
        else if (code == 'f')
            chosen->fail_fast = true;
        else if (code != 's' || !parse_shard(optarg, chosen))
            return false;
    }
    chosen->patterns = argv + optind;
    chosen->pattern_count = argc - optind;
    return true;
}

static bool matches_any(const char *name, char *const *patterns, int count) {
    for (int i = 0; i < count; i++) {
        char anywhere[512];
        snprintf(anywhere, sizeof anywhere, "*%s*", patterns[i]);
        if (fnmatch(anywhere, name, 0) == 0)
            return true;
    }
    return false;
}

static bool is_chosen(const char *name, const selection *chosen) {
    return (!chosen->pattern_count || matches_any(name, chosen->patterns, chosen->pattern_count)) &&
           !matches_any(name, chosen->exceptions, chosen->exception_count) &&
           (!chosen->gpu_tests || test_is_named_for_gpu(name));
}

/* A pattern that matches nothing is a slip, which would otherwise pass. */
static bool every_pattern_matches(const selection *chosen) {
    size_t count = 0;
    const test_entry *entries = test_entries(&count);
    for (int pattern = 0; pattern < chosen->pattern_count; pattern++) {
        size_t i = 0;
        while (i < count && !matches_any(entries[i].name, &chosen->patterns[pattern], 1))
            i++;
        if (i == count) {
            fprintf(stderr, "moe4-tests: no test matches '%s'\n", chosen->patterns[pattern]);
            return false;
        }
    }
    return true;
}

static void run_chosen(const selection *chosen, int *totals) {
    size_t count = 0, position = 0;
    const test_entry *entries = test_entries(&count);
    for (const test_entry *entry = entries; entry < entries + count; entry++) {
        if (!is_chosen(entry->name, chosen) || position++ % chosen->shards != chosen->shard)
            continue;
        if (chosen->list) {
            puts(entry->name);
            continue;
        }
        totals[test_run_entry(entry, chosen->quiet)]++;
        if (chosen->fail_fast && totals[TEST_FAILED])
            return;
    }
}

static int print_gpu(void) {
    moe4_device *gpu = NULL;
    moe4_status status = moe4_gpu_open(0, &gpu);
    if (status == MOE4_OK)
        printf("%s with %s\n", gpu->name, gpu->toolkit);
    moe4_device_close(gpu);
    return moe4_exit_code(status);
}

int main(int argc, char **argv) {
    selection chosen = {.shards = 1};
    if (!parse(argc, argv, &chosen)) {
        fputs(usage, stderr);
        return MOE4_EXIT_BAD_INPUT;
    }
    if (chosen.gpu)
        return print_gpu();
    if (!every_pattern_matches(&chosen) || CU_initialize_registry() != CUE_SUCCESS)
        return MOE4_EXIT_BAD_INPUT;
    setvbuf(stdout, NULL, _IOLBF, 0); /* so that a crash loses no line */
    test_watch_signals();
    int totals[TEST_OUTCOMES] = {0};
    run_chosen(&chosen, totals);
    for (int kernel = 0; chosen.kernels && kernel < moe4_kernel_count(); kernel++)
        printf("kernel %llu %s\n", (unsigned long long)moe4_kernel_launches(kernel),
               moe4_kernel_name(kernel));
    test_close_devices();
    CU_cleanup_registry();
    if (!chosen.list)
        printf("%d passed, %d failed, %d skipped\n", totals[TEST_PASSED], totals[TEST_FAILED],
               totals[TEST_SKIPPED]);
    return totals[TEST_FAILED] ? MOE4_EXIT_FINDING : MOE4_EXIT_OK;
}
