"""The tensors outside the MoE blocks, with quantized linears turned into bf16."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moe4._checkpoint import Checkpoint
from moe4._errors import FileAccessError, FileContentError, UnsupportedError

# Activations and the KV cache stay in bf16, so their quantizers' scales and offsets have no use.
# `_amax` is what ModelOpt's calibration leaves behind.
_IGNORED = re.compile(
    r".*\.((q|k|v|kv|prob)_(scale|global_scale|zero_point)|(self_attn|[kv]_proj)\.[kv]_bias|_amax)"
)

Files = dict[str, Any]  # from a tensor's name to its open file


def open_files(folder: Path) -> Files:
    """Opens the shards that the library reads, whose index the library has already checked."""
    index = folder / "model.safetensors.index.json"
    listed = json.loads(index.read_bytes())["weight_map"] if index.exists() else {}
    paths = {folder / name for name in listed.values()}
    if not any(path.exists() for path in paths):
        listed = {}
        paths = set(folder.glob("model*.safetensors")) or set(folder.glob("[!.]*.safetensors"))
    files: Files = {}
    for path in sorted(paths):
        try:
            file = safe_open(path, "pt")
        except OSError as error:
            raise FileAccessError(f"{path}: {error}") from None
        except SafetensorError as error:
            raise FileContentError(f"{path}: {error}") from None
        for name in file.keys():  # noqa: SIM118
            if name in files:
                raise FileContentError(f"{path}: tensor {name!r} is in another file too")
            if listed and name not in listed:
                raise FileContentError(f"{path}: tensor {name!r} is not in {index.name}")
            files[name] = file
    return files


@dataclass(frozen=True)
class Deferred:
    """Read as transformers reads a slice of a file, so that what it skips costs nothing."""

    read: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


def state_dict(checkpoint: Checkpoint, files: Files) -> dict[str, Deferred]:
    """A scale that no weight takes stays in the result, for transformers to find unexpected."""
    state, linears = {}, {}
    for name in files:
        if all(shape := checkpoint._dequantize(name)):
            read = partial(_dequantized, checkpoint, name, shape)
            linears[f"{name.rpartition('.')[0]}.weight"] = Deferred(read)
        elif not _IGNORED.fullmatch(name):
            state[name] = Deferred(partial(plain, files, name))
    for name in state.keys() & linears.keys():
        raise FileContentError(f"tensor {name!r} is there beside its quantized form")
    return state | linears


def is_padding(files: Files, name: str) -> bool:
    """AutoGPTQ gives a bias of zeros to each linear that has none."""
    is_bias = name.endswith(".bias") and f"{name.removesuffix('bias')}qweight" in files
    return is_bias and not files[name].get_tensor(name).any()


def plain(files: Files, name: str) -> Tensor:
    tensor: Tensor = files[name].get_tensor(name)
    is_codes = tensor.element_size() == 1 or not tensor.is_floating_point()
    if is_codes and name.endswith(".weight"):
        raise UnsupportedError(
            f"tensor {name!r} is {tensor.dtype}, but in no layout that load_model dequantizes"
        )
    return tensor


def _dequantized(checkpoint: Checkpoint, name: str, shape: tuple[int, int]) -> Tensor:
    weights = torch.empty(shape, dtype=torch.bfloat16, device="cpu")
    checkpoint._dequantize(name, weights.data_ptr())
    return weights
