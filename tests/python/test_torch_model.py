import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import moe4
from moe4.torch import load_model
from torch_support import (
    MODELS,
    assert_captures_are_the_oracles,
    assert_same_bits,
    relative_error,
)

PROMPT = torch.tensor([[5, 9, 17, 3, 28, 11, 20, 7]])
GREEDY = {"do_sample": False, "min_new_tokens": 6, "max_new_tokens": 6}
ATTENTION = "model.layers.0.self_attn.o_proj."
KEYS = "model.layers.0.self_attn.k_proj."
FAMILIES = [
    *("gemma4", "gemma4_text", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text"),
    *("mixtral", "olmoe", "granitemoe", "granitemoeshared", "granitemoehybrid", "deepseek_v3"),
    *("glm4_moe", "nemotron_h", "gpt_oss", "llama4", "llama4_text"),
]


@pytest.fixture
def build(root, monkeypatch):
    monkeypatch.syspath_prepend(root)
    from scripts.fixtures.tiny_models import build

    return build


@pytest.fixture
def edited(data, tmp_path):
    """A copy of a model, in which a tensor of None is left out."""

    def edit(name, changes, **settings):
        folder = shutil.copytree(data / "models" / name / "checkpoint", tmp_path / name)
        tensors = load_file(data / "models" / name / "checkpoint" / "model.safetensors") | changes
        save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | settings))
        return folder

    return edit


@pytest.mark.parametrize("name", MODELS)
def test_generates_with_the_oracles_bits_in_every_block(data, device, tmp_path, name):
    checkpoint = data / "models" / name / "checkpoint"
    model = load_model(checkpoint, device=device)
    with moe4.capture(model, tmp_path):
        tokens = model.generate(PROMPT.to(device), **GREEDY)
    assert tokens.shape == (1, 14)
    assert len(load_file(tmp_path / "layer_0.safetensors")["y"]) == 13
    assert_captures_are_the_oracles(checkpoint, tmp_path, device)
    assert not [key for key in model.state_dict() if ".experts." in key]


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_the_tool_that_quantized_it(data, device, name):
    model = load_model(data / "models" / name / "checkpoint", device=device)
    expected = load_file(data / "models" / name / "expected.safetensors")
    logits = model(expected.pop("input_ids")[None].to(device)).logits[0]
    assert relative_error(logits, expected.pop("logits")) < 0.03
    ((key, weight),) = expected.items()
    assert torch.equal(model.get_parameter(key).cpu(), weight)


@pytest.mark.parametrize(
    ("family", "changes"),
    [*((family, {}) for family in FAMILIES), ("nemotron_h", {"moe_latent_size": 32})],
)
def test_stands_in_for_the_block_of_every_family(build, tmp_path, family, changes):
    # With every expert chosen, no near tie of a router can part the two.
    original = build(family, (4, 4, 64, 32), **changes).requires_grad_(False)
    for name, parameter in original.named_parameters():
        if name.endswith("q_norm.weight"):
            parameter.mul_(0.1)  # Gemma's attention is otherwise sharp enough to amplify roundings
    original.save_pretrained(tmp_path / "model")
    model = load_model(tmp_path / "model")
    with moe4.capture(model, tmp_path / "captured"):
        logits = model(PROMPT, use_cache=False).logits
    assert_captures_are_the_oracles(tmp_path / "model", tmp_path / "captured")
    assert relative_error(logits, original.float()(PROMPT, use_cache=False).logits) < 0.03


@pytest.mark.parametrize("model_type", ["deepseek_v4", "ernie4_5_moe", "laguna", "minimax_m2"])
def test_stands_in_for_blocks_with_steps_of_their_own(build, tmp_path, model_type):
    """Token ids, a router with a child, a factor after the experts, a bias beside the router."""
    from scripts.fixtures import all_models

    original = all_models.build(model_type)
    original.save_pretrained(tmp_path / "model")
    model = load_model(tmp_path / "model")
    for name, module in model.named_modules():
        if name.endswith("norm"):
            module.bfloat16()  # transformers 5.17 keeps DeepSeek-V4's in f32, and then fails
    with moe4.capture(model, tmp_path / "captured"):
        logits = all_models.logits_of(model)
    assert relative_error(logits, all_models.logits_of(original.float())) < 0.03
    assert_captures_are_the_oracles(tmp_path / "model", tmp_path / "captured")


@pytest.mark.parametrize("name", ["qwen3_5_mlx", "deepseek_v3_mlx"])
def test_agrees_with_mlx_on_its_conversions(data, device, name):
    model = load_model(data / "models" / name / "checkpoint", device=device)
    expected = load_file(data / "models" / name / "expected.safetensors")
    logits = model(expected["input_ids"][None].to(device), use_cache=False).logits[0]
    assert relative_error(logits, expected["logits"]) < 0.04  # both round to bf16


def test_refuses_a_conversion_that_it_cannot_undo(edited):
    folder = edited("deepseek_v3_mlx", {}, model_type="axk2", architectures=None)
    with pytest.raises(moe4.UnsupportedError, match="mlx-lm's conversion of model_type 'axk2'"):
        load_model(folder)


def test_like_keeps_the_rest_of_a_model_that_transformers_knows(build, tmp_path):
    build("qwen2_moe", (4, 4, 64, 32)).save_pretrained(tmp_path)
    model = load_model(tmp_path, like="qwen3_next")
    assert type(model) is transformers.Qwen2MoeForCausalLM
    assert_same_bits(model(PROMPT).logits, load_model(tmp_path)(PROMPT).logits)


def test_like_builds_a_model_that_transformers_does_not_know(data, edited):
    wanted = load_model(data / "models" / MODELS[0] / "checkpoint")(PROMPT).logits
    model = load_model(edited(MODELS[0], {}, model_type="novel"), like="qwen3_moe")
    assert_same_bits(model(PROMPT).logits, wanted)


@pytest.mark.parametrize(
    ("old", "new"), [(".experts.", ".moe.experts."), ("language_model.", "language_model." * 3)]
)
def test_takes_every_name_that_the_library_takes(data, edited, old, new):
    folder = edited("gemma4_compressed", {})
    wanted = load_model(folder)(PROMPT).logits
    tensors = load_file(data / "models" / "gemma4_compressed" / "checkpoint" / "model.safetensors")
    renamed = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    assert renamed.keys() != tensors.keys()
    save_file(renamed, folder / "model.safetensors")
    assert_same_bits(load_model(folder)(PROMPT).logits, wanted)


def test_reads_configs_with_a_bom(edited):
    folder = edited(MODELS[0], {})
    wanted = load_model(folder)(PROMPT).logits
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}', encoding="utf-8-sig")
    model = load_model(folder)
    assert_same_bits(model(PROMPT).logits, wanted)
    assert model.generation_config.eos_token_id == 7


def test_ignores_the_offsets_of_a_quantized_cache(data, edited):
    wanted = load_model(data / "models" / MODELS[0] / "checkpoint")(PROMPT).logits
    offsets = {f"model.layers.0.self_attn.{p}_proj.{p}_bias": torch.ones(64) for p in "kv"}
    assert_same_bits(load_model(edited(MODELS[0], offsets))(PROMPT).logits, wanted)


@pytest.mark.parametrize("tensor", ["weight", "e_score_correction_bias"])
def test_keeps_all_bits_of_a_router_in_f32(build, tmp_path, tensor):
    """Expert 1 wins by less than bf16 can show, and expert 0 would win the tie."""
    build("glm4_moe", (2, 1, 64, 32)).save_pretrained(tmp_path / "model")
    path = tmp_path / "model" / "model.safetensors"
    router = {"weight": torch.full((2, 64), 2.0**-6), "e_score_correction_bias": torch.ones(2)}
    router[tensor][1] *= 1 + 2**-9
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    save_file(tensors | {f"model.layers.1.mlp.gate.{n}": t for n, t in router.items()}, path)
    model = load_model(tmp_path / "model")
    with moe4.capture(model, tmp_path):
        model.model.layers[1].mlp(torch.ones(1, 1, 64, dtype=torch.bfloat16))
    assert load_file(tmp_path / "layer_1.safetensors")["ids"].tolist() == [[1]]


def test_compiles_without_a_break(data, device):
    model = load_model(data / "models" / MODELS[0] / "checkpoint", device=device)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with torch.no_grad():
        logits = [each(PROMPT.to(device), use_cache=False).logits for each in (compiled, model)]
    assert relative_error(*logits) < 0.03  # a traced model may take another attention kernel


@pytest.mark.gpu
def test_generates_in_the_compilers_cuda_graphs(data):
    model = load_model(data / "models" / MODELS[0] / "checkpoint", device="cuda")
    options = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    settings = transformers.CompileConfig(fullgraph=True)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    result = model.generate(
        PROMPT.cuda(), cache_implementation="static", compile_config=settings, **options
    )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    wanted = model(result.sequences[:, :-1]).logits[0, -6:]
    errors = [relative_error(*pair) for pair in zip(torch.cat(result.logits), wanted, strict=True)]
    assert sorted(errors)[-2] < 0.03  # fused roundings may tip one near tie of a router


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_gives_the_routers_logits(build, tmp_path, family):
    build(family, (4, 2, 64, 32), mlp_only_layers=[]).save_pretrained(tmp_path)
    logits = load_model(tmp_path).model(PROMPT, output_router_logits=True).router_logits
    assert [(each.shape, each.dtype) for each in logits] == [((8, 4), torch.float32)] * 2


def test_reads_shards(data, edited):
    folder = edited(MODELS[0], {})
    wanted = load_model(folder)(PROMPT).logits
    tensors = load_file((folder / "model.safetensors").rename(folder / "whole"))
    places = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({n: t for n, t in tensors.items() if places[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same_bits(load_model(folder)(PROMPT).logits, wanted)


def test_takes_the_files_that_the_library_takes(data, edited):
    folder = edited(MODELS[0], {})
    wanted = load_model(folder)(PROMPT).logits
    save_file({"other": torch.zeros(1)}, folder / "consolidated.safetensors")
    assert_same_bits(load_model(folder)(PROMPT).logits, wanted)
    stale = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(stale))
    assert_same_bits(load_model(folder)(PROMPT).logits, wanted)


@pytest.fixture
def with_keys_from(build, data, tmp_path):
    """A plain model, one of whose linears is an expert's gate as a real tool quantized it."""

    def make(layout, **changes):
        source = data / "layouts" / layout
        wanted = load_file(source / "expected.safetensors")["gate"][0].bfloat16()
        model = build("qwen3_moe", (2, 1, wanted.shape[1], 32), head_dim=len(wanted) // 2)
        config = json.loads((source / "checkpoint" / "config.json").read_text())
        model.config.quantization_config = config["quantization_config"]
        model.config.save_pretrained(tmp_path)
        gate = re.compile(r".*experts\.0\.(gate_proj|w1)\.")
        stored = load_file(source / "checkpoint" / "model.safetensors")
        pieces = {gate.sub("", name): t for name, t in stored.items() if gate.match(name)}
        tensors = model.state_dict()
        tensors |= {KEYS + n: t for n, t in ({"weight": None} | pieces | changes).items()}
        save_file(
            {n: t for n, t in tensors.items() if t is not None}, tmp_path / "model.safetensors"
        )
        return tmp_path, wanted

    return make


@pytest.mark.parametrize(
    "layout",
    [
        *("gptq", "gptq_v2", "awq", "fp8_block", "fp8_tensor", "fp8_mxfp4"),
        *(f"compressed_{kind}" for kind in ("int4", "integers", "mxfp4", "fp8", "mxfp8")),
        *(f"modelopt_{kind}" for kind in ("int4", "mxfp4", "w4a8", "fp8_rows", "fp8_blocks")),
    ],
)
def test_dequantizes_attention_as_its_tool_does(with_keys_from, layout):
    folder, wanted = with_keys_from(layout)
    assert torch.equal(load_model(folder).get_parameter(KEYS + "weight"), wanted)


def test_drops_only_a_bias_of_zeros(with_keys_from):
    load_model(with_keys_from("gptq", bias=torch.zeros(32))[0])
    with pytest.raises(moe4.Error, match="nothing reads .*k_proj.bias"):
        load_model(with_keys_from("gptq", bias=torch.ones(32))[0])


@pytest.mark.parametrize(
    ("layout", "name", "tensor", "message"),
    [
        ("gptq", "g_idx", torch.arange(64).int() % 2, "puts column 1 in group 1"),
        ("gptq", "qzeros", None, "is missing"),
        ("gptq", "weight", torch.ones(32, 64), "is there beside"),
        ("compressed_int4", "weight_shape", torch.tensor([32, -1]), "does not give"),
        ("fp8_block", "weight", torch.full((32, 64), torch.nan).to(torch.float8_e4m3fn), "is not"),
        ("fp8_block", "weight_scale_inv", torch.ones(1, 2), "has shape"),
    ],
)
def test_refuses_attention_by_the_tensors_name(with_keys_from, layout, name, tensor, message):
    with pytest.raises(moe4.Error, match=f"k_proj.{name}' {message}"):
        load_model(with_keys_from(layout, **{name: tensor})[0])


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.stray", torch.zeros(1), "nothing reads 'model.stray'"),
        (ATTENTION + "pre_quant_scale", torch.ones(64), "nothing reads .*pre_quant_scale"),
        ("model.layers.0.mlp.experts.1.up_proj.bias", torch.ones(32), "up_proj.bias"),
        ("model.layers.0.mlp.stray", torch.ones(1), "mlp.stray"),
        ("model.layers.0.mlp.gate.weight", None, "mlp.gate"),
        ("model.norm.weight", None, "lacks 'model.norm.weight'"),
        ("model.norm.weight", torch.ones(3), "shape of 'model.norm.weight'"),
        (ATTENTION + "weight_scale", None, "o_proj.weight_scale' is missing"),
        (ATTENTION + "weight_scale_2", None, "o_proj.weight_scale_2' is missing"),
        (ATTENTION + "weight_scale_2", torch.tensor(0.0), "scale_2' gives the global scale 0"),
        (ATTENTION + "weight", torch.ones(64, 64).char(), "o_proj.weight' is torch.int8"),
        (ATTENTION + "weight_scale_2", torch.tensor(torch.nan), "weight_scale_2.*not finite"),
        (ATTENTION + "weight_scale_2", torch.ones(2), "weight_scale_2' has shape"),
    ],
)
def test_refuses_by_the_tensors_name(edited, name, tensor, message):
    with pytest.raises(moe4.Error, match=message):
        load_model(edited(MODELS[0], {name: tensor}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"swiglu_limit": 10}, "swiglu_limit is 10"),
        ({"scoring_func": "sigmoid"}, "scoring_func"),
        ({"mlp_only_layers": [0]}, "layers"),
    ],
)
def test_refuses_a_config_that_does_not_fit(edited, settings, message):
    with pytest.raises(moe4.Error, match=message):
        load_model(edited(MODELS[0], {}, **settings))


def test_is_not_saved_without_its_experts(data, tmp_path):
    with pytest.raises(ValueError, match="not serializable"):
        load_model(data / "models" / MODELS[0] / "checkpoint").save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
