"""What the tests of moe4.torch share."""

import torch
from safetensors.torch import load_file

import moe4

MODELS = [
    "qwen3_moe_modelopt",
    "qwen3_moe_compressed",
    "gemma4_modelopt",
    "gemma4_compressed",
    "qwen3_moe_fp8",
]


def assert_same_bits(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert torch.equal(*(t.cpu().flatten().view(torch.uint8) for t in (got, wanted)))


def relative_error(got, wanted):
    """Of the worst token."""
    got, wanted = got.float().cpu(), wanted.float().cpu()
    return float(((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max())


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def family_layer(data, family, device="cpu"):
    return moe4.Checkpoint(data / "families" / family / "checkpoint").layer(1, device=device)


def oracle_for(device):
    return moe4.Device("cpu", profile=moe4.Device(device).profile)


def assert_captures_are_the_oracles(checkpoint, folder, device="cpu"):
    """The oracle routes for itself, so this covers the router too."""
    opened = moe4.Checkpoint(checkpoint)
    names = {f"layer_{number}.safetensors" for number in opened.layers}
    assert {path.name for path in folder.iterdir()} == names
    for number in opened.layers:
        file = load_file(folder / f"layer_{number}.safetensors")
        layer = opened.layer(number, device=oracle_for(device))
        stages = layer.trace(
            file["x"], router_x=file.get("router_x"), token_ids=file.get("token_ids")
        )
        assert file["y"].any()
        for name in ("ids", "weights", "y"):
            assert_same_bits(file[name], stages[name])
