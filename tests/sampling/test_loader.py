"""NeighborLoader."""

import json
import os
import pickle
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from fastgat import Graph, NeighborLoader
from fastgat.nn import GAT, GraphAttention
from tests.sampling.exact import (
    assert_frequencies,
    assert_well_formed,
    contents,
    random_graph,
    sample_probabilities,
)


def order(loader):
    return [node for batch in loader for node in batch.output_nodes.tolist()]


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("spread", [1, 1021], ids=["few nodes", "many nodes"])
def test_blocks_are_renumbered_samples_of_the_parent(spread, replace):
    graph = Graph.from_edge_index(random_graph(200, 900).edge_index * spread, 200 * spread)
    nodes, fanouts = torch.randperm(200)[:50] * spread, [4, 1, 3]
    loader = NeighborLoader(graph, fanouts, nodes, batch_size=16, replace=replace)
    assert len(loader) == 4
    for (inputs, outputs, blocks), expected in zip(loader, nodes.split(16), strict=True):
        assert inputs.dtype == outputs.dtype == torch.int64 and len(inputs.unique()) == len(inputs)
        assert torch.equal(outputs, expected) and torch.equal(inputs[: len(outputs)], outputs)
        assert [b.num_src for b in blocks] + [len(outputs)] == [len(inputs)] + [b.num_dst for b in blocks]
        for block, fanout in zip(blocks, fanouts, strict=True):
            assert_well_formed(block)
            assert block.num_given_edges == 900
            assert torch.equal(inputs[block.edge_index], graph.edge_index[:, block.edge_ids])
            assert set(block.edge_index[0].tolist()) >= set(range(block.num_dst, block.num_src))
            degree = graph.in_degree[inputs[: block.num_dst]]
            assert torch.equal(
                block.in_degree, (degree > 0) * fanout if replace else degree.clamp(max=fanout)
            )


@pytest.mark.parametrize("v2", [False, True])
@pytest.mark.parametrize("kind", ["plain", "looped", "dense"])
def test_full_fanouts_reproduce_the_full_graph(kind, v2):
    edge_index = torch.cat([random_graph(60, 150).edge_index, torch.arange(0, 59, 2).expand(2, -1)], dim=1)
    graph = Graph.from_edge_index(edge_index, 60, self_loops=kind == "looped")
    if kind == "dense":
        graph = Graph.from_adjacency(torch.zeros(60, 60).index_put(tuple(edge_index), torch.tensor(1.0)))
    model, x = GAT(5, 4, 3, layers=3, heads=2, v2=v2).double().eval(), torch.randn(60, 5).double()
    nodes = torch.arange(60).repeat_interleave(2)  # each twice in one batch
    upstream = torch.randn(120, 3).double()
    loader = NeighborLoader(graph, [-1, None, -1], nodes, batch_size=14)
    ours = torch.cat([model(x[batch.input_nodes], batch.blocks) for batch in loader])
    full = model(x, graph)[nodes]
    assert_close(ours, full)
    assert_close(*(torch.autograd.grad(out, list(model.parameters()), upstream) for out in (ours, full)))


@pytest.mark.parametrize("self_loops", [False, True])
def test_edge_ids_carry_edge_inputs_to_a_block(self_loops):
    graph, x, attr, bias = random_graph(20, 120), torch.randn(20, 5), torch.randn(120, 2), torch.randn(120, 3)
    layer = GraphAttention(5, 4, 3, edge_dim=2, self_loops=self_loops)
    inputs, outputs, (block,) = NeighborLoader(graph, [-1]).sample([19, 3, 8, 11])
    out = layer(
        (x[inputs], x[outputs]), block, edge_attr=attr[block.edge_ids], edge_bias=bias[block.edge_ids]
    )
    assert_close(out, layer(x, graph, edge_attr=attr, edge_bias=bias)[outputs])


def test_layers_and_batches_draw_independently_by_weight():
    graph, weights = Graph.from_edge_index(torch.tensor([[1, 2, 3, 4], [0, 0, 0, 0]]), 5), [1, 0, 2, 4]
    loader = NeighborLoader(graph, [1, 1], [0] * 2000, batch_size=1, weight=weights)
    counts = Counter(tuple(int(block.edge_ids) for block in batch.blocks) for batch in loader)
    one = sample_probabilities(weights, 1, False)
    assert_frequencies(counts, {a + b: one[a] * one[b] for a in one for b in one})


@pytest.mark.parametrize("seed", [None, 5])
def test_each_epoch_reshuffles_and_resamples(seed):
    graph, mask = random_graph(50, 600), torch.arange(50) % 3 > 0
    loader = NeighborLoader(graph, [2], mask, batch_size=8, shuffle=True, seed=seed)
    first, second = order(loader), order(loader)
    assert first != second and sorted(first) == sorted(second) == mask.nonzero().flatten().tolist()
    loader = NeighborLoader(graph, [2], seed=seed)
    assert order(loader) == list(range(50)) and contents(loader) != contents(loader)


def test_set_epoch_and_seed_fix_the_batches():
    graph = random_graph(50, 600)
    counted, told, other = (NeighborLoader(graph, [2], batch_size=8, shuffle=True, seed=s) for s in (1, 1, 2))
    epochs = [contents(counted) for _ in range(3)]
    told.set_epoch(2)
    assert contents(told) == contents(told) == epochs[2] and contents(other) != epochs[0]

    resumed = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        loader = NeighborLoader(graph, [2], batch_size=8, shuffle=True)
        torch.manual_seed(10 + len(resumed))
        loader.set_epoch(7)
        resumed.append(contents(loader))
    assert resumed[0] == resumed[1] != resumed[2]


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
@pytest.mark.parametrize(
    ("workers", "context", "persistent"), [(2, "fork", False), (3, "fork", True), (1, "spawn", True)]
)
@pytest.mark.unsanitized(where=lambda context: context == "spawn")
def test_workers_change_no_batch_and_no_later_draw(workers, context, persistent):
    graph, weight = random_graph(80, 700), torch.rand(700)

    def two_epochs(**options):
        torch.manual_seed(1)
        loader = NeighborLoader(graph, [3, 2], batch_size=12, shuffle=True, weight=weight, **options)
        next(iter(loader))  # an epoch that is broken off
        return contents(loader), contents(loader), torch.rand(3).tolist()

    options = {"num_workers": workers, "multiprocessing_context": context, "persistent_workers": persistent}
    assert two_epochs(**options) == two_epochs()


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_sample_serves_as_a_collate_function():
    graph = random_graph(20, 90)
    # A spawned worker gets its collate function through a pickle.
    sample = pickle.loads(pickle.dumps(NeighborLoader(graph, [-1, -1]).sample))
    batches = DataLoader(
        torch.arange(20), 8, collate_fn=sample, num_workers=1, multiprocessing_context="fork"
    )
    assert contents(batches) == contents(NeighborLoader(graph, [-1, -1], batch_size=8))


@pytest.mark.parametrize("batch_size", [1, 2, 4])
@pytest.mark.parametrize("world_size", [2, 3])
def test_ranks_share_the_nodes_in_equally_many_batches(world_size, batch_size):
    graph = random_graph(30, 60)
    for count in range(27):
        seen = Counter()
        for rank in range(world_size):
            loader = NeighborLoader(
                graph,
                [1],
                range(count),
                batch_size=batch_size,
                shuffle=True,
                rank=rank,
                world_size=world_size,
            )
            batches = [batch.output_nodes.tolist() for batch in loader]
            assert len(batches) == len(loader) == -(-count // (world_size * batch_size))
            assert all(1 <= len(batch) <= batch_size for batch in batches)
            seen.update(node for batch in batches for node in batch)
        assert sorted(seen) == list(range(count)) and seen.total() == max(count, world_size * len(loader))


JOB = """
import datetime, json, os, sys, torch, torch.distributed as dist, fastgat
rank = int(os.fork() == 0)
store, timeout = f"file://{sys.argv[1]}/store", datetime.timedelta(seconds=120)
dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timeout)
torch.manual_seed(rank)
graph = fastgat.Graph.from_adjacency(torch.ones(21, 21))
loader, epochs = fastgat.NeighborLoader(graph, [2], batch_size=5, shuffle=True), []
for epoch in range(2):
    loader.set_epoch(epoch)
    epochs.append([batch.output_nodes.tolist() for batch in loader])
whole = len(fastgat.NeighborLoader(graph, [2], batch_size=5, world_size=1))
with open(f"{sys.argv[1]}/{rank}.json", "w") as file:
    json.dump([epochs, whole], file)
dist.barrier()
dist.destroy_process_group()
if rank == 0:
    os.wait()
"""


@pytest.mark.unsanitized
def test_a_distributed_job_is_sharded_even_if_its_ranks_are_seeded_differently(tmp_path):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(
        [sys.executable, "-c", JOB, tmp_path], cwd=Path(__file__).parents[2], env=env, check=True, timeout=300
    )
    (first, whole), (second, _) = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert whole == 5 and first[0] != first[1]
    for a, b in zip(first, second, strict=True):
        assert len(a) == len(b) == 3 and sorted(node for batch in a + b for node in batch) == list(range(21))
