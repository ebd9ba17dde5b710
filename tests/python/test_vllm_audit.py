"""The audit: its thread, its cases, and the kernel that feeds it."""

import importlib.util
import json
import subprocess
import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from vllm_support import activations, models, ranks  # it skips this file without vLLM

# isort: split

import moe4
from moe4._library import FOLDER
from moe4.vllm import _audit, _mailbox
from support import same_bits

QWEN = models.CHECKED["qwen3-modelopt"].tiny()


def command(*arguments):
    done = subprocess.run([FOLDER / "moe4", *map(str, arguments)], capture_output=True)
    assert not done.stderr, done.stderr
    return done


def test_it_is_off_unless_asked_for():
    assert _audit.asked_for({"another_plugin": 1}) is None


def test_it_passes_a_clean_run_and_catches_a_fault(tmp_path, monkeypatch):
    errors, cases = [], tmp_path / "cases"
    monkeypatch.setattr(_audit.logger, "error", lambda text, *words: errors.append(text % words))
    settings = {"moe4_audit": str(cases), "moe4_audit_rate": 1000, "moe4_block": False}
    config = ranks.configure(
        models.write(QWEN, tmp_path / "model"),
        additional_config=settings,
        enable_expert_parallel=True,
    )
    with ranks.loaded(config, ranks=2, rank=1) as model:
        modules = ranks.routed_experts(model)
    audit = modules[0].quant_method._audit

    def serve_until(is_done):
        deadline = time.monotonic() + 60
        while not is_done():
            assert time.monotonic() < deadline
            for module in modules:
                ranks.call(module, *ranks.random_call(QWEN))

    serve_until(lambda: audit.checked > 20)
    assert not audit.differing and not errors and not any(cases.iterdir())

    other = models.first_banks(replace(QWEN, update=1))
    local = [{k: v if isinstance(v, str) else v[4:] for k, v in bank.items()} for bank in other]
    modules[1].quant_method.layer.replace(*(moe4.Bank(**bank) for bank in local))
    serve_until(lambda: audit.differing > 10)
    audit.stop()
    assert "model.layers.1.mlp.experts differs from the oracle" in errors[0]
    assert [case.stat().st_mode & 0o077 for case in cases.iterdir()] == [0] * 8


@pytest.mark.parametrize("layout", ["fp8_block", "modelopt_fp8", "gptq", "compressed_int4"])
def test_it_recomputes_other_layouts_as_vllm_loaded_them(tmp_path, layout):
    model = replace(QWEN, layout=layout).tiny()
    settings = {"moe4_audit": str(tmp_path / "cases"), "moe4_block": False}
    config = ranks.configure(models.write(model, tmp_path / "model"), additional_config=settings)
    with ranks.loaded(config) as built:
        module = ranks.routed_experts(built)[0]
    audit, (x, ids, weights) = module.quant_method._audit, ranks.random_call(model)
    audit.stop()
    y = ranks.call(module, x, ids, weights)
    audit.check_next()
    assert (audit.checked, audit.differing) == (1, 0)

    module.quant_method.probe.offer(x, ids, weights, -y)
    audit.check_next()
    (case,) = (tmp_path / "cases").iterdir()
    source = (case / "checkpoint", "--layer", 0, "--input", case / "input.safetensors")
    again = tmp_path / "again.safetensors"
    command("run", *source, "--variant", model.variant, "--output", again)
    assert command("diff", again, case / "oracle.safetensors").returncode == 0


def audited(tmp_path, model, gated=True, **options):
    banks = [moe4.Bank(**bank) for bank in models.first_banks(model)]
    banks[0] = banks[0] if gated else None
    options = dict(activation="silu", activation_limit=None, weights_scale_input=False) | options
    options["variant"] = model.variant
    layer, audit = moe4.Layer(*banks, **options), _audit.Audit(tmp_path, 1)
    audit.stop()
    probe = audit.probe("experts", layer, options)
    probe.set_weights(banks)
    return layer, audit, probe, banks


def test_a_token_from_before_a_reload_is_dropped(tmp_path):
    layer, audit, probe, _ = audited(tmp_path, QWEN)
    call = ranks.random_call(QWEN)
    probe.offer(*call, layer.forward(*call))
    probe.set_weights([moe4.Bank(**bank) for bank in models.first_banks(replace(QWEN, update=1))])
    audit.check_next()
    assert audit.checked == 0


def test_a_token_that_is_not_finite_does_not_count_as_checked(tmp_path):
    layer, audit, probe, _ = audited(tmp_path, QWEN)
    x, ids, weights = ranks.random_call(QWEN)
    for value, checked in ((torch.nan, 0), (-torch.inf, 0), (1, 1)):
        x[:, 5] = value
        probe.offer(x, ids, weights, layer.forward(x, ids, weights))
        audit.check_next()
        assert audit.checked == checked


CLAMPED = dict(activation="clamped_swiglu", activation_limit=1.5)
LATER = {name: activation.moe4 for name, activation in activations.ACTIVATIONS.items()}


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        ("qwen3_moe", "modelopt", {}),
        ("qwen3_moe", "mxfp4", dict(activation="gelu_tanh")),
        ("qwen3_moe", "modelopt", dict(activation="relu2", gated=False)),
        ("qwen3_moe", "bf16", dict(weights_scale_input=True)),
        ("qwen3_moe", "modelopt", CLAMPED),
        ("qwen3_moe", "fp8_block", {}),
        ("qwen3_moe", "fp8_ue8m0", dict(activation="relu2", gated=False)),
        ("qwen3_moe", "fp8_tensor", {}),
        ("qwen3_moe", "fp8_static", dict(weights_scale_input=True)),
        ("qwen3_moe", "compressed_fp8_channel", CLAMPED),
        ("qwen3_moe", "compressed_fp8_weights", {}),
        ("qwen3_moe", "fp8_mxfp4", {}),
        ("qwen3_moe", "compressed_mxfp8", {}),
        ("qwen3_moe", "awq", {}),
        ("qwen3_moe", "compressed_int8", CLAMPED),
        ("gpt_oss", "mxfp4", CLAMPED),
        ("gpt_oss", "bf16", CLAMPED | dict(activation_alpha=1.25)),
        ("qwen3_moe", "fp8_mxfp4", LATER["clamp"]),
        ("qwen3_moe", "fp8_block", LATER["step"]),
        ("qwen3_moe", "bf16", LATER["gelu"]),
        ("qwen3_moe", "mxfp4", LATER["situ"]),
        ("qwen3_moe", "modelopt", LATER["situ-linear"]),
    ],
)
def test_the_commands_open_a_case_of_one_wrong_bit(tmp_path, family, layout, options):
    model = replace(QWEN, family=family, layout=layout).tiny()
    layer, audit, probe, _ = audited(tmp_path, model, **options)
    call = ranks.random_call(model)
    y = layer.forward(*call)
    y.view(torch.int16)[:, 77] ^= 1
    probe.offer(*call, y)
    audit.check_next()
    (case,) = tmp_path.iterdir()

    done = command("diff", case / "served.safetensors", case / "oracle.safetensors", "--json")
    assert done.returncode == 1 and json.loads(done.stdout)["tensors"][0]["differing"] == 1
    source = (case / "checkpoint", "--layer", 0, "--input", case / "input.safetensors")
    source += ("--variant", model.variant)
    assert command("explain", *source, "--token", 0, "--channel", 77).returncode == 0
    command("run", *source, "--output", tmp_path / "again.safetensors")
    assert (
        command("diff", tmp_path / "again.safetensors", case / "oracle.safetensors").returncode == 0
    )


@pytest.mark.parametrize("layout", ["modelopt", "bf16", "fp8_static", "fp8_mxfp4"])
def test_a_case_holds_a_shared_expert_in_fp8_beside_other_experts(tmp_path, layout):
    model = replace(QWEN, layout=layout, shared="fp8_block", intermediate=256)
    _, audit, probe, banks = audited(tmp_path, model)
    drawn = (bank for bank, _ in models.shared_banks(model, 0).values())
    shared = moe4.SharedExpert(*(moe4.Bank("fp8", b["weights"][0], b["scales"][0]) for b in drawn))
    probe.set_weights(banks, models.router(model, 0), shared)
    x = ranks.random_call(model)[0]
    probe.offer(x, None, None, x)
    audit.check_next()
    (case,) = tmp_path.iterdir()
    saved = moe4.Checkpoint(case / "checkpoint").layer(0, variant=model.variant)
    again = saved.block(**load_file(case / "input.safetensors"))
    assert same_bits(again, load_file(case / "oracle.safetensors")["y"])


def test_experts_that_no_case_can_hold_are_refused(tmp_path):
    with pytest.raises(moe4.UnsupportedError, match="no checkpoint format"):
        audited(tmp_path, replace(QWEN, family="gpt_oss", layout="bf16"))
    for name in ("oai", "oai-no-offset"):
        with pytest.raises(moe4.UnsupportedError, match="no checkpoint format"):
            audited(tmp_path, QWEN, **LATER[name])


@pytest.fixture
def with_triton(monkeypatch):
    """The mailbox's module as it is where vLLM finds a GPU."""
    import triton

    def load():
        monkeypatch.setattr("vllm.triton_utils.triton", triton)
        monkeypatch.setattr("vllm.triton_utils.tl", triton.language)
        spec = importlib.util.spec_from_file_location("mailbox_on_gpu", _mailbox.__file__)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    return load


def test_the_kernel_delivers_one_token_when_asked(with_triton, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    x, ids, weights = call = ranks.random_call(replace(QWEN, hidden=2880))
    y = -x
    box = with_triton().Mailbox(2880, pinned=False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    box.deliver(*call, y)
    assert not box._words.any()
    box._words[0] = 5 + 7 * len(x)
    box.deliver(*call, y)
    assert not box.is_waiting
    for delivered, rows in zip(box.read(), (x, ids, weights, y), strict=True):
        assert same_bits(delivered, rows[5:6])


def test_the_kernel_compiles_for_hopper(with_triton, monkeypatch, tmp_path):
    import triton
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = with_triton()._deliver
    types = dict.fromkeys(kernel.arg_names[:5], "*i32") | {"tokens": "i32"}
    constants = dict(zip(kernel.arg_names[6:], (1440, 4, 32, 64, 128, 192), strict=True))
    source = triton.compiler.ASTSource(
        kernel, types | dict.fromkeys(constants, "constexpr"), constants
    )
    ptx = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 1}).asm["ptx"]
    assert "ld.volatile" in ptx and "sys.release" in ptx
