"""Checks that the package gives the oracle's bits on CUDA tensors. It needs no pytest.

    python3 tools/python/check_gpu.py

With `--device cpu` it only rehearses: the oracle is compared with itself, and what needs CUDA is
skipped.
"""

import argparse
import contextlib
import functools
import io
import runpy
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import moe4
from moe4 import ops
from moe4._abi import FORMATS
from moe4.testing import Case, fuzz

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
DELAY_CYCLES = 20_000_000  # long enough for work on another stream to overtake

Calls = list[tuple[Callable[..., Any], tuple[Any, ...]]]


def each_tensor(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, dict):
        return {name: each_tensor(part, change) for name, part in value.items()}
    if isinstance(value, tuple | list):
        return tuple(each_tensor(part, change) for part in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def moved(value: Any, place: str) -> Any:
    return each_tensor(value, lambda tensor: tensor.to(place))


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[Any] = []
    each_tensor(value, found.append)
    return found


def expect_same(what: object, ours: Any, oracles: Any) -> int:
    pairs = list(zip(tensors_in(ours), tensors_in(oracles), strict=True))
    for number, pair in enumerate(pairs):
        first, second = (tensor.cpu().flatten().view(torch.uint8) for tensor in pair)
        if pair[0].shape != pair[1].shape or not torch.equal(first, second):
            raise AssertionError(f"{what}: result {number} is not the oracle's")
    return len(pairs)


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape).bfloat16()


def layers_of(folder: Path, place: str) -> tuple[moe4.Layer, moe4.Layer]:
    with moe4.Checkpoint(folder / "checkpoint") as checkpoint:
        number = checkpoint.layers[0]
        return checkpoint.layer(number, device=place), checkpoint.layer(number)


def operator_calls() -> Calls:
    tokens, k, experts, width = 19, 2, 4, 64
    x, logits, rows = random(tokens, width), random(tokens, experts), random(tokens * k, width)
    ids, weights = ops.top_k(logits, k)
    _, offsets, order = ops.permute(x, ids, experts)
    codes, tiled = ops.nvfp4_quantize(x, 0.01)
    _, plain = ops.nvfp4_restore_weight(codes, tiled)
    packed = torch.randint(2**31, (experts, 16, 8), dtype=torch.int32)
    affine = (packed, random(experts, 16, 2), random(experts, 16, 2))
    return [
        (ops.top_k, (logits, k)),
        (ops.combine, (rows.view(tokens, k, width), ids, weights, experts)),
        (ops.prepare_buckets, (ids, experts)),
        (ops.permute, (x, ids, experts)),
        (ops.weighted_reduce, (rows, weights.half(), order)),
        (ops.unpermute, (rows, order, weights)),
        (ops.grouped_gemm, (rows, random(experts, width, 24), offsets)),
        (ops.nvfp4_quantize, (x, 0.01)),
        (ops.nvfp4_dequantize, (codes, plain, 0.01)),
        (ops.nvfp4_prepare_weight, (codes, plain)),
        (ops.nvfp4_restore_weight, (codes, tiled)),
        (ops.gated_activation, (x, random(tokens, width))),
        (ops.nvfp4_gated_quantize, (x, random(tokens, width), 0.01)),
        (functools.partial(ops.nvfp4_norm_quantize, epsilon=1e-6), (x, random(width), 0.01)),
        (ops.affine_pack, (codes, 3)),
        (ops.affine_unpack, (packed[0], 4)),
        (ops.affine_dequantize, (*(piece[0] for piece in affine), 4)),
        (ops.affine_pair, (x, ids, affine, tuple(piece.flip(0) for piece in affine), 4)),
    ]


def every_call(place: str) -> Iterator[tuple[Callable[..., Any], tuple[Any, ...], Any]]:
    """Each function, its arguments on the host, and the oracle's result."""
    for function, arguments in operator_calls():
        yield function, arguments, function(*arguments)
    layer, oracle = layers_of(DATA / "families" / "qwen3_next", place)
    for tokens in (3, 200):
        x = random(tokens, layer.hidden)
        routed = (x, *oracle.route(x))
        for name, arguments in dict(forward=routed, experts=routed, route=(x,), block=(x,)).items():
            yield getattr(layer, name), arguments, getattr(oracle, name)(*arguments)


def check_calls(place: str) -> int:
    return sum(
        expect_same(function, function(*moved(arguments, place)), expected)
        for function, arguments, expected in every_call(place)
    )


def check_checkpoints(place: str) -> int:
    compared = 0
    for folder in sorted([*DATA.glob("families/*"), *DATA.glob("layouts/*")]):
        layer, oracle = layers_of(folder, place)
        given = load_file(folder / "input.safetensors")
        expected = oracle.trace(**given)
        for schedule in ("auto", "decode", "prefill"):
            stages = layer.trace(**moved(given, place), schedule=schedule)
            compared += expect_same(f"{folder.name}, {schedule}", stages, expected)
    return compared


def check_layers_from_arrays(place: str) -> int:
    compared = 0

    def kernel(case: Case) -> Any:
        nonlocal compared
        routed = (case.x, case.ids, case.weights)
        y = case.layer(device=place).forward(*routed)
        compared += expect_same(case, y, case.layer().forward(*moved(routed, "cpu")))
        return y

    for format in FORMATS:
        options: Any = {"format": format, "hidden": (64, 128), "intermediate": 64}
        fuzz(kernel, cases=2, device=place, exact=True, **options)
    return compared


def check_streams(place: str) -> int:
    """The inputs arrive late, so a call that is not on the current stream reads zeros."""

    def on_a_stream(call: Any) -> int:
        function, given, late, expected = call
        with torch.cuda.stream(torch.cuda.Stream(place)):
            torch.cuda._sleep(DELAY_CYCLES)
            for target, source in zip(tensors_in(late), tensors_in(given), strict=True):
                target.copy_(source)
            return expect_same(function, function(*late), expected)

    calls = []
    for function, arguments, expected in every_call(place):
        given = moved(arguments, place)
        function(*given)  # loading a kernel waits for all streams
        calls.append((function, given, each_tensor(given, torch.zeros_like), expected))
    torch.cuda.synchronize(place)
    with ThreadPoolExecutor(4) as pool:
        return sum(pool.map(on_a_stream, calls))


def check_graphs(place: str) -> int:
    """Captured on zeros, and replayed on the inputs."""
    calls = [(*call, moved(call[1], place)) for call in every_call(place)]
    inputs = [each_tensor(given, torch.zeros_like) for *_, given in calls]
    unused, _ = layers_of(DATA / "granite", place)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        unused.close()  # as the collector might
        results = [call[0](*arguments) for call, arguments in zip(calls, inputs, strict=True)]
    for target, source in zip(tensors_in(inputs), tensors_in([c[3] for c in calls]), strict=True):
        target.copy_(source)
    graph.replay()
    return sum(
        expect_same(function, result, expected)
        for (function, _, expected, _), result in zip(calls, results, strict=True)
    )


def check_refusals(place: str) -> int:
    layer, oracle = layers_of(DATA / "families" / "qwen3_moe", place)
    x = random(2, layer.hidden)
    ids, weights = oracle.route(x)
    misaligned = random(2 * layer.hidden + 1).to(place)[1:].view(2, -1)
    refusals: dict[str, Callable[[], object]] = {
        "x is on cpu": lambda: layer.block(x),
        f"x is on {place}": lambda: oracle.block(x.to(place)),
        "ids is on cpu": lambda: layer.forward(x.to(place), ids, weights),
        "align": lambda: layer.block(misaligned),
    }
    for message, call in refusals.items():
        try:
            call()
        except moe4.ArgumentError as error:
            if message not in str(error):
                raise
        else:
            raise AssertionError(f"nothing was raised in place of {message!r}")
    return len(refusals)


def check_the_example(place: str) -> int:
    """It chooses its own device."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "examples" / "gate_pytorch_moe.py"), run_name="__main__")
    if "dropped_route" not in output.getvalue():
        raise AssertionError(output.getvalue())
    return 1


ANYWHERE = (check_calls, check_checkpoints, check_layers_from_arrays)
ON_CUDA = (check_refusals, check_the_example, check_streams, check_graphs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda:0")
    device = moe4.Device(parser.parse_args().device)
    print(device.name)
    torch.manual_seed(0)
    failures = 0
    for check in ANYWHERE + ON_CUDA:
        start = time.perf_counter()
        try:
            is_run = device.is_gpu or check in ANYWHERE
            outcome = f"passed, {check(str(device))} checked" if is_run else "skipped"
        except Exception:
            traceback.print_exc()
            failures, outcome = failures + 1, "FAILED"
        print(f"{check.__name__}: {outcome} ({time.perf_counter() - start:.1f} s)", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
