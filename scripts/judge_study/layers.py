"""Seeded NVFP4 and FP8 layers and their tokens, made with PyTorch alone."""

import random
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

BLOCK, SEGMENT = 16, 128
LARGEST_CODE, LARGEST_SCALE = 6.0, 448.0
LARGEST_VALUE = LARGEST_CODE * LARGEST_SCALE
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Projection:
    codes: Tensor  # uint8 [E, rows, columns], one a byte
    scales: Tensor  # E4M3 [E, rows, columns / 16]
    global_scales: Tensor  # [E]
    input_scales: Tensor  # [E]

    @cached_property
    def weights(self) -> Tensor:
        return decode(self.codes, self.scales.float() * self.global_scales[:, None, None])


@dataclass(frozen=True)
class Fp8:
    codes: Tensor  # f32 that E4M3 holds, [E, rows, columns]
    scales: Tensor  # [E, rows, columns / 128, rounded up]
    global_scales: Tensor  # [E]
    input_scales: Tensor  # [E]

    @cached_property
    def weights(self) -> Tensor:
        return self.codes * spread(self.scales, self.codes) * self.global_scales[:, None, None]


@dataclass(frozen=True)
class Dense:
    weights: Tensor  # [E, rows, columns], f32 that bf16 holds


@dataclass(frozen=True)
class Experts:
    gate: Any  # three of Projection, of Fp8 or of Dense
    up: Any
    down: Any
    activation: str
    limit: float | None = None  # of g from above and of u on both sides, with SiLU
    down_bias: Tensor | None = None  # [E, H]


@dataclass(frozen=True)
class Problem:
    seed: int
    x: Tensor  # bf16 [T, H]
    router: Tensor  # bf16 [E, H]
    selection_bias: Tensor | None  # with it the scores are sigmoids, and else a softmax
    top_k: int
    routed: Experts
    shared: Experts | None


def decode(codes: Tensor, units: Tensor) -> Tensor:
    values = torch.tensor(MAGNITUDES + tuple(-value for value in MAGNITUDES))
    return (values[codes.int()].unflatten(-1, (units.shape[-1], -1)) * units[..., None]).flatten(-2)


def nearest_codes(ratios: Tensor) -> Tensor:
    """Of blocks that are divided by their units. Ties go to even."""
    size = ratios.nan_to_num(0, 0, 0).abs()
    codes = torch.where(
        size < 2,
        (size * 2).round(),
        torch.where(size < 4, size.round() + 2, (size / 2).round() + 4),
    )
    return (codes.clamp(max=7) + 8 * (ratios < 0)).flatten(-2).to(torch.uint8)


def encode(
    values: Tensor, global_scale: Tensor, top: float = LARGEST_CODE, least_scale: float = 0
) -> tuple[Tensor, Tensor]:
    """Codes and block scales, under which a block's largest value comes near `top`."""
    blocks = values.float().unflatten(-1, (-1, BLOCK))
    ideal = blocks.abs().amax(-1) / top / global_scale
    scales = ideal.clamp(least_scale, LARGEST_SCALE).to(torch.float8_e4m3fn)
    return nearest_codes(blocks / (scales.float() * global_scale)[..., None]), scales


def quantize_weights(weights: Tensor) -> Projection:
    global_scales = weights.abs().amax((1, 2)) / LARGEST_VALUE
    codes, scales = encode(weights, global_scales[:, None, None])
    return Projection(codes, scales, global_scales, torch.ones(len(weights)))


def peaks_of(values: Tensor, group: int = SEGMENT) -> Tensor:
    padded = torch.nn.functional.pad(values.float().abs(), (0, -values.shape[-1] % group))
    return padded.unflatten(-1, (-1, group)).amax(-1)


def spread(scales: Tensor, values: Tensor, group: int = SEGMENT) -> Tensor:
    return scales.repeat_interleave(group, -1)[..., : values.shape[-1]]


def nearest_e4m3(ratios: Tensor) -> Tensor:
    return ratios.nan_to_num(0).clamp(-LARGEST_SCALE, LARGEST_SCALE).to(torch.float8_e4m3fn).float()


def fp8_weights(weights: Tensor, input_scales: Tensor) -> Fp8:
    """With both kinds of scale, so that it can have the faults of each."""
    global_scales = weights.abs().amax((1, 2))
    relative = weights / global_scales[:, None, None]
    scales = peaks_of(relative) / LARGEST_SCALE
    codes = nearest_e4m3(relative / spread(scales, weights))
    return Fp8(codes, scales, global_scales, input_scales)


def in_fp8(calibrated: Experts, source: Experts) -> Experts:
    """The weights of `source`, with the calibration of the same experts in NVFP4."""
    gate, up, down = (
        fp8_weights(
            getattr(source, name).weights, getattr(calibrated, name).input_scales * LARGEST_CODE
        )
        for name in ("gate", "up", "down")
    )
    return Experts(gate, up, down, source.activation)


def fp8_problem(problems: list[Problem]) -> Problem:
    """From what `draw` gives: first the finest form of a layer, and last the one in NVFP4."""
    finest, nvfp4 = problems[0], problems[-1]
    shared = nvfp4.shared and in_fp8(nvfp4.shared, nvfp4.shared)
    return replace(nvfp4, routed=in_fp8(nvfp4.routed, finest.routed), shared=shared)


def activate(name: str, g: Tensor) -> Tensor:
    if name == "silu":
        return torch.nn.functional.silu(g)
    return torch.nn.functional.gelu(g, approximate="tanh")


class Draws:
    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def spread(self, deviation: float, *shape: int) -> Tensor:
        return (deviation * self.normal(*shape)).exp()

    def projection(self, experts: int, rows: int, columns: int) -> Projection:
        weights = self.normal(experts, rows, columns) / columns**0.5
        weights *= self.spread(0.2, experts, 1, 1) * self.spread(0.3, experts, rows, 1)
        return quantize_weights(weights * self.spread(0.3, experts, 1, columns))

    def experts(self, count: int, intermediate: int, activation: str, x: Tensor) -> Experts:
        """Each expert's input scales are calibrated on its own share of `x`."""
        hidden = x.shape[1]
        gate, up = (self.projection(count, intermediate, hidden) for _ in range(2))
        down = self.projection(count, hidden, intermediate)
        shares = x.float().unflatten(0, (count, -1))
        h = activate(activation, shares @ gate.weights.mT) * (shares @ up.weights.mT)
        of_x, of_h = (v.abs().amax((1, 2)) / LARGEST_VALUE for v in (shares, h))
        return Experts(
            replace(gate, input_scales=of_x),
            replace(up, input_scales=of_x),
            replace(down, input_scales=of_h),
            activation,
        )


def draw(seed: int, tokens: int) -> list[Problem]:
    choose, draws = random.Random(seed).choice, Draws(seed)
    hidden = choose((128, 192, 256, 320, 512, 1024))
    intermediate = choose((48, 64, 96, 128, 176, 256))
    experts = choose([n for n in (4, 8, 16, 32) if n * hidden * intermediate <= 2**20])
    top_k = choose([k for k in (2, 4, 8) if k <= experts // 2])
    activation = choose(("silu", "gelu_tanh"))

    channels = draws.spread(0.3, hidden)
    channels[: choose((0, 2))] *= 15  # the outliers of a trained model's hidden states
    count = tokens + 32 * experts
    x = draws.normal(count, hidden) * draws.spread(0.3, count, 1) * channels
    x, calibration = (
        (x / channels.square().mean().sqrt()).bfloat16().split((tokens, count - tokens))
    )
    problem = Problem(
        seed=seed,
        x=x,
        router=(draws.normal(experts, hidden) / hidden**0.5).bfloat16(),
        selection_bias=0.05 * draws.normal(experts) if choose((0, 0, 1)) else None,
        top_k=top_k,
        routed=draws.experts(experts, intermediate, activation, calibration),
        shared=draws.experts(1, 64, activation, calibration) if choose((0, 0, 1)) else None,
    )
    return [problem]
