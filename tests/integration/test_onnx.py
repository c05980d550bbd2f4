"""Our own layers export to ONNX through the reference, and the model then takes other graphs."""

import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastgat
from fastgat import Graph
from tests.nn.helpers import random_edges, randomised

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
LAYERS = [fastgat.nn.GraphAttention, fastgat.nn.GraphAttentionV2, fastgat.nn.GraphTransformer]


class Caller(nn.Module):
    def __init__(self, module, call):
        super().__init__()
        self.module, self.call = randomised(module).float(), call

    def forward(self, *inputs):
        return self.call(self.module, *inputs)


def assert_exports(module, call, make_inputs):
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
    model, file, example = Caller(module, call).eval(), io.BytesIO(), make_inputs(9)
    names = [f"input_{i}" for i in range(len(example))]
    axes = {
        name: {axis: f"{name}_{axis}" for axis in range(t.dim())}
        for name, t in zip(names, example, strict=True)
    }
    torch.onnx.export(
        model, example, file, input_names=names, dynamic_axes=axes, opset_version=18, dynamo=False
    )
    for inputs in (example, make_inputs(14)):
        (result,) = evaluator(file.getvalue()).run(
            None, {n: t.numpy() for n, t in zip(names, inputs, strict=True)}
        )
        assert_close(torch.from_numpy(result), model(*inputs), rtol=1e-4, atol=1e-4)


def listed(nodes):
    edges = random_edges(nodes, nodes - 1, 3 * nodes)
    edges[:, :2] = 1
    return torch.randn(nodes, 5), edges, torch.randn(3 * nodes, 2)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("loops", [True, False])
def test_a_layer_on_an_edge_list(kind, loops):
    layer = kind(5, 4, 3, concat=loops, edge_dim=2, residual=True, self_loops=loops)
    assert_exports(layer, lambda f, x, g, attr: f(x, g, edge_attr=attr, edge_bias=attr[:, :1]), listed)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("form", ["bool", "float", "additive"])
def test_a_layer_on_a_mask_for_each_sample(kind, form):
    def inputs(nodes):
        mask = torch.rand(2, nodes, nodes) < 0.3
        return torch.randn(2, nodes, 5), {"bool": mask, "float": mask * 2.0, "additive": mask.log()}[form]

    assert_exports(kind(5, 4, 3), lambda f, *given: f(*given), inputs)


@pytest.mark.parametrize("form", ["edges", "mask", "none"])
def test_a_model_that_holds_its_graph(form):
    graph = {
        "edges": Graph.from_edge_index(listed(9)[1], 9),
        "mask": Graph.from_adjacency(torch.rand(9, 9) < 0.3),
        "none": None,
    }[form]
    assert_exports(fastgat.nn.GAT(5, 4, 3, heads=2), lambda f, x: f(x, graph), lambda _: (torch.randn(9, 5),))


@pytest.mark.parametrize("aggregator", ["mean", "max", "transformer"])
def test_message_passing(aggregator):
    model = fastgat.nn.MPNN(5, 4, 3, aggregator=aggregator)
    assert_exports(model, lambda f, *given: f(*given), lambda nodes: listed(nodes)[:2])
