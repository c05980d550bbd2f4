"""Edge lists in the forms that the workloads and contenders need, in plain PyTorch."""

import torch
from torch import Tensor


def power_law_edges(nodes: int, edges: int) -> Tensor:
    """A seeded undirected graph without parallel edges, of nearly `edges` edges counted both ways.

    A node's degree falls with the square root of its rank, and its id says nothing of either.
    """
    generator = torch.Generator().manual_seed(0)
    ranks = torch.rand(2, edges // 2, generator=generator, dtype=torch.float64).square_().mul_(nodes).long()
    ends = torch.randperm(nodes, generator=generator)[ranks]
    pairs = (ends.amin(0) * nodes + ends.amax(0))[ends[0] != ends[1]].unique()
    low, high = (pairs // nodes).int(), (pairs % nodes).int()
    return torch.stack([torch.cat([low, high]), torch.cat([high, low])])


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


def pick_graphs(
    owner: Tensor, edge_index: Tensor, count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """A random batch of a collection: masks of its nodes and of its edges, and those edges renumbered."""
    graphs = owner.unique()
    nodes = torch.isin(owner, graphs[torch.randperm(len(graphs), generator=generator)[:count]])
    edges = nodes[edge_index].all(0)
    return nodes, edges, (nodes.cumsum(0) - 1)[edge_index[:, edges]]
