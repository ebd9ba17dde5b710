#!/usr/bin/env bash
# Usage: speed.sh RECORD OUT. Times a few layers with ./moe4, and writes their ratios to the floor
# to OUT. Fails if one is over 10% above this GPU's in RECORD, and exits with 77 if that has none.
set -euo pipefail
export LC_ALL=C
record=$1 out=$2

readonly LAYERS=('--shape qwen3 --tokens 1,64,1024,4096'
    '--shape qwen3 --variant w8a8 --tokens 1,4096'
    '--shape tp8 --block --tokens 1,256,4096')

if [[ $(head -n 1 "$record") != 'moe4-ratios 1' ]]; then
    echo "$record is damaged, or from a later moe4"
    exit 2
fi

# Bursts keep the power limit out of the times. With a fixed rate, the floor needs no cuBLAS.
ratios=$(for layer in "${LAYERS[@]}"; do
    read -ra options <<<"$layer"
    report=$(./moe4 bench "${options[@]}" --burst --dense-rate 790 --json) ||
        { echo "$report" >&2; exit 1; }
    awk -F '"' '
        $2 == "device" { gpu = $4 }
        $2 == "name" { name = $4 }
        $2 ~ /^(block_)?over_floor$/ && $3 !~ /null/ {
            printf "%s%s %.3f %s\n", name, $2 ~ /block/ ? "/block" : "", substr($3, 2), gpu
            found = 1
        }
        END { if (!found) { print "moe4 bench gave no ratio" >"/dev/stderr"; exit 1 } }
    ' <<<"$report" || exit 1
done)
printf '%s\n' 'moe4-ratios 1' "$ratios" >"$out"

awk -v most=1.1 '
    FNR == 1 { next }
    { name = $1; ratio = $2; sub(/^[^ ]+ [^ ]+ /, "") }
    NR == FNR { recorded[$0, name] = ratio + 0; has_record[$0] = 1; next }
    !has_record[$0] { unknown = $0; print name, ratio; next }
    {
        was = recorded[$0, name]
        verdict = was <= 0 ? "FAILED: not recorded" : ratio > most * was ? "FAILED: slower" : "ok"
        failed += verdict != "ok"
        printf "%-40s %6.3f, recorded %6.3f  %s\n", name, ratio, was, verdict
    }
    END {
        if (unknown) { print "no ratios are recorded for " unknown; exit 77 }
        exit failed > 0
    }' "$record" "$out"
