"""moe4.testing: the judge as an assertion, and the fuzzer."""

import re
import runpy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import moe4
from moe4 import _abi
from moe4.testing import Case, Mismatch, assert_matches, fuzz, judge, replay
from support import ROOT, same_bits

SMALL = dict(tokens=range(1, 20), experts=range(1, 7), top_k=range(1, 4), device="cpu")
NARROW = SMALL | dict(hidden=(64, 128), intermediate=(64, 128))
ACTIVATIONS = {
    "silu": lambda g, u: torch.nn.functional.silu(g) * u,
    "gelu_tanh": lambda g, u: torch.nn.functional.gelu(g, approximate="tanh") * u,
    "relu2": lambda g, u: g.relu() ** 2 * u,
    "clamped_swiglu": lambda g, u: (
        (u.clamp(-7, 7) + 1) * g.clamp(max=7) * (1.702 * g.clamp(max=7)).sigmoid()
    ),
    "gelu": lambda g, u: torch.nn.functional.gelu(g) * u,
}
for name in ("clamped_silu", "silu_then_clamp", "soft_capped_silu"):  # which have no default limit
    ACTIVATIONS[name] = ACTIVATIONS["silu"]


def in_pytorch(case, swapped=False):
    gate, up, down = (weights[case.ids.long()] for weights in case.dequantized())
    g, u = (torch.einsum("tkih,th->tki", weights, case.x.float()) for weights in (gate, up))
    h = ACTIVATIONS[case.activation](*((u, g) if swapped else (g, u)))
    return torch.einsum("tkhi,tki,tk->th", down, h, case.weights).bfloat16()


def in_moe4(case, **options):
    return case.layer(**options).forward(case.x, case.ids, case.weights)


def model(name):
    folder = ROOT / "tests/data" / name
    checkpoint = moe4.Checkpoint(folder / "checkpoint")
    return checkpoint.layer(checkpoint.layers[0]), load_file(folder / "input.safetensors")


@pytest.mark.parametrize("family", ["qwen3_next", "gemma4", "deepseek_v3"])
def test_transformers_output_is_rounding(family):
    layer, given = model(f"families/{family}")
    y = load_file(ROOT / f"tests/data/families/{family}/expected.safetensors")["y"]
    assert assert_matches(y, layer, **given).verdict == "rounding"
    with pytest.raises(Mismatch, match="y is right, but not exact"):
        assert_matches(y, layer, **given, exact=True)


def test_moe4s_output_is_exact_from_any_kind_of_array(device):
    layer, given = model("granite")
    y = layer.forward(**given).to(device)
    x, ids, weights = (given[name].to(device) for name in ("x", "ids", "weights"))
    for arrays in [
        (y, x, ids, weights),
        (y.view(2, 16, -1), x.view(2, 16, -1), ids.long(), weights.double()),
        (y.float().cpu().numpy(), x.T.contiguous().T, ids.cpu().numpy().astype("u1"), weights),
    ]:
        judgement = assert_matches(arrays[0], layer, *arrays[1:], trust_routes=True, exact=True)
        assert (judgement.recipe, judgement.details["verdict"]) == ("w4a16", "exact")


def test_a_wrong_output_raises_with_the_report():
    layer, given = model("families/qwen3_next")
    stages = layer.trace(**given)
    routed = layer.forward(given["x"], stages["ids"], stages["weights"])
    assert judge(routed, layer, **given, without_shared=True).verdict == "exact"
    with pytest.raises(AssertionError, match="^wrong: .*shared") as caught:
        assert_matches(routed, layer, **given)
    assert caught.value.judgement.verdict == "wrong"
    assert str(caught.value) == caught.value.judgement.text


def test_a_nan_is_wrong():
    layer, given = model("families/qwen3_moe")
    y = layer.block(**given)
    y[3, 5] = torch.nan
    assert judge(y, layer, **given).verdict == "wrong"


def test_the_judges_bad_arguments_are_named():
    layer, given = model("families/qwen3_moe")
    x = given["x"]
    for arguments, options, message in [
        ((x[1:], layer, x), {}, r"y has shape \[15, 48\], but must be \[16, 48\]"),
        ((x, "model", x), {}, "layer is of type str"),
        ((x, layer, x, x), {}, "ids has dtype torch.bfloat16, but must be integers"),
        ((x, layer, x), {"activation_bits": 6}, "activation_bits is 6"),
        ((x[:0], layer, x[:0]), {}, "tokens is 0"),
    ]:
        with pytest.raises(moe4.ArgumentError, match=message):
            judge(*arguments, **options)


@pytest.mark.parametrize("format", _abi.FORMATS)
def test_right_kernels_pass_in_every_format(format, tmp_path):
    fuzz(in_pytorch, cases=4, format=format, folder=tmp_path, **NARROW)
    fuzz(in_moe4, cases=2, format=format, exact=True, folder=tmp_path, **NARROW | {"device": None})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("activation", _abi.ACTIVATIONS)
def test_right_kernels_pass_with_every_activation(activation, tmp_path):
    fuzz(in_pytorch, cases=4, activation=activation, folder=tmp_path, **NARROW)


def test_four_bit_activations_pass_only_if_they_are_declared(tmp_path):
    def kernel(case):
        return in_moe4(case, variant="w4a4")

    fuzz(kernel, cases=4, activation_bits=4, exact=True, folder=tmp_path, **NARROW)
    with pytest.raises(Mismatch):
        fuzz(kernel, cases=4, folder=tmp_path, **NARROW)


@pytest.mark.parametrize("scaling", _abi.INPUT_SCALINGS)
@pytest.mark.parametrize("format, variant", [("fp8", "w8a8"), ("mxfp4", "w4a8")])
def test_eight_bit_activations_pass_only_if_they_are_declared(format, variant, scaling, tmp_path):
    def kernel(case):
        assert case.down.input_scaling == scaling
        return in_moe4(case, variant=variant)

    options = SMALL | dict(cases=3, hidden=256, intermediate=(128, 256), folder=tmp_path)
    options |= dict(format=format, input_scaling=scaling)
    fuzz(kernel, activation_bits=8, exact=True, **options)
    with pytest.raises(Mismatch) as caught:
        fuzz(kernel, exact=True, group_size=128, **options)
    assert caught.value.judgement
    assert Case.load(caught.value.path).up.input_scaling == scaling


def test_a_noisy_four_bit_kernel_fails_unless_any_quantizer_is_allowed(tmp_path):
    def noisy(case):
        y = in_moe4(case, variant="w4a4").float()
        noise = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
        return y + 0.15 * noise * y.square().mean(1, keepdim=True).sqrt()

    options = NARROW | dict(cases=2, tokens=8, hidden=128, intermediate=128, folder=tmp_path)
    with pytest.raises(Mismatch, match="Case 0 of") as caught:
        fuzz(noisy, activation_bits=4, **options)
    with pytest.raises(Mismatch):
        replay(caught.value.path)
    fuzz(noisy, activation_bits=4, any_quantizer=True, **options)


def drawn(**options):
    cases = []
    fuzz(lambda case: cases.append(case) or in_moe4(case), cases=5, **NARROW | options)
    return cases


def test_a_seed_decides_the_cases():
    for first, again, other in zip(drawn(seed=1), drawn(seed=1), drawn(seed=2), strict=True):
        assert same_bits(first.x, again.x) and same_bits(first.up.weights, again.up.weights)
        assert not same_bits(first.x, other.x)


def test_cases_keep_to_their_options():
    for case in drawn(tokens=3, top_k=2, hidden=48, intermediate=[16], fused_gate_up=True):
        assert (case.x.shape, case.ids.shape, case.intermediate) == ((3, 48), (3, 2), 16)
        assert same_bits(case.gate.global_scales, case.up.global_scales)


def test_a_kernel_that_overwrites_its_inputs_is_judged_on_the_originals(tmp_path):
    def zeroing(case):
        return case.x.zero_()

    with pytest.raises(Mismatch):
        fuzz(zeroing, cases=1, folder=tmp_path, **NARROW)


def test_a_fault_is_named_shrunk_saved_and_replayed(tmp_path):
    def swapped(case):
        return in_pytorch(case, swapped=True)

    with pytest.raises(Mismatch, match="Case 0 of seed 0 failed") as caught:
        fuzz(swapped, folder=tmp_path, **NARROW)
    path = caught.value.path
    assert caught.value.judgement.fault == "gate_up_swapped"
    assert len(list(tmp_path.iterdir())) == 2 and f"replay({str(path)!r}" in str(caught.value)
    case = Case.load(path)
    assert (case.tokens, case.top_k, case.experts, case.hidden) == (1, 1, 1, 64)

    assert replay(path, in_pytorch, device="cpu").verdict != "wrong"
    for kernel in (swapped, None):
        with pytest.raises(Mismatch, match="gate_up_swapped"):
            replay(path, kernel, device="cpu")


def test_an_exception_shrinks_to_its_threshold(tmp_path):
    def fragile(case):
        if case.tokens > 8:
            raise IndexError("past the tile")
        return in_moe4(case)

    with pytest.raises(Mismatch, match="raised IndexError: past the tile") as caught:
        fuzz(fragile, folder=tmp_path, **NARROW)
    assert Case.load(caught.value.path).tokens == 9
    assert isinstance(caught.value.__cause__, IndexError)
    with pytest.raises(moe4.FileContentError, match="holds no y"):
        replay(caught.value.path)


@pytest.mark.parametrize("result", [lambda case: None, lambda case: case.x[:, :16]])
def test_a_result_of_the_wrong_form_fails(result, tmp_path):
    with pytest.raises(Mismatch, match="y (is of type NoneType|has shape)"):
        fuzz(result, folder=tmp_path, **NARROW)


def test_a_failure_is_reported_even_if_it_cannot_be_saved(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Mismatch, match="(?s)not saved: .*file.*wrong: ") as caught:
        fuzz(lambda case: case.x, folder=tmp_path / "file", **NARROW)
    assert caught.value.path is None


def test_damaged_cases_are_refused_by_name(tmp_path):
    with pytest.raises(Mismatch) as caught:
        fuzz(lambda case: case.x, folder=tmp_path, **NARROW)
    good, path = dict(np.load(caught.value.path)), tmp_path / "damaged.npz"
    for change, error, message in [
        ({"moe4_case_version": 2}, moe4.UnsupportedError, "its version is 2"),
        ({"ids": None}, moe4.FileContentError, "it lacks 'ids'"),
        ({"up.scales": good["up.scales"][:, 1:]}, moe4.FileContentError, "up.scales has shape"),
        ({"x": np.array([{}])}, moe4.FileContentError, "not a case"),
    ]:
        np.savez(path, **{name: a for name, a in (good | change).items() if a is not None})
        with pytest.raises(error, match=f"{re.escape(str(path))}: .*{message}"):
            replay(path)
    path.write_bytes(caught.value.path.read_bytes()[:-30])
    with pytest.raises(moe4.FileContentError, match="not a case"):
        replay(path)
    with pytest.raises(moe4.FileAccessError, match="absent"):
        replay(tmp_path / "absent")


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(cases=0), "cases is 0"),
        (dict(seed=-1), "seed is -1"),
        (dict(hidden=40), "hidden has 40, but needs positive multiples of 16"),
        (dict(tokens=[]), "tokens is empty"),
        (dict(top_k=4, experts=2), "top_k is more than the 2 experts"),
        (dict(format="fp6"), "format is 'fp6'"),
        (dict(device="gpu"), "device is 'gpu'"),
    ],
)
def test_the_fuzzers_bad_arguments_are_named(options, message):
    with pytest.raises(moe4.ArgumentError, match=message):
        fuzz(in_moe4, **options)


def test_the_example_passes_its_moe_and_catches_its_fault(capsys, monkeypatch, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device != "cpu")  # by which it chooses
    runpy.run_path(str(ROOT / "examples/gate_pytorch_moe.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "It shrinks to: nvfp4, silu, tokens 33," in output and "dropped_route" in output
