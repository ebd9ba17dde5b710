"""Layers under other projects' kernels, against what PyTorch's CPU can say of them."""

import pytest
import torch

import moe4
from support import same_bits

EXPERTS, WIDTH, TOKENS, TOP_K = 3, 256, 5, 2


def batch() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    ids = torch.randint(EXPERTS, (TOKENS, TOP_K), dtype=torch.int32)
    return torch.randn(TOKENS, WIDTH).bfloat16(), ids, torch.rand(TOKENS, TOP_K)


def codes(deviation: float) -> torch.Tensor:
    values = torch.randn(EXPERTS, WIDTH, WIDTH) * deviation
    return values.clamp(-448, 448).to(torch.float8_e4m3fn)


def by_block(scales: torch.Tensor) -> torch.Tensor:
    return scales.repeat_interleave(128, 1).repeat_interleave(128, 2)


def test_deep_gemm_quantizes_the_weights_again() -> None:
    """E8M0 scales are taken as they are, and so hold the weights that the others must become."""
    torch.manual_seed(0)
    stored, loaded = [], []
    for deviation in (20, 100, 200):
        weights, scales = codes(deviation), (torch.rand(EXPERTS, 2, 2) + 0.1) / 16 / deviation
        values = weights.float() * by_block(scales)
        powers = (
            (values.view(EXPERTS, 2, 128, 2, 128).abs().amax((2, 4)) / 448).log2().ceil().exp2()
        )
        again = (values / by_block(powers)).to(torch.float8_e4m3fn)
        stored.append(moe4.Bank("fp8", weights, scales))
        loaded.append(moe4.Bank("fp8", again, powers.to(torch.float8_e8m0fnu)))
    call = batch()
    first, second = (
        moe4.Layer(*banks, device="cpu", variant="vllm_deep_gemm").forward(*call)
        for banks in (stored, loaded)
    )
    assert first.any() and same_bits(first, second)


def test_a_trace_of_grouped_mm_is_pytorchs_arithmetic() -> None:
    torch.manual_seed(1)
    banks = [moe4.Bank("bf16", (codes(100).float() / 400).bfloat16()) for _ in range(3)]
    layer = moe4.Layer(
        *banks, device="cpu", variant="transformers_grouped_mm", activation="clamped_swiglu"
    )
    x, ids, weights = batch()
    trace = layer.trace(x, ids, weights)
    assert layer.variant == "transformers_grouped_mm@5.17"
    assert set(trace) == {"g", "u", "h", "d", "y"}
    g, u = trace["g"].clamp(max=7), trace["u"].clamp(-7, 7)
    assert same_bits(trace["h"], (u + 1) * (g * torch.sigmoid(g * 1.702)))
    assert same_bits(trace["y"], (trace["d"] * weights.bfloat16()[..., None]).sum(1))


def test_a_trace_of_triton_has_the_quantized_inputs() -> None:
    torch.manual_seed(2)
    banks = [moe4.Bank("fp8", codes(100), torch.rand(EXPERTS, WIDTH, 1) / 800) for _ in range(3)]
    x, ids, weights = batch()
    trace = moe4.Layer(*banks, device="cpu", variant="vllm_triton_fp8_channel").trace(
        x, ids, weights
    )
    scale = x.float().abs().amax(1, keepdim=True) / torch.full((TOKENS, 1), 448.0)
    shown = (x.float() / scale).to(torch.float8_e4m3fn).float() * scale
    assert same_bits(trace["up_input"][:, 1], shown.bfloat16())
    with pytest.raises(moe4.Error, match="one scale for each block of 128 by 128"):
        moe4.Layer(*banks, device="cpu", variant="vllm_deep_gemm")
