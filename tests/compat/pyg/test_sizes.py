"""Where the stock code is the faster, a drop-in runs it."""

import pytest
import torch

import fastgat
from tests.compat.pyg.helpers import make
from tests.compat.pyg.layers import build, edges, inputs_of
from tests.compat.twins import assert_same_call
from tests.nn.helpers import leaf


@pytest.mark.parametrize(
    "name", ["TransformerConv", "HANConv", "RGATConv", "GENConv", "AttentionalAggregation"]
)
def test_a_small_call_runs_the_stock_code_and_does_not_offend_strict(name):
    plain, fast = build(name)
    assert_same_call(plain, fastgat.accelerate(fast, strict=True), *inputs_of(name, plain), fused=False)
    assert fastgat.fusion_report(fast) == [("(model)", 0, 1, "too small to gain")]


def test_larger_calls_are_fused():
    x, index = leaf(50, 16), edges(50, 50, 3000)
    assert_same_call(*make("TransformerConv", 16, 16, 4, edge_dim=3), x, index, leaf(3000, 3))
    assert_same_call(*make("GENConv", 16, 16), x, index)
    assert_same_call(*make("RGATConv", 16, 8, 3), x, index, torch.randint(3, (3000,)))
    assert_same_call(*build("AttentionalAggregation"), leaf(60_000, 5), torch.randint(50, (60_000,)))


def test_many_relations_with_few_edges_run_the_stock_code():
    inputs = leaf(50, 16), edges(50, 50, 3000), torch.randint(300, (3000,))
    assert_same_call(*make("RGATConv", 16, 8, 300), *inputs, fused=False)
