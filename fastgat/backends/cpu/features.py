"""Launching the C++ passes over features that stand around attention in a layer."""

import torch
from torch import Tensor

from fastgat._runtime import addressable, cpu_module
from fastgat._torch import profiled_as
from fastgat.backends import memory, native
from fastgat.graph.structure import Structure


def _flat(tensor: Tensor) -> Tensor:
    return addressable(tensor).contiguous()


def drop_elements(x: Tensor, seed: Tensor, rate: float) -> Tensor:
    """Dropout of each element by the hash of its position."""
    x = _flat(x)
    out = memory.allocate(x, x.shape, x.dtype) if x.dim() else torch.empty_like(x)
    rule = native.dropout(seed, rate)
    threads = torch.get_num_threads()
    cpu_module.drop_elements(native.DTYPES[x.dtype], x.data_ptr(), out.data_ptr(), x.numel(), rule, threads)
    return out


def elu(x: Tensor, alpha: float, d_out: Tensor | None = None) -> Tensor:
    """ELU of a float32 tensor or, given `d_out`, its gradient."""
    x, d_out = _flat(x), None if d_out is None else _flat(d_out)
    result = memory.allocate(x, x.shape, x.dtype)
    addresses = x.data_ptr(), 0 if d_out is None else d_out.data_ptr(), result.data_ptr()
    cpu_module.elu(*addresses, x.numel(), alpha, torch.get_num_threads())
    return result


def non_zeros(x: Tensor, limit: int) -> tuple[Tensor, Tensor] | None:
    """A matrix's entries row by row: (column, row) in int32, and their values. None above `limit`."""
    x = memory.adjacent(x)
    found: list[Tensor] = []

    def allocate(count: int) -> tuple[int, int]:
        found.extend((x.new_empty((2, count), dtype=torch.int32), x.new_empty(count)))
        return found[0].data_ptr(), found[1].data_ptr()

    sizes = x.itemsize, *x.shape, x.stride(0) * x.itemsize
    with profiled_as("FusedNonZeros"):
        cpu_module.list_non_zeros(x.data_ptr(), sizes, limit, allocate, torch.get_num_threads())
    return (found[0], found[1]) if found else None


def features_with_loops(attr: Tensor, structure: Structure) -> Tensor:
    """The given edges' `attr` for a graph with new loops, each of which gets its node's mean."""
    assert structure.origin is not None
    attr, width = _flat(attr), attr.shape[1]
    out = memory.allocate(attr, (structure.num_edges, width), attr.dtype)
    addresses = structure.origin.data_ptr(), attr.data_ptr(), out.data_ptr()
    is_double, threads = attr.dtype is torch.float64, torch.get_num_threads()
    cpu_module.add_loops(structure.by_dst, structure.num_dst, addresses, width, is_double, threads)
    return out
