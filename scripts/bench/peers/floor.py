"""The floor of `moe4 bench`, which this runs. With FP8 activations it counts cuBLAS's FP8 rate."""

import json
import subprocess
import sys
from functools import cache, partial
from typing import Any

import torch

from ..timing import microseconds
from .work import Shape

INCLUDES = "reading the experts used, or their products at cuBLAS's dense rate"
SIDE = 8192


@cache
def dense_fp8_teraflops() -> float:
    a, b = (torch.randn(2, SIDE, SIDE, device="cuda") * 64).to(torch.float8_e4m3fn)
    one = torch.ones((), device="cuda")
    options: dict[str, Any] = dict(out_dtype=torch.bfloat16, use_fast_accum=True)
    product = partial(torch._scaled_mm, a, b.T, one, one, **options)
    return 2 * SIDE**3 / microseconds([product] * 2) / 1e6


def bench_report(shape: Shape, token_counts: list[int]) -> dict[str, Any]:
    options = [f"--experts={shape.experts}", f"--top-k={shape.top_k}", f"--format={shape.format}"]
    options += [f"--hidden={shape.hidden}", f"--intermediate={shape.intermediate}"]
    options += ["--tokens", ",".join(map(str, token_counts))]
    if shape.has_fp8_inputs:
        options += ["--dense-rate", f"{dense_fp8_teraflops():.0f}"]
    command = [sys.executable, "-m", "moe4", "bench", "--json", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    report: dict[str, Any] = json.loads(done.stdout or "{}")
    if not report.get("dense_teraflops"):
        raise RuntimeError(done.stderr)
    return report
