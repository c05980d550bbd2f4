"""Building graphs under `torch.jit.trace`, which records an integer argument as a constant."""

import torch
from torch import Tensor


@torch.library.custom_op("fastgat::build_graph_of_any_size", mutates_args=())
def build_graph_of_any_size(
    tensor: Tensor, counts: Tensor, self_loops: bool, cached: bool, planned: bool, source: Tensor | None
) -> list[Tensor]:
    """`build_graph`, for `counts` of shape [num_src, num_dst, 0]."""
    return torch.ops.fastgat.build_graph(tensor, *counts.shape[:2], self_loops, cached, planned, source)
