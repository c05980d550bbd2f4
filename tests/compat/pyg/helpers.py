"""Imported first by every test module here, which is skipped if PyG is missing."""

import copy
import importlib

import pytest

from tests.compat.twins import twins

stock = pytest.importorskip("torch_geometric.nn")
ours = importlib.import_module("fastgat.compat.pyg")
VERSION = importlib.import_module("fastgat.compat.pyg.version").VERSION
# Options for a residual connection, in the versions that have one.
RESIDUAL = {"residual": True} if VERSION >= (2, 6) else {}

GATS = ("DenseGATConv", "GATConv", "GATv2Conv")
both_layers = pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])


def make(name, *args, **options):
    return twins(getattr(stock, name), getattr(ours, name), *args, **options)


def swapped(model):
    """A copy of `model` whose stock layers have had their `__class__` assigned."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if type(module) in [getattr(stock, name) for name in ours.__all__]:
            module.__class__ = getattr(ours, type(module).__name__)
    return model


def to_hetero(*args, **options):
    if VERSION < (2, 6):
        pytest.skip("PyG 2.5's own to_hetero does not work with torch 2.7 or later")
    return stock.to_hetero(*args, **options)
