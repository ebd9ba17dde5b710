"""Layers from a checkpoint's folder, or from the hub."""

import collections
import ctypes
import os
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path

from moe4 import _hub
from moe4._device import DeviceLike, as_device
from moe4._errors import ArgumentError, Error
from moe4._layer import Layer
from moe4._library import Handle, call, function, int32, struct, text
from moe4._weights import Description


class _Files:
    """The open checkpoint. It outlives a close while the oracle's layers still read it."""

    def __init__(self, folder: bytes, like: bytes | None) -> None:
        self.handle = Handle("checkpoint_open_like", "checkpoint_close", folder, like)
        self.lock = threading.RLock()  # the collector may release a layer while it is held
        self._readers: collections.Counter[int] = collections.Counter()

    def hold(self, number: int, reader: object) -> weakref.finalize:
        """Keeps the layer's memory until `reader` is collected, or the result called."""
        with self.lock:
            self._readers[number] += 1
        release = weakref.finalize(reader, self._release, number)
        release.atexit = False
        return release

    def _release(self, number: int) -> None:
        with self.lock:
            self._readers[number] -= 1
            if not self._readers[number]:
                function("checkpoint_release_layer")(self.handle, number)


class Checkpoint:
    """A folder with config.json and .safetensors files, which are mapped, not read.

    A string that is no path may be a hub id, "owner/name" or "owner/name@revision". A layer's
    shards are then downloaded when it is first asked for.

    A model_type that moe4 does not know is refused, unless `like` names one to read it as.
    """

    def __init__(self, folder: str | os.PathLike[str], *, like: str | None = None) -> None:
        known_type = None if like is None else text("like", like)
        self._snapshot = _hub.Snapshot(str(folder)) if _hub.is_id(folder) else None
        folder = self._snapshot.folder if self._snapshot else folder
        self._files: _Files | None = _Files(text("folder", folder), known_type)
        info = struct("checkpoint_info")
        call("checkpoint_describe", self._files.handle, ctypes.byref(info))
        numbers = (ctypes.c_int32 * info.layer_count).from_address(info.layers)
        self.folder = Path(folder)
        self.model_type: str = (info.model_type or b"").decode(errors="backslashreplace")
        self.layers: tuple[int, ...] = tuple(numbers)  # those that have experts
        self.experts: int = info.experts
        self.hidden: int = info.hidden
        self.intermediate: int = info.intermediate
        self.top_k: int = info.top_k  # 0 if the config does not say

    def layer(
        self,
        number: int,
        *,
        device: DeviceLike = "cpu",
        variant: str = "w4a16",
        experts: range | None = None,
        require_router: bool = False,
    ) -> Layer:
        """A layer's whole block, with all its routed experts or only the ids in `experts`.

        If the router or another part cannot be read the layer lacks it, and a call that needs the
        router raises with the cause. With `require_router` this call raises it.
        """
        files, number, device = self._open_files(), int32("number", number), as_device(device)
        if experts is not None and not (
            isinstance(experts, range)
            and experts.step == 1
            and 0 <= experts.start < experts.stop <= self.experts
        ):
            raise ArgumentError(
                f"experts is {experts!r}, but must be a range of one or more consecutive ids "
                f"within range(0, {self.experts})"
            )
        self.download([number])
        layer, parts, desc = Layer.__new__(Layer), Description(), struct("layer_desc")
        parts.desc, parts.origin = desc, (files, number)
        release = files.hold(number, parts)
        try:
            with files.lock:
                call("checkpoint_layer", files.handle, number, ctypes.byref(desc))
                try:
                    call("checkpoint_require_router", files.handle, number)
                except Error as error:
                    if require_router:
                        raise
                    layer._why_no_router = f"{layer._why_no_router}: {error}"
            desc.variant = text("variant", variant)
            if experts is not None:
                parts.narrow(desc, experts)
            layer._create(device, parts)
        except BaseException:
            release()
            raise
        return layer

    def download(self, layers: Iterable[int] | None = None) -> None:
        """Of a hub id, downloads the shards of these layers' blocks now, or else every shard."""
        if self._snapshot and layers is None:
            self._snapshot.download_shards()
        elif self._snapshot and layers is not None:
            self._snapshot.download_layers([int32("layer", n) for n in layers], self.block_of)

    def block_of(self, tensor: str) -> int | None:
        """The layer whose MoE block a tensor of this name belongs to, if any."""
        number, handle = ctypes.c_int32(), self._open_files().handle
        call("checkpoint_block_of", handle, text("tensor", tensor), ctypes.byref(number))
        return None if number.value < 0 else number.value

    def _dequantize(self, tensor: str, address: int | None = None) -> tuple[int, int]:
        """The shape of the quantized linear that has this tensor, or zeros. It is written in bf16
        to the address, if one is given."""
        files, shape = self._open_files(), (ctypes.c_int64 * 2)()
        with files.lock:
            call("checkpoint_dequantize", files.handle, text("tensor", tensor), shape, address)
        return shape[0], shape[1]

    def _open_files(self) -> _Files:
        if (files := self._files) is None:
            raise ArgumentError("the checkpoint is closed")
        return files

    def close(self) -> None:
        """Its layers stay usable. The files are unmapped once no layer on the CPU reads them."""
        self._files = None

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"<moe4.Checkpoint {str(self.folder)!r}: {self.model_type}, "
            f"{len(self.layers)} layers of {self.experts} experts>"
        )
