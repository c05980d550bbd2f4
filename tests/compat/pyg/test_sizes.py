"""Where the stock code is the faster, a drop-in runs it."""

import copy

import pytest
import torch

import fastgat
from tests.compat.pyg.helpers import make, ours, stock, swapped
from tests.compat.pyg.layers import build, edges, inputs_of
from tests.compat.twins import assert_same_call
from tests.nn.helpers import leaf, randomised


@pytest.mark.parametrize("name", ["HANConv", "RGATConv", "GENConv", "AttentionalAggregation"])
def test_a_small_call_runs_the_stock_code_and_does_not_offend_strict(name):
    plain, fast = build(name)
    assert_same_call(plain, fastgat.accelerate(fast, strict=True), *inputs_of(name, plain), fused=False)
    assert fastgat.fusion_report(fast) == [("(model)", 0, 1, "too small to gain")]


@pytest.mark.parametrize("name", ["HANConv", "RGATConv", "GENConv", "AttentionalAggregation"])
def test_on_a_gpu_no_call_is_too_small(name, drop_ins_fused_when_small):
    layers = build(name)
    assert_same_call(*layers, *inputs_of(name, layers[0]))


def test_on_a_gpu_only_many_projected_rows_leave_few_edges_to_the_stock_code(drop_ins_fused_when_small):
    for nodes, fused in ((50, True), (2000, False)):
        inputs = leaf(nodes, 16), edges(nodes, nodes, 300), torch.randint(300, (300,))
        assert_same_call(*make("RGATConv", 16, 8, 300), *inputs, fused=fused)


def test_larger_calls_are_fused():
    x, index = leaf(50, 16), edges(50, 50, 3000)
    assert_same_call(*make("GENConv", 16, 16), x, index)
    assert_same_call(*make("RGATConv", 16, 8, 3), x, index, torch.randint(3, (3000,)))
    assert_same_call(*build("AttentionalAggregation"), leaf(60_000, 5), torch.randint(50, (60_000,)))


def test_many_relations_with_few_edges_run_the_stock_code():
    inputs = leaf(50, 16), edges(50, 50, 3000), torch.randint(300, (3000,))
    assert_same_call(*make("RGATConv", 16, 8, 300), *inputs, fused=False)


def test_a_transformer_is_fused_at_any_size_and_width_of_its_edges():
    for nodes, count, features in ((6, 9, 2), (2100, 2500, 272)):
        layers, index = make("TransformerConv", 4, 8, 4, edge_dim=features), edges(nodes, nodes, count)
        assert_same_call(*layers, leaf(nodes, 4), index, 0.1 * leaf(count, features))


def test_a_small_genconv_gives_the_same_bits_for_every_form_of_a_graph():
    layer, x, matrix = ours.GENConv(16, 16), torch.randn(6, 16), torch.ones(6, 6).triu().to_sparse()
    index = matrix.indices().flip(0)
    for graph in (matrix, matrix.to_sparse_csr(), fastgat.Graph.from_edge_index(index, 6)):
        assert torch.equal(layer(x, graph), layer(x, index))


@pytest.mark.filterwarnings("ignore:.*GlobalAttention' is deprecated")
@pytest.mark.parametrize("nodes", [50, 60_000])
def test_global_attention_is_attentional_aggregation_under_its_own_arguments(nodes):
    plain = randomised(stock.GlobalAttention(torch.nn.Linear(5, 1)))
    for fast in (ours.GlobalAttention(copy.deepcopy(plain.gate_nn)), swapped(plain)):
        assert_same_call(
            plain, fast, leaf(nodes, 5), batch=torch.randint(7, (nodes,)), size=9, fused=nodes > 50
        )
