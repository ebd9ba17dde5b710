#!/bin/bash
# The GPU tests of moe4.torch side by side, then each benchmark alone, within three minutes.
# MOE4_BUILD names the folder of libmoe4.so, if that is not build/.
cd "$(dirname "$0")/../.." || exit 2
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
export PYTHONPATH=python${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 TMPDIR=$scratch
export REQUIRE_GPU=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
lock=$scratch/lock
touch "$lock"

titles=() pids=()
start() {
    "${@:2}" >"$scratch/${#pids[@]}.log" 2>&1 &
    titles+=("$1") pids+=($!)
}

start_tests() {
    OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=${3:-1} start "$1 tests, $2" \
        flock --shared --close "$lock" timeout -k 1 140 \
        python3 -m pytest "tests/python/test_torch_$1.py" -m gpu -k "$2" -q --tb=short -rfE \
        --show-capture=no --disable-warnings -p no:cacheprovider --basetemp "$scratch/${#pids[@]}"
}

start_tests block "not compile"
start_tests block compile
start_tests model "not compile"
start_tests model compile 4
start_tests parallel nccl
# These prepare meanwhile, and measure once the others have let go of the lock.
speed=(timeout -k 1 175 python3 -m tools.serving.speed --lock "$lock")
start speed "${speed[@]}"
TORCHINDUCTOR_COMPILE_THREADS=8 start "speed --compile" "${speed[@]}" --compile

# A slow compiler must not keep the other benchmark from measuring.
until grep -qs '^prepared' "$scratch/6.log" || ! kill -0 "${pids[6]}" 2>/dev/null; do
    ((SECONDS < 145)) || kill "${pids[6]}"
    sleep 0.3
done

status=0
for job in "${!pids[@]}"; do
    wait "${pids[job]}"
    code=$?
    ((code)) && status=1
    printf '== %s: exit %d by %d s\n' "${titles[job]}" "$code" "$SECONDS"
    tail -c $((job == 5 ? 3000 : 1400)) "$scratch/$job.log"
    echo
done
exit "$status"
