import gc
import weakref

import pytest
import scipy.sparse
import torch

import fastgat
from fastgat import Graph, gat_attention
from fastgat.graph import as_graph, cache
from fastgat.graph.mask import Mask
from tests.probes import built_graphs
from tests.problems import random_edges


def edge_list():
    return torch.tensor([[1, 2], [0, 0]])


def adjacency():
    return torch.tensor([[0.0, 1, 1], [0, 0, 0], [0, 0, 0]])


both_forms = pytest.mark.parametrize("make", [edge_list, adjacency])


@both_forms
def test_equal_content_is_built_once(make):
    assert as_graph(make(), 3, 3)._rows() is as_graph(make(), 3, 3)._rows()


@both_forms
@pytest.mark.parametrize("handle", [lambda t: t, lambda t: t.data, torch.Tensor.numpy])
def test_edits_in_place_are_seen(make, handle):
    tensor = make()
    as_graph(tensor, 3, 3)
    handle(tensor)[1, 1] = 2
    expected = [[1, 2], [0, 2]] if make is edge_list else [[1, 2, 1], [0, 0, 1]]
    assert as_graph(tensor, 3, 3).edge_index.tolist() == expected


def test_an_edit_at_the_end_of_a_long_list_is_seen():
    edges = random_edges(100, 100, 100_000)
    as_graph(edges, 100, 100)
    edges.numpy()[1, -1] = 0
    assert torch.equal(as_graph(edges, 100, 100).edge_index, edges)


def test_sizes_and_loops_are_part_of_the_key():
    options = [(3, False), (3, True), (5, True)]
    assert [as_graph(edge_list(), n, n, self_loops=loops).num_edges for n, loops in options] == [2, 5, 7]


@both_forms
def test_a_graph_first_seen_in_inference_mode_can_be_trained_on(make):
    cache.clear()
    with torch.inference_mode():
        as_graph(make(), 3, 3)
    value = torch.ones(3, 1, 1, requires_grad=True)
    gat_attention(value, None, None, as_graph(make(), 3, 3)).sum().backward()
    assert value.grad.flatten().tolist() == [0, 0.5, 0.5]


def test_the_cache_is_bounded_in_entries_and_bytes(monkeypatch):
    def alive_after(count):
        refs = [
            weakref.ref(as_graph(random_edges(9, 9, 500), 9, 9)._structure.by_dst.ptr) for _ in range(count)
        ]
        return sum(ref() is not None for ref in refs)

    assert alive_after(1000) == cache.MAX_ENTRIES
    monkeypatch.setattr(cache, "MAX_BYTES", 1000)
    assert alive_after(10) == 1


def scipy_matrix():
    return scipy.sparse.csr_matrix(adjacency().numpy())


@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        edge_list,
        adjacency,
        scipy_matrix,
        lambda: adjacency().to_sparse(),
        lambda: adjacency().to_sparse_csc(),
    ],
)
def test_a_large_graph_is_kept_exactly_as_long_as_its_input(make, self_loops, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ORPHAN_BYTES", 0)
    cache.clear()

    def rows(given):
        view = given.detach() if isinstance(given, torch.Tensor) else given
        return weakref.ref(as_graph(view, 3, 3, self_loops=self_loops)._rows().by_dst.ptr)

    first, second = make(), make()
    kept = rows(first)
    assert rows(second)() is kept() is not None
    del first
    assert kept() is not None
    del second
    assert kept() is None


def test_little_is_kept_for_tensors_that_are_gone(monkeypatch):
    built = built_graphs(monkeypatch)
    for _ in range(12):
        as_graph(random_edges(99, 99, 50_000), 99, 99)
    kept = [structure for ref in built if (structure := ref()) is not None]
    copy_of_the_edges = 2 * 50_000 * 8
    assert 0 < sum(copy_of_the_edges + sum(t.nbytes for t in own.tensors()) for own in kept) <= 8 << 20


@pytest.mark.parametrize("make", [edge_list, lambda: Graph.from_edge_index(edge_list(), 3)])
def test_compiled_code_finds_a_large_graph_again(make, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ORPHAN_BYTES", 0)
    built = built_graphs(monkeypatch)
    degrees = torch.compile(
        lambda given: as_graph(given, 3, 3, self_loops=True).in_degree, backend="aot_eager", fullgraph=True
    )
    given = make()
    degrees(given)
    assert degrees(given).tolist() == [3, 1, 1]
    assert len(built) == 1 and built[0]() is not None


def test_compiled_code_finds_a_large_masks_edges_again(monkeypatch):
    monkeypatch.setattr(cache, "MAX_ORPHAN_BYTES", 0)
    built = built_graphs(monkeypatch)
    bits = torch.compile(
        lambda adj: as_graph(adj, 3, 3, self_loops=True)._structure.bits, backend="aot_eager", fullgraph=True
    )
    adj = adjacency()
    assert Mask.from_bits(bits(adj), 3).structure().num_edges == 5
    assert len(built) == 1 and built[0]() is not None
    del adj
    gc.collect()
    assert built[0]() is None


def test_a_graph_gets_its_loops_once_and_is_not_kept_alive():
    graph = Graph.from_edge_index(edge_list(), 3)
    looped = as_graph(graph, 3, 3, self_loops=True)
    assert looped.edge_ids.tolist() == [0, 1, -1, -1, -1]
    assert as_graph(graph, 3, 3, self_loops=True) is looped is as_graph(looped, 3, 3, self_loops=True)
    ref = weakref.ref(looped)
    del graph, looped
    gc.collect()
    assert ref() is None


def test_cached_graph_finds_equal_edges_again_and_sees_an_edit():
    edges = torch.tensor([[0, 1, 2], [1, 1, 0]])
    first = fastgat.cached_graph(edges, 3)
    assert fastgat.cached_graph(edges.clone(), 3)._structure is first._structure
    edges.numpy()[1, 0] = 2
    assert torch.equal(fastgat.cached_graph(edges, 3).edge_index, edges)
    assert fastgat.cached_graph(torch.eye(2, 3), (3, 2)).num_edges == 2
    assert fastgat.cached_graph(first, 3) is first
    with pytest.raises(TypeError, match="edges must be"):
        fastgat.cached_graph(None, 3)
