"""Faults planted in the PyTorch kernels, each with the name that the judge should give it."""

import random
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from types import SimpleNamespace
from typing import Any

import torch
from engines import Kernel, loop
from layers import Draws, Problem, Projection
from torch import Tensor


@dataclass(frozen=True)
class Candidate:
    y: Tensor
    ids: Tensor
    weights: Tensor
    expert: int | None = None  # what the judge should point at
    channel: int | None = None
    routed_factor: float = 1  # that the model has
    model: Problem | None = None  # if the fault needs more of one than the problem has


Fault = Callable[[Kernel, Problem], Candidate]


def correct(kernel: Kernel, problem: Problem, normalize: bool = True) -> Candidate:
    ids, weights = kernel.route(problem, normalize)
    return Candidate(kernel.block(problem, ids, weights), ids, weights)


def with_experts(problem: Problem, **parts: Any) -> Problem:
    return replace(problem, routed=replace(problem.routed, **parts))


def with_parts(kernel: Kernel, problem: Problem, **parts: Any) -> Candidate:
    return correct(kernel, with_experts(problem, **parts))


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


def transpose_scales(kernel: Kernel, problem: Problem) -> Candidate:
    """In all three, since FP8's may be a single column in some."""
    matrices = {name: getattr(problem.routed, name) for name in ("gate", "up", "down")}
    parts = {
        name: replace(matrix, scales=matrix.scales.float().mT.reshape(matrix.scales.shape))
        for name, matrix in matrices.items()
    }
    return with_parts(kernel, problem, **parts)


def transpose_fused_scales(kernel: Kernel, problem: Problem) -> Candidate:
    """Gate and up are one matrix, whose scales lie in rows and are read as columns."""
    gate, up = problem.routed.gate, problem.routed.up
    fused = torch.cat([gate.scales.float(), up.scales.float()], 1)
    found = fused.view(fused.mT.shape).mT.chunk(2, 1)
    return with_parts(
        kernel, problem, gate=replace(gate, scales=found[0]), up=replace(up, scales=found[1])
    )


def mistake_interleaving(kernel: Kernel, problem: Problem) -> Candidate:
    gate, up = problem.routed.gate.weights, problem.routed.up.weights
    if random.Random(-problem.seed).random() < 0.5:
        found = torch.cat([gate, up], 1).unflatten(1, (-1, 2)).unbind(2)
    else:
        found = torch.stack([gate, up], 2).flatten(1, 2).chunk(2, 1)
    scales = problem.routed.up.input_scales if kernel.quantizer else None
    gate, up = (SimpleNamespace(weights=weights, input_scales=scales) for weights in found)
    return with_parts(kernel, problem, gate=gate, up=up)


def drop_clamp(kernel: Kernel, problem: Problem) -> Candidate:
    """The model's limit cuts one value of u in twenty."""
    plain = with_experts(problem, activation="silu")
    limit = (problem.x.float() @ problem.routed.up.weights[0].T).abs().quantile(0.95)
    return replace(correct(kernel, plain), model=with_experts(plain, limit=float(limit.bfloat16())))


def add_bias_on_every_rank(kernel: Kernel, problem: Problem) -> Candidate:
    """The model's bias is a fifth of a typical value of y."""
    ranks = random.Random(-problem.seed).choice((2, 4, 8))
    size = correct(kernel, problem).y.float().square().mean(1).median().sqrt() / 5
    bias = size * Draws(problem.seed).normal(*problem.router.shape)
    model = with_experts(problem, down_bias=bias.bfloat16().float())
    return replace(correct(replace(kernel, ranks=ranks, biased_ranks=ranks), model), model=model)


def take_experts(choose: Callable[[Tensor, int], None]) -> Fault:
    """`choose` changes the list of whose weights each expert has, given one that is visited."""

    def fault(kernel: Kernel, problem: Problem) -> Candidate:
        sources = torch.arange(len(problem.router))
        choose(sources, int(kernel.route(problem)[0][pick_route(problem)]))

        def take(matrix: Any) -> Any:
            return type(matrix)(*(getattr(matrix, part.name)[sources] for part in fields(matrix)))

        return in_matrices(take)(kernel, problem)

    return fault


def take_neighbour(sources: Tensor, expert: int) -> None:
    sources[expert] = sources[expert - 1]


def shift_experts(sources: Tensor, expert: int) -> None:
    sources[:] = sources.roll(len(sources) // 4)


def take_other_activation(kernel: Kernel, problem: Problem) -> Candidate:
    other = "silu" if problem.routed.activation == "gelu_tanh" else "gelu_tanh"
    return with_parts(kernel, problem, activation=other)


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


def drop_many_routes(kernel: Kernel, problem: Problem) -> Candidate:
    """As a kernel whose experts have room for only so many."""
    ids, weights = kernel.route(problem)
    visits = torch.nn.functional.one_hot(ids.flatten()).cumsum(0)
    places = visits.gather(1, ids.view(-1, 1)).view(ids.shape)
    kept = places <= 0.7 * places.max()
    return Candidate(kernel.block(problem, ids, weights * kept), ids, weights)


def rotate_weights(kernel: Kernel, problem: Problem) -> Candidate:
    ids, weights = kernel.route(problem)
    return Candidate(kernel.block(problem, ids, weights.roll(1, 1)), ids, weights)


def omit_routed_factor(kernel: Kernel, problem: Problem) -> Candidate:
    factor = random.Random(-problem.seed).choice((1.5, 2.5, 2.827))
    return replace(correct(kernel, problem), routed_factor=factor)


def in_output(change: Callable[[Tensor, random.Random], object]) -> Fault:
    def fault(kernel: Kernel, problem: Problem) -> Candidate:
        candidate = correct(kernel, problem)
        change(candidate.y, random.Random(-problem.seed))
        return candidate

    return fault


def flip_element(y: Tensor, draws: random.Random) -> None:
    row = y[draws.randrange(len(y))]
    row[row.abs().argsort()[-len(row) // 10]] *= -1


def leave_stale_tile(y: Tensor, draws: random.Random) -> None:
    tile = y[16 * draws.randrange(len(y) // 16) :, 32 * draws.randrange(y.shape[1] // 32) :]
    tile[:16, :32] = tile[:16, :32].roll(1, 0)


def repeat_token(y: Tensor, draws: random.Random) -> None:
    token = draws.randrange(len(y))
    y[token] = y[token - 1]


def swap_tokens(y: Tensor, draws: random.Random) -> None:
    pair = draws.sample(range(len(y)), 2)
    y[pair] = y[pair[::-1]]


def shuffle_tokens(y: Tensor, draws: random.Random) -> None:
    y[:] = y[draws.sample(range(len(y)), len(y))]


def add_noise(y: Tensor, draws: random.Random) -> None:
    noise = torch.randn(y.shape, generator=torch.Generator().manual_seed(draws.getrandbits(32)))
    y += 0.05 * noise * y.norm(dim=1, keepdim=True) / noise.norm(dim=1, keepdim=True)


def truncate_products(kernel: Kernel, problem: Problem) -> Candidate:
    def product(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        bits = loop(rows.float(), weights.float(), counts).view(torch.int32)
        return (bits & -(2**16)).view(torch.float32).to(rows.dtype)

    return correct(replace(kernel, product=product), problem)


def take_neighbours_up(kernel: Kernel, problem: Problem) -> Candidate:
    expert = int(kernel.route(problem)[0][pick_route(problem)])
    codes = problem.routed.up.codes.clone()
    codes[expert] = codes[expert - 1]
    return with_parts(kernel, problem, up=replace(problem.routed.up, codes=codes))


def drop_four_columns(kernel: Kernel, problem: Problem) -> Candidate:
    codes = problem.routed.down.codes.clone()
    codes[..., -4:] = 0
    return with_parts(kernel, problem, down=replace(problem.routed.down, codes=codes))


def quantize_h_as_x(kernel: Kernel, problem: Problem) -> Candidate:
    down = replace(problem.routed.down, input_scales=problem.routed.up.input_scales)
    return with_parts(kernel, problem, down=down)


@dataclass(frozen=True)
class Planted:
    plant: Fault
    name: str | None = None
    needs_nvfp4: bool = True
    bits: tuple[int, ...] = (16, 8, 4)  # of the kernels that can have it


FAULTS = {
    "gate and up swapped": Planted(swap_gate_and_up, "gate_up_swapped", False),
    "nibbles swapped": Planted(in_matrices(swap_nibbles), "nibbles_swapped", bits=(16, 4)),
    "reciprocal global scale": Planted(
        in_matrices(invert_global_scales), "reciprocal_global_scale"
    ),
    "up takes gate's global scale": Planted(share_global_scale, "shared_global_scale"),
    "scales read untiled": Planted(in_matrices(read_untiled), "scales_read_untiled", bits=(16, 4)),
    "scales read tiled": Planted(in_matrices(read_tiled), "scales_read_tiled", bits=(16, 4)),
    "SiLU for GELU, or the reverse": Planted(take_other_activation, "wrong_activation", False),
    "weights not renormalized": Planted(
        lambda k, p: correct(k, p, False), "weights_not_renormalized", False
    ),
    "one route dropped": Planted(drop_one_route, "dropped_route", False),
    "the last tile of K dropped": Planted(in_matrices(drop_tail), "dropped_tail"),
    "one expert's scale 2% off": Planted(scale_one_expert(1.02), "expert_scale"),
    "one expert's scale 5% off": Planted(scale_one_expert(1.05), "expert_scale", bits=(8,)),
    "one expert's scale 10% off": Planted(scale_one_expert(1.1), "expert_scale"),
    "one channel holds its neighbour": Planted(copy_one_channel, "wrong_channel", False),
    "routes past a capacity dropped": Planted(drop_many_routes, "dropped_route", False),
    "weights in the wrong slots": Planted(rotate_weights, "route_weights", False),
    "the routed factor left out": Planted(omit_routed_factor, "output_scale", False),
    "the clamp dropped": Planted(drop_clamp, "dropped_clamp", False),
    "interleaving mistaken": Planted(mistake_interleaving, "gate_up_interleaved", False),
    "one expert is its neighbour": Planted(
        take_experts(take_neighbour), "another_experts_weights", False
    ),
    "all experts shifted": Planted(take_experts(shift_experts), "another_experts_weights", False),
    "a bias on every rank": Planted(add_bias_on_every_rank, "bias_on_every_rank", False),
    "two tokens swapped": Planted(in_output(swap_tokens), "tokens_swapped", False),
    "all tokens shuffled": Planted(in_output(shuffle_tokens), "tokens_swapped", False),
    "scales transposed": Planted(transpose_scales, "scales_transposed"),
    "fused scales transposed": Planted(transpose_fused_scales, "scales_transposed"),
    "one element's sign flipped": Planted(in_output(flip_element), None, False),
    "one stale tile": Planted(in_output(leave_stale_tile), None, False),
    "one token holds its neighbour": Planted(in_output(repeat_token), None, False),
    "noise of 5%": Planted(in_output(add_noise), None, False),
    "products truncated": Planted(truncate_products, None, False, (16,)),
    "one up has another's codes": Planted(take_neighbours_up),
    "h lacks its last 4 columns": Planted(drop_four_columns),
    "h takes x's input scale": Planted(quantize_h_as_x, bits=(4,)),
}
