"""The layers and batches that other projects' kernels are recorded on, drawn from their names.

Every machine draws the same bits, from raw PCG64 words by correctly rounded arithmetic. The goldens
depend on them.
"""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn
from numpy.lib.stride_tricks import as_strided

from scripts.vllm.activations import ACTIVATIONS, Activation

Array: TypeAlias = np.ndarray[Any, Any]
Bank: TypeAlias = dict[str, Any]  # the keywords of a `moe4.Bank`


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int


SHAPES = {
    "qwen": Shape(128, 8, 2048, 768),
    "wide": Shape(32, 4, 2560, 384),
    "broad": Shape(32, 4, 3072, 384),  # vLLM 0.26's DeepGEMM refuses `wide`
    "ragged": Shape(32, 4, 2560, 320),  # 64 divides it, and 128 does not
    "trained": Shape(4, 3, 1024, 512),
    "small": Shape(8, 3, 512, 256),
    "odd": Shape(7, 6, 384, 384),
    "short": Shape(7, 6, 384, 192),
    "crooked": Shape(12, 10, 208, 80),
    "pair": Shape(8, 2, 512, 512),
    "single": Shape(8, 1, 512, 256),
}


class Format(NamedTuple):
    name: str
    layout: str  # of scripts/vllm/layouts.py
    block: tuple[int, int] | None = None  # a scale's rows and columns, 0 for all of them
    scaling: str = "group"


FORMATS = {
    "bf16": Format("bf16", "bf16"),
    "block": Format("fp8", "fp8_block", (128, 128)),
    "channel": Format("fp8", "compressed_fp8_channel", (1, 0), "token"),
    "tensor": Format("fp8", "fp8_tensor", None, "token"),
    "static": Format("fp8", "fp8_static", None, "static"),
    "nvfp4": Format("nvfp4", "modelopt", (1, 16)),
    "mxfp4": Format("mxfp4", "mxfp4", (1, 32)),
    "int4": Format("affine4", "compressed_int4", (1, 32)),
    "int4g128": Format("affine4", "gptq", (1, 128)),
}
ALL_ACTIVATIONS = ACTIVATIONS | {
    "tanh": Activation(dict(activation="gelu_tanh"), dict(activation="gelu_tanh")),
    "oss": Activation(dict(activation="swigluoai"), dict(activation="clamped_swiglu")),
    "relu2": Activation(dict(activation="relu2_no_mul"), dict(activation="relu2")),
    "scaled": Activation(dict(apply_router_weight_on_input=True), dict(weights_scale_input=True)),
}
_E2M1_RMS, _E4M3_RMS, _INT4_RMS = 2.9, 112, 4.6
_EXPERT_STEP = 4099  # an expert's values begin so far after the last one's, in one drawn run


class _Random:
    def __init__(self, name: str) -> None:
        self._words = np.random.PCG64(zlib.crc32(name.encode()))

    def _halves(self, count: int) -> Array:
        return self._words.random_raw(-(-count // 4)).view(np.uint16)[:count]

    def integers(self, low: int, end: int, count: int) -> Array:
        return (self._halves(count) % np.uint16(end - low) + np.uint16(low)).astype(np.uint8)

    def uniform(self, count: int) -> Array:
        """Between 0 and 1, and neither."""
        return ((self._words.random_raw(count) >> np.uint64(41)).astype(np.float32) + 0.5) / 2**23

    def bell(self, count: int) -> Array:
        """Of deviation 1."""
        terms = self._halves(4 * count).reshape(4, count)
        return (terms.sum(0, dtype=np.float32) - 2 * 65535) / 37837


def _bits(values: Array) -> Array:
    return values.astype(bfloat16).view(np.uint16)


def _e4m3(values: Array) -> Array:
    return values.clip(-448, 448).astype(float8_e4m3fn).view(np.uint8)


def _nibbles(codes: Array) -> Array:
    return np.ascontiguousarray(codes[..., ::2] | codes[..., 1::2] << 4)


def _integer_bank(packed: Array, scales: Array, zeros: Array, layout: str) -> Bank:
    """GPTQ stores f16 scales, which vLLM rounds to bf16. These are exact in both."""
    rounded = scales.clip(2**-14).astype(bfloat16).astype(np.float32)
    bank = dict(weights=packed.view(np.uint32), scales=rounded, offsets=-rounded * zeros)
    if layout == "compressed_int4":
        bank |= {name: _bits(bank[name]) for name in ("scales", "offsets")}
    return bank


def _quantize(values: Array, format: Format) -> Bank:
    """To nearest, with each block's largest value at the top of the range."""
    if format.name == "bf16":
        return dict(weights=_bits(values))
    experts, rows, columns = values.shape
    down, across = format.block or (0, 0)
    down, across = down or rows, across or columns
    blocks = values.reshape(experts, rows // down, down, columns // across, across)
    peaks = np.abs(blocks).max((2, 4)).clip(2**-20)

    def divided(scales: Array) -> Array:
        return (blocks / scales[:, :, None, :, None]).reshape(values.shape)

    def e2m1(scales: Array) -> Array:
        return _nibbles(divided(scales).clip(-6, 6).astype(float4_e2m1fn).view(np.uint8))

    if format.name == "fp8":
        scales = peaks / 448
        named = dict(scales=scales) if format.block else dict(global_scales=scales.ravel())
        return dict(weights=_e4m3(divided(scales)), **named)
    if format.name == "nvfp4":
        overall = peaks.max((1, 2), keepdims=True) / (6 * 448)
        scales = _e4m3(peaks / 6 / overall).clip(1)
        weights = e2m1(scales.view(float8_e4m3fn).astype(np.float32) * overall)
        return dict(weights=weights, scales=scales, global_scales=overall.ravel())
    if format.name == "mxfp4":
        exponents = np.frexp(peaks)[1] - 3
        weights = e2m1(np.ldexp(np.float32(1), exponents))
        return dict(weights=weights, scales=(exponents + 127).astype(np.uint8))
    codes = (np.rint(divided(peaks / 7)) + 8).astype(np.uint8)
    return _integer_bank(_nibbles(codes), peaks / 7, np.full_like(peaks, 8), format.layout)


@dataclass(frozen=True)
class Layer:
    """Named SHAPE-FORMAT, and then any of ALL_ACTIVATIONS and of these traits:

    biased   with biases
    unequal  up has other global scales than gate, and each expert its own input scales
    twos     FP8 scales are powers of two
    spread   NVFP4's block scales take every value
    low      NVFP4's block scales are below 100
    """

    name: str
    trained: Path | None = None  # as trained.py writes it

    @property
    def shape(self) -> Shape:
        return SHAPES[self.name.split("-")[0]]

    @property
    def format(self) -> Format:
        return FORMATS[self.name.split("-")[1]]

    @property
    def traits(self) -> list[str]:
        return self.name.split("-")[2:]

    @property
    def is_trained(self) -> bool:
        return self.name.startswith("trained")

    @property
    def activation(self) -> Activation:
        named = (ALL_ACTIVATIONS[trait] for trait in self.traits if trait in ALL_ACTIVATIONS)
        return next(named, Activation({}, dict(activation="silu")))

    def _stored(self, name: str) -> Array:
        if not self.trained:
            raise FileNotFoundError(f"{self.name} needs the file that trained.py writes")
        with np.load(self.trained) as file:
            return np.array(file[name])

    def _draw(self, projection: str, rows: int, columns: int) -> Bank:
        format, experts = self.format, self.shape.experts
        random = _Random(f"{self.name.split('-')[0]} {format.layout} {projection}")
        size = np.float32(1) / np.sqrt(np.float32(columns))

        def stack(draw: Any, *shape: int) -> Array:
            run = draw(shape[0] * shape[1] + 16 * _EXPERT_STEP * experts)
            strides = (16 * _EXPERT_STEP, shape[1], 1)
            return as_strided(run, (experts, *shape), [run.itemsize * step for step in strides])

        def integers(low: int, end: int, width: int) -> Array:
            return stack(lambda count: random.integers(low, end, count), rows, width)

        def around(middle: float, *shape: int) -> Array:
            return stack(lambda count: (0.5 + random.uniform(count)) * (size / middle), *shape)

        if format.name == "bf16":
            return dict(weights=stack(lambda n: _bits(random.bell(n) * size), rows, columns))
        if format.name == "fp8":
            weights = stack(lambda n: _e4m3(random.bell(n) * _E4M3_RMS), rows, columns)
            sides = zip((rows, columns), format.block or (0, 0), strict=True)
            scales = around(_E4M3_RMS, *(-(-length // (side or length)) for length, side in sides))
            if "twos" in self.traits:
                scales = np.ldexp(np.float32(1), np.frexp(scales)[1] - 1)
            named = dict(scales=scales) if format.block else dict(global_scales=scales.flatten())
            return dict(weights=weights, **named)
        assert format.block
        weights, groups = integers(0, 256, columns // 2), columns // format.block[1]
        if format.name == "nvfp4":
            low, end = (0, 127) if "spread" in self.traits else (96, 127)
            scales = integers(*((72, 104) if "low" in self.traits else (low, end)), groups)
            overall = around(_E2M1_RMS * (25 if "low" in self.traits else 190), 1, 1).flatten()
            return dict(weights=weights, scales=scales, global_scales=overall)
        if format.name == "mxfp4":
            top = 127 + int(np.frexp(size / _E2M1_RMS)[1])
            return dict(weights=weights, scales=integers(top - 4, top + 1, groups))
        zeros = integers(8, 9, groups)
        return _integer_bank(weights, around(_INT4_RMS, rows, groups), zeros, format.layout)

    def _bank(self, projection: str) -> Bank:
        experts, _, rows, columns = self.shape
        rows, columns = (rows, columns) if projection == "down" else (columns, rows)
        if self.is_trained:
            values = self._stored(projection).view(bfloat16).astype(np.float32)
            bank = _quantize(values, self.format)
        else:
            bank = self._draw(projection, rows, columns)
        random = _Random(f"{self.name} {projection == 'down'}")
        if self.format.scaling == "static":
            factors = 0.5 + random.uniform(experts) * ("unequal" in self.traits)
            bank["input_scales"] = factors * np.float32(0.37 if projection == "down" else 0.21)
        if "biased" in self.traits:
            biases = _Random(projection).bell(experts * rows).reshape(experts, rows) / 4
            bank["biases"] = biases.astype(bfloat16).astype(np.float32)
        return bank | dict(format=self.format.name, input_scaling=self.format.scaling)

    def banks(self) -> tuple[Bank | None, Bank, Bank]:
        """Gate, up and down. The arrays may overlap, so write to none."""
        gate, up, down = map(self._bank, ("gate", "up", "down"))
        if "global_scales" in up and "unequal" not in self.traits:
            up["global_scales"] = gate["global_scales"]
        return None if "relu2" in self.traits else gate, up, down

    def batch(self, tokens: int) -> tuple[Array, Array, Array]:
        """x as bits, ids and weights. One channel in 64 is an outlier, and the first experts take
        most routes. From 16 tokens on, the second to fifth are zero or tiny."""
        experts, top_k, hidden, _ = self.shape
        random = _Random(f"{self.shape} {tokens}")
        scores = random.uniform(tokens * experts).reshape(tokens, experts)
        if self.is_trained:
            x = self._stored("x")[-tokens:]
        else:
            channels = np.where(_Random("channels").integers(0, 64, hidden), 1, 20)
            sizes = np.ldexp(np.float32(1), random.integers(0, 5, tokens).astype(np.int32) - 4)
            if tokens >= 16:
                sizes[1:5] = 0, 2**-10, 2**-20, 2**-40
            values = random.bell(tokens * hidden).reshape(tokens, hidden)
            x = _bits(values * channels.astype(np.float32) * sizes[:, None])
            scores = scores * scores * scores / (2 + np.arange(experts, dtype=np.float32))
        ids = np.argsort(-scores, 1, kind="stable")[:, :top_k].astype(np.int32)
        weights = random.uniform(tokens * top_k).reshape(tokens, top_k) * np.float32(2 / top_k)
        return x, ids, weights
