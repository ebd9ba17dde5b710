"""What the oracle says of a case."""

import functools
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

import moe4
from scripts.kernels import curves
from scripts.kernels.cases import KERNELS, Case
from scripts.kernels.layers import Array, Layer
from scripts.kernels.records import UPS, Record, input_hashes, inputs, row_hashes

_TRANSFORMERS = "5.17"
_TRITON = {"bf16": "bf16", "block": "fp8_block", "channel": "fp8_channel"}


def _triton(record: Record) -> str:
    format = record.case.layer.split("-")[1]
    name = f"vllm_triton_{_TRITON.get(format, 'fp8_tensor')}@{record.release}"
    if format == "bf16":
        return name
    tile = record.facts["tiles"][0]
    rows, columns, depth = (tile[f"BLOCK_SIZE_{side}"] for side in "MNK")
    kernel = KERNELS[record.case.kernel]
    has_f32_scales = format == "block" and "VLLM_USE_DEEP_GEMM_E8M0" in kernel.settings
    settings = {
        "f32_scales": has_f32_scales,
        "unfused": kernel.is_function,
        "dynamic": format == "tensor",
        f"k{depth}": format == "block" and depth < 128,
        "swap": format == "block" and rows < 64 <= columns,
        "small_tile": rows < 16 or max(rows, columns) < 64,
    }
    return "+".join([name, *(setting for setting, holds in settings.items() if holds)])


def variant(record: Record) -> str | None:
    """The recipe that the manual gives for this kernel, release and tile, if it gives one."""
    case, release = record.case, record.release
    if KERNELS[case.kernel].backend == "triton":
        return _triton(record)
    return {
        "deepgemm": f"vllm_deep_gemm@{release}",
        "deepgemm_exact": f"vllm_deep_gemm@{release}+f32_scales",
        "humming_invariant": f"vllm_humming@{release}",
        "marlin": None if case.tile else f"vllm_marlin@{release}",
        "grouped_mm": f"transformers_grouped_mm@{_TRANSFORMERS}",
        "grouped_mm_f32": f"transformers_grouped_mm@{_TRANSFORMERS}+f32_weights",
    }.get(case.kernel)


def has_atomics(case: Case) -> bool:
    """Which order Marlin's routes."""
    experts, top_k, *_ = Layer(case.layer).shape
    return case.kernel == "marlin" and (experts > 64 or case.tokens * top_k >= 1024)


@functools.lru_cache(1)
def _banks(layer: Layer) -> list[moe4.Bank | None]:
    return [moe4.Bank(**bank) if bank else None for bank in layer.banks()]


@functools.lru_cache(1)
def oracle(layer: Layer, name: str, threads: int = 0) -> moe4.Layer:
    gate, up, down = _banks(layer)
    assert up and down
    device = moe4.Device("cpu", threads=threads)
    return moe4.Layer(gate, up, down, device=device, variant=name, **layer.activation.moe4)


def stages(
    case: Case, name: str, trained: Path | None = None, order: Array | None = None, threads: int = 0
) -> dict[str, Array]:
    """With a row for each token. `order` is that in which Marlin took the routes."""
    layer = Layer(case.layer, trained)
    x, ids, weights = inputs(case, layer)
    built = oracle(layer, name, threads)
    wanted = [stage for stage in ("g", "u", "h", "d") if stage in built.stages]
    if order is None or not has_atomics(case):
        return dict(built.trace(x, ids, weights, stages=wanted))
    # The oracle takes an expert's routes as they come, so each is made a token of its own.
    routes = order[order < ids.size]
    alone = (x[routes // ids.shape[1]], *(part.reshape(-1, 1)[routes] for part in (ids, weights)))
    traced = built.trace(*alone, stages=wanted)
    result = {stage: traced[stage][routes.argsort()].reshape(*ids.shape, -1) for stage in wanted}
    y = np.zeros(x.shape, np.float32)
    for slot in result["d"].view(bfloat16).swapaxes(0, 1):
        y += slot.astype(np.float32)
    return result | {"y": y.astype(bfloat16).view(np.uint16)}


def given(case: Case, trained: Path | None = None) -> list[int]:
    """Hashes of the inputs. A case of no tokens stands for the tables of its activation."""
    if not case.tokens:
        return list(row_hashes(curves.INPUTS[None]))
    return input_hashes(case, Layer(case.layer, trained))


def recorded(record: Record) -> Array:
    """The kernel's hashes of what `hashes` gives."""
    if not record.case.tokens:
        return row_hashes(np.stack([record.arrays[name][curves.INPUTS] for name in UPS]))
    return record.arrays["y_hashes"]


_known: dict[tuple[object, ...], Array] = {}  # releases that share a recipe share its prediction


def hashes(
    case: Case, name: str, trained: Path | None = None, order: Array | None = None, threads: int = 0
) -> Array:
    """Of each token's y, or of each table of the activation."""
    layer = Layer(case.layer, trained)
    if not case.tokens:
        return row_hashes(np.stack([curves.table(layer, name, u) for u in UPS.values()]))
    if has_atomics(case):
        return row_hashes(stages(case, name, trained, order, threads)["y"])
    built = oracle(layer, name, threads)
    key = layer, case.tokens, KERNELS[case.kernel].rounds_weights, built.variant
    if key not in _known:
        _known[key] = row_hashes(built.forward(*inputs(case, layer)))
    return _known[key]
