"""The usual call, recognised in a third of the time that checking it and laying it out would take.

On small graphs that time is most of a call. A test holds this file to `checks` and `fused`: what it accepts,
they would accept and leave as it is.
"""

import torch
from torch import Tensor

from fastgat._runtime import is_addressable
from fastgat.backends.cpu import MIN_WIDTH
from fastgat.backends.interface import Inputs
from fastgat.graph import Graph

_TYPES = (Tensor, torch.nn.Parameter)


def is_usual(inputs: Inputs, graph: object) -> bool:
    """Whether these are fitting float32 tensors without a batch, on a sparse graph on the CPU."""
    value, src, dst, att, term, bias, weight = inputs
    if (
        type(graph) is not Graph
        or graph.is_dense
        or term is not None
        or bias is not None
        or weight is not None
    ):
        return False
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return False
    shape = value.shape
    if len(shape) != 3 or not graph._given.is_cpu:
        return False
    num_src, heads, width = shape
    if num_src != graph._structure.num_src or width < (1 if att is None else MIN_WIDTH):
        return False
    num_dst = graph._structure.num_dst
    if att is None:
        has_scores = _is_ready(src, (num_src, heads)) and _is_ready(dst, (num_dst, heads))
    else:
        has_scores = src is value and _is_ready(dst, (num_dst, heads, width))
        has_scores = has_scores and _is_ready(att, (heads, width)) and att.is_contiguous()
    return has_scores and _is_ready(value, shape)


def _is_ready(tensor: Tensor | None, shape: tuple[int, ...]) -> bool:
    if tensor is None or type(tensor) not in _TYPES or tensor.dtype is not torch.float32 or not tensor.is_cpu:
        return False
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.shape != shape:
        return False
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # it has outlived a transform
        return False
    return is_addressable(tensor) and (tensor.is_contiguous() if len(shape) == 3 else tensor.stride()[1] == 1)
