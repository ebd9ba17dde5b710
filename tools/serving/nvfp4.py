"""Dequantizes ModelOpt's experts into a transformers model, with no code of moe4's."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
SOURCES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def dequantize(read: Callable[[str], Tensor], module: str) -> Tensor:
    packed = read(f"{module}.weight")
    values = torch.tensor([*E2M1, *(-value for value in E2M1)], device=packed.device)
    codes = torch.stack((packed & 15, packed >> 4), 2).view(len(packed), -1, 16).int()
    scales = read(f"{module}.weight_scale").float()[..., None]
    return (values[codes] * scales * read(f"{module}.weight_scale_2")).flatten(1)


@torch.no_grad()
def assign_experts(model: nn.Module, read: Callable[[str], Tensor], prefix: str = "") -> None:
    for name, stack in model.named_parameters(prefix):
        scope, _, last = name.rpartition(".")
        if scope.endswith(".experts"):
            for expert, matrix in enumerate(stack):
                parts = [dequantize(read, f"{scope}.{expert}.{p}") for p in SOURCES[last]]
                matrix.copy_(torch.cat(parts))
