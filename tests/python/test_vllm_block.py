"""Whole blocks in vLLM: which the plugin takes, and that they compute what vLLM's own parts do."""

import functools
import importlib
import os
import subprocess
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from vllm_support import edited, models, ranks, reload_weights  # it skips this file without vLLM

# isort: split

import vllm

import moe4
from moe4._library import FOLDER
from moe4.vllm import _block, _known_blocks, _support
from support import same_bits

SHARED = replace(models.MODELS["qwen3-shared"].tiny(), update=1)
MODELS = {
    "router": replace(SHARED, shared=""),
    "modelopt": SHARED,
    "compressed": replace(SHARED, layout="compressed", shared="compressed"),
    "fp8": replace(SHARED, layout="fp8_block", shared="fp8_block", intermediate=256),
    "bf16-beside-nvfp4": replace(SHARED, shared="bf16"),
    "bf16-beside-awq": replace(SHARED, layout="awq", shared="bf16").tiny(),
    "glm": replace(models.MODELS["glm4-bf16"].tiny(), update=1),
    "glm-nvfp4": replace(SHARED, family="glm4_moe"),
}
OTHERS = {
    "glm-wide": replace(MODELS["glm"], hidden=512),
    "gpt-oss": models.MODELS["gpt-oss"].tiny(),
    "fp8-by-tensor": replace(SHARED, layout="fp8_tensor", shared="fp8_tensor"),
}
X = ranks.random_call(SHARED, 32)[0]
slow = pytest.mark.skipif(not os.environ.get("SLOW"), reason="it is a sweep: SLOW=1 runs it")


def sweep(names, cases, always):
    """Each case loads a model, so only the one at `always` runs without SLOW=1."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    marked = [pytest.param(*row, marks=() if row is rows[always] else slow) for row in rows]
    return pytest.mark.parametrize(names, marked)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    @functools.cache
    def write(name, update=1):
        model = replace((MODELS | OTHERS)[name], update=update)
        return models.write(model, tmp_path_factory.mktemp(name) / "model")

    return write


@pytest.fixture
def log(monkeypatch):
    lines = []
    monkeypatch.setattr(_support.logger, "info_once", lambda text, *w: lines.append(text % w))
    return lines


def configure(path, settings=(), **options):
    return ranks.configure(
        path, additional_config={"moe4_block": True, **dict(settings)}, **options
    )


def blocks(model):
    return [layer.mlp for layer in model.model.layers]


def assert_computes(model, config, name, path):
    for number, block in enumerate(blocks(model)):
        expected = models.oracle(MODELS[name], path, number).block(X)
        assert same_bits(ranks.call_block(block, config, X), expected)
        assert not any(parameter.numel() for parameter in block.parameters())


@sweep("name", MODELS, always=-1)
def test_a_block_has_the_oracles_bits_also_after_a_reload(folder, log, name):
    config = configure(folder(name))
    with ranks.loaded(config) as model:
        assert_computes(model, config, name, folder(name))
    assert ("shared expert too" if MODELS[name].shared else "router too") in log[1]
    layers = [module.quant_method.layer for module in ranks.routed_experts(model)]

    reload_weights(model, config, folder(name, update=2))
    assert [module.quant_method.layer for module in ranks.routed_experts(model)] == layers
    assert_computes(model, config, name, folder(name, update=2))


def test_a_router_that_vllm_widens_to_f32_has_the_checkpoints_bits(folder):
    """Its chains differ from those of f32 weights only beyond 128 columns."""
    config, path = configure(folder("glm-wide")), folder("glm-wide")
    x = ranks.random_call(OTHERS["glm-wide"], 32)[0]
    with ranks.loaded(config) as model:
        layer = ranks.routed_experts(model)[0].quant_method.layer
    assert same_bits(layer.trace(x)["logits"], moe4.Checkpoint(path).layer(0).trace(x)["logits"])

    def in_f32(weights):
        return ((n, t.float() * 1.001 if n.endswith("gate.weight") else t) for n, t in weights)

    with pytest.raises(moe4.UnsupportedError, match="router began in bf16"):
        reload_weights(model, config, path, in_f32)


def test_a_block_is_taken_by_default(folder):
    config = ranks.configure(folder("modelopt"))
    with ranks.loaded(config) as model:
        assert_computes(model, config, "modelopt", folder("modelopt"))


def vllms_definitions_in_pytorch(monkeypatch):
    """vLLM's routers without groups have only CUDA kernels, but one group gives the same."""
    routers = "vllm.model_executor.layers.fused_moe.router"
    grouped = importlib.import_module(f"{routers}.grouped_topk_router").grouped_topk

    def one_group(indices_type, input_tokens=None, **named):
        ignored = ("hash_indices_table", "bias_vl", "image_sentinel_lo")
        kept = {name: value for name, value in named.items() if name not in ignored}
        return grouped(num_expert_group=1, topk_group=1, **kept)

    monkeypatch.setattr(f"{routers}.fused_topk_bias_router.fused_topk_bias", one_group)
    monkeypatch.setattr(
        f"{routers}.fused_topk_router.fused_topk", lambda **named: (*one_group(**named), None)
    )


def built_alone(path, owner, changes, is_taken):
    """A block under a bare decoder layer, since some have attention that needs a GPU."""
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    module, _, layer_name = owner.rpartition(".")
    if module.startswith(NEW) and vllm.__version__ == "0.26.0":
        pytest.skip("in this release the model is missing, or needs a GPU to be imported")
    source = importlib.import_module(module)
    config = configure(path, {"moe4_block": is_taken})
    stated = config.model_config.hf_text_config
    stated.update(dict(n_routed_experts=16, num_experts=16, intermediate_size=64) | changes)
    block_class = getattr(source, _known_blocks._BLOCKS[owner])
    arguments = {
        "Qwen3": [config],
        "Glm4M": [stated],
        "Deeps": [stated, config.parallel_config],
    }[block_class.__name__[:5]]
    layer = object.__new__(getattr(source, layer_name))
    torch.nn.Module.__init__(layer)
    with ranks.alone(config):
        torch.set_default_dtype(torch.bfloat16)
        config.quant_config = moe4.vllm._config.Config()
        named = {} if arguments == [config] else {"quant_config": config.quant_config}
        layer.mlp = block_class(*arguments, prefix="model.layers.0.mlp", **named)
        torch.manual_seed(0)
        for _, parameter in sorted(layer.named_parameters()):
            size = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.1
            parameter.data.copy_(torch.randn(parameter.shape) * size)
        # Exact logits, so that no rounding changes a choice.
        layer.mlp.gate.weight.data.copy_(torch.randint(-16, 17, (16, 128)) / 128)
        process_weights_after_loading(layer, config.model_config, torch.device("cpu"))
    return layer.mlp, config


OLD, NEW = "vllm.model_executor.models", "vllm.models"
DEEPSEEK = f"{OLD}.deepseek_v2.DeepseekV2DecoderLayer"
QWEN = dict(shared_expert_intermediate_size=96)
V2 = dict(scoring_func="softmax", n_shared_experts=2, norm_topk_prob=False)
V3 = dict(scoring_func="sigmoid", topk_method="noaux_tc", n_group=4, topk_group=2)


@sweep(
    ("owner", "changes"),
    [
        (f"{OLD}.qwen3_moe.Qwen3MoeDecoderLayer", dict(norm_topk_prob=False)),
        (f"{OLD}.qwen3_moe.Qwen3MoeDecoderLayer", QWEN),
        (f"{OLD}.qwen3_next.Qwen3NextDecoderLayer", QWEN),
        (f"{OLD}.qwen3_5.Qwen3_5DecoderLayer", QWEN),
        (f"{NEW}.qwen3_5.nvidia.model.Qwen3_5DecoderLayer", QWEN),
        (DEEPSEEK, V2),
        (DEEPSEEK, V2 | dict(routed_scaling_factor=1.0)),
        (DEEPSEEK, V2 | dict(n_group=4, topk_group=2)),
        (DEEPSEEK, V3),
        (DEEPSEEK, V3 | dict(topk_method="greedy")),
        (DEEPSEEK, V3 | dict(n_group=1, topk_group=1)),
        (f"{NEW}.deepseek_v32.nvidia.model.DeepseekV32DecoderLayer", V3),
        (f"{OLD}.glm4_moe.Glm4MoeDecoderLayer", dict(n_group=4, topk_group=3)),
        (f"{OLD}.glm4_moe_lite.Glm4MoeLiteDecoderLayer", dict(norm_topk_prob=False)),
    ],
    always=8,
)
def test_a_block_computes_what_vllms_router_and_mlp_do(folder, monkeypatch, owner, changes):
    vllms_definitions_in_pytorch(monkeypatch)
    x = torch.randint(-1, 2, (64, 128), generator=torch.Generator().manual_seed(0)).bfloat16()
    routes, results = [], []
    for is_taken in (False, True):
        block, config = built_alone(folder("glm"), owner, changes, is_taken)
        assert bool(block.experts.routed_experts.quant_method.block) == is_taken
        block.experts.router.set_capture_fn(lambda ids: routes.append(ids.sort().values))
        with torch.compiler.set_stance("force_eager"):
            results.append(ranks.call_block(block, config, x).double())
    # vLLM rounds its scores to bf16 here, and breaks ties in its own way.
    is_same = (routes[0] == routes[1]).all(1)
    assert is_same.sum() >= 56
    theirs, ours = (result[is_same] for result in results)
    assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max() < 2**-6


@slow
@pytest.mark.parametrize(
    ("owner", "changes", "cause"),
    [
        (DEEPSEEK, V3 | dict(scoring_func="softmax"), "scoring is softmax with a bias"),
        (DEEPSEEK, V3 | dict(n_group=3), "3 experts of 2 groups in 3"),
        (DEEPSEEK, V3 | dict(n_group=8, topk_group=1), "3 experts of 1 groups in 8"),
        (f"{OLD}.qwen3_next.Qwen3NextDecoderLayer", dict.fromkeys(QWEN, 0), "fuses a shared"),
    ],
)
def test_an_unusual_router_is_left_to_vllm(folder, log, owner, changes, cause):
    block, _ = built_alone(folder("glm"), owner, changes, is_taken=True)
    assert block.gate.weight.numel() and cause in log[1]


def in_a_subclass(monkeypatch):
    from vllm.model_executor.models import qwen3_moe

    class Changed(qwen3_moe.Qwen3MoeSparseMoeBlock):
        pass

    monkeypatch.setattr(qwen3_moe, "Qwen3MoeSparseMoeBlock", Changed)


@sweep(
    ("name", "count", "change", "cause"),
    [
        ("gpt-oss", 1, None, "does not know a MLPBlock in a TransformerBlock"),
        ("router", 1, in_a_subclass, "does not know a Changed in a Qwen3MoeDecoderLayer"),
        ("router", 1, lambda patch: patch.setattr("vllm.__version__", "0.99.0"), "this release"),
        (
            "router",
            1,
            lambda patch: patch.setenv("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random"),
            "is a RoutingSimulatorRouter",
        ),
        ("fp8-by-tensor", 1, None, "does not read this shared expert from Fp8LinearMethod"),
        ("glm", 4, None, "a rank has 88 columns"),
    ],
    always=1,
)
def test_another_block_is_left_to_vllm(folder, log, monkeypatch, name, count, change, cause):
    from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod

    monkeypatch.setattr(Fp8LinearMethod, "process_weights_after_loading", mock.Mock())
    if change:
        change(monkeypatch)
    with ranks.loaded(configure(folder(name)), count) as model:
        block = blocks(model)[0]
    assert "leaves the router and any shared expert to vLLM" in log[1] and cause in log[1]
    assert "_forward_impl" not in vars(block.experts)
    assert all(p.numel() for n, p in block.named_parameters() if "routed_experts" not in n)


@slow
@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [
        ("modelopt", "tensors", 2),
        ("fp8", "tensors", 2),
        ("compressed", "experts", 2),
        ("glm", "experts", 2),
        ("router", "experts", 4),
    ],
)
def test_each_rank_has_its_part_of_a_block(folder, name, kind, count):
    assert f"{count} as blocks" in ranks.check_ranks(MODELS[name], folder(name), kind, (count,))


@slow
@pytest.mark.parametrize("last", ["_proj", "bias", "gate.weight", "shared_experts"])
def test_a_reload_may_come_in_any_order(folder, last):
    config = configure(folder("glm-nvfp4"))
    with ranks.loaded(config) as model:
        updated = folder("glm-nvfp4", update=2)
        reload_weights(model, config, updated, lambda w: sorted(w, key=lambda p: last in p[0]))
        assert_computes(model, config, "glm-nvfp4", updated)


def without(word):
    return lambda weights: (pair for pair in weights if word not in pair[0])


@slow
def test_a_reload_may_leave_out_the_bias_or_a_whole_block(folder, tmp_path):
    config, bias = configure(folder("glm")), "model.layers.1.mlp.gate.e_score_correction_bias"
    with ranks.loaded(config) as model:
        arrange = lambda weights: without("layers.0.")(without("bias")(weights))  # noqa: E731
        reload_weights(model, config, folder("glm", update=2), arrange)
    first, second = (f"model-0000{number}-of-00003.safetensors" for number in (2, 3))
    mixed = edited(folder("glm", update=2), tmp_path / "model")
    save_file(load_file(folder("glm") / first), mixed / first)
    old_bias = {bias: load_file(folder("glm") / second)[bias]}
    save_file(load_file(folder("glm", update=2) / second) | old_bias, mixed / second)
    assert_computes(model, config, "glm", mixed)


@sweep(
    ("word", "lacking"),
    [(".experts.", "experts"), ("gate.weight", "router"), ("shared_experts.down", "shared down")],
    always=1,
)
def test_a_reload_of_part_of_a_block_is_refused(folder, word, lacking):
    config = configure(folder("glm"))
    with ranks.loaded(config) as model:
        with pytest.raises(moe4.UnsupportedError, match=f"lacks model.layers.0.mlp's {lacking}"):
            reload_weights(model, config, folder("glm", update=2), without(word))
        reload_weights(model, config, folder("glm", update=3))
        assert_computes(model, config, "glm", folder("glm", update=3))


@slow
@pytest.mark.parametrize("part", ["gate.weight", "correction_bias", "shared_experts.up_proj"])
def test_loading_over_a_packed_part_is_refused(folder, part):
    weights = load_file(folder("glm") / "model-00002-of-00003.safetensors")
    refusal = pytest.raises(moe4.UnsupportedError, match="reload_weights")
    with ranks.loaded(configure(folder("glm"))) as model, refusal:
        model.load_weights(pair for pair in weights.items() if part in pair[0])


@slow
def test_with_lora_a_block_is_left_to_vllm(folder):
    config = configure(folder("router"))
    with ranks.loaded(config) as model, mock.patch.object(config, "lora_config", object()):
        layer = model.model.layers[0]
        with pytest.raises(_known_blocks.LeftToVllmError, match="LoRA"):
            _known_blocks.parts_of(layer, layer.mlp, config)


@slow
def test_a_model_starts_from_dummy_weights(folder):
    config = configure(folder("glm"), load_format="dummy")
    with ranks.loaded(config) as model:
        assert ranks.call_block(blocks(model)[0], config, X).isfinite().all()
    assert ranks.routed_experts(model)[0].quant_method.block


@slow
@pytest.mark.parametrize("name", ["modelopt", "fp8", "bf16-beside-nvfp4"])
def test_a_missing_shared_expert_is_refused(folder, tmp_path, name):
    shard = edited(folder(name), tmp_path / "model") / "model-00003-of-00003.safetensors"
    save_file(dict(without("shared_expert.up_proj")(load_file(shard).items())), shard)
    message = "layers.1.mlp.shared_expert.gate_up_proj.weight.* is NaN, or missing"
    with pytest.raises(moe4.FileContentError, match=message), ranks.loaded(configure(shard.parent)):
        pass


@sweep("name", ["modelopt", "glm"], always=-1)
def test_compiled_code_calls_the_block_and_has_a_cache_of_its_own(folder, monkeypatch, name):
    from vllm.compilation.caching import aot_compile_hash_factors
    from vllm.forward_context import set_forward_context

    _block.watch_for_blocks()
    monkeypatch.setattr(_block, "_taken_names", set())
    config = configure(folder(name))
    before = aot_compile_hash_factors(config)[0]
    with monkeypatch.context() as patch:
        runner = importlib.import_module("vllm.model_executor.layers.fused_moe.runner.moe_runner")
        on_gpu = mock.Mock(is_cpu=lambda: False, is_tpu=lambda: False)
        patch.setattr(runner, "current_platform", on_gpu)
        with ranks.loaded(config) as model:
            block = blocks(model)[0]
    assert aot_compile_hash_factors(config)[0] != before
    assert block.experts._forward_entry is torch.ops.vllm.moe_forward

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    oracle = models.oracle(MODELS[name], folder(name), 0)
    with set_forward_context(None, config), torch.no_grad():
        for x in (X[:9].clone(), X[:4].clone()):
            assert same_bits(compiled(x), oracle.block(x))


def command(*arguments):
    return subprocess.run([FOLDER / "moe4", *map(str, arguments)], capture_output=True)


@slow
def test_a_capture_has_the_blocks_routes(folder, tmp_path):
    config = configure(folder("glm"))
    with ranks.loaded(config) as model, moe4.capture(model, tmp_path):
        for block in blocks(model):
            ranks.call_block(block, config, X)
    assert not ranks.routed_experts(model)[0].quant_method.block.watchers
    seen = load_file(tmp_path / "layer_1.safetensors")
    expected = moe4.Checkpoint(folder("glm")).layer(1).trace(X)
    assert all(same_bits(seen[stage], expected[stage]) for stage in ("ids", "weights", "y"))
    assert command("judge", folder("glm"), "--candidate", tmp_path).returncode == 0


@sweep("name", MODELS, always=-1)
def test_the_audit_recomputes_a_block_and_saves_it(folder, tmp_path, name):
    config = configure(folder(name), {"moe4_audit": str(tmp_path)})
    with ranks.loaded(config) as model:
        block = blocks(model)[0]
    method = block.experts.routed_experts.quant_method
    audit = method._audit
    audit.stop()
    y = ranks.call_block(block, config, X)
    audit.check_next()
    assert (audit.checked, audit.differing) == (1, 0)

    ids, weights = method.layer.route(X)
    method.probe.offer(X, None, None, method.layer.block(X, (ids + 1) % 8, weights))
    audit.check_next()
    (case,) = tmp_path.iterdir()
    source = (case / "checkpoint", "--layer", 0, "--input", case / "input.safetensors")
    source += ("--variant", MODELS[name].variant)
    assert command("explain", *source, "--token", 0, "--channel", 7).returncode == 0
    saved = moe4.Checkpoint(case / "checkpoint").layer(0, variant=MODELS[name].variant)
    again = saved.block(**load_file(case / "input.safetensors"))
    assert same_bits(again, load_file(case / "oracle.safetensors")["y"])
    assert (again == y).all(1).any()
