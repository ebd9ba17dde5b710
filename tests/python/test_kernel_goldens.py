"""The recipes of other projects' kernels, against digests of what those kernels returned."""

import collections
import json
import os
from pathlib import Path

import numpy as np
import pytest

from moe4._library import FOLDER
from scripts.kernels import goldens, predict
from scripts.kernels.cases import Case
from scripts.kernels.layers import Layer
from scripts.kernels.records import Record
from support import ROOT, run

GOLDENS = goldens.read(ROOT / "tests/data/kernel_goldens.txt")
QUICK_PRODUCTS = 40_000_000  # of one projection
slow = pytest.mark.skipif(not os.environ.get("SLOW"), reason="it takes minutes: SLOW=1 runs it")


def is_quick(golden: goldens.Golden) -> bool:
    _, top_k, hidden, intermediate = Layer(golden.case.layer).shape
    # Drawing a large layer takes as long as 16 tokens do.
    products = max(golden.case.tokens, 16) * top_k * hidden * intermediate
    # Humming's small calls have 200 tokens.
    return products <= QUICK_PRODUCTS * (2 if golden.case.kernel.startswith("humming") else 1)


def assert_held(chosen: list[goldens.Golden]) -> None:
    assert chosen
    for case, variant, inputs, y in sorted(chosen, key=lambda golden: golden.case.layer):
        assert goldens.digest(predict.given(case)) == inputs, f"{case.name} draws other inputs"
        assert goldens.digest(predict.hashes(case, variant)) == y, f"{variant} on {case.name}"


@pytest.mark.parametrize("kernel", sorted({g.case.kernel for g in GOLDENS if is_quick(g)}))
def test_small_calls_have_the_kernels_bits(kernel: str) -> None:
    assert_held([g for g in GOLDENS if g.case.kernel == kernel and is_quick(g)])


@slow
@pytest.mark.parametrize("layer", sorted({g.case.layer for g in GOLDENS if not is_quick(g)}))
def test_large_calls_have_the_kernels_bits(layer: str) -> None:
    assert_held([g for g in GOLDENS if g.case.layer == layer and not is_quick(g)])


def test_every_release_and_setting_has_a_quick_golden() -> None:
    held = collections.defaultdict(set)
    for golden in filter(is_quick, GOLDENS):
        recipe, *settings = golden.variant.split("+")
        held[recipe.removesuffix(".0")].update(settings)
    for kernel in json.loads(run(FOLDER / "moe4", "variants", "--json"))["kernels"]:
        for release in kernel["releases"]:
            recipe = f"{kernel['kernel']}@{release}"
            assert recipe in held and held[recipe] >= set(kernel["settings"]), kernel["name"]


def test_a_golden_is_never_replaced(tmp_path: Path) -> None:
    case, path = Case("deepgemm", "small-block", 1), tmp_path / "goldens.txt"
    first, second = (Record(case, "0.36.0", {}, {"y_hashes": np.array([n])}) for n in (1, 2))
    goldens.add(path, [first, first])
    with pytest.raises(SystemExit, match="other digests for deepgemm.small-block.1"):
        goldens.add(path, [second])
    assert [golden.y for golden in goldens.read(path)] == [goldens.digest([1])]
