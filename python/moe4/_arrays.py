"""Checks NumPy arrays and PyTorch tensors, and takes their addresses. Nothing here copies."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from moe4._errors import ArgumentError

if TYPE_CHECKING:
    import torch

AnyArray: TypeAlias = "np.ndarray[Any, Any] | torch.Tensor"
Array = TypeVar("Array", "np.ndarray[Any, Any]", "torch.Tensor")

# A size that is a string is free, and the string names it in messages.
Shape: TypeAlias = tuple[int | str, ...]

# What may hold each of moe4's types. Outputs get the first. Plain NumPy has bf16 only as uint16.
_HOLDERS = {
    "bf16": ("bfloat16",),
    "f16": ("float16",),
    "f32": ("float32",),
    "i32": ("int32",),
    "u32": ("uint32", "int32"),
    "u8": ("uint8",),
    "e2m1x2": ("uint8", "float4_e2m1fn_x2"),
    "e4m3": ("uint8", "float8_e4m3fn"),
    "e8m0": ("uint8", "float8_e8m0fnu"),
}
FLOATS = ("bf16", "f16", "f32")


def spell(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _either(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}" if len(names) > 1 else names[0]


class Arrays:
    """One library's arrays in one device's memory. The arrays of a call are all of one kind."""

    array_type: type
    array_name: str
    place: str  # "cpu" or "cuda:N"
    holders = _HOLDERS

    def __init__(self) -> None:
        self._holds: dict[Any, frozenset[str]] = {}

    def check_kind(self, name: str, array: Any) -> None:
        raise NotImplementedError

    def address(self, name: str, array: Any, dtype: str, shape: tuple[int, ...]) -> int:
        """Of an array that is contiguous and has just this type and shape."""
        raise NotImplementedError

    def output_address(self, name: str, array: Any, dtype: str, shape: tuple[int, ...]) -> int:
        return self.address(name, array, dtype, shape)

    def empty(self, dtype: str, shape: tuple[int, ...], like: Any) -> tuple[Any, int]:
        """A new array and its address. `like` is the call's first array."""
        raise NotImplementedError

    def stream(self) -> int:
        return 0

    def _check_type(self, name: str, array: Any) -> None:
        if not isinstance(array, self.array_type):
            raise ArgumentError(
                f"{name} is of type {type(array).__name__}, but must be {self.array_name}, "
                "like the call's first array"
            )

    def _types_in(self, dtype: Any) -> frozenset[str]:
        if (types := self._holds.get(dtype)) is None:
            name = str(dtype).removeprefix("torch.")
            types = frozenset(ours for ours, names in self.holders.items() if name in names)
            self._holds[dtype] = types
        return types

    def check(self, name: str, array: Any, dtypes: Sequence[str], shape: Shape) -> str:
        """Checks all but the strides, and says which of `dtypes` the array holds."""
        self.check_kind(name, array)
        held = self._types_in(array.dtype)
        for dtype in dtypes:
            if dtype in held:
                break
        else:
            names = [holder for dtype in dtypes for holder in self.holders[dtype]]
            raise ArgumentError(f"{name} has dtype {array.dtype}, but must be {_either(names)}")
        sizes = array.shape
        if len(sizes) == len(shape):
            for size, wanted in zip(sizes, shape, strict=False):
                if size != wanted and type(wanted) is not str:
                    break
            else:
                return dtype
        raise ArgumentError(f"{name} has shape {spell(sizes)}, but must be {spell(shape)}")


class _NumPyArrays(Arrays):
    array_type = np.ndarray
    array_name = "a NumPy array"
    place = "cpu"
    holders = _HOLDERS | {"bf16": ("uint16", "bfloat16")}

    def check_kind(self, name: str, array: Any) -> None:
        self._check_type(name, array)
        if not array.dtype.isnative:
            raise ArgumentError(f"{name} is not in this machine's byte order")

    def address(self, name: str, array: Any, dtype: str, shape: tuple[int, ...]) -> int:
        if not (
            type(array) is np.ndarray
            and dtype in self._holds.get(array.dtype, ())
            and array.shape == shape
        ):
            self.check(name, array, (dtype,), shape)
        if not array.flags.c_contiguous:
            raise ArgumentError(
                f"{name} is not contiguous (its strides are {spell(array.strides)} bytes): "
                f"pass numpy.ascontiguousarray({name})"
            )
        return int(array.ctypes.data)

    def output_address(self, name: str, array: Any, dtype: str, shape: tuple[int, ...]) -> int:
        address = self.address(name, array, dtype, shape)
        if not array.flags.writeable:
            raise ArgumentError(f"{name} is read-only")
        return address

    def empty(self, dtype: str, shape: tuple[int, ...], like: Any) -> tuple[Any, int]:
        follows = dtype == "bf16" and dtype in self._types_in(like.dtype)
        array = np.empty(shape, like.dtype if follows else self.holders[dtype][0])
        return array, array.ctypes.data


class _Tensors(Arrays):
    array_name = "a PyTorch tensor"

    def __init__(self, device: Any) -> None:
        super().__init__()
        torch = sys.modules["torch"]
        self.array_type = torch.Tensor
        self.place = str(device)
        self._device = device
        self._strided = torch.strided
        self._empty = torch.empty
        self._dtypes = {ours: getattr(torch, names[0], None) for ours, names in _HOLDERS.items()}
        if device.type == "cuda":
            index = device.index
            # The public call builds a Stream object, which costs microseconds.
            raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
            self.stream = (  # type: ignore[method-assign]
                (lambda: raw(index))
                if raw
                else lambda: torch.cuda.current_stream(index).cuda_stream
            )

    def check_kind(self, name: str, array: Any) -> None:
        self._check_type(name, array)
        if array.device != self._device:
            raise ArgumentError(f"{name} is on {array.device}, but must be on {self.place}")
        if array.layout is not self._strided or array.is_nested:
            raise ArgumentError(f"{name} is sparse or nested, but must be a dense tensor")

    def address(self, name: str, array: Any, dtype: str, shape: tuple[int, ...]) -> int:
        if not (
            type(array) is self.array_type
            and array.dtype is self._dtypes[dtype]  # type: ignore[attr-defined]
            and array.layout is self._strided  # type: ignore[attr-defined]
            and array.device == self._device  # type: ignore[attr-defined]
            and array.shape == shape  # type: ignore[attr-defined]
        ):
            self.check(name, array, (dtype,), shape)
        if not array.is_contiguous():
            raise ArgumentError(
                f"{name} is not contiguous (its strides are {spell(array.stride())}): "
                f"pass {name}.contiguous()"
            )
        address: int = array.data_ptr()
        if not address and 0 not in shape:
            raise ArgumentError(f"{name} is a {type(array).__name__} without memory of its own")
        return address

    def empty(self, dtype: str, shape: tuple[int, ...], like: Any) -> tuple[Any, int]:
        tensor = self._empty(*shape, dtype=self._dtypes[dtype], device=self._device)
        return tensor, tensor.data_ptr()


NUMPY = _NumPyArrays()
_tensors: dict[Any, _Tensors] = {}


def kind_of(name: str, array: Any) -> Arrays:
    if isinstance(array, np.ndarray):
        return NUMPY
    # Whoever has a tensor has imported PyTorch.
    if (torch := sys.modules.get("torch")) is None or not isinstance(array, torch.Tensor):
        raise ArgumentError(
            f"{name} is of type {type(array).__name__}, but must be a NumPy array or a PyTorch "
            "tensor"
        )
    device = array.device
    if (kind := _tensors.get(device)) is None:
        if device.type not in ("cpu", "cuda"):
            raise ArgumentError(f"{name} is on {device}, but moe4 runs on cpu and cuda")
        kind = _tensors[device] = _Tensors(device)
    return kind


def host_view(
    name: str, array: Any, dtypes: Sequence[str], shape: Shape
) -> tuple["np.ndarray[Any, Any]", str]:
    """A NumPy view of an array in host memory, which keeps that memory alive, and its type.
    The types that NumPy lacks become unsigned integers."""
    kind = kind_of(name, array)
    if kind.place != "cpu":
        raise ArgumentError(f"{name} is on {kind.place}, but must be on the CPU: pass {name}.cpu()")
    dtype = kind.check(name, array, dtypes, shape)
    if kind is not NUMPY:
        torch = sys.modules["torch"]
        integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[array.element_size()]
        array = array.detach().view(integers).numpy()
    return array.view(NUMPY.holders[dtype][0], np.ndarray), dtype
