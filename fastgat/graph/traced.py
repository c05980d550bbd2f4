"""Building graphs under `torch.jit.trace`, which records an integer argument as a constant."""

import torch
from torch import Tensor

from fastgat.graph.packing import pack


@torch.library.custom_op("fastgat::build_graph_of_any_size", mutates_args=())
def build_graph_of_any_size(
    tensor: Tensor, counts: Tensor, self_loops: bool, cached: bool, planned: bool, source: Tensor | None
) -> list[Tensor]:
    """`build_graph`, for `counts` of shape [num_src, num_dst, 0]."""
    return torch.ops.fastgat.build_graph(tensor, *counts.shape[:2], self_loops, cached, planned, source)


@torch.library.custom_op("fastgat::pack_mask_of_any_size", mutates_args=())
def pack_mask_of_any_size(adj: Tensor, positive: bool, additive: bool, loops: bool) -> Tensor:
    if adj.dim() < 2:
        raise ValueError(f"this program was recorded for an adjacency, got shape {list(adj.shape)}")
    return pack(adj, positive, additive, loops)
