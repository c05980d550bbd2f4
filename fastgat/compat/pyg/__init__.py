"""Fused drop-ins for PyTorch Geometric's `GATConv`, `GATv2Conv` and `DenseGATConv`.

Each is a subclass of the stock layer with no state of its own, so assigning `__class__` swaps either way.
"""

from fastgat.compat.pyg import version  # noqa: F401 (first, to refuse an old PyG in plain words)
from fastgat.compat.pyg.conv import GATConv, GATv2Conv
from fastgat.compat.pyg.dense import DenseGATConv

__all__ = ["DenseGATConv", "GATConv", "GATv2Conv"]
