"""Says whether someone else's output is exact, within rounding, or wrong."""

import contextlib
import ctypes
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np

from moe4 import _abi
from moe4._arrays import NUMPY, AnyArray, Shape, host_view, kind_of, spell
from moe4._errors import ArgumentError
from moe4._layer import Layer
from moe4._library import Handle, call, flag, int32, struct, text


@dataclass(frozen=True)
class Judgement:
    verdict: Literal["exact", "rounding", "wrong"]
    recipe: str | None  # if exact: the first recipe that gives these bits, as a Layer's variant
    fault: str | None  # if wrong: the known fault that fits, if one does
    error: float  # relative L2, against float64
    activation_bits: int  # with which it was judged
    text: str = field(repr=False)  # the report, for people
    details: dict[str, Any] = field(repr=False)  # and for programs
    setting: str | None = None  # of `recipe`, or of the expected one: "f32_scales+swap"

    @property
    def kernel(self) -> str | None:
        """If exact: the recipe without its releases and setting, such as "vllm_marlin"."""
        return self.recipe and self.recipe.partition("@")[0].partition("+")[0]

    @property
    def differing(self) -> list[tuple[int, int]]:
        """The token and channel of the first 1,000 values that lack the bits of `expect`."""
        elements = (self.details["expected"] or {}).get("elements", [])
        return [(element["token"], element["channel"]) for element in elements]

    def __str__(self) -> str:
        return self.text


class Mismatch(AssertionError):
    """An output that did not pass. The message holds the judge's report."""

    judgement: Judgement | None = None  # None if the function under `fuzz` raised
    path: Path | None = None  # of the case that `fuzz` saved


def widen(bf16: Any) -> Any:
    return (bf16.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _on_host(name: str, array: Any) -> Any:
    """As a contiguous matrix: leading axes are all tokens."""
    is_numpy = kind_of(name, array) is NUMPY
    if array.ndim > 2 and 0 not in array.shape:
        array = array.reshape(-1, array.shape[-1])
    return np.ascontiguousarray(array) if is_numpy else array.detach().cpu().contiguous()


def floats_on_host(name: str, array: Any, shape: Shape) -> tuple[Any, str]:
    return host_view(name, _on_host(name, array), _abi.DTYPES, shape)


def _ids_on_host(array: Any, tokens: int) -> Any:
    ids = _on_host("ids", array)
    if "int" not in str(ids.dtype):
        raise ArgumentError(f"ids has dtype {ids.dtype}, but must be integers")
    if ids.ndim != 2 or len(ids) != tokens:
        raise ArgumentError(f"ids has shape {spell(array.shape)}, but must be [{tokens}, top_k]")
    ids = np.asarray(ids).astype(np.int64)
    return np.where((ids >= 0) & (ids < 2**31), ids, -1).astype(np.int32)


def _token_ids_on_host(array: Any, tokens: int) -> Any:
    ids = _on_host("token_ids", array).reshape(-1)
    if "int" not in str(ids.dtype):
        raise ArgumentError(f"token_ids has dtype {ids.dtype}, but must be integers")
    if len(ids) != tokens:
        raise ArgumentError(f"token_ids has shape {spell(array.shape)}, but x has {tokens} tokens")
    return np.asarray(ids).astype(np.int64).clip(-(2**31), 2**31 - 1).astype(np.int32)


def _read(handle: Handle) -> Judgement:
    info = struct("judgement_info")
    call("judgement_describe", handle, ctypes.byref(info))
    return Judgement(
        verdict=cast(Any, _abi.RULINGS[info.ruling]),
        recipe=info.recipe.decode() if info.recipe else None,
        fault=info.fault.decode() if info.fault else None,
        error=info.error,
        activation_bits=info.activation_bits,
        text=info.text.decode(errors="backslashreplace").rstrip(),
        details=json.loads(info.json),
        setting=info.setting.decode() if info.setting else None,
    )


def judge(
    y: AnyArray,
    layer: Layer,
    x: AnyArray,
    ids: "AnyArray | None" = None,
    weights: "AnyArray | None" = None,
    *,
    router_x: "AnyArray | None" = None,
    token_ids: "AnyArray | None" = None,
    activation_bits: Literal[4, 8, 16] | None = None,
    without_shared: bool = False,
    trust_routes: bool = False,
    any_quantizer: bool = False,
    expect: str | None = None,
) -> Judgement:
    """Judges `y` as the output of `layer`'s block for `x`. The layer is on the CPU. The arrays
    may be on any device and of any float or integer type, and are copied as needed.

    Without `ids` and `weights`, the router's are used. Given routes are held to the router's,
    unless `trust_routes`. `activation_bits` is the kernel's; by default, whichever `y` shows.
    A layer with a `vocabulary` needs `token_ids`, unless its routes are given and trusted.
    Four bits must be those of a quantizer that the judge emulates. With `any_quantizer`, they
    need only be as noisy, which passes errors of 15% and more.
    With `expect`, a recipe such as "vllm_triton_bf16", `y` is wrong unless it has those bits.
    """
    if not isinstance(layer, Layer):
        raise ArgumentError(f"layer is of type {type(layer).__name__}, but must be a moe4.Layer")
    if layer.device.is_gpu:
        raise ArgumentError(f"layer is on {layer.device}, but the judge needs it on the CPU")
    if (parts := layer._parts) is None:
        raise ArgumentError("the layer is closed")
    if ids is None and not layer.top_k:
        raise ArgumentError(layer._why_no_router)

    arrays = {}
    arrays["x"], x_dtype = floats_on_host("x", x, ("tokens", layer.block_hidden))
    shape = arrays["x"].shape
    arrays["y"], y_dtype = floats_on_host("y", y, shape)
    if router_x is not None:
        arrays["router_x"], _ = host_view(
            "router_x", _on_host("router_x", router_x), (x_dtype,), shape
        )
    if token_ids is not None and layer.vocabulary:
        arrays["token_ids"] = _token_ids_on_host(token_ids, shape[0])
    top_k = layer.top_k
    if ids is not None:
        arrays["ids"] = _ids_on_host(ids, shape[0])
        top_k = arrays["ids"].shape[1]
    if weights is not None:
        values, dtype = floats_on_host("weights", weights, (shape[0], top_k))
        arrays["weights"] = widen(values) if dtype == "bf16" else values.astype(np.float32)

    files, number = parts.origin or (None, 0)
    args = struct(
        "judge_args",
        desc=ctypes.addressof(parts.desc),
        checkpoint=files.handle._as_parameter_ if files else None,
        layer=number,
        tokens=shape[0],
        top_k=0 if ids is None else int32("top_k", top_k),
        x_dtype=_abi.DTYPES.index(x_dtype),
        y_dtype=_abi.DTYPES.index(y_dtype),
        activation_bits=int32("activation_bits", activation_bits or 0),
        without_shared=flag("without_shared", without_shared),
        trust_routes=flag("trust_routes", trust_routes),
        any_quantizer=flag("any_quantizer", any_quantizer),
        expect=None if expect is None else text("expect", expect),
        **{name: array.ctypes.data for name, array in arrays.items()},
    )
    with files.lock if files else contextlib.nullcontext():
        handle = Handle("judge", "judgement_destroy", layer.device._handle, ctypes.byref(args))
    return _read(handle)


def objection(judgement: Judgement, exact: bool) -> Mismatch | None:
    """`exact` asks for the bits of one of moe4's own recipes, unless another is expected."""
    is_of_peer = judgement.details["kernel"] and not judgement.details["expected"]
    is_exact = judgement.verdict == "exact" and not is_of_peer
    if judgement.verdict != "wrong" and (is_exact or not exact):
        return None
    opening = "" if judgement.verdict == "wrong" else "y is right, but not exact.\n"
    if judgement.verdict == "exact":
        opening = "y has the bits of another project's kernel, which only `expect` accepts.\n"
    mismatch = Mismatch(opening + judgement.text)
    mismatch.judgement = judgement
    return mismatch


def assert_matches(
    y: AnyArray,
    layer: Layer,
    x: AnyArray,
    ids: "AnyArray | None" = None,
    weights: "AnyArray | None" = None,
    *,
    router_x: "AnyArray | None" = None,
    token_ids: "AnyArray | None" = None,
    activation_bits: Literal[4, 8, 16] | None = None,
    without_shared: bool = False,
    trust_routes: bool = False,
    any_quantizer: bool = False,
    exact: bool = False,
    expect: str | None = None,
) -> Judgement:
    """Raises `Mismatch` with the report if `judge` finds `y` wrong. With `exact`, it also does
    unless `y` has the bits of one of moe4's own recipes."""
    __tracebackhide__ = True  # for pytest
    judgement = judge(
        y,
        layer,
        x,
        ids,
        weights,
        router_x=router_x,
        token_ids=token_ids,
        activation_bits=activation_bits,
        without_shared=without_shared,
        trust_routes=trust_routes,
        any_quantizer=any_quantizer,
        expect=expect,
    )
    if mismatch := objection(judgement, exact):
        raise mismatch
    return judgement
