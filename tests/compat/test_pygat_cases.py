"""Small cases with known answers, and rows that have no edge."""

import pytest
import torch
from torch.testing import assert_close

from fastgat.compat import pygat
from fastgat.compat.pygat import GAT, GraphAttentionLayer, SpGAT, SpGraphAttentionLayer
from tests.nn.helpers import leaf
from tests.probes import LargestFloat

X = torch.tensor([[1.0], [2.0], [6.0]])
ADJ = torch.tensor([[0.0, 1, 1], [0, 0, 0], [0, 0, 0]])

both_layers = pytest.mark.parametrize("kind", [GraphAttentionLayer, SpGraphAttentionLayer])


def make(kind, k=0.0, dropout=0.0):
    """A layer with W = 1 and no ELU, in which k scores the source."""
    layer = kind(1, 1, dropout, 0.2, concat=False)
    layer.load_state_dict({"W": torch.ones(1, 1), "a": torch.tensor([0.0, k]).view_as(layer.a)})
    return layer


def check(result, expected):
    assert_close(result.flatten().float(), torch.tensor(expected, dtype=torch.float32), rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("kind", "expected"), [(GraphAttentionLayer, [4, 3, 3]), (SpGraphAttentionLayer, [4, 0, 0])]
)
def test_a_row_without_edges_gives_the_mean_if_dense_and_zero_if_sparse(kind, expected, dtype):
    out = make(kind).to(dtype)(X.to(dtype), ADJ.to(dtype))
    assert out.dtype == dtype
    check(out, expected)


@pytest.mark.parametrize(
    ("k", "scale", "dense", "sparse"), [(1, 1000, 6000, 2000), (-1, 1000, 2000, 6000), (1, 1, 5.9281, 2.0719)]
)
def test_the_sparse_layer_mirrors_the_dense_one_and_neither_overflows(k, scale, dense, sparse):
    check(make(GraphAttentionLayer, k)(X * scale, ADJ)[0], [dense])
    check(make(SpGraphAttentionLayer, k)(X * scale, ADJ)[0], [sparse])


@both_layers
def test_stacked_samples_do_not_mix(kind):
    check(make(kind)(torch.stack([X, 2 * X]), ADJ)[:, 0], [4, 8])


@both_layers
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_no_nodes_give_an_empty_result(kind, dropout):
    assert make(kind, dropout=dropout)(X[:0], ADJ[:0, :0]).shape == (0, 1)


def test_no_edges_give_the_sparse_layer_zero_gradients():
    layer = make(SpGraphAttentionLayer, 1)
    layer(X, torch.zeros(3, 3)).sum().backward()
    check(torch.cat([layer.W.grad, layer.a.grad], 1), [0, 0, 0])


@both_layers
def test_dropout_of_one_gives_zero(kind):
    check(make(kind, dropout=1.0)(X, ADJ), [0, 0, 0])


@both_layers
@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t.data, torch.Tensor.numpy], ids=["self", "data", "numpy"]
)
def test_an_adjacency_edited_in_place_is_seen(kind, view):
    layer, adj = make(kind), ADJ.clone()
    check(layer(X, adj)[0], [4])
    view(adj)[0, 1], view(adj)[1, 1] = 0, 1
    check(layer(X, adj)[:2], [6, 2])


def test_the_sparse_layer_obeys_its_dropout_module():
    layer = make(SpGraphAttentionLayer, dropout=1.0).eval()
    check(layer(X, ADJ), [4, 0, 0])
    layer.dropout.train()
    check(layer(X, ADJ), [0, 0, 0])


def test_each_row_without_edges_drops_its_own_sources():
    # With one-hot values, the output is the matrix of attention weights.
    layer, adj = GraphAttentionLayer(64, 64, 0.25, 0.2, concat=False), torch.eye(64)
    layer.W.data = torch.eye(64)
    adj[10:40] = 0
    weights, empty = layer(torch.eye(64).expand(2, 64, 64), adj), (adj.sum(-1) == 0).expand(2, 64)
    assert_close(weights[empty].unique(), torch.tensor([0, 1 / 64 / 0.75]))
    assert (weights[empty] == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert len(weights[empty].unique(dim=0)) == 60
    assert (weights * (1 - adj))[~empty].count_nonzero() == 0


def test_gradients_through_dropped_rows_without_edges():
    layer = GraphAttentionLayer(2, 3, 0.5, 0.2).double()

    def seeded_layer(x):
        torch.manual_seed(1)
        return layer(x, ADJ)

    assert torch.autograd.gradcheck(seeded_layer, leaf(3, 2))


def test_rows_without_edges_cost_nothing_when_there_are_none(monkeypatch):
    monkeypatch.delattr(pygat.Graph, "in_degree")
    check(make(GraphAttentionLayer)(X, torch.eye(3)), [1, 2, 6])


@pytest.mark.parametrize("kind", [GAT, SpGAT])
def test_a_large_ring_needs_no_square_float_tensor(kind):
    nodes = torch.arange(10_242)
    adj = torch.zeros(len(nodes), len(nodes))
    adj[nodes, nodes.roll(1)] = adj[nodes, nodes.roll(-1)] = 1
    adj[:3] = 0
    model, x = kind(4, 8, 3, 0.6, 0.2, 8), torch.randn(len(nodes), 4)
    with LargestFloat() as largest:
        model(x, adj).sum().backward()
    assert len(nodes) * 64 <= largest.numel < adj.numel() / 20


def test_the_dense_model_exports_to_onnx(tmp_path):
    reference = pytest.importorskip("onnx.reference")
    model, x, adj = pygat.GAT(4, 3, 2, 0.5, 0.2, 2).eval(), torch.randn(6, 4), torch.rand(6, 6).round()
    adj[0] = 0
    path = str(tmp_path / "model.onnx")
    torch.onnx.export(model, (x, adj.t()), path, input_names=["x", "adj"], dynamo=False)
    (out,) = reference.ReferenceEvaluator(path).run(None, {"x": x.numpy(), "adj": adj.numpy()})
    torch.testing.assert_close(torch.from_numpy(out), model(x, adj))
