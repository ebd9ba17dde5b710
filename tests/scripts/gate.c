/* The stamp, the bundle's script and the import, on a copy of the sources. Scripts stand in for the
 * programs that need a GPU; each fails if its command line contains $BREAK. */
#include "tests/support/test.h"

#include <stdlib.h>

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
    "*bench*--json) set -- $line; printf '  \"%s\": %s,\\n' device \"\\\"${GPU:-A GPU}\\\"\" \\\n"
    "  name \"\\\"$4$5\\\"\" over_floor 1.5 block_over_floor \"${BLOCK:-2.0}\" ;;\n"
    "*record*) echo recorded >>golden/data/goldens.json ;;\n"
    "esac\n";

static const char set_up[] =
    "cd \"$1\" && for part in Makefile make common gpu kernels scripts/gate; do "
    "  [ ! -e $part ] || cp -r --parents $part \"$2\"; done && cd \"$2\" && "
    "mkdir -p checkpoint/io kernels/layer golden/data fuzz/cases tests/data bin && "
    "echo '// a kernel' >kernels/layer/any.cu && "
    "echo old >golden/data/goldens.json && chmod +x stand-in && echo >any.gcno && "
    "echo OK >bin/loops.txt && echo 'moe4-ratios 1' >scripts/gate/ratios.txt && "
    "for name in moe4 moe4-tests compute-sanitizer; do cp stand-in bin/$name; done && "
    "STRIP=bin/strip && printf '#!/bin/sh\\ncp \"$3\" \"$2\"' >$STRIP && chmod +x $STRIP && "
    "PATH=$PWD/bin:$PATH scripts/gate/bundle.sh bin bundle any.gcno && "
    "make -s CUDA=0 --eval 'show: ; @echo GPU path: $(GPU_DIGEST)' show >digest";

static const char *project;

static void copy_project(void) {
    if (!test_exists(test_project_path("Makefile")))
        test_skip("the sources are not here");
    static const char *const settings[] = {"MAKEFLAGS", "CFLAGS",    "BUILD",
                                           "CUDA",      "CUDA_HOME", "NVCC"};
    for (size_t i = 0; i < MOE4_COUNT_OF(settings); i++)
        test_setenv(settings[i], NULL);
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
    static const char *const files[] = {"kernels/layer/any.cu",    "gpu/new.c",
                                        "common/numeric/bf16.h",   "common/operators/layer.c",
                                        "common/core/block_run.c", "common/moe4.h"};
    copy_project();
    check_says("make gate", MAKE_FAILED, "missing");
    check_says("bundle/check.sh && make gpu-import && make stamp NVCC=", 0, "fresh");
    for (size_t i = 0; i < MOE4_COUNT_OF(files); i++)
        check_says(test_format("mkdir copy%zu && cp -r Makefile make common gpu kernels scripts "
                               "gpu.stamp copy%zu && cd copy%zu && make stamp && echo >>%s && "
                               "make gate",
                               i, i, i, files[i]),
                   MAKE_FAILED, "stale");
}

/* Each is a command that ends in make, and is run on fresh makefiles. */
static const char *const changes_of_flags[] = {
    "sed -i s/fmad=false/fmad=true/ make/flags.mk && make",
    "sed -i 's/(NVCCFLAGS) $(CUDA_NUMERICS)/(NVCCFLAGS)/' make/flags.mk && make",
    "sed -i 's/$(NVCC) $(MOE4_NVCCFLAGS)/& --ftz=true/' make/build.mk && make",
    "sed -i 's/$(CC) $(MOE4_CPPFLAGS) $(MOE4_CFLAGS)/& -ffp-contract=fast/' make/build.mk && make",
    "echo '%/any.o: CUDA_TUNING += --ftz=true' >make/new.mk && make",
    "echo 'export NVCC_APPEND_FLAGS = --ftz=true' >make/new.mk && make",
    "echo 'CUDA_PACKING += --ftz=true' >more && make -f Makefile -f more",
    "NVCC_APPEND_FLAGS=--ftz=true make",
    "NVCC_PREPEND_FLAGS=--use_fast_math make",
    "PTXAS_FLAGS=--fmad=true make",
    "NVCCFLAGS=-G make",
    "make CUDA_TUNING=--ftz=true",
    "make NVCC='nvcc --ftz=true'",
    "make CC='cc -DFAST'",
    "make CC='cc -Ielsewhere'",
    "CPPFLAGS='-D FAST' make",
    "make -j2 CFLAGS='-O2 -Wp,-DFAST'",
    "make CFLAGS='-O2 -fsingle-precision-constant'",
};

/* Compilers that write an empty object. */
static const char toolkit[] =
    "echo 'case $* in *--version) echo Cuda compilation tools, release ${RELEASE:-12.8}, V; exit;; "
    "*--list*) echo sm_90; exit;; esac' >bin/nvcc && "
    "echo 'case $* in *\" -E \"*) exec gcc \"$@\";; esac' >bin/cc && for name in nvcc cc; do "
    "  sed -i '1i #!/bin/sh' bin/$name && chmod +x bin/$name && "
    "  echo 'while [ $1 != -o ]; do shift; done; touch $2' >>bin/$name; done && "
    "mkdir include && echo '#define CUDART_VERSION 12080' >include/cuda_runtime_api.h && "
    "cp -r make fresh";

#define OBJECTS " build/cuda/kernels/layer/any.o build/obj/gpu/plan.o"

static void copy_project_with_toolkit(void) {
    copy_project();
    test_setenv("CC", "cc");
    CHECK_EXIT(shell(toolkit), 0);
}

TEST(gate, a_flag_from_anywhere_rebuilds_and_makes_the_stamp_stale) {
    copy_project_with_toolkit();
    check_says("bundle/check.sh && make gpu-import stamp" OBJECTS, 0, "fresh");
    for (size_t i = 0; i < MOE4_COUNT_OF(changes_of_flags); i++) {
        test_output output = shell(test_format(
            "%s -k stamp" OBJECTS "; rm -r make && cp -r fresh make && make -s" OBJECTS " >log",
            changes_of_flags[i]));
        CHECK_EXIT(output, 0);
        CHECK_THAT(strstr(output.out, "is stale") && strstr(output.out, "CC "), "%s: %s%s",
                   changes_of_flags[i], output.out, output.err);
        CHECK_THAT(!strstr(output.err, "digest.sh"), "%s", output.err);
    }
    CHECK(!strstr(shell("make" OBJECTS).out, "CC "));
}

TEST(gate, where_and_how_it_is_built_leaves_it_fresh) {
    copy_project();
    check_says("bundle/check.sh && make gpu-import && make stamp NVCC= CC=clang WERROR= V=1", 0,
               "fresh");
    check_says(
        "CFLAGS='-O3 -g3 -march=native -Wall' CPPFLAGS='-I/opt -D_FORTIFY_SOURCE=2' make -j2 "
        "stamp BUILD=/tmp/b CUDA_ARCHS='80 89' NVCC='env /opt/nvcc' CC='env gcc' WERROR=-Werror",
        0, "fresh");
}

TEST(gate, make_names_the_least_toolkit) {
    copy_project_with_toolkit();
    check_says("RELEASE=12.6 make" OBJECTS, MAKE_FAILED,
               "Toolkit 12.8 or later, but nvcc is release 12.6");
    check_says("RELEASE=12.10 make" OBJECTS, 0, "NVCC kernels/layer/any.cu");
    check_says("RELEASE=13.0 make" OBJECTS, 0, "NVCC kernels/layer/any.cu");
    check_says("sed -i s/12080/11080/ include/* && make" OBJECTS, MAKE_FAILED,
               "CUDA_HOME are release 11.8");
}

/* A pull request may come from anyone's fork, and must not run on the owner's GPU. */
TEST(gate, the_workflow_of_the_manual_keeps_forks_off_the_gpu) {
    const char *path = test_project_path("docs/ci.md");
    if (!test_exists(path))
        test_skip("the sources are not here");
    const char *workflow = RUN("sed", "-n", "/^```yaml/,/^```$/p", path).out;
    CHECK_CONTAINS(workflow, "\non: [push, pull_request]\npermissions:\n  contents: read\njobs:");
    const char *job =
        strstr(workflow, "\n    if: github.event_name == 'push'\n    runs-on: [self-hosted");
    CHECK(job && strstr(workflow, "self-hosted") > job);
    CHECK(!strstr(strstr(job, "self-hosted") + 1, "self-hosted"));
    /* Earlier ones run on Node 20, which is retired. */
    for (const char *at = workflow; (at = strstr(at, "@v")); at++)
        CHECK(strtol(at + 2, NULL, 10) >= 6);
}

TEST(gate, other_edits_leave_it_fresh) {
    copy_project();
    check_says("bundle/check.sh && make gpu-import && echo | tee -a "
               "tests/new.cu checkpoint/io/tensor.c tests/new.c && make stamp",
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
        {"BREAK='--block'", "speed"},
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

TEST(gate, a_gpu_is_held_to_its_own_recorded_ratios) {
    copy_project();
    check_says("bundle/check.sh", 0, "skipped (no ratios are recorded for A GPU)");
    check_says("make gpu-import gpu-ratios stamp && cat gpu.stamp", 0, "coverage\nskipped speed\n");
    check_says("GPU=Another BLOCK=9 bundle/check.sh speed && make gpu-ratios gpu-ratios && "
               "cp scripts/gate/ratios.txt bundle && grep -c . bundle/ratios.txt",
               0, "\n13\n");
    check_says("BLOCK=2.19 bundle/check.sh speed", 0, "s  passed");
    check_says("BLOCK=2.21 bundle/check.sh", 1, "2.210, recorded  2.000  FAILED: slower");
    check_says("make gpu-ratios && grep -c '2.210 A GPU' scripts/gate/ratios.txt", 0, "\n3\n");
    check_says("sed -i 2d bundle/ratios.txt && bundle/check.sh speed", 1, "not recorded");
    check_says("echo >>gpu/plan.c && make gpu-ratios", MAKE_FAILED, "other sources");
}

/* A loop over jobs round a mainloop, whose wait is out of line. Each %s is an instruction. */
static const char listing[] = "Function : prefill_gemms\n"
                              "/*0000*/ NOP ;\n"
                              "/*0010*/ %s ;\n"
                              "/*0020*/ @!P0 BRA 0x90 ;\n"
                              "/*0030*/ %s ;\n"
                              "/*0040*/ %s ;\n"
                              "/*0050*/ CALL.REL.NOINC 0xc0 ;\n"
                              "/*0060*/ @P1 BRA 0x20 ;\n"
                              "/*0070*/ @P2 BRA 0x10 ;\n"
                              "/*0080*/ EXIT ;\n"
                              "/*0090*/ %s ;\n"
                              "/*00a0*/ @!P0 BRA 0x90 ;\n"
                              "/*00b0*/ BRA 0x30 ;\n"
                              "/*00c0*/ %s ;\n"
                              "/*00d0*/ RET.REL.NODEC R2 0x0 ;\n";

TEST(gate, a_wide_multiplication_in_a_loop_over_units_fails_the_check) {
    static const char wide[] = "IMAD.WIDE R2, R4, R5, R6", mma[] = "HGMMA.64x16x16.F32.BF16 R24";
    static const char *const cases[][6] = {
        {wide, mma, "UIMAD.WIDE UR4", "IMAD R1", "NOP", "OK: no wide multiplication in 1 loops"},
        {"NOP", mma, "@P3 IMAD.HI.U32 R1", "NOP", "NOP", "has IMAD.HI.U32 R1 at 0x40"},
        {"NOP", mma, "NOP", wide, "NOP", "at 0x90"},
        {"NOP", mma, "NOP", "NOP", wide, "at 0xc0"},
        {mma, "NOP", "NOP", "NOP", "NOP", "no loop of wgmma"},
    };
    if (RUN("sh", "-c", "command -v python3").out[0] == 0)
        test_skip("python3 is not installed");
    copy_project();
    for (size_t i = 0; i < MOE4_COUNT_OF(cases); i++) {
        const char *const *c = cases[i];
        const char *sass = test_format(listing, c[0], c[1], c[2], c[3], c[4]);
        test_write_file(test_format("%s/any.sass", project), sass, strlen(sass));
        check_says("scripts/gate/loops.py any.sass >bundle/loops.txt; status=$?; "
                   "cat bundle/loops.txt; exit $status",
                   i > 0, c[5]);
    }
    check_says("bundle/check.sh loops", 1, "s  FAILED");
    check_says("scripts/gate/loops.py /dev/null", MOE4_EXIT_BAD_INPUT, "FAILED: cuobjdump");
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
    check_says("echo >>kernels/layer/any.cu && make gpu-import", MAKE_FAILED, "other sources");
    CHECK_TEXT(shell("cat golden/data/goldens.json").out, "later\n");
    CHECK(!test_exists(test_format("%s/gpu.stamp", project)));
}
