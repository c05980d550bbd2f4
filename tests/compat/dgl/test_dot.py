"""`DotGatConv` against DGL's."""

import importlib

import pytest
import torch

import fastgat
from tests.compat.dgl.test_layers import edges
from tests.compat.twins import arguments, assert_same_call, assert_same_results, twins
from tests.nn.helpers import leaf


@pytest.fixture
def make(dgl):
    ours = importlib.import_module("fastgat.compat.dgl")
    return lambda in_feats=5, **options: twins(dgl.nn.DotGatConv, ours.DotGatConv, in_feats, 4, 3, **options)


@pytest.mark.parametrize("attention", [False, True])
@pytest.mark.parametrize("kind", ["graph", "block", "bipartite"])
def test_every_kind_of_graph(dgl, make, kind, attention):
    if kind == "bipartite":
        graph = dgl.heterograph({("u", "e", "v"): edges(9, 7)}, {"u": 9, "v": 7})
    else:
        graph = dgl.graph(edges(), num_nodes=9) if kind == "graph" else dgl.create_block(edges(9, 7), 9, 7)
    layers, feat = (make((5, 6)), (leaf(9, 5), leaf(7, 6))) if kind == "bipartite" else (make(), leaf(9, 5))
    assert arguments(layers[0]) == arguments(layers[1])
    assert_same_call(*layers, graph, feat, attention)


def test_a_target_without_sources_needs_permission(dgl, make):
    graph = dgl.graph(edges(), num_nodes=10)
    with pytest.raises(dgl.DGLError, match="0-in-degree"):
        make()[1](graph, leaf(10, 5))
    assert_same_call(*make(allow_zero_in_degree=True), graph, leaf(10, 5))


def test_accelerate_swaps_it_and_it_compiles(dgl, make):
    (plain, fast), graph, feat = make(), dgl.graph(edges(), num_nodes=9), leaf(9, 5)
    torch.compiler.reset()
    result = torch.compile(fast, backend="aot_eager")(graph, feat)
    assert_same_results(plain, fast, plain(graph, feat), result, feat)
    assert type(fastgat.accelerate(plain)) is type(fast)
