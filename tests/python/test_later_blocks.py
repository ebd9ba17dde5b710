"""Clamps and caps, the later routers and the norms, against PyTorch and under the judge."""

import math

import pytest
import torch
import torch.nn.functional as F

import moe4
from moe4.testing import Case, Mismatch, assert_matches, fuzz, judge
from support import same_bits

TOKENS, EXPERTS, WIDTH, LATENT, INTERMEDIATE = 24, 8, 96, 64, 48
GATINGS = {
    "gelu": ({}, lambda g, u: F.gelu(g) * u),
    "clamped_silu": (
        dict(activation_limit=1.3),
        lambda g, u: F.silu(g.clamp(max=1.3)) * u.clamp(-1.3, 1.3),
    ),
    "silu_then_clamp": (
        dict(activation_limit=0.7, activation_up_limit=math.inf),
        lambda g, u: F.silu(g).clamp(max=0.7) * u,
    ),
    "soft_capped_silu": (
        dict(activation_limit=0.7, activation_up_limit=1.3),
        lambda g, u: 0.7 * (g / 0.7).tanh() * g.sigmoid() * (1.3 * (u / 1.3).tanh()),
    ),
    "clamped_swiglu": (
        dict(activation_limit=2.0, activation_alpha=1.25, activation_offset=0.5),
        lambda g, u: (u.clamp(-2, 2) + 0.5) * g.clamp(max=2) * (1.25 * g.clamp(max=2)).sigmoid(),
    ),
}


def routed(x, ids, weights, matrices, gating, after=lambda d: d):
    """With every step in the dtype of x."""
    gate, up, down = (stack.to(x.dtype)[ids.long()] for stack in matrices)
    g, u = (torch.einsum("tkih,th->tki", stack, x) for stack in (gate, up))
    d = after(torch.einsum("tkhi,tki->tkh", down, gating(g, u)))
    return (d * weights.to(x.dtype)[..., None]).sum(1)


SMALL = dict(tokens=range(1, 20), experts=range(2, 6), hidden=[64, 96], intermediate=[48, 64])


def kernel_of(gating):
    return lambda case: routed(case.x, case.ids, case.weights, case.dequantized(), gating)


@pytest.mark.parametrize("name", GATINGS)
def test_fuzz_passes_a_kernel_that_rounds_every_step(name, tmp_path):
    constants, gating = GATINGS[name]
    options = SMALL | constants | dict(activation=name, device="cpu", folder=tmp_path)
    fuzz(kernel_of(gating), cases=6, **options)


def test_fuzz_reaches_a_models_limit_and_saves_it(tmp_path):
    options = SMALL | dict(activation="clamped_silu", activation_limit=10, device="cpu")
    with pytest.raises(Mismatch, match="the activation lacks its limit") as raised:
        fuzz(kernel_of(lambda g, u: F.silu(g) * u), cases=4, folder=tmp_path, **options)
    assert Case.load(raised.value.path).constants == {"activation_limit": 10}


class Block:
    """With a table of tokens, latent projections, and every norm."""

    def __init__(self):
        generator = torch.Generator().manual_seed(0)

        def matrix(*shape):
            return (torch.randn(shape, generator=generator) / shape[-1] ** 0.5).bfloat16()

        inward = (EXPERTS, INTERMEDIATE, LATENT)
        self.experts = [matrix(*inward), matrix(*inward), matrix(EXPERTS, LATENT, INTERMEDIATE)]
        self.router = matrix(EXPERTS, WIDTH)
        self.latent = dict(latent_in=matrix(LATENT, WIDTH), latent_out=matrix(WIDTH, LATENT))
        self.table = torch.rand(11, EXPERTS, generator=generator).topk(3).indices.int()
        widths = dict(latent_in=LATENT, expert=LATENT, latent_out=LATENT, output=WIDTH)
        self.scales = {name: 1 + matrix(size).float() * 2 for name, size in widths.items()}
        self.x = matrix(TOKENS, WIDTH) * 16
        self.token_ids = (torch.arange(TOKENS) % 11).int()

    def parts(self):
        options = dict(scoring="sqrt_softplus", normalize=True, logit_cap=2, sum_epsilon=0.25)
        return dict(
            router=moe4.Router(self.router, 3, token_experts=self.table, **options),
            **{name: moe4.Bank("bf16", matrix) for name, matrix in self.latent.items()},
            **{
                f"{name}_norm": moe4.Norm(scales, epsilon=1e-5, scales_first=name == "expert")
                for name, scales in self.scales.items()
            },
        )

    def banks(self):
        return [moe4.Bank("bf16", stack) for stack in self.experts]

    def in_torch(self, dtype):
        def norm(values, name):
            scales = self.scales[name].to(dtype)
            if name == "expert":
                values, scales = values * scales, 1
            return F.rms_norm(values, values.shape[-1:], eps=1e-5) * scales

        x, ids = self.x.to(dtype), self.table[self.token_ids.long()]
        logits = 2 * (x @ self.router.to(dtype).T / 2).tanh()
        scores = F.softplus(logits).sqrt().gather(1, ids.long())
        weights = scores / (scores.sum(1, keepdim=True) + 0.25)
        x = norm(x @ self.latent["latent_in"].to(dtype).T, "latent_in")
        y = routed(x, ids, weights, self.experts, GATINGS["gelu"][1], lambda d: norm(d, "expert"))
        return norm(norm(y, "latent_out") @ self.latent["latent_out"].to(dtype).T, "output")


def test_a_block_with_a_table_and_norms_is_pytorchs():
    block = Block()
    layer = moe4.Layer(*block.banks(), activation="gelu", **block.parts())
    stages, exact = layer.trace(block.x, token_ids=block.token_ids), block.in_torch(torch.float64)
    assert (stages["y"] - exact).norm() < 0.01 * exact.norm()
    assert stages["normed_d"].shape == (TOKENS, 3, LATENT) and layer.vocabulary == 11
    assert torch.equal(layer.route(block.x, token_ids=block.token_ids)[0], stages["ids"])
    with pytest.raises(moe4.ArgumentError, match="token_ids is None"):
        layer.block(block.x)

    ids = dict(token_ids=block.token_ids.long().view(2, -1))
    assert assert_matches(stages["y"], layer, block.x, **ids).verdict == "exact"
    assert_matches(block.in_torch(torch.bfloat16), layer, block.x, **ids)
    block.scales["latent_out"][5] *= 1.5
    assert judge(block.in_torch(torch.bfloat16), layer, block.x, **ids).verdict == "wrong"

    layer.replace(*block.banks(), **block.parts())
    fresh = moe4.Layer(*block.banks(), activation="gelu", **block.parts())
    ids = dict(token_ids=block.token_ids)
    assert same_bits(layer.block(block.x, **ids), fresh.block(block.x, **ids))


def test_top_k_takes_the_later_options():
    logits = torch.tensor([[0.0, 3.0, 2.0, 2.5]])
    grouped = dict(scoring="sigmoid", groups=2, top_groups=1)
    assert moe4.ops.top_k(logits, 1, **grouped)[0].item() == 3
    assert moe4.ops.top_k(logits, 1, groups_by_best=True, **grouped)[0].item() == 1
    biased = dict(scoring="sigmoid", selection_bias=torch.tensor([0.6, 0, 0, 0]))
    assert moe4.ops.top_k(logits, 1, **biased)[0].item() == 0
    assert moe4.ops.top_k(logits, 1, bias_on_logits=True, **biased)[0].item() == 1
    options = dict(scoring="sqrt_softplus", normalize=True, logit_cap=2, sum_epsilon=1)
    score = math.sqrt(math.log1p(math.exp(2 * math.tanh(1.5))))
    assert moe4.ops.top_k(logits, 1, **options)[1].item() == pytest.approx(score / (score + 1))


def test_a_constant_that_the_activation_lacks_is_refused():
    with pytest.raises(moe4.ArgumentError, match="activation_offset is given, but clamped_silu"):
        moe4.Layer(*Block().banks(), activation="clamped_silu", activation_offset=1)
