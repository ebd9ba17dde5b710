"""Hub ids in the command and in Python, against a mock of the hub."""

import ctypes
import json
import re
import shutil
import sys

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file, save, save_file

import moe4
import moe4.torch
from hub_mock import SIGNATURE, TOKEN, Hub
from moe4._hub_command import COMMAND, with_folder
from support import ROOT, run, same_bits

MODEL = "acme/tiny"
SOURCE = ROOT / "tests/data/models/qwen3_moe_modelopt/checkpoint"
INDEX = "model.safetensors.index.json"
REST = "model-rest.safetensors"
PADDING = 11 << 20  # huggingface_hub keeps whole pieces of 10 MiB


def shards_of(layer):
    return [f"model-{layer}-experts.safetensors", f"model-{layer}-router.safetensors"]


def sharded(folder, padded=None):
    """The folder's files, with each block in two shards and everything else in one."""
    shards, weight_map = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        block = re.search(r"layers\.(\d+)\.mlp\.(experts|gate)\.", name)
        weight_map[name] = shards_of(block[1])[block[2] == "gate"] if block else REST
        shards.setdefault(weight_map[name], {})[name] = tensor
    if padded:
        shards[padded]["padding"] = torch.zeros(PADDING, dtype=torch.uint8)
    return {
        **{path.name: path.read_bytes() for path in folder.glob("*.json")},
        **{name: save(tensors) for name, tensors in shards.items()},
        INDEX: json.dumps({"weight_map": weight_map}).encode(),
        "tokenizer.json": b"{}",
        "original/consolidated.safetensors": b"never wanted",
    }


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """This process and its children know no other hub, cache or token."""
    with Hub() as server:
        server.publish(MODEL, sharded(SOURCE))
        home, cache = tmp_path / "home", str(tmp_path / "home/hub")
        variables = {"HF_ENDPOINT": server.url, "HF_HOME": str(home), "HF_HUB_CACHE": cache}
        variables |= {"HF_TOKEN": "hf_a_wrong_token", "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        variables["HF_HUB_DISABLE_TELEMETRY"] = "1"
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        constants = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": cache,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        huggingface_hub.close_session()
        monkeypatch.chdir(tmp_path)
        x = torch.randn(3, moe4.Checkpoint(SOURCE).hidden, generator=torch.manual_seed(0))
        save_file({"x": x.bfloat16()}, "x.safetensors")
        yield server
        server.shutdown()


def command(*arguments, status=0, **variables):
    package = {"PYTHONPATH": moe4.__path__[0] + "/..", "MOE4_BUILD": str(COMMAND.parent)}
    return run(sys.executable, "-m", "moe4", *arguments, status=status, env=package | variables)


def quickly(*arguments, status=0):
    """As `command`, without the start of another Python."""
    return run(COMMAND, *with_folder(list(arguments)), status=status)


def run_layer(model, layer=1, output="y.safetensors"):
    files = ["--input", "x.safetensors", "--output", output]
    return ["run", *files, "--trace", model, "--layer", str(layer), "--device=cpu"]


def assert_is_the_folders_output(layer=1):
    x = load_file("x.safetensors")["x"]
    assert same_bits(load_file("y.safetensors")["y"], moe4.Checkpoint(SOURCE).layer(layer).block(x))


def test_run_downloads_only_the_layers_shards_and_then_works_offline(hub):
    printed = command(*run_layer(MODEL), TQDM_POSITION="-1")  # bars, as on a terminal
    assert hub.take_shards() == shards_of(1)
    assert re.search(rf"{shards_of(1)[0]}: 100%", printed) and SIGNATURE not in printed
    assert_is_the_folders_output()

    hub.requests = 0
    command(*run_layer(MODEL), HF_HUB_OFFLINE="1")
    printed = command(*run_layer(MODEL, 0), status=2, HF_HUB_OFFLINE="1")
    assert f"{shards_of(0)[0]}: it is not in the cache, and HF_HUB_OFFLINE is set" in printed
    assert hub.requests == 0


def test_run_needs_nothing_but_an_id(hub):
    printed = quickly("run", MODEL)
    assert hub.take_shards() == shards_of(0)
    assert "of layer 0" in printed and printed == quickly("run", str(SOURCE))
    assert quickly("run", MODEL, "--layer=1").splitlines()[1] != printed.splitlines()[1]
    assert "generated" in quickly("run", str(ROOT / "tests/data/families/gemma4/checkpoint"))
    assert "--trace needs --output" in quickly("run", MODEL, "--trace", status=2)


def test_resumes_after_a_cut_and_shows_no_signature(hub):
    experts, router = shards_of(1)
    hub.publish(MODEL, sharded(SOURCE, padded=experts))
    hub.cuts[experts], hub.refused = PADDING, {router}
    printed = command(*run_layer(MODEL), status=2)
    assert hub.sent == [(experts, 0), (experts, 10 << 20)]
    assert "resume" in printed and f"moe4: {MODEL}: cannot download {router}: " in printed
    assert "403" in printed and SIGNATURE not in printed

    hub.sent, hub.refused = [], set()
    quickly(*run_layer(MODEL))
    assert hub.take_shards() == [router]
    assert_is_the_folders_output()


def test_an_id_that_does_not_exist_is_named_with_both_readings(hub):
    assert command(*run_layer("acme/tniy"), status=2).startswith(
        "moe4: acme/tniy: there is no such folder, and as a hub id: the hub has no such model;"
    )


def test_a_path_wins_and_a_mistake_costs_no_request(hub, tmp_path):
    assert "unknown option '--fast'" in quickly(*run_layer(MODEL), "--fast", status=2)
    assert "--output is a safetensors file" in quickly(*run_layer(MODEL, 1, "y.npy"), status=2)
    with pytest.raises(moe4.FileAccessError, match="cannot open"):
        moe4.Checkpoint(tmp_path.joinpath(MODEL).relative_to(tmp_path))
    shutil.copytree(SOURCE, MODEL)
    quickly(*run_layer(MODEL, output="acme/y.safetensors"))
    assert str(moe4.Checkpoint(MODEL).folder) == MODEL
    assert hub.requests == 0


def test_the_c_command_says_where_an_id_works(hub):
    for model in (MODEL, f"{MODEL}@refs/pr/1"):
        assert "python -m moe4" in run(COMMAND, "inspect", model, status=2)
    for path in ("absent", "./absent", "/absent", "a/b/c", "x.safetensors/a"):
        assert "hub" not in run(COMMAND, "inspect", path, status=2)


def test_inspect_takes_one_layer_unless_told(hub, capsys):
    assert "(1 layer checked)" in quickly("inspect", MODEL)
    assert "only layer 0 is inspected" in capsys.readouterr().err
    assert hub.take_shards() == shards_of(0)
    assert "(2 layers checked)" in quickly("inspect", MODEL, "--layer=all")
    assert hub.take_shards() == [*shards_of(1), REST]


@pytest.mark.parametrize("candidate", ["captured", "captured/layer_1.safetensors"])
def test_judge_downloads_the_candidates_layer(hub, tmp_path, candidate):
    (tmp_path / "captured").mkdir()
    quickly(*run_layer(str(SOURCE), output="captured/layer_1.safetensors"))
    assert "exact" in quickly("judge", MODEL, "--candidate", candidate, "--input=x.safetensors")
    assert hub.take_shards() == shards_of(1)


def test_verify_and_explain_download_their_layer(hub):
    quickly("verify", MODEL, "--tokens", "1")
    assert hub.take_shards() == shards_of(0)
    quickly("explain", MODEL, "--layer=1", "--input=x.safetensors", "--token=0", "--channel=0")
    assert hub.take_shards() == shards_of(1)


def test_bench_downloads_its_layer(hub):
    words = with_folder(["bench", "--tokens", "1", MODEL, "--layer=1"])
    assert words[3] != MODEL and hub.take_shards() == shards_of(1)


def digest_of(goldens):
    class Halves(ctypes.Structure):
        _fields_ = (("low", ctypes.c_uint64), ("high", ctypes.c_uint64))

    text = json.dumps(goldens, separators=(",", ":"), sort_keys=True).encode()
    function = ctypes.CDLL("libxxhash.so.0").XXH3_128bits
    function.restype = Halves
    digest = function(text, ctypes.c_size_t(len(text)))
    return f"{digest.high:016x}{digest.low:016x}"


def test_golden_check_downloads_the_sets_layers(hub, tmp_path):
    index = json.loads((ROOT / "golden/data/goldens.json").read_text())
    golden = next(g for g in index["goldens"] if not g["tensors"] and "recipe" in g)
    del golden["case"]
    golden["files"] = {"checkpoint": "gone", "layer": 1, "input": "../x.safetensors"}
    golden["files"] |= {"variant": "w4a16", "operator": "block"}
    index |= {"goldens": [golden], "count": 1, "digest": digest_of([golden])}
    (tmp_path / "set").mkdir()
    (tmp_path / "set/goldens.json").write_text(json.dumps(index))
    check = ["--set", "set", "--device", "cpu"]
    # Only a GPU records, so the digests are another case's, and the check gets as far as those.
    assert "FAILED" in quickly("golden", "check", MODEL, *check, status=1)
    assert hub.take_shards() == shards_of(1)


def test_quantize_downloads_the_model_and_its_tokenizer(hub, data, tmp_path):
    files = sharded(data / "families/qwen3_moe/checkpoint")
    hub.publish(MODEL, files)
    quickly("quantize", MODEL, "out", "--tool", "modelopt")
    assert hub.take_shards() == sorted(name for name in files if name.startswith("model-"))
    assert (tmp_path / "out/tokenizer.json").read_bytes() == b"{}"


def test_a_checkpoint_downloads_a_layer_when_it_is_asked_for(hub):
    checkpoint, x = moe4.Checkpoint(MODEL), load_file("x.safetensors")["x"]
    assert checkpoint.layers == (0, 1) and not hub.sent
    hub.commits[MODEL, "main"] = "0" * 40, {}  # the branch moves on, and the checkpoint does not
    for n in (1, 0):
        assert same_bits(checkpoint.layer(n).block(x), moe4.Checkpoint(SOURCE).layer(n).block(x))
        assert hub.take_shards() == shards_of(n)
    with pytest.raises(moe4.ArgumentError, match="layer 2 has no experts"):
        checkpoint.layer(2)


def test_load_model_takes_an_id(hub):
    prompt = torch.tensor([[1, 2, 3]])
    model = moe4.torch.load_model(MODEL)
    assert hub.take_shards() == [*shards_of(0), *shards_of(1), REST]
    assert torch.equal(model(prompt).logits, moe4.torch.load_model(SOURCE)(prompt).logits)


@pytest.mark.parametrize("has_stale_index", [False, True])
def test_a_revision_without_a_true_index_comes_whole(hub, has_stale_index):
    files = {path.name: path.read_bytes() for path in SOURCE.iterdir()}
    files["adapter.safetensors"] = b"never wanted"
    if has_stale_index:
        files[INDEX] = sharded(SOURCE)[INDEX]
    hub.publish(MODEL, files, "v2")
    quickly(*run_layer(f"{MODEL}@v2"))
    assert hub.take_shards() == ["model.safetensors"]
    assert_is_the_folders_output()
    with pytest.raises(moe4.FileAccessError, match=f"{MODEL}@v3: .*no such revision"):
        moe4.Checkpoint(f"{MODEL}@v3")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        (INDEX, b'{"weight_map": {"a": 1}}', "not an index"),
    ],
)
def test_a_model_that_cannot_be_read_costs_no_shard(hub, name, content, message):
    files = sharded(SOURCE) | {name: content}
    hub.publish(MODEL, {name: data for name, data in files.items() if data})
    with pytest.raises(moe4.Error, match=message):
        with_folder(run_layer(MODEL))
    assert not hub.sent


def test_an_unknown_type_costs_no_shard_until_it_is_like_another(hub):
    config = json.loads((SOURCE / "config.json").read_text())
    config |= {"model_type": "novel", "architectures": ["Novel"]}
    hub.publish(MODEL, sharded(SOURCE) | {"config.json": json.dumps(config).encode()})
    for arguments in (run_layer(MODEL), ["inspect", MODEL]):
        assert "model_type 'novel'" in quickly(*arguments, status=2)
    assert not hub.sent
    quickly(*run_layer(MODEL), "--like", "qwen3_moe")
    assert hub.take_shards() == shards_of(1)


def test_a_gated_model_needs_the_token_which_is_never_shown(hub, monkeypatch):
    hub.gated.add(MODEL)
    with pytest.raises(moe4.FileAccessError, match=f"{MODEL}: .*gated.*HF_TOKEN"):
        moe4.Checkpoint(MODEL)
    monkeypatch.setenv("HF_TOKEN", TOKEN + "\vpasted")  # which no header can hold
    with pytest.raises(moe4.FileAccessError, match="header") as refusal:
        moe4.Checkpoint(MODEL)
    assert TOKEN not in str(refusal.value) and refusal.value.__suppress_context__
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert moe4.Checkpoint(MODEL).layer(0).top_k
