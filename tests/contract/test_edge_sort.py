"""A GPU backend's kernels build the very arrays that torch's operations do."""

import pytest
import torch

from fastgat import Graph, cached_graph
from fastgat.graph import cache, plan
from fastgat.graph.structure import sort_by_torch
from tests.problems import random_edges


def assert_as_by_torch(edges, sizes, self_loops):
    found, expected = (
        Graph.from_edge_index(edges, sizes, self_loops=self_loops),
        sort_by_torch(edges, *sizes, self_loops),
    )
    torch.testing.assert_close(found._structure.tensors(), expected.tensors(), rtol=0, atol=0)
    assert found.has_empty_rows == expected.has_empty_rows


@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    "sizes", [(9, 9, 90), (5, 600, 30), (600, 5, 30), (1, 1, 3), (4, 3, 0), (70, 50, 1700)]
)
def test_random_graphs(device, sizes, dtype, self_loops):
    edges = random_edges(*sizes).to(device, dtype)
    assert_as_by_torch(edges.t().contiguous().t(), sizes[:2], self_loops)


@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize("many_edges", [100, 10**6])
@pytest.mark.parametrize("hubs", [(0, 3), (3, 0), (2, 3)])
def test_hubs_on_either_side(device, hubs, many_edges, self_loops, monkeypatch):
    monkeypatch.setattr(plan, "MANY_EDGES", many_edges)
    monkeypatch.setattr(plan, "chunk_length", lambda: 4)
    sizes = [count or 300 for count in hubs]
    edges = torch.cat([random_edges(sizes[0], 300, 150), random_edges(300, sizes[1], 250)], 1)
    assert_as_by_torch(edges.to(device), (300, 300), self_loops)


@pytest.mark.parametrize("bad", [3, -1, 2**32, -(2**63), 2**63 - 1])
@pytest.mark.parametrize("row", [0, 1])
def test_a_bad_id_is_named(device, row, bad):
    edges = torch.tensor([[1, 2], [0, 0]], device=device)
    edges[row, 1] = bad
    for self_loops in (False, True):
        with pytest.raises(IndexError, match=rf"edge_index\[{row}, 1\] is node id {bad}, but there are 3 "):
            Graph.from_edge_index(edges, 3, self_loops=self_loops)


def test_the_cache_tells_equally_large_graphs_apart_and_sees_edits(device):
    cache.clear()
    lists = [random_edges(9, 9, 20).to(device) for _ in range(4)]
    for edges in (*lists, *lists, lists[0].clone()):
        assert torch.equal(cached_graph(edges, 9).edge_index, edges)
    assert torch.equal(cached_graph(lists[1].copy_(lists[2]), 9).edge_index, lists[2])
