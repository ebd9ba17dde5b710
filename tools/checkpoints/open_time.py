"""Time opening one layer of sparse, sharded NVFP4 checkpoints, and count the bytes that it reads.

    python3 tools/checkpoints/open_time.py build/libmoe4.so

Exits with 1 if the large checkpoint misses a target. It needs only Python's own library.
"""

import ctypes
import json
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

EXPERTS, HIDDEN, WIDTH, LAYER = 256, 4096, 576, 3
SMALL, LARGE = 5, 50
SHARD_BYTES = 5 * 10**9
INDEX = "model.safetensors.index.json"
RUNS = 9
ELEMENT_BYTES = {"U8": 1, "F8_E4M3": 1, "BF16": 2, "F32": 4}

Entry = tuple[str, str, list[int]]


def entries(layers: int) -> Iterator[Entry]:
    shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    for layer in range(layers):
        yield f"model.layers.{layer}.mlp.gate.weight", "BF16", [EXPERTS, HIDDEN]
        for expert in range(EXPERTS):
            for projection, (rows, columns) in shapes.items():
                stem = f"model.layers.{layer}.mlp.experts.{expert}.{projection}_proj"
                yield f"{stem}.weight", "U8", [rows, columns // 2]
                yield f"{stem}.weight_scale", "F8_E4M3", [rows, columns // 16]
                yield f"{stem}.weight_scale_2", "F32", []
                yield f"{stem}.input_scale", "F32", []


def write_model(folder: Path, layers: int) -> tuple[int, int]:
    """Return the numbers of its tensors and of their bytes."""
    headers: list[dict[str, object]] = [{}]
    ends = [0]
    for name, dtype, shape in entries(layers):
        if ends[-1] >= SHARD_BYTES:
            headers.append({})
            ends.append(0)
        begin = ends[-1]
        ends[-1] += math.prod(shape) * ELEMENT_BYTES[dtype]
        headers[-1][name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, ends[-1]]}
    weight_map: dict[str, str] = {}
    for number, (header, end) in enumerate(zip(headers, ends, strict=True), 1):
        shard = f"model-{number:05}-of-{len(headers):05}.safetensors"
        text = json.dumps(header, separators=(",", ":")).encode()
        with (folder / shard).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
        weight_map |= dict.fromkeys(header, shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}, indent=2, sort_keys=True))
    sizes = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "moe_intermediate_size": WIDTH}
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", **sizes}))
    return len(weight_map), sum(ends)


def resident_bytes(folder: Path) -> int:
    """How much of the folder's files this process has touched, by the kernel's count."""
    total, ours = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            ours = str(folder) in line
        elif ours and first == "Rss:":
            total += int(rest[0]) * 1024
    return total


def open_layer(library: ctypes.CDLL, folder: Path) -> tuple[float, int]:
    """Return the seconds until the layer is ready, and the bytes of shards touched by then."""
    checkpoint = ctypes.c_void_p()
    start = time.perf_counter()
    failed = library.moe4_checkpoint_open(bytes(folder), ctypes.byref(checkpoint))
    if failed or library.moe4_checkpoint_require_router(checkpoint, LAYER):
        sys.exit(library.moe4_last_error().decode())
    seconds = time.perf_counter() - start
    touched = resident_bytes(folder)
    library.moe4_checkpoint_close(checkpoint)
    return seconds, touched


def measure(library: ctypes.CDLL, layers: int) -> tuple[float, bool]:
    """Return the median time, and whether no more than a layer's bytes were read."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        tensors, size = write_model(folder, layers)
        runs = [open_layer(library, folder) for _ in range(RUNS)]
    seconds, touched = sorted(runs)[RUNS // 2]
    print(
        f"{tensors:7} tensors, {size / 1e9:4.1f} GB: median {seconds:.3f} s, first "
        f"{runs[0][0]:.3f} s; {touched / 1e6:.0f} MB read, of a layer's {size / layers / 1e6:.0f}"
    )
    return seconds, touched <= size / layers


def main(path: Path) -> int:
    library = ctypes.CDLL(str(path.resolve()))
    library.moe4_last_error.restype = ctypes.c_char_p
    small, _ = measure(library, SMALL)
    large, frugal = measure(library, LARGE)
    print(f"Ten times the tensors take {large / small:.1f} times as long.")
    return int(large >= 1 or large > 12 * small or not frugal)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
