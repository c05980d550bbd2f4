import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

from fastgat import Graph, aggregate, gat_attention, nn, sample_neighbors

MATRIX = torch.tensor([[1.0, 2, 0, 3], [4, 5, 6, 0], [0, 7, 8, 9], [10, 0, 11, 12]])
FULL = torch.arange(1.0, 17).view(4, 4)


def own_values(adj):
    if isinstance(adj, torch.Tensor):
        return (adj._values() if adj.is_sparse else adj.values()).flatten()
    listed = {"lil": lambda: np.concatenate(adj.data), "dok": lambda: np.array(list(adj.values()))}
    return torch.tensor(listed.get(adj.format, lambda: adj.data)().ravel().astype(np.float32))


def backwards_coo(matrix):
    entries = matrix.to_sparse()
    return torch.sparse_coo_tensor(entries.indices().flip(1), entries.values().flip(0), check_invariants=True)


def unsorted_csr(matrix):
    csr = matrix.flip(1).to_sparse_csr()
    parts = (csr.crow_indices(), 3 - csr.col_indices(), csr.values())
    return torch.sparse_csr_tensor(*parts, (4, 4), check_invariants=False)


FORMS = {
    "coo": torch.Tensor.to_sparse_coo,
    "unsorted coo": backwards_coo,
    "csr": torch.Tensor.to_sparse_csr,
    "unsorted csr": unsorted_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda matrix: matrix.to_sparse_bsr((2, 2)),
    "bsc": lambda matrix: matrix.to_sparse_bsc((2, 1)),
    "scipy bsr": lambda matrix: scipy.sparse.bsr_array(matrix.numpy(), blocksize=(2, 2)),
    "scipy unsigned": lambda matrix: scipy.sparse.csc_matrix(matrix.numpy().astype(np.uint32)),
    **{
        f"scipy {name}": lambda matrix, name=name: scipy.sparse.csc_array(matrix.numpy()).asformat(name)
        for name in ("coo", "csr", "csc", "lil", "dok", "dia")
    },
}
each_form = pytest.mark.parametrize("form", FORMS)


@each_form
@pytest.mark.parametrize("self_loops", [False, True])
def test_edge_ids_lead_back_to_the_stored_entries(form, self_loops):
    adj = FORMS[form](MATRIX)
    graph = Graph.from_adjacency(adj, self_loops=self_loops)
    (src, dst), ids = graph.edge_index, graph.edge_ids
    assert (graph.num_edges, graph.num_given_edges) == (12, len(own_values(adj)))
    assert torch.equal(ids < 0, (src == dst) & self_loops)
    assert torch.equal(own_values(adj)[ids[ids >= 0]], MATRIX[dst, src][ids >= 0])


@pytest.mark.parametrize("form", [form for form in FORMS if form != "scipy dia"])
def test_a_matrixs_own_values_stay_on_their_edges(form):
    adj, x = FORMS[form](FULL), torch.randn(4, 3)
    values, graph = own_values(adj), Graph.from_adjacency(adj)
    assert_close(aggregate(x, graph, "sum", edge_weight=values), FULL @ x)
    only_seven = sample_neighbors(graph, 1, weight=values == 7)
    assert only_seven.edge_index.tolist() == [[2], [1]]
    layer, (src, dst) = nn.GraphAttention(3, 2, edge_dim=1), torch.ones(4, 4).nonzero().t().flip(0)
    by_row, own = FULL.view(-1, 1) / 9, values[:, None] / 9
    expected = layer(x, torch.stack([src, dst]), edge_attr=by_row, edge_bias=by_row)
    for given in (adj, graph):
        assert_close(layer(x, given, edge_attr=own, edge_bias=own), expected)


def test_stored_zeros_are_no_edges_and_their_values_are_refused():
    adj = MATRIX.to_sparse_bsr((2, 2))
    values = own_values(adj)
    with pytest.raises(ValueError, match="stored zeros"):
        nn.GraphAttention(3, 2)(torch.randn(4, 3), adj, edge_bias=values[:, None])
    with pytest.raises(ValueError, match="stored zeros"):
        sample_neighbors(Graph.from_adjacency(adj), 1, weight=values)


def test_repeated_entries_add_up_and_have_no_edge_ids():
    rows, columns, values = [1, 0, 0, 0, 1, 1], [1, 0, 1, 1, 0, 0], [5.0, 0, 1, -1, 1, 1]
    matrix = scipy.sparse.coo_matrix((values, (rows, columns)))
    for adj in (matrix, torch.sparse_coo_tensor([rows, columns], values, check_invariants=True)):
        graph = pickle.loads(pickle.dumps(Graph.from_adjacency(adj)))
        assert graph.edge_index.tolist() == [[0, 1], [1, 1]]
        with pytest.raises(ValueError, match="coalesce"):
            _ = graph.edge_ids
        layer, x, bias = nn.GraphAttention(3, 2), torch.randn(2, 3), torch.randn(2, 1)
        assert_close(layer(x, graph, edge_bias=bias), layer(x, graph.edge_index, edge_bias=bias))
    assert matrix.nnz == 6


def test_values_of_the_right_count_in_the_wrong_order_are_refused():
    looped = Graph.from_adjacency(MATRIX.to_sparse_csr(), self_loops=True)
    for graph in (looped, pickle.loads(pickle.dumps(looped)), Graph.from_adjacency(MATRIX.to_sparse_csc())):
        with pytest.raises(ValueError, match="not in the order of"):
            sample_neighbors(graph, 1, weight=MATRIX.to_sparse_csr().values())
        src, dst = graph.edge_index
        assert sample_neighbors(graph, 1, weight=MATRIX[dst, src]).num_edges == 4
    ones = Graph.from_adjacency(torch.ones(4, 4).to_sparse_csr(), self_loops=True)
    assert sample_neighbors(ones, 1, weight=torch.ones(16)).num_edges == 4


@pytest.mark.parametrize(("form", "cause"), [("csr", "not in the order of"), ("bsr", "stored zeros")])
def test_operators_and_layers_refuse_values_that_do_not_follow_the_loops(form, cause):
    adj, x = FORMS[form](MATRIX), torch.randn(4, 3)
    graph, values = Graph.from_adjacency(adj, self_loops=True), own_values(adj)[:, None]
    for call in (
        lambda: aggregate(x, graph, edge_weight=values[:, 0]),
        lambda: gat_attention(x[:, None], None, None, graph, edge_bias=values),
        lambda: nn.GraphAttention(3, 2, edge_dim=1)(x, graph, edge_attr=values),
    ):
        with pytest.raises(ValueError, match=cause):
            call()
