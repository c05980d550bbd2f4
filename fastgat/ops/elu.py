"""ELU. On the CPU, torch's own is bound by its exponential and not by the memory."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.backends.cpu import features
from fastgat.ops.differentiable import Operation
from fastgat.ops.eager import EagerCall, run, suits_cpu


class _Inputs(NamedTuple):
    x: Tensor


_ELU = Operation(
    "elu",
    EagerCall,
    _Inputs,
    num_results=1,
    num_saved=0,
    reference=lambda call: (F.elu(call.inputs.x, call.options),),
    forward=lambda call, saving: ((features.elu(call.inputs.x, call.options),), ()),
    backward=lambda call, saved, upstream, needed: (features.elu(call.inputs.x, call.options, upstream[0]),),
)


def elu(x: Tensor, alpha: float) -> Tensor:
    """`F.elu`."""
    if x.dtype is torch.float32 and x.dim() and suits_cpu(x):
        return run(_ELU, EagerCall(_Inputs(x), options=alpha))
    return F.elu(x, alpha)
