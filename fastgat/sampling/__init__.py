"""Sampled and widened neighbourhoods, random walks and mini-batches. docs/sampling.md describes them.

Results are made outside inference mode, so that backward may save them wherever they were sampled.
"""

from fastgat.sampling.loader import NeighborLoader
from fastgat.sampling.neighbors import Batch, sample_neighbors
from fastgat.sampling.reach import k_hop, walk_diffusion
from fastgat.sampling.walks import random_walks

__all__ = ["Batch", "NeighborLoader", "k_hop", "random_walks", "sample_neighbors", "walk_diffusion"]
