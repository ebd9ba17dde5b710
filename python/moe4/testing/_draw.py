"""Draws fuzz cases. Weights are random codes and scales, sized so that each stage is near 1."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from moe4._errors import UnsupportedError
from moe4._weights import Activation, Format, InputScaling
from moe4.testing._judge import widen
from moe4.testing._plan import Plan, Ranges, plans
from moe4.testing._sample import PROJECTIONS, Sample

E2M1_RMS = 2.93
E4M3_BYTES = range(0x68, 0x7F)  # 64 to 448
E4M3_RMS = 230.0
FP8_CODE_RMS = 100.0
E4M3_LARGEST = 448.0
NVFP4_LARGEST = 6 * E4M3_LARGEST


@dataclass(frozen=True)
class Space:
    format: Format
    activation: Activation
    input_scaling: InputScaling
    group_size: int
    fused_gate_up: bool
    sizes: Ranges
    usual: Ranges  # those that a case has unless it aims at that size
    constants: dict[str, float]


def _bf16(values: Any) -> Any:
    return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def _draw_bank(
    random: np.random.Generator, space: Space, experts: int, rows: int, columns: int, spread: float
) -> dict[str, Any]:
    rms = 2 ** random.uniform(-spread, spread, (experts, 1, 1)) / np.sqrt(columns)

    def draw_bytes(width: int, values: range = range(256)) -> Any:
        return random.integers(values.start, values.stop, (experts, rows, width), np.uint8)

    if space.format == "bf16":
        values = random.standard_normal((experts, rows, columns), np.float32)
        return {"weights": _bf16(values * rms.astype(np.float32))}
    if space.format == "nvfp4":
        return {
            "weights": draw_bytes(columns // 2),
            "scales": draw_bytes(columns // 16, E4M3_BYTES),
            "global_scales": (rms.ravel() / (E2M1_RMS * E4M3_RMS)).astype(np.float32),
        }
    if space.format == "mxfp4":
        least = (126 + np.round(np.log2(rms / E2M1_RMS))).astype(np.uint8)
        scales = least + draw_bytes(columns // 32, range(3))
        return {"weights": draw_bytes(columns // 2), "scales": scales}
    if space.format in ("fp8", "mxfp8"):
        values = random.standard_normal((experts, rows, columns), np.float32) * FP8_CODE_RMS
        codes = values.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        if space.format == "mxfp8":
            least = (126 + np.round(np.log2(rms / FP8_CODE_RMS))).astype(np.uint8)
            return {"weights": codes, "scales": least + draw_bytes(columns // 32, range(3))}
        blocks = (experts, -(-rows // space.group_size), -(-columns // space.group_size))
        steps = rms / FP8_CODE_RMS * random.uniform(0.5, 1.5, blocks)
        return {"weights": codes, "scales": steps.astype(np.float32)}
    if not space.format.startswith("affine"):
        raise UnsupportedError(f"the fuzzer cannot draw {space.format}")
    bits = int(space.format.removeprefix("affine"))
    groups = (experts, rows, columns // space.group_size)
    steps = rms * np.sqrt(12) / 2**bits * random.uniform(0.5, 1.5, groups)
    return {
        "weights": draw_bytes(columns * bits // 8).view(np.uint32),
        "scales": _bf16(steps),
        "offsets": _bf16(-steps * (2**bits - 1) / 2 * random.uniform(0.9, 1.1, groups)),
    }


def _size_of_x(space: Space) -> float:
    """g and u are about as large as x, and some must pass the limits."""
    limits = [value for name, value in space.constants.items() if name.endswith("limit")]
    return max([1, *(limit / 2 for limit in limits if np.isfinite(limit))])


def _draw_x(random: np.random.Generator, plan: Plan, size: float) -> Any:
    tokens, hidden = len(plan.ids), plan.hidden
    x = random.standard_normal((tokens, hidden)) * 2 ** random.uniform(-2, 1, (tokens, 1))
    if not plan.is_level and random.random() < 0.5:  # a trained model has a few large channels
        x[:, random.integers(hidden, size=2)] *= 16
    return _bf16(x * size)


def _draw_weights(random: np.random.Generator, shape: tuple[int, int], spread: float) -> Any:
    weights = np.exp(spread * random.standard_normal(shape))
    weights *= random.choice([1, 1, 0.5, 2.5]) / weights.sum(axis=1, keepdims=True)
    return weights.astype(np.float32)


def _calibrate(random: np.random.Generator, sample: Sample) -> None:
    """Adds input scales, which differ by expert, and under which nothing saturates."""
    x, ids, weights = (sample.arrays[name] for name in ("x", "ids", "weights"))
    h = sample.layer().trace(x, ids, weights, stages=["h"])["h"]
    top = NVFP4_LARGEST if sample.format == "nvfp4" else E4M3_LARGEST
    for values, projections in ((x, ("gate", "up")), (h, ("down",))):
        largest = max(float(np.abs(widen(values)).max()), 1e-6)
        scales = largest / top * random.uniform(1, 2, sample.sizes["experts"])
        for projection in projections:
            sample.arrays[f"{projection}.input_scales"] = scales.astype(np.float32)


def _draw(random: np.random.Generator, space: Space, plan: Plan) -> Sample:
    spread = 0.125 if plan.is_level else 1
    arrays = {
        "x": _draw_x(random, plan, _size_of_x(space)),
        "ids": np.array(plan.ids, np.int32, order="C"),
        "weights": _draw_weights(random, plan.ids.shape, spread),
    }
    for projection in PROJECTIONS:
        widths = (plan.intermediate, plan.hidden)
        rows, columns = reversed(widths) if projection == "down" else widths
        for piece, array in _draw_bank(random, space, plan.experts, rows, columns, spread).items():
            arrays[f"{projection}.{piece}"] = array
    sample = Sample(space.format, space.activation, arrays, space.input_scaling, space.constants)
    if space.format == "nvfp4" and space.fused_gate_up:
        arrays["up.global_scales"] = arrays["gate.global_scales"]
    if space.format == "nvfp4" or space.input_scaling == "static":
        _calibrate(random, sample)
    return sample


def draw(space: Space, seed: int) -> Iterator[Sample]:
    random = np.random.default_rng(seed)
    return (_draw(random, space, plan) for plan in plans(random, space.sizes, space.usual))
