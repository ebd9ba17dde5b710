"""Compares the outputs that were timed with the oracle's."""

from typing import Any

import torch

from .contenders import Contender
from .work import Batches, Work

# Of a token's y, against the oracle's with bf16 activations. Rounding to bf16 gives 0.005, rounding
# x and h to E4M3 gives 0.05, and one wrong route gives over 0.2.
MOST_ERROR, MOST_FP8_ERROR = 0.02, 0.1


class Checker:
    def __init__(self, work: Work, token_counts: list[int]) -> None:
        self._shape = work.shape
        oracles = {name: work.moe4_layer("cpu", name) for name in {"w4a16", work.shape.variant}}
        self._expected: dict[tuple[str, int], torch.Tensor] = {}
        for tokens in token_counts:
            batches = Batches(work, tokens)
            x, ids, weights = map(batches.sample, (batches.x, batches.ids, batches.weights))
            for variant, oracle in oracles.items():
                self._expected[variant, tokens] = oracle.forward(x, ids, weights)

    def verdict(self, contender: type[Contender], tokens: int, y: torch.Tensor) -> dict[str, Any]:
        unquantized = self._expected["w4a16", tokens].double()
        errors = (y.double() - unquantized).norm(dim=1) / unquantized.norm(dim=1)
        error = float(errors.max()) if errors.isfinite().all() else None
        variant = contender.variant(self._shape)
        if contender.is_exact:
            expected = self._expected[variant, tokens]
            differing = int((y.view(torch.int16) != expected.view(torch.int16)).sum())
            return {"ok": differing == 0, "differing": differing, "error": error}
        bound = MOST_ERROR if variant == "w4a16" else MOST_FP8_ERROR
        return {"ok": error is not None and error < bound, "error": error}
