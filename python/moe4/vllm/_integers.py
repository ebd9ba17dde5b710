"""Turns weights that are (q - z) * scale into the rows, scales and offsets of an affine bank."""

import math

import torch
from torch import Tensor

from moe4._errors import UnsupportedError

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # which hold a word's eight outputs


def _codes(words: Tensor, bits: int) -> Tensor:
    """The last axis is a stream of them, lowest bit first."""
    places = torch.arange(8, dtype=torch.uint8, device=words.device)
    stream = (words.contiguous().view(torch.uint8)[..., None] >> places & 1).flatten(-2)
    return (stream.unflatten(-1, (-1, bits)) << places[:bits]).sum(-1, dtype=torch.uint8)


def _awq_codes(words: Tensor) -> Tensor:
    pairs = words.view(torch.uint8)
    nibbles = torch.stack([pairs & 15, pairs >> 4], -1).view(*words.shape, 8)
    return nibbles[..., _AWQ_NIBBLES].flatten(-2)


def awq_rows(words: Tensor) -> Tensor:
    """[E, K, N / 8] as [E, N, K / 8]. One expert at a time needs little memory."""
    rows = words.new_empty(len(words), words.shape[2] * 8, words.shape[1] // 8)
    for source, target in zip(words, rows.view(torch.uint8), strict=True):
        codes = _awq_codes(source)
        target.copy_((codes[::2] | codes[1::2] << 4).T)
    return rows


def zero_points(words: Tensor, bits: int, is_awq: bool) -> Tensor:
    """[E, groups, N * bits / 32] as [E, N, groups]."""
    return (_awq_codes(words) if is_awq else _codes(words, bits)).mT


def scales_and_offsets(
    scales: Tensor, zeros: Tensor | None, bits: int, group: int, columns: int
) -> tuple[Tensor, Tensor]:
    """A group that is wider than moe4's is repeated. Every offset is exact."""
    if zeros is None:
        offsets = scales * -(1 << bits - 1)
    else:
        scales = scales.float()
        offsets = scales * -zeros.float()
        if ((offsets != scales.double() * -zeros.double()) & offsets.isfinite()).any():
            raise UnsupportedError("f32 cannot hold the products of its scales and zero points")
    repeats = (group or columns) // math.gcd(group or columns, 128)
    return scales.repeat_interleave(repeats, 2), offsets.repeat_interleave(repeats, 2)
