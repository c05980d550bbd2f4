"""Code that a user has put in place of PyG's is run, whenever that was done."""

import functools
import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.compat.pyg.helpers import GATS, both_layers, make, ours, stock, swapped
from tests.compat.twins import assert_same_call
from tests.nn.helpers import EXACT, leaf, random_edges


def inputs(name="GATConv"):
    return leaf(9, 5), torch.rand(9, 9).round() if name == "DenseGATConv" else random_edges(9, 9, 30)


def patch(monkeypatch, owner, name):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(original)(lambda *a, **k: original(*a, **k).tanh()))


@both_layers
@pytest.mark.parametrize(
    "target",
    [
        *(f"layer.{step}" for step in ("forward", "propagate", "edge_updater", "edge_update", "message")),
        *(f"{owner}.{step}" for owner in ("layer", "base") for step in ("aggregate", "update")),
        *("module.softmax", "sum.forward", "sum.reduce"),
    ],
)
def test_a_patch_runs_until_it_is_undone(name, target, monkeypatch):
    theirs, mine = make(name, 5, 4, 3)
    assert_same_call(theirs, mine, *inputs())
    owner, step = target.split(".")
    module = importlib.import_module(type(theirs).__module__)
    owners = {"layer": type(theirs), "base": stock.MessagePassing, "module": module}
    patch(monkeypatch, owners.get(owner, stock.aggr.SumAggregation), step)
    for layer in (mine, swapped(theirs)):
        assert_same_call(theirs, layer, *inputs(), fused=False)
    monkeypatch.undo()
    assert_same_call(theirs, mine, *inputs())


def test_a_proxy_that_equals_the_original_is_a_patch(monkeypatch):
    original = stock.GATConv.message

    class Proxy:
        def __eq__(self, other):
            return other is original

        def __get__(self, layer, kind):
            return self if layer is None else lambda **given: 2 * original(layer, **given)

    layers = make("GATConv", 5, 4, 3)
    assert_same_call(*layers, *inputs())
    monkeypatch.setattr(stock.GATConv, "message", Proxy())
    assert_same_call(*layers, *inputs(), fused=False)


def test_a_step_that_is_borrowed_from_another_layer_runs():
    layers, other = make("GATConv", 5, 4, 3), stock.GATConv(5, 4, 3, negative_slope=0.9)
    for layer in layers:
        layer.edge_update = other.edge_update
    assert_same_call(*layers, *inputs(), fused=False)


def test_a_patch_of_how_all_layers_are_explained_runs(monkeypatch):
    explain = pytest.importorskip("torch_geometric.explain.algorithm.utils")
    layers, (x, edges), mask = make("GATConv", 5, 4, 3), inputs(), torch.randn(30).double()
    for layer in layers:
        explain.set_masks(layer, mask, edges)
    assert_same_call(*layers, x, edges)
    patch(monkeypatch, stock.MessagePassing, "explain_message")
    assert_same_call(*layers, x, edges, fused=False)


@pytest.mark.parametrize("name", GATS)
def test_a_patched_forward_may_have_its_own_arguments(name, monkeypatch):
    theirs, mine = make(name, 5, 4, 3)
    original = type(theirs).forward
    monkeypatch.setattr(
        type(theirs), "forward", lambda self, x, graph, gain=2: gain * original(self, x, graph)
    )
    assert_same_call(theirs, mine, *inputs(name), fused=False)
    assert_same_call(theirs, mine, *inputs(name), gain=3, fused=False)


@pytest.mark.parametrize("name", GATS)
def test_a_patch_of_the_linear_class_runs_on_the_fused_path(name, monkeypatch):
    patch(monkeypatch, stock.Linear, "forward")
    assert_same_call(*make(name, 5, 4, 3), *inputs(name))


def test_a_class_between_the_drop_in_and_the_stock_layer_is_not_hidden():
    class Doubled(stock.DenseGATConv):
        def forward(self, x, adj):
            return 2 * super().forward(x, adj)

    class Both(ours.DenseGATConv, Doubled):
        pass

    theirs, both, call = make("DenseGATConv", 5, 4, 3)[0], Both(5, 4, 3).double(), inputs("DenseGATConv")
    both.load_state_dict(theirs.state_dict())
    assert_close(both(*call), 2 * theirs(*call), **EXACT)


@pytest.mark.parametrize("step", ["message", "forward"])
def test_compiled_code_notices_a_later_patch(step, monkeypatch):
    torch.compiler.reset()
    (theirs, mine), call = make("GATConv", 5, 4, 3), inputs()
    compiled = torch.compile(lambda *given: mine(*given), backend="eager")
    assert_close(compiled(*call), theirs(*call), **EXACT)
    patch(monkeypatch, stock.GATConv, step)
    assert_close(compiled(*call), theirs(*call), **EXACT)


def test_patches_older_than_our_import_run_and_an_old_pyg_is_named():
    script = """
import functools, torch, tests.without_torchscript, torch_geometric, torch_geometric.nn as pyg
def double(kind, name):
    original = getattr(kind, name)
    setattr(kind, name, functools.wraps(original)(lambda *args, **kwargs: 2 * original(*args, **kwargs)))
for kind, name in (pyg.GATConv, "message"), (pyg.GATv2Conv, "forward"), (pyg.DenseGATConv, "forward"):
    double(kind, name)
import fastgat

version, torch_geometric.__version__ = torch_geometric.__version__, "2.4.0"
try:
    fastgat.accelerate(pyg.GATConv(5, 4))
except ImportError as error:
    print(error)
torch_geometric.__version__ = version

x, edges = torch.randn(9, 5), torch.randint(9, (2, 30))
for kind, graph in (pyg.GATConv, edges), (pyg.GATv2Conv, edges), (pyg.DenseGATConv, torch.ones(9, 9)):
    layer = kind(5, 4)
    expected = layer(x, graph)
    torch.testing.assert_close(fastgat.accelerate(layer)(x, graph), expected)
"""
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "need torch_geometric 2.5 or later, but 2.4.0 is installed" in done.stdout
