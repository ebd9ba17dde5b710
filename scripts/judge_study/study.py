"""Measure how often the judge calls a correct output wrong, and how often it catches and names a
planted fault, on random layers or on trained ones. It needs transformers and compressed-tensors.
docs/evidence.md has the results. The exit code is 1 if a correct output was called wrong."""

import argparse
import os
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import granite
import layers
import torch
from engines import CPU_KERNELS, EIGHT_BIT_KERNELS, GPU_KERNELS, GRANITE_KERNELS, Kernel
from faults import FAULTS, Candidate, correct
from layers import Dense, Experts, Fp8, Problem, Projection
from quantizers import largest, nvfp4, own

import moe4
from moe4.testing import Judgement, judge

ORACLE = moe4.Device("cpu", threads=1)
BITS = (16, 8, 4)
# The eight-bit kernels in which the faults are planted, in turn.
FAULTY = (
    "FP8, groups, as Triton",
    "FP8, powers of two",
    "FP8, token's, two halves",
    "FP8, largest scale",
    "INT8, token's scale",
)


@dataclass(frozen=True)
class Outcome:
    row: tuple[str, int]  # a kernel and 0, or a fault and the activations' bits
    case: str
    judgement: Judgement
    is_named: bool = False


def bank_of(matrix: Projection | Fp8 | Dense) -> moe4.Bank:
    if isinstance(matrix, Fp8):
        return moe4.Bank(
            "fp8",
            matrix.codes.to(torch.float8_e4m3fn),
            matrix.scales,
            global_scales=matrix.global_scales,
            input_scales=matrix.input_scales,
        )
    if isinstance(matrix, Dense):
        return moe4.Bank("bf16", matrix.weights.bfloat16())
    return moe4.Bank(
        "nvfp4",
        matrix.codes[..., 0::2] | matrix.codes[..., 1::2] << 4,
        matrix.scales,
        global_scales=matrix.global_scales,
        input_scales=matrix.input_scales,
    )


def layer_of(problem: Problem, routed_factor: float = 1) -> moe4.Layer:
    def parts(experts: Experts) -> dict[str, Any]:
        banks = {name: bank_of(getattr(experts, name)) for name in ("gate", "up", "down")}
        banks["down"] = replace(banks["down"], biases=experts.down_bias)
        activation = "clamped_silu" if experts.limit else experts.activation
        return banks | {"activation": activation, "activation_limit": experts.limit}

    router = moe4.Router(
        moe4.Bank("bf16", problem.router),
        problem.top_k,
        scoring="softmax" if problem.selection_bias is None else "sigmoid",
        selection_bias=problem.selection_bias,
        normalize=True,
        scale=routed_factor,
    )
    shared = moe4.SharedExpert(**parts(problem.shared)) if problem.shared else None
    return moe4.Layer(**parts(problem.routed), router=router, shared=shared, device=ORACLE)


def names_fault(judgement: Judgement, name: str | None, candidate: Candidate) -> bool:
    """With 16 blocks a row the two faults of tiling are one, and the report says so."""
    experts = [entry["expert"] for entry in judgement.details["experts"] if entry["off"]]
    is_twin = str(name).startswith("scales_read") and "which is the same here" in judgement.text
    return (
        name is not None
        and (judgement.fault == name or is_twin)
        and (candidate.expert is None or experts == [candidate.expert])
        and (candidate.channel is None or judgement.details["channels_off"] == [candidate.channel])
    )


def study_problem(
    problem: Problem, formats: int, kernels: dict[str, Kernel], faults: list[str]
) -> Iterator[Outcome]:
    """The judge is never told the activations' bits. It sees each correct kernel with its routes
    and without, and each fault one of those ways. Of a layer in two formats, bf16 has the
    faults that it can have. FP8 has those of eight bits."""
    layer, seed = layer_of(problem), problem.seed
    format_ = {Projection: "NVFP4", Fp8: "FP8", Dense: "bf16"}[type(problem.routed.up)]

    def judged(candidate: Candidate, has_routes: bool) -> tuple[str, Judgement]:
        factor = candidate.routed_factor
        is_plain = factor == 1 and not candidate.model
        model = layer if is_plain else layer_of(candidate.model or problem, factor)
        routes = (candidate.ids, candidate.weights * factor) if has_routes else ()
        case = f"seed {seed}, {format_}, {'with' if routes else 'no'} routes"
        return case, judge(candidate.y, model, problem.x, *routes)

    for name, kernel in kernels.items():
        if (format_ == "FP8") == (name in EIGHT_BIT_KERNELS) and (
            format_ != "bf16" or not kernel.quantizer
        ):
            candidate = correct(kernel, problem)
            yield from (Outcome((name, 0), *judged(candidate, way)) for way in (True, False))
    by_bits = {
        16: Kernel(),
        8: EIGHT_BIT_KERNELS[FAULTY[seed // 2 % len(FAULTY)]],
        4: Kernel(quantizer=nvfp4(own if seed % 4 < 2 else largest)),
    }
    for name in faults:
        fault = FAULTS[name]
        for bits in fault.bits:
            is_plain = bits == 16 and formats > 1 and not fault.needs_nvfp4
            if format_ != ("FP8" if bits == 8 else "bf16" if is_plain else "NVFP4"):
                continue
            candidate = fault.plant(by_bits[bits], problem)
            case, judgement = judged(candidate, seed % 2 == 0)
            yield Outcome(
                (name, bits), case, judgement, names_fault(judgement, fault.name, candidate)
            )


def in_turn(kernels: dict[str, Kernel], seed: int, count: int) -> dict[str, Kernel]:
    first = seed * count
    return {
        name: kernel
        for place, (name, kernel) in enumerate(kernels.items())
        if (place - first) % len(kernels) < count
    }


def count_wrong(outcomes: list[Outcome]) -> int:
    return sum(outcome.judgement.verdict == "wrong" for outcome in outcomes)


def print_kernel(name: str, outcomes: list[Outcome]) -> None:
    details = [outcome.judgement.details for outcome in outcomes]
    figures = [statistics.median(entry["error"] for entry in details)] + [
        statistics.median(entry["smallest_visible"][key] for entry in details)
        for key in ("token", "expert", "channel")
    ]
    used = max(entry["bound_used"] for entry in details)
    print(
        f"{name:34}{len(outcomes):7}{count_wrong(outcomes):7}{used:12.0%}"
        + "".join(f"{figure:10.2%}" for figure in figures)
    )


def print_tables(results: dict[tuple[str, int], list[Outcome]], faults: list[str]) -> None:
    print(f"{'':70}{'smallest visible error, median':>30}")
    print(
        f"{'correct kernel':34}  cases  wrong  bound used     error     token    expert   channel"
    )
    for (name, bits), outcomes in results.items():
        if not bits:
            print_kernel(name, outcomes)
    print(f"\n{'fault':34}" + "".join(f"{bits:3} bits: caught  named  misnamed" for bits in BITS))
    for name in faults:
        print(f"{name:34}", end="")
        for outcomes in (results[name, bits] for bits in BITS):
            named = sum(outcome.is_named for outcome in outcomes)
            misnamed = sum(bool(outcome.judgement.fault) for outcome in outcomes) - named
            print(f"{len(outcomes):8}{count_wrong(outcomes):8}{named:7}{misnamed:10}", end="")
        print()


def is_miss(outcome: Outcome) -> bool:
    name, bits = outcome.row
    if (outcome.judgement.verdict == "wrong") != bool(bits):
        return True
    return bool(bits and (FAULTS[name].name or outcome.judgement.fault) and not outcome.is_named)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trained", action="store_true", help=f"take those of {granite.MODEL}")
    parser.add_argument("--layers", type=int, help="default: 200, or all 24 trained ones")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--cuda", action="store_true", help="judge the GPU's kernels, and no fault")
    parser.add_argument("--eight-bits", action="store_true", help="only FP8 and INT8 activations")
    parser.add_argument("--only", default="", help="a pattern for the kernels' and faults' names")
    parser.add_argument("--in-turn", type=int, metavar="N", help="give each layer only N kernels")
    parser.add_argument("--misses", action="store_true", help="print the report of each miss")
    parser.add_argument("--threads", type=int, default=min(16, len(os.sched_getaffinity(0))))
    options = parser.parse_args()
    offered = GPU_KERNELS if options.cuda else GRANITE_KERNELS if options.trained else CPU_KERNELS
    if not options.cuda:
        offered = EIGHT_BIT_KERNELS if options.eight_bits else offered | EIGHT_BIT_KERNELS
    kernels = {name: kernel for name, kernel in offered.items() if re.search(options.only, name)}
    faults = [name for name in FAULTS if re.search(options.only, name) and not options.cuda]
    count = options.layers or (granite.LAYERS if options.trained else 200)
    seeds = range(options.first_seed, options.first_seed + count)
    if options.trained and not granite.CACHE.exists():
        granite.capture_states()

    def study_seed(seed: int) -> list[Outcome]:
        problems = (granite if options.trained else layers).draw(seed, options.tokens)
        chosen = [] if options.eight_bits else problems
        taken = in_turn(kernels, seed, options.in_turn) if options.in_turn else kernels
        return [
            outcome
            for each in [*chosen, layers.fp8_problem(problems)]
            for outcome in study_problem(each, len(problems), taken, faults)
        ]

    torch.set_num_threads(1)
    device = torch.cuda.get_device_name() if options.cuda else "the CPU"
    print(f"PyTorch {torch.__version__} on {device}, seeds {seeds[0]} to {seeds[-1]}", flush=True)
    results = defaultdict(list)
    with ThreadPoolExecutor(options.threads) as pool:
        for outcome in chain.from_iterable(pool.map(study_seed, seeds)):
            results[outcome.row].append(outcome)
            if options.misses and is_miss(outcome):
                print(f"{outcome.row}, {outcome.case}: {outcome.judgement.text}\n", flush=True)
    print_tables(results, faults)
    return int(any(count_wrong(results[name, 0]) for name in kernels))


if __name__ == "__main__":
    sys.exit(main())
