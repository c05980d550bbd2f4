"""Small matrix products for each head."""

import torch
from torch import Tensor

from fastgat._runtime import addressable, cpu_module
from fastgat.backends import memory

# Rows in one partial sum of a weight's gradient on the CPU. Partial sums are added in a fixed order.
_BLOCK_ROWS = 128
# Up to so many columns, one product of all heads with all heads keeps a GPU busier than one for each head.
_MAX_JOINED_COLUMNS = 512


def as_rows(tensor: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """[..., H, padded width] as [rows, H, width]."""
    return tensor[..., :width].flatten(0, -3).to(dtype)


def by_head(rows: Tensor, matrices: Tensor, out: Tensor, scale: float = 1.0, adds: bool = False) -> None:
    """out [rows, H, N] = scale * rows [rows, H, K] times each head's matrix [H, K, N]. With `adds`, +=."""
    rows, out = rows.transpose(0, 1), out.transpose(0, 1)
    if out.is_cpu and cpu_module:
        _multiply(rows[None], (matrices if scale == 1 else matrices * scale)[None], out[None], adds)
    else:
        out.baddbmm_(rows, matrices, beta=int(adds), alpha=scale)


def sum_outer_products(x: Tensor, y: Tensor, total: Tensor, scale: float = 1.0) -> Tensor:
    """total [H, C, F] = scale * the sum over all rows of x [..., H, C] times y [..., H, F]."""
    heads, width, features = total.shape
    x, y = as_rows(x, width, total.dtype), as_rows(y, features, total.dtype)
    if not (total.is_cpu and cpu_module):
        if heads * features > _MAX_JOINED_COLUMNS:
            return total.baddbmm_(x.permute(1, 2, 0), y.transpose(0, 1), beta=0, alpha=scale)
        # Autocast leaves alone a product that is given its result.
        pairs = torch.mm(x.flatten(1).t(), y.flatten(1), out=total.new_empty(heads * width, heads * features))
        own = pairs.view(heads, width, heads, features).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        return torch.mul(own, scale, out=total)
    blocks = len(x) // _BLOCK_ROWS
    cut = blocks * _BLOCK_ROWS
    shares = total.new_empty((blocks + 1, heads, width, features))
    left, right = (t[:cut].unflatten(0, (blocks, _BLOCK_ROWS)).transpose(1, 2) for t in (x, y))
    _multiply(left.mT, right, shares[:blocks])
    _multiply(x[None, cut:].permute(0, 2, 3, 1), y[None, cut:].transpose(1, 2), shares[blocks:])
    return torch.mul(memory.ordered_sum(shares, 0)[0], scale, out=total)


def _multiply(a: Tensor, b: Tensor, out: Tensor, adds: bool = False) -> None:
    """On the CPU: out [blocks, H, M, N] = a [blocks, H, M, K] times b [blocks, H, K, N], or += that.

    All are float32 or all float64, and the columns of `out` are adjacent.
    """
    if not out.numel():
        return
    tensors = addressable(a), addressable(b if b.stride(3) == 1 else b.contiguous()), out
    views = [(tensor.data_ptr(), tensor.stride()) for tensor in tensors]
    sizes = (*out.shape, a.shape[3])
    cpu_module.multiply(*views, sizes, out.dtype == torch.float64, adds, torch.get_num_threads())
