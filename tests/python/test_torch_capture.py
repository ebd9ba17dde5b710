import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import moe4
from torch_support import assert_same_bits, noise


class InPlaceExperts(nn.Module):
    """Like an engine's: it takes keywords, routes inside, and writes y over x."""

    def forward(self, hidden_states, router_logits):
        return hidden_states.mul_(2)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = InPlaceExperts()

    def forward(self, x):
        return self.experts(hidden_states=x, router_logits=x[..., :4])


@pytest.fixture
def engine():
    layers = nn.Sequential(*(nn.ModuleDict({"mlp": Mlp()}) for _ in range(2)))
    return nn.ModuleDict({"layers": layers})


def run(engine, x):
    for layer in engine.layers:
        layer.mlp(x)


def judge(checkpoint, folder):
    command = [sys.executable, "-m", "moe4", "judge", checkpoint, "--candidate", folder, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)


def test_copies_x_before_a_kernel_overwrites_it(engine, tmp_path):
    x = noise(2, 3, 16)
    with moe4.capture(engine, tmp_path / "new"):
        run(engine, x.clone())
    for number, factor in enumerate((1, 2)):
        file = load_file(tmp_path / "new" / f"layer_{number}.safetensors")
        assert file.keys() == {"x", "y"}
        assert_same_bits(file["x"], x.view(6, 16) * factor)
        assert_same_bits(file["y"], file["x"] * 2)


def test_keeps_the_first_tokens_and_then_unhooks(engine, tmp_path):
    x = noise(9, 16)
    with moe4.capture(engine, tmp_path, max_tokens=4):
        for part in x.clone().split([0, 3, 3, 3]):
            run(engine, part)
    assert_same_bits(load_file(tmp_path / "layer_0.safetensors")["x"], x[:4])
    assert safe_open(tmp_path / "layer_0.safetensors", "pt").metadata()["call_tokens"] == "3,3"
    assert not any(
        module._forward_hooks or module._forward_pre_hooks for module in engine.modules()
    )


def test_names_a_block_that_never_ran_and_drops_its_old_file(engine, tmp_path):
    (tmp_path / "layer_1.safetensors").touch()
    with (
        pytest.raises(moe4.ArgumentError, match="nothing was captured of layers.1.mlp"),
        moe4.capture(engine, tmp_path),
    ):
        engine.layers[0].mlp(noise(1, 16))
    assert [path.name for path in tmp_path.iterdir()] == ["layer_0.safetensors"]


def test_replaces_only_captures_and_keeps_them_private(engine, tmp_path):
    link, target = tmp_path / "layer_0.safetensors", tmp_path / "elsewhere"
    link.symlink_to(target)
    for _ in range(2):
        with moe4.capture(engine, tmp_path):
            run(engine, noise(1, 16))
        mode = target.stat().st_mode & 0o777
        target.chmod(0o600)
    assert link.is_symlink() and mode == 0o600

    save_file({"weight": torch.ones(1)}, target)
    with pytest.raises(moe4.ArgumentError, match="layer_0.safetensors: this would overwrite"):
        moe4.capture(engine, tmp_path)
    assert list(load_file(target)) == ["weight"]


def test_refuses_bad_arguments(engine, tmp_path):
    with pytest.raises(moe4.ArgumentError, match="model has no MoE block"):
        moe4.capture(nn.Linear(1, 1), tmp_path)
    with pytest.raises(moe4.ArgumentError, match="max_tokens is 0"):
        moe4.capture(engine, tmp_path, max_tokens=0)
    (tmp_path / "file").touch()
    with pytest.raises(moe4.FileAccessError, match="file"):
        moe4.capture(engine, tmp_path / "file")


@pytest.mark.parametrize(
    ("family", "computed"),
    [
        ("qwen3_next", "block"),
        ("gemma4_text", "block"),
        ("llama4_text", "block"),
        ("granitemoeshared", "routed experts"),
    ],
)
def test_says_what_y_of_transformers_own_block_holds(root, monkeypatch, tmp_path, family, computed):
    monkeypatch.syspath_prepend(root)
    from scripts.fixtures.tiny_models import build

    build(family, (4, 2, 64, 32)).save_pretrained(tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    with moe4.capture(model, tmp_path / "captured"):
        model(torch.arange(3, 11)[None], use_cache=False)

    path = tmp_path / "captured" / "layer_1.safetensors"
    metadata = {"moe4_capture_version": "1", "layer": "1", "computed": computed}
    assert safe_open(path, "pt").metadata() == metadata | {"call_tokens": "8"}
    # On a CPU grouped_mm rounds where it does on a GPU, and sums this short seldom differ.
    layers = judge(tmp_path / "model", tmp_path / "captured")["layers"]
    assert len(layers) == 2
    for layer in layers:
        found = layer["verdict"], layer["kernel"] and layer["kernel"]["name"]
        assert found in (("rounding", None), ("exact", "transformers_grouped_mm"))


@pytest.mark.parametrize("name", ["qwen3_moe_compressed", "gemma4_modelopt"])
def test_the_judge_finds_the_layer_with_a_planted_fault(data, tmp_path, name):
    checkpoint = data / "models" / name / "checkpoint"
    model = moe4.torch.load_model(checkpoint)
    for outcome in (("exact", None), ("wrong", 1)):
        with moe4.capture(model, tmp_path):
            model(torch.arange(3, 11)[None])
        report = judge(checkpoint, tmp_path)
        assert (report["verdict"], report["first_wrong"]) == outcome
        last = [module for module in model.modules() if isinstance(module, moe4.torch.Block)][-1]
        last.register_forward_hook(lambda module, inputs, y: y * 1.25)
