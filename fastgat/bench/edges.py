"""Edge lists in the forms that the workloads and contenders need, in plain PyTorch."""

import torch
from torch import Tensor


def add_loops(edge_index: Tensor, num_nodes: int) -> Tensor:
    """Drop the existing self-loops, then append one for each node."""
    loops = torch.arange(num_nodes, device=edge_index.device).expand(2, -1)
    return torch.cat([edge_index[:, edge_index[0] != edge_index[1]], loops], dim=1)


def sort_by_target(edge_index: Tensor, num_nodes: int) -> Tensor:
    return edge_index[:, torch.argsort(edge_index[1] * num_nodes + edge_index[0])].contiguous()


def adjacency(edge_index: Tensor, num_nodes: int, dtype: torch.dtype) -> Tensor:
    """The dense matrix with self-loops, a row for each target."""
    adj = torch.eye(num_nodes, dtype=dtype, device=edge_index.device)
    adj[edge_index[1], edge_index[0]] = 1
    return adj
