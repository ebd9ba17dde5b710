"""The vLLM plugin, on vLLM's own configs, models and loaders, with the oracle for its device."""

import copy
import functools
import importlib.metadata
import inspect
import json
import pickle
import subprocess
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import moe4
from moe4._library import FOLDER
from support import same_bits
from vllm_support import activations, edited, layouts, models, ranks, reload_weights

MODELS = {name: replace(model.tiny(), update=1) for name, model in models.COMPARED.items()}
del MODELS["qwen3-shared"]  # test_vllm_block.py has it
MODELS["gpt-oss-bf16"] = replace(MODELS["gpt-oss"], layout="bf16")
for layout in layouts.LAYOUTS.keys() - {model.layout for model in MODELS.values()}:
    MODELS[layout] = replace(MODELS["qwen3-modelopt"], layout=layout).tiny()
NARROW = "fp8_narrow"
EXPERTS_ONLY = {"additional_config": {"moe4_block": False}}
QWEN = "qwen3-modelopt"


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    @functools.cache
    def write(name, update=1):
        model = replace(MODELS[name], update=update)
        return models.write(model, tmp_path_factory.mktemp(name) / "model")

    return write


def load(path, **options):
    with ranks.loaded(ranks.configure(path, **options)) as model:
        return model


def assert_computes(model, name, path):
    call = ranks.random_call(MODELS[name])
    for number, module in enumerate(ranks.routed_experts(model)):
        expected = models.oracle(MODELS[name], path, number).forward(*call)
        assert same_bits(ranks.call(module, *call), expected)
    assert number == 1


def test_vllm_finds_the_plugin():
    if FOLDER.name != "_native":
        pytest.skip("moe4 is not installed: `make test-vllm` installs it")
    (entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="moe4")
    assert entry.load() is moe4.vllm.register


@pytest.mark.parametrize("name", [*sorted(MODELS.keys() & models.COMPARED), "gptq", "awq"])
def test_the_checkpoint_keeps_its_own_config_but_not_its_compiled_code(folder, name):
    from vllm.compilation.caching import aot_compile_hash_factors

    stock = ranks.configure(folder(name), quantization=None)
    asked = ranks.configure(folder(name))
    assert "moe4" not in str(stock.model_config.hf_config) + str(stock.model_config.quantization)
    assert aot_compile_hash_factors(asked) != aot_compile_hash_factors(stock)
    ours = asked.quant_config
    for config in (ours, pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
        assert type(config).get_quant_method is moe4.vllm._config.Config.get_quant_method
        if own := stock.quant_config:
            assert type(own).__module__.startswith("vllm.")
            assert isinstance(config, type(own)) and config.get_name() == own.get_name()
            assert vars(config).keys() == vars(own).keys()


@pytest.mark.parametrize("name", sorted(MODELS.keys() - {NARROW, "fp8_mxfp4"}))
def test_a_model_has_the_oracles_bits_also_after_a_reload(folder, name):
    config = ranks.configure(folder(name))
    with ranks.loaded(config) as model:
        assert_computes(model, name, folder(name))
        modules = ranks.routed_experts(model)
        layers = [module.quant_method.layer for module in modules]
        assert not any(p.numel() for n, p in modules[0].named_parameters() if n.startswith("w"))

    reload_weights(model, config, folder(name, update=2))
    assert [module.quant_method.layer for module in modules] == layers  # graphs hold these
    assert_computes(model, name, folder(name, update=2))


def test_a_reload_keeps_a_ranks_whole_blocks(folder):
    config = ranks.configure(folder("qwen3-fp8"))
    call = ranks.random_call(MODELS["qwen3-fp8"])
    with ranks.loaded(ranks.configure(folder("qwen3-fp8", update=2)), 2, 1) as updated:
        expected = ranks.call(ranks.routed_experts(updated)[1], *call)
    with ranks.loaded(config, 2, 1) as model:
        reload_weights(model, config, folder("qwen3-fp8", update=2))
    assert same_bits(ranks.call(ranks.routed_experts(model)[1], *call), expected)


def test_loading_over_packed_weights_is_refused(folder):
    weights = load_file(folder(QWEN) / "model-00002-of-00003.safetensors")
    with pytest.raises(moe4.UnsupportedError, match="reload_weights"):
        load(folder(QWEN)).load_weights(weights.items())


@pytest.mark.parametrize(
    ("name", "kind", "counts"),
    [
        ("gemma4", "tensors", (2, 4, 8)),
        ("gpt-oss", "tensors", (8,)),
        ("glm4-bf16", "tensors", (4,)),
        ("qwen3-compressed", "tensors", (4,)),
        ("qwen3-fp8", "tensors", (2, 4, 8)),
        ("compressed_fp8_block", "tensors", (2,)),
        ("compressed_fp8_channel", "tensors", (4,)),
        ("modelopt_fp8", "tensors", (4,)),
        ("modelopt_mxfp8", "tensors", (4,)),
        ("compressed_mxfp4_fp8", "tensors", (2,)),
        ("compressed_int4_zeros", "tensors", (4,)),
        ("compressed_int8", "tensors", (8,)),
        ("gptq", "tensors", (4,)),
        ("awq", "tensors", (4,)),
        ("compressed_fp8_static", "experts", (2,)),
        ("gpt-oss", "experts", (2,)),
        (QWEN, "experts", (4, 8)),
    ],
)
def test_each_rank_has_its_part(folder, name, kind, counts):
    ranks.check_ranks(MODELS[name], folder(name), kind, counts)


def test_modelopt_may_describe_itself_in_its_own_file(folder, tmp_path):
    path = edited(folder(QWEN), tmp_path / "model", quantization_config=None)
    stated = dict(
        quant_algo="NVFP4",
        kv_cache_quant_algo=None,
        group_size=16,
        exclude_modules=["lm_head", "*attn*", "*.gate"],
    )
    description = {"producer": {"name": "modelopt"}, "quantization": stated}
    (path / "hf_quant_config.json").write_text(json.dumps(description))
    assert_computes(load(path), QWEN, folder(QWEN))


def assert_first_layer(path, name, banks, variant):
    call, module = ranks.random_call(MODELS[name]), ranks.routed_experts(load(path))[0]
    oracle = moe4.Layer(*(moe4.Bank(**bank) for bank in banks), variant=variant)
    assert same_bits(ranks.call(module, *call), oracle.forward(*call))


def test_mxfp4_under_a_config_of_fp8_has_fp8_activations(folder):
    banks = models.first_banks(MODELS["fp8_mxfp4"])
    assert_first_layer(folder("fp8_mxfp4"), "fp8_mxfp4", banks, "w4a8")


def test_the_largest_static_scale_serves_every_expert(folder, tmp_path):
    shard = edited(folder("fp8_static"), tmp_path / "model") / "model-00002-of-00003.safetensors"
    tensors, banks = load_file(shard), models.first_banks(MODELS["fp8_static"])
    for projection in ("gate", "down"):
        tensors[f"model.layers.0.mlp.experts.3.{projection}_proj.input_scale"] *= 1.5
    for bank in banks:
        bank["input_scales"] *= 1.5
    save_file(tensors, shard)
    assert_first_layer(shard.parent, "fp8_static", banks, "w8a8")


@pytest.mark.parametrize("scale", [0, float("inf")])
def test_an_unsound_static_scale_is_refused_by_name(folder, tmp_path, scale):
    shard = edited(folder("fp8_static"), tmp_path / "model") / "model-00002-of-00003.safetensors"
    tensors = load_file(shard)
    tensors["model.layers.0.mlp.experts.3.down_proj.input_scale"].fill_(scale)
    save_file(tensors, shard)
    with pytest.raises(moe4.FileContentError, match="w2_input_scale of this rank's expert 3"):
        assert_first_layer(shard.parent, "fp8_static", None, "w8a8")


def test_where_the_recipe_is_refused_activations_stay_bf16_with_a_warning(folder, monkeypatch):
    from moe4.vllm import _support

    warnings = []
    monkeypatch.setattr(_support.logger, "warning_once", lambda *words: warnings.append(words))
    assert_first_layer(folder(NARROW), NARROW, models.first_banks(MODELS[NARROW]), "w4a16")
    assert "activations in bf16" in warnings[0][0] and "w8a8" in warnings[0][1]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3-fp8", dict(weight_block_size=[96, 96]), "FP8 blocks of 96 by 96"),
        ("gptq", dict(group_size=16), "integers of 4 bits in groups of 16"),
        ("gptq", dict(desc_act=True), "desc_act"),
        ("modelopt_fp8", dict(quant_algo="FP8_PB_WO"), "ModelOpt's FP8_PB_WO"),
    ],
)
def test_a_layout_is_refused_by_name(folder, tmp_path, name, changes, message):
    stated = json.loads((folder(name) / "config.json").read_text())["quantization_config"]
    with pytest.raises((moe4.UnsupportedError, ValueError), match=message):
        load(edited(folder(name), tmp_path / "model", quantization_config=stated | changes))


def test_a_bias_that_the_model_would_drop_is_refused(folder):
    config = ranks.configure(folder("gptq"), load_format="dummy")
    with ranks.loaded(config) as model:
        module = ranks.routed_experts(model)[0]
    loader = module.quant_method._shard.loader(module.weight_loader)
    with pytest.raises(moe4.UnsupportedError, match="w2_bias is not zero"):
        loader(None, torch.ones(128), "experts.w2_bias", "w2", 0)


def test_batch_invariant_mode_needs_no_stock_kernel(folder, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert_computes(load(folder("gpt-oss")), "gpt-oss", folder("gpt-oss"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(dtype="float16"), "torch.float16 activations: pass --dtype bfloat16"),
        (dict(moe_backend="marlin"), "--moe-backend marlin"),
        (dict(enable_lora=True), "LoRA"),
        (dict(cpu_offload_gb=1), "--cpu-offload-gb"),
        (dict(additional_config={"moe4_adit": "x"}), "has moe4_adit"),
        (dict(additional_config={"moe4_block": "no"}), "moe4_block is 'no'"),
        (dict(additional_config={"moe4_audit_rate": 1}), "moe4_audit is None"),
        (dict(additional_config={"moe4_audit": "x", "moe4_audit_rate": 0}), "rate is 0"),
        (dict(additional_config={"moe4_audit": "/dev/null/x"}), "/dev/null/x: Not a directory"),
    ],
)
def test_an_option_is_refused_by_name(folder, options, message):
    with pytest.raises(moe4.Error, match=message):
        load(folder(QWEN), **options)


INT8_ACTIVATIONS = layouts.quantization_config(layouts.LAYOUTS["compressed_fp8_channel"], 2)
for part in ("weights", "input_activations"):
    INT8_ACTIVATIONS["config_groups"]["group_0"][part]["type"] = "int"
INT8_ACTIVATIONS["format"] = "int-quantized"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            dict(quantization_config=INT8_ACTIVATIONS),
            "layers.0.mlp.experts: .* the format of CompressedTensorsW8A8Int8MoEMethod",
        ),
        (
            dict(model_type="qwen3", architectures=["Qwen3ForCausalLM"], quantization_config=None),
            "no RoutedExperts",
        ),
    ],
)
def test_a_model_is_refused_by_name(folder, tmp_path, changes, message):
    with pytest.raises(moe4.UnsupportedError, match=message):
        load(edited(folder(QWEN), tmp_path / "m", **changes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(activation="relu2"), "the activation relu2$"),
        (dict(activation="gelu", swiglu_limit=10.0), "the activation gelu with swiglu_limit 10.0"),
        (dict(swiglu_limit=7.0, swiglu_alpha=1.5), "silu with swiglu_limit 7.0, swiglu_alpha 1.5"),
        (dict(activation="swigluoai_uninterleave"), "with swiglu_limit None"),
        (dict(has_bias=True), "biases that ModelOptNvFp4FusedMoE does not load"),
    ],
)
def test_an_activation_is_refused_by_name(folder, tmp_path, options, message):
    with pytest.raises(moe4.UnsupportedError, match=message):
        load(edited(folder(QWEN), tmp_path / "model", **{activations.KEY: options}))


def vllms_activation(options):
    """Its own definition in PyTorch, of gate and up side by side."""
    from vllm.model_executor.layers import activation as theirs

    name, limit = options.get("activation"), options.get("swiglu_limit")
    if name == "gelu":
        return theirs.GeluAndMul()
    if name == "swiglustep":
        return theirs.SwigluStepAndMul(limit)
    if name == "situ":
        caps = (options["activation_situ_beta"], options.get("activation_situ_linear_beta"))
        return theirs.SituAndMul(*caps)
    constants = (options.get("swiglu_alpha", 1.0), options.get("swiglu_beta", 0.0))
    return theirs.SiluAndMulWithClamp(limit, *constants)


@pytest.mark.parametrize("name", activations.ACTIVATIONS)
def test_an_activation_is_vllms_and_has_the_oracles_bits(tmp_path, name):
    from vllm.model_executor.layers import activation as theirs

    if "situ" in name and not hasattr(theirs, "SituAndMul"):
        pytest.skip("this release has no situ")
    model = models.CHECKED.get(f"activation-{name}", MODELS[QWEN])
    model = replace(model, activation=name).tiny()
    path, call = models.write(model, tmp_path / "model"), ranks.random_call(model)
    with ranks.loaded(ranks.configure(path)) as built:
        module = ranks.routed_experts(built)[1]
        definition = vllms_activation(activations.ACTIVATIONS[name].vllm).forward_native
    assert same_bits(ranks.call(module, *call), models.oracle(model, path, 1).forward(*call))

    stages = module.quant_method.layer.trace(*call)
    g, u, h = (stages[stage].flatten(0, 1).float() for stage in "guh")
    assert (g > 1).float().mean() > 0.05 and (u.abs() > 1.5).float().mean() > 0.05
    torch.testing.assert_close(h, definition(torch.cat([g, u], 1)), rtol=2**-6, atol=2**-9)


def test_deepseek_v4s_own_block_gets_its_clamp_and_fp8_activations(folder, tmp_path):
    """Its attention needs a GPU, so the block is built alone, and loaded as its model loads it."""
    from vllm.models.deepseek_v4.nvidia.model import DeepseekV4MoE

    from moe4.vllm._routes import RouteHook

    model = MODELS["fp8_mxfp4"]
    stated = json.loads((folder("fp8_mxfp4") / "config.json").read_text())["quantization_config"]
    del stated["store_dtype"]
    changes = dict(n_routed_experts=model.experts, n_shared_experts=None, num_hash_layers=1)
    changes |= dict(swiglu_limit=0.75, expert_dtype="fp4", quantization_config=stated)
    config = ranks.configure(edited(folder("fp8_mxfp4"), tmp_path / "model", **changes))
    config.model_config.hf_config.model_type = "deepseek_v4"
    ours = moe4.vllm._config.Config
    ours.override_quantization_method(stated, "moe4", hf_config=config.model_config.hf_config)
    config.quant_config = ours.from_config(config.model_config.hf_config.quantization_config)
    assert config.quant_config.get_name() == "deepseek_v4_fp8"

    banks = models.first_banks(model)
    with ranks.alone(config):
        named = inspect.signature(DeepseekV4MoE).parameters.keys() & {"num_hash_layers"}
        block = DeepseekV4MoE(config, "model.layers.0.ffn", **dict.fromkeys(named, 1))
        (module,) = ranks.routed_experts(block)
        for shard, bank in zip(("w1", "w3", "w2"), banks, strict=True):
            for piece, suffix in (("weights", "weight"), ("scales", "weight_scale")):
                name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
                stored = getattr(module, name)
                for expert, tensor in enumerate(bank[piece]):
                    stored.weight_loader(stored, tensor, name, shard_id=shard, expert_id=expert)
        module.quant_method.process_weights_after_loading(module)
    options = dict(variant="w4a8", activation="clamped_silu", activation_limit=0.75)
    oracle = moe4.Layer(*(moe4.Bank(**bank) for bank in banks), **options)
    call = ranks.random_call(model)
    assert same_bits(ranks.call(module, *call), oracle.forward(*call))

    seen, token_ids = {}, torch.arange(len(call[0]))
    block.experts.forward = lambda hidden_states, **rest: hidden_states
    hook = RouteHook(block.experts, seen.__setitem__)
    block(call[0], token_ids)
    hook.remove()
    assert torch.equal(seen["token_ids"], token_ids.int())


@pytest.mark.parametrize(
    "name", [QWEN, "glm4-bf16", "qwen3-fp8", "fp8_static", "modelopt_mxfp8", "awq"]
)
def test_a_missing_expert_is_refused(folder, tmp_path, name):
    shard = edited(folder(name), tmp_path / "model") / "model-00003-of-00003.safetensors"
    kept = {key: value for key, value in load_file(shard).items() if ".5.up_proj" not in key}
    save_file(kept, shard)
    with pytest.raises(moe4.FileContentError, match="layers.1.mlp.experts: w13_.* expert 5 is NaN"):
        load(shard.parent)


def test_an_untested_release_is_named(folder, monkeypatch):
    from moe4.vllm import _support

    warnings = []
    monkeypatch.setattr(_support.logger, "warning_once", lambda *words: warnings.append(words))
    load(folder(QWEN))
    assert not warnings
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    load(folder(QWEN))
    assert "0.99.0" in warnings[0]


def test_compiled_code_calls_the_layer_and_the_shared_expert(folder):
    from vllm.forward_context import set_forward_context

    config = ranks.configure(folder("glm4-bf16"), **EXPERTS_ONLY)
    with ranks.loaded(config) as model, set_forward_context(None, config), torch.no_grad():
        block = model.model.layers[0].mlp
        block.experts._forward_entry = torch.ops.vllm.moe_forward_shared  # as on a GPU
        block.experts.router.select_experts = lambda hidden_states, **rest: (weights, ids)
        compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
        for tokens in (9, 4):
            x, ids, weights = ranks.random_call(MODELS["glm4-bf16"], tokens)
            routed = moe4.Checkpoint(folder("glm4-bf16")).layer(0).forward(x, ids, weights)
            scaled = routed * block.experts.routed_scaling_factor
            assert same_bits(compiled(x), scaled + block.shared_experts(x))


@pytest.mark.parametrize("is_monolithic", [False, True])
def test_capture_has_the_routes(folder, tmp_path, monkeypatch, is_monolithic):
    from vllm.forward_context import set_forward_context

    from moe4.testing import assert_matches

    config = ranks.configure(folder("glm4-bf16"), **EXPERTS_ONLY)
    x, _, _ = ranks.random_call(MODELS["glm4-bf16"], 32)
    with ranks.loaded(config) as model, set_forward_context(None, config), torch.no_grad():
        for runner in (layer.mlp.experts for layer in model.model.layers if is_monolithic):
            method = runner.routed_experts.quant_method

            def route_and_apply(layer, x, router_logits, runner=runner, method=method, **rest):
                return method.apply(layer, x, *runner.router.select_experts(x, router_logits))

            monkeypatch.setattr(type(method), "is_monolithic", True)
            method.apply_monolithic = route_and_apply
        with moe4.capture(model, tmp_path), torch.compiler.set_stance("force_eager"):
            for layer in model.model.layers:
                layer.mlp(x)
    assert "forward_modular" not in vars(ranks.routed_experts(model)[0])
    seen = load_file(tmp_path / "layer_1.safetensors")
    oracle = moe4.Checkpoint(folder("glm4-bf16")).layer(1)
    assert_matches(seen["y"], oracle, seen["x"], ids=seen["ids"], weights=seen["weights"])
    if not is_monolithic:
        routed = oracle.forward(seen["kernel_x"], seen["ids"], seen["kernel_weights"])
        assert same_bits(seen["kernel_y"], routed)


def test_the_judge_passes_a_capture_of_fp8_experts(folder, tmp_path):
    from vllm.forward_context import set_forward_context

    config = ranks.configure(folder("qwen3-fp8"), **EXPERTS_ONLY)
    x, ids, weights = ranks.random_call(MODELS["qwen3-fp8"], 32)
    with (
        ranks.loaded(config) as model,
        set_forward_context(None, config),
        torch.no_grad(),
        moe4.capture(model, tmp_path),
        torch.compiler.set_stance("force_eager"),
    ):
        for layer in model.model.layers:
            # vLLM's softmax router has no kernel for the CPU.
            layer.mlp.experts.router.select_experts = lambda *given, **named: (weights, ids)
            layer.mlp(x)
    seen = load_file(tmp_path / "layer_1.safetensors")
    oracle = moe4.Checkpoint(folder("qwen3-fp8")).layer(1, variant="w8a8")
    assert same_bits(seen["y"], oracle.forward(seen["x"], seen["ids"], seen["weights"]))
    command = [FOLDER / "moe4", "judge", folder("qwen3-fp8"), "--candidate", tmp_path]
    subprocess.run([*command, "--trust-routes"], check=True)
