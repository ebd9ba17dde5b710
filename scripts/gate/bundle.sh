#!/usr/bin/env bash
# Usage: bundle.sh PROGRAMS BUNDLE NOTES... Makes the folder BUNDLE from the programs and loops.txt
# in the folder PROGRAMS, their gcov NOTES, and the files that they read.
set -euo pipefail
programs=$1 bundle=$2 notes=("${@:3}")

rm -rf "$bundle"
mkdir -p "$bundle"/{coverage,golden/data}
strip -o "$bundle/moe4" "$programs/moe4"
strip -o "$bundle/moe4-tests" "$programs/moe4-tests"
cp scripts/gate/{check.sh,speed.sh,ratios.txt} "$programs/loops.txt" "$bundle/"
cp "${notes[@]}" "$bundle/coverage/"
find fuzz/cases golden/data tests/data -type f -exec cp --parents -t "$bundle" {} +
# So that the import can tell whether the goldens were changed meanwhile.
(cd "$bundle" && find golden/data -type f -exec sha256sum {} + >goldens.base)

echo "Made $bundle ($(du -sm "$bundle" | cut -f 1) MB). Copy it to the GPU's machine, run its"
echo "check.sh there, and give the archive to 'make gpu-import ARCHIVE=moe4-results.tar.gz'."
