"""The data of a fuzz case, as plain NumPy arrays: how it is cut down, saved and loaded."""

import os
import zipfile
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from moe4._device import DeviceLike
from moe4._errors import Error, FileAccessError, FileContentError, UnsupportedError
from moe4._layer import Layer
from moe4._weights import ALL_CONSTANTS, Activation, Bank, Format, InputScaling

FILE_VERSION = 1
PROJECTIONS = ("gate", "up", "down")


@dataclass(frozen=True, eq=False)
class Sample:
    format: Format
    activation: Activation
    arrays: dict[str, Any]  # x, ids, weights, and a Bank's fields as "up.scales"; bf16 is uint16
    input_scaling: InputScaling = "group"
    constants: dict[str, Any] = field(default_factory=dict)  # the activation's, as Layer takes them

    @property
    def sizes(self) -> dict[str, int]:
        tokens, top_k = self.arrays["ids"].shape
        experts, intermediate, _ = self.arrays["up.weights"].shape
        hidden = self.arrays["x"].shape[1]
        return dict(
            tokens=tokens, top_k=top_k, experts=experts, intermediate=intermediate, hidden=hidden
        )

    def __str__(self) -> str:
        sizes = ", ".join(f"{name} {size}" for name, size in self.sizes.items())
        scaling = "" if self.input_scaling == "group" else f", {self.input_scaling} scaling"
        constants = "".join(f", {name} {value:g}" for name, value in self.constants.items())
        return f"{self.format}{scaling}, {self.activation}{constants}, {sizes}"

    def banks(self, arrays: dict[str, Any]) -> list[Bank]:
        """Gate, up and down, over the sample's arrays or converted ones."""
        fields: dict[str, dict[str, Any]] = {projection: {} for projection in PROJECTIONS}
        for name, array in arrays.items():
            projection, _, piece = name.partition(".")
            if projection in fields:
                fields[projection][piece] = array
        scaling = self.input_scaling
        return [Bank(self.format, **pieces, input_scaling=scaling) for pieces in fields.values()]

    def layer(self, device: DeviceLike = "cpu", variant: str = "w4a16") -> Layer:
        gate, up, down = self.banks(self.arrays)
        options: dict[str, Any] = self.constants | dict(activation=self.activation, variant=variant)
        return Layer(gate, up, down, device=device, **options)

    def _with(self, changed: dict[str, Any]) -> "Sample":
        copies = {name: np.ascontiguousarray(array) for name, array in changed.items()}
        return replace(self, arrays=self.arrays | copies)

    def cuts(self, dimension: str, size: int) -> list["Sample"]:
        """The ways to keep only `size` of a dimension."""
        ends = (slice(size), slice(-size, None))
        arrays = self.arrays
        if dimension == "tokens":
            names: tuple[str, ...] = ("x", "ids", "weights")
            return [self._with({name: arrays[name][end] for name in names}) for end in ends]
        if dimension == "top_k":
            names = ("ids", "weights")
            return [self._with({name: arrays[name][:, end] for name in names}) for end in ends]
        if dimension == "experts":
            return self._fewer_experts(size)
        return [self._narrower(dimension, size)]

    def lone_experts(self, loads: Container[int]) -> Iterator["Sample"]:
        """The routes of one expert alone, for each of `loads` that one has. Other cuts change an
        expert's load, and so lose a fault that needs it."""
        x, ids, weights = (self.arrays[name] for name in ("x", "ids", "weights"))
        for load, expert in zip(*np.unique(np.bincount(ids.ravel()), True), strict=True):
            if int(load) in loads:
                tokens, slots = np.nonzero(ids == expert)
                routes = dict(ids=ids[tokens, slots, None], weights=weights[tokens, slots, None])
                yield self._with({"x": x[tokens], **routes})

    def _fewer_experts(self, count: int) -> list["Sample"]:
        """Drops the last of the experts that no token visits."""
        ids = self.arrays["ids"]
        visited = np.unique(ids)
        if count < len(visited):
            return []
        idle = np.setdiff1d(np.arange(self.sizes["experts"]), visited)
        kept = np.union1d(visited, idle[: count - len(visited)])
        banks = {name: array[kept] for name, array in self.arrays.items() if "." in name}
        return [self._with(banks | {"ids": np.searchsorted(kept, ids).astype(np.int32)})]

    def _narrower(self, dimension: str, width: int) -> "Sample":
        changed = {"x": self.arrays["x"][:, :width]} if dimension == "hidden" else {}
        for name, array in self.arrays.items():
            if array.ndim < 3:
                continue
            axis = 1 if name.startswith("down.") == (dimension == "hidden") else 2
            kept = array.shape[axis] * width // self.sizes[dimension]
            changed[name] = array.take(range(kept), axis)
        return self._with(changed)


def save(path: Path, sample: Sample, **extras: Any) -> None:
    header: dict[str, Any] = dict(
        moe4_case_version=FILE_VERSION,
        format=sample.format,
        activation=sample.activation,
        input_scaling=sample.input_scaling,
        **sample.constants,
    )
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with temporary.open("wb") as file:
            np.savez(file, **(header | sample.arrays | extras))
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except OSError as error:
        raise FileAccessError(f"{path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise FileContentError(f"{path}: not a case that fuzz saved: {error}") from None


def load(path: str | os.PathLike[str]) -> tuple[Sample, dict[str, Any]]:
    """The sample, and the extras that it was saved with."""
    stored = _read(path)
    try:
        if (version := int(stored.pop("moe4_case_version"))) != FILE_VERSION:
            raise UnsupportedError(
                f"{path}: its version is {version}, but this moe4 reads {FILE_VERSION}"
            )
        names = ["x", "ids", "weights", *(name for name in stored if "." in name)]
        header: Any = (str(stored.pop("format")), str(stored.pop("activation")))
        scaling: Any = str(stored.pop("input_scaling", "group"))
        constants = {name: float(stored.pop(name)) for name in ALL_CONSTANTS if name in stored}
        arrays = {name: stored.pop(name) for name in names}
        sample = Sample(header[0], header[1], arrays, scaling, constants)
        sample.layer().forward(*(sample.arrays[name] for name in names[:3]))
        stored["activation_bits"] = int(stored["activation_bits"])
        stored["exact"] = bool(stored["exact"])
        stored["any_quantizer"] = bool(stored.get("any_quantizer", False))
        stored["expect"] = str(stored.get("expect", ""))
    except UnsupportedError:
        raise
    except KeyError as error:
        raise FileContentError(f"{path}: not a case that fuzz saved: it lacks {error}") from None
    except (Error, TypeError, ValueError) as error:
        raise FileContentError(f"{path}: {error}") from None
    return sample, stored
