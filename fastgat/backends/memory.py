"""Allocating the kernels' results, and the copies and sums that every kind of call needs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastgat._runtime import addressable, cpu_module
from fastgat.backends.interface import Kernels, sum_dtype

_HUGE_PAGE = 2 << 20


def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype, zeroed: bool = False) -> Tensor:
    """Every result is made here, so that tests can fill it with NaN first."""
    # Sizes given one by one are parsed faster than a sequence.
    tensor = like.new_empty(*shape) if dtype is like.dtype else like.new_empty(*shape, dtype=dtype)
    if tensor.nbytes > _HUGE_PAGE and tensor.is_cpu and cpu_module:
        cpu_module.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor.zero_() if zeroed else tensor


def ordered_sum(tensor: Tensor, dim: int) -> Tensor:
    """A sum that keeps `dim` and, unlike torch's, adds in the same order at any thread count."""
    if tensor.shape[dim] == 0:
        return tensor.sum(dim, keepdim=True)
    while (size := tensor.shape[dim]) > 1:
        half = size // 2
        folded = tensor.narrow(dim, 0, half).to(sum_dtype(tensor.dtype)) + tensor.narrow(dim, half, half)
        if size % 2:
            folded.narrow(dim, 0, 1).add_(tensor.narrow(dim, size - 1, 1))
        tensor = folded
    return tensor


def aligned(tensor: Tensor, alignment: int, row_axes: int) -> Tensor:
    """The tensor, or a copy if some row starts off the alignment. The axes before `row_axes` pick a row."""
    if alignment == 1:
        return tensor
    offsets, size = tensor.data_ptr(), tensor.itemsize
    for stride in tensor.stride()[:row_axes]:
        offsets |= stride * size
    return tensor.clone(memory_format=torch.contiguous_format) if offsets % alignment else tensor


def pad(tensor: Tensor, width: int) -> Tensor:
    missing = width - tensor.shape[-1]
    return torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor


def adjacent(tensor: Tensor) -> Tensor:
    """Addressable, and with no gaps or repeats along the last axis."""
    tensor = addressable(tensor)
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def feature_rows(kernels: Kernels, tensor: Tensor) -> Tensor:
    """[..., rows, F], padded and aligned for the kernels. Samples that share rows go on sharing them."""
    if tensor.dim() > 2 and len(tensor) > 1 and not tensor.stride(0):
        return feature_rows(kernels, tensor[0]).expand(len(tensor), -1, -1)
    tensor = adjacent(pad(tensor, kernels.padded_width(tensor.shape[-1], tensor.dtype)))
    return aligned(tensor, kernels.alignment, -1)
