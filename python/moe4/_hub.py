"""Models on the Hugging Face Hub, downloaded into its cache a shard at a time."""

import collections
import contextlib
import fnmatch
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from moe4._errors import FileAccessError, FileContentError

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)
_INDEX = "model.safetensors.index.json"
_DESCRIPTIONS = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    _INDEX,
]
# What `moe4 quantize` does not copy.
_WEIGHTS = re.compile(
    r"(\.(safetensors|index\.json|pth?|ckpt|gguf|h5|msgpack)|model.*\.bin)$|\.onnx"
)
# A URL's password, its query, which signs a download, its shortened end, and a header's token.
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[\w%-]+=[^\s'\"]*|\(…\)[^\s)]*|Bearer [^'\"]*")


def is_id(model: object) -> bool:
    """Whatever has the path wins, even a broken link. A `Path` is never an id."""
    return isinstance(model, str) and bool(_ID.fullmatch(model)) and not os.path.lexists(model)


class Snapshot:
    """One commit of "owner/name" or "owner/name@revision". Its folder begins with the config and
    the index; a model without a true index is downloaded whole."""

    def __init__(self, model: str) -> None:
        import huggingface_hub as hub  # which takes longer than all of moe4
        from huggingface_hub import errors

        self._model = model
        self.repository, _, revision = model.partition("@")
        neither = f"{model}: there is no such folder, and as a hub id"
        with _explained(neither):
            self.folder = Path(
                hub.snapshot_download(
                    self.repository,
                    revision=revision or None,
                    allow_patterns=_DESCRIPTIONS,
                    tqdm_class=_bar(disable=True),
                )
            )
        try:
            tree = hub.get_cached_repo_tree(self.repository, revision=self.folder.name)
            self._files = [file.path for file in tree]
        except errors.CachedRepoTreeNotFoundError:  # offline, in a cache that others filled
            self._files = os.listdir(self.folder)
        if "config.json" not in self._files:
            raise FileAccessError(f"{neither}: the model has no config.json")

        # The library's own choice of files. Converters copy the source's index over their own.
        self._weight_map = _read_weight_map(self.folder / _INDEX)
        if set(self._weight_map.values()).isdisjoint(self._files):
            self._weight_map = {}
            top = [name for name in self._files if "/" not in name]
            self._download(
                fnmatch.filter(top, "model*.safetensors")
                or fnmatch.filter(top, "[!.]*.safetensors")
            )
        self._shards: dict[int | None, set[str]] | None = None

    def download_layers(self, layers: Iterable[int], block_of: Callable[[str], int | None]) -> None:
        if self._shards is None:
            shards = collections.defaultdict(set)
            for tensor, shard in self._weight_map.items():
                shards[block_of(tensor)].add(shard)
            self._shards = shards
        self._download(shard for layer in layers for shard in self._shards.get(layer, ()))

    def download_shards(self) -> None:
        self._download(self._weight_map.values())

    def download_companions(self) -> None:
        """The tokenizer, the licence and whatever else is not weights."""
        self._download(name for name in self._files if not _WEIGHTS.search(name))

    def _download(self, names: Iterable[str]) -> None:
        """In this thread, so that Ctrl-C stops it at once and leaves no part of a file."""
        import huggingface_hub as hub

        for name in sorted(set(names)):
            bar = _bar(desc=name)  # or it may show the end of a signed URL
            with _explained(f"{self._model}: cannot download {name}"):
                hub.hf_hub_download(
                    self.repository, name, revision=self.folder.name, tqdm_class=bar
                )


def _bar(**settings: Any) -> Any:
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | settings)

    return Bar


def _read_weight_map(path: Path) -> dict[str, str]:
    if not path.exists():
        return {}
    try:
        weight_map = json.loads(path.read_bytes())["weight_map"]
        return {tensor: os.fspath(shard) for tensor, shard in weight_map.items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise FileContentError(f"{path}: not an index from tensors to files") from None


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    """huggingface_hub's errors and warnings quote signed URLs, and may quote the token."""

    def conceal(record: logging.LogRecord) -> bool:
        record.msg, record.args = _SECRETS.sub("", record.getMessage()), None
        return True

    handlers = list(logging.getLogger("huggingface_hub").handlers)
    for handler in handlers:
        handler.addFilter(conceal)
    try:
        yield
    except Exception as error:  # also those of its HTTP client, which differs between releases
        raise FileAccessError(f"{what}: {_SECRETS.sub('', _cause(error))}") from None
    finally:
        for handler in handlers:
            handler.removeFilter(conceal)


def _cause(error: BaseException) -> str:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    causes = {
        errors.GatedRepoError: f"the model is gated: ask for access on its page, and {log_in}",
        errors.RepositoryNotFoundError: f"the hub has no such model; for a private one, {log_in}",
        errors.RevisionNotFoundError: "the model has no such revision",
        errors.RemoteEntryNotFoundError: "the model has no such file",
        errors.OfflineModeIsEnabled: "it is not in the cache, and HF_HUB_OFFLINE is set",
    }
    lead = ""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        lead, error = "it is not in the cache, and asking the hub gave ", error.__cause__
    for kind, cause in causes.items():
        if isinstance(error, kind):
            return cause
    return lead + " ".join(f"{type(error).__name__}: {error}".split())
