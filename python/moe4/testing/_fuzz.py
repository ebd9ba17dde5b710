"""Feeds seeded cases to a function, judges what it returns, and shrinks and saves a failure."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from moe4 import _abi
from moe4._arrays import AnyArray
from moe4._device import DeviceLike
from moe4._errors import ArgumentError, FileContentError
from moe4._library import choice, flag, int32
from moe4._weights import ALL_CONSTANTS, Activation, Format, InputScaling, constant_of
from moe4.testing._case import Case
from moe4.testing._draw import Space, draw
from moe4.testing._judge import Judgement, Mismatch, floats_on_host, judge, objection
from moe4.testing._plan import Ranges
from moe4.testing._sample import Sample, load, save

Kernel: TypeAlias = Callable[[Case], AnyArray]
Sizes: TypeAlias = int | Iterable[int]

_SETTINGS = ("activation_bits", "exact", "any_quantizer", "expect")  # of a saved case's judge
MOST_SHRINK_TRIALS = 300
MOST_WEIGHTS = 1 << 23  # of a bank with more experts than usual, unless the caller asks for them


@dataclass(frozen=True)
class _Failure:
    sample: Sample
    cause: Exception  # the judge's Mismatch, or what the function raised
    y: Any = None

    @property
    def kind(self) -> object:
        """What shrinking must keep, so that it does not wander to another fault."""
        judgement = getattr(self.cause, "judgement", None)
        return type(self.cause), judgement and (judgement.verdict, judgement.fault == "other_bits")


@dataclass(frozen=True)
class _Trial:
    fn: Kernel
    device: "DeviceLike | None"
    activation_bits: Literal[4, 8, 16]
    exact: bool
    any_quantizer: bool
    expect: str  # "" if any correct y passes

    def output(self, case: Case) -> Any:
        return floats_on_host("y", self.fn(case), (case.tokens, case.hidden))[0]

    def judge(self, sample: Sample, y: Any) -> Judgement:
        x, ids, weights = (sample.arrays[name] for name in ("x", "ids", "weights"))
        return judge(
            y,
            sample.layer(),
            x,
            ids,
            weights,
            activation_bits=self.activation_bits,
            any_quantizer=self.any_quantizer,
            expect=self.expect or None,
        )

    def run(self, sample: Sample) -> _Failure | None:
        case = Case(sample, self.device)
        try:
            y = self.output(case)
        except Exception as error:
            return _Failure(sample, error)
        mismatch = objection(self.judge(sample, y), self.exact)
        return _Failure(sample, mismatch, y.copy()) if mismatch else None

    def save(self, failure: _Failure, folder: Path) -> Path:
        """Under a name that its content decides, so that tests may share a folder."""
        extras = {name: getattr(self, name) for name in _SETTINGS}
        digest = hashlib.sha256(f"{failure.sample} {extras}".encode())
        if failure.y is not None:
            extras["y"] = failure.y
        for array in (*failure.sample.arrays.values(), extras.get("y", b"")):
            digest.update(bytes(array))
        path = folder / f"case-{digest.hexdigest()[:12]}.npz"
        save(path, failure.sample, **extras)
        return path


def _smaller(sample: Sample, space: Space, dimension: str) -> Iterator[Sample]:
    """The sample cut down in one dimension, with the boldest cuts first."""
    if dimension == "routes":
        if sample.sizes["top_k"] > 1 == space.sizes["top_k"][0]:
            yield from sample.lone_experts(space.sizes["tokens"])
        return
    sizes = space.sizes[dimension]
    step = position = sizes.index(sample.sizes[dimension])
    while step:
        yield from sample.cuts(dimension, sizes[position - step])
        step //= 2


def _shrink(failure: _Failure, space: Space, trial: _Trial) -> Iterator[_Failure]:
    """Ever smaller failures of the same kind."""
    trials = 0
    while True:
        start = failure
        for dimension in ("routes", *failure.sample.sizes):
            for sample in _smaller(failure.sample, space, dimension):
                if (trials := trials + 1) > MOST_SHRINK_TRIALS:
                    return
                if (smaller := trial.run(sample)) and smaller.kind == failure.kind:
                    failure = smaller
                    yield failure
                    break
        if failure is start:
            return


def _try_to_save(failure: _Failure, trial: _Trial, folder: Path) -> tuple[Path | None, str]:
    """The path, and a line of the report. A folder that takes no file must not hide a failure."""
    try:
        path = trial.save(failure, folder)
    except OSError as error:
        return None, f"  not saved: {error}"
    return path, f"  saved as {path}"


def _report(title: str, found: _Failure, space: Space, trial: _Trial, folder: Path) -> Mismatch:
    # Saved before the function runs again, since a faulty kernel may end the process.
    path, where = _try_to_save(found, trial, folder)
    lines = [f"{title} failed: {found.sample}", where]
    smallest = found
    # After a CUDA fault no more tensors can be made, and a cut may leave nothing to judge.
    with contextlib.suppress(RuntimeError, ArgumentError):
        for smallest in _shrink(found, space, trial):  # noqa: B007
            pass
    if smallest is not found:
        path, where = _try_to_save(smallest, trial, folder)
        lines += [f"It shrinks to: {smallest.sample}", where]
    if path:
        device = trial.device and str(trial.device)
        lines.append(f"To run it again: moe4.testing.replay({str(path)!r}, fn, {device=})")
    lines.append("")

    cause = smallest.cause
    judged = smallest.y is not None
    lines.append(str(cause) if judged else f"The function raised {type(cause).__name__}: {cause}")
    mismatch = Mismatch("\n".join(lines))
    mismatch.path = path
    mismatch.judgement = getattr(cause, "judgement", None)
    mismatch.__cause__ = None if judged else cause
    return mismatch


def _ascending(name: str, sizes: Sizes, multiple: int = 1) -> list[int]:
    given = sizes if isinstance(sizes, Iterable) else [sizes]
    result = sorted({int32(name, size) for size in given})
    if not result:
        raise ArgumentError(f"{name} is empty")
    for size in result:
        if size < 1 or size % multiple:
            raise ArgumentError(f"{name} has {size}, but needs positive multiples of {multiple}")
    return result


def _ranges(given: dict[str, Sizes | None], multiple: int) -> tuple[Ranges, Ranges]:
    """All the sizes that cases may have, and the usual ones. What is given is all usual."""
    widths = range(multiple, 385, multiple)
    defaults = dict(tokens=range(1, 131), experts=range(1, 17), hidden=widths, intermediate=widths)
    usual = {}
    for name, sizes in given.items():
        step = multiple if name in ("hidden", "intermediate") else 1
        usual[name] = _ascending(name, defaults.get(name, ()) if sizes is None else sizes, step)
    least_k, most_usual = usual["top_k"][0], usual["experts"][-1]
    if least_k > most_usual:
        raise ArgumentError(f"top_k is more than the {most_usual} experts")
    usual["experts"] = [size for size in usual["experts"] if size >= least_k]
    affordable = MOST_WEIGHTS // (usual["hidden"][0] * usual["intermediate"][0])
    most = dict(tokens=300, experts=max(most_usual, min(512, affordable)))
    wider = {name: range(usual[name][0], most[name] + 1) for name in most if given[name] is None}
    return {**usual, **wider}, usual


def fuzz(
    fn: Kernel,
    *,
    cases: int = 100,
    seed: int = 0,
    device: "DeviceLike | None" = None,
    format: Format = "nvfp4",
    activation: Activation = "silu",
    activation_limit: float | None = None,
    activation_up_limit: float | None = None,
    activation_alpha: float | None = None,
    activation_offset: float | None = None,
    activation_bits: Literal[4, 8, 16] = 16,
    exact: bool = False,
    any_quantizer: bool = False,
    expect: str | None = None,
    tokens: Sizes | None = None,
    top_k: Sizes = range(1, 9),
    experts: Sizes | None = None,
    hidden: Sizes | None = None,
    intermediate: Sizes | None = None,
    group_size: int | None = None,
    input_scaling: InputScaling = "group",
    fused_gate_up: bool = False,
    folder: str | os.PathLike[str] = "moe4-failures",
) -> None:
    """Calls `fn(case)` on `cases` seeded cases, and judges the y [tokens, hidden] that it returns.

    At the first that is wrong, or at which `fn` raises, it shrinks the case, saves it in `folder`,
    and raises `Mismatch`. With a `device`, cases hold PyTorch tensors there, and otherwise NumPy
    arrays. Each size is a number or the numbers to draw from, and shrinking keeps to them. By
    default there are up to 300 tokens and 512 experts, and widths up to 384; 100 cases then have
    each width, and an expert with each number of routes from 0 to 257. `group_size` is that of the
    affine formats, and the side of fp8's blocks: by default 64, or 128 with 8 `activation_bits`.
    `input_scaling` is the banks', and "static" gives them input scales, as nvfp4 always has. With
    `fused_gate_up`, an expert's gate and up share their NVFP4 global scale. The activation's
    constants are a `Layer`'s, and tokens are large enough to pass the limits given.
    `activation_bits`, `exact`, `any_quantizer` and `expect` are as for `assert_matches`.
    """
    __tracebackhide__ = True  # for pytest
    choice("format", format, _abi.FORMATS)
    choice("activation", activation, _abi.ACTIVATIONS)
    choice("input_scaling", input_scaling, _abi.INPUT_SCALINGS)
    if group_size is None:
        group_size = 128 if activation_bits == 8 else 64
    for name, value, is_valid, wanted in (
        ("fn", fn, callable(fn), "callable"),
        ("cases", cases, int32("cases", cases) >= 1, "1 or more"),
        ("seed", seed, isinstance(seed, int) and seed >= 0, "an integer from 0"),
        ("activation_bits", activation_bits, activation_bits in (4, 8, 16), "4, 8 or 16"),
        ("expect", expect, expect is None or (isinstance(expect, str) and expect), "a name"),
        ("group_size", group_size, group_size in (32, 64, 128), "32, 64 or 128"),
    ):
        if not is_valid:
            raise ArgumentError(f"{name} is {value!r}, but must be {wanted}")
    multiple = {"nvfp4": 16, "bf16": 16, "mxfp4": 32, "mxfp8": 32}.get(format, group_size)
    given: dict[str, Sizes | None] = dict(
        tokens=tokens, top_k=top_k, experts=experts, hidden=hidden, intermediate=intermediate
    )
    ranges = _ranges(given, multiple)
    values = (activation_limit, activation_up_limit, activation_alpha, activation_offset)
    constants = {
        name: constant_of(name, constant, activation)
        for name, constant in zip(ALL_CONSTANTS, values, strict=True)
        if constant is not None
    }
    space = Space(format, activation, input_scaling, group_size, fused_gate_up, *ranges, constants)
    trial = _Trial(
        fn, device, activation_bits, exact, flag("any_quantizer", any_quantizer), expect or ""
    )
    for number, sample in zip(range(cases), draw(space, seed), strict=False):
        if failure := trial.run(sample):
            raise _report(f"Case {number} of seed {seed}", failure, space, trial, Path(folder))


def replay(
    path: str | os.PathLike[str], fn: Kernel | None = None, *, device: "DeviceLike | None" = None
) -> Judgement:
    """Runs `fn` on a case that `fuzz` saved, and judges it as `fuzz` did. Without `fn`, it judges
    the saved y again. It raises `Mismatch`, or what `fn` raises."""
    __tracebackhide__ = True  # for pytest
    sample, extras = load(path)
    if fn is None and "y" not in extras:
        raise FileContentError(f"{path}: it holds no y, since the function raised: pass `fn`")
    trial = _Trial(fn or (lambda _: extras["y"]), device, *(extras[name] for name in _SETTINGS))
    judgement = trial.judge(sample, trial.output(Case(sample, device)) if fn else extras["y"])
    if mismatch := objection(judgement, trial.exact):
        mismatch.path = Path(path)
        raise mismatch
    return judgement
