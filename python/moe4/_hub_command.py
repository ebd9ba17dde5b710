"""Downloads what a command line needs of a hub id, and gives the C command a folder for it."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence

from moe4 import _hub
from moe4._checkpoint import Checkpoint
from moe4._errors import UnsupportedError
from moe4._library import FOLDER

COMMAND = FOLDER / "moe4"

Options = dict[str, str]


def _ask(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [COMMAND, *arguments], stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )


def _numbers(words: Sequence[object]) -> list[int]:
    """The command refuses the other words."""
    return [int(str(word)) for word in words if re.fullmatch("[0-9]{1,9}", str(word))]


def _chosen(options: Options, layers: Sequence[int]) -> Sequence[int]:
    if "layer" not in options:
        return layers[:1]
    return layers if options["layer"] == "all" else _numbers([options["layer"]])


def _of_candidate(options: Options, layers: Sequence[int]) -> Sequence[int]:
    path = options["candidate"]
    if "layer" in options:
        return _chosen(options, layers)
    if os.path.isdir(path):
        return [n for n in layers if os.path.exists(f"{path}/layer_{n}.safetensors")]
    try:
        with open(path, "rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), 1 << 24)
            return _numbers([json.loads(file.read(length))["__metadata__"]["layer"]])
    except (OSError, ValueError, LookupError, TypeError):
        return []  # the judge says why


def _of_goldens(options: Options, layers: Sequence[int]) -> Sequence[int]:
    choice = [f"--{name}={options[name]}" for name in ("set", "only") if name in options]
    listed = _ask("golden", "list", "--json", *choice)
    goldens = [] if listed.returncode else json.loads(listed.stdout)["goldens"]
    return _numbers([golden["files"]["layer"] for golden in goldens if "files" in golden])


# The commands whose first operand is a checkpoint, and the layers that each reads.
_LAYERS: dict[str, Callable[[Options, Sequence[int]], Sequence[int]]] = {
    "bench": _chosen,
    "explain": _chosen,
    "golden check": _of_goldens,
    "golden record": _chosen,
    "inspect": _chosen,
    "judge": _of_candidate,
    "quantize": lambda options, layers: layers,
    "run": _chosen,
    "verify": _chosen,
}


def _parse(command: list[str], words: list[str]) -> tuple[Options, int | None]:
    """The options' values, and where the first operand is. The help says which take a value."""
    with_value = re.findall(r"^  (--[\w-]+) \S", _ask(*command, "--help").stdout, re.MULTILINE)
    options, operands = {}, []
    remaining = enumerate(words)
    for place, word in remaining:
        name, equals, value = word.partition("=")
        if name in with_value:
            options[name[2:]] = value if equals else next(remaining, (0, ""))[1]
        elif not word.startswith("-"):
            operands.append(place)
    return options, min(operands, default=None)


def with_folder(arguments: list[str]) -> list[str]:
    """The arguments as they are, unless their checkpoint is a hub id."""
    command = arguments[: 2 if arguments[:1] == ["golden"] else 1]
    name, words = " ".join(command), arguments[len(command) :]
    if name not in _LAYERS or not any(map(_hub.is_id, words)):
        return arguments
    options, place = _parse(command, words)
    if place is None or not _hub.is_id(words[place]):
        return arguments
    # A mistake in the options should show before a download, so the command has the first word.
    if "a hub id needs the Python package" not in _ask(*arguments).stderr:
        return arguments

    snapshot = _hub.Snapshot(words[place])
    words[place] = str(snapshot.folder)
    try:
        checkpoint = Checkpoint(snapshot.folder, like=options.get("like"))
    except UnsupportedError:
        return command + words  # the command says why, and inspect shows what it can
    layers = _LAYERS[name](options, checkpoint.layers)
    if name == "inspect" and "layer" not in options:
        note = f"only layer {layers[0]} is inspected; --layer all needs the whole model"
        print(f"moe4: note: {note}", file=sys.stderr)
        command.append(f"--layer={layers[0]}")
    if name == "golden record" and "name" not in options:  # the folder is named for a commit
        command.append(f"--name={snapshot.repository.partition('/')[2]}")

    snapshot.download_layers(layers, checkpoint.block_of)
    if name == "quantize" or (name == "inspect" and options.get("layer") == "all"):
        snapshot.download_shards()
    if name == "quantize":
        snapshot.download_companions()
    return command + words
