"""Correct ways to quantize a projection's input to eight bits. Each gives the values in f32."""

from types import SimpleNamespace
from typing import Any

import torch
from layers import LARGEST_CODE, LARGEST_SCALE, Fp8, nearest_e4m3, peaks_of, spread
from quantizers import GlobalScale, Quantizer
from torch import Tensor

TOP = LARGEST_SCALE / LARGEST_CODE  # with which quantizers.measured gives E4M3's scales


def fp8(scale: int | GlobalScale, multiplies: bool = False, rounds_up: bool = False) -> Quantizer:
    """`scale` may be the columns of a group. Multiplying lets exact ties fall otherwise."""

    def quantize(rows: Tensor, matrix: Any, counts: Tensor) -> Tensor:
        if isinstance(scale, int):
            units = spread(peaks_of(rows, scale).clamp(min=1e-10) / LARGEST_SCALE, rows, scale)
        else:
            units = scale(rows, matrix, counts)
        units = units.log2().ceil().exp2() if rounds_up else units
        values = rows.float()
        return nearest_e4m3(values * (1 / units) if multiplies else values / units) * units

    return quantize


def int8(group: int | None) -> Quantizer:
    def quantize(rows: Tensor, matrix: Any, counts: Tensor) -> Tensor:
        columns = group or rows.shape[1]
        peaks = spread(peaks_of(rows, columns).clamp(min=1e-10), rows, columns)
        return (rows.float() * (127 / peaks)).round() * (peaks / 127)

    return quantize


def requantized(matrix: Fp8) -> Tensor:
    values = matrix.codes * spread(matrix.scales, matrix.codes)
    units = spread((peaks_of(values) / LARGEST_SCALE).log2().ceil().exp2(), values)
    return nearest_e4m3(values / units) * units * matrix.global_scales[:, None, None]


def llm_compressor(preset: str) -> Quantizer:
    """The function that its quantized linear layers call. It stores a scale in bf16."""

    def quantize(rows: Tensor, matrix: Any, counts: Tensor) -> Tensor:
        from compressed_tensors.quantization import QuantizationStatus, preset_name_to_scheme
        from compressed_tensors.quantization.lifecycle.forward import forward_quantize

        rule = preset_name_to_scheme(preset, []).input_activations
        modules = (
            SimpleNamespace(quantization_status=QuantizationStatus.FROZEN, input_scale=scale[None])
            for scale in matrix.input_scales.bfloat16()
        )
        parts = zip(modules, rows[None].split(counts.tolist(), 1), strict=True)
        return torch.cat([forward_quantize(m, part, "input", rule)[0] for m, part in parts])

    return quantize
