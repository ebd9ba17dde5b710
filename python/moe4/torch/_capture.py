"""Records what a model's MoE blocks take and give, in the files that `moe4 judge` reads."""

import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe4._errors import ArgumentError, FileAccessError
from moe4.torch._sites import Site, find_sites
from moe4.vllm._routes import RouteHook

_FORMAT_VERSION = "1"


def capture(model: nn.Module, folder: str | os.PathLike[str], *, max_tokens: int = 64) -> "Capture":
    """Hooks the model's MoE blocks, and records the first `max_tokens` tokens that each sees, over
    any number of calls. Closing the result, as `with` does, writes `folder/layer_N.safetensors`."""
    return Capture(model, Path(folder), max_tokens)


class Capture:
    """What `capture` returns."""

    def __init__(self, model: nn.Module, folder: Path, max_tokens: int) -> None:
        if max_tokens < 1:
            raise ArgumentError(f"max_tokens is {max_tokens}, but must be at least 1")
        if not (sites := find_sites(model)):
            raise ArgumentError(
                "model has no MoE block: no module is named like layers.N.mlp.experts or "
                "layers.N.experts"
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FileAccessError(f"{folder}: {error.strerror}") from None
        for number in sites:
            _check_replaceable(folder / f"layer_{number}.safetensors")
        self._folder = folder
        self._recorders = {number: _Recorder(site, max_tokens) for number, site in sites.items()}

    def close(self) -> None:
        """Removes the hooks and writes the files. It raises if a block was never called."""
        if silent := self._finish():
            raise ArgumentError(
                f"nothing was captured of {', '.join(silent)}: run the model before closing, and "
                "without torch.compile or CUDA graphs, which skip hooks"
            )

    def __enter__(self) -> "Capture":
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None:
            self.close()
        else:
            self._finish()

    def _finish(self) -> list[str]:
        """Gives the names of the blocks that have no file."""
        recorders, self._recorders = self._recorders, {}
        for recorder in recorders.values():
            recorder.unhook()
        for number, recorder in recorders.items():
            path = self._folder / f"layer_{number}.safetensors"
            _check_replaceable(path)
            if not recorder.calls:
                path.unlink(missing_ok=True)  # or the judge would take an earlier run's
                continue
            metadata = {"moe4_capture_version": _FORMAT_VERSION, "layer": str(number)}
            _write(path, recorder.tensors(), metadata | recorder.metadata())
        return [recorder.name for recorder in recorders.values() if not recorder.calls]


class _Recorder:
    """Copies each input before its module runs, since some kernels write y over x."""

    def __init__(self, site: Site, max_tokens: int) -> None:
        self.name = site.name
        self.calls: list[dict[str, Tensor]] = []
        self._call: dict[str, Tensor] = {}
        self._room = max_tokens
        # Some kernels' bits follow the size of a call, and the routes of all its tokens.
        self._call_tokens: list[int] = []
        self._cut_ids: dict[str, Tensor] = {}

        # Granite adds its shared expert outside the block, unless moe4 has taken that over.
        outside = getattr(site.layer, "shared_mlp", None)
        is_partial = outside is not None and any(True for _ in outside.parameters())
        self._computed = "routed experts" if is_partial else "block"

        block = site.experts if site.block is site.layer else site.block
        before: list[tuple[nn.Module, Callable[[list[Tensor]], None]]] = [
            (block, lambda inputs: self._keep("x", inputs[0])),
            (site.experts, self._keep_routes),
        ]
        if isinstance(router := getattr(site.layer, "router", None), nn.Module):
            before.append((router, lambda inputs: self._keep("router_x", inputs[0])))
        if getattr(site.block, "is_hash", False):  # DeepSeek-V4's layers that route by a table
            before.append((block, lambda inputs: self._keep("token_ids", inputs[1].int())))
        self._hooks = [_before(module, action) for module, action in before]
        self._hooks.append(block.register_forward_hook(self._end_call))
        if hasattr(site.experts, "routed_experts"):
            self._hooks.append(RouteHook(site.experts, self._keep))

    def unhook(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def tensors(self) -> dict[str, Tensor]:
        names = [name for name in self.calls[0] if all(name in call for call in self.calls)]
        tensors = {name: torch.cat([call[name] for call in self.calls]) for name in names}
        if "kernel_y" not in tensors or torch.equal(tensors["kernel_y"], tensors["y"]):
            tensors = {name: tensors[name] for name in names if not name.startswith("kernel_")}
        return tensors | (self._cut_ids if "ids" in tensors else {})

    def metadata(self) -> dict[str, str]:
        return {"computed": self._computed, "call_tokens": ",".join(map(str, self._call_tokens))}

    def _keep(self, name: str, tensor: Tensor) -> None:
        if self._room:
            row = () if name == "token_ids" else tensor.shape[-1:]
            rows = tensor.detach().reshape(-1, *row)
            self._call[name] = rows[: self._room].to("cpu", copy=True)
            if name == "ids" and len(rows) > self._room:
                self._cut_ids = {"cut_ids": rows[self._room :].to("cpu", copy=True)}

    def _keep_routes(self, inputs: list[Tensor]) -> None:
        """Engines differ in the order of ids and weights, and some route inside the experts."""
        for ids in (tensor for tensor in inputs[1:] if not tensor.is_floating_point()):
            for weights in inputs[1:]:
                if weights.is_floating_point() and weights.shape == ids.shape:
                    self._keep("ids", ids)
                    self._keep("weights", weights)
                    return

    def _end_call(self, module: nn.Module, args: Any, output: Any) -> None:
        y = output if isinstance(output, Tensor) else output[0]
        self._keep("y", y)
        call, self._call = self._call, {}
        if call and len(call["y"]):
            self.calls.append(call)
            self._call_tokens.append(y.shape[:-1].numel())
            self._room -= len(call["y"])


def _before(module: nn.Module, action: Callable[[list[Tensor]], None]) -> Any:
    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        action([value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)])

    return module.register_forward_pre_hook(hook, with_kwargs=True)


def _check_replaceable(path: Path) -> None:
    """A shard, or an input for the judge, may have the name of a capture."""
    from safetensors import SafetensorError, safe_open

    if not path.is_file() or path.stat().st_size == 0:
        return
    with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
        if "moe4_capture_version" in (file.metadata() or {}):
            return
    raise ArgumentError(f"{path}: this would overwrite a file that is not a capture")


def _write(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    from safetensors.torch import save  # the rest of moe4.torch works without it

    path = Path(os.path.realpath(path))
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        temporary.touch(path.stat().st_mode & 0o777 if path.exists() else 0o666)
        temporary.write_bytes(save(tensors, metadata))
        temporary.replace(path)
    except OSError as error:
        raise FileAccessError(f"{path}: {error.strerror}") from None
    finally:
        temporary.unlink(missing_ok=True)
