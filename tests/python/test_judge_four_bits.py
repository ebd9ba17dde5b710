"""The judge on PyTorch kernels with 4-bit activations."""

from dataclasses import replace

import layers
import pytest
import quantizers
import torch
from engines import CPU_KERNELS, Kernel
from faults import FAULTS, correct
from study import bank_of, layer_of

import moe4
from judge_cases import OWN_SCALE, problem, trained, trained_layers, with_noise
from moe4.testing import Mismatch, assert_matches, fuzz, judge

FOUR_BITS = [name for name in CPU_KERNELS if name.startswith("W4A4")]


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
@pytest.mark.parametrize("given", [0, 2], ids=["no routes", "with routes"])
def test_settled_ties_do_not_explain_another_input_scale(given):
    case = trained_layers(3019)[1]
    candidate = FAULTS["h takes x's input scale"].plant(CPU_KERNELS["W4A4, largest scale"], case)
    routes = (candidate.ids, candidate.weights)[:given]
    judgement = judge(candidate.y, layer_of(case), case.x, *routes)
    assert judgement.verdict == "wrong" and "before they are settled" in judgement.text
