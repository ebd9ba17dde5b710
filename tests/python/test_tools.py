"""The scripts in tools/python, and the manual."""

import re
import runpy
import sys

import pytest
import torch

import moe4
from support import ROOT

CHECKS = runpy.run_path(str(ROOT / "tools/python/check_gpu.py"))


def test_the_gpu_check_calls_every_operator():
    functions = [getattr(call, "func", call) for call, _ in CHECKS["operator_calls"]()]
    assert sorted(function.__name__ for function in functions) == sorted(moe4.ops.__all__)


def test_the_gpu_check_sees_the_sign_of_a_zero():
    with pytest.raises(AssertionError, match="result 1 is not the oracle's"):
        CHECKS["expect_same"](
            "zeros", torch.zeros(2, 1).unbind(), torch.tensor([[0], [-0.0]]).unbind()
        )


@pytest.mark.gpu
@pytest.mark.parametrize("check", CHECKS["ANYWHERE"] + CHECKS["ON_CUDA"])
def test_cuda_tensors_give_the_oracles_bits(check):
    assert check("cuda:0") > 0


def test_the_host_time_benchmark_prints_every_call(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["host_time.py", "--device", "cpu", "--batches", "1"])
    runpy.run_path(str(ROOT / "tools/python/host_time.py"), run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    calls = ("forward", "block", "combine")
    assert [row[:2] for row in rows] == [[kind, c] for kind in ("PyTorch", "NumPy") for c in calls]


def test_the_manuals_examples_run(monkeypatch):
    monkeypatch.chdir(ROOT)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    names = {}
    exec("\n".join(examples), names)
    assert names["stages"]["y"].shape == (4, 64) and "my_moe" in names
