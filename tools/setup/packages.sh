#!/bin/sh
# Installs the Debian or Ubuntu packages that are missing, and says which.
# NO_INSTALL=1 only prints the command.
set -eu

build='gcc g++ make libc6-dev pkg-config libjansson-dev libopenblas-dev libxxhash-dev zlib1g-dev'
tests="$build libcunit1-dev libmpfr-dev"
case ${1:-} in
build) wanted=$build ;;
bundle) wanted="$tests gcovr" ;;
test) wanted="$tests clang libomp-dev" ;;
ci) wanted="$tests clang libomp-dev libclang-rt-dev clang-format clang-tidy gcovr git patch
            python3-venv shellcheck" ;;
*)
    echo "usage: $0 build|bundle|test|ci" >&2
    exit 2
    ;;
esac

if ! command -v apt-get >/dev/null || ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu, so nothing is installed. moe4 needs what these are there:"
    echo "  $wanted"
    exit 0
fi

missing=
for package in $wanted; do
    dpkg-query -W -f '${Status}\n' "$package" 2>/dev/null | grep -q ' installed$' ||
        missing="$missing $package"
done
[ -n "$missing" ] || exit 0

sudo=
[ "$(id -u)" = 0 ] || sudo='sudo '
command="${sudo}apt-get update -qq && ${sudo}env DEBIAN_FRONTEND=noninteractive"
command="$command apt-get install -y -qq --no-install-recommends$missing"

echo "Missing packages:$missing"
if [ "${NO_INSTALL:-0}" != 0 ]; then
    printf 'Install them with:\n  %s\n' "$command"
    exit 0
fi
echo "Installing them (NO_INSTALL=1 would only print the command)."
if ! sh -c "$command"; then
    printf 'The packages could not be installed. The command was:\n  %s\n' "$command" >&2
    exit 1
fi
