"""A large `F.linear` on the CPU, with its results in huge pages.

A fresh result in ordinary pages costs a fault for every 4 kB of it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat._torch import is_traced
from fastgat.backends import memory
from fastgat.backends.interface import Saving
from fastgat.ops.differentiable import Operation
from fastgat.ops.eager import EagerCall, run, suits_cpu

# A smaller result holds no whole huge page for certain.
_MIN_ELEMENTS = 1 << 20


class _Inputs(NamedTuple):
    x: Tensor
    weight: Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if is_traced() or x.dim() != 2 or weight.dim() != 2 or bias is not None:
        return F.linear(x, weight, bias)
    is_large = x.shape[1] == weight.shape[1] and x.shape[0] * max(weight.shape) >= _MIN_ELEMENTS
    return (
        run(_LINEAR, EagerCall(_Inputs(x, weight)))
        if is_large and suits_cpu(x, weight)
        else F.linear(x, weight)
    )


def _product(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out=memory.allocate(a, (a.shape[0], b.shape[1]), a.dtype))


def _forward(call: EagerCall, saving: Saving) -> tuple[tuple[Tensor], tuple[()]]:
    x, weight = call.inputs
    return (_product(x.detach(), weight.detach().t()),), ()


def _backward(call: EagerCall, saved: Any, upstream: Sequence[Any], needed: Sequence[bool]) -> Any:
    (x, weight), (d_out,) = call.inputs, upstream
    return _product(d_out, weight) if needed[0] else None, _product(d_out.t(), x) if needed[1] else None


_LINEAR = Operation(
    "linear",
    EagerCall,
    _Inputs,
    num_results=1,
    num_saved=0,
    reference=lambda call: (F.linear(*call.inputs),),
    forward=_forward,
    backward=_backward,
)
