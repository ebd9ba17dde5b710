#!/bin/sh
# Usage: report.sh BUILD. Writes BUILD/report from the counters in BUILD, and fails if common/ or
# cpu/ is under a threshold.
set -eu
lines=95 branches=85
report=$1/report

rm -rf "$report"
mkdir -p "$report"
gcovr --config coverage/gcovr.cfg --root . --json "$report/counts.json" --txt "$report/lines.txt" \
    --html-details "$report/index.html" --xml "$report/cobertura.xml" "$1/obj"
echo "Reports: $report/index.html and $report/cobertura.xml"

status=0
for folder in common cpu; do
    echo "$folder/ needs $lines% of lines and $branches% of branches:"
    gcovr --root . --add-tracefile "$report/counts.json" --filter "$folder/" --output /dev/null \
        --print-summary --fail-under-line $lines --fail-under-branch $branches || status=1
done
exit $status
