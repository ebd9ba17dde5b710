"""Takes over one of vLLM's linear layers: vLLM loads it, and moe4 gets its matrices as banks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from moe4._errors import FileContentError, UnsupportedError
from moe4._weights import Bank
from moe4.vllm._layouts import Layout
from moe4.vllm._weights import free_parameters

_MODELOPT = Layout("nvfp4", 16, global_scales="weight_scale_2")
_COMPRESSED = Layout(
    "nvfp4", 16, weights="weight_packed", global_scales="weight_global_scale", divides=True
)
# By the class that knows the parameters.
_LAYOUTS = {
    "ModelOptNvFp4LinearMethod": _MODELOPT,
    "ModelOptNvFp4W4A16LinearMethod": _MODELOPT,
    "KNvfp4Static": _MODELOPT,
    "CompressedTensorsW4A4Fp4": _COMPRESSED,
    "Fp8LinearMethod": Layout("fp8", 128, 128, scales="weight_scale_inv"),
}
_UNQUANTIZED = {
    torch.bfloat16: Layout("bf16", scales=None),
    torch.float32: Layout("f32", scales=None),  # type: ignore[arg-type]
}
_OF_INPUTS = {"input_scale", "input_global_scale"}  # which w4a16 has no use for


def _sources(linear: nn.Module) -> list[str]:
    """Some routers keep their selection bias in their linear layer."""
    names = (name for name, _ in linear.named_parameters())
    return [name for name in names if name != "e_score_correction_bias"]


def storage_of(linear: Any) -> str:
    if type(linear) is nn.Linear:
        return "UnquantizedLinearMethod"
    method = linear.quant_method
    return type(getattr(linear, "scheme", None) or getattr(method, "wkey", method)).__name__


def layout_of(linear: Any) -> Layout | None:
    """None unless moe4 reads all that the layer's result depends on."""
    if (storage := storage_of(linear)) == "UnquantizedLinearMethod":
        layout = _UNQUANTIZED.get(linear.weight.dtype)
    else:
        layout = _LAYOUTS.get(storage)
    if layout is None:
        return None
    names = {layout.weights, layout.scales, layout.global_scales} - {None}
    if set(_sources(linear)) - _OF_INPUTS != names:
        return None
    if layout.scales:
        rows, columns = linear.output_size_per_partition, linear.input_size_per_partition
        blocks = (rows / layout.group_rows, columns / layout.group)
        scales = getattr(linear, layout.scales)
        dtype = torch.float32 if layout.format == "fp8" else torch.float8_e4m3fn
        if tuple(scales.shape) != blocks or scales.dtype != dtype:
            return None
    return layout


class Taken(QuantizeMethodBase):
    """In place of a linear layer's method. After each load it gives `deliver` the layer's `count`
    matrices in host memory, and frees the parameters."""

    def __init__(
        self, linear: Any, name: str, count: int, deliver: Callable[[list[Bank]], None]
    ) -> None:
        layout = layout_of(linear)
        assert layout
        self._layout, self._name, self._count, self._deliver = layout, name, count, deliver
        self._sources = _sources(linear)
        # vLLM would leave a matrix that the checkpoint lacks as it found the memory.
        self._witness = layout.global_scales or layout.scales or layout.weights
        getattr(linear, self._witness).data.fill_(torch.nan)

    def create_weights(self, *arguments: Any, **named: Any) -> None:
        raise NotImplementedError("the layer's own method has made them")

    def apply(self, *arguments: Any, **named: Any) -> Tensor:
        raise UnsupportedError(f"{self._name} is packed into moe4's block, and cannot run alone")

    def process_weights_after_loading(self, layer: Any) -> None:
        layout = self._layout
        if not (witness := getattr(layer, self._witness)).numel():
            return
        if witness.isnan().any():
            raise FileContentError(
                f"{self._name}.{self._witness} is NaN, or missing from the checkpoint"
            )

        def parts(name: str | None) -> Any:
            if name is None:
                return [None] * self._count
            stored = getattr(layer, name).data.to("cpu", copy=True)
            return stored.chunk(self._count)

        banks = []
        for weights, scales, number in zip(
            *map(parts, (layout.weights, layout.scales, layout.global_scales)), strict=True
        ):
            if number is not None:
                number = (1 / number if layout.divides else number).reshape(())
            banks.append(Bank(layout.format, weights, scales, global_scales=number))
        free_parameters(layer, self._sources)
        self._deliver(banks)
