"""What the function under `fuzz` is given."""

import importlib
import os
from typing import Any

import ml_dtypes
import numpy as np

from moe4 import ops
from moe4._device import DeviceLike, full_name
from moe4._errors import UnsupportedError
from moe4._layer import Layer
from moe4._weights import Activation, Bank, block_side
from moe4.testing._judge import widen
from moe4.testing._sample import Sample, load

_IN_E4M3 = {("scales", "nvfp4"), ("weights", "fp8"), ("weights", "mxfp8")}
_E2M1 = np.array([sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)])


class Case:
    """The inputs and weights of one call of a layer's routed experts.

    The arrays are the case's own copies: NumPy's, or tensors on the `device` given to `fuzz`.
    """

    x: Any  # bf16 [tokens, hidden]
    ids: Any  # int32 [tokens, top_k]; a token's ids differ
    weights: Any  # f32 [tokens, top_k]
    gate: Bank  # [experts, intermediate, hidden], in the format's storage
    up: Bank
    down: Bank  # [experts, hidden, intermediate]
    activation: Activation
    constants: dict[str, float]  # those given to `fuzz`, such as "activation_limit"

    def __init__(self, sample: Sample, device: "DeviceLike | None") -> None:
        self._sample = sample
        self._place = None if device is None else full_name(device)
        arrays = {name: self._convert(name, array) for name, array in sample.arrays.items()}
        self.x, self.ids, self.weights = arrays["x"], arrays["ids"], arrays["weights"]
        self.gate, self.up, self.down = sample.banks(arrays)
        self.activation, self.constants = sample.activation, dict(sample.constants)
        self.tokens, self.top_k, self.experts, self.intermediate, self.hidden = (
            sample.sizes.values()
        )

    @staticmethod
    def load(path: str | os.PathLike[str], *, device: "DeviceLike | None" = None) -> "Case":
        """A case that `fuzz` saved."""
        return Case(load(path)[0], device)

    def dequantized(self) -> tuple[Any, Any, Any]:
        """The weights of gate, up and down in f32, each [experts, outputs, inputs]."""
        banks = self._sample.banks(self._sample.arrays)
        gate, up, down = (self._convert("", _dequantize(bank)) for bank in banks)
        return gate, up, down

    def layer(self, *, device: DeviceLike = "cpu", variant: str = "w4a16") -> Layer:
        """moe4's own layer on these weights, whose `trace` gives each stage."""
        return self._sample.layer(device, variant)

    def __repr__(self) -> str:
        return f"<moe4.testing.Case {self._sample}>"

    def _convert(self, name: str, array: Any) -> Any:
        holder = "bfloat16" if array.dtype == np.uint16 else None
        if (name.partition(".")[2], self._sample.format) in _IN_E4M3:
            holder = "float8_e4m3fn"
        if self._place is None:
            return array.copy().view(getattr(ml_dtypes, holder) if holder else array.dtype)
        torch = importlib.import_module("torch")
        # PyTorch computes with no unsigned type but uint8.
        signed = {np.uint16: np.int16, np.uint32: np.int32}.get(array.dtype.type, array.dtype)
        tensor = torch.from_numpy(array.view(signed).copy()).to(self._place)
        return tensor.view(getattr(torch, holder)) if holder else tensor


def _dequantize(bank: Any) -> Any:
    if bank.format == "bf16":
        return widen(bank.weights)
    if bank.format.startswith("affine"):
        bits = int(bank.format.removeprefix("affine"))
        codes = np.stack([ops.affine_unpack(matrix, bits) for matrix in bank.weights])
        values = codes.reshape(*bank.scales.shape, -1) * widen(bank.scales)[..., None]
        values += widen(bank.offsets)[..., None]
    elif bank.format == "nvfp4":
        scales = bank.scales.view(ml_dtypes.float8_e4m3fn).astype(np.float64)
        values = _fp4_values(bank.weights, scales * bank.global_scales[:, None, None])
    elif bank.format == "mxfp4":
        values = _fp4_values(bank.weights, 2.0 ** (bank.scales - 127.0))
    elif bank.format in ("fp8", "mxfp8"):
        scales = bank.scales if bank.format == "fp8" else 2.0 ** (bank.scales - 127.0)
        values = bank.weights.view(ml_dtypes.float8_e4m3fn).astype(np.float64)
        for axis in (1, 2):
            length = values.shape[axis]
            side = block_side("scales", length, scales.shape[axis])
            scales = scales.take(np.arange(length) // side, axis)
        values *= scales
    else:
        raise UnsupportedError(f"a Case cannot dequantize {bank.format}")
    return values.reshape(*bank.weights.shape[:2], -1).astype(np.float32)


def _fp4_values(packed: Any, scales: Any) -> Any:
    codes = np.stack([packed & 15, packed >> 4], axis=-1)
    return _E2M1[codes].reshape(*scales.shape, -1) * scales[..., None]
