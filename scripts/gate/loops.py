#!/usr/bin/env python3
"""Fail if a prefill kernel's loop over units or rows holds IMAD.WIDE or IMAD.HI.

Each of them stalls the tensor cores: see kernels/ptx/sectors.cuh. Such a loop is one that issues
wgmma, cp.async, a TMA copy or a global store, lies in a warp's loop over jobs, and holds no smaller
loop that does. The waits in it count, and so do the functions that it calls.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

KERNEL = re.compile("prefill")
WIDE = re.compile(r"IMAD\.(WIDE|HI)")  # not UIMAD, which has a unit of its own
WORK = re.compile(r"[A-Z]GMMA|LDGSTS|UBLKCP|UTMALDG|STG\b")
LINE = re.compile(r"/\*([0-9a-f]{4,})\*/ +(@\S+ )?([^;]*?) ?;")
STEP = 16  # bytes of an instruction


class Instruction(NamedTuple):
    is_predicated: bool
    text: str

    @property
    def target(self) -> int:
        return int(self.text.split()[-1], 16)


Code = dict[int, Instruction]
Graph = dict[int, list[int]]


def read_kernels(sass: str) -> Iterator[tuple[str, Code]]:
    for function in sass.split("Function : ")[1:]:
        name = function.split(maxsplit=1)[0]
        if KERNEL.search(name):
            lines = LINE.findall(function)
            yield name, {int(at, 16): Instruction(bool(p), text) for at, p, text in lines}


def successors(at: int, instruction: Instruction) -> list[int]:
    operation = instruction.text.split()[0]
    if operation == "BRA.U.ANY":  # it repeats a uniform instruction for each lane that differs
        return [at + STEP]
    if operation.startswith("BRA"):
        always = not instruction.is_predicated and "," not in instruction.text
        return [instruction.target] if always else [at + STEP, instruction.target]
    ends = operation.startswith(("EXIT", "RET", "BRX")) and not instruction.is_predicated
    return [] if ends else [at + STEP]


def flow_of(code: Code) -> Graph:
    """The listing lacks indirect branches' tables, so they lead wherever nothing else does."""
    graph = {at: [to for to in successors(at, i) if to in code] for at, i in code.items()}
    called = {i.target for i in code.values() if i.text.startswith("CALL")}
    unreached = set(code) - called - {0} - {to for targets in graph.values() for to in targets}
    for at, instruction in code.items():
        if instruction.text.startswith("BRX"):
            graph[at] += unreached
    return graph


def finishing_order(graph: Graph, starts: list[int], seen: set[int]) -> list[int]:
    """Of a depth-first search that adds to `seen`, and does not enter it."""
    order, stack = [], [(-1, iter(starts))]
    while stack:
        step = next((to for to in stack[-1][1] if to not in seen), None)
        if step is None:
            order.append(stack.pop()[0])
        else:
            seen.add(step)
            stack.append((step, iter(graph[step])))
    return order[:-1]


def outer_loops(graph: Graph) -> Iterator[Graph]:
    """Each strongly connected part, without the edges back to its entries."""
    sources: Graph = {at: [] for at in graph}
    for at, targets in graph.items():
        for to in targets:
            sources[to].append(at)
    seen: set[int] = set()
    for start in reversed(finishing_order(graph, sorted(graph), set())):
        part = set(finishing_order(sources, [start], seen))
        if len(part) > 1:
            body = {at for at in part - {start} if part.issuperset(sources[at])}
            yield {at: [to for to in graph[at] if to in body] for at in part}


def innermost_working_loops(code: Code, graph: Graph) -> Iterator[Graph]:
    for loop in outer_loops(graph):
        if any(WORK.match(code[at].text) for at in loop):
            yield from list(innermost_working_loops(code, loop)) or [loop]


def faults_of(name: str, code: Code) -> tuple[int, list[str]]:
    """How many loops count, and what is wrong with them."""
    graph, faults = flow_of(code), []
    loops = [loop for jobs in outer_loops(graph) for loop in innermost_working_loops(code, jobs)]
    if not any("GMMA" in code[at].text for loop in loops for at in loop):
        faults.append(f"{name}: no loop of wgmma was found in a loop over jobs")
    for loop in loops:
        calls = [code[at].target for at in loop if code[at].text.startswith("CALL")]
        work = "+".join(sorted({m[0] for at in loop if (m := WORK.match(code[at].text))}))
        faults += [
            f"{name}: the {work} loop from {min(loop):#x} has {code[at].text} at {at:#x}"
            for at in sorted([*loop, *finishing_order(graph, calls, set())])
            if WIDE.match(code[at].text)
        ]
    return len(loops), faults


def disassemble(path: Path) -> str:
    if path.suffix == ".sass":
        return path.read_text()
    program = shutil.which("cuobjdump", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if not program:
        raise OSError("cuobjdump is not on the PATH. It and nvdisasm come with the CUDA Toolkit")
    done = subprocess.run([program, "-sass", path], capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(f"cuobjdump cannot read {path}: {done.stderr.strip()}")
    return done.stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files", nargs="+", type=Path, help="objects, or listings that end in .sass"
    )
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            listings = pool.map(disassemble, parser.parse_args().files)
            kernels = [faults_of(*kernel) for sass in listings for kernel in read_kernels(sass)]
    except OSError as error:
        print(f"FAILED: {error}.")
        return 2
    faults = [fault for _, found in kernels for fault in found]
    if faults or not kernels:
        print(*faults or ["no prefill kernel was found"], "FAILED", sep="\n")
        return 1
    loops = sum(count for count, _ in kernels)
    print(f"OK: no wide multiplication in {loops} loops of {len(kernels)} prefill kernels.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
