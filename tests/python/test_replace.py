"""Weights that are packed on the GPU, and weights that are replaced in place."""

import gc

import pytest
import torch

import moe4
from support import same_bits

EXPERTS, HIDDEN, INTERMEDIATE = 4, 192, 96


def stacks(format, rows, columns):
    def codes(bits, dtype=torch.uint8):
        return torch.randint(256, (EXPERTS, rows, columns * bits // 8), dtype=torch.uint8).view(
            dtype
        )

    def scales(block, low, high):
        return torch.randint(low, high, (EXPERTS, rows, columns // block), dtype=torch.uint8)

    groups = torch.randn(2, EXPERTS, rows, columns // 32).bfloat16() / 64
    return {
        "nvfp4": dict(weights=codes(4), scales=scales(16, 16, 32).view(torch.float8_e4m3fn)),
        "mxfp4": dict(weights=codes(4), scales=scales(32, 120, 124)),
        "mxfp8": dict(weights=codes(8) & 0xF7, scales=scales(32, 114, 118)),
        "bf16": dict(weights=torch.randn(EXPERTS, rows, columns).bfloat16() / 8),
        "affine4": dict(weights=codes(4, torch.int32), scales=groups[0], offsets=groups[1]),
    }[format] | dict(biases=torch.randn(EXPERTS, rows))


def banks(format, seed, place="cpu"):
    """Gate and up are alternate rows of one tensor, as in gpt-oss."""
    torch.manual_seed(seed)
    both, down = stacks(format, 2 * INTERMEDIATE, HIDDEN), stacks(format, HIDDEN, INTERMEDIATE)
    parts = [(both, slice(0, None, 2)), (both, slice(1, None, 2)), (down, slice(None))]
    return [
        moe4.Bank(
            format,
            global_scales=(torch.rand(EXPERTS) + 0.5).to(place),
            **{name: tensor.to(place)[:, rows] for name, tensor in tensors.items()},
        )
        for tensors, rows in parts
    ]


def call(place="cpu"):
    torch.manual_seed(9)
    x, ids = torch.randn(5, HIDDEN).bfloat16(), torch.randint(EXPERTS, (5, 2), dtype=torch.int32)
    return [tensor.to(place) for tensor in (x, ids, torch.rand(5, 2))]


def expected(format, seed):
    return moe4.Layer(*banks(format, seed), activation="gelu_tanh").forward(*call())


def test_replace_keeps_the_settings_and_takes_the_values(device):
    layer = moe4.Layer(*banks("nvfp4", 1), device=device, activation="gelu_tanh")
    layer.replace(*banks("nvfp4", 2))
    gc.collect()
    assert layer.packed is None
    assert same_bits(layer.forward(*call(device)), expected("nvfp4", 2))
    with pytest.raises(moe4.ArgumentError, match="gate: format is not as in the layer"):
        layer.replace(*banks("mxfp4", 1))
    assert same_bits(layer.forward(*call(device)), expected("nvfp4", 2))


def test_an_f32_router_takes_values_that_bf16_holds_or_not():
    def router(step):
        rows = 1 + step * torch.arange(EXPERTS)[:, None].expand(-1, HIDDEN)
        return moe4.Router(moe4.Bank("f32", rows.float().contiguous()), 1)

    layer = moe4.Layer(*banks("nvfp4", 1), router=router(0))
    layer.replace(*banks("nvfp4", 1), router=router(2**-12))
    assert layer.route(torch.ones(1, HIDDEN).bfloat16())[0].tolist() == [[EXPERTS - 1]]


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "bf16", "affine4"])
def test_a_graph_follows_weights_that_were_packed_on_the_gpu(format):
    def build(seed):
        return moe4.Layer(*banks(format, seed, "cuda"), device="cuda", activation="gelu_tanh")

    layer, inputs, graph = build(1), call("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer.forward(*inputs)

    def replays_as(seed):
        graph.replay()
        return same_bits(y, expected(format, seed))

    assert replays_as(1)
    layer.replace(*banks(format, 2, "cuda"))
    assert replays_as(2)
    layer.packed.copy_(build(3).packed)
    assert replays_as(3)


@pytest.mark.gpu
def test_gpu_tensors_are_refused_where_they_cannot_be_read():
    gate, up, down = banks("nvfp4", 1, "cuda")
    with pytest.raises(moe4.ArgumentError, match=r"gate\.weights is on cuda:0"):
        moe4.Layer(gate, up, down)
    split = moe4.Bank("nvfp4", down.weights, down.scales.cpu())
    with pytest.raises(moe4.ArgumentError, match=r"down\.scales is on cpu"):
        moe4.Layer(gate, up, split, device="cuda")
