"""Time moe4 and its peers on the same weights and routes, and write the results as JSON.

A peer that cannot run is recorded with what stopped it. The exit code is 1 if moe4 or the floor was
stopped, or any output was wrong. Every contender of every shape is on the GPU at once, so give more
than four shapes to several runs; the plot joins their files.
"""

import argparse
import contextlib
import dataclasses
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import moe4

from . import floor
from .check import Checker
from .contenders import Contender, Moe4, Moe4OnBf16, PyTorch
from .humming_peers import HummingGrouped, HummingIndexed
from .vllm_peers import DeepGemm, Marlin, Triton
from .work import SHAPES, Shape, Work, find_shape
from .worker import Stopped, Worker, room_for_large_batches

VERSION = 1
TOKENS = [1, 4, 16, 64, 256, 1024, 4096, 8192]
SHAPE_HELP = f"""{", ".join(SHAPES)} (the default: all four), sizes like E512,k10,H2048,I512, or a
checkpoint's folder, of which only the sizes are taken. The weights are random NVFP4. With -fp8 or
-mxfp4 after any of these, they have that format and the activations are FP8"""
CONTENDERS: dict[str, type[Contender]] = {
    "moe4": Moe4,
    "humming_indexed": HummingIndexed,
    "humming_grouped": HummingGrouped,
    "triton": Triton,
    "deepgemm": DeepGemm,
    "marlin": Marlin,
    "moe4_w4a16": Moe4OnBf16,
    "pytorch": PyTorch,
}


class Results:
    """The file is written anew after each result, so a run that is cut off keeps what it has."""

    def __init__(self, path: Path, device: moe4.Device, shapes: dict[str, Shape]) -> None:
        self._path = path
        self.data: dict[str, Any] = {
            "version": VERSION,
            "device": device.name,
            "toolkit": device.toolkit,
            "shapes": {name: dataclasses.asdict(shape) for name, shape in shapes.items()},
            "contenders": {},
            "results": [],
            "stopped": [],
        }
        self._write()

    def _write(self) -> None:
        unfinished = self._path.with_name(self._path.name + ".tmp")
        unfinished.write_text(json.dumps(self.data, indent=1, allow_nan=False) + "\n")
        unfinished.replace(self._path)

    def describe(self, name: str, label: str, version: str, includes: str) -> None:
        self.data["contenders"][name] = {"label": label, "version": version, "includes": includes}

    def collect(self, name: str, shape: str, measurements: Iterator[dict[str, Any]]) -> None:
        which = {"contender": name, "shape": shape}
        print(f"{shape:11} {name:16}", end="", flush=True)
        try:
            for result in measurements:
                self.data["results"].append(which | result)
                self._write()
                print(f" {spell(result):>15}", end="", flush=True)
            print()
        except Exception as error:
            cause = "" if isinstance(error, Stopped) else f"{type(error).__name__}: "
            reason = f"{cause}{error}".strip()
            self.data["stopped"].append(which | {"reason": reason})
            self._write()
            print(f" stopped by {reason}", flush=True)

    def are_sound(self) -> bool:
        stopped = {entry["contender"] for entry in self.data["stopped"]}
        is_ours = stopped & {"moe4", "moe4_w4a16", "floor"}
        return all(r["ok"] for r in self.data["results"]) and not is_ours


def spell(result: dict[str, Any]) -> str:
    products = result.get("products_microseconds")
    time = f"{result['microseconds']:.1f}" + (f" ({products:.1f})" if products else "")
    return time if result["ok"] else f"WRONG {time}"


def take_turn(
    results: Results, name: str, worker: Worker, checker: Checker
) -> Iterator[dict[str, Any]]:
    results.describe(name, worker.kind.label, worker.begin_turn(), worker.kind.includes)
    for tokens, times, y in worker.results():
        yield {"tokens": tokens} | times | checker.verdict(worker.kind, tokens, y)


def measure_floor(results: Results, shape: Shape, tokens: list[int]) -> Iterator[dict[str, Any]]:
    report = floor.bench_report(shape, tokens)
    results.describe("floor", "Floor", report["moe4"], floor.INCLUDES)
    for check in report["checks"]:
        result = {"tokens": check["tokens"], "microseconds": check["floor_microseconds"]}
        yield result | {"ok": True, "dense_teraflops": report["dense_teraflops"]}


def read_options(arguments: list[str] | None) -> argparse.Namespace:
    parser, names = argparse.ArgumentParser(description=__doc__), [*CONTENDERS, "floor"]
    parser.add_argument("out", type=Path, help="the JSON file to write")
    parser.add_argument("--shape", nargs="+", default=list(SHAPES), help=SHAPE_HELP)
    parser.add_argument("--contender", nargs="+", choices=names, default=names)
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--compile-limit", type=float, default=300, help="seconds, for all peers")
    options = parser.parse_args(arguments)
    options.shapes, options.tokens = {}, sorted(set(options.tokens))
    for name in options.shape:
        try:
            options.shapes[name] = find_shape(name)
        except (ValueError, moe4.Error) as error:
            parser.error(f"--shape {name}: {error}")
    if options.tokens[0] < 1:
        parser.error(f"--tokens: {options.tokens[0]} is below 1")
    options.turns = [
        (shape, name)
        for shape in options.shapes
        for name, kind in CONTENDERS.items()
        if name in options.contender and options.shapes[shape].format in kind.formats
    ]
    if not options.turns and "floor" not in options.contender:
        parser.error("none of these contenders takes the format of one of these shapes")
    return options


def main(arguments: list[str] | None = None, device: str = "cuda") -> int:
    options, start = read_options(arguments), time.monotonic()
    with contextlib.ExitStack() as ends:
        workers, shapes, room = {}, options.shapes, room_for_large_batches()
        for shape, name in options.turns:
            workers[shape, name] = Worker(
                CONTENDERS[name], shapes[shape], options.tokens, device, room
            )
            ends.callback(workers[shape, name].end)
        try:
            results = Results(options.out, moe4.Device(device), shapes)
        except (moe4.Error, OSError) as error:
            print(error, file=sys.stderr)
            return 2
        timed = {shape for shape, _ in workers}
        checkers = {s: Checker(Work(shapes[s], device), options.tokens) for s in timed}
        torch.cuda.empty_cache()
        for worker in workers.values():
            worker.wait_until_ready(start + options.compile_limit)
        print(f"The kernels were ready after {time.monotonic() - start:.0f} s.")
        print(f"{results.data['device']}: microseconds a layer (and a peer's two products alone)")
        print(f"{'tokens':28}" + "".join(f" {count:15}" for count in options.tokens))
        for (shape, name), worker in workers.items():
            results.collect(name, shape, take_turn(results, name, worker, checkers[shape]))
            worker.end()
    for shape in shapes if "floor" in options.contender else ():
        results.collect("floor", shape, measure_floor(results, shapes[shape], options.tokens))
    return 0 if results.are_sound() else 1


if __name__ == "__main__":
    sys.exit(main())
