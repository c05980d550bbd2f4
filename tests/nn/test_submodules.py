"""A layer calls a submodule that the user has changed, and a model hands on its layers' attention."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

from fastgat import Graph
from fastgat.nn import GAT, MPNN, MPNNLayer
from fastgat.nn.patches import is_untouched

EDGES = torch.tensor([[2, 1, 1, 0, 4], [0, 1, 2, 2, 2]])
FORWARD = nn.Linear.forward


@functools.wraps(FORWARD)
def doubled(self, x):
    return FORWARD(self, 2 * x)


class Twice(nn.Module):
    def forward(self, x):
        return 2 * x


def pruned(layer, _):
    prune.identity(layer.message, "weight")
    layer.message.weight_orig.data *= 2


def borrowed(layer, _):
    other = copy.deepcopy(layer.message)
    other.weight.data *= 2
    layer.message.forward = other.forward


CHANGES = {
    "borrowed": borrowed,
    "hook": lambda layer, _: layer.message.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "wrapper": lambda layer, _: setattr(layer, "message", nn.Sequential(Twice(), layer.message)),
    "instance": lambda layer, _: setattr(layer.message, "forward", functools.partial(doubled, layer.message)),
    "class": lambda _, patch: patch.setattr(nn.Linear, "forward", doubled),
    "call": lambda _, patch: patch.setattr(nn.Linear, "__call__", doubled),
    "parametrised": lambda layer, _: parametrize.register_parametrization(layer.message, "weight", Twice()),
    "pruned": pruned,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("aggregator", ["mean", "max"])
@pytest.mark.parametrize("layout", [torch.Tensor.clone, torch.Tensor.to_sparse])
def test_a_changed_linear_counts_as_its_merged_weight(change, aggregator, layout, monkeypatch):
    layer, x = MPNNLayer(4, 3, aggregator=aggregator, activation=None), layout(torch.randn(5, 4))
    merged = copy.deepcopy(layer)
    merged.message.weight.data *= 2
    want = merged(x, EDGES)
    assert is_untouched(layer.message, nn.Linear)
    CHANGES[change](layer, monkeypatch)
    assert_close(layer(x, EDGES), want)


def test_the_bias_of_another_linear_counts():
    layer, x = MPNNLayer(4, 3, activation=None), torch.randn(5, 4)
    layer.message = nn.Linear(4, 3)
    want = x @ layer.weight.T + layer.message(x.mean(0)) @ layer.weight_message.T
    assert_close(layer(x, None), want)


def test_a_model_takes_a_wrapped_first_layer():
    class Narrowing(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, x, graph, **options):
            return self.layer(x[:, :4], graph, **options)

    model, x = GAT(4, 3, 2).eval(), torch.randn(5, 6)
    want = model(x[:, :4], EDGES)
    model.layers[0] = Narrowing(model.layers[0])
    assert_close(model(x, EDGES), want)


@pytest.mark.parametrize("kind", ["gat", "mean", "attention", "attention_v2"])
def test_a_model_returns_each_layers_attention(kind):
    model = (GAT(4, 3, 2, heads=2) if kind == "gat" else MPNN(4, 3, 2, aggregator=kind)).eval()
    x, graph = torch.randn(5, 4), Graph.from_edge_index(EDGES, 5, self_loops=kind == "gat")
    out, attention = model(x, EDGES, return_attention=True)
    assert_close(out, model(x, EDGES))
    assert_close(attention[0], model.layers[0](x, EDGES, return_attention=True)[1])
    assert [weights.shape[1] for weights in attention] == [2 if kind == "gat" else 1, 1]
    for weights in attention:
        assert_close(
            torch.zeros(5).index_add(0, graph.edge_index[1], weights[:, 0]), (graph.in_degree > 0).float()
        )


@pytest.mark.parametrize("aggregator", ["max", "lstm"])
def test_an_aggregator_without_weights_says_so(aggregator):
    with pytest.raises(ValueError, match=f"return_attention .*{aggregator}"):
        MPNN(4, 3, 2, aggregator=aggregator)(torch.randn(5, 4), EDGES, return_attention=True)
