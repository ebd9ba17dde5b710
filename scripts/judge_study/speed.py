"""Time the judge as it tries every recipe on 64 tokens of a layer with Qwen3-30B-A3B's sizes.
docs/speed.md has the results."""

import argparse
import re
import time
from collections.abc import Callable
from dataclasses import replace

import torch

import moe4
from moe4.testing import judge

TOKENS, TOP_K, EXPERTS, HIDDEN, INTERMEDIATE = 64, 8, 128, 2048, 768


def codes(rows: int, columns: int, limit: int = 256) -> torch.Tensor:
    """Each expert has its own memory, but they repeat one matrix's rows, which is quicker."""
    drawn = torch.randint(limit, (rows + EXPERTS, columns), dtype=torch.uint8)
    return torch.stack([drawn[expert : expert + rows] for expert in range(EXPERTS)])


def in_e4m3(rows: int, columns: int) -> torch.Tensor:
    drawn = (100 * torch.randn(rows + EXPERTS, columns)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return torch.stack([drawn[expert : expert + rows] for expert in range(EXPERTS)])


def bf16(rows: int, columns: int) -> moe4.Bank:
    drawn = (torch.randn(rows + EXPERTS, columns) / columns**0.5).bfloat16()
    return moe4.Bank("bf16", torch.stack([drawn[e : e + rows] for e in range(EXPERTS)]))


def fp8(rows: int, columns: int) -> moe4.Bank:
    scales = (1 + torch.rand(EXPERTS, rows // 128, columns // 128)) / 150 / columns**0.5
    return moe4.Bank("fp8", in_e4m3(rows, columns), scales)


def nvfp4(rows: int, columns: int) -> moe4.Bank:
    return moe4.Bank(
        "nvfp4",
        codes(rows, columns // 2),
        0x68 + codes(rows, columns // 16, 17),
        global_scales=torch.linspace(1, 2, EXPERTS) / 660 / columns**0.5,
        input_scales=torch.linspace(0.004, 0.008, EXPERTS),
    )


KERNELS: dict[str, Callable[[int, int], moe4.Bank]] = {
    "vllm_triton_bf16": bf16,
    "vllm_triton_fp8_block": fp8,
    "vllm_marlin": nvfp4,
    "blackwell_w4a4": nvfp4,
}


def time_kernel(name: str, has_routes: bool) -> None:
    shapes = (INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
    gate, up, down = (KERNELS[name](*shape) for shape in shapes)
    logits = moe4.Bank("bf16", (torch.randn(EXPERTS, HIDDEN) / HIDDEN**0.5).bfloat16())
    layer = moe4.Layer(gate, up, down, router=moe4.Router(logits, TOP_K, normalize=True))
    x = torch.randn(TOKENS, HIDDEN).bfloat16()
    routes = layer.route(x)
    y, faulty = (
        moe4.Layer(gate, each, down, variant=name).forward(x, *routes)
        for each in (up, replace(up, weights=gate.weights))
    )
    flipped = y.clone()
    flipped.view(torch.int16)[TOKENS // 2, 0] ^= 1
    candidates = {
        "its own": y,
        "one bit off": flipped,
        "no recipe's": (y * (1 + 0.002 * torch.randn(y.shape))).bfloat16(),
        "an unknown fault": faulty,
    }
    for label, candidate in candidates.items():
        wall, cpu = time.perf_counter(), time.process_time()
        summary = judge(candidate, layer, x, *routes if has_routes else ()).text.splitlines()[0]
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        print(f"{name:23}{label:17}{wall:8.1f}{cpu:8.1f}  {summary[:60]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the kernels' names")
    parser.add_argument("--no-routes", action="store_true", help="leave them to the router")
    options = parser.parse_args()
    print(f"{'kernel':23}{'y':17}{'seconds':>8}{'of CPU':>8}  verdict")
    for name in KERNELS:
        if re.search(options.only, name):
            torch.manual_seed(0)
            time_kernel(name, not options.no_routes)


if __name__ == "__main__":
    main()
