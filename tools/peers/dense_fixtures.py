"""Write what PyTorch computes for the dense operators, for the tests to compare with.

Inputs named `exact` are small dyadic numbers, whose f32 sums are exact in any order, so moe4 must
give PyTorch's bits. The random ones come with results in float64.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
TOKENS, TOP_K, EXPERTS, HIDDEN, OUT = 13, 3, 6, 40, 24
EMPTY_EXPERT = 2


def dyadic(*shape: int) -> Tensor:
    return torch.randint(-127, 128, shape) / 64


def routes() -> dict[str, Tensor]:
    scores = torch.rand(TOKENS, EXPERTS)
    scores[:, EMPTY_EXPERT] = -1
    ids = scores.topk(TOP_K).indices
    counts = ids.flatten().bincount(minlength=EXPERTS)
    order = ids.flatten().argsort(stable=True)
    lists = {
        "ids": ids,
        "counts": counts,
        "offsets": F.pad(counts.cumsum(0), (1, 0)),
        "order": order,
        "positions": order.argsort(),
    }
    return {name: values.int() for name, values in lists.items()}


def exact_cases(dtype: torch.dtype, lists: dict[str, Tensor]) -> dict[str, Tensor]:
    x, w = dyadic(TOKENS, HIDDEN).to(dtype), dyadic(EXPERTS, HIDDEN, OUT).to(dtype)
    weights = dyadic(TOKENS, TOP_K).to(dtype)
    rows = x[lists["order"] // TOP_K]
    product = torch._grouped_mm(rows, w, offs=lists["offsets"][1:])
    by_route = product[lists["positions"]].view(TOKENS, TOP_K, OUT)
    y = (by_route.double() * weights.double()[..., None]).sum(1)
    return {"x": x, "w": w, "weights": weights, "rows": rows, "product": product, "y": y.to(dtype)}


def random_cases(dtype: torch.dtype, offsets: Tensor) -> dict[str, Tensor]:
    rows = torch.randn(TOKENS * TOP_K, HIDDEN).to(dtype)
    w = (torch.randn(EXPERTS, HIDDEN, OUT) / 4).to(dtype)
    spans = enumerate(pairwise(offsets.tolist()))
    sums = torch.cat([rows[begin:end].double() @ w[e].double() for e, (begin, end) in spans])
    activated = torch.stack([sums, F.silu(sums), F.gelu(sums, approximate="tanh")])
    return {"rows": rows, "w": w, "activated": activated}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the safetensors file to write")
    torch.manual_seed(0)
    lists = routes()
    tensors = dict(lists)
    for name, dtype in DTYPES.items():
        kinds = {
            "exact": exact_cases(dtype, lists),
            "random": random_cases(dtype, lists["offsets"]),
        }
        for kind, cases in kinds.items():
            tensors |= {f"{name}.{kind}.{key}": value.contiguous() for key, value in cases.items()}
    save_file(tensors, parser.parse_args().out, metadata={"torch": torch.__version__})


if __name__ == "__main__":
    main()
