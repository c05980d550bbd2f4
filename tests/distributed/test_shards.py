"""Shards against one process. Functions without `test_` run on every rank."""

import copy
import os
import pickle
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from fastgat import Graph, NeighborLoader, aggregate
from fastgat.distributed import balanced_ranges, make_shard, shard_graph
from fastgat.nn import GAT, MPNN, GraphAttention, GraphAttentionV2
from tests.nn.helpers import EXACT, randomised

NODES = 23
every_size = pytest.mark.parametrize("size", [2, 3, 4])


def layout(kind):
    """Edges and a partition. The last rank is the odd one."""
    last = dist.get_world_size() - 1
    edges, partition = torch.randint(NODES, (2, 90)), torch.randperm(NODES) % (last + 1)
    src_is_last, dst_is_last = partition[edges] == last
    if kind == "no_edges":
        edges = edges[:, ~dst_is_last]
    elif kind == "no_remote_rows":
        edges = edges[:, src_is_last | ~dst_is_last]
    elif kind == "no_nodes":
        partition %= last
    return Graph.from_edge_index(edges, NODES), None if kind == "ranges" else partition


def assert_same_as_one_process(module, graph, shard, batch=(), **per_edge):
    whole = randomised(module).eval()
    part = DistributedDataParallel(copy.deepcopy(whole))
    x = torch.randn(*batch, NODES, 5, dtype=torch.float64, requires_grad=True)
    expected = whole(x, graph, **per_edge)
    upstream = torch.randn_like(expected)
    expected.backward(upstream)

    own = x.detach()[..., shard.nodes, :].requires_grad_()
    out = part(own, shard, **{name: term[shard.edge_ids] for name, term in per_edge.items()})
    # DDP averages the parameters' gradients over the ranks, and this factor makes that their sum.
    size = dist.get_world_size()
    out.backward(upstream[..., shard.nodes, :] * size)
    assert_close(out, expected[..., shard.nodes, :], **EXACT)
    assert_close(own.grad / size, x.grad[..., shard.nodes, :], **EXACT)
    assert_close([p.grad for p in part.parameters()], [p.grad for p in whole.parameters()], **EXACT)


class WeightedSum(torch.nn.Linear):
    def forward(self, x, graph, weight):
        return aggregate(super().forward(x), graph, "sum", edge_weight=weight)


def compare_models(kind):
    graph, partition = layout(kind)
    shard, terms = shard_graph(graph, partition), torch.randn(graph.num_edges, 2, dtype=torch.float64)
    assert_same_as_one_process(GAT(5, 4, 3, heads=2), graph, shard)
    assert_same_as_one_process(GAT(5, 4, 3, heads=2, v2=True), graph, shard, edge_bias=terms[:, :1])
    for layer in (GraphAttention, GraphAttentionV2):
        assert_same_as_one_process(layer(5, 3, 2, edge_dim=2), graph, shard, (2,), edge_attr=terms)
    for aggregator in ("mean", "max", "attention"):
        assert_same_as_one_process(MPNN(5, 7, 3, aggregator=aggregator), graph, shard)
    assert_same_as_one_process(WeightedSum(5, 3), graph, shard, weight=terms[:, 0])
    looped = Graph.from_edge_index(graph.edge_index, NODES, self_loops=True)
    bias = torch.randn(looped.num_edges, 1, dtype=torch.float64)
    assert_same_as_one_process(GraphAttention(5, 3), looped, shard_graph(looped, partition), edge_bias=bias)
    # The LSTM's order is its rank's own, so it can be compared only where a target has one source.
    chain = Graph.from_edge_index(torch.stack([torch.randperm(NODES), torch.arange(NODES)])[:, :4], NODES)
    assert_same_as_one_process(MPNN(5, 4, 3, aggregator="lstm"), chain, shard_graph(chain, partition))
    return shard.nodes.tolist(), shard.num_edges, len(shard.remote_nodes)


@every_size
@pytest.mark.parametrize("kind", ["ranges", "scattered", "no_edges", "no_remote_rows", "no_nodes"])
def test_outputs_and_gradients_equal_those_of_one_process(ranks, size, kind):
    nodes, edges, remote = zip(*ranks.run(size, compare_models, kind), strict=True)
    assert sorted(node for own in nodes for node in own) == list(range(NODES))
    has = (bool(nodes[-1]), edges[-1] > 0, remote[-1] > 0)
    assert sum(has) == {"no_nodes": 0, "no_edges": 1, "no_remote_rows": 2}.get(kind, 3)


def ring_from_own_edges(dtype):
    """Ranks 1 to 3 hold a ring on ids that no table could span."""
    group = dist.new_group([1, 2, 3])
    if dist.get_rank() == 0:
        return None
    place = torch.arange(4).flip(0) * 3 + dist.get_rank(group)
    shard = make_shard(torch.stack([(place + 1) % 12, place]) * 10**15, place * 10**15, group=group)
    assert torch.equal(shard.fetch(shard.nodes)[4:], shard.remote_nodes)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(shard)
    return torch.equal(aggregate(place[:, None].to(dtype), shard).flatten().long(), (place + 1) % 12)


def test_a_rank_needs_only_its_own_edges(ranks):
    assert ranks.run(4, ring_from_own_edges, torch.bfloat16) == [None, True, True, True]


def count_bytes():
    graph, partition = layout("scattered")
    shard = shard_graph(graph, partition)
    src, dst = graph.edge_index
    needed = src[(partition[dst] == dist.get_rank()) & (partition[src] != dist.get_rank())].unique()
    assert torch.equal(shard.remote_nodes.sort().values, needed)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        GraphAttention(50, 4, 2)(torch.randn(shard.num_dst, 50), shard).sum().backward()
    sent = sum(call.args[1].nbytes for call in exchange.call_args_list)
    assert sent == (shard.num_sent + len(needed)) * (2 * 4 + 2) * 4


def test_only_projected_rows_of_needed_sources_travel(ranks):
    ranks.run(3, count_bytes)


def one_rank_errs():
    rank, graph = dist.get_rank(), Graph.from_edge_index(torch.tensor([[0], [1]]), 2)
    edges, nodes = torch.tensor([[1 - rank], [rank]]), range(rank, rank + 1)
    for bad, cause in [
        ((edges.float(), nodes), "on rank 1: edge_index must be"),
        ((edges.flip(0), nodes), "target 0, which is not in nodes"),
        ((torch.tensor([[9], [1]]), nodes), "source 9, which no rank owns"),
        ((edges, range(2)), "node 0 is in nodes twice"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            make_shard(*(bad if rank else (edges, nodes)))
    with pytest.raises(ValueError, match="node 1 to rank 2, but there are 2"):
        shard_graph(graph, torch.tensor([0, 1 + rank]))
    with pytest.raises(ValueError, match="each of this rank's 1 nodes"):
        aggregate(torch.ones(2, 3), make_shard(edges, nodes))


def test_bad_input_on_one_rank_raises_on_all(ranks):
    ranks.run(2, one_rank_errs)


def own_batches():
    torch.manual_seed(dist.get_rank())
    loader = NeighborLoader(Graph.from_adjacency(torch.eye(NODES)), [2], batch_size=7, shuffle=True)
    loader.set_epoch(5)
    return [batch.output_nodes.tolist() for batch in loader]


def test_a_loader_takes_its_share_from_the_group(ranks):
    batches = ranks.run(3, own_batches)
    assert [len(own) for own in batches] == [2, 2, 2]
    assert sorted(node for own in batches for batch in own for node in batch) == list(range(NODES))


def test_ranges_are_balanced_by_edges():
    degree = torch.tensor([30, 10, 10, 10] + [1] * 30)
    assert balanced_ranges(degree, 3, node_cost=0) == [range(1), range(1, 4), range(4, 34)]
    assert balanced_ranges(degree * 0, 2) == [range(17), range(17, 34)]
    assert sorted(map(len, balanced_ranges(degree[:1], 3))) == [0, 0, 1]


def test_a_shard_needs_a_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        make_shard(torch.zeros(2, 0, dtype=torch.long), range(1))


def lose_a_rank():
    shard = shard_graph(*layout("scattered"))
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    aggregate(torch.ones(shard.num_dst, 3), shard)


def test_the_others_raise_when_a_rank_is_killed(ranks):
    assert [kind for kind, _ in ranks.attempt(3, lose_a_rank)] == ["raised", "died", "raised"]


def test_an_optimiser_does_not_keep_a_destroyed_group_alive():
    script = """
import gc, weakref, torch, torch.distributed as dist, fastgat.distributed
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
group = weakref.ref(dist.group.WORLD)
torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
dist.destroy_process_group()
gc.collect()
assert group() is None
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
