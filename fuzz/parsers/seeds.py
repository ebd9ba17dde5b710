"""Write each parser's seeds to FOLDER/TARGET/, and its words to FOLDER/TARGET.dict."""

import json
import math
import re
import sys
from pathlib import Path

Tensors = dict[str, tuple[str, list[int]]]

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
SIZES = {"hidden_size": 16, "moe_intermediate_size": 16, "num_experts": 1}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
QWEN = {"model_type": "qwen3_moe", "hidden_act": "silu", "quantization_config": NVFP4, **SIZES}
GEMMA = {"model_type": "gemma4", "text_config": {"top_k_experts": 1, "limit": math.inf, **SIZES}}
ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
NUMPY_FILES = ["stored.npz", "zip64.npz", "fortran_big_endian.npz", "f16.npy", "f64_version_2.npy"]
EDGES = [b"-1", b"0", b"65536", b"4294967296", b"9223372036854775807", b"1e308", b"null", b"../"]


def text(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def safetensors(tensors: Tensors) -> bytes:
    """Return a header, a zero byte and the data, which is the form that support.h frames."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (dtype, shape) in tensors.items():
        bits = int(re.findall(r"\d+", dtype)[0])
        begin, end = end, end + math.prod(shape) * bits // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    return text(header) + b"\0" + b"\x38" * end


def with_length(unframed: bytes) -> bytes:
    header, _, data = unframed.partition(b"\0")
    return len(header).to_bytes(8, "little") + header + data


def experts(matrix: Tensors) -> bytes:
    prefix = "model.layers.0.mlp.experts.0"
    return safetensors(
        {f"{prefix}.{p}.{name}": matrix[name] for p in PROJECTIONS for name in matrix}
    )


def real_models() -> list[bytes]:
    """One of each layout, and a family whose router has groups."""
    folders = [*sorted(DATA.glob("layouts/*/")), DATA / "families" / "deepseek_v3"]
    files = [folder / "checkpoint" for folder in folders]
    return [
        (file / "config.json").read_bytes() + b"\0" + (file / "model.safetensors").read_bytes()
        for file in files
    ]


def loader_seeds() -> list[bytes]:
    nvfp4: Tensors = {
        "weight": ("U8", [16, 8]),
        "weight_scale": ("F8_E4M3", [16, 1]),
        "weight_scale_2": ("F32", []),
        "input_scale": ("F32", [1]),
    }
    stacked: Tensors = {
        "model.language_model.layers.1.experts.gate_up_proj": ("BF16", [1, 32, 16]),
        "model.language_model.layers.1.experts.down_proj": ("BF16", [1, 16, 16]),
    }
    return [
        text(QWEN) + b"\0" + experts(nvfp4),
        text(QWEN) + b"\0" + experts({"weight": ("BF16", [16, 16])}),
        text(GEMMA) + b"\0" + safetensors(stacked),
    ]


def input_seeds() -> list[bytes]:
    dtypes = [("BF16", "I32", "F32"), ("F16", "I64", "F64"), ("F32", "U8", "BF16")]
    return [
        safetensors({"x": (x, [tokens, 4]), "ids": (ids, [tokens, 2]), "weights": (w, [tokens, 2])})
        for x, ids, w in dtypes
        for tokens in (0, 2)
    ]


def case() -> dict[str, object]:
    formats = {"gate_up_format": "nvfp4", "down_format": "bf16"}
    layer = {"variant": "w4a16", "activation": "silu", "bias": True, "strided": False}
    sizes = {"tokens": 0, "top_k": 2, "experts": 3, "hidden": 32, "intermediate": 16}
    data = {"seed": "7", "values": "ordinary", "routes": "skewed", "first_token": 0}
    return {
        "generator": 1,
        "operator": "forward",
        "layer": {**layer, **formats, "first_expert": 1},
        **sizes,
        **data,
    }


def recorded_cases() -> list[dict[str, object]]:
    """One for each set of keys that the built-in goldens have."""
    goldens = json.loads((ROOT / "golden" / "data" / "goldens.json").read_text())["goldens"]
    cases = (golden["case"] for golden in goldens)
    return list({tuple(re.findall(rb'"\w+":', text(each))): each for each in cases}.values())


def saved_case_seeds() -> list[bytes]:
    head = {"format": "moe4-fuzz-case", "version": 1, "schedule": "decode", "profile": "sm90"}
    return [text({**head, "case": each}) for each in recorded_cases()]


def golden_seeds() -> list[bytes]:
    nothing = "99aa06d3014798d86001c324468d497f"  # XXH3-128 of no bytes
    machine = {"name": "a", "recipe": "w4a16", "profile": "sm90", "gpu": "GPU", "toolkit": "CUDA"}
    entry = {**machine, "inputs": {"x": nothing}, "stages": {"y": nothing}, "tensors": True}
    files = {
        "checkpoint": "model",
        "layer": 0,
        "input": "in",
        "variant": "w4a16",
        "operator": "forward",
    }
    head = {"format": "moe4-goldens", "version": 1, "count": 1, "digest": nothing}
    tensors = safetensors({"a/x": ("BF16", [0, 32]), "a/y": ("BF16", [0, 32])})
    return [
        text({**head, "goldens": [{**entry, key: source}]}) + b"\0" + tensors
        for key, source in (("case", case()), ("files", files))
    ]


def seeds() -> dict[str, list[bytes]]:
    mixed = safetensors({"a": ("F4", [2, 3]), "b": ("F32", []), "c": ("U16", [0, 2])})
    index = {"weight_map": {"a": "a.safetensors", "b": "./a.safetensors"}}
    quantization = b"\0" + text({"quantization": NVFP4})
    arrays = [(DATA / "numpy" / name).read_bytes() for name in NUMPY_FILES]
    return {
        "safetensors": [mixed, with_length(mixed)],
        "index": [text(index) + b"\0" + mixed],
        "config": [text(QWEN) + quantization, b"\xef\xbb\xbf" + text(GEMMA) + quantization],
        "loader": loader_seeds() + real_models(),
        "input": input_seeds() + arrays,
        "tensor_file": [mixed, *arrays, (DATA / "numpy" / "deflated.npz").read_bytes()],
        "plain_json": [mixed.partition(b"\0")[0], text({"metadata": {"size": 1}, **index})],
        "goldens": golden_seeds(),
        "saved_case": saved_case_seeds(),
    }


def dictionary(files: list[bytes]) -> str:
    """Jansson is not instrumented, so libFuzzer would not discover JSON's words by itself."""
    words = {word for file in files for word in re.findall(rb'"[\w.]{1,60}"', file)}
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in [*sorted(words), *EDGES])
    return "".join(f'"{word}"\n' for word in escaped)


def main(folder: Path) -> None:
    for target, files in seeds().items():
        (folder / target).mkdir(parents=True, exist_ok=True)
        (folder / f"{target}.dict").write_text(dictionary(files))
        for number, file in enumerate(files):
            (folder / target / str(number)).write_bytes(file)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
