"""Launching the C++ passes over features that stand around attention in a layer."""

import torch
from torch import Tensor

from fastgat._runtime import addressable, cpu_module
from fastgat._torch import profiled_as
from fastgat.backends import memory, native, plan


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


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b + bias, for matrices of float32 or float64."""
    out = memory.allocate(a, (a.shape[0], b.shape[1]), a.dtype)
    if not plan.OWNS_LARGE_PRODUCTS:
        a, b = a.detach(), b.detach()
        return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias.detach(), a, b, out=out)
    matrices = addressable(a), addressable(b), out, None if bias is None else _flat(bias)
    cpu_module.project(matrices, *a.shape, b.shape[1], a.dtype is torch.float64, torch.get_num_threads())
    return out
