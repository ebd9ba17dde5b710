"""Makes the method that vLLM would have used. moe4 needs only its parameters."""

import contextlib
import importlib.util
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

from moe4.vllm._layouts import compressed_scheme

_COMPRESSED = "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
_SOURCES = (
    "fused_moe.unquantized_fused_moe_method",
    *(f"quantization.{name}" for name in ("modelopt", "mxfp4", "fp8", "auto_gptq", "auto_awq")),
    _COMPRESSED,
    *(f"{_COMPRESSED}_{name}" for name in ("w4a4_nvfp4", "w4a4_mxfp4", "w8a8_fp8", "w8a8_mxfp8")),
    *(f"{_COMPRESSED}_{name}" for name in ("w8a8_int8", "wna16", "wna16_marlin")),
)


def _source(path: str) -> Any:
    return importlib.import_module(f"vllm.model_executor.layers.{path}")


@contextlib.contextmanager
def _no_stock_kernels() -> Iterator[None]:
    """A stock method chooses a kernel as it is made, and raises if it has none, as it may under
    VLLM_BATCH_INVARIANT. Integers keep Marlin's parameters, whatever their sizes."""
    answers = {
        r"select_(?!wna16)\w+_moe_backend": (None, None),
        r"select_wna16_moe_backend": (
            _source("fused_moe.oracle.int_wna16").WNA16MoEBackend.MARLIN,
            None,
        ),
        r"check_moe_marlin_supports_\w+": True,
    }
    with contextlib.ExitStack() as patches:
        for path in _SOURCES:
            if not importlib.util.find_spec(f"vllm.model_executor.layers.{path}"):
                continue  # of another release
            source = _source(path)
            for pattern, answer in answers.items():
                for name in filter(re.compile(pattern).fullmatch, dir(source)):
                    patches.enter_context(mock.patch.object(source, name, return_value=answer))
        yield


def _weight_only_fp8(module: Any) -> Any:
    """vLLM has no method for it, but that for FP8 activations has the same parameters."""
    weights, inputs = compressed_scheme(module)
    is_fp8 = weights and (weights.type, weights.num_bits) == ("float", 8)
    if not is_fp8 or inputs or weights.strategy not in ("tensor", "channel", "block"):
        return None
    strategy = "token" if weights.strategy == "channel" else "tensor"
    inputs = type(weights)(num_bits=8, type="float", strategy=strategy, dynamic=True)
    method = _source(f"{_COMPRESSED}_w8a8_fp8").CompressedTensorsW8A8Fp8MoEMethod
    return method(weights, inputs, module.moe_config)


def stock_method(module: Any, ask_config: Callable[[], Any]) -> Any:
    with _no_stock_kernels():
        return (
            _weight_only_fp8(module) or ask_config() or UnquantizedFusedMoEMethod(module.moe_config)
        )
