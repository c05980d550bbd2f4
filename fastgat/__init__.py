"""Fused graph attention for PyTorch."""

__version__ = "0.2.0"

from fastgat import _startup, nn, testing  # noqa: F401  (_startup must precede torch)
from fastgat.backends import available_backends, use_backend
from fastgat.data import load_graph
from fastgat.graph import Graph, cached_graph
from fastgat.ops import aggregate, dot_attention, feature_dropout, gat_attention, gatv2_attention
from fastgat.ops.propagate import edge_softmax, edge_sum, propagate
from fastgat.sampling import NeighborLoader, k_hop, random_walks, sample_neighbors, walk_diffusion
from fastgat.swap import accelerate, fusion_report, restore

__all__ = [
    "Graph",
    "NeighborLoader",
    "accelerate",
    "aggregate",
    "available_backends",
    "cached_graph",
    "dot_attention",
    "edge_softmax",
    "edge_sum",
    "feature_dropout",
    "fusion_report",
    "gat_attention",
    "gatv2_attention",
    "k_hop",
    "load_graph",
    "nn",
    "propagate",
    "random_walks",
    "restore",
    "sample_neighbors",
    "testing",
    "use_backend",
    "walk_diffusion",
]
