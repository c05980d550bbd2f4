"""What the operations share that only make an eager step on the CPU faster.

They are not registered: a compiler fuses such passes itself. So a caller asks `suits_cpu` first, and
otherwise uses torch's own operations.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgat._torch import is_eager
from fastgat.backends import selection
from fastgat.ops.differentiable import Operation, needs_gradients, without_gradients


class EagerCall(NamedTuple):
    inputs: Any
    structure: Any = None
    options: Any = None
    seed: Any = None


def suits_cpu(first: Tensor, *others: Tensor | None) -> bool:
    """Whether all are dense CPU tensors of one full-precision dtype, and nothing traces or casts the call."""
    dtype = first.dtype
    if not is_eager(first, *others) or not (dtype is torch.float32 or dtype is torch.float64):
        return False
    for tensor in (first, *others):
        if tensor is not None and not (
            tensor.dtype is dtype
            and tensor.is_cpu
            and tensor.layout is torch.strided
            and not tensor.is_nested
        ):
            return False
    return not torch.is_autocast_enabled("cpu") and selection.select("cpu") == "cpu"


def run(operation: Operation, call: EagerCall) -> Any:
    """The operation's one result."""
    if needs_gradients(call.inputs):
        return operation.apply(operation, call, *call.inputs)[0]
    return without_gradients(operation, call)[0]
