"""What a config makes of a layer, in Python and through the commands."""

import json
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

import moe4
import moe4.torch
from torch_support import assert_same_bits


def edited(data, tmp_path, family, **settings):
    folder = shutil.copytree(data / "families" / family / "checkpoint", tmp_path / family)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


@pytest.fixture
def deepseek(data):
    folder = data / "families" / "deepseek_v3"
    x = load_file(folder / "input.safetensors")["x"]
    return moe4.Checkpoint(folder / "checkpoint").layer(1), x


def test_an_unknown_type_needs_like(data, tmp_path, deepseek):
    original, x = deepseek
    folder = edited(data, tmp_path, "deepseek_v3", model_type="novel", architectures=["Novel"])
    with pytest.raises(moe4.UnsupportedError, match="model_type 'novel'.*`like`"):
        moe4.Checkpoint(folder)
    checkpoint = moe4.Checkpoint(folder, like="deepseek_v3")
    assert checkpoint.model_type == "novel"
    assert_same_bits(checkpoint.layer(1).block(x), original.block(x))


def test_a_routers_key_leaves_the_block_with_routes_whole(data, tmp_path, deepseek):
    original, x = deepseek
    layer = moe4.Checkpoint(edited(data, tmp_path, "deepseek_v3", scoring_func="softmax")).layer(1)
    with pytest.raises(moe4.Error, match='scoring_func is "softmax"'):
        layer.block(x)
    assert_same_bits(layer.block(x, *original.route(x)), original.block(x))


def test_tells_which_block_has_a_tensor(data):
    checkpoint = moe4.Checkpoint(data / "families" / "granitemoeshared" / "checkpoint")
    modules = ["shared_mlp.input_linear", "block_sparse_moe.router", "self_attn.q_proj"]
    assert [checkpoint.block_of(f"model.layers.1.{m}.weight") for m in modules] == [1, 1, None]


def test_gemma_4_routes_only_on_router_x(data):
    folder = data / "families" / "gemma4"
    call = load_file(folder / "input.safetensors")
    layer = moe4.Checkpoint(folder / "checkpoint").layer(1)
    block = moe4.torch.Block(layer)
    for function in (layer.block, layer.route, layer.trace, block, block.route):
        with pytest.raises(moe4.ArgumentError, match="router_x is missing"):
            function(call["x"])
    ids, weights, _ = block.route(**call)
    assert torch.equal(ids.sort().values, load_file(folder / "expected.safetensors")["ids"])
    assert_same_bits(block(call["x"], ids, weights), block(**call))


@pytest.mark.parametrize(
    "command",
    ["run --output out.safetensors", "explain --token 0 --channel 0"],
)
def test_commands_do_not_route_gemma_4_on_x(data, tmp_path, command):
    folder = data / "families" / "gemma4"
    x = load_file(folder / "input.safetensors")["x"]
    save_file({"x": x}, tmp_path / "x.safetensors")
    name, *options = command.split()
    options += ["--layer", "1", "--input", "x.safetensors"]
    done = subprocess.run(
        [moe4._library.FOLDER / "moe4", name, folder / "checkpoint", *options],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "router_x is missing" in done.stderr) == (2, True), done
