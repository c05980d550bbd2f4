"""Adjacency matrices, dense or sparse, read as edge lists."""

import sys
from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import addressable, cpu_module, describe
from fastgat.graph.structure import check_edge_count

# Floats are tested as integers of their size: (bits that make a value non-zero, bits of +inf).
_FLOAT_BITS = {
    torch.float16: (0x7FFF, 0x7C00),
    torch.bfloat16: (0x7FFF, 0x7F80),
    torch.float32: (0x7FFFFFFF, 0x7F800000),
    torch.float64: (0x7FFFFFFFFFFFFFFF, 0x7FF0000000000000),
}
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def is_scipy(adj: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(adj)


def check_adjacency(adj: Any, name: str) -> None:
    if not isinstance(adj, Tensor) and not is_scipy(adj):
        raise TypeError(f"{name} must be a tensor or a SciPy sparse matrix, got {describe(adj)}")
    if len(adj.shape) != 2:
        raise ValueError(f"{name} must have shape [N_dst, N_src], got {list(adj.shape)}")
    if isinstance(adj, Tensor) and adj.layout != torch.strided and adj.dense_dim():
        raise ValueError(f"{name} must be sparse in both dimensions, got a hybrid sparse tensor")


def is_edge(values: Tensor, positive: bool) -> Tensor:
    return values > 0 if positive else values != 0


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


def fingerprint(adj: Tensor, positive: bool) -> Tensor:
    """Which entries of a dense adjacency are edges: as bits on the CPU, and as bools elsewhere."""
    if not (adj.is_cpu and cpu_module):
        return is_edge(adj, positive)
    if adj.dtype not in _FLOAT_BITS and adj.dtype not in _INTEGERS:
        adj = is_edge(adj, positive)
    adj = addressable(adj)
    if adj.stride(1) != 1:
        adj = is_edge(adj, positive).contiguous()
    num_dst, num_src = adj.shape
    magnitude, largest = _FLOAT_BITS.get(adj.dtype, (-1, 2 ** (8 * adj.element_size() - 1) - 1))
    bits = adj.new_empty((num_dst, (num_src + 31) // 32), dtype=torch.int32)
    cpu_module.pack_bits(
        (adj.data_ptr(), adj.element_size(), num_dst, num_src, adj.stride(0)),
        (positive and adj.dtype.is_signed, magnitude, largest),
        bits.data_ptr(),
        torch.get_num_threads(),
    )
    return bits


def fingerprint_edges(marks: Tensor) -> Tensor:
    """The edges [2, E] of a `fingerprint`, row by row."""
    if marks.dtype == torch.bool:
        return marks.nonzero().t().flip(0)
    count = cpu_module.count_bits(marks.data_ptr(), marks.numel())
    check_edge_count(count)
    edge_index = marks.new_empty((2, count))
    cpu_module.list_bits(marks.data_ptr(), *marks.shape, edge_index.data_ptr(), count)
    return edge_index
