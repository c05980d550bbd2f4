"""Which operations on real tensors make a tensor with an entry for each pair or edge.

These are guesses from shapes. A wrong one costs some microseconds, as the tensor is then computed after all.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastgat._torch import base_of
from fastgat.swap.deferral import operations
from fastgat.swap.deferral.nodes import Node, Pairs, Stage
from fastgat.swap.deferral.operations import functions


class Limits(NamedTuple):
    """Up to these sizes the author's own operations take less time than describing and fusing them."""

    elements: int = 1 << 17  # of a tensor over all pairs
    edges: int = 1 << 11
    nodes: int = 7  # along an axis


class Start(NamedTuple):
    pairs: Pairs
    stage: Stage


def _dense(first: int, second: int, stage: Stage = Stage.SCORES) -> Start:
    return Start(Pairs(frozenset((first, second)), first * second), stage)


def is_square(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and shape.count(max(shape)) > 1


def _given(tensor: Tensor, is_mask: bool = False) -> Start | None:
    """For a tensor that looks like an adjacency. Only masks are expected in other shapes than square."""
    sizes = sorted(tensor.shape)
    for size in reversed(sizes):
        if size > 1 and sizes.count(size) > 1 and not isinstance(tensor, nn.Parameter):
            return _dense(size, size, Stage.GIVEN)
    return _dense(sizes[-2], sizes[-1], Stage.GIVEN) if is_mask and len(sizes) > 1 else None


def _pointwise(node: Node) -> Start | None:
    tensors = [operand for operand in node.operands if isinstance(operand, Tensor) and operand.dim()]
    rank = len(node.shape)
    shapes = [(1,) * (rank - tensor.dim()) + tensor.shape for tensor in tensors]
    lacking = [
        max([n for n, own in zip(node.shape, shape, strict=True) if own == 1] + [1]) for shape in shapes
    ]
    if len(tensors) > 1 and min(lacking) > 1:
        return _dense(sorted(lacking)[-2], max(lacking))
    starts = (_given(t, node.dtype == torch.bool or t.dtype == torch.bool) for t in tensors)
    return next(filter(None, starts), None)


def _repeated(node: Node) -> Start | None:
    copies = sorted(size for parts in node.detail for size, stride in parts if not stride)
    source = node.operands[0]
    if not copies or copies[-1] == 1 or not source.dim() or not source.is_floating_point():
        return None
    return _dense(copies[-1], min(copies[-1], max(source.shape)))


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(base_of(tensor), nn.Parameter)


def _product(node: Node) -> Start | None:
    inputs, output, summed, _ = node.detail
    if len(inputs) != 2 or any(map(_is_weight, node.operands)):
        return None
    own = [
        max([size for letter, size in zip(output, node.shape, strict=True) if letter not in other] + [1])
        for other in inputs
    ]
    return _dense(own[0], own[1]) if own[0] == own[1] or min(own) > math.prod(summed.values()) else None


def _indexed(node: Node) -> Start | None:
    if node.kind == "gather":
        count = node.shape[node.detail]
        return Start(Pairs(frozenset((count,)), count, True), Stage.SCORES)
    return _given(node.operands[0]) if node.kind == "lookup" else None


def _has_index(args: Any) -> bool:
    return isinstance(args[1], Tensor) or (
        type(args[1]) is tuple and any(isinstance(k, Tensor) for k in args[1])
    )


def _may_be_pairs(args: Any) -> bool:
    """A quick test that spares most calls their description."""
    shapes = [operand.shape for operand in args if isinstance(operand, Tensor)]
    if any(len(shape) > 1 and len(set(shape)) < len(shape) for shape in shapes):
        return True
    if len(shapes) > 1 and shapes[0] != shapes[1]:
        return True
    return bool(shapes) and len(shapes[0]) > 1 and (len(shapes) == 1 or not args[0].is_floating_point())


# For each function: a quick test of its arguments, and what its description says of pairs.
STARTS: dict[Any, tuple[Callable[[Any], Any], Callable[[Node], Start | None]]] = {}
for _function, _rule in operations.RULES.items():
    if getattr(_rule, "func", None) is operations.pointwise:
        STARTS[_function] = _may_be_pairs, _pointwise
for _function in functions("to type type_as float double bool zeros_like ones_like full_like"):
    STARTS[_function] = _may_be_pairs, lambda node: None if node.kind == "view" else _pointwise(node)
STARTS |= dict.fromkeys(functions(f"{operations.EXPANDS} {operations.REPEATS}"), (bool, _repeated))
STARTS |= dict.fromkeys([*functions(operations.PRODUCTS), torch.einsum], (bool, _product))
STARTS |= dict.fromkeys([*functions("index_select gather"), F.embedding], (bool, _indexed))
STARTS[Tensor.__getitem__] = _has_index, _indexed


def is_large(node: Node, pairs: Pairs, limits: Limits) -> bool:
    if pairs.is_listed:
        return pairs.total > limits.edges
    # Few pairs with many channels or samples are quick matrix products for the author, up to a larger size.
    least = limits.elements if 8 * pairs.total > limits.elements else 16 * limits.elements
    return math.prod(node.shape) > least and min(pairs.sizes) > limits.nodes
