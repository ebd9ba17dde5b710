"""Layers from checkpoints and from arrays."""

import copy
import gc
import pickle
import shutil
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import moe4
from moe4._library import FOLDER
from support import ROOT, run, same_bits, to_numpy

DATA = ROOT / "tests/data"
MODELS = sorted([*DATA.glob("families/*"), *DATA.glob("layouts/*")])
PROJECTIONS = ("gate", "up", "down")


def first_layer(folder, **options):
    checkpoint = moe4.Checkpoint(DATA / folder / "checkpoint")
    return checkpoint.layer(checkpoint.layers[0], **options)


def inputs(folder, device="cpu"):
    return load_file(DATA / folder / "input.safetensors", device=device)


def traced_by_the_command(folder, output, *options):
    checkpoint = DATA / folder / "checkpoint"
    number = moe4.Checkpoint(checkpoint).layers[0]
    files = ("--input", DATA / folder / "input.safetensors", "--output", output)
    where = (checkpoint, "--layer", number, "--device", "cpu")
    run(FOLDER / "moe4", "run", *where, *files, "--trace", *options)
    return load_file(output)


def assert_same_stages(ours, theirs, given):
    assert ours.keys() - given.keys() == theirs.keys() - given.keys()
    assert [stage for stage in ours if not same_bits(ours[stage], theirs[stage])] == []


@pytest.mark.parametrize("folder", MODELS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_stage_is_the_commands(folder, device, tmp_path):
    given = inputs(folder, device)
    ours = first_layer(folder, device=device).trace(**given)
    assert_same_stages(ours, traced_by_the_command(folder, tmp_path / "out"), given)


def known_variants():
    """As the library lists them, so that a new one is tested without being named here."""
    with pytest.raises(moe4.ArgumentError) as refusal:
        first_layer("granite", variant="?")
    return str(refusal.value).partition("known: ")[2].partition(";")[0].split(", ")


@pytest.mark.parametrize("variant", [*known_variants(), "selected"])
def test_variants_are_the_commands(variant, tmp_path):
    layouts = {"w8a8": "compressed_fp8_block", "w4a8": "compressed_mxfp4_fp8"}
    fixture = f"layouts/{layouts.get(variant, 'modelopt')}"
    given = inputs(fixture)
    ours = first_layer(fixture, variant=variant).trace(**given)
    theirs = traced_by_the_command(fixture, tmp_path / "out", "--variant", variant)
    assert_same_stages(ours, theirs, given)


def test_the_oracles_profile_is_the_commands(tmp_path):
    oracle = moe4.Device(profile="sm80", path="plain", threads=1)
    assert (oracle.profile, oracle.name) == ("sm80", "CPU (plain)")
    y = first_layer("granite", device=oracle).forward(**inputs("granite"))
    assert same_bits(y, traced_by_the_command("granite", tmp_path / "o", "--profile", "sm80")["y"])


@pytest.fixture
def qwen():
    return first_layer("families/qwen3_moe")


@pytest.fixture
def call(qwen):
    x = inputs("families/qwen3_moe")["x"]
    return dict(zip(("x", "ids", "weights"), (x, *qwen.route(x)), strict=True))


def test_the_calls_are_parts_of_the_block(qwen, call):
    x, ids, weights = call.values()
    stages = qwen.trace(x)
    logits = torch.empty(len(x), qwen.router_experts)
    qwen.route(x, out_logits=logits)
    for stage, result in [
        ("logits", logits),
        ("ids", ids),
        ("weights", weights),
        ("d", qwen.experts(x, ids)),
        ("y", qwen.forward(x, ids, weights)),
        ("y", qwen.block(x)),
        ("y", qwen.block(x, ids, weights, schedule="prefill")),
        ("y", moe4.ops.combine(stages["d"], ids, weights, qwen.router_experts)),
    ]:
        assert same_bits(result, stages[stage]), stage


def test_ranges_of_experts_add_up():
    given = inputs("layouts/modelopt")
    whole = first_layer("layouts/modelopt", variant="w4a4").trace(**given)
    parts = [
        first_layer("layouts/modelopt", variant="w4a4", experts=ids)
        for ids in (range(1), range(1, 3))
    ]
    assert [part.expert_ids for part in parts] == [range(1), range(1, 3)]
    low, high = (part.experts(given["x"], whole["ids"]).view(torch.int16) for part in parts)
    assert low.any() and high.any()
    assert same_bits(low + high, whole["d"])


@pytest.mark.parametrize("as_integers", [False, True])
def test_numpy_arrays_give_the_same_bits_in_their_own_type(qwen, call, as_integers):
    arrays = {name: to_numpy(tensor) for name, tensor in call.items()}
    if as_integers:
        arrays["x"] = arrays["x"].view(np.uint16)
    y = qwen.forward(**arrays)
    assert type(y) is np.ndarray and y.dtype == arrays["x"].dtype
    assert same_bits(y, qwen.forward(**call))


@pytest.mark.parametrize("convert", [to_numpy, lambda tensor: tensor])
def test_no_tokens_give_no_rows(qwen, call, convert):
    nothing = {name: convert(tensor[:0]) for name, tensor in call.items()}
    assert qwen.forward(**nothing).shape == qwen.block(nothing["x"]).shape == (0, qwen.hidden)


def test_a_call_copies_no_array(qwen, call):
    arrays = {name: np.tile(to_numpy(tensor), (64, 1)) for name, tensor in call.items()}
    out = np.zeros_like(arrays["x"])
    qwen.forward(**arrays)
    tracemalloc.start()
    y = qwen.forward(**arrays, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < arrays["ids"].nbytes
    assert y is out and same_bits(out[:16], qwen.forward(**call))


def stored(folder):
    tensors = load_file(DATA / folder / "checkpoint/model.safetensors")
    return {name.removeprefix("model.layers.1."): tensor for name, tensor in tensors.items()}


def stack(tensors, pattern, experts):
    return torch.stack([tensors[pattern.format(expert)] for expert in range(experts)])


def test_nvfp4_arrays_and_a_normed_router_are_the_checkpoints(device):
    tensors = stored("layouts/modelopt")

    def bank(projection):
        weights, scales, factors, input_scales = (
            stack(tensors, f"experts.{{}}.{projection}_proj.{piece}", 3)
            for piece in ("weight", "weight_scale", "weight_scale_2", "input_scale")
        )
        return moe4.Bank("nvfp4", weights, scales, global_scales=factors, input_scales=input_scales)

    theirs = first_layer("layouts/modelopt", variant="w4a4")
    router = moe4.Router(
        moe4.Bank("bf16", tensors["router.proj.weight"]),
        theirs.top_k,
        normalize=True,
        expert_scales=tensors["router.per_expert_scale"].float(),
        norm_scales=tensors["router.scale"].float(),
        norm_epsilon=1e-6,
        needs_router_x=True,
    )
    options = dict(activation="gelu_tanh", variant="w4a4", router=router, device=device)
    ours = moe4.Layer(*map(bank, PROJECTIONS), **options)
    assert_same_stages(
        ours.trace(**inputs("layouts/modelopt", device)),
        theirs.trace(**inputs("layouts/modelopt")),
        {},
    )
    given = inputs("layouts/modelopt", device)
    assert same_bits(ours.route(**given)[0], ours.trace(**given)["ids"])
    for routing_call in (ours.route, ours.block, ours.trace):
        with pytest.raises(moe4.ArgumentError, match="router_x"):
            routing_call(given["x"])


def test_bf16_arrays_and_a_shared_expert_are_the_checkpoints():
    tensors = stored("families/qwen3_next")
    routed = [stack(tensors, f"mlp.experts.{{}}.{name}_proj.weight", 8) for name in PROJECTIONS]

    def matrix(name):
        return moe4.Bank("bf16", tensors[f"mlp.{name}.weight"])

    ours = moe4.Layer(
        *(moe4.Bank("bf16", weights) for weights in routed),
        router=moe4.Router(matrix("gate"), 3),
        shared=moe4.SharedExpert(
            *(matrix(f"shared_expert.{name}_proj") for name in PROJECTIONS),
            logit=matrix("shared_expert_gate"),
        ),
    )
    given = inputs("families/qwen3_next")
    assert_same_stages(ours.trace(**given), first_layer("families/qwen3_next").trace(**given), {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("given", [lambda w: w, to_numpy, lambda w: moe4.Bank("f32", w)])
def test_a_router_keeps_all_its_bits(given, dtype, device):
    rows = torch.tensor([1, 1 + 2**-9], dtype=dtype)[:, None].expand(2, 16)
    bank = moe4.Bank("nvfp4", CODES, SCALES)
    layer = moe4.Layer(bank, bank, bank, router=moe4.Router(given(rows), 1), device=device)
    stages = layer.trace(torch.ones(1, 16, device=device).bfloat16())
    assert (stages["logits"].tolist(), stages["ids"].tolist()) == ([[16, 16 + 2**-5]], [[1]])


def test_a_router_that_bf16_holds_stays_bf16():
    torch.manual_seed(0)
    rows, x = torch.randn(2, 1024).bfloat16(), torch.randn(8, 1024).bfloat16()
    up, down = (
        moe4.Bank("bf16", torch.ones(2, *shape).bfloat16()) for shape in ((16, 1024), (1024, 16))
    )
    first, *others = (
        moe4.Layer(up, up, down, router=moe4.Router(logits, 1)).trace(x)["logits"]
        for logits in (moe4.Bank("bf16", rows), rows, rows.float())
    )
    assert all(same_bits(logits, first) for logits in others)
    with pytest.raises(moe4.ArgumentError, match="router.logits has dtype torch.float64"):
        moe4.Layer(up, up, down, router=moe4.Router(rows.double(), 1))
    with pytest.raises(moe4.UnsupportedError, match="up: format is f32, which only a router"):
        moe4.Layer(None, moe4.Bank("f32", up.weights.float()), down)


def assert_same_experts(ours, folder):
    theirs, given = first_layer(folder), inputs(folder)
    ids, weights = theirs.route(**given)
    assert same_bits(*(layer.forward(given["x"], ids, weights) for layer in (ours, theirs)))


def test_affine_arrays_are_the_checkpoints():
    tensors = stored("layouts/mlx_affine4")

    def bank(projection):
        prefix = f"experts.switch_glu.{projection}_proj"
        weights, scales, offsets = (
            tensors[f"{prefix}.{p}"] for p in ("weight", "scales", "biases")
        )
        return moe4.Bank("affine4", weights, scales, offsets=offsets)

    ours = moe4.Layer(*map(bank, PROJECTIONS), activation="gelu_tanh")
    assert_same_experts(ours, "layouts/mlx_affine4")


def test_interleaved_mxfp4_arrays_with_biases_are_the_checkpoints():
    tensors = stored("layouts/gpt_oss")

    def bank(name, rows):
        blocks, scales, biases = (
            tensors[f"mlp.experts.{name}_proj_{piece}"][:, rows]
            for piece in ("blocks", "scales", "bias")
        )
        return moe4.Bank("mxfp4", blocks.flatten(2), scales, biases=biases.float().contiguous())

    gate, up = (bank("gate_up", slice(first, None, 2)) for first in (0, 1))
    ours = moe4.Layer(gate, up, bank("down", slice(None)), activation="clamped_swiglu")
    assert_same_experts(ours, "layouts/gpt_oss")


def test_a_layer_outlives_its_checkpoint_and_its_twin(call):
    with moe4.Checkpoint(DATA / "families/qwen3_moe/checkpoint") as checkpoint:
        sizes = (checkpoint.model_type, checkpoint.experts, checkpoint.top_k, checkpoint.hidden)
        assert sizes == ("qwen3_moe", 8, 3, 48)
        layer, twin = (checkpoint.layer(checkpoint.layers[0]) for _ in range(2))
    y = twin.forward(**call)
    twin.close()
    gc.collect()
    assert same_bits(layer.forward(**call), y)
    assert copy.deepcopy(layer) is layer
    with pytest.raises(moe4.ArgumentError, match="the checkpoint is closed"):
        checkpoint.layer(1)
    with pytest.raises(moe4.ArgumentError, match="the layer is closed"):
        twin.forward(**call)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(layer)


@pytest.mark.parametrize("is_capturing", [False, True])
def test_closing_unmaps_the_files_but_waits_for_a_capture(tmp_path, monkeypatch, is_capturing):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return str(tmp_path) in maps.read()

    shutil.copytree(DATA / "granite/checkpoint", tmp_path / "model")
    with moe4.Checkpoint(tmp_path / "model") as checkpoint:
        layer = checkpoint.layer(12)
    assert is_mapped()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
        layer.close()
        assert is_mapped() == is_capturing
    moe4.Device()
    assert not is_mapped()


def test_threads_share_a_layer_and_keep_their_own_errors(qwen, call):
    expected = qwen.forward(**call)

    def work(number):
        with pytest.raises(moe4.ArgumentError, match=f"top_k is {65 + number}"):
            qwen.experts(call["x"], torch.zeros(16, 65 + number, dtype=torch.int32))
        return same_bits(qwen.forward(**call), expected)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(200)))


@pytest.mark.parametrize(
    "name, spoil, message",
    [
        ("x", lambda x: x.float(), "x has dtype torch.float32, but must be bfloat16"),
        ("x", lambda x: x[:, :32], r"x has shape \[16, 32\], but must be \[16, 48\]"),
        ("x", lambda x: x[None], r"x has shape \[1, 16, 48\], but must be \[tokens, 48\]"),
        ("x", lambda x: x.T.contiguous().T, r"x is not contiguous .* x.contiguous\(\)"),
        ("x", lambda x: x.to("meta"), "x is on meta, but moe4 runs on cpu and cuda"),
        ("x", lambda x: x.to_sparse(), "x is sparse"),
        ("x", lambda x: x.tolist(), "x is of type list"),
        ("ids", lambda ids: ids.long(), "ids has dtype torch.int64, but must be int32"),
        ("ids", lambda ids: ids[1:], r"ids has shape \[15, 3\], but must be \[16, 3\]"),
        ("ids", to_numpy, "ids is of type ndarray, but must be a PyTorch tensor"),
        ("ids", lambda _: None, "ids is of type NoneType"),
        ("weights", lambda w: w[:, :2], r"weights has shape \[16, 2\], but must be \[16, 3\]"),
        ("weights", lambda w: w.bfloat16(), "weights has dtype torch.bfloat16"),
        ("out", lambda x: x, "overlaps"),
        ("out", lambda x: x[1:].clone(), r"out has shape \[15, 48\]"),
        ("schedule", lambda _: "fast", "schedule is 'fast', but must be one of auto, decode"),
    ],
)
def test_a_bad_argument_is_named(qwen, call, name, spoil, message):
    with pytest.raises(moe4.ArgumentError, match=message):
        qwen.forward(**call | {name: spoil(call.get(name, call["x"]))})


def test_bad_numpy_arrays_are_named(qwen, call):
    arrays = {name: to_numpy(tensor) for name, tensor in call.items()}
    frozen = np.zeros_like(arrays["x"])
    frozen.flags.writeable = False
    qwen.forward(**arrays)
    for change, message in [
        ({"out": frozen}, "out is read-only"),
        ({"ids": arrays["ids"].astype(">i4")}, "ids is not in this machine's byte order"),
        ({"x": arrays["x"][::-1]}, "x is not contiguous"),
        ({"weights": arrays["weights"].astype(float)}, "weights has dtype float64"),
    ]:
        with pytest.raises(moe4.ArgumentError, match=message):
            qwen.forward(**arrays | change)


CODES, SCALES = np.zeros((2, 16, 8), np.uint8), np.zeros((2, 16, 1), np.uint8)


@pytest.mark.parametrize(
    "bank, message",
    [
        (moe4.Bank("nvfp4", CODES, SCALES + 0x7F), "up: expert 0: the block scale .* not finite"),
        (moe4.Bank("nvfp4", CODES), "up.scales is None"),
        (moe4.Bank("nvfp4", CODES, SCALES[:1]), r"up.scales has shape \[1, 16, 1\]"),
        (moe4.Bank("nvfp4", CODES[:0], SCALES[:0]), "up.weights has shape .* empty"),
        (moe4.Bank("nvfp4", CODES, SCALES, offsets=SCALES), "up.offsets is given"),
        (moe4.Bank("nvfp4", CODES, SCALES, global_scales=np.ones(3, "f4")), "up.global_scales"),
        (moe4.Bank("mxfp4", CODES, SCALES), "up has 16 columns, but needs a multiple of 32"),
        (moe4.Bank("bf16", CODES), "up.weights has dtype uint8"),
        (moe4.Bank("fp4", CODES), "up.format is 'fp4'"),
        (CODES, "up is of type ndarray, but must be a moe4.Bank"),
    ],
)
def test_a_bad_bank_is_named(bank, message):
    with pytest.raises(moe4.ArgumentError, match=message):
        moe4.Layer(None, bank, moe4.Bank("nvfp4", CODES, SCALES))


def test_an_option_is_neither_ignored_nor_misread():
    bank = moe4.Bank("nvfp4", CODES, SCALES)
    with pytest.raises(moe4.ArgumentError, match="activation_limit is given, but silu has no"):
        moe4.Layer(bank, bank, bank, activation_limit=7)
    with pytest.raises(moe4.ArgumentError, match="weights_scale_input is 'false'"):
        moe4.Layer(bank, bank, bank, weights_scale_input="false")


def test_bad_checkpoints_raise_the_librarys_messages(tmp_path):
    with pytest.raises(OSError, match="absent: cannot open"):
        moe4.Checkpoint(tmp_path / "absent")
    with pytest.raises(moe4.ArgumentError, match="null character"):
        moe4.Checkpoint("a\0b")
    shutil.copy(DATA / "granite/checkpoint/config.json", tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"damaged")
    with pytest.raises(moe4.FileContentError, match="model.safetensors"):
        moe4.Checkpoint(tmp_path)

    checkpoint = moe4.Checkpoint(DATA / "granite/checkpoint")
    for number, options, message in [
        (3, {}, "layer 3"),
        (2**32 + 12, {}, "out of range"),
        (12, {"experts": range(1, 99)}, r"experts is range\(1, 99\)"),
        (12, {"variant": "w1a1"}, "w1a1"),
        (12, {"device": "tpu"}, "device is 'tpu'"),
    ]:
        with pytest.raises(moe4.ArgumentError, match=message):
            checkpoint.layer(number, **options)


def test_a_missing_router_is_explained_when_it_is_needed(tmp_path, qwen, call):
    source = DATA / "families/qwen3_moe/checkpoint"
    shutil.copy(source / "config.json", tmp_path)
    tensors = load_file(source / "model.safetensors")
    experts = {name: tensor for name, tensor in tensors.items() if ".experts." in name}
    save_file(experts, tmp_path / "model.safetensors")
    checkpoint = moe4.Checkpoint(tmp_path)
    layer = checkpoint.layer(checkpoint.layers[0])
    assert same_bits(layer.forward(**call), qwen.forward(**call))
    with pytest.raises(moe4.ArgumentError, match="no router.*mlp.gate"):
        layer.block(call["x"])
    with pytest.raises(moe4.Error, match="mlp.gate"):
        checkpoint.layer(checkpoint.layers[0], require_router=True)


def test_a_gpu_that_is_not_there_raises():
    with pytest.raises(moe4.NoGpuError):
        moe4.Device("cuda:1000")


def test_a_missing_library_is_explained(tmp_path):
    settings = {"PYTHONPATH": str(ROOT / "python"), "MOE4_BUILD": str(tmp_path)}
    output = run(sys.executable, "-c", "import moe4", env=settings, status=1)
    assert f"moe4 cannot load its library: {tmp_path}/libmoe4.so" in output
