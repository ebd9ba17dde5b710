#!/bin/sh
# Usage: report.sh BUILD. Writes BUILD/report from the counters in BUILD, and fails if a folder
# is under a threshold.
set -eu
lines=95 branches=85
report=$1/report

# A path that this processor cannot run would count against the thresholds.
unreachable='^$'
if ! grep -qw avx512bw /proc/cpuinfo; then
    unreachable='cpu/simd/.*_avx512.c'
    echo "This processor has no AVX-512, so $unreachable is not counted."
fi

rm -rf "$report"
mkdir -p "$report"
gcovr --config coverage/gcovr.cfg --root . --json "$report/counts.json" --txt "$report/lines.txt" \
    --html-details "$report/index.html" --xml "$report/cobertura.xml" "$1/obj"
echo "Reports: $report/index.html and $report/cobertura.xml"

status=0
for folder in checkpoint common cpu judge; do
    echo "$folder/ needs $lines% of lines and $branches% of branches:"
    gcovr --root . --add-tracefile "$report/counts.json" --filter "$folder/" \
        --exclude "$unreachable" --output "$report/$folder.txt" --print-summary \
        --fail-under-line $lines --fail-under-branch $branches || status=1
done
exit $status
