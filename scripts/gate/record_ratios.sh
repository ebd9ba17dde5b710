#!/usr/bin/env bash
# Usage: record_ratios.sh ARCHIVE DIGEST. Replaces one GPU's recorded ratios to the floor with those
# that check.sh measured on the sources whose digest is DIGEST.
set -euo pipefail
archive=$1 digest=$2 record=scripts/gate/ratios.txt

refuse() {
    echo "gpu-ratios: $1. Nothing was recorded." >&2
    exit 2
}

manifest=$(tar -xzOf "$archive" ./manifest 2>/dev/null) ||
    refuse "$archive is missing, damaged, or not from check.sh"
grep -qxF "digest $digest" <<<"$manifest" ||
    refuse "$archive comes from other sources or flags of the GPU path than these"
measured=$(tar -xzOf "$archive" ./ratios.txt 2>/dev/null) ||
    refuse "$archive has no ratios, since the step 'speed' did not time every layer"
for first in "${measured%%$'\n'*}" "$(head -n 1 $record)"; do
    [[ $first == 'moe4-ratios 1' ]] ||
        refuse "the ratios of $archive or $record are damaged, or from a later moe4"
done

lines=$(tail -n +2 <<<"$measured")
gpu=$(head -n 1 <<<"$lines" | cut -d ' ' -f 3-)
{
    GPU=$gpu awk '{ gpu = $0; sub(/^[^ ]+ [^ ]+ /, "", gpu) } gpu != ENVIRON["GPU"]' $record
    echo "$lines"
} >$record.part
mv $record.part $record
cat -v <<<"$lines"
echo "Wrote $record. Commit it."
