"""Gates a PyTorch MoE with moe4's fuzzer, and shows it catching a planted fault.

pytest examples/gate_pytorch_moe.py     # or: python examples/gate_pytorch_moe.py
"""

import functools
import tempfile
from pathlib import Path

import torch
from torch.nn.functional import silu

from moe4.testing import Case, Mismatch, fuzz, replay

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def my_moe(case: Case, capacity: int | None = None) -> torch.Tensor:
    """The code under test. The fault to plant: an expert drops its routes past `capacity`."""
    gate, up, down = (weights.bfloat16() for weights in case.dequantized())
    y = torch.zeros_like(case.x, dtype=torch.float32)
    for expert in range(case.experts):
        tokens, slots = (index[:capacity] for index in torch.where(case.ids == expert))
        x = case.x[tokens]
        d = (silu(x @ gate[expert].T) * (x @ up[expert].T)) @ down[expert].T
        y.index_add_(0, tokens, d * case.weights[tokens, slots, None])
    return y.bfloat16()


def test_my_moe() -> None:
    fuzz(my_moe, device=DEVICE, cases=30)


def test_a_planted_fault_is_caught(tmp_path: Path) -> None:
    try:
        fuzz(functools.partial(my_moe, capacity=32), device=DEVICE, folder=tmp_path)
    except Mismatch as mismatch:
        print(mismatch)
        # The saved case is a regression test, which the repaired code passes.
        assert mismatch.path
        replay(mismatch.path, my_moe, device=DEVICE)
    else:
        raise AssertionError("the planted fault went unseen")


if __name__ == "__main__":
    test_my_moe()
    print("The correct MoE passes. With the planted fault:\n")
    with tempfile.TemporaryDirectory() as folder:
        test_a_planted_fault_is_caught(Path(folder))
