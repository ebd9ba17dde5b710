"""Holds the oracle to a recording, and counts the values of y that each recipe got right.

python -m scripts.kernels.check FOLDER [--trained FILE.npz] [--only 'triton.small-*' ...]
"""

import argparse
import collections
import dataclasses
import functools
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import moe4
from scripts.kernels import goldens, predict
from scripts.kernels.cases import Case
from scripts.kernels.layers import Array, Layer
from scripts.kernels.records import Record, load, row_hashes
from scripts.vllm.patterns import is_chosen


class Result(NamedTuple):
    case: Case
    variant: str
    verdict: str  # "equal", "refused" or "differs"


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
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--like", metavar="RELEASE", help="tries the recipes of this vLLM release")
    either.add_argument("--goldens", type=Path, help="adds the equal calls' digests to this file")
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


def _compare(record: Record, variant: str, trained: Path | None) -> tuple[str, str]:
    """The verdict, and its reason."""
    case = record.case
    if case.tokens and predict.given(case, trained) != record.facts["inputs"]:
        return "differs", ": the inputs are not those that were recorded"
    call = case, variant, trained, record.arrays.get("sorted_ids"), 1
    try:
        wrong = np.flatnonzero(predict.hashes(*call) != predict.recorded(record))
    except moe4.UnsupportedError as error:
        return "refused", f": {error}"
    except moe4.ArgumentError as error:
        return "differs", f": {error}"
    if not len(wrong):
        return "equal", ""
    if not case.tokens:
        return "differs", " in the activation"
    where = _first_stage(record, predict.stages(*call))
    return "differs", f" in {len(wrong)} tokens of y: {wrong[:5].tolist()}{where}"


def _check(trained: Path | None, like: str | None, record: Record) -> Result:
    variant = predict.variant(dataclasses.replace(record, release=like or record.release))
    assert variant
    verdict, reason = _compare(record, variant, trained)
    print(f"{record.case.name}.{record.release}: {variant}: {verdict}{reason}", flush=True)
    return Result(record.case, variant, verdict)


def _table(results: list[Result]) -> str:
    groups = collections.defaultdict(list)
    for result in results:
        recipe, *settings = result.variant.split("+")
        kept = [name for name in settings if name in ("f32_scales", "f32_weights", "dynamic")]
        if recipe.startswith(("vllm_marlin", "vllm_humming")):
            recipe += f" {Layer(result.case.layer).format.name}"
        groups["+".join([recipe, *kept])].append(result)
    lines = [f"{'recipe':42}  equal calls  their values  shapes     tokens  differ  refused"]
    for recipe, group in sorted(groups.items()):
        equal = [case for case, _, verdict in group if verdict == "equal" and case.tokens]
        shapes, tokens = [Layer(case.layer).shape for case in equal], [c.tokens for c in equal]
        values = sum(shape.hidden * count for shape, count in zip(shapes, tokens, strict=True))
        span = f"{min(tokens)}-{max(tokens)}" if tokens else "-"
        verdicts = collections.Counter(result.verdict for result in group)
        lines.append(
            f"{recipe:42}{len(equal):13}{values:14,}{len(set(shapes)):8}{span:>11}"
            f"{verdicts['differs']:8}{verdicts['refused']:9}"
        )
    return "\n".join(lines)


def _products(record: Record) -> int:
    _, top_k, hidden, intermediate = Layer(record.case.layer).shape
    return record.case.tokens * top_k * hidden * intermediate


def main() -> int:
    arguments = _arguments()

    def is_checked(record: Record) -> bool:
        name = f"{record.case.name}.{record.release}"
        is_named = is_chosen(name, arguments.only, arguments.skip)
        has_weights = arguments.trained or not Layer(record.case.layer).is_trained
        return bool(is_named and has_weights and predict.variant(record))

    tables = (r for r in load(arguments.folder / "layers") if "activation" in r.arrays)
    records = list(filter(is_checked, [*load(arguments.folder / "records"), *tables]))
    if not records:
        raise SystemExit(f"{arguments.folder}: it has no such records")
    # A layer's records stay together, since building it takes time. The slowest layers come first.
    slowest: dict[str, int] = collections.defaultdict(int)
    for record in records:
        slowest[record.case.layer] = max(slowest[record.case.layer], _products(record))
    records.sort(key=lambda r: (-slowest[r.case.layer], r.case.layer, r.case.kernel, r.release))
    check = functools.partial(_check, arguments.trained, arguments.like)
    with ProcessPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(check, records))
    print(_table(results))
    if arguments.goldens:
        pairs = zip(records, results, strict=True)
        goldens.add(arguments.goldens, (r for r, result in pairs if result.verdict == "equal"))
    return int(any(result.verdict == "differs" for result in results))


if __name__ == "__main__":
    sys.exit(main())
