"""Measure how far w8a8 and w4a8 lie from float64 on the same weights, in a trained layer."""

import argparse
from typing import Any

import granite
import layers
import torch
from engines import Kernel
from torch import Tensor

import moe4

Stored = tuple[Any, Tensor, Tensor, Tensor]  # a format, its codes and scales, and their values


def in_fp8(weights: Tensor) -> Stored:
    """In blocks of 128 x 128."""
    scales = torch.nn.functional.max_pool2d(weights.abs(), 128, ceil_mode=True) / 448
    units = layers.spread(layers.spread(scales, weights).mT, weights.mT).mT
    codes = (weights / units).to(torch.float8_e4m3fn)
    return "fp8", codes, scales, codes.double() * units


def in_mxfp4(weights: Tensor) -> Stored:
    exponents = (layers.peaks_of(weights, 32) / layers.LARGEST_CODE).log2().ceil()
    codes = layers.nearest_codes(weights.unflatten(2, (-1, 32)) / exponents.exp2()[..., None])
    packed, scales = codes[..., 0::2] | codes[..., 1::2] << 4, (exponents + 127).to(torch.uint8)
    return "mxfp4", packed, scales, layers.decode(codes, exponents.exp2()).double()


def report(matrices: list[Tensor], x: Tensor, ids: Tensor, weights: Tensor) -> None:
    """Static scales are calibrated on `x` itself, so nothing saturates."""
    for narrow, quantize in (("w8a8", in_fp8), ("w4a8", in_mxfp4)):
        stored = [quantize(matrix) for matrix in matrices]
        gate, up, down = (values for *_, values in stored)
        h = torch.nn.functional.silu(x.double() @ gate.mT) * (x.double() @ up.mT)
        shares = torch.zeros(len(x), len(h)).scatter(1, ids.long(), weights).T[..., None]
        exact = (h @ down.mT * shares).sum(0)
        of_x, of_h = (
            ((values * (shares > 0)).abs().amax((1, 2)).float() / 448).clamp(min=1e-6)
            for values in (x, h)
        )
        scalings: tuple[Any, ...] = ("group", "power_of_two", "token", "static")
        for variant, scaling in [("w4a16", scalings[0]), *((narrow, each) for each in scalings)]:
            banks = [
                moe4.Bank(format_, codes, scales, input_scaling=scaling, input_scales=inputs)
                for (format_, codes, scales, _), inputs in zip(
                    stored, (of_x, of_x, of_h), strict=True
                )
            ]
            y = moe4.Layer(*banks, variant=variant).forward(x, ids.int(), weights)
            errors = (y - exact).norm(dim=1) / exact.norm(dim=1)
            print(
                f"{stored[0][0]:6}{variant:6}{scaling if variant == narrow else '':13}"
                f"median token {errors.median():.2%}, worst {errors.max():.2%}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layer", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()
    if not granite.CACHE.exists():
        granite.capture_states()
    problem = granite.draw(options.layer, options.tokens)[0]
    ids, weights = Kernel().route(problem)
    parts = (problem.routed.gate, problem.routed.up, problem.routed.down)
    report([part.weights for part in parts], problem.x, ids, weights.float())


if __name__ == "__main__":
    main()
