"""One process of record.py. It takes those of a kernel's layers that no other process has.

python -m scripts.kernels.worker SETTINGS.json RELEASE KERNEL LAYER...
"""

import contextlib
import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from scripts.kernels import engines
from scripts.kernels.cases import KERNELS, Case
from scripts.kernels.layers import Array, Layer
from scripts.kernels.records import UPS, Record, input_hashes, inputs, row_hashes

_HASHED_TOKENS = 256  # of each stage; y is hashed whole
_KEPT_VALUES = 1 << 14  # of each stage, in whole tokens
_LAUNCH = ("grid", "block", "registers per thread", "shared memory")


def array(tensor: Tensor) -> Array:
    holders = {1: torch.uint8, 2: torch.uint16}
    return tensor.detach().view(holders.get(tensor.itemsize, tensor.dtype)).cpu().numpy()


@contextlib.contextmanager
def _caught(name: str) -> Iterator[None]:
    """A fault of the GPU ends the process, and record.py starts another."""
    start = time.monotonic()
    try:
        yield
        print(f"done {name} {time.monotonic() - start:.1f} s")
    except Exception as error:
        traceback.print_exc()
        print(f"FAILED {name}: {type(error).__name__}: {str(error)[:200]}")
        torch.cuda.synchronize()


@contextlib.contextmanager
def _triton_kernels(folder: Path) -> Iterator[list[str]]:
    """Names the PTX of each launch, which it saves."""
    from triton.runtime.jit import JITFunction

    names, run = [], JITFunction.run

    def watched(*given: Any, **named: Any) -> Any:
        compiled = run(*given, **named)
        if compiled is not None:
            names.append(f"{compiled.name}-{compiled.hash[:12]}.ptx")
            if not (folder / names[-1]).exists():
                (folder / names[-1]).write_text(compiled.asm["ptx"].partition(".section")[0])
        return compiled

    with mock.patch.object(JITFunction, "run", watched):
        yield names


@contextlib.contextmanager
def _launches() -> Iterator[list[dict[str, Any]]]:
    launches: list[dict[str, Any]] = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield launches
        torch.cuda.synchronize()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    for event in sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["ts"]):
        launches.append({"name": event["name"][:400]} | {k: event["args"].get(k) for k in _LAUNCH})


def _stage_arrays(stages: dict[str, Tensor], tokens: int) -> dict[str, Array]:
    arrays = {}
    for name, stage in stages.items():
        if stage.numel() % tokens:  # one scale for the batch
            arrays[name] = array(stage)
            continue
        rows = stage.reshape(tokens, -1)
        if name != "y" and not (name == "x" and stage.itemsize == 2):
            arrays[f"{name}_hashes"] = row_hashes(array(rows[:_HASHED_TOKENS]))
        if not (name == "x" and stage.itemsize == 2):
            wanted = 16 if tokens <= 32 and name == "y" else 6 if tokens <= 32 else 1
            arrays[name] = array(rows[: max(1, min(wanted, _KEPT_VALUES // rows.shape[1]))])
    return arrays


def _record(engine: Any, case: Case, layer: Layer, release: str, folder: Path) -> None:
    given = inputs(case, layer)
    batch = [engines.tensor(np.ascontiguousarray(part)).to(engines.DEVICE) for part in given]
    seen, again = engines.Seen(), engines.Seen()
    with _triton_kernels(folder / "ptx") as ptx:
        y = engine.call(case, seen, *batch)
    arrays = {"y_hashes": row_hashes(array(y))} | {n: array(t) for n, t in seen.order.items()}
    facts = engine.facts | dict(tiles=seen.tiles, ptx=ptx, finite=bool(y.isfinite().all()))
    facts["inputs"] = input_hashes(case, layer)
    record = Record(case, release, facts, arrays)
    record.save(folder / "records")
    arrays |= _stage_arrays((seen.stages if len(case.tile) != 2 else {}) | {"y": y}, case.tokens)
    record.save(folder / "records")

    with _launches() as launches:
        second = engine.call(case, again, *batch)
    facts |= dict(
        launches=launches, repeats=torch.equal(y.view(torch.int16), second.view(torch.int16))
    )
    if not facts["repeats"]:
        arrays["again_y_hashes"] = row_hashes(array(second))
        arrays |= {f"again_{name}": array(order) for name, order in again.order.items()}
    record.save(folder / "records")


def _describe(engine: Any, kernel: str, layer: Layer, release: str, folder: Path) -> None:
    """What holds for all batches, as a record of no tokens."""
    arrays = {}
    for name, tensor in engine.processed().items():
        if "scales" not in name:
            arrays[f"{name}_hashes"] = row_hashes(array(tensor).reshape(len(tensor), -1))
        elif tensor.numel() <= _KEPT_VALUES * 2 and layer.format.block != (1, 0):
            arrays[name] = array(tensor)
    record = Record(Case(kernel, layer.name, 0), release, engine.facts | engine.tables(), arrays)
    record.save(folder / "layers")
    tabled = ("triton.small-bf16", "humming_invariant.small-nvfp4", "grouped_mm.small-bf16")
    is_plain = not {"biased", "unequal", "spread"} & set(layer.traits) or "oss" in layer.traits
    if f"{kernel}.{layer.name}".startswith(tabled) and is_plain:
        every = np.arange(1 << 16, dtype=np.uint16).reshape(-1, layer.shape.intermediate)
        g = engines.tensor(every).to(engines.DEVICE)
        for name, up in UPS.items():
            halves = [g] if "relu2" in layer.traits else [g, torch.full_like(g, up)]
            is_mixed = "oss" in layer.traits
            gate_up = torch.stack(halves, 2).flatten(1) if is_mixed else torch.cat(halves, 1)
            arrays[name] = array(engine.activate(gate_up)).ravel()
        record.save(folder / "layers")


def _record_layer(layer: Layer, cases: list[Case], release: str, folder: Path) -> None:
    kernel = KERNELS[cases[0].kernel]
    kind = engines.Transformers if kernel.backend == "transformers" else engines.Vllm
    engine = kind(kernel, layer)
    for case in cases:
        with _caught(case.name):
            _record(engine, case, layer, release, folder)
    _describe(engine, cases[0].kernel, layer, release, folder)


def main() -> None:
    settings = json.loads(Path(sys.argv[1]).read_text())
    release, name, *layers = sys.argv[2:]
    folder = Path(settings["folder"])
    cases = [Case.named(case) for case in settings["cases"]]
    for layer_name in layers:
        try:
            (Path(sys.argv[1]).parent / "taken" / f"{name}.{layer_name}.{release}").touch(
                exist_ok=False
            )
        except FileExistsError:
            continue
        layer = Layer(layer_name, settings["trained"] and Path(settings["trained"]))
        ours = [case for case in cases if (case.kernel, case.layer) == (name, layer_name)]
        with _caught(f"{name}.{layer_name}"), torch.no_grad():
            _record_layer(layer, ours, release, folder)
        torch.cuda.empty_cache()
    sys.stdout.flush()
    os._exit(0)  # vLLM's own shutdown takes seconds


if __name__ == "__main__":
    main()
