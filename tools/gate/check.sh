#!/usr/bin/env bash
# Checks moe4 on this machine's GPU. It lives in the bundle, and needs no make, git or network.
set -uo pipefail

readonly REQUIRED=(memcheck racecheck initcheck verify tests goldens fuzz coverage)
# The steps of a wave run at the same time. Processes take turns on a GPU, so the steps that make
# many small calls are kept apart from those whose kernels run long.
readonly WAVES=('record' 'memcheck racecheck initcheck verify' 'tests goldens' 'fuzz' 'coverage' 'bench')
readonly ARCHIVE=moe4-results.tar.gz REAL=tests/data/granite

: "${STEP_SECONDS:=300}" "${FUZZ_CASES:=20000}" "${TEST_SHARDS:=4}" "${BENCH_OPTIONS:=}"

usage() {
    cat <<END
Usage: $0 [--out FOLDER] [STEP...]

Runs the steps, and leaves FOLDER/$ARCHIVE for 'make gpu-import', also after a
failure. The archive has a stamp if every required step ran and passed.

Required steps, the default, also called 'all':
  ${REQUIRED[*]}
Other steps:
  record   first record the goldens that are missing
  bench    last, run the benchmark on an idle GPU

Environment:
  STEP_SECONDS=$STEP_SECONDS    the time limit of each step
  FUZZ_CASES=$FUZZ_CASES    the fuzz budget
  TEST_SHARDS=$TEST_SHARDS       how many processes share the tests
  BENCH_OPTIONS       more options for 'moe4 bench'

Example:
  FUZZ_CASES=100000 $0 --out /tmp/results record all bench
END
}

# ---- Steps. Each runs in the bundle's folder, in a process of its own. ----

# Reads the output of `moe4-tests --kernels`, from one run or several.
require_every_kernel() {
    awk '$1 == "kernel" { count = $2; sub(/^kernel [0-9]+ /, ""); launches[$0] += count }
         END {
             for (name in launches) {
                 kernels++
                 if (!launches[name]) { print "never launched: " name; missed++ }
             }
             print kernels - missed " of " kernels + 0 " kernels were launched"
             exit !kernels || missed
         }' "$@"
}

sanitize() {
    local tool=$1 sanitizer
    shift
    sanitizer=$(PATH=$PATH:/usr/local/cuda/bin command -v compute-sanitizer) ||
        { echo 'compute-sanitizer is not installed'; return 1; }
    "$sanitizer" --tool "$tool" --error-exitcode 1 --print-limit 20 "$@" \
        ./moe4-tests --kernels gpu_sample/ | tee "$SCRATCH/$tool" &&
        require_every_kernel "$SCRATCH/$tool"
}

step_memcheck() { sanitize memcheck --leak-check full; }
step_racecheck() { sanitize racecheck; }
step_initcheck() { sanitize initcheck; }

step_record() {
    ./moe4 golden record --set golden/data
}

step_verify() {
    local status=0 shape
    for shape in gemma4 qwen3; do
        ./moe4 verify --shape "$shape" --tokens 1,4,16,64,256,1024,4096,8192 || status=1
    done
    ./moe4 verify "$REAL/checkpoint" --layer all --input "$REAL/input.safetensors" || status=1
    return $status
}

step_tests() {
    local status=0 shard processes=()
    for ((shard = 0; shard < TEST_SHARDS; shard++)); do
        ./moe4-tests --kernels --shard "$shard/$TEST_SHARDS" >"$RESULTS/logs/tests-$shard.log" 2>&1 &
        processes+=($!)
    done
    for shard in "${!processes[@]}"; do
        wait "${processes[shard]}" || { echo "shard $shard ended with status $?"; status=1; }
    done
    grep -hvE '^(ok|kernel) ' "$RESULTS"/logs/tests-*.log
    return $status
}

step_goldens() {
    ./moe4 golden check --device gpu && ./moe4 golden check --device cpu
}

step_fuzz() {
    ./moe4 fuzz --device gpu --cases "$FUZZ_CASES" --save "$RESULTS/fuzz"
}

# The counters of gpu/ are read at import, where gcov is the compiler's own.
step_coverage() {
    require_every_kernel "$RESULTS"/logs/tests-*.log
}

step_bench() {
    local options
    read -ra options <<<"$BENCH_OPTIONS"
    env -u OMP_WAIT_POLICY ./moe4 bench "${options[@]}"
}

# ---- Running them ----

has() {
    [[ " ${*:2} " == *" $1 "* ]]
}

start_step() {
    # shellcheck disable=SC2016 # the inner shell expands them
    timeout --kill-after 5 "$STEP_SECONDS" bash -c \
        'bash ./check.sh --step "$1"; status=$?; echo $SECONDS >"$SCRATCH/$1.seconds"; exit $status' \
        _ "$1" >"$RESULTS/logs/$1.log" 2>&1 </dev/null &
    running[$1]=$!
}

finish_step() {
    local step=$1 verdict=passed seconds=$STEP_SECONDS
    wait "${running[$step]}" || verdict=FAILED
    unset "running[$step]"
    if [[ -f $SCRATCH/$step.seconds ]]; then
        seconds=$(<"$SCRATCH/$step.seconds")
    else
        verdict='FAILED (out of time)'
    fi
    printf '%-10s %4d s  %s\n' "$step" "$seconds" "$verdict" | tee -a "$RESULTS/summary"
    if [[ $verdict == passed ]]; then
        passed+=("$step")
        [[ $step != bench ]] || cat "$RESULTS/logs/bench.log"
    else
        failed+=("$step")
        tail -n 20 "$RESULTS/logs/$step.log" | cut -c 1-200 | sed 's/^/    /'
    fi
}

run_wave() {
    local step started=()
    for step in $1; do
        if has "$step" "${steps[@]}"; then
            start_step "$step"
            started+=("$step")
        fi
    done
    for step in "${started[@]}"; do
        finish_step "$step"
    done
}

write_stamp() {
    local step
    for step in "${REQUIRED[@]}"; do
        has "$step" "${passed[@]}" || { echo "No stamp: '$step' has not passed."; return; }
    done
    printf '%s\n' 'moe4-stamp 1' "digest $digest" "gpu $gpu" "date $(date -u +%F)" \
        "steps ${REQUIRED[*]}" "fuzz_cases $FUZZ_CASES" >"$RESULTS/gpu.stamp"
    echo 'Every required step passed: the archive has the stamp.'
}

pack() {
    ((${#running[@]} == 0)) || kill "${running[@]}"
    wait
    cp -r golden/data "$RESULTS/goldens"
    tar -czf "$out/$ARCHIVE.part" -C "$RESULTS" . && mv "$out/$ARCHIVE.part" "$out/$ARCHIVE" ||
        exit 2
    rm -rf "$SCRATCH"
    echo "Wrote $out/$ARCHIVE after $SECONDS s."
}

parse_arguments() {
    while (($#)); do
        case $1 in
        -h | --help) usage; exit 0 ;;
        --out) out=${2:-}; shift $(($# > 1)) ;;
        all) steps+=("${REQUIRED[@]}") ;;
        coverage) steps+=(tests coverage) ;;
        *)
            has "$1" "${WAVES[@]}" || { echo "$0: no step '$1'; try --help" >&2; exit 2; }
            steps+=("$1")
            ;;
        esac
        shift
    done
    ((${#steps[@]})) || steps=("${REQUIRED[@]}")
    local setting
    for setting in STEP_SECONDS FUZZ_CASES TEST_SHARDS; do
        [[ ${!setting} =~ ^[1-9][0-9]*$ ]] ||
            { echo "$0: $setting must be a positive whole number" >&2; exit 2; }
    done
}

main() {
    local out=. steps=() passed=() failed=() digest gpu wave
    local -A running=()
    parse_arguments "$@"
    mkdir -p "$out" && out=$(cd "$out" && pwd) && cd "$(dirname "$0")" || exit 2
    rm -f "$out/$ARCHIVE"
    SCRATCH=$(mktemp -d) || exit 2
    export SCRATCH RESULTS=$SCRATCH/results MOE4_ROOT=$PWD MOE4_SHARED=$PWD/shared REQUIRE_GPU=1
    export GCOV_PREFIX=$RESULTS/coverage GCOV_PREFIX_STRIP=999 OMP_WAIT_POLICY=passive
    mkdir -p "$RESULTS/logs" && cp -r coverage goldens.base "$RESULTS/" || exit 2
    trap pack EXIT
    trap 'exit 1' INT TERM HUP

    digest=$(./moe4 --version | sed -n 's/^GPU path: //p') || exit 2
    printf '%s\n' 'moe4-results 1' "digest $digest" >"$RESULTS/manifest"
    gpu=$(timeout 60 ./moe4-tests --gpu) || exit 3
    echo "Checking $gpu"
    for wave in "${WAVES[@]}"; do
        run_wave "$wave"
    done
    write_stamp
    exit $((${#failed[@]} > 0))
}

if [[ ${1:-} == --step ]]; then
    "step_$2"
else
    main "$@"
fi
