"""The judge's verdicts and names, on the PyTorch kernels of scripts/judge_study."""

import json
import os
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import moe4
from moe4._library import FOLDER
from moe4.testing import Mismatch, assert_matches, fuzz, judge
from support import ROOT, run

sys.path.append(str(ROOT / "scripts/judge_study"))
import eight_bits
import granite
import layers
import quantizers
from engines import CPU_KERNELS, EIGHT_BIT_KERNELS, Kernel
from faults import FAULTS, correct
from study import bank_of, layer_of

FOUR_BITS = [name for name in CPU_KERNELS if name.startswith("W4A4")]
OWN_SCALE = CPU_KERNELS["W4A4, own scale"]
TRITON = EIGHT_BIT_KERNELS["FP8, groups, as Triton"]


def problem(seed=8, tokens=32):
    """Seed 8 has 32 experts of 192 by 96, top-2 and outlier channels."""
    return layers.draw(seed, tokens)[0]


def fp8_problem(seed=8, tokens=32):
    return layers.fp8_problem(layers.draw(seed, tokens))


def with_noise(y, share):
    noise = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
    return y + share * noise * y.norm(dim=1, keepdim=True) / noise.norm(dim=1, keepdim=True)


# ---- Four bits ----


def in_bf16(rows, matrix, counts):
    """As llm-compressor, which the tests do not install."""
    scale = quantizers.own(rows, matrix, counts)
    blocks = rows.unflatten(1, (-1, 16))
    ideal = (blocks.abs().amax(2) / 6).float() * (1 / scale)
    units = ideal.clamp(max=448).to(torch.float8_e4m3fn).float() / (1 / scale)
    return layers.decode(layers.nearest_codes(blocks / units[..., None]), units)


@pytest.mark.parametrize("name", FOUR_BITS)
def test_each_quantizer_passes_and_nothing_five_percent_from_it(name):
    kernel, case = CPU_KERNELS[name], problem()
    candidate = correct(replace(kernel, quantizer=in_bf16) if kernel.simulates else kernel, case)
    y, layer = candidate.y.float(), layer_of(case)
    for routes in ((), (candidate.ids, candidate.weights)):
        judgement = assert_matches(y, layer, case.x, *routes)
        assert judgement.activation_bits == 4 and judgement.details["quantizer"]["error"] < 0.02
        assert "% against float64" in judgement.text
        assert max(token["bound"] for token in judgement.details["tokens"]) < 0.05
    assert judge(with_noise(y, 0.05), layer, case.x, activation_bits=4).verdict == "wrong"
    y[5:6] = with_noise(y[5:6], 0.05)
    judgement = judge(y, layer, case.x)
    assert [t for t, token in enumerate(judgement.details["tokens"]) if token["off"]] == [5]


def test_noise_is_not_explained_away_where_h_far_outnumbers_y():
    draws = layers.Draws(0)
    x = draws.normal(64, 32).bfloat16()
    case = layers.Problem(
        0, x, draws.normal(8, 32).bfloat16() / 8, None, 8, draws.experts(8, 256, "silu", x), None
    )
    y, layer = correct(OWN_SCALE, case).y.float(), layer_of(case)
    assert_matches(y, layer, x)
    assert judge(with_noise(y, 0.05), layer, x).verdict == "wrong"


def test_the_wide_bound_is_only_for_those_who_ask():
    case = problem()
    unknown = Kernel(quantizer=quantizers.nvfp4(lambda *_: torch.tensor(0.0437)))
    y, layer = correct(unknown, case).y, layer_of(case)
    assert judge(y, layer, case.x).verdict == "wrong"
    judgement = assert_matches(y, layer, case.x, any_quantizer=True)
    assert judgement.details["quantizer"]["name"] == "any"
    assert judge(with_noise(y, 0.6), layer, case.x, any_quantizer=True).verdict == "wrong"


@pytest.mark.parametrize("factor, least", [(1e-3, 0), (3e4, 0), (3e4, 2**-9), (3e4, 2**-6)])
def test_an_h_that_saturates_or_underflows_is_no_fault(factor, least):
    case = problem()
    down = replace(case.routed.down, input_scales=case.routed.down.input_scales * factor)
    case = replace(case, routed=replace(case.routed, down=down))
    kernel = Kernel(quantizer=quantizers.nvfp4(quantizers.own, least_scale=least))
    assert_matches(correct(kernel, case).y, layer_of(case), case.x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_an_x_that_bf16_lacks_may_be_rounded_or_not(dtype):
    case = problem()
    case = replace(case, x=with_noise(case.x.float(), 0.01).to(dtype))
    for kernel in (OWN_SCALE, replace(OWN_SCALE, dtype=dtype)):
        assert_matches(correct(kernel, case).y, layer_of(case), case.x)


@pytest.mark.parametrize("part", ["shared", "latent", "weights_scale_input"])
def test_four_bits_are_followed_through_every_part_of_a_block(part):
    draws = layers.Draws(1)
    x = draws.normal(32, 128).bfloat16()

    def banks(count, width):
        experts = draws.experts(count, 64, "silu", draws.normal(64, width))
        return [bank_of(matrix) for matrix in (experts.gate, experts.up, experts.down)]

    def dense(rows, columns):
        return moe4.Bank("bf16", (draws.normal(rows, columns) / columns**0.5).bfloat16())

    parts = {
        "shared": dict(shared=moe4.SharedExpert(*banks(1, 128), variant="w4a4")),
        "latent": dict(latent_in=dense(64, 128), latent_out=dense(128, 64)),
        "weights_scale_input": dict(weights_scale_input=True),
    }[part]
    router = moe4.Router(dense(4, 128), 2, scoring="sigmoid")
    routed = banks(4, 64 if part == "latent" else 128)
    layer = moe4.Layer(*routed, router=router, variant="w4a4", **parts)
    y = layer.block(x).float() * 1.0001  # so that it is not exact
    assert assert_matches(y, layer, x).verdict == "rounding"
    assert judge(with_noise(y, 0.05), layer, x).verdict == "wrong"
    stages = layer.trace(x)
    in_bf16 = stages["logits"].gather(1, stages["ids"].long()).bfloat16().sigmoid().float()
    assert_matches(layer.block(x, stages["ids"], in_bf16), layer, x)


def test_the_fuzzer_sees_noise_in_four_bits(tmp_path):
    def kernel(case, noise=0.0):
        y = case.layer(variant="w4a4").forward(case.x, case.ids, case.weights).float()
        return with_noise(y, noise) * 1.0001

    sizes = dict(tokens=range(1, 20), experts=4, top_k=2, hidden=(64, 128), intermediate=(16, 64))
    options = sizes | dict(cases=5, activation_bits=4, device="cpu", folder=tmp_path)
    fuzz(kernel, **options)
    with pytest.raises(Mismatch, match="Case 0"):
        fuzz(lambda case: kernel(case, 0.15), **options)


# ---- Eight bits ----


def fp8_in_bf16(scale_of):
    """As llm-compressor, which the tests do not install."""

    def quantize(rows, matrix, counts):
        scale = scale_of(rows, matrix, counts).bfloat16()
        return layers.nearest_e4m3(rows / scale).bfloat16() * scale

    return quantize


STAND_INS = {
    "FP8, llm-compressor, token's": fp8_in_bf16(quantizers.measured("token", eight_bits.TOP)),
    "FP8, llm-compressor, own": fp8_in_bf16(quantizers.own),
}


@pytest.mark.parametrize("name", EIGHT_BIT_KERNELS)
def test_each_kernel_of_eight_bits_passes_and_nothing_three_percent_from_it(name):
    kernel, case = EIGHT_BIT_KERNELS[name], fp8_problem(tokens=64)
    candidate = correct(replace(kernel, quantizer=STAND_INS.get(name, kernel.quantizer)), case)
    y, layer = candidate.y.float(), layer_of(case)
    for routes in ((), (candidate.ids, candidate.weights)):
        judgement = assert_matches(y, layer, case.x, *routes)
        quantizer = judgement.details["quantizer"]
        assert judgement.activation_bits == 8 and quantizer["name"].startswith(name[:3].lower())
        assert quantizer["requantized_weights"] == kernel.requantizes
    assert judge(y, layer, case.x, activation_bits=16).verdict == "wrong"
    assert judge(with_noise(y, 0.03), layer, case.x).verdict == "wrong"


@pytest.mark.parametrize("tokens", [1, 32])
@pytest.mark.parametrize("share", [0.02, 0.03, 0.045])
def test_a_fault_in_sixteen_bits_is_not_taken_for_eight(share, tokens):
    """Also where x has no error in eight bits, so that only the bound of h would be left."""
    case = fp8_problem(tokens=tokens)
    for x in (case.x, case.x.sign()):
        y = correct(Kernel(), replace(case, x=x)).y.float()
        assert judge(with_noise(y, share), layer_of(case), x).verdict == "wrong"


def test_eight_bits_that_x_does_not_show_must_be_stated():
    case = fp8_problem()
    case = replace(case, x=case.x.sign())
    y, layer = correct(TRITON, case).y, layer_of(case)
    assert judge(y, layer, case.x).verdict == "wrong"
    assert judge(y, layer, case.x, activation_bits=8).verdict == "rounding"


@pytest.mark.parametrize("name", ["FP8, groups, as Triton", "FP8, own scale", "INT8, groups"])
def test_tokens_that_are_nearly_the_same_err_alike(name):
    case = fp8_problem(tokens=1)
    case = replace(case, x=with_noise(case.x.float().repeat(512, 1), 0.002).bfloat16())
    assert_matches(correct(EIGHT_BIT_KERNELS[name], case).y, layer_of(case), case.x)


@pytest.mark.parametrize("factor", [0.03, 3e3, 3e4])
def test_an_h_that_saturates_or_underflows_in_fp8_is_no_fault(factor):
    case = fp8_problem()
    down = replace(case.routed.down, input_scales=case.routed.down.input_scales * factor)
    case = replace(case, routed=replace(case.routed, down=down))
    assert_matches(correct(EIGHT_BIT_KERNELS["FP8, own scale"], case).y, layer_of(case), case.x)


@pytest.mark.parametrize("multiplies", [False, True])
def test_an_exact_tie_in_a_large_channel_may_fall_either_way(multiplies):
    case = fp8_problem(tokens=64)
    peaks = torch.arange(16.0, 32, 0.25)
    x = torch.cat([peaks[:, None], 0.75 * peaks[:, None], case.x[:, 2:].clamp(-1, 1)], 1).bfloat16()
    kernel = Kernel(quantizer=eight_bits.fp8(128, multiplies))
    assert_matches(correct(kernel, replace(case, x=x)).y, layer_of(case), x)


def test_the_shared_expert_may_have_eight_bits_of_its_own():
    case = fp8_problem(seed=2)
    assert case.shared
    for name in ("FP8, groups of 64, shared too", "FP8, powers of two", "FP8, MXFP8"):
        y = correct(EIGHT_BIT_KERNELS[name], case).y
        assert assert_matches(y, layer_of(case), case.x).activation_bits == 8
        assert judge(with_noise(y.float(), 0.04), layer_of(case), case.x).verdict == "wrong"


@pytest.mark.parametrize("part", ["latent", "weights_scale_input"])
def test_eight_bits_are_followed_through_every_part_of_a_block(part):
    draws = layers.Draws(1)
    x = draws.normal(32, 256).bfloat16()

    def dense(rows, columns):
        return moe4.Bank("bf16", (draws.normal(rows, columns) / columns**0.5).bfloat16())

    parts = {
        "latent": dict(latent_in=dense(128, 256), latent_out=dense(256, 128)),
        "weights_scale_input": dict(weights_scale_input=True),
    }[part]
    experts = draws.experts(4, 64, "silu", draws.normal(64, 128 if part == "latent" else 256))
    experts = layers.in_fp8(experts, experts)
    routed = [bank_of(matrix) for matrix in (experts.gate, experts.up, experts.down)]
    router = moe4.Router(dense(4, 256), 2, scoring="sigmoid")
    layer = moe4.Layer(*routed, router=router, variant="w8a8", **parts)
    assert judge(layer.block(x), layer, x).recipe == "w8a8"
    y = layer.block(x).float() * 1.0001
    assert assert_matches(y, layer, x).verdict == "rounding"
    assert judge(with_noise(y, 0.05), layer, x).verdict == "wrong"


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


trained = pytest.mark.skipif(
    not os.environ.get("SLOW"), reason="it downloads 2.7 GB: SLOW=1 runs it"
)


def trained_layers(seed):
    if not granite.CACHE.exists():
        granite.capture_states()
    return granite.draw(seed, 64)


@trained
@pytest.mark.parametrize(
    ("seed", "name", "most_used"),
    [
        pytest.param(53, "W4A4, four-over-six, own", 0.6, id="a tie in a few large channels"),
        pytest.param(53, "W4A4, scale of an expert's rows", 0.65, id="a route too light to show"),
        pytest.param(
            119, "W4A4, scale of an expert's rows", 0.65, id="light routes in a few large channels"
        ),
        pytest.param(85, "W4A4, four-over-six, batch's", 0.8, id="a peak that quantizing x moves"),
        pytest.param(
            3016, "W4A4, MXFP4, scale rounded down", 0.6, id="a tie that lies in one channel"
        ),
    ],
)
def test_trained_layers_pass_with_room_to_spare(seed, name, most_used):
    case = trained_layers(seed)[1]
    judgement = judge(correct(CPU_KERNELS[name], case).y, layer_of(case), case.x)
    assert judgement.verdict == "rounding" and judgement.details["bound_used"] < most_used


@trained
def test_a_tie_in_eight_bits_may_reach_one_channel_through_all_of_h():
    case = layers.fp8_problem(trained_layers(1))
    judgement = judge(correct(TRITON, case).y, layer_of(case), case.x)
    assert judgement.verdict == "rounding" and judgement.details["bound_used"] < 0.85


@trained
def test_a_scale_five_percent_off_is_named_where_few_tokens_tell_the_input_scales():
    case = layers.fp8_problem(trained_layers(17))
    kernel = EIGHT_BIT_KERNELS["FP8, largest scale"]
    y = FAULTS["one expert's scale 5% off"].plant(kernel, case).y
    assert judge(y, layer_of(case), case.x).fault == "expert_scale"


@trained
@pytest.mark.parametrize("given", [0, 2], ids=["no routes", "with routes"])
def test_settled_ties_do_not_explain_another_input_scale(given):
    case = trained_layers(3019)[1]
    candidate = FAULTS["h takes x's input scale"].plant(CPU_KERNELS["W4A4, largest scale"], case)
    routes = (candidate.ids, candidate.weights)[:given]
    judgement = judge(candidate.y, layer_of(case), case.x, *routes)
    assert judgement.verdict == "wrong" and "before they are settled" in judgement.text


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
    judgement = judge(candidate.y, layer_of(case, candidate.routed_factor), case.x)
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
