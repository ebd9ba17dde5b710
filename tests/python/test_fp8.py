"""FP8 banks and the recipes with E4M3 inputs, against PyTorch's own conversions."""

from dataclasses import replace

import pytest
import torch

import moe4
from support import same_bits

EXPERTS, HIDDEN, INTERMEDIATE = 3, 352, 160  # neither fills its last block
SHAPES = ((INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE))


def stored(format, rows, columns, block, dtype):
    """A bank's arrays, and the weights that PyTorch makes of them."""
    codes = (torch.randn(EXPERTS, rows, columns) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    down, across = (-(-length // side) for length, side in zip((rows, columns), block, strict=True))
    scales = ((torch.rand(EXPERTS, down, across) + 0.5) / 1000).to(dtype)
    spread = scales.float().repeat_interleave(block[0], 1).repeat_interleave(block[1], 2)
    return (format, codes, scales), (codes.float() * spread[:, :rows, :columns]).bfloat16()


def output(banks, device):
    torch.manual_seed(1)
    x, weights = torch.randn(70, HIDDEN).bfloat16(), torch.rand(70, 2)
    ids = torch.randint(EXPERTS, (70, 2), dtype=torch.int32)
    y = moe4.Layer(*banks, device=device).forward(*(t.to(device) for t in (x, ids, weights)))
    assert y.isfinite().all() and y.any()
    return y.cpu().view(torch.int16)


@pytest.mark.parametrize(
    "format, block, dtype",
    [
        ("fp8", (128, 128), torch.float32),
        ("fp8", (128, 128), torch.bfloat16),
        ("fp8", (128, 128), torch.float8_e8m0fnu),
        ("fp8", (32, 32), torch.float32),
        ("fp8", (4, 64), torch.float16),
        ("fp8", (1, 32), torch.float32),
        ("fp8", (1, 512), torch.float32),
        ("fp8", (512, 512), torch.float32),
        ("mxfp8", (1, 32), torch.float8_e8m0fnu),
    ],
    ids=str,
)
def test_gives_the_bits_of_the_dequantized_weights(device, format, block, dtype):
    torch.manual_seed(0)
    pairs = [stored(format, *shape, block, dtype) for shape in SHAPES]
    banks = [moe4.Bank(name, *(t.to(device) for t in arrays)) for (name, *arrays), _ in pairs]
    plain = [moe4.Bank("bf16", weights) for _, weights in pairs]
    assert torch.equal(output(banks, device), output(plain, "cpu"))


def test_a_scale_for_each_matrix_applies_after_the_sum(device):
    torch.manual_seed(0)
    codes = [stored("fp8", *shape, (1, 32), torch.float32)[0][1] for shape in SHAPES]
    scales = torch.rand(EXPERTS) / 1000
    banks = [moe4.Bank("fp8", each.to(device), global_scales=scales) for each in codes]
    plain = [moe4.Bank("bf16", each.bfloat16(), global_scales=scales) for each in codes]
    assert torch.equal(output(banks, device), output(plain, "cpu"))


@pytest.mark.parametrize(
    "shape, message",
    [
        ((EXPERTS, 4, 3), "up.scales: no power of two cuts 160 into 4 blocks"),
        ((EXPERTS, 2, 5), "up.scales: no power of two cuts 352 into 5 blocks"),
        ((EXPERTS, 2, 22), "up: group_size is 16"),
        ((EXPERTS,), "up.scales has shape"),
    ],
)
def test_refuses_scales_that_fit_no_block(shape, message):
    up, down = (torch.zeros(EXPERTS, *size, dtype=torch.uint8) for size in SHAPES[1:])
    with pytest.raises(moe4.ArgumentError, match=message):
        moe4.Layer(None, moe4.Bank("fp8", up, torch.ones(shape)), moe4.Bank("fp8", down))


SCALINGS = ("group", "power_of_two", "token", "static")
STATIC_SCALES = torch.tensor([[0.011, 0.004, 0.02], [0.007, 0.013, 0.02], [0.3, 0.05, 0.1]])
each_variant = pytest.mark.parametrize("variant", ["w8a8", "w4a8"])


def banks_for(variant, scaling, device="cpu", seed=0):
    """Gate, up and down, and their exact weights."""
    torch.manual_seed(seed)
    banks, weights = [], []
    for (rows, columns), scales in zip(SHAPES, STATIC_SCALES * (1 + seed), strict=True):
        if variant == "w8a8":
            (format, codes, blocks), _ = stored("fp8", rows, columns, (128, 128), torch.float32)
            spread = blocks.repeat_interleave(128, 1).repeat_interleave(128, 2)
            weights.append(codes.double() * spread[:, :rows, :columns])
        else:
            format, codes = "mxfp4", torch.randint(256, (EXPERTS, rows, columns // 2)).byte()
            blocks = torch.randint(116, 124, (EXPERTS, rows, columns // 32)).byte()
            sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()
            nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(2).long()
            spread = 2.0 ** (blocks.double() - 127).repeat_interleave(32, 2)
            weights.append(torch.cat([sizes, -sizes])[nibbles] * spread)
        arrays = (codes.to(device), blocks.to(device))
        banks.append(moe4.Bank(format, *arrays, input_scales=scales, input_scaling=scaling))
    return banks, weights


def batch(tokens, device="cpu"):
    torch.manual_seed(1)
    x, weights = torch.randn(tokens, HIDDEN).bfloat16(), torch.rand(tokens, 2)
    ids = torch.randint(EXPERTS, (tokens, 2), dtype=torch.int32)
    return [tensor.to(device) for tensor in (x, ids, weights)]


def quantized(values, scaling, static):
    """Codes times scales, in f32."""
    if scaling == "static":
        scale = static[..., None]
    else:
        parts = values.float().abs().split(values.shape[-1] if scaling == "token" else 128, -1)
        scale = torch.cat([part.amax(-1, keepdim=True).expand_as(part) for part in parts], -1)
        scale = (scale.double() / 448).float()
    if scaling == "power_of_two":
        scale = scale.double().log2().ceil().exp2().float()
    return (values * (1 / scale)).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


@each_variant
@pytest.mark.parametrize("scaling", SCALINGS)
def test_e4m3_inputs_are_pytorchs_and_the_projections_multiply_them(variant, scaling):
    banks, weights = banks_for(variant, scaling)
    x, ids, _ = inputs = batch(9)
    stages = moe4.Layer(*banks, variant=variant).trace(*inputs)
    of_x = quantized(x[:, None].expand(-1, 2, -1), scaling, STATIC_SCALES[:2].amax(0)[ids])
    of_h = quantized(stages["h"], scaling, STATIC_SCALES[2][ids])
    projections = (("gate", "g", of_x), ("up", "u", of_x), ("down", "d", of_h))
    for (name, stage, values), matrices in zip(projections, weights, strict=True):
        assert same_bits(stages[f"{name}_input"], values.bfloat16())
        exact = torch.einsum("tkrc,tkc->tkr", matrices[ids], values.double())
        # Rounding to bf16 gives 0.0017. Without quantizing, it would be 0.026.
        assert (stages[stage] - exact).norm() < 0.0025 * exact.norm()


@pytest.mark.gpu
@each_variant
@pytest.mark.parametrize("scaling", SCALINGS)
def test_the_gpu_gives_the_oracles_bits_from_its_own_tensors(variant, scaling):
    oracle = moe4.Layer(*banks_for(variant, scaling)[0], variant=variant)
    layer = moe4.Layer(*banks_for(variant, scaling, "cuda")[0], variant=variant, device="cuda")
    for tokens in (1, 70):
        expected, inputs = oracle.trace(*batch(tokens)), batch(tokens, "cuda")
        for schedule in ("decode", "prefill"):
            stages = layer.trace(*inputs, schedule=schedule)
            assert all(same_bits(stages[name].cpu(), expected[name]) for name in expected)
            assert same_bits(layer.forward(*inputs, schedule=schedule).cpu(), expected["y"])


@each_variant
def test_replace_takes_new_static_scales(device, variant):
    first, second = (banks_for(variant, "static", device, seed)[0] for seed in (0, 1))
    layer = moe4.Layer(*first, variant=variant, device=device)
    layer.replace(*second)
    oracle = moe4.Layer(*banks_for(variant, "static", seed=1)[0], variant=variant)
    assert same_bits(layer.forward(*batch(9, device)).cpu(), oracle.forward(*batch(9)))


@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(input_scaling="row"), "gate.input_scaling is 'row'"),
        (dict(input_scaling="token"), "gate: input_scaling is token and up's is static"),
        (dict(input_scales=None), "gate: input_scales is NULL"),
    ],
)
def test_refuses_an_input_scaling_that_it_cannot_follow(changes, message):
    gate, up, down = banks_for("w8a8", "static")[0]
    with pytest.raises(moe4.ArgumentError, match=message):
        moe4.Layer(replace(gate, **changes), up, down, variant="w8a8")


def test_refuses_mxfp4_that_does_not_fold(device):
    banks, _ = banks_for("w4a8", "group", device)
    banks[2].scales[1, 5, 3] = 100
    with pytest.raises(moe4.UnsupportedError, match=r"down: expert 1: the weight at \[5, .*w4a16"):
        moe4.Layer(*banks, variant="w4a8", device=device)
