import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map

from fastgat import Graph, NeighborLoader, sample_neighbors
from fastgat.graph import adjacency_graph, structure
from tests.problems import random_edges

ADJ = torch.tensor([[0, 2, 0, -1], [0, 0, 0, 0], [3, 0, 1, 0]])
EDGES = [[1, 3, 0, 2], [0, 0, 2, 2]]


def facts(graph):
    sizes = graph.num_src, graph.num_dst, graph.num_edges, graph.num_given_edges
    return sizes, graph.is_dense, graph.has_empty_rows, graph.edge_index.tolist(), graph.edge_ids.tolist()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_edges_keep_the_callers_order(dtype):
    edges = random_edges(30, 20, 200)
    graph = Graph.from_edge_index(edges.t().contiguous().t().to(dtype), (30, 20))
    assert facts(graph) == ((30, 20, 200, 200), False, True, edges.tolist(), list(range(200)))
    assert torch.equal(graph.in_degree, edges[1].bincount(minlength=20))
    assert graph.batch_shape == ()


def test_loops_are_replaced_and_come_last():
    graph = Graph.from_edge_index(torch.tensor([[0, 2, 1, 0], [0, 0, 1, 1]]), (3, 2), self_loops=True)
    assert facts(graph) == ((3, 2, 4, 4), False, False, [[2, 0, 0, 1], [0, 1, 0, 1]], [1, 3, -1, -1])


@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize(
    "sizes", [(9, 9, 90), (5, 40, 30), (40, 5, 30), (1, 1, 3), (0, 0, 0), (300, 300, 9000)]
)
def test_the_counting_sort_and_the_gpus_sort_agree(sizes, self_loops):
    arguments = (random_edges(*sizes) if sizes[2] else torch.zeros(2, 0).long(), *sizes[:2], self_loops)
    ours, portable = structure._counting_sort(*arguments), structure.sort_by_torch(*arguments)
    torch.testing.assert_close(ours.tensors(), portable.tensors())
    assert ours.has_empty_rows == portable.has_empty_rows


@pytest.mark.parametrize("sort", [structure._counting_sort, structure.sort_by_torch])
@pytest.mark.parametrize("bad", [3, -1, 10**12, 2**32, -(2**63), 2**63 - 1])
@pytest.mark.parametrize("row", [0, 1])
def test_a_bad_node_id_is_named(sort, row, bad):
    edges = torch.tensor([[1, 2], [0, 0]])
    edges[row, 1] = bad
    with pytest.raises(IndexError, match=rf"edge_index\[{row}, 1\] is node id {bad}, but there are 3 "):
        sort(edges, 3, 3, True)


DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("layout", ["rows", "columns", "slice"])
def test_dense_adjacencies_of_any_dtype_and_layout(dtype, positive, layout):
    dtype = getattr(torch, dtype)
    special = [-0.0, torch.nan, -torch.nan, torch.inf, -torch.inf, 1e-7] if dtype.is_floating_point else []
    values = torch.tensor([0, 0, 1, -1, 127, -128, *special]).to(dtype)
    adj = values[torch.randint(len(values), (70, 101))]
    adj = {"rows": adj, "columns": adj.t(), "slice": adj[1:, 3:]}[layout]
    graph = adjacency_graph(adj, *adj.shape[::-1], positive=positive)
    expected = adj > 0 if positive else adj != 0
    assert torch.equal(graph.edge_index, expected.nonzero().t().flip(0))
    assert graph.is_dense


def test_edge_ids_of_a_dense_adjacency_index_its_entries():
    assert ADJ.flatten()[Graph.from_adjacency(ADJ).edge_ids].tolist() == [2, -1, 3, 1]
    assert Graph.from_adjacency(ADJ, self_loops=True).edge_ids.tolist() == [-1, 1, 3, -1, 8, -1]


def test_which_graphs_have_their_targets_among_their_sources():
    edges = torch.tensor(EDGES)
    whole, two_sides = Graph.from_edge_index(edges, 4), Graph.from_edge_index(edges, (4, 4))
    blocks = [next(iter(NeighborLoader(whole, [2], [0], num_workers=n))).blocks[0] for n in (0, 1)]
    same = [whole, sample_neighbors(whole, 1), *blocks]
    unrelated = [two_sides, sample_neighbors(two_sides, 1), Graph.from_adjacency(ADJ[:, :3].to_sparse())]
    for trip in (
        lambda graph: graph,
        lambda graph: graph.to("meta"),
        lambda graph: tree_map(torch.clone, graph),
        lambda graph: adjacency_graph(graph, graph.num_src, graph.num_dst, self_loops=True),
        through_torch_save,
    ):
        assert [trip(graph).targets_are_sources for graph in same + unrelated] == [True] * 4 + [False] * 3


def test_format_1_kept_no_note_of_the_two_sides():
    whole = Graph.from_edge_index(torch.tensor(EDGES), 4)
    sides = [Graph.from_edge_index(torch.tensor(EDGES), (4, 3), self_loops=loops) for loops in (True, False)]
    found = []
    for graph in (whole, NeighborLoader(whole, [2]).sample([0]).blocks[0], *sides):
        old = {"num_nodes", "self_loops", "edge_index", "edge_ids", "num_given_edges"}
        loaded = Graph.__new__(Graph)
        loaded.__setstate__({key: graph.__getstate__()[key] for key in old} | {"version": 1})
        found.append(loaded.targets_are_sources)
    assert found == [True, True, True, False]


def test_graphs_stored_in_format_2_load():
    stored = Path(__file__).parents[1] / "release/stored/graphs-2.pickle"
    two_sides, block, looped, dense = graphs = pickle.loads(stored.read_bytes())
    assert [graph.targets_are_sources for graph in graphs] == [False, True, True, True]
    assert two_sides.edge_index.tolist() == EDGES
    assert (block.edge_index.tolist(), block.edge_ids.tolist()) == ([[1, 2], [0, 0]], [0, 1])
    assert (looped.edge_ids.tolist(), dense.edge_index.tolist()) == ([1, 2, -1, -1], [[0, 1], [0, 1]])


def test_a_graph_is_immutable():
    edges = torch.tensor(EDGES)
    graph = Graph.from_edge_index(edges, 4)
    edges.fill_(99), graph.edge_index.fill_(99), graph.edge_ids.fill_(99)
    assert facts(graph)[3:] == (EDGES, [0, 1, 2, 3])
    with pytest.raises(AttributeError):
        graph.num_src = 5


def through_torch_save(graph):
    file = io.BytesIO()
    torch.save(graph, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("trip", [copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g)), through_torch_save])
@pytest.mark.parametrize("self_loops", [False, True])
def test_copies_are_equal(trip, self_loops):
    from_edges = Graph.from_edge_index(torch.tensor(EDGES), (4, 3), self_loops=self_loops)
    for graph in (from_edges, Graph.from_adjacency(ADJ, self_loops=self_loops)):
        assert facts(trip(graph)) == facts(graph)


def test_a_newer_format_is_refused():
    state = Graph.from_adjacency(ADJ).__getstate__() | {"version": 99}
    with pytest.raises(ValueError, match="format version 99"):
        Graph.__new__(Graph).__setstate__(state)


def test_moving_between_devices():
    graph = Graph.from_edge_index(torch.tensor(EDGES), 4)
    assert graph.to("cpu") is graph
    assert (graph.to("meta").device.type, graph.to("meta").num_edges) == ("meta", 4)
    with pytest.raises(TypeError, match="device must be"):
        graph.to(torch.float32)


@pytest.mark.parametrize(
    ("edges", "num_nodes", "error", "message"),
    [
        (EDGES, 4, TypeError, "edge_index must be an int32 or int64 tensor"),
        (torch.zeros(2, 3), 4, TypeError, "edge_index must be an int32 or int64 tensor"),
        (torch.zeros(3, 2).long(), 4, ValueError, r"edge_index must be a dense tensor of shape \[2, E\]"),
        (torch.zeros(2, 2).long().to("meta"), 4, ValueError, "meta tensor"),
        (torch.zeros(2, 1).long().expand(2, 2**31), 4, ValueError, "2,147,483,648 edges; the limit"),
        (torch.tensor(EDGES), 4.0, TypeError, "num_nodes must be an integer or a pair"),
        (torch.tensor(EDGES), None, TypeError, "num_nodes must be an integer or a pair"),
        (torch.tensor(EDGES), (4, 4, 4), TypeError, "num_nodes must be an integer or a pair"),
        (torch.tensor(EDGES), -1, ValueError, "num_nodes must be between 0 and"),
        (torch.tensor(EDGES), 10**12, ValueError, "num_nodes must be between 0 and"),
    ],
)
def test_bad_edge_lists(edges, num_nodes, error, message):
    with pytest.raises(error, match=message):
        Graph.from_edge_index(edges, num_nodes)


def test_bad_adjacencies():
    with pytest.raises(TypeError, match="adj must be a tensor or a SciPy sparse matrix"):
        Graph.from_adjacency([[1]])
    with pytest.raises(ValueError, match="adj must have shape"):
        Graph.from_adjacency(torch.ones(3))
