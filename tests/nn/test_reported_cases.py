"""Small cases with known answers, each of which some public implementation got wrong."""

import gc

import pytest
import torch
from torch.testing import assert_close

from fastgat.nn import GraphAttention, GraphAttentionV2
from tests.nn.helpers import random_edges

X = torch.tensor([[1.0], [2.0], [6.0]])
EDGES = torch.tensor([[1, 2], [0, 0]])
NO_EDGES = torch.empty(2, 0, dtype=torch.long)


@pytest.fixture(params=[GraphAttention, GraphAttentionV2])
def make(request):
    """Builds a layer with W = 1 whose score is LeakyReLU(k · x_source)."""

    @torch.no_grad()
    def build(k=0.0, self_loops=False, **options):
        layer = request.param(1, 1, bias=False, self_loops=self_loops, **options)
        for parameter in layer.parameters():
            parameter.zero_()
        layer.weight.fill_(1)
        layer.att[0] = k
        return layer

    return build


def check(result, expected):
    assert_close(result.flatten().float(), torch.tensor(expected, dtype=torch.float32), rtol=0, atol=1e-4)


def test_a_node_without_sources_gives_zero(make):
    check(make()(X, EDGES), [4, 0, 0])


@pytest.mark.parametrize(("k", "scale", "expected"), [(1, 1000, 6000), (-1, 1000, 2000), (1, 1, 5.9281)])
def test_scores_of_any_size_give_the_softmax(make, k, scale, expected):
    check(make(k)(X * scale, EDGES), [expected, 0, 0])


def test_stacked_samples_do_not_mix(make):
    check(make()(torch.stack([X, 2 * X]), EDGES)[:, 0], [4, 8])


def test_no_edges_give_zeros_and_zero_gradients(make):
    layer, x = make(1), X.clone().requires_grad_()
    out = layer(x, NO_EDGES)
    check(out, [0, 0, 0])
    for gradient in torch.autograd.grad(out.sum(), [x, *layer.parameters()]):
        assert (gradient == 0).all()


def test_loops_alone_return_the_values(make):
    check(make(self_loops=True)(X, NO_EDGES), [1, 2, 6])


@pytest.mark.parametrize("self_loops", [True, False])
def test_no_nodes_give_an_empty_result(make, self_loops):
    layer = make(self_loops=self_loops, edge_dim=2)
    assert layer(X[:0], NO_EDGES, edge_attr=torch.empty(0, 2)).shape == (0, 1)


def test_parallel_edges_count_twice(make):
    check(make()(X, torch.tensor([[1, 1, 2], [0, 0, 0]])), [3.3333, 0, 0])


def test_existing_loops_are_replaced(make):
    check(make(self_loops=True)(X, torch.tensor([[0, 0, 2], [0, 0, 0]])), [3.5, 2, 6])


def test_added_loops_come_last_in_the_returned_weights(make):
    _, weights = make(self_loops=True)(X, torch.tensor([[0, 1, 2], [0, 0, 0]]), return_attention=True)
    check(weights, [1 / 3, 1 / 3, 1 / 3, 1, 1])


def test_returned_weights_are_those_after_dropout(make):
    out, weights = make(dropout=0.5)(X.expand(50, 3, 1), EDGES, return_attention=True)
    assert weights.unique().tolist() == [0, 1]
    assert_close(out[:, 0], (weights * X[1:]).sum(1))


def test_dropout_of_one_gives_zero(make):
    check(make(dropout=1)(X, EDGES), [0, 0, 0])


def test_seventy_thousand_sources_in_float16(make):
    edges = torch.stack([torch.arange(70_000), torch.zeros(70_000, dtype=torch.long)])
    check(make().half()(torch.ones(70_000, 1).half(), edges)[0], [1])


def test_first_and_second_derivatives(make):
    x = X.clone().requires_grad_()
    (first,) = torch.autograd.grad(make(1)(x, EDGES)[0, 0], x, create_graph=True)
    check(first, [0, -0.0527, 1.0527])
    check(torch.autograd.grad(first[2, 0], x)[0], [0, 0.0328, -0.0328])


def test_a_bipartite_graph_gets_a_loop_for_each_shared_id(make):
    check(make(self_loops=True)((X, X[:2]), EDGES), [3, 2])


@pytest.mark.parametrize("node", [3, -1])
def test_a_node_id_out_of_range_is_named(make, node):
    with pytest.raises(IndexError, match=rf"(?<![\d-]){node}\b"):
        make()(X, torch.tensor([[1, node], [0, 0]]))


@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t.data, torch.Tensor.numpy], ids=["self", "data", "numpy"]
)
def test_edges_edited_in_place_are_seen(make, view):
    layer, edges = make(), EDGES.clone()
    check(layer(X, edges), [4, 0, 0])
    view(edges)[1, 1] = 1
    check(layer(X, edges), [2, 6, 0])


def test_a_new_graph_at_every_step_leaves_nothing_behind(make):
    layer, x, alive = make(1), torch.randn(30, 1), []
    for _ in range(2):
        for _ in range(500):
            layer(x, random_edges(30, 30, 60)).sum().backward()
        gc.collect()
        alive.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))
    assert alive[1] <= alive[0]
