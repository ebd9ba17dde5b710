"""Helpers of several test files."""

import os
import re
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
BUILD = os.environ.get("MOE4_BUILD", "build")


def to_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    raw = tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return raw.view(getattr(ml_dtypes, name, name)).reshape(tensor.shape)


def same_bits(first, second):
    """Of tensors on any device, or NumPy arrays."""
    first, second = (a if isinstance(a, np.ndarray) else to_numpy(a) for a in (first, second))
    return first.shape == second.shape and first.tobytes() == second.tobytes()


def run(*command, status=0, env=None, **options):
    """What it printed. It sees no checkout, and no make above it."""
    hidden = ("MAKEFLAGS", "MAKELEVEL", "MOE4_BUILD", "MOE4_ROOT", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    done = subprocess.run(
        list(map(str, command)),
        env=environment | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def make(*arguments, **options):
    """With the settings of the make that started the tests, so that nothing is built again."""
    if "MAKELEVEL" not in os.environ:
        pytest.skip("it needs the build's settings: `make test-python` runs it")
    settings = "".join(os.environ.get("MAKEFLAGS", "").partition(" -- ")[1:])
    return run(
        "make", f"BUILD={BUILD}", *arguments, cwd=ROOT, env={"MAKEFLAGS": settings}, **options
    )


def exports(library):
    return {line.split()[-1] for line in run("nm", "-D", "--defined-only", library).splitlines()}


def dynamic_entries(library, tag):
    return re.findall(rf"\({tag}\).*\[(.*)\]", run("readelf", "-d", library))
