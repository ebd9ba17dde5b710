"""The weights, tokens and routes that every contender is given. Each process draws the same."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeAlias

import torch

import moe4

from ..nvfp4 import dequantize

COPIES = 4  # calls take turns among copies of the weights, so that L2 serves none of them
CHECKED_TOKENS = 32
FP8_BLOCK = 128

Format: TypeAlias = Literal["nvfp4", "fp8", "mxfp4"]


@dataclass(frozen=True)
class Shape:
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    activation: Literal["silu", "gelu_tanh"]
    format: Format = "nvfp4"
    variant: str = "w4a16"

    @property
    def has_fp8_inputs(self) -> bool:
        return self.variant != "w4a16"


SHAPES = {
    "gemma4": Shape(128, 8, 2816, 704, "gelu_tanh"),
    "qwen3": Shape(128, 8, 2048, 768, "silu"),
    "qwen3.5": Shape(256, 8, 2048, 512, "silu"),
    "tp8": Shape(256, 8, 7168, 256, "silu"),  # one of eight tensor-parallel slices of DeepSeek-V3
}
SIZES = re.compile(r"E(\d+),k(\d+),H(\d+),I(\d+)")
# By the suffix of a shape's name: the format, the variant, and the columns that share a scale.
STORAGE: dict[str, tuple[Format, str, int]] = {
    "-fp8": ("fp8", "w8a8", FP8_BLOCK),
    "-mxfp4": ("mxfp4", "w4a8", 32),
    "": ("nvfp4", "w4a16", 16),
}


def _find_sizes(name: str) -> Shape:
    if name in SHAPES:
        return SHAPES[name]
    if sizes := SIZES.fullmatch(name):
        experts, top_k, hidden, intermediate = map(int, sizes.groups())
        return Shape(experts, top_k, hidden, intermediate, "silu")
    if not Path(name).is_dir():
        known = ", ".join(SHAPES)
        raise ValueError(f"it is not one of {known}, sizes like E512,k10,H2048,I512, or a folder")
    with moe4.Checkpoint(name) as model, model.layer(model.layers[0]) as layer:
        top_k = layer.top_k or model.top_k
        return Shape(len(layer.expert_ids), top_k, layer.hidden, layer.intermediate, "silu")


def find_shape(name: str) -> Shape:
    """A checkpoint gives only its first layer's sizes, since every peer must take the weights."""
    suffix = "" if Path(name).is_dir() else next(end for end in STORAGE if name.endswith(end))
    stored_as, variant, multiple = STORAGE[suffix]
    shape = replace(_find_sizes(name.removesuffix(suffix)), format=stored_as, variant=variant)
    if not 1 <= shape.top_k <= shape.experts:
        raise ValueError(f"its top-k is {shape.top_k}, but must be from 1 to {shape.experts}")
    for width in (shape.hidden, shape.intermediate):
        if width % multiple or not width:
            raise ValueError(f"its width of {width} is not a positive multiple of {multiple}")
    return shape


def _bytes(low: int, high: int, device: str, *sizes: int) -> torch.Tensor:
    return torch.randint(low, high, sizes, dtype=torch.uint8, device=device)


class Matrices:
    """One matrix an expert, whose products are about as large as their inputs."""

    format: Format
    codes: torch.Tensor
    scales: torch.Tensor
    global_scales: torch.Tensor | None = None

    def __init__(self, experts: int, rows: int, columns: int, device: str) -> None:
        self.experts, self.rows, self.columns = experts, rows, columns
        self._draw(device)

    def _draw(self, device: str) -> None:
        raise NotImplementedError

    def banks(self, parts: int, device: str) -> list[moe4.Bank]:
        pieces = (tensor.to(device).chunk(parts, dim=1) for tensor in (self.codes, self.scales))
        return [
            moe4.Bank(self.format, codes, scales, global_scales=self.global_scales)
            for codes, scales in zip(*pieces, strict=True)
        ]


class Nvfp4(Matrices):
    """The global scale is a power of two, so bf16 holds each weight."""

    format = "nvfp4"
    global_scales: torch.Tensor

    def _draw(self, device: str) -> None:
        front = (device, self.experts, self.rows)
        self.codes = _bytes(0, 256, *front, self.columns // 2)
        scales = _bytes(0x5F, 0x7F, *front, self.columns // 16)
        self.scales = scales.view(torch.float8_e4m3fn)  # 30 to 448
        exponent = round(math.log2(560 * math.sqrt(self.columns)))
        self.global_scales = torch.full((self.experts,), 2.0**-exponent, device=device)

    def to_bf16(self) -> torch.Tensor:
        experts = zip(self.codes, self.scales, self.global_scales, strict=True)
        return torch.stack([dequantize(*expert).bfloat16() for expert in experts])


class Mxfp4(Matrices):
    format = "mxfp4"

    def _draw(self, device: str) -> None:
        front = (device, self.experts, self.rows)
        self.codes = _bytes(0, 256, *front, self.columns // 2)
        middle = 127 - round(math.log2(3.9 * math.sqrt(self.columns)))
        self.scales = _bytes(middle - 1, middle + 2, *front, self.columns // 32)


class Fp8(Matrices):
    """Normal values, of which a block's largest is about 448, as a quantizer leaves them."""

    format = "fp8"

    def _draw(self, device: str) -> None:
        deviation, sizes = 112, (self.rows, self.columns)
        self.codes = torch.empty(self.experts, *sizes, dtype=torch.float8_e4m3fn, device=device)
        for matrix in self.codes:
            matrix.copy_((torch.randn(sizes, device=device) * deviation).clamp(-448, 448))
        factors = 0.5 + torch.rand(self.experts, *(n // FP8_BLOCK for n in sizes), device=device)
        self.scales = factors / (deviation * math.sqrt(self.columns))


class Work:
    def __init__(self, shape: Shape, device: str, copies: int = COPIES) -> None:
        torch.manual_seed(0)
        self.shape, self.device, self.copies = shape, device, copies
        kind = {"nvfp4": Nvfp4, "fp8": Fp8, "mxfp4": Mxfp4}[shape.format]
        self.gate_up = kind(shape.experts, 2 * shape.intermediate, shape.hidden, device)
        self.down = kind(shape.experts, shape.hidden, shape.intermediate, device)

    def moe4_layer(self, device: str, variant: str) -> moe4.Layer:
        gate, up, down = *self.gate_up.banks(2, device), *self.down.banks(1, device)
        activation = self.shape.activation
        return moe4.Layer(gate, up, down, device=device, activation=activation, variant=variant)


class Batches:
    """The calls of one CUDA graph, as many as in `moe4 bench`. The first axis is the call's."""

    def __init__(self, work: Work, tokens: int) -> None:
        torch.manual_seed(tokens)
        shape, device = work.shape, work.device
        turns = 16 if tokens <= 4 else 4 if tokens <= 64 else 2 if tokens <= 1024 else 1
        self.tokens, self.calls = tokens, turns * work.copies
        self.x = torch.randn(self.calls, tokens, shape.hidden, dtype=torch.bfloat16, device=device)
        scores = torch.rand(self.calls, tokens, shape.experts, device=device).topk(shape.top_k)
        self.ids, self.weights = scores.indices.int(), scores.values.softmax(-1)
        self.y = torch.empty_like(self.x)
        self._checked = torch.linspace(0, self.calls * tokens - 1, CHECKED_TOKENS).round().long()

    def sample(self, tensor: torch.Tensor) -> torch.Tensor:
        """The checked tokens' part of it, on the host."""
        return tensor.flatten(0, 1)[self._checked].cpu()
