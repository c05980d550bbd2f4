"""Checks of adjacency matrices, and sparse ones read as edge lists."""

import sys
from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import describe
from fastgat._torch import never_compiled


def is_scipy(adj: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(adj)


def check_adjacency(adj: Any, name: str) -> None:
    if not isinstance(adj, Tensor) and not is_scipy(adj):
        raise TypeError(f"{name} must be a tensor or a SciPy sparse matrix, got {describe(adj)}")
    if isinstance(adj, Tensor) and adj.is_nested:
        raise TypeError(f"{name} must not be a nested tensor: pad its samples with zeros")
    if len(adj.shape) < 2:
        raise ValueError(f"{name} must have shape [..., N_dst, N_src], got {list(adj.shape)}")
    if isinstance(adj, Tensor) and adj.layout == torch.strided:
        return
    if len(adj.shape) > 2:
        raise ValueError(f"only a dense {name} can be batched, got a sparse one of shape {list(adj.shape)}")
    if isinstance(adj, Tensor) and adj.dense_dim():
        raise ValueError(f"{name} must be sparse in both dimensions, got a hybrid sparse tensor")


def is_edge(values: Tensor, positive: bool) -> Tensor:
    return values > 0 if positive else values != 0


@never_compiled  # torch.compile fails on the values of a sparse tensor
def sparse_edges(adj: Any, positive: bool) -> tuple[Tensor, Tensor]:
    """The edges [2, E] of a sparse adjacency by row, and which of its coalesced entries they are."""
    if isinstance(adj, Tensor):
        entries = adj.detach().to_sparse_coo().coalesce()
        (dst, src), values = entries.indices(), entries.values()
    else:
        entries = adj.tocoo(copy=True)
        entries.sum_duplicates()
        dst, src, values = (torch.as_tensor(array) for array in (entries.row, entries.col, entries.data))
    kept = is_edge(values, positive)
    edge_index = torch.stack([src, dst]).long()
    return edge_index if kept.all() else edge_index[:, kept], kept
