"""Hold vLLM's FP8 kernels to the judge's bounds on the trained layers, which take them in turn.
Their recipes compute y, and a factor hides its bits. docs/evidence.md has the results. The exit
code is 1 if a correct y was called wrong, or an expert's scale that is 5% off was not named."""

import argparse
import random
import re
import sys
from dataclasses import replace
from typing import Any, NamedTuple

import granite
import layers
import torch
from engines import Kernel
from torch import Tensor

import moe4
from moe4.testing import judge

NEARLY_ONE, FAULT = 1 + 2**-20, 1.05


class Recipe(NamedTuple):
    name: str
    block: tuple[int, int]  # a scale's rows and columns, 0 for all of them
    scaling: Any = "group"


RECIPES = (
    Recipe("vllm_triton_fp8_block", (128, 128)),
    Recipe("vllm_triton_fp8_block@0.26+f32_scales+swap", (128, 128)),
    Recipe("vllm_deep_gemm", (128, 128)),
    Recipe("vllm_triton_fp8_channel", (1, 0), "token"),
    Recipe("vllm_triton_fp8_tensor", (0, 0), "static"),
    Recipe("vllm_triton_fp8_tensor@0.36+dynamic", (0, 0), "token"),
)


def bank_of(weights: Tensor, input_scales: Tensor, recipe: Recipe) -> moe4.Bank:
    rows, columns = (a or b for a, b in zip(recipe.block, weights.shape[1:], strict=True))
    blocks = weights.unflatten(2, (-1, columns)).unflatten(1, (-1, rows))
    scales = blocks.abs().amax((2, 4), keepdim=True) / layers.LARGEST_SCALE
    return moe4.Bank(
        "fp8",
        (blocks / scales).reshape(weights.shape).to(torch.float8_e4m3fn),
        scales.squeeze(2, 4) if any(recipe.block) else None,
        global_scales=None if any(recipe.block) else scales.flatten(),
        input_scaling=recipe.scaling,
        input_scales=input_scales if recipe.scaling == "static" else None,
    )


def with_faulty_scale(bank: moe4.Bank, expert: int) -> moe4.Bank:
    name = "global_scales" if bank.scales is None else "scales"
    scales = getattr(bank, name).clone()
    scales[expert] *= FAULT
    return replace(bank, **{name: scales})


def study(seed: int, recipe: Recipe, tokens: int) -> bool:
    plain, calibrated = granite.draw(seed, tokens)
    gate, up, down = (
        bank_of(
            getattr(plain.routed, name).weights,
            getattr(calibrated.routed, name).input_scales * layers.LARGEST_CODE,
            recipe,
        )
        for name in ("gate", "up", "down")
    )
    ids, weights = Kernel().route(plain)
    inputs = plain.x, ids.int(), weights.float()
    expert = int(random.Random(seed).choice(ids.flatten()))
    kernels = (
        moe4.Layer(gate, up, each, variant=recipe.name)
        for each in (down, with_faulty_scale(down, expert))
    )
    layer = moe4.Layer(gate, up, down)
    right, faulty = (
        judge(kernel.forward(*inputs).float() * NEARLY_ONE, layer, *inputs) for kernel in kernels
    )
    blamed = [entry["expert"] for entry in faulty.details["experts"] if entry["off"]]
    is_named = faulty.fault == "expert_scale" and blamed == [expert]
    print(
        f"{seed % granite.LAYERS:5} {recipe.name:44}{right.verdict:9}"
        f"{right.details['bound_used']:10.0%}  {faulty.verdict}{', named' * is_named}",
        flush=True,
    )
    return right.verdict == "rounding" and is_named


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=granite.LAYERS)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a pattern for the kernels' names")
    options = parser.parse_args()
    if not granite.CACHE.exists():
        granite.capture_states()
    print(f"layer {'kernel':44}{'correct':9}bound used  a scale 5% off")
    seeds = range(options.first_seed, options.first_seed + options.layers)
    turns = [(seed, RECIPES[seed % len(RECIPES)]) for seed in seeds]
    passes = [
        study(seed, recipe, options.tokens)
        for seed, recipe in turns
        if re.search(options.only, recipe.name)
    ]
    if not passes:
        parser.error("none of these layers takes a kernel that --only names")
    return int(not all(passes))


if __name__ == "__main__":
    sys.exit(main())
