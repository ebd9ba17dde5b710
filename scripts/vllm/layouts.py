"""Random experts in each layout: as the keywords of a `moe4.Bank`, and as a checkpoint has them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_E2M1_RMS, _E4M3_RMS = 2.9, 112
_AWQ_OUTPUTS = [0, 2, 4, 6, 1, 3, 5, 7]  # in a word's nibbles
_PROJECTIONS = [f"{name}_proj" for name in ("gate", "up", "gate_up", "down")]
_DENSE = [f"self_attn.{name}_proj" for name in "qkvo"] + ["mlp.gate"]


@dataclass(frozen=True)
class Layout:
    tool: str  # modelopt, compressed, fp8, mxfp4, gptq, awq or none
    format: str
    block: tuple[int, int] | None = None  # a scale's rows and columns, 0 for all of them
    scaling: str | None = None  # of activations in FP8
    has_zero_points: bool = False

    @property
    def variant(self) -> str:
        return {"fp8": "w8a8", "mxfp4": "w4a8"}[self.format] if self.scaling else "w4a16"

    @property
    def bits(self) -> int:
        return {"bf16": 16, "fp8": 8, "mxfp8": 8}.get(self.format) or int(self.format[-1])


_NV, _MX, _ROWS, _BLOCKS = (1, 16), (1, 32), (1, 0), (128, 128)
LAYOUTS = {
    "bf16": Layout("none", "bf16"),
    "modelopt": Layout("modelopt", "nvfp4", _NV),
    "compressed": Layout("compressed", "nvfp4", _NV),
    "mxfp4": Layout("mxfp4", "mxfp4", _MX),
    "compressed_mxfp4": Layout("compressed", "mxfp4", _MX),
    "compressed_mxfp4_fp8": Layout("compressed", "mxfp4", _MX, "group"),
    "fp8_mxfp4": Layout("fp8", "mxfp4", _MX, "power_of_two"),
    "fp8_block": Layout("fp8", "fp8", _BLOCKS, "group"),
    "fp8_ue8m0": Layout("fp8", "fp8", _BLOCKS, "power_of_two"),
    "fp8_narrow": Layout("fp8", "fp8", (32, 32), "group"),
    "fp8_tensor": Layout("fp8", "fp8", None, "token"),
    "fp8_static": Layout("fp8", "fp8", None, "static"),
    "modelopt_fp8": Layout("modelopt", "fp8", None, "static"),
    "compressed_fp8_block": Layout("compressed", "fp8", _BLOCKS, "group"),
    "compressed_fp8_channel": Layout("compressed", "fp8", _ROWS, "token"),
    "compressed_fp8_static": Layout("compressed", "fp8", None, "static"),
    "compressed_fp8_weights": Layout("compressed", "fp8", _ROWS),
    "modelopt_mxfp8": Layout("modelopt", "mxfp8", _MX),
    "compressed_mxfp8": Layout("compressed", "mxfp8", _MX),
    "compressed_int4": Layout("compressed", "affine4", (1, 32)),
    "compressed_int4_zeros": Layout("compressed", "affine4", (1, 128), has_zero_points=True),
    "compressed_int8": Layout("compressed", "affine8", _ROWS),
    "gptq": Layout("gptq", "affine4", (1, 128)),
    "gptq_int8": Layout("gptq", "affine8", (1, 64)),
    "awq": Layout("awq", "affine4", (1, 128), has_zero_points=True),
}


def _compressed(layout: Layout, ignored: list[str]) -> dict[str, Any]:
    rows, columns = layout.block or (0, 0)
    is_integer = "affine" in layout.format
    weights: dict[str, Any] = dict(
        num_bits=layout.bits,
        type="int" if is_integer else "float",
        symmetric=not layout.has_zero_points,
        strategy="block" if rows > 1 else "group" if columns else "channel" if rows else "tensor",
    )
    if columns:
        weights |= {"block_structure": [rows, columns]} if rows > 1 else {"group_size": columns}
    group = dict(targets=["Linear"], weights=weights)
    if layout.format == "nvfp4":
        weights["strategy"] = "tensor_group"
        group["input_activations"] = weights | {"dynamic": "local"}
    if layout.format == "mxfp8":
        weights["scale_dtype"] = "torch.uint8"
    if layout.scaling:
        inputs: dict[str, Any] = dict(num_bits=8, type="float", dynamic=layout.scaling != "static")
        inputs["strategy"] = layout.scaling.replace("static", "tensor")
        group["input_activations"] = inputs | ({"group_size": 128} if columns else {})
    names = {"fp8": "float", "mxfp8": "mxfp8", "nvfp4": "nvfp4-pack", "mxfp4": "mxfp4-pack"}
    return dict(
        quant_method="compressed-tensors",
        format=f"{names.get(layout.format, 'pack')}-quantized",
        config_groups={"group_0": group},
        ignore=["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$", *ignored],
    )


def quantization_config(
    layout: Layout, layers: int, shared_in_bf16: str = ""
) -> dict[str, Any] | None:
    """Only the experts are quantized, and not a shared one that is named."""
    stated: dict[str, Any] = {"quant_method": layout.tool}
    shared = [f"mlp.{shared_in_bf16}.{name}" for name in _PROJECTIONS if shared_in_bf16]
    dense = [f"model.layers.{layer}.{name}" for layer in range(layers) for name in _DENSE + shared]
    group = layout.block[1] if layout.block else None
    if layout.tool == "compressed":
        return _compressed(layout, [f"re:.*{name}" for name in shared])
    if layout.tool == "modelopt":
        ignore = ["lm_head", "*.self_attn.*", "*.router.*", "*.mlp.gate"]
        ignore += [f"*.mlp.{name}" for name in _PROJECTIONS]
        ignore += [f"*.{name}" for name in shared]
        stated |= dict(quant_algo=layout.format.upper(), ignore=ignore)
        stated |= {"group_size": group} if group else {}
    if layout.tool == "fp8":
        scheme = "static" if layout.scaling == "static" else "dynamic"
        stated |= dict(activation_scheme=scheme, modules_to_not_convert=dense)
        stated |= {"weight_block_size": layout.block} if layout.block else {}
        stated |= {"scale_fmt": "ue8m0"} if layout.scaling == "power_of_two" else {}
        if layout.format == "mxfp4":
            stated |= dict(weight_block_size=_BLOCKS, store_dtype="mxfp4")
    if layout.tool == "gptq":
        stated |= dict(bits=layout.bits, group_size=group, sym=True, desc_act=False)
        stated["dynamic"] = {"-:.*self_attn.*": {}, "-:.*mlp.gate$": {}}
    if layout.tool == "awq":
        stated |= dict(bits=4, group_size=group, zero_point=True, version="gemm")
        stated["modules_to_not_convert"] = ["self_attn", "mlp.gate", *shared]
    return None if layout.tool == "none" else stated


class Random:
    def __init__(self, seed: int) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self._on = dict(device=device, generator=torch.Generator(device).manual_seed(seed))

    def normal(self, deviation: float, *shape: int) -> Tensor:
        return (torch.randn(shape, **self._on) * deviation).bfloat16().cpu()

    def linear(self, *shape: int) -> Tensor:
        return self.normal(shape[-1] ** -0.5, *shape)

    def bytes(self, low: int, end: int, *shape: int) -> Tensor:
        return torch.randint(low, end, shape, dtype=torch.uint8, **self._on).cpu()

    def e4m3(self, *shape: int) -> Tensor:
        values = torch.randn(shape, **self._on).mul_(_E4M3_RMS).clamp_(-448, 448)
        return values.to(torch.float8_e4m3fn).cpu()

    def around(self, middle: float, *shape: int) -> Tensor:
        return (middle * (0.5 + torch.rand(shape, **self._on))).cpu()

    def e8m0(self, middle: float, *shape: int) -> Tensor:
        top = 127 + round(math.log2(middle))
        return self.bytes(top - 1, top + 1, *shape)


def _words(codes: Tensor, bits: int) -> Tensor:
    """The last axis, of 4 or 8 bits each, lowest first."""
    packed = codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4
    return packed.clone(memory_format=torch.contiguous_format).view(torch.int32)


def _awq_words(codes: Tensor) -> Tensor:
    return _words(codes.unflatten(-1, (-1, 8))[..., _AWQ_OUTPUTS].flatten(-2), 4)


Drawn = tuple[dict[str, Any], dict[str, Tensor]]  # a bank, and its stacked tensors by their names


def _nvfp4(layout: Layout, random: Random, shape: tuple[int, ...], period: int) -> Drawn:
    experts, rows, columns = shape
    weights = random.bytes(0, 256, experts, rows, columns // 2)
    # The bytes 112 to 123 are the E4M3 values from 128 to 352.
    scales = random.bytes(112, 124, experts, rows, columns // 16).view(torch.float8_e4m3fn)
    divisors = 240 * _E2M1_RMS * columns**0.5 / (1 + torch.arange(experts) % period / 8)
    bank = dict(weights=weights, scales=scales, global_scales=1 / divisors)
    if layout.tool == "modelopt":
        stored = dict(weight=weights, weight_scale_2=1 / divisors)
        stored["input_scale"] = torch.full((experts,), 2.0**-9)
    else:
        stored = dict(weight_packed=weights, weight_global_scale=divisors[:, None])
        stored["input_global_scale"] = torch.full((experts, 1), 2.0**9)
    return bank, stored | {"weight_scale": scales}


def _microscaled(layout: Layout, random: Random, shape: tuple[int, ...]) -> Drawn:
    experts, rows, columns = shape
    is_fp4 = layout.format == "mxfp4"
    weights = random.bytes(0, 256, experts, rows, columns // 2) if is_fp4 else random.e4m3(*shape)
    middle = columns**-0.5 / (_E2M1_RMS if is_fp4 else _E4M3_RMS)
    scales = random.e8m0(middle, experts, rows, columns // 32)
    name = "weight_packed" if is_fp4 and layout.tool == "compressed" else "weight"
    return dict(weights=weights, scales=scales), {name: weights, "weight_scale": scales}


def _fp8(layout: Layout, random: Random, shape: tuple[int, ...], is_down: bool) -> Drawn:
    experts, rows, columns = shape
    weights = random.e4m3(*shape)
    sides = zip((rows, columns), layout.block or (), strict=False)
    blocks = [-(-length // (side or length)) for length, side in sides]
    scales = random.around(columns**-0.5 / _E4M3_RMS, experts, *blocks)
    if layout.scaling == "power_of_two":
        scales = scales.log2().round().exp2()
    bank = {"weights": weights, "scales" if blocks else "global_scales": scales}
    name = "weight_scale_inv" if blocks and layout.tool == "fp8" else "weight_scale"
    stored = {"weight": weights, name: scales}
    if layout.scaling == "static":
        input_scales = torch.full((experts,), (12 if is_down else 5) / 448)
        bank["input_scales"] = stored["input_scale"] = input_scales
    return bank, stored


def stored_integers(
    layout: Layout, codes: Tensor, scales: Tensor, zeros: Tensor
) -> dict[str, Tensor]:
    (experts, rows, columns), bits = codes.shape, layout.bits
    if layout.tool == "compressed":
        stored = dict(weight_packed=_words(codes, bits), weight_scale=scales)
        stored["weight_shape"] = torch.tensor([[rows, columns]] * experts)
        if layout.has_zero_points:
            stored["weight_zero_point"] = _words(zeros.mT, bits).mT
        return stored
    if layout.tool == "gptq":
        stored = dict(qweight=_words(codes, bits).mT, qzeros=_words(zeros.mT - 1, bits))
        group = columns // scales.shape[2]
        stored["g_idx"] = (torch.arange(columns).int() // group).expand(experts, -1)
    else:
        stored = dict(qweight=_awq_words(codes.mT), qzeros=_awq_words(zeros.mT))
    return stored | {"scales": scales.mT}


def _integers(layout: Layout, random: Random, shape: tuple[int, ...]) -> Drawn:
    assert layout.block
    (experts, rows, columns), bits = shape, layout.bits
    group, middle = layout.block[1] or columns, 1 << bits - 1
    groups = (experts, rows, columns // group)
    codes = random.bytes(1, 2 * middle, *shape)
    spread = int(layout.has_zero_points)
    zeros = random.bytes(middle - spread, middle + spread + 1, *groups)
    dtype = torch.bfloat16 if layout.tool == "compressed" else torch.float16
    scales = random.around((3 / columns) ** 0.5 / middle, *groups).to(dtype)

    wide = scales.float().repeat_interleave(group // 32, 2)
    offsets = -wide * zeros.repeat_interleave(group // 32, 2)
    bank = dict(weights=_words(codes, bits), scales=wide, offsets=offsets)
    return bank, stored_integers(layout, codes, scales, zeros)


def draw(layout: Layout, random: Random, shape: tuple[int, ...], name: str, update: int) -> Drawn:
    """The products of the projection `name` are about as large as its inputs."""
    if layout.format == "bf16":
        weights = random.linear(*shape)
        bank, stored = {"weights": weights}, {"weight": weights}
    elif layout.format == "nvfp4":
        bank, stored = _nvfp4(layout, random, shape, 3 if update and name == "up" else 5)
    elif layout.format == "fp8":
        bank, stored = _fp8(layout, random, shape, name == "down")
    elif "affine" in layout.format:
        bank, stored = _integers(layout, random, shape)
    else:
        bank, stored = _microscaled(layout, random, shape)
    return bank | dict(format=layout.format, input_scaling=layout.scaling or "group"), stored
