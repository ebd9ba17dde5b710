"""Holds the oracle to a recording, and counts the values of y that each recipe got right.

python -m scripts.kernels.check FOLDER [--trained FILE.npz] [--only 'triton.small-*' ...]
"""

import argparse
import collections
import fnmatch
import functools
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import moe4
from scripts.kernels import goldens, predict
from scripts.kernels.layers import Array, Layer
from scripts.kernels.records import Record, input_hashes, load, row_hashes


class Result(NamedTuple):
    name: str
    variant: str
    values: int
    fault: str  # empty if every token has the kernel's bits


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="as record.py leaves it")
    parser.add_argument("--trained", type=Path, help="the file that record.py was given")
    names = "patterns of KERNEL.LAYER.TOKENS.TILE.RELEASE"
    parser.add_argument("--only", nargs="+", default=["*"], help=names)
    parser.add_argument("--skip", nargs="+", default=[], help="likewise")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes")
    parser.add_argument("--goldens", type=Path, help="adds the kernels' digests to this file")
    return parser.parse_args()


def _first_stage(record: Record, stages: dict[str, Array]) -> str:
    """Where the difference begins, as far as the record shows."""
    layer, tokens = Layer(record.case.layer), record.case.tokens
    halves = [stages[name] for name in ("g", "u") if name in stages]
    gate_up = np.stack(halves, -1 if "oss" in layer.traits else -2)
    ours = {"gate_up": gate_up, "h": stages["h"], "d": stages["d"]}
    for name, values in ours.items():
        rows, kept = values.reshape(tokens, -1), record.arrays.get(name)
        if kept is not None and kept.dtype == rows.dtype and kept.shape[1] == rows.shape[1]:
            hashes = record.arrays[f"{name}_hashes"]
            if wrong := np.count_nonzero(row_hashes(rows[: len(hashes)]) != hashes):
                return f"; {name} differs in {wrong} of the first {len(hashes)}"
    return ""


def _fault(record: Record, variant: str, trained: Path | None) -> str:
    case, arrays = record.case, record.arrays
    if input_hashes(case, Layer(case.layer, trained)) != record.facts["inputs"]:
        return "the inputs are not those that were recorded"
    try:
        stages = predict.stages(case, variant, trained, arrays.get("sorted_ids"), threads=1)
    except moe4.Error as error:
        return f"refused: {error}"
    wrong = np.flatnonzero(row_hashes(stages["y"]) != arrays["y_hashes"])
    if not len(wrong):
        return ""
    return f"y differs in {len(wrong)} tokens: {wrong[:5].tolist()}{_first_stage(record, stages)}"


def _check(trained: Path | None, record: Record) -> Result:
    variant, case = predict.variant(record), record.case
    assert variant
    values = case.tokens * Layer(case.layer).shape.hidden
    result = Result(
        f"{case.name}.{record.release}", variant, values, _fault(record, variant, trained)
    )
    print(f"{result.name}: {variant}: {result.fault or 'equal'}", flush=True)
    return result


def _table(results: list[Result]) -> str:
    groups = collections.defaultdict(list)
    for result in results:
        recipe, *settings = result.variant.split("+")
        kept = [name for name in settings if name in ("f32_scales", "f32_weights", "dynamic")]
        if recipe.startswith(("vllm_marlin", "vllm_humming")):
            recipe += f" {Layer(result.name.split('.')[1]).format.name}"
        groups["+".join([recipe, *kept])].append(result)
    lines = [f"{'recipe':48}{'equal calls':>12}{'their values':>14}{'other calls':>13}"]
    for recipe, group in sorted(groups.items()):
        equal = [result.values for result in group if not result.fault]
        lines.append(f"{recipe:48}{len(equal):12}{sum(equal):14,}{len(group) - len(equal):13}")
    return "\n".join(lines)


def _products(record: Record) -> int:
    _, top_k, hidden, intermediate = Layer(record.case.layer).shape
    return record.case.tokens * top_k * hidden * intermediate


def main() -> int:
    arguments = _arguments()

    def is_chosen(record: Record) -> bool:
        name = f"{record.case.name}.{record.release}"
        only, skip = (
            any(fnmatch.fnmatch(name, pattern) for pattern in patterns)
            for patterns in (arguments.only, arguments.skip)
        )
        has_weights = arguments.trained or not Layer(record.case.layer).is_trained
        return bool(only and not skip and has_weights and predict.variant(record))

    records = list(filter(is_chosen, load(arguments.folder / "records")))
    if not records:
        raise SystemExit(f"{arguments.folder}: it has no such records")
    if arguments.goldens:
        goldens.add(arguments.goldens, records)
    # A layer's records stay together, since building it takes time. The slowest layers come first.
    slowest: dict[str, int] = collections.defaultdict(int)
    for record in records:
        slowest[record.case.layer] = max(slowest[record.case.layer], _products(record))
    records.sort(key=lambda r: (-slowest[r.case.layer], r.case.layer, r.case.kernel, r.release))
    with ProcessPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(functools.partial(_check, arguments.trained), records))
    print(_table(results))
    return int(any(result.fault for result in results))


if __name__ == "__main__":
    sys.exit(main())
