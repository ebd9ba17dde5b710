"""Fills the struct of an operator's call, field by field, from checked arrays."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from moe4 import _abi
from moe4._arrays import FLOATS, kind_of
from moe4._device import Device, as_device, default_device
from moe4._errors import ArgumentError
from moe4._library import call, choice, failure, flag, function, int32, real, struct

# The checks of the fields that are not integers.
_READERS: dict[str, Callable[[str, Any], float]] = {
    "activation": functools.partial(choice, names=_abi.ACTIVATIONS),
    "scoring": functools.partial(choice, names=_abi.SCORINGS),
    **dict.fromkeys(("normalize", "groups_by_best", "bias_on_logits"), flag),
    "schedule": functools.partial(choice, names=_abi.SCHEDULES),
    **dict.fromkeys(("scale", "global_scale", "input_scale", "epsilon", "activation_limit"), real),
}


class Call:
    """Runs on the device that holds `first`. Methods take the name of a field of the struct."""

    def __init__(
        self, operator: str, name: str, first: Any, args: str = "", device: Device | None = None
    ) -> None:
        self._operator = operator
        self._first = first
        self._kind = kind_of(name, first)
        if device is not None and str(device) != self._kind.place:
            raise ArgumentError(f"{name} is on {self._kind.place}, but device is {device}")
        self._device = (as_device(device) if device else default_device(self._kind.place))._handle
        self.args = struct(args or f"{operator}_args")
        self._outputs: list[Any] = []

    def sizes(self, name: str, array: Any, dtype: str, *shape: int | str) -> Any:
        """Takes an input, and gives its shape. Strings in `shape` name the sizes that are free."""
        self._kind.check(name, array, (dtype,), shape)
        setattr(self.args, name, self._kind.start(name, array))
        return array.shape

    def floats(self, name: str, array: Any, dtype_field: str, *shape: int | str) -> Any:
        """Takes an input of any float type, and gives that type and then its shape."""
        dtype = self._kind.check(name, array, FLOATS, shape)
        setattr(self.args, name, self._kind.start(name, array))
        names = _abi.WEIGHTS_DTYPES if dtype_field == "weights_dtype" else _abi.DTYPES
        setattr(self.args, dtype_field, names.index(dtype))
        return dtype, *array.shape

    def input(self, name: str, array: Any, dtype: str, *shape: int) -> None:
        setattr(self.args, name, self._kind.address(name, array, dtype, shape))

    def output(self, name: str, dtype: str, *shape: int) -> "Call":
        array, address = self._kind.empty(dtype, shape, self._first)
        setattr(self.args, name, address)
        self._outputs.append(array)
        return self

    def set(self, **values: Any) -> None:
        for name, value in values.items():
            if name in _READERS:
                value = _READERS[name](name, value)
            elif type(value) is not int or value >> 31:
                value = int32(name, value)
            setattr(self.args, name, value)

    def add_workspace(self) -> None:
        """The library checks the sizes here, so outputs may then be allocated by them."""
        size = ctypes.c_size_t()
        query = f"{self._operator}_workspace_size"
        call(query, self._device, ctypes.addressof(self.args), ctypes.byref(size))
        if size.value:
            self._workspace, self.args.workspace = self._kind.empty(
                "u8", (size.value,), self._first
            )
            self.args.workspace_bytes = size.value

    def run(self) -> Any:
        """Gives the one output, or all of them in their order."""
        self.args.stream = self._kind.stream()
        if status := function(self._operator)(self._device, ctypes.addressof(self.args)):
            raise failure(status)
        return tuple(self._outputs) if len(self._outputs) > 1 else self._outputs[0]
