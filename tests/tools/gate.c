/* The stamp, the bundle's script and the import, on a copy of the sources. Scripts stand in for the
 * programs that need a GPU; each fails if its command line contains $BREAK. */
#include "tests/support/test.h"

static const char stand_in[] =
    "#!/bin/sh\n"
    "line=\"${0##*/} $*\"\n"
    "case $line in *\"${BREAK:-?nothing}\"*) exit 1 ;; esac\n"
    "case $line in *\"${HANG:-?nothing}\"*) touch ../hanging; sleep 60 ;; esac\n"
    "case $line in\n"
    "compute-sanitizer*) while [ \"$1\" != ./moe4-tests ]; do shift; done; exec \"$@\" ;;\n"
    "*--version) cat ../digest ;;\n"
    "*--gpu) echo 'a stand-in' ;;\n"
    "*--kernels*) echo 'kernel 2 one'; echo \"kernel ${LAUNCHES:-1} two\" ;;\n"
    "*fuzz*) echo \"$line\"; echo '77 cases in 1.0 s: no difference.' ;;\n"
    "*record*) echo recorded >>golden/data/goldens.json ;;\n"
    "esac\n";

static const char set_up[] =
    "cd \"$1\" && for part in Makefile make common gpu kernels tools/gate; do "
    "  [ ! -e $part ] || cp -r --parents $part \"$2\"; done && cd \"$2\" && "
    "mkdir -p kernels golden/data fuzz/cases tests/data bin && "
    "echo '// a kernel' >kernels/any.cu && "
    "echo old >golden/data/goldens.json && chmod +x stand-in && echo >any.gcno && "
    "for name in moe4 moe4-tests compute-sanitizer; do cp stand-in bin/$name; done && "
    "STRIP=bin/strip && printf '#!/bin/sh\\ncp \"$3\" \"$2\"' >$STRIP && chmod +x $STRIP && "
    "PATH=$PWD/bin:$PATH tools/gate/bundle.sh bin bundle any.gcno && "
    "make -s CUDA=0 --eval 'show: ; @echo GPU path: $(GPU_DIGEST)' show >digest";

static const char *project;

static void copy_project(void) {
    if (!test_exists(test_project_path("Makefile")))
        test_skip("the sources are not here");
    test_setenv("MAKEFLAGS", NULL);
    project = test_folder();
    test_write_file(test_format("%s/stand-in", project), stand_in, strlen(stand_in));
    CHECK_EXIT(RUN("sh", "-c", set_up, "sh", moe4_root(), project), 0);
}

static test_output shell(const char *command) {
    return RUN("sh", "-c", test_format("cd \"$0\" && PATH=$PWD/bin:$PATH && %s", command), project);
}

static void check_says(const char *command, int exit_code, const char *part) {
    test_output output = shell(command);
    CHECK_EXIT(output, exit_code);
    CHECK_CONTAINS(test_format("%s%s", output.out, output.err), part);
}

enum { MAKE_FAILED = 2 };

TEST(gate, an_edit_of_the_gpu_path_makes_the_stamp_stale) {
    static const char *const files[] = {"kernels/any.cu",        "gpu/new.c",
                                        "common/numeric/bf16.h", "common/operators/layer.c",
                                        "common/block/run.c",    "common/moe4.h"};
    copy_project();
    check_says("make gate", MAKE_FAILED, "missing");
    check_says("bundle/check.sh && make gpu-import && make stamp NVCC=", 0, "fresh");
    for (size_t i = 0; i < MOE4_COUNT_OF(files); i++)
        check_says(test_format("mkdir copy%zu && cp -r Makefile make common gpu kernels tools "
                               "gpu.stamp copy%zu && cd copy%zu && make stamp && echo >>%s && "
                               "make gate",
                               i, i, i, files[i]),
                   MAKE_FAILED, "stale");
    check_says("make gate NVCCFLAGS=-G", MAKE_FAILED, "stale");
    check_says("sed -i s/fmad=false/fmad=true/ make/flags.mk && make gate", MAKE_FAILED, "stale");
}

TEST(gate, other_edits_leave_it_fresh) {
    copy_project();
    check_says("bundle/check.sh && make gpu-import && mkdir -p kernels/testing && echo | tee -a "
               "kernels/testing/new.cu common/checkpoint/tensor.c tests/new.c && make stamp",
               0, "fresh");
}

TEST(gate, any_failed_step_withholds_the_stamp) {
    static const char *const failures[][2] = {
        {"BREAK=memcheck", "memcheck"},
        {"BREAK=racecheck", "racecheck"},
        {"BREAK=initcheck", "initcheck"},
        {"BREAK=gemma4", "verify"},
        {"BREAK='alone/ --kernels --shard 1/'", "tests"},
        {"BREAK='moe4-tests gpu_alone/'", "alone"},
        {"BREAK='check --device gpu'", "goldens"},
        {"BREAK='moe4 fuzz'", "fuzz"},
        {"LAUNCHES=0", "memcheck"},
        {"HANG='moe4 fuzz' STEP_SECONDS=3", "fuzz"},
    };
    copy_project();
    for (size_t i = 0; i < MOE4_COUNT_OF(failures); i++) {
        check_says(test_format("%s bundle/check.sh", failures[i][0]), 1, "No stamp");
        check_says("make gpu-import", MAKE_FAILED, "no stamp");
        CHECK_EXIT(
            shell(test_format("grep '^%s .*FAILED' build/gpu-results/summary", failures[i][1])), 0);
        CHECK(!test_exists(test_format("%s/gpu.stamp", project)));
    }
    check_says("LAUNCHES=0 bundle/check.sh coverage", 1, "never launched: two");
    check_says("bundle/check.sh tests fuzz", 0, "No stamp");
    check_says("BREAK=--gpu bundle/check.sh", MOE4_EXIT_NO_GPU, "moe4-results.tar.gz");
    check_says("bundle/check.sh test", MOE4_EXIT_BAD_INPUT, "no step 'test'");
}

TEST(gate, an_interrupt_leaves_what_was_done) {
    copy_project();
    check_says("{ HANG='moe4 fuzz' bundle/check.sh record fuzz & } && "
               "timeout 30 sh -c 'until [ -e hanging ]; do sleep 0.1; done'; "
               "tar -xzOf moe4-results.tar.gz ./goldens/goldens.json >before; "
               "kill $!; kill $!; wait; tar -xzOf moe4-results.tar.gz ./summary",
               0, "FAILED (interrupted)");
    CHECK_TEXT(shell("cat before").out, "old\nrecorded\n");
}

TEST(gate, the_stamp_says_how_the_fuzzer_ran) {
    copy_project();
    check_says("FUZZ_OPTIONS='--seconds 1' bundle/check.sh && make gpu-import && cat gpu.stamp", 0,
               "fuzz_cases 77\nfuzz_options --seconds 1\n");
    check_says("cat build/gpu-results/logs/fuzz.log", 0,
               "--cases-each 1000 --keep-going --seconds 1 --device gpu");
}

TEST(gate, new_goldens_come_back) {
    copy_project();
    check_says("bundle/check.sh record all bench && make gpu-import && make gpu-import", 0,
               "stamp");
    CHECK_TEXT(shell("cat golden/data/goldens.json").out, "old\nrecorded\n");
}

TEST(gate, a_refused_import_changes_nothing) {
    copy_project();
    check_says("make gpu-import", MAKE_FAILED, "is not a file");
    check_says("bundle/check.sh record all && head -c 200 moe4-results.tar.gz >cut && "
               "make gpu-import ARCHIVE=cut",
               MAKE_FAILED, "damaged");
    check_says("echo later >golden/data/goldens.json && make gpu-import", MAKE_FAILED,
               "would undo a later change");
    check_says("echo >>kernels/any.cu && make gpu-import", MAKE_FAILED, "other sources");
    CHECK_TEXT(shell("cat golden/data/goldens.json").out, "later\n");
    CHECK(!test_exists(test_format("%s/gpu.stamp", project)));
}
