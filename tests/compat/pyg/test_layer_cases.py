"""What is particular to one of the drop-ins beyond GAT."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastgat
from fastgat import Graph
from fastgat.compat.pyg.version import VERSION
from tests.compat.pyg.helpers import make, ours, stock, to_hetero
from tests.compat.pyg.layers import METADATA, RELATIONS, WIDTHS, build, edges, inputs_of
from tests.compat.twins import assert_same_call
from tests.nn.helpers import EXACT, leaf
from tests.probes import LargestFloat, built_graphs, kernel_calls

pytestmark = pytest.mark.usefixtures("drop_ins_fused_when_small")


@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.parametrize("rate", [0.0, 1.0])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("TransformerConv", {}),
        ("TransformerConv", {"edge_dim": None}),
        ("RGATConv", {"edge_dim": 2}),
        ("RGATConv", {"attention_mechanism": "within-relation"}),
    ],
    ids=str,
)
def test_returned_attention_is_from_before_dropout_and_leads_to_the_output(name, options, rate, flag):
    layers = build(name, dropout=rate, **options)
    inputs, slopes = inputs_of(name, layers[0]), []
    assert_same_call(*layers, *inputs, return_attention_weights=flag)
    for layer in layers:
        out, (_, weights) = layer(*inputs, return_attention_weights=flag)
        slopes.append(torch.autograd.grad(out.square().sum(), weights))
    assert_close(*slopes, **EXACT)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("RGATConv", {"mod": "scaled"}, "mod is 'scaled'"),
        ("RGATConv", {"attention_mode": "multiplicative-self-attention", "dim": 2}, "attention_mode"),
        ("GENConv", {"aggr": "powermean"}, "PowerMeanAggregation"),
        ("GENConv", {"edge_dim": 2}, "edge_dim"),
        ("TransformerConv", {"aggr": "mean"}, "MeanAggregation"),
        ("AGNNConv", {"flow": "target_to_source"}, "flow"),
    ],
    ids=str,
)
def test_other_options_run_the_stock_code_and_accelerate_captures_it(name, options, cause, capsys):
    layers = build(name, **options)
    assert_same_call(*layers, *inputs_of(name, layers[0]), fused=False)
    fastgat.accelerate(layers[0])
    assert "captured at its first call" in capsys.readouterr().out
    fastgat.accelerate(layers[1])
    assert cause in capsys.readouterr().out


def test_edge_features_that_meet_no_matrix_run_the_stock_code():
    x, index = leaf(9, 4), edges(9, 9)
    assert_same_call(*make("TransformerConv", 4, 4, 2), x, index, leaf(30, 2, 4), fused=False)
    assert_same_call(*make("GENConv", 4, 4), x, index, leaf(30, 4), fused=False)


@pytest.mark.parametrize("name", ["TransformerConv", "AGNNConv", "GENConv"])
@pytest.mark.parametrize("form", ["coo", "csr", "graph"])
def test_other_forms_of_the_edges(name, form):
    plain, fast = build(name, **({"edge_dim": None} if name == "TransformerConv" else {}))
    x, adj = leaf(9, 5), (torch.rand(9, 9) < 0.3).double()
    index = adj.nonzero().t().flip(0)
    given = {"coo": adj.to_sparse(), "csr": adj.to_sparse_csr(), "graph": Graph.from_edge_index(index, 9)}[
        form
    ]
    with kernel_calls() as calls:
        out = fast(x, given)
    assert calls.sums
    assert_close(out, plain(x, index), **EXACT)


def test_a_transformer_makes_no_tensor_of_messages():
    layer, x, index = ours.TransformerConv(4, 16, 4, edge_dim=3), torch.randn(20, 4), edges(20, 20, 3000)
    with LargestFloat() as largest:
        layer(x, index, torch.randn(3000, 3, requires_grad=True)).sum().backward()
    assert largest.numel == 3000 * 3


def test_gen_is_right_where_scores_are_too_far_apart_for_one_shift():
    layers, x = make("GENConv", 4, 4, t=300.0), leaf(9, 4)
    assert_same_call(*layers, x, edges(9, 9))


def test_gen_takes_sources_alone_and_a_temperature_for_each_channel():
    layers = make("GENConv", 5, 4, msg_norm=True, aggr_kwargs={"learn": True, "channels": 4})
    assert_same_call(*layers, (leaf(9, 5), None), edges(9, 9), size=(9, 9))


@pytest.mark.parametrize("name", ["HGTConv", "HANConv"])
@pytest.mark.parametrize("order", [(0, 2), (3, 1), (2, 0, 3, 1)], ids=str)
def test_some_relations_in_any_order(name, order):
    layers = build(name)
    x, relations = inputs_of(name, layers[0])
    given = {RELATIONS[i]: relations[RELATIONS[i]] for i in order}
    asked = {"return_semantic_attention_weights": True} if name == "HANConv" else {}
    assert_close(*(layer(x, given, **asked) for layer in layers), **EXACT)
    with kernel_calls() as calls:
        layers[1](x, given)
    assert calls.sums


@pytest.mark.parametrize("name", ["HGTConv", "RGATConv"])
def test_the_joined_graph_is_built_once_and_follows_edits(name, monkeypatch):
    layers, built = build(name), built_graphs(monkeypatch)
    inputs = inputs_of(name, layers[0])
    layers[1](*inputs)
    count = len(built)
    layers[1](*copy.deepcopy(inputs))
    assert len(built) == count > 0
    (inputs[1][RELATIONS[-1]] if name == "HGTConv" else inputs[2]).numpy()[:] = 0
    assert_same_call(*layers, *inputs)


def test_an_id_that_would_land_among_other_nodes_is_refused():
    layer = build("HGTConv")[1]
    x, relations = inputs_of("HGTConv", layer)
    relations[RELATIONS[0]][0, 3] = 9
    with pytest.raises(IndexError, match="node id 9, but there are 9 source nodes"):
        layer(x, relations)
    layer = build("RGATConv")[1]
    x, index, kind, _ = inputs_of("RGATConv", layer)
    with pytest.raises(IndexError, match="edge_type must lie between 0 and 2"):
        layer(x, index, kind + 1)


def test_pooling_by_ptr_and_of_everything():
    layers, x = build("AttentionalAggregation"), leaf(9, 5)
    assert_same_call(*layers, x)
    ptr = torch.tensor([0, 2, 2, 9])
    assert_close(layers[1](x, ptr=ptr), layers[0](x, torch.repeat_interleave(ptr.diff())), **EXACT)
    # Earlier versions of PyG refuse a batch.
    if VERSION >= (2, 6):
        assert_same_call(*layers, leaf(2, 9, 5), torch.randint(3, (9,)), fused=False)
    with pytest.raises(ValueError, match="invalid 'dim_size'"):
        layers[1](x, torch.arange(9), dim_size=3)


def test_lazy_layers_are_swapped_after_to_hetero():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = stock.TransformerConv((-1, -1), 4, heads=2)

        def forward(self, x, edge_index):
            return self.conv(x, edge_index)

    metadata = (METADATA[0][:2], RELATIONS[:3])
    plain = to_hetero(Model(), metadata).double()
    fast = fastgat.accelerate(copy.deepcopy(plain))
    x = {"a": leaf(9, WIDTHS["a"]), "b": leaf(9, WIDTHS["b"])}
    relations, results = {relation: edges(9, 9) for relation in metadata[1]}, []
    for model in (plain, fast):
        torch.manual_seed(1)
        with kernel_calls() as calls:
            results.append(model(x, relations))
    assert calls.sums == 3
    assert_close(*results, **EXACT)


def test_an_aggregation_inside_a_layer_is_swapped_too():
    layer = stock.GENConv(4, 4, aggr=stock.AttentionalAggregation(nn.Linear(4, 1)))
    assert type(fastgat.accelerate(layer).aggr_module) is ours.AttentionalAggregation
