"""Digests of what the real kernels returned. The oracle has no part in making them."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scripts.kernels import predict
from scripts.kernels.cases import Case
from scripts.kernels.layers import Array, Layer
from scripts.kernels.records import Record

_HEADER = "moe4 kernel goldens, version 1: case, recipe, digest of the inputs, digest of y"


class Golden(NamedTuple):
    case: Case
    variant: str
    inputs: str
    y: str


def digest(hashes: Array | list[int]) -> str:
    return hashlib.sha256(np.asarray(hashes, "<u4").tobytes()).hexdigest()[:16]


def read(path: Path) -> list[Golden]:
    header, *lines = path.read_text().splitlines()
    if header != _HEADER:
        raise ValueError(f"{path}: its first line is not {_HEADER!r}")
    return [Golden(Case.named(name), *rest) for name, *rest in map(str.split, lines)]


def _needs_no_more(record: Record) -> bool:
    """Than its name: neither trained weights, nor an order that atomics chose."""
    return not Layer(record.case.layer).is_trained and not predict.has_atomics(record.case)


def add(path: Path, records: Iterable[Record]) -> None:
    """A golden that is there is never replaced."""
    goldens = {golden[:2]: golden for golden in (read(path) if path.exists() else [])}
    for record in filter(_needs_no_more, records):
        if variant := predict.variant(record):
            digests = digest(predict.given(record.case)), digest(predict.recorded(record))
            new = Golden(record.case, variant, *digests)
            if goldens.setdefault(new[:2], new) != new:
                raise SystemExit(f"{path}: it has other digests for {new.case.name}, {variant}")
    lines = [" ".join([golden.case.name, *golden[1:]]) for golden in sorted(goldens.values())]
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text("\n".join([_HEADER, *lines, ""]))
    partial.replace(path)
