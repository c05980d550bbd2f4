"""Small matrix products for each head."""

import torch
from torch import Tensor

from fastgat._runtime import addressable, cpu_module


def multiply(a: Tensor, b: Tensor, out: Tensor, adds: bool = False) -> None:
    """out [blocks, H, M, N] = a [blocks, H, M, K] times b [blocks, H, K, N], or with `adds`, += that.

    All are float32 or all float64, and the columns of `out` are adjacent.
    """
    if not out.numel():
        return
    if not (out.is_cpu and cpu_module):
        # Autocast leaves alone a product that is given its result.
        product = torch.matmul(a, b, out=out.new_empty(out.shape))
        out.add_(product) if adds else out.copy_(product)
        return
    tensors = addressable(a), addressable(b if b.stride(3) == 1 else b.contiguous()), out
    views = [(tensor.data_ptr(), tensor.stride()) for tensor in tensors]
    sizes = (*out.shape, a.shape[3])
    cpu_module.multiply(*views, sizes, out.dtype == torch.float64, adds, torch.get_num_threads())
