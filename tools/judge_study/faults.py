"""Faults planted in the PyTorch kernels, each under the name that the judge should give it."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from engines import Kernel
from layers import Problem, Projection
from torch import Tensor


@dataclass(frozen=True)
class Candidate:
    y: Tensor
    ids: Tensor
    weights: Tensor
    expert: int | None = None  # what the judge should point at
    channel: int | None = None


Fault = Callable[[Kernel, Problem], Candidate]


def correct(kernel: Kernel, problem: Problem, normalize: bool = True) -> Candidate:
    ids, weights = kernel.route(problem, normalize)
    return Candidate(kernel.block(problem, ids, weights), ids, weights)


def with_parts(kernel: Kernel, problem: Problem, **parts: Projection) -> Candidate:
    return correct(kernel, replace(problem, routed=replace(problem.routed, **parts)))


def in_matrices(change: Callable[[Projection], Projection]) -> Fault:
    def fault(kernel: Kernel, problem: Problem) -> Candidate:
        names = random.Random(-problem.seed).choice(("gate up down", "gate up", "down")).split()
        parts = {name: change(getattr(problem.routed, name)) for name in names}
        return with_parts(kernel, problem, **parts)

    return fault


def swap_nibbles(matrix: Projection) -> Projection:
    return replace(matrix, codes=matrix.codes.unflatten(2, (-1, 2)).flip(3).flatten(2))


def invert_global_scales(matrix: Projection) -> Projection:
    return replace(matrix, global_scales=1 / matrix.global_scales)


def pad_to_tiles(scales: Tensor) -> Tensor:
    _, rows, blocks = scales.shape
    return torch.nn.functional.pad(scales.float(), (0, -blocks % 4, 0, -rows % 128))


def read_untiled(matrix: Projection) -> Projection:
    """The scales lie in CUTLASS's tiles, and the kernel takes them for rows."""
    experts, rows, blocks = matrix.scales.shape
    padded = pad_to_tiles(matrix.scales)
    memory = padded.view(experts, -1, 4, 32, padded.shape[2] // 4, 4).permute(0, 1, 4, 3, 2, 5)
    return replace(matrix, scales=memory.flatten(1)[:, : rows * blocks].view(-1, rows, blocks))


def read_tiled(matrix: Projection) -> Projection:
    experts, rows, blocks = matrix.scales.shape
    memory = torch.zeros_like(pad_to_tiles(matrix.scales))
    memory.view(experts, -1)[:, : rows * blocks] = matrix.scales.float().flatten(1)
    found = memory.view(experts, -1, memory.shape[2] // 4, 32, 4, 4).permute(0, 1, 4, 3, 2, 5)
    return replace(matrix, scales=found.reshape(memory.shape)[:, :rows, :blocks])


def drop_tail(matrix: Projection) -> Projection:
    codes = matrix.codes.clone()
    codes[..., (codes.shape[2] - 1) // 32 * 32 :] = 0
    return replace(matrix, codes=codes)


def swap_gate_and_up(kernel: Kernel, problem: Problem) -> Candidate:
    return with_parts(kernel, problem, gate=problem.routed.up, up=problem.routed.gate)


def share_global_scale(kernel: Kernel, problem: Problem) -> Candidate:
    up = replace(problem.routed.up, global_scales=problem.routed.gate.global_scales)
    return with_parts(kernel, problem, up=up)


def take_other_activation(kernel: Kernel, problem: Problem) -> Candidate:
    other = "silu" if problem.routed.activation == "gelu_tanh" else "gelu_tanh"
    return correct(kernel, replace(problem, routed=replace(problem.routed, activation=other)))


def pick_route(problem: Problem) -> tuple[int, int]:
    draws = random.Random(-problem.seed)
    return draws.randrange(len(problem.x)), draws.randrange(problem.top_k)


def drop_one_route(kernel: Kernel, problem: Problem) -> Candidate:
    ids, weights = kernel.route(problem)
    used = weights.clone()
    used[pick_route(problem)] = 0
    return Candidate(kernel.block(problem, ids, used), ids, weights)


def scale_one_expert(factor: float) -> Fault:
    def fault(kernel: Kernel, problem: Problem) -> Candidate:
        expert = int(kernel.route(problem)[0][pick_route(problem)])
        scales = problem.routed.down.global_scales.clone()
        scales[expert] *= factor
        down = replace(problem.routed.down, global_scales=scales)
        return replace(with_parts(kernel, problem, down=down), expert=expert)

    return fault


def copy_one_channel(kernel: Kernel, problem: Problem) -> Candidate:
    candidate = correct(kernel, problem)
    channel = random.Random(-problem.seed).randrange(candidate.y.shape[1])
    candidate.y[:, channel] = candidate.y[:, channel - 1]
    return replace(candidate, channel=channel)


FAULTS: dict[str, tuple[str, Fault]] = {
    "gate and up swapped": ("gate_up_swapped", swap_gate_and_up),
    "nibbles swapped": ("nibbles_swapped", in_matrices(swap_nibbles)),
    "reciprocal global scale": ("reciprocal_global_scale", in_matrices(invert_global_scales)),
    "up takes gate's global scale": ("shared_global_scale", share_global_scale),
    "scales read untiled": ("scales_read_untiled", in_matrices(read_untiled)),
    "scales read tiled": ("scales_read_tiled", in_matrices(read_tiled)),
    "SiLU for GELU, or the reverse": ("wrong_activation", take_other_activation),
    "weights not renormalized": ("weights_not_renormalized", lambda k, p: correct(k, p, False)),
    "one route dropped": ("dropped_route", drop_one_route),
    "the last tile of K dropped": ("dropped_tail", in_matrices(drop_tail)),
    "one expert's scale 2% off": ("expert_scale", scale_one_expert(1.02)),
    "one expert's scale 10% off": ("expert_scale", scale_one_expert(1.1)),
    "one channel holds its neighbour": ("wrong_channel", copy_one_channel),
}
