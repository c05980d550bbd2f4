"""Tracing, scripting and ONNX export record an accelerated layer's own code."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fastgat

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.row, self.column = nn.Linear(5, 4), nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x, adj):
        z = self.project(x)
        scores = F.leaky_relu(self.row(z) + self.column(z).t(), 0.2)
        return scores.masked_fill(adj == 0, -1e9).softmax(-1) @ z


def inputs(nodes):
    return torch.randn(nodes, 5), torch.rand(nodes, nodes).round()


@pytest.fixture(scope="module")
def layers():
    plain = Layer().eval()
    fast = fastgat.accelerate(copy.deepcopy(plain))
    assert fastgat.fusion_report(fast)
    return plain, fast


@pytest.mark.parametrize("record", [torch.jit.script, lambda layer: torch.jit.trace(layer, inputs(9))])
def test_torchscript_takes_other_sizes(layers, record):
    call = inputs(40)
    assert_close(record(layers[1])(*call), layers[0](*call))


def test_onnx_export_uses_standard_operators(layers):
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
    (x, adj), file = inputs(9), io.BytesIO()
    torch.onnx.export(layers[1], inputs(9), file, input_names=["x", "adj"], dynamo=False)
    (result,) = evaluator(file.getvalue()).run(None, {"x": x.numpy(), "adj": adj.numpy()})
    assert_close(torch.from_numpy(result), layers[0](x, adj))
