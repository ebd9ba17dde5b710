"""FP8 banks, against PyTorch's own conversions."""

import pytest
import torch

import moe4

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
