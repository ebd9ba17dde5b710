"""How far a fault moves y on an ordinary layer, which is all that a test with a tolerance sees."""

import json
import math
import random
import struct
import subprocess
from pathlib import Path

TOLERANCE = 0.12
HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, TOKENS = 2816, 704, 8, 4, 64
SCHEDULES = {"cpu": ["auto"], "gpu": ["decode", "prefill"]}
SECONDS = 60
# Block scales from 128 to 448, as a quantizer leaves them. This is the RMS of code times scale.
SCALE_BYTES = bytes(0x70 + byte % 15 for byte in range(256))
WEIGHT_RMS = 800

Tensor = tuple[str, list[int], bytes]


def write_safetensors(path: Path, tensors: dict[str, Tensor]) -> None:
    header, end = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
        end += len(data)
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(t[2] for t in tensors.values()))


def read_y(path: Path) -> list[float]:
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    begin, end = json.loads(data[8:start])["y"]["data_offsets"]
    wide = bytearray(2 * (end - begin))  # a bf16 is the high half of an f32
    wide[2::4] = data[start + begin : start + end : 2]
    wide[3::4] = data[start + begin + 1 : start + end : 2]
    return list(struct.unpack(f"<{len(wide) // 4}f", wide))


def projection(rng: random.Random, name: str, rows: int, columns: int) -> dict[str, Tensor]:
    """Its outputs are about as large as its inputs."""
    global_scale = rng.uniform(0.8, 1.25) / (WEIGHT_RMS * math.sqrt(columns))
    scales = rng.randbytes(rows * columns // 16).translate(SCALE_BYTES)
    return {
        f"{name}.weight": ("U8", [rows, columns // 2], rng.randbytes(rows * columns // 2)),
        f"{name}.weight_scale": ("F8_E4M3", [rows, columns // 16], scales),
        f"{name}.weight_scale_2": ("F32", [], struct.pack("<f", global_scale)),
    }


def write_layer(folder: Path) -> None:
    """A ModelOpt checkpoint of one layer, in folder/model, and its input."""
    rng = random.Random(0)
    (folder / "model").mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": "gemma4_text",
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size": HIDDEN,
        "moe_intermediate_size": INTERMEDIATE,
        "num_experts": EXPERTS,
        "top_k_experts": TOP_K,
        "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    }
    (folder / "model" / "config.json").write_text(json.dumps(config))
    tensors: dict[str, Tensor] = {}
    for expert in range(EXPERTS):
        prefix = f"model.layers.0.experts.{expert}"
        tensors |= projection(rng, f"{prefix}.gate_proj", INTERMEDIATE, HIDDEN)
        tensors |= projection(rng, f"{prefix}.up_proj", INTERMEDIATE, HIDDEN)
        tensors |= projection(rng, f"{prefix}.down_proj", HIDDEN, INTERMEDIATE)
    write_safetensors(folder / "model" / "model.safetensors", tensors)

    x = b"".join(struct.pack("<f", rng.gauss(0, 1))[2:] for _ in range(TOKENS * HIDDEN))
    ids = [expert for _ in range(TOKENS) for expert in rng.sample(range(EXPERTS), TOP_K)]
    weights = [rng.uniform(0.5, 1.5) / TOP_K for _ in ids]
    inputs = {
        "x": ("BF16", [TOKENS, HIDDEN], x),
        "ids": ("I32", [TOKENS, TOP_K], struct.pack(f"<{len(ids)}i", *ids)),
        "weights": ("F32", [TOKENS, TOP_K], struct.pack(f"<{len(ids)}f", *weights)),
    }
    write_safetensors(folder / "input.safetensors", inputs)


def run_layer(
    moe4: Path, folder: Path, name: str, device: str, environment: dict[str, str]
) -> list[float] | None:
    """y in each of the device's schedules, or None if the program fails or hangs."""
    output = folder / f"{name}.safetensors"
    y: list[float] = []
    for schedule in SCHEDULES[device]:
        command = [str(moe4), "run", "model", "--layer", "0", "--input", "input.safetensors"]
        command += ["--output", output.name, "--device", device, "--schedule", schedule]
        try:
            subprocess.run(
                command,
                cwd=folder,
                env=environment,
                capture_output=True,
                timeout=SECONDS,
                check=True,
            )
        except subprocess.SubprocessError:
            return None
        y += read_y(output)
    return y


def largest_error(expected: list[float], actual: list[float] | None) -> float | None:
    """Relative to each element, or to the RMS where that is larger. None: no finite y came out."""
    if actual is None or not all(map(math.isfinite, actual)):
        return None
    if actual == expected:
        return 0.0
    rms = math.sqrt(math.fsum(e * e for e in expected) / len(expected))
    return max(abs(a - e) / max(abs(e), rms) for e, a in zip(expected, actual, strict=True))
