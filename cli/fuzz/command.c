/* The options of `moe4 fuzz`. */
#include "cli/fuzz/fuzz.h"

#include "cli/commands.h"
#include "cli/support/options.h"

enum { DEFAULT_SECONDS = 10, MAX_SECONDS = 1000000000 };

static const char about[] =
    "Compares the GPU with the oracle on random cases, bit for bit. With no GPU it compares the\n"
    "vector oracle with the plain one. It also checks that a second run, a run without taps, the\n"
    "other schedules and another batch give the same bits, and that nothing else is written.\n"
    "The first failing case is shrunk and saved.";

static const char examples[] = "moe4 fuzz --seconds 60 --seed 7\n"
                               "moe4 fuzz --cases 1000 --only format=bf16,values=overflow\n"
                               "moe4 fuzz --cases 1000 --only variant=w8a8\n"
                               "moe4 fuzz --cases-each 1000 --keep-going\n"
                               "moe4 fuzz --replay fuzz/cases\n"
                               "compute-sanitizer --tool racecheck moe4 fuzz --sample";

typedef struct arguments {
    moe4_fuzz_request request;
    moe4_device_choice device;
    const char *only, *except;
    int64_t jobs;
    bool has_key, sample, has_campaign_option;
} arguments;

static bool parse(int argc, char **argv, arguments *a, moe4_parsed *parsed) {
    moe4_fuzz_request *r = &a->request;
    bool *campaign = &a->has_campaign_option;
    const moe4_option options[] = {
        {"seconds", "S", "stop after this long (default: 10, or no limit with --cases)",
         .real = &r->campaign.seconds, .min = 0, .max = MAX_SECONDS, .given = campaign},
        {"cases", "N", "stop after this many cases", .integer = &r->campaign.cases, .min = 1,
         .max = INT64_MAX, .given = campaign},
        {"cases-each", "N", "or after this many of each combination",
         .integer = &r->campaign.cases_each, .min = 1, .max = INT32_MAX, .given = campaign},
        {"keep-going", NULL, "report the first failure of every combination, not only the first",
         .flag = &r->campaign.keep_going, .given = campaign},
        {"seed", "SEED", "chooses the cases (default: 0)", .key = &r->campaign.seed,
         .given = campaign},
        {"only", "TABLE=ROW,...", "only cases with these rows, named as in the results",
         .text = &a->only, .given = campaign},
        {"except", "TABLE=ROW,...", "no case with one of these; in both, * is a wildcard",
         .text = &a->except, .given = campaign},
        {"jobs", "N", "threads (default: one a processor); they change no result",
         .integer = &a->jobs, .min = 1, .max = MOE4_MAX_THREADS, .given = campaign},
        {"key", "KEY", "run the one case that this key draws", .key = &r->key,
         .given = &a->has_key},
        {"replay", "PATH", "run a saved case, or all the .json files of a folder",
         .text = &r->replay},
        {"sample", NULL, "run a few fixed cases that launch every kernel, for sanitizers",
         .flag = &a->sample},
        {"device", "NAME", "what is tested: gpu, cpu or auto (default)", .device = &a->device},
        {"save", "FOLDER", "where a failing case goes (default: fuzz-failures)", .text = &r->save},
        {"no-shrink", NULL, "save it as it was drawn", .flag = &r->no_shrink},
        {"verbose", NULL, "name each case before it runs, to find one that crashes or hangs",
         .flag = &r->verbose},
        MOE4_REPORT_OPTIONS(&r->json, &r->junit),
    };
    const moe4_syntax syntax = {.name = "fuzz",
                                .usage = "[OPTIONS]",
                                .about = about,
                                .examples = examples,
                                MOE4_OPTIONS(options)};
    return moe4_parse_options(&syntax, argc, argv, parsed);
}

static int complete_request(arguments *a) {
    moe4_fuzz_request *r = &a->request;
    if (a->has_campaign_option + a->has_key + a->sample + (r->replay != NULL) > 1)
        return moe4_usage_error("fuzz",
                                "--key, --replay and --sample go neither with each other "
                                "nor with the options that choose, limit or share out cases");
    if (r->campaign.seconds == 0)
        return moe4_usage_error("fuzz", "--seconds must be more than 0");
    if (a->only && moe4_fuzz_filter_add(&r->campaign.filter, a->only) != MOE4_OK)
        return moe4_usage_error("fuzz", "--only: %s", moe4_last_error());
    if (a->except && moe4_fuzz_filter_refuse(&r->campaign.filter, a->except) != MOE4_OK)
        return moe4_usage_error("fuzz", "--except: %s", moe4_last_error());
    if (r->campaign.cases && r->campaign.cases_each)
        return moe4_usage_error("fuzz", "--cases and --cases-each do not go together");

    if (r->campaign.seconds < 0)
        r->campaign.seconds = r->campaign.cases || r->campaign.cases_each ? 0 : DEFAULT_SECONDS;
    r->campaign.jobs = moe4_thread_count((int)a->jobs);
    if (a->has_key)
        r->mode = MOE4_FUZZ_KEY;
    else if (r->replay)
        r->mode = MOE4_FUZZ_REPLAY;
    else if (a->sample)
        r->mode = MOE4_FUZZ_SAMPLE;
    return MOE4_EXIT_OK;
}

int moe4_fuzz_command(int argc, char **argv) {
    arguments a = {.request = {.campaign.seconds = -1, .save = "fuzz-failures"}};
    moe4_parsed parsed;
    if (!parse(argc, argv, &a, &parsed))
        return parsed.exit_code;
    int code = complete_request(&a);
    if (code != MOE4_EXIT_OK)
        return code;

    moe4_device *gpu;
    moe4_status status = moe4_open_gpu_if_any(a.device, &gpu);
    if (status != MOE4_OK)
        return moe4_report_finish(&(moe4_report){.command = "fuzz"}, status, false,
                                  a.request.junit);
    code = moe4_fuzz_execute(&a.request, gpu, stdout);
    moe4_device_close(gpu);
    return code;
}
