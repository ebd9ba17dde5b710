"""Measure how often the judge calls a correct output wrong, and how often it catches and names a
planted fault. docs/judge.md has the results. The exit code is 1 if a correct output was called
wrong, or a kernel could not be run."""

import argparse
import os
import statistics
import sys
import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from engines import CPU_KERNELS, GPU_KERNELS, Kernel
from faults import FAULTS, Candidate, correct
from layers import Experts, Problem, Projection, draw

import moe4
from moe4.testing import Judgement, judge

ORACLE = moe4.Device("cpu", threads=1)


@dataclass(frozen=True)
class Outcome:
    seed: int
    judgement: Judgement
    is_named: bool = False


Outcomes = dict[tuple[str, int], Outcome]  # by kernel and 0, or by fault and activation bits


def bank_of(matrix: Projection) -> moe4.Bank:
    return moe4.Bank(
        "nvfp4",
        matrix.codes[..., 0::2] | matrix.codes[..., 1::2] << 4,
        matrix.scales,
        global_scales=matrix.global_scales,
        input_scales=matrix.input_scales,
    )


def layer_of(problem: Problem) -> moe4.Layer:
    def parts(experts: Experts) -> dict[str, Any]:
        banks = {name: bank_of(getattr(experts, name)) for name in ("gate", "up", "down")}
        return banks | {"activation": experts.activation}

    router = moe4.Router(
        moe4.Bank("bf16", problem.router),
        problem.top_k,
        scoring="softmax" if problem.selection_bias is None else "sigmoid",
        selection_bias=problem.selection_bias,
        normalize=True,
    )
    shared = moe4.SharedExpert(**parts(problem.shared)) if problem.shared else None
    return moe4.Layer(**parts(problem.routed), router=router, shared=shared, device=ORACLE)


def judge_candidate(problem: Problem, layer: moe4.Layer, candidate: Candidate) -> Judgement:
    """The judge is never told the activations' bits, and the routes only at even seeds."""
    routes = () if problem.seed % 2 else (candidate.ids, candidate.weights)
    return judge(candidate.y, layer, problem.x, *routes)


def points_at_fault(judgement: Judgement, candidate: Candidate) -> bool:
    experts = [entry["expert"] for entry in judgement.details["experts"] if entry["off"]]
    if candidate.expert is not None:
        return experts == [candidate.expert]
    return candidate.channel is None or judgement.details["channels_off"] == [candidate.channel]


def study_layer(kernels: dict[str, Kernel], faults: list[str], tokens: int, seed: int) -> Outcomes:
    problem = draw(seed, tokens)
    layer = layer_of(problem)
    outcomes = {}
    for name, kernel in kernels.items():
        try:
            candidate = correct(kernel, problem)
        except RuntimeError:
            print(f"{name}, seed {seed}: {traceback.format_exc(limit=-1)}", file=sys.stderr)
            continue
        outcomes[name, 0] = Outcome(seed, judge_candidate(problem, layer, candidate))
    four_bits = Kernel(input_scales="own" if seed % 4 < 2 else "largest")
    for name in faults:
        expected, fault = FAULTS[name]
        for bits, kernel in ((16, Kernel()), (4, four_bits)):
            candidate = fault(kernel, problem)
            judgement = judge_candidate(problem, layer, candidate)
            is_named = judgement.fault == expected and points_at_fault(judgement, candidate)
            outcomes[name, bits] = Outcome(seed, judgement, is_named)
    return outcomes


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
        f"{'correct kernel':34} layers  wrong  bound used     error     token    expert   channel"
    )
    for (name, bits), outcomes in results.items():
        if not bits:
            print_kernel(name, outcomes)
    if faults:
        print(f"\n{'fault':34}16-bit: caught  named   4-bit: caught  named")
    for name in faults:
        counts = [
            f"{count_wrong(results[name, bits]):14}{sum(o.is_named for o in results[name, bits]):7}"
            for bits in (16, 4)
        ]
        print(f"{name:34}" + "  ".join(counts))


def print_misses(results: dict[tuple[str, int], list[Outcome]]) -> None:
    for (name, bits), outcomes in results.items():
        for outcome in outcomes:
            if not outcome.is_named if bits else outcome.judgement.verdict == "wrong":
                label = f"{name}, {bits}-bit" if bits else name
                print(f"\n{label}, seed {outcome.seed}: {outcome.judgement.text}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--cuda", action="store_true", help="judge the GPU's kernels, and no fault")
    parser.add_argument("--no-faults", action="store_true")
    parser.add_argument("--only", default="", help="the kernels and faults with this in their name")
    parser.add_argument("--misses", action="store_true", help="print the report of each miss")
    parser.add_argument("--threads", type=int, default=min(16, len(os.sched_getaffinity(0))))
    options = parser.parse_args()
    offered = GPU_KERNELS if options.cuda else CPU_KERNELS
    kernels = {name: kernel for name, kernel in offered.items() if options.only in name}
    faults = [name for name in FAULTS if options.only in name]
    if options.cuda or options.no_faults:
        faults = []
    seeds = range(options.first_seed, options.first_seed + options.layers)

    torch.set_num_threads(1)
    device = torch.cuda.get_device_name() if options.cuda else "the CPU"
    print(f"PyTorch {torch.__version__} on {device}, seeds {seeds[0]} to {seeds[-1]}", flush=True)
    results = defaultdict(list)
    with ThreadPoolExecutor(options.threads) as pool:
        for outcomes in pool.map(partial(study_layer, kernels, faults, options.tokens), seeds):
            for key, outcome in outcomes.items():
                results[key].append(outcome)
    print_tables(results, faults)
    if options.misses:
        print_misses(results)
    runs = [results[name, 0] for name in kernels]
    return int(any(len(run) < len(seeds) or count_wrong(run) for run in runs))


if __name__ == "__main__":
    sys.exit(main())
