"""Every layer of `torch_geometric.nn.conv` gives its own numbers after `accelerate`, and a true report."""

import pytest
import torch
from torch.testing import assert_close

import fastgat
from tests.swap.helpers import NODES, pair

pyg = pytest.importorskip("torch_geometric.nn")
from benchmarks import pyg_layers  # noqa: E402

LAYERS = pyg_layers.layers(8)
UNFUSED = ("RGCNConv", "HEATConv", "DNAConv")


def test_no_layer_is_missing():
    others = {"MessagePassing", "WLConv", "MeshCNNConv", *pyg_layers.LEFT_OUT}  # they have no sum of floats
    names = {getattr(pyg.conv, name).__name__ for name in pyg.conv.__all__ if not name.startswith("CuGraph")}
    assert names - others <= LAYERS.keys()


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_and_gradients_are_the_stock_layers(name, drop_ins_fused_when_small):
    make, names = LAYERS[name]
    given = pyg_layers.inputs(torch.randint(NODES - 1, (2, 200)), NODES, 8, torch.float64)
    args, found = [given[key] for key in names.split()], []
    for layer in (models := pair(make)):
        out, leaves = pyg_layers.output(layer, args), [given["x"], given["history"], *layer.parameters()]
        upstream = torch.arange(out.numel(), dtype=out.dtype).cos().view(out.shape)
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        found.append((out, torch.autograd.grad(out, leaves, upstream, materialize_grads=True)))
    assert_close(*found, rtol=1e-7, atol=1e-9)
    report = fastgat.fusion_report(models[1])
    assert report and all(row.fused_calls + row.unfused_calls for row in report), report
    assert any(row.unfused_calls for row in report) == (name in UNFUSED), report
