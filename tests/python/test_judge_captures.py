"""The judge on captures of stock vLLM on an H200. Their models are drawn again from their names."""

import hashlib
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from moe4._library import FOLDER
from scripts.vllm.models import MODELS, write
from support import ROOT, run


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")

    def judge(capture, *options, flips=None, status=0):
        path, name = ROOT / f"tests/data/vllm_captures/{capture}.safetensors", capture.split(".")[0]
        tensors, metadata = load_file(path), safe_open(path, "pt").metadata()
        if not (models / name).exists():
            write(replace(MODELS[name], layers=1), models / name)
        shard = models / name / "model-00002-of-00002.safetensors"
        if hashlib.sha256(shard.read_bytes()).hexdigest() != metadata["shard_sha256"]:
            pytest.skip("this PyTorch draws other weights than the captured model had")
        if flips:
            tensors["y"].view(torch.int16)[flips] ^= 1
        folder = tmp_path_factory.mktemp("captured")
        save_file(tensors, folder / "layer_0.safetensors", metadata)
        command = FOLDER / "moe4", "judge", models / name, "--candidate", folder
        return run(*command, *options, status=status)

    return judge


@pytest.mark.parametrize(
    "capture, kernel",
    [
        ("small-bf16.0.36.0", "vllm_triton_bf16"),
        ("small-fp8.0.36.0", "vllm_triton_fp8_block"),
        ("small-nvfp4.0.26.0", "vllm_marlin"),
    ],
)
def test_the_kernel_is_named_and_so_is_one_flipped_bit(judge, capture, kernel):
    assert f"layer 0: exact: the bits of {kernel}@" in judge(capture)
    printed = judge(capture, "--expect", kernel, flips=(5, 77), status=1)
    assert f"1 value lacks the bits of {kernel}" in printed and "y[5, 77] is " in printed
    assert "Hint" not in printed


def test_hummings_default_mode_is_rounding_with_a_hint(judge):
    printed = judge("small-nvfp4.0.36.0")
    assert "layer 0: rounding" in printed and "VLLM_BATCH_INVARIANT=1" in printed
    printed = judge("small-nvfp4.0.36.0", "--expect", "vllm_humming", status=1)
    assert "other_bits" in printed and "VLLM_BATCH_INVARIANT=1" in printed
