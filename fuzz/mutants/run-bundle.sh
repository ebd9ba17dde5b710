#!/bin/sh
# Runs the bundled mutants on this machine's GPU. It needs Python 3.10 and compute-sanitizer.
# Usage: run.sh RESULTS.json [--jobs N] [--without CHECK] [NAME...]
set -eu

if [ $# = 0 ]; then
    echo "usage: $0 RESULTS.json [--jobs N] [--without CHECK] [NAME...]" >&2
    exit 2
fi
results=$(realpath "$1")
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 -W ignore -m tarfile -e "$(dirname "$0")/mutants.tar.xz" "$work"
cd "$work"
PATH=$PATH:/usr/local/cuda/bin python3 -Su -m fuzz.mutants run-bundle --results "$results" "$@"
