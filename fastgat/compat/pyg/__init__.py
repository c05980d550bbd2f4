"""Fused drop-ins for PyTorch Geometric's attention layers.

Each is a subclass of the stock layer with no state of its own, so assigning `__class__` swaps either way.
"""

from fastgat.compat.pyg import version  # noqa: F401 (first, to refuse an old PyG in plain words)
from fastgat.compat.pyg.conv import GATConv, GATv2Conv
from fastgat.compat.pyg.dense import DenseGATConv
from fastgat.compat.pyg.hetero import HANConv, HGTConv
from fastgat.compat.pyg.relational import RGATConv
from fastgat.compat.pyg.softmax import AttentionalAggregation, GENConv
from fastgat.compat.pyg.transformer import AGNNConv, TransformerConv

__all__ = [
    "AGNNConv",
    "AttentionalAggregation",
    "DenseGATConv",
    "GATConv",
    "GATv2Conv",
    "GENConv",
    "HANConv",
    "HGTConv",
    "RGATConv",
    "TransformerConv",
]
