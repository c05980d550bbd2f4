"""`GATConv` and `GATv2Conv` against DGL's."""

import copy
import functools
import importlib
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fastgat import Graph
from tests.compat.twins import arguments, assert_same_call, assert_same_results, product, twins
from tests.nn.helpers import EXACT, leaf, random_edges
from tests.probes import LargestFloat, kernel_calls

FLAG = (True, False)
gat_only = pytest.mark.parametrize("name", ["GATConv"])


@pytest.fixture(params=["GATConv", "GATv2Conv"])
def name(request):
    return request.param


@pytest.fixture
def ours(dgl):
    return importlib.import_module("fastgat.compat.dgl")


@pytest.fixture
def make(dgl, ours, name):
    def build(in_feats=5, **options):
        return twins(getattr(dgl.nn, name), getattr(ours, name), in_feats, 4, 3, **options)

    return build


def edges(num_src=9, num_dst=9):
    """30 unsorted edges, some of them repeated, that give every target a source."""
    index = random_edges(num_src, num_dst, 30)
    index[1, -num_dst:] = torch.arange(num_dst)
    index[:, 0] = index[:, 1]
    return tuple(index)


def test_signatures_are_the_stock_layers(make):
    layers = make()
    assert arguments(layers[1]) == arguments(layers[0])
    assert isinstance(layers[1], type(layers[0])) and repr(layers[1]) == repr(layers[0])


@pytest.mark.parametrize("kind", ["graph", "block", "block, pair", "bipartite", "bipartite, two widths"])
def test_every_combination_of_options(dgl, make, name, kind):
    if kind.startswith("bipartite"):
        graph = dgl.heterograph({("u", "e", "v"): edges(9, 7)}, {"u": 9, "v": 7})
    else:
        graph = dgl.graph(edges(), num_nodes=9) if kind == "graph" else dgl.create_block(edges(9, 7), 9, 7)
    shared = {"share_weights": FLAG} if name == "GATv2Conv" else {}
    # A width of 12 is the output's, which makes the residual an identity.
    for options in product(width=(5, 12), residual=FLAG, bias=FLAG, activation=(None, F.elu), **shared):
        width = options.pop("width")
        in_feats = (6, width) if "widths" in kind else width
        feat = leaf(9, 6 if "widths" in kind else width)
        feat = feat if kind in ("graph", "block") else (feat, leaf(7, width))
        layers = make(in_feats, negative_slope=0.3, **options)
        weights = {"edge_weight": (None, leaf(30))} if name == "GATConv" else {}
        for call in product(get_attention=FLAG, **weights):
            assert_same_call(*layers, graph, feat, **call)
    assert not graph.edata and not graph.srcdata and not graph.dstdata


@pytest.mark.parametrize("extra", [(2,), (2, 3)])
@pytest.mark.parametrize("num_dst", [9, 7])
def test_further_dimensions_follow_the_nodes(dgl, make, name, extra, num_dst):
    graph, feat = dgl.create_block(edges(9, num_dst), 9, num_dst), leaf(9, *extra, 5)
    theirs, mine = make(residual=True)
    call = {"get_attention": True, **({"edge_weight": leaf(30)} if name == "GATConv" else {})}
    samples = [theirs(graph, sample, **call) for sample in feat.flatten(1, -2).unbind(1)]
    expected = tuple(torch.stack(parts, 1).unflatten(1, extra) for parts in zip(*samples, strict=True))
    result = mine(graph, feat, **call)
    assert all(tensor.is_contiguous() for tensor in result)
    assert_same_results(theirs, mine, expected, result, (feat, call))
    if name == "GATConv":
        assert_same_call(theirs, mine, graph, feat, get_attention=True)


@pytest.mark.parametrize("form", ["int32", "csr", "csc", "batch", "sampled"])
def test_graphs_of_every_form(dgl, make, form):
    graph = dgl.graph(edges(), num_nodes=9)
    if form == "sampled":
        graph = dgl.to_block(dgl.sampling.sample_neighbors(graph, [5, 2], 2), [5, 2])
    else:
        graph = (
            graph.int()
            if form == "int32"
            else dgl.batch([graph] * 2)
            if form == "batch"
            else graph.formats(form)
        )
    theirs, mine = make()
    feat = leaf(graph.num_src_nodes(), 5)
    result = mine(graph, feat, get_attention=True)
    expected = theirs(graph.formats(["coo", "csr", "csc"]), feat, get_attention=True)
    assert_same_results(theirs, mine, expected, result, feat)


def test_hetero_graph_conv(dgl, make):
    graph = dgl.heterograph({("u", "a", "v"): edges(9, 7), ("v", "b", "u"): edges(7, 9)}, {"u": 9, "v": 7})
    models = [dgl.nn.HeteroGraphConv({"a": a, "b": b}) for a, b in zip(make(), make(), strict=True)]
    feat = {"u": leaf(9, 5), "v": leaf(7, 5)}
    assert_same_call(*models, graph, feat)
    with pytest.raises(dgl.DGLError, match="graph has 2 relations"):
        make()[1](graph, feat["u"])


@pytest.mark.parametrize("num_dst", [9, 7])
@pytest.mark.parametrize("fused", [True, False])
def test_a_graph_stands_for_a_block(dgl, make, num_dst, fused):
    index, feat, (theirs, mine) = edges(9, num_dst), leaf(9, 5), make(residual=True)
    if not fused:
        mine.leaky_relu.register_forward_hook(lambda *_: None)
    with kernel_calls() as calls:
        result = mine(Graph.from_edge_index(torch.stack(index), (9, num_dst)), feat)
    assert calls.sums == fused
    assert_close(result, theirs(dgl.create_block(index, 9, num_dst), feat), **EXACT)


def test_a_target_without_sources_raises_unless_allowed(dgl, make):
    graph, layers = dgl.graph(edges(), num_nodes=10), make()
    with pytest.raises(dgl.DGLError, match="0-in-degree"):
        layers[1](graph, leaf(10, 5))
    for layer in layers:
        layer.set_allow_zero_in_degree(True)
    assert_same_call(*layers, graph, leaf(10, 5))


def test_inputs_of_another_kind_are_refused_in_plain_words(dgl, make):
    layer, graph = make()[1], dgl.graph(edges(), num_nodes=9)
    with pytest.raises(TypeError, match="graph must be a DGLGraph"):
        layer(torch.stack(edges()), leaf(9, 5))
    with pytest.raises(TypeError, match="feat must be a tensor or a tuple"):
        layer(graph, [leaf(9, 5)] * 2)


@pytest.mark.parametrize("nodes", [0, 4])
@pytest.mark.parametrize("attention", FLAG)
def test_no_edges_or_no_nodes(dgl, make, nodes, attention):
    graph, feat = dgl.graph(([], []), num_nodes=nodes), leaf(nodes, 5)
    theirs, mine = make(allow_zero_in_degree=True)
    assert_close(
        mine(graph, feat, get_attention=attention), theirs(graph, feat, get_attention=attention), **EXACT
    )


def test_float64_as_the_default_dtype(dgl, ours, name, float64_default):
    theirs, mine = (getattr(module, name)(5, 4, 3, residual=True) for module in (dgl.nn, ours))
    mine.load_state_dict(theirs.state_dict())
    assert {p.dtype for p in mine.parameters()} == {torch.float32, torch.float64}
    graph, feat = dgl.graph(edges(), num_nodes=9), leaf(9, 5)
    for call in product(get_attention=FLAG, **({"edge_weight": [leaf(30)]} if name == "GATConv" else {})):
        with kernel_calls() as calls:
            result = mine(graph, feat, **call)
        assert calls.sums == 1
        assert_close(result, theirs(graph, feat, **call), **EXACT)


def test_the_returned_attention_is_on_the_path_to_the_output(dgl, make, name):
    graph, feat, upstream, found = dgl.graph(edges(), num_nodes=9), leaf(9, 5), leaf(9, 3, 4), []
    options = {"edge_weight": leaf(30)} if name == "GATConv" else {}
    for layer in make():
        with kernel_calls() as calls:
            out, weights = layer(graph, feat, get_attention=True, **options)
        weights.register_hook(torch.tanh)
        found.append(torch.autograd.grad(out, [weights, feat, *layer.parameters()], upstream))
    assert calls.sums == 1
    assert_close(found[1], found[0], **EXACT)


@pytest.mark.parametrize("target", ["forward", "edge_softmax", "LeakyReLU", "Dropout", "Linear"])
def test_patches_run(dgl, make, monkeypatch, target):
    layers = make()
    owner, key = {
        "forward": (type(layers[0]), "forward"),
        "edge_softmax": (importlib.import_module(type(layers[0]).__module__), "edge_softmax"),
    }.get(target) or (getattr(nn, target), "forward")
    original = getattr(owner, key)
    monkeypatch.setattr(owner, key, functools.wraps(original)(lambda *args: original(*args).tanh()))
    assert_same_call(*layers, dgl.graph(edges(), num_nodes=9), leaf(9, 5), fused=target == "Linear")


def test_a_projection_sees_the_rows_of_a_block_that_dgl_gives_it(dgl, make):
    layers = make()
    for layer in layers:
        for key, child in layer.named_children():
            if "fc" in key:
                child.register_forward_hook(lambda module, args, out: out - out.mean(0))
    assert_same_call(*layers, dgl.create_block(edges(9, 7), 9, 7), leaf(9, 5))


def test_features_must_fit_the_graph(dgl, make):
    with pytest.raises(dgl.DGLError, match="feat has 10 rows"):
        make()[1](dgl.graph(edges(), num_nodes=9), leaf(10, 5))


@gat_only
def test_edge_weights_of_other_shapes_are_the_stock_layers_to_read(dgl, make):
    graph, layers = dgl.graph(edges(), num_nodes=9), make()
    assert_same_call(*layers, graph, leaf(9, 5), leaf(1, 30), fused=False)
    assert_close(*(layer(graph, torch.ones(9, 5).double(), torch.ones(1).double()) for layer in layers))
    with pytest.raises(ValueError, match="edge_weight must have a row for each edge"):
        layers[1](graph, leaf(9, 5), leaf(29))


def test_a_graph_is_converted_once_until_it_changes(dgl, ours, make, monkeypatch):
    graph, layers = dgl.graph(edges(), num_nodes=9), make(allow_zero_in_degree=True)
    converted, build = [], ours.graphs.edge_graph
    monkeypatch.setattr(ours.graphs, "edge_graph", lambda *a, **k: converted.append(a) or build(*a, **k))
    for count, change in enumerate(
        [
            lambda: None,
            lambda: graph.add_edges([0, 1], [3, 3]),
            lambda: (graph.remove_edges([4]), graph.add_edges([8], [2])),
            lambda: graph.add_nodes(2),
            lambda: graph.remove_nodes([1]),
        ],
        start=1,
    ):
        change()
        for _ in range(2):
            assert_same_call(*layers, graph, leaf(graph.num_nodes(), 5))
        assert len(converted) == count
    assert b"fastgat" not in pickle.dumps(graph)


@pytest.mark.parametrize("change", ["hook", "activation", "identity"])
def test_changed_attention_modules_run_the_stock_code(dgl, make, change):
    layers = make()
    for layer in layers:
        if change == "hook":
            layer.attn_drop.register_forward_hook(lambda module, args, out: 2 * out)
        else:
            setattr(
                layer,
                *(("leaky_relu", nn.Tanh()) if change == "activation" else ("attn_drop", nn.Identity())),
            )
    assert_same_call(*layers, dgl.graph(edges(), num_nodes=9), leaf(9, 5), fused=False)


def test_hooks_on_projections_and_feature_dropout_run(dgl, make):
    layers = make(residual=True)
    for layer in layers:
        for key, child in layer.named_children():
            if "fc" in key or key == "feat_drop":
                child.register_forward_hook(lambda module, args, out: out.tanh())
    assert_same_call(*layers, dgl.create_block(edges(9, 7), 9, 7), leaf(9, 5))


def test_the_residual_sees_the_dropped_features(dgl, make):
    layers, graph = make(12, feat_drop=0.25, attn_drop=1.0, residual=True, bias=False), dgl.graph(edges())
    out = layers[1](graph, torch.ones(graph.num_nodes(), 50, 12).double())
    assert out.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (out == 0).double().mean() == pytest.approx(0.25, abs=0.03)
    assert_same_call(*(layer.eval() for layer in layers), graph, leaf(9, 12))


def test_copies_and_swapped_classes(dgl, make):
    (theirs, mine), graph = make(residual=True), dgl.graph(edges(), num_nodes=9)
    by_class = copy.deepcopy(theirs)
    by_class.__class__ = type(mine)
    for layer in (by_class, copy.deepcopy(mine), pickle.loads(pickle.dumps(mine))):
        assert_same_call(theirs, layer, graph, leaf(9, 5))
        layer.__class__ = type(theirs)
        assert_same_call(theirs, layer, graph, leaf(9, 5), fused=False)


def test_autocast(dgl, make):
    layers, graph = [layer.float() for layer in make(residual=True)], dgl.graph(edges(), num_nodes=9)
    feat = 0.3 * torch.randn(9, 5)
    with torch.autocast("cpu", torch.bfloat16):
        result = layers[1](graph, feat)
    assert_close(
        result.float(), layers[0](graph, feat), rtol=0, atol=2**-5
    )  # a few roundings of numbers below 4


def test_torch_compile_breaks_the_graph_to_read_dgls(dgl, make):
    (theirs, mine), feat = make(), leaf(9, 5)
    compiled = torch.compile(mine, backend="eager")
    for graph in (dgl.graph(edges(), num_nodes=9), dgl.graph(edges(), num_nodes=9)):
        assert_same_results(theirs, mine, theirs(graph, feat), compiled(graph, feat), feat)


def test_no_tensor_has_a_row_for_each_edge(dgl, make):
    layer, graph = make()[1], dgl.graph(tuple(random_edges(50, 50, 2000)))
    with LargestFloat() as largest:
        layer(graph, leaf(50, 5)).sum().backward()
    assert largest.numel == 50 * 12
