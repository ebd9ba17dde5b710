"""w8a8 and w4a8 on what the real tools wrote, against NumPy on those tools' own weights."""

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import moe4
from moe4.torch import load_model

# By fixture, the variant and how its config scales activations.
DECLARED = {
    "compressed_fp8_block": ("w8a8", "group"),
    "compressed_fp8_dynamic": ("w8a8", "token"),
    "compressed_fp8_static": ("w8a8", "static"),
    "fp8_tensor": ("w8a8", "token"),
    "modelopt_fp8": ("w8a8", "static"),
    "modelopt_fp8_rows": ("w8a8", "token"),
    "compressed_mxfp4_fp8": ("w4a8", "group"),
    "fp8_mxfp4": ("w4a8", "power_of_two"),
    "modelopt_mxfp4": ("w4a8", "static"),
}
NAMES = {"gate": ("gate", "w1"), "up": ("gate_up", "up_proj", "w3"), "down": ("down", "w2")}


def in_bf16(values):
    return values.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)


def quantized(row, scaling, static):
    parts = np.split(row, range(128, len(row), 128)) if scaling != "token" else [row]
    for at, part in enumerate(parts):
        scale = np.abs(part).max() / np.float32(448)
        scale = {"static": static, "power_of_two": 2 ** np.ceil(np.log2(scale))}.get(scaling, scale)
        codes = np.clip(part * np.float32(1 / scale), -448, 448).astype(ml_dtypes.float8_e4m3fn)
        parts[at] = codes.astype(np.float64) * scale
    return np.concatenate(parts)


def static_scale(stored, expert, *roles):
    """The largest of the roles'. A checkpoint without any gets one for values up to 4."""
    scales = [
        float(tensor.flatten()[expert % tensor.numel()])
        for name, tensor in stored.items()
        if name.endswith("input_scale")
        and (f"experts.{expert}." in name or name.split(".")[-2] == "experts")
        and any(word in name.partition("experts.")[2] for role in roles for word in NAMES[role])
    ]
    return np.float32(max(scales, default=4 / 448))


def emulate(folder, x, ids, weights, scaling, weighs_input):
    matrices = {k: v.float().numpy() for k, v in load_file(folder / "expected.safetensors").items()}
    stored = load_file(folder / "checkpoint" / "model.safetensors")
    y = np.zeros(x.shape)
    for (token, slot), expert in np.ndenumerate(ids):
        before, after = (weights[token, slot], 1) if weighs_input else (1, weights[token, slot])
        row = quantized(
            in_bf16(before * x[token]), scaling, static_scale(stored, expert, "gate", "up")
        )
        g, u = (in_bf16(matrices[role][expert] @ row) for role in ("gate", "up"))
        h = in_bf16(g / (1 + np.exp(-g)) * u)
        row = quantized(h, scaling, static_scale(stored, expert, "down"))
        y[token] += after * (matrices["down"][expert] @ row)
    return y


@pytest.mark.parametrize("layout", DECLARED)
def test_activations_are_scaled_as_the_checkpoint_declares(data, layout):
    variant, declared = DECLARED[layout]
    folder = data / "layouts" / layout
    layer = moe4.Checkpoint(folder / "checkpoint").layer(1, variant=variant)
    x = load_file(folder / "input.safetensors")["x"].bfloat16()
    ids, weights = layer.route(x)
    y = layer.forward(x, ids, weights).float().numpy()

    def error(scaling):
        routes = ids.numpy(), weights.numpy()
        wanted = emulate(folder, x.float().numpy(), *routes, scaling, layout == "modelopt_fp8")
        return np.median(np.linalg.norm(y - wanted, axis=1) / np.linalg.norm(wanted, axis=1))

    assert error(declared) < 0.005
    is_one_group = x.shape[1] <= 128
    for other in {"group", "power_of_two", "token", "static"} - {declared}:
        if not (is_one_group and {other, declared} == {"group", "token"}):
            assert error(other) > 0.01, other


def test_the_shared_expert_keeps_sixteen_bits(data):
    folder = data / "layouts" / "modelopt_fp8"
    x = load_file(folder / "input.safetensors")["x"].bfloat16()
    with moe4.Checkpoint(folder / "checkpoint") as checkpoint:
        wide, narrow = (checkpoint.layer(1, variant=v).trace(x) for v in ("w4a16", "w8a8"))
    assert torch.equal(wide["shared_d"], narrow["shared_d"]) and wide["shared_d"].any()
    assert not torch.equal(wide["d"], narrow["d"])


def test_a_whole_model_runs_w8a8(data):
    folder = data / "models" / "qwen3_moe_fp8"
    expected = load_file(folder / "expected.safetensors")
    wide, narrow = (
        load_model(folder / "checkpoint", variant=variant)(expected["input_ids"][None]).logits[0]
        for variant in ("w4a16", "w8a8")
    )
    assert not torch.equal(wide, narrow)
    errors = (narrow - expected["logits"]).norm(dim=1) / expected["logits"].norm(dim=1)
    assert errors.median() < 0.06  # a token at a near tie of a router takes other experts
    with pytest.raises(moe4.UnsupportedError, match="format is fp8, but variant w4a8"):
        load_model(folder / "checkpoint", variant="w4a8")
