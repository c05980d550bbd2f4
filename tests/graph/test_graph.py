import copy
import io
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

from fastgat import Graph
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
    ours, portable = structure._counting_sort(*arguments), structure._device_sort(*arguments)
    torch.testing.assert_close(ours.tensors(), portable.tensors())
    assert ours.has_empty_rows == portable.has_empty_rows


@pytest.mark.parametrize("sort", [structure._counting_sort, structure._device_sort])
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


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse_coo,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        lambda adj: adj.to_sparse_bsr((1, 2)),
        lambda adj: scipy.sparse.csc_matrix(adj.numpy()),
        lambda adj: scipy.sparse.coo_array(adj.numpy()),
        lambda adj: scipy.sparse.lil_matrix(adj.numpy().astype(np.uint32)),
    ],
)
def test_sparse_adjacencies(convert):
    graph = Graph.from_adjacency(convert(ADJ))
    assert (graph.edge_index.tolist(), graph.num_src, graph.num_dst, graph.is_dense) == (EDGES, 4, 3, False)


def test_stored_zeros_are_no_edges_and_repeated_entries_add_up():
    rows, columns, values = [0, 0, 0, 1, 1, 1], [0, 1, 1, 0, 0, 1], [0.0, 1, -1, 1, 1, 5]
    matrix = scipy.sparse.coo_matrix((values, (rows, columns)))
    for adj in (matrix, torch.sparse_coo_tensor([rows, columns], values, check_invariants=True)):
        assert facts(Graph.from_adjacency(adj))[3:] == ([[0, 1], [1, 1]], [2, 3])
        assert Graph.from_adjacency(adj, self_loops=True).edge_ids.tolist() == [2, -1, -1]
    assert matrix.nnz == 6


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
