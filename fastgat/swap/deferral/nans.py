"""A node without edges gets a weighted sum of zero where the author's softmax gives NaN.

The exception is a layer that looks for NaN itself, since it may put something else in its place.
"""

import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastgat.swap.deferral.nodes import Cell
from fastgat.swap.deferral.operations import functions
from fastgat.swap.deferral.tensor import Deferred

TESTS = frozenset({"isnan", "isfinite", "nan_to_num", "nan_to_num_"})
_ANY = frozenset(functions("any"))
# From finite numbers, these give NaN only by overflowing, which a fused call does not.
_TOTAL_KINDS = frozenset({"view", "repeat", "cat", "gather", "contract", "softmax", "dropout", "constant"})
_TOTAL_NAMES = {"add", "sub", "rsub", "mul", "neg", "exp", "cast", "where", "masked_fill", "leaky_relu"}
_TOTAL_NAMES |= {"relu", "bounded", "activation", "gt", "le", "eq", "ne", "and", "or", "not"}


def _frames() -> Iterator[Any]:
    """From the author's running line out to the layer's `forward`."""
    frame: Any = sys._getframe()
    while (frame := frame.f_back) and (module := frame.f_globals.get("__name__", "")) != "fastgat.swap.calls":
        if not module.startswith(("torch.", "fastgat.")):
            yield frame


def is_tested() -> bool:
    return any(not TESTS.isdisjoint(frame.f_code.co_names) for frame in _frames())


def is_in_library() -> bool:
    """Whether the running line is in PyG's softmax, which gives no NaN."""
    return any(frame.f_globals.get("__name__", "").startswith("torch_geometric.utils") for frame in _frames())


def softmax_without_nan(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    scores, axis = args[0], kwargs.get("dim", args[1] if len(args) > 1 else None)
    if axis is None:
        return func(*args, **kwargs)
    is_empty = (scores == -math.inf).all(axis, keepdim=True)
    return func(scores.masked_fill(is_empty, 0), *args[1:], **kwargs).masked_fill(is_empty, 0)


def answer(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """`isnan(tensor).any()` without computing the tensor, if its inputs show that the answer is False."""
    if func not in _ANY or len(args) != 1 or kwargs or type(args[0]) is not Deferred:
        return None
    test = args[0].node
    if test.value is not None or (test.kind, test.detail) != ("pointwise", "isnan"):
        return None
    for node in test.ancestry()[1:]:
        is_sum = node.kind == "scatter" and node.detail[1] == "sum"
        if not (
            is_sum or node.kind in _TOTAL_KINDS or (node.kind == "pointwise" and node.detail in _TOTAL_NAMES)
        ):
            return None
        for operand in (node.detail,) if node.kind == "constant" else node.operands:
            values = operand.real() if type(operand) is Cell else getattr(operand, "value", operand)
            if isinstance(values, Tensor) and values.is_floating_point() and not values.is_meta:
                values = float(values.detach().sum())
            if type(values) is float and not math.isfinite(values):
                return None
    return torch.zeros((), dtype=torch.bool, device=test.device)
