"""Quantized mixture-of-experts layers whose GPU output a CPU predicts bit for bit."""

from typing import TYPE_CHECKING, Any

from moe4 import ops
from moe4._checkpoint import Checkpoint
from moe4._device import Device
from moe4._errors import (
    ArgumentError,
    Error,
    FileAccessError,
    FileContentError,
    GpuError,
    NoGpuError,
    OutOfMemoryError,
    UnsupportedError,
)
from moe4._layer import Layer
from moe4._library import function as _function
from moe4._weights import Bank, Norm, Router, SharedExpert

__version__: str = _function("version")().decode()

__all__ = [
    "ArgumentError",
    "Bank",
    "Checkpoint",
    "Device",
    "Error",
    "FileAccessError",
    "FileContentError",
    "GpuError",
    "Layer",
    "NoGpuError",
    "Norm",
    "OutOfMemoryError",
    "Router",
    "SharedExpert",
    "UnsupportedError",
    "ops",
]

for _name in __all__:
    if isinstance(_public := globals()[_name], type):
        _public.__module__ = __name__

if TYPE_CHECKING:
    from moe4 import testing as testing
    from moe4 import torch as torch
    from moe4.torch import capture as capture
else:

    def __getattr__(name: str) -> Any:
        """Imports on first use, so that `import moe4` needs no PyTorch."""
        import importlib

        if name in ("testing", "torch"):
            return importlib.import_module(f"moe4.{name}")
        if name == "capture":
            return importlib.import_module("moe4.torch").capture
        raise AttributeError(f"module 'moe4' has no attribute {name!r}")
