"""The judge on PyTorch blocks whose experts lie between latent projections, or beside a shared
expert, that have an arithmetic of their own."""

from dataclasses import replace

import layers
import pytest
import quantizers
import torch
from eight_bits import TOP, fp8, int8
from engines import Kernel
from study import bank_of

import moe4
from judge_cases import OWN_SCALE, TRITON, with_noise
from moe4.testing import assert_matches, judge

WIDTH, LATENT, TOKENS, EPSILON = 256, 128, 24, 1e-5
EXPERTS = {16: Kernel(), 8: TRITON, 4: OWN_SCALE}
DENSE = {
    "static": fp8(quantizers.own),
    "token": fp8(quantizers.measured("token", TOP)),
    "groups": fp8(128),
    "int8": int8(None),
}


class Block:
    """Its dense parts are FP8, and its experts too if they are to have eight bits."""

    def __init__(self, bits, seed=0):
        draws, self.kernel = layers.Draws(seed), EXPERTS[bits]
        self.x = (draws.normal(TOKENS, WIDTH) * draws.spread(0.3, WIDTH)).bfloat16()
        self.x[:, 0] *= 4  # or else INT8 would be as fine as bf16
        self.into, self.back = (
            layers.fp8_weights(draws.normal(1, *shape) / shape[1] ** 0.5, torch.tensor([0.0413]))
            for shape in ((LATENT, WIDTH), (WIDTH, LATENT))
        )
        self.scales = draws.spread(0.2, LATENT).bfloat16()
        self.routed = draws.experts(4, 64, "silu", draws.normal(64, LATENT))
        self.routed = layers.in_fp8(self.routed, self.routed) if bits == 8 else self.routed
        shared = draws.experts(1, 64, "silu", self.x)
        self.shared = layers.in_fp8(shared, shared)
        weights, self.ids = draws.normal(TOKENS, 4).softmax(1).topk(2)
        self.weights = weights.bfloat16()

    def layer(self, has_shared=False, **norms):
        def banks(experts):
            return [bank_of(matrix) for matrix in (experts.gate, experts.up, experts.down)]

        return moe4.Layer(
            *banks(self.routed),
            latent_in=bank_of(self.into),
            latent_out=bank_of(self.back),
            shared=moe4.SharedExpert(*banks(self.shared)) if has_shared else None,
            **norms,
        )

    def output(self, dense=None, has_shared=False, before=None, after=None):
        def linear(matrix, rows):
            rows = dense(rows, matrix, torch.tensor([TOKENS])) if dense else rows.float()
            return (rows @ matrix.weights[0].T).bfloat16()

        def experts(kernel, which, rows, ids, weights):
            return kernel.block(layers.Problem(0, rows, None, None, 0, which, None), ids, weights)

        x = linear(self.into, self.x)
        x = before(x, self.scales) if before else x
        kernel = replace(self.kernel, dtype=x.dtype)
        y = experts(kernel, self.routed, x, self.ids, self.weights).bfloat16()
        y = linear(self.back, after(y, self.scales) if after else y)
        if has_shared:
            only = 0 * self.ids[:, :1], torch.ones(TOKENS, 1).bfloat16()
            y += experts(Kernel(quantizer=dense), self.shared, self.x, *only)
        return y.float()

    def inputs(self):
        return self.x, self.ids, self.weights


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize("bits", EXPERTS)
def test_the_dense_parts_may_have_eight_bits(bits, name):
    block, has_shared = Block(bits), name in ("static", "groups")
    y, layer = block.output(DENSE[name], has_shared), block.layer(has_shared)
    judgement = assert_matches(y, layer, *block.inputs())
    assert judgement.activation_bits == bits
    assert judgement.details["dense_quantizer"].startswith("int8" if name == "int8" else "fp8")
    assert judge(y, layer, *block.inputs(), activation_bits=16).verdict == "wrong"
    if name == "token" and bits != 8:
        assert judge(with_noise(y, 0.06), layer, *block.inputs()).verdict == "wrong"


@pytest.mark.parametrize("name, seed", [("static", 18), ("groups", 14)])
def test_the_experts_noise_does_not_hide_the_dense_parts(name, seed):
    block = Block(8, seed)
    judgement = assert_matches(block.output(DENSE[name]), block.layer(), *block.inputs())
    assert judgement.activation_bits == 8 and judgement.details["dense_quantizer"].startswith("fp8")


def test_a_fault_is_not_taken_for_eight_bits_in_the_dense_parts():
    block = Block(16)
    y, layer = block.output(), block.layer()
    assert assert_matches(y, layer, *block.inputs()).details["dense_quantizer"] is None
    assert judge(with_noise(y, 0.025), layer, *block.inputs()).verdict == "wrong"


def test_a_fault_is_named_behind_dense_parts_of_eight_bits():
    block = Block(16)
    block.routed.down.global_scales[2] *= 1.08
    y = block.output(DENSE["static"])
    assert judge(y, Block(16).layer(), *block.inputs()).fault == "expert_scale"


def unit_rms(x):
    return x.float() * (x.float().square().mean(1, keepdim=True) + EPSILON).rsqrt()


NORMS = {
    "rounded once": lambda x, scales: (unit_rms(x) * scales).bfloat16(),
    "as transformers": lambda x, scales: unit_rms(x).bfloat16() * scales,
    "fused with the quantizer": lambda x, scales: unit_rms(x) * scales,
    "scales first": lambda x, scales: unit_rms(x * scales).bfloat16(),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("bits", [4, 8])
def test_a_latent_norm_may_round_in_any_usual_way(bits, name):
    block = Block(bits)
    norm = moe4.Norm(block.scales.float(), epsilon=EPSILON, scales_first=name == "scales first")
    y = block.output(before=NORMS[name], after=NORMS[name])
    layer = block.layer(latent_in_norm=norm, latent_out_norm=norm)
    assert assert_matches(y, layer, *block.inputs()).activation_bits == bits
    if name == "as transformers":
        assert judge(with_noise(y, 0.05), layer, *block.inputs()).verdict == "wrong"
