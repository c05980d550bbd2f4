import copy
import pickle

import pytest
import torch

from fastgat import Graph, gat_attention
from fastgat.graph import as_graph, mask, packing

SHAPES = [(5, 33), (64, 64), (3, 40, 31), (2, 1, 7, 70), (0, 4), (4, 0), (0, 3, 3)]


def union_edges(adj):
    *_, num_dst, num_src = adj.shape
    sample, dst, src = adj.reshape(adj.shape[:-2].numel(), num_dst, num_src).nonzero().t()
    return torch.stack([sample * num_src + src, sample * num_dst + dst])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize("is_native", [True, False], ids=["c++", "as-on-a-gpu"])
def test_a_mask_knows_its_edges(shape, self_loops, is_native, monkeypatch):
    if not is_native:
        monkeypatch.setattr(mask, "cpu_module", None)
        monkeypatch.setattr(packing, "cpu_module", None)
        monkeypatch.setattr(packing, "_PAIRS_AT_ONCE", 300)
    adj = torch.randn(shape) * (torch.rand(shape) < 0.1)
    loops = torch.eye(*shape[-2:], dtype=torch.bool).expand(shape) & self_loops
    expected = (adj != 0) | loops
    graph = Graph.from_adjacency(adj, self_loops=self_loops)
    assert (graph.is_dense, *graph.batch_shape, graph.num_dst, graph.num_src) == (True, *shape)
    assert graph.num_edges == expected.sum()
    assert torch.equal(graph.in_degree, expected.sum(-1))
    assert torch.equal(graph.edge_index, union_edges(expected))
    positions = torch.arange(adj.numel()).view(shape).masked_fill(loops, -1)
    assert torch.equal(graph.edge_ids, positions[expected])
    assert graph.has_empty_rows or expected.any(-1).all()


def test_strided_and_expanded_batches():
    adj = torch.rand(3, 40, 50) < 0.3
    for view in (adj.transpose(1, 2), adj[:, 1:, 3:], adj[:1].expand(4, -1, -1)):
        assert torch.equal(Graph.from_adjacency(view).edge_index, union_edges(view))


def test_layers_read_a_batch_of_integers_as_masks_and_add_loops_to_a_graph():
    adj = torch.tensor([[[0, 1], [0, 0]], [[0, 0], [1, 1]]])
    for given in (adj, Graph.from_adjacency(adj)):
        assert as_graph(given, 2, 2, self_loops=True).in_degree.tolist() == [[2, 1], [1, 2]]


@pytest.mark.parametrize("trip", [copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph))])
def test_copies_of_a_batch_are_equal(trip):
    graph = Graph.from_adjacency(torch.rand(2, 3, 5, 40) < 0.3, self_loops=True)
    assert trip(graph).batch_shape == (2, 3)
    assert torch.equal(trip(graph).edge_ids, graph.edge_ids)


@pytest.mark.parametrize("bits", [torch.full((3, 1), 8), torch.ones(3, 2), torch.ones(2, 1)])
def test_damaged_bits_are_refused(bits):
    state = Graph.from_adjacency(torch.ones(3, 3)).__getstate__() | {"bits": bits.int()}
    with pytest.raises(ValueError, match="damaged"):
        Graph.__new__(Graph).__setstate__(state)


@pytest.mark.parametrize(
    ("lead", "batch"), [((2,), ()), ((1,), ()), ((2,), (3,)), ((2,), (2, 2)), ((2,), (1,))]
)
def test_a_mask_must_match_the_leading_dimensions(lead, batch):
    with pytest.raises(ValueError, match="graph's mask has the leading dimensions"):
        gat_attention(torch.ones(*batch, 3, 1, 1), None, None, Graph.from_adjacency(torch.ones(*lead, 3, 3)))


def test_a_sparse_batch_is_refused():
    with pytest.raises(ValueError, match="only a dense adj can be batched"):
        Graph.from_adjacency(torch.ones(2, 3, 3).to_sparse())
