#!/usr/bin/env bash
# Checks moe4 on this machine's GPU. It lives in the bundle, and needs no make, git or network.
set -uo pipefail

readonly REQUIRED=(loops memcheck racecheck initcheck verify tests goldens alone fuzz coverage speed)
# The steps of a wave run at the same time. Processes take turns on a GPU, so the steps that make
# the most calls run alone.
readonly WAVES=('record loops' goldens 'memcheck racecheck initcheck verify' tests 'alone coverage'
    fuzz speed)
readonly ARCHIVE=moe4-results.tar.gz REAL=tests/data/granite NO_RECORD=77

: "${STEP_SECONDS:=300}" "${FUZZ_EACH:=1000}" "${TEST_SHARDS:=4}"
: "${FUZZ_OPTIONS:=}" "${BENCH_OPTIONS:=}"

usage() {
    cat <<END
Usage: $0 [--out FOLDER] [STEP...]

Runs the steps, and leaves FOLDER/$ARCHIVE for 'make gpu-import', also after a
failure or an interrupt. The archive has a stamp if every required step ran and passed,
though 'speed' is skipped on a GPU that has no recorded ratios.

Required steps, the default, also called 'all':
  ${REQUIRED[*]}
Other steps:
  record   record the goldens that are missing, before they are checked
  bench    last, run the benchmark on an idle GPU

Environment:
  STEP_SECONDS=$STEP_SECONDS    the time limit of each step
  FUZZ_EACH=$FUZZ_EACH      the fuzz cases of each combination of operator and types
  FUZZ_OPTIONS        more options for 'moe4 fuzz'
  TEST_SHARDS=$TEST_SHARDS       how many processes share the tests, and racecheck's
  BENCH_OPTIONS       more options for 'moe4 bench'

Example:
  FUZZ_OPTIONS='--seed 7 --seconds 60' $0 --out /tmp/results record all bench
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

wait_for_all() {
    local status=0 process
    for process; do
        wait "$process" || { echo "a process ended with status $?"; status=1; }
    done
    return $status
}

# Usage: in_shards NAME COUNT COMMAND..., where the command ends in the test program's arguments.
in_shards() {
    local name=$1 count=$2 shard processes=() status=0
    for ((shard = 0; shard < count; shard++)); do
        "${@:3}" --kernels --shard "$shard/$count" >"$RESULTS/logs/$name-$shard.log" 2>&1 &
        processes+=($!)
    done
    wait_for_all "${processes[@]}" || status=1
    grep -hvE '^(ok|kernel) ' "$RESULTS/logs/$name"-*.log
    return $status
}

sanitize() {
    local tool=$1 shards=$2 sanitizer
    sanitizer=$(PATH=$PATH:/usr/local/cuda/bin command -v compute-sanitizer) ||
        { echo 'compute-sanitizer is not installed'; return 1; }
    in_shards "$tool" "$shards" "$sanitizer" --tool "$tool" --error-exitcode 1 --print-limit 20 \
        "${@:3}" ./moe4-tests gpu_sample/ && require_every_kernel "$RESULTS/logs/$tool"-*.log
}

step_memcheck() { sanitize memcheck 1 --leak-check full; }
step_racecheck() { sanitize racecheck "$TEST_SHARDS"; }
step_initcheck() { sanitize initcheck 1; }

step_record() {
    ./moe4 golden record --set golden/data
}

step_verify() {
    local status=0 shape processes=()
    for shape in gemma4 qwen3; do
        ./moe4 verify --shape "$shape" --tokens 1,4,16,64,256,1024,4096,8192 \
            >"$RESULTS/logs/verify-$shape.log" 2>&1 &
        processes+=($!)
    done
    ./moe4 verify "$REAL/checkpoint" --layer all --input "$REAL/input.safetensors" || status=1
    wait_for_all "${processes[@]}" || status=1
    grep -HE 'FAILED|^OK|^moe4:' "$RESULTS"/logs/verify-*.log | sed 's|^[^:]*/||'
    return $status
}

# The other GPU tests have steps of their own.
step_tests() {
    in_shards tests "$TEST_SHARDS" ./moe4-tests --gpu-tests --except gpu_goldens/ \
        --except gpu_alone/
}

step_alone() {
    MOE4_GPU_ALONE=1 ./moe4-tests gpu_alone/
}

step_goldens() {
    ./moe4 golden check --device gpu
}

# The counters of gpu/ are read at import, where gcov is the compiler's own.
step_coverage() {
    require_every_kernel "$RESULTS"/logs/tests-*.log
}

step_fuzz() {
    local options
    read -ra options <<<"$FUZZ_OPTIONS"
    OMP_NUM_THREADS=$CORES ./moe4 fuzz --cases-each "$FUZZ_EACH" --keep-going "${options[@]}" \
        --device gpu --save "$RESULTS/fuzz"
}

# They were read when the bundle was made, since this machine may lack cuobjdump.
step_loops() {
    cat loops.txt && grep -q '^OK' loops.txt
}

step_speed() {
    OMP_NUM_THREADS=$CORES bash ./speed.sh ratios.txt "$RESULTS/ratios.txt"
}

step_bench() {
    local options
    read -ra options <<<"$BENCH_OPTIONS"
    OMP_NUM_THREADS=$CORES ./moe4 bench "${options[@]}"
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
    local step=$1 verdict=FAILED seconds=$STEP_SECONDS
    wait "${running[$step]}"
    case $step:$? in
    *:0) verdict=passed ;;
    "speed:$NO_RECORD") verdict="skipped ($(tail -n 1 "$RESULTS/logs/speed.log"))" ;;
    esac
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
    elif [[ $verdict == skipped* ]]; then
        skipped+=("$step")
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
    # Now too, since nothing can be written after a SIGKILL.
    ((${#started[@]} == 0)) || write_archive
}

write_stamp() {
    local step cases ran=()
    for step in "${REQUIRED[@]}"; do
        has "$step" "${skipped[@]}" && continue
        has "$step" "${passed[@]}" || { echo "No stamp: '$step' has not passed."; return; }
        ran+=("$step")
    done
    # FUZZ_OPTIONS may have ended it short of the budget.
    cases=$(sed -nE 's/^([0-9]+) cases? in .*/\1/p' "$RESULTS/logs/fuzz.log")
    printf '%s\n' 'moe4-stamp 1' "digest $digest" "gpu $gpu" "date $(date -u +%F)" \
        "steps ${ran[*]}" ${skipped:+"skipped ${skipped[*]}"} "fuzz_cases ${cases:-unknown}" \
        ${FUZZ_OPTIONS:+"fuzz_options $FUZZ_OPTIONS"} >"$RESULTS/gpu.stamp"
    write_archive &&
        echo "Every required step passed${skipped:+" but '${skipped[*]}'"}: the archive has the stamp."
}

write_archive() {
    rm -rf "$RESULTS/goldens" && cp -r golden/data "$RESULTS/goldens" &&
        tar -czf "$out/$ARCHIVE.part" -C "$RESULTS" . && mv "$out/$ARCHIVE.part" "$out/$ARCHIVE"
}

finish() {
    local step
    trap '' INT TERM HUP PIPE # a second signal must not cost the archive
    for step in "${!running[@]}"; do
        if kill "${running[$step]}" 2>/dev/null; then
            printf '%-10s %6s  %s\n' "$step" - 'FAILED (interrupted)' >>"$RESULTS/summary"
        else
            finish_step "$step"
        fi
    done
    wait
    write_archive || exit 2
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
            has "$1" "${WAVES[@]}" bench || { echo "$0: no step '$1'; try --help" >&2; exit 2; }
            steps+=("$1")
            ;;
        esac
        shift
    done
    ((${#steps[@]})) || steps=("${REQUIRED[@]}")
    local setting
    for setting in STEP_SECONDS FUZZ_EACH TEST_SHARDS; do
        [[ ${!setting} =~ ^[1-9][0-9]*$ ]] ||
            { echo "$0: $setting must be a positive whole number" >&2; exit 2; }
    done
}

# Several oracles run at once, so each gets some of the cores. Results of hundreds of MB come and go,
# so freed memory is kept, not faulted in again.
share_the_machine() {
    CORES=$(nproc)
    export CORES OMP_NUM_THREADS=$(((CORES + 2) / 3))
    export MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=$((1 << 32))
}

main() {
    local out=. steps=() passed=() skipped=() failed=() digest gpu wave
    local -A running=()
    parse_arguments "$@"
    mkdir -p "$out" && out=$(cd "$out" && pwd) && cd "$(dirname "$0")" || exit 2
    rm -f "$out/$ARCHIVE"
    SCRATCH=$(mktemp -d) || exit 2
    export SCRATCH RESULTS=$SCRATCH/results MOE4_ROOT=$PWD REQUIRE_GPU=1
    export GCOV_PREFIX=$RESULTS/coverage GCOV_PREFIX_STRIP=999
    share_the_machine
    mkdir -p "$RESULTS/logs" && cp -r coverage goldens.base "$RESULTS/" || exit 2
    trap finish EXIT
    trap 'exit 1' INT TERM HUP PIPE

    digest=$(./moe4 --version | sed -n 's/^GPU path: //p') || exit 2
    printf '%s\n' 'moe4-results 1' "digest $digest" >"$RESULTS/manifest"
    gpu=$(timeout 60 ./moe4-tests --gpu) || exit 3
    echo "Checking $gpu"
    for wave in "${WAVES[@]}"; do
        run_wave "$wave"
    done
    write_stamp
    run_wave bench
    exit $((${#failed[@]} > 0))
}

if [[ ${1:-} == --step ]]; then
    "step_$2"
else
    main "$@"
fi
