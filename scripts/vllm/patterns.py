"""What `--only` and `--skip` mean, in the scripts that run or check many named jobs."""

import fnmatch
from collections.abc import Iterable


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def is_chosen(name: str, only: Iterable[str], skip: Iterable[str]) -> bool:
    return matches(name, only) and not matches(name, skip)
