"""The judge on PyTorch kernels with FP8 and INT8 activations."""

from dataclasses import replace

import eight_bits
import layers
import pytest
import quantizers
import real_kernels
import torch
from engines import EIGHT_BIT_KERNELS, Kernel
from faults import FAULTS, correct
from study import bank_of, layer_of

import moe4
from judge_cases import TRITON, fp8_problem, trained, trained_layers, with_noise
from moe4.testing import assert_matches, judge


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


@pytest.mark.parametrize("name", ["FP8, groups, as Triton", "FP8, own scale", "INT8, groups"])
def test_eight_bits_that_x_does_not_show_are_seen_in_h(name):
    case = fp8_problem()
    case = replace(case, x=case.x.sign())
    assert_matches(correct(EIGHT_BIT_KERNELS[name], case).y, layer_of(case), case.x)


@pytest.mark.parametrize(
    "seed, name, token",
    [(2, "FP8, largest scale", 14), (3, "FP8, largest scale", 12), (5, "FP8, powers of two", 17)],
)
def test_a_single_token_may_have_errors_that_cancel(seed, name, token):
    case, one = fp8_problem(seed, 24), slice(token, token + 1)
    y = correct(EIGHT_BIT_KERNELS[name], case).y
    assert assert_matches(y[one], layer_of(case), case.x[one]).activation_bits == 8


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


@pytest.mark.parametrize("recipe", real_kernels.RECIPES, ids=lambda recipe: recipe.name)
def test_vllms_kernels_are_within_the_bounds_where_their_bits_are_hidden(recipe):
    """By tensor, its loader gives gate or up other codes."""
    draws = layers.Draws(3)
    x, (weights, ids) = draws.normal(32, 256).bfloat16(), draws.normal(32, 4).softmax(1).topk(2)
    scales = 0.05 * draws.spread(0.2, 4)
    banks = [real_kernels.bank_of(draws.normal(4, 256, 256) / 16, scales, recipe) for _ in range(3)]
    inputs, layer = (x, ids.int(), weights), moe4.Layer(*banks)
    y = moe4.Layer(*banks, variant=recipe.name).forward(*inputs).float() * real_kernels.NEARLY_ONE
    judgement = assert_matches(y, layer, *inputs)
    requantizes = "tensor" in recipe.name or "deep_gemm" in recipe.name
    assert judgement.verdict == "rounding"
    assert judgement.details["quantizer"]["requantized_weights"] == requantizes
    assert judge(with_noise(y, 0.03), layer, *inputs).verdict == "wrong"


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
