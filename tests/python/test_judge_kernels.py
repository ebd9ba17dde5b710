"""Other projects' kernels by name, and `expect`, through the command and `moe4.testing`."""

import json
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import load_file, save_file

import moe4
from moe4._library import FOLDER
from moe4.testing import Mismatch, assert_matches, fuzz, judge, replay
from support import ROOT, run

TRITON = "vllm_triton_bf16"


def family(name):
    """The checkpoint, its layer, and what vLLM's Triton kernel takes and gives in it."""
    folder = ROOT / "tests/data/families" / name
    checkpoint = moe4.Checkpoint(folder / "checkpoint")
    x = load_file(folder / "input.safetensors")["x"].bfloat16()
    ids, weights = checkpoint.layer(1).route(x)
    y = checkpoint.layer(1, variant=TRITON).forward(x, ids, weights)
    return folder / "checkpoint", checkpoint.layer(1), dict(x=x, ids=ids, weights=weights, y=y)


def flipped(y):
    y = y.clone()
    y.view(torch.int16)[2, 7] ^= 1
    return y


def command(checkpoint, folder, tensors, *options, status=0, calls=None):
    metadata = {"moe4_capture_version": "1", "call_tokens": calls or f"{len(tensors['x']) - 1},1"}
    save_file(
        {key: t.clone() for key, t in tensors.items()}, folder / "layer_1.safetensors", metadata
    )
    return run(FOLDER / "moe4", "judge", checkpoint, "--candidate", folder, *options, status=status)


def test_exact_passes_only_moe4s_own_bits_unless_a_kernel_is_expected():
    _, layer, seen = family("qwen3_moe")
    y, call = seen.pop("y"), seen
    assert assert_matches(y, layer, **call).kernel == TRITON
    with pytest.raises(Mismatch, match="another project's kernel"):
        assert_matches(y, layer, **call, exact=True)
    assert assert_matches(y, layer, **call, exact=True, expect=TRITON).kernel == TRITON
    assert assert_matches(layer.forward(**call), layer, **call, exact=True).recipe == "w4a16"


def test_the_command_names_the_kernel_and_one_flipped_bit(tmp_path):
    checkpoint, _, seen = family("qwen3_moe")
    assert f"layer 1: exact: the bits of {TRITON}@" in command(checkpoint, tmp_path, seen)
    page, junit = tmp_path / "page.html", tmp_path / "junit.xml"
    options = ("--expect", TRITON, "--html", page, "--junit", junit)
    (layer,) = json.loads(command(checkpoint, tmp_path, seen, *options, "--json"))["layers"]
    assert layer["kernel"]["name"] == TRITON and layer["expected"]["differing"] == 0
    assert ElementTree.parse(junit).find(".//testcase").get("name") == "layer 1"
    assert ElementTree.parse(junit).find(".//failure") is None

    seen["y"] = flipped(seen["y"])
    assert "layer 1: rounding" in command(checkpoint, tmp_path, seen)
    printed = command(checkpoint, tmp_path, seen, *options, status=1)
    assert f"1 value lacks the bits of {TRITON}" in printed
    for report in (printed, page.read_text(), junit.read_text()):
        assert "y[2, 7] is " in report
    (layer,) = json.loads(command(checkpoint, tmp_path, seen, *options, "--json", status=1))[
        "layers"
    ]
    (element,) = layer["expected"]["elements"]
    assert (element["token"], element["channel"]) == (2, 7)


@pytest.mark.parametrize(
    "name, calls, message",
    [
        ("triton", None, "vllm_triton_bf16"),
        ("vllm_marlin", None, "format is bf16"),
        (TRITON, "1,x", "call_tokens"),
        (TRITON, "1", "call_tokens add up to 1"),
        (TRITON, ",".join("1" * 99), "call_tokens add up to 99"),
    ],
)
def test_the_command_never_passes_what_it_cannot_hold(tmp_path, name, calls, message):
    checkpoint, _, seen = family("qwen3_moe")
    options = ("--expect", name, "--junit", tmp_path / "junit.xml")
    assert message in command(checkpoint, tmp_path, seen, *options, status=2, calls=calls)
    assert message in (tmp_path / "junit.xml").read_text()


@pytest.mark.parametrize("layers, status", [(2, 0), (3, 2)])
def test_only_a_layer_for_further_tokens_may_be_missing(tmp_path, layers, status):
    checkpoint, _, seen = family("qwen3_moe")
    tensors = load_file(checkpoint / "model.safetensors")
    tensors |= {key.replace("layers.1.", "layers.2."): t.clone() for key, t in tensors.items()}
    config = json.loads((checkpoint / "config.json").read_text()) | {"num_hidden_layers": layers}
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text(json.dumps(config))
    save_file(tensors, model / "model.safetensors")
    assert "lacks layer 2" in command(model, tmp_path, seen, "--expect", TRITON, status=status)


def test_a_block_with_a_shared_expert_is_held_to_its_kernels_own_output(tmp_path):
    checkpoint, layer, seen = family("deepseek_v3")
    kernel = {f"kernel_{name}": seen[name] for name in ("x", "weights", "y")}
    shared = layer.block(seen["x"], seen["ids"], 0 * seen["weights"]).float()
    seen["y"] = (seen["y"] + 1.002 * shared).bfloat16()
    expect = ("--expect", TRITON)
    assert "routed experts alone" in command(checkpoint, tmp_path, seen, *expect, status=2)
    printed = command(checkpoint, tmp_path, seen | kernel)
    assert f"exact: the bits of {TRITON}@" in printed and "whole block is within" in printed
    assert "each one's experts' kernel is exact" in printed
    alone = (*expect, "--tensor", "kernel_y")
    assert "layer 1: exact" in command(checkpoint, tmp_path, seen | kernel, *alone)
    assert "'kernel_y' is missing" in command(checkpoint, tmp_path, seen, *alone, status=2)
    narrow = {name: kernel[name][:, :16] for name in ("kernel_x", "kernel_y")}
    assert "expected [" in command(checkpoint, tmp_path, seen | kernel | narrow, *alone, status=2)
    lacking = seen | kernel | {"y": kernel["kernel_y"]}
    assert "lacks the shared expert" in command(checkpoint, tmp_path, lacking, *expect, status=1)
    kernel["kernel_y"] = flipped(kernel["kernel_y"])
    assert "layer 1: rounding" in command(checkpoint, tmp_path, seen | kernel)
    assert "y[2, 7] is " in command(checkpoint, tmp_path, seen | kernel, *expect, status=1)


def test_expect_in_python():
    _, layer, seen = family("qwen3_moe")
    y, inputs = seen.pop("y"), seen.values()
    judgement = judge(y, layer, *inputs)
    assert (judgement.verdict, judgement.kernel, judgement.setting) == ("exact", TRITON, None)
    assert assert_matches(y, layer, *inputs, expect=judgement.recipe).differing == []
    with pytest.raises(Mismatch, match=r"y\[2, 7\] is ") as raised:
        assert_matches(flipped(y), layer, *inputs, expect=TRITON)
    assert raised.value.judgement.differing == [(2, 7)]
    with pytest.raises(Mismatch, match=f"Found +the bits of {TRITON}"):
        assert_matches(y, layer, *inputs, expect="w4a16")
    with pytest.raises(moe4.ArgumentError, match="expect: "):
        judge(y, layer, *inputs, expect="triton")


def test_the_fuzzer_saves_what_it_expects(tmp_path):
    def kernel(variant):
        return lambda case: case.layer(variant=variant).forward(case.x, case.ids, case.weights)

    sizes = dict(tokens=range(1, 5), experts=2, top_k=2, hidden=32, intermediate=32)
    options = sizes | dict(cases=3, format="bf16", expect=TRITON, folder=tmp_path)
    fuzz(kernel(TRITON), **options)
    with pytest.raises(Mismatch, match=f"the bits of {TRITON}") as raised:
        fuzz(kernel("w4a16"), **options)
    with pytest.raises(Mismatch, match=f"the bits of {TRITON}"):
        replay(raised.value.path)
    assert replay(raised.value.path, kernel(TRITON)).kernel == TRITON
