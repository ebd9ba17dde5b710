"""Tests for other people's kernels: the judge as an assertion, and a fuzzer around it."""

from moe4.testing._case import Case
from moe4.testing._fuzz import fuzz, replay
from moe4.testing._judge import Judgement, Mismatch, assert_matches, judge

__all__ = ["Case", "Judgement", "Mismatch", "assert_matches", "fuzz", "judge", "replay"]

for _public in (Case, Judgement, Mismatch):
    _public.__module__ = __name__
