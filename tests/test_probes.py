"""Other tests rely on these probes to fail."""

import pytest
import torch

import fastgat
from tests.nn.helpers import leaf, random_edges
from tests.probes import forbid_the_reference, kernel_calls

CALLS = {
    "attention": lambda x, graph: fastgat.gat_attention(x[:, None], x[:, :1], None, graph),
    "aggregate": lambda x, graph: fastgat.aggregate(x, graph, "sum"),
    "layer": lambda x, graph: fastgat.nn.GraphAttention(4, 3).double()(x, graph),
}


@pytest.mark.parametrize("name", CALLS)
def test_fused_calls_are_told_from_those_of_the_reference(name, monkeypatch):
    inputs = leaf(9, 4), fastgat.Graph.from_edge_index(random_edges(9, 9, 30), 9)
    with kernel_calls() as fused:
        torch.autograd.grad(CALLS[name](*inputs).sum(), inputs[0])
    with fastgat.use_backend("reference"), kernel_calls() as unfused:
        CALLS[name](*inputs)
    assert (fused, unfused.sums) == ({name: 1}, 0)
    forbid_the_reference(monkeypatch)
    CALLS[name](*inputs)
    with fastgat.use_backend("reference"), pytest.raises(pytest.fail.Exception, match="the reference ran"):
        CALLS[name](*inputs)
