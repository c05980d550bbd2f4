"""`AGNNConv`, `EGATConv`, `EdgeGATConv` and `GatedGCNConv` against DGL's."""

import copy
import importlib

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fastgat
from fastgat import Graph
from tests.compat.dgl.test_layers import edges
from tests.compat.twins import arguments, assert_same_results, twins
from tests.nn.helpers import EXACT, leaf

pytestmark = pytest.mark.usefixtures("float64_default")
SIZES = {"AGNNConv": (), "EGATConv": (5, 5, 4, 2, 3), "EdgeGATConv": (5, 5, 4, 3), "GatedGCNConv": (5, 5, 5)}
ATTENDING = ["EGATConv", "EdgeGATConv"]
EDGE_MAPS = {"EGATConv": "fc_fij", "EdgeGATConv": "fc_edge", "GatedGCNConv": "C"}


@pytest.fixture
def make(dgl):
    def build(name, *sizes, **options):
        ours = getattr(importlib.import_module("fastgat.compat.dgl"), name)
        stock, fused = twins(getattr(dgl.nn, name), ours, *(sizes or SIZES[name]), **options)
        return stock, fastgat.accelerate(fused, verbose=False)

    return build


def features(name, x=None):
    return (leaf(9, 5) if x is None else x, *([] if name == "AGNNConv" else [leaf(30, 5)]))


def assert_same(stock, ours, graph, *args, fused=True, our_graph=None, **kwargs):
    (before,) = fastgat.fusion_report(ours)
    expected, result = stock(graph, *args, **kwargs), ours(our_graph or graph, *args, **kwargs)
    assert fastgat.fusion_report(ours)[0].fused_calls == before.fused_calls + fused
    if any(p.requires_grad for p in stock.parameters()):
        assert_same_results(stock, ours, expected, result, (args, kwargs))
    assert_close(result, expected, **EXACT)
    assert_close(ours.state_dict(), stock.state_dict(), **EXACT)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {}) for name in SIZES],
        ("AGNNConv", {"init_beta": 3.0, "learn_beta": False}),
        ("EdgeGATConv", {"residual": False, "bias": False, "activation": F.elu, "negative_slope": 0.7}),
        ("GatedGCNConv", {"batch_norm": False, "residual": False, "activation": None}),
    ],
)
def test_results_and_gradients_are_dgls(dgl, make, name, options):
    stock, ours = make(name, **options)
    assert arguments(ours) == arguments(stock)
    graph = dgl.graph(index := edges())
    assert_same(stock, ours, graph, *features(name))
    own = Graph.from_edge_index(torch.stack(index), 9)
    assert_same(stock.eval(), ours.eval(), graph, *features(name), our_graph=own)
    assert not graph.ndata and not graph.edata


@pytest.mark.parametrize("name", ["AGNNConv", *ATTENDING])
def test_blocks_and_pairs(dgl, make, name):
    (stock, ours), block = make(name), dgl.create_block(edges(9, 4), 9, 4)
    assert_same(stock, ours, block, *features(name, (leaf(9, 5), leaf(4, 5))))
    if name != "EGATConv":
        assert_same(stock, ours, block, *features(name))
    pair = leaf(9, 5), leaf(9, 5)
    assert_same(stock, ours, dgl.graph(edges()), *features(name, pair), fused=name != "AGNNConv")
    if name != "AGNNConv":
        sides = make(name, (5, 7), *SIZES[name][1:])
        assert_same(*sides, block, *features(name, (leaf(9, 5), leaf(4, 7))))


@pytest.mark.parametrize("name", ATTENDING)
def test_the_output_is_computed_from_the_returned_attention(dgl, make, name):
    layers, inputs = make(name), (dgl.graph(edges()), *features(name))
    assert_same(*layers, *inputs, get_attention=True)
    results = [layer(*inputs, get_attention=True) for layer in layers]
    assert_close(*[torch.autograd.grad(own[0].square().sum(), own[-1]) for own in results], **EXACT)


@pytest.mark.parametrize("get_attention", [False, True])
def test_edge_weight(dgl, make, get_attention):
    assert_same(*make("EGATConv"), dgl.graph(edges()), *features("EGATConv"), leaf(30), get_attention)


@pytest.mark.parametrize("name", EDGE_MAPS)
def test_a_hook_on_the_map_of_the_edges_is_heeded(dgl, make, name):
    for layer in (layers := make(name)):
        getattr(layer, EDGE_MAPS[name]).register_forward_hook(lambda module, given, out: out.tanh())
    assert_same(*layers, dgl.graph(edges()), *features(name))


def test_a_hook_on_the_attentions_dropout_runs_dgls_code(dgl, make):
    for layer in (layers := make("EdgeGATConv")):
        layer.attn_drop.register_forward_hook(lambda module, given, out: out.square())
    assert_same(*layers, dgl.graph(edges()), *features("EdgeGATConv"), fused=False)


def test_rows_of_zeros_have_no_direction(dgl, make):
    x = (torch.randn(9, 5) * (torch.arange(9) % 2)[:, None]).requires_grad_()
    assert_same(*make("AGNNConv"), dgl.graph(edges()), x)


@pytest.mark.parametrize("name", SIZES)
def test_targets_without_sources(dgl, make, name):
    graph, inputs = dgl.graph(edges(9, 4), num_nodes=9), features(name)
    layers = make(name)
    if name != "GatedGCNConv":
        with pytest.raises(dgl.DGLError, match="0-in-degree"):
            layers[1](graph, *inputs)
    if name != "EGATConv":
        for layer in layers:
            layer._allow_zero_in_degree = True
        assert_same(*layers, graph, *inputs)


def test_attention_dropout_has_dgls_distribution(dgl, make):
    (stock, ours), copies = make("EdgeGATConv", attn_drop=0.3), 1000
    graph, (x, attr) = dgl.batch([dgl.graph(edges())] * copies), features("EdgeGATConv")
    with torch.no_grad():
        theirs, own = (
            layer(graph, x.repeat(copies, 1), attr.repeat(copies, 1)).view(copies, -1)
            for layer in (stock, ours)
        )
    assert ((own.mean(0) - theirs.mean(0)).abs() < 6 * (2 * theirs.var(0) / copies).sqrt()).all()
    assert own.var(0).sum() == pytest.approx(float(theirs.var(0).sum()), rel=0.08)


def test_gated_dropout_drops_nodes_and_edges_at_its_rate(dgl, make):
    stock, ours = make("GatedGCNConv", dropout=0.25)
    stock.dropout.p = 0.0
    inputs = dgl.batch([dgl.graph(edges())] * 200), torch.randn(1800, 5), torch.randn(6000, 5)
    for found, whole in zip(ours(*inputs), stock(*inputs), strict=True):
        assert_close(found, (found != 0) * whole / 0.75, **EXACT)
        assert float((found == 0).double().mean()) == pytest.approx(0.25, abs=0.025)


@pytest.mark.parametrize("name", SIZES)
def test_bad_input_is_refused_as_by_dgl(dgl, make, name):
    (stock, ours), graph, (x, *attr) = make(name), dgl.graph(edges()), features(name)
    calls = [(x[:8], *attr)] + [(x, bad) for own in attr for bad in (own[:29], own[:, :4], own.float())]
    for call in calls:
        with pytest.raises((RuntimeError, dgl.DGLError)) as refusal:
            stock(graph, *call)
        with pytest.raises(refusal.type):
            ours(graph, *call)
    with pytest.raises(TypeError, match="graph must be a DGLGraph"):
        ours(torch.stack(edges()), x, *attr)


@pytest.mark.parametrize("name", [*SIZES, "GATConv"])
def test_accelerate_swaps_them_and_restore_swaps_back(dgl, name):
    stock = getattr(dgl.nn, name)(*SIZES.get(name, (5, 4, 3))).double()
    inputs = dgl.graph(edges()), *features(name)[: 1 if name == "GATConv" else 2]
    ours = fastgat.accelerate(copy.deepcopy(stock), verbose=False, strict=True)
    assert_close(tree_leaves(ours(*inputs)), tree_leaves(stock(*inputs)), **EXACT)
    assert fastgat.fusion_report(ours)[0].fused_calls == 1
    assert type(fastgat.restore(ours)) is type(stock)
