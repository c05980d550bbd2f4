"""PyG's and DGL's layers. Their drop-ins are subclasses with no state of their own."""

import importlib
import sys
from typing import Any

from torch import nn

from fastgat.swap.hints import is_message_passing

# The library's module, the drop-ins' module, and the classes that both have.
_PYG = (
    *("GATConv", "GATv2Conv", "DenseGATConv", "TransformerConv", "AGNNConv", "GPSConv"),
    *("HGTConv", "HANConv", "RGATConv", "GENConv", "AttentionalAggregation", "GlobalAttention"),
)
_DGL = "GATConv", "GATv2Conv", "DotGatConv", "AGNNConv", "EGATConv", "EdgeGATConv", "GatedGCNConv"
_LIBRARIES = (
    ("torch_geometric.nn", "fastgat.compat.pyg", _PYG),
    ("dgl.nn.pytorch", "fastgat.compat.dgl", _DGL),
)
# Marks a layer that `accelerate` swapped, as opposed to one that was built as a drop-in.
_MARK = "_fastgat_swapped"


def _classes(layer: nn.Module) -> tuple[type, type] | None:
    """The library's attention layer that `layer` is an instance of, and its drop-in."""
    for base in type(layer).__mro__:
        for library, ours, names in _LIBRARIES:
            if base.__name__ in names and _is_libraries(base, sys.modules.get(library)):
                return base, getattr(importlib.import_module(ours), base.__name__)
    return None


def _is_libraries(kind: type, library: Any) -> bool:
    """PyG hides a deprecated class behind a function."""
    public = getattr(library, kind.__name__, None)
    return public is kind or getattr(public, "__wrapped__", None) is kind


def _rebased(kind: type, old: type, new: type) -> type | None:
    """`kind` with the class `new` in place of `old`, which is `kind` itself or one of its bases.

    Only a subclass that FSDP or a parametrization made is rebuilt. For a user's subclass it returns None.
    """
    if kind is old:
        return new
    if not kind.__module__.startswith(("torch.", "abc")):
        return None
    bases = [_rebased(base, old, new) if issubclass(base, old) else base for base in kind.__bases__]
    return None if None in bases else type(kind)(kind.__name__, tuple(bases), dict(vars(kind)))  # type: ignore[misc, arg-type]


def install(layer: Any) -> str | None:
    """Makes a library's layer its drop-in. Returns what `accelerate` says of it, or None for any other."""
    if (classes := _classes(layer)) is None:
        return None
    if not isinstance(layer, classes[1]):
        # A `forward` that was wrapped on the instance holds the stock code, so that is captured instead.
        if "forward" in vars(layer) or (kind := _rebased(type(layer), *classes)) is None:
            return None
        layer.__class__, vars(layer)[_MARK] = kind, True
        if layer._unfused_option() and is_message_passing(layer):  # captured, it may still be fused
            uninstall(layer)
            return None
    if option := layer._unfused_option():
        return f"runs the stock code, as {option}"
    home = ".".join(layer._drop_in.__module__.split(".")[:3])
    return f"{home}; runs the stock code {layer._faster_stock}" if layer._faster_stock else home


def uninstall(layer: nn.Module) -> None:
    if vars(layer).pop(_MARK, False) and (classes := _classes(layer)):
        layer.__class__ = _rebased(type(layer), classes[1], classes[0]) or type(layer)
