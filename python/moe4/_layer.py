"""A layer and its calls."""

import ctypes
import sys
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

from moe4 import _abi
from moe4._arrays import Array, Arrays, kind_of
from moe4._device import Device, DeviceLike, as_device
from moe4._errors import ArgumentError
from moe4._library import Handle, call, choice, failure, flag, function, int32, struct
from moe4._weights import ALL_CONSTANTS, Activation, Bank, Description, Norm, Router, SharedExpert

Schedule: TypeAlias = Literal["auto", "decode", "prefill"]

_Args = _abi.STRUCTS["forward_args"]
_ARGS_SIZE = ctypes.sizeof(_Args)
_FORWARD, _EXPERTS = function("layer_forward"), function("layer_experts")
_ROUTE, _BLOCK = function("layer_route"), function("layer_block")
_D, _LOGITS, _IDS, _WEIGHTS = map(_abi.STAGES.index, ("d", "logits", "ids", "weights"))
_SETTINGS = ("variant", "activation", *ALL_CONSTANTS, "first_expert", "weights_scale_input")
_VARIANTS_ON_BF16 = (
    "w4a16",
    "reference",
    "vllm_triton_bf16",
    "vllm_humming",
    "vllm_marlin",
    "transformers_grouped_mm",
)


class Layer:
    """The routed experts of a layer, and perhaps the rest of its block, on one device.

    It takes a copy of the arrays, and only `replace` changes it: threads and streams may share it.

    In its calls `x` is bf16 [T, H], `ids` int32 [T, k] and `weights` f32 [T, k], all contiguous
    and on the layer's device. On a GPU a call only enqueues work, on PyTorch's current stream.
    """

    device: Device
    expert_ids: range  # the experts that it holds; a route to any other is skipped
    hidden: int
    intermediate: int
    block_hidden: int  # the width of a block's x and y: `hidden`, unless that is latent
    router_experts: int  # these two are the router's, and 0 without one
    top_k: int
    vocabulary: int  # of the router's `token_experts`; if not 0, routing needs `token_ids`
    variant: str
    weights_scale_input: bool
    device_bytes: int  # what it holds of a GPU's memory
    packed: Any  # the uint8 tensor that holds experts packed from a GPU's tensors; else None
    stages: tuple[str, ...]  # what `trace` can give, and so which parts the block has

    def __init__(
        self,
        gate: Bank | None,
        up: Bank,
        down: Bank,
        *,
        device: DeviceLike = "cpu",
        activation: Activation = "silu",
        activation_limit: float | None = None,
        activation_up_limit: float | None = None,
        activation_alpha: float | None = None,
        activation_offset: float | None = None,
        variant: str = "w4a16",
        first_expert: int = 0,
        weights_scale_input: bool = False,
        router: Router | None = None,
        shared: SharedExpert | None = None,
        latent_in: Bank | None = None,
        latent_out: Bank | None = None,
        latent_in_norm: Norm | None = None,
        expert_norm: Norm | None = None,
        latent_out_norm: Norm | None = None,
        output_norm: Norm | None = None,
    ) -> None:
        device = as_device(device)
        parts = Description(str(device))
        routed = SharedExpert(
            gate,
            up,
            down,
            activation=activation,
            activation_limit=activation_limit,
            activation_up_limit=activation_up_limit,
            activation_alpha=activation_alpha,
            activation_offset=activation_offset,
            variant=variant,
        )
        desc = parts.desc = parts.experts("", routed)
        desc.first_expert = int32("first_expert", first_expert)
        desc.weights_scale_input = flag("weights_scale_input", weights_scale_input)
        norms = (latent_in_norm, expert_norm, latent_out_norm, output_norm)
        parts.add_block(router, shared, latent_in, latent_out, norms)
        self._create(device, parts)

    def _create(self, device: Device, parts: Description) -> None:
        desc, self.packed = parts.desc, None
        if parts.gpu_tensor is not None:  # PyTorch then counts, and may offload, what it holds
            torch, size = sys.modules["torch"], ctypes.c_size_t()
            call("layer_memory_size", device._handle, ctypes.byref(desc), ctypes.byref(size))
            self.packed = torch.empty(size.value, dtype=torch.uint8, device=str(device))
            desc.memory, desc.memory_bytes = self.packed.data_ptr(), size.value
            torch.cuda.current_stream(str(device)).synchronize()
        self._parts = None if device.is_gpu else parts  # the oracle reads them in place
        # The storage, since the tensor's `data` may be set to another.
        self._memory = [self._parts, self.packed is not None and self.packed.untyped_storage()]
        self._settings = {name: getattr(desc, name) for name in _SETTINGS}
        owners = (device, self._memory)
        self._handle: Handle | None = Handle(
            "layer_create", "layer_destroy", device._handle, ctypes.byref(desc), owners=owners
        )
        info = struct("layer_info")
        call("layer_describe", self._handle, ctypes.byref(info))
        self.device = device
        self.expert_ids = range(info.first_expert, info.first_expert + info.experts)
        self.hidden, self.intermediate = info.hidden, info.intermediate
        self.block_hidden, self.device_bytes = info.block_hidden, info.device_bytes
        self.router_experts, self.top_k = info.router_experts, info.top_k
        self.variant, self.vocabulary = info.variant.decode(), info.vocabulary
        self.weights_scale_input = bool(desc.weights_scale_input)
        self._place = str(device)
        self._workspace_sizes: dict[tuple[int, int], int] = {}

        quantizes = self.variant.partition("@")[0] not in _VARIANTS_ON_BF16
        has_norm = desc.router and _abi.STRUCTS["router"].from_address(desc.router).norm_scales
        optional = dict.fromkeys(("up_input", "down_input"), quantizes)
        optional |= dict(g=desc.gate, gate_input=desc.gate and quantizes)
        optional |= dict.fromkeys(("latent_x", "latent_y"), desc.latent_in)
        optional |= dict.fromkeys(("logits", "ids", "weights"), desc.router)
        optional |= dict(router_input=has_norm, shared_logit=desc.shared_gate, shared_d=desc.shared)
        optional |= dict(unnormed_x=desc.latent_in_norm, normed_d=desc.expert_norm)
        optional |= dict(normed_y=desc.latent_out_norm, unnormed_y=desc.output_norm)
        self.stages = tuple(stage for stage in _abi.STAGES if optional.get(stage, True))

    def forward(
        self,
        x: Array,
        ids: Array,
        weights: Array,
        *,
        out: Array | None = None,
        schedule: Schedule = "auto",
    ) -> Array:
        """y [T, H] by the routed experts and their combine, without the rest of the block."""
        kind, args = self._begin(x, self.hidden, ids, weights, True, schedule)
        y, args.y = _output(kind, out, (args.tokens, self.hidden), x)
        self._run(_FORWARD, kind, args, x)
        return y

    def experts(
        self,
        x: Array,
        ids: Array,
        weights: Array | None = None,
        *,
        out: Array | None = None,
        schedule: Schedule = "auto",
    ) -> Array:
        """d [T, k, H], each route's output, for `moe4.ops.combine`. A skipped route's row is +0.

        Only a layer with `weights_scale_input` reads `weights`; its combine takes weights of 1.
        """
        if weights is None and self.weights_scale_input:
            raise ArgumentError("weights is None, but this layer's weights scale its input")
        kind, args = self._begin(x, self.hidden, ids, weights, weights is not None, schedule)
        d, args.taps[_D] = _output(kind, out, (args.tokens, args.top_k, self.hidden), x)
        self._run(_EXPERTS, kind, args, x)
        return d

    def route(
        self,
        x: Array,
        *,
        router_x: Array | None = None,
        token_ids: Array | None = None,
        out_logits: Array | None = None,
        schedule: Schedule = "auto",
    ) -> tuple[Array, Array]:
        """The router's ids and weights, each [T, k], for `router_x` or else x. It fills
        `out_logits`, f32 [T, experts]."""
        kind, args = self._begin_block(x, None, None, router_x, schedule, token_ids)
        if out_logits is not None:
            shape = (args.tokens, self.router_experts)
            args.taps[_LOGITS] = kind.output_address("out_logits", out_logits, "f32", shape)
        ids, args.taps[_IDS] = kind.empty("i32", (args.tokens, self.top_k), x)
        weights, args.taps[_WEIGHTS] = kind.empty("f32", (args.tokens, self.top_k), x)
        self._run(_ROUTE, kind, args, x)
        return ids, weights

    def block(
        self,
        x: Array,
        ids: Array | None = None,
        weights: Array | None = None,
        *,
        router_x: Array | None = None,
        token_ids: Array | None = None,
        out: Array | None = None,
        schedule: Schedule = "auto",
    ) -> Array:
        """y by the model's whole block. Given routes take the router's place, and `router_x` is
        what the router sees in place of x. Only a layer with a `vocabulary` reads `token_ids`,
        int32 [T]."""
        kind, args = self._begin_block(x, ids, weights, router_x, schedule, token_ids)
        y, args.y = _output(kind, out, (args.tokens, self.block_hidden), x)
        self._run(_BLOCK, kind, args, x)
        return y

    def trace(
        self,
        x: Array,
        ids: Array | None = None,
        weights: Array | None = None,
        *,
        router_x: Array | None = None,
        token_ids: Array | None = None,
        stages: Iterable[str] | None = None,
        schedule: Schedule = "auto",
    ) -> dict[str, Array]:
        """`block`'s y and the stages on the way to it, by name: all that it has, or `stages`."""
        kind, args = self._begin_block(x, ids, weights, router_x, schedule, token_ids)
        of_router = ("router_input", "logits", "ids", "weights")
        present = [stage for stage in self.stages if ids is None or stage not in of_router]
        results = {}
        for stage in present if stages is None else stages:
            choice("a stage", stage, present)
            dtype, shape = self._stage_type(stage, args.tokens, args.top_k)
            results[stage], address = kind.empty(dtype, shape, x)
            args.taps[_abi.STAGES.index(stage)] = address
        results["y"], args.y = kind.empty("bf16", (args.tokens, self.block_hidden), x)
        self._run(_BLOCK, kind, args, x)
        return results

    def replace(
        self,
        gate: Bank | None,
        up: Bank,
        down: Bank,
        *,
        router: Router | None = None,
        shared: SharedExpert | None = None,
        latent_in: Bank | None = None,
        latent_out: Bank | None = None,
        latent_in_norm: Norm | None = None,
        expert_norm: Norm | None = None,
        latent_out_norm: Norm | None = None,
        output_norm: Norm | None = None,
    ) -> None:
        """Takes new weights, of the same parts, sizes and formats. Captured graphs stay valid.
        It waits for the GPU, and no other thread may call the layer meanwhile."""
        if self._handle is None:
            raise ArgumentError("the layer is closed")
        parts = Description(self._place)
        parts.desc = parts.experts("", SharedExpert(gate, up, down))
        for name, value in self._settings.items():
            setattr(parts.desc, name, value)
        norms = (latent_in_norm, expert_norm, latent_out_norm, output_norm)
        parts.add_block(router, shared, latent_in, latent_out, norms)
        torch = sys.modules.get("torch")
        if self.device.is_gpu and torch and torch.cuda.is_initialized():
            torch.cuda.synchronize(self._place)
        call("layer_replace", self._handle, ctypes.byref(parts.desc))
        if not self.device.is_gpu:
            self._parts = self._memory[0] = parts

    def close(self) -> None:
        """Frees the layer now, and not when it is collected. Later calls raise."""
        self._handle = self._parts = self.packed = None
        self._memory = []

    def __enter__(self) -> "Layer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: Any) -> "Layer":
        return self

    def __reduce__(self) -> str:
        raise TypeError("a moe4.Layer cannot be pickled: build it again from its weights")

    def __repr__(self) -> str:
        ids = self.expert_ids
        return (
            f"<moe4.Layer on {self._place}: experts {ids[0]} to {ids[-1]}, hidden {self.hidden}, "
            f"intermediate {self.intermediate}, {self.variant}>"
        )

    def _stage_type(self, stage: str, tokens: int, top_k: int) -> tuple[str, tuple[int, ...]]:
        types: dict[tuple[str, ...], tuple[str, tuple[int, ...]]] = {
            ("g", "u", "h", "down_input"): ("bf16", (top_k, self.intermediate)),
            ("d", "normed_d", "gate_input", "up_input"): ("bf16", (top_k, self.hidden)),
            ("router_input", "shared_d", "unnormed_y"): ("bf16", (self.block_hidden,)),
            ("latent_x", "latent_y", "unnormed_x", "normed_y"): ("bf16", (self.hidden,)),
            ("logits",): ("f32", (self.router_experts,)),
            ("ids",): ("i32", (top_k,)),
            ("weights",): ("f32", (top_k,)),
            ("shared_logit",): ("f32", ()),
        }
        dtype, shape = next(found for names, found in types.items() if stage in names)
        return dtype, (tokens, *shape)

    def _begin_block(
        self, x: Any, ids: Any, weights: Any, router_x: Any, schedule: str, token_ids: Any = None
    ) -> tuple[Arrays, Any]:
        if ids is not None or weights is not None:
            if router_x is not None:
                raise ArgumentError(
                    "router_x is given, but ids and weights take the router's place"
                )
            return self._begin(x, self.block_hidden, ids, weights, True, schedule)
        if not self.top_k:
            raise ArgumentError(self._why_no_router)
        kind, args = self._begin_with_x(x, self.block_hidden, schedule)
        args.top_k = self.top_k
        if router_x is not None:
            args.router_x = kind.address(
                "router_x", router_x, "bf16", (args.tokens, self.block_hidden)
            )
        if self.vocabulary:
            if token_ids is None:
                raise ArgumentError("token_ids is None, but this layer routes by token id")
            args.token_ids = kind.address("token_ids", token_ids, "i32", (args.tokens,))
        return kind, args

    _why_no_router = "layer has no router, so it needs ids and weights"

    def _begin_with_x(self, x: Any, width: int, schedule: str) -> tuple[Arrays, Any]:
        kind = kind_of("x", x)
        if kind.place != self._place:
            raise ArgumentError(f"x is on {kind.place}, but the layer is on {self._place}")
        if x.ndim != 2:
            kind.check("x", x, ("bf16",), ("tokens", width))
        tokens = x.shape[0]
        order = 0 if schedule == "auto" else choice("schedule", schedule, _abi.SCHEDULES)
        address = kind.address("x", x, "bf16", (tokens, width))
        return kind, _Args(_ARGS_SIZE, tokens, 0, order, address)

    def _begin(
        self, x: Any, width: int, ids: Any, weights: Any, has_weights: bool, schedule: str
    ) -> tuple[Arrays, Any]:
        kind, args = self._begin_with_x(x, width, schedule)
        sizes: Any = getattr(ids, "shape", ())
        if len(sizes) != 2:
            kind.check("ids", ids, ("i32",), (args.tokens, "top_k"))
        shape = (args.tokens, sizes[1])
        args.top_k = sizes[1] if sizes[1] < 2**31 else int32("top_k", sizes[1])
        args.ids = kind.address("ids", ids, "i32", shape)
        if has_weights:
            args.weights = kind.address("weights", weights, "f32", shape)
        return kind, args

    def _workspace_size(self, handle: Handle, sizes: tuple[int, int]) -> int:
        size = ctypes.c_size_t()
        call("layer_workspace_size", handle, *sizes, ctypes.byref(size))
        if len(self._workspace_sizes) >= 1024:
            self._workspace_sizes.clear()
        self._workspace_sizes[sizes] = size.value
        return size.value

    def _run(self, run: Any, kind: Arrays, args: Any, x: Any) -> None:
        if (handle := self._handle) is None:
            raise ArgumentError("the layer is closed")
        sizes = (args.tokens, args.top_k)
        if (size := self._workspace_sizes.get(sizes)) is None:
            size = self._workspace_size(handle, sizes)
        if size:
            # PyTorch's allocator reuses it only in the stream's order, so it may go on return.
            # x's type is the quickest to allocate.
            _workspace, args.workspace = kind.empty("bf16", ((size + 1) // 2,), x)
            args.workspace_bytes = size
        args.stream = kind.stream()
        # The addresses of empty routes may be null, which to the library means no routes.
        if args.tokens and (status := run(handle, ctypes.addressof(args))):
            raise failure(status)


def _output(kind: Arrays, out: Any, shape: tuple[int, ...], x: Any) -> tuple[Any, int]:
    if out is None:
        return kind.empty("bf16", shape, x)
    return out, kind.output_address("out", out, "bf16", shape)
