"""Checks of adjacency matrices, and sparse ones read as edge lists."""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastgat._runtime import describe
from fastgat._torch import never_compiled, stored_coo
from fastgat.graph import cache
from fastgat.graph.additive import refuse_if_sparse_mask
from fastgat.graph.edge_order import Lookalike, find_lookalike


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


class SparseEdges(NamedTuple):
    edge_index: Tensor  # [2, E], as stored, or row by row if entries repeat
    entry: Tensor | None  # [E], each edge's position among the stored entries, unless that is 0 to E - 1
    num_stored: int
    has_repeats: bool  # then an edge is a sum of entries, and `entry` is None
    lookalike: Lookalike | None


@never_compiled  # torch.compile fails on the values of a sparse tensor
def sparse_edges(adj: Any, positive: bool, additive: bool, loops_last: bool) -> SparseEdges:
    """The edges of a sparse adjacency. With `loops_last`, per-edge inputs will follow replaced loops."""
    dst, src, stored = _torch_entries(adj.detach()) if isinstance(adj, Tensor) else _scipy_entries(adj)
    edge_index, values = torch.stack([src, dst]).long(), stored
    by_row, has_repeats = _row_order(edge_index, adj.shape[1])
    if has_repeats:
        dst, src, values = _summed_entries(adj)
        edge_index, by_row = torch.stack([src, dst]).long(), None
    kept, entry, lookalike = is_edge(values, positive), None, None
    if by_row is not None and not loops_last:
        lookalike = find_lookalike(values[by_row[kept[by_row]]], values[kept])
    if not kept.all():
        entry = kept.nonzero().squeeze(1)
        edge_index, values = edge_index[:, entry], values[entry]
    if additive:
        refuse_if_sparse_mask(values)
    if loops_last and not values.is_complex():
        is_loop, wide = edge_index[0] == edge_index[1], values.double()
        diagonal = wide.new_zeros(min(adj.shape)).index_put_((edge_index[0, is_loop],), wide[is_loop])
        lookalike = find_lookalike(stored, torch.cat([wide[~is_loop], diagonal]))
    cache.stands_for(edge_index, adj)
    return SparseEdges(edge_index, None if has_repeats else entry, len(stored), has_repeats, lookalike)


def _row_order(edge_index: Tensor, columns: int) -> tuple[Tensor | None, bool]:
    """The order that sorts the entries row by row, or None if they are sorted, and whether any repeat."""
    place = edge_index[1] * columns + edge_index[0]
    if (place[1:] > place[:-1]).all():
        return None, False
    place, order = place.sort()
    is_repeat = (place[1:] == place[:-1]) & (edge_index[1, order[1:]] >= 0)
    return order, bool(is_repeat.any())


def _torch_entries(adj: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The row, column and value of each entry, in the order of the flattened values."""
    if adj.layout == torch.sparse_coo:
        (row, column), values = stored_coo(adj)
        return row, column, values
    is_by_row = adj.layout in (torch.sparse_csr, torch.sparse_bsr)
    ptr, other = (
        (adj.crow_indices(), adj.col_indices()) if is_by_row else (adj.ccol_indices(), adj.row_indices())
    )
    own, other, values = torch.repeat_interleave(ptr.diff().long()), other.long(), adj.values()
    row, column = (own, other) if is_by_row else (other, own)
    if values.dim() == 3:
        _, height, width = values.shape
        row = row.view(-1, 1, 1) * height + torch.arange(height, device=adj.device).view(-1, 1)
        column = column.view(-1, 1, 1) * width + torch.arange(width, device=adj.device)
    return row.expand_as(values).flatten(), column.expand_as(values).flatten(), values.flatten()


def _scipy_entries(adj: Any) -> tuple[Tensor, Tensor, Tensor]:
    """As `_torch_entries`, for SciPy. Every format but DIA converts to COO entry by entry."""
    if adj.format != "dia":
        return _coo_tensors(adj.tocoo(copy=True))
    column = np.broadcast_to(np.arange(adj.data.shape[1]), adj.data.shape)
    row = column - adj.offsets[:, None]
    # A diagonal's padding becomes zeros in row -1, which keeps it from counting as repeated entries.
    is_inside = (row >= 0) & (row < adj.shape[0]) & (column < adj.shape[1])
    arrays = ((row, -1), (column, 0), (adj.data, adj.dtype.type(0)))
    rows, columns, values = (torch.as_tensor(np.where(is_inside, a, fill).ravel()) for a, fill in arrays)
    return rows, columns, values if adj.dtype.kind != "u" else values.double()


def _summed_entries(adj: Any) -> tuple[Tensor, Tensor, Tensor]:
    if isinstance(adj, Tensor):
        row, column, values = _torch_entries(adj.detach())
        listed = torch.sparse_coo_tensor(
            torch.stack([row, column]), values, adj.shape, check_invariants=False
        )
        return _torch_entries(listed.coalesce())
    entries = adj.tocoo(copy=True)
    entries.sum_duplicates()
    return _coo_tensors(entries)


def _coo_tensors(entries: Any) -> tuple[Tensor, Tensor, Tensor]:
    values = entries.data
    if values.dtype.kind == "u":  # torch cannot index most unsigned types
        values = values.astype(np.float64)
    return torch.as_tensor(entries.row), torch.as_tensor(entries.col), torch.as_tensor(values)
