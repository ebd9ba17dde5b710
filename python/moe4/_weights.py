"""Weights, and the structs that describe them to the library."""

import ctypes
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from moe4 import _abi
from moe4._arrays import FLOATS, AnyArray, Shape, gpu_view, host_view, kind_of, spell
from moe4._errors import ArgumentError
from moe4._library import choice, flag, int32, real, struct, text

Format: TypeAlias = Literal[
    "nvfp4",
    "bf16",
    "mxfp4",
    "affine2",
    "affine3",
    "affine4",
    "affine5",
    "affine6",
    "affine8",
    "fp8",
    "mxfp8",
]
Activation: TypeAlias = Literal[
    "silu",
    "gelu_tanh",
    "relu2",
    "clamped_swiglu",
    "gelu",
    "clamped_silu",
    "silu_then_clamp",
    "soft_capped_silu",
]
InputScaling: TypeAlias = Literal["group", "power_of_two", "token", "static"]
Scoring: TypeAlias = Literal["softmax", "top_softmax", "sigmoid", "sqrt_softplus"]

_LIMITS = ("activation_limit", "activation_up_limit", "activation_alpha")
CONSTANTS: dict[str, tuple[str, ...]] = {  # of the activations that have any
    "clamped_swiglu": (*_LIMITS, "activation_offset"),
    **dict.fromkeys(("clamped_silu", "silu_then_clamp", "soft_capped_silu"), _LIMITS),
}
ALL_CONSTANTS = CONSTANTS["clamped_swiglu"]
NORMS = ("latent_in_norm", "expert_norm", "latent_out_norm", "output_norm")

# The weights' type and bits, the scales' types, and a scale's columns if they are fixed.
_STORAGE: dict[str, tuple[str, int, tuple[str, ...], int]] = {
    "nvfp4": ("e2m1x2", 4, ("e4m3",), 16),
    "mxfp4": ("e2m1x2", 4, ("e8m0",), 32),
    "fp8": ("e4m3", 8, (*FLOATS, "e8m0"), 0),
    "mxfp8": ("e4m3", 8, ("e8m0",), 32),
    "bf16": ("bf16", 16, (), 0),
    "f32": ("f32", 32, (), 0),
    **{f"affine{bits}": ("u32", bits, FLOATS, 0) for bits in (2, 3, 4, 5, 6, 8)},
}


@dataclass(frozen=True, eq=False, repr=False)
class Bank:
    """One projection of E experts, as arrays or tensors. For one matrix, leave out E.

    | format  | weights                        | scales                                    |
    | nvfp4   | uint8 [E, rows, columns / 2]   | E4M3 [E, rows, columns / 16], not tiled   |
    | mxfp4   | uint8 [E, rows, columns / 2]   | E8M0 [E, rows, columns / 32]              |
    | fp8     | E4M3 [E, rows, columns]        | floats or E8M0 [E, blocks down, across]   |
    | mxfp8   | E4M3 [E, rows, columns]        | E8M0 [E, rows, columns / 32]              |
    | bf16    | bf16 [E, rows, columns]        |                                           |
    | affineN | uint32 [E, rows, columns*N/32] | and offsets: [E, rows, columns / group]   |
    | f32     | f32 or f16 [rows, columns]     | only for a router's logits                |

    The sides of an fp8 block are the powers of two that give its scales' shape, and the last
    blocks need not be full. With one scale for each matrix, give only `global_scales`.

    `input_scaling` says which inputs share a scale under w8a8 and w4a8. Only "static" reads
    `input_scales`. Gate's must be up's.

    The arrays may have any strides, so half of a fused gate and up is a bank too. Weights and
    scales on a GPU are packed there.
    """

    format: "Format | Literal['f32']"
    weights: AnyArray
    scales: "AnyArray | None" = None
    _: KW_ONLY
    offsets: "AnyArray | None" = None
    global_scales: "AnyArray | None" = None  # f32 [E], factors: ModelOpt's weight_scale_2
    input_scales: "AnyArray | None" = None  # f32 [E], factors, for the variants that quantize
    input_scaling: InputScaling = "group"
    biases: "AnyArray | None" = None  # f32 [E, rows]


@dataclass(frozen=True, eq=False, repr=False)
class Router:
    """Chooses each token's `top_k` highest scores. The fields are those of moe4_router."""

    logits: "Bank | AnyArray"  # a row for each expert of the model; floats keep all their bits
    top_k: int
    _: KW_ONLY
    scoring: Scoring = "softmax"
    normalize: bool = False
    scale: float = 1.0
    groups: int = 0
    top_groups: int = 0
    selection_bias: "AnyArray | None" = None  # f32 [rows]
    expert_scales: "AnyArray | None" = None  # f32 [rows]
    norm_scales: "AnyArray | None" = None  # f32 [columns]
    norm_epsilon: float = 0.0
    needs_router_x: bool = False  # it never sees the experts' x, as in Gemma 4
    groups_by_best: bool = False
    bias_on_logits: bool = False
    logit_cap: float | None = None
    sum_epsilon: float | None = None
    token_experts: "AnyArray | None" = None  # int32 [vocabulary, top_k]: calls need token_ids


@dataclass(frozen=True, eq=False, repr=False)
class Norm:
    """x / sqrt(mean(x^2) + epsilon) * scales, or with `scales_first` the norm of x * scales."""

    scales: "AnyArray | None" = None  # f32 [columns]
    _: KW_ONLY
    epsilon: float
    scales_first: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class SharedExpert:
    """One expert that sees every token. The sigmoid of `logit`, a bank of one row, weights it."""

    gate: Bank | None
    up: Bank
    down: Bank
    _: KW_ONLY
    activation: Activation = "silu"
    activation_limit: float | None = None  # these four as in moe4_layer_desc, with None for its 0
    activation_up_limit: float | None = None
    activation_alpha: float | None = None
    activation_offset: float | None = None
    variant: str = "w4a16"
    logit: Bank | None = None


def nonzero(name: str, value: float) -> float:
    """Refuses 0 for a field in which C would read it as the default."""
    if ctypes.c_float(real(name, value)).value == 0:
        raise ArgumentError(f"{name} is {value}, but must not be 0")
    return float(value)


def optional(name: str, value: float | None) -> float:
    return 0 if value is None else nonzero(name, value)


def constant_of(name: str, value: float | None, activation: str, prefix: str = "") -> float:
    """The library ignores a limit that the activation lacks."""
    if value is not None and name not in CONSTANTS.get(activation, ()):
        what = name.removeprefix("activation_").replace("_", " ")
        raise ArgumentError(f"{prefix}{name} is given, but {activation} has no {what}")
    return optional(prefix + name, value)


def _on_host(name: str, array: Any, dtypes: tuple[str, ...], shape: Shape) -> tuple[Any, str]:
    """`host_view`, for the small arrays that the library reads on the host wherever they are."""
    is_there = kind_of(name, array).place == "cpu"
    return host_view(name, array if is_there else array.cpu(), dtypes, shape)


def _unrounded(logits: "Bank | AnyArray") -> Bank:
    """A router's floats as a checkpoint's are read: as bf16 if that holds them, and else f32.
    A `Bank` keeps its format, so that later values of either kind can replace it."""
    bank = logits if isinstance(logits, Bank) else Bank("f32", logits)
    if bank.format != "f32":
        return bank
    shape = (1, "rows", "columns") if getattr(bank.weights, "ndim", 2) == 3 else ("rows", "columns")
    values, dtype = _on_host("router.logits", bank.weights, FLOATS, shape)
    if dtype == "bf16":
        bits = values.view(np.uint16).astype(np.uint32) << 16
    else:
        bits = values.astype(np.float32).view(np.uint32)
    if bank is logits or (bits & 0xFFFF).any():
        return replace(bank, weights=bits.view(np.float32))
    return replace(bank, format="bf16", weights=(bits >> 16).astype(np.uint16))


def block_side(name: str, length: int, blocks: int) -> int:
    """The power of two that cuts `length` into so many. Only for one block do several."""
    side = 1 << (-(-length // blocks) - 1).bit_length()
    if -(-length // side) != blocks:
        raise ArgumentError(f"{name}: no power of two cuts {length} into {blocks} blocks")
    return side


class Description:
    """Builds the structs of a moe4_layer_desc, and keeps alive all that they point to.

    For the CPU it points only to its own copies. A GPU takes a packed copy, so for one it borrows.
    """

    def __init__(self, place: str = "cpu") -> None:
        self._place = place
        self._take: Any = np.array if place == "cpu" else np.asarray
        self.gpu_tensor: Any = None  # one of those that it points to, if any
        self._kept: list[object] = []
        self.desc: Any = None
        self.origin: Any = None  # a checkpoint's files and the layer's number

    def keep(self, value: Any) -> int:
        self._kept.append(value)
        return int(value.ctypes.data) if isinstance(value, np.ndarray) else ctypes.addressof(value)

    def _vector(self, name: str, array: Any, shape: tuple[int, ...]) -> int | None:
        if array is None:
            return None
        return self.keep(np.array(_on_host(name, array, ("f32",), shape)[0], order="C"))

    def _entries(self, stack: Any) -> int:
        """The address of each expert's part of `stack`."""
        if not isinstance(stack, np.ndarray):
            self._kept.append(stack)
            step = stack.stride(0) * stack.element_size()
            return self.keep(stack.data_ptr() + np.arange(len(stack), dtype=np.intp) * step)
        stack = self._take(stack, order="C")
        return self.keep(self.keep(stack) + np.arange(len(stack), dtype=np.intp) * stack[0].nbytes)

    def _matrices(
        self, name: str, array: Any, dtypes: tuple[str, ...], shape: Shape, on_gpu: bool
    ) -> tuple[Any, str]:
        """The array as [E, rows, width], and its type. On the GPU its rows are contiguous."""
        if array is None:
            raise ArgumentError(f"{name} is None, but this format needs them")
        if on_gpu:
            view, dtype = gpu_view(name, array, dtypes, shape, self._place)
            self.gpu_tensor = view
        else:
            view, dtype = host_view(name, array, dtypes, shape)
        if 0 in view.shape:
            raise ArgumentError(f"{name} has shape {spell(view.shape)}, which is empty")
        return view if view.ndim == 3 else view[None], dtype

    def _add_scales(self, name: str, bank: Bank, front: tuple[int, ...], fields: Any) -> None:
        _, _, dtypes, block = _STORAGE[bank.format]
        columns, on_gpu = fields.columns, bool(fields.in_gpu_memory)
        if block and columns % block:
            raise ArgumentError(f"{name} has {columns} columns, but needs a multiple of {block}")
        rows = "blocks down" if bank.format == "fp8" else fields.rows
        shape = (*front, rows, columns // block if block else "groups")
        scales, dtype = self._matrices(f"{name}.scales", bank.scales, dtypes, shape, on_gpu)
        if on_gpu:
            scales = scales if block else scales.contiguous()  # offsets share their stride
            fields.scale_stride = scales.stride(1) * scales.element_size()
        fields.scales = self._entries(scales)
        if block:
            return
        _, down, groups = scales.shape
        fields.scale_dtype = _abi.SCALE_DTYPES[dtype]
        if bank.format == "fp8":
            fields.group_rows = block_side(f"{name}.scales", fields.rows, down)
            fields.group_size = block_side(f"{name}.scales", columns, groups) if groups > 1 else 0
            return
        if columns % groups:
            raise ArgumentError(f"{name}.scales has {groups} groups, for {columns} columns")
        fields.group_size = int32("group_size", columns // groups)
        shape = (*front, fields.rows, groups)
        offsets, _ = self._matrices(f"{name}.offsets", bank.offsets, (dtype,), shape, on_gpu)
        fields.offsets = self._entries(offsets.contiguous() if on_gpu else offsets)

    def _read_bank(self, name: str, bank: Bank) -> Any:
        if not isinstance(bank, Bank):
            raise ArgumentError(f"{name} is of type {type(bank).__name__}, but must be a moe4.Bank")
        choice(f"{name}.format", bank.format, list(_abi.FORMAT_VALUES))
        fields = struct("bank", format=_abi.FORMAT_VALUES[bank.format])
        fields.input_scaling = choice(
            f"{name}.input_scaling", bank.input_scaling, _abi.INPUT_SCALINGS
        )
        dtype, bits, scale_dtypes, _ = _STORAGE[bank.format]
        for piece, is_used in (("scales", scale_dtypes), ("offsets", "affine" in bank.format)):
            if not is_used and getattr(bank, piece) is not None:
                raise ArgumentError(f"{name}.{piece} is given, but {bank.format} has none")

        label = f"{name}.weights"
        on_gpu = kind_of(label, bank.weights).place != "cpu" and self._place != "cpu"
        shape = ("rows", "width") if bank.weights.ndim == 2 else ("experts", "rows", "width")
        weights, _ = self._matrices(label, bank.weights, (dtype,), shape, on_gpu)
        if on_gpu:
            fields.in_gpu_memory, fields.weight_stride = 1, weights.stride(1) * weights.itemsize
        experts, fields.rows, width = weights.shape
        if experts > _abi.MAX_EXPERTS:
            raise ArgumentError(f"{label} has {experts} experts, more than {_abi.MAX_EXPERTS}")
        fields.columns, spare_bits = divmod(width * weights.itemsize * 8, bits)
        if spare_bits:
            raise ArgumentError(f"a row of {label} is not a whole number of {bits}-bit codes")
        fields.experts, fields.weights = experts, self._entries(weights)

        front = (experts,) if bank.weights.ndim == 3 else ()
        if scale_dtypes and (bank.scales is not None or bank.format != "fp8"):
            self._add_scales(name, bank, front, fields)
        fields.global_scales = self._vector(f"{name}.global_scales", bank.global_scales, front)
        fields.input_scales = self._vector(f"{name}.input_scales", bank.input_scales, front)
        if bank.biases is not None:
            biases, _ = _on_host(f"{name}.biases", bank.biases, ("f32",), (*front, fields.rows))
            fields.biases = self._entries(np.atleast_2d(biases))
        return fields

    def bank(self, name: str, bank: Bank | None) -> int | None:
        return None if bank is None else self.keep(self._read_bank(name, bank))

    def router(self, router: Router | None) -> int | None:
        if router is None:
            return None
        logits = self._read_bank("router.logits", _unrounded(router.logits))
        fields = struct(
            "router",
            logits=self.keep(logits),
            norm_epsilon=real("router.norm_epsilon", router.norm_epsilon),
            scoring=choice("router.scoring", router.scoring, _abi.SCORINGS),
            scale=nonzero("router.scale", router.scale),
        )
        for name in ("normalize", "needs_router_x", "groups_by_best", "bias_on_logits"):
            setattr(fields, name, flag(f"router.{name}", getattr(router, name)))
        for name in ("logit_cap", "sum_epsilon"):
            setattr(fields, name, optional(f"router.{name}", getattr(router, name)))
        for name in ("top_k", "groups", "top_groups"):
            setattr(fields, name, int32(f"router.{name}", getattr(router, name)))
        for name in ("selection_bias", "expert_scales", "norm_scales"):
            count = logits.columns if name == "norm_scales" else logits.rows
            setattr(fields, name, self._vector(f"router.{name}", getattr(router, name), (count,)))
        if router.token_experts is not None:
            shape = ("vocabulary", router.top_k)
            table, _ = _on_host("router.token_experts", router.token_experts, ("i32",), shape)
            fields.token_experts = self.keep(np.array(table, order="C"))
            fields.vocabulary = len(table)
        return self.keep(fields)

    def norm(self, name: str, norm: Norm | None, columns: int) -> int | None:
        if norm is None:
            return None
        if not isinstance(norm, Norm):
            raise ArgumentError(f"{name} is of type {type(norm).__name__}, but must be a moe4.Norm")
        fields = struct(
            "norm",
            scales=self._vector(f"{name}.scales", norm.scales, (columns,)),
            epsilon=real(f"{name}.epsilon", norm.epsilon),
            scales_first=flag(f"{name}.scales_first", norm.scales_first),
        )
        return self.keep(fields)

    def experts(self, prefix: str, experts: SharedExpert) -> Any:
        return struct(
            "layer_desc",
            gate=self.bank(f"{prefix}gate", experts.gate),
            up=self.keep(self._read_bank(f"{prefix}up", experts.up)),
            down=self.keep(self._read_bank(f"{prefix}down", experts.down)),
            variant=text(f"{prefix}variant", experts.variant),
            activation=choice(f"{prefix}activation", experts.activation, _abi.ACTIVATIONS),
            **{
                name: constant_of(name, getattr(experts, name), experts.activation, prefix)
                for name in ALL_CONSTANTS
            },
        )

    def add_block(
        self,
        router: Router | None,
        shared: SharedExpert | None,
        latent_in: Bank | None,
        latent_out: Bank | None,
        norms: tuple[Norm | None, ...],
    ) -> None:
        """`norms` are in the order of NORMS."""
        self.desc.router = self.router(router)
        if shared is not None:
            self.desc.shared = self.keep(self.experts("shared.", shared))
            self.desc.shared_gate = self.bank("shared.logit", shared.logit)
        self.desc.latent_in = self.bank("latent_in", latent_in)
        self.desc.latent_out = self.bank("latent_out", latent_out)
        read_bank = _abi.STRUCTS["bank"].from_address
        for name, norm in zip(NORMS, norms, strict=True):
            last = self.desc.latent_out if name == "output_norm" else None
            setattr(self.desc, name, self.norm(name, norm, read_bank(last or self.desc.down).rows))

    def narrow(self, desc: Any, experts: range) -> None:
        """Leaves only `experts` in the routed banks of `desc`."""
        entry_bytes = dict.fromkeys(("global_scales", "input_scales"), 4) | dict.fromkeys(
            ("weights", "scales", "offsets", "biases", "input_scale_names"),
            ctypes.sizeof(ctypes.c_void_p),
        )
        kind = _abi.STRUCTS["bank"]
        for projection in ("gate", "up", "down"):
            if address := getattr(desc, projection):
                bank = kind.from_buffer_copy(kind.from_address(address))
                if experts.stop > bank.experts:
                    raise ArgumentError(f"experts is {experts!r}, but the layer has {bank.experts}")
                bank.experts = len(experts)
                for field, size in entry_bytes.items():
                    if entries := getattr(bank, field):
                        setattr(bank, field, entries + experts.start * size)
                setattr(desc, projection, self.keep(bank))
        desc.first_expert = experts.start
