"""Fused drop-ins for PyTorch Geometric's attention layers.

Each is a subclass of the stock layer with no state of its own, so assigning `__class__` swaps either way.

Besides what `stock.needs_stock` lists, the stock code runs for a `torch_sparse.SparseTensor`, for
`torch.jit.trace` of `DenseGATConv` with a mask for each sample and, under PyG 2.5, for an `EdgeIndex` whose
targets have no features or that is returned with added loops. As in PyG, a stored zero of `adj_t` is an edge.
"""

from fastgat.compat.pyg import version  # noqa: F401 (first, to refuse an old PyG in plain words)
from fastgat.compat.pyg.conv import GATConv, GATv2Conv
from fastgat.compat.pyg.dense import DenseGATConv
from fastgat.compat.pyg.gps import GPSConv
from fastgat.compat.pyg.hetero import HANConv, HGTConv
from fastgat.compat.pyg.relational import RGATConv
from fastgat.compat.pyg.softmax import AttentionalAggregation, GENConv, GlobalAttention
from fastgat.compat.pyg.transformer import AGNNConv, TransformerConv

__all__ = [
    "AGNNConv",
    "AttentionalAggregation",
    "DenseGATConv",
    "GATConv",
    "GATv2Conv",
    "GENConv",
    "GPSConv",
    "GlobalAttention",
    "HANConv",
    "HGTConv",
    "RGATConv",
    "TransformerConv",
]
