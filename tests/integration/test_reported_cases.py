"""Small cases with known answers from public bug reports, through our layers and the drop-ins."""

import gc
import importlib

import pytest
import torch
from torch.testing import assert_close

import fastgat.nn
from tests.nn.helpers import random_edges

X = torch.tensor([[1.0], [2.0], [6.0]])
EDGES = torch.tensor([[1, 2], [0, 0]])
NO_EDGES = torch.empty(2, 0, dtype=torch.long)

LAYERS = [
    "nn.GraphAttention",
    "nn.GraphAttentionV2",
    "pyg.GATConv",
    "pyg.GATv2Conv",
    "dgl.GATConv",
    "dgl.GATv2Conv",
]
# DGL's layers add no loops, and its graphs check their own ids.
not_dgl = pytest.mark.parametrize("make", LAYERS[:4], indirect=True)


def own_layers(kind):
    class AsPyG(kind):
        def forward(self, x, edges, return_attention_weights=False):
            result = super().forward(x, edges, return_attention=return_attention_weights)
            if return_attention_weights:
                graph = fastgat.Graph.from_edge_index(edges, x.shape[-2], self_loops=self.self_loops)
                return result[0], (graph.edge_index, result[1])
            return result

    @torch.no_grad()
    def build(k=0.0, loops=False, **options):
        layer = AsPyG(1, 1, bias=False, self_loops=loops, **options)
        for parameter in layer.parameters():
            parameter.zero_()
        layer.weight.fill_(1)
        layer.att[0] = k
        return layer

    return build


@pytest.fixture(params=LAYERS)
def make(request):
    """Builds a layer with W = 1 whose score is LeakyReLU(k · x_source), called as PyG's are."""
    library, name = request.param.split(".")
    if library == "nn":
        return own_layers(getattr(fastgat.nn, name))
    dgl = request.getfixturevalue("dgl") if library == "dgl" else None
    if dgl is None:
        pytest.importorskip("torch_geometric")
    kind = getattr(importlib.import_module(f"fastgat.compat.{library}"), name)

    class FromEdges(kind):
        def forward(self, x, edges, return_attention_weights=False):
            graph = dgl.graph(tuple(edges), num_nodes=x.shape[-2])
            result = super().forward(graph, x.movedim(-2, 0), get_attention=return_attention_weights)
            if return_attention_weights:
                return result[0][..., 0].movedim(0, -2), (edges, result[1][..., 0].movedim(0, -2))
            return result[..., 0].movedim(0, -2)

    @torch.no_grad()
    def build(k=0.0, loops=False, dropout=0.0):
        if dgl:
            layer = FromEdges(1, 1, 1, attn_drop=dropout, bias=False, allow_zero_in_degree=True)
        else:
            layer = kind(1, 1, dropout=dropout, bias=False, add_self_loops=loops)
        for key, parameter in layer.named_parameters():
            scores_source = key in ("att", "att_src", "attn", "attn_l")
            parameter.fill_(k if scores_source else key.split(".")[0] in ("lin", "lin_l", "fc", "fc_src"))
        return layer

    return build


def check(result, expected):
    assert_close(result.flatten().float(), torch.tensor(expected, dtype=torch.float32), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("k", "scale", "expected"), [(0, 1, 4), (1, 1000, 6000), (-1, 1000, 2000), (1, 1, 5.9281)]
)
def test_scores_of_any_size_give_the_softmax(make, k, scale, expected):
    check(make(k)(X * scale, EDGES), [expected, 0, 0])


def test_stacked_samples_do_not_mix(make):
    check(make()(torch.stack([X, 2 * X]), EDGES)[:, 0], [4, 8])


def test_no_edges_give_zeros_and_zero_gradients(make):
    layer, x = make(1), X.clone().requires_grad_()
    out = layer(x, NO_EDGES)
    check(out, [0, 0, 0])
    assert not any(gradient.any() for gradient in torch.autograd.grad(out.sum(), [x, *layer.parameters()]))


@pytest.mark.parametrize("loops", [True, False])
def test_no_nodes_give_an_empty_result(make, loops):
    assert make(loops=loops)(X[:0], NO_EDGES).shape == (0, 1)


@pytest.mark.parametrize("kind", [fastgat.nn.GraphAttention, fastgat.nn.GraphAttentionV2])
@pytest.mark.parametrize("loops", [True, False])
def test_no_nodes_give_an_empty_result_with_edge_features(kind, loops):
    assert kind(1, 1, self_loops=loops, edge_dim=2)(X[:0], NO_EDGES, edge_attr=torch.empty(0, 2)).shape == (
        0,
        1,
    )


def test_parallel_edges_count_twice(make):
    check(make()(X, torch.tensor([[1, 1, 2], [0, 0, 0]])), [3.3333, 0, 0])


@not_dgl
def test_added_loops_replace_the_old_ones_and_come_last(make):
    layer = make(loops=True)
    check(layer(X, NO_EDGES), [1, 2, 6])
    check(layer(X, torch.tensor([[0, 0, 2], [0, 0, 0]])), [3.5, 2, 6])
    check(layer((X, X[:2]), EDGES), [3, 2])
    _, (index, weights) = layer(X, torch.tensor([[0, 1, 2], [0, 0, 0]]), return_attention_weights=True)
    assert index.tolist() == [[1, 2, 0, 1, 2], [0, 0, 0, 1, 2]]
    check(weights, [1 / 3, 1 / 3, 1 / 3, 1, 1])


def test_returned_weights_are_those_after_dropout(make):
    out, (_, weights) = make(dropout=0.5)(X.expand(50, 3, 1), EDGES, return_attention_weights=True)
    assert weights.unique().tolist() == [0, 1]
    assert_close(out[:, 0], (weights * X[1:]).sum(1))


def test_dropout_of_one_gives_zero_in_training_only(make):
    check(make(dropout=1.0)(X, EDGES), [0, 0, 0])
    check(make(dropout=1.0).eval()(X, EDGES), [4, 0, 0])


def test_seventy_thousand_sources_in_float16(make):
    edges = torch.stack([torch.arange(70_000), torch.zeros(70_000, dtype=torch.long)])
    check(make().half()(torch.ones(70_000, 1).half(), edges)[0], [1])


def test_first_and_second_derivatives(make):
    x = X.clone().requires_grad_()
    (first,) = torch.autograd.grad(make(1)(x, EDGES)[0, 0], x, create_graph=True)
    check(first, [0, -0.0527, 1.0527])
    check(torch.autograd.grad(first[2, 0], x)[0], [0, 0.0328, -0.0328])


@not_dgl
@pytest.mark.parametrize("node", [3, -1])
def test_a_node_id_out_of_range_is_named(make, node):
    with pytest.raises(IndexError, match=rf"node id {node}\b"):
        make()(X, torch.tensor([[1, node], [0, 0]]))


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.data, torch.Tensor.numpy])
def test_edges_edited_in_place_are_seen(make, view):
    layer, edges = make(), EDGES.clone()
    check(layer(X, edges), [4, 0, 0])
    view(edges)[1, 1] = 1
    check(layer(X, edges), [2, 6, 0])


@pytest.mark.parametrize("make", [*LAYERS[:2], *LAYERS[2::2]], indirect=True)
def test_a_new_graph_at_every_step_leaves_nothing_behind(make):
    layer, x, alive = make(1), torch.randn(30, 1), []
    for _ in range(2):
        for _ in range(500):
            layer(x, random_edges(30, 30, 60)).sum().backward()
        gc.collect()
        alive.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))
    assert alive[1] <= alive[0]


@pytest.mark.parametrize("make", ["pyg.GATv2Conv"], indirect=True)
@torch.no_grad()
def test_the_last_row_of_more_than_two_to_the_31_values(make):
    layer = type(make())(1024, 1024, bias=False, add_self_loops=False).half()
    layer.lin_l = torch.nn.Identity()
    x = torch.empty(2**21 + 1, 1024, dtype=torch.float16)  # address space only: one row is ever touched
    x[-1] = torch.arange(1024)
    out = layer((x, x.new_zeros(1, 1024)), torch.tensor([[len(x) - 1], [0]]))
    assert torch.equal(out[0], x[-1])
