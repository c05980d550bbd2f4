"""Notices that a `Graph`'s tensors were cast, as by `tree_map`. The kernels trust them to be as built.

A cast to a narrow type and back leaves int32 tensors with other values. So a graph carries one more tensor,
its seal, whose known value survives no such trip.
"""

from typing import NoReturn

import torch
from torch import Tensor

from fastgat._torch import is_eager

_VALUE = 0x7FFFFF5B  # needs all 31 bits


def new_seal(like: Tensor) -> Tensor:
    # Export would refuse to treat a size of 0 or 1 as dynamic.
    seal = like.new_full((2,), _VALUE)
    if not torch.compiler.is_compiling():
        seal.is_checked = True  # type: ignore[attr-defined]
    return seal


def check(seal: Tensor, tensors: list[Tensor]) -> None:
    """Raise if the tensors were cast. On a GPU that waits for the device, once for each new seal."""
    for tensor in (seal, *tensors):
        if tensor.dtype != torch.int32:
            raise_cast(f"cast to {tensor.dtype}")
    if not is_eager(seal) or seal.is_meta or hasattr(seal, "is_checked"):
        return
    if seal.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    is_intact = bool((seal == _VALUE).all())
    if not is_intact and seal.is_pinned():  # a copy from a GPU may still be on its way
        torch.cuda.synchronize()
        is_intact = bool((seal == _VALUE).all())
    if not is_intact:
        raise_cast("changed, as by a cast to a narrower type and back")
    seal.is_checked = True  # type: ignore[attr-defined]


def raise_cast(what: str) -> NoReturn:
    raise TypeError(
        f"a Graph's tensors hold int32 node and edge numbers, but they were {what}: "
        "cast only the tensors for which is_floating_point() is true"
    )
