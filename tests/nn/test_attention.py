"""The layers against their formulas, written out edge by edge."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fastgat.graph import Graph
from fastgat.nn import GraphAttention, GraphAttentionV2, GraphTransformer
from tests.nn.helpers import EXACT, assert_same_with_gradients, leaf, random_edges, randomised
from tests.probes import LargestFloat

every_layer = pytest.mark.parametrize("kind", [GraphAttention, GraphAttentionV2, GraphTransformer])


def by_formula(layer, x, edges, edge_attr=None, edge_bias=None):
    x_src, x_dst = x if isinstance(x, tuple) else (x, x)
    src, dst = edges
    if layer.self_loops:
        keep, nodes = src != dst, torch.arange(min(len(x_src), len(x_dst)))
        src, dst = src[keep], dst[keep]
        if edge_attr is not None:
            means = [edge_attr[keep][dst == i].sum(0) / max(1, int((dst == i).sum())) for i in nodes]
            edge_attr = torch.vstack([edge_attr[keep], *means])
        if edge_bias is not None:
            edge_bias = torch.vstack([edge_bias[keep], edge_bias.new_zeros(len(nodes), edge_bias.shape[1])])
        src, dst = torch.cat([src, nodes]), torch.cat([dst, nodes])

    shape = (-1, layer.heads, layer.out_features)
    value = (x_src @ layer.weight.T).view(shape)[src]
    query = (x_dst @ (layer.weight if layer.weight_dst is None else layer.weight_dst).T).view(shape)[dst]
    edge = None if edge_attr is None else (edge_attr @ layer.weight_edge.T).view(shape)
    if isinstance(layer, GraphAttention):
        z = value * layer.att[0] + query * layer.att[1] + (0 if edge is None else edge * layer.att_edge)
        scores = F.leaky_relu(z.sum(-1), layer.negative_slope)
    elif isinstance(layer, GraphTransformer):
        query = query if layer.bias_dst is None else query + layer.bias_dst.view(shape)
        key = (x_src @ layer.weight_key.T).view(shape)[src]
        key, value = (key, value) if edge is None else (key + edge, value + edge)
        scores = (query * key).sum(-1) / layer.out_features**0.5
    else:
        z = value + query + (0 if edge is None else edge)
        z = z if layer.bias_dst is None else z + layer.bias_dst.view(shape)
        scores = (F.leaky_relu(z, layer.negative_slope) * layer.att).sum(-1)
    mass = (scores if edge_bias is None else scores + edge_bias).exp()

    incoming = F.one_hot(dst, len(x_dst)).T.double()
    weights = mass / (incoming @ mass)[dst]
    out = torch.einsum("ie,eh,ehd->ihd", incoming, weights, value)
    out = out.flatten(1) if layer.concat else out.mean(1)
    if layer.residual:
        out = out + (x_dst if x_dst.shape == out.shape else x_dst @ layer.weight_residual.T)
    return out if layer.bias is None else out + layer.bias, weights


@every_layer
@pytest.mark.parametrize("in_features", [5, 12, 17])  # narrower than, equal to and wider than H·D
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"self_loops": False, "bias": False},
        {"concat": False, "residual": True},
        {"residual": True, "negative_slope": -0.7},
    ],
    ids=str,
)
def test_outputs_weights_and_gradients_follow_the_formula(kind, in_features, options):
    layer = randomised(kind(in_features, 4, 3, **options))
    x, edges = leaf(11, in_features), random_edges(11, 10, 37)
    ours = layer(x, edges, return_attention=True)
    assert_same_with_gradients(ours, by_formula(layer, x, edges), [x, *layer.parameters()])


@every_layer
@pytest.mark.parametrize("self_loops", [True, False])
@pytest.mark.parametrize("prepared", [True, False])
@pytest.mark.parametrize("bias_heads", [1, 3])
def test_edge_terms_stay_with_their_edges(kind, self_loops, prepared, bias_heads):
    layer = randomised(kind(5, 4, 3, edge_dim=2, self_loops=self_loops))
    x, edges, attr, bias = leaf(7, 5), random_edges(7, 6, 31), leaf(31, 2), leaf(31, bias_heads)
    assert (edges[0] == edges[1]).any()
    graph = Graph.from_edge_index(edges, 7) if prepared else edges.int()
    ours = layer(x, graph, edge_attr=attr, edge_bias=bias, return_attention=True)
    expected = by_formula(layer, x, edges, attr, bias)
    assert_same_with_gradients(ours, expected, [x, attr, bias, *layer.parameters()])


@every_layer
def test_a_graph_built_with_loops_takes_edge_terms_in_its_own_order(kind):
    layer, x = randomised(kind(5, 4, 3, edge_dim=2)), leaf(7, 5)
    graph = Graph.from_edge_index(random_edges(7, 7, 20), 7, self_loops=True)
    attr = leaf(graph.num_edges, 2)
    ours = layer(x, graph, edge_attr=attr)
    layer.self_loops = False
    assert_close(ours, by_formula(layer, x, graph.edge_index.long(), attr)[0], **EXACT)


@every_layer
@pytest.mark.parametrize("in_features", [5, (5, 5), (5, 8)], ids=str)
@pytest.mark.parametrize("num_dst", [4, 13])
@pytest.mark.parametrize("loops", [False, True])
def test_bipartite_pairs_follow_the_formula(kind, in_features, num_dst, loops):
    layer = randomised(kind(in_features, 4, 3, edge_dim=2, residual=True, self_loops=loops))
    x = leaf(9, 5), leaf(num_dst, 5 if in_features == 5 else in_features[1])
    edges, attr = random_edges(9, num_dst, 29), leaf(29, 2)
    ours = layer(x, edges, edge_attr=attr, return_attention=True)
    assert_same_with_gradients(ours, by_formula(layer, x, edges, attr), [*x, attr, *layer.parameters()])


@every_layer
@pytest.mark.parametrize("shared", [True, False])
def test_leading_dimensions_are_independent_samples(kind, shared):
    layer = randomised(kind(5, 4, 3, edge_dim=2, residual=True))
    x, edges, attr = leaf(2, 3, 7, 5), random_edges(7, 7, 19), leaf(19, 2) if shared else leaf(2, 3, 19, 2)
    samples = zip(x.flatten(0, 1), attr.expand(2, 3, 19, 2).flatten(0, 1), strict=True)
    expected = torch.stack([by_formula(layer, one, edges, terms)[0] for one, terms in samples])
    ours = layer(x, edges, edge_attr=attr)
    assert_same_with_gradients(ours, expected.view(2, 3, 7, 12), [x, attr, *layer.parameters()])


@every_layer
@pytest.mark.parametrize("form", [torch.Tensor.bool, torch.Tensor.double, torch.Tensor.to_sparse])
def test_an_adjacency_means_the_same_as_its_edges(kind, form):
    layer, x, adj = randomised(kind(5, 4, 3)), leaf(9, 5), (torch.rand(9, 9) < 0.3).double()
    assert_close(layer(x, form(adj)), by_formula(layer, x, adj.nonzero().T.flip(0))[0], **EXACT)


@every_layer
@pytest.mark.parametrize("all_pairs", [True, False])
def test_edge_terms_are_dense_with_a_dense_adjacency_or_no_graph(kind, all_pairs):
    layer, x = randomised(kind(5, 4, 3, edge_dim=2, self_loops=False)), (leaf(7, 5), leaf(4, 5))
    adj, attr, bias = torch.rand(4, 7) < (2 if all_pairs else 0.5), leaf(4, 7, 2), leaf(4, 7, 3)
    out, weights = layer(x, None if all_pairs else adj, edge_attr=attr, edge_bias=bias, return_attention=True)
    expected = by_formula(layer, x, adj.nonzero().T.flip(0), attr[adj], bias[adj])
    assert_same_with_gradients((out, weights[adj]), expected, [*x, attr, bias, *layer.parameters()])


@every_layer
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize("in_features", [5, 12])
def test_sparse_features_equal_dense_ones(kind, layout, in_features):
    layer, edges = randomised(kind(in_features, 4, 3, residual=True)), random_edges(9, 9, 25)
    x = torch.randn(9, in_features, dtype=torch.float64).relu()
    ours = layer(x.to_sparse(layout=layout), edges)
    assert_same_with_gradients(ours, layer(x, edges), list(layer.parameters()))


@every_layer
@pytest.mark.parametrize("option", ["dropout", "value_dropout"])
def test_dropout_is_unbiased_and_only_in_training(kind, option):
    layer, x, edges = randomised(kind(5, 4, 3, **{option: 0.4})), leaf(6, 5), random_edges(6, 6, 20)
    expected = by_formula(layer, x, edges)[0]
    draws = layer(x.expand(4000, 6, 5), edges)
    assert draws.std(0).min() > 0
    assert ((draws.mean(0) - expected).abs() < 5 * draws.std(0) / 4000**0.5).all()
    assert_close(layer.eval()(x, edges), expected, **EXACT)


@every_layer
def test_value_dropout_leaves_the_weights_alone(kind):
    layer, x, edges = randomised(kind(5, 4, 3, value_dropout=0.5)), leaf(6, 5), random_edges(6, 6, 20)
    assert_close(layer(x, edges, return_attention=True)[1], by_formula(layer, x, edges)[1], **EXACT)


def test_gat_turns_edge_features_into_scores_without_widening_them():
    layer, edges = GraphAttention(5, 32, 4, edge_dim=3), random_edges(10, 10, 2000)
    attr = torch.randn(2000, 3, requires_grad=True)
    with LargestFloat() as largest:
        layer(torch.randn(10, 5), edges, edge_attr=attr).sum().backward()
    assert 2000 * 3 <= largest.numel <= (2000 + 10) * 4


@every_layer
def test_the_mean_on_a_loop_is_summed_in_float32(kind):
    layer, x = kind(1, 1, edge_dim=1).half(), torch.ones(2, 1).half()
    edges, attr = torch.tensor([[1], [0]]).expand(2, 70_000), torch.ones(70_000, 1).half()
    _, weights = layer(x, edges, edge_attr=attr, return_attention=True)
    assert weights[-2] == weights[0] > 0


@every_layer
def test_reset_parameters_redraws_everything_as_the_constructor_does(kind):
    layer = randomised(kind((5, 6), 4, 3, edge_dim=2, residual=True)).float()
    torch.manual_seed(1)
    layer.reset_parameters()
    torch.manual_seed(1)
    assert_close(layer.state_dict(), kind((5, 6), 4, 3, edge_dim=2, residual=True).state_dict())


def test_repr_shows_what_differs_from_the_defaults():
    assert repr(GraphAttention(5, 4)) == "GraphAttention(5, 4, heads=1)"
    layer = GraphAttentionV2((5, 6), 4, 3, dropout=0.5, bias=False)
    assert repr(layer) == "GraphAttentionV2((5, 6), 4, heads=3, dropout=0.5, bias=False)"
