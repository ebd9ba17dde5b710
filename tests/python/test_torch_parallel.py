import datetime
import os

import pytest
import torch
import torch.distributed as dist

import moe4
import moe4.torch
from torch_support import MODELS, assert_same_bits, family_layer, noise, oracle_for

# With a gated shared expert, a plain one, weights on the input, a router's own input, and biases.
FAMILIES = ["qwen3_next", "deepseek_v3", "llama4", "gemma4", "gpt_oss"]
WORLDS = [1, 2, 3, 4]
TOKENS = [5, 0, 40, 1]  # of each rank


def join(backend, folder, rank, world):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    timeout = datetime.timedelta(seconds=60)
    store = (folder / f"store_{world}").as_uri()
    dist.init_process_group(backend, store, timeout, world, rank)


def calls_of(rank, layer):
    x = noise(TOKENS[rank], layer.hidden, seed=rank)
    weights = noise(len(x), 3, seed=rank).float()
    drawn = torch.randint(
        -1, layer.router_experts + 1, weights.shape, generator=torch.Generator().manual_seed(rank)
    ).int()
    return {
        "routed": {"x": x, "router_x": noise(*x.shape, seed=rank + 10)},
        "ids repeated and out of range": {"x": x, "ids": drawn, "weights": weights},
        "only rank 0 receives": {"x": x, "ids": torch.zeros_like(drawn), "weights": weights},
        "no rank receives": {"x": x, "ids": torch.full_like(drawn, -1), "weights": weights},
        "no rank has a token": {"x": x[:0]},
    }


def run_blocks(data, rank, device):
    results = {}
    for family in FAMILIES:
        checkpoint = moe4.Checkpoint(data / "families" / family / "checkpoint")
        block = moe4.torch.ParallelBlock(checkpoint, 1, device=device)
        results[family, "experts"] = list(block.layer.expert_ids)
        for name, call in calls_of(rank, block.layer).items():
            results[family, name] = block(**{key: t.to(device) for key, t in call.items()})
    return results


def assert_blocks_are_the_oracles(data, rank, device, results):
    for family in FAMILIES:
        oracle = family_layer(data, family, oracle_for(device))
        for name, call in calls_of(rank, oracle).items():
            assert_same_bits(results[family, name], oracle.block(**call))


def logits_of(data, rank, **options):
    model = moe4.torch.load_model(data / "models" / MODELS[0] / "checkpoint", **options)
    return model(torch.arange(3, 8 + rank, device=model.device)[None]).logits


def run_rank(rank, data, folder):
    for world in WORLDS[rank:]:
        join("gloo", folder, rank, world)
        results = run_blocks(data, rank, "cpu")
        results["logits"] = logits_of(data, rank, group=dist.group.WORLD)
        torch.save(results, folder / f"{world}_{rank}.pt")
        dist.barrier()
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(data, tmp_path_factory):
    """By world size and rank. The processes fork from one that has paid for the imports."""
    folder = tmp_path_factory.mktemp("ranks")
    imports = ["moe4.torch._model", "transformers.models.qwen3_moe.modeling_qwen3_moe"]
    torch.multiprocessing.set_forkserver_preload(imports)
    torch.multiprocessing.start_processes(
        run_rank, (data, folder), max(WORLDS), start_method="forkserver"
    )
    return {w: [torch.load(folder / f"{w}_{rank}.pt") for rank in range(w)] for w in WORLDS}


@pytest.mark.parametrize("world", WORLDS)
def test_gloo_gives_the_bits_of_one_process(data, results, world):
    for rank, own in enumerate(results[world]):
        assert_blocks_are_the_oracles(data, rank, "cpu", own)
        assert_same_bits(own["logits"], logits_of(data, rank))


@pytest.mark.parametrize("world", WORLDS)
def test_each_expert_is_on_one_rank(data, results, world):
    for family in FAMILIES:
        held = [expert for own in results[world] for expert in own[family, "experts"]]
        assert held == list(family_layer(data, family).expert_ids)


@pytest.mark.gpu
def test_nccl_gives_the_oracles_bits_with_one_rank(data, tmp_path):
    join("nccl", tmp_path, 0, 1)
    try:
        assert_blocks_are_the_oracles(data, 0, "cuda", run_blocks(data, 0, "cuda"))
        shared = logits_of(data, 0, device="cuda", group=dist.group.WORLD)
        assert_same_bits(shared, logits_of(data, 0, device="cuda"))
    finally:
        dist.destroy_process_group()


def test_refuses_before_any_exchange(data, tmp_path):
    def block(family):
        return moe4.torch.ParallelBlock(
            moe4.Checkpoint(data / "families" / family / "checkpoint"), 1
        )

    join("gloo", tmp_path, 0, 1)
    try:
        with pytest.raises(moe4.UnsupportedError, match="latent projections"):
            block("nemotron_h_latent")
        with pytest.raises(moe4.ArgumentError, match="x has shape"):
            block("olmoe")(noise(1, 16), torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1))
    finally:
        dist.destroy_process_group()
