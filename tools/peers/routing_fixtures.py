"""Writes what PyTorch makes of seeded logits, for the tests of top-k routing.

pip install -r tools/peers/requirements.txt
python tools/peers/routing_fixtures.py tests/data/routing/torch.safetensors
"""

import argparse

import torch
from safetensors.torch import save_file

TOKENS, EXPERTS, TOP_K = 16, 160, 8
GROUPS, TOP_GROUPS, SCALE = 8, 3, 2.5
DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

Routes = tuple[torch.Tensor, torch.Tensor]


def distinct_logits(dtype: torch.dtype) -> torch.Tensor:
    """No token has two equal logits, since torch.topk promises no order for them."""
    pool = (torch.randn(20_000) * 1.5).to(dtype).unique()
    return torch.stack([pool[torch.randperm(len(pool))[:EXPERTS]] for _ in range(TOKENS)])


def grouped(logits: torch.Tensor, bias: torch.Tensor) -> Routes:
    scores = logits.sigmoid()
    biased = (scores + bias).unflatten(1, (GROUPS, -1))
    dropped = biased.topk(2).values.sum(2).topk(GROUPS - TOP_GROUPS, largest=False).indices
    biased[torch.arange(TOKENS)[:, None], dropped] = -torch.inf
    ids = biased.flatten(1).topk(TOP_K).indices
    weights = scores.gather(1, ids)
    return ids, SCALE * weights / weights.sum(1, keepdim=True)


def route(logits: torch.Tensor, bias: torch.Tensor, scales: torch.Tensor) -> dict[str, Routes]:
    chosen, ids = logits.softmax(1).topk(TOP_K)
    normalized = chosen / chosen.sum(1, keepdim=True)
    best = logits.topk(TOP_K)
    return {
        "softmax": (ids, chosen),
        "normalized": (ids, normalized),
        "top_softmax": (best.indices, best.values.softmax(1)),
        "grouped": grouped(logits, bias),
        "sigmoid": (best.indices, best.values.sigmoid()),
        "scaled": (ids, normalized * scales[ids]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    output = parser.parse_args().output
    torch.manual_seed(0)
    bias, scales = torch.randn(EXPERTS) / 8, torch.rand(EXPERTS) + 0.5
    tensors = {"selection_bias": bias, "expert_scales": scales}
    for name, dtype in DTYPES.items():
        logits = tensors[f"{name}.logits"] = distinct_logits(dtype)
        for rule, (ids, weights) in route(logits.double(), bias, scales).items():
            tensors[f"{name}.{rule}.ids"] = ids.int()
            tensors[f"{name}.{rule}.weights"] = weights.float()
    save_file(tensors, output, metadata={"torch": torch.__version__})


if __name__ == "__main__":
    main()
