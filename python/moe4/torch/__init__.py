"""moe4 in PyTorch: layers as modules, whole models, expert parallelism, and capture."""

from typing import TYPE_CHECKING, Any

from moe4.torch._block import Block
from moe4.torch._capture import Capture, capture
from moe4.torch._parallel import ParallelBlock

__all__ = ["Block", "Capture", "ParallelBlock", "capture", "load_model"]

if TYPE_CHECKING:
    from moe4.torch._model import load_model
else:

    def __getattr__(name: str) -> Any:
        """Imports on first use, since only `load_model` needs transformers."""
        if name == "load_model":
            from moe4.torch._model import load_model

            return load_model
        raise AttributeError(f"module 'moe4.torch' has no attribute {name!r}")
