"""The benchmark against peers, with the CPU in the GPU's place. No test looks at a time."""

import dataclasses
import json
import os
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest
import torch

import moe4
import plain_glue
from support import ROOT

pytest.importorskip("matplotlib")
pytest.importorskip("triton")
from scripts.bench.peers import contenders, plot, run, work, worker  # noqa: E402

NVFP4 = "gemma4 qwen3"


def run_untimed(calls, y=None):
    if y is not None:
        y.fill_(torch.nan)
    for call in calls:
        call()
    return 1.0


@pytest.fixture(autouse=True)
def small_shapes_on_the_cpu(monkeypatch):
    monkeypatch.setattr(contenders, "glue", plain_glue)
    monkeypatch.setattr(contenders, "microseconds", run_untimed)
    for name, shape in work.SHAPES.items():
        small = dataclasses.replace(shape, experts=4, top_k=2, hidden=256, intermediate=128)
        monkeypatch.setitem(work.SHAPES, name, small)


def benchmark(path, who, shapes=NVFP4):
    options = ["--tokens", "70", "5", "--contender", *who.split(","), "--shape", *shapes.split()]
    code = run.main([str(path), *options], "cpu")
    return code, json.loads(path.read_text())


def plotted_texts(path, *more):
    assert plot.main([str(path), *map(str, more), str(path.with_suffix(".svg"))]) == 0
    return " ".join(ElementTree.parse(path.with_suffix(".svg")).getroot().itertext())


def test_checked_results_are_written_and_plotted(tmp_path):
    code, data = benchmark(tmp_path / "out.json", "pytorch,moe4")
    assert (code, data["version"], data["stopped"]) == (0, 1, [])
    assert [(r["contender"], r["shape"], r["tokens"]) for r in data["results"]] == [
        (name, shape, tokens)
        for shape in ("gemma4", "qwen3")
        for name in ("moe4", "pytorch")
        for tokens in (5, 70)
    ]
    assert [r["differing"] for r in data["results"] if r["contender"] == "moe4"] == [0] * 4
    assert all(result["error"] < 0.01 for result in data["results"])
    texts = plotted_texts(tmp_path / "out.json")
    assert (
        "PyTorch _grouped_mm" in texts and "Qwen3-30B-A3B, NVFP4" in texts and "4 experts" in texts
    )


def test_each_shape_is_timed_under_its_variant(tmp_path):
    shapes = f"{NVFP4} tp8-fp8 qwen3.5-mxfp4"
    code, data = benchmark(tmp_path / "out.json", "moe4,moe4_w4a16", shapes)
    assert (code, len(data["results"]), data["stopped"]) == (0, 12, [])
    for result in data["results"]:
        quantizes = result["contender"] == "moe4" and result["shape"] not in NVFP4.split()
        assert result["differing"] == 0 and (result["error"] > 0.02) == quantizes
        assert result["error"] < 0.1
    texts = plotted_texts(tmp_path / "out.json")
    assert "FP8 W8A8" in texts and "moe4, bf16 activations" in texts


def test_sizes_and_checkpoints_are_shapes_and_the_plot_joins_runs(tmp_path):
    model = str(ROOT / "tests/data/families/mixtral/checkpoint")
    code, data = benchmark(tmp_path / "a.json", "moe4", f"E6,k3,H128,I256-fp8 {model}")
    sizes = [tuple(shape.values()) for shape in data["shapes"].values()]
    with moe4.Checkpoint(model) as opened:
        its = (opened.experts, opened.top_k, opened.hidden, opened.intermediate)
    assert sizes == [(6, 3, 128, 256, "silu", "fp8", "w8a8"), (*its, "silu", "nvfp4", "w4a16")]
    assert code == 0 and [result["differing"] for result in data["results"]] == [0] * 4
    benchmark(tmp_path / "b.json", "moe4", "qwen3 qwen3.5 tp8")
    texts = plotted_texts(tmp_path / "a.json", tmp_path / "b.json")
    assert "E6,k3,H128,I256, FP8 W8A8" in texts and "DeepSeek-V3" in texts


@pytest.mark.parametrize(
    "shape, cause",
    [
        ("tp4", "tp8"),
        ("E2,k3,H64,I64", "top-k is 3"),
        ("E8,k2,H128,I704-fp8", "704"),
        (".", "config"),
    ],
)
def test_a_wrong_shape_is_named(tmp_path, capsys, shape, cause):
    with pytest.raises(SystemExit):
        benchmark(tmp_path / "out.json", "moe4", shape)
    assert cause in capsys.readouterr().err.partition(f"--shape {shape}:")[2]


@pytest.mark.parametrize(
    "fail, cause", [(lambda: os._exit(9), "with 9"), (lambda: time.sleep(60), "time limit")]
)
def test_a_peer_that_dies_or_hangs_loses_only_its_own_later_results(
    tmp_path, monkeypatch, fail, cause
):
    class Failing(contenders.Moe4):
        def measure(self, batches):
            return fail() if batches.tokens == 70 else super().measure(batches)

    monkeypatch.setitem(run.CONTENDERS, "triton", Failing)
    monkeypatch.setattr(worker, "RESULT_SECONDS", 3)
    code, data = benchmark(tmp_path / "out.json", "triton,pytorch", "qwen3")
    assert [result["contender"] for result in data["results"]] == ["triton", "pytorch", "pytorch"]
    assert code == 0 and cause in data["stopped"][0]["reason"]


def test_a_peer_that_cannot_run_is_recorded_with_the_cause(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "humming", None)
    code, data = benchmark(tmp_path / "out.json", "moe4,humming_indexed")
    assert (code, len(data["results"]), len(data["stopped"])) == (0, 4, 2)
    assert "ModuleNotFoundError" in data["stopped"][0]["reason"]


def test_a_floor_that_cannot_be_measured_fails_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code, data = benchmark(tmp_path / "out.json", "floor")
    assert code == 1 and "no usable GPU" in data["stopped"][0]["reason"]


@pytest.mark.parametrize("spoil", [lambda d: d.roll(1, 0), lambda d: d * torch.nan])
def test_a_wrong_peer_fails_the_run_and_is_not_plotted(tmp_path, monkeypatch, spoil):
    class Wrong(contenders.PyTorch):
        def plan(self, copy, ids):
            right = super().plan(copy, ids)
            return dataclasses.replace(right, down=lambda h: spoil(right.down(h)))

    monkeypatch.setitem(run.CONTENDERS, "pytorch", Wrong)
    code, data = benchmark(tmp_path / "out.json", "moe4,pytorch")
    assert code == 1
    assert [result["ok"] for result in data["results"]] == [True, True, False, False] * 2
    assert "_grouped_mm" not in plotted_texts(tmp_path / "out.json")


def test_one_bit_fails_moe4(tmp_path, monkeypatch):
    class Flipped(contenders.Moe4):
        def measure(self, batches):
            times = super().measure(batches)
            batches.y.view(torch.int16)[0, 0, -1] ^= 1
            return times

    monkeypatch.setitem(run.CONTENDERS, "moe4", Flipped)
    code, data = benchmark(tmp_path / "out.json", "moe4", "qwen3")
    assert code == 1 and [result["differing"] for result in data["results"]] == [1, 1]


@pytest.mark.parametrize(
    "text, cause", [("{", "Expecting"), ('{"version": 2}', "version is 2"), ("{}", "lacks")]
)
def test_the_plot_names_what_is_wrong_with_its_input(tmp_path, capsys, text, cause):
    (tmp_path / "in.json").write_text(text)
    assert plot.main([str(tmp_path / "in.json"), str(tmp_path / "out.svg")]) == 2
    assert cause in capsys.readouterr().err and os.listdir(tmp_path) == ["in.json"]


COMPARE_GLUE = """
import torch, plain_glue
from scripts.bench.peers import glue
def results(glue):
    torch.manual_seed(0)
    d, weights, order = torch.randn(6, 2112).bfloat16(), torch.rand(3, 2), torch.randperm(6).int()
    y = d.new_zeros(2, 3, 2112)
    glue.combine(d, order, weights, y[0])
    glue.combine(d, None, weights, y[1])
    return y, glue.gather(d, order), glue.activate(d, "silu"), glue.activate(d, "gelu_tanh")
torch.testing.assert_close(results(glue), results(plain_glue))
"""


def test_the_triton_glue_computes_the_plain_glue():
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(ROOT / "tests/python")}
    subprocess.run([sys.executable, "-c", COMPARE_GLUE], cwd=ROOT, env=environment, check=True)
