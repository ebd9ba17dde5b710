"""The operators, against what PyTorch, MLX, torchao and ModelOpt recorded."""

import pytest
import torch
from safetensors.torch import load_file

import moe4
from moe4 import ops
from support import ROOT, same_bits, to_numpy

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


@pytest.fixture(params=["numpy", "cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def put(request):
    """Makes a tensor the kind of array under test."""
    return to_numpy if request.param == "numpy" else lambda tensor: tensor.to(request.param)


def recorded(file, prefix, put):
    tensors = load_file(ROOT / f"tests/data/{file}.safetensors")
    return {
        name.removeprefix(prefix): put(tensor)
        for name, tensor in tensors.items()
        if name.startswith(prefix) or "." not in name
    }


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def all_same(ours, theirs):
    return all(same_bits(*pair) for pair in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_dense_operators(dtype, put):
    t = recorded("dense/torch", f"{dtype}.exact.", put)
    lists = (t["counts"], t["offsets"][:-1], t["order"], t["positions"], torch.arange(6).int())
    assert all_same(ops.prepare_buckets(t["ids"], 6), lists)
    assert all_same(ops.permute(t["x"], t["ids"], 6), (t["rows"], t["offsets"], t["order"]))
    assert same_bits(ops.grouped_gemm(t["rows"], t["w"], t["offsets"]), t["product"])
    assert same_bits(ops.weighted_reduce(t["product"], t["weights"], t["positions"]), t["y"])
    assert same_bits(ops.unpermute(t["product"], t["order"], t["weights"]), t["y"])


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_routing_weights_of_any_type_reduce_bf16_rows(dtype):
    rows, weights = torch.tensor([[1.0], [8.0]]).bfloat16(), torch.tensor([[3, 0.25]], dtype=dtype)
    assert ops.weighted_reduce(rows, weights).item() == 5
    assert ops.unpermute(rows, torch.tensor([1, 0]).int(), weights).item() == 24.25


def test_a_grouped_gemms_activations():
    t = recorded("dense/torch", "F32.random.", torch.clone)
    for activation, exact in zip(("identity", "silu", "gelu_tanh"), t["activated"], strict=True):
        y = ops.grouped_gemm(t["rows"], t["w"], t["offsets"], activation=activation)
        torch.testing.assert_close(y, exact.float())


@pytest.mark.parametrize(
    "rule, options",
    [
        ("softmax", {}),
        ("top_softmax", dict(scoring="top_softmax")),
        ("scaled", dict(normalize=True, expert_scales="expert_scales")),
        (
            "grouped",
            dict(scoring="sigmoid", normalize=True, scale=2.5, groups=8, top_groups=3)
            | dict(selection_bias="selection_bias"),
        ),
    ],
)
def test_top_k(rule, options):
    t = recorded("routing/torch", "F16.", torch.clone)
    ids, weights = ops.top_k(t["logits"], 8, **{k: t.get(v, v) for k, v in options.items()})
    assert same_bits(ids, t[f"{rule}.ids"])
    torch.testing.assert_close(weights, t[f"{rule}.weights"])


def test_nvfp4_quantization_and_tiles(put):
    t = recorded("operators/references", "nvfp4.", put)
    codes, tiled = ops.nvfp4_quantize(t["x"], float(t["input_scale"]))
    assert same_bits(codes, t["codes"]) and same_bits(tiled.reshape(-1), t["tiled"])

    t = recorded("operators/references", "tiles.3.", put)
    codes = put(random(257, 12).view(torch.uint8))
    copied, tiled = ops.nvfp4_prepare_weight(codes, t["plain"])
    assert same_bits(copied, codes) and same_bits(tiled.reshape(-1), t["tiled"])
    assert all_same(ops.nvfp4_restore_weight(codes, tiled), (codes, t["plain"]))


def test_nvfp4_dequantization(put):
    codes = torch.full((1, 8), 0xF1, dtype=torch.uint8)  # 0.5 and -6
    scales = torch.tensor([[3.0]]).to(torch.float8_e4m3fn)
    values = ops.nvfp4_dequantize(put(codes), put(scales), 2.0)
    assert same_bits(values, torch.tensor([[3, -36] * 8]).bfloat16())


def test_gated_activations(put):
    g, u = put(torch.tensor([[-1.0, 3] * 8]).bfloat16()), put(torch.full((1, 16), 5).bfloat16())
    h = ops.gated_activation(g, u, activation="relu2")
    assert same_bits(h, torch.tensor([[0, 45] * 8]).bfloat16())

    options = dict(activation="clamped_swiglu", activation_limit=2.0)
    h = ops.gated_activation(g, u, **options)
    clamped = torch.tensor([[-1.0, 2] * 8])
    assert same_bits(h, (3 * clamped * (1.702 * clamped).sigmoid()).bfloat16())
    assert all_same(ops.nvfp4_gated_quantize(g, u, 0.01, **options), ops.nvfp4_quantize(h, 0.01))


def test_norm_and_quantization():
    x, weight = random(3, 32), random(32)
    *quantized, inverse_rms = ops.nvfp4_norm_quantize(x, weight, 0.01, epsilon=0.5)
    torch.testing.assert_close(inverse_rms, (x.float().square().mean(1) + 0.5).rsqrt())
    normed = (x * inverse_rms[:, None] * weight).bfloat16()
    assert all_same(quantized, ops.nvfp4_quantize(normed, 0.01))


@pytest.mark.parametrize("bits, group, dtype", [(3, 64, "BF16"), (4, 32, "F16"), (8, 128, "F32")])
def test_affine_weights(bits, group, dtype, put):
    t = recorded("operators/references", f"affine.{bits}.{group}.{dtype}.", put)
    assert same_bits(ops.affine_pack(t["codes"], bits), t["packed"])
    assert same_bits(ops.affine_unpack(t["packed"], bits), t["codes"])
    values = ops.affine_dequantize(t["packed"], t["scales"], t["offsets"], bits)
    assert same_bits(values, t["values"])


def test_an_affine_pair():
    t = recorded("operators/references", "affine.", torch.clone)
    gate, up = (
        [t[f"3.64.F32.{piece}"][None] * factor for piece in ("scales", "offsets")]
        for factor in (1, -2)
    )
    packed, ids = t["3.64.F32.packed"][None], torch.zeros(1, 1).int()
    g, u, h = ops.affine_pair(t["x"], ids, (packed, *gate), (packed, *up), 3, activation="relu2")
    assert same_bits(g[0], t["3.64.F32.products"].bfloat16())
    assert same_bits(u, g * -2)
    assert torch.equal(h, (g.float().relu() ** 2 * u).bfloat16())


IDS = torch.zeros(2, 1).int()
CODES = torch.zeros(2, 8, dtype=torch.uint8)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: ops.top_k(random(2, 4), 5), "k is 5, but must be from 1 to the 4 experts"),
        (lambda: ops.top_k(random(2, 4), 1, scale=0), "scale is 0"),
        (lambda: ops.top_k(random(2, 4), 1, scoring="max"), "scoring is 'max'"),
        (lambda: ops.top_k(random(2, 4).double(), 1), "must be bfloat16, float16 or float32"),
        (lambda: ops.prepare_buckets(IDS, -1), "experts is -1"),
        (lambda: ops.prepare_buckets(IDS, 2**32 + 1), "experts is 4294967297"),
        (lambda: ops.prepare_buckets(IDS, 1.5), "experts is 1.5, but must be an integer"),
        (lambda: ops.permute(random(3, 4), IDS, 1), r"ids has shape \[2, 1\]"),
        (lambda: ops.combine(random(2, 1, 8), IDS, IDS.float(), 1), "hidden is 8"),
        (lambda: ops.grouped_gemm(random(2, 4), random(1, 5, 4), IDS[:, 0]), "w has shape"),
        (lambda: ops.nvfp4_quantize(random(2, 16), 0.0), "input_scale is 0"),
        (lambda: ops.nvfp4_quantize(random(2, 24), 1.0), "columns is 24"),
        (lambda: ops.nvfp4_dequantize(CODES, CODES, 1.0), r"scales has shape \[2, 8\]"),
        (lambda: ops.affine_pack(CODES, 7), "bits is 7"),
        (lambda: ops.affine_unpack(IDS, 3), "packed has 1 words a row"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(moe4.ArgumentError, match=message):
        call()
