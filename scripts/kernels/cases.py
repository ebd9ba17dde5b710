"""Which kernel is recorded on which layers and batches."""

from collections.abc import Iterator
from typing import NamedTuple


class Kernel(NamedTuple):
    backend: str  # vLLM's --moe-backend, or "transformers"
    settings: dict[str, str] = {}  # noqa: RUF012
    rounds_weights: bool = False  # the routes' weights are passed as bf16
    is_function: bool = False  # vLLM's `fused_experts`, in place of the class that its server uses


_EXACT_SCALES = {"VLLM_USE_DEEP_GEMM_E8M0": "0"}
_INVARIANT = {"VLLM_BATCH_INVARIANT": "1"}
KERNELS = {
    "triton": Kernel("triton"),
    "triton_exact": Kernel("triton", _EXACT_SCALES),
    "triton_function": Kernel("triton", _EXACT_SCALES, is_function=True),
    "triton_invariant": Kernel("triton", _INVARIANT),
    "deepgemm": Kernel("deep_gemm"),
    "deepgemm_exact": Kernel("deep_gemm", _EXACT_SCALES),
    "humming_invariant": Kernel("humming", _INVARIANT),
    "humming": Kernel("humming"),
    "marlin": Kernel("marlin"),
    "grouped_mm": Kernel("transformers", rounds_weights=True),
    "grouped_mm_f32": Kernel("transformers"),
}


class Case(NamedTuple):
    kernel: str
    layer: str
    tokens: int
    tile: tuple[int, ...] = ()  # forced. Triton's M, N, K and warps, or Marlin's K and N.

    @property
    def name(self) -> str:
        tile = "x".join(map(str, self.tile)) or "default"
        return f"{self.kernel}.{self.layer}.{self.tokens}.{tile}"

    @classmethod
    def named(cls, name: str) -> "Case":
        kernel, layer, tokens, tile = name.split(".")[:4]
        sides = () if tile == "default" else tuple(map(int, tile.split("x")))
        return cls(kernel, layer, int(tokens), sides)


_BATCHES = {
    "qwen": (1, 4, 64, 256, 1024),
    "wide": (3, 16, 128, 600, 4096),
    "broad": (3, 128, 4096),
    "ragged": (3, 16, 64, 128, 256, 600, 4096),
    "trained": (7, 256),
}
_SMALL = (1, 32, 200)
_ROW_BLOCKS = (4, 32, 64, 128, 256)  # of the shape `pair`: one batch for each of Marlin's
_ACTIVATIONS = "gelu tanh clamp oss step relu2"
_BLOCK_TILES = """16x128x128x4 16x64x64x4 16x128x32x4 64x128x128x4 64x128x64x4 64x64x32x4 8x32x128x4
    16x32x128x4 32x32x64x4 16x64x128x8 16x128x256x8 64x32x128x8 32x256x128x8 8x64x128x4"""
_TELLING_TILES = "16x64x64x4 64x64x32x4 16x32x128x4"  # together, they have every setting
_CHAIN_TILES = "16x32x128x4 16x64x128x4 64x64x32x4"


def _cases(kernel: str, layers: str, batches: tuple[int, ...] = (), tiles: str = "") -> list[Case]:
    return [
        Case.named(f"{kernel}.{layer}.{tokens}.{tile}")
        for layer in layers.split()
        for tokens in batches or _BATCHES.get(layer.split("-")[0], _SMALL)
        for tile in tiles.split() or ["default"]
    ]


def _usual(kernel: str, format: str, shapes: str = "small wide qwen trained odd") -> list[Case]:
    return _cases(kernel, " ".join(f"{shape}-{format}" for shape in shapes.split()))


def _varied(kernel: str, layer: str, traits: str, tokens: int = 32) -> list[Case]:
    return _cases(kernel, " ".join(f"{layer}-{trait}" for trait in traits.split()), (tokens,))


def _all() -> Iterator[list[Case]]:
    for format in ("bf16", "block", "channel", "static"):
        yield _usual("triton", format)
    yield _usual("triton", "tensor", "small wide qwen trained")
    yield _usual("triton_exact", "block")
    yield _varied("triton", "small-bf16", f"{_ACTIVATIONS} biased oss-biased")
    yield _varied("triton", "small-static", "unequal")
    yield _varied("triton", "small-channel", "tanh")
    yield _cases("triton", "crooked-bf16 crooked-channel single-bf16-scaled", (32,))
    yield _cases("triton", "small-bf16", (64,), "16x32x64x4 128x256x64x8")
    yield _cases("triton", "small-channel small-static small-tensor", (64,), _CHAIN_TILES)
    yield _cases("triton", "wide-channel", (4096,), "16x32x128x4")
    yield _cases("triton_exact", "pair-block", (64,), _BLOCK_TILES)
    yield _cases("triton", "small-block", (64,), _TELLING_TILES)
    for kernel in ("triton", "triton_exact"):
        yield _cases(kernel, "wide-block", (4096,), _TELLING_TILES)
        yield _varied(kernel, "small-block", "twos tanh clamp step")
        yield _cases(kernel, "single-block-scaled", (32,))
    yield _usual("triton_function", "block", "small wide")
    yield _cases("triton_invariant", "small-bf16 small-block small-channel wide-block", (200,))

    yield _usual("deepgemm", "block", "small broad qwen trained")
    yield _varied("deepgemm", "small-block", "twos clamp step relu2")
    yield _cases("deepgemm_exact", "qwen-block", (4, 128, 1024))
    yield _usual("deepgemm_exact", "block", "small broad trained")

    yield _cases("humming_invariant", "small-nvfp4 short-nvfp4 trained-nvfp4", (1, 200))
    yield _cases("humming_invariant", "qwen-nvfp4", (1, 64, 1024))
    yield _cases("humming_invariant", "wide-nvfp4 wide-mxfp4 wide-int4", (3, 4096))
    yield _cases("humming_invariant", "small-mxfp4 small-int4", (200,))
    yield _cases("humming_invariant", "trained-mxfp4 trained-int4", (1, 200))
    yield _varied("humming_invariant", "small-nvfp4", f"{_ACTIVATIONS} unequal spread", 200)
    yield _varied("humming_invariant", "small-mxfp4", "oss-biased", 200)
    yield _cases("humming", "small-nvfp4", (1, 32, 200))
    yield _cases("humming", "wide-nvfp4", (3, 16, 4096))
    yield _cases("humming", "qwen-nvfp4", (1, 4, 64, 1024))

    for format in ("nvfp4", "mxfp4", "int4"):
        yield _usual("marlin", format, "small ragged trained short")
        yield _cases("marlin", f"qwen-{format}", (1, 2, 4, 64, 128, 256, 512, 1024))
    yield _usual("marlin", "int4g128", "small wide")
    yield _varied("marlin", "small-nvfp4", "spread low unequal tanh clamp relu2")
    yield _varied("marlin", "small-mxfp4", "oss-biased")
    for layer in ("pair-nvfp4", "pair-mxfp4", "pair-int4", "pair-int4g128"):
        yield _cases("marlin", layer, _ROW_BLOCKS)
        yield _cases("marlin", layer, _ROW_BLOCKS[:2], "128x128 64x128 128x64")
        yield _cases("marlin", layer, _ROW_BLOCKS[2:], "64x256 64x128 128x64")

    for kernel in ("grouped_mm", "grouped_mm_f32"):
        yield _usual(kernel, "bf16", "small wide qwen trained odd crooked pair")
        yield _varied(kernel, "small-bf16", "gelu tanh biased oss-biased relu2 clamp")


# What a release refuses, as patterns of KERNEL.LAYER.
LACKING = {"0.26.0": ("humming_invariant.*", "deepgemm.*-relu2")}
CASES = [case for cases in _all() for case in cases]
