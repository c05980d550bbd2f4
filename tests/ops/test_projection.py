"""Each way to a projection equals `F.linear`."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fastgat.backends import plan
from fastgat.nn import GraphAttention, GraphTransformer
from fastgat.ops import feature_dropout, projection
from tests.nn.helpers import assert_same_with_gradients, random_edges, randomised
from tests.probes import kernel_calls


@pytest.fixture
def sparse_products(monkeypatch):
    calls, aggregate = [], projection.aggregate
    monkeypatch.setattr(projection, "aggregate", lambda *a, **k: calls.append(1) or aggregate(*a, **k))
    return calls


def words(density=0.01):
    return torch.randn(700, 400, dtype=torch.float64) * (torch.rand(700, 400) < density)


def assert_is_linear(x):
    leaves = [torch.randn(shape, dtype=x.dtype, requires_grad=True) for shape in ((9, x.shape[1]), (9,))]
    wanted, upstream = [*leaves, *[x] * x.requires_grad], torch.randn(len(x), 9, dtype=x.dtype)
    ours, plain = projection.project(x, *leaves), F.linear(x.to_dense(), *leaves)
    assert_close(ours, plain, equal_nan=True)
    assert_close(*(torch.autograd.grad(out, wanted, upstream) for out in (ours, plain)), equal_nan=True)


@pytest.mark.parametrize(
    "change", [torch.clone, torch.t, torch.zeros_like, torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr]
)
def test_the_sparse_product_equals_the_dense_one(sparse_products, change):
    assert_is_linear(change(words()))
    assert sparse_products


def test_a_nan_feature_is_not_taken_for_a_zero(sparse_products):
    x = words()
    x[5, 7] = torch.nan
    assert_is_linear(x)
    assert sparse_products


def test_other_features_are_multiplied_densely(sparse_products):
    zero_where_sampled = words(0.5)
    zero_where_sampled[:: 700 // 16] = 0
    for x in (words(0.5), zero_where_sampled, words().requires_grad_(), words()[:20]):
        assert_is_linear(x)
    assert not sparse_products


def test_repeated_entries_add_up_and_new_values_are_seen(sparse_products):
    entries = words().to_sparse()
    for _ in range(2):
        values = torch.randn(2 * len(entries.values()), dtype=torch.float64)
        assert_is_linear(
            torch.sparse_coo_tensor(
                entries.indices().repeat(1, 2), values, entries.shape, check_invariants=True
            )
        )
    assert len(sparse_products) == 2


@pytest.mark.parametrize("change", [torch.clone, torch.t])
def test_listed_features_lose_the_entries_that_dense_ones_would(change):
    x = change(words())
    torch.manual_seed(5)
    listed = projection.dropped_for(x, x.new_empty(9, x.shape[1]), 0.6)
    torch.manual_seed(5)
    assert listed.is_sparse
    assert torch.equal(listed.to_dense(), feature_dropout(x, 0.6))


@pytest.mark.parametrize("owns", [False, True])
@pytest.mark.parametrize("change", [torch.clone, torch.t, lambda x: x[:, ::2], lambda x: x[:1].expand_as(x)])
def test_a_large_dense_product_by_either_library(monkeypatch, owns, change):
    monkeypatch.setattr(plan, "OWNS_LARGE_PRODUCTS", owns)
    monkeypatch.setattr(plan, "is_large_product", lambda *_: True)
    assert_is_linear(change(torch.randn(1100, 37, dtype=torch.float64)).requires_grad_())


@pytest.mark.parametrize("kind", [GraphAttention, GraphTransformer])
@pytest.mark.parametrize("change", [torch.clone, torch.Tensor.to_sparse])
def test_a_layer_lists_its_features_once_and_stays_one_call(sparse_products, monkeypatch, kind, change):
    listings, edge_graph = [], projection.edge_graph
    monkeypatch.setattr(projection, "edge_graph", lambda *a, **k: listings.append(1) or edge_graph(*a, **k))
    x, edges, layer = words(), random_edges(700, 700, 2000), randomised(kind(400, 8, 2, residual=True))
    with kernel_calls() as calls:
        out = layer(change(x), edges)
    assert len(listings) == 1 and sparse_products and (calls["layer"], calls["attention"]) == (1, 0)
    assert_same_with_gradients(out, layer(x.requires_grad_(), edges), list(layer.parameters()))


@pytest.mark.parametrize("name", ["weight", "weight_key"])
def test_a_nan_in_a_weight_is_not_hidden_by_the_zeros_of_dense_features(name):
    x, edges, layer = words(), random_edges(700, 700, 2000), randomised(GraphTransformer(400, 8, 2))
    getattr(layer, name).data[0, 0] = torch.nan
    out = layer(x, edges)
    assert out[:, 0].isnan().all()
    assert_close(out, layer(x.requires_grad_(), edges), equal_nan=True)
