import copy
import gc

import pytest
import torch

import moe4
from moe4.torch import Block
from torch_support import assert_same_bits, family_layer, noise, oracle_for

FAMILY = "qwen3_next"  # a router, and a shared expert with a gate


@pytest.fixture
def block(data, device):
    return Block(family_layer(data, FAMILY, device))


@pytest.fixture
def oracle(data, device):
    return family_layer(data, FAMILY, oracle_for(device))


@pytest.mark.parametrize("leading", [(), (0,), (5,), (2, 0), (2, 40)])
def test_gives_the_oracles_bits_in_the_shape_of_x(block, oracle, device, leading):
    x = noise(*leading, oracle.hidden)
    assert_same_bits(block(x.to(device)), oracle.block(x.view(-1, oracle.hidden)).view(x.shape))


def test_takes_views_that_are_strided_or_not_aligned(block, oracle, device):
    memory = noise(8 * oracle.hidden + 1).to(device)
    for x in (memory[1:].view(8, -1), memory[:-1].view(-1, 8).T):
        assert_same_bits(block(x), oracle.block(x.contiguous().cpu()))


def test_converts_routes_and_skips_ids_past_32_bits(block, oracle, device):
    x, weights = noise(2, oracle.hidden), noise(2, 2)
    ids = torch.tensor([[1, 2**32], [-(2**32), 3]])
    wanted = oracle.block(x, torch.tensor([[1, -1], [-1, 3]], dtype=torch.int32), weights.float())
    assert_same_bits(block(x.to(device), ids.to(device), weights.to(device)), wanted)


def test_routes_as_the_oracle_does(block, oracle, device):
    x = noise(7, oracle.hidden)
    stages = oracle.trace(x)
    for name, got in zip(("ids", "weights", "logits"), block.route(x.to(device)), strict=True):
        assert_same_bits(got, stages[name])


def test_operators_pass_pytorchs_own_checks(block, oracle, device):
    x = noise(3, oracle.hidden).to(device)
    checks = ("test_schema", "test_faketensor")
    block_args = (block._number, x, None, None, None)
    route_args = (block._number, x, oracle.top_k, oracle.router_experts)
    torch.library.opcheck(torch.ops.moe4.block.default, block_args, test_utils=checks)
    torch.library.opcheck(torch.ops.moe4.route.default, route_args, test_utils=checks)


def test_compiles_whole_for_any_number_of_tokens(block, oracle, device):
    def twice(block, x):
        ids, weights, _ = block.route(x)
        return block(block(x, ids, weights))

    compiled = torch.compile(twice, fullgraph=True, dynamic=True)
    for tokens, stance in ((3, "default"), (70, "fail_on_recompile")):
        x = noise(tokens, oracle.hidden)
        with torch.compiler.set_stance(stance):
            assert_same_bits(compiled(block, x.to(device)), oracle.block(oracle.block(x)))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 70])
def test_replays_in_a_cuda_graph(data, tokens):
    block = Block(family_layer(data, FAMILY, "cuda"))
    oracle = family_layer(data, FAMILY, oracle_for("cuda"))
    x = noise(tokens, oracle.hidden).cuda()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = block(x)
    for seed in range(1, 20):
        x.copy_(new := noise(*x.shape, seed=seed))
        graph.replay()
        assert_same_bits(y, oracle.block(new))


@pytest.mark.gpu
def test_replays_in_the_compilers_cuda_graphs(data):
    block = Block(family_layer(data, FAMILY, "cuda"))
    oracle = family_layer(data, FAMILY, oracle_for("cuda"))
    compiled = torch.compile(lambda x: -block(-x), fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for seed in range(5):
        x = noise(2, oracle.hidden, seed=seed)
        with torch.no_grad():
            assert_same_bits(compiled(x.cuda()), -oracle.block(-x))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.gpu
def test_waits_for_the_work_on_the_current_stream(data):
    block = Block(family_layer(data, FAMILY, "cuda"))
    new = noise(4, block.layer.hidden).cuda()
    x, wanted = torch.zeros_like(new), block(new).cpu()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.copy_(new)
        assert_same_bits(block(x), wanted)


def test_a_copy_outlives_the_original(data):
    block = Block(family_layer(data, FAMILY))
    x = noise(2, block.layer.hidden)
    wanted, block = block(x), copy.deepcopy(block)
    gc.collect()
    assert_same_bits(block(x), wanted)


def test_refuses_bad_arguments(data):
    block = Block(family_layer(data, FAMILY))
    x, number = noise(2, block.layer.hidden), block._number
    with pytest.raises(moe4.ArgumentError, match="x has dtype torch.float32"):
        block(x.float())
    with pytest.raises(moe4.ArgumentError, match="x has shape"):
        block(x[:, :16])
    with pytest.raises(moe4.ArgumentError, match="ids has dtype torch.float32"):
        block(x, torch.zeros(2, 2), torch.zeros(2, 2))
    with pytest.raises(moe4.UnsupportedError, match="x requires a gradient"):
        block(x.clone().requires_grad_())
    del block
    gc.collect()
    with pytest.raises(moe4.ArgumentError, match=f"layer {number} is gone"):
        torch.ops.moe4.block(number, x, None, None, None)
