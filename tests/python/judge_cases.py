"""What the judge's tests share. The layers, kernels and faults are those of scripts/judge_study."""

import os

import granite
import layers
import pytest
import torch
from engines import CPU_KERNELS, EIGHT_BIT_KERNELS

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


trained = pytest.mark.skipif(
    not os.environ.get("SLOW"), reason="it downloads 2.7 GB: SLOW=1 runs it"
)


def trained_layers(seed):
    if not granite.CACHE.exists():
        granite.capture_states()
    return granite.draw(seed, 64)
