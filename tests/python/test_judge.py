"""The judge's verdicts and names, on the PyTorch kernels of scripts/judge_study."""

import json
from dataclasses import replace

import layers
import numpy as np
import pytest
import torch
from engines import CPU_KERNELS, Kernel
from faults import FAULTS, correct
from safetensors.torch import load_file, save_file
from study import bank_of, layer_of

import moe4
from judge_cases import OWN_SCALE, TRITON, fp8_problem, problem
from moe4._library import FOLDER
from moe4.testing import assert_matches, judge
from support import ROOT, run

# ---- Huge values of h ----


@pytest.mark.parametrize("name", ["bf16, with its top-k sum", "weight before down", "split-K"])
def test_the_errors_of_a_few_huge_h_are_rounding(name):
    """As in a trained model's first tokens: one channel of x excites a few units of each expert,
    whose columns of down point much the same way, and one route has nearly all of the weight."""
    draws = layers.Draws(2)
    x, router = draws.normal(64, 1024), draws.normal(4, 1024) / 100
    x[:, 0], router[:, 0] = 600, torch.tensor([5, 0, 0, 0]) / 600
    gate, up = (draws.normal(4, 32, 1024) / 32 for _ in range(2))
    gate[:, :, 0] = up[:, :, 0] = 0
    gate[:, :3, 0] = up[:, :3, 0] = 0.1
    down = draws.normal(4, 1024, 32) / 6
    down[1:, :, 0] += down[0, :, 1] - down[0, :, 2]
    matrices = (layers.Dense(matrix.bfloat16().float()) for matrix in (gate, up, down))
    case = layers.Problem(
        0, x.bfloat16(), router.bfloat16(), None, 4, layers.Experts(*matrices, "silu"), None
    )
    candidate, layer = correct(CPU_KERNELS[name], case), layer_of(case)
    assert_matches(candidate.y, layer, case.x, candidate.ids, candidate.weights)
    assert_matches(candidate.y, layer, case.x)


# ---- Names ----


@pytest.mark.parametrize(
    "name, bits",
    [
        (name, bits)
        for name, fault in FAULTS.items()
        for bits in fault.bits
        if fault.name in (None, "dropped_route", "route_weights", "output_scale") or bits == 8
        if (name, bits) != ("one expert's scale 2% off", 8)
    ],
)
def test_a_fault_gets_its_own_name_or_none(name, bits):
    case = (fp8_problem if bits == 8 else problem)(seed=7, tokens=48)
    candidate = FAULTS[name].plant({16: Kernel(), 8: TRITON, 4: OWN_SCALE}[bits], case)
    layer = layer_of(candidate.model or case, candidate.routed_factor)
    judgement = judge(candidate.y, layer, case.x)
    assert (judgement.verdict, judgement.fault) == ("wrong", FAULTS[name].name), judgement.text


# ---- Routes ----


def routed_by(case, weights, **options):
    parts = (bank_of(matrix) for matrix in (case.routed.gate, case.routed.up, case.routed.down))
    logits = moe4.Bank("bf16" if weights.dtype == torch.bfloat16 else "f32", weights)
    router = moe4.Router(logits, case.top_k, normalize=True, **options)
    return moe4.Layer(*parts, activation=case.routed.activation, router=router)


def verdicts(candidate_layer, layer, x):
    """With the candidate's routes, with its ids alone, and with neither."""
    y, routes = candidate_layer.block(x), candidate_layer.route(x)
    return [judge(y, layer, x, *routes[:given]).verdict for given in (2, 1, 0)]


@pytest.mark.parametrize("middle", [6.9, 11.2, 34.5])
def test_a_correction_bias_may_not_be_rounded(middle):
    case = problem(tokens=64)
    bias = middle + torch.linspace(-0.1, 0.1, len(case.router))
    right, cast = (
        routed_by(case, case.router, scoring="sigmoid", selection_bias=b)
        for b in (bias, bias.bfloat16().float())
    )
    assert verdicts(cast, right, case.x) == ["wrong"] * 3
    assert judge(cast.block(case.x), right, case.x, *cast.route(case.x)).fault == "wrong_experts"
    scores = (case.x @ case.router.T).sigmoid()  # both of these may be bf16
    ids = (scores + bias).topk(case.top_k).indices
    weights = torch.nn.functional.normalize(scores.float().gather(1, ids), p=1)
    assert_matches(Kernel().block(case, ids, weights.bfloat16()), right, case.x, ids, weights)


def test_an_f32_router_may_not_be_rounded():
    case = replace(problem(), top_k=1)
    x = case.x.abs()
    router = torch.ones(case.router.shape)
    router[1] += 2**-9
    right, cast = routed_by(case, router), routed_by(case, router.bfloat16())
    assert verdicts(cast, right, x) == ["wrong"] * 3
    assert "wrong" not in verdicts(right, right, x)


def test_weights_that_fail_unstated_fail_stated():
    case = problem(tokens=64)
    layer, (ids, weights) = layer_of(case), Kernel(torch.float32).route(case)
    failures = 0
    for factor in (1.005, 1.01, 1.015, 1.02, 1.03, 1.05):
        y = Kernel(torch.float32).block(case, ids, weights * factor)
        if judge(y, layer, case.x).verdict == "wrong":
            assert judge(y, layer, case.x, ids, weights * factor).fault == "route_weights"
            failures += 1
    assert failures >= 3


def family(name):
    folder = ROOT / "tests/data/families" / name
    given = load_file(folder / "input.safetensors") | load_file(folder / "expected.safetensors")
    layer = moe4.Checkpoint(folder / "checkpoint").layer(1)
    given["ids"], given["weights"] = layer.route(given["x"], router_x=given.get("router_x"))
    return folder / "checkpoint", layer, given


def command(checkpoint, folder, inputs, outputs, *options, status=0):
    for name, tensors in (("in", inputs), ("out", outputs)):
        save_file({key: t.contiguous() for key, t in tensors.items()}, folder / name)
    files = ("--input", folder / "in", "--candidate", folder / "out")
    return run(FOLDER / "moe4", "judge", checkpoint, "--layer", 1, *files, *options, status=status)


def test_a_router_that_does_not_read_x_is_never_given_it(tmp_path):
    checkpoint, layer, given = family("gemma4")
    x, y, ids, weights = (given[name] for name in ("x", "y", "ids", "weights"))
    for routes in ((), (ids,), (ids, weights)):
        with pytest.raises(moe4.ArgumentError, match="router_x is missing"):
            judge(y, layer, x, *routes)
    judgement = assert_matches(y, layer, x, ids, weights, trust_routes=True)
    assert judgement.text.endswith("taken as given")
    assert "router_x is missing" in command(checkpoint, tmp_path, {"x": x}, {"y": y}, status=2)
    command(checkpoint, tmp_path, dict(x=x, ids=ids, weights=weights), {"y": y})


def fused(given, weight):
    slot = torch.ones(len(given["x"]), 1)
    return dict(
        ids=torch.cat([given["ids"], 12 * slot.int()], 1),
        weights=torch.cat([given["weights"], weight * slot], 1),
    )


@pytest.mark.parametrize("weight", [1, 0.4])
def test_a_fused_slot_is_the_shared_expert(weight, tmp_path):
    checkpoint, layer, given = family("deepseek_v3")
    x, routes = given["x"], fused(given, weight)
    routed = layer.forward(x, given["ids"], given["weights"]).float()
    y = routed + weight * (given["y"] - routed)
    assert "judged with the shared" in command(checkpoint, tmp_path, {"x": x} | routes, {"y": y})
    lacking = command(checkpoint, tmp_path, {"x": x} | routes, {"y": routed}, status=1)
    assert "y lacks the shared expert" in lacking
    assert_matches(y, layer, x, **routes, trust_routes=True)
    assert judge(y, layer, x, **routes).fault == (None if weight == 1 else "route_weights")
    assert judge(routed, layer, x, **fused(given, 0)).fault == "dropped_route"

    files = ("--input", tmp_path / "in", "--layer", 1)
    run(FOLDER / "moe4", "run", checkpoint, *files, "--output", tmp_path / "own")
    own = run(FOLDER / "moe4", "judge", checkpoint, *files, "--candidate", tmp_path / "own")
    assert own.startswith("layer 1: exact")


# ---- Nothing to judge ----


def test_zeros_and_skipped_routes_are_no_pass(tmp_path):
    checkpoint, layer, given = family("qwen3_moe")
    x, ids, weights = given["x"], given["ids"], given["weights"]
    zeros = torch.zeros_like(x)
    with pytest.raises(moe4.ArgumentError, match="nothing to judge"):
        judge(zeros, layer, zeros)
    assert judge(x, layer, zeros).verdict == "wrong"
    for routes, cause in (
        (dict(ids=ids * 0 - 1, weights=weights), f"all {ids.numel()} routes are skipped"),
        (dict(ids=ids + 100, weights=weights), f"all {ids.numel()} routes are skipped"),
        (dict(ids=ids, weights=weights * 0), "every routed expert gives zeros"),
    ):
        assert cause in command(checkpoint, tmp_path, {"x": x} | routes, {"y": zeros}, status=2)
    ids[:3, 0] = 100
    inputs, y = dict(x=x, ids=ids, weights=weights), layer.forward(x, ids, weights)
    assert f"3 of {ids.numel()} routes are skipped" in command(
        checkpoint, tmp_path, inputs, {"y": y}
    )
    report = json.loads(command(checkpoint, tmp_path, inputs, {"y": y}, "--json"))
    assert report["layers"][0]["routing"]["skipped"] == 3


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite_excuse_no_token(first, value):
    _, layer, given = family("qwen3_moe")
    x, ids, weights = given["x"], given["ids"], given["weights"]
    weights[first:] = value
    for y in (layer.forward(x, ids, weights), given["y"]):
        assert judge(y, layer, x, ids, weights, trust_routes=True).fault == "not_finite"


def test_the_command_reads_the_packages_bf16_bits(tmp_path):
    checkpoint, layer, given = family("qwen3_moe")
    x = given["x"].bfloat16().view(torch.uint16).numpy()
    np.savez(tmp_path / "both.npz", x=x, y=layer.block(x))
    printed = run(
        FOLDER / "moe4", "judge", checkpoint, "--layer", 1, "--candidate", tmp_path / "both.npz"
    )
    assert printed.startswith("layer 1: exact") and "% against float64" in printed
