"""What is kept of one call of a kernel: a file CASE.RELEASE.npz."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from scripts.kernels.cases import KERNELS, Case
from scripts.kernels.layers import Array, Layer

_VERSION = 1
UPS = {"activation": 1.0, "activation_times_minus_0_7": -0.7}  # tables of h by g, and their u


def row_hashes(values: Array) -> Array:
    """CRC-32, which no change within 32 consecutive bits escapes."""
    return np.array([zlib.crc32(row) for row in np.ascontiguousarray(values)], np.uint32)


def inputs(case: Case, layer: Layer) -> tuple[Array, Array, Array]:
    x, ids, weights = layer.batch(case.tokens)
    if KERNELS[case.kernel].rounds_weights:
        weights = weights.astype(bfloat16).astype(np.float32)
    return x, ids, weights


def input_hashes(case: Case, layer: Layer) -> list[int]:
    return [zlib.crc32(part.tobytes()) for part in inputs(case, layer)]


@dataclass(frozen=True)
class Record:
    case: Case
    release: str
    facts: dict[str, Any]
    arrays: dict[str, Array]

    def save(self, folder: Path) -> None:
        path = folder / f"{self.case.name}.{self.release}.npz"
        facts = json.dumps(self.facts | {"version": _VERSION, "release": self.release}, default=str)
        with open(partial := path.with_suffix(".partial"), "wb") as file:
            np.savez(file, allow_pickle=False, facts=np.array(facts.encode()), **self.arrays)
        partial.replace(path)


def load(folder: Path, pattern: str = "*") -> Iterator[Record]:
    for path in sorted(folder.glob(f"{pattern}.npz")):
        with np.load(path) as file:
            arrays = dict(file)
        facts = json.loads(arrays.pop("facts").item())
        if facts["version"] != _VERSION:
            raise ValueError(f"{path}: its version is {facts['version']}, and not {_VERSION}")
        yield Record(Case.named(path.name), facts["release"], facts, arrays)
