"""The operators of moe4.h, on the device that holds their arrays: the oracle, or a GPU.

Each allocates its outputs, of the same kind as its inputs. T is tokens, k routes a token, E
experts, and A is T * k. A "float" is bf16, f16 or f32.
"""

from typing import Literal

from moe4 import _abi
from moe4._arrays import Array
from moe4._call import Call
from moe4._device import Device
from moe4._errors import ArgumentError
from moe4._layer import Schedule
from moe4._library import choice, int32
from moe4._weights import Activation, Scoring, constant_of, nonzero, optional

__all__ = [
    "affine_dequantize",
    "affine_pack",
    "affine_pair",
    "affine_unpack",
    "combine",
    "gated_activation",
    "grouped_gemm",
    "nvfp4_dequantize",
    "nvfp4_gated_quantize",
    "nvfp4_norm_quantize",
    "nvfp4_prepare_weight",
    "nvfp4_quantize",
    "nvfp4_restore_weight",
    "permute",
    "prepare_buckets",
    "top_k",
    "unpermute",
    "weighted_reduce",
]

# ---- Routing and combining ----


def combine(d: Array, ids: Array, weights: Array, experts: int) -> Array:
    """y bf16 [T, H]: the sum of weights * d in slot order, for d bf16 [T, k, H].
    An id below 0 or from `experts` up is skipped."""
    call = Call("combine", "d", d)
    tokens, k, hidden = call.sizes("d", d, "bf16", "tokens", "top_k", "hidden")
    call.input("ids", ids, "i32", tokens, k)
    call.input("weights", weights, "f32", tokens, k)
    call.set(tokens=tokens, top_k=k, hidden=hidden, experts=experts)
    return call.output("y", "bf16", tokens, hidden).run()


def top_k(
    logits: Array,
    k: int,
    *,
    scoring: Scoring = "softmax",
    normalize: bool = False,
    scale: float = 1.0,
    groups: int = 0,
    top_groups: int = 0,
    selection_bias: Array | None = None,
    expert_scales: Array | None = None,
    groups_by_best: bool = False,
    bias_on_logits: bool = False,
    logit_cap: float | None = None,
    sum_epsilon: float | None = None,
) -> tuple[Array, Array]:
    """ids and weights [T, k] from float logits [T, E]. The options are a `Router`'s."""
    call = Call("top_k", "logits", logits)
    _, tokens, experts = call.floats("logits", logits, "dtype", "tokens", "experts")
    if not 1 <= int32("k", k) <= experts:
        raise ArgumentError(f"k is {k}, but must be from 1 to the {experts} experts")
    call.set(tokens=tokens, experts=experts, top_k=k, scoring=scoring, normalize=normalize)
    call.set(scale=nonzero("scale", scale), groups=groups, top_groups=top_groups)
    call.set(groups_by_best=groups_by_best, bias_on_logits=bias_on_logits)
    call.args.logit_cap = optional("logit_cap", logit_cap)
    call.args.sum_epsilon = optional("sum_epsilon", sum_epsilon)
    for name, vector in (("selection_bias", selection_bias), ("expert_scales", expert_scales)):
        if vector is not None:
            call.input(name, vector, "f32", experts)
    return call.output("ids", "i32", tokens, k).output("weights", "f32", tokens, k).run()


# ---- Dense operators ----


def prepare_buckets(ids: Array, experts: int) -> tuple[Array, Array, Array, Array, Array]:
    """A stable sort of the routes by expert: counts [E], offsets [E], order [A] from row to route,
    positions [A] from route to row, and indices [E]."""
    call = Call("prepare_buckets", "ids", ids)
    tokens, k = call.sizes("ids", ids, "i32", "tokens", "top_k")
    call.set(tokens=tokens, top_k=k, experts=experts)
    call.add_workspace()
    call.output("counts", "i32", experts).output("offsets", "i32", experts)
    call.output("order", "i32", tokens * k).output("positions", "i32", tokens * k)
    return call.output("indices", "i32", experts).run()


def permute(x: Array, ids: Array, experts: int) -> tuple[Array, Array, Array]:
    """Float x [T, H] in the buckets' order: rows [A, H], offsets [E + 1] and sort_indices [A]."""
    call = Call("permute", "x", x)
    dtype, tokens, hidden = call.floats("x", x, "dtype", "tokens", "hidden")
    _, k = call.sizes("ids", ids, "i32", tokens, "top_k")
    call.set(tokens=tokens, hidden=hidden, top_k=k, experts=experts)
    call.add_workspace()
    call.output("rows", dtype, tokens * k, hidden).output("offsets", "i32", experts + 1)
    return call.output("sort_indices", "i32", tokens * k).run()


def _begin_reduce(operator: str, rows: Array, weights: Array) -> tuple[Call, int]:
    call = Call(operator, "rows", rows)
    _, tokens, k = call.floats("weights", weights, "weights_dtype", "tokens", "top_k")
    dtype, routes, hidden = call.floats("rows", rows, "dtype", tokens * k, "hidden")
    call.set(tokens=tokens, hidden=hidden, top_k=k)
    return call.output("y", dtype, tokens, hidden), routes


def weighted_reduce(rows: Array, weights: Array, positions: Array | None = None) -> Array:
    """y [T, H] from float rows [A, H] and weights [T, k]. Route r reads row r, or positions[r]."""
    call, routes = _begin_reduce("weighted_reduce", rows, weights)
    if positions is not None:
        call.input("positions", positions, "i32", routes)
    return call.run()


def unpermute(rows: Array, sort_indices: Array, weights: Array) -> Array:
    """The weighted reduce of rows in `permute`'s order."""
    call, routes = _begin_reduce("unpermute", rows, weights)
    call.input("sort_indices", sort_indices, "i32", routes)
    call.add_workspace()
    return call.run()


def grouped_gemm(
    x: Array,
    w: Array,
    offsets: Array,
    *,
    activation: Literal["identity", "silu", "gelu_tanh"] = "identity",
    schedule: Schedule = "auto",
    device: Device | None = None,
) -> Array:
    """y [M, out] = act(x [M, in] @ w [E, in, out]), by expert e from offsets[e] to offsets[e + 1].
    Its bits depend on the tensor core, so `device` may be an oracle with another profile."""
    call = Call("grouped_gemm", "x", x, device=device)
    dtype, rows, depth = call.floats("x", x, "dtype", "rows", "in_features")
    experts, _, width = call.sizes("w", w, dtype, "experts", depth, "out_features")
    call.input("offsets", offsets, "i32", experts + 1)
    call.set(rows=rows, in_features=depth, out_features=width, experts=experts, schedule=schedule)
    call.args.activation = choice("activation", activation, _abi.GEMM_ACTIVATIONS)
    return call.output("y", dtype, rows, width).run()


# ---- NVFP4 ----
# Codes are uint8 [rows, columns / 2]. Scales are E4M3: plain [rows, columns / 16], or tiled.


def _tiled(rows: int, columns: int) -> tuple[int, int, int]:
    return -(-rows // 128), -(-columns // 64), 512


def _read_codes(call: Call, codes: Array) -> tuple[int, int]:
    rows, width = call.sizes("codes", codes, "e2m1x2", "rows", "columns / 2")
    if width % 8:
        raise ArgumentError(f"codes has {2 * width} columns, but needs a multiple of 16")
    call.set(rows=rows, columns=2 * width)
    return rows, 2 * width


def _read_values(call: Call, name: str, values: Array) -> tuple[int, int]:
    rows, columns = call.sizes(name, values, "bf16", "rows", "columns")
    call.set(rows=rows, columns=columns)
    return rows, columns


def _add_quantized(call: Call, rows: int, columns: int, input_scale: float) -> Call:
    call.set(input_scale=input_scale)
    call.output("codes", "u8", rows, columns // 2)
    return call.output("scales", "u8", *_tiled(rows, columns))


def _retile(operator: str, codes: Array, scales: Array, to_tiles: bool) -> tuple[Array, Array]:
    call = Call(operator, "codes", codes, args="nvfp4_weight_args")
    rows, columns = _read_codes(call, codes)
    plain, tiled = (rows, columns // 16), _tiled(rows, columns)
    call.input("scales", scales, "e4m3", *(plain if to_tiles else tiled))
    call.output("out_codes", "u8", rows, columns // 2)
    return call.output("out_scales", "u8", *(tiled if to_tiles else plain)).run()


def nvfp4_dequantize(codes: Array, scales: Array, global_scale: float) -> Array:
    """bf16 [rows, columns]: (code * scale) * global_scale, with plain scales."""
    call = Call("nvfp4_dequantize", "codes", codes)
    rows, columns = _read_codes(call, codes)
    call.input("scales", scales, "e4m3", rows, columns // 16)
    call.set(global_scale=global_scale)
    return call.output("values", "bf16", rows, columns).run()


def nvfp4_prepare_weight(codes: Array, scales: Array) -> tuple[Array, Array]:
    """A copy of the codes, and the plain scales in tiles: [rows / 128, columns / 64, 512],
    rounded up."""
    return _retile("nvfp4_prepare_weight", codes, scales, to_tiles=True)


def nvfp4_restore_weight(codes: Array, scales: Array) -> tuple[Array, Array]:
    """A copy of the codes, and the tiled scales made plain."""
    return _retile("nvfp4_restore_weight", codes, scales, to_tiles=False)


def nvfp4_quantize(x: Array, input_scale: float) -> tuple[Array, Array]:
    """Codes and tiled scales, such that bf16 x is about code * scale * input_scale."""
    call = Call("nvfp4_quantize", "x", x)
    return _add_quantized(call, *_read_values(call, "x", x), input_scale).run()


def _set_activation(call: Call, name: str, limit: float | None) -> None:
    call.set(activation=name, activation_limit=constant_of("activation_limit", limit, name))


def _begin_gated(
    operator: str, g: Array, u: Array, activation: str, limit: float | None
) -> tuple[Call, int, int]:
    call = Call(operator, "g", g)
    rows, columns = _read_values(call, "g", g)
    call.input("u", u, "bf16", rows, columns)
    _set_activation(call, activation, limit)
    return call, rows, columns


def gated_activation(
    g: Array, u: Array, *, activation: Activation = "silu", activation_limit: float | None = None
) -> Array:
    """h = act(g) * u, all bf16 [rows, columns]."""
    call, rows, columns = _begin_gated("gated_activation", g, u, activation, activation_limit)
    return call.output("h", "bf16", rows, columns).run()


def nvfp4_gated_quantize(
    g: Array,
    u: Array,
    input_scale: float,
    *,
    activation: Activation = "silu",
    activation_limit: float | None = None,
) -> tuple[Array, Array]:
    """The bits of `gated_activation` and then `nvfp4_quantize`."""
    call, rows, columns = _begin_gated("nvfp4_gated_quantize", g, u, activation, activation_limit)
    return _add_quantized(call, rows, columns, input_scale).run()


def nvfp4_norm_quantize(
    x: Array, weight: Array, input_scale: float, *, epsilon: float
) -> tuple[Array, Array, Array]:
    """Quantizes x after an RMS norm with the bf16 `weight` [columns]: codes, tiled scales, and
    inverse_rms f32 [rows]."""
    call = Call("nvfp4_norm_quantize", "x", x)
    rows, columns = _read_values(call, "x", x)
    call.input("weight", weight, "bf16", columns)
    call.set(epsilon=epsilon)
    return _add_quantized(call, rows, columns, input_scale).output("inverse_rms", "f32", rows).run()


# ---- Affine weights, in MLX's layout ----
# A packed row is columns * bits / 32 words of uint32. Float scales and offsets are one a group.


def _set_bits(call: Call, bits: int) -> None:
    if bits not in (2, 3, 4, 5, 6, 8):
        raise ArgumentError(f"bits is {bits!r}, but must be 2, 3, 4, 5, 6 or 8")
    call.set(bits=bits)


def _read_packed(call: Call, name: str, packed: Array, bits: int, *front: int | str) -> list[int]:
    """Takes packed codes, and gives their shape in columns and not words."""
    _set_bits(call, bits)
    *sizes, words = call.sizes(name, packed, "u32", *front, "words")
    if words % bits:
        raise ArgumentError(f"{name} has {words} words a row, but needs a multiple of {bits}")
    return [*sizes, words // bits * 32]


def _read_groups(call: Call, prefix: str, scales: Array, offsets: Array, *shape: int) -> str:
    *front, columns = shape
    dtype, *_, groups = call.floats(f"{prefix}scales", scales, "scale_dtype", *front, "groups")
    if not groups or columns % groups:
        raise ArgumentError(f"{prefix}scales has {groups} groups, for {columns} columns")
    call.input(f"{prefix}offsets", offsets, dtype, *front, groups)
    call.set(group_size=columns // groups)
    return dtype


def affine_pack(codes: Array, bits: int) -> Array:
    """Packs the low `bits` of each of the codes, uint8 [rows, columns]."""
    call = Call("affine_pack", "codes", codes)
    rows, columns = call.sizes("codes", codes, "u8", "rows", "columns")
    _set_bits(call, bits)
    call.set(rows=rows, columns=columns)
    return call.output("packed", "u32", rows, columns * bits // 32).run()


def affine_unpack(packed: Array, bits: int) -> Array:
    """The codes, uint8 [rows, columns]."""
    call = Call("affine_unpack", "packed", packed)
    rows, columns = _read_packed(call, "packed", packed, bits, "rows")
    call.set(rows=rows, columns=columns)
    return call.output("codes", "u8", rows, columns).run()


def affine_dequantize(packed: Array, scales: Array, offsets: Array, bits: int) -> Array:
    """bf16 [rows, columns]: q * scale + offset, as a layer multiplies it."""
    call = Call("affine_dequantize", "packed", packed)
    rows, columns = _read_packed(call, "packed", packed, bits, "rows")
    _read_groups(call, "", scales, offsets, rows, columns)
    call.set(rows=rows, columns=columns)
    return call.output("values", "bf16", rows, columns).run()


def affine_pair(
    x: Array,
    ids: Array,
    gate: tuple[Array, Array, Array],
    up: tuple[Array, Array, Array],
    bits: int,
    *,
    activation: Activation = "silu",
    activation_limit: float | None = None,
) -> tuple[Array, Array, Array]:
    """g, u and h, bf16 [T, k, I]. `gate` and `up` are (packed, scales, offsets) of [E, I]."""
    call = Call("affine_pair", "x", x)
    experts, rows, hidden = _read_packed(call, "gate_packed", gate[0], bits, "experts", "rows")
    dtype = _read_groups(call, "gate_", gate[1], gate[2], experts, rows, hidden)
    call.input("up_packed", up[0], "u32", *gate[0].shape)
    call.input("up_scales", up[1], dtype, *gate[1].shape)
    call.input("up_offsets", up[2], dtype, *gate[1].shape)
    tokens, _ = call.sizes("x", x, "bf16", "tokens", hidden)
    _, k = call.sizes("ids", ids, "i32", tokens, "top_k")
    call.set(tokens=tokens, hidden=hidden, intermediate=rows, top_k=k, experts=experts)
    _set_activation(call, activation, activation_limit)
    for name in "guh":
        call.output(name, "bf16", tokens, k, rows)
    return call.run()
