"""PyG's and DGL's layers. Their drop-ins are subclasses with no state of their own."""

import importlib
import sys
from typing import Any

from torch import nn

# The library's module, the drop-ins' module, and the classes that both have.
_PYG = (
    *("GATConv", "GATv2Conv", "DenseGATConv", "TransformerConv", "AGNNConv"),
    *("HGTConv", "HANConv", "RGATConv", "GENConv", "AttentionalAggregation"),
)
_LIBRARIES = (
    ("torch_geometric.nn", "fastgat.compat.pyg", _PYG),
    ("dgl.nn.pytorch", "fastgat.compat.dgl", ("GATConv", "GATv2Conv", "DotGatConv")),
)
# Marks a layer that `accelerate` swapped, as opposed to one that was built as a drop-in.
_MARK = "_fastgat_swapped"


def stock_class(layer: nn.Module) -> tuple[type, type] | None:
    """The library's attention layer that `layer` is an instance of, and its drop-in."""
    for library, ours, names in _LIBRARIES:
        for name in names:
            stock = getattr(sys.modules.get(library), name, None)
            if stock is not None and isinstance(layer, stock):
                return stock, getattr(importlib.import_module(ours), name)
    return None


def note(layer: Any) -> str:
    """What `accelerate` reports of a drop-in: where it will run the stock code, as far as is known."""
    if option := layer._unfused_option():
        return f"runs the stock code, as {option}"
    home = ".".join(layer._drop_in.__module__.split(".")[:3])
    return f"{home}; runs the stock code {layer._faster_stock}" if layer._faster_stock else home


def install(layer: nn.Module, drop_in: type) -> None:
    layer.__class__ = drop_in
    vars(layer)[_MARK] = True


def uninstall(layer: nn.Module) -> None:
    if vars(layer).pop(_MARK, False) and (classes := stock_class(layer)):
        layer.__class__ = classes[0]
