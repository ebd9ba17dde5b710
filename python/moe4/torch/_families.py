"""Which tensors of a checkpoint the library reads, as common/checkpoint/ decides it.

The library refuses any tensor in these scopes that it does not know, and transformers must account
for all the others.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from moe4._errors import UnsupportedError

_PREFIXES = r"model\.|model\.language_model\.|language_model\.model\.|language_model\.|backbone\.|"
_IN_LAYER = re.compile(rf"((?:{_PREFIXES})layers\.([0-9]+)\.)(.*)", re.DOTALL)
_ROUTED = ("experts.", "switch_mlp.", "input_linear.", "output_linear.")


@dataclass(frozen=True)
class Family:
    blocks: tuple[str, ...]  # the block's names in a layer; "" is the layer itself
    beside: tuple[str, ...] = ()  # what is in the layer, and belongs to the block

    def block_tensors(self, names: Iterable[str], layers: Collection[int]) -> set[str]:
        matches = [m for m in map(_IN_LAYER.fullmatch, names) if m and int(m[2]) in layers]
        scopes: dict[str, tuple[str, ...]] = {}
        for block in self.blocks:
            routed = tuple(block + scope for scope in _ROUTED)
            own = ((block,) if block else routed) + self.beside
            scopes |= {m[1]: own for m in matches if m[3].startswith(routed)}
        return {m[0] for m in matches if m[3].startswith(scopes.get(m[1], ()))}


_FAMILIES = {
    ("gemma4", "gemma4_text"): Family(("",), ("router.",)),
    ("qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text"): Family(("mlp.",)),
    ("olmoe", "deepseek_v3", "glm4_moe", "gpt_oss"): Family(("mlp.",)),
    ("mixtral",): Family(("block_sparse_moe.", "mlp.")),
    ("granitemoe",): Family(("block_sparse_moe.",)),
    ("granitemoeshared", "granitemoehybrid"): Family(("block_sparse_moe.",), ("shared_mlp.",)),
    ("nemotron_h",): Family(("mixer.",)),
    ("llama4", "llama4_text"): Family(("feed_forward.",)),
}
FAMILIES = {name: family for names, family in _FAMILIES.items() for name in names}


def family_of(model_type: str) -> Family:
    if model_type not in FAMILIES:
        raise UnsupportedError(
            f"model_type is {model_type!r}, and load_model reads {', '.join(sorted(FAMILIES))}"
        )
    return FAMILIES[model_type]
