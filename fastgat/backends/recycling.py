"""Memory for private tensors that every step of training needs anew.

The allocator gives large freed blocks back to the system, and touching fresh pages is slow.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# The allocator keeps smaller blocks by itself.
MIN_BYTES = 256 << 10
MAX_IDLE_BYTES = 64 << 20

# By id, oldest first. Each change is one operation on the dict, so threads and finalizers need no lock.
_idle: dict[int, Any] = {}


def recycled(shape: Sequence[int], allocate: Callable[[Sequence[int]], Tensor]) -> Tensor:
    """A float32 tensor on the CPU, whose memory is lent again once no tensor refers to it."""
    size = math.prod(shape)
    if 4 * size < MIN_BYTES:
        return allocate(shape)
    fitting = (_idle.pop(key, None) for key, block in _idle.copy().items() if size <= block.size <= 2 * size)
    block = next((block for block in fitting if block is not None), None)
    block = allocate((size,)).numpy() if block is None else block
    lent = block[:size].reshape(shape)  # the tensor's storage holds this array
    weakref.finalize(lent, _give_back, block).atexit = False
    return torch.from_numpy(lent)


def clear() -> None:
    _idle.clear()


def _give_back(block: Any) -> None:
    _idle[id(block)] = block
    total = 0
    for key, kept in reversed(_idle.copy().items()):
        total += kept.nbytes
        if total > MAX_IDLE_BYTES:
            _idle.pop(key, None)
