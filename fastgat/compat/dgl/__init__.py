"""Fused drop-ins for DGL's attention and gating layers.

Each is a subclass of the stock layer with no state of its own, so assigning `__class__` swaps either way.
DGL puts further dimensions after the nodes, `[N, *, F]`, and the operators put them before.
A `Graph` is read as a block. A DGL graph's edges are sorted once. Like DGL's own sparse formats, they do not
follow later writes into the tensors that the graph was made from.
"""

from fastgat.compat.dgl.gat import DotGatConv, GATConv, GATv2Conv
from fastgat.compat.dgl.messages import AGNNConv, EdgeGATConv, EGATConv, GatedGCNConv

__all__ = ["AGNNConv", "DotGatConv", "EGATConv", "EdgeGATConv", "GATConv", "GATv2Conv", "GatedGCNConv"]
