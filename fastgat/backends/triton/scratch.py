"""The memory that a call needs only while it runs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastgat.backends import memory
from fastgat.backends.interface import sum_dtype
from fastgat.backends.triton.arguments import VECTOR_BYTES

# About as many programs as a large GPU runs at once, and as many numbers as stay in its cache.
MAX_SHARES, MAX_SHARE_NUMBERS = 1024, 1 << 22


def scratch(value: Tensor, *sizes: int) -> Sequence[Tensor]:
    """Flat parts of one allocation in the sum dtype, with `size` numbers for each sample and head of `value`.

    Every part is aligned, and one of size 0 is still a tensor, so that no size changes what Triton compiles.
    """
    dtype, copies = sum_dtype(value.dtype), math.prod(value.shape[:-3]) * value.shape[-2]
    unit = VECTOR_BYTES // dtype.itemsize
    lengths = [-(-size * copies // unit) * unit for size in sizes]
    whole = memory.allocate(value, (sum(lengths),), dtype)
    # If only the first part has a size, the whole stands in for all: splitting would only cost time.
    return whole.split_with_sizes(lengths) if any(lengths[1:]) else [whole] * len(sizes)


def most_shares(numbers: int) -> int:
    """How many programs a grid may have, if each keeps its own share of a sum of so many numbers."""
    return min(MAX_SHARES, max(MAX_SHARE_NUMBERS // numbers, 1))


def add_shares(shares: Tensor, count: int, total: Tensor) -> None:
    """Sums the first `count` records, each shaped like `total`. On a GPU, the shape alone sets the order."""
    torch.sum(shares[: count * total.numel()].view(count, *total.shape), 0, out=total)
